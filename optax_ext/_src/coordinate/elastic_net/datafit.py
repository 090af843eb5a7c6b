"""A weighted sum of squares, `‖y − X w‖² / 2`, in the two forms that coordinate steps can use.

They are the naive and the covariance updates of Friedman, Hastie and Tibshirani (2010), sections
2.1 and 2.2. Each has a cache, from which a step reads its correlation `xⱼ·(y − X w)`, and from
which it then subtracts a multiple of `rows[j]`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.coordinate.elastic_net import gram
from optax_ext._src.coordinate.elastic_net.gram import Blocks, WeightedRows
from optax_ext._src.core.numerics import safe_sqrt
from optax_ext._src.linalg.products import matmul, sliced_dot


class CentredRows(NamedTuple):
    """The sum of squares before `NaiveUpdates` takes roots, which have no derivative at 0.

    Its products are sums, into which XLA fuses the centring. A matrix product would copy X for it.
    """

    x: Array
    centre: Array
    y: Array  # Centred.
    weights: Array

    def _product(self, w: Array) -> Array:
        return jnp.sum((self.x - self.centre[None]) * w[None], axis=1)

    def cache(self, w: Array) -> Array:
        return self.y - self._product(w)

    def quadratic_form(self, w: Array) -> Array:
        """Returns `‖X w‖²`."""
        product = self._product(w)
        return jnp.sum(self.weights * product * product)

    def correlations(self, cache: Array) -> Array:
        return jnp.sum((self.x - self.centre[None]) * (self.weights * cache)[:, None], axis=0)

    def loss(self, w: Array, cache: Array) -> Array:
        return jnp.sum(self.weights * cache * cache) / 2

    def column(self, index: Array) -> "CentredRows":
        x, centre = (lax.dynamic_slice_in_dim(a, index, 1, a.ndim - 1) for a in self[:2])
        return self._replace(x=x, centre=centre)

    def blocks(self, *, with_y: bool = False) -> Blocks:
        def get(start: Array, size: int) -> WeightedRows:
            x, y, weights = (
                lax.dynamic_slice_in_dim(a, start, size) for a in (self.x, self.y, self.weights)
            )
            x -= self.centre[None]
            return WeightedRows(jnp.column_stack([x, y]) if with_y else x, weights)

        return Blocks(get, (len(self.x), len(self.centre) + with_y))

    def naive_updates(self) -> "NaiveUpdates":
        roots = safe_sqrt(self.weights)
        rows = (self.x - self.centre[None]).T * roots[None]
        # A vector has one layout. XLA would give a matrix several, and copy it for each.
        rows = lax.optimization_barrier(rows.ravel()).reshape(rows.shape)
        return NaiveUpdates(rows, self.y * roots, jnp.sum(rows * rows, axis=1))

    def covariance_updates(self) -> "CovarianceUpdates":
        matrix = gram.whole(self.blocks(with_y=True))
        diagonal = jnp.diagonal(matrix)
        return CovarianceUpdates(matrix[:-1, :-1], matrix[-1, :-1], diagonal[-1], diagonal[:-1])

    def covariance_updates_without_rows(self) -> "CovarianceUpdates":
        """Returns the datafit for a caller that fills in `rows` from `gram.KnownRows`."""

        def products(block: WeightedRows) -> tuple[Array, Array]:
            rows, weights = block
            return matmul(weights * rows[:, -1], rows), matmul(weights, rows * rows)

        moments, norms = self.blocks(with_y=True).total(products, gram.CPU_BLOCK_ROWS_PER_VECTOR)
        return CovarianceUpdates(self.x[:0], moments[:-1], norms[-1], norms[:-1])


class NaiveUpdates(NamedTuple):
    """The cache holds the residuals."""

    rows: Array  # Xᵀ.
    y: Array
    squared_norms: Array  # Of X's columns.

    @property
    def y_squared(self) -> Array:
        return jnp.sum(self.y * self.y)

    @property
    def null_cache(self) -> Array:
        return self.y

    def correlation(self, cache: Array, index: Array) -> Array:
        return sliced_dot(self.rows[index], cache)

    def correlations(self, cache: Array) -> Array:
        return matmul(self.rows, cache)

    def loss(self, w: Array, cache: Array) -> Array:
        return jnp.sum(cache * cache) / 2

    def loss_rounding(self, loss: Array, size: Array) -> Array:
        """Returns the loss's rounding error over eps, if `y` and the terms of `X w` have `size`."""
        return size * jnp.sqrt(2 * loss)

    def correlations_at(self, cache: Array, features: Array, count: Array) -> Array:
        """Returns those of `features`, of which only the first `count` need be right."""

        def body(index: Array, correlations: Array) -> Array:
            return correlations.at[index].set(self.correlation(cache, features[index]))

        return lax.fori_loop(jnp.int32(0), count, body, jnp.zeros(len(features), cache.dtype))

    def curvature(self, direction: Array, features: Array, cache_change: Array) -> Array:
        """Returns `‖X direction‖²`, given `cache_change = direction @ rows[features]`."""
        return jnp.sum(cache_change * cache_change)


class CovarianceUpdates(NamedTuple):
    """The cache holds the correlations, so a step does not depend on the number of rows."""

    rows: Array  # XᵀX.
    moments: Array  # Xᵀy.
    y_squared: Array  # yᵀy.
    squared_norms: Array

    @property
    def null_cache(self) -> Array:
        return self.moments

    def cache(self, w: Array) -> Array:
        return self.moments - matmul(self.rows, w)

    def quadratic_form(self, w: Array) -> Array:
        return matmul(w, matmul(self.rows, w))

    def correlation(self, cache: Array, index: Array) -> Array:
        return cache[index]

    def correlations(self, cache: Array) -> Array:
        return cache

    def loss(self, w: Array, cache: Array) -> Array:
        return jnp.maximum(self.y_squared - jnp.sum(w * (self.moments + cache)), 0) / 2

    def loss_rounding(self, loss: Array, size: Array) -> Array:
        # The loss is a difference of sums as large as yᵀy.
        return size * size

    def correlations_at(self, cache: Array, features: Array, count: Array) -> Array:
        return cache[features]

    def curvature(self, direction: Array, features: Array, cache_change: Array) -> Array:
        return jnp.sum(direction * cache_change[features])


QuadraticDatafit = NaiveUpdates | CovarianceUpdates
DifferentiableDatafit = CentredRows | CovarianceUpdates
