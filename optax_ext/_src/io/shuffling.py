"""Puts all of a stream's rows in a random order, in bounded memory.

Rows are sorted by a hash of their position and the seed, so the order depends on nothing else. What
does not fit in memory is split into buckets on the disk by the hash's leading bits, and each is
sorted in turn (Rao, 1961; Sandelius, 1962). A buffer that only mixes neighbours would leave a
sorted file sorted.
"""

import contextlib
import itertools
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import numpy as np

from optax_ext._src.io.chunks import Chunk, concatenate_chunks
from optax_ext._src.scoring.hashes import mix64
from optax_ext._src.sparse import internal

MAX_ENTRIES = 2**21  # In memory at a time, which takes some 100 MB with their copies.
_ROW_OVERHEAD_ENTRIES = 4  # The memory of a row's label, weight and location, in entries.
_BUCKET_BITS = 6
_Keys = Callable[[Chunk], np.ndarray]


def shuffle(chunks: Iterable[Chunk], seed: int, epoch: int) -> Iterator[Chunk]:
    """Yields the rows in an order for this seed and epoch. `positions` tell where they were."""
    salts = np.random.SeedSequence([seed, epoch]).generate_state(2, np.uint64)

    def keys(chunk: Chunk) -> np.ndarray:
        assert chunk.positions is not None
        return mix64(mix64(chunk.positions.astype(np.uint64) + salts[0]) ^ salts[1])

    return _external_sort(_with_positions(chunks), keys, 64 - _BUCKET_BITS)


def _with_positions(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    start = 0
    for chunk in chunks:
        yield Chunk(chunk.rows, chunk.locations, positions=start + np.arange(len(chunk.rows)))
        start += len(chunk.rows)


def _memory_loads(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Joins chunks until they fill the memory."""
    pending: list[Chunk] = []
    size = 0
    for chunk in chunks:
        if size >= MAX_ENTRIES:
            yield concatenate_chunks(pending)
            pending, size = [], 0
        pending.append(chunk)
        size += len(internal.csr(chunk.rows).indices) + _ROW_OVERHEAD_ENTRIES * len(chunk.rows)
    if pending:
        yield concatenate_chunks(pending)


def _external_sort(chunks: Iterable[Chunk], keys: _Keys, shift: int) -> Iterator[Chunk]:
    """Yields the rows by ascending key. Keys agree above the bucket bits that start at `shift`."""
    loads = _memory_loads(chunks)
    first = list(itertools.islice(loads, 2))
    if len(first) < 2:
        yield from (load.cut(keys(load).argsort()) for load in first)
        return
    buckets: list[list[int]] = [[] for _ in range(2**_BUCKET_BITS)]
    with scratch_file() as file:
        for load in itertools.chain((first.pop() for _ in range(2)), loads):
            bucket_ids = (keys(load) >> max(shift, 0)).astype(np.uint8) % len(buckets)
            for bucket in np.unique(bucket_ids):
                buckets[bucket].append(file.tell())
                pickle.dump(load.cut(np.flatnonzero(bucket_ids == bucket)), file)
        for starts in buckets:
            yield from _external_sort(_read(file, starts), keys, shift - _BUCKET_BITS)


def _read(file: IO[bytes], starts: list[int]) -> Iterator[Chunk]:
    for start in starts:
        file.seek(start)
        yield pickle.load(file)


@contextlib.contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    """Yields a file with no name, which no other process opens and no exit leaves behind."""
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        if error.filename:
            raise
        cause = f"cannot hold the shuffled rows: {error.strerror}. Set TMPDIR to another folder"
        raise OSError(error.errno, cause, tempfile.gettempdir()) from None
