"""Reads files and frames in bounded blocks."""

import collections
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from tqdm import tqdm

from optax_ext._src.io import sources, text
from optax_ext._src.io.chunks import Chunk, LazyChunks
from optax_ext._src.io.features.labels import LabelCoder
from optax_ext._src.io.features.schema import ColumnFinder, ReadMode, Schema
from optax_ext._src.io.features.spec import Column, Features
from optax_ext._src.io.formats import csv, csv_records, dataframe, libsvm, tokens, vw
from optax_ext._src.io.sources import Dialect, File, Source
from optax_ext._src.sparse import internal
from optax_ext._src.sparse.rows import RowError, SparseRows

_MAX_THREADS = 4  # More would wait for the learner, and hold memory meanwhile.
_LARGE_BUFFER_BYTES = 2**25 - 2**13  # Just under the 32 MiB to which glibc's mmap threshold grows.
_OnProgress = Callable[[float], Any]


class Reader:
    """Checks every file before the first is read, so that a typing error costs no time.

    `known` and `defaults` are a model's: what its files held, and how they were written. With
    `infers`, the first table's values settle the roles that `features` leaves open.
    `is_binary` describes the loss that the labels are for, and `ids` are columns to pass on.
    """

    def __init__(
        self,
        source: Source,
        features: Features | None,
        mode: ReadMode,
        dialect: Dialect,
        known: Schema | None = None,
        defaults: Dialect | None = None,
        infers: bool = False,
        is_binary: bool | None = None,
        ids: Sequence[Column] = (),
    ) -> None:
        if not isinstance(features, Features | None):
            raise TypeError(f"features must be ox.io.Features, got {type(features).__name__}.")
        features = features or Features()
        known, defaults = known or Schema(), defaults or Dialect()
        self._frame = source if dataframe.is_frame(source) else None
        if self._frame is not None:
            layout = dataclasses.replace(dialect, encoding=None)  # Held-out rows get the run's.
            if layout not in (Dialect(header=defaults.header, quoting=on) for on in (True, None)):
                raise ValueError(
                    "format, header, separator and quoting are for files, not a frame."
                )
            known.check_kind("table", "The frame")
        self._files = [] if self._frame is not None else sources.files(source, dialect, defaults)
        for file in self._files:
            known.check_kind(file.dialect.kind, file.name)
            sources.check_features(file, features)
        self.encoding = dialect.encoding  # As it was given.
        self.paths = [file.path for file in self._files]
        self.kinds = {file.dialect.kind for file in self._files} or {"table"}
        schema = known._replace(kinds=tuple(sorted({*known.kinds, *self.kinds})))
        self.finder = ColumnFinder(features, schema, mode, infers and self.kinds == {"table"}, ids)
        self._coder = LabelCoder(features, is_binary, infers or mode is ReadMode.READ)
        self.num_unlabelled = 0  # In the latest reading.
        # How the latest file was written, for the model to remember.
        self.dialect = self._files[-1].dialect if self._files else defaults

    @property
    def features(self) -> Features:
        """The features as they were given, with what the rows so far have shown."""
        classes = {"positive": self._coder.positive, "negative": self._coder.negative}
        return dataclasses.replace(self.finder.features, **classes)  # type: ignore[arg-type]

    def check_rereadable(self, reason: str) -> None:
        for file in self._files:
            if file.size is None:
                raise ValueError(f"{reason}, but {file.name} can be read only once.")

    def progress_bar(self, shown: bool, passes: int = 1) -> tqdm:
        """Returns a bar whose `update` can be passed to `chunks`."""
        sizes = [file.size for file in self._files] if self._frame is None else [len(self._frame)]
        total = None if None in sizes else passes * sum(filter(None, sizes))
        unit = "B" if self._frame is None else " rows"
        return tqdm(total=total, unit=unit, unit_scale=True, leave=False, disable=not shown)

    def chunks(self, on_progress: _OnProgress = lambda amount: None) -> Iterator[Chunk]:
        """Yields the rows. Where they are to be learnt from or scored, there must be some."""
        num_rows = self.num_unlabelled = 0
        for chunk in _prefetch(self._blocks(on_progress)):
            num_rows += len(chunk.rows)
            with chunk.locations.annotate_errors():
                try:
                    labelled = self._with_labels(chunk)
                except RowError as error:
                    if error.row and self.finder.mode is ReadMode.LEARN:  # `save_every` keeps them.
                        yield self._with_labels(chunk.cut(slice(error.row)))
                    raise
            yield labelled
        if self.finder.mode.needs_label and num_rows == self.num_unlabelled:
            names = ", ".join(file.name for file in self._files) or "the source"
            if num_rows:
                raise ValueError(
                    f"No row of {names} has a label. A word that touches the | is a tag."
                )
            raise ValueError(f"There are no rows in {names}.")

    def _with_labels(self, chunk: Chunk) -> Chunk:
        if chunk.labels is None:
            return chunk
        y, weights = self._coder.encode(chunk.labels), chunk.rows.weights
        if (is_absent := chunk.labels.is_absent) is not None:
            self.num_unlabelled += int(is_absent.sum())
            weights = weights * ~is_absent  # Such a row is predicted, and not learnt from.
        return chunk._replace(rows=internal.with_labels(chunk.rows, y, weights), labels=None)

    def _blocks(self, on_progress: _OnProgress) -> Iterator[LazyChunks]:
        if self._frame is not None:
            header = self.dialect.header
            yield from dataframe.frame_blocks(self._frame, header, self.finder, on_progress)
        for file in self._files:
            yield from self._blocks_of(file, on_progress)

    def _blocks_of(self, file: File, on_progress: _OnProgress) -> Iterator[LazyChunks]:
        path, dialect = file.path, file.dialect
        finder, features, mode = self.finder, self.finder.features, self.finder.mode
        block_bytes = text.BLOCK_BYTES if dialect.kind == "table" else tokens.BLOCK_BYTES
        texts = file.text_blocks(block_bytes, on_progress)
        match dialect.format:
            case "parquet":
                return dataframe.parquet_blocks(path, dialect.header, finder, on_progress)
            case "libsvm":
                return (
                    libsvm.chunks(block, file.name, line, mode, features) for line, block in texts
                )
            case "vw":
                return (vw.chunks(block, file.name, line, mode, features) for line, block in texts)
        records = csv_records.split(texts, file.name, dialect.separators, bool(dialect.quoting))
        return csv.blocks(records, file.name, dialect.header, finder)


