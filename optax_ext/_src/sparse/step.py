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

from optax_ext._src.compat import xla_cpu
from optax_ext._src.rules.rule import Clock, Rule, Slots
from optax_ext._src.sparse.blocks import Block, Entries, Plan, get_tile, put_tile
from optax_ext._src.sparse.gradients import StepInputs
from optax_ext._src.sparse.losses import Loss
from optax_ext._src.sparse.state import LearnerState, pack_slots, read_intercept, unpack_slots


class Carry(NamedTuple):
    table: Array
    intercept: Array | None
    clock: Clock
    # Scratch, with one entry for each tile of the current step.
    fetched: Array  # (tiles, tile, slots), as in the table.
    old: Slots  # The same with one (tiles, tile) array for each slot, which loads as a vector.
    weights: Array
    new: Slots
    batch_sums: Any  # For damped batches, two arrays like `weights`. Otherwise None.

    @classmethod
    def start(cls, rule: Rule, state: LearnerState, plan: Plan) -> "Carry":
        shape = (plan.step_entries // plan.tile, plan.tile, *state.table.shape[1:])
        fetched = jnp.zeros(shape, state.table.dtype)
        slots = unpack_slots(rule, fetched, 2)
        weights = fetched[:, :, 0]
        batch_sums = (weights, weights) if plan.is_damped and plan.batch_size > 1 else None
        return cls(
            state.table, state.intercept, state.clock, fetched, slots, weights, slots, batch_sums
        )


def _nan_unless_finite(slots: Slots) -> Any:
    """Returns 0 where every slot is finite, and else NaN. Unlike booleans, it vectorises."""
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
    table, intercept, clock, fetched, old, weights, new, batch_sums = carry
    entries = Entries(block, entry_rows, first, plan, table)
    is_single_row = plan.batch_size == 1
    models = table.shape[2:]

    def batch_slice(array: Array) -> Array:
        batch = lax.dynamic_slice_in_dim(array, first, plan.batch_size)
        return batch.reshape(-1, *entries.model_axes)

    def fetch(tile: Array, fetched: Array) -> Array:
        return put_tile(fetched, tile, table.at[entries.sources(tile)].get(mode="clip"))

    def unpack(tile: Array, old: Slots) -> Slots:
        return put_tile(old, tile, unpack_slots(rule, get_tile(fetched, tile), 1))

    fetched = entries.loop(fetch, fetched)
    old = entries.loop(unpack, old)

    def read(tile: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        weights, sums = carry
        weights = put_tile(weights, tile, rule.read(get_tile(old, tile), clock))
        terms = get_tile(weights, tile) * entries.values(tile)
        sums = sums + terms if is_single_row else plan.scatter_add(sums, entries.rows(tile), terms)
        return weights, sums

    sums = jnp.zeros((plan.tile if is_single_row else plan.batch_size, *models), table.dtype)
    weights, sums = entries.loop(read, (weights, sums))
    bias = read_intercept(rule, intercept, clock)
    margins = plan.all_reduce(sums.sum(axis=0, keepdims=True) if is_single_row else sums) + bias
    if block.base_margins is not None:
        margins += batch_slice(block.base_margins)
    labels, row_weights = batch_slice(block.y), batch_slice(block.weights)
    margin_grads = loss.derivative(margins, labels).astype(table.dtype) * row_weights
    usable = jnp.isfinite(margins) & jnp.isfinite(margin_grads)
    if not is_single_row:
        usable &= batch_slice(jnp.arange(plan.rows, dtype=jnp.int32)) < block.size
        margin_grads = jnp.where(usable, margin_grads, 0)
    inputs = StepInputs(rule, plan, entries, clock, old, weights, intercept, bias)
    curvatures = None
    if plan.is_damped:
        curvatures = loss.curvature(margins, labels).astype(table.dtype) * row_weights
    if is_single_row:
        update = inputs.row_update(margin_grads, curvatures)
    elif curvatures is None:
        table, update = inputs.mean_update(table, margin_grads, usable)
    else:
        table, batch_sums, update = inputs.damped_sum_update(
            table, batch_sums, margin_grads, curvatures, usable
        )

    def write(tile: Array, carry: tuple[Slots, Array]) -> tuple[Slots, Array]:
        new, nan_flag = carry
        new = put_tile(new, tile, update.tile_slots(tile))
        return new, nan_flag + _nan_unless_finite(get_tile(new, tile))

    new, nan_flag = entries.loop(write, (new, jnp.zeros((plan.tile, *models), table.dtype)))
    accepted = usable.any(axis=0) & jnp.isfinite(update.clock.time)
    accepted &= plan.all_reduce(nan_flag.sum(axis=0)) == 0
    if intercept is not None:
        accepted &= _nan_unless_finite(update.intercept) == 0
        intercept = jnp.where(accepted, pack_slots(update.intercept, 0), intercept)
    clock = jax.tree.map(lambda new, old: jnp.where(accepted, new, old), update.clock, clock)

    # A batch must undo its sums, and one model of several may fail alone.
    must_restore = not is_single_row or bool(models)

    def store(tile: Array, table: Array) -> Array:
        slots = xla_cpu.interleave(jax.tree.leaves(get_tile(new, tile)))
        if must_restore:
            slots = jnp.where(accepted, slots, get_tile(fetched, tile))
        # Rows of a batch that share a feature all store the same slots.
        return plan.scatter_set(table, entries.targets(tile), slots)

    table = entries.loop(store, table, must_restore or accepted)
    carry = Carry(table, intercept, clock, fetched, old, weights, new, batch_sums)
    return carry, jnp.where(usable & accepted, margins, jnp.nan)
