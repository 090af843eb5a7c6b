"""CSV and TSV files as hashed rows."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import polars as pl

from optax_ext._src.io import cells, tables
from optax_ext._src.io.chunks import Chunk, Places
from optax_ext._src.io.features import Features, Layout
from optax_ext._src.io.records import LITERAL_QUOTE, Records
from optax_ext._src.sparse.rows import RowError


def chunks(
    blocks: Iterable[Records],
    source: str,
    features: Features,
    header: bool,
    find_columns: Callable[[str, int, list[str] | None], Layout],
) -> Iterator[Chunk]:
    columns = None
    for block in blocks:
        blank = block.are_blank()
        skipped = np.zeros_like(blank)
        if columns is None:
            if blank.all():
                continue
            at_start = np.arange(len(blank)) == blank.argmin()
            first = block.only(at_start)
            names = [name or "" for name in _parsed(first).row(0)] if header else None
            # First, since a title or a wrong separator shows here, and would garble the header.
            _check_widths(block.only(~blank), first, source)
            _refuse_data_as_header(names, features, source)
            columns = find_columns(source, int(first.widths[0]), names)
            if header:
                skipped[: blank.argmin() + 1] = True
        # Without labels a row of empty cells counts, or every later prediction would shift.
        skipped |= blank & ((columns.label is not None) | (block.widths != first.widths[0]))
        if not skipped.all():
            block = block.only(~skipped)
            _check_widths(block, first, source)
            yield tables.hashed(
                _parsed(block), columns, features, Places.of(f"{source}, line", block.lines)
            )


def _check_widths(block: Records, first: Records, source: str) -> None:
    for row in np.flatnonzero(block.widths != first.widths[0]):
        count = "1 cell" if block.widths[row] == 1 else f"{block.widths[row]} cells"
        raise ValueError(
            f"{source}, line {block.lines[row]} has {count}, but the table starts on line "
            f"{first.lines[0]} with {first.widths[0]}, separated by {first.separator!r}."
        )


def _parsed(block: Records) -> pl.DataFrame:
    # Our own header, since Polars takes data that starts with `x^` for zlib.
    header = block.separator.join(f"c{at}" for at in range(block.widths[0])) + "\n"
    data = header.encode() + block.data.tobytes()
    frame = pl.read_csv(data, separator=block.separator, infer_schema=False)
    if LITERAL_QUOTE in data:
        return frame.select(pl.all().str.replace_all(LITERAL_QUOTE.decode(), '"'))
    return frame


def _refuse_data_as_header(names: list[str] | None, features: Features, source: str) -> None:
    """Otherwise a forgotten `--no-header` would lose a row, and give each file its own names."""
    if names is None or not str(features.label).isdecimal():
        return
    position, numbered = int(str(features.label)), [str(at) for at in range(len(names))]
    if position >= len(names) or (names == numbered and len(names) > 2):  # As pandas names them.
        return
    try:
        cells.required_numbers(pl.Series([names[position]]), "label")
    except RowError:
        return
    raise ValueError(
        f"The first line of {source} has {names[position]} in column {position}, so it looks like "
        "data: pass --no-header (header=False), or give the label a header that is no number."
    )
