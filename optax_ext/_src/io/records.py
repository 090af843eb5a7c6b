"""Finds the records in CSV text, and the lines that they start on.

Polars parses the cells, but it reports no line numbers, fills a short row with nulls in silence,
and misreads the lines after a quote in the middle of a cell.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from optax_ext._src.io import text

_NEWLINE, _QUOTE = b'\n"'
# Stands for a quote that is part of a cell's text, as in `5" disk`. No text file holds it.
LITERAL_QUOTE = b"\0"


class Records(NamedTuple):
    data: bytes  # Whole records, none of them blank.
    separator: str
    lines: np.ndarray  # Where each starts.
    widths: np.ndarray  # How many cells each has.


def split(blocks: Iterable[tuple[int, bytes]], source: str, separators: bytes) -> Iterator[Records]:
    """The separator is whichever of `separators` the first record has most of."""
    rest, line, separator = b"", 1, None
    for _, block in blocks:
        if separator is None and block.strip():
            first_record = (
                re.sub(rb'"[^"]*"', b"", block[: 2**20]).strip(b"\n ").partition(b"\n")[0]
            )
            separator = max(separators, key=first_record.count)
        records, rest, line = _whole_records(rest + block, line, separator or separators[0])
        if len(records.lines):
            yield records
        if len(rest) > text.LONGEST_RECORD:
            break
    if rest:
        raise ValueError(
            f"{source}, line {line} opens a quoted cell that is not closed at the end of a cell, "
            f"within {text.LONGEST_RECORD:,} bytes. Inside a quoted cell, write each quote twice."
        )


def _whole_records(block: bytes, first_line: int, separator: int) -> tuple[Records, bytes, int]:
    """The records, what is left after the last, and the line on which that starts."""
    unsettled = b""
    if b'"' in block and not _quotes_are_regular(np.frombuffer(block, np.uint8), separator):
        block, unsettled = _with_regular_quotes(block, separator)
    data = np.frombuffer(block, np.uint8)
    newlines, separators = np.flatnonzero(data == _NEWLINE), np.flatnonzero(data == separator)
    ends = newlines
    if b'"' in block:
        quotes = np.flatnonzero(data == _QUOTE)
        ends, separators = (at[quotes.searchsorted(at) % 2 == 0] for at in (newlines, separators))
    bounds = np.concatenate([[0], ends + 1])
    lines = first_line + newlines.searchsorted(bounds)
    widths = np.diff(separators.searchsorted(bounds)) + 1
    data, rest = data[: bounds[-1]], block[bounds[-1] :] + unsettled
    kept = ~_are_blank(data, bounds, separator)
    if not kept.all():
        data = data[np.repeat(kept, np.diff(bounds))]
    return Records(data.tobytes(), chr(separator), lines[:-1][kept], widths[kept]), rest, lines[-1]


def _are_blank(data: np.ndarray, bounds: np.ndarray, separator: int) -> np.ndarray:
    """Which records hold only separators and spaces, as spreadsheets leave below a table."""
    is_blank = np.isin(np.arange(256), [separator, *b" \t\n"])
    suspects = is_blank[data[bounds[:-1]]]
    return np.logical_and.reduceat(is_blank[data], bounds[:-1]) if suspects.any() else suspects


def _quotes_are_regular(data: np.ndarray, separator: int) -> bool:
    """Whether quotes only open a cell, close one or come doubled inside one."""
    quotes = np.flatnonzero(data == _QUOTE)
    # A block ends in a newline, so position −1 serves for a quote at its start.
    neighbours = data[np.concatenate([quotes[::2] - 1, quotes[1::2] + 1])]
    return bool(np.isin(neighbours, [separator, _NEWLINE, _QUOTE]).all())


def _with_regular_quotes(block: bytes, separator: int) -> tuple[bytes, bytes]:
    """Hides literal quotes and drops spaces around quoted cells, up to one that stays open."""
    edge = bytes([separator, _NEWLINE])
    pattern = (
        rb"(?<![^%b]) *+(?:"  # At the start of a cell,
        rb'(?P<cell>"(?:[^"]++|"")*+") *+(?=[%b])'  # a quoted cell,
        rb'|(?P<open>"(?:[^"\n]++|"")*+\n.*)'  # or one still open at the end of its line.
        rb')|"'
    ) % (edge, edge)
    unsettled = []

    def settle(match: re.Match[bytes]) -> bytes:
        if match["open"]:
            unsettled.append(match[0])
            return b""
        return match["cell"] or LITERAL_QUOTE

    return re.sub(pattern, settle, block, flags=re.DOTALL), b"".join(unsettled)
