"""Divides each value by the largest size that its feature has had so far.

See Ross, Mineiro and Langford, Normalized Online Learning, 2013. As in their NAG, a weight keeps
its size when its feature's scale grows. Values of 1 stay as they are.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.compat import xla_cpu
from optax_ext._src.core.numerics import safe_divide
from optax_ext._src.sparse import blocks
from optax_ext._src.sparse.blocks import Block


def _in_order(
    scales: Array, indices: Array, sizes: Array, start: Array, stop: Array
) -> tuple[Array, Array]:
    def body(entry: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        scales, sizes = carry
        index = lax.dynamic_index_in_dim(indices, entry, keepdims=False)
        scale = lax.dynamic_slice_in_dim(scales, index, 1)
        scale = jnp.maximum(scale, lax.dynamic_slice_in_dim(sizes, entry, 1))
        scales = lax.dynamic_update_slice_in_dim(scales, scale, index, 0)
        # Read back, or XLA would copy the table to keep the old scale.
        scale = lax.dynamic_slice_in_dim(scales, index, 1)
        return scales, lax.dynamic_update_slice_in_dim(sizes, scale, entry, 0)

    return xla_cpu.marked_loop(start, stop, body, (scales, sizes))


def _by_sorting(
    scales: Array, indices: Array, sizes: Array, start: Array, stop: Array
) -> tuple[Array, Array]:
    """The same with no loop over entries, which an accelerator would take one at a time."""

    def larger(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return right[0], jnp.where(left[0] == right[0], jnp.maximum(left[1], right[1]), right[1])

    entries = jnp.arange(len(sizes), dtype=start.dtype)
    sizes = jnp.where((entries >= start) & (entries < stop), sizes, 0)
    order = jnp.argsort(indices, stable=True)
    _, running = lax.associative_scan(larger, (indices[order], sizes[order]))
    running = jnp.maximum(jnp.zeros_like(sizes).at[order].set(running), scales[indices])
    return scales.at[indices].max(sizes), running


def _running(scales: Array, span: Block, counts: Array | None) -> tuple[Array, Array]:
    """The scales after the span, and its values over the scales at their own rows.

    `counts` marks the rows that may change a scale. By default all do.
    """
    indices = jnp.clip(span.indices, 0, len(scales) - 1).astype(jnp.uint32)
    sizes = jnp.where(span.indices < 0, 0, jnp.abs(span.values))
    if counts is not None:
        sizes = jnp.where(counts.at[blocks.rows_of_entries(span)].get(mode="clip"), sizes, 0)
    start, stop = (span.offsets[row].astype(jnp.uint32) for row in (0, span.size))
    running_max = _in_order if jax.default_backend() == "cpu" else _by_sorting
    scales, sizes = running_max(scales, indices, sizes, start, stop)
    return scales, _over(span.values, sizes)


def _over(values: Array, scales: Array) -> Array:
    """0 for a feature that has no scale yet. A value that is not finite still spoils its row."""
    return safe_divide(values, scales) + 0 * values


running = functools.partial(jax.jit, donate_argnums=0)(_running)
running_traced = jax.jit(_running)


@jax.jit
def scaled(scales: Array, span: Block) -> Array:
    """The values over scales that they do not change, for predictions."""
    return _over(span.values, scales.at[span.indices].get(mode="clip"))
