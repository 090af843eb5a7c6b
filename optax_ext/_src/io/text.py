"""Text files as blocks of whole lines."""

import codecs
import contextlib
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from optax_ext._src.io import limits
from optax_ext._src.io.byte_scan import BytePositions, is_ascii

# At most. Smaller blocks of a table pay too often for each column, and larger ones in page faults.
BLOCK_BYTES = 5 * 2**20
_LOOK_AHEAD_BYTES = 2**16
STANDARD_INPUT = Path("-")
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
_DETECTED_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
_THROUGH_NON_ASCII = re.compile(rb"[\x00-\x7f]*+[^\r\n]*[\r\n]?")
# What cannot be decoded becomes a zero byte, which no text holds, so that its line can be named.
_AS_ZERO_BYTE = "optax-ext.zero"
codecs.register_error(_AS_ZERO_BYTE, lambda error: ("\0", error.end))


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def blocks(
    path: Path,
    size: int,
    on_bytes: Callable[[int], Any],
    encoding: str | None = None,
    is_inherited: bool = False,
) -> Iterator[tuple[int, bytes]]:
    """Yields each block's first line number and its UTF-8, in which every line ends in `\\n`.

    `on_bytes` is called with the number of bytes newly read. An encoding that `is_inherited` is a
    model's, which this file may not share.
    """
    name, line, rest = name_of(path), 1, b""
    pieces = _pieces(path, min(size, BLOCK_BYTES), on_bytes)
    if encoding and is_inherited:
        pieces = _unless_unicode(pieces, name, encoding)
    for piece in _with_last_newline(_as_utf8(pieces, name, encoding)):
        block, rest = _whole_lines(rest + piece)
        block = block.removeprefix(codecs.BOM_UTF8) if line == 1 else block
        _check_length(block, name, line)
        if block:
            _check_decoded(block, name, line)
            yield line, block
            line += BytePositions(block, ord("\n")).count()
        _check_length(rest, name, line)


def _pieces(path: Path, size: int, on_bytes: Callable[[int], Any]) -> Iterator[bytes]:
    """Yields the unpacked bytes, mostly cut at a line's end to spare a copy."""
    opened: Any = (
        contextlib.nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb")
    )
    with opened as raw:
        file = xopen(raw, "rb", threads=0)  # With threads it would start other programs.
        position = 0
        while True:
            try:
                piece = _piece(file, size, file is raw and raw.seekable())
            except Exception as error:  # Each compression has errors of its own.
                if file is raw:
                    raise
                fault = "is cut short, damaged or not compressed as its name says"
                raise ValueError(f"{name_of(path)} {fault}: {error}.") from None
            if not piece:
                return
            end = raw.tell() if raw.seekable() else position + len(piece)
            on_bytes(end - position)
            position = end
            yield piece


def _as_utf8(pieces: Iterator[bytes], name: str, encoding: str | None) -> Iterator[bytes]:
    for piece in pieces:
        if encoding is None and is_ascii(piece):  # It does not tell the encoding yet.
            yield piece
            continue
        # By the first line beyond ASCII, or a stray byte would garble a whole file of UTF-8.
        encoding = encoding or _detect(next(_THROUGH_NON_ASCII.finditer(piece))[0]) or "utf-8"
        texts = codecs.iterdecode(itertools.chain([piece], pieces), encoding, _AS_ZERO_BYTE)
        try:
            yield from map(str.encode, texts)
        except UnicodeError as error:  # UTF-16 or UTF-32 that does not show its byte order.
            remedy = "Give --encoding (encoding=) a byte order, as in utf-16-le"
            raise ValueError(f"{name} cannot be decoded: {error}. {remedy}.") from None


def _detect(sample: bytes) -> str | None:
    import chardet  # Only here, since it takes a tenth of a second.

    found = chardet.detect(
        sample, max_bytes=len(sample), include_encodings=_DETECTED_ENCODINGS, compat_names=False
    )["encoding"]
    return found and found.removesuffix("-sig")  # `blocks` removes the mark.


def _unless_unicode(pieces: Iterator[bytes], name: str, encoding: str) -> Iterator[bytes]:
    for piece in pieces:
        if is_ascii(piece):
            yield piece
            continue
        found = _detect(piece) or ""
        if found.startswith("utf") and not codecs.lookup(encoding).name.startswith(found):
            raise ValueError(
                f"{name} reads as {found}, but the model's files were {encoding}. Say which it is "
                "with --encoding (encoding=)."
            )
        yield from itertools.chain([piece], pieces)


def _with_last_newline(pieces: Iterable[bytes]) -> Iterator[bytes]:
    piece = b"\n"
    for piece in pieces:
        yield piece
    if not piece.endswith(b"\n"):
        yield b"\n"


def _piece(file: IO[bytes], size: int, can_seek: bool) -> bytes:
    if not can_seek:
        return file.read(size) + file.readline(_LOOK_AHEAD_BYTES)
    start = file.tell()
    file.seek(start + size)
    to_line_end = len(file.readline(_LOOK_AHEAD_BYTES))
    file.seek(start)
    return file.read(size + to_line_end)


def _whole_lines(data: bytes) -> tuple[bytes, bytes]:
    # A last carriage return waits, as it may be the first half of a Windows line end.
    end = data.rfind(b"\n") + 1
    end = max(end, data.rfind(b"\r", end, -1) + 1)
    lines = data[:end]
    if b"\r" in lines:
        lines = lines.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return lines, data[end:]


def _check_length(data: bytes, name: str, first_line: int) -> None:
    limit = limits.MAX_LINE_CHARACTERS
    for offset, line in enumerate(data.split(b"\n") if len(data) > limit else ()):
        if len(line) > limit and len(line.decode(errors="replace")) > limit:
            raise ValueError(
                f"{name}, line {first_line + offset} is longer than the limit of {limit:,} "
                "characters."
            )


def _check_decoded(block: bytes, name: str, first_line: int) -> None:
    if (position := block.find(b"\0")) >= 0:
        line = first_line + block.count(b"\n", 0, position)
        raise ValueError(
            f"{name}, line {line} has a byte that cannot be decoded as text. Mend it, or name the "
            "file's encoding with --encoding (encoding=)."
        )
