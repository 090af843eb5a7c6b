"""`em` and `online_em` on models that are written as a user would write them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from jax.flatten_util import ravel_pytree
from jax.scipy.stats import norm
from support import assert_close, assert_same, slow_except

import optax_ext as ox

pytestmark = pytest.mark.usefixtures("quick_compilation")


def lifetimes(limit, seed=0):
    """Log-normal, and seen only up to `limit`."""
    logs = np.random.default_rng(seed).normal(2, 0.7, 400)
    return np.minimum(logs, limit), logs > limit


def censored_e_step(params, logs, censored):
    mean, sd = params["mean"], jnp.sqrt(params["variance"])
    z = (logs - mean) / sd
    hazard = jnp.exp(norm.logpdf(z) - norm.logsf(z))
    first = jnp.where(censored, mean + sd * hazard, logs)
    second = jnp.where(censored, mean**2 + sd**2 + sd * (logs + mean) * hazard, logs**2)
    value = jnp.where(censored, norm.logsf(z), norm.logpdf(logs, mean, sd)).sum()
    return (first.mean(), second.mean()), value


def censored_m_step(stats, *data):
    return {"mean": stats[0], "variance": stats[1] - stats[0] ** 2}


def with_gaps():
    random = np.random.default_rng(0)
    x = random.normal(size=(200, 3)) @ [[1, 0.8, 0.3], [0, 0.6, -0.5], [0, 0, 0.4]] + [1, -2, 0]
    seen = random.random(x.shape) > 0.35
    return np.where(seen, x, 0), seen.astype(float)


def gaps_e_step(params, x, seen):
    mean, covariance = params

    def row(x, seen):
        known = covariance * jnp.outer(seen, seen) + jnp.diag(1 - seen)
        gain, offset = covariance * seen @ jnp.linalg.inv(known), (x - mean) * seen
        filled = mean + gain @ offset
        second = jnp.outer(filled, filled) + covariance - gain * seen @ covariance
        value = -(offset @ jnp.linalg.solve(known, offset) + jnp.log(jnp.linalg.det(known))) / 2
        return filled, second, value

    first, second, values = jax.vmap(row)(x, seen)
    return (first.mean(axis=0), second.mean(axis=0)), values.sum()


def gaps_m_step(stats, *data):
    return stats[0], stats[1] - jnp.outer(stats[0], stats[0])


CENSORED, START = (censored_e_step, censored_m_step), {"mean": 0.0, "variance": 1.0}


def maximum(log_likelihood, start):
    """Returns the point and the value that SciPy's BFGS finds."""
    flat, unravel = ravel_pytree(start)
    loss = jax.jit(jax.value_and_grad(lambda x: -log_likelihood(unravel(x))))
    found = scipy.optimize.minimize(loss, flat, jac=True, tol=1e-12)
    return unravel(found.x), -found.fun


@pytest.mark.slow
def test_censored_lifetimes_reach_the_maximum_and_acceleration_saves_two_thirds(x64):
    data, counts = lifetimes(1.2), []  # Seven in eight are censored, so plain EM is slow.
    best = maximum(lambda p: censored_e_step(p, *data)[1], {"mean": 2.0, "variance": 0.5})
    for accelerate in (False, True):
        method = ox.em(*CENSORED, accelerate=accelerate)
        found = ox.solve(method, START, args=data, history=True, max_steps=3000)
        assert found.success
        assert_close((found.params, found.value), best, 1e-6)
        assert np.diff(found.history.value).min() > -1e-11
        counts.append(found.state.num_e_steps)
    assert counts[1] <= counts[0] / 3


