"""Rows of sparse features, with their labels and weights."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from optax_ext._src.compat.pytree_nodes import pytree_node
from optax_ext._src.core.checks import is_traced
from optax_ext._src.sparse import columns, duplicates
from optax_ext._src.sparse.columns import NumericColumns

_MAX_INDEX = 2**31 - 2  # Indices and offsets are int32, and one value means "no feature".


class RowError(ValueError):
    """A fault in one row. File readers turn `row` into a line number."""

    def __init__(self, row: int, fault: str) -> None:
        super().__init__(row, fault)
        self.row, self.fault = row, fault

    def __str__(self) -> str:
        return f"Row {self.row} {self.fault}."


def reject_rows(
    bad: np.ndarray, values: np.ndarray, fault: str, offsets: np.ndarray | None = None
) -> None:
    """Raises for the first true element of `bad`, which is by row or, with `offsets`, by entry."""
    if bad.any():
        first = np.unravel_index(int(bad.argmax()), bad.shape)
        row = first[0] if offsets is None else np.searchsorted(offsets, first[0], "right") - 1
        raise RowError(int(row), fault.format(str(values[first])))


class Bounds(NamedTuple):
    """No index, and no value's size, is above these."""

    index: int  # type: ignore[assignment]
    value: float

    @classmethod
    def of(cls, indices: np.ndarray, values: np.ndarray | None) -> Self:
        ends = (1,) if values is None else (values.max(initial=0), -values.min(initial=0))
        return cls(int(indices.max(initial=0)), float(np.max(ends)))


