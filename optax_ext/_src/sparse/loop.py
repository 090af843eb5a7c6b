"""The compiled loops: over the steps of a block and, inside a trace, over the blocks."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.core.rule import Rule
from optax_ext._src.core.status import Status
from optax_ext._src.sparse import blocks, screening
from optax_ext._src.sparse.blocks import Block, Plan
from optax_ext._src.sparse.losses import Loss
from optax_ext._src.sparse.rows import SparseRows
from optax_ext._src.sparse.state import LearnerState, read_intercept, unpacked
from optax_ext._src.sparse.step import Carry, step

_MOST_ROWS = 2**31 - 1


def compiled(function: Any = None, **options: Any) -> Any:
    """`jit`, for code in which hyperparameters of shape `(num_models,)` broadcast on purpose."""
    if function is None:
        return functools.partial(compiled, **options)

    @functools.wraps(function)
    def broadcasting(*args: Any) -> Any:
        with jax.numpy_rank_promotion("allow"):
            return function(*args)

    return jax.jit(broadcasting, **options)


def _learn_block(
    loss: Loss, plan: Plan, rule: Rule, state: LearnerState, block: Block
) -> tuple[LearnerState, Array]:
    block = screening.screened_weights(screening.screened_entries(block, len(state.table)), loss)
    entry_rows = None if plan.batch_size == 1 else blocks.rows_of_entries(block)

    def body(index: Array, loop_state: tuple[Carry, Array]) -> tuple[Carry, Array]:
        carry, margins = loop_state
        first = index * plan.batch_size
        carry, found = step(rule, loss, plan, block, entry_rows, first, carry)
        return carry, lax.dynamic_update_slice_in_dim(margins, found, first, 0)

    steps = (block.size.astype(jnp.uint32) + (plan.batch_size - 1)) // plan.batch_size
    carry = Carry.start(state.table, state.intercept, state.clock, plan)
    margins = jnp.zeros((plan.rows, *state.status.shape), state.table.dtype)
    carry, margins = lax.fori_loop(jnp.uint32(0), steps, body, (carry, margins))
    state = state._replace(table=carry.table, intercept=carry.intercept, clock=carry.clock)
    return _with_outcome(state, block, margins), margins


def _with_outcome(state: LearnerState, block: Block, margins: Array) -> LearnerState:
    """Counts the block's rows, and records the first skipped one if it is the stream's first."""

    def counted(rows: Array) -> Array:
        return state.num_rows + jnp.minimum(rows, _MOST_ROWS - state.num_rows)

    row = jnp.argmax(jnp.isnan(margins), axis=0).astype(jnp.int32)
    is_first = jnp.isnan(margins).any(axis=0) & (row < block.size) & (state.first_bad_row < 0)

    def cause() -> Array:
        invalid = jnp.vectorize(lambda row: screening.is_invalid(block, row))(row)
        return jnp.where(invalid, int(Status.INVALID_INPUT), int(Status.NONFINITE)).astype(
            jnp.int32
        )

    status = lax.cond(is_first.any(), cause, lambda: state.status)
    return state._replace(
        num_rows=counted(block.size),
        status=jnp.where(is_first, status, state.status),
        first_bad_row=jnp.where(is_first, counted(row), state.first_bad_row),
    )


learn_block = compiled(_learn_block, static_argnums=(0, 1), donate_argnums=3)


@compiled(static_argnums=(0, 1))
def learn_traced(
    loss: Loss, plan: Plan, rule: Rule, state: LearnerState, rows: SparseRows
) -> tuple[LearnerState, Array]:
    def body(loop_state: tuple[Array, LearnerState, Array]) -> tuple[Array, LearnerState, Array]:
        first, state, margins = loop_state
        block = blocks.window(rows, first, plan, state.table.dtype)
        state, found = _learn_block(loss, plan, rule, state, block)
        # The next block overwrites this one's padding.
        return first + block.size, state, lax.dynamic_update_slice_in_dim(margins, found, first, 0)

    margins = jnp.zeros((len(rows) + plan.rows, *state.status.shape), state.table.dtype)
    _, state, margins = lax.while_loop(
        lambda loop_state: loop_state[0] < len(rows), body, (jnp.int32(0), state, margins)
    )
    return state, margins[: len(rows)]


@compiled
def predict_block(rule: Rule, state: LearnerState, block: Block) -> Array:
    block = screening.screened_entries(block, len(state.table))
    slots = unpacked(rule, state.table.at[block.indices].get(mode="clip"), 1)
    values = block.values.reshape(-1, *(1,) * state.status.ndim)
    margins = jax.ops.segment_sum(
        rule.read(slots, state.clock) * values,
        blocks.rows_of_entries(block),
        num_segments=len(block.offsets) - 1,
        indices_are_sorted=True,
    )
    return margins + read_intercept(rule, state.intercept, state.clock)


@compiled
def read_params(rule: Rule, state: LearnerState) -> tuple[Array, Array]:
    coef = rule.read(unpacked(rule, state.table, 1), state.clock)
    return coef, read_intercept(rule, state.intercept, state.clock)
