"""The sparse interpreter: one step of a `Rule` on the features of one batch of rows.

It goes over the step's entries in passes, which hand over through scratch arrays: fetch the slots,
unpack them, read the weights, write the gradient, and store. Nothing is stored until all of it is
known to be finite. Short, separate loops also run faster than one long one, as the processor
overlaps more of their cache misses. A pass reads back what it has put in the scratch, or XLA would
compute it again for each use.

Arrays of slots, weights and margins end in the axis of `num_models`, where there is one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.core.rule import Clock, Rule, Slots
from optax_ext._src.sparse.blocks import Block, Plan
from optax_ext._src.sparse.entries import Entries
from optax_ext._src.sparse.losses import Loss
from optax_ext._src.sparse.state import LearnerState, packed, read_intercept, unpacked


class Carry(NamedTuple):
    table: Array
    intercept: Array | None
    clock: Clock
    # Scratch, with one entry for each tile of the current step.
    fetched: Array  # (tiles, tile, slots), as in the table.
    old: Slots  # The same with one (tiles, tile) array for each slot, which loads as a vector.
    weights: Array
    new: Slots

    @classmethod
    def start(cls, rule: Rule, state: LearnerState, plan: Plan) -> "Carry":
        shape = (plan.step_entries // plan.tile, plan.tile, *state.table.shape[1:])
        fetched = jnp.zeros(shape, state.table.dtype)
        slots = unpacked(rule, fetched, 2)
        return cls(
            state.table, state.intercept, state.clock, fetched, slots, fetched[:, :, 0], slots
        )


def _get(scratch: Any, tile: Array) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, tile, keepdims=False), scratch)


def _put(scratch: Any, tile: Array, value: Any) -> Any:
    return jax.tree.map(lambda x, y: lax.dynamic_update_index_in_dim(x, y, tile, 0), scratch, value)


def _taint(slots: Slots) -> Any:
    """0 where every slot is finite, and NaN elsewhere. Unlike booleans, it stays in vectors."""
    return sum(0 * slot for slot in jax.tree.leaves(slots))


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
    table, intercept, clock, fetched, old, weights, new = carry
    entries = Entries(block, entry_rows, first, plan, table)
    single, models = plan.batch_size == 1, table.shape[2:]

    def of_batch(array: Array) -> Array:
        own = lax.dynamic_slice_in_dim(array, first, plan.batch_size)
        return own.reshape(-1, *entries.model_axes)

    def fetch(tile: Array, fetched: Array) -> Array:
        return _put(fetched, tile, table.at[entries.sources(tile)].get(mode="clip"))

    def unpack(tile: Array, old: Slots) -> Slots:
        return _put(old, tile, unpacked(rule, _get(fetched, tile), 1))

    fetched = entries.loop(fetch, fetched)
    old = entries.loop(unpack, old)

    def read(tile: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        weights, sums = carry
        weights = _put(weights, tile, rule.read(_get(old, tile), clock))
        terms = _get(weights, tile) * entries.values(tile)
        sums = sums + terms if single else plan.added(sums, entries.rows(tile), terms)
        return weights, sums

    sums = jnp.zeros((plan.tile if single else plan.batch_size, *models), table.dtype)
    weights, sums = entries.loop(read, (weights, sums))
    bias = read_intercept(rule, intercept, clock)
    margins = plan.total(sums.sum(axis=0, keepdims=True) if single else sums) + bias
    if block.base_margins is not None:
        margins += of_batch(block.base_margins)
    slopes = loss.slope(margins, of_batch(block.y)).astype(table.dtype) * of_batch(block.weights)
    usable = jnp.isfinite(margins) & jnp.isfinite(slopes)

    if single:

        def grad(tile: Array) -> Array:
            return slopes * entries.values(tile)

    else:
        usable &= of_batch(jnp.arange(plan.rows, dtype=jnp.int32)) < block.size
        num_usable = jnp.maximum(usable.sum(axis=0), 1).astype(table.dtype)
        slopes = jnp.where(usable, slopes, 0) / num_usable
        table = _sum_gradients(plan, table, entries, slopes, usable.any())

        def grad(tile: Array) -> Array:
            totals = table.at[entries.sources(tile)].get(mode="clip")[:, 0]
            return jnp.where(entries.are_stored(tile), totals, 0)

    def write(tile: Array, carry: tuple[Slots, Array]) -> tuple[Slots, Array]:
        new, taint = carry
        new = _put(new, tile, rule.write(_get(old, tile), _get(weights, tile), grad(tile), clock))
        return new, taint + _taint(_get(new, tile))

    new, taint = entries.loop(write, (new, jnp.zeros((plan.tile, *models), table.dtype)))
    next_clock = rule._next_clock(clock)
    sound = usable.any(axis=0) & jnp.isfinite(next_clock.time)
    sound &= plan.total(taint.sum(axis=0)) == 0
    if intercept is not None:
        slots = rule._for_intercept().write(
            unpacked(rule, intercept, 0), bias, slopes.sum(0), clock
        )
        sound &= _taint(slots) == 0
        intercept = jnp.where(sound, packed(slots, 0), intercept)
    clock = jax.tree.map(lambda new, old: jnp.where(sound, new, old), next_clock, clock)

    # A batch must undo its sums, and one model of several may fail alone.
    restores = not single or bool(models)

    def store(tile: Array, table: Array) -> Array:
        slots = packed(_get(new, tile), 1)
        if restores:
            slots = jnp.where(sound, slots, _get(fetched, tile))
        # Rows of a batch that share a feature all store the same slots.
        return plan.stored(table, entries.targets(tile), slots)

    table = entries.loop(store, table, restores or sound)
    carry = Carry(table, intercept, clock, fetched, old, weights, new)
    return carry, jnp.where(usable & sound, margins, jnp.nan)


def _sum_gradients(
    plan: Plan, table: Array, entries: Entries, slopes: Array, needed: Array
) -> Array:
    """Sums the batch's gradient by feature, in the table itself.

    The step's slots are free: they have been fetched, and the last pass stores them in any case.
    `needed` also orders these writes after the fetch. Without it XLA copies the table.
    """

    def clear(tile: Array, table: Array) -> Array:
        return plan.stored(
            table, entries.targets(tile), jnp.zeros((plan.tile, *table.shape[1:]), table.dtype)
        )

    def add(tile: Array, table: Array) -> Array:
        slope = slopes.at[entries.rows(tile)].get(mode="clip")
        values = entries.values(tile)
        terms = slope * jnp.where(jnp.isnan(values), 0, values)  # A spoilt row's slope is 0.
        return plan.added(table, entries.targets(tile), terms[:, None])

    return entries.loop(add, entries.loop(clear, table, needed), needed)
