"""Cuts rows into spans, blocks and tiles of fixed shapes.

A span is what one compiled call takes. Fixed shapes mean that a new chunk length compiles nothing,
and that a step runs the same machine code wherever the stream was cut, which gives the same bits.

A block is the part of a span that the loop over steps can see. It is small, so that XLA compiles
that loop into one kernel: see `compat/xla_cpu.py`.

A step takes its entries in tiles of a fixed width, so that a row costs its own length.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._src.compat import platforms, xla_cpu
from optax_ext._src.sparse.rows import SparseRows

# These sizes are our own, and bench/sparse_learner.py exercises them.
_MAX_SCRATCH_BYTES = 64 * 1024  # Of one step's slots.
_BLOCK_ROWS = 2048
# Large enough to hide the cost of a call, and small enough that padding one row to it is quick.
_SPAN_ENTRIES = 2**19
_SPAN_ROWS = 2**15
# Entries in a tile of a single-kernel loop: one vector register, and little padding.
_VECTOR_WIDTH = 8
_MAX_CPU_TILE = 2048  # Above this, a tile saves no dispatch worth its padding and its cache misses.
# Entries whose slots are loaded ahead together: 64 KiB of cache lines. From 512 to 4,096 do alike,
# and XLA does not fuse a loop with more.
_PREFETCH_ENTRIES = 1024
_CAPACITY_GROWTH = 4  # From one step capacity to the next.
_NUM_CAPACITIES = 16  # The last exceeds what int32 offsets can address.
# The smallest step capacity allows for so many entries a row, within these bounds.
_TYPICAL_ROW_ENTRIES = 32
_MIN_BASE_CAPACITY = 256
_MAX_BASE_CAPACITY = 2**15
# A tile's entries for each row, where the loop is not one kernel. Wide slots get fewer.
_ROW_TILE = 64
_WIDE_ROW_TILE = 16
_MAX_EXACT_FLOAT32 = 2**24  # Every integer up to it is a float32.


class Plan(NamedTuple):
    """The static sizes of a compiled block."""

    batch_size: int
    tile: int  # Entries that one iteration of a step's inner loops takes.
    step_entries: int  # The most that one step may have.
    entries: int
    rows: int
    axes: tuple[str, ...] = ()  # Those of the mesh that the table is split over, if it is.
    is_marked: bool = False  # Whether XLA is asked to compile the loop as one kernel.
    is_damped: bool = False  # Whether steps are damped as in `gradients.py`, or the textbook's.
    prefetches: bool = False  # Whether the loop loads later rows' slots ahead.

    def scatter_set(self, array: Array, indices: Array, updates: Array) -> Array:
        """Returns `array` with `updates` at `indices`. Those out of range are dropped."""
        if self.is_marked:
            return xla_cpu.scatter(array, indices, updates)
        return array.at[indices].set(updates, mode="drop", unique_indices=self.batch_size == 1)

    def scatter_add(self, array: Array, indices: Array, updates: Array) -> Array:
        if self.is_marked:
            return xla_cpu.scatter(array, indices, updates, add=True)
        return array.at[indices].add(updates, mode="drop")

    def all_reduce(self, part: Array) -> Array:
        """Returns the sum over all devices of a sum over this device's features."""
        return lax.psum(part, self.axes) if self.axes else part

    @property
    def padded_entries(self) -> int:
        """The length of a block's entries. The last tile may reach past the last entry."""
        return self.entries + self.tile


class Block(NamedTuple):
    """Padded rows: a block, or a span, which has a further block's padding to cut the last from."""

    indices: Any
    values: Any
    offsets: Any  # One more than the rows. Padding rows are empty.
    y: Any
    weights: Any
    base_margins: Any  # None where the rows have none, which keeps them out of the loop.
    size: Any  # How many rows are not padding.


