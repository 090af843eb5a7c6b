"""The schema of a model's training files, so that later ones are read with the same meaning."""

import collections
import dataclasses
import enum
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import polars as pl

from optax_ext._src.io import limits
from optax_ext._src.io.features import column_roles, inference, times
from optax_ext._src.io.features.column_roles import ColumnRoles, format_names
from optax_ext._src.io.features.spec import ROLES, SINGLE_COLUMN_ROLES, Column, Features, named
from optax_ext._src.scoring.spelling import canonical

COLUMN_SETTINGS = (*ROLES, "cross")
_KIND_NAMES = {"table": "a table", "libsvm": "LIBSVM text", "vw": "Vowpal Wabbit's text"}


class ReadMode(enum.Enum):
    READ = enum.auto()  # Labels are read where there are some.
    LEARN = enum.auto()
    EVALUATE = enum.auto()
    PREDICT = enum.auto()  # Labels and weights are not read, so they may be placeholders.

    @property
    def needs_label(self) -> bool:
        return self in (ReadMode.LEARN, ReadMode.EVALUATE)


class Schema(NamedTuple):
    kinds: tuple[str, ...] = ()  # Of "table", "libsvm" and "vw", each of which hashes differently.
    layout: ColumnRoles | None = None  # Of the latest table.
    roles: Mapping[str, str] = {}  # Of every column of any table.
    inferred: tuple[str, ...] = ()  # The columns of numbers whose roles came from their values.

    def check_kind(self, kind: str, source: str) -> None:
        if self.kinds and kind not in self.kinds:
            known = " and ".join(_KIND_NAMES[known_kind] for known_kind in self.kinds)
            raise ValueError(
                f"{source} is {_KIND_NAMES[kind]}, but the model was trained on {known}, so they "
                "share no features."
            )

    def date_names(self, features: Features) -> set[str]:
        """Returns the names, as they are hashed, of the columns under `features.dates`."""
        layout = self.layout
        assert layout is not None
        found = {layout.names[at] for column in features.dates for at in layout.positions(column)}
        return (
            found if not layout.has_header else found | {canonical(str(c)) for c in features.dates}
        )

    def with_layout(self, layout: ColumnRoles) -> "Schema":
        roles = {**self.roles, **dict(zip(layout.names, layout.roles, strict=True))}
        return self._replace(layout=layout, roles=roles)

    def with_categories(self, columns: Sequence[Column]) -> "Schema":
        """Lets these columns, which must be categories already, hold any value from now on."""
        names = set()
        layout = self.layout
        for column in columns:
            if layout is None:
                raise ValueError("The model was not trained on a table: leave out category.")
            found = layout.positions(column)
            name = layout.names[found[0]] if found else canonical(str(column))
            if (role := self.roles.get(name, "category")) != "category":
                raise ValueError(
                    f"category names {column!r}, which contradicts the model's role for it, "
                    f"{role}. Leave it out, or train anew."
                )
            names.add(name)
        return self._replace(inferred=tuple(name for name in self.inferred if name not in names))

    def settings(self, features: Features) -> dict[str, Any]:
        """Returns each of `COLUMN_SETTINGS`, and the numeric columns that were not named."""
        layout = self.layout
        if layout is None:
            found = {role: self.resolve(role, getattr(features, role)) for role in COLUMN_SETTINGS}
            return found | {"inferred": []}
        found = {}
        for role in ROLES:
            columns_of = layout.column_with if role in SINGLE_COLUMN_ROLES else layout.columns_with
            found[role] = self.resolve(role, columns_of(role))
        if layout.has_header:  # The latest file may have lacked an ignored column.
            ignored = [name for name, role in self.roles.items() if role == "ignore"]
            found["ignore"] = _sort_columns({*found["ignore"], *ignored})
        found["cross"] = self.resolve("cross", layout.cross_positions())
        numeric = layout.columns_with("numeric")
        inferred = [position for position in numeric if layout.names[position] in self.inferred]
        return found | {"inferred": self.resolve("numeric", inferred)}

    def resolve(self, role: str, given: Any) -> Any:
        """Returns an argument of `Features` by name if there is a header, and else by position.

        With that one spelling, `--label 0` and `--label Click` can be compared.
        """

        def display_name(column: Column) -> Column:
            if self.layout is None:  # A namespace.
                return str(column)
            if found := self.layout.positions(column):
                return self.layout.display_name(found[0])
            return canonical(str(column))

        argument = getattr(Features(**{role: given}), role)
        if role == "cross":
            crosses = {tuple(_sort_columns(map(display_name, cross))) for cross in argument}
            return sorted(map(list, crosses), key=str)
        if role in SINGLE_COLUMN_ROLES:
            return None if argument is None else display_name(argument)
        return _sort_columns(set(map(display_name, argument)))