@pytree_node
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SparseRows:
    """Rows for `linear_learner`. Build them with `from_indices` or `from_scipy`.

    They are a pytree, so they can cross `jit` and be put on a device. `len(rows)` counts them and
    `rows[start:stop]` cuts a chunk. One object holds fewer than 2³¹ entries.

    Attributes:
        y: The labels, or None.
        weights: The row weights, or None.
        base_margins: What is added to each row's margin, or None.
    """

    # Compressed sparse rows: row r has the entries from _offsets[r] up to _offsets[r + 1].
    _indices: Any  # Distinct within a row. Rows built in a trace mark absent entries with −1.
    _values: Any  # None where every value is 1.
    _offsets: Any
    y: Any
    weights: Any
    # No row has more entries. A trace needs it to size its buffers.
    _longest: int = dataclasses.field(metadata={"static": True})
    # The size of the table that the features were hashed into, if they were.
    _table_size: int | None = dataclasses.field(default=None, metadata={"static": True})
    base_margins: Any = None
    # What the constructor's checks found, which spares `learn` three passes over the entries.
    _bounds: Bounds | None = dataclasses.field(default=None, metadata={"transient": True})
    # Of rows from a table that has some. They stay on the host, in float64.
    _columns: NumericColumns | None = dataclasses.field(default=None, metadata={"transient": True})

    @classmethod
    def from_indices(
        cls,
        indices: Any,
        y: Any = None,
        *,
        values: Any = None,
        weights: Any = None,
        base_margins: Any = None,
    ) -> Self:
        """Returns rows from a `(rows, k)` array of feature indices. It works inside `jit` too.

        Args:
            indices: Integers. A negative one is absent; one that a row repeats is summed.
            y: One label for each row. Leave it out for rows to predict on.
            values: Shaped like `indices`. The default is 1.
            weights: One weight, at least 0, for each row's gradient.
            base_margins: One number for each row, added to its margin and not learnt: another
                model's margin, or the logarithm of a Poisson exposure.
        """
        # Concrete indices stay in NumPy for now, since JAX would wrap them to 32 bits.
        xp: Any = jnp if is_traced(indices) else np
        try:
            indices = xp.asarray(indices)
        except ValueError:
            raise ValueError("indices has rows of different lengths: pad them with -1.") from None
        if indices.ndim != 2:
            raise ValueError(f"indices must have shape (rows, k), got {indices.shape}.")
        if indices.size and not jnp.issubdtype(indices.dtype, jnp.integer):
            raise TypeError(f"indices must be integers, got dtype {indices.dtype}.")
        _check_size(indices.size)
        values = _as_floats("values", values, indices.shape)
        if is_traced(indices, values):
            num_rows, width = indices.shape
            if jnp.iinfo(indices.dtype).max > _MAX_INDEX + 1:
                # A large index must stay out of range, and not wrap.
                indices = xp.where(indices < 0, -1, xp.minimum(indices, _MAX_INDEX + 1))
            indices, values = duplicates.merge_traced(
                indices.astype(jnp.int32), jnp.ones(indices.shape) if values is None else values
            )
            offsets = np.arange(num_rows + 1, dtype=np.int32) * width
            longest = _next_power_of_two(width)
            rows = cls(indices.ravel(), values.ravel(), offsets, None, None, longest)
        elif values is None:
            rows = cls._from_distinct(*duplicates.count_distinct(indices))
        else:
            entries = columns.table_entries(indices, values, None)
            rows = cls._from_csr(*entries, duplicates.repeats_in_table(indices))
        return rows._with_labels(y, weights, base_margins)

    @classmethod
    def from_scipy(
        cls, x: Any, y: Any = None, *, weights: Any = None, base_margins: Any = None
    ) -> Self:
        """Returns rows from a SciPy sparse matrix or array, which is copied. See `from_indices`."""
        if not hasattr(x, "tocsr") or x.ndim != 2:
            raise TypeError(
                f"x must be a two-dimensional SciPy sparse array, got {type(x).__name__}. Wrap a "
                "dense one in scipy.sparse.csr_array(x)."
            )
        x = x.tocsr()
        reject_rows(x.indices[: x.nnz] < 0, x.indices, "has the negative index {}", x.indptr)
        values = _as_floats("x", x.data[: x.nnz], (x.nnz,))
        rows = cls._from_csr(x.indices[: x.nnz], values, x.indptr)
        return rows._with_labels(y, weights, base_margins)

    @classmethod
    def _from_csr(
        cls, indices: np.ndarray, values: Any, offsets: np.ndarray, has_repeats: Any = None
    ) -> Self:
        _check_size(len(indices))
        indices = _to_int32(indices, offsets)
        if has_repeats is None:
            has_repeats = duplicates.repeats_in_ragged(indices, offsets)
        return cls._from_distinct(*duplicates.merge(indices, values, offsets, has_repeats))

    @classmethod
    def _from_distinct(cls, indices: np.ndarray, values: Any, offsets: np.ndarray) -> Self:
        """Returns rows that take ownership of `indices` and `values`, which have no repeats."""
        indices = indices if indices.dtype == np.int32 else _to_int32(indices, offsets)
        bounds = Bounds.of(indices, values)
        if not np.isfinite(bounds.value):
            fault = "has the value {}, which is not finite"
            reject_rows(~np.isfinite(values), values, fault, offsets)
        longest = _next_power_of_two(int(np.diff(offsets).max(initial=0)))
        return cls(indices, values, offsets.astype(np.int32), None, None, longest, _bounds=bounds)

    def _with_labels(self, y: Any, weights: Any, base_margins: Any = None) -> Self:
        shape = (len(self),)
        y, weights = _as_floats("y", y, shape), _as_floats("weights", weights, shape)
        if y is not None and not is_traced(y):
            reject_rows(~np.isfinite(y), y, "has the label {}, which is not finite")
        if weights is not None and not is_traced(weights):
            usable = np.isfinite(weights) & (weights >= 0)
            reject_rows(~usable, weights, "has the weight {}, and needs a finite one of at least 0")
        base = _as_floats("base_margins", base_margins, shape)
        if base is not None and not is_traced(base):
            reject_rows(~np.isfinite(base), base, "has the base margin {}, which is not finite")
        return dataclasses.replace(self, y=y, weights=weights, base_margins=base)

    def __len__(self) -> int:
        return self._offsets.shape[-1] - 1

    def __getitem__(self, rows: slice) -> Self:
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError(f"SparseRows takes a slice such as rows[10:20], got {rows!r}.")
        if is_traced(self._offsets):
            raise TypeError("SparseRows cannot be cut inside a trace: cut them before the call.")
        start, stop, _ = rows.indices(len(self))
        offsets = np.asarray(self._offsets)[start : max(start, stop) + 1]
        entries = slice(int(offsets[0]), int(offsets[-1]))
        return self._subset(slice(start, stop), entries, offsets - offsets[0])

    def _subset(self, rows: Any, entries: Any, offsets: np.ndarray) -> Self:
        def cut(array: Any, part: Any) -> Any:
            if array is None:
                return None
            return (array if is_traced(array) else np.asarray(array))[part]

        return dataclasses.replace(
            self,
            _indices=cut(self._indices, entries),
            _values=cut(self._values, entries),
            _offsets=offsets,
            y=cut(self.y, rows),
            weights=cut(self.weights, rows),
            base_margins=cut(self.base_margins, rows),
            _columns=self._columns and self._columns.take(rows),
        )

    def __repr__(self) -> str:
        if not hasattr(self._offsets, "shape"):  # JAX fills pytrees with placeholders.
            return "SparseRows(...)"
        labels = "no labels" if self.y is None else "labelled"
        return f"SparseRows({len(self):,} rows, {self._indices.shape[-1]:,} entries, {labels})"


