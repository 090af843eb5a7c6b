"""Which columns of a table become what."""

import dataclasses
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from optax_ext._src.core import checks

Column = str | int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Features:
    """How a table becomes rows. A column that is not named here is a category.

    A column is named by its header, whatever its case, or by its position from 0. A string of
    digits is a position unless a header reads the same. Only `bits` applies to LIBSVM files.

    Attributes:
        label: The default is the column called "label", if there is one.
        weight: A column of row weights.
        ignore: Columns to leave out.
        numeric: Columns that are one feature each, whose value is the cell's number.
        bits: Features are hashed into `2**bits` weights. From 1 to 30.
    """

    label: Column | None = None
    weight: Column | None = None
    ignore: Sequence[Column] = ()
    numeric: Sequence[Column] = ()
    bits: int = 20

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", checks.size("bits", self.bits, most=30))
        for role in ("ignore", "numeric"):
            given = getattr(self, role)
            object.__setattr__(self, role, (given,) if isinstance(given, Column) else tuple(given))
        for role, column in _named(self):
            if not isinstance(column, Column) or isinstance(column, bool):
                raise TypeError(f"{role} takes column names or positions, got {column!r}.")

    @property
    def num_features(self) -> int:
        return 2**self.bits


class Layout(NamedTuple):
    """`Features` as positions in one table."""

    names: list[str]  # As they are hashed.
    label: int | None
    weight: int | None
    categories: list[int]
    numeric: list[int]


def _named(features: Features) -> list[tuple[str, Column]]:
    single = [("label", features.label), ("weight", features.weight)]
    return [
        *((role, column) for role, column in single if column is not None),
        *(("ignore", column) for column in features.ignore),
        *(("numeric", column) for column in features.numeric),
    ]


def _canonical(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip().casefold())


def refuse_columns(features: Features, source: str) -> None:
    for role, _ in _named(features):
        raise ValueError(f"{source} is in LIBSVM format, which has no columns: leave out {role}.")


def layout(features: Features, source: str, width: int, header: Sequence[str] | None) -> Layout:
    """Finds the columns. Without a header, a name is the position among all but the label."""
    names = [_canonical(name) for name in header or ()]
    roles: dict[int, str] = {}
    for role, column in _named(features):
        position = _position(role, column, source, width, names)
        if roles.setdefault(position, role) != role:
            raise ValueError(f"Column {column!r} is given as both {roles[position]} and {role}.")
    if features.label is None and "label" in names:
        roles.setdefault(names.index("label"), "label")
    label, weight = ({role: at for at, role in roles.items()}.get(r) for r in ("label", "weight"))
    if header is None:
        names = [str(at - (label is not None and at > label)) for at in range(width)]
    else:
        _refuse_repeats(
            [name for at, name in enumerate(names) if roles.get(at) != "ignore"], source
        )
    # By name, so that moving a column does not even change how a margin is rounded.
    order = sorted(range(width), key=names.__getitem__)
    categories = [at for at in order if at not in roles]
    numeric = [at for at in order if roles.get(at) == "numeric"]
    return Layout(names, label, weight, categories, numeric)


def _position(role: str, column: Column, source: str, width: int, names: list[str]) -> int:
    if isinstance(column, str):
        if _canonical(column) in names:
            return names.index(_canonical(column))
        if column.strip().isdecimal():
            column = int(column)
    if isinstance(column, int) and 0 <= column < width:
        return column
    known = f"the header {listed(names)}" if names else f"no header and columns 0 to {width - 1}"
    raise ValueError(f"{role} names the column {column!r}, but {source} has {known}.")


def _refuse_repeats(names: list[str], source: str) -> None:
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise ValueError(
                f"{source} has two columns called {name!r}: rename one, or ignore it by position. "
                "If the first line is data, pass --no-header (header=False)."
            )
        seen.add(name)


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:40]) + (", ..." if len(names) > 40 else "")
