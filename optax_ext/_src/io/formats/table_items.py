"""The words and lists of a table, which give a row any number of features."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from optax_ext._src.io.features import cells, hashing, ragged
from optax_ext._src.io.features.hashing import HashedFeatures
from optax_ext._src.io.features.ragged import Group


def _flatten(lists: pl.Series) -> tuple[pl.Series, np.ndarray]:
    lengths = lists.list.len().fill_null(0).to_numpy()
    offsets = np.concatenate([[0], lengths.cumsum(dtype=np.int64)])
    return lists.explode(empty_as_null=False, keep_nulls=False), offsets


def _texts(column: pl.Series) -> pl.Series:
    return cells.categories(column.to_frame("cell")).to_series()


def _group(texts: pl.Series, offsets: np.ndarray, prefix: str, seed: int) -> Group:
    hashes = hashing.hashes_of(texts, seed)
    return Group(HashedFeatures(hashes, None, lambda at: prefix + texts.gather(at)), offsets)


def words(column: pl.Series, name: str, seed: int) -> Group:
    """Returns the distinct words of each cell, or of all the items of its list."""
    if column.dtype == pl.List:
        if column.dtype != pl.List(pl.String):
            flat, offsets = _flatten(column)
            spelt = _texts(flat).to_list()
            column = pl.Series(
                [spelt[a:b] for a, b in itertools.pairwise(offsets)], dtype=pl.List(pl.String)
            )
        column = column.list.join(" ")
    texts = column.fill_null("") if column.dtype == pl.String else _texts(column)
    return _group(*_flatten(cells.words_of(texts)), f"{name} has ", seed)


def items(lists: pl.Series, name: str, seed: int) -> Group:
    """Returns each item as the category that it would be in a cell of its own."""
    flat, offsets = _flatten(lists)
    texts = _texts(flat)
    return _group(texts, offsets, f"{name}=", seed).only((texts != "").to_numpy())


def counts(
    groups: Mapping[int, Group], uncrossed: Sequence[int], crosses: Sequence[Sequence[int]]
) -> np.ndarray:
    """Returns how many of these features each row has, if its other cells are all filled."""
    parts = [[position] for position in uncrossed]
    parts += [[position for position in cross if position in groups] for cross in crosses]
    return np.sum([ragged.cross_sizes(part, groups) for part in parts], axis=0)


def as_group(term: HashedFeatures) -> Group:
    """Returns a column that has at most one feature in a row, for crossing with the others."""
    assert term.present is not None
    return Group(term, np.arange(len(term.hashes) + 1)).only(term.present)
