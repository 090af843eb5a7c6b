"""Divides each value by the largest magnitude that its feature has had so far.

See Ross, Mineiro and Langford, Normalized Online Learning, 2013. As in their NAG, a weight keeps
its size when its feature's scale grows. Their global factor √(t / N) is not applied. Values of 1
stay as they are.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.compat import platforms, xla_cpu
from optax_ext._src.core.numerics import safe_divide
from optax_ext._src.sparse import blocks
from optax_ext._src.sparse.blocks import Block


def _running_max_by_loop(
    scales: Array, indices: Array, magnitudes: Array, start: Array, stop: Array
) -> tuple[Array, Array]:
    def body(entry: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        scales, magnitudes = carry
        index = lax.dynamic_index_in_dim(indices, entry, keepdims=False)
        scale = lax.dynamic_slice_in_dim(scales, index, 1)
        scale = jnp.maximum(scale, lax.dynamic_slice_in_dim(magnitudes, entry, 1))
        scales = lax.dynamic_update_slice_in_dim(scales, scale, index, 0)
        # Read back, or XLA would copy the table to keep the old scale.
        scale = lax.dynamic_slice_in_dim(scales, index, 1)
        return scales, lax.dynamic_update_slice_in_dim(magnitudes, scale, entry, 0)

    return xla_cpu.marked_loop(start, stop, body, (scales, magnitudes))


def _running_max_by_sort(
    scales: Array, indices: Array, magnitudes: Array, start: Array, stop: Array
) -> tuple[Array, Array]:
    """Returns the same with no loop over entries, which an accelerator would serialise."""

    def larger(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return right[0], jnp.where(left[0] == right[0], jnp.maximum(left[1], right[1]), right[1])

    entries = jnp.arange(len(magnitudes), dtype=start.dtype)
    magnitudes = jnp.where((entries >= start) & (entries < stop), magnitudes, 0)
    order = jnp.argsort(indices, stable=True)
    _, running = lax.associative_scan(larger, (indices[order], magnitudes[order]))
    running = jnp.maximum(jnp.zeros_like(magnitudes).at[order].set(running), scales[indices])
    return scales.at[indices].max(magnitudes), running


def _running(scales: Array, span: Block, has_weight: Array | None) -> tuple[Array, Array]:
    """Returns the scales after the span, and each value over the scale as of its row.

    `has_weight` marks the rows that may change a scale. By default all do.
    """
    indices = jnp.clip(span.indices, 0, len(scales) - 1).astype(jnp.uint32)
    magnitudes = jnp.where(span.indices < 0, 0, jnp.abs(span.values))
    if has_weight is not None:
        is_counted = has_weight.at[blocks.rows_of_entries(span)].get(mode="clip")
        magnitudes = jnp.where(is_counted, magnitudes, 0)
    start, stop = (span.offsets[row].astype(jnp.uint32) for row in (0, span.size))
    can_loop = platforms.is_cpu() and xla_cpu.STORES_IN_PLACE
    running_max = _running_max_by_loop if can_loop else _running_max_by_sort
    scales, magnitudes = running_max(scales, indices, magnitudes, start, stop)
    return scales, _divide(span.values, magnitudes)


def _divide(values: Array, scales: Array) -> Array:
    """Returns `values / scales`, or 0 with no scale yet. A value that is not finite gives NaN."""
    return safe_divide(values, scales) + 0 * values


running = jax.jit(_running, donate_argnums=0)
running_traced = jax.jit(_running)


@jax.jit
def scale_values(scales: Array, span: Block) -> Array:
    """Returns the values over fixed scales, for predictions."""
    return _divide(span.values, scales.at[span.indices].get(mode="clip"))
