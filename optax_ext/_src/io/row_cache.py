"""Keeps a run's hashed rows on the disk, so that its later passes parse nothing.

The file has no name and lasts only as long as the run, so it is never stale or left behind.
"""

import contextlib
import pickle
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from optax_ext._src.io.chunks import Chunk
from optax_ext._src.sparse import internal

MAX_DISK_FRACTION = 0.5  # Of the free space. A larger cache is given up, and the files read again.
_MAX_EXCEPTIONS = 0.25  # With at most this share of values other than 1, only those are stored.


class RowCache:
    def __init__(self, is_wanted: bool) -> None:
        self._file: IO[bytes] | None = None
        self.num_chunks = 0
        if is_wanted:
            with contextlib.suppress(OSError):
                self._max_bytes = MAX_DISK_FRACTION * shutil.disk_usage(tempfile.gettempdir()).free
                self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def close(self) -> None:
        file, self._file, self.num_chunks = self._file, None, 0
        with contextlib.suppress(OSError):  # A full disk fails the last flush too.
            if file:
                file.close()

    def add(self, chunk: Chunk) -> None:
        if self._file is None:
            return
        try:
            pickle.dump(_pack(chunk), self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
            self.num_chunks += 1
            if self._file.tell() > self._max_bytes:
                self.close()
        except OSError:
            self.close()

    def chunks(self) -> Iterator[Chunk]:
        assert self._file is not None
        self._file.seek(0)
        for _ in range(self.num_chunks):
            yield _unpack(*pickle.load(self._file))


def _pack(chunk: Chunk) -> tuple[Chunk, Any]:
    """In a table of categories a value is 1, unless two features of a row have one index."""
    rows, exceptions = chunk.rows, None
    if (values := internal.csr(rows).values) is not None:
        positions = np.flatnonzero(values != 1)
        if len(positions) <= _MAX_EXCEPTIONS * len(values):
            rows, exceptions = internal.with_values(rows, None), (positions, values[positions])
    return Chunk(rows, chunk.locations), exceptions


def _unpack(chunk: Chunk, exceptions: Any) -> Chunk:
    if exceptions is None:
        return chunk
    positions, others = exceptions
    values = np.ones(len(internal.csr(chunk.rows).indices), others.dtype)
    values[positions] = others
    return chunk._replace(rows=internal.with_values(chunk.rows, values))
