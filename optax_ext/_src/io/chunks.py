"""Rows that remember where they came from, so that an error can name the line."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from optax_ext._src.sparse.rows import RowError, SparseRows, concatenate


class Places(NamedTuple):
    """Where each row is: `"log.csv, line"` and 7, say."""

    sources: np.ndarray
    numbers: np.ndarray

    @classmethod
    def of(cls, source: str, numbers: np.ndarray) -> "Places":
        return cls(np.broadcast_to(np.array(source, object), numbers.shape), numbers)

    @contextlib.contextmanager
    def in_errors(self) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            place = f"{self.sources[error.row]} {self.numbers[error.row]}"
            raise ValueError(f"{place} {error.fault}.") from None


class Chunk(NamedTuple):
    rows: SparseRows
    places: Places

    def cut(self, part: slice) -> "Chunk":
        return Chunk(self.rows[part], Places(*(array[part] for array in self.places)))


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


def _joined(chunks: list[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    places = map(np.concatenate, zip(*(chunk.places for chunk in chunks), strict=True))
    return Chunk(concatenate([chunk.rows for chunk in chunks]), Places(*places))
