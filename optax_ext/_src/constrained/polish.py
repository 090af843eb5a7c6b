"""Prepares a large problem's certificate, so that its method of multipliers has little left to do.

That method finds active bounds one at a time. And along a trajectory of N steps it needs weights
that grow as N², or else its subproblem is a saddle. So the central path is first followed to its
end in the working precision, by Mehrotra's predictor-corrector steps (Nocedal and Wright, 2006,
algorithm 14.3). This saves time, and decides nothing.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.constrained.penalty import Penalty
from optax_ext._src.constrained.problem import Duals
from optax_ext._src.constrained.sparse_newton import GROWTH, SparseNewton, restricted
from optax_ext._src.constrained.sparsity import Expansion
from optax_ext._src.core import trees
from optax_ext._src.core.trees import ravel, unravel
from optax_ext._src.termination.tolerances import FUNCTION_PRECISION, Precision
from optax_ext._src.tracing import interrupts
from optax_ext._src.types import PyTree

# All are our own, and bench/trajectories.py exercises them.
MAX_STEPS = 40
MAX_WEIGHT_GROWTHS = 5
# The first μ is the user's eps to this power, which is above the noise that a run in that precision
# leaves. The last is the working eps to this one, so that even √μ is near rounding.
FIRST_MU_EXPONENT = 0.8
LAST_MU_EXPONENT = 1.25
MIN_TAU = 0.99  # Fraction to the boundary.


def recentred(slacks: Array, duals: Array, mu: Array) -> tuple[Array, Array]:
    """Returns scaled pairs whose products are at least `mu`, by raising the smaller of each."""
    slacks = jnp.maximum(slacks, mu / jnp.maximum(duals, jnp.sqrt(mu)))
    return slacks, jnp.maximum(duals, mu / slacks)


class _Point(NamedTuple):
    """The pairs are those of the constraints, the lower bounds and then the upper, all scaled."""

    x: Array
    slacks: Array  # 1 where there is no inequality.
    duals: Array  # Those of the equalities too.


class _Run(NamedTuple):
    point: _Point
    at: Expansion  # Before the step to `point`, or the first if the run is not near an end.
    is_near: Array
    goes_on: Array
    num_steps: Array


class _Path(NamedTuple):
    newton: SparseNewton
    units: Array  # Of each slack. That of its multiplier is the objective's scale over this.
    is_pair: Array
    eps: float

    def split(self, pairs: Array) -> list[Array]:
        size = len(self.newton.sizes)
        return list(lax.split(pairs, (len(pairs) - 2 * size, size, size)))

    @property
    def dual_units(self) -> Array:
        return self.newton.objective_scale / self.units

    @property
    def damping(self) -> Array:
        """It keeps a step from following rounding error along a set of minima."""
        return self.eps**0.5 * self.newton.curvature

    def start(self, x: Array, c: Array, duals: Array, mu: Array) -> _Point:
        lower, upper = self.newton.box
        gaps = jnp.where(self.is_pair, jnp.concatenate([-c, x - lower, upper - x]) / self.units, 1)
        duals /= self.dual_units
        slacks, lifted = recentred(gaps, duals, mu)
        margins, is_lifted = self.split(slacks * self.units)[1:], self.split(slacks > gaps)[1:]
        below, above = (jnp.minimum(margin, (upper - lower) / 2) for margin in margins)
        x = jnp.where(is_lifted[0], lower + below, jnp.where(is_lifted[1], upper - above, x))
        is_row = jnp.arange(len(duals), dtype=jnp.int32) < len(c)
        return _Point(x, slacks, jnp.where(self.is_pair, lifted, jnp.where(is_row, duals, 0)))

    def mu(self, point: _Point) -> Array:
        products = jnp.where(self.is_pair, point.slacks * point.duals, 0)
        return products.sum() / jnp.maximum(self.is_pair.sum(dtype=products.dtype), 1)

    def step_size(self, point: _Point, direction: _Point, tau: Array | float) -> Array:
        used = jnp.maximum(-direction.slacks / point.slacks, -direction.duals / point.duals)
        return tau / jnp.maximum(jnp.where(self.is_pair, used, 0).max(), tau)

    def step(self, run: _Run) -> _Run:
        newton, point, is_pair = self.newton, run.point, self.is_pair
        free, is_ineq = newton.box.lower < newton.box.upper, newton.is_ineq
        slacks, duals = point.slacks * self.units, point.duals * self.dual_units
        (s, s_lower, s_upper), (y, z_lower, z_upper) = self.split(slacks), self.split(duals)
        at, y_ineq = newton.expand(point.x, y), jnp.where(is_ineq, y, 1)
        sigma = z_lower / s_lower + z_upper / s_upper + self.damping
        D = jnp.where(is_ineq, s / y_ineq, 0)
        system = restricted(newton.structure, at, free, jnp.ones(len(y), bool), D, sigma)
        factor, mu = system.factorize(newton.sizes), self.mu(point)

        def solve(_: Array, carry: tuple[Array, _Point]) -> tuple[Array, _Point]:
            """Returns the corrector's products, and the direction towards those in `carry`."""
            targets = jnp.where(is_pair, carry[0] * newton.objective_scale, 0)
            row_targets, lower_targets, upper_targets = self.split(targets)
            top = jnp.where(free, lower_targets / s_lower - upper_targets / s_upper - at.grad, 0)
            dx, dy = system.solve(factor, top, -at.c - row_targets / y_ineq)
            # From the linearised s y = μ, or else c + s = 0: whichever loses less to rounding.
            is_tight = self.split(point.slacks < point.duals)[0]
            ds = jnp.where(
                is_tight, row_targets / y_ineq - s - D * dy, -at.c - s - at.jacobian.matvec(dx)
            )
            ds = jnp.where(is_pair, jnp.concatenate([ds, dx, -dx]), 0)
            dz = jnp.concatenate([dy, ((targets - duals * ds) / slacks - duals)[len(y) :]])
            direction = _Point(dx, ds / self.units, dz / self.dual_units)
            reached = trees.add_scale(point, self.step_size(point, direction, 1.0), direction)
            centre = jnp.where(mu > 0, mu * (self.mu(reached) / mu) ** 3, 0)
            return centre - direction.slacks * direction.duals, direction

        start = trees.zeros_like((duals, point))
        direction = lax.fori_loop(jnp.int32(0), jnp.int32(2), solve, start)[1]
        alpha = self.step_size(point, direction, jnp.clip(1 - mu, MIN_TAU, 1 - self.eps**0.5))
        point = trees.add_scale(point, alpha, direction)
        point = point._replace(x=newton.box.clip(point.x))

        length = jnp.max(jnp.abs(direction.x) / newton.sizes)
        is_sound = (factor.num_positive >= len(sigma)) & (alpha * length < 1)
        is_near = is_sound & (length <= self.eps**0.25)
        largest = jnp.where(is_pair, point.slacks * point.duals, 0).max()
        has_ended = (length <= self.eps**0.5) & (largest <= self.eps**LAST_MU_EXPONENT)
        has_ended |= length <= self.eps**FUNCTION_PRECISION  # A dropped row's product stays.
        goes_on = is_sound & ~has_ended & (run.num_steps + 1 < MAX_STEPS)
        # Rounding may spoil a late step, and then the one before it is kept.
        is_kept = is_near | ~run.is_near
        point = trees.where(is_kept, point, run.point)
        at = trees.where(is_near | (run.num_steps == 0), at, run.at)
        return _Run(point, at, is_near | run.is_near, goes_on & is_kept, run.num_steps + 1)


