"""Which columns become what."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from optax_ext._src.core import checks

Column = str | int
SINGLE_COLUMN_ROLES = ("label", "weight")
_MULTI_COLUMN_ROLES = ("ignore", "numeric", "bucket", "text")
ROLES = (*SINGLE_COLUMN_ROLES, *_MULTI_COLUMN_ROLES)
MAX_BITS = 30  # The largest power of two that an int32 holds.
_LIST_ARGUMENTS = (*_MULTI_COLUMN_ROLES, "category", "dates")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Features:
    """How a table becomes rows. A column that is not named here is a category.

    `train` alone takes such a column as numeric if it has fractional values. It adds what it finds
    to the model's `features`, under `numeric`, `dates`, `positive` and `negative`. So read a
    model's new rows with those.

    A column is named by its header, whatever its case, or by its position from 0. A string of
    digits is a position unless a header reads the same. In Vowpal Wabbit's format, `ignore` and
    `cross` name whole namespaces. Only `bits` and the classes apply to LIBSVM files.

    Attributes:
        label: The default is the column called "label", if there is one.
        weight: A column of row weights.
        ignore: Columns to leave out. A cross may still use them, as categories.
        numeric: Columns that are one feature each, whose value is the cell's number.
        bucket: Columns of numbers, such as counts, whose category is the power of two below.
        text: Columns of free text, with a feature for each distinct word, whatever its case.
        dates: Categories in which a time at midnight is its date, as pandas stores dates.
        category: Columns that `train` must keep as categories, whatever their values.
        cross: Pairs (or more) of columns, each as `("site", "hour")` or `"site:hour"`. Every
            combination of their features is one more, whose value is the product of theirs.
        bits: Features are hashed into `2**bits` weights. From 1 to 30.
        positive: The label of the positive class, in any case. Labels become 1 and 0, and a third
            class is an error. 0 and 1, −1 and +1, yes and no, and true and false need none.
        negative: The label of the other class. The default is the first that occurs.
    """

    label: Column | None = None
    weight: Column | None = None
    ignore: Sequence[Column] = ()
    numeric: Sequence[Column] = ()
    bucket: Sequence[Column] = ()
    text: Sequence[Column] = ()
    dates: Sequence[Column] = ()
    category: Sequence[Column] = ()
    cross: Sequence[Sequence[Column]] = ()
    bits: int = 20
    positive: str | float | None = None
    negative: str | float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", checks.static_int("bits", self.bits, maximum=MAX_BITS))
        for role in _LIST_ARGUMENTS:
            object.__setattr__(self, role, _as_tuple(getattr(self, role)))
        object.__setattr__(self, "cross", tuple(map(_parse_cross, _as_tuple(self.cross))))
        for name in ("positive", "negative"):
            if (label := getattr(self, name)) is not None:
                object.__setattr__(self, name, str(label).strip())
        if self.positive == "" or (self.positive is None and self.negative is not None):
            raise ValueError("positive must name the label of the positive class.")
        for role, column in named(self):
            if not isinstance(column, Column) or isinstance(column, bool):
                raise TypeError(f"{role} takes column names or positions, got {column!r}.")

    @property
    def num_features(self) -> int:
        return 2**self.bits


def _as_tuple(given: Any) -> tuple[Any, ...]:
    given = given.tolist() if hasattr(given, "tolist") else given
    return (given,) if isinstance(given, Column) else tuple(given)


def _parse_cross(given: Any) -> tuple[Column, ...]:
    columns = tuple(given.split(":")) if isinstance(given, str) else _as_tuple(given)
    if len(columns) < 2:
        raise ValueError(f"A cross takes two columns or more, as in 'site:hour', got {given!r}.")
    return columns


def named(features: Features) -> list[tuple[str, Column]]:
    """Returns `(argument, column)` for each column that `features` names."""
    single = [("label", features.label), ("weight", features.weight)]
    return [
        *((role, column) for role, column in single if column is not None),
        *((role, column) for role in _LIST_ARGUMENTS for column in getattr(features, role)),
        *(("cross", column) for cross in features.cross for column in cross),
    ]


def namespace_crosses(features: Features) -> list[tuple[str, ...]]:
    """Returns the distinct crosses of Vowpal Wabbit's namespaces, in the order of a row's."""
    return sorted({tuple(sorted(map(str, cross))) for cross in features.cross})
