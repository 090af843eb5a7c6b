"""Predictions as lines of text, alone or beside users' ids and tags."""

import numpy as np
import polars as pl

# They would command a terminal, or turn the text around. Quotes protect a tab and a line break.
_CONTROL_CODES = [
    chr(code)
    for code in (*range(0x20), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A))
    if chr(code) not in "\t\n"
]
_ESCAPES = [ascii(code)[1:-1] for code in _CONTROL_CODES]
# A spreadsheet runs these as formulas (OWASP, "CSV Injection"), unless they are plain numbers.
# Apostrophes of the user's own count too, so that the one which is added can be taken off again.
_FORMULA = r"""^['"\s]*[-+=@]"""
_NUMBER = r"^[-+]?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?$"


def _as_plain_text(column: pl.Series) -> pl.Series:
    text = column.cast(pl.String).str.replace_many(_CONTROL_CODES, _ESCAPES)
    is_formula = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    return ("'" + text).zip_with(is_formula.fill_null(False), text)


def plain(numbers: np.ndarray, tags: pl.Series | None = None) -> bytes:
    """Returns a line for each row of `(rows, models)`, with enough digits to round-trip."""
    frame = pl.DataFrame(numbers, orient="row")
    frame = frame if tags is None else frame.with_columns(tag=_as_plain_text(tags))
    return frame.write_csv(include_header=False, separator="\t", quote_style="never").encode()


def _csv(columns: list[pl.Series]) -> bytes:
    frame = pl.DataFrame({str(position): column for position, column in enumerate(columns)})
    return frame.write_csv(include_header=False).encode()


def _id_cells(column: pl.Series) -> pl.Series:
    text = _as_plain_text(column)
    return text.set(text == "", None)  # Polars would quote an empty text.


def header(names: list[str]) -> bytes:
    return _csv([_id_cells(pl.Series([name])) for name in names])


def with_ids(numbers: np.ndarray, ids: pl.DataFrame) -> bytes:
    """Returns CSV records of each row's ids, and then its predictions."""
    return _csv([*map(_id_cells, ids), *pl.DataFrame(numbers, orient="row")])
