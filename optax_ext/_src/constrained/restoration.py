"""Feasibility restoration: damped Newton on half the squared violation, within the bounds."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optax_ext._src.constrained import sparsity
from optax_ext._src.core import trees
from optax_ext._src.core.bounds import Box
from optax_ext._src.core.hashing import probe_vector
from optax_ext._src.core.protocol import first_status
from optax_ext._src.core.status import Status
from optax_ext._src.linalg import matrices, saddle_point
from optax_ext._src.linalg.products import matmul
from optax_ext._src.linalg.symmetric_indefinite import inverse_and_inertia
from optax_ext._src.tracing import interrupts
from optax_ext._src.types import PyTree

# All are our own, and bench/constrained_power.py exercises them.
TARGET_REDUCTION = 1e-2  # Restoration succeeds at this fraction of the first squared violation.
MAX_ITERS = 500
# No derivative tells a minimum of the violation from a start where x·y·z = 1 has all three at 0,
# so the search restarts from perturbed points.
MAX_RESTARTS = 3
PERTURBATION = 0.1  # Relative to |x| + 1.
TAU = 0.995  # Fraction to the boundary.
DAMPING_DECREASE = 5
DAMPING_INCREASE = 10
DAMPING_FAST_DECREASE = 1e3  # After a step whose effect is lost in rounding.
ROUNDINGS = 10  # The rounding error of the violation, in eps times the size of its terms.
STATIONARY_RTOL = 1e-2  # A point is stationary if its gradient predicts a smaller reduction.


class _State(NamedTuple):
    x: Array
    best_x: Array
    best_value: Array
    is_minimum: Array  # Of `best_x`.
    damping: Array
    rejected: Array  # Whether the last step was.
    num_restarts: Array
    num_iters: Array


def perturb(params: PyTree, box: Box, seed: Array) -> PyTree:
    """Returns `params` moved pseudo-randomly, away from any bound that is near."""

    def perturb_leaf(x: Array, sign: Array, lower: Array, upper: Array) -> Array:
        step = PERTURBATION * sign * jnp.minimum(jnp.abs(x) + 1, upper - lower)
        return jnp.where((x + step > lower) & (x + step < upper), x + step, x - step)

    return jax.tree.map(perturb_leaf, params, probe_vector(params, seed), *box)


class _Model(NamedTuple):
    """Half the squared violation at a point, to second order."""

    value: Array
    grad: Array
    diagonal: Array  # Of the Hessian.
    # Given what to add to that, it returns H⁻¹ grad and the number of positive eigenvalues.
    solve: Callable[[Array], tuple[Array, Array]]


def _dense_model(violation: Callable[[Array], Array], x: Array, free: Array) -> _Model:
    def grad_with_aux(x: Array) -> tuple[Array, tuple[Array, Array]]:
        value, grad = jax.value_and_grad(violation)(x)
        return grad, (value, grad)

    hessian, (value, grad) = jax.jacfwd(grad_with_aux, has_aux=True)(x)
    hessian, grad = matrices.masked(hessian, free, free), jnp.where(free, grad, 0)

    def solve(shifts: Array) -> tuple[Array, Array]:
        inverse = inverse_and_inertia(hessian + jnp.diag(shifts), jnp.abs(x) + 1)
        return matmul(inverse.matrix, grad), inverse.num_positive

    return _Model(value, grad, jnp.diag(hessian), solve)


def _sparse_model(
    excess: Callable[[Array], Array], structure: sparsity.Structure, x: Array, free: Array
) -> _Model:
    """The Hessian Σ cᵢ ∇²cᵢ + JᵀJ is the Schur complement of a KKT matrix with D = I."""
    c = excess(x)
    products = sparsity.kkt_products(lambda x: (jnp.zeros((), x.dtype), excess(x)))
    grad, _, hessian, jacobian, _ = structure.expand(products, x, c, free)
    ones = jnp.ones_like(c)

    def solve(shifts: Array) -> tuple[Array, Array]:
        shifted = matrices.plus_diagonal(hessian, shifts)
        system = saddle_point.System(structure.layout, shifted, jacobian, ones)
        factor = system.factorize(jnp.abs(x) + 1)
        return system.solve(factor, grad, jnp.zeros_like(c))[0], factor.num_positive

    diagonal = matrices.diagonal(hessian) + matrices.mapped(jnp.square, jacobian).rmatvec(ones)
    return _Model(jnp.sum(jnp.square(c)) / 2, grad, diagonal, solve)


def minimize_violation(
    excess: Callable[[Array], Array],
    box: Box,
    x: Array,
    eps: float,
    structure: sparsity.Structure | None,
) -> tuple[Array, Array]:
    """Returns the least infeasible point found from `x`, and a `Status`: `RUNNING` on success.

    `excess` gives the signed violations.
    """

    def violation(x: Array) -> Array:
        return jnp.sum(jnp.square(excess(x))) / 2

    first_value = violation(x)
    free = box.lower < box.upper

    def body(state: _State) -> _State:
        x, damping = state.x, state.damping
        sizes = jnp.abs(x) + 1
        if structure is None:
            model = _dense_model(violation, x, free)
        else:
            model = _sparse_model(excess, structure, x, free)
        value, grad = model.value, model.grad
        bound_slack = jnp.abs(box.bound_ahead(-grad) - x)
        curvature = jnp.sum(jnp.abs(model.diagonal) * x * x)
        # The bound ahead acts as a curvature that stops the step there (Coleman and Li, 1996).
        diagonal = jnp.abs(grad) / jnp.maximum(bound_slack, eps**2 * sizes)
        diagonal += damping * (jnp.abs(grad * sizes).max() + eps * value) / sizes**2
        ascent, num_positive = model.solve(diagonal)
        step = jnp.clip(-ascent, *(TAU * (bound - x) for bound in box))
        definite = num_positive == len(x)
        actual_reduction = value - violation(x + step)
        accepted = definite & (actual_reduction > 0)
        x, value = trees.where(accepted, (x + step, value - actual_reduction), (x, value))

        # A negligible reduction may be due to the damping, unless less damping has just failed.
        noise = ROUNDINGS * eps * (value + jnp.sqrt(value * curvature))
        negligible = definite & (-matmul(grad, step) <= noise)
        negligible &= jnp.abs(actual_reduction) <= noise
        restart = (negligible & (state.rejected | (damping < eps**2))) | ~(damping < 1 / eps**2)
        # At a kink or the edge of the domain, the gradient still predicts a reduction.
        predicted_reduction = jnp.sum(jnp.abs(grad) * jnp.minimum(bound_slack, sizes))
        threshold = STATIONARY_RTOL * value + ROUNDINGS * eps * curvature
        stationary = (predicted_reduction <= threshold) | (damping <= 1)
        next_damping = jnp.where(accepted, damping / DAMPING_DECREASE, damping * DAMPING_INCREASE)
        next_damping = jnp.where(negligible, damping / DAMPING_FAST_DECREASE, next_damping)
        improved = value < state.best_value * (1 - eps**0.5)
        best_x = jnp.where(value < state.best_value, x, state.best_x)
        best_value = jnp.where(value < state.best_value, value, state.best_value)
        ends_at_best = restart & (value <= best_value * (1 + eps**0.5))
        return _State(
            x=jnp.where(restart, perturb(best_x, box, state.num_restarts), x),
            best_x=best_x,
            best_value=best_value,
            is_minimum=jnp.where(ends_at_best, stationary, state.is_minimum & ~improved),
            damping=jnp.where(restart, 1, next_damping),
            rejected=~accepted & ~negligible,
            num_restarts=state.num_restarts + restart.astype(jnp.int32),
            num_iters=state.num_iters + 1,
        )

    def cond(state: _State) -> Array:
        above_target = state.best_value > TARGET_REDUCTION * first_value
        return above_target & (state.num_restarts <= MAX_RESTARTS) & (state.num_iters < MAX_ITERS)

    false, zero = jnp.array(False), jnp.int32(0)
    start = _State(x, x, first_value, false, jnp.ones_like(first_value), false, zero, zero)
    end = interrupts.while_loop(cond, body, start)
    failed = ~(end.best_value <= TARGET_REDUCTION * first_value)
    status = first_status((end.is_minimum & failed, Status.INFEASIBLE), (failed, Status.STALLED))
    return end.best_x, status
