"""Sums the values of an index that a row names twice. In the loop it would cost 10 times more."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def rows_of_entries(offsets: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def repeats_in_table(indices: np.ndarray) -> np.ndarray:
    """Which rows of a `(rows, k)` array repeat an index that is not negative."""
    ordered = np.sort(indices, axis=1)
    return ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any(axis=1)


def repeats_in_ragged(indices: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Which rows repeat an index."""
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
    lengths = np.diff(offsets)
    entries = np.flatnonzero(np.repeat(repeats, lengths))
    rows = np.repeat(np.flatnonzero(repeats), lengths[repeats])
    _, first, group = np.unique(
        rows << 32 | indices[entries], return_index=True, return_inverse=True
    )
    values = np.ones(len(indices), np.float32) if values is None else values.copy()
    with np.errstate(over="ignore"):  # The caller's check names the row.
        values[entries[first]] = np.bincount(group, values[entries])
    dropped = np.delete(entries, first)
    offsets = offsets - np.searchsorted(dropped, offsets)
    return np.delete(indices, dropped), np.delete(values, dropped), offsets


@jax.vmap
def merge_traced(indices: Array, values: Array) -> tuple[Array, Array]:
    """The same for `(rows, k)` tracers. Shapes cannot shrink, so a repeat becomes absent."""
    indices, values = jax.lax.sort_key_val(indices, values)
    first = jnp.searchsorted(indices, indices)
    totals = jnp.zeros_like(values).at[first].add(values)
    return jnp.where(first == jnp.arange(len(indices), dtype=first.dtype), indices, -1), totals
