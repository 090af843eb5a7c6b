"""The certificate of a minimum, without constraints or within bounds: Newton's method as a test.

A point passes if the Hessian is positive definite and the Newton step would change no digit. Where
rounding keeps the step from vanishing, or the Hessian is singular, it passes if the decrement is
rounding too and `probes` finds no way down. Where the test fails, the step is taken. No test
depends on the parameters' units.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.core import trees
from optax_ext._src.core.protocol import first_status
from optax_ext._src.core.status import Status
from optax_ext._src.termination import newton_step, probes, tolerances
from optax_ext._src.termination.candidate import Candidate, Verdict, relative_length, typical_size
from optax_ext._src.termination.derivatives import Evaluate, Evaluation, LocalModel, Objective
from optax_ext._src.termination.newton_step import NewtonStep
from optax_ext._src.termination.stall import StallCounter
from optax_ext._src.termination.tolerances import ROUNDINGS, Precision, max_gap, value_noise
from optax_ext._src.tracing import interrupts, rare, widening
from optax_ext._src.types import PyTree

# Whatever `max_steps` is, a test may take this many Newton steps,
MIN_STEPS = 100
# and this many Hessian-vector products for each step that it may take.
PRODUCTS_PER_STEP = 40
# The line search backtracks within these factors (Dennis and Schnabel, 1983, algorithm A6.3.1),
# and to at most this many typical sizes.
MIN_BACKTRACK, MAX_BACKTRACK, MAX_STEP = 0.1, 0.5, 1e3
MAX_TRIALS = 50
# It doubles a step that leaves this fraction of the slope, as at a flat minimum or on an asymptote.
CURVATURE_CONDITION = 0.25
# Newton's step towards the minimum of xᵖ is x / (p − 1). A parameter that has shrunk so far from
# its start, and whose step is still that of a power up to 20, is tried at exactly 0.
SHRUNK, MIN_STEP_TO_ZERO = 1e-2, 0.05


def certify(
    candidate: Candidate,
    evaluate: Evaluate,
    *,
    is_root: bool = False,
    prepare: Callable[..., tuple[PyTree, Array]] | None = None,
) -> Verdict:
    """Refines the candidate, and tests the result as the user's dtype holds it.

    With `is_root`, the objective is the squared residual of a system of equations.
    `prepare(objective, x, start, is_due, max_steps, precision)` improves the point first, and
    also returns whether it ran out of steps.
    """
    params = candidate.params
    traced = Objective.trace(evaluate, params)
    coordinates, returned = traced.coordinates, candidate.precision
    given = coordinates.encode(params), coordinates.encode(candidate.start)
    seed = jnp.ones((), trees.scalar_type(params))
    is_due = candidate.is_due

    def body(cast: widening.Cast, precision: Precision, *functions: Any) -> Verdict:
        x, start = cast(given)
        objective = traced.bind(functions, cast(seed))
        start_value = cast(candidate.start_value)
        is_spent: Any = False
        if prepare is not None:
            x, is_spent = prepare(objective, x, start, is_due, candidate.max_steps, precision)
        found = refine(objective, x, start, start_value, is_due, candidate.max_steps, precision)
        x = coordinates.rounded(found.x)
        at = objective.evaluate(x)
        decrease = 0 * at.value if start_value is None else jnp.abs(start_value - found.value)
        # At a flat minimum the curvature gives no scale.
        variation = found.variation + float(returned.eps) * decrease
        gap = jnp.maximum(at.value - found.value + found.decrement, 0)
        # A minimum of 0, approached from afar and right to the last digit, passes at any scale.
        scale = found.variation if is_root else jnp.minimum(found.variation, decrease)
        last_digit = (ROUNDINGS * float(returned.eps)) ** 2 * scale
        is_exact = jnp.maximum(gap, jnp.abs(found.value)) <= last_digit
        is_close = is_exact | (gap <= max_gap(found.value, variation))
        is_minimum = found.status == int(Status.CONVERGED)
        # An asymptote at 0 is lost in rounding before it is seen to fade.
        has_levelled = found.decrement < value_noise(decrease, precision.eps)
        has_levelled &= jnp.abs(found.value) < value_noise(decrease, precision.eps)
        status = first_status(
            (~jnp.isfinite(at.value), Status.NONFINITE),
            (is_spent, Status.MAX_STEPS),
            (is_minimum & ~is_close, Status.STALLED),
            (~is_minimum & has_levelled, Status.PLATEAU),
            (True, found.status),
        )
        return Verdict(x, at.value, trees.max_norm(at.grad), status, at.grad, found.is_isolated)

    found = candidate.run_widened(body, traced.functions, returned)
    x, grad = (coordinates.decode(part) for part in (found.params, found.grad))
    value, residual = (part.astype(seed.dtype) for part in (found.value, found.residual))
    # A run that had no line search, or whose line search did not fail, has only stalled.
    has_failed = found.status == int(Status.LINESEARCH_FAILED)
    has_stalled = has_failed & (candidate.status != found.status)
    status = first_status((has_stalled, Status.STALLED), (True, found.status))
    return Verdict(x, value, residual, status, grad, found.is_isolated)


class Refined(NamedTuple):
    x: PyTree
    value: Array
    decrement: Array
    variation: Array  # Of the objective, as `tolerances.max_gap` takes it.
    is_isolated: Array  # Whether the Hessian is positive definite.
    status: Array  # `LINESEARCH_FAILED` if the decrement predicted a reduction that no step found.


class _Loop(NamedTuple):
    found: Refined
    was_hidden: Array  # Whether rounding hid the last step's gain.
    stall: StallCounter
    num_products: Array
    saddle: Refined  # Unless it is `RUNNING`, a point that passed with an indefinite Hessian.


def refine(
    objective: Objective,
    x: PyTree,
    start: PyTree,
    start_value: Array | None,
    is_due: Array,
    max_steps: Any,
    precision: Precision,
) -> Refined:
    """Returns a certified minimum near `x`, or the lowest point found and why it is none."""
    eps, max_steps = precision.eps, jnp.maximum(jnp.asarray(max_steps, jnp.int32), MIN_STEPS)
    max_products = PRODUCTS_PER_STEP * jnp.minimum(max_steps, 2**30 // PRODUCTS_PER_STEP)

    def body(state: _Loop) -> _Loop:
        x = state.found.x
        at, sizes = objective.evaluate(x), typical_size(x, start)
        model = LocalModel(objective, x, at, sizes, precision)
        if objective.newton_step is not None:
            newton = objective.newton_step(model)
        elif objective.coordinates.is_flat:
            newton = newton_step.dense(model)
        else:
            newton = newton_step.matrix_free(model, max_products - state.num_products)
        noise = _Noise.of(model, newton)
        relative_step = relative_length(newton.step, sizes)
        is_short = newton.is_definite & (relative_step <= precision.quadratic_rtol)
        passes = newton.is_definite & _is_negligible(model, newton)
        # Where a loss has saturated, its slope can round to 0 while some curvature is left.
        unit = 1 if start_value is None else jnp.maximum(jnp.abs(start_value - at.value), 1)
        is_faint = (trees.max_norm(newton.diagonal) > 0) & (noise.cancellation < eps**1.5 * unit)
        passes, is_short = passes & ~is_faint, is_short & ~is_faint
        stall = state.stall.after(newton.decrement, -at.value, float(precision.returned.eps))
        is_idle = state.was_hidden & ~(newton.decrement < state.found.decrement / 2)

        searches = ~passes & ~is_idle & ~stall.spent
        step = _line_search(model, newton.step, start, noise, searches)
        passes |= is_short & ~step.moved
        target = trees.where(passes, model.along(1, newton.step), step.x)
        status = first_status((passes, Status.CONVERGED))

        is_stuck = ~passes & ~step.moved
        target, value, status, uphill = rare.run_if(
            is_stuck,
            lambda _: probes.probe(model, newton, noise.value, stall.spent),
            (target, step.value, status, target),
        )
        num_products = state.num_products + newton.num_products
        huge = tolerances.huge(precision.returned)
        has_escaped = trees.max_norm(target) > huge
        status = first_status(
            (~jnp.isfinite(value), Status.NONFINITE),
            ((value < -huge) | (has_escaped & (value < 0)), Status.UNBOUNDED),
            (has_escaped, Status.PLATEAU),
            (status != int(Status.RUNNING), status),
            ((stall.num_steps >= max_steps) | (num_products >= max_products), Status.MAX_STEPS),
        )
        variation = newton.variation + noise.cancellation
        # Along a direction without curvature, a gain below the noise would have gone unseen.
        decrement = newton.decrement + jnp.where(is_stuck, noise.value, 0)
        found = Refined(target, value, decrement, variation, newton.is_definite, status)
        # The way down from a saddle may be a valley so narrow and curved that no straight probe
        # sees it. So the search starts again from its side, once.
        restarts = (status == int(Status.CONVERGED)) & newton.is_indefinite
        restarts &= state.saddle.status == int(Status.RUNNING)
        again = found._replace(x=uphill, status=jnp.int32(Status.RUNNING))
        return trees.where(
            restarts,
            _Loop(again, jnp.array(False), StallCounter.init(value), num_products, found),
            _Loop(found, step.moved & step.is_hidden, stall, num_products, state.saddle),
        )

    zero = jnp.zeros((), trees.scalar_type(x))
    status = jnp.where(is_due, jnp.int32(Status.RUNNING), jnp.int32(Status.STALLED))
    first = Refined(x, zero, zero, zero, jnp.array(False), status)
    no_saddle = first._replace(status=jnp.int32(Status.RUNNING))
    found, *_, saddle = interrupts.while_loop(
        lambda state: state.found.status == int(Status.RUNNING),
        body,
        _Loop(first, jnp.array(False), StallCounter.init(zero), jnp.int32(0), no_saddle),
    )
    # If nothing lower lies that way, the negative curvature was rounding.
    has_escaped = found.value < saddle.value - saddle.decrement
    return trees.where((saddle.status == int(Status.RUNNING)) | has_escaped, found, saddle)


class _Noise(NamedTuple):
    value: Array  # The value's rounding, and what rounding the parameters does to it.
    cancellation: Array  # That of a value whose terms are as large as the curvature suggests.

    @classmethod
    def of(cls, model: LocalModel, newton: NewtonStep) -> "_Noise":
        value, precision = model.at.value, model.precision
        terms = trees.total(lambda h, size: h * size * size, newton.diagonal, model.sizes)

        def of_terms(eps: float) -> Array:
            cap = eps**0.25 * max_gap(value, newton.variation)
            return jnp.minimum(ROUNDINGS * eps * terms, cap)

        # A value that has cancelled to 0, as a divergence does, keeps the rounding of its terms.
        # Its constants have the user's precision, so it is 0 only to that.
        has_cancelled = jnp.abs(value) <= of_terms(float(precision.returned.eps))
        roundoff = ROUNDINGS * precision.eps
        rounding = value_noise(value, precision.eps) + roundoff**2 * terms
        rounding += jnp.where(has_cancelled, of_terms(precision.eps), 0)
        return cls(rounding, roundoff * terms)


def _is_negligible(model: LocalModel, newton: NewtonStep) -> Array:
    objective, x, at, _, precision = model
    if objective.coordinates.is_flat:
        rtol = precision.step_rtol
        return trees.all_true(lambda d, x: jnp.abs(d) <= rtol * jnp.abs(x), newton.step, x)
    # Another step would cost a whole linear solve, and this one is still taken.
    rtol = precision.quadratic_rtol
    is_short = trees.all_true(
        lambda d, x: jnp.abs(d) <= rtol * jnp.abs(x).max(initial=0), newton.step, x
    )
    return is_short & (newton.decrement <= value_noise(at.value, float(precision.returned.eps)))


class _Step(NamedTuple):
    x: PyTree
    value: Array
    moved: Array
    is_hidden: Array


class _Search(NamedTuple):
    best: _Step
    length: Array
    num_trials: Array  # The trial at 0 is number −1.
    not_done: Array


def _line_search(
    model: LocalModel, step: PyTree, start: PyTree, noise: _Noise, searches: Array
) -> _Step:
    """Searches the projection of the Newton step onto the bounds."""
    x, at = model.x, model.at

    def tends_to_zero(x: Array, d: Array, start: Array) -> Array:
        has_shrunk = (jnp.abs(x) <= SHRUNK * jnp.abs(start)) | (start == 0)
        return has_shrunk & (x != 0) & (jnp.abs(d) >= MIN_STEP_TO_ZERO * jnp.abs(x))

    vanishing = jax.tree.map(tends_to_zero, x, step, start)
    relative_step = relative_length(step, model.sizes)
    first = jnp.ones_like(relative_step)
    slope, to_bound = trees.dot(at.grad, step), _first_breakpoint(x, step, at)

    def body(state: _Search) -> _Search:
        at_zero, is_first = state.num_trials < 0, state.num_trials <= 0
        trial = trees.add_scale(x, state.length, step)
        trial = at.clip(jax.tree.map(lambda v, y: jnp.where(at_zero & v, 0, y), vanishing, trial))
        found = model.trial(trial)
        rise, new_slope = found.value - at.value, trees.dot(found.grad, step)
        decreases = found.value < state.best.value - noise.value
        # Where rounding hides the gain, the slope shows it (Hager and Zhang, 2005).
        is_flatter = jnp.abs(new_slope) <= -slope / 2
        is_level = (rise <= noise.value) | (is_flatter & (rise <= noise.cancellation))
        taken = decreases | (is_first & is_level & (~at_zero | is_flatter))
        best = trees.where(taken, _Step(trial, found.value, taken, ~decreases), state.best)

        is_steep = new_slope < CURVATURE_CONDITION * slope
        extends = decreases & is_steep & (state.length >= first) & ~at_zero
        parabola = -slope * state.length / (2 * (rise - slope * state.length))
        shorter = state.length * jnp.fmin(jnp.fmax(parabola, MIN_BACKTRACK), MAX_BACKTRACK)
        shorter = jnp.minimum(shorter, MAX_STEP / relative_step)
        shorter = jnp.where(to_bound < state.length, jnp.maximum(shorter, to_bound), shorter)
        retreats = ~best.moved & (at_zero | (-slope * shorter > noise.value))
        length = jnp.where(at_zero, first, jnp.where(extends, 2 * state.length, shorter))
        not_done = (extends | retreats) & (state.num_trials < MAX_TRIALS)
        return _Search(best, length, state.num_trials + 1, not_done)

    unmoved = _Step(x, at.value, jnp.array(False), jnp.array(False))
    num_trials = jnp.where(trees.all_true(jnp.logical_not, vanishing), jnp.int32(0), -1)
    initial = _Search(unmoved, first, num_trials, searches & (relative_step > 0))
    return lax.while_loop(lambda state: state.not_done, body, initial).best


def _first_breakpoint(x: PyTree, step: PyTree, at: Evaluation) -> Array | float:
    """Returns the multiple of `step` at which a parameter first reaches a bound."""
    if at.bounds is None:
        return jnp.inf

    def rate(x: Array, d: Array, low: Array, high: Array) -> Array:
        gap = jnp.where(d > 0, high, low) - x
        return jnp.where(gap == 0, 0, d / jnp.where(gap == 0, 1, gap))

    return 1 / trees.largest(rate, x, step, *at.bounds)
