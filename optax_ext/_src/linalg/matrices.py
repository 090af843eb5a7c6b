"""Operations on a matrix that is either a dense array or a `SparseMatrix`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from optax_ext._src.core.numerics import safe_divide
from optax_ext._src.core.sparse_matrix import SparseMatrix
from optax_ext._src.linalg.products import matmul, vecmat

Matrix = Any


def entries(matrix: Matrix) -> Array:
    return matrix.values if isinstance(matrix, SparseMatrix) else matrix


def mapped(function: Callable[[Array], Array], matrix: Matrix) -> Matrix:
    """`function` must map 0 to 0."""
    if isinstance(matrix, SparseMatrix):
        return dataclasses.replace(matrix, values=function(matrix.values))
    return function(matrix)


def matvec(matrix: Matrix, x: Array) -> Array:
    return matrix.matvec(x) if isinstance(matrix, SparseMatrix) else matmul(matrix, x)


def rmatvec(matrix: Matrix, z: Array) -> Array:
    return matrix.rmatvec(z) if isinstance(matrix, SparseMatrix) else vecmat(z, matrix)


def scaled(matrix: Matrix, rows: Array, columns: Array) -> Matrix:
    if isinstance(matrix, SparseMatrix):
        return mapped(lambda values: values * rows[matrix.rows] * columns[matrix.columns], matrix)
    return matrix * rows[:, None] * columns[None]


def divided(matrix: Matrix, rows: Array) -> Matrix:
    """Returns each row over its divisor, or 0 where that is 0."""
    divisors = rows[matrix.rows] if isinstance(matrix, SparseMatrix) else rows[:, None]
    return mapped(lambda values: safe_divide(values, divisors), matrix)


def largest(matrix: Matrix, axis: int) -> Array:
    """Returns the largest magnitudes along `axis`."""
    if not isinstance(matrix, SparseMatrix):
        return jnp.abs(matrix).max(axis)
    segments = matrix.rows if axis else matrix.columns
    return jnp.zeros(matrix.shape[1 - axis], matrix.dtype).at[segments].max(jnp.abs(matrix.values))


def diagonal(matrix: Matrix) -> Array:
    if not isinstance(matrix, SparseMatrix):
        return jnp.where(jnp.eye(len(matrix), dtype=bool), matrix, 0).sum(axis=0)
    values = jnp.where(matrix.rows == matrix.columns, matrix.values, 0)
    return jax.ops.segment_sum(values, matrix.rows, len(matrix))


def absolute(matrix: Matrix) -> Matrix:
    return mapped(jnp.abs, matrix)


def masked(matrix: Matrix, rows: Array | None, columns: Array) -> Matrix:
    """Returns it with 0 outside these rows and columns, also in place of a NaN."""
    rows = jnp.ones(len(matrix), bool) if rows is None else rows
    if not isinstance(matrix, SparseMatrix):
        return jnp.where(rows[:, None] & columns[None], matrix, 0)
    is_kept = rows[matrix.rows] & columns[matrix.columns]
    return mapped(lambda values: jnp.where(is_kept, values, 0), matrix)


def plus_diagonal(matrix: Matrix, diagonal: Array) -> Matrix:
    """A `SparseMatrix` must store its whole diagonal."""
    if not isinstance(matrix, SparseMatrix):
        return matrix + jnp.diag(diagonal)
    added = jnp.where(matrix.rows == matrix.columns, diagonal[matrix.rows], 0)
    return mapped(lambda values: values + added, matrix)
