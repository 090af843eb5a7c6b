"""Outputs that destroy nothing.

A file is written whole or not at all. A model replaces only a model, an export only an export, and
predictions only predictions.
"""

import contextlib
import csv
import errno
import os
import re
import secrets
import shutil
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from optax_ext._src.io.text import STANDARD_INPUT
from optax_ext._src.scoring.export_format import KEY as EXPORT_KEY

Target = str | os.PathLike[str]
_MAX_STEM_CHARACTERS = 50  # So that a temporary name fits in 255 bytes of UTF-8.
_CHECKED_BYTES = 2**20
_FULL_DIGITS = 7  # Most float32s take at least so many digits to write.
_FLOAT32_DIGITS = 9  # None takes more.
# The only key of the metadata, since safetensors writes several in a random order.
MODEL_KEY = "optax-ext"
_HEADER_LENGTH_BYTES = 8  # In safetensors, they come first.
_MAX_LOCK_STEM_CHARACTERS = 200
# A number as `score_lines.plain` writes it. It never writes a bare integer, as most labels are.
_PREDICTION = re.compile(
    rb"-?(?:[0-9]+\.(?:0|[0-9]*[1-9])|[1-9](?:\.[0-9]*[1-9])?e[+-][1-9][0-9]*|inf)|NaN"
)


def _identity(path: Target, stream: object) -> object:
    """Returns a key that all paths, links and redirects to a regular file share, or None."""
    try:
        status = os.fstat(stream.fileno()) if Path(path) == STANDARD_INPUT else os.stat(path)  # type: ignore[attr-defined]
    except FileNotFoundError:
        return Path(path).resolve()
    except (AttributeError, OSError, ValueError):  # A stream that is closed, or is no file.
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def check_not_in_use(
    target: Target | None, what: str, inputs: Iterable[Target], other_output: Target | None = None
) -> None:
    used = {_identity(path, sys.stdin) for path in inputs}
    if other_output is not None:
        used.add(_identity(other_output, sys.stdout))
    if target is not None and _identity(target, sys.stdout) in used - {None}:
        name = "standard output" if Path(target) == STANDARD_INPUT else target
        raise ValueError(f"Writing {what} to {name} would destroy a file that this run uses.")


def _has_metadata(path: Path, key: str) -> bool:
    start = b'{"__metadata__":{"%b":' % key.encode()
    with path.open("rb") as file:
        file.read(_HEADER_LENGTH_BYTES)
        return file.read(len(start)) == start


def is_model(path: Path) -> bool:
    return _has_metadata(path, MODEL_KEY)


def is_export(path: Path) -> bool:
    return _has_metadata(path, EXPORT_KEY)


def _would_replace(path: Path) -> bool:
    """Returns whether writing would lose data. An empty file, as from `mktemp`, has none."""
    return not _is_stream(path) and path.is_file() and path.stat().st_size > 0


def check_model_target(target: Target) -> None:
    path = Path(target)
    if _is_stream(path):
        raise ValueError(f"A model is saved in a regular file, which {target} is not.")
    if _would_replace(path) and not is_model(path):
        raise ValueError(
            f"{target} looks like data, and a model replaces only a model. Name another file to "
            "save in, or remove that one."
        )
    with _annotate_errors(target):  # Finds out now whether it can be written.
        temporary = _temporary_path(target)
        temporary.touch(exist_ok=False)
        temporary.unlink()


def check_export_target(target: Target) -> None:
    path = Path(target)
    if _is_stream(path):
        raise ValueError(f"An export is written to a regular file, which {target} is not.")
    if _would_replace(path) and not is_export(path):
        held = "is a saved model" if is_model(path) else "looks like data"
        raise ValueError(
            f"{target} {held}, and an export replaces only an export. Name another file to write "
            "to, or remove that one."
        )


def check_predictions_target(
    target: Target, num_models: int, may_have_tags: bool, header: bytes = b""
) -> None:
    """Raises if it holds data. Predictions beside ids are known by the `header` to be written."""
    path = Path(target)
    if not _would_replace(path):
        return
    if is_model(path):
        raise ValueError(f"Writing predictions to {target} would destroy a saved model.")
    with path.open("rb") as file:
        lines = file.read(_CHECKED_BYTES).splitlines()
        lines = lines[:-1] if file.read(1) else lines
    rows = [line.split(b"\t") for line in lines]
    if header and lines[:1] == header.splitlines():
        text = (line.decode(errors="replace") + "\n" for line in lines[1:])
        with contextlib.suppress(csv.Error):  # For a huge cell. The file is then kept.
            rows = [[cell.encode() for cell in row[-num_models:]] for row in csv.reader(text)]
        if not rows:
            return
    if not _are_predictions(rows, num_models, may_have_tags):
        raise ValueError(
            f"{target} looks like data, and predictions replace only predictions. Name another "
            "file to write them to, or remove that one."
        )


