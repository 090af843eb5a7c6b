"""Cuts rows into blocks of one fixed shape.

Fixed shapes mean that a new chunk length compiles nothing, and that a step runs the same machine
code wherever the stream was cut, which gives the same bits.

They also decide the speed. From jax 0.11 on, XLA compiles a CPU loop into one kernel, unless two
independent operations in it each have 256 KiB of operands, even if they only slice them. The table
is one such operand, so every other array in the loop is kept well below that size.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ext._src.sparse.rows import SparseRows

_BLOCK_BYTES = 112 * 1024  # Of values; the indices take no more.
_SCRATCH_BYTES = 64 * 1024  # Of one step's slots.
_BLOCK_ROWS = 2048
_VECTOR = 8  # Entries in a tile of a single-kernel loop: one vector register, and little padding.
_GROWTH = 4  # From one step capacity to the next.


class Plan(NamedTuple):
    """The static sizes of a compiled block."""

    batch_size: int
    tile: int  # Entries that one turn of a step's inner loops takes.
    step_entries: int  # The most that one step may have.
    entries: int
    rows: int


class Block(NamedTuple):
    indices: Any  # (entries + tile,): the last tile may reach past the last entry.
    values: Any
    offsets: Any  # (rows + 1,). Padding rows are empty.
    y: Any  # (rows,)
    weights: Any
    size: Any  # How many rows are not padding.


def _fuses_loops() -> bool:
    return jax.default_backend() == "cpu" and jax.__version_info__ >= (0, 11)


class Planner(NamedTuple):
    """Picks a plan from the size of a step alone, so that no neighbour can change its bits."""

    batch_size: int
    itemsize: int
    bytes_per_feature: int

    @property
    def _fused_entries(self) -> int:
        return _SCRATCH_BYTES // self.bytes_per_feature // _VECTOR * _VECTOR

    @property
    def smallest(self) -> int:
        return max(self._fused_entries, 32 * self.batch_size, 256)

    def level(self, step_entries: np.ndarray) -> np.ndarray:
        """How many times the smallest capacity must grow to hold each step."""
        capacities = self.smallest * _GROWTH ** np.arange(16, dtype=np.int64)
        return np.searchsorted(capacities, step_entries)

    def plan(self, level: int) -> Plan:
        capacity = self.smallest * _GROWTH**level
        if _fuses_loops() and capacity <= self._fused_entries:
            tile = _VECTOR
        elif level == 0:
            # Each operation is dispatched alone, so a typical step should be one tile.
            tile = min(64 * self.batch_size, capacity)
        else:
            tile = capacity // _GROWTH
        capacity = -(-capacity // tile) * tile
        entries = max(_BLOCK_BYTES // self.itemsize, 2 * capacity)
        rows = max(_BLOCK_ROWS // self.batch_size, 1) * self.batch_size
        return Plan(self.batch_size, tile, capacity, entries, rows)


def cut(rows: SparseRows, planner: Planner, dtype: Any) -> Iterator[tuple[Plan, Block, int]]:
    """Blocks of rows that are on the host, each with its plan and its number of rows."""
    batch_size, offsets = planner.batch_size, rows._offsets
    starts = np.append(offsets[:-1:batch_size], offsets[-1]).astype(np.int64)
    levels = planner.level(np.diff(starts))
    changes = np.flatnonzero(np.diff(levels, prepend=-1, append=-1))
    for step, end in itertools.pairwise(changes.tolist()):
        plan = planner.plan(int(levels[step]))
        while step < end:
            fitting = int(starts.searchsorted(starts[step] + plan.entries, "right")) - 1
            stop = min(end, fitting, step + plan.rows // batch_size)
            first, last = step * batch_size, min(stop * batch_size, len(rows))
            yield plan, _padded_block(rows, first, last, plan, dtype), last - first
            step = stop


def _padded_block(rows: SparseRows, first: int, last: int, plan: Plan, dtype: Any) -> Block:
    def padded(array: Any, part: slice, length: int, dtype: Any, fill: Any) -> np.ndarray:
        result = np.full(length, fill, dtype)
        if array is not None:
            result[: part.stop - part.start] = array[part]
        return result

    offsets, own = rows._offsets, slice(first, last)
    entries, room = slice(offsets[first], offsets[last]), plan.entries + plan.tile
    ends = padded(offsets, slice(first, last + 1), plan.rows + 1, np.int32, entries.stop)
    return Block(
        padded(rows._indices, entries, room, np.int32, 0),
        padded(rows._values, entries, room, dtype, 1),
        ends - offsets[first],
        padded(rows.y, own, plan.rows, dtype, 1),
        padded(rows.weights, own, plan.rows, dtype, 1),
        np.int32(last - first),
    )


def window(rows: SparseRows, first: Array, plan: Plan, dtype: Any) -> Block:
    """The block that starts at row `first`, cut inside a trace."""

    def taken(array: Any, start: Array, length: int, dtype: Any) -> Array:
        if array is None or not len(array):
            return jnp.ones(length, dtype)
        positions = start + jnp.arange(length, dtype=jnp.int32)
        return jnp.asarray(array).at[positions].get(mode="clip").astype(dtype)

    ends = taken(rows._offsets, first, plan.rows + 1, jnp.int32)
    start, room = ends[0], plan.entries + plan.tile
    fitting = jnp.sum(ends[plan.batch_size :: plan.batch_size] - start <= plan.entries)
    size = jnp.minimum(fitting.astype(jnp.int32) * plan.batch_size, len(rows) - first)
    return Block(
        taken(rows._indices, start, room, jnp.int32),
        taken(rows._values, start, room, dtype),
        jnp.minimum(ends, ends[size]) - start,
        taken(rows.y, first, plan.rows, dtype),
        taken(rows.weights, first, plan.rows, dtype),
        size,
    )


def rows_of_entries(block: Block) -> Array:
    """Each entry's row. Padding belongs to the row past the last."""
    starts = jnp.zeros(len(block.indices), jnp.int32).at[block.offsets[1:]].add(1, mode="drop")
    return jnp.cumsum(starts, dtype=jnp.int32)


def whole(rows: SparseRows, dtype: Any) -> Block:
    """All the rows' features as one block, to predict on inside a trace."""
    values = jnp.ones(len(rows._indices)) if rows._values is None else rows._values
    return Block(rows._indices, jnp.asarray(values, dtype), rows._offsets, None, None, len(rows))
