"""Rows that remember where they came from, so that an error can name the line."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from optax_ext._src.io.terms import Term
from optax_ext._src.sparse.learner import LinearLearner
from optax_ext._src.sparse.rows import RowError, SparseRows, concatenate

_MOST_MARGINS = 2**22


class Places(NamedTuple):
    """Where each row is: `"log.csv, line"` and 7, say."""

    sources: np.ndarray
    numbers: np.ndarray

    @classmethod
    def of(cls, source: str, numbers: np.ndarray) -> "Places":
        return cls(np.broadcast_to(np.array(source, object), numbers.shape), numbers)

    def cut(self, part: slice) -> "Places":
        return Places(self.sources[part], self.numbers[part])

    def shown(self, row: int) -> str:
        return f"{self.sources[row]} {self.numbers[row]}"

    @contextlib.contextmanager
    def in_errors(self) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            raise ValueError(f"{self.shown(error.row)} {error.fault}.") from None


class Chunk(NamedTuple):
    rows: SparseRows
    places: Places
    terms: Sequence[Term] = ()  # Only while the chunk is as it was read.
    tags: pl.Series | None = None

    def cut(self, part: slice) -> "Chunk":
        tags = None if self.tags is None else self.tags[part]
        return Chunk(self.rows[part], self.places.cut(part), tags=tags)


# A block's chunks, which are parsed only when they are asked for, on any thread.
Unparsed = Iterator[Chunk]


def in_whole_batches(chunks: Iterable[Chunk], batch_size: int) -> Iterator[Chunk]:
    """Cuts again at multiples of `batch_size`, so that no block or file ends a batch early."""
    waiting: list[Chunk] = []
    for chunk in chunks:
        waiting.append(chunk)
        size = sum(len(chunk.rows) for chunk in waiting)
        if end := size - size % batch_size:
            joined = _joined(waiting)
            yield joined.cut(slice(end))
            waiting = [joined.cut(slice(end, None))] if end < size else []
    if waiting:
        yield _joined(waiting)


def in_periods(chunks: Iterable[Chunk], period: int) -> Iterator[Chunk]:
    """Cuts after every `period` rows as well."""
    seen = 0
    for chunk in chunks:
        start, size = 0, len(chunk.rows)
        for stop in (*range(period - seen % period, size, period), size):
            yield chunk.cut(slice(start, stop))
            start = stop
        seen += size


def for_sweep(chunks: Iterable[Chunk], learner: LinearLearner) -> Iterable[Chunk]:
    """Cuts at whole batches, so that a chunk's margins stay small for any number of models."""
    if learner.num_models is None:
        return chunks
    batches = max(_MOST_MARGINS // learner.num_models // learner.batch_size, 1)
    return in_periods(chunks, batches * learner.batch_size)


def _joined(chunks: list[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    places = map(np.concatenate, zip(*(chunk.places for chunk in chunks), strict=True))
    return Chunk(concatenate([chunk.rows for chunk in chunks]), Places(*places))
