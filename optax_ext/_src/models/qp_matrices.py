"""The matrices of a QP, from the user's arrays to compiled code.

A sparse problem's pattern is analysed once and kept, so a later call passes only its values.
"""

import dataclasses
import functools
import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._src.compat.pytree_nodes import pytree_node
from optax_ext._src.constrained.qp.kkt_system import Layout
from optax_ext._src.core import checks, datasets
from optax_ext._src.core.sparse_matrix import SparseMatrix, is_sparse, plain_bcoo, stored_entries
from optax_ext._src.linalg import sparse_ordering
from optax_ext._src.tracing import intake
from optax_ext._src.tracing.sparsity.index_sets import TooDense

MAX_DENSE_VARIABLES = 5_000  # A step then takes seconds, and the result holds 400 MB.
MAX_DENSE_ENTRIES = 5 * 10**7
MAX_PATTERNS = 16  # That are kept.


class _Indices(NamedTuple):
    """Where one matrix's values lie, as a cache's key."""

    format: str  # "csr", "csc" or "coo".
    shape: tuple[int, int]
    first: bytes  # The offsets, or for "coo" the rows.
    second: bytes

    def coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        first, second = (np.frombuffer(part, np.int32).astype(np.int64) for part in self[2:])
        if self.format != "coo":
            first = np.repeat(np.arange(len(first) - 1), np.diff(first))
        return (second, first) if self.format == "csc" else (first, second)


@pytree_node
@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """All the index arrays of a sparse problem in one, since each argument slows a call."""

    packed: Any
    sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})  # Of `A`.

    @property
    def sizes_and_shape(self) -> tuple[Any, ...]:
        return self.sizes, self.shape


def assemble(structure: Structure | None, values: list[Array]) -> tuple[Any, Any, Any, Array]:
    """Returns `P`, the stacked `A`, the layout of their factor, and whether `P` was triangular.

    `P` is made symmetric, and `A` has a row of zeros if it has no other.
    """
    hessian, *constraints = values
    if structure is None:
        stacked = jnp.concatenate(constraints) if constraints else jnp.zeros_like(hessian[:1])
        is_triangular = jnp.triu(hessian, 1).any() ^ jnp.tril(hessian, -1).any()
        return (hessian + hessian.T) / 2, stacked, None, is_triangular
    parts, size = list(lax.split(structure.packed, structure.sizes)), structure.shape[1]

    def matrix(values: list[Array], shape: tuple[int, int]) -> SparseMatrix:
        targets, rows, columns, offsets = (parts.pop(0) for _ in range(4))
        padded = jnp.concatenate([*values, jnp.zeros(1, hessian.dtype)])
        summed = jax.ops.segment_sum(padded, targets, len(rows))
        return SparseMatrix(summed, rows, columns, offsets, shape)

    P, A = matrix([hessian / 2, hessian / 2], (size, size)), matrix(constraints, structure.shape)
    *pattern, places, fingerprint, sides = parts
    is_triangular = (hessian * (sides > 0)).any() ^ (hessian * (sides < 0)).any()
    return P, A, Layout(sparse_ordering.Pattern(*pattern), places, fingerprint), is_triangular


