"""What each column of one table is for."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from optax_ext._src.io.features.spec import SINGLE_COLUMN_ROLES, Column, Features, named
from optax_ext._src.scoring.spelling import canonical

# In an error message.
_MAX_LISTED_NAMES = 40
_MAX_NAME_CHARACTERS = 40


class ColumnRoles(NamedTuple):
    """The layout of one table: each column's name and role, and the crosses."""

    names: tuple[str, ...]  # As they are hashed.
    roles: tuple[str, ...]  # "category", or the argument of `Features` that named the column.
    crosses: tuple[tuple[str, ...], ...]
    has_header: bool
    ids: tuple[int, ...] = ()  # The positions that are copied beside the predictions.

    def columns_with(self, role: str) -> list[int]:
        """Returns the positions with this role, by name, so that moving a column changes no bit."""
        found = (index for index, column_role in enumerate(self.roles) if column_role == role)
        return sorted(found, key=self.names.__getitem__)

    def column_with(self, role: str) -> int | None:
        return self.roles.index(role) if role in self.roles else None

    def names_of(self, role: str) -> set[str]:
        return {self.names[index] for index in self.columns_with(role)}

    def cross_positions(self) -> list[tuple[int, ...]]:
        # Of two columns with one name, one is ignored. The other comes last, and wins.
        order = sorted(range(len(self.names)), key=lambda index: self.roles[index] != "ignore")
        position = {self.names[index]: index for index in order}
        return [tuple(position[name] for name in cross) for cross in self.crosses]

    def used_columns(self) -> set[int]:
        kept = {index for index, role in enumerate(self.roles) if role != "ignore"}
        return kept.union(self.ids, *self.cross_positions())

    def positions(self, column: Column) -> list[int]:
        return positions(column, len(self.names), self.names if self.has_header else ())

    def display_name(self, index: int) -> Column:
        """Returns the column's name if there is a header, and else its position."""
        return self.names[index] if self.has_header else index


def layout_of(
    features: Features, source: str, width: int, header: Sequence[str] | None, needs_label: bool
) -> ColumnRoles:
    """Returns a table's layout. Without a header, a name is the position, skipping the label."""
    names = [canonical(name) for name in header or ()]
    roles = _roles(features, source, width, names, needs_label)
    label = next((index for index, role in roles.items() if role == "label"), None)
    if needs_label and label is None:
        among = f"one of {format_names(names)}" if names else "its position from 0"
        raise ValueError(
            f"Which column of {source} is the label? Give --label (label=) {among}."
            f"{header_hint(names)}"
        )
    crosses = [[positions(part, width, names)[0] for part in cross] for cross in features.cross]
    for index in itertools.chain(*crosses):
        if (role := roles.get(index)) in SINGLE_COLUMN_ROLES:
            raise ValueError(f"A cross names column {index} of {source}, which is the {role}.")
    if header is None:
        names = [str(index) for index in range(width - (label is not None))]
        if label is not None:
            names.insert(label, "label")
    by_name = {tuple(sorted(names[index] for index in cross)) for cross in crosses}
    all_roles = tuple(roles.get(index, "category") for index in range(width))
    layout = ColumnRoles(tuple(names), all_roles, tuple(sorted(by_name)), header is not None)
    check_unique_names(layout, source)
    return layout


def _roles(
    features: Features, source: str, width: int, names: list[str], needs_label: bool
) -> dict[int, str]:
    roles: dict[int, str] = {}
    for role, column in named(features):
        if role == "dates":  # They are categories, which may come and go.
            continue
        found = positions(column, width, names)
        may_be_absent = role in SINGLE_COLUMN_ROLES and not needs_label
        if not found and not (may_be_absent and names and isinstance(column, str)):
            known = (
                f"the header {format_names(names)}" if names else f"no header and {width} columns"
            )
            raise ValueError(
                f"{role} names the column {column!r}, but {source} has {known}.{header_hint(names)}"
            )
        for position in found if role != "cross" else ():
            if roles.setdefault(position, role) != role:
                raise ValueError(
                    f"Column {column!r} is given as both {roles[position]} and {role}."
                )
    if features.label is None and "label" in names:
        roles.setdefault(names.index("label"), "label")
    return roles


def unnamed(features: Features, layout: ColumnRoles) -> list[int]:
    """Returns the columns that are categories only because they were given no role."""
    given = {index for column in features.category for index in layout.positions(column)}
    return [
        index
        for index in layout.columns_with("category")
        if layout.names[index] and index not in given
    ]


def with_ids(
    layout: ColumnRoles, trained: ColumnRoles, ids: Sequence[Column], source: str
) -> ColumnRoles:
    """Finds each id by its header. Without one, a position is that in the `trained` table."""
    found = []
    for column in ids:
        names = [canonical(str(column))]
        if not layout.has_header:
            names = [trained.names[position] for position in trained.positions(column)]
        if not names or names[0] not in layout.names:
            known = f"no header and {len(layout.names)} columns"
            known = f"the header {format_names(layout.names)}" if layout.has_header else known
            raise ValueError(f"id names the column {column!r}, but {source} has {known}.")
        found.append(layout.names.index(names[0]))
    return layout._replace(ids=tuple(found))


def positions(column: Column, width: int, names: Sequence[str]) -> list[int]:
    if isinstance(column, str):
        wanted = canonical(column)
        if matches := [index for index, name in enumerate(names) if name == wanted]:
            return matches
        if not column.strip().isdecimal():
            return []
    return [int(column)] if 0 <= int(column) < width else []


def check_unique_names(layout: ColumnRoles, source: str) -> None:
    seen = set()
    for name, role in zip(layout.names, layout.roles, strict=True):
        if name and role != "ignore":
            if name in seen:
                raise ValueError(
                    f"{source} has two columns called {name!r}: rename one, or ignore it by "
                    "position. If the first line is data, pass --no-header (header=False)."
                )
            seen.add(name)


def header_hint(header: Sequence[str]) -> str:
    """Returns a sentence on why a header may be the wrong line, or an empty string."""
    if len(header) == 1:
        return " If that is several names, give --separator (separator=)."
    if header and header.count("") >= min(2, len(header) - 1):
        return " If that line is a title above the header, remove it."
    return ""


def format_names(names: Sequence[str]) -> str:
    text = ", ".join(repr(name[:_MAX_NAME_CHARACTERS]) for name in names[:_MAX_LISTED_NAMES])
    return text + (", ..." if len(names) > _MAX_LISTED_NAMES else "")
