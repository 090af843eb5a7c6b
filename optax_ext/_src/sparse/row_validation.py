"""What makes a row unusable: an error for concrete rows, a mask inside a trace."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ext._src.sparse.blocks import Block, rows_of_entries
from optax_ext._src.sparse.losses import Loss
from optax_ext._src.sparse.rows import Bounds, SparseRows, reject_rows


def _max_magnitude(dtype: Any) -> float:
    """Returns the largest number whose square is finite, since methods square their gradients."""
    return math.sqrt(float(jnp.finfo(dtype).max))


def _reject_large(what: str, array: np.ndarray, dtype: Any, offsets: Any = None) -> None:
    max_magnitude = np.float64(_max_magnitude(dtype))
    if not -max_magnitude <= array.min(initial=0) <= array.max(initial=0) <= max_magnitude:
        fault = f"has the {what} {{}}, whose square is not finite in {jnp.dtype(dtype)}: rescale it"
        reject_rows(~(np.abs(array) <= max_magnitude), array, fault, offsets)


def check_features(rows: SparseRows, bounds: Bounds | None, num_features: int, dtype: Any) -> None:
    indices, offsets = rows._indices, rows._offsets
    bounds = bounds or Bounds.of(indices, rows._values)
    if bounds.index >= num_features:
        fault = (
            f"has the index {{}}, but num_features is {num_features}: raise num_features, or fold "
            "the indices with %"
        )
        reject_rows(indices >= num_features, indices, fault, offsets)
    if not bounds.value <= _max_magnitude(dtype):
        _reject_large("value", rows._values, dtype, offsets)
    if rows.base_margins is not None:
        _reject_large("base margin", rows.base_margins, dtype)


def check_numbers(numbers: np.ndarray) -> None:
    """Checks a table's numeric columns, whose moments are summed in float64."""
    fault = "has the value {}, whose square is not finite in float64: rescale it"
    reject_rows(np.abs(numbers) > _max_magnitude(np.float64), numbers, fault)


def check_scores(z_scores: np.ndarray, numbers: np.ndarray, dtype: Any) -> None:
    """Checks the same numbers once they are standardised."""
    limit = _max_magnitude(dtype)
    fault = f"has the value {{}}, over {limit:.0e} standard deviations from its column's mean"
    reject_rows(np.abs(z_scores) > limit, numbers, fault)


class LabelValidator:
    """Checks the labels and weights of one stream, chunk by chunk."""

    def __init__(self, loss: Loss, dtype: Any, label_dtype: Any) -> None:
        self._loss = loss
        self._dtype = dtype
        self._label_dtype = label_dtype
        self._negative: float | None = None

    def check(self, rows: SparseRows) -> None:
        y, loss = rows.y, self._loss
        reject_rows(~loss.accepts(y), y, f"has the label {{}}, but this loss takes {loss.labels}")
        if loss.binary:
            self._check_one_negative_class(y)
        _reject_large("label", y, self._label_dtype)
        if rows.weights is not None:
            reject_rows(rows.weights < 0, rows.weights, "has the negative weight {}")
            _reject_large("weight", rows.weights, self._dtype)

    def _check_one_negative_class(self, y: np.ndarray) -> None:
        """Rejects −1 beside 0 or a rate, which means three classes more often than two."""
        is_lower = y < 1
        if self._negative is None and is_lower.any():
            self._negative = float(y[is_lower.argmax()])
        if (used := self._negative) is not None:
            fault = (
                f"has the label {{}}, after rows labelled {used:g}, so there are more than two "
                "classes: use 0 and 1, or -1 and +1"
            )
            reject_rows(is_lower & ((y < 0) != (used < 0)), y, fault)


def mask_bad_entries(block: Block, num_features: int) -> Block:
    """Sets bad entries and base margins to NaN, which reaches the margin, and absent ones to 0."""
    absent = block.indices < 0
    max_magnitude = _max_magnitude(block.values.dtype)
    base = block.base_margins
    usable = (block.indices < num_features) & (abs(block.values) <= max_magnitude)
    return block._replace(
        indices=jnp.where(absent, num_features, block.indices).astype(jnp.uint32),
        values=jnp.where(absent, 0, jnp.where(usable, block.values, jnp.nan)),
        base_margins=None if base is None else jnp.where(abs(base) <= max_magnitude, base, jnp.nan),
    )


def mask_bad_labels(block: Block, loss: Loss) -> Block:
    """Gives rows with a bad label or weight the weight NaN, which reaches their gradient."""
    max_magnitude = _max_magnitude(block.y.dtype)
    usable = loss.accepts(block.y) & (abs(block.y) <= max_magnitude)
    usable &= (block.weights >= 0) & (block.weights <= max_magnitude)
    return block._replace(weights=jnp.where(usable, block.weights, jnp.nan))


def valid_rows(span: Block, loss: Loss, num_features: int) -> Array:
    """Returns which rows masking leaves free of NaN."""
    masked = mask_bad_labels(mask_bad_entries(span, num_features), loss)
    per_row = masked.weights + (0 if span.base_margins is None else masked.base_margins)
    return ~jnp.isnan(per_row.at[rows_of_entries(span)].add(0 * masked.values, mode="drop"))


def is_invalid(masked: Block, row: Array) -> Array:
    """Returns whether masking put a NaN in `row`."""
    position = jnp.arange(len(masked.values), dtype=jnp.int32)
    inside = (position >= masked.offsets[row]) & (position < masked.offsets[row + 1])
    base = masked.base_margins
    per_row = masked.weights[row] + (0 if base is None else base[row])
    return jnp.any(inside & jnp.isnan(masked.values)) | jnp.isnan(per_row)