def _prefetch(blocks: Iterable[LazyChunks]) -> Iterator[Chunk]:
    """Yields the chunks in order, and parses the next blocks on other threads meanwhile.

    Of several errors, it raises the first in the file. The bytes are read on the caller's thread,
    where Ctrl-C can end a wait for a pipe.
    """
    # Once glibc has freed a buffer this large, it keeps smaller ones for reuse. Otherwise a fifth
    # of the time goes on giving each block's arrays to the system and faulting them in again.
    np.empty(_LARGE_BUFFER_BYTES, np.uint8)
    threads = min(os.cpu_count() or 1, _MAX_THREADS)
    pending: collections.deque[Future[LazyChunks]] = collections.deque()
    # Its threads end with it. No `with`: the garbage collector may close this generator on any
    # thread and under any lock, where waiting for them deadlocks.
    pool = ThreadPoolExecutor(threads)
    for block in _defer_error(blocks):
        pending.append(pool.submit(_parse_first_chunk, block))
        while pending and (len(pending) > threads or pending[0].done()):
            yield from pending.popleft().result()
    while pending:
        yield from pending.popleft().result()


def _parse_first_chunk(block: LazyChunks) -> Iterator[Chunk]:
    """Parses one chunk only: a block has more where crosses would make it too large to hold."""
    return itertools.chain(list(itertools.islice(block, 1)), block)


def _defer_error(blocks: Iterable[LazyChunks]) -> Iterator[LazyChunks]:
    """Yields the blocks, and an error in reading them as a last block that raises it."""

    def raising(error: Exception) -> LazyChunks:
        raise error
        yield

    try:
        yield from blocks
    except Exception as error:
        yield raising(error)


def read(
    source: Source,
    features: Features | None = None,
    *,
    format: str | None = None,
    header: bool = True,
    separator: str | None = None,
    quoting: bool = True,
    encoding: str | None = None,
) -> Iterator[SparseRows]:
    """Yields hashed rows in their order, a few megabytes of input at a time.

    A fault raises `ValueError`, which names the file and the line.

    Args:
        source: A path, a list of paths, or a Polars or pandas `DataFrame`. `"-"` is standard
            input. Text may be compressed by gzip, bzip2, xz or zstd.
        features: Which columns are what, and the size of the table. A label or weight that is
            named by a header may be absent, so `Model.features` serves rows to predict on. No
            role is inferred here, so that every file is hashed alike.
        format: `"csv"`, `"tsv"`, `"parquet"`, `"libsvm"` or `"vw"`. The default follows each
            file's extension.
        header: Whether the first line of a CSV or TSV file names the columns. If not, a Parquet
            file's columns go by position too.
        separator: Between cells. The default is a tab in TSV, and in CSV whichever of comma,
            semicolon and tab the first lines agree on.
        quoting: False makes every quote plain text.
        encoding: Of text that is not UTF-8, UTF-16 or Windows-1252, such as `"shift_jis"`.

    Example:
        >>> import polars as pl
        >>> frame = pl.DataFrame({"label": [1, 0], "site": ["a", None], "hour": [7, 9]})
        >>> list(ox.io.read(frame))
        [SparseRows(2 rows, 3 entries, labelled)]
    """
    dialect = Dialect(format, header, separator, quoting, encoding)
    reader = Reader(source, features, ReadMode.READ, dialect)
    return (chunk.rows for chunk in reader.chunks())
