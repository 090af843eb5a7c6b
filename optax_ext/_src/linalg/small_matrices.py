"""Factorisations of a small symmetric matrix as plain loops.

On a CPU, XLA compiles a loop without library calls into one kernel. For a solve of ten parameters
that saves more time than the solve takes.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.compat import platforms

# Above this side, LAPACK's eigenvalues are quicker by more than its calls cost.
MAX_SIDE = 16
# Jacobi's method takes some 2 n² rotations (Golub and Van Loan, 2013, section 8.5.2).
MAX_ROTATIONS_PER_ENTRY = 10


def _is_small(matrix: Array) -> bool:
    return len(matrix) <= MAX_SIDE and platforms.is_cpu()


def solve_definite(matrix: Array, b: Array) -> tuple[Array, Array]:
    """Returns the solution, and the least pivot. If that is not above 0, there is no solution."""
    if not _is_small(matrix):
        factor = jnp.linalg.cholesky(matrix)
        return jax.scipy.linalg.cho_solve((factor, True), b), jnp.diagonal(factor).min() ** 2
    rows = jnp.arange(len(b), dtype=jnp.int32)[:, None]

    def eliminate(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        system, min_pivot = carry
        row, column = (lax.dynamic_slice_in_dim(system, k, 1, axis) for axis in (0, 1))
        pivot = lax.dynamic_slice_in_dim(row, k, 1, 1)
        system = jnp.where(rows == k, row / pivot, system - column * (row / pivot))
        return system, jnp.minimum(min_pivot, pivot[0, 0])

    start = jnp.concatenate([matrix, b[:, None]], axis=1), jnp.full((), jnp.inf, b.dtype)
    system, min_pivot = lax.fori_loop(jnp.int32(0), jnp.int32(len(b)), eliminate, start)
    return system[:, -1], min_pivot


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Returns the eigenvalues in any order, and the eigenvectors as columns."""
    if not _is_small(matrix):
        return jnp.linalg.eigh(matrix)
    size = len(matrix)
    eps = float(jnp.finfo(matrix.dtype).eps)
    index = jnp.arange(size, dtype=jnp.int32)
    negligible = eps * jnp.abs(matrix).max() / size

    def upper(matrix: Array) -> Array:
        return jnp.where(index[:, None] < index[None], jnp.abs(matrix), 0)

    def rotate(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Jacobi's classical method clears the largest entry off the diagonal."""
        matrix, vectors, count = carry
        p, q = jnp.divmod(lax.argmax(upper(matrix).ravel(), 0, jnp.int32), size)
        tau = (matrix[q, q] - matrix[p, p]) / (2 * matrix[p, q])
        tangent = jnp.where(tau < 0, -1, 1) / (jnp.abs(tau) + jnp.sqrt(1 + tau * tau))
        cosine = lax.rsqrt(1 + tangent * tangent)

        def rotate_rows(a: Array) -> Array:
            first, second = cosine * (a[p] - tangent * a[q]), cosine * (tangent * a[p] + a[q])
            rest = jnp.where(index[:, None] == q, second[None], a)
            return jnp.where(index[:, None] == p, first[None], rest)

        is_cleared = (index[:, None] == p) & (index[None] == q)
        matrix = jnp.where(is_cleared | is_cleared.T, 0, rotate_rows(rotate_rows(matrix).T))
        return matrix, rotate_rows(vectors), count + 1

    def cond(carry: tuple[Array, Array, Array]) -> Array:
        matrix, _, count = carry
        return (upper(matrix).max() > negligible) & (count < MAX_ROTATIONS_PER_ENTRY * size**2)

    start = (matrix + matrix.T) / 2, jnp.eye(size, dtype=matrix.dtype), jnp.int32(0)
    diagonal, vectors, _ = lax.while_loop(cond, rotate, start)
    return jnp.diagonal(diagonal), vectors.T
