"""The exports, and the examples in their docstrings."""

import ast
import doctest
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext as ox

MODULES = [ox, ox.io, ox.models]
EXPORTS = {name: getattr(module, name) for module in MODULES for name in module.__all__}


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
def test_every_export_has_a_docstring_whose_examples_hold(name):
    assert EXPORTS[name].__doc__
    names = {"ox": ox, "jax": jax, "jnp": jnp, "optax": optax}
    for test in doctest.DocTestFinder().find(EXPORTS[name], name, globs=names):
        assert not doctest.DocTestRunner().run(test).failed
