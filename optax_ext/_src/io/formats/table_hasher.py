"""A table's cells as hashed rows."""

import itertools
import warnings
from collections.abc import Mapping

import numpy as np
import polars as pl

from optax_ext._src.io.chunks import Chunk, LazyChunks, SourceLocations
from optax_ext._src.io.features import cells, hashing, inference, labels, numbers, ragged, times
from optax_ext._src.io.features.column_roles import ColumnRoles
from optax_ext._src.io.features.hashing import HashedFeatures
from optax_ext._src.io.features.ragged import Group
from optax_ext._src.io.features.schema import ColumnFinder, ReadMode
from optax_ext._src.io.formats import table_items
from optax_ext._src.scoring.spelling import MAX_QUOTED_CHARACTERS, MIDNIGHT
from optax_ext._src.sparse import internal
from optax_ext._src.sparse.columns import ColumnSpec, Items, NumericColumns, table_entries
from optax_ext._src.sparse.rows import RowError, SparseRows, reject_rows


class TableHasher:
    """Turns frames of one layout into chunks. It is thread-safe."""

    def __init__(
        self, layout: ColumnRoles, finder: ColumnFinder, decimal_comma: bool = False
    ) -> None:
        self.layout, self.mode = layout, finder.mode
        self._features = finder.features
        self._num_features = finder.features.num_features
        self._decimal_comma = decimal_comma
        self._anew = "anew " if finder.is_for_a_model else ""  # A model's roles cannot change.
        self._mark_checker = numbers.MarkChecker(decimal_comma)
        self._fraction_detector = inference.FractionDetector(decimal_comma)
        self._inferred = set(finder.schema.inferred)
        categories = layout.columns_with("category")
        self._numeric = layout.columns_with("numeric")
        self._integer_columns = [
            position for position in categories if layout.names[position] in self._inferred
        ]
        self._crosses = layout.cross_positions()
        self._uncrossed = [*categories, *self._numeric, *layout.columns_with("bucket")]
        needed = dict.fromkeys(itertools.chain(self._uncrossed, *self._crosses))
        self._numbers = [
            position for position in needed if layout.roles[position] in ("numeric", "bucket")
        ]
        self._categories = [
            position for position in needed if layout.roles[position] not in ("numeric", "bucket")
        ]
        targets = () if self.mode is ReadMode.PREDICT else ("label", "weight")
        self._all_numbers = [*self._numbers, *itertools.chain(*map(layout.columns_with, targets))]
        self._texts = layout.columns_with("text")
        dates = finder.date_names()
        self._dates = [position for position in self._categories if layout.names[position] in dates]
        self._seeds = hashing.hashes_of(pl.Series(layout.names, dtype=pl.String)).tolist()
        self._hashes = [
            hashing.xxh3(pl.col(str(position)), self._seeds[position])
            for position in self._categories
        ]
        # Of the empty text: a numeric column's one feature, and in another a cell that is none.
        hashes = (
            hashing.xxh3(pl.lit(""), self._seeds[position]).alias(str(position))
            for position in needed
        )
        self._empty_hashes = dict(zip(needed, pl.select(hashes).to_numpy().ravel(), strict=True))
        numeric_index = {position: index for index, position in enumerate(self._numeric)}
        factors = [
            tuple(numeric_index[position] for position in cross if position in numeric_index)
            for cross in self._crosses
        ]
        indices = (
            int(self._empty_hashes[position]) % self._num_features for position in self._numeric
        )
        self._spec = ColumnSpec(tuple(indices), tuple(filter(None, factors)))
        is_category = [position not in numeric_index for position in self._uncrossed]
        is_category += [not cross for cross in factors]
        self._numeric_first = np.argsort(is_category, kind="stable")

    def chunks(
        self,
        frame: pl.DataFrame,
        locations: SourceLocations,
        is_clean: bool = False,
        has_points: bool = True,
        has_commas: bool = True,
    ) -> LazyChunks:
        """Yields the hashed rows. Columns are named by their positions, and may be left out.

        A reader that has seen the text may know that it `is_clean`, and has no decimal marks,
        or no commas within cells.
        """
        frame = times.as_text(frame)
        width = max(len(self._uncrossed) + len(self._crosses), 1)
        with locations.annotate_errors():
            self._mark_checker.check([frame[str(at)] for at in self._all_numbers], has_commas)
            groups = self._groups(frame)
            counts = np.full(len(locations.numbers), width)
            if groups:
                counts = counts + table_items.counts(groups, *self._with_groups(groups))
                ragged.check_counts(counts)
        ids = self._ids(frame)
        # From here on a column of words or lists is empty, and its groups stand in for it.
        frame = frame.with_columns(pl.lit("").alias(str(position)) for position in groups)
        for part in ragged.row_slices(counts):
            part_groups = {position: group.of_rows(part) for position, group in groups.items()}
            with locations.cut(part).annotate_errors():
                chunk = self._chunk(frame[part], part_groups, locations.cut(part), is_clean)
            if self._integer_columns and (has_points or not is_clean):
                self._check_integers(frame[part], chunk)
            yield chunk if ids is None else chunk._replace(ids=ids[part])

    def _ids(self, frame: pl.DataFrame) -> pl.DataFrame | None:
        found = {str(rank): frame[str(position)] for rank, position in enumerate(self.layout.ids)}
        return pl.DataFrame(found) if found else None

    def _groups(self, frame: pl.DataFrame) -> dict[int, Group]:
        """Returns the features of each column of words or lists."""
        lists = [int(name) for name, dtype in frame.schema.items() if dtype == pl.List]
        positions = [position for position in self._categories if position in lists]
        return {
            position: (table_items.words if position in self._texts else table_items.items)(
                frame[str(position)], self._name(position), self._seeds[position]
            )
            for position in dict.fromkeys([*self._texts, *positions])
        }

    def _with_groups(self, groups: Mapping[int, Group]) -> tuple[list[int], list[tuple[int, ...]]]:
        """Returns which of these columns are features themselves, and the crosses with any."""
        crosses = [cross for cross in self._crosses if groups.keys() & cross]
        for cross in crosses:
            for position in set(cross).intersection(self._numeric):
                raise ValueError(
                    f"Words and lists cannot be crossed with a numeric column, as "
                    f"{self._name(position)!r} is: train with {self._flag('bucket', position)}."
                )
        return [at for at in groups if self.layout.roles[at] != "ignore"], crosses

    def _chunk(
        self,
        frame: pl.DataFrame,
        groups: dict[int, Group],
        locations: SourceLocations,
        is_clean: bool,
    ) -> Chunk:
        label_cells, weights = self._labels_and_weights(frame)
        self._reject_unnamed_data(frame)
        column_terms = self._category_terms(frame, is_clean) if self._categories else {}
        for position in self._numbers:
            column_terms[position] = self._number_term(frame[str(position)], position)
        terms = [column_terms[position] for position in self._uncrossed]
        terms += [
            hashing.cross_features([column_terms[position] for position in cross])
            for cross in self._crosses
        ]

        indices = np.empty((len(terms), len(locations.numbers)), np.int32)
        values = np.ones(indices.shape) if self._numeric else None
        for position, term in enumerate(terms):
            term.indices(self._num_features, out=indices[position])
            if values is not None and term.values is not None:
                values[position] = term.values
        values = None if values is None else values.T
        items = None
        if groups:
            found = self._expand(groups, column_terms)
            terms += [group.term for group in found]
            joined = ragged.join(found, self._num_features)
            items = Items(joined.indices, joined.offsets)
            entries = internal.CSR(*table_entries(indices.T, values, items))
            rows = internal.from_csr(entries, None, weights)
        else:
            rows = SparseRows.from_indices(indices.T, values=values, weights=weights)
        numeric = None
        if self._numeric:
            floats = np.array([column_terms[position].values for position in self._numeric]).T
            numeric = NumericColumns(
                self._spec, floats, indices[self._numeric_first].T.copy(), items
            )
        rows = internal.mark_hashed(rows, self._num_features, numeric)
        return Chunk(rows, locations, terms, labels=label_cells)

    def _expand(self, groups: dict[int, Group], terms: dict[int, HashedFeatures]) -> list[Group]:
        uncrossed, crosses = self._with_groups(groups)
        others = set(itertools.chain(*crosses)) - groups.keys()
        groups = groups | {position: table_items.as_group(terms[position]) for position in others}
        crossed = (ragged.expand_cross(cross, groups) for cross in crosses)
        return [*(groups[position] for position in uncrossed), *crossed]

    def _labels_and_weights(
        self, frame: pl.DataFrame
    ) -> tuple[labels.LabelCells | None, np.ndarray | None]:
        label, weight = (
            None if (position := self.layout.column_with(role)) is None else frame[str(position)]
            for role in ("label", "weight")
        )
        if self.mode is ReadMode.PREDICT:
            if label is not None and not self.layout.has_header:
                labels.check_unused(label, self._features)
            label = weight = None
        return (
            None if label is None else labels.LabelCells.of(label, self._decimal_comma),
            None if weight is None else numbers.required(weight, "weight", self._decimal_comma),
        )

    def _category_terms(self, frame: pl.DataFrame, is_clean: bool) -> dict[int, HashedFeatures]:
        texts = frame if is_clean else cells.categories(frame[list(map(str, self._categories))])
        if self._dates:
            texts = texts.with_columns(pl.col(*map(str, self._dates)).str.strip_suffix(MIDNIGHT))

        def term(position: int, hashes: np.ndarray) -> HashedFeatures:
            def names(rows: np.ndarray) -> pl.Series:
                return f"{self._name(position)}=" + texts[str(position)].gather(rows)

            return HashedFeatures(hashes, None, names, hashes != self._empty_hashes[position])

        hashed = texts.lazy().select(self._hashes).collect(engine="in-memory")
        pairs = zip(self._categories, hashed, strict=True)
        return {position: term(position, hashes.to_numpy()) for position, hashes in pairs}

    def _number_term(self, column: pl.Series, position: int) -> HashedFeatures:
        what, name = f"column {self.layout.display_name(position)!r}", self._name(position)
        remedy = ""
        if self.layout.names[position] in self._inferred:
            remedy = (
                ". The column was taken as numeric for its fractional values: mend the cell or "
                f"leave it empty, or train {self._anew}with {self._flag('category', position)}"
            )
        floats = numbers.optional(column, what, remedy, self._decimal_comma)
        if self.layout.roles[position] == "bucket":
            reject_rows(np.isinf(floats), floats, "has the value {}, which no bucket holds")
            return hashing.bucketize(floats, name, self._seeds[position])
        hashes = np.broadcast_to(self._empty_hashes[position], floats.shape)
        return HashedFeatures(
            hashes, floats, lambda rows: pl.repeat(name, len(rows), eager=True), ~np.isnan(floats)
        )

    def _check_integers(self, frame: pl.DataFrame, chunk: Chunk) -> None:
        """Reports a fraction in a column that began with integers, and so may be a measurement."""
        term_of = dict(zip(self._uncrossed, chunk.terms, strict=False))
        detector = self._fraction_detector
        rows = {
            position: detector.first_fraction(frame[str(position)], term_of[position].hashes)
            for position in self._integer_columns
        }
        if found := [(row, position) for position, row in rows.items() if row is not None]:
            row, position = min(found)
            cell = frame[str(position)].cast(pl.String)[row].strip()[:MAX_QUOTED_CHARACTERS]
            message = (
                f"{chunk.locations.describe(row)} has {cell} in column "
                f"{self.layout.display_name(position)!r}, which was taken as a category since its "
                "first rows had no fractional value. If it is a measurement, "
                f"train {self._anew}with {self._flag('numeric', position)}. "
                f"If not, train with {self._flag('category', position)}."
            )
            if self.mode is ReadMode.LEARN:
                raise ValueError(message)
            # Warns once. The list is replaced, since other threads may be reading it.
            self._integer_columns = [other for other in self._integer_columns if other != position]
            warnings.warn(message, stacklevel=2)

    def _flag(self, role: str, position: int) -> str:
        return inference.flag(role, self.layout.display_name(position))

    def _name(self, position: int) -> str:
        return self.layout.names[position] if self.layout.has_header else f"column {position}"

    def _reject_unnamed_data(self, frame: pl.DataFrame) -> None:
        """Rejects data under an empty header, mostly a row index. A trailing separator is fine."""
        for position in self._uncrossed:
            if not self.layout.names[position]:
                has_data = frame[str(position)].cast(pl.String).str.strip_chars() != ""
                for row in has_data.arg_true():
                    remedy = 'name it, remove it, or train a new model with --ignore "" (ignore="")'
                    raise RowError(
                        row, f"has data in column {position}, which has no header: {remedy}"
                    )
