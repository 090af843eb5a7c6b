"""A weighted sum of squares, `‖y − X w‖² / 2`, in the two forms that coordinate steps can use.

They are the naive and the covariance updates of Friedman, Hastie and Tibshirani (2010), sections
2.1 and 2.2. Each has a cache, from which a step reads its correlation `xⱼ·(y − X w)`, and from
which it then subtracts a multiple of `rows[j]`.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._src.compat import platforms
from optax_ext._src.core.numerics import safe_sqrt
from optax_ext._src.linalg.products import matmul, sliced_dot

# Our own (bench/sklearn_models.py). XᵀX is summed over blocks of rows, in strips of columns.
CPU_BLOCK_ROWS = 256
ACCELERATOR_BLOCK_ROWS = 2**16
STRIP_WIDTH = 128
MAX_STRIPS = 4


class WeightedRows(NamedTuple):
    rows: Array  # [X y].
    weights: Array


class CentredRows(NamedTuple):
    """The sum of squares before `NaiveUpdates` takes roots, which have no derivative at 0.

    Its products are sums, into which XLA fuses the centring. A matrix product would copy X for it.
    """

    x: Array
    centre: Array
    y: Array  # Centred.
    weights: Array

    @property
    def null_cache(self) -> Array:
        return self.y

    def cache(self, w: Array) -> Array:
        return self.y - jnp.sum((self.x - self.centre[None]) * w[None], axis=1)

    def correlations(self, cache: Array) -> Array:
        return jnp.sum((self.x - self.centre[None]) * (self.weights * cache)[:, None], axis=0)

    def loss(self, w: Array, cache: Array) -> Array:
        return jnp.sum(self.weights * cache * cache) / 2

    def for_steps(self) -> "NaiveUpdates":
        roots = safe_sqrt(self.weights)
        # Without the barriers XLA writes out X three times, to share steps with the other sums.
        centre = lax.optimization_barrier(self.centre)
        rows = lax.optimization_barrier(((self.x - centre[None]) * roots[:, None]).T)
        return NaiveUpdates(rows, self.y * roots, jnp.sum(rows * rows, axis=1))


class NaiveUpdates(NamedTuple):
    """The cache holds the residuals."""

    rows: Array  # Xᵀ.
    y: Array
    squared_norms: Array  # Of X's columns.

    @property
    def y_squared(self) -> Array:
        return jnp.sum(self.y * self.y)

    def cache(self, w: Array) -> Array:
        return self.y - matmul(w, self.rows)

    def correlation(self, cache: Array, index: Array) -> Array:
        return sliced_dot(self.rows[index], cache)

    def correlations(self, cache: Array) -> Array:
        return matmul(self.rows, cache)

    def loss(self, w: Array, cache: Array) -> Array:
        return jnp.sum(cache * cache) / 2

    def loss_rounding(self, loss: Array, size: Array) -> Array:
        """Returns the loss's rounding error over eps, if `y` and the terms of `X w` have `size`."""
        return size * jnp.sqrt(2 * loss)

    def active_correlations(self, cache: Array, order: Array, count: Array) -> Array:
        """Returns correlations of which only those at `order[:count]` need be right."""

        def body(index: Array, correlations: Array) -> Array:
            return correlations.at[order[index]].set(self.correlation(cache, order[index]))

        return lax.fori_loop(jnp.int32(0), count, body, jnp.zeros_like(self.squared_norms))

    def curvature(self, direction: Array, cache_change: Array) -> Array:
        """Returns `‖X direction‖²`, given `cache_change = direction @ rows`."""
        return jnp.sum(cache_change * cache_change)


class CovarianceUpdates(NamedTuple):
    """The cache holds the correlations, so a step does not depend on the number of rows."""

    rows: Array  # XᵀX.
    moments: Array  # Xᵀy.
    y_squared: Array  # yᵀy.
    squared_norms: Array

    @classmethod
    def of(
        cls, get_rows: Callable[[Array, int], WeightedRows], num_rows: int, width: int
    ) -> "CovarianceUpdates":
        """Returns the datafit. `get_rows(start, size)` gives rows, which are never all held."""
        on_cpu = platforms.is_cpu()
        size = min(CPU_BLOCK_ROWS if on_cpu else ACCELERATOR_BLOCK_ROWS, num_rows)
        # Only the strips on and above the diagonal are multiplied.
        num_strips = min(1 + width // STRIP_WIDTH, MAX_STRIPS)
        cuts = list(itertools.pairwise(np.linspace(0, width + 1, num_strips + 1, dtype=int)))

        def strips(block: WeightedRows) -> list[Array]:
            weighted = block.rows * block.weights[:, None]
            return [matmul(weighted[:, a:b].T, block.rows[:, a:]) for a, b in cuts]

        def add_block(sums: list[Array], start: Array) -> tuple[list[Array], None]:
            return jax.tree.map(jnp.add, sums, strips(get_rows(start, size))), None

        first = 1 + (num_rows - 1) % size
        starts = jnp.arange(first, num_rows, size, dtype=jnp.int32)
        sums, _ = lax.scan(jax.checkpoint(add_block), strips(get_rows(jnp.int32(0), first)), starts)
        padded = [jnp.pad(strip, ((0, 0), (width + 1 - strip.shape[1], 0))) for strip in sums]
        upper = jnp.triu(jnp.concatenate(padded))
        gram = upper + jnp.triu(upper, 1).T
        return cls(gram[:-1, :-1], gram[-1, :-1], gram[-1, -1], jnp.diagonal(gram)[:-1])

    @property
    def null_cache(self) -> Array:
        return self.moments

    def cache(self, w: Array) -> Array:
        return self.moments - matmul(self.rows, w)

    def correlation(self, cache: Array, index: Array) -> Array:
        return cache[index]

    def correlations(self, cache: Array) -> Array:
        return cache

    def loss(self, w: Array, cache: Array) -> Array:
        return jnp.maximum(self.y_squared - jnp.sum(w * (self.moments + cache)), 0) / 2

    def loss_rounding(self, loss: Array, size: Array) -> Array:
        # The loss is a difference of sums as large as yᵀy.
        return size * size

    def active_correlations(self, cache: Array, order: Array, count: Array) -> Array:
        return cache

    def curvature(self, direction: Array, cache_change: Array) -> Array:
        return jnp.sum(direction * cache_change)


QuadraticDatafit = NaiveUpdates | CovarianceUpdates
DifferentiableDatafit = CentredRows | CovarianceUpdates