def _sort_columns(columns: Iterable[Column]) -> list[Column]:
    return sorted(columns, key=lambda column: (isinstance(column, str), column))


class ColumnFinder:
    """Finds the columns in each table of one run: as the model knows them, or else as given."""

    def __init__(
        self,
        features: Features,
        known: Schema,
        mode: ReadMode,
        infers: bool,
        ids: Sequence[Column] = (),
    ) -> None:
        self._ids = ids
        self.suspects = inference.Suspects()
        self.features = features
        self.mode = mode
        self._known = known
        self.infers = infers  # Until `infer` has been called.
        self._first: tuple[str, ColumnRoles] | None = None
        self.schema = known
        self.is_for_a_model = known.layout is not None

    def date_names(self) -> set[str]:
        return (self._known if self.is_for_a_model else self.schema).date_names(self.features)

    def expected_names(self) -> set[str]:
        """Returns names by which a table's header can be told from the lines above it."""
        if self._known.layout is not None:
            return set(self._known.roles) - {""}
        given = [column for _, column in named(self.features)]
        given += ["label"] if self.features.label is None else []
        names = {canonical(column) for column in given if isinstance(column, str)}
        return {name for name in names if name and not name.isdecimal()}

    def find(self, source: str, width: int, header: Sequence[str] | None) -> ColumnRoles:
        limits.check_columns(width, source)
        if self._known.layout is None:
            needs_label = self.mode.needs_label
            layout = column_roles.layout_of(self.features, source, width, header, needs_label)
            self._compare_with_first(source, layout)
        elif header is None:
            layout = self._by_position(self._known.layout, source, width)
        else:
            layout = self._by_name(self._known.layout, source, header)
        self.schema = self.schema.with_layout(layout)
        return column_roles.with_ids(layout, self._known.layout or layout, self._ids, source)

    def infer(
        self, source: str, layout: ColumnRoles, sample: pl.DataFrame, decimal_comma: bool = False
    ) -> ColumnRoles:
        """Settles the roles that were not given, from the first rows of the first table."""

        def name_of(position: int) -> Column:
            is_ambiguous = layout.names.count(layout.names[position]) > 1
            return position if is_ambiguous else layout.display_name(position)

        unnamed = column_roles.unnamed(self.features, layout)
        inference.reject_ambiguous(sample, unnamed, name_of, source, decimal_comma)
        dates = inference.dates(sample, layout.columns_with("category"))
        dates += [at for column in self.features.dates for at in layout.positions(column)]
        sample = times.as_text(sample)
        unnamed = [position for position in unnamed if sample[str(position)].dtype != pl.List]
        inferred = inference.roles(sample, unnamed, decimal_comma)
        numeric = [position for position in sorted(inferred) if inferred[position] == "numeric"]
        categories = sorted(set(unnamed) - {*numeric, *dates})
        self.suspects = inference.suspects(sample, categories, name_of)
        self.features = dataclasses.replace(
            self.features,
            numeric=[*self.features.numeric, *map(name_of, numeric)],
            dates=list(map(name_of, sorted(set(dates)))),
        )
        roles = tuple(inferred.get(position, role) for position, role in enumerate(layout.roles))
        layout = layout._replace(roles=roles)
        names = tuple(layout.names[position] for position in inferred)
        self.schema = self.schema.with_layout(layout)._replace(inferred=names)
        self.infers = False
        self._first = (source, layout)
        return layout

    def _compare_with_first(self, source: str, layout: ColumnRoles) -> None:
        """A position may mean another column in another file. Named categories may come and go."""
        first, expected = self._first = self._first or (source, layout)
        for role in (*ROLES, "category", "cross"):
            here, there = (
                set(map(":".join, table.crosses)) if role == "cross" else table.names_of(role)
                for table in (layout, expected)
            )
            if here != there and not (role == "category" and layout.has_header and here & there):
                raise ValueError(
                    f"The {role} columns of {source} are {format_names(sorted(here)) or 'none'}, "
                    f"but those of {first} are {format_names(sorted(there)) or 'none'}."
                )
            if unshared := sorted((here ^ there) - {""}):
                _warn(f"Only one of {first} and {source} has the columns {format_names(unshared)}.")

    def _by_position(self, trained: ColumnRoles, source: str, width: int) -> ColumnRoles:
        full = len(trained.names)
        label = trained.column_with("label")
        if width == full:
            return trained
        if label is None or self.mode.needs_label or width != full - 1:
            or_fewer = "" if self.mode.needs_label else ", or one fewer without the label"
            raise ValueError(f"{source} has {width} columns, but the model takes {full}{or_fewer}.")
        names, roles = (
            values[:label] + values[label + 1 :] for values in (trained.names, trained.roles)
        )
        return trained._replace(names=names, roles=roles)

    def _by_name(self, trained: ColumnRoles, source: str, header: Sequence[str]) -> ColumnRoles:
        names = tuple(map(canonical, header))
        self._check_missing_columns(trained, source, names)
        learns = self.mode is ReadMode.LEARN
        ids = (canonical(str(column)) for column in self._ids)
        if new := sorted(set(names) - {*self._known.roles, "", *ids}):
            outcome = "learnt as categories" if learns else "left out"
            _warn(
                f"{source} has columns that are new to the model, and {outcome}: "
                f"{format_names(new)}."
            )
        # Columns of one name keep their roles in order, as when one was ignored by position.
        queues: dict[str, collections.deque[str]] = collections.defaultdict(collections.deque)
        for name, role in zip(trained.names, trained.roles, strict=True):
            queues[name].append(role)
        roles = []
        for name in names:
            role = self._known.roles.get(name, "category" if learns else "ignore")
            roles.append(queues[name].popleft() if queues[name] else role)
        layout = trained._replace(names=names, roles=tuple(roles))
        column_roles.check_unique_names(layout, source)
        return layout

    def _check_missing_columns(
        self, trained: ColumnRoles, source: str, names: Sequence[str]
    ) -> None:
        """As within one run, a table to learn from may lack some categories, but nothing else."""
        present = set(names)
        roles = ["numeric", "bucket", "text"]
        roles += ["label"] * self.mode.needs_label + ["weight"] * (self.mode is ReadMode.LEARN)
        needed = set().union(*map(trained.names_of, roles), *trained.crosses)
        categories = trained.names_of("category") - {""}
        if self.mode is not ReadMode.LEARN or not categories & present:
            needed |= categories
        lacks = f"{source} lacks columns that the model was trained on"
        if missing := sorted(needed - present):
            header = f"Its header is {format_names(names)}.{column_roles.header_hint(names)}"
            raise ValueError(f"{lacks}: {format_names(missing)}. {header}")
        weights = trained.names_of("weight") if self.mode is ReadMode.EVALUATE else set()
        if missing := sorted((categories | weights) - present):
            _warn(f"{lacks}: {format_names(missing)}.")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