def concatenate(chunks: Sequence[SparseRows]) -> SparseRows:
    """Joins concrete, labelled rows."""

    def join(arrays: list[Any], sizes: list[int], default: int = 1) -> np.ndarray | None:
        if all(array is None for array in arrays):
            return None
        pairs = zip(arrays, sizes, strict=True)
        return np.concatenate([np.full(n, default, "f4") if a is None else a for a, n in pairs])

    entries, sizes = [len(chunk._indices) for chunk in chunks], [len(chunk) for chunk in chunks]
    lengths = np.concatenate([[0], *(np.diff(chunk._offsets) for chunk in chunks)])
    numeric = [chunk._columns for chunk in chunks if chunk._columns]
    return SparseRows(
        np.concatenate([chunk._indices for chunk in chunks]),
        join([chunk._values for chunk in chunks], entries),
        np.cumsum(lengths, dtype=np.int32),
        np.concatenate([chunk.y for chunk in chunks]),
        join([chunk.weights for chunk in chunks], sizes),
        max(chunk._longest for chunk in chunks),
        chunks[0]._table_size,
        join([chunk.base_margins for chunk in chunks], sizes, default=0),
        _columns=columns.concatenate(numeric) if len(numeric) == len(chunks) else None,
    )


def _check_size(entries: int) -> None:
    if entries > _MAX_INDEX:
        raise ValueError(
            f"SparseRows holds fewer than 2**31 entries, got {entries:,}: learn in chunks."
        )


def _to_int32(indices: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    if indices.max(initial=0) > _MAX_INDEX:
        fault = "has the index {}, above the largest table: fold it with % num_features"
        reject_rows(indices > _MAX_INDEX, indices, fault, offsets)
    return indices.astype(np.int32)


def _next_power_of_two(length: int) -> int:
    """Rounds up, so that chunks of one shape rarely differ in their static part."""
    return 1 << max(length - 1, 0).bit_length()


def _as_floats(name: str, given: Any, shape: tuple[int, ...]) -> Any:
    """Returns a float copy that loses no digit, as the learner's precision is not known yet."""
    if given is None:
        return None
    array = jnp.asarray(given) if is_traced(given) else np.asarray(given)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"{name} must hold real numbers, got dtype {array.dtype}.")
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}.")
    fits_single = array.dtype.itemsize < 4 or array.dtype == np.float32
    return array.astype(np.float32 if fits_single else float)
