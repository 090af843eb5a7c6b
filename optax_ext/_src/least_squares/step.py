"""Tries steps until one is accepted, and adapts the radius.

See Moré, 1978, section 7, whose symbols trust_region.py defines, and Nocedal and Wright, 2006,
algorithm 4.1.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.core import trees
from optax_ext._src.core.bounds import Box
from optax_ext._src.least_squares import faces
from optax_ext._src.least_squares.linear_model import LinearModel, Subproblem
from optax_ext._src.least_squares.problem import Problem
from optax_ext._src.least_squares.trust_region import SIGMA, Step
from optax_ext._src.linalg.products import matmul, norm
from optax_ext._src.tracing import branches

# Thresholds on ρ = actual reduction / predicted reduction.
RHO_ACCEPT = 1e-4
RHO_SHRINK = 0.25
RHO_EXPAND = 0.75
# Our own: below this, a second-order correction is tried.
RHO_CORRECT = 0.75
# If ρ > 3/4, Δ becomes max(Δ, 2 ‖D p‖). Moré takes 2 ‖D p‖, and also if ρ > 1/4 and λ = 0.
EXPANSION = 2
# If ρ ≤ 1/4, Δ becomes ‖D p‖ / 4, so that no rejected step comes up again. Nocedal and Wright
# divide Δ by 4, and Moré by an interpolated factor from 2 to 10.
CONTRACTION = 4
# The rest are our own, and bench/certified_fits.py and bench/bounded_fits.py exercise them.
MAX_RETRIES = 60  # In one update.
MAX_FACES = 8  # In one step.
# On a bound a model often ignores its other parameters, as a peak of height or width 0 does, and
# a run that lands there early is stuck. So a step covers at most this fraction of the way,
FRACTION_TO_BOUNDARY = 0.5
# until so many steps in a row have been cut short.
CONTACTS_TO_LAND = 4


class Trial(NamedTuple):
    x: Array
    r_norm: Array
    radius: Array
    num_trials: Array
    accepted: Array
    not_done: Array


def reachable(box: Box, x: Array, contacts: Array) -> Box:
    """Returns the part of the box that the next step may reach."""

    def side(bound: Array) -> Array:
        short = x + FRACTION_TO_BOUNDARY * (bound - x)
        return jnp.where(contacts >= CONTACTS_TO_LAND, bound, short)

    return Box(side(box.lower), side(box.upper))


def bounded_solver(
    model: LinearModel, subproblem: Subproblem, x: Array, box: Box, free: Array, diag: Array
) -> Callable[[Array], Step]:
    """Returns the map from Δ to a step that stays in the box."""

    def solve(radius: Array) -> Step:
        def on_face(free: Array, p: Array) -> Array:
            remaining = radius - norm(diag * p)
            has_room = remaining > SIGMA * radius
            is_worthwhile = (has_room | jnp.isinf(radius)) & free.any()
            return branches.run_if(
                is_worthwhile, lambda _: subproblem.on_face(free, p, remaining), jnp.zeros_like(p)
            )

        step = subproblem.solve(radius)
        limits = Box(box.lower - x, box.upper - x)
        p = faces.step_within(model, limits, free, step.p, on_face, MAX_FACES)
        return step._replace(p=p, length=norm(diag * p))

    return solve


def find_step(
    problem: Problem,
    model: LinearModel,
    solve_subproblem: Callable[[Array], Step],
    change_to: Callable[[Array], Array],
    start: Trial,
    noise: Array,
    is_progressing: Array,
) -> Trial:
    """Returns the first accepted trial point, or else `start.x`, with the next radius.

    Reductions and their rounding error `noise` are fractions of ‖r‖², which itself could overflow.
    `change_to(r)` is the change to these raw residuals, weighted as the rows of the model are.
    `is_progressing` says that the last step, if any, reduced the projection of r on the range of J.
    """
    r, box = model.r, problem.box

    def reduction(r_norm: Array) -> Array:
        return (1 - r_norm / start.r_norm) * (1 + r_norm / start.r_norm)

    def try_step(trial: Trial) -> Trial:
        step = solve_subproblem(trial.radius)
        x = start.x + step.p if box is None else box.along(start.x, jnp.ones_like(noise), step.p)
        jp = model.times(step.p)
        # ‖r‖² − ‖r + J p‖², expanded. Moré's form (section 4) fails for a shortened step.
        predicted_reduction = -matmul(jp / start.r_norm, (2 * r + jp) / start.r_norm)
        trial_r = problem.raw_residuals(x)
        r_norm = norm(problem.loss.signed_root(trial_r))
        # Our own, for curved valleys. ρ and Δ keep the prediction and length of the uncorrected p.
        if step.second_order_correction is not None:
            error = change_to(trial_r) - jp
            corrected = x + step.second_order_correction(model.transposed_times(error))
            if box is not None:
                corrected = jnp.where(problem.at_bound(x), x, box.clip(corrected))
            needs_correction = (
                (reduction(r_norm) < RHO_CORRECT * predicted_reduction)
                & (predicted_reduction > noise)
                & jnp.any(corrected != x)
            )
            new_norm = branches.run_if(
                needs_correction, lambda _: norm(problem.residuals(corrected)), r_norm
            )
            x, r_norm = trees.where(new_norm < r_norm, (corrected, new_norm), (x, r_norm))
        actual_reduction = reduction(r_norm)

        def rho_exceeds(threshold: float) -> Array:
            return actual_reduction > threshold * predicted_reduction

        # Not in Moré. Where ρ is rounding error, the model is trusted while it makes progress.
        is_below_noise = predicted_reduction <= noise
        meets_bound = jnp.any(problem.at_bound(x) & (x != start.x))
        is_trusted = is_below_noise & (is_progressing | meets_bound) & (actual_reduction >= -noise)
        accepted = is_trusted | ((actual_reduction > 0) & rho_exceeds(RHO_ACCEPT))
        has_moved = jnp.any(x != start.x)
        accepted &= has_moved
        radius = jnp.where(
            is_trusted | rho_exceeds(RHO_EXPAND),
            jnp.maximum(trial.radius, EXPANSION * step.length),
            jnp.where(rho_exceeds(RHO_SHRINK), trial.radius, step.length / CONTRACTION),
        )
        not_done = ~accepted & ~is_below_noise & (trial.num_trials < MAX_RETRIES) & has_moved
        x, r_norm = trees.where(accepted, (x, r_norm), (start.x, start.r_norm))
        return Trial(x, r_norm, radius, trial.num_trials + 1, accepted, not_done)

    return lax.while_loop(lambda trial: trial.not_done, try_step, start)
