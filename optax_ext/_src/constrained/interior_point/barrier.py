"""The barrier problem (3): minimise `φ = f − μ Σ log s − μ Σ log bound_slacks` with `c + s = 0`.

The paper has only equalities and bounds. Here an inequality `c ≤ 0` gets a slack `s ≥ 0`, and its y
is also the z of that slack. An equality has `s = 0`. A bound slack is the distance to a bound.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ext._src.constrained.interior_point.kkt_system import KKTSystem
from optax_ext._src.constrained.sparsity import Structure
from optax_ext._src.core.bounds import Box
from optax_ext._src.linalg import matrices
from optax_ext._src.linalg.matrices import Matrix, matvec, rmatvec
from optax_ext._src.linalg.products import matmul

KAPPA_SIGMA = 1e10  # A multiplier stays within this factor of μ over its slack, (16).
# Linear damping of a parameter with one bound, section 3.7. Departures: the value is IPOPT's
# default, where the paper has 1e-4, and the slacks s are not damped.
KAPPA_D = 1e-5
INITIAL_DUAL_FACTOR = 10  # Our own: see `_initial_dual`.
# Our own: bounds closer than this many eps |lower|, plus the absolute width, fix the parameter.
FIXED_ROUNDINGS = 8
FIXED_WIDTH = 1e-30


class Iterate(NamedTuple):
    """A primal-dual point, or a search direction."""

    x: Array
    slacks: Array
    duals: Array  # y.
    bound_duals: Array  # z: a row for the lower bounds, and a row for the upper.


class Derivatives(NamedTuple):
    f: Array
    c: Array
    grad: Array
    jacobian: Matrix
    hessian: Matrix  # W, of the Lagrangian.
    f_noise: Array  # The rounding errors in f and in each constraint.
    c_noise: Array
    is_misfit: Any  # Whether they have an entry that the sparsity pattern lacks.


@dataclasses.dataclass(frozen=True)
class Barrier:
    evaluate: Callable[[Array], tuple[Array, Array]]  # f and c, which `step.step` scales.
    box: Box
    is_ineq: np.ndarray
    eps: float
    structure: Structure | None = None  # None for dense matrices.

    @property
    def free(self) -> Array:
        """Whether each parameter's bounds leave it an interior. The others are fixed."""
        lower, upper = self.box
        return ~(upper - lower < FIXED_ROUNDINGS * self.eps * jnp.abs(lower) + FIXED_WIDTH)

    @property
    def bounded(self) -> Array:
        return jnp.isfinite(jnp.stack(self.box)) & self.free[None]

    def bound_slacks(self, x: Array) -> Array:
        """Returns the distances to the bounds, and 1 where there is no bound."""
        distances = jnp.stack([x - self.box.lower, self.box.upper - x])
        # Rounding can land on a bound. Departure from 3.5: that is inside, and no bound is relaxed.
        min_slack = self.eps / 4 * jnp.abs(x) + jnp.finfo(x.dtype).tiny ** 0.5
        return jnp.where(self.bounded, jnp.maximum(distances, min_slack[None]), 1)

    def push_to_interior(self, x: Array, push: Array | float) -> Array:
        """Returns `x` moved off its bounds as in section 3.6, with κ₁ = κ₂ = `push`."""
        lower, upper = self.box
        x = self.box.clip(x)
        # Departure: the margin grows with |x|, where the paper has the size of the bound.
        margin = push * jnp.minimum(jnp.maximum(jnp.abs(x), 1), upper - lower)
        return jnp.where(self.free, jnp.clip(x, lower + margin, upper - margin), x)

    def initial_iterate(self, x: Array, c: Array, mu: Array, push: Array | float) -> Iterate:
        """Returns `x` with slacks and multipliers.

        Departures: those of equalities start at 0, not at the estimate of section 3.6.
        In a sparse problem a violated inequality gets a slack as large as its violation: among many
        small slacks, one would block each step.
        """
        room = -c if self.structure is None else jnp.abs(c)
        slacks = jnp.where(self.is_ineq, jnp.maximum(room, push), 0)
        duals = jnp.where(self.is_ineq, _initial_dual(mu, self._ineq_or_one(slacks)), 0)
        bound_duals = jnp.where(self.bounded, _initial_dual(mu, self.bound_slacks(x)), 0)
        return Iterate(x, slacks, duals, bound_duals)

    def _ineq_or_one(self, entries: Array) -> Array:
        """Returns `entries` with 1 for each equality, safe to divide by or take the log of."""
        return jnp.where(self.is_ineq, entries, 1)

    def _damping(self, x: Array) -> Array:
        return jnp.where(self.bounded & ~self.bounded[::-1], jnp.asarray(KAPPA_D, x.dtype), 0)

    def phi(self, x: Array, slacks: Array, f: Array, mu: Array) -> Array:
        """Returns the barrier function (3a), with the damping term of section 3.7."""
        bound_slacks = self.bound_slacks(x)
        slack_terms = jnp.log(self._ineq_or_one(slacks)).sum()
        bound_terms = (jnp.log(bound_slacks) - self._damping(x) * bound_slacks).sum()
        return f - mu * (slack_terms + bound_terms)

    def phi_grad(self, x: Array, grad: Array, mu: Array) -> Array:
        terms = jnp.where(self.bounded, mu / self.bound_slacks(x) - mu * self._damping(x), 0)
        return jnp.where(self.free, grad - terms[0] + terms[1], 0)

    def directional_derivative(
        self, point: Iterate, direction: Iterate, grad: Array, mu: Array
    ) -> Array:
        """Returns ∇φᵀd, over the parameters and the slacks."""
        slack_term = mu * jnp.sum(direction.slacks / self._ineq_or_one(point.slacks))
        return matmul(self.phi_grad(point.x, grad, mu), direction.x) - slack_term

    def complementarity(self, point: Iterate) -> tuple[Array, Array]:
        """Returns each slack times its multiplier, and a mask of the pairs that exist."""
        bound_products = (self.bound_slacks(point.x) * point.bound_duals).ravel()
        products = jnp.concatenate([point.slacks * point.duals, bound_products])
        return products, jnp.concatenate([self.is_ineq, self.bounded.ravel()])

    def kkt_blocks(self, point: Iterate, at: Derivatives) -> tuple[Matrix, Matrix, Array]:
        """Returns W + Σ and J of (11), and D = s / y. A fixed parameter gets the row dx = 0."""
        sigma = (point.bound_duals / self.bound_slacks(point.x)).sum(axis=0)
        hessian = matrices.plus_diagonal(at.hessian, jnp.where(self.free, sigma, 1))
        return hessian, at.jacobian, point.slacks / self._ineq_or_one(point.duals)

    def newton_step(
        self, system: KKTSystem, point: Iterate, grad: Array, mu: Array, primal_residual: Array
    ) -> Iterate:
        """Returns the direction of (13) and (12), or of (26) if `primal_residual` is c_soc."""
        centring = jnp.where(self.is_ineq, mu / self._ineq_or_one(point.duals) - point.slacks, 0)
        dual_residual = self.phi_grad(point.x, grad, mu) + rmatvec(system.jacobian, point.duals)
        dx, dy = system.solve(-dual_residual, -primal_residual - centring)
        # ds from the linearised s y = μ, or else c + s = 0: whichever loses less to rounding.
        ds = jnp.where(
            system.D < 1, centring - system.D * dy, -primal_residual - matvec(system.jacobian, dx)
        )
        z = point.bound_duals
        dz = (mu - z * jnp.stack([dx, -dx])) / self.bound_slacks(point.x) - z
        return Iterate(dx, ds, dy, jnp.where(self.bounded, dz, 0))

    def fraction_to_boundary(
        self, point: Iterate, direction: Iterate, tau: Array
    ) -> tuple[Array, Array]:
        """Returns α_max and α_z of (15), which leave 1 − τ of each slack and of its multiplier."""
        # The fraction of each quantity that a full step would use up.
        dx = direction.x
        x_used = jnp.where(self.bounded, jnp.stack([-dx, dx]) / self.bound_slacks(point.x), 0)
        z_used = -direction.bound_duals / jnp.where(self.bounded, point.bound_duals, 1)
        y_used = jnp.where(self.is_ineq, -direction.duals / self._ineq_or_one(point.duals), 0)
        s_used = -direction.slacks / self._ineq_or_one(point.slacks)
        primal = jnp.maximum(x_used.max(), s_used.max())
        dual = jnp.maximum(z_used.max(), y_used.max())
        return tau / jnp.maximum(primal, tau), tau / jnp.maximum(dual, tau)

    def safeguard_duals(self, point: Iterate, mu: Array) -> Iterate:
        """Returns `point` with the multipliers of inequalities and bounds reset by (16)."""

        def clip(duals: Array, slacks: Array) -> Array:
            return jnp.clip(duals, mu / slacks / KAPPA_SIGMA, mu / slacks * KAPPA_SIGMA)

        duals = clip(point.duals, self._ineq_or_one(point.slacks))
        bound_duals = clip(point.bound_duals, self.bound_slacks(point.x))
        return point._replace(
            duals=jnp.where(self.is_ineq, duals, point.duals),
            bound_duals=jnp.where(self.bounded, bound_duals, 0),
        )


def _initial_dual(mu: Array, slacks: Array) -> Array:
    """Returns 1 at the first μ, as in section 3.6, and less at a restart with a smaller μ."""
    return jnp.minimum(INITIAL_DUAL_FACTOR * mu / jnp.minimum(slacks, 1), 1)
