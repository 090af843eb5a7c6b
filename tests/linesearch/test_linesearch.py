import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import rosenbrock

import optax_ext as ox


def search(linesearch, fun, x, direction):
    value, grad = jax.value_and_grad(fun)(x)
    return linesearch.update(direction, linesearch.init(x), x, value=value, grad=grad, value_fn=fun)


def counted(fun):
    seen = []

    def recording(x):
        jax.debug.callback(lambda x: seen.append(tuple(x.tolist())), x)
        return fun(x)

    return recording, seen


def wavy(x, phase):
    return jnp.sum(x * x + 3 * jnp.sin(2 * x + phase))


@jax.jit
def on_waves(x, direction, phase, curvature):
    fun = functools.partial(wavy, phase=phase)
    searches = ox.armijo(decrease=0.05), ox.wolfe(decrease=0.05, curvature=curvature)
    return [search(linesearch, fun, x, direction) for linesearch in searches]


def test_steps_meet_their_conditions_at_any_scale(x64):
    @given(st.integers(0, 10_000), st.integers(-9, 9), st.sampled_from([0.1, 0.5, 0.9]))
    def check(seed, power, curvature):
        x, phase = np.random.default_rng(seed).normal(size=(2, 3)) * 3
        value, grad = jax.value_and_grad(wavy)(x, phase)
        found = on_waves(x, -grad * 10.0**power, phase, curvature)
        for step, state in found:
            new_value, new_grad = jax.value_and_grad(wavy)(x + step, phase)
            assert new_value <= value + 0.05 * grad @ step < value
            np.testing.assert_allclose(
                [state.value, *state.grad], [new_value, *new_grad], atol=1e-9
            )
        assert found[0][1].learning_rate <= 1
        assert abs(new_grad @ step) <= curvature * abs(grad @ step)

    check()


@pytest.mark.parametrize("linesearch", [ox.armijo(), ox.wolfe()], ids=["armijo", "wolfe"])
class TestBoth:
    @pytest.mark.parametrize("beyond", [np.nan, np.inf, -np.inf])
    def test_steps_back_from_what_is_not_finite(self, linesearch, beyond):
        step, _ = search(linesearch, lambda x: jnp.where(x < 2, (x - 1) ** 2, beyond), 0.0, 1e12)
        assert 0 < step < 2

    def test_steps_back_from_a_gradient_that_is_not_finite(self, linesearch):
        step, state = search(linesearch, lambda x: jnp.sqrt(jnp.abs(x)), 1.0, -1.0)
        assert np.isfinite(state.grad)
        assert 1 + step != 0

    @pytest.mark.parametrize("direction", [1.0, np.nan, 0.0])
    def test_takes_no_step_where_none_descends(self, linesearch, direction):
        step, state = search(linesearch, lambda x: x * x, 1.0, direction)
        assert (step, state.value, state.grad, state.failures) == (0, 1, 2, 1)

    def test_a_run_evaluates_no_point_twice(self, linesearch):
        fun, seen = counted(rosenbrock)
        found = ox.minimize(
            fun, jnp.array([-1.2, 1.0]), ox.bfgs(linesearch=linesearch), max_steps=12
        )
        assert len(set(seen)) == len(seen) == 1 + found.state[-1].num_evaluations

    @pytest.mark.parametrize("start", [1.0, 0.3000001])
    def test_closing_in_on_a_kink_evaluates_no_point_twice(self, linesearch, start):
        fun, seen = counted(lambda x: jnp.abs(x - 0.3).sum())
        _, state = search(linesearch, fun, jnp.array([start]), jnp.array([-5.0]))
        assert len(set(seen)) == len(seen) == 1 + state.num_evaluations > 2


def test_a_search_that_runs_out_takes_no_step():
    step, state = search(ox.wolfe(max_evaluations=1), lambda x: x * x, 1.0, -10.0)
    assert (step, state.num_evaluations) == (0, 1)


def test_a_good_first_trial_costs_one_evaluation():
    step, state = search(ox.wolfe(), lambda x: x * x, 1.0, -0.9)
    assert (step, state.num_evaluations) == (np.float32(-0.9), 1)


def test_names_impossible_conditions():
    with pytest.raises(ValueError, match="curvature must be above decrease"):
        ox.wolfe(decrease=0.3, curvature=0.2)
    with pytest.raises(TypeError, match="linesearch must be a transformation"):
        ox.bfgs(linesearch=ox.armijo)
