"""One step of FISTA (Beck and Teboulle, 2009), with a step size that may grow again.

The momentum follows the step size γ, by t₊ = (1 + √(1 + 4 t² γ / γ₊)) / 2, which keeps the rate
where γ grows. So each trial extrapolates anew. The momentum restarts where it points uphill or the
value rises (O'Donoghue and Candès, 2015). Under the elastic net, each weight has its own step size,
from a diagonal scaling of the Hessian.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.compat.xla_cpu import materialize
from optax_ext._src.core import protocol, trees
from optax_ext._src.core.numerics import safe_divide
from optax_ext._src.core.protocol import Report, first_status
from optax_ext._src.core.status import Status
from optax_ext._src.linalg.equilibration import equilibrate, scaled_by
from optax_ext._src.proximal.penalty import Penalty
from optax_ext._src.termination import stall
from optax_ext._src.termination.tolerances import huge, value_noise
from optax_ext._src.tracing import branches
from optax_ext._src.tracing.widening import Function
from optax_ext._src.types import PyTree

# These are our own, and bench/proximal.py exercises them.
# Each step first tries the last step size times this,
GROWTH = 1.1
# until the gradient step is this many times the parameters, which a `prox` would lose digits to.
MAX_STEP_RATIO = 16
# A failed trial's step size falls to the inverse of the curvature, within these factors.
MIN_BACKTRACK, MAX_BACKTRACK = 1e-2, 0.5
MAX_TRIALS = 60
# Each sweep halves the logarithm of the columns' disparity, so these even out a factor of 10¹⁸.
EQUILIBRATION_SWEEPS = 6
# The scaling is computed at the start, at this step, and each time the count has grown this much.
FIRST_RESCALING, RESCALING_GROWTH = 16, 4
# Without `tol`, the certificate's Newton steps take over once this many steps have neither halved
# the residual nor set more weights to 0. At a slower rate, 1,000 steps would not give nine digits.
MAX_SLOW_STEPS, FAST_FACTOR = 30, 0.5
# With `tol`, a run has stalled after this many steps without progress, plus one for every so many
# that it took: momentum can raise the residual for as long as it took to build.
MIN_IDLE_STEPS, STEPS_PER_IDLE_STEP = 50, 2


class Progress(NamedTuple):
    """The state of the stopping test. The first three are from the last sign of progress."""

    error: Array
    value: Array
    num_nonzero: Array
    idle: Array

    @classmethod
    def init(cls, dtype: Any) -> "Progress":
        unknown = jnp.full((), jnp.inf, dtype)
        return cls(unknown, unknown, unknown, jnp.zeros((), jnp.int32))


@protocol.HasGradient.register
class ProximalGradientState(NamedTuple):
    report: Report  # Its value includes the penalty, where that is known.
    iterate: PyTree
    grad: PyTree  # Of the objective and the L2 term. See `certificate.certify` for a solution's.
    velocity: PyTree  # The last step.
    momentum: Array  # FISTA's t, which is 1 after a restart.
    step_size: Array
    metric: PyTree  # Each weight's multiple of the step size.
    num_steps: Array  # Since the start.
    next_rescaling: Array
    progress: tuple[Array, ...]  # The leaves of a `Progress`, so that `value` is a unique name.


class _Trial(NamedTuple):
    params: PyTree
    value: Array
    grad: PyTree
    subgradient: PyTree  # Of the whole objective.
    momentum: Array  # After an accepted trial the next one, and otherwise that to try with.
    step_size: Array  # Likewise, the one taken or the one to try.
    is_accepted: Array
    num_trials: Array


def init(params: PyTree) -> ProximalGradientState:
    dtype, zeros = trees.scalar_type(params), trees.zeros_like(params)
    one, count = jnp.ones((), dtype), jnp.zeros((), jnp.int32)
    metric, progress = jax.tree.map(jnp.ones_like, params), tuple(Progress.init(dtype))
    report = protocol.initial_report(params)
    return ProximalGradientState(
        report, params, zeros, zeros, one, one, metric, count, count, progress
    )


def step(
    state: ProximalGradientState,
    params: PyTree,
    objective: Callable[[PyTree], Array],
    penalty: Penalty,
    tol: Array | None,
) -> ProximalGradientState:
    evaluate = jax.jit(lambda x: materialize(jax.value_and_grad(penalty.smooth(objective))(x)))
    is_continuing = trees.close(params, state.iterate) & jnp.isfinite(state.report.residual)
    state = trees.where(is_continuing, state, init(params))
    if penalty.is_projection:  # The objective may have no value outside the set.
        params = trees.where(is_continuing, params, penalty.shrink(params, state.step_size, None))
    # After an end the problem may be a new one, so the stopping test starts again.
    is_renewed = state.report.status != int(Status.RUNNING)
    if penalty.prox is None:
        is_due = state.num_steps >= state.next_rescaling
        state = branches.run_if(is_due, lambda state: _rescaled(state, params, evaluate), state)
        is_renewed |= is_due
    else:
        first = branches.run_if(~is_continuing, lambda _: evaluate(params)[1], state.grad)
        size, slope = trees.max_norm(params), trees.max_norm(first)
        guess = jnp.where(size > 0, size, 1) / jnp.where(slope > 0, slope, 1)
        guess = jnp.minimum(guess, huge(trees.precision(params)))
        state = state._replace(step_size=jnp.where(is_continuing, state.step_size, guess))

    found = _search(state, params, evaluate, penalty)
    fresh = Progress.init(found.value.dtype)
    progress = trees.where(is_renewed, fresh, Progress(*state.progress))
    progress, has_stalled = _record(progress, found, state, tol)
    residual = trees.max_norm(found.subgradient)
    status = first_status(
        (penalty.is_invalid, Status.INVALID_INPUT),
        (~jnp.isfinite(found.value + residual), Status.NONFINITE),
        (found.value < -huge(trees.precision(params)), Status.UNBOUNDED),
        (~found.is_accepted, Status.LINESEARCH_FAILED),
        (tol is not None and residual <= tol, Status.CONVERGED),
        (has_stalled, Status.STALLED),
    )
    moves = found.is_accepted & ~penalty.is_invalid
    iterate = trees.where(moves, found.params, params)
    return state._replace(
        report=Report(found.value, residual, status),
        iterate=iterate,
        grad=found.grad,
        velocity=trees.sub(iterate, params),
        momentum=found.momentum,
        step_size=jnp.where(moves, found.step_size, state.step_size),
        num_steps=state.num_steps + 1,
        progress=tuple(progress),
    )


def _rescaled(
    state: ProximalGradientState, params: PyTree, evaluate: Callable[[PyTree], Any]
) -> ProximalGradientState:
    """Restarts in a metric that suits the curvature here, if JAX can derive that."""

    def hessian_times(x: PyTree, v: PyTree) -> PyTree:
        return jax.jvp(lambda x: evaluate(x)[1], (x,), (v,))[1]

    count = jnp.minimum(state.num_steps, jnp.iinfo(jnp.int32).max // RESCALING_GROWTH)
    state = state._replace(next_rescaling=jnp.maximum(RESCALING_GROWTH * count, FIRST_RESCALING))
    try:
        product = Function.of(hessian_times, params, params)
    except (TypeError, ValueError, NotImplementedError):  # As for a callback.
        return state
    if product.needs_transpose:
        return state
    scales, _ = equilibrate(lambda v: product(params, v), params, jnp.int32(EQUILIBRATION_SWEEPS))
    limit = huge(trees.precision(params))
    metric = jax.tree.map(lambda scale: jnp.clip(scale * scale, 1 / limit, limit), scales)
    one = jnp.ones_like(state.momentum)
    return state._replace(metric=metric, momentum=one, step_size=one)


def _search(
    state: ProximalGradientState,
    params: PyTree,
    evaluate: Callable[[PyTree], Any],
    penalty: Penalty,
) -> _Trial:
    """Backtracks until the quadratic model with curvature 1/γ bounds the objective from above."""
    eps, metric = float(trees.precision(params).eps), state.metric

    def inner(a: PyTree, b: PyTree) -> Array:
        return trees.total(lambda a, b, m: a / m * b, a, b, metric)

    def attempt(last: _Trial) -> _Trial:
        step_size, t = last.step_size, last.momentum
        t_next = (
            1 + jnp.sqrt(1 + 4 * t * t * jnp.where(t > 1, state.step_size / step_size, 1))
        ) / 2
        y = trees.add_scale(params, (t - 1) / t_next, state.velocity)
        value_y, grad_y = evaluate(y)
        forward = trees.add_scale(y, -step_size, scaled_by(metric, grad_y))
        x = penalty.shrink(forward, step_size, metric)
        smooth_value, grad = evaluate(x)
        value, move = smooth_value + penalty.l1_value(x), trees.sub(x, y)

        squared_length, noise = inner(move, move), value_noise(value, eps)
        curvature = safe_divide(trees.dot(trees.sub(grad, grad_y), move), squared_length)
        model = value_y + trees.dot(grad_y, move) + squared_length / (2 * step_size)
        # The values of a short step differ by rounding alone, and its gradients still tell.
        is_short = squared_length <= eps * inner(x, x)
        is_bounded = (curvature * step_size <= 1) & (is_short | (smooth_value <= model + noise))
        is_bounded &= jnp.isfinite(value + curvature) & jnp.isfinite(value_y)
        has_risen = penalty.is_known & ~is_short & (value > state.report.value + noise)
        # Momentum may have led out of the objective's domain.
        overshoots = (t > 1) & (~jnp.isfinite(value_y) | (is_bounded & has_risen))
        is_accepted = is_bounded & ~overshoots

        factor = jnp.fmin(jnp.fmax(1 / (curvature * step_size), MIN_BACKTRACK), MAX_BACKTRACK)
        factor = jnp.where(curvature <= 0, MAX_BACKTRACK, factor)
        is_uphill = inner(move, trees.sub(x, params)) < 0
        restarts = overshoots | (is_accepted & is_uphill)
        if penalty.prox is None:
            subgradient = penalty.least_subgradient(x, grad)
        else:
            subgradient = trees.add_scale(grad, 1 / step_size, trees.sub(forward, x))
        return _Trial(
            x,
            value,
            grad,
            subgradient,
            jnp.where(restarts, 1, jnp.where(is_accepted, t_next, t)),
            jnp.where(is_accepted | overshoots, step_size, factor * step_size),
            is_accepted,
            # No step size mends a start that has no value or no gradient.
            jnp.where(
                (t == 1) & ~jnp.isfinite(value_y + trees.max_norm(grad_y)),
                MAX_TRIALS,
                last.num_trials + 1,
            ),
        )

    length = state.step_size * trees.max_norm(scaled_by(metric, state.grad))
    grows = (length > 0) & (length < MAX_STEP_RATIO * trees.max_norm(params))
    grows &= state.step_size < huge(trees.precision(params))
    first = _Trial(
        params,
        state.report.value,
        state.grad,
        state.grad,
        state.momentum,
        jnp.where(grows, GROWTH * state.step_size, state.step_size),
        jnp.array(False),
        jnp.int32(0),
    )
    found = lax.while_loop(lambda x: ~x.is_accepted & (x.num_trials < MAX_TRIALS), attempt, first)

    def stay(found: _Trial) -> _Trial:
        value, grad = evaluate(params)
        least = grad if penalty.prox is not None else penalty.least_subgradient(params, grad)
        value, one = value + penalty.l1_value(params), jnp.ones_like(found.momentum)
        return found._replace(value=value, grad=grad, subgradient=least, momentum=one)

    return branches.run_if(~found.is_accepted, stay, found)


def _record(
    last: Progress, found: _Trial, state: ProximalGradientState, tol: Array | None
) -> tuple[Progress, Array]:
    """Also returns whether the run has stalled."""
    error = trees.largest(lambda g, m: jnp.abs(g) * jnp.sqrt(m), found.subgradient, state.metric)
    num_nonzero = trees.total(lambda w: (w != 0).astype(w.dtype), found.params)
    if tol is None:
        is_sparser = num_nonzero < stall.PROGRESS_FACTOR * last.num_nonzero
        is_progress = (error < FAST_FACTOR * last.error) | is_sparser
    else:
        noise = value_noise(found.value, float(trees.precision(found.params).eps))
        is_lower = found.value + noise < last.value
        is_progress = (error < stall.PROGRESS_FACTOR * last.error) | is_lower
    now = Progress(jnp.minimum(error, last.error), found.value, num_nonzero, jnp.int32(0))
    progress = trees.where(is_progress, now, last._replace(idle=last.idle + 1))
    if tol is None:
        return progress, (progress.idle >= MAX_SLOW_STEPS) | (error == 0)
    is_spent = stall.is_spent(progress.idle, state.num_steps, MIN_IDLE_STEPS, STEPS_PER_IDLE_STEP)
    return progress, is_spent