def _are_predictions(rows: list[list[bytes]], num_models: int, may_have_tags: bool) -> bool:
    """Predictions carry all the digits of their dtype, which measurements and labels seldom do."""
    if len(set(map(len, rows))) != 1:
        return False
    columns = [set(column) for column in zip(*rows, strict=True)]
    is_single_column = len(rows[0]) == 1
    if may_have_tags and not is_single_column:
        columns.pop()
    if not all(map(_PREDICTION.fullmatch, set().union(*columns))):
        return False
    digits = [max(map(_digits, cells)) for cells in columns]
    if is_single_column and digits[0] < _FULL_DIGITS:  # Those of a very simple model are round.
        numbers = set(map(float, columns[0]))
        are_labels = len(numbers) > 1 and all(number.is_integer() for number in numbers)
        return not are_labels and (len(numbers) <= 2 or 0 <= min(numbers) <= max(numbers) <= 1)
    # Other programs write tables of float64 too, so those must be as wide as ours will be.
    if len(columns) not in (1, num_models) and max(digits) > _FLOAT32_DIGITS:
        return False
    pairs = zip(digits, columns, strict=True)
    return all(max_digits >= _FULL_DIGITS or len(cells) == 1 for max_digits, cells in pairs)


def _digits(cell: bytes) -> int:
    return len(cell.partition(b"e")[0].replace(b".", b"").strip(b"-0"))


@contextlib.contextmanager
def save_lock(target: Target | None) -> Iterator[None]:
    """Keeps other runs from saving to `target`, from before it is read until the last save."""
    if target is None:
        yield
        return
    import filelock  # Only here, since it takes a twentieth of a second.

    check_model_target(target)
    path = Path(target).resolve()
    lock = filelock.FileLock(path.with_name(f".{path.name[:_MAX_LOCK_STEM_CHARACTERS]}.lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(
            f"Another run is going to save {target}, and one of the two would be lost. Wait for it "
            "to end, or save to another file."
        ) from None
    try:
        yield
    finally:
        # While it is held: filelock notices that a file which it waited for has gone.
        with contextlib.suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()


def _is_stream(path: Path) -> bool:
    """Returns whether it is standard output, a device or a pipe, which a rename would replace."""
    is_special = path.exists() and not (path.is_file() or path.is_dir())
    return path == STANDARD_INPUT or is_special or str(path).startswith(("/dev/std", "/dev/fd/"))


def _temporary_path(target: Target) -> Path:
    """Returns a path in the same folder, as a rename is atomic only within one file system."""
    if not os.fspath(target):
        raise ValueError("A path to write to is empty.")
    path = Path(target).resolve()
    if path.is_dir() or os.fspath(target).endswith(os.sep):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if path.exists() and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return path.with_name(f".{path.name[:_MAX_STEM_CHARACTERS]}.{secrets.token_hex(4)}.partial")


@contextlib.contextmanager
def _annotate_errors(target: Target) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"cannot write: {error.strerror}", os.fspath(target)) from None


def _print(data: bytes) -> None:
    """Writes UTF-8 to a pipe or file, so that no id changes. A console gets its own encoding."""
    if hasattr(sys.stdout, "buffer") and not sys.stdout.isatty():
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    else:
        print(data.decode(), end="", flush=True)


@contextlib.contextmanager
def atomic_write(target: Target) -> Iterator[Callable[[bytes], None]]:
    """Yields a function that writes. The file replaces `target` once it is whole and synced."""
    path = Path(target)
    with contextlib.ExitStack() as stack:
        with _annotate_errors(target):
            temporary = None if _is_stream(path) else _temporary_path(target)
            if temporary:
                stack.callback(temporary.unlink, missing_ok=True)
            # Opened anew, a redirected /dev/stdout would be written from two positions.
            if path in (STANDARD_INPUT, Path("/dev/stdout")):
                file: Any = sys.stdout
                if file is None:
                    raise OSError(errno.EBADF, "standard output is closed")
            else:
                # Unbuffered, or closing it after a full disk would fail a second time.
                file = stack.enter_context((temporary or path).open("ab", buffering=0))
            if temporary and path.exists():
                shutil.copymode(path, temporary)

        def write(data: bytes) -> None:
            with _annotate_errors(target):
                if file is sys.stdout:
                    _print(data)
                    return
                remaining = memoryview(data)
                while remaining:
                    remaining = remaining[file.write(remaining) :]

        yield write
        if temporary:
            with _annotate_errors(target):
                os.fsync(file.fileno())
                file.close()
                temporary.replace(path.resolve())
