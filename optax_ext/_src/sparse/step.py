"""The sparse interpreter: one step of a `Rule` on the features of one batch of rows.

A step's entries are contiguous in the block. It goes over them in tiles of a fixed width, so a
row costs its own length, and in passes, which hand over through scratch arrays: fetch the slots,
read the weights, write the gradient, and store. Nothing is stored until all of it is known to be
finite. Short, separate loops also run faster than one long one, as the processor overlaps more of
their cache misses.

Arrays of slots, weights and margins end in the axis of `num_models`, where there is one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.core.rule import Clock, Rule
from optax_ext._src.sparse.blocks import Block, Plan
from optax_ext._src.sparse.losses import Loss
from optax_ext._src.sparse.state import packed, read_intercept, unpacked


class Carry(NamedTuple):
    table: Array
    intercept: Array | None
    clock: Clock
    # Scratch, with one entry for each tile of the current step.
    old: Array  # (tiles, tile, slots), as in the table.
    weights: Array  # (tiles, tile)
    new: Array  # (tiles, slots, tile), so that each slot is written as a whole vector.

    @classmethod
    def start(cls, table: Array, intercept: Array | None, clock: Clock, plan: Plan) -> "Carry":
        tiles, (slots, *models) = plan.step_entries // plan.tile, table.shape[1:]
        shapes = [(plan.tile, slots), (plan.tile,), (slots, plan.tile)]
        scratch = [jnp.zeros((tiles, *shape, *models), table.dtype) for shape in shapes]
        return cls(table, intercept, clock, *scratch)


def _get(array: Array, tile: Array) -> Array:
    return lax.dynamic_index_in_dim(array, tile, keepdims=False)


def _put(array: Array, tile: Array, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(array, value, tile, 0)


def _all_finite(tree: Any) -> Array:
    return jnp.all(jnp.isfinite(packed(tree, 0)), axis=0)


class _Entries:
    """The entries of the step that starts at row `first`, tile by tile."""

    def __init__(
        self, block: Block, entry_rows: Array | None, first: Array, plan: Plan, table: Array
    ) -> None:
        self.block, self.entry_rows, self.first, self.width = block, entry_rows, first, plan.tile
        self.num_features, self.model_axes = len(table), (1,) * (table.ndim - 2)
        # Unsigned positions spare XLA the test for a negative one.
        self.start = _get(block.offsets, first).astype(jnp.uint32)
        self.count = _get(block.offsets, first + plan.batch_size).astype(jnp.uint32) - self.start

    def loop(self, body: Callable[[Array, Any], Any], carry: Any) -> Any:
        tiles = (self.count + (self.width - 1)) // self.width
        return lax.fori_loop(jnp.uint32(0), tiles, body, carry)

    def _slice(self, array: Array, tile: Array) -> Array:
        return lax.dynamic_slice_in_dim(array, self.start + tile * self.width, self.width)

    def _own(self, tile: Array) -> Array:
        return jnp.arange(self.width, dtype=jnp.uint32) < self.count - tile * self.width

    def sources(self, tile: Array) -> Array:
        """Indices to read. Past the step's end they are the next one's, which warms the cache."""
        return self._slice(self.block.indices, tile)

    def targets(self, tile: Array) -> Array:
        """Indices to write. Past the step's end they are out of range, so the write is dropped."""
        return jnp.where(self._own(tile), self.sources(tile), self.num_features)

    def values(self, tile: Array) -> Array:
        values = jnp.where(self._own(tile), self._slice(self.block.values, tile), 0)
        return values.reshape(-1, *self.model_axes)

    def rows(self, tile: Array) -> Array:
        """Each entry's row within the batch."""
        assert self.entry_rows is not None
        return self._slice(self.entry_rows, tile).astype(jnp.uint32) - self.first


