"""A stream's loss, AUC and label statistics, in memory that does not grow with it."""

from typing import Any, NamedTuple

import numpy as np

from optax_ext._src.sparse import internal
from optax_ext._src.sparse.learner import LinearLearner
from optax_ext._src.sparse.losses import Loss, positive_rate
from optax_ext._src.sparse.moments import Moments

# Margins that share a sign, an exponent and 11 bits count as tied. They differ by under 0.05%.
_BIN_BITS = 20
_PAGE_BITS = 11
# Of von Neumann's ratio (1941), halved so that it is 1 for a random order. Below this, the last
# label leaves under a fifth of the error that the mean does.
_MAX_SORTED_RATIO = 0.1
_MIN_MONOTONE_CHANGES = 10  # So many all go one way by chance in about 2 of 11! orders.


class Evaluation(NamedTuple):
    """How well a model predicted some rows. With `num_models`, `loss` and `auc` are arrays.

    Attributes:
        rows: How many there were.
        loss: The mean, weighted by the row weights. None if they are all 0.
        auc: The area under the ROC curve, weighted likewise. None unless the loss is logistic or
            hinge and both classes occur.
    """

    rows: int
    loss: Any
    auc: Any


def _bin_indices(margins: np.ndarray) -> np.ndarray:
    """Returns each margin's bin. Bins are in the order of the margins."""
    bits = (margins.astype(np.float32) + np.float32(0)).view(np.int32)  # −0 becomes 0.
    return (bits ^ (bits >> 31 | -(2**31))).view(np.uint32) >> (32 - _BIN_BITS)


