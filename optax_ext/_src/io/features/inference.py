"""What the first rows tell of the columns that were given no role.

Those with fractional values are measurements. Columns of integers stay categories, since they are
often ids.
"""

import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from optax_ext._src.io.features import cells, numbers
from optax_ext._src.io.features.spec import Column

# The sample is a number of rows, so that neither the format nor a block's size changes a role.
_SAMPLE_ROWS = 10_000
_SAMPLE_CELLS = 2**21
_CACHE_SIZE = 2**17  # Their hashes take a megabyte, which stays in the processor's cache.
# For the summary's hints alone. They are our own.
_MIN_DISTINCT_CELLS = 10
_MIN_MEAN_WORDS = 3
_MIN_DISTINCT_FRACTION = 0.9
_DATE = "^(?:[0-9]{4}-[0-9]{2}-[0-9]{2})?$"


class Suspects(NamedTuple):
    """Categories that are probably better given another role."""

    free_text: tuple[Column, ...] = ()
    ids: tuple[Column, ...] = ()


def sample_rows(width: int) -> int:
    return min(_SAMPLE_ROWS, _SAMPLE_CELLS // width)


def _are_fractional(floats: np.ndarray) -> np.ndarray:
    return np.floor(floats) < floats


def roles(sample: pl.DataFrame, columns: Sequence[int], decimal_comma: bool) -> dict[int, str]:
    """Returns the role, "numeric" or "category", of each of these columns that is not mostly text.

    A measurement with a stray word in it is numeric too, so that reading it names that line.
    """
    if not columns:
        return {}
    texts = pl.concat([sample[str(position)].cast(pl.String) for position in columns], rechunk=True)
    distinct = texts.drop_nulls().unique()
    # Each distinct cell is parsed once. A null takes the index after the last.
    floats, is_text = numbers.parse(distinct.clone().extend_constant(None, 1), decimal_comma)
    inverse = texts.cast(pl.Enum(distinct)).to_physical().fill_null(len(distinct)).to_numpy()
    floats, is_text = (found[inverse].reshape(len(columns), -1) for found in (floats, is_text))
    num_texts = is_text.sum(axis=1)
    are_numbers = (num_texts == 0) | (num_texts < (~np.isnan(floats)).sum(axis=1))
    have_fractions = _are_fractional(floats).any(axis=1)
    return {
        position: "numeric" if has_fraction else "category"
        for position, is_number, has_fraction in zip(
            columns, are_numbers, have_fractions, strict=True
        )
        if is_number
    }


def flag(role: str, name: Column) -> str:
    return f"--{role} {shlex.quote(str(name))} ({role}=)"


def reject_ambiguous(
    sample: pl.DataFrame,
    columns: Sequence[int],
    name_of: Callable[[int], Column],
    source: str,
    decimal_comma: bool,
) -> None:
    """Rejects a column that could as well be numbers as categories."""
    for position in columns:
        column, name = sample[str(position)], name_of(position)
        if isinstance(column.dtype, pl.List | pl.Array) and column.dtype.inner.is_float():
            items = column.explode().drop_nulls()
            if _are_fractional(items.to_numpy()).any():
                raise ValueError(
                    f"In {source}, column {name!r} has lists of fractions, each of which would be "
                    "a category. Give each number a column of its own, or train with "
                    f"{flag('category', name)}."
                )
    if decimal_comma:
        return
    texts = [position for position in columns if sample[str(position)].dtype == pl.String]
    have_commas = sample.select(
        pl.col(str(position)).str.contains(",", literal=True).any() for position in texts
    )
    suspects = [int(flag.name) for flag in have_commas if flag.item()]
    for position, role in roles(sample, suspects, decimal_comma=True).items():
        column, name = sample[str(position)], name_of(position)
        for row in numbers.have_decimal_commas(column).arg_true()[: role == "numeric"]:
            raise ValueError(
                f"In {source}, column {name!r} has {cells.quoted(column, row)}, which could be a "
                f"number with a decimal comma or a list. Train with {flag('numeric', name)} or "
                f"{flag('category', name)}."
            )


def dates(sample: pl.DataFrame, columns: Sequence[int]) -> list[int]:
    """Returns the columns that hold dates alone: typed, as text, or as times at midnight."""
    checks = []
    for position in columns:
        column, dtype = pl.col(str(position)), sample[str(position)].dtype
        if isinstance(dtype, pl.Datetime) and dtype.time_zone is None:
            checks.append((column.dt.time() == pl.time(0)).all() & column.is_not_null().any())
        elif dtype == pl.Date:
            checks.append(column.is_not_null().any())
        elif dtype == pl.String:
            checks.append(column.str.contains(_DATE).all() & (column != "").any())
    return sorted(int(flag.name) for flag in sample.select(checks) if flag.item())


def suspects(
    sample: pl.DataFrame, columns: Sequence[int], name_of: Callable[[int], Column]
) -> Suspects:
    free_text, ids = [], []
    for position in columns:
        texts = sample[str(position)].cast(pl.String)
        texts = texts.filter(texts != "")
        num_distinct = texts.n_unique()
        if num_distinct < min(_MIN_DISTINCT_CELLS, max(len(sample), 2)):
            continue
        # Words with spaces between them, or two characters each in a script that has none.
        word = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{2}|\p{L}\p{M}*[[:punct:]]*(?:\s|$)"
        if texts.str.count_matches(word).sum() >= _MIN_MEAN_WORDS * len(texts):
            free_text.append(name_of(position))
        elif num_distinct >= max(_MIN_DISTINCT_FRACTION * len(texts), _MIN_DISTINCT_CELLS):
            ids.append(name_of(position))
    return Suspects(tuple(free_text), tuple(ids))


class FractionDetector:
    """Finds fractional values in columns that were taken as categories. It is thread-safe."""

    def __init__(self, decimal_comma: bool) -> None:
        self._decimal_comma = decimal_comma
        # Hashes of cells that hold none, by their low bits. Parsing takes five times this look-up.
        self._cache = np.zeros(_CACHE_SIZE, np.uint64)

    def first_fraction(self, column: pl.Series, hashes: np.ndarray) -> int | None:
        """Returns the first row with a fraction, or None. `hashes` are those of the cells."""
        if column.dtype.is_integer():
            return None
        slots = hashes.view(np.int64) & (_CACHE_SIZE - 1)
        rows = np.flatnonzero(self._cache[slots] != hashes)
        unseen = column.gather(rows)
        fractions = rows[_are_fractional(numbers.parse(unseen, self._decimal_comma)[0])]
        if len(fractions):  # Among integers, `5%` is as likely a category, and `1,5` a list.
            is_plain = f"^[^%$€£¥₹{'' if self._decimal_comma else ','}]*$"
            fractions = fractions[column.gather(fractions).cast(pl.String).str.contains(is_plain)]
        if len(fractions):
            return int(fractions[0])
        self._cache[slots[rows]] = hashes[rows]
        return None
