"""Rows that remember where they came from, so that an error can name the line."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from optax_ext._src.io.features.hashing import HashedFeatures
from optax_ext._src.io.features.labels import LabelCells
from optax_ext._src.sparse import internal
from optax_ext._src.sparse.learner import LinearLearner
from optax_ext._src.sparse.rows import RowError, SparseRows, concatenate

_MAX_CHUNK_MARGINS = 2**22


class SourceLocations(NamedTuple):
    """The file and line of each row: `"log.csv, line"` and 7, say."""

    sources: np.ndarray
    numbers: np.ndarray

    @classmethod
    def of(cls, source: str, numbers: np.ndarray) -> "SourceLocations":
        return cls(np.broadcast_to(np.array(source, object), numbers.shape), numbers)

    def cut(self, part: slice | np.ndarray) -> "SourceLocations":
        return SourceLocations(self.sources[part], self.numbers[part])

    def describe(self, row: int) -> str:
        return f"{self.sources[row]} {self.numbers[row]}"

    @contextlib.contextmanager
    def annotate_errors(self) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            raise ValueError(f"{self.describe(error.row)} {error.fault}.") from None


class Chunk(NamedTuple):
    rows: SparseRows
    locations: SourceLocations
    terms: Sequence[HashedFeatures] = ()  # Only while the chunk is as it was read.
    ids: pl.DataFrame | None = None  # Or Vowpal Wabbit's tags.
    positions: np.ndarray | None = None  # Of shuffled rows, in the stream as it was read.
    labels: LabelCells | None = None  # From a parser, until the reader has put them into `rows`.

    def cut(self, part: slice | np.ndarray) -> "Chunk":
        rows = self.rows[part] if isinstance(part, slice) else internal.take(self.rows, part)
        ids = None if self.ids is None else self.ids[part]
        positions = None if self.positions is None else self.positions[part]
        labels = self.labels and self.labels.take(part)
        return Chunk(rows, self.locations.cut(part), (), ids, positions, labels)


# A block's chunks, which are parsed only when they are asked for, on any thread.
LazyChunks = Iterator[Chunk]


def align_to_batches(chunks: Iterable[Chunk], batch_size: int) -> Iterator[Chunk]:
    """Cuts again at multiples of `batch_size`, so that no block or file ends a batch early."""
    pending: list[Chunk] = []
    for chunk in chunks:
        pending.append(chunk)
        size = sum(len(chunk.rows) for chunk in pending)
        if end := size - size % batch_size:
            merged = concatenate_chunks(pending)
            yield merged.cut(slice(end))
            pending = [merged.cut(slice(end, None))] if end < size else []
    if pending:
        yield concatenate_chunks(pending)


def split_every(chunks: Iterable[Chunk], period: int, seen: int = 0) -> Iterator[Chunk]:
    """Cuts after every `period` rows as well, of which `seen` came before the first chunk."""
    for chunk in chunks:
        start, size = 0, len(chunk.rows)
        for stop in (*range(period - seen % period, size, period), size):
            yield chunk.cut(slice(start, stop))
            start = stop
        seen += size


def split_for_sweep(chunks: Iterable[Chunk], learner: LinearLearner) -> Iterable[Chunk]:
    """Cuts at whole batches, so that a chunk's margins stay small for any number of models."""
    if learner.num_models is None:
        return chunks
    batches = max(_MAX_CHUNK_MARGINS // learner.num_models // learner.batch_size, 1)
    return split_every(chunks, batches * learner.batch_size)


def concatenate_chunks(chunks: list[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    locations = map(np.concatenate, zip(*(chunk.locations for chunk in chunks), strict=True))
    known = [chunk.positions for chunk in chunks if chunk.positions is not None]
    positions = np.concatenate(known) if known else None
    rows = concatenate([chunk.rows for chunk in chunks])
    return Chunk(rows, SourceLocations(*locations), positions=positions)
