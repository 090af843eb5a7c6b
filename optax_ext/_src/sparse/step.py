"""The sparse interpreter: one step of a `Rule` on the features of one batch of rows.

It goes over the step's entries in passes, which hand over through scratch arrays: fetch the slots,
unpack them, read the weights, write the gradient, and store. Nothing is stored until all of it is
known to be finite. Short, separate loops also run faster than one long one, as the processor
overlaps more of their cache misses. A pass reads back what it has put in the scratch, or XLA would
compute it again for each use.

Arrays of slots, weights and margins end in the axis of `num_models`, where there is one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.core.rule import Clock, Rule, Slots
from optax_ext._src.sparse import damping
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
    curvatures: Any  # Like `weights`, for damped batches. Otherwise None.

    @classmethod
    def start(cls, rule: Rule, state: LearnerState, plan: Plan) -> "Carry":
        shape = (plan.step_entries // plan.tile, plan.tile, *state.table.shape[1:])
        fetched = jnp.zeros(shape, state.table.dtype)
        slots = unpacked(rule, fetched, 2)
        weights = fetched[:, :, 0]
        curvatures = weights if plan.is_damped and plan.batch_size > 1 else None
        return cls(*state[:3], fetched, slots, weights, slots, curvatures)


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
    table, intercept, clock, fetched, old, weights, new, curvatures = carry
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
    labels, row_weights = of_batch(block.y), of_batch(block.weights)
    slopes = loss.slope(margins, labels).astype(table.dtype) * row_weights
    usable = jnp.isfinite(margins) & jnp.isfinite(slopes)
    bias_rule = rule._for_intercept()
    bias_slots = None if intercept is None else unpacked(rule, intercept, 0)
    if not single:
        usable &= of_batch(jnp.arange(plan.rows, dtype=jnp.int32)) < block.size
        num_usable = jnp.maximum(usable.sum(axis=0), 1).astype(table.dtype)
        slopes, needed = jnp.where(usable, slopes, 0), usable.any()
    if plan.is_damped and not single:
        next_clock = _after_rows(rule, clock, num_usable, plan.batch_size)
    else:
        next_clock = rule._next_clock(clock)
    if plan.is_damped:
        row_curvatures = loss.curvature(margins, labels).astype(table.dtype) * row_weights
        trial, bias_trial = (damping.Trial(one, clock, next_clock) for one in (rule, bias_rule))

    if single:
        if plan.is_damped:

            def try_step(tile: Array, moved: Array) -> Array:
                values, (slots, weight) = entries.values(tile), _get((old, weights), tile)
                return moved + values * trial.step(slots, weight, slopes * values)

            moved = entries.loop(try_step, jnp.zeros_like(sums)).sum(axis=0)
            if intercept is not None:
                moved += bias_trial.step(bias_slots, bias, slopes[0])
            slopes *= damping.factor(moved, slopes, row_curvatures)
        bias_grad = slopes.sum(axis=0)

        def grad(tile: Array) -> Array:
            return slopes * entries.values(tile)

    elif plan.is_damped:
        norms = _row_norms(plan, entries, margins) + (intercept is not None)
        bounds = jnp.where(usable, row_curvatures * norms, 0)
        table = _sum_by_feature(plan, table, entries, bounds, jnp.abs, needed)
        curvatures = entries.loop(
            lambda tile, scratch: _put(scratch, tile, _sums(table, entries, tile)), curvatures
        )
        # Always true. It puts the next sums after these reads, or XLA would copy the table.
        needed &= ~(curvatures[0] < 0).any()
        table = _sum_by_feature(plan, table, entries, slopes, jnp.positive, needed)
        if intercept is not None:
            totals = slopes.sum(axis=0), bounds.sum(axis=0), num_usable
            bias_grad = bias_trial.batch_gradient(bias_slots, bias, *totals)

        def grad(tile: Array) -> Array:
            slots, weight, curvature = _get((old, weights, curvatures), tile)
            total = _sums(table, entries, tile)
            return trial.batch_gradient(slots, weight, total, curvature, num_usable)

    else:
        slopes /= num_usable
        table = _sum_by_feature(plan, table, entries, slopes, jnp.positive, needed)
        bias_grad = slopes.sum(axis=0)

        def grad(tile: Array) -> Array:
            return _sums(table, entries, tile)

    def write(tile: Array, carry: tuple[Slots, Array]) -> tuple[Slots, Array]:
        new, taint = carry
        new = _put(new, tile, rule.write(_get(old, tile), _get(weights, tile), grad(tile), clock))
        return new, taint + _taint(_get(new, tile))

    new, taint = entries.loop(write, (new, jnp.zeros((plan.tile, *models), table.dtype)))
    sound = usable.any(axis=0) & jnp.isfinite(next_clock.time)
    sound &= plan.total(taint.sum(axis=0)) == 0
    if intercept is not None:
        slots = bias_rule.write(bias_slots, bias, bias_grad, clock)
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
    carry = Carry(table, intercept, clock, fetched, old, weights, new, curvatures)
    return carry, jnp.where(usable & sound, margins, jnp.nan)


def _sum_by_feature(
    plan: Plan,
    table: Array,
    entries: Entries,
    of_rows: Array,
    of_value: Callable[[Array], Array],
    needed: Array,
) -> Array:
    """Sums `of_rows × of_value(value)` over the batch, in the table itself.

    The step's slots are free: they have been fetched, and the last pass stores them in any case.
    `needed` also orders these writes after the fetch. Without it XLA copies the table.
    """

    def clear(tile: Array, table: Array) -> Array:
        zeros = jnp.zeros((plan.tile, *table.shape[1:]), table.dtype)
        return plan.stored(table, entries.targets(tile), zeros)

    def add(tile: Array, table: Array) -> Array:
        factors = of_rows.at[entries.rows(tile)].get(mode="clip")
        values = of_value(entries.values(tile))
        terms = factors * jnp.where(jnp.isnan(values), 0, values)  # A spoilt row's factor is 0.
        return plan.added(table, entries.targets(tile), terms[:, None])

    return entries.loop(add, entries.loop(clear, table, needed), needed)


def _sums(table: Array, entries: Entries, tile: Array) -> Array:
    """What `_sum_by_feature` found for a tile's entries."""
    totals = table.at[entries.sources(tile)].get(mode="clip")[:, 0]
    return jnp.where(entries.are_stored(tile), totals, 0)


def _row_norms(plan: Plan, entries: Entries, margins: Array) -> Array:
    """The L1 norm of each row of the batch."""

    def add(tile: Array, norms: Array) -> Array:
        return plan.added(norms, entries.rows(tile), jnp.abs(entries.values(tile)))

    return entries.loop(add, jnp.zeros((plan.batch_size, *entries.model_axes), margins.dtype))


def _after_rows(rule: Rule, clock: Clock, num_rows: Array, batch_size: int) -> Clock:
    """One tick for each row, so that a penalty or a schedule means what it does for single rows."""

    def tick(row: Array, clock: Clock) -> Clock:
        ticked = rule._next_clock(clock)
        return jax.tree.map(lambda new, old: jnp.where(row < num_rows, new, old), ticked, clock)

    return lax.fori_loop(jnp.int32(0), jnp.int32(batch_size), tick, clock)
