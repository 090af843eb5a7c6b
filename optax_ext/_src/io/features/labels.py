"""Labels as people write them: numbers, rates, or any two classes."""

from typing import NamedTuple

import numpy as np
import polars as pl

from optax_ext._src.io.features import cells, numbers
from optax_ext._src.io.features.column_roles import format_names
from optax_ext._src.io.features.spec import Features
from optax_ext._src.scoring import spelling
from optax_ext._src.sparse.rows import RowError

Key = float | str  # Two labels are of one class if their keys are equal.
_YES_AND_NO = {"yes": 1.0, "no": 0.0}
# The positive class first. Among numbers that is the larger, as in scikit-learn.
_WORD_PAIRS = (("yes", "no"), ("y", "n"), ("t", "f"))
_NUMBER_PAIR = ("2", "1")
_UNKNOWN = {*spelling.MISSING_MARKERS, "?"} - {"none"}  # That may be a class.
_MAX_LISTED_CLASSES = 5
_FLAG = "--positive (positive=)"


class LabelCells(NamedTuple):
    """The labels of a chunk, as a thread has parsed them."""

    cells: pl.Series
    numbers: np.ndarray  # NaN for text and for a missing cell.
    is_text: np.ndarray
    is_absent: np.ndarray | None = None  # Which rows have none, where the format allows that.

    @classmethod
    def of(cls, column: pl.Series, decimal_comma: bool = False) -> "LabelCells":
        return cls(column, *numbers.parse(column, decimal_comma))

    @classmethod
    def of_some_rows(cls, column: pl.Series) -> "LabelCells":
        """Takes a null as a row without a label."""
        is_absent = column.is_null().to_numpy() if column.has_nulls() else None
        return cls.of(column)._replace(is_absent=is_absent)

    def take(self, rows: slice | np.ndarray) -> "LabelCells":
        return LabelCells._make(None if field is None else field[rows] for field in self)

    def distinct(self) -> tuple[list[str], np.ndarray]:
        """Returns each spelling in the order of its first row, and which one each row has."""
        texts = self.cells.cast(pl.String).fill_null("")
        distinct = texts.unique(maintain_order=True)
        codes = texts.cast(pl.Enum(distinct)).to_physical().to_numpy()
        return [text.strip() for text in distinct], codes


def key_of(label: str) -> Key:
    """Returns the label's number or its word, which is empty if it is missing."""
    word = spelling.canonical(label)
    if word in _UNKNOWN:
        return ""
    try:
        number = spelling.number(word)
    except ValueError:
        return _YES_AND_NO.get(word, word)
    return word if np.isnan(number) else number


def is_label(text: str, features: Features) -> bool:
    """Returns whether this text is a number or a class that needs no flag, or one that is named."""
    classes = [features.positive, features.negative, *(word for p in _WORD_PAIRS for word in p)]
    key = key_of(text)
    return (
        isinstance(key, float)
        or key == ""
        or key in [key_of(str(name)) for name in classes if name]
    )


def check_unused(column: pl.Series, features: Features) -> None:
    """Rejects text in a label that is known by position alone, since the columns have shifted."""
    if features.positive is not None and features.negative is None:
        return  # Any text could be the other class.
    _, is_text = numbers.parse(column, decimal_comma=True)
    if is_text.any():
        texts = column.cast(pl.String)
        words = texts.filter(is_text).unique()
        known = [word for word in words if is_label(word, features)]
        is_text = is_text & ~texts.is_in(known).fill_null(False).to_numpy()
        numbers.reject_text(column, is_text, "its label")