def step(
    rule: Rule,
    loss: Loss,
    plan: Plan,
    block: Block,
    entry_rows: Array | None,
    first: Array,
    carry: Carry,
) -> tuple[Carry, Array]:
    """Predicts the batch at row `first`, then learns from it. Skipped rows get the margin NaN."""
    table, intercept, clock, old, weights, new = carry
    entries = _Entries(block, entry_rows, first, plan, table)
    single, models = plan.batch_size == 1, table.shape[2:]

    def of_batch(array: Array) -> Array:
        return lax.dynamic_slice_in_dim(array, first, plan.batch_size).reshape(
            -1, *entries.model_axes
        )

    def fetch(tile: Array, old: Array) -> Array:
        return _put(old, tile, table.at[entries.sources(tile)].get(mode="clip"))

    old = entries.loop(fetch, old)

    def read(tile: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        weights, sums = carry
        weight = rule.read(unpacked(rule, _get(old, tile), 1), clock)
        terms = weight * entries.values(tile)
        sums = sums + terms if single else sums.at[entries.rows(tile)].add(terms, mode="drop")
        return _put(weights, tile, weight), sums

    sums = jnp.zeros((plan.tile if single else plan.batch_size, *models), table.dtype)
    weights, sums = entries.loop(read, (weights, sums))
    bias = read_intercept(rule, intercept, clock)
    margins = (sums.sum(axis=0, keepdims=True) if single else sums) + bias
    slopes = loss.slope(margins, of_batch(block.y)).astype(table.dtype) * of_batch(block.weights)
    usable = jnp.isfinite(margins) & jnp.isfinite(slopes)

    if single:

        def grad(tile: Array) -> Array:
            return slopes * entries.values(tile)

    else:
        usable &= of_batch(jnp.arange(plan.rows, dtype=jnp.int32)) < block.size
        num_usable = jnp.maximum(usable.sum(axis=0), 1).astype(table.dtype)
        slopes = jnp.where(usable, slopes, 0) / num_usable
        table = _sum_gradients(table, entries, slopes)

        def grad(tile: Array) -> Array:
            return table.at[entries.targets(tile), 0].get(mode="fill", fill_value=0)

    def write(tile: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        new, finite = carry
        slots = unpacked(rule, _get(old, tile), 1)
        slots = rule.write(slots, _get(weights, tile), grad(tile), clock)
        return _put(new, tile, packed(slots, 0)), finite & _all_finite(slots)

    new, finite = entries.loop(write, (new, jnp.ones((plan.tile, *models), bool)))
    next_clock = rule.tick(clock)
    sound = usable.any(axis=0) & finite.all(axis=0) & jnp.isfinite(next_clock.elapsed.high)
    if intercept is not None:
        slots = rule.unpenalised().write(unpacked(rule, intercept, 0), bias, slopes.sum(0), clock)
        sound &= _all_finite(slots)
        intercept = jnp.where(sound, packed(slots, 0), intercept)
    clock = jax.tree.map(lambda new, old: jnp.where(sound, new, old), next_clock, clock)

    def store(tile: Array, table: Array) -> Array:
        slots = jnp.where(sound, _get(new, tile).swapaxes(0, 1), _get(old, tile))
        # Rows of a batch that share a feature all store the same slots.
        return table.at[entries.targets(tile)].set(slots, mode="drop", unique_indices=single)

    table = entries.loop(store, table)
    carry = Carry(table, intercept, clock, old, weights, new)
    return carry, jnp.where(usable & sound, margins, jnp.nan)


def _sum_gradients(table: Array, entries: _Entries, slopes: Array) -> Array:
    """Sums the batch's gradient by feature, in the table's first slot.

    That slot is free: it has been fetched, and the last pass stores it again in any case.
    """

    def clear(tile: Array, table: Array) -> Array:
        return table.at[entries.targets(tile), 0].set(0, mode="drop")

    def add(tile: Array, table: Array) -> Array:
        slope = slopes.at[entries.rows(tile)].get(mode="clip")
        values = entries.values(tile)
        terms = slope * jnp.where(jnp.isnan(values), 0, values)  # A spoilt row's slope is 0.
        return table.at[entries.targets(tile), 0].add(terms, mode="drop")

    return entries.loop(add, entries.loop(clear, table))
