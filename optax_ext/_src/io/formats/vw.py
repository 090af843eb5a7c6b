"""Vowpal Wabbit's text format: `label weight base 'tag |namespace:scale name:value ... |...`."""

import warnings
from typing import NamedTuple

import numpy as np
import polars as pl

from optax_ext._src.io.byte_scan import BytePositions
from optax_ext._src.io.chunks import Chunk, LazyChunks, SourceLocations
from optax_ext._src.io.features import hashing, numbers, ragged
from optax_ext._src.io.features.column_roles import format_names
from optax_ext._src.io.features.hashing import HashedFeatures
from optax_ext._src.io.features.labels import LabelCells
from optax_ext._src.io.features.ragged import Group
from optax_ext._src.io.features.schema import ReadMode
from optax_ext._src.io.features.spec import Features, named, namespace_crosses
from optax_ext._src.io.formats import tokens
from optax_ext._src.scoring.hashes import NAMESPACE_SEED
from optax_ext._src.scoring.spelling import STARTS_AS_A_NUMBER
from optax_ext._src.sparse import internal
from optax_ext._src.sparse.rows import RowError, reject_rows


class _Prefixes(NamedTuple):
    """What stands before each line's first bar."""

    labels: pl.Series | None  # Null in a row that has none.
    weights: np.ndarray | None
    base_margins: np.ndarray  # Even if all are 0, so that every block runs the same machine code.
    tags: pl.Series

    def of_rows(self, part: slice) -> "_Prefixes":
        return _Prefixes._make(None if field is None else field[part] for field in self)


def chunks(
    block: bytes, source: str, first_line: int, mode: ReadMode, features: Features
) -> LazyChunks:
    lines, locations = tokens.lines_of(pl.Series([block]).cast(pl.String), source, first_line)
    if not len(lines):
        return
    with locations.annotate_errors():
        before, after = lines.str.splitn("|", 2).struct.unnest()
        for row in after.is_null().arg_true():
            raise RowError(row, "has no |, which stands before the features")
        prefixes = _parse_prefixes(before, mode)
        after = after.str.replace_all("\t", " ", literal=True) if b"\t" in block else after
        if _has_a_touching_bar(block):
            after = after.str.replace_all("|", " |", literal=True)
        all_features, namespaces, sizes = _parse_features(after, has_values=b":" in block)

        def are_in(*names: object) -> np.ndarray:
            return np.repeat(namespaces.is_in(list(map(str, names))).to_numpy(), sizes)

        uncrossed = (
            all_features.only(~are_in(*features.ignore)) if features.ignore else all_features
        )
        crosses = namespace_crosses(features)
        groups = {name: all_features.only(are_in(name)) for cross in crosses for name in cross}
        counts = np.diff(uncrossed.offsets) + sum(
            ragged.cross_sizes(cross, groups) for cross in crosses
        )
        ragged.check_counts(counts)
    if first_line == 1 and mode in (ReadMode.READ, ReadMode.LEARN):
        _warn_of_unseen(features, namespaces, source, len(lines))
    for part in ragged.row_slices(counts):
        part_groups = {name: group.of_rows(part) for name, group in groups.items()}
        found = [
            uncrossed.of_rows(part),
            *(ragged.expand_cross(cross, part_groups) for cross in crosses),
        ]
        yield _chunk(found, prefixes.of_rows(part), locations.cut(part), features.num_features)


def _has_a_touching_bar(block: bytes) -> bool:
    before = BytePositions(block, ord("|")).positions() - 1
    return bool((np.frombuffer(block, np.uint8)[before] != ord(" ")).any())


def _parse_prefixes(prefixes: pl.Series, mode: ReadMode) -> _Prefixes:
    # Vowpal Wabbit drops what stands before a tab, where a reader would take it for the label.
    for row in prefixes.str.contains(r"\t\s*\S").arg_true():
        raise RowError(row, "has a tab between the words before the first |: use spaces")
    # The last word is the tag if it starts with a quote or touches the bar.
    tag = r"(?:^| )(?:'(\S*)\s*|(\S+))$"
    quoted, touching = prefixes.str.extract_groups(tag).struct.unnest()
    fields = prefixes.str.replace(tag, "").str.extract_all(r"\S+")
    for row in (fields.list.len() > 3).arg_true():
        raise RowError(row, "has more than a label, a weight, a base and a tag before the first |")
    label, weight, base = (fields.list.get(position, null_on_oob=True) for position in range(3))

    def optional(column: pl.Series, what: str, default: int) -> np.ndarray:
        if column.null_count() == len(column):
            return np.full(len(column), default, float)
        return numbers.required(column.fill_null(str(default)), what)

    labels = weights = None
    if mode.needs_label or (mode is ReadMode.READ and label.null_count() < len(label)):
        tokens.check_single_labels(label)
        labels, weights = label, optional(weight, "weight", 1)
    return _Prefixes(labels, weights, optional(base, "base margin", 0), quoted.fill_null(touching))


