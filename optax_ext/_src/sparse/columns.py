"""A table's numeric columns as they were read, before any of their features met in the hash table.

A category may hash to a numeric column's index, and a cross multiplies columns. Neither can be
undone in a row's entries, so columns are standardised from this record.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optax_ext._src.sparse import duplicates


class ColumnSpec(NamedTuple):
    """The features whose values come from numeric columns."""

    indices: tuple[int, ...]  # Each column's index in the hash table.
    crosses: tuple[tuple[int, ...], ...]  # The columns in each cross that has any.


class Items(NamedTuple):
    """The features of a table's words and lists, in CSR form. Each has the value 1."""

    indices: np.ndarray
    offsets: np.ndarray

    def take(self, rows: slice | np.ndarray) -> "Items":
        lengths = np.diff(self.offsets)[rows]
        entries = duplicates.ranges(self.offsets[:-1][rows], lengths)
        return Items(self.indices[entries], np.concatenate([[0], lengths.cumsum()]))


def table_entries(
    indices: np.ndarray, values: np.ndarray | None, items: Items | None
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """Returns CSR entries: the present ones of these `(rows, features)` arrays, then the items."""
    present = indices >= 0
    indices, offsets = indices[present], duplicates.offsets_of(present)
    values = None if values is None else values[present]
    if items is None:
        return indices, values, offsets
    order = duplicates.order_by_row([offsets, items.offsets])
    if values is not None:
        values = np.concatenate([values, np.ones(len(items.indices), values.dtype)])[order]
    return np.concatenate([indices, items.indices])[order], values, offsets + items.offsets


class NumericColumns(NamedTuple):
    spec: ColumnSpec
    numbers: np.ndarray  # (rows, columns) in float64, with NaN for a missing cell.
    # (rows, features), with −1 for an absent one: the columns, their crosses, then the categories.
    indices: np.ndarray
    items: Items | None = None

    def take(self, rows: slice | np.ndarray) -> "NumericColumns":
        items = self.items and self.items.take(rows)
        return NumericColumns(self.spec, self.numbers[rows], self.indices[rows], items)

    def cross_indices(self) -> np.ndarray:
        return self.indices[:, len(self.spec.indices) :][:, : len(self.spec.crosses)]

    def values(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the value at each of `indices`, where the columns hold these numbers."""
        values = np.ones(self.indices.shape, numbers.dtype)
        values[:, : numbers.shape[1]] = numbers
        for position, factors in enumerate(self.spec.crosses, numbers.shape[1]):
            values[:, position] = numbers[:, factors].prod(axis=1)
        return values


def concatenate(parts: Sequence[NumericColumns]) -> NumericColumns:
    """Joins rows of tables that may differ in their categories, but not in numeric columns."""
    width = max(part.indices.shape[1] for part in parts)
    indices = [
        np.pad(part.indices, [(0, 0), (0, width - part.indices.shape[1])], constant_values=-1)
        for part in parts
    ]
    numbers = np.concatenate([part.numbers for part in parts])
    items = None
    if any(part.items for part in parts):
        lengths = [
            np.diff(part.items.offsets) if part.items else np.zeros(len(part.numbers), int)
            for part in parts
        ]
        items = Items(
            np.concatenate([part.items.indices for part in parts if part.items]),
            np.concatenate([[0], *lengths]).cumsum(),
        )
    return NumericColumns(parts[0].spec, numbers, np.concatenate(indices), items)
