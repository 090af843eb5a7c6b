"""A row, given as a dict, as hashed features."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest as xxh3

from optax_ext._src.scoring import hashes, spelling, words
from optax_ext._src.scoring.hashes import Feature
from optax_ext._src.scoring.spelling import LIST_TYPES

Row = Mapping[Any, Any]
_MAX_CACHED_LAYOUTS = 64
# What a line in Vowpal Wabbit's format can hold.
_is_name = re.compile(r"[^ \t\n:|]+").fullmatch
_is_number = re.compile(
    r"(?i)[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf|infinity)"
).fullmatch
_is_text_value = re.compile(rf"(?!{spelling.STARTS_AS_A_NUMBER})[^ \t\n|]*").fullmatch


def _cell_text(value: Any) -> str:
    if type(value) is str:
        return spelling.category_text(value)
    if type(value) is int:
        return str(value)
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]").item()
    if spelling.is_missing(value):
        return ""
    if not spelling.has_text(type(value)):
        raise ValueError("it is not text, a number, a time or a list of those")
    return spelling.category_text(str(value))


class _Column(NamedTuple):
    """An entry of an export's `columns`."""

    key: str
    name: str
    seed: int
    role: str
    is_required: bool
    is_dates: bool = False
    mean: float = 0.0
    deviation: float = 1.0

    def categories(self, value: Any) -> list[Feature]:
        if isinstance(value, LIST_TYPES):
            return [
                (xxh3(text.encode(), self.seed), 1.0) for text in map(_cell_text, value) if text
            ]
        text = _cell_text(value)
        text = text.removesuffix(spelling.MIDNIGHT) if self.is_dates else text
        return [(xxh3(text.encode(), self.seed), 1.0)] if text else []

    def words(self, value: Any) -> list[Feature]:
        items = value if isinstance(value, LIST_TYPES) else [value]
        text = " ".join(item if isinstance(item, str) else _cell_text(item) for item in items)
        return [(xxh3(word.encode(), self.seed), 1.0) for word in words.words(text)]

    def numeric(self, value: Any) -> list[Feature]:
        if math.isnan(number := _number(value)):
            return []
        z_score = (number - self.mean) / self.deviation if self.deviation else 0.0
        return [(xxh3(b"", self.seed), z_score)]

    def bucket(self, value: Any) -> list[Feature]:
        if math.isnan(number := _number(value)):
            return []
        return [(xxh3(hashes.bucket_text(number).encode(), self.seed), 1.0)]

    def hasher(self) -> Callable[[Any], list[Feature]]:
        others = {"text": self.words, "numeric": self.numeric, "bucket": self.bucket}
        return others.get(self.role, self.categories)


def _number(value: Any) -> float:
    try:
        number = value if type(value) is float else spelling.number(value)
    except (ValueError, OverflowError):
        raise ValueError("it is not a number, or its comma could mark thousands") from None
    if math.isinf(number):
        raise ValueError("it is not finite")
    return number


def _bad_value(key: Any, value: Any, error: ValueError) -> ValueError:
    shown = repr(value)[: spelling.MAX_QUOTED_CHARACTERS]
    return ValueError(f"The row has {shown} under {key!r}, but {error}.")


class TableRows:
    """Hashes dicts from a column's name, or its position, to its cell."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._crosses = settings["crosses"]
        columns = (
            _Column(seed=xxh3(column["name"].encode()), **column) for column in settings["columns"]
        )
        self._columns = {column.key: column for column in columns}
        self._layout = functools.lru_cache(_MAX_CACHED_LAYOUTS)(self._find_columns)

    def _find_columns(
        self, keys: tuple[Any, ...]
    ) -> list[tuple[Any, str, bool, Callable[..., Any]]]:
        """Returns the key, name, use outside crosses and hasher of each of the model's columns."""
        found: dict[str, Any] = {}
        for key in keys:
            name = spelling.canonical(str(key))
            if name in self._columns and found.setdefault(name, key) is not key:
                raise ValueError(
                    f"The row has both {found[name]!r} and {key!r}, which are one column."
                )
        missing = [
            key for key, col in self._columns.items() if col.is_required and key not in found
        ]
        if missing:
            raise ValueError(
                f"The row lacks columns that the model was trained on: {missing}. Give None for a "
                "missing value."
            )
        columns = ((key, self._columns[name]) for name, key in found.items())
        return [(key, col.name, col.role != "ignore", col.hasher()) for key, col in columns]

    def features(self, row: Row) -> list[Feature]:
        found: list[Feature] = []
        groups = {}
        for key, name, is_used, hasher in self._layout(tuple(row)):
            try:
                groups[name] = group = hasher(row[key])
            except ValueError as error:
                raise _bad_value(key, row[key], error) from None
            if is_used:
                found += group
        for names in self._crosses:
            found += hashes.cross(names, groups)
        return found


def _value(key: Any, value: Any) -> float:
    try:
        if math.isnan(number := _number(value)):
            raise ValueError("it is not a number")
    except ValueError as error:
        raise _bad_value(key, value, error) from None
    return number


def _is_digits(name: str) -> bool:
    return name.isascii() and name.isdigit()


class LibsvmRows:
    """Hashes dicts from an index to its value."""

    def features(self, row: Row) -> list[Feature]:
        for key in row:
            if not _is_digits(str(key)):
                raise ValueError(f"The model takes LIBSVM's indices from 0, got the key {key!r}.")
        return [(int(key), _value(key, value)) for key, value in row.items()]


class VwRows:
    """Hashes dicts from a namespace to a list of its features' names, or a dict of their values."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._crosses = settings["crosses"]
        self._ignored = set(settings["ignore"])

    def features(self, row: Row) -> list[Feature]:
        groups = {str(space): self._namespace(str(space), given) for space, given in row.items()}
        found = [each for space in groups if space not in self._ignored for each in groups[space]]
        for names in self._crosses:
            found += hashes.cross(names, {name: groups.get(name, []) for name in names})
        return found

    @staticmethod
    def _namespace(space: str, given: Any) -> list[Feature]:
        if not isinstance(given, (Mapping, *LIST_TYPES)):
            raise _bad_value(
                space, given, ValueError("a namespace takes a dict or a list of names")
            )
        pairs: Iterable[Any] = (
            given.items() if isinstance(given, Mapping) else ((n, 1) for n in given)
        )
        shift = xxh3(space.encode(), hashes.NAMESPACE_SEED) if space else 0
        found = []
        for key, value in pairs:
            name = str(key)
            if key is None or not _is_name(name):
                raise _bad_value(space, key, ValueError("a name is one word, without : or |"))
            if isinstance(value, str) and not _is_number(value):
                if not _is_text_value(value):
                    raise _bad_value(key, value, ValueError("it is neither a number nor one word"))
                name, value = f"{name}:{value}", 1
            own = int(name) % hashes.MAX_TABLE_SIZE if _is_digits(name) else xxh3(name.encode())
            found.append((own + shift, _value(key, value)))
        return found
