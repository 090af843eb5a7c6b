"""What makes a row unusable: an error for concrete rows, a mask inside a trace."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ext._src.sparse.blocks import Block
from optax_ext._src.sparse.losses import Loss
from optax_ext._src.sparse.rows import SparseRows, refuse


def _largest(dtype: Any) -> float:
    """Methods square their gradients, so a number's square must be finite too."""
    return math.sqrt(float(jnp.finfo(dtype).max))


def _refuse_large(what: str, array: np.ndarray, dtype: Any, offsets: Any = None) -> None:
    largest = np.float64(_largest(dtype))
    if not -largest <= array.min(initial=0) <= array.max(initial=0) <= largest:
        fault = f"has the {what} {{}}, whose square is not finite in {jnp.dtype(dtype)}: rescale it"
        refuse(~(np.abs(array) <= largest), array, fault, offsets)


def check_features(rows: SparseRows, num_features: int, dtype: Any) -> None:
    indices, offsets = rows._indices, rows._offsets
    if indices.max(initial=0) >= num_features:
        fault = (
            f"has the index {{}}, but num_features is {num_features}: raise num_features, or fold "
            "the indices with %"
        )
        refuse(indices >= num_features, indices, fault, offsets)
    if rows._values is not None:
        _refuse_large("value", rows._values, dtype, offsets)


def check_labels(rows: SparseRows, loss: Loss, dtype: Any) -> None:
    refuse(~loss.accepts(rows.y), rows.y, f"has the label {{}}, but this loss takes {loss.labels}")
    if loss.binary:
        check_one_negative_class(rows.y)
    _refuse_large("label", rows.y, dtype)
    if rows.weights is not None:
        refuse(rows.weights < 0, rows.weights, "has the negative weight {}")
        _refuse_large("weight", rows.weights, dtype)


def check_one_negative_class(y: np.ndarray, earlier: float | None = None) -> float | None:
    """Refuses −1 beside 0, which is three classes more often than two. Returns the one in use."""
    negatives = y[y <= 0]
    if earlier is None and len(negatives):
        earlier = float(negatives[0])
    if earlier is not None:
        fault = f"has the label {{}}, after rows labelled {earlier:g}: use 0 and 1, or -1 and +1"
        refuse((y <= 0) & (y != earlier), y, fault)
    return earlier


def screened_entries(block: Block, num_features: int) -> Block:
    """Bad entries get the value NaN, which spoils their row's margin. Absent ones get 0."""
    absent = block.indices < 0
    usable = (block.indices < num_features) & (abs(block.values) <= _largest(block.values.dtype))
    return block._replace(
        indices=jnp.where(absent, num_features, block.indices).astype(jnp.uint32),
        values=jnp.where(absent, 0, jnp.where(usable, block.values, jnp.nan)),
    )


def screened_weights(block: Block, loss: Loss) -> Block:
    """Rows with a bad label or weight get the weight NaN, which spoils their gradient."""
    largest = _largest(block.y.dtype)
    usable = loss.accepts(block.y) & (abs(block.y) <= largest)
    usable &= (block.weights >= 0) & (block.weights <= largest)
    return block._replace(weights=jnp.where(usable, block.weights, jnp.nan))


def is_invalid(screened: Block, row: Array) -> Array:
    """Whether screening spoilt `row`."""
    position = jnp.arange(len(screened.values), dtype=jnp.int32)
    inside = (position >= screened.offsets[row]) & (position < screened.offsets[row + 1])
    return jnp.any(inside & jnp.isnan(screened.values)) | jnp.isnan(screened.weights[row])
