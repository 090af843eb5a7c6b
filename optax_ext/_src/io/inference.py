"""Finds the measurements among the columns that were given no role: those with fractional values.

Columns of integers stay categories, since they are often ids.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from optax_ext._src.io import cells

# The sample is a number of rows, so that neither the format nor a block's size changes a role.
_SAMPLE_ROWS = 10_000
_SAMPLE_CELLS = 2**21
_MAY_BE_FRACTIONAL = r"\.[0-9]*[1-9]|[eE]-"


def sample_rows(width: int) -> int:
    return min(_SAMPLE_ROWS, _SAMPLE_CELLS // width)


def _are_fractional(numbers: np.ndarray) -> np.ndarray:
    return np.floor(numbers) < numbers


def roles(sample: pl.DataFrame, columns: Sequence[int]) -> dict[int, str]:
    """ "numeric" or "category" for each of these columns that is not mostly text.

    A measurement with a stray word in it is numeric too, so that reading it names that line.
    """
    if not columns:
        return {}
    texts = pl.concat([sample[str(at)].cast(pl.String) for at in columns], rechunk=True)
    distinct = texts.drop_nulls().unique()
    # Each distinct cell is parsed once. A null takes the place after the last.
    numbers, is_text = cells.parsed(distinct.clone().extend_constant(None, 1))
    which = texts.cast(pl.Enum(distinct)).to_physical().fill_null(len(distinct)).to_numpy()
    numbers, is_text = (found[which].reshape(len(columns), -1) for found in (numbers, is_text))
    num_texts = is_text.sum(axis=1)
    are_numbers = (num_texts == 0) | (num_texts < (~np.isnan(numbers)).sum(axis=1))
    are_measured = _are_fractional(numbers).any(axis=1)
    return {
        at: "numeric" if is_measured else "category"
        for at, is_number, is_measured in zip(columns, are_numbers, are_measured, strict=True)
        if is_number
    }


def first_fraction(frame: pl.DataFrame, columns: Sequence[int]) -> tuple[int, int] | None:
    """The row and the column of the first fractional value in these columns."""
    given = [frame[str(at)] for at in columns if not frame[str(at)].dtype.is_integer()]
    suspects = [column for column in given if column.dtype.is_numeric()]
    if texts := [column.name for column in given if not column.dtype.is_numeric()]:
        found = frame.select(pl.col(texts).cast(pl.String).str.contains(_MAY_BE_FRACTIONAL).any())
        suspects += [frame[flag.name] for flag in found if flag.item()]
    fractions = ((_are_fractional(cells.parsed(one)[0]), int(one.name)) for one in suspects)
    return min(((int(rows.argmax()), at) for rows, at in fractions if rows.any()), default=None)
