"""The row-sparse interpreter: reads a batch's rows, and takes one step of a `Rule` on them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from optax_ext._src.compat import xla_cpu
from optax_ext._src.core import sharding
from optax_ext._src.core.leafwise import cast_floats
from optax_ext._src.core.protocol import first_status
from optax_ext._src.core.status import Status
from optax_ext._src.rules.rule import Clock, Rule, Slots
from optax_ext._src.sparse.embedding.duplicates import first_occurrences
from optax_ext._src.sparse.embedding.state import EmbeddingState, restored, stored

PADDING = -1


class Change(NamedTuple):
    """What a step will store."""

    targets: Array  # Distinct rows, and the number of rows where there is nothing to store.
    slots: list[Array]
    stamps: list[Array]
    clock: Clock
    status: Array  # Of this step alone.
    bad_row: Array  # One whose step is not finite, or −1.


def _flat_indices(indices: Array, num_rows: int) -> Array:
    """Returns an int32 vector, in which `num_rows` stands for any index out of range."""
    wide = sharding.unsharded(indices).ravel()
    flat = wide.astype(jnp.int32)
    is_unchanged = (flat.astype(wide.dtype) == wide) & ((flat < 0) == (wide < 0))
    return jnp.where(is_unchanged & (flat >= PADDING) & (flat < num_rows), flat, num_rows)


def _read(rule: Rule, slots: Slots, clock: Clock) -> Array:
    weights = rule.read(slots, clock)
    if (warm := rule._warm_variant()) is rule:
        return weights
    # The dense method's first gradient is at the initial weights, which its first step shrinks.
    return jnp.where(clock.count == 0, warm.read(slots, clock), weights)


def _gather(rule: Rule, state: EmbeddingState, indices: Array) -> Slots:
    indices += xla_cpu.prefetch(state.slots, indices)

    def take(array: Array) -> Array:
        # One pass for each slot: its short steps let the processor overlap their cache misses.
        split = sharding.explicit_sharding(array)
        layout = split and split.update(spec=jax.P(None, None, *split.spec[2:]))
        at = array.at[indices[None], lax.iota(jnp.int32, array.shape[1])[:, None]]
        return at.get(mode="clip", wrap_negative_indices=False, out_sharding=layout)

    return restored(rule, state, take)


def _per_row(mask: Array, rows: Array) -> Array:
    return jnp.expand_dims(mask, range(1, rows.ndim))


@jax.jit
def read_all(rule: Rule, state: EmbeddingState) -> Array:
    rule = cast_floats(rule, state.slots.dtype)
    return _read(rule, restored(rule, state, lambda array: jnp.unstack(array, axis=1)), state.clock)


@jax.jit
def read_rows(rule: Rule, state: EmbeddingState, indices: Array) -> Array:
    rule = cast_floats(rule, state.slots.dtype)
    flat = _flat_indices(indices, len(state.slots))
    rows = _read(rule, _gather(rule, state, flat), state.clock)
    rows = jnp.where(_per_row(flat == PADDING, rows), 0, rows)
    # 0 / 0, since a NaN constant would trip `jax_debug_nans` on valid indices too.
    is_valid = _per_row(flat < len(state.slots), rows).astype(rows.dtype)
    rows = (rows * (is_valid / is_valid)).reshape(*indices.shape, *rows.shape[1:])
    split = sharding.explicit_sharding(indices)
    return jax.reshard(rows, split) if split else rows


@jax.jit
def plan(rule: Rule, state: EmbeddingState, indices: list[Array], grads: list[Any]) -> Change:
    """Returns the change for the sum of the gradients at each distinct index."""
    num_rows, _, *shape = state.slots.shape
    dtype = state.slots.dtype
    rule = cast_floats(rule, dtype)
    flat = jnp.concatenate([_flat_indices(part, num_rows) for part in indices])
    grad = jnp.concatenate(
        [sharding.unsharded(part).reshape(-1, *shape) for part in grads], dtype=dtype
    )
    if not len(flat):
        flat, grad = jnp.full(1, PADDING, jnp.int32), jnp.zeros((1, *shape), dtype)
    first = first_occurrences(flat)
    grad = jax.ops.segment_sum(grad, first, len(flat), mode="promise_in_bounds")
    is_target = (first == lax.iota(jnp.int32, len(flat))) & (flat != PADDING)

    old = _gather(rule, state, flat)
    weights = _read(rule, old, state.clock)
    slots, stamps = stored(rule, rule.write(old, weights, grad, state.clock))
    slots = lax.optimization_barrier(slots)  # Or XLA computes them again for the test below.
    clock = rule._next_clock(state.clock)
    # 0 · x is NaN unless x is finite. Unlike booleans, this vectorises.
    flags = sum((0 * slot for slot in slots), 0 * grad)
    is_bad = _per_row(is_target, flags) & (flags != 0)
    bad_row = jnp.where(is_bad.any(range(1, flags.ndim)), flat, -1).max()
    is_invalid = jnp.isnan(jnp.array(jax.tree.leaves(rule), dtype)).any()  # See `checks`.
    status = first_status(
        (is_invalid | (flat == num_rows).any(), Status.INVALID_INPUT),
        (is_bad.any() | ~jnp.isfinite(clock.time), Status.NONFINITE),
    )
    targets = jnp.where(is_target & (status == int(Status.RUNNING)), flat, num_rows)
    return Change(targets, slots, stamps, clock, status, bad_row)


def _store(state: EmbeddingState, change: Change) -> EmbeddingState:
    def put(array: Any, parts: list[Array]) -> Any:
        layout = sharding.explicit_sharding(array)
        for slot, rows in enumerate(parts):
            array = array.at[change.targets, slot].set(rows, mode="drop", out_sharding=layout)
        return array

    is_taken = change.status == int(Status.RUNNING)
    return EmbeddingState(
        put(state.slots, change.slots),
        put(state.stamps, change.stamps),
        jax.tree.map(lambda new, old: jnp.where(is_taken, new, old), change.clock, state.clock),
        jnp.where(state.status == int(Status.RUNNING), change.status, state.status),
        jnp.where(is_taken, state.num_skipped, optax.safe_increment(state.num_skipped)),
    )


store = jax.jit(_store)
store_in_place = jax.jit(_store, donate_argnums=0)