class Planner(NamedTuple):
    """Picks a plan from the size of a step alone, so that no neighbour can change its bits."""

    batch_size: int
    itemsize: int
    bytes_per_feature: int
    on_mesh: bool = False
    is_damped: bool = False

    @property
    def _max_fused_entries(self) -> int:
        return _MAX_SCRATCH_BYTES // self.bytes_per_feature // _VECTOR_WIDTH * _VECTOR_WIDTH

    @property
    def min_capacity(self) -> int:
        typical = min(_TYPICAL_ROW_ENTRIES * self.batch_size, _MAX_BASE_CAPACITY)
        return max(self._max_fused_entries, typical, _MIN_BASE_CAPACITY)

    def level(self, step_entries: np.ndarray | np.integer) -> Any:
        """Returns how many times the smallest capacity must grow to hold each step."""
        growth = _CAPACITY_GROWTH ** np.arange(_NUM_CAPACITIES, dtype=np.int64)
        return np.searchsorted(self.min_capacity * growth, step_entries)

    def plan(self, step_entries: Any) -> Plan:
        level = int(self.level(step_entries))
        capacity = self.min_capacity * _CAPACITY_GROWTH**level
        on_cpu = platforms.is_cpu()
        is_small = on_cpu and capacity <= self._max_fused_entries
        # A sum over devices cannot be part of a kernel.
        is_marked = is_small and xla_cpu.needs_mark() and not self.on_mesh
        is_marked &= xla_cpu.STORES_IN_PLACE
        is_fused = is_small and not xla_cpu.needs_mark()
        is_narrow = self.bytes_per_feature <= xla_cpu.CACHE_LINE_BYTES
        if is_marked:
            tile = xla_cpu.MARKED_TILE
        elif is_fused:
            tile = _VECTOR_WIDTH
        elif level == 0:
            # Each operation is dispatched alone, so a typical step should be one tile, unless
            # there are so many models that its padding costs more than a second dispatch.
            tile = min((_ROW_TILE if is_narrow else _WIDE_ROW_TILE) * self.batch_size, capacity)
        else:
            tile = capacity // _CAPACITY_GROWTH
        if on_cpu:
            tile = min(tile, _MAX_CPU_TILE)
        capacity = -(-capacity // tile) * tile
        entries = max(xla_cpu.BLOCK_BYTES // self.itemsize, capacity)
        rows = max(_BLOCK_ROWS // self.batch_size, 1) * self.batch_size
        prefetches = is_fused and is_narrow and self.batch_size == 1 and not self.on_mesh
        sizes = self.batch_size, tile, capacity, entries, rows
        return Plan(*sizes, is_marked=is_marked, is_damped=self.is_damped, prefetches=prefetches)


def spans(rows: SparseRows, planner: Planner, dtype: Any) -> Iterator[tuple[Plan, Block, slice]]:
    """Yields each span of concrete rows, with its plan and the part of it that is not padding."""
    batch_size = planner.batch_size
    offsets = rows._offsets
    starts = np.append(offsets[:-1:batch_size], offsets[-1]).astype(np.int64)
    sizes = np.diff(starts)
    changes = [0, len(starts) - 1] if len(rows) else []
    if sizes.max(initial=0) > planner.min_capacity:
        changes = np.flatnonzero(np.diff(planner.level(sizes), prepend=-1, append=-1)).tolist()
    for step, end in itertools.pairwise(changes):
        plan = planner.plan(sizes[step])
        max_entries, max_rows = max(_SPAN_ENTRIES, plan.entries), max(_SPAN_ROWS, plan.rows)
        while step < end:
            fitting = int(starts.searchsorted(starts[step] + max_entries, "right")) - 1
            stop = min(end, fitting, step + max_rows // batch_size)
            row_slice = slice(step * batch_size, min(stop * batch_size, len(rows)))
            num_entries = xla_cpu.ALIGNMENT + max_entries + plan.padded_entries
            span = _span(rows, row_slice, num_entries, max_rows + plan.rows, dtype)
            yield plan, span, slice(span.size)
            step = stop


def _span(rows: SparseRows, row_slice: slice, num_entries: int, num_rows: int, dtype: Any) -> Block:
    """Returns a padded span, whose entries are a view if other rows' can serve as padding."""
    offsets = rows._offsets[row_slice.start : row_slice.stop + 1]
    first, end = int(offsets[0]), int(offsets[-1])
    start = max(first - rows._indices[first:].ctypes.data % xla_cpu.ALIGNMENT // 4, 0)

    def entries(array: np.ndarray | None, dtype: Any, fill: int) -> np.ndarray:
        if array is None:
            return _ones(num_entries, dtype)
        view = array[start : start + num_entries]
        is_ready = len(view) == num_entries and view.dtype == dtype
        return view if is_ready else _pad_aligned(array[start:end], num_entries, dtype, fill)

    def per_row(array: np.ndarray | None, fill: int) -> np.ndarray:
        if array is None:
            return _ones(num_rows, dtype)
        return _pad_aligned(array[row_slice], num_rows, dtype, fill)

    return Block(
        entries(rows._indices, np.int32, 0),
        entries(rows._values, dtype, 1),
        _pad_aligned(offsets - start, num_rows + 1, np.int32, end - start),
        per_row(rows.y, 1),
        per_row(rows.weights, 1),
        None if rows.base_margins is None else per_row(rows.base_margins, 0),
        np.int32(row_slice.stop - row_slice.start),
    )


def _pad_aligned(array: np.ndarray, length: int, dtype: Any, fill: int) -> np.ndarray:
    result = xla_cpu.aligned_empty((length,), dtype)
    result[: len(array)], result[len(array) :] = array, fill
    return result


@functools.lru_cache(4)
def _ones(length: int, dtype: Any) -> np.ndarray:
    return _pad_aligned(np.ones(0), length, dtype, 1)


def single_span(rows: SparseRows, plan: Plan, dtype: Any) -> Block:
    """Returns all the rows as one span, inside a trace."""
    num_entries, num_rows = len(rows._indices) + plan.padded_entries, len(rows) + plan.rows

    def padded(array: Any, length: int, dtype: Any, fill: int) -> Array:
        if array is None:
            return jnp.full(length, fill, dtype)
        return jnp.concatenate([array, jnp.full(length - len(array), fill, dtype)], dtype=dtype)

    return Block(
        padded(rows._indices, num_entries, np.int32, 0),
        padded(rows._values, num_entries, dtype, 1),
        padded(rows._offsets, num_rows + 1, np.int32, len(rows._indices)),
        padded(rows.y, num_rows, dtype, 1),
        padded(rows.weights, num_rows, dtype, 1),
        None if rows.base_margins is None else padded(rows.base_margins, num_rows, dtype, 0),
        np.int32(len(rows)),
    )


def block_at(span: Block, first: Array, plan: Plan) -> Block:
    """Returns the block that starts at row `first`."""
    ends = lax.dynamic_slice_in_dim(span.offsets, first, plan.rows + 1)
    start, step_ends = ends[0], ends[plan.batch_size :: plan.batch_size]
    fitting = jnp.sum(step_ends - start <= plan.entries, dtype=jnp.int32)
    if plan.axes:  # The devices take their steps together.
        fitting = lax.pmin(fitting, plan.axes)
    size = jnp.minimum(fitting * plan.batch_size, span.size - first)

    def per_row(array: Array) -> Array:
        return lax.dynamic_slice_in_dim(array, first, plan.rows)

    return Block(
        lax.dynamic_slice_in_dim(span.indices, start, plan.padded_entries),
        lax.dynamic_slice_in_dim(span.values, start, plan.padded_entries),
        jnp.minimum(ends, ends[size]) - start,
        per_row(span.y),
        per_row(span.weights),
        None if span.base_margins is None else per_row(span.base_margins),
        size,
    )


def rows_of_entries(block: Block) -> Array:
    """Returns each entry's row. Padding belongs to the row past the last."""
    starts = jnp.zeros(len(block.indices), jnp.int32).at[block.offsets[1:]].add(1, mode="drop")
    return jnp.cumsum(starts, dtype=jnp.int32)


def get_tile(scratch: Any, tile: Array) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, tile, keepdims=False), scratch)


def put_tile(scratch: Any, tile: Array, value: Any) -> Any:
    return jax.tree.map(lambda x, y: lax.dynamic_update_index_in_dim(x, y, tile, 0), scratch, value)


class Entries:
    """The entries of the step that starts at row `first`. They are contiguous in the block."""

    def __init__(
        self, block: Block, entry_rows: Array | None, first: Array, plan: Plan, table: Array
    ) -> None:
        self.block = block
        self.entry_rows = entry_rows
        self.first = first
        self.width = plan.tile
        self.num_features = len(table)
        self.model_axes = (1,) * (table.ndim - 2)
        # Unsigned positions spare XLA the test for a negative one.
        self.start = block.offsets[first].astype(jnp.uint32)
        self.count = block.offsets[first + plan.batch_size].astype(jnp.uint32) - self.start
        if plan.prefetches and table.nbytes <= xla_cpu.MAX_PREFETCHED_BYTES:
            self.start = self._start_after_prefetch(table)

    def _start_after_prefetch(self, table: Array) -> Array:
        """Returns `start`. Once in every `_PREFETCH_ENTRIES`, it first loads that many's slots."""

        def load(_: Array, start: Array) -> Array:
            ahead = lax.dynamic_slice_in_dim(self.block.indices, start, _PREFETCH_ENTRIES)
            return start + xla_cpu.prefetch(table, ahead)[0]

        end = self.start % _PREFETCH_ENTRIES + self.count
        is_due = (self.first == 0) | (end >= _PREFETCH_ENTRIES)
        return lax.fori_loop(jnp.uint32(0), is_due.astype(jnp.uint32), load, self.start)

    def loop(self, body: Callable[[Array, Any], Any], carry: Any, when: Any = True) -> Any:
        """Runs `carry = body(tile, carry)` on each tile, or on none."""
        tiles = (self.count + (self.width - 1)) // self.width
        return lax.fori_loop(jnp.uint32(0), jnp.where(when, tiles, 0), body, carry)

    def _slice(self, array: Array, tile: Array) -> Array:
        return lax.dynamic_slice_in_dim(array, self.start + tile * self.width, self.width)

    def _in_step(self, tile: Array) -> Array:
        # XLA widens an integer range to 64 bits, which halves the vectors.
        dtype = jnp.float32 if self.width <= _MAX_EXACT_FLOAT32 else jnp.int32
        remaining = (self.count - tile * self.width).astype(jnp.int32)
        return jnp.arange(self.width, dtype=dtype) < remaining.astype(dtype)

    def sources(self, tile: Array) -> Array:
        """Returns the indices to read. The padding is the next step's, which warms the cache."""
        return self._slice(self.block.indices, tile)

    def targets(self, tile: Array) -> Array:
        """Returns the indices to write. The padding is out of range, so its writes are dropped."""
        return jnp.where(self._in_step(tile), self.sources(tile), self.num_features)

    def are_stored(self, tile: Array) -> Array:
        return (self.targets(tile) < self.num_features).reshape(-1, *self.model_axes)

    def values(self, tile: Array) -> Array:
        values = jnp.where(self._in_step(tile), self._slice(self.block.values, tile), 0)
        return values.reshape(-1, *self.model_axes)

    def rows(self, tile: Array) -> Array:
        """Returns each entry's row within the batch."""
        assert self.entry_rows is not None
        return self._slice(self.entry_rows, tile).astype(jnp.uint32) - self.first
