"""Typed times as the text that Python's `str` gives them."""

import re
from typing import Any

import polars as pl

OFFSET_ZONE = r"([-+])([0-9]{2}):?([0-9]{2})?"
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
        elif dtype in (pl.Date, pl.Datetime, pl.Time):
            texts.append(_text(column, dtype))
    return frame.with_columns(texts) if texts else frame


def _text(column: pl.Expr, dtype: Any) -> pl.Expr:
    if dtype == pl.Time:
        return _format(column, _CLOCK)
    if dtype not in (pl.Date, pl.Datetime):
        return column
    # DuckDB and PostgreSQL store their `infinity` as the largest number.
    ticks, largest = column.to_physical(), 2**31 - 1 if dtype == pl.Date else 2**63 - 1
    finite = pl.when(ticks.is_between(1 - largest, largest - 1)).then(ticks)
    if dtype == pl.Date:
        text = finite.cast(pl.Date).cast(pl.String)
    elif offset := re.fullmatch(OFFSET_ZONE, dtype.time_zone or ""):  # Polars cannot apply it.
        sign, hours, minutes = offset.groups("00")
        total = int(f"{sign}1") * (60 * int(hours) + int(minutes))
        shift = pl.duration(minutes=total, time_unit=dtype.time_unit)
        local = finite.cast(pl.Datetime(dtype.time_unit)) + shift
        text = _format(local, f"%Y-%m-%d {_CLOCK}{sign}{hours}:{minutes}")
    else:
        text = _format(finite.cast(dtype), f"%Y-%m-%d {_CLOCK}{'%:z' if dtype.time_zone else ''}")
    infinite = pl.when(ticks > 0).then(pl.lit("infinity")).when(ticks < 0).then(pl.lit("-infinity"))
    return text.fill_null(infinite)


def _format(column: pl.Expr, form: str) -> pl.Expr:
    # Polars writes whole milliseconds with three digits, and Python with six.
    return column.dt.to_string(form).str.replace(r"(\.[0-9]{3})\b", "${1}000")
