"""The line search of Nocedal and Wright, algorithms 3.5 and 3.6, as one loop.

Each iteration evaluates one trial step. The `low` end has sufficient decrease and a negative slope.
The search extrapolates until it finds a `high` end past the minimum, and then interpolates (the
zoom phase). Unlike in the book, `low` is always the shorter step, and a trial whose value or slope
is not finite is a `high` end.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.compat.xla_cpu import materialize
from optax_ext._src.core import trees
from optax_ext._src.termination.tolerances import value_noise
from optax_ext._src.types import PyTree, Scalar

# The safeguards are our own, exercised by bench/solving_power.py.
# An interpolated step lies between these fractions of the bracket.
MIN_FRACTION = 0.1
MAX_FRACTION = 0.9
MIN_FRACTION_FROM_ZERO = 1e-6  # While `low` is t = 0, since t = 1 may be far too long.
# An extrapolated step lies between these multiples of the last. `_expansion_factor` scales the
# upper one.
MIN_EXTRAPOLATION = 1.2
MAX_EXTRAPOLATION = 4


class Conditions(NamedTuple):
    decrease: Scalar  # c₁ in f(t) ≤ f(0) + c₁ t f′(0).
    curvature: Scalar | None  # c₂ in |f′(t)| ≤ c₂ |f′(0)|. None only backtracks.
    max_evaluations: Scalar


class Trial(NamedTuple):
    step: Array
    value: Array
    slope: Array  # The directional derivative f′(t).


class SearchResult(NamedTuple):
    step: Array  # 0 if no trial descended.
    value: Array
    grad: PyTree
    num_evaluations: Array
    unexplained_increase: Array  # The largest increase at a step where f′ stayed near f′(0).


class _SearchState(NamedTuple):
    step: Array  # The next to try.
    low: Trial
    high: Trial  # Its step is infinite until there is one.
    best: SearchResult
    not_done: Array


def search(
    conditions: Conditions,
    evaluate: Callable[[Array], tuple[Array, PyTree]],
    params: PyTree,
    direction: PyTree,
    value: Array,
    grad: PyTree,
    noise: Array,
    max_step: Array | None = None,
) -> SearchResult:
    """Returns a step that meets `conditions`, or else the lowest with sufficient decrease.

    `evaluate(t)` gives the value and gradient at step t. The first trial is t = 1. `noise` is the
    value's rounding error, beyond what its size explains.
    """
    dtype = trees.scalar_type(params)
    eps = float(trees.precision(params, value).eps)
    # The step is piecewise constant in these, and reverse mode cannot enter the loop.
    c1, c2 = jax.tree.map(
        lambda c: lax.stop_gradient(jnp.asarray(c, dtype)),
        (conditions.decrease, conditions.curvature),
    )
    zero = jnp.zeros((), dtype)
    tiny = trees.precision(params).tiny
    relative_speed, slope = trees.totals(
        lambda x, d, g: (abs(d) / (abs(x) + tiny**0.5), g * d),
        params,
        direction,
        grad,
        num_maxima=1,
    )
    start = Trial(zero, jnp.asarray(value, dtype), slope)
    noise = noise + value_noise(start.value, eps)
    # Two steps closer than this round to the same point.
    min_step = float(trees.precision(params).eps) / jnp.maximum(relative_speed, tiny)

    def body(state: _SearchState) -> _SearchState:
        value, grad = materialize(evaluate(state.step))
        trial = Trial(state.step, value.astype(dtype), trees.dot(grad, direction))
        reduction = start.value - trial.value
        finite = jnp.isfinite(trial.value) & jnp.isfinite(trial.slope)
        armijo = finite & (reduction > 0) & (reduction >= -c1 * trial.step * start.slope)
        # Where rounding hides the decrease: Hager and Zhang's approximate Wolfe test, 2005.
        is_hidden = jnp.abs(reduction) <= noise
        approximate_armijo = is_hidden & (trial.slope <= (2 * c1 - 1) * start.slope)
        sufficient_decrease = armijo | (finite & approximate_armijo)
        if c2 is None:
            accepted = sufficient_decrease
        else:
            # Off a saddle there is no first slope to compare with, so the mean slope stands in.
            reference_slope = jnp.where(start.slope == 0, reduction / trial.step, -start.slope)
            accepted = sufficient_decrease & (jnp.abs(trial.slope) <= c2 * reference_slope)
        is_above_low = trial.value > state.low.value + noise
        overshot = ~sufficient_decrease | (trial.slope > 0) | is_above_low
        if max_step is not None:
            accepted |= ~overshot & (trial.step >= max_step)

        num_evaluations = state.best.num_evaluations + 1
        is_best = accepted | (armijo & (trial.value < state.best.value))
        is_nearly_linear = finite & (jnp.abs(trial.slope - start.slope) <= -start.slope / 2)
        increase = jnp.where(is_nearly_linear, -reduction, 0)
        unexplained_increase = jnp.maximum(state.best.unexplained_increase, increase)
        incumbent = state.best.step, state.best.value, state.best.grad
        step, value, grad = trees.where(is_best, (trial.step, trial.value, grad), incumbent)
        best = SearchResult(step, value, grad, num_evaluations, unexplained_increase)
        low, high = trees.where(overshot, (state.low, trial), (trial, state.high))
        margin = min_step + 2 * eps * low.step

        def next_step() -> Array:
            interpolated = _interpolate(low, high, noise, num_evaluations)
            extrapolated = _extrapolate(state.low, low, num_evaluations)
            step = jnp.where(high.step < jnp.inf, interpolated, extrapolated)
            return jnp.clip(step, low.step + margin, high.step - margin)

        # Most first trials are accepted, and on a small problem these divisions outweigh them.
        step = lax.cond(accepted, lambda: state.step, next_step)
        not_done = ~accepted & (num_evaluations < conditions.max_evaluations) & (step < jnp.inf)
        not_done &= high.step - low.step > 2 * margin
        step = step if max_step is None else jnp.minimum(step, max_step)
        return _SearchState(step, low, high, best, not_done)

    first_step = jnp.maximum(min_step, 1)
    initial = _SearchState(
        first_step if max_step is None else jnp.minimum(first_step, max_step),
        start,
        start._replace(step=zero + jnp.inf),
        SearchResult(zero, start.value, grad, jnp.int32(0), zero),
        (start.slope <= 0) & (relative_speed > 0) & jnp.isfinite(start.value + start.slope),
    )
    return lax.while_loop(lambda state: state.not_done, body, initial).best


def _interpolate(low: Trial, high: Trial, noise: Array, num_evaluations: Array) -> Array:
    """Returns the safeguarded minimiser of the cubic through both ends.

    This is equation 3.59 of Nocedal and Wright, with the bracket mapped to [0, 1].
    """
    width = high.step - low.step
    slope_low, slope_high = low.slope * width, high.slope * width
    increase = high.value - low.value
    increase = jnp.where(jnp.abs(increase) <= noise, (slope_low + slope_high) / 2, increase)
    # Unscaled, the squares could overflow.
    size = jnp.abs(slope_low) + jnp.abs(slope_high) + jnp.abs(increase)
    slope_low, slope_high, increase = slope_low / size, slope_high / size, increase / size
    d1 = slope_low + slope_high - 3 * increase
    d2 = jnp.sqrt(d1 * d1 - slope_low * slope_high)
    cubic = (d2 + d1 - slope_low) / (2 * d2 + slope_high - slope_low)
    # After a steep increase the cubic step is too long and the quadratic one too short, so take
    # their mean (Moré and Thuente, 1994, section 4, case 1).
    quadratic = slope_low / (2 * (slope_low - increase))
    fraction = jnp.where((increase > 0) & (quadratic < cubic), (cubic + quadratic) / 2, cubic)
    fallback = jnp.where(low.step > 0, 0.5, 0.5 / _expansion_factor(num_evaluations, width.dtype))
    min_fraction = jnp.where(low.step > 0, MIN_FRACTION, MIN_FRACTION_FROM_ZERO).astype(width.dtype)
    clipped = jnp.clip(fraction, min_fraction, MAX_FRACTION)
    fraction = jnp.where(jnp.isfinite(fraction), clipped, fallback)
    return low.step + fraction * width


def _extrapolate(earlier: Trial, low: Trial, num_evaluations: Array) -> Array:
    """Returns the safeguarded secant step towards f′(t) = 0."""
    rising = low.slope > earlier.slope
    secant = low.step + (low.step - earlier.step) * low.slope / (earlier.slope - low.slope)
    max_step = low.step * MAX_EXTRAPOLATION * _expansion_factor(num_evaluations, low.step.dtype)
    return jnp.where(rising, jnp.clip(secant, MIN_EXTRAPOLATION * low.step, max_step), max_step)


def _expansion_factor(num_evaluations: Array, dtype: jnp.dtype) -> Array:
    """Returns a factor that grows with each trial, so that a few trials reach any scale."""
    return (num_evaluations * num_evaluations).astype(dtype)