def prepare(
    newton: SparseNewton,
    params: PyTree,
    duals: Duals,
    penalty: Penalty,
    constraint_scales: Array,
    precision: Precision,
) -> tuple[PyTree, Penalty, Array]:
    """Returns the point and the penalty to start from, and whether the path reached its end."""
    (lower, upper), sizes, x = newton.box, newton.sizes, ravel(params)
    is_bounded = [jnp.isfinite(side) & (lower < upper) for side in newton.box]
    is_pair = jnp.concatenate([newton.is_ineq, *is_bounded])
    path = _Path(newton, jnp.concatenate([constraint_scales, sizes, sizes]), is_pair, precision.eps)
    mu = jnp.asarray(float(precision.returned.eps) ** FIRST_MU_EXPONENT, x.dtype)
    first = path.start(x, newton.constraints(params), ravel(duals), mu)
    hessian, jacobian = newton.structure.hessian, newton.structure.jacobian
    false = jnp.array(False)
    unknown = Expansion(x, penalty.duals, hessian.astype(x.dtype), jacobian.astype(x.dtype), false)
    run = _Run(first, unknown, false, ~false, jnp.int32(0))
    run = interrupts.while_loop(lambda run: run.goes_on, path.step, run)

    end = trees.where(run.is_near, run.point, first)
    is_tight, at_lower, at_upper = path.split(is_pair & (end.slacks < end.duals))
    active, free = is_tight | ~newton.is_ineq, (lower < upper) & ~at_lower & ~at_upper
    x = jnp.where(at_lower, lower, jnp.where(at_upper, upper, end.x))
    y = jnp.where(active, path.split(end.duals * path.dual_units)[0], 0)
    params, y = trees.where(run.is_near, (unravel(x, params), y), (params, penalty.duals))

    def grow(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        count, _ = carry
        # Half of the weights must do, so that the Hessian is not just barely definite.
        D = 2 / (penalty.weights * GROWTH**count)
        system = restricted(newton.structure, run.at, free, active, D, path.damping)
        is_definite = system.factorize(sizes).num_positive >= len(sizes)
        return jnp.where(is_definite, count, count + 1), is_definite

    count, is_definite = lax.while_loop(
        lambda carry: ~carry[1] & (carry[0] <= MAX_WEIGHT_GROWTHS), grow, (0 * mu, false)
    )
    weights = penalty.weights * jnp.where(is_definite, GROWTH**count, 1)
    return params, Penalty(y, weights), run.is_near
