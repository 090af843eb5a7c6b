"""The minimisers on NIST's regressions, taken as sums of squares, as CUTEst takes them."""

import nist
import numpy as np
import pytest
from problems import MINIMIZERS, status

import optax_ext as ox


def run(data, name, method, dtype):
    problem = nist.nonlinear(data / "nist" / "nonlinear" / f"{name}.dat")

    def squares(params):
        return ((problem.model(params, problem.x) - problem.y) ** 2).sum()

    found = ox.minimize(
        squares, problem.starts[0].astype(dtype), MINIMIZERS[method], max_steps=2000
    )
    return found, bool(found.value <= squares(problem.params) * (1 + 1e-3))


@pytest.mark.parametrize("method", ["newton", "bfgs", "lbfgs"])
@pytest.mark.parametrize("name", ["Hahn1", "Rat42", "Nelson"])
def test_stagnation_is_noticed_and_not_called_success(data, name, method, dtype):
    found, solved = run(data, name, method, dtype)
    assert solved or not found.success
    assert status(found) != "MAX_STEPS"


@pytest.mark.parametrize("method", ["newton", "bfgs"])
@pytest.mark.parametrize("name", ["Misra1a", "Kirby2", "Gauss1"])
def test_badly_scaled_problems_are_solved(data, name, method, x64):
    found, solved = run(data, name, method, np.float64)
    assert solved
    assert found.success
