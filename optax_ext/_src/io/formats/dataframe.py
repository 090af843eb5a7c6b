"""Typed tables as hashed rows: Parquet files, and Polars and pandas frames."""

import base64
import contextlib
import datetime
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from optax_ext._src.io.chunks import LazyChunks, SourceLocations
from optax_ext._src.io.features import inference, times
from optax_ext._src.io.features.column_roles import ColumnRoles
from optax_ext._src.io.features.schema import ColumnFinder
from optax_ext._src.io.formats.table_hasher import TableHasher
from optax_ext._src.scoring.spelling import LIST_TYPES, MIDNIGHT, has_text

BLOCK_CELLS = 2**21
_CELLS_IN_A_TEXT = 64  # What a cell of words, or a list, counts for in a block.
# Beside numbers, the types that have a text in CSV files.
_DTYPES_WITH_TEXT = (
    *(pl.String, pl.Categorical, pl.Enum, pl.Boolean, pl.Null),
    *(pl.Date, pl.Datetime, pl.Time),
)
_PANDAS_INDEX = "__index_level_"  # How pandas stores a frame's unnamed index in Parquet.


class ColumnTypeError(TypeError, ValueError):
    """A wrong type in a frame, and bad data in a file."""


def is_frame(source: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return isinstance(source, (pl.DataFrame, pandas.DataFrame) if pandas else pl.DataFrame)


def frame_blocks(
    frame: Any, header: bool, finder: ColumnFinder, on_rows: Callable[[int], Any]
) -> Iterator[LazyChunks]:
    names = [str(name) for name in frame.columns]
    layout = finder.find("the frame", len(names), names if header else None)

    def rows(start: int, stop: int) -> pl.DataFrame:
        part = {}
        for position in layout.used_columns():
            if isinstance(frame, pl.DataFrame):
                column = frame.to_series(position)[start:stop]
            else:
                column = _from_pandas(frame.iloc[start:stop, position])
            _check_type(column.dtype, layout, position, names[position], "the frame")
            part[str(position)] = column
        return pl.DataFrame(part)

    if finder.infers and len(frame):
        layout = finder.infer("the frame", layout, rows(0, inference.sample_rows(len(names))))
    hasher = TableHasher(layout, finder)
    for start, stop in _block_bounds(len(frame), layout, rows(0, 1).schema):
        part = rows(start, stop)
        on_rows(stop - start)
        yield hasher.chunks(part, SourceLocations.of("The frame's row", np.arange(start, stop)))


def _from_pandas(column: Any) -> pl.Series:
    """Converts a column. `pl.from_pandas` would need pyarrow for text, and rejects mixed types."""
    if hasattr(column, "cat"):
        codes = pl.Series(column.cat.codes.to_numpy()).replace(-1, None)
        return _from_pandas(column.cat.categories.to_series()).gather(codes)
    column = column.sparse.to_dense() if hasattr(column, "sparse") else column
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return pl.Series(column.to_numpy())
    if isinstance(column.dtype, np.dtype) and column.dtype.kind == "M":
        unit, _ = np.datetime_data(column.dtype)  # Polars has no unit above a millisecond.
        return pl.Series(column.to_numpy("datetime64[ms]" if unit == "s" else None))
    if column.dtype.kind == "f":  # With missing values. Widening would change a float32's text.
        return pl.Series(column.to_numpy(column.dtype.numpy_dtype, na_value=np.nan))
    cells = column.astype(object).to_numpy(object, na_value=None).tolist()
    if not any(issubclass(kind, LIST_TYPES) for kind in set(map(type, cells))):
        return _from_objects(cells)
    lists = [_as_list(cell) for cell in cells]
    items = _from_objects([item for cell in lists for item in cell])
    if items.dtype == pl.Object:
        return pl.Series(cells, dtype=pl.Object)
    kinds = {type(item) for cell in lists for item in cell} - {type(None)}
    is_float = [issubclass(kind, float | np.floating) for kind in kinds - {int}]
    if is_float and all(is_float):
        items = items.cast(pl.Float64)
    ends = np.cumsum([0, *map(len, lists)]).tolist()
    flat = items.to_list()
    return pl.Series([flat[a:b] for a, b in itertools.pairwise(ends)], dtype=pl.List(items.dtype))


def _as_list(cell: Any) -> list[Any]:
    if isinstance(cell, set | frozenset):  # Their order would change from run to run.
        return sorted(cell, key=str)
    return list(cell) if isinstance(cell, LIST_TYPES) else [] if cell is None else [cell]


def _from_objects(cells: list[Any]) -> pl.Series:
    kinds = set(map(type, cells)) - {type(None)}
    if kinds <= {str}:
        return pl.Series(cells, dtype=pl.String)
    if all(issubclass(kind, datetime.datetime) for kind in kinds) and all(
        str(cell).endswith(MIDNIGHT) for cell in cells if cell is not None
    ):  # They may be dates.
        return pl.Series(cells, dtype=pl.Datetime("us"))
    if all(map(has_text, kinds)):
        return pl.Series([cell if cell is None else str(cell) for cell in cells], dtype=pl.String)
    return pl.Series(cells, dtype=pl.Object)


def parquet_blocks(
    path: Path, header: bool, finder: ColumnFinder, on_bytes: Callable[[float], Any]
) -> Iterator[LazyChunks]:
    with _annotate_errors(path):
        _allow_offset_zones(path)
        scan = pl.scan_parquet(path.resolve(), glob=False, hive_partitioning=False)
        schema, num_rows = scan.collect_schema(), scan.select(pl.len()).collect().item()
    names = [name for name in schema if not name.startswith(_PANDAS_INDEX)]
    in_file = [index for index, name in enumerate(schema) if not name.startswith(_PANDAS_INDEX)]
    layout = finder.find(str(path), len(names), names if header else None)
    for position in layout.used_columns():
        _check_type(schema[names[position]], layout, position, names[position], str(path))
    scan = scan.select(pl.nth(in_file[used]).alias(str(used)) for used in layout.used_columns())
    if finder.infers and num_rows:
        with _annotate_errors(path):
            sample = scan.head(inference.sample_rows(len(names))).collect()
        layout = finder.infer(str(path), layout, sample)
    hasher = TableHasher(layout, finder)

    # By slices, since Polars' own batches read ahead by a fraction of the file.
    def block(start: int, stop: int) -> LazyChunks:
        with _annotate_errors(path):
            part = scan.slice(start, stop - start).collect()
        locations = SourceLocations.of(f"{path}, row", np.arange(start, stop) + 1)
        yield from hasher.chunks(part, locations)

    for start, stop in _block_bounds(num_rows, layout, scan.collect_schema()):
        on_bytes(path.stat().st_size * (stop - start) / num_rows)
        yield block(start, stop)


def _allow_offset_zones(path: Path) -> None:
    """Polars refuses a whole file for one column in a zone such as +05:30, unless this is set."""
    with path.open("rb") as file:
        schema = base64.b64decode(pl.read_parquet_metadata(file).get("ARROW:schema", ""))
    if re.search(times.OFFSET_ZONE.encode() + b"\0", schema):  # Its strings end in a zero byte.
        os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")


@contextlib.contextmanager
def _annotate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path} is cut short, damaged or not Parquet: {cause}.") from None


def _block_bounds(
    num_rows: int, layout: ColumnRoles, schema: pl.Schema
) -> Iterator[tuple[int, int]]:
    num_long = len(layout.columns_with("text")) + sum(t.is_nested() for t in schema.dtypes())
    size = max(BLOCK_CELLS // max(len(schema) + _CELLS_IN_A_TEXT * num_long, 1), 1)
    return itertools.pairwise([*range(0, num_rows, size), num_rows])


def _check_type(dtype: Any, layout: ColumnRoles, position: int, name: str, source: str) -> None:
    takes_lists = layout.roles[position] in ("category", "text", "ignore")
    is_list = takes_lists and position not in layout.ids and dtype in (pl.List, pl.Array)
    cell = dtype.inner if is_list else dtype
    if not (cell.is_numeric() or cell in _DTYPES_WITH_TEXT):
        raise ColumnTypeError(
            f"In {source}, column {name!r} has dtype {dtype}: make it text, or ignore it."
        )
