"""Newton's method on a sparse KKT matrix, for the certificate and the derivatives of a solution."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._src.constrained import sparsity
from optax_ext._src.constrained.sparsity import Expansion, Structure
from optax_ext._src.core.bounds import Box
from optax_ext._src.core.hashing import probe_vector
from optax_ext._src.core.trees import ravel, unravel
from optax_ext._src.drivers.implicit_diff import ACCEPTED_EXPONENT
from optax_ext._src.linalg import matrices
from optax_ext._src.linalg.products import matmul, norm
from optax_ext._src.linalg.saddle_point import Factor, System
from optax_ext._src.termination import newton_step
from optax_ext._src.termination.derivatives import Evaluation, LocalModel
from optax_ext._src.termination.newton_step import NewtonStep
from optax_ext._src.types import PyTree

# All are our own, and bench/trajectories.py exercises them.
GROWTH = 100.0  # Of the penalty's weights or of a shift, until the Hessian is positive definite.
MAX_SHIFTS = 16
FIRST_SHIFT_EXPONENT = 0.75  # Of eps. It is above what the factor takes for rounding.
NUM_INVERSE_ITERATIONS = 4


def restricted(
    structure: Structure, at: Expansion, free: Array, active: Array, D: Any, shifts: Any = 0
) -> System:
    """Returns the system of the free parameters and active rows. The others get ±1 alone."""
    diagonal = jnp.where(free, shifts, 1).astype(at.grad.dtype)
    hessian = matrices.plus_diagonal(matrices.masked(at.hessian, free, free), diagonal)
    jacobian = matrices.masked(at.jacobian, active, free)
    return System(structure.layout, hessian, jacobian, jnp.where(active, D, 1).astype(at.c.dtype))


def solve_active(
    structure: Structure,
    evaluate: sparsity.Evaluate,
    x: Array,
    y: Array,
    free: Array,
    active: Array,
    b: Array,
) -> Array:
    """Solves the KKT system of an active set, which is the identity outside that set.

    The result is NaN if there is no solution, as where the minimum is not isolated.
    """
    at = structure.expand(sparsity.kkt_products(evaluate), x, y, free)
    system = restricted(structure, at, free, active, 0)
    factor = system.factorize(jnp.abs(x) + 1)
    top, bottom = b[: len(x)], jnp.where(active, b[len(x) :], 0)
    dx, dy = system.solve(factor, top, bottom)
    solution = jnp.append(dx, dy)
    errors = system.matvec(solution) - jnp.append(top, bottom)
    # Rounding the solution to its dtype leaves an error in proportion to that.
    eps, scales = float(jnp.finfo(b.dtype).eps), factor.scales
    allowed = eps**ACCEPTED_EXPONENT * norm(b * scales) + eps * norm(solution / scales)
    is_solved = norm(errors * scales) <= allowed
    is_solved &= ~at.is_misfit
    return jnp.where(is_solved, jnp.append(dx, jnp.where(active, dy, b[len(x) :])), jnp.nan)


class _Shift(NamedTuple):
    shift: Array
    factor: Factor
    num_attempts: Array


class SparseNewton(NamedTuple):
    structure: Structure
    products: Callable[..., Any]  # `Structure.trace`, in the working precision.
    constraints: Callable[[PyTree], Array]
    is_ineq: np.ndarray
    box: Box
    sizes: Array
    objective_scale: Array  # For each parameter.

    @property
    def curvature(self) -> Array:
        """Returns a typical one, for each parameter."""
        return self.objective_scale / self.sizes**2

    def expand(self, x: Array, y: Array) -> Expansion:
        at = self.structure.expand(self.products, x, y, self.box.lower < self.box.upper)
        return at._replace(hessian=matrices.mapped(newton_step.finite, at.hessian))

    def step(self, model: LocalModel) -> NewtonStep:
        """Returns that of the augmented Lagrangian, whose Hessian is W + Jᵀ diag(ρ) J."""
        _, penalty, margins = model.objective.data
        x, grad, eps = ravel(model.x), ravel(model.at.grad), model.precision.eps
        duals = penalty.updated_multipliers(self.constraints(model.x) + margins, self.is_ineq)
        at, active = self.expand(x, duals), ~self.is_ineq | (duals > 0)
        weights = jnp.where(active, penalty.weights, 0)
        curvature = matrices.diagonal(at.hessian)
        diagonal = jnp.abs(curvature + matrices.mapped(jnp.square, at.jacobian).rmatvec(weights))
        bounds: Any = model.at.bounds and tuple(map(ravel, model.at.bounds))
        free, to_bounds = newton_step.binding(x, Evaluation(model.at.value, grad, bounds), diagonal)
        # Not the penalty's curvature, which is so large that it would hide a saddle.
        metric = jnp.abs(curvature) + self.curvature

        def shifted(shift: Array) -> System:
            D = 1 / penalty.weights
            return restricted(self.structure, at, free, active, D, shift * metric)

        def attempt(last: _Shift) -> _Shift:
            shift = jnp.where(
                last.num_attempts == 1, eps**FIRST_SHIFT_EXPONENT, GROWTH * last.shift
            )
            return _Shift(shift, shifted(shift).factorize(self.sizes), last.num_attempts + 1)

        zero = jnp.zeros_like(model.at.value)
        shift, factor, _ = lax.while_loop(
            lambda last: (last.factor.num_positive < len(x)) & (last.num_attempts < MAX_SHIFTS),
            attempt,
            _Shift(zero, shifted(zero).empty_factor(), jnp.int32(0)),
        )
        system = shifted(shift)

        # One loop has the step, and then inverse iterations from a random vector and from x.
        def solve(number: Array, vectors: Array) -> Array:
            row = (number + NUM_INVERSE_ITERATIONS - 1) // NUM_INVERSE_ITERATIONS
            top = jnp.where(free, jnp.where(row == 0, -grad, metric * vectors[row]), 0)
            found = system.solve(factor, top, jnp.zeros_like(duals))[0]
            unit = found / jnp.maximum(jnp.abs(found).max(), float(model.precision.working.tiny))
            return lax.dynamic_update_index_in_dim(
                vectors, jnp.where(row == 0, found, unit), row, 0
            )

        count = jnp.where(shift == 0, jnp.int32(1), 1 + 2 * NUM_INVERSE_ITERATIONS)
        starts = jnp.stack([x, self.sizes * probe_vector(x), x])
        step, *flats = lax.fori_loop(jnp.int32(0), count, solve, starts)
        step = jnp.where(free, step, to_bounds)
        gain = -matmul(grad, jnp.where(free, step / 2, step))
        is_solved = (factor.num_positive >= len(x)) & ~at.is_misfit & jnp.isfinite(gain)
        variation = matmul(x, at.hessian.matvec(x)) + matmul(weights, at.jacobian.matvec(x) ** 2)
        return NewtonStep(
            step=unravel(step, model.x),
            decrement=gain,
            is_definite=is_solved & (shift == 0),
            is_solved=is_solved,
            is_indefinite=shift > GROWTH * eps**0.5,
            is_curved=jnp.any(~free | (diagonal > 0)),
            flat_directions=tuple(unravel(jnp.where(shift == 0, 0, v), model.x) for v in flats),
            diagonal=unravel(diagonal, model.x),
            variation=jnp.abs(variation),
            num_products=jnp.int32(0),
        )
