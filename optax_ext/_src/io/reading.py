"""Reads files and frames in bounded blocks."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from optax_ext._src.io import libsvm, records, tables, text
from optax_ext._src.io.chunks import Chunk
from optax_ext._src.io.features import Features, refuse_columns
from optax_ext._src.sparse.rows import SparseRows

Source = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | pl.DataFrame

_FORMATS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".libsvm": "libsvm",
    ".svm": "libsvm",
    ".svmlight": "libsvm",
}
# Spreadsheets save "CSV" with semicolons wherever the comma is the decimal mark.
_SEPARATORS = {"csv": b",;\t", "tsv": b"\t"}


class _File(NamedTuple):
    path: Path
    format: str
    size: int


class Reader:
    """Checks every file before the first is read, so that a typing error costs no time."""

    def __init__(
        self, source: Source, features: Features | None, format: str | None, header: bool
    ) -> None:
        if not isinstance(features, Features | None):
            raise TypeError(f"features must be ox.io.Features, got {type(features).__name__}.")
        if format not in (None, *_FORMATS.values()):
            raise ValueError(f"format must be csv, tsv or libsvm, got {format!r}.")
        self.features, self.header = features or Features(), header
        self.frame = source if isinstance(source, pl.DataFrame) else None
        if self.frame is not None and (format is not None or not header):
            raise ValueError("format and header describe files: leave them out for a frame.")
        self.files = [self._file(path, format) for path in _paths(source)]
        # In rows of a frame, or bytes of files.
        self.size = sum(file.size for file in self.files) if self.frame is None else len(self.frame)

    def _file(self, path: Path, format: str | None) -> _File:
        size = path.stat().st_size
        if path.is_dir():
            raise ValueError(f"{path} is a folder: name the files in it.")
        plain = path.with_suffix("") if text.is_gzipped(path) else path
        format = format or _FORMATS.get(plain.suffix.lower())
        if format is None:
            raise ValueError(
                f"The extension of {path} does not tell its format: pass --format (format=) csv, "
                "tsv or libsvm."
            )
        if format == "libsvm":
            refuse_columns(self.features, str(path))
        return _File(path, format, size)

    def chunks(self, needs_label: bool, on_progress: Callable[[int], Any]) -> Iterator[Chunk]:
        if self.frame is not None:
            for chunk in tables.from_frame(self.frame, self.features, needs_label):
                yield chunk
                on_progress(len(chunk.rows))
        first_widths: dict[int, Path] = {}
        for path, format, _ in self.files:
            blocks = text.blocks(path, on_progress)
            if format == "libsvm":
                yield from libsvm.from_blocks(blocks, str(path), self.features.num_features)
                continue
            found = records.split(blocks, str(path), _SEPARATORS[format])
            if not self.header:
                found = _of_one_width(found, path, first_widths)
            yield from tables.from_records(
                found, str(path), self.features, self.header, needs_label
            )


def _of_one_width(
    blocks: Iterator[records.Records], path: Path, seen: dict[int, Path]
) -> Iterator[records.Records]:
    """Without headers, a file that lacks a column would shift the meaning of the others."""
    for block in blocks:
        if path not in seen.values():
            width = int(block.widths[0])
            for other_width, other in seen.items():
                if other_width != width:
                    raise ValueError(f"{path} has {width} columns, but {other} has {other_width}.")
            seen[width] = path
        yield block


def _paths(source: Source) -> list[Path]:
    if isinstance(source, pl.DataFrame):
        return []
    paths = source if isinstance(source, Sequence) and not isinstance(source, str) else [source]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise TypeError(
            f"source must be a path, a list of paths or a Polars DataFrame, got {type(source)}."
        )
    return [Path(path) for path in paths]


def read(
    source: Source,
    features: Features | None = None,
    *,
    format: str | None = None,
    header: bool = True,
) -> Iterator[SparseRows]:
    """Yields hashed rows in their order, a few megabytes of input at a time.

    A fault raises `ValueError`, which names the file and the line.

    Args:
        source: A path, a list of paths, or a Polars `DataFrame`. A name ending in `.gz` is gzip.
        features: Which columns are what, and the size of the table. Without a label column the rows
            have no labels, and can be predicted on.
        format: `"csv"`, `"tsv"` or `"libsvm"`. The default follows each file's extension.
        header: Whether the first line of a CSV or TSV file names the columns.

    Example:
        >>> import polars as pl
        >>> frame = pl.DataFrame({"label": [1, 0], "site": ["a", None], "hour": [7, 9]})
        >>> list(ox.io.read(frame))
        [SparseRows(2 rows, 3 entries, labelled)]
    """
    chunks = Reader(source, features, format, header).chunks(False, lambda amount: None)
    return (chunk.rows for chunk in chunks)
