"""The notebooks' form, and their install cell. nbmake runs the notebooks themselves."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def sources(path, kind="code"):
    cells = json.loads(path.read_bytes())["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == kind]


INSTALL = sources(ROOT / "notebooks" / "tour.ipynb")[0]


def constant(name):
    return ast.literal_eval(re.search(rf"^{name} = (.*)", INSTALL, re.MULTILINE)[1])


def test_the_docs_link_to_all_eleven():
    page = (ROOT / "docs" / "notebooks.md").read_text(encoding="utf-8")
    assert len(NOTEBOOKS) == 11
    assert set(re.findall(r"\w+\.ipynb", page)) == {path.name for path in NOTEBOOKS}


@each_notebook
def test_a_notebook_is_stored_without_outputs(path):
    notebook = json.loads(path.read_bytes())
    assert notebook["nbformat"] == 4
    for index, cell in enumerate(notebook["cells"]):
        assert cell["id"] == f"cell-{index}"
        assert not cell.get("outputs")
        assert cell.get("execution_count") is None


@each_notebook
def test_the_first_code_is_the_install_cell_and_nothing_else_installs(path):
    first, *others = sources(path)
    assert first == INSTALL, "Edit the tour's, and run notebooks/copy_install_cell.py."
    assert not re.search(r"\bpip\b|SOURCE|://", "".join(others + sources(path, "markdown")))


@each_notebook
def test_a_notebook_imports_only_what_the_install_cell_provides(path):
    imported = set()
    for node in ast.walk(ast.parse("\n".join(sources(path)))):
        if isinstance(node, ast.Import):
            imported |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module.split(".")[0])
    assert imported - sys.stdlib_module_names <= {"jax", "numpy", "optax_ext", *constant("MODULES")}


def test_the_oldest_jax_is_that_of_the_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert f"jax>={constant('OLDEST_JAX')}" in project["dependencies"]


def test_an_edit_of_the_tours_cell_is_copied_and_nothing_else_changes(tmp_path):
    folder = shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    edit = b"SOURCE = ", b"SOURCE =  "
    (folder / "tour.ipynb").write_bytes((folder / "tour.ipynb").read_bytes().replace(*edit))
    subprocess.run([sys.executable, folder / "copy_install_cell.py"], check=True)
    for path in NOTEBOOKS:
        expected = path.read_bytes().replace(*edit)
        assert json.loads((folder / path.name).read_bytes()) == json.loads(expected)


def files_of(name, version, requires=()):
    """A package that holds nothing but its version."""
    stem = name.replace("-", "_")
    info = f"{stem}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    fields += ["Provides-Extra: demo", *(f"Requires-Dist: {line}" for line in requires)]
    files = {
        f"{stem}.py": f"__version__ = {version!r}\n",
        f"{info}/METADATA": "\n".join(fields) + "\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    return files | {f"{info}/RECORD": "".join(f"{file},,\n" for file in files)}


def wheel(folder, name, version, requires=()):
    folder.mkdir(exist_ok=True)
    path = folder / f"{name.replace('-', '_')}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for file, text in files_of(name, version, requires).items():
            archive.writestr(file, text)
    return path


def location(environment, kind):
    bases = {"base": environment, "platbase": environment}
    return Path(sysconfig.get_path(kind, "venv", bases))


class Runtime:
    """An environment of empty packages, whose real pip sees one folder of wheels and no index."""

    def __init__(self, folder, pip):
        self.folder, self.pip, self.index = folder, pip, folder / "index"
        venv.create(folder / "venv", symlinks=os.name != "nt")
        self.site = location(folder / "venv", "purelib")
        for name in ("jax", "optax", "optax-ext", "polars", "scikit-learn"):
            wheel(self.index, name, "99.0")

    def holds(self, name, version):
        for file, text in files_of(name, version).items():
            (self.site / file).parent.mkdir(exist_ok=True)
            (self.site / file).write_text(text)

    def upload(self, *requires):
        return wheel(self.folder / "my uploads", "optax-ext", "0.1.0", requires)

    def versions(self):
        return dict(path.stem.split("-") for path in self.site.glob("*.dist-info"))

    def run(self, source="", before=""):
        cell = re.sub(r"^SOURCE = .*", lambda _: f"SOURCE = {source!r}", INSTALL, flags=re.M)
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "PYTHON"))}
        environment |= {
            "PYTHONPATH": str(self.pip),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": self.index.as_uri(),
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        }
        command = [location(self.folder / "venv", "scripts") / "python", "-c", f"{before}\n{cell}"]
        return subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True, timeout=120
        )


@pytest.fixture(scope="module")
def pip(tmp_path_factory):
    """A folder that holds the pip which comes with Python."""
    pytest.importorskip("ensurepip")
    folder = tmp_path_factory.mktemp("pip")
    venv.create(folder, symlinks=os.name != "nt", with_pip=True)
    return location(folder, "purelib")


@pytest.fixture
def runtime(tmp_path, pip):
    return Runtime(tmp_path, pip)


@pytest.mark.parametrize("as_url", [False, True])
def test_the_cell_installs_from_the_source_with_the_extras_and_keeps_jax(runtime, as_url):
    runtime.holds("jax", constant("OLDEST_JAX"))
    runtime.holds("optax", "0.1")
    (runtime.folder / "optax_ext").mkdir()  # A folder of that name is no installation.
    path = runtime.upload("jax", "optax>=0.2", "polars; extra == 'demo'")
    done = runtime.run(path.as_uri() if as_url else f" {path.relative_to(runtime.folder)} ")
    assert done.stdout == "Installed optax-ext 0.1.0\n", done.stderr
    others = dict.fromkeys(["optax", "polars", "scikit_learn"], "99.0")
    assert runtime.versions() == {"jax": constant("OLDEST_JAX"), "optax_ext": "0.1.0", **others}


@pytest.mark.parametrize("name", ["jax", "jaxlib", "jax_cuda13_plugin", "libtpu", "numpy"])
def test_pip_fails_rather_than_upgrade_jax_or_what_it_stands_on(runtime, name):
    runtime.holds(name, "9.0")
    wheel(runtime.index, name, "99.0")
    done = runtime.run(str(runtime.upload(f"{name}>=99")))
    assert f"pip failed, with {{'{name}': '9.0'}} held fixed" in done.stderr
    assert runtime.versions() == {name: "9.0"}


@pytest.mark.parametrize("version", ["0.7.2", "0.10.1"])
def test_an_old_jax_is_named_and_left_alone(runtime, version):
    runtime.holds("jax", version)
    done = runtime.run(str(runtime.upload()))
    assert f"or later, and this runtime has {version}" in done.stderr
    assert runtime.versions() == {"jax": version}


@pytest.mark.parametrize("source", ["", "optax-ext", "absent.whl"])
def test_without_a_source_the_cell_says_what_to_set_and_asks_no_index(runtime, source):
    assert f"SOURCE = {source!r} is neither a URL nor a file" in runtime.run(source).stderr
    assert not runtime.versions()


def test_a_package_that_is_present_is_left_alone_and_missing_extras_are_named(runtime):
    runtime.holds("optax-ext", "0.0.1")
    done = runtime.run(str(runtime.upload()))
    assert done.returncode == 0
    assert "sklearn" in done.stdout
    assert runtime.versions() == {"optax_ext": "0.0.1"}

    for module in constant("MODULES"):
        runtime.holds(module, "1.0")
    done = runtime.run()
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_the_cell_asks_for_a_restart_if_it_upgraded_an_imported_module(runtime):
    runtime.holds("optax", "0.1")
    done = runtime.run(str(runtime.upload("optax>=0.2")), before="import optax")
    assert "an older optax is in use: restart" in done.stderr
