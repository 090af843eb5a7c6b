"""Least-squares multipliers and the LICQ test, for the constraints that are nearly active.

Both work on rows of the Jacobian, dense or sparse, in units of the parameters' sizes.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.constrained.sparsity import Structure
from optax_ext._src.core.numerics import safe_divide
from optax_ext._src.linalg import matrices
from optax_ext._src.linalg.matrices import Matrix
from optax_ext._src.linalg.products import matmul
from optax_ext._src.linalg.saddle_point import System

# All are our own.
WRONG_SIGN_WEIGHT = 1e2  # On a negative multiplier of an inequality.
MAX_ITERS = 50
NUM_BISECTIONS = 40  # In each exact line search.
RCOND_ROUNDINGS = 100  # Singular values below this many eps are dropped.
STEP_ROUNDINGS = 10  # A relative step below this many eps ends the iteration.


class _State(NamedTuple):
    num_iters: Array
    duals: Array
    moving: Array


class Rows(NamedTuple):
    """Rows of the Jacobian."""

    indices: Array
    matrix: Matrix
    structure: Structure | None  # If it is sparse.

    def masked(self, rows: Array, columns: Array | None = None) -> "Rows":
        """`rows` has an entry for each constraint."""
        columns = jnp.ones(self.matrix.shape[1], bool) if columns is None else columns
        return self._replace(matrix=matrices.masked(self.matrix, rows[self.indices], columns))

    def normalised(self) -> tuple["Rows", Array]:
        """Returns them with a norm of 1, and their norms."""
        ones, largest = (
            jnp.ones(self.matrix.shape[1], self.matrix.dtype),
            matrices.largest(self.matrix, 1),
        )
        matrix = matrices.divided(self.matrix, largest)
        norms = jnp.sqrt(matrices.matvec(matrices.mapped(jnp.square, matrix), ones))
        return self._replace(matrix=matrices.divided(matrix, norms)), largest * norms

    def system(self, diagonal: Array, D: Array) -> System:
        assert self.structure is not None
        zeros = matrices.mapped(jnp.zeros_like, self.structure.hessian.astype(D.dtype))
        return System(
            self.structure.layout, matrices.plus_diagonal(zeros, diagonal), self.matrix, D
        )

    def least_squares(self, weights: Array, terms: Array) -> Array:
        """Returns the d that minimises ‖weights · (terms − [Jᵀ; I] d)‖."""
        eps, (count, size) = float(jnp.finfo(terms.dtype).eps), self.matrix.shape
        if self.structure is None:
            matrix = jnp.concatenate([self.matrix.T, jnp.eye(count, dtype=terms.dtype)])
            rcond = RCOND_ROUNDINGS * eps
            return jnp.linalg.lstsq(matrix * weights[:, None], weights * terms, rcond=rcond)[0]
        # The augmented system, whose first unknowns are the weighted residuals.
        system = self.system(jnp.maximum(weights[:size], eps) ** -2, weights[size:] ** 2)
        factor = system.factorize(jnp.ones(size, terms.dtype))
        return system.solve(factor, terms[:size], -system.D * terms[size:])[1]


def least_squares_multipliers(
    grad: Array, rows: Rows, slacks: Array, is_ineq: Array, bound_slacks: Array
) -> Array:
    """Returns the multipliers that minimise the errors in stationarity and complementarity.

    `bound_slacks` are 1 where the bounds are not near. A bound absorbs the gradient that points out
    of it, at the cost of its complementarity product. So each term is a square whose weight depends
    on its sign, and Newton's method ends in a few iterations.
    """
    rows, norms = rows.normalised()
    grad_scale = jnp.abs(grad).max()
    offset = jnp.concatenate([safe_divide(grad, grad_scale), jnp.zeros_like(slacks)])
    w_positive = jnp.concatenate(
        [bound_slacks[0], jnp.where(is_ineq, safe_divide(slacks, norms), 0)]
    )
    w_negative = jnp.concatenate([bound_slacks[1], WRONG_SIGN_WEIGHT * is_ineq.astype(grad.dtype)])
    eps = float(jnp.finfo(grad.dtype).eps)

    def weights(terms: Array) -> Array:
        return jnp.where(terms >= 0, w_positive, w_negative)

    def change_of_terms(duals: Array) -> Array:
        return jnp.concatenate([matrices.rmatvec(rows.matrix, duals), duals])

    def body(state: _State) -> _State:
        count, duals, _ = state
        terms = offset + change_of_terms(duals)
        step = -rows.least_squares(weights(terms), terms)
        change = change_of_terms(step)

        def bisect(halvings: Array, alpha: Array) -> Array:
            trial = alpha + 2 ** -(halvings + 1).astype(alpha.dtype)
            new_terms = terms + trial * change
            return jnp.where(matmul(weights(new_terms) ** 2 * new_terms, change) <= 0, trial, alpha)

        # Just past the minimum along the step, so that a term which stopped it changes its weight.
        alpha = lax.fori_loop(
            jnp.int32(0), jnp.int32(NUM_BISECTIONS), bisect, jnp.zeros_like(grad_scale)
        )
        alpha += 2.0**-NUM_BISECTIONS
        moving = jnp.abs(step).max() > STEP_ROUNDINGS * eps * (1 + jnp.abs(duals).max())
        return _State(count + 1, duals + alpha * step, moving)

    start = _State(jnp.int32(0), jnp.zeros_like(slacks), jnp.array(True))
    duals = lax.while_loop(lambda s: s.moving & (s.num_iters < MAX_ITERS), body, start).duals
    return grad_scale * safe_divide(jnp.where(is_ineq, jnp.maximum(duals, 0), duals), norms)


def licq(rows: Rows, active: Array, at_bound: Array, rtol: Array) -> Array:
    """Returns whether the gradients of the active constraints and bounds are independent."""
    rows = rows.normalised()[0].masked(active, ~at_bound)
    if rows.structure is None:
        singular_values = jnp.linalg.svd(rows.matrix, full_matrices=False, compute_uv=False)
        return jnp.sum(singular_values > rtol) == active.sum()
    ones = jnp.ones(len(at_bound), rtol.dtype)
    return rows.system(ones, (~active).astype(rtol.dtype)).factorize(ones).num_zero == 0
