"""The weighted Gram matrix XᵀX, whole or row by row, from blocks of X that are never all held."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._src.compat import platforms
from optax_ext._src.linalg.products import matmul
from optax_ext._src.tracing import interrupts

# Our own (bench/sklearn_models.py). XᵀX is summed over blocks of rows, in strips of columns.
CPU_BLOCK_ROWS = 256
ACCELERATOR_BLOCK_ROWS = 2**16
STRIP_WIDTH = 96
MAX_STRIPS = 6
# So many of its rows are computed together. With fewer, the time is that of reading X.
ROWS_PER_PASS = 64
CPU_BLOCK_ROWS_PER_PASS = 1024
CPU_BLOCK_ROWS_PER_VECTOR = 32  # A product with a vector is quickest on a block that stays cached.


class WeightedRows(NamedTuple):
    rows: Array
    weights: Array


class Blocks(NamedTuple):
    """A matrix of this `shape`, of which `get(start, size)` returns some rows."""

    get: Callable[[Array, int], WeightedRows]
    shape: tuple[int, int]

    def total(self, function: Callable[[WeightedRows], Any], cpu_block_rows: int) -> Any:
        """Returns the sum of `function` over blocks of rows."""
        num_rows = self.shape[0]
        size = min(cpu_block_rows if platforms.is_cpu() else ACCELERATOR_BLOCK_ROWS, num_rows)

        def add_block(sums: Any, start: Array) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, sums, function(self.get(start, size))), None

        first = 1 + (num_rows - 1) % size
        starts = jnp.arange(first, num_rows, size, dtype=jnp.int32)
        sums = function(self.get(jnp.int32(0), first))
        return lax.scan(jax.checkpoint(add_block), sums, starts)[0]


def whole(blocks: Blocks) -> Array:
    """Returns XᵀX. Only the strips on and above the diagonal are multiplied."""
    width = blocks.shape[1]
    num_strips = min(1 + width // STRIP_WIDTH, MAX_STRIPS)
    cuts = list(itertools.pairwise(np.linspace(0, width, num_strips + 1, dtype=int)))

    def strips(block: WeightedRows) -> list[Array]:
        weighted = block.rows * block.weights[:, None]
        return [matmul(weighted[:, a:b].T, block.rows[:, a:]) for a, b in cuts]

    sums = blocks.total(strips, CPU_BLOCK_ROWS)
    padded = [jnp.pad(strip, ((0, 0), (width - strip.shape[1], 0))) for strip in sums]
    upper = jnp.triu(jnp.concatenate(padded))
    return upper + jnp.triu(upper, 1).T


class KnownRows(NamedTuple):
    """The rows of XᵀX for the features that have entered the model, and 0 for the others.

    See Friedman, Hastie and Tibshirani (2010), section 2.2.
    """

    rows: Array
    is_known: Array

    @classmethod
    def empty(cls, like: Array) -> "KnownRows":
        return cls(jnp.zeros((len(like), len(like)), like.dtype), jnp.zeros(len(like), bool))

    def extend(self, blocks: Blocks, is_needed: Array, scores: Array) -> "KnownRows":
        """Adds the needed rows, and fills up each pass with those of the highest `scores`."""
        priority = jnp.where(is_needed, jnp.inf, jnp.nan_to_num(scores))

        def add_rows(known: KnownRows) -> KnownRows:
            unknown_first = jnp.where(known.is_known, -jnp.inf, priority)
            new = lax.top_k(unknown_first, min(ROWS_PER_PASS, len(priority)))[1]

            def products(block: WeightedRows) -> Array:
                columns = block.rows.at[:, new].get(mode="promise_in_bounds")
                return matmul((columns * block.weights[:, None]).T, block.rows)

            rows = blocks.total(products, CPU_BLOCK_ROWS_PER_PASS)
            return KnownRows(known.rows.at[new].set(rows), known.is_known.at[new].set(True))

        def lacks_rows(known: KnownRows) -> Array:
            return jnp.any(is_needed & ~known.is_known)

        return interrupts.while_loop(lacks_rows, add_rows, self)
