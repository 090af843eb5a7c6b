"""Reads files and frames in bounded blocks."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from optax_ext._src.io import delimited, libsvm, records, tables, text
from optax_ext._src.io.chunks import Chunk
from optax_ext._src.io.features import ColumnFinder, Features, refuse_columns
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
_SEPARATORS = {"csv": ",;\t", "tsv": "\t"}


@dataclasses.dataclass(frozen=True)
class Dialect:
    """How files are written. The fields are `read`'s arguments."""

    format: str | None = None
    header: bool = True
    separator: str | None = None
    quoting: bool = True

    def __post_init__(self) -> None:
        if self.format not in (None, *_FORMATS.values()):
            raise ValueError(f"format must be csv, tsv or libsvm, got {self.format!r}.")
        if self.separator not in (None, *",;\t|: \x01"):
            raise ValueError(
                "separator must be one of , ; | : or a tab, space or \\x01, "
                f"got {self.separator!r}."
            )


class _File(NamedTuple):
    path: Path
    format: str
    size: int


class Reader:
    """Checks every file before the first is read, so that a typing error costs no time."""

    def __init__(self, source: Source, features: Features | None, dialect: Dialect) -> None:
        if not isinstance(features, Features | None):
            raise TypeError(f"features must be ox.io.Features, got {type(features).__name__}.")
        self.features, self.dialect = features or Features(), dialect
        self.frame = source if isinstance(source, pl.DataFrame) else None
        if self.frame is not None and dialect != Dialect():
            raise ValueError("format, header, separator and quoting are for files, not a frame.")
        self.files = [self._file(path) for path in _paths(source)]
        # In rows of a frame, or bytes of files.
        self.size = sum(file.size for file in self.files) if self.frame is None else len(self.frame)

    def _file(self, path: Path) -> _File:
        if str(path) == "-":
            raise ValueError("To read standard input, name /dev/stdin and pass --format.")
        size = path.stat().st_size
        if path.is_dir():
            raise ValueError(f"{path} is a folder: name the files in it.")
        plain = path.with_suffix("") if text.is_gzipped(path) else path
        format = self.dialect.format or _FORMATS.get(plain.suffix.lower())
        if format is None:
            raise ValueError(
                f"The extension of {path} does not tell its format: pass --format (format=) csv, "
                "tsv or libsvm."
            )
        if format == "libsvm":
            refuse_columns(self.features, str(path))
            if self.dialect.separator:
                raise ValueError(f"{path} is in LIBSVM format: leave out separator.")
        return _File(path, format, size)

    def chunks(self, needs_label: bool, on_progress: Callable[[int], Any]) -> Iterator[Chunk]:
        features, dialect, finder = (
            self.features,
            self.dialect,
            ColumnFinder(self.features, needs_label),
        )
        if self.frame is not None:
            columns = finder.find("the frame", self.frame.width, self.frame.columns)
            for chunk in tables.chunks(self.frame, columns, features):
                yield chunk
                on_progress(len(chunk.rows))
        for path, format, _ in self.files:
            blocks, name = text.blocks(path, on_progress), str(path)
            if format == "libsvm":
                yield from libsvm.chunks(blocks, name, features.num_features)
            else:
                separators = (dialect.separator or _SEPARATORS[format]).encode()
                found = records.split(blocks, name, separators, dialect.quoting)
                yield from delimited.chunks(found, name, features, dialect.header, finder.find)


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
    separator: str | None = None,
    quoting: bool = True,
) -> Iterator[SparseRows]:
    """Yields hashed rows in their order, a few megabytes of input at a time.

    A fault raises `ValueError`, which names the file and the line.

    Args:
        source: A path, a list of paths, or a Polars `DataFrame`. A name ending in `.gz` is gzip.
        features: Which columns are what, and the size of the table. A label or weight that is
            named by a header may be absent, so `Trained.features` serves rows to predict on.
        format: `"csv"`, `"tsv"` or `"libsvm"`. The default follows each file's extension.
        header: Whether the first line of a CSV or TSV file names the columns.
        separator: Between cells. The default is a tab in TSV, and in CSV whichever of comma,
            semicolon and tab the first lines agree on.
        quoting: False makes every quote plain text.

    Example:
        >>> import polars as pl
        >>> frame = pl.DataFrame({"label": [1, 0], "site": ["a", None], "hour": [7, 9]})
        >>> list(ox.io.read(frame))
        [SparseRows(2 rows, 3 entries, labelled)]
    """
    chunks = Reader(source, features, Dialect(format, header, separator, quoting)).chunks(
        False, lambda amount: None
    )
    return (chunk.rows for chunk in chunks)
