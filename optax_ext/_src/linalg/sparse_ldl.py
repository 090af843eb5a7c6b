"""LDLᵀ of a sparse symmetric matrix, in an order that is fixed beforehand."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ext._src.compat import scalar_loops
from optax_ext._src.compat.scalar_loops import Memory
from optax_ext._src.linalg.sparse_ordering import Pattern

# Our own. A pivot within this many eps of the terms that cancelled in it counts as 0.
PIVOT_ROUNDINGS = 1000


class Factor(NamedTuple):
    lower: Array  # L's entries, with 0 on its diagonal.
    inverse_pivots: Array
    has_inertia: Array  # Whether each pivot had the sign that was expected of it.


class _Column(NamedTuple):
    """A column of the Schur complement, when its turn comes."""

    pivot: Array
    terms: Array  # The sum of the sizes of the pivot's terms.
    largest: Array  # The size of its largest entry.


def factorize(pattern: Pattern, entries: Array, min_pivots: Array) -> Factor:
    """Returns the factor of a quasi-definite matrix, which exists in any order (Vanderbei, 1995).

    Its lower triangle has `entries` in `pattern`. Each unknown's pivot is given the sign of its
    `min_pivots`, and at least that size. Rounding can take that from it.
    """
    floors = min_pivots[pattern.order]

    def invert(column: _Column, floor: Array) -> Array:
        return jnp.sign(floor) / jnp.maximum(jnp.abs(column.pivot), jnp.abs(floor))

    lower, inverse_pivots, pivots = _left_looking(pattern, entries, floors, invert)
    return Factor(lower, inverse_pivots, (pivots * jnp.sign(floors) > 0).all())


def factorize_indefinite(pattern: Pattern, entries: Array, signs: Array) -> tuple[Array, Array]:
    """Returns L and the inverse pivots of an equilibrated matrix, whose signs are its inertia.

    A column that is 0 but for rounding is dropped: its inverse pivot is 0. Any other pivot is
    raised to √eps of its column, which refinement makes up for (static pivoting: Li and Demmel,
    1998). If rounding hides its sign, it takes that in `signs`, in the order of elimination.
    """
    eps = float(jnp.finfo(entries.dtype).eps)

    def invert(column: _Column, sign: Array) -> Array:
        noise = PIVOT_ROUNDINGS * eps * column.terms
        size = jnp.abs(column.pivot)
        is_null = (size <= noise) & (jnp.square(column.largest) <= noise * column.terms)
        sign = jnp.where(size <= noise, sign, jnp.sign(column.pivot))
        return jnp.where(is_null, 0, sign / jnp.maximum(size, eps**0.5 * column.largest))

    return _left_looking(pattern, entries, signs, invert)[:2]


def _left_looking(
    pattern: Pattern, entries: Array, settings: Array, invert: Callable[[_Column, Array], Array]
) -> tuple[Array, Array, Array]:
    """Returns L, each `invert(column, setting)`, and the pivots as they were computed."""

    def eliminate(memory: Memory, step: Array, carry: Any) -> Any:
        entries, inverse_pivots, work = carry

        def subtract_column(memory: Memory, position: Array, carry: Any) -> Any:
            work, terms = carry
            first = memory.get(pattern.by_row, position)
            column, entry = memory.get(pattern.columns, first), memory.get(entries, first)
            multiple = entry * memory.get(inverse_pivots, column)

            def subtract(memory: Memory, entry: Array, work: Array) -> Array:
                row = memory.get(pattern.rows, entry)
                return memory.add(work, row, -multiple * memory.get(entries, entry))

            stop = memory.get(pattern.column_offsets, column + 1)
            return memory.loop(first, stop, subtract, work), terms + jnp.abs(multiple * entry)

        # A loop that both read and cleared `work` would make jax 0.10 copy it for each entry.
        def scatter(memory: Memory, entry: Array, work: Array) -> Array:
            return memory.put(work, memory.get(pattern.rows, entry), memory.get(entries, entry))

        def gather(memory: Memory, entry: Array, carry: Any) -> Any:
            entries, largest = carry
            value = memory.get(work, memory.get(pattern.rows, entry))
            return memory.put(entries, entry, value), jnp.maximum(largest, jnp.abs(value))

        start, stop = (memory.get(pattern.column_offsets, step + end) for end in (0, 1))
        work = memory.loop(start, stop, scatter, work)
        first, last = (memory.get(pattern.row_offsets, step + end) for end in (0, 1))
        work, terms = memory.loop(first, last - 1, subtract_column, (work, zero))
        entries, largest = memory.loop(start, stop, gather, (entries, zero))
        pivot = memory.get(entries, start)
        inverse = invert(
            _Column(pivot, terms + jnp.abs(pivot), largest), memory.get(settings, step)
        )
        return entries, memory.put(inverse_pivots, step, inverse), work

    zero: Any = np.zeros((), entries.dtype)
    zeros = jnp.zeros_like(settings)
    entries, inverse_pivots, _ = scalar_loops.loop(len(zeros), eliminate, (entries, zeros, zeros))
    lower = jnp.where(pattern.rows == pattern.columns, 0, entries * inverse_pivots[pattern.columns])
    return lower, inverse_pivots, entries[pattern.column_offsets[:-1]]


def solve(pattern: Pattern, lower: Array, inverse_pivots: Array, b: Array) -> Array:
    count = len(lower)

    def substitute(memory: Memory, entry: Array, x: Array, source: Array, target: Array) -> Array:
        term = memory.get(lower, entry) * memory.get(x, memory.get(source, entry))
        return memory.add(x, memory.get(target, entry), -term)

    def forward(memory: Memory, entry: Array, x: Array) -> Array:
        return substitute(memory, entry, x, pattern.columns, pattern.rows)

    def backward(memory: Memory, number: Array, x: Array) -> Array:
        return substitute(memory, count - 1 - number, x, pattern.rows, pattern.columns)

    x = scalar_loops.loop(count, forward, b[pattern.order]) * inverse_pivots
    return scalar_loops.loop(count, backward, x)[pattern.steps]
