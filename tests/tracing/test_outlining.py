"""A long function is compiled once for all the places that evaluate it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import optax_ext as ox
from optax_ext._src.compat import xla_cpu
from optax_ext._src.tracing import capture, outlining
from optax_ext._src.tracing.widening import Function

pytestmark = [
    pytest.mark.skipif(not xla_cpu.can_outline(), reason="needs a CPU, and jax 0.11.1"),
    pytest.mark.usefixtures("quick_compilation"),
]
TIMES = np.linspace(0, 3, 40)
VALUES = np.exp(-TIMES) + np.random.default_rng(0).normal(0.5, 0.05, len(TIMES))


def misfit(x, xp=jnp, count=None):
    pairs = zip(TIMES[:count], VALUES[:count], strict=True)
    return sum((x[0] * xp.exp(-x[1] * t) + x[2] - y) ** 2 for t, y in pairs)


def is_outlined(function, x, *, runs_now=True, allowed=True):
    with outlining.allowed(allowed):
        traced = capture.trace(function, x, runs_now=runs_now)
    return xla_cpu.any_outlined(Function.of(traced, x).equations())


def test_only_a_long_function_of_small_arrays_in_an_eager_solve_is_outlined():
    x = np.ones(3, "f4")
    assert is_outlined(misfit, x)
    assert is_outlined(jax.jit(misfit), x)
    assert not is_outlined(lambda x: misfit(x, count=5), x)
    assert not is_outlined(misfit, np.ones((3, 2000), "f4"))
    assert not is_outlined(misfit, x, runs_now=False)
    assert not is_outlined(misfit, x, allowed=False)


def test_a_solve_with_it_agrees_with_scipy_and_sees_new_data(monkeypatch):
    outlined, built = xla_cpu.outlined, []
    monkeypatch.setattr(xla_cpu, "outlined", lambda f: built.append(f) or outlined(f))
    for scale in (1.0, 1.5):
        solution = ox.minimize(lambda x, s=scale: misfit(s * x), np.ones(3), ox.bfgs())
        peer = scipy.optimize.minimize(misfit, np.ones(3), args=(np,), jac="3-point", tol=1e-12)
        assert solution.success
        np.testing.assert_allclose(solution.params, peer.x / scale, rtol=2e-6)
        assert len(built) == 3  # The function, and in float64 its gradient and its Hessian.