@pytest.mark.slow
def test_a_gaussian_with_missing_entries_reaches_the_maximum(x64):
    start, data = (jnp.zeros(3), jnp.eye(3)), with_gaps()
    (mean, root), _ = maximum(lambda p: gaps_e_step((p[0], p[1] @ p[1].T), *data)[1], start)
    for accelerate in (False, True):
        found = ox.solve(ox.em(gaps_e_step, gaps_m_step, accelerate=accelerate), start, args=data)
        assert found.success
        assert_close(found.params, (mean, root @ root.T), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("accelerate", [False, True])
def test_the_likelihood_never_falls_from_random_starts_in_float32(accelerate):
    method, data = ox.em(*CENSORED, accelerate=accelerate), lifetimes(1.8)
    random, variances = np.random.default_rng(0), []
    for mean, variance in zip(random.normal(2, 1, 16), random.uniform(0.3, 9, 16), strict=True):
        start = {"mean": mean, "variance": variance}
        found = ox.solve(method, start, args=data, history=True, max_steps=1500)
        assert found.success
        assert np.diff(found.history.value).min() > -1e-3
        variances.append(found.params["variance"])
    assert np.ptp(variances) < 1e-3


def test_steps_are_the_plain_loops_and_go_on_from_a_state(x64):
    data, method, expected = lifetimes(2.0), ox.em(*CENSORED), START
    for _ in range(5):
        expected = censored_m_step(censored_e_step(expected, *data)[0])
    part = ox.solve(method, START, args=data, max_steps=2, state=method.init(START))
    found = ox.solve(method, part.params, args=data, max_steps=3, state=part.state)
    stats, value = censored_e_step(expected, *data)
    distance = max(abs(censored_m_step(stats)[name] - expected[name]) for name in START)
    assert_close((found.params, found.value, found.residual), (expected, value, distance), 1e-12)
    assert found.state.num_e_steps == 6

    # Other data have a lower likelihood, which is no fault of the steps.
    other = ox.solve(method, part.params, args=lifetimes(9.0, seed=1), state=part.state)
    assert other.success
    assert_close(other.params["mean"], lifetimes(9.0, seed=1)[0].mean(), 1e-9)


@pytest.mark.parametrize("accelerate", slow_except([False, True], False))
def test_a_faulty_step_is_reported_and_not_taken(accelerate):
    def m_step(stats, logs, censored, scale):
        return {"mean": stats[0], "variance": scale * (stats[1] - stats[0] ** 2)}

    def e_step(params, logs, censored, scale):
        return censored_e_step(params, logs, censored)

    method, data = ox.em(e_step, m_step, accelerate=accelerate), lifetimes(2.5)
    found = ox.solve(method, START, args=(*data, 0.5), history=True)
    assert found.status == ox.Status.NOT_MONOTONE
    assert "m_step" in repr(found)
    assert np.diff(found.history.value).min() > -1e-3
    assert_close(found.value, censored_e_step(found.params, *data)[1])
    broken = ox.solve(method, START, args=(*data, -1.0), history=True)
    assert broken.status == ox.Status.NONFINITE
    assert_close(broken.params, START, 0)


def test_an_extrapolation_keeps_a_probability_in_range_at_a_maximum_on_the_boundary(x64):
    """Below a share of 0 this likelihood is finite, and higher."""
    ratios = np.array([0.5, 1.4, 0.9, 1.1])

    def e_step(share):
        mixed = share * ratios + 1 - share
        return jnp.mean(share * ratios / mixed), jnp.log(mixed).sum()

    found = ox.solve(ox.em(e_step, lambda share: share, accelerate=True), 0.5, history="params")
    assert found.success
    assert 0 <= found.history.params.min() < 1e-9


@pytest.mark.slow
def test_in_float32_neither_a_slow_drift_nor_a_noisy_likelihood_misleads(optimised_compilation):
    def e_step(params, counts):
        logs = jnp.log(params[0]) + jax.scipy.stats.poisson.logpmf(counts[:, None], params[1])
        return jax.nn.softmax(logs), jax.nn.logsumexp(logs, axis=1).sum()

    def m_step(shares, counts):
        return shares.mean(axis=0), counts @ shares / shares.sum(axis=0)

    def run(rates, accelerate):
        counts = np.random.default_rng(0).poisson(np.repeat(rates, 1000)).astype("f")
        start, method = (jnp.array([0.4, 0.6]), rates * [0.99, 1.01]), methods[accelerate]
        return ox.solve(method, start, args=(counts,), max_steps=20_000)

    methods = {
        accelerate: ox.em(e_step, m_step, accelerate=accelerate) for accelerate in (False, True)
    }
    plain, quick = (run(np.array([2.0, 3.0]), accelerate) for accelerate in methods)
    assert_close(plain.params, quick.params, 0.02)
    for accelerate in methods:
        found = run(np.array([10_000.0, 10_150]), accelerate)
        assert found.status != ox.Status.NOT_MONOTONE
        np.testing.assert_allclose(found.params[1], [10_000, 10_150], atol=30)


def test_a_slow_drift_after_a_quick_start_is_followed_in_float32():
    rates = jnp.array([0.5, 3e-4])
    method = ox.em(lambda x: (x, -1e4 - jnp.sum((x - 1) ** 2) / 1e3), lambda x: x + rates * (1 - x))
    found = ox.solve(method, jnp.array([90.0, 0.8]), max_steps=50_000)
    assert found.success
    assert_close(found.params, np.ones(2), 1e-3)


def test_a_slow_map_is_no_success_for_its_short_steps(x64):
    method = ox.em(lambda x: (x, -((x - 2) ** 2)), lambda x: x + 1e-8 * (2 - x))
    assert ox.solve(method, 1.0).status == ox.Status.MAX_STEPS


def test_the_solution_is_differentiated_through_its_fixed_point(x64):
    def e_step(mean, total):  # Two exponential lifetimes are seen, and three are censored.
        return total + 3 * mean, -2 * jnp.log(mean) - total / mean

    def solved(total):
        found = ox.solve(ox.em(e_step, lambda stats, _: stats / 5), 1.0, args=(total,))
        return found.params, found.value

    assert_close(jax.jacrev(solved)(8.0), (1 / 2, -1 / 4), 1e-6)


@pytest.mark.slow
def test_online_em_on_a_stream_comes_near_the_maximum_and_continues():
    data = lifetimes(2.2)
    best = ox.solve(ox.em(*CENSORED), START, args=data).params
    rows = np.random.default_rng(0).integers(400, size=(3000, 8))
    batches = tuple(column[rows] for column in data)
    optimizer = ox.online_em(lambda p, batch: censored_e_step(p, *batch), censored_m_step)

    def run(params, batches, state=None):
        return ox.stream(lambda p, batch: 0.0, params, optimizer, batches, state=state)

    whole = run(START, batches)
    assert_close(whole.params, best, 0.05)
    first = run(START, tuple(column[:1500] for column in batches))
    assert_same(
        run(first.params, tuple(column[1500:] for column in batches), first.state)[:2], whole[:2]
    )


def test_online_em_with_a_harmonic_rate_is_the_running_mean():
    optimizer = ox.online_em(
        lambda mean, x: (x, 0.0),
        lambda mean, x: mean,
        learning_rate=lambda count: 1 / (count + 1),
        first_m_step=3,
    )
    x = jnp.array([1.0, 5, 3, 11])
    found = ox.stream(lambda mean, x: mean, 9.0, optimizer, x)
    assert_close((found.losses, found.params), (np.array([9, 9, 9, 3]), 5))


def test_online_em_learns_the_shapes_of_its_statistics_from_the_batch():
    method = ox.online_em(lambda p, *x: (jnp.array(x), 0.0), lambda s, x: s[0])
    x = jnp.array([1.0, 5, 3, 11])
    bare, chained = (
        ox.stream(lambda mean, x: mean, 9.0, optimizer, x).params
        for optimizer in (method, optax.chain(method))
    )
    assert_close(chained, bare)
    with pytest.raises(ValueError, match="args_like"):
        method.update(0.0, method.init(9.0), 9.0, args=(x[0],))


@pytest.mark.parametrize(
    ("e_step", "m_step", "error", "words"),
    [
        (None, jnp.sin, TypeError, "e_step must be a function"),
        (jnp.sin, jnp.sin, TypeError, "must return a pair"),
        (lambda x: (x, x), jnp.sin, TypeError, "Sum it over the rows"),
        (lambda x: (x, 0.0), jnp.sum, ValueError, "m_step's result must have the shapes"),
        (lambda x: (x, 0.0), lambda x, data: x, TypeError, "m_step cannot be called with 1"),
    ],
)
def test_bad_steps(e_step, m_step, error, words):
    with pytest.raises(error, match=words):
        ox.solve(ox.em(e_step, m_step), jnp.ones(2))
