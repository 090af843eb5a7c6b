"""CSV files, TSV files and frames as hashed rows."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from optax_ext._src.io import cells, records
from optax_ext._src.io.chunks import Chunk, Places
from optax_ext._src.io.features import Features, Layout, layout, listed
from optax_ext._src.sparse.rows import RowError, SparseRows

_FRAME_CELLS = 2**20  # Hashed at a time.


def from_frame(frame: pl.DataFrame, features: Features, needs_label: bool) -> Iterator[Chunk]:
    columns = _layout(features, "the frame", frame.width, frame.columns, needs_label)
    used = {*columns.categories, *columns.numeric, columns.label, columns.weight}
    for at, (name, dtype) in enumerate(frame.schema.items()):
        if at in used and (dtype.is_nested() or dtype in (pl.Object, pl.Binary, pl.Duration)):
            raise TypeError(f"Column {name!r} has dtype {dtype}: make it text, or ignore it.")
    size = max(_FRAME_CELLS // max(frame.width, 1), 1)
    for start in range(0, frame.height, size):
        part = frame.slice(start, size)
        places = Places.of("The frame's row", start + np.arange(part.height))
        with places.in_errors():
            rows = _hashed(part, columns, features.num_features)
        yield Chunk(rows, places)


def from_records(
    blocks: Iterator[records.Records],
    source: str,
    features: Features,
    header: bool,
    needs_label: bool,
) -> Iterator[Chunk]:
    if (first := next(blocks, None)) is None:
        return
    width, columns = int(first.widths[0]), None
    for block in itertools.chain([first], blocks):
        places = Places.of(f"{source}, line", block.lines)
        with places.in_errors():
            _check_widths(block.widths, width, first.lines[0])
        frame = _parsed(block, width)
        if columns is None:
            names = [name or "" for name in frame.row(0)] if header else None
            _refuse_data_as_header(names, features, source)
            columns = _layout(features, source, width, names, needs_label)
            if header:
                frame, places = frame[1:], Places.of(f"{source}, line", block.lines[1:])
        if frame.height:
            with places.in_errors():
                rows = _hashed(frame, columns, features.num_features)
            yield Chunk(rows, places)


def _check_widths(widths: np.ndarray, width: int, first_line: int) -> None:
    for row in np.flatnonzero(widths != width).tolist():
        count = "1 cell" if widths[row] == 1 else f"{widths[row]} cells"
        raise RowError(row, f"has {count}, but the table starts on line {first_line} with {width}")


def _parsed(block: records.Records, width: int) -> pl.DataFrame:
    # Our own header, since Polars takes data that starts with `x^` for zlib.
    header = block.separator.join(map(str, range(width))) + "\n"
    frame = pl.read_csv(header.encode() + block.data, separator=block.separator, infer_schema=False)
    if records.LITERAL_QUOTE in block.data:
        return frame.select(pl.all().str.replace_all(records.LITERAL_QUOTE.decode(), '"'))
    return frame


def _refuse_data_as_header(names: list[str] | None, features: Features, source: str) -> None:
    """Otherwise a forgotten `--no-header` would lose a row, and give each file its own names."""
    if names is None or not str(features.label).isdecimal():
        return
    position, numbered = int(str(features.label)), [str(at) for at in range(len(names))]
    if position >= len(names) or (names == numbered and len(names) > 2):
        return
    try:
        cells.required_numbers(pl.Series([names[position]]), "label")
    except RowError:
        return
    raise ValueError(
        f"The first line of {source} has the label {names[position]}, so it is data and not a "
        "header: pass --no-header (header=False)."
    )


def _layout(
    features: Features, source: str, width: int, names: list[str] | None, needs_label: bool
) -> Layout:
    columns = layout(features, source, width, names)
    if needs_label and columns.label is None:
        among = f"one of {listed(names)}" if names else "its position from 0"
        raise ValueError(f"Which column of {source} is the label? Give --label (label=) {among}.")
    return columns


def _hashed(frame: pl.DataFrame, columns: Layout, num_features: int) -> SparseRows:
    def required(at: int | None, what: str) -> np.ndarray | None:
        return None if at is None else cells.required_numbers(frame.to_series(at), what)

    y, weights = required(columns.label, "label"), required(columns.weight, "weight")
    _refuse_unnamed(
        frame, (at for at in columns.categories + columns.numeric if not columns.names[at])
    )
    seeds, width = cells.seeds(columns.names), len(columns.categories)
    indices = np.empty((frame.height, width + len(columns.numeric)), np.int32)
    if width:
        # By position, since Polars reads a name such as `*` as a pattern.
        texts = cells.categories(
            pl.DataFrame({str(at): frame.to_series(at) for at in columns.categories})
        )
        indices[:, :width] = cells.indices(
            texts, [seeds[at] for at in columns.categories], num_features
        )
    if not columns.numeric:
        return SparseRows.from_indices(indices, y, weights=weights)
    values = np.ones(indices.shape)
    for place, at in enumerate(columns.numeric, width):
        values[:, place] = cells.numbers(frame.to_series(at), f"column {columns.names[at]!r}")
    empty = pl.DataFrame({str(at): [""] for at in columns.numeric})
    indices[:, width:] = cells.indices(empty, [seeds[at] for at in columns.numeric], num_features)
    indices[np.isnan(values)] = -1
    return SparseRows.from_indices(indices, y, values=values, weights=weights)


def _refuse_unnamed(frame: pl.DataFrame, unnamed: Iterable[int]) -> None:
    """An empty one comes from a trailing separator. One with data is mostly a saved row index."""
    for at in unnamed:
        for row in (frame.to_series(at).cast(pl.String).str.strip_chars() != "").arg_true():
            raise RowError(row, f"has data in column {at}, which has no header: name or ignore it")
