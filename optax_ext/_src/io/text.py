"""Text files as blocks of whole lines."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

BLOCK_CHARACTERS = 2**22
LONGEST_RECORD = 2**24


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def blocks(path: Path, on_bytes: Callable[[int], Any]) -> Iterator[tuple[int, bytes]]:
    """Each block's first line number and its UTF-8, in which every line ends in `\\n`.

    `on_bytes` hears how much more of the file has been read.
    """
    with path.open("rb") as raw:
        binary: Any = gzip.GzipFile(fileobj=raw) if is_gzipped(path) else raw
        # Escaping a bad byte puts off the error until its line is known.
        file = io.TextIOWrapper(binary, "utf-8-sig", "surrogateescape")
        line, position = 1, 0
        while block := _next_block(file, path, line):
            yield line, block
            line += block.count(b"\n")
            if raw.seekable():
                on_bytes(raw.tell() - position)
                position = raw.tell()


def _next_block(file: IO[str], path: Path, first_line: int) -> bytes:
    try:
        text = file.read(BLOCK_CHARACTERS)
        text += file.readline(LONGEST_RECORD + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is cut short, damaged or not gzip: {error}.") from None

    def refused(position: int, fault: str) -> ValueError:
        line = first_line + text.count("\n", 0, position)
        return ValueError(f"{path}, line {line} {fault}.")

    not_text = "is not UTF-8 text: save it as UTF-8 or, if it is gzip, unpack it or name it *.gz"
    try:
        block = text.encode()
    except UnicodeEncodeError as error:
        raise refused(error.start, not_text) from None
    if "\0" in text:
        raise refused(text.index("\0"), not_text)
    last_line = text.rfind("\n", 0, -1) + 1
    if len(text) - last_line > LONGEST_RECORD:
        raise refused(last_line, f"is longer than the limit of {LONGEST_RECORD:,} characters")
    return block if not block or block.endswith(b"\n") else block + b"\n"