class StreamingMetrics:
    def __init__(self, learner: LinearLearner, with_auc: bool = True) -> None:
        self._loss = internal.loss(learner)
        self._is_sweep = learner.num_models is not None
        models = learner.num_models or 1
        self.rows = 0
        self._total_loss = np.zeros(models)
        self._total_weight = 0.0
        self.labels = LabelSummary(self._loss)
        num_histograms = models if with_auc and self._loss.binary else 0
        # A page holds the bins of one sign and exponent. Only the few that occur are kept.
        self._pages = np.zeros(0, np.int64)
        self._histograms = np.zeros((num_histograms, 0, 2**_PAGE_BITS, 2))

    def add(self, margins: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> None:
        """Counts margins of shape `(rows, num_models)`. A NaN makes its model's metrics NaN."""
        weights = np.ones(len(y)) if weights is None else weights.astype(float)
        self.rows += len(y)
        self.labels.add(y, weights)
        self._total_weight += float(weights.sum())
        with np.errstate(over="ignore", invalid="ignore"):
            losses = self._loss.value(margins.astype(float), y[:, None])
            # Not `@`, after which BLAS threads would spin on the cores that read and learn.
            self._total_loss += np.einsum("r,rm->m", weights, losses)
        if len(self._histograms):
            bins = _bin_indices(np.ascontiguousarray(margins.T))
            pages = bins >> _PAGE_BITS
            cells = self._starts(pages)[pages] + 2 * (bins & 2**_PAGE_BITS - 1)
            positive = weights * positive_rate(y)  # A rate is that share of a positive row.
            for histogram, model_cells in zip(self._histograms, cells, strict=True):
                np.add.at(histogram.reshape(-1), model_cells, weights - positive)
                np.add.at(histogram.reshape(-1), model_cells + 1, positive)

    def _starts(self, needed: np.ndarray) -> np.ndarray:
        """Adds the needed pages, and returns where each page starts in a model's histogram."""
        counts = np.bincount(needed.ravel(), minlength=2 ** (_BIN_BITS - _PAGE_BITS))
        if len(new := np.setdiff1d(np.flatnonzero(counts), self._pages)):
            positions = self._pages.searchsorted(new)
            self._pages = np.insert(self._pages, positions, new)
            self._histograms = np.ascontiguousarray(
                np.insert(self._histograms, positions, 0, axis=1)
            )
        return self._pages.searchsorted(np.arange(len(counts))) * 2 ** (_PAGE_BITS + 1)

    def ranking_losses(self) -> np.ndarray:
        """Returns each model's mean loss, or infinity where that is undefined."""
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(self._total_loss / self._total_weight, nan=np.inf)

    def _aucs(self) -> np.ndarray | None:
        """Returns each model's Mann-Whitney statistic, in which a tie counts half."""
        if not len(self._histograms) or not self._histograms[0].any(axis=(0, 1)).all():
            return None
        areas = [
            (positive * (negative.cumsum() - negative / 2)).sum() / positive.sum() / negative.sum()
            for negative, positive in (histogram.reshape(-1, 2).T for histogram in self._histograms)
        ]
        return np.where(np.isnan(self._total_loss), np.nan, areas)

    def evaluation(self) -> Evaluation:
        losses = self._total_loss / self._total_weight if self._total_weight else None
        scores = (losses, self._aucs())
        return Evaluation(
            self.rows, *(s if s is None or self._is_sweep else s.item() for s in scores)
        )


class LabelSummary:
    """The weighted mean and deviation of the labels, with two classes taken as 0 and 1."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self._moments = Moments.zeros(1)

    def add(self, y: np.ndarray, weights: np.ndarray) -> None:
        y = (positive_rate(y) if self._loss.binary else y).astype(float)
        self._moments = self._moments.add(y[:, None], weights, centred=True)

    def mean_and_deviation(self) -> tuple[float, float]:
        mean, deviation = self._moments.centre_and_scale(centred=True)
        return mean[0], deviation[0]

    def constant_loss(self, training: "LabelSummary") -> float | None:
        """Returns the mean loss, on these labels, of the best constant margin for `training`."""
        loss = self._loss
        if callable(loss.given) or not (self._moments.weight[0] and training._moments.weight[0]):
            return None
        best, _ = training.mean_and_deviation()
        mean, deviation = self.mean_and_deviation()
        with np.errstate(divide="ignore", invalid="ignore"):  # With one class, or no event.
            match loss.given:
                case "squared":
                    return float(((mean - best) ** 2 + deviation**2) / 2)
                case "poisson":
                    return float(best - (mean and mean * np.log(best)))
                case "hinge":
                    margin = np.sign(best - 0.5)
                case _:
                    margin = np.log(best) - np.log1p(-best)
        frequencies = np.array([1 - mean, mean])
        losses = loss.value(np.asarray(margin), np.array([0.0, 1.0]))
        return float(frequencies[frequencies > 0] @ losses[frequencies > 0])


class LabelOrder:
    """Detects labels that are sorted, or nearly, so that the last one predicts the next."""

    def __init__(self, loss: Loss) -> None:
        self._summary = LabelSummary(loss)
        self._last: np.ndarray = np.zeros(0)
        self._num_rows = 0
        self._num_increases = self._num_decreases = 0
        self._squared_steps = 0.0
        self._is_binary = loss.binary

    def add(self, y: np.ndarray) -> None:
        self._summary.add(y, np.ones(len(y)))
        labels = np.concatenate([self._last, positive_rate(y) if self._is_binary else y])
        steps = np.diff(labels)
        self._last = labels[-1:]
        self._num_rows += len(y)
        self._num_increases += int((steps > 0).sum())
        self._num_decreases += int((steps < 0).sum())
        self._squared_steps += np.square(steps).sum()

    @property
    def is_sorted(self) -> bool:
        variance = self._summary.mean_and_deviation()[1] ** 2
        # In a heavy tail one step can be most of the variance, so the ratio alone would miss it.
        is_monotone = (
            0 in (self._num_increases, self._num_decreases)
            and self._num_increases + self._num_decreases >= _MIN_MONOTONE_CHANGES
        )
        return bool(
            is_monotone or self._squared_steps < _MAX_SORTED_RATIO * 2 * self._num_rows * variance
        )
