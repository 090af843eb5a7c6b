import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import textbook
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from support import L1_METHODS, RULES, assert_close, path, rule

import optax_ext as ox

RANDOM = np.random.default_rng(0)
START = RANDOM.normal(0, 0.2, 12)
GRADIENTS = RANDOM.normal(size=(60, 12)) * (RANDOM.random((60, 12)) < np.geomspace(0.02, 1, 12))


def assert_matches_loop(name, settings, dtype="float64", tolerance=1e-10):
    found = path(getattr(ox, name)(**settings), START.astype(dtype), GRADIENTS.astype(dtype))
    expected = textbook.path(getattr(textbook, name)(START, **settings), GRADIENTS)
    assert_close(found, expected, tolerance)
    np.testing.assert_array_equal(found == 0, expected == 0)
    return expected


@pytest.mark.parametrize("name", L1_METHODS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
def test_matches_the_plain_loop_with_the_same_zeros(name, dtype, tolerance, x64):
    expected = assert_matches_loop(name, RULES[name], dtype, tolerance)
    assert 0 < np.count_nonzero(expected) < expected.size


@pytest.mark.parametrize("name", ["simple_truncation", "truncated_gradient", "fobos"])
def test_a_schedule_is_read_before_the_step(name, x64):
    assert_matches_loop(name, RULES[name] | {"learning_rate": lambda count: 0.5 ** (count % 4 + 1)})


def test_warm_ftrl_matches_the_plain_loop(x64):
    assert_matches_loop("ftrl", RULES["ftrl"] | {"warm_start": True})


@pytest.mark.parametrize("name", ["fobos", "rda", "ftrl"])
def test_any_penalties_match_the_plain_loop(name, x64):
    compiled = jax.jit(lambda settings, *stream: path(getattr(ox, name)(**settings), *stream))
    penalty = st.just(0.0) | st.floats(-9, 3).map(lambda exponent: 10**exponent)

    @given(st.floats(0.001, 10), penalty, penalty)
    def check(learning_rate, l1, l2):
        settings = {"learning_rate": learning_rate, "l1": l1, "l2": l2}
        expected = textbook.path(getattr(textbook, name)(START, **settings), GRADIENTS)
        assert_close(compiled(settings, START, GRADIENTS), expected, 1e-10)

    check()


@pytest.mark.parametrize(
    ("truncated", "other"),
    [
        ({"l1": 0.0, "threshold": 0.3, "every": 2}, ox.sgd(0.1)),
        ({"l1": 1.6, "threshold": 0.3, "every": 2}, ox.simple_truncation(0.1, 0.3, every=2)),
        ({"l1": 0.2}, ox.fobos(0.1, l1=0.2)),
    ],
    ids=["no-l1-is-sgd", "strong-l1-is-simple-truncation", "no-threshold-is-fobos"],
)
def test_limits_of_truncated_gradient(truncated, other, x64):
    found = path(ox.truncated_gradient(0.1, **truncated), START, GRADIENTS)
    assert_close(found, path(other, START, GRADIENTS), 1e-12)


def test_ftrl_without_penalty_is_adagrad(x64):
    steps = 0.3 / (0.5 + np.sqrt(np.cumsum(GRADIENTS**2, axis=0))) * GRADIENTS
    assert_close(path(ox.ftrl(0.3, beta=0.5), START, GRADIENTS), START - steps.cumsum(0), 1e-12)


@pytest.mark.parametrize("name", ["fobos", "rda", "ftrl"])
def test_closed_form_solves_its_argmin(name, x64):
    rate, l1, l2 = 0.4, 0.3, 0.2
    weights = np.vstack([START, path(getattr(ox, name)(rate, l1=l1, l2=l2), START, GRADIENTS)])
    for t, feature in np.ndindex(5, 12):
        g, past = GRADIENTS[: 10 * t + 1, feature], weights[: 10 * t + 1, feature]
        if name == "fobos":
            linear, pulls, centres = g[-1], 1 / rate, past[-1]
        elif name == "rda":
            linear, pulls, centres = g.mean(), 1 / (rate * np.sqrt(len(g))), past[0]
        else:
            inverse_rates = (1 + np.sqrt(np.cumsum(g**2))) / rate
            linear, pulls, centres = g.sum(), np.diff(inverse_rates, prepend=0), past

        def objective(w, linear=linear, pulls=pulls, centres=centres):
            return linear * w + l1 * abs(w) + l2 * w**2 / 2 + np.sum(pulls * (w - centres) ** 2) / 2

        best = minimize_scalar(objective, bounds=(-20, 20), options={"xatol": 1e-9}).x
        assert weights[len(g), feature] == pytest.approx(best, abs=1e-6)


@pytest.mark.parametrize(
    "optimizer",
    [ox.ftrl(0.1), ox.ftrl(0.1, l1=1, l2=1, warm_start=True), ox.ftrl(0.1, beta=0), ox.rda(0.1)],
)
def test_a_zero_gradient_keeps_a_trained_start(optimizer):
    assert_close(
        path(optimizer, jnp.array([4.0, -7.0]), jnp.zeros((3, 2)))[-1], np.array([4, -7]), 2e-7
    )


def test_ftrl_counts_a_gradient_once():
    optimizer = ox.ftrl(1.0, beta=1.0)
    update, state = optimizer.update(jnp.array(0.3), optimizer.init(0.0), 0.0)
    assert float(optax.tree.get(state, "grad_sq")) == pytest.approx(0.09)
    assert float(update) == pytest.approx(-0.3 / 1.3)


def test_ftrl_with_no_curvature_stays_at_zero():
    assert path(ox.ftrl(1.0, beta=0.0), jnp.zeros(1), jnp.zeros((2, 1))).tolist() == [[0], [0]]


def test_ftrl_keeps_a_small_gradient_beside_a_large_sum():
    """In float32, √(n + g²) − √n is 0 here, and the weight would drift."""
    gradients = np.array([1e3] + [0.1] * 20_000)
    expected = textbook.path(textbook.ftrl(np.array(5.0), 1.0), gradients)[-1]
    found = path(ox.ftrl(1.0), jnp.array(5.0), jnp.asarray(gradients))[-1]
    assert float(found) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", L1_METHODS[1:])
def test_huge_l1_zeroes_a_random_start(name):
    optimizer = getattr(ox, name)(0.1, l1=1e6)
    assert not path(optimizer, np.float32(START), np.float32(GRADIENTS)).any()


@pytest.mark.parametrize("name", L1_METHODS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_zeros_are_exact_at_the_end_of_a_chain(name, dtype):
    gradients = np.clip(GRADIENTS, -0.5, 0.5)
    expected = textbook.path(getattr(textbook, name)(START, **RULES[name]), gradients)
    chained = optax.chain(optax.clip(0.5), rule(name))
    found = path(chained, jnp.asarray(START, dtype), jnp.asarray(GRADIENTS, dtype))
    assert np.mean(expected == 0) > 0.02
    assert np.mean((found == 0) != (expected == 0)) <= (0 if dtype == "float32" else 0.01)


def test_fobos_takes_another_prox():
    def group_lasso(v, step_size):
        return v * jnp.maximum(1 - 2 * step_size / jnp.linalg.norm(v), 0)

    start = {"kept": jnp.array([3.0, 4.0]), "dropped": jnp.array([0.3, 0.4])}
    gradients = jax.tree.map(lambda leaf: jnp.zeros((1, 2)), start)
    found = path(ox.fobos(0.5, prox=group_lasso), start, gradients)
    assert_close(found["kept"][0], np.array([2.4, 3.2]))
    assert not found["dropped"].any()


def test_truncation_goes_on_after_the_step_count_stops():
    optimizer, params = ox.simple_truncation(0.1, 1.0, every=2), jnp.array(0.5)
    state = optax.tree.set(optimizer.init(params), count=jnp.int32(2**31 - 1))
    first, state = optimizer.update(0.0, state, params)
    assert (first, optimizer.update(0.0, state, params)[0]) == (0, -0.5)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ox.ftrl(0.0), ValueError, "learning_rate"),
        (lambda: ox.rda(0.0), ValueError, "learning_rate"),
        (lambda: ox.ftrl(0.1, l1=-1), ValueError, "l1"),
        (lambda: ox.simple_truncation(0.1, 0.1, every=0), ValueError, "every"),
        (lambda: ox.truncated_gradient(0.1, 0.1, every=1.5), TypeError, "every"),
        (lambda: ox.fobos(0.1, l1=1.0, prox=lambda v, _: v), ValueError, "prox or l1"),
        (lambda: ox.fobos(0.1, prox=1.0), TypeError, "prox"),
        (lambda: ox.ftrl(0.1, l1=[1, 2]).init(0.0), ValueError, "l1 of shape"),
        (lambda: ox.ftrl(0.1).update(0.0, ox.ftrl(0.1).init(0.0)), ValueError, "needs the current"),
    ],
)
def test_impossible_settings_are_named(build, error, message):
    with pytest.raises(error, match=message):
        build()
