"""Sums the values of an index that a row names twice. In the loop it would cost 10 times more."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Many short sorts beat one long one, unless padding the rows multiplies their entries by more.
_MAX_PADDING_RATIO = 2


def rows_of_entries(offsets: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns the concatenation of `arange(start, start + length)` for each pair."""
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())


def offsets_of(present: np.ndarray) -> np.ndarray:
    """Returns the CSR offsets of the true entries of a `(rows, k)` mask."""
    return np.concatenate([[0], np.einsum("rk->r", present, dtype=np.int32).cumsum()])


def order_by_row(offsets: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the order that joins each row's entries, from several CSR parts laid end to end."""
    return np.concatenate(list(map(rows_of_entries, offsets))).argsort(kind="stable")


def _sorted_rows(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Returns a sorted copy, a mask of its present entries, and each repeat's row and column."""
    width = indices.shape[1]
    ordered = np.array(indices, order="C")
    ordered.sort()
    present, flat = ordered >= 0, ordered.ravel()  # NumPy is slow along a short last axis.
    later = np.flatnonzero((flat[1:] == flat[:-1]) & present.ravel()[1:]) + 1
    row, column = np.divmod(later[later % width > 0], width)
    return ordered, present, row, column


def count_distinct(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """Returns each row's distinct indices from 0, their counts (None if all 1), and offsets.

    With no values to carry along, the sort that finds repeats also puts absent entries together.
    """
    ordered, kept, row, column = _sorted_rows(indices)
    kept[row, column] = False
    distinct, offsets = ordered[kept], offsets_of(kept)
    if not len(row):
        return distinct, None, offsets
    rows, inverse = np.unique(row, return_inverse=True)
    counts = np.ones(len(distinct), np.float32)
    np.add.at(counts, offsets[row] + kept[rows].cumsum(axis=1)[inverse, column] - 1, 1)
    return distinct, counts, offsets


def repeats_in_table(indices: np.ndarray) -> np.ndarray:
    """Returns which rows of a `(rows, k)` array repeat an index that is not negative."""
    repeats = np.zeros(len(indices), bool)
    _, _, row, _ = _sorted_rows(indices)
    repeats[row] = True
    return repeats


def repeats_in_ragged(indices: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Returns which CSR rows repeat an index."""
    lengths = np.diff(offsets)
    longest = lengths.max(initial=0)
    if len(lengths) * longest <= _MAX_PADDING_RATIO * len(indices):
        table = np.full((len(lengths), longest), -1, indices.dtype)
        table[np.arange(longest) < lengths[:, None]] = indices
        return repeats_in_table(table)
    keys = rows_of_entries(offsets) << 32 | indices
    repeats = np.zeros(len(offsets) - 1, bool)
    if np.any(keys[1:] <= keys[:-1]):
        keys.sort()
        repeats[keys[1:][keys[1:] == keys[:-1]] >> 32] = True
    return repeats


def merge(
    indices: np.ndarray, values: np.ndarray | None, offsets: np.ndarray, repeats: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """Adds each repeat to its first occurrence, so no row's order depends on its neighbours."""
    if not repeats.any():
        return indices, values, offsets
    lengths = np.diff(offsets)[repeats]
    entries = ranges(offsets[:-1][repeats], lengths)
    rows = np.repeat(np.flatnonzero(repeats), lengths)
    _, first, group = np.unique(
        rows << 32 | indices[entries], return_index=True, return_inverse=True
    )
    totals = np.bincount(group, None if values is None else values[entries])
    dropped, firsts = np.delete(entries, first), entries[first]
    indices = np.delete(indices, dropped)
    values = np.ones(len(indices), np.float32) if values is None else np.delete(values, dropped)
    with np.errstate(over="ignore"):  # The caller's check names the row.
        values[firsts - np.searchsorted(dropped, firsts)] = totals
    return indices, values, offsets - np.searchsorted(dropped, offsets)


@jax.vmap
def merge_traced(indices: Array, values: Array) -> tuple[Array, Array]:
    """Merges repeats in `(rows, k)` tracers. Shapes cannot shrink, so a repeat becomes absent."""
    indices, values = jax.lax.sort_key_val(indices, values)
    first = jnp.searchsorted(indices, indices)
    totals = jnp.zeros_like(values).at[first].add(values)
    return jnp.where(first == jnp.arange(len(indices), dtype=first.dtype), indices, -1), totals
