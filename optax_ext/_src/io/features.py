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
    has_header: bool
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


class ColumnFinder:
    """Finds the columns in each table of one run, and holds the tables to one meaning."""

    def __init__(self, features: Features, needs_label: bool) -> None:
        self._features, self._needs_label = features, needs_label
        self._first: tuple[str, dict[str, set[str]]] | None = None

    def find(self, source: str, width: int, header: Sequence[str] | None) -> Layout:
        """Without a header, a name is the position among all the columns but the label."""
        names = [_canonical(name) for name in header or ()]
        roles = self._roles(source, width, names)
        label, weight = (
            {role: at for at, role in roles.items()}.get(r) for r in ("label", "weight")
        )
        if self._needs_label and label is None:
            among = f"one of {_listed(names)}" if names else "its position from 0"
            raise ValueError(
                f"Which column of {source} is the label? Give --label (label=) {among}."
            )
        if header is None:
            names = [str(at - (label is not None and at > label)) for at in range(width)]
        else:
            _refuse_repeats([n for at, n in enumerate(names) if roles.get(at) != "ignore"], source)
        # By name, so that moving a column does not even change how a margin is rounded.
        order = sorted(range(width), key=names.__getitem__)
        by_role = {
            role: [at for at in order if roles.get(at, "category") == role]
            for role in ("label", "weight", "ignore", "numeric", "category")
        }
        named = {role: {names[at] for at in positions} for role, positions in by_role.items()}
        self._compare_with_first(source, named, header is not None)
        return Layout(
            names, header is not None, label, weight, by_role["category"], by_role["numeric"]
        )

    def _roles(self, source: str, width: int, names: list[str]) -> dict[int, str]:
        roles: dict[int, str] = {}
        for role, column in _named(self._features):
            positions = _positions(column, width, names)
            may_be_absent = role in ("label", "weight") and not self._needs_label
            if not positions and not (may_be_absent and names and isinstance(column, str)):
                known = (
                    f"the header {_listed(names)}" if names else f"no header and {width} columns"
                )
                raise ValueError(f"{role} names the column {column!r}, but {source} has {known}.")
            for position in positions:
                if roles.setdefault(position, role) != role:
                    raise ValueError(
                        f"Column {column!r} is given as both {roles[position]} and {role}."
                    )
        if self._features.label is None and "label" in names:
            roles.setdefault(names.index("label"), "label")
        return roles

    def _compare_with_first(
        self, source: str, named: dict[str, set[str]], has_header: bool
    ) -> None:
        """A position may mean another column in another file. Named categories may come and go."""
        first, expected = self._first = self._first or (source, named)
        for role, found in named.items():
            if found != expected[role] and not (
                role == "category" and has_header and found & expected[role]
            ):
                here, there = (
                    _listed(sorted(names)) or "none" for names in (found, expected[role])
                )
                raise ValueError(
                    f"The {role} columns of {source} are {here}, but those of {first} are {there}."
                )


def _positions(column: Column, width: int, names: list[str]) -> list[int]:
    if isinstance(column, str):
        if matches := [at for at, name in enumerate(names) if name == _canonical(column)]:
            return matches
        if not column.strip().isdecimal():
            return []
    return [int(column)] if 0 <= int(column) < width else []


def _refuse_repeats(names: list[str], source: str) -> None:
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise ValueError(
                f"{source} has two columns called {name!r}: rename one, or ignore it by position. "
                "If the first line is data, pass --no-header (header=False)."
            )
        seen.add(name)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:40]) + (", ..." if len(names) > 40 else "")
