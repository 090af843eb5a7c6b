"""CSV and TSV files as hashed rows."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from optax_ext._src.io import limits
from optax_ext._src.io.chunks import LazyChunks, SourceLocations
from optax_ext._src.io.features import cells, inference, labels
from optax_ext._src.io.features.column_roles import ColumnRoles
from optax_ext._src.io.features.schema import ColumnFinder, ReadMode
from optax_ext._src.io.features.spec import Features
from optax_ext._src.io.formats import csv_header
from optax_ext._src.io.formats.csv_records import LITERAL_QUOTE, Records
from optax_ext._src.io.formats.table_hasher import TableHasher
from optax_ext._src.sparse.rows import RowError

_MAX_SAMPLE_BYTES = 2**26  # Only rows of thousands of bytes reach it.


def blocks(
    records: Iterable[Records], source: str, header: bool, finder: ColumnFinder
) -> Iterator[LazyChunks]:
    records = itertools.dropwhile(lambda block: block.are_blank().all(), records)
    if (block := next(records, None)) is None:
        return
    filled = ~block.are_blank()
    if header:
        above = csv_header.find(block.only(filled), finder.expected_names())
        filled[np.flatnonzero(filled)[:above]] = False
    first, table = block.first_of(filled), block.only(filled)
    width = int(first.widths[0])
    limits.check_columns(width, source)
    # First, since a title or a wrong separator shows here, and would garble the header.
    _check_widths(table, first, source)
    names = list(_parse(first).row(0)) if header else None
    if names and not finder.is_for_a_model:
        _reject_data_as_header(names, table, finder.features, source)
    layout = finder.find(source, width, names)
    if header:
        block = block.only(block.lines > first.lines[0])
    rest = _data_blocks(itertools.chain([block], records), first, layout, finder.mode, source)
    if not (start := list(itertools.islice(rest, 1))):
        return
    # Spreadsheets save with semicolons wherever the comma is the decimal mark.
    decimal_comma = first.separator == ";"
    if finder.infers:
        layout = finder.infer(source, layout, _sample(start, rest), decimal_comma)
    hasher = TableHasher(layout, finder, decimal_comma)
    for block in itertools.chain(start, rest):
        yield _chunks(block, hasher, source, names)


def _sample(start: list[Records], rest: Iterator[Records]) -> pl.DataFrame:
    """Returns the first rows. The blocks that they take from `rest` are added to `start`."""
    wanted = inference.sample_rows(int(start[0].widths[0]))
    parts = []
    size = 0
    for block in start:
        parts.append(_parse(block.only(np.arange(len(block.lines)) < wanted)))
        wanted -= len(block.lines)
        size += len(block.text)
        if wanted > 0 and size < _MAX_SAMPLE_BYTES:
            start.extend(itertools.islice(rest, 1))
    return pl.concat(parts)


def _data_blocks(
    records: Iterable[Records], first: Records, layout: ColumnRoles, mode: ReadMode, source: str
) -> Iterator[Records]:
    """Yields the records that are rows. Each must be as wide as `first`, the table's first."""
    has_labels = None
    for block in records:
        blank = block.are_blank()
        if has_labels is None and not blank.all():
            _check_widths(block.only(~blank), first, source)
            has_labels = _has_label(block.first_of(~blank), layout, mode)
        # Without labels a row of empty cells counts, or every later prediction would shift.
        skips_blank_rows = "label" in layout.roles if has_labels is None else has_labels
        skipped = blank & (skips_blank_rows | (block.widths != first.widths[0]))
        if not skipped.all():
            block = block.only(~skipped)
            _check_widths(block, first, source)
            yield block


def _has_label(first_row: Records, layout: ColumnRoles, mode: ReadMode) -> bool:
    """Returns whether rows have labels. In a file to predict on, their column may be empty."""
    position = layout.column_with("label")
    if position is None or mode is not ReadMode.PREDICT:
        return position is not None
    return bool(_parse(first_row).item(0, position).strip())


def _chunks(
    block: Records, hasher: TableHasher, source: str, header: list[str] | None
) -> LazyChunks:
    frame = _parse(block)
    locations = SourceLocations.of(f"{source}, line", block.lines)
    if header:
        with locations.annotate_errors():
            _reject_repeated_header(frame, header)
    is_clean = cells.are_clean(block.text, block.separator)
    has_commas = (b'"' if block.separator == "," else b",") in block.text
    has_points = b"." in block.text or (has_commas and block.separator == ";")
    yield from hasher.chunks(frame, locations, is_clean, has_points, has_commas)


def _reject_repeated_header(frame: pl.DataFrame, header: list[str]) -> None:
    """Rejects the header of a concatenated file."""
    if len(header) > 1 and (frame.to_series(1) == header[1]).any():
        # The first name may follow a byte order mark.
        same = [pl.nth(position) == name for position, name in enumerate(header) if position]
        repeats = frame.select(pl.all_horizontal(pl.first().str.ends_with(header[0]), *same))
        for row in repeats.to_series().arg_true():
            raise RowError(row, "repeats the header: name the files one by one instead")


def _check_widths(block: Records, first: Records, source: str) -> None:
    for row in np.flatnonzero(block.widths != first.widths[0]):
        count = "1 cell" if block.widths[row] == 1 else f"{block.widths[row]} cells"
        is_title = (
            first.widths[0] < block.widths[row] == block.widths[-1] and row < len(block.lines) - 1
        )
        hint = " If a title or notes stand above the header, remove them." if is_title else ""
        raise ValueError(
            f"{source}, line {block.lines[row]} has {count}, but the table starts on line "
            f"{first.lines[0]} with {first.widths[0]}, separated by {first.separator!r}.{hint}"
        )


def _parse(block: Records) -> pl.DataFrame:
    """Returns the cells as text, in columns named by their positions."""
    names = list(map(str, range(block.widths[0])))
    # Polars takes text that starts with `x^` for zlib, and skips empty first lines. A header
    # prevents both, at the cost of a copy.
    has_header = not block.text[:1].isdigit()
    frame = pl.read_csv(
        block.separator.join(names).encode() + b"\n" + block.text if has_header else block.text,
        has_header=has_header,
        separator=block.separator,
        schema=dict.fromkeys(names, pl.String),
        quote_char='"' if b'"' in block.text else None,
        empty_string_is_null=False,  # Nulls would slow the hash by a third.
        raise_if_empty=False,
    )
    if LITERAL_QUOTE in block.text:
        return frame.select(pl.all().str.replace_all(LITERAL_QUOTE.decode(), '"'))
    return frame


def _reject_data_as_header(
    names: list[str], block: Records, features: Features, source: str
) -> None:
    """Catches a forgotten `--no-header`, which would lose a row and misname the columns."""
    if not str(features.label).isdecimal():
        return
    position = int(str(features.label))
    numbered = [str(index) for index in range(len(names))]
    if position >= len(names) or (names == numbered and len(names) > 2):  # As pandas names them.
        return
    name = names[position]
    # A header such as `y` is a label too, so a word must occur again below it.
    is_number = isinstance(labels.key_of(name), float)
    if is_number or (name.strip() and (_parse(block).to_series(position) == name).sum() > 1):
        raise ValueError(
            f"The first line of {source} has {name!r} in column {position}, so it looks like "
            "data: pass --no-header (header=False), or give the label a header that is no label."
        )