def _parse_features(bodies: pl.Series, has_values: bool) -> tuple[Group, pl.Series, np.ndarray]:
    """Returns every feature, and the name and size of each namespace that is opened."""
    all_tokens, offsets = tokens.split("|" + bodies)
    opens = all_tokens.str.starts_with("|")
    starts = opens.arg_true().to_numpy().astype(np.int64)
    sizes = np.diff(starts, append=len(all_tokens)) - 1
    values = None
    if has_values:
        all_tokens, values = _parse_values(all_tokens, offsets)
        with np.errstate(over="ignore", invalid="ignore"):  # Refused later, with the line.
            values = np.delete(values, starts) * np.repeat(values[starts], sizes)
    namespaces = all_tokens.gather(starts).str.slice(1)
    names, offsets = tokens.drop(all_tokens, offsets, opens)
    if has_values:
        names = _number_anonymous_features(names, sizes)

    frame = pl.DataFrame({"name": names, "number": tokens.fold_indices(names)})
    hashes = frame.select(pl.col("number").fill_null(hashing.xxh3(pl.col("name"))))["number"]
    shifts = hashing.hashes_of(namespaces, NAMESPACE_SEED) * (namespaces != "").to_numpy()

    def feature_names(position: np.ndarray) -> pl.Series:
        spaces = namespaces.gather(sizes.cumsum().searchsorted(position, "right"))
        return (spaces + "^").replace("^", "") + names.gather(position)

    term = HashedFeatures(hashes.to_numpy() + np.repeat(shifts, sizes), values, feature_names)
    return Group(term, offsets), namespaces, sizes


def _parse_values(all_tokens: pl.Series, offsets: np.ndarray) -> tuple[pl.Series, np.ndarray]:
    names, texts = all_tokens.str.splitn(":", 2).struct.unnest()
    values = texts.cast(pl.Float64, strict=False)
    is_text = values.is_null() & texts.is_not_null()
    if is_text.any():
        # Vowpal Wabbit would read the 12 of `12:30` as the value, and drop the rest.
        is_malformed = texts.str.contains(STARTS_AS_A_NUMBER) | all_tokens.str.starts_with("|")
        reason = "whose value is not a number such as -1234.5. Write a category as name=text"
        tokens.reject(is_text & is_malformed, all_tokens, offsets, reason)
        names = all_tokens.zip_with(is_text, names)  # `city:Rio` is one feature, with the value 1.
    floats = values.fill_null(1).to_numpy()
    reject_rows(~np.isfinite(floats), floats, "has the value {}, which is not finite", offsets)
    return names, floats


def _number_anonymous_features(names: pl.Series, sizes: np.ndarray) -> pl.Series:
    """Returns names in which `:0.5 :0.25` are features 0 and 1 of their namespace."""
    anonymous = (names == "").arg_true().to_numpy()
    if not len(anonymous):
        return names
    namespace = sizes.cumsum().searchsorted(anonymous, "right")
    ranks = np.arange(len(anonymous)) - namespace.searchsorted(namespace)
    return names.scatter(anonymous, pl.Series(ranks).cast(pl.String))


def _chunk(
    groups: list[Group], prefixes: _Prefixes, locations: SourceLocations, num_features: int
) -> Chunk:
    labels, weights, base_margins, tags = prefixes
    with locations.annotate_errors():
        rows = internal.from_csr(ragged.join(groups, num_features), None, weights, base_margins)
    return Chunk(
        internal.mark_hashed(rows, num_features),
        locations,
        terms=[group.term for group in groups],
        ids=tags.to_frame("tag"),
        labels=None if labels is None else LabelCells.of_some_rows(labels),
    )


def _warn_of_unseen(features: Features, namespaces: pl.Series, source: str, lines: int) -> None:
    """Vowpal Wabbit's flags name a namespace by its first letter, which would do nothing here."""
    if wanted := {str(name) for _, name in named(features)}:
        seen = namespaces.unique().sort().to_list()
        if unseen := sorted(wanted.difference(seen)):
            warnings.warn(
                f"The first {lines:,} rows of {source} have no namespace {format_names(unseen)}. "
                f"They have {format_names(seen)}.",
                stacklevel=2,
            )
