"""Mehrotra's predictor-corrector step on the homogeneous embedding of a QP.

    P x + Gᵀ z + q τ = 0      G x + s − h τ = 0      κ + q·x + h·z + x·P x / τ = 0

With τ > 0 in the limit, `(x, z) / τ` is a solution. With κ > 0, z proves infeasibility or x is a
ray. This is the embedding of Andersen and Ye (1999), in the form of Goulart and Chen's Clarabel.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.constrained.qp.kkt_system import System
from optax_ext._src.constrained.qp.problem import Problem
from optax_ext._src.core import trees
from optax_ext._src.linalg.matrices import matvec

FRACTION_TO_BOUNDARY = 0.99
MAX_WEIGHT = 1e8  # Our own: 1 over the regularisation of the rows.
CENTRING_EXPONENT = 3  # σ = (1 − α)³ for the predictor's step size α.


class Iterate(NamedTuple):
    """A point or a direction. `s` is 0 but for the inequalities."""

    x: Array
    z: Array
    s: Array
    tau: Array
    kappa: Array


def start(problem: Problem) -> Iterate:
    """Returns a centred point, at which a distant limit has a large slack and no weight."""
    size = problem.typical_data()
    slacks = jnp.maximum(problem.h / size, 1)
    z, s = (jnp.where(problem.is_ineq, part, 0) for part in (1 / slacks, slacks))
    return Iterate(jnp.zeros_like(problem.q), z, s, 1 / size, size)


def mu(problem: Problem, point: Iterate) -> Array:
    """Returns the mean complementarity, which is 1 at the start."""
    count = jnp.sum(problem.is_ineq, dtype=point.x.dtype) + 1
    return (jnp.sum(point.s * point.z) + point.tau * point.kappa) / count


def _softness(problem: Problem, point: Iterate) -> Array:
    return point.s / jnp.where(problem.is_ineq, point.z, 1)


def weights(system: System, point: Iterate) -> Array:
    problem = system.problem
    softness = _softness(problem, point) + 1 / min(MAX_WEIGHT, system.max_weight)
    return jnp.where(problem.is_eq | problem.is_ineq, 1 / softness, 0)


def _max_step(problem: Problem, point: Iterate, direction: Iterate) -> Array:
    def used(value: Array, change: Array) -> Array:
        return jnp.where(problem.is_ineq, -change / jnp.where(problem.is_ineq, value, 1), 0)

    rows = jnp.maximum(used(point.s, direction.s), used(point.z, direction.z)).max()
    scalars = jnp.maximum(-direction.tau / point.tau, -direction.kappa / point.kappa)
    return 1 / jnp.maximum(jnp.maximum(rows, scalars), FRACTION_TO_BOUNDARY)


def step(system: System, factor: Any, point: Iterate) -> tuple[Iterate, Array]:
    """Returns the next point and the step size. `factor` is that for `weights`."""
    problem, (x, z, s, tau, kappa) = system.problem, point
    q, h, is_ineq = problem.q, problem.h, problem.is_ineq
    softness, row_weights = _softness(problem, point), weights(system, point)
    Px = matvec(problem.P, x)
    curvature = jnp.sum(x * Px) / tau
    dual_residual, primal_residual = (
        Px + problem.columns(z) + q * tau,
        problem.rows(x) + s - h * tau,
    )
    gap_residual = kappa + jnp.sum(q * x) + jnp.sum(h * z) + curvature
    divisor = jnp.where(is_ineq, z, 1)

    def solve(top: Array, bottom: Array) -> tuple[Array, Array, Array]:
        """Returns dx and dz after one refinement, and their effect on the last equation."""

        def refine(_: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
            residuals = system.residuals(*found, top, bottom, softness)
            dx, dz = system.solve(factor, row_weights, *residuals)
            return found[0] + dx, found[1] + dz

        dx, dz = lax.fori_loop(0, 2, refine, trees.zeros_like((x, z)))
        return dx, dz, jnp.sum((q + 2 * Px / tau) * dx) + jnp.sum(h * dz)

    def one_solve(number: Array, carry: tuple[Any, Iterate, Array]) -> tuple[Any, Iterate, Array]:
        """The first is for dτ = 1, the second predicts, and the third corrects."""
        for_tau, predicted, alpha = carry
        is_first, corrects = number == 0, number == 2
        sigma = jnp.where(corrects, (1 - jnp.minimum(alpha, 1)) ** CENTRING_EXPONENT, 0)
        target = sigma * mu(problem, point)
        products = s * z - target + jnp.where(corrects, predicted.s * predicted.z, 0)
        products = jnp.where(is_ineq, products, 0)
        product = tau * kappa - target + jnp.where(corrects, predicted.tau * predicted.kappa, 0)
        found = solve(
            jnp.where(is_first, -q, (sigma - 1) * dual_residual),
            jnp.where(is_first, h, (sigma - 1) * primal_residual + products / divisor),
        )
        for_tau = trees.where(is_first, found, for_tau)
        dtau = (1 - sigma) * gap_residual - product / tau + found[2]
        dtau /= (kappa + curvature) / tau - for_tau[2]
        dx, dz = found[0] + dtau * for_tau[0], found[1] + dtau * for_tau[1]
        ds = -(products + s * dz) / divisor
        direction = Iterate(dx, dz, ds, dtau, -(product + kappa * dtau) / tau)
        return for_tau, direction, _max_step(problem, point, direction)

    _, direction, alpha = lax.fori_loop(0, 3, one_solve, ((x, z, tau), point, tau))
    alpha *= FRACTION_TO_BOUNDARY
    return trees.add_scale(point, alpha, direction), alpha
