"""Frames as hashed rows."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from optax_ext._src.io import cells
from optax_ext._src.io.chunks import Chunk, Places
from optax_ext._src.io.features import Features, Layout
from optax_ext._src.sparse.rows import RowError, SparseRows

_FRAME_CELLS = 2**20  # Hashed at a time.
# Types with no one text that every program would give them.
_WITHOUT_TEXT = (pl.Object, pl.Binary, pl.Duration, pl.Datetime, pl.Time)


def chunks(frame: pl.DataFrame, columns: Layout, features: Features) -> Iterator[Chunk]:
    used = {*columns.categories, *columns.numeric, columns.label, columns.weight}
    for at, (name, dtype) in enumerate(frame.schema.items()):
        if at in used and (dtype.is_nested() or dtype in _WITHOUT_TEXT):
            raise TypeError(f"Column {name!r} has dtype {dtype}: make it text, or ignore it.")
    size = max(_FRAME_CELLS // max(frame.width, 1), 1)
    for start in range(0, frame.height, size):
        part = frame.slice(start, size)
        places = Places.of("The frame's row", start + np.arange(part.height))
        yield hashed(part, columns, features, places)


def hashed(frame: pl.DataFrame, columns: Layout, features: Features, places: Places) -> Chunk:
    def required(at: int | None, what: str) -> np.ndarray | None:
        return None if at is None else cells.required_numbers(frame.to_series(at), what)

    with places.in_errors():
        y, weights = required(columns.label, "label"), required(columns.weight, "weight")
        _refuse_unnamed(frame, columns)
        indices, values = _entries(frame, columns, features.num_features)
        rows = SparseRows.from_indices(indices, y, values=values, weights=weights)
    return Chunk(rows._hashed_into(features.num_features), places)


def _entries(
    frame: pl.DataFrame, columns: Layout, num_features: int
) -> tuple[np.ndarray, np.ndarray | None]:
    def hashes(texts: pl.DataFrame, positions: list[int]) -> np.ndarray:
        return cells.indices(texts, [columns.names[at] for at in positions], num_features)

    width = len(columns.categories)
    indices = np.empty((frame.height, width + len(columns.numeric)), np.int32)
    if width:
        # Renamed, since Polars reads a name such as `*` as a pattern.
        categories = pl.DataFrame({str(at): frame.to_series(at) for at in columns.categories})
        indices[:, :width] = hashes(cells.categories(categories), columns.categories)
    if not columns.numeric:
        return indices, None
    indices[:, width:] = hashes(
        pl.DataFrame({str(at): [""] for at in columns.numeric}), columns.numeric
    )
    values = np.ones(indices.shape)
    for place, at in enumerate(columns.numeric, width):
        shown = repr(columns.names[at]) if columns.has_header else at
        values[:, place] = cells.numbers(frame.to_series(at), f"column {shown}")
    indices[np.isnan(values)] = -1
    return indices, values


def _refuse_unnamed(frame: pl.DataFrame, columns: Layout) -> None:
    """An empty one comes from a trailing separator. One with data is mostly a saved row index."""
    for at in columns.categories + columns.numeric:
        if not columns.names[at]:
            for row in (frame.to_series(at).cast(pl.String).str.strip_chars() != "").arg_true():
                remedy = 'name it, or pass --ignore "" (ignore="")'
                raise RowError(row, f"has data in column {at}, which has no header: {remedy}")
