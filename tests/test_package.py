"""The exports, and the examples in their docstrings."""

import doctest
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext as ox

MODULES = [ox, ox.estimators, ox.io, ox.models, ox.scoring]
EXPORTS = {name: getattr(module, name) for module in MODULES for name in module.__all__}
METHODS = sorted({*ox.__all__, *ox.models.__all__} - {"plot"})  # As in .ci/examples.py.


def test_without_the_data_extra_only_a_use_of_io_fails():
    script = """
import inspect, pydoc, sys, pytest
sys.modules["polars"] = None
import optax_ext as ox
assert "jax" not in sys.modules
assert {"io", "models", "minimize"} <= dict(inspect.getmembers(ox)).keys()
assert "minimize" in pydoc.render_doc(ox)
pytest.raises(ModuleNotFoundError, getattr, ox.io, "train")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_without_the_sklearn_extra_only_a_use_of_an_estimator_fails_and_names_it():
    script = """
import sys, pytest
sys.modules["sklearn"] = None
import optax_ext.estimators
with pytest.raises(ModuleNotFoundError, match=r"optax-ext.sklearn."):
    from optax_ext.estimators import OnlineClassifier
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_submodules_and_their_exports_stay_out_of_the_top_level():
    assert not {"estimators", "io", "models", "scoring"} & set(ox.__all__)
    assert not [name for name in ox.io.__all__ if hasattr(ox, name)]


def test_importing_the_methods_starts_no_backend_and_changes_no_setting():
    script = """
import sys, jax, optax
before = dict(jax.config.values)
from optax_ext import *
assert jax.config.values == before
assert not {"polars", "scipy.sparse", "sklearn", "typer", "matplotlib"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_export_has_a_docstring():
    assert not [name for name, export in EXPORTS.items() if not export.__doc__]


def failed_examples(name):
    names = {"ox": ox, "jax": jax, "jnp": jnp, "optax": optax}
    tests = doctest.DocTestFinder().find(EXPORTS[name], name, globs=names)
    return sum(doctest.DocTestRunner().run(test).failed for test in tests)


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_a_methods_examples_hold(name):
    assert not failed_examples(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in EXPORTS if name not in METHODS])
def test_the_examples_that_need_an_extra_hold(name):
    assert not failed_examples(name)
