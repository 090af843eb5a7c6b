"""Finds the records in CSV text, and the lines that they start on.

Polars parses the cells, but it reports no line numbers, fills a short row with nulls in silence,
and misreads the lines after a quote in the middle of a cell.
"""

import collections
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from optax_ext._src.io import limits
from optax_ext._src.io.byte_scan import BytePositions

_NEWLINE, _QUOTE, _TAB = b'\n"\t'
# Stands for a quote that is part of a cell's text, as in `5" disk`. No text file holds it.
LITERAL_QUOTE = b"\0"
_IF_QUOTES_ARE_TEXT = "If this file's quotes are plain text, pass --no-quoting (quoting=False)."
# The sample from which the separator is guessed.
_SNIFF_BYTES = 2**20
_SNIFF_LINES = 50
# Excel's hint. Saved again from a spreadsheet, it is padded like any row.
_SEPARATOR_LINE = re.compile(rb'\s*"?sep=([,;\t|: \x01])"?[,;\t ]*\n', re.IGNORECASE)
_MAX_SLICED_RUNS = 100  # More runs of kept records are copied through a mask.


class Records(NamedTuple):
    text: bytes  # Whole records.
    separator: str
    sizes: np.ndarray  # How many bytes each has.
    widths: np.ndarray  # How many cells.
    lines: np.ndarray  # Where it starts.

    @property
    def data(self) -> np.ndarray:
        return np.frombuffer(self.text, np.uint8)

    def only(self, kept: np.ndarray) -> "Records":
        text = self.text if kept.all() else self._bytes_of(kept)
        return Records(text, self.separator, self.sizes[kept], self.widths[kept], self.lines[kept])

    def first_of(self, kept: np.ndarray) -> "Records":
        return self.only(np.arange(len(kept)) == kept.argmax())

    def _bytes_of(self, kept: np.ndarray) -> bytes:
        bounds = np.concatenate([[0], self.sizes.cumsum()])
        runs = bounds[np.flatnonzero(np.diff(kept, prepend=False, append=False))].reshape(-1, 2)
        if len(runs) > _MAX_SLICED_RUNS:
            return self.data[np.repeat(kept, self.sizes)].tobytes()
        return b"".join(self.text[start:stop] for start, stop in runs)

    def are_blank(self) -> np.ndarray:
        """Returns which records hold only separators and spaces, as below a spreadsheet's table."""
        is_blank = np.isin(np.arange(256), [ord(self.separator), *b" \t\n"])
        starts = self.sizes.cumsum() - self.sizes
        suspects = is_blank[self.data[starts]]
        if suspects.any():
            candidates = self.only(suspects)
            starts = candidates.sizes.cumsum() - candidates.sizes
            suspects[suspects] = np.logical_and.reduceat(is_blank[candidates.data], starts)
        return suspects


def split(
    blocks: Iterable[tuple[int, bytes]], source: str, separators: bytes, quoting: bool
) -> Iterator[Records]:
    rest, line, separator = b"", 1, None
    for _, block in blocks:
        if separator is None and (hint := _SEPARATOR_LINE.match(block)):
            separator, line, block = hint[1][0], line + hint[0].count(b"\n"), block[hint.end() :]
        block = block if quoting else block.replace(b'"', LITERAL_QUOTE)
        if separator is None and block.strip():
            separator = _sniff_separator(separators, block[:_SNIFF_BYTES])
        records, rest, line = _whole_records(rest + block, line, separator or separators[0], source)
        yield records
        if len(rest) > limits.MAX_LINE_CHARACTERS:
            break
    if rest:
        raise ValueError(
            f"{source}, line {line} opens a quoted cell that is not closed at the end of a cell, "
            f"within {limits.MAX_LINE_CHARACTERS:,} bytes. {_IF_QUOTES_ARE_TEXT}"
        )


def _sniff_separator(separators: bytes, start: bytes) -> int:
    """Returns the one that most of the first lines have equally often; then the most frequent."""
    unquoted = re.sub(rb'"[^"]*"', b"x", start).split(b"\n", _SNIFF_LINES)[:_SNIFF_LINES]
    lines = [line for line in unquoted if line.strip()]

    def likelihood(separator: int) -> tuple[int, int]:
        counts = collections.Counter(line.count(separator) for line in lines)
        return max(((times, count) for count, times in counts.items() if count), default=(0, 0))

    return max(separators, key=likelihood)


def _whole_records(
    block: bytes, first_line: int, separator: int, source: str
) -> tuple[Records, bytes, int]:
    """Returns the records, what is left after the last, and the line on which that starts."""
    unclosed = b""
    if b'"' in block and not _quotes_are_regular(np.frombuffer(block, np.uint8), separator):
        block, unclosed = _with_regular_quotes(block, separator)
    ends = newlines = BytePositions(block, _NEWLINE).positions()
    outside = None
    if b'"' in block:
        outside = ~np.logical_xor.accumulate(np.frombuffer(block, np.uint8) == _QUOTE)
        ends = newlines[outside[newlines]]
    bounds = np.concatenate([[0], ends + 1])
    lines = np.arange(len(bounds)) if outside is None else newlines.searchsorted(bounds)
    widths = np.diff(BytePositions(block, separator, outside).count_before(bounds)) + 1
    if len(ends) < len(newlines):
        separators_before = BytePositions(block, separator).count_before(newlines)
        line_widths = np.diff(separators_before, prepend=0) + 1
        _check_for_stray_quotes(lines, widths, line_widths, first_line, separator, source)
    lines += first_line
    records = Records(block[: bounds[-1]], chr(separator), np.diff(bounds), widths, lines[:-1])
    return records, block[bounds[-1] :] + unclosed, int(lines[-1])


def _check_for_stray_quotes(
    lines: np.ndarray,
    widths: np.ndarray,
    line_widths: np.ndarray,
    first_line: int,
    separator: int,
    source: str,
) -> None:
    """Reports two stray quotes that swallow rows: an error in TSV, which is often unquoted."""
    as_wide = (line_widths[lines[:-1]] == widths) & (line_widths[lines[1:] - 1] == widths)
    for record in np.flatnonzero(as_wide & (np.diff(lines) > 1) & (widths > 1)):
        start, stop = lines[record : record + 2]
        message = (
            f"{source}, lines {first_line + start} to {first_line + stop - 1} could be separate "
            "rows or one row with a quoted cell"
        )
        if separator == _TAB:
            raise ValueError(f"{message}. {_IF_QUOTES_ARE_TEXT}")
        if stop - start > 2 and (line_widths[start:stop] == widths[record]).all():
            warnings.warn(f"{message}, and are read as one. {_IF_QUOTES_ARE_TEXT}", stacklevel=2)
            return


def _quotes_are_regular(data: np.ndarray, separator: int) -> bool:
    """Returns whether quotes only open a cell, close one or come doubled inside one."""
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
    unclosed = []

    def replace(match: re.Match[bytes]) -> bytes:
        if match["open"]:
            unclosed.append(match[0])
            return b""
        return match["cell"] or LITERAL_QUOTE

    return re.sub(pattern, replace, block, flags=re.DOTALL), b"".join(unclosed)
