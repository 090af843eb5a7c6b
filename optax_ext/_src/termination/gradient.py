"""When a run that has only values and gradients may stop: the cheap test that nominates a point.

It extrapolates the last step to tell what is left to go. An optimizer that may be after something
else than the objective's minimum must also pass a test of each parameter separately: by finite
differences, the step that would cancel its gradient is negligible. None of this proves a minimum,
and the thresholds, set on CUTEst, decide only how soon `minimum.certify` takes over.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.core import trees
from optax_ext._src.core.hashing import probe_vector
from optax_ext._src.core.numerics import safe_divide
from optax_ext._src.core.protocol import first_status
from optax_ext._src.core.status import Status
from optax_ext._src.termination import stall
from optax_ext._src.termination.tolerances import ROUNDINGS, VANISHED, huge, value_noise
from optax_ext._src.types import PyTree

# These are our own, and bench/solving_power.py set them.
# The relative accuracy that is sought, in roundings and at the least: fine where the minimum is 0,
FINE_ROUNDINGS, FINE_RTOL = 16, 2e-13
# and coarse where the value is level.
COARSE_ROUNDINGS, COARSE_RTOL = 100, 1e-8
# The value is level if the relative gradient (Dennis and Schnabel, 1983, section 7.2) is below eps
# to this power.
LEVEL_EXPONENT = 0.4
# A run with a line search is blocked after this many steps without progress. It gives up after that
# many failed searches, or after so many such steps, plus one for every so many that it took.
BLOCKED_STEPS, MAX_FAILURES = 5, 2
MIN_IDLE_STEPS, STEPS_PER_IDLE_STEP = 20, 10
# Without a line search it waits longer, since momentum can climb for long and a schedule can wait.
MAX_RESTING_STEPS = 100
# After a failed test, the next waits for one more step for every so many that the run took.
STEPS_PER_WAITING_STEP = 8
# Within this factor of the smallest number, the products that steer a method underflow.
UNDERFLOW_MARGIN = 1e4
# The relative finite difference is eps to this power. That is far above the accuracy, so that
# neither rounding nor a kink passes for curvature.
FD_EXPONENT = 1 / 3
# A finite difference can miss a parameter, where the effects of the others cancel or drown it.
# So the first two move all the parameters, and the rest only those that have not passed.
MAX_PERTURBATIONS, FULL_PERTURBATIONS = 5, 2
# A change of the gradient below this fraction of it may be rounding alone.
MIN_GRADIENT_CHANGE = 1e-3
# The value's rounding excuses no step above this fraction of a parameter, or a plateau would pass.
MAX_UNSEEN_STEP = 1e-3
# At a kink the step that cancels the gradient is about the finite difference. Below this fraction
# of that, a line search has failed by rounding.
KINK_FRACTION = 0.1


class Point(NamedTuple):
    params: PyTree
    value: Array
    grad: PyTree
    optimality: PyTree  # The gradient, less what bounds or a penalty balance.
    residual: Array  # Its max-norm.

    @property
    def finite(self) -> Array:
        return jnp.isfinite(self.value) & jnp.isfinite(self.residual)


class GradientTermination(NamedTuple):
    """What the test remembers from step to step."""

    extent: PyTree  # The largest size that each parameter has had, up to 1.
    least_value: Array
    least_residual: Array
    idle: Array  # Steps since the last sign of progress.
    num_steps: Array
    next_test: Array  # A failed test is not repeated before this step.

    @classmethod
    def init(cls, params: PyTree) -> "GradientTermination":
        extent = jax.tree.map(lambda x: jnp.zeros_like(jnp.abs(x)), params)
        minima = (jnp.full((), jnp.inf, trees.scalar_type(params)) for _ in range(2))
        return cls(extent, *minima, *(jnp.zeros((), jnp.int32) for _ in range(3)))


def extended(extent: Array, x: Array) -> Array:
    return jnp.maximum(extent, jnp.minimum(jnp.abs(x), 1))


def at_start(point: Point, tol: Array | None) -> Array:
    return first_status(
        (~point.finite, Status.NONFINITE),
        (point.residual <= (0 if tol is None else tol), Status.CONVERGED),
    )


def at_end(params: PyTree, status: Array) -> Array:
    """Returns the final status, also for a method that has its own stopping test."""
    escaped = trees.max_norm(params) > huge(trees.precision(params))
    return first_status(
        (status == int(Status.RUNNING), Status.MAX_STEPS),
        ((status == int(Status.CONVERGED)) & escaped, Status.UNBOUNDED),
        (True, status),
    )


def after_step(
    termination: GradientTermination,
    old: Point,
    new: Point,
    tol: Array | None,
    failures: Array | None,
    grad_fn: Callable[[PyTree], PyTree] | None,
    precision: Any,
) -> tuple[GradientTermination, Array]:
    """`failures` counts failed line searches in a row. It is None for a method without one.

    Without `grad_fn`, the parameters are not tested one by one.
    """
    eps = float(precision.eps)
    fine = max(FINE_ROUNDINGS * eps, FINE_RTOL)
    coarse = max(COARSE_ROUNDINGS * eps, COARSE_RTOL)
    extent, min_value, min_residual, idle, num_steps, next_test = termination
    extent = jax.tree.map(extended, extent, old.params)

    def terms(x: Array, old_x: Array, r: Array, old_r: Array, extent: Array) -> tuple[Array, ...]:
        step = x - old_x
        relative = abs(step) / (abs(x) + VANISHED / fine * extent + precision.tiny)
        return relative, abs(r - old_r), abs(r * x), abs(step * old_r)

    relative_step, change, max_gain, last_decrease = trees.totals(
        terms, new.params, old.params, new.optimality, old.optimality, extent, num_maxima=2
    )
    if failures is None:
        _, idle = stall.record(relative_step > ROUNDINGS * eps, new.residual, min_residual, idle)
        failed = jnp.array(False)
        blocked = gave_up = idle >= MAX_RESTING_STEPS
    else:
        is_lower = new.value + value_noise(new.value, eps) < min_value
        is_progress = is_lower | (new.residual < stall.PROGRESS_FACTOR * min_residual)
        min_value = jnp.where(is_lower, new.value, min_value)
        min_residual, idle = stall.record(is_progress, new.residual, min_residual, idle)
        failed = failures >= MAX_FAILURES
        gave_up = failed | stall.is_spent(idle, num_steps, MIN_IDLE_STEPS, STEPS_PER_IDLE_STEP)
        blocked = (failures > 0) | (idle >= BLOCKED_STEPS)

    # For a convex objective `max_gain` bounds what moving each parameter by its size could gain.
    # Where it is small, less accuracy is needed. It says nothing where the minimum is 0.
    level = max_gain <= eps**LEVEL_EXPONENT * jnp.abs(new.value)
    # A search that compares values cannot get closer than √eps.
    loose = jnp.where(blocked, ROUNDINGS * eps**0.5, coarse)
    tight = max(fine, COARSE_ROUNDINGS * eps)
    accuracy = jnp.where(level, loose, tight).astype(relative_step.dtype)

    due = gave_up
    if tol is None:
        # What is left to go, extrapolated from the last step, spares tests that would fail.
        ahead = safe_divide(new.residual, change)
        decrease = last_decrease * ahead**2
        close = relative_step * ahead <= jnp.where(level, coarse, fine)
        close |= level & (decrease <= coarse**2 * jnp.abs(new.value))
        close |= max_gain < UNDERFLOW_MARGIN * precision.tiny
        due |= ((close & (change > 0)) | (blocked & level)) & (num_steps >= next_test)
    due &= new.finite & (new.residual > 0)
    if grad_fn is None:
        excess = jnp.where(due & ~gave_up, jnp.zeros_like(accuracy), jnp.inf)
    else:
        excess = _excess(due, new, extent, accuracy, grad_fn, precision)

    converged = (new.residual == 0) | (excess <= 1) if tol is None else new.residual <= tol
    rounding = level | (excess * accuracy <= KINK_FRACTION * eps**FD_EXPONENT)
    status = first_status(
        (~new.finite, Status.NONFINITE),
        (converged, Status.CONVERGED),
        (gave_up & (new.value < -(float(precision.max) ** 0.5)), Status.UNBOUNDED),
        (failed & ~rounding, Status.LINESEARCH_FAILED),
        (gave_up, Status.STALLED),
    )
    num_steps = num_steps + 1
    next_test = jnp.where(due, num_steps + num_steps // STEPS_PER_WAITING_STEP, next_test)
    return GradientTermination(extent, min_value, min_residual, idle, num_steps, next_test), status


def _excess(
    due: Array,
    point: Point,
    extent: PyTree,
    accuracy: Array,
    grad_fn: Callable[[PyTree], PyTree],
    precision: Any,
) -> Array:
    """The largest gradient, as a multiple of what `accuracy` allows it. Infinite unless `due`."""
    fd_step = float(precision.eps) ** FD_EXPONENT

    def perturb(carry: tuple[Array, Array, PyTree]) -> tuple[Array, Array, PyTree]:
        count, _, ratios = carry

        def difference_step(x: Array, ratio: Array) -> Array:
            # The last rounds are for parameters so near 0 that a fraction of them changes nothing.
            small = (jnp.abs(x) < fd_step) & (count > FULL_PERTURBATIONS)
            moves = (count < FULL_PERTURBATIONS) | (ratio > 1)
            return jnp.where(moves, fd_step * jnp.where(small, 1, jnp.abs(x)), 0)

        steps = jax.tree.map(difference_step, point.params, ratios)
        signed = trees.cast_like(steps, point.params), probe_vector(point.params, count)
        perturbed = jax.tree.map(lambda x, h, sign: x + h * sign, point.params, *signed)
        changes = jax.tree.map(lambda a, b: jnp.abs(a - b), grad_fn(perturbed), point.grad)
        num_moved = trees.total(lambda h: (h > 0).astype(h.dtype), steps)
        mean_term = trees.dot(steps, changes) / num_moved

        def ratio(r: Array, x: Array, extent: Array, h: Array, change: Array) -> Array:
            scalars = jnp.abs(point.value), accuracy, mean_term
            value, rtol, mean = (scalar.astype(extent.dtype) for scalar in scalars)
            r, x, apparent = jnp.abs(r), jnp.abs(x), change / h
            # Where this parameter's term of hᵀH h is small, the others may have caused the change.
            # By Cauchy-Schwarz, this much of the curvature is on the diagonal.
            curvature = apparent * jnp.fmin(h * change / mean, 1)
            max_unseen = MAX_UNSEEN_STEP * jnp.maximum(x, 1)
            unseen = jnp.minimum(rtol * jnp.sqrt(value) / jnp.sqrt(curvature), max_unseen)
            # A gradient that a relative change of all the parameters explains needs no such care.
            relative = jnp.where(count <= FULL_PERTURBATIONS, apparent, curvature) * x * rtol
            found = r / (relative + curvature * (VANISHED * extent + unseen))
            underflows = r * jnp.maximum(x, VANISHED) < UNDERFLOW_MARGIN * precision.tiny
            is_resolved = (apparent < jnp.inf) & (change >= MIN_GRADIENT_CHANGE * r)
            return jnp.where(underflows, 0, jnp.where(is_resolved, found, jnp.inf))

        found = jax.tree.map(ratio, point.optimality, point.params, extent, steps, changes)
        ratios = jax.tree.map(jnp.fmin, ratios, found)
        return count + 1, trees.max_norm(ratios), ratios

    worst, ratios = jax.tree.map(lambda x: jnp.full_like(x, jnp.inf), (accuracy, extent))
    start = jnp.where(due, jnp.int32(0), MAX_PERTURBATIONS), worst, ratios
    return lax.while_loop(
        lambda carry: (carry[0] < MAX_PERTURBATIONS) & (carry[1] > 1), perturb, start
    )[1]
