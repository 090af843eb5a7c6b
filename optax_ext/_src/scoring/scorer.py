"""Predictions from an exported model."""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, overload

import numpy as np

from optax_ext._src.scoring import export_format, rows
from optax_ext._src.scoring.rows import Row


class Scorer:
    """Scores rows with a file from `optax-ext export`. It imports neither JAX nor Polars.

    It is thread-safe. A row is a dict, and a value that cannot be scored raises `ValueError`.

    - For a table, it maps each column's name, or without a header its position, to a cell: text, a
      number, a time, a list or None. Other keys are left out.
    - For LIBSVM's format, it maps indices to values.
    - For Vowpal Wabbit's, it maps each namespace to a list of names or a dict of their values.

    Attributes:
        loss: The name of the model's loss.
        positive: The class whose probability is predicted, if the labels were mapped. Else None.
        negative: The other class.

    Example:
        >>> import polars as pl, tempfile
        >>> log = pl.DataFrame({"label": ["yes", "no"] * 50, "site": ["a", "b"] * 50})
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     size = ox.io.export(ox.io.train(log, ox.ftrl(1.0)), f"{folder}/clicks.export")
        ...     scorer = ox.scoring.Scorer(f"{folder}/clicks.export")
        >>> scorer.positive, round(scorer.predict({"site": "a"}))
        ('yes', 1)
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        tensors, settings = export_format.read(path)
        self.loss: str = settings["loss"]
        self.positive: str | None = settings["positive"]
        self.negative: str | None = settings["negative"]
        self._mask = 2 ** settings["bits"] - 1
        self._intercept = settings["intercept"]
        # With a last index above all, so that every search ends on an entry.
        self._indices = np.append(tensors["indices"], np.int32(self._mask + 1))
        self._weights = np.append(tensors["weights"], 0)
        match settings["kind"]:
            case "table":
                self._features = rows.TableRows(settings).features
            case "vw":
                self._features = rows.VwRows(settings).features
            case _:
                self._features = rows.LibsvmRows().features

    @overload
    def predict(self, rows: Row, *, margins: bool = False, base_margins: float = 0.0) -> float: ...

    @overload
    def predict(
        self, rows: Iterable[Row], *, margins: bool = False, base_margins: Any = 0.0
    ) -> np.ndarray: ...

    def predict(self, rows: Any, *, margins: bool = False, base_margins: Any = 0.0) -> Any:
        """Returns what `ox.io.predict` does: a float for one dict, and an array for several.

        Args:
            rows: A dict, or any iterable of them.
            margins: Gives the margins, and not probabilities or mean counts.
            base_margins: Added to the margins, as the third field of a Vowpal Wabbit line is.
        """
        if isinstance(rows, Mapping):
            return self._predict_one(rows, margins, base_margins)
        batch = list(rows)
        found = np.empty(len(batch))
        for position, base in enumerate(np.broadcast_to(base_margins, len(batch)).tolist()):
            try:
                found[position] = self._predict_one(batch[position], margins, base)
            except ValueError as error:
                raise ValueError(f"Row {position} of the batch: {error}") from None
        return found

    def _predict_one(self, row: Row, margins: bool, base_margin: float) -> float:
        if not isinstance(row, Mapping):
            raise ValueError(f"A row is a dict, got {type(row).__name__}.")
        features = self._features(row)
        mask = self._mask
        indices = np.array([hashed & mask for hashed, _ in features], np.int32)
        positions = self._indices.searchsorted(indices)
        weights = (self._weights[positions] * (self._indices[positions] == indices)).tolist()
        terms = [weight * value for weight, (_, value) in zip(weights, features, strict=True)]
        margin = sum(terms) + self._intercept + base_margin
        if not math.isfinite(margin):
            raise ValueError("The row's margin is not finite: a value is too large.")
        if margins or self.loss not in ("logistic", "poisson"):
            return margin
        try:
            return math.exp(margin) if self.loss == "poisson" else 1 / (1 + math.exp(-margin))
        except OverflowError:
            return math.inf if self.loss == "poisson" else 0.0
