"""The README and the manual: their examples run, and they leave nothing out."""

import gzip
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import optax_ext as ox

ROOT = Path(__file__).parents[1]
README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in [README, *sorted(DOCS.rglob("*.md"))]
}
API = [name for name in PAGES if name.startswith("docs/api/")]
WRITTEN = [name for name in PAGES if name not in API]
MODULES = ox, ox.estimators, ox.io, ox.models, ox.scoring
EXPORTS = [f"{each.__name__}.{name}" for each in MODULES for name in each.__all__]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page])


def commands(page):
    """The lines that start with the command. tests/cli runs the demo, which follows a `pip`."""
    return re.findall(r"(?m)^optax-ext .*", "".join(blocks(page, "sh")).replace("\\\n", ""))


def write_clicks(path):
    rows = [(at % 3 == 0, at, f"s{at % 6}", at % 4, at % 7) for at in range(200)]
    if ".vw" in path.suffixes:
        lines = [f"{2 * y - 1} |user u{count} |item {site}" for y, _, site, _, count in rows]
    else:
        lines = ["click,id,site,hour,count", *("{:d},{},{},{},{}".format(*row) for row in rows)]
    text = "\n".join([*lines, ""]).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_a_pages_python_runs(page, tmp_path, monkeypatch, quick_compilation):
    monkeypatch.chdir(tmp_path)
    program = "\n".join(blocks(page, "python"))
    if re.search(r"(?m)^(from|import) flax\b.*\bnnx\b", program):
        reason = "this release of flax.nnx does not import with this release of JAX"
        pytest.importorskip("flax.nnx", reason=reason, exc_type=ImportError)
    script = tmp_path / "page.py"  # So that a traceback shows the line.
    script.write_text(program, encoding="utf-8")
    exec(compile(program, script, "exec"), {"__name__": "__main__"})


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_a_pages_commands_run(page, tmp_path):
    script = "\n".join(commands(page))
    for name in re.findall(r"\w+\.(?:csv|vw)(?:\.gz)?\b", script):
        write_clicks(tmp_path / name)
    checkout = 'optax-ext() { "$PYTHON" -c "from optax_ext._src.cli import main; main()" "$@"; }\n'
    subprocess.run(
        ["bash", "-exo", "pipefail", "-c", checkout + script],
        cwd=tmp_path,
        env=os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT)},
        check=True,
    )


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_somewhere_in_a_clone(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", PAGES[page]):
        assert ((ROOT / page).parent / target).exists(), target


def test_the_api_pages_list_every_export_once():
    listed = re.findall(r"(?m)^::: (\S+)", "\n".join(PAGES[page] for page in API))
    assert sorted(listed) == sorted(EXPORTS)


def test_every_export_is_named_on_a_written_page():
    words = set(re.findall(r"\w+", "\n".join(PAGES[page] for page in WRITTEN)))
    assert not [name for name in EXPORTS if name.rpartition(".")[2] not in words]


def test_every_status_is_explained():
    assert not [each for each in ox.Status if f"`{each.name}`" not in PAGES["docs/statuses.md"]]


def test_the_readme_links_every_written_page():
    assert not [page for page in WRITTEN[1:] if f"]({page})" not in PAGES["README.md"]]
