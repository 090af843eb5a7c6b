"""Features of which a row has any number: a namespace's, a text's words, or a list's items."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optax_ext._src.io import limits
from optax_ext._src.io.features import hashing
from optax_ext._src.io.features.hashing import HashedFeatures
from optax_ext._src.sparse import duplicates
from optax_ext._src.sparse.duplicates import ranges
from optax_ext._src.sparse.internal import CSR

MAX_CHUNK_FEATURES = 2**22  # In a chunk, unless one row has more. Crosses multiply a block's.
_MAX_COUNT = 1e18  # Fits in an int64.


class Group(NamedTuple):
    """Some features of each row."""

    term: HashedFeatures
    offsets: np.ndarray

    def only(self, kept: np.ndarray) -> "Group":
        positions = np.flatnonzero(kept)
        return Group(self.term.take(positions), positions.searchsorted(self.offsets))

    def of_rows(self, part: slice) -> "Group":
        offsets = self.offsets[part.start : part.stop + 1]
        if len(offsets) == len(self.offsets):
            return self
        return Group(self.term.take(np.arange(offsets[0], offsets[-1])), offsets - offsets[0])


def cross_sizes(cross: Sequence[Any], groups: Mapping[Any, Group]) -> np.ndarray:
    """Returns how many features `expand_cross` gives each row, in floats, which do not wrap."""
    count = np.ones(1)
    for name, times in collections.Counter(cross).items():
        length = np.diff(groups[name].offsets).astype(float)
        count = count * math.prod((length + k) / (k + 1) for k in range(times))
    return np.rint(count)


def expand_cross(cross: Sequence[Any], groups: Mapping[Any, Group]) -> Group:
    """Returns every combination of one feature a group. Within one, order does not count."""
    rows = np.flatnonzero(cross_sizes(cross, groups))
    chosen: list[np.ndarray] = []
    for position, name in enumerate(cross):
        offsets = groups[name].offsets
        starts = chosen[-1] if position and name == cross[position - 1] else offsets[rows]
        lengths = offsets[rows + 1] - starts
        chosen = [*(np.repeat(earlier, lengths) for earlier in chosen), ranges(starts, lengths)]
        rows = np.repeat(rows, lengths)
    parts = [
        groups[name].term.take(positions) for name, positions in zip(cross, chosen, strict=True)
    ]
    return Group(hashing.cross_features(parts), rows.searchsorted(np.arange(len(offsets))))


def row_slices(counts: np.ndarray) -> Iterator[slice]:
    """Yields the rows of each chunk, given how many features each row has."""
    start, totals = 0, np.concatenate([[0], counts.cumsum()])
    while start < len(counts):
        last_fitting = int(totals.searchsorted(totals[start] + MAX_CHUNK_FEATURES, "right")) - 1
        stop = max(last_fitting, start + 1)
        yield slice(start, stop)
        start = stop


def check_counts(counts: np.ndarray) -> None:
    limits.check_row_features(np.minimum(counts, _MAX_COUNT).astype(np.int64))


def join(groups: Sequence[Group], num_features: int) -> CSR:
    """Returns each row's entries from all the groups, of which all have values or none."""
    first = groups[0]
    if len(groups) == 1:
        return CSR(first.term.indices(num_features), first.term.values, first.offsets)
    offsets = [group.offsets for group in groups]
    order = duplicates.order_by_row(offsets)
    indices = np.concatenate([group.term.indices(num_features) for group in groups])[order]
    values = None
    if first.term.values is not None:
        values = np.concatenate([np.asarray(group.term.values) for group in groups])[order]
    return CSR(indices, values, np.sum(offsets, axis=0))
