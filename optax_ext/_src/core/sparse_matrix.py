"""A user's SciPy or JAX sparse matrix, as compressed rows that compiled code can take."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ext._src.compat.pytree_nodes import pytree_node
from optax_ext._src.core import datasets
from optax_ext._src.core.checks import is_traced

MAX_ENTRIES = np.iinfo(np.int32).max


@pytree_node
@dataclasses.dataclass(frozen=True, eq=False)
class SparseMatrix:
    """Compressed sparse rows. No entry is stored twice, and any after `offsets[-1]` are 0."""

    values: Any
    rows: Any  # Of each entry, ascending.
    columns: Any
    offsets: Any  # Row i has the entries `offsets[i] : offsets[i + 1]`.
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def size(self) -> int:
        """The number of stored entries."""
        return self.values.size

    def astype(self, dtype: Any) -> Self:
        return dataclasses.replace(self, values=self.values.astype(dtype))

    def matvec(self, vector: Array) -> Array:
        terms = self.values * jnp.asarray(vector)[self.columns]
        return jax.ops.segment_sum(terms, self.rows, self.shape[0], indices_are_sorted=True)

    def rmatvec(self, vector: Array) -> Array:
        """Returns `vector @ self`."""
        terms = self.values * jnp.asarray(vector)[self.rows]
        return jax.ops.segment_sum(terms, self.columns, self.shape[1])


@dataclasses.dataclass(frozen=True)
class Sparsity:
    """Where a matrix may have entries, as a hashable setting."""

    shape: tuple[int, ...]
    indices: bytes = dataclasses.field(repr=False)

    @classmethod
    def of(cls, name: str, matrix: Any) -> "Sparsity | None":
        """A sparse matrix counts with all that it stores, and an array with all that is not 0."""
        if matrix is None or isinstance(matrix, cls):
            return matrix
        if is_traced(matrix.indices if hasattr(matrix, "nse") else matrix):
            raise TypeError(f"{name} sets shapes, so it cannot be traced. Make it with NumPy.")
        if hasattr(matrix, "nse"):
            indices = stored_entries(plain_bcoo(matrix))[1]
        elif is_sparse(matrix):
            indices = matrix.tocoo().coords
        else:
            matrix = np.atleast_1d(matrix)
            indices = np.nonzero(matrix)
        if len(matrix.shape) != 2:
            raise ValueError(f"{name} must be a matrix, dense or sparse, got shape {matrix.shape}.")
        return cls(tuple(matrix.shape), np.array(indices, np.int64).tobytes())

    @property
    def entries(self) -> np.ndarray:
        """Their rows, and their columns."""
        return np.frombuffer(self.indices, np.int64).reshape(2, -1)


def is_sparse(value: Any) -> bool:
    """Whether it is a sparse matrix of SciPy's or JAX's, without importing either."""
    kind = type(value)  # A data frame has an attribute for each of its columns.
    return hasattr(kind, "tocsr") or hasattr(kind, "nse")


def checked(
    name: str, value: Any, columns: int | None = None, *, transpose: bool = False
) -> SparseMatrix:
    """Returns a copy of `value`, or of its transpose. Traced entries are left to the status."""
    shape = value.shape
    if len(shape) != 2 or 0 in shape or columns not in (None, shape[1]):
        raise ValueError(
            f"{name} must have shape (rows, {columns or 'features'}), with at least one of each, "
            f"got {shape}."
        )
    if hasattr(value, "nse"):
        value = plain_bcoo(value)
        if is_traced(value):
            return _from_traced(name, value.T if transpose else value)
        value = _to_scipy(value)
    if max(value.nnz, *shape) > MAX_ENTRIES:
        raise ValueError(f"{name} has more than {MAX_ENTRIES:,} entries, rows or columns.")
    matrix = (value.T if transpose else value).tocsr(copy=True)
    matrix.sum_duplicates()
    rows = np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))
    for entry in np.flatnonzero(~np.isfinite(matrix.data))[:1]:
        row = matrix.indices[entry] if transpose else rows[entry]
        raise ValueError(
            f"{name} has {matrix.data[entry]} in row {row}, which is not finite. Drop that row."
        )
    indices = matrix.indices.astype(np.int32, copy=False)
    entries = datasets.table(name, matrix.data), rows, indices
    if not matrix.nnz:  # JAX cannot index an empty array.
        entries = jax.tree.map(lambda array: np.zeros(1, array.dtype), entries)
    return SparseMatrix(*entries, matrix.indptr.astype(np.int32), matrix.shape)


def plain_bcoo(matrix: Any) -> Any:
    """Returns a sparse matrix of JAX's as a `BCOO` with no batch or dense axis."""
    matrix = matrix.to_bcoo() if hasattr(matrix, "to_bcoo") else matrix
    return matrix.update_layout(n_batch=0, n_dense=0)