class LabelCoder:
    """Turns the labels of one stream into numbers. It takes the chunks in order.

    Attributes:
        positive: The class that becomes 1, or None if the labels are numbers already.
        negative: The class that becomes 0, once it is known.
    """

    def __init__(self, features: Features, is_binary: bool | None, infers: bool) -> None:
        """`is_binary` describes the loss, if there is one. `infers` recognises the usual pairs."""
        self.positive = None if features.positive is None else str(features.positive)
        self.negative = None if features.negative is None else str(features.negative)
        self._is_binary = is_binary
        self._infers = infers and self.positive is None and is_binary is not False
        self._seen: dict[Key, str] = {}  # Some classes of earlier chunks, for a message.

    def encode(self, labels: LabelCells) -> np.ndarray:
        """Returns the labels' numbers. An absent one is 1, which every loss takes."""
        if labels.is_absent is not None:
            y, present = np.ones(len(labels.cells)), np.flatnonzero(~labels.is_absent)
            try:
                y[present] = self.encode(labels.take(present)._replace(is_absent=None))
            except RowError as error:
                raise RowError(int(present[error.row]), error.fault) from None
            return y
        if self._infers and len(labels.cells):
            self._infers = False
            self._infer(labels)
        return self._as_numbers(labels) if self.positive is None else self._as_classes(labels)

    def _infer(self, labels: LabelCells) -> None:
        first_words = map(spelling.canonical, labels.cells.head(1).cast(pl.String).drop_nulls())
        for word in first_words:
            for pair in _WORD_PAIRS:
                if word in pair:
                    self.positive, self.negative = pair
        found = set(np.unique(labels.numbers).tolist())
        if self._is_binary and found in ({2}, {1, 2}):
            self.positive, self.negative = _NUMBER_PAIR

    def _as_numbers(self, labels: LabelCells) -> np.ndarray:
        y, is_text = labels.numbers, labels.is_text
        if is_text.any():
            texts, codes = labels.distinct()
            known = np.array([_YES_AND_NO.get(text.casefold(), np.nan) for text in texts])[codes]
            y, is_text = np.where(is_text, known, y), is_text & np.isnan(known)
        if self._is_binary:
            is_class = is_text | (np.isfinite(y) & (y != -1) & ((y < 0) | (y > 1)))
            if is_class.any():
                raise self._unknown_class(labels, int(is_class.argmax()))
        remedy = f". If it is a class, name the positive one with {_FLAG}"
        numbers.reject_text(labels.cells, is_text, "its label", remedy)
        numbers.reject_missing(np.isnan(y), "label")
        if self._is_binary and len(y):
            for label in (float(y.min()), float(y.max())):
                if len(self._seen) < _MAX_LISTED_CLASSES:
                    self._seen.setdefault(label, f"{label:g}")
        return y

    def _as_classes(self, labels: LabelCells) -> np.ndarray:
        texts, codes = labels.distinct()
        y = []
        for code, text in enumerate(texts):
            key = key_of(text)
            if key == "":
                numbers.reject_missing(codes == code, "label")
            is_positive = key == key_of(str(self.positive))
            if not is_positive and self.negative is None:
                self.negative = text
            if not is_positive and key != key_of(str(self.negative)):
                raise self._unknown_class(labels, int((codes == code).argmax()))
            self._seen.setdefault(key, text)
            y.append(is_positive)
        return np.array(y, float)[codes]

    def _unknown_class(self, labels: LabelCells, row: int) -> RowError:
        classes = dict(self._seen)
        for text in labels.distinct()[0]:
            if len(classes) < _MAX_LISTED_CLASSES and (key := key_of(text)) != "":
                classes.setdefault(key, text)
        names = format_names(list(classes.values()))
        number = labels.numbers[row]
        shown = cells.quoted(labels.cells, row) if np.isnan(number) else f"{number:g}"
        start = f"has the label {shown}"
        if len(classes) > 2:
            fault = f"{start}, and there are more than two classes, among them {names}"
            if all(isinstance(key, float) for key in classes):
                fault += ". To predict the number itself, give --loss squared (loss=)"
            return RowError(row, fault)
        if self.positive is None:
            return RowError(
                row, f"{start}. Name the positive class, of {names}, with {_FLAG} for a new model"
            )
        return RowError(
            row,
            f"{start}, but the positive class is {self.positive!r} and the other is "
            f"{self.negative!r}. A new model takes its positive class from {_FLAG}",
        )
