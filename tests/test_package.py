"""The exports, and the examples in the docstrings and the docs."""

import ast
import doctest
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext as ox

ROOT = Path(__file__).parents[1]
MODULES = [ox, ox.io, ox.models]
EXPORTS = {name: getattr(module, name) for module in MODULES for name in module.__all__}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("module", MODULES)
def test_type_checkers_see_the_lazy_exports(module):
    tree = ast.parse(Path(module.__file__).read_text())
    (block,) = [node for node in tree.body if isinstance(node, ast.If)]
    assert sorted(alias.asname for node in block.body for alias in node.names) == dir(module)


def test_importing_the_methods_starts_no_backend_and_changes_no_setting():
    script = """
import sys, jax, optax
before = dict(jax.config.values)
from optax_ext import *
assert jax.config.values == before
assert not {"polars", "scipy.sparse", "typer", "matplotlib"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_is_documented_and_its_examples_hold(name):
    assert EXPORTS[name].__doc__
    assert any(re.search(rf"\b{name}\b", page.read_text()) for page in PAGES)
    names = {"ox": ox, "jax": jax, "jnp": jnp, "optax": optax}
    for test in doctest.DocTestFinder().find(EXPORTS[name], name, globs=names):
        assert not doctest.DocTestRunner().run(test).failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()
