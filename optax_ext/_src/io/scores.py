"""The mean loss and the AUC of a stream, in memory that does not grow with it."""

import numpy as np

from optax_ext._src.sparse.losses import Loss

# Margins that share a sign, an exponent and 11 bits count as tied. They differ by under 0.05%.
_BIN_BITS = 20


def _bins(margins: np.ndarray) -> np.ndarray:
    """Bins in the order of the margins."""
    bits = (margins.astype(np.float32) + np.float32(0)).view(np.uint32)  # −0 becomes 0.
    return np.where(bits >> 31, ~bits, bits | 1 << 31) >> (32 - _BIN_BITS)


class Scores:
    """Both are weighted by the row weights, and have one value for each model."""

    def __init__(self, loss: Loss, num_models: int) -> None:
        self._loss, self._total_loss, self._total_weight = loss, np.zeros(num_models), 0.0
        self._histograms = np.zeros((num_models if loss.binary else 0, 2, 2**_BIN_BITS))

    def add(self, margins: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> None:
        """`margins` has shape `(rows, num_models)`."""
        weights = np.ones(len(y)) if weights is None else weights
        self._total_weight += float(weights.sum())
        self._total_loss += weights @ self._loss.value(margins.astype(float), y[:, None])
        for model, histogram in enumerate(self._histograms):
            cells = _bins(margins[:, model]) + (y > 0) * 2**_BIN_BITS
            np.add.at(histogram.reshape(-1), cells, weights)

    def loss(self) -> np.ndarray | None:
        return self._total_loss / self._total_weight if self._total_weight else None

    def auc(self) -> np.ndarray | None:
        """None unless the loss is binary and both classes were seen."""
        if not len(self._histograms) or not self._histograms[0].any(axis=1).all():
            return None
        return np.array(
            [
                positive @ (negative.cumsum() - negative / 2) / (positive.sum() * negative.sum())
                for negative, positive in self._histograms
            ]
        )
