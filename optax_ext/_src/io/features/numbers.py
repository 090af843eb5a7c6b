"""A table's cells as numbers, however they are written."""

import itertools

import numpy as np
import polars as pl

from optax_ext._src.io.features import cells
from optax_ext._src.scoring import spelling
from optax_ext._src.scoring.spelling import DECIMAL_COMMA, GROUPED_DIGITS
from optax_ext._src.sparse.rows import RowError

_WORDS = dict.fromkeys(spelling.MISSING_MARKERS) | spelling.BOOLEANS


def parse(column: pl.Series, decimal_comma: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Returns the column as floats, with NaN for missing cells and text, and a mask of the text.

    `1,234` is a fraction with `decimal_comma`, and otherwise text, since it could be either.
    """
    is_text = np.zeros(len(column), bool)
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column.cast(pl.Float64).to_numpy(), is_text
    text = column.cast(pl.String)
    floats = text.cast(pl.Float64, strict=False)
    if floats.null_count() > text.null_count() + (text == "").sum():
        word = text.str.strip_chars().str.to_lowercase().replace(_WORDS)
        floats = word.cast(pl.Float64, strict=False)
        if floats.null_count() > word.null_count():
            floats = _in_plain_style(word, decimal_comma).cast(pl.Float64, strict=False)
        is_text = (floats.is_null() & word.is_not_null()).to_numpy()
    return floats.to_numpy(), is_text


def _without_units(text: pl.Series) -> pl.Series:
    for pattern, replacement in spelling.UNITS:
        text = text.str.replace(pattern, replacement)
    return text


def _in_plain_style(text: pl.Series, decimal_comma: bool) -> pl.Series:
    cell = pl.first()
    has_comma = cell.str.contains(DECIMAL_COMMA.pattern)
    is_grouped = cell.str.contains(GROUPED_DIGITS.pattern)
    plain = (
        pl.when(has_comma & (~is_grouped | decimal_comma))
        .then(cell.str.replace_many(DECIMAL_COMMA.replacements))
        .when(is_grouped & ~has_comma)
        .then(cell.str.replace_many(GROUPED_DIGITS.replacements))
        .otherwise(cell)
    )
    return _without_units(text).to_frame("cell").select(plain).to_series()


def have_decimal_commas(column: pl.Series) -> pl.Series:
    """Returns which cells are numbers whose comma cannot be a thousands separator."""
    text = _without_units(column.cast(pl.String).str.strip_chars().fill_null(""))
    return text.str.contains(DECIMAL_COMMA.pattern) & ~text.str.contains(GROUPED_DIGITS.pattern)


def reject_text(column: pl.Series, is_text: np.ndarray, what: str, remedy: str = "") -> None:
    """Raises for the first cell that is text. `what` names such a cell."""
    for row in np.flatnonzero(is_text)[:1].tolist():
        fault = "which is not a number such as -1234.5"
        if not parse(column[row : row + 1], decimal_comma=True)[1][0]:
            fault = (
                "whose comma could mark decimals or thousands: save the numbers with decimal "
                "points and no thousands separators"
            )
        raise RowError(row, f"has {cells.quoted(column, row)} as {what}, {fault}{remedy}")


def reject_missing(is_missing: np.ndarray, what: str) -> None:
    for row in np.flatnonzero(is_missing)[:1].tolist():
        raise RowError(row, f"has no {what}: the cell is empty, NaN or marked as missing")


class MarkChecker:
    """Rejects a cell such as `1.234` once other numbers show that its mark may not be decimal."""

    def __init__(self, decimal_comma: bool) -> None:
        self._decimal_comma = decimal_comma
        self._doubted: dict[str, str] = {}  # A mark, and the cell that casts doubt on it.

    def check(self, columns: list[pl.Series], has_commas: bool) -> None:
        """`columns` hold a chunk's numbers. Without `has_commas` none of them has one."""
        columns = [column for column in columns if column.dtype == pl.String]
        for column in columns if has_commas else ():
            texts, _ = _cells_with(",", column)
            is_decimal = texts.str.contains(DECIMAL_COMMA.pattern)
            is_grouped = texts.str.contains(GROUPED_DIGITS.pattern)
            for cell in texts.filter(is_decimal & ~is_grouped)[:1]:
                self._doubted.setdefault(".", cell)
            for cell in texts.filter(is_grouped & ~is_decimal)[: self._decimal_comma]:
                self._doubted.setdefault(",", cell)
        for (mark, cell), column in itertools.product(list(self._doubted.items()), columns):
            texts, rows = _cells_with(mark, column)
            for row in rows.filter(texts.str.contains(spelling.ONE_GROUP))[:1]:
                raise RowError(
                    row,
                    f"has {cells.quoted(column, row)} in a table that also has {cell!r}, so its "
                    f"{mark!r} could mark decimals or thousands: save the numbers in one style, "
                    "without thousands separators",
                )


def _cells_with(mark: str, column: pl.Series) -> tuple[pl.Series, pl.Series]:
    rows = column.str.contains(mark, literal=True).arg_true()
    return _without_units(column.gather(rows).str.strip_chars()), rows


def optional(
    column: pl.Series, what: str, remedy: str = "", decimal_comma: bool = False
) -> np.ndarray:
    """Returns the column as floats, with NaN for a missing cell."""
    floats, is_text = parse(column, decimal_comma)
    reject_text(column, is_text, what, remedy)
    return floats


def required(column: pl.Series, what: str, decimal_comma: bool = False) -> np.ndarray:
    floats = optional(column, f"its {what}", decimal_comma=decimal_comma)
    reject_missing(np.isnan(floats), what)
    return floats
