"""Typed times as the text that Python's `str` gives them, and so pandas' CSV writer."""

import re
from typing import Any

import polars as pl

OFFSET_ZONE = r"([-+])([0-9]{2}):([0-9]{2})"
_CLOCK = "%H:%M:%S%.f"


def as_text(frame: pl.DataFrame) -> pl.DataFrame:
    """Returns the frame with text for its times, those in lists too."""
    texts = []
    for position, dtype in enumerate(frame.dtypes):
        column = pl.nth(position)
        if isinstance(dtype, pl.Array):
            column, dtype = column.arr.to_list(), pl.List(dtype.inner)
        if isinstance(dtype, pl.List):
            texts.append(column.list.eval(_text(pl.element(), dtype.inner)))
        elif dtype in (pl.Datetime, pl.Time):
            texts.append(_text(column, dtype))
    return frame.with_columns(texts) if texts else frame


def _text(column: pl.Expr, dtype: Any) -> pl.Expr:
    if dtype == pl.Time:
        form = _CLOCK
    elif not isinstance(dtype, pl.Datetime):
        return column
    elif offset := re.fullmatch(OFFSET_ZONE, dtype.time_zone or ""):  # Polars cannot apply it.
        sign, hours, minutes = offset.groups()
        shift = pl.duration(minutes=int(f"{sign}1") * (60 * int(hours) + int(minutes)))
        column = column.to_physical().cast(pl.Datetime(dtype.time_unit)) + shift.cast(
            pl.Duration(dtype.time_unit)
        )
        form = f"%Y-%m-%d {_CLOCK}{dtype.time_zone}"
    else:
        form = f"%Y-%m-%d {_CLOCK}{'%:z' if dtype.time_zone else ''}"
    # Polars writes whole milliseconds with three digits, and Python with six.
    return column.dt.to_string(form).str.replace(r"(\.[0-9]{3})\b", "${1}000")
