"""Sets of input indices. An array of their numbers can be sliced and reshaped like any other."""

import math
from collections.abc import Sequence

import numpy as np

# Our own: the work of one union, which takes a third of a second, and the memory of all sets.
MAX_UNION_ENTRIES = 2 * 10**7
MAX_ENTRIES = 10**8


class TooDense(ValueError):
    """A pattern or its factor would be past the limits."""


def expand(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns the concatenation of `range(start, start + length)` over the pairs."""
    return np.arange(lengths.sum()) + np.repeat(starts - lengths.cumsum() + lengths, lengths)


def distinct(keys: np.ndarray) -> np.ndarray:
    """As `np.unique`, whose hash table is several times slower on so many integers."""
    keys = np.sort(keys)
    return keys[np.diff(keys, prepend=-1) != 0]


def _appended(buffer: np.ndarray, used: int, more: np.ndarray) -> np.ndarray:
    if used + len(more) > len(buffer):
        buffer = np.concatenate([buffer[:used], np.empty(used + len(more), buffer.dtype)])
    buffer[used : used + len(more)] = more
    return buffer


class IndexSets:
    """Set 0 is empty, and set `i + 1` holds input i alone."""

    def __init__(self, num_inputs: int) -> None:
        self._num_inputs, self._count = max(num_inputs, 1), num_inputs + 1
        self._offsets = np.append(0, np.arange(self._count))
        self._members = np.arange(num_inputs, dtype=np.int32)

    def members(self, sets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the pairs of a position in the vector `sets`, and a member of the set there."""
        starts = self._offsets[sets]
        lengths = self._offsets[sets + 1] - starts
        if lengths.sum() > MAX_UNION_ENTRIES:
            raise TooDense
        return np.repeat(np.arange(len(sets)), lengths), self._members[expand(starts, lengths)]

    def grouped(self, groups: np.ndarray, sets: np.ndarray, num_groups: int) -> np.ndarray:
        """Returns the union of the `sets` in each group."""
        pairs = distinct((groups.astype(np.int64) * self._count + sets)[sets > 0])
        groups, sets = np.divmod(pairs, self._count)
        result = np.zeros(num_groups, np.int32)
        result[groups] = sets
        is_new = np.bincount(groups, minlength=num_groups) > 1
        if not is_new.any():
            return result
        groups, sets = groups[is_new[groups]], sets[is_new[groups]]
        positions, members = self.members(sets)
        keys = distinct(groups[positions] * self._num_inputs + members)
        groups, members = np.divmod(keys, self._num_inputs)
        used = self._offsets[self._count]
        if used + len(members) > MAX_ENTRIES:
            raise TooDense
        ends = used + np.bincount(groups, minlength=num_groups)[is_new].cumsum()
        self._members = _appended(self._members, used, members)
        self._offsets = _appended(self._offsets, self._count + 1, ends)
        result[is_new] = self._count + np.arange(len(ends))
        self._count += len(ends)
        return result

    def union(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Elementwise, with broadcasting."""
        first, second = np.broadcast_arrays(first, second)
        result = np.array(np.maximum(first, second))
        differ = (first != second) & (np.minimum(first, second) > 0)
        if count := int(differ.sum()):
            sets = np.concatenate([first[differ], second[differ]])
            result[differ] = self.grouped(np.tile(np.arange(count), 2), sets, count)
        return result

    def reduced(self, sets: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        """Returns the union along `axes`, which are kept with a length of 1."""
        shape = [1 if axis in axes else length for axis, length in enumerate(sets.shape)]
        groups = np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), sets.shape)
        return self.grouped(groups.ravel(), sets.ravel(), math.prod(shape)).reshape(shape)

    def mixed(self, sets: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        """Returns that union in the shape of `sets`."""
        return np.broadcast_to(self.reduced(sets, axes), sets.shape) if axes else sets