def stored_entries(matrix: Any) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
    """Returns where the entries of a `plain_bcoo` lie in its data, and their rows and columns."""
    indices = np.asarray(matrix.indices)
    (kept,) = np.nonzero((indices < matrix.shape).all(axis=1))  # Padding is out of range.
    return kept, tuple(indices[kept].T)


def _to_scipy(matrix: Any) -> Any:
    import scipy.sparse

    kept, indices = stored_entries(matrix)
    values = np.asarray(matrix.data)[kept]
    if jnp.issubdtype(values.dtype, jnp.floating) and values.itemsize < 4:  # SciPy has none.
        values = values.astype(np.float32)
    return scipy.sparse.coo_array((values, indices), matrix.shape)


def _from_traced(name: str, matrix: Any) -> SparseMatrix:
    # It sorts the entries too, and puts the padding last.
    matrix = matrix.sum_duplicates(nse=max(matrix.nse, 1), remove_zeros=False)
    rows, columns = matrix.indices.astype(jnp.int32).T
    num_rows, num_columns = matrix.shape
    offsets = jnp.searchsorted(rows, jnp.arange(num_rows + 1, dtype=jnp.int32)).astype(jnp.int32)
    values = jnp.where(rows < num_rows, datasets.table(name, matrix.data), 0)
    rows, columns = jnp.minimum(rows, num_rows - 1), jnp.minimum(columns, num_columns - 1)
    return SparseMatrix(values, rows, columns, offsets, matrix.shape)


def padded(matrix: SparseMatrix) -> SparseMatrix:
    """Returns it with room for a power of two of entries, so that similar ones share a program.

    It leaves out `rows`, which `with_rows` restores where they are needed.
    """
    if is_traced(matrix):
        return matrix
    size = min(1 << (matrix.size - 1).bit_length(), MAX_ENTRIES)

    def pad(array: Any) -> np.ndarray:
        return np.concatenate([array, np.zeros(size - len(array), array.dtype)])

    return SparseMatrix(pad(matrix.values), None, pad(matrix.columns), matrix.offsets, matrix.shape)


def with_rows(matrix: SparseMatrix) -> SparseMatrix:
    starts = jnp.zeros(matrix.size, jnp.int32).at[matrix.offsets[1:-1]].add(1, mode="drop")
    return dataclasses.replace(matrix, rows=jnp.cumsum(starts, dtype=jnp.int32))


def without_empty_rows(matrix: SparseMatrix) -> tuple[SparseMatrix, np.ndarray | None]:
    """Returns the rows of a `padded` matrix that have entries, and their old positions.

    Empty rows, with a position out of range, make their number a power of two. Without a saving, it
    returns the matrix and None.
    """
    if is_traced(matrix):
        return matrix, None
    (kept,) = np.nonzero(matrix.offsets[1:] != matrix.offsets[:-1])
    length = 1 << max(len(kept) - 1, 0).bit_length()
    if length >= len(matrix):
        return matrix, None
    positions = np.full(length + 1, len(matrix), np.int32)
    positions[: len(kept)] = kept
    offsets, shape = matrix.offsets[positions], (length, matrix.shape[1])
    return dataclasses.replace(matrix, offsets=offsets, shape=shape), positions[:-1]


def take_rows(matrix: SparseMatrix, rows: Array, count: Array, size: int) -> SparseMatrix:
    """Returns the first `count` of `rows`, and empty ones for the rest, in `size` entries."""
    starts = matrix.offsets[rows]
    lengths = jnp.where(jnp.arange(len(rows)) < count, matrix.offsets[rows + 1] - starts, 0)
    offsets = jnp.pad(jnp.cumsum(lengths, dtype=jnp.int32), (1, 0))
    owners = jnp.repeat(jnp.arange(len(rows), dtype=jnp.int32), lengths, total_repeat_length=size)
    entries = jnp.arange(size, dtype=jnp.int32)
    is_entry = entries < offsets[-1]
    sources = jnp.where(is_entry, entries + (starts - offsets[:-1])[owners], 0)
    values = jnp.where(is_entry, matrix.values[sources], 0)
    shape = len(rows), matrix.shape[1]
    return SparseMatrix(values, owners, matrix.columns[sources], offsets, shape)