def _compressed(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> list[np.ndarray]:
    """Returns each value's entry, and the indices of a `SparseMatrix`.

    One more value, a 0 in the first row and column, keeps the arrays from being empty.
    """
    keys, targets = np.unique(np.append(rows * shape[1] + columns, 0), return_inverse=True)
    rows, columns = np.divmod(keys, shape[1])
    return [targets, rows, columns, np.searchsorted(rows, np.arange(shape[0] + 1))]


@functools.lru_cache(MAX_PATTERNS)
def _structure(P: _Indices, *constraints: _Indices) -> Structure:
    size, count = P.shape[0], 0
    rows, columns = P.coordinates()
    hessian = _compressed(np.append(rows, columns), np.append(columns, rows), P.shape)
    sides = np.sign(rows - columns)
    stacked = [np.zeros((2, 0), np.int64)]
    for matrix in constraints:
        stacked.append(np.stack(matrix.coordinates()) + np.array([[count], [0]]))
        count += matrix.shape[0]
    shape = max(count, 1), size
    rows, columns = np.concatenate(stacked, axis=1)
    jacobian = _compressed(rows, columns, shape)
    rows, columns = np.append(hessian[1], size + jacobian[1]), np.append(hessian[2], jacobian[2])
    try:
        pattern, places = sparse_ordering.analyse(size + shape[0], rows, columns)
    except TooDense:
        raise ValueError(
            "The factor of this sparse problem would be too large, as it is for a random pattern. "
            f"Up to {MAX_DENSE_VARIABLES:,} variables, pass dense arrays. Beyond that, use "
            "ox.augmented_lagrangian."
        ) from None
    # In halves, which any float holds exactly.
    fingerprint = np.divmod(zlib.crc32(np.stack([rows, columns]).tobytes()), 2**16)
    parts = [*hessian, *jacobian, *pattern, places, np.array(fingerprint), sides]
    with jax.ensure_compile_time_eval():
        packed = jax.device_put(np.concatenate(parts).astype(np.int32))
    return Structure(packed, tuple(map(len, parts)), shape)


def _split(matrix: Any) -> tuple[_Indices, Any]:
    """Returns where the values of a sparse or dense matrix lie, and those values."""
    kind = "coo"
    indices: tuple[np.ndarray, ...]
    if hasattr(matrix, "tocsr"):
        kind = matrix.format if matrix.format in ("csr", "csc") else kind
        matrix = matrix.tocoo() if kind == "coo" else matrix
        indices = (matrix.row, matrix.col) if kind == "coo" else (matrix.indptr, matrix.indices)
        values = matrix.data[: len(indices[1])]
    elif is_sparse(matrix):
        kept, indices = stored_entries(matrix)
        values = datasets.as_array(matrix.data)[kept]
    else:
        indices = np.nonzero(np.ones(matrix.shape) if checks.is_traced(matrix) else matrix)
        values = matrix[indices]
    as_bytes = (part.astype(np.int32, copy=False).tobytes() for part in indices)
    return _Indices(kind, matrix.shape, *as_bytes), values


def as_matrix(name: str, value: Any) -> Any:
    """Returns an array, a SciPy matrix, or a plain `BCOO` whose indices are known."""
    if type(value) is np.ndarray:
        return value
    if not is_sparse(value):
        intake.check_unmasked(name, value)
        return datasets.as_array(value)
    if hasattr(value, "tocsr") or value.ndim != 2:
        return value
    value = plain_bcoo(value)
    if checks.is_traced(value.indices):
        check_dense(*value.shape[::-1])
        return value.todense()
    return value


def check_dense(size: int, count: int) -> None:
    if size > MAX_DENSE_VARIABLES or size * count > MAX_DENSE_ENTRIES:
        raise ValueError(
            f"A dense qp takes at most {MAX_DENSE_VARIABLES:,} variables and {MAX_DENSE_ENTRIES:,} "
            f"entries, got {size:,} variables and {count:,} rows. Pass SciPy sparse matrices, or a "
            "BCOO whose indices are not traced."
        )


def prepare(P: Any, constraints: list[Any], size: int) -> tuple[Structure | None, list[Any]]:
    """Returns the structure if the problem is sparse, and the values of each matrix."""
    if not any(map(is_sparse, [P, *constraints])):
        check_dense(size, sum(map(len, constraints)))
        return None, [np.zeros((size, size), np.float32) if P is None else P, *constraints]
    empty = _Indices("coo", (size, size), b"", b""), np.zeros(0, np.float32)
    indices, values = zip(empty if P is None else _split(P), *map(_split, constraints), strict=True)
    return _structure(*indices), list(values)
