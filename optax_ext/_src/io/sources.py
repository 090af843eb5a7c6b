"""Which files to read, and how they are written."""

import dataclasses
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from optax_ext._src.io import text
from optax_ext._src.io.features.spec import Features, named

Source = Any  # A path, a list of paths, or a Polars or pandas frame.

_FORMATS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".libsvm": "libsvm",
    ".svm": "libsvm",
    ".svmlight": "libsvm",
    ".vw": "vw",
}
_UNREAD_SUFFIXES = {
    **dict.fromkeys([".xlsx", ".xlsm", ".ods"], "a workbook: save its sheet as CSV"),
    **dict.fromkeys([".zip", ".7z", ".tar", ".tgz"], "an archive: unpack it"),
}
_CHOICES = "csv, tsv, parquet, libsvm or vw"
# Spreadsheets save "CSV" with semicolons wherever the comma is the decimal mark.
_SEPARATORS = {"csv": ",;\t", "tsv": "\t"}


@dataclasses.dataclass(frozen=True)
class Dialect:
    """How files are written. The fields are `read`'s arguments."""

    format: str | None = None
    header: bool = True
    separator: str | None = None
    quoting: bool | None = True  # None leaves it to a model.
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.format not in (None, *_FORMATS.values()):
            raise ValueError(f"format must be {_CHOICES}, got {self.format!r}.")
        if self.separator not in (None, *",;\t|: \x01"):
            raise ValueError(
                "separator must be one of , ; | : or a tab, space or \\x01, "
                f"got {self.separator!r}."
            )
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, UnicodeError):
            raise ValueError(
                "--encoding (encoding=) takes the name of a text encoding, such as cp1251 or "
                f"shift_jis, got {self.encoding!r}."
            ) from None

    @property
    def separators(self) -> bytes:
        return (self.separator or _SEPARATORS[str(self.format)]).encode()

    @property
    def kind(self) -> str:
        return self.format if self.format in ("libsvm", "vw") else "table"


class File(NamedTuple):
    path: Path
    dialect: Dialect  # With its format.
    size: int | None  # None for a pipe, which can be read only once.
    inherits_encoding: bool  # From a model.

    def text_blocks(self, size: int, on_bytes: Callable[[int], Any]) -> Iterator[tuple[int, bytes]]:
        return text.blocks(self.path, size, on_bytes, self.dialect.encoding, self.inherits_encoding)

    @property
    def name(self) -> str:
        return text.name_of(self.path)


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() in text.COMPRESSED_SUFFIXES


def format_of(path: Path) -> str | None:
    unpacked = path.with_suffix("") if _is_compressed(path) else path
    return _FORMATS.get(unpacked.suffix.lower())


def files(source: Source, given: Dialect, defaults: Dialect) -> list[File]:
    """Returns the checked files. `defaults`, a model's dialect, fills in what is not given."""
    paths = source if isinstance(source, Sequence) and not isinstance(source, str) else [source]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise TypeError(
            "source must be a path, a list of paths, or a pandas or Polars DataFrame, got "
            f"{type(source)}."
        )
    paths = [Path(path) for path in paths]
    if paths.count(text.STANDARD_INPUT) > 1:
        raise ValueError("Standard input can be read only once, but - is named twice.")
    return [_file(path, given, defaults) for path in paths]


def _file(path: Path, given: Dialect, defaults: Dialect) -> File:
    size, name = None, text.name_of(path)
    if path == text.STANDARD_INPUT and sys.stdin is None:
        raise ValueError("- is standard input, which is closed.")
    if path != text.STANDARD_INPUT:
        if path.is_dir():
            raise ValueError(f"{path} is a folder: name the files in it.")
        status = path.stat()
        if path.is_file():  # Opening a named pipe would wait for its writer.
            path.open("rb").close()
            size = status.st_size
    if remedy := _UNREAD_SUFFIXES.get(path.suffix.lower()):
        raise ValueError(f"{path} is {remedy}.")
    format = given.format or format_of(path) or defaults.format
    if format is None:
        cause = f"The extension of {path} does not tell its format"
        cause = "Standard input has no extension" if path == text.STANDARD_INPUT else cause
        raise ValueError(f"{cause}: pass --format (format=) {_CHOICES}.")
    if format == "parquet" and (size is None or _is_compressed(path)):
        raise ValueError(f"Parquet is read from its end, so {name} must be a plain file.")
    if given.separator and format not in _SEPARATORS:
        raise ValueError(f"{name} is in the format {format}: leave out separator.")
    encoding = given.encoding or defaults.encoding
    defaults = defaults if format == defaults.format else Dialect()
    quoting = defaults.quoting if given.quoting is None else given.quoting
    separator = given.separator or defaults.separator
    dialect = Dialect(str(format), bool(given.header), separator, bool(quoting), encoding)
    return File(path, dialect, size, inherits_encoding=given.encoding is None)


def check_features(file: File, features: Features) -> None:
    allowed = {"libsvm": (), "vw": ("ignore", "cross")}.get(file.dialect.kind)
    for role, _ in named(features):
        if allowed is not None and role not in allowed:
            raise ValueError(
                f"{file.name} is in the format {file.dialect.format}, which has no columns: leave "
                f"out {role}."
            )
