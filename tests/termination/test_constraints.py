"""Constrained problems on which a relative test of the KKT conditions claims a false success."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
from problems import status
from support import assert_close
from termination.claims import is_false, lowest, squared

import optax_ext as ox

METHODS = [ox.interior_point, ox.augmented_lagrangian]


@pytest.mark.slow
def test_a_line_through_unix_times_is_never_worse_than_its_feasible_start(dtype):
    for seed, span in enumerate([3e7, 60] * 3):
        random = np.random.default_rng(seed)
        fraction = random.random(100)
        x, y = np.c_[np.ones(100), 1.7e9 + span * fraction], 20 * fraction + random.normal(size=100)
        method = ox.interior_point(lower=np.array([-np.inf, 0]))
        found = ox.minimize(squared, jnp.zeros(2), method, args=(x, y))
        loss = functools.partial(squared, x=x, y=y)
        assert not is_false(found, loss, lowest(squared, x, y))
        assert loss(np.asarray(found.params, float)) <= loss(np.zeros(2))
        assert found.value == pytest.approx(loss(np.asarray(found.params, float)), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_large_sums_and_small_parameters(method):
    def solve(unit, *limits):
        def loss(x):
            return jnp.sum((x / unit - np.array([1, 4])) ** 2)

        def ineq(x):
            return [x.sum() / unit - limits[0], *(lower - x.sum() for lower in limits[1:])]

        return ox.minimize(loss, jnp.zeros(2), method(ineq=ineq))

    assert status(solve(1.0, 1e6, 1e6 + 1)) == "INFEASIBLE"
    small = solve(1e-9, 3.0)
    assert small.success
    assert_close(small.params / 1e-9, np.array([0, 3]))
    assert_close(ox.multipliers(small.state).ineq, [2])


@pytest.mark.slow
def test_a_barrier_leaves_nothing_of_a_small_residual_also_from_an_earlier_state():
    random = np.random.default_rng(0)
    x, truth = random.normal(size=(300, 100)), np.maximum(random.normal(size=100), 0)
    start, state = jnp.zeros(100), None
    for _ in range(2):
        y = x @ truth + 1e-3 * random.normal(size=300)
        found = ox.minimize(squared, start, ox.interior_point(lower=0.0), args=(x, y), state=state)
        best = scipy.optimize.nnls(x, y)[0]
        assert found.success
        assert_close(found.params, best, 1e-6)
        assert np.array_equal(found.params == 0, best == 0)
        start, state = found.params, found.state


def test_rounding_leaves_a_large_inequality_satisfied():
    weights = np.array([1234.5, 987.6, 3141.5])
    method = ox.interior_point(ineq=lambda x, w: w @ x - 7e6)
    found = ox.minimize(lambda x, w: jnp.sum((x - 3000) ** 2), jnp.ones(3), method, args=(weights,))
    assert found.success
    assert -5 < weights @ np.asarray(found.params, float) - 7e6 <= 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_nearly_dependent_constraints_are_solved_and_not_called_infeasible(method):
    faces = np.arange(1.0, 7)

    def eq(p, values, mean):
        return jnp.stack([p.sum() - 1, values @ p - mean])

    def gibbs(rate):
        return scipy.special.softmax(rate * faces)

    best = gibbs(scipy.optimize.brentq(lambda rate: gibbs(rate) @ faces - 4.5, 0, 1))
    for offset in (0, 1e3, 2e3, 1e4):
        found = ox.minimize(
            lambda p, *_: p @ jnp.log(p),
            np.full(6, 1 / 6),
            method(eq=eq, lower=1e-12),
            args=(offset + faces, offset + 4.5),
        )
        assert found.success
        np.testing.assert_allclose(found.params, best, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_budget_that_float32_cannot_meet_exactly_still_ends_at_the_optimum(method):
    variances, budget = np.random.default_rng(0).uniform(0.01, 0.1, 8), 1e7
    optimizer = method(eq=lambda x: x.sum() - budget, lower=0.0)
    found = ox.minimize(lambda x: variances @ x**2, np.full(8, budget / 8), optimizer)
    np.testing.assert_allclose(found.params, budget / variances / (1 / variances).sum(), rtol=1e-4)
