"""The basic variables as linear functions of the others."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.core.linalg import times
from optax_ext._src.core.masks import first_true
from optax_ext._src.search.method import read


def largest(x: Array) -> Array:
    """Its place. Unlike a test for equality with the maximum, this survives being recomputed."""
    return jnp.argmax(x).astype(jnp.int32)


class Tableau(NamedTuple):
    """`z[basic] = slopes @ z[nonbasic]`, for z the columns and then the rows' totals."""

    slopes: Array
    basic: Array
    nonbasic: Array
    age: Array  # The pivots whose rounding it has gathered.

    @classmethod
    def of(cls, matrix: Array) -> Self:
        rows, columns = (lax.iota(jnp.int32, size) for size in matrix.shape)
        return cls(matrix, len(columns) + rows, columns, jnp.zeros((), jnp.int32))

    def spread(self, basic: Array, nonbasic: Array) -> Array:
        """From a number for each place, to one for each variable."""
        both, places = jnp.concatenate([basic, nonbasic]), jnp.concatenate([*self[1:3]])
        return jnp.zeros_like(both).at[places].set(both, unique_indices=True)

    def reduced(self, prices: Array) -> Array:
        """The linear function `prices · z`, in the nonbasic variables alone."""
        return prices[self.nonbasic] + jnp.sum(prices[self.basic][:, None] * self.slopes, 0)

    def implied(self, nonbasic: Array) -> Array:
        return times(self.slopes, nonbasic)

    def row(self, place: Array) -> Array:
        return read(self.slopes, place)

    def column(self, place: Array) -> Array:
        return lax.dynamic_index_in_dim(self.slopes, place, 1, False, allow_negative_indices=False)

    def pivoted(self, leaving: Array, entering: Array) -> "Tableau":
        """With the variables at these two places exchanged."""
        row, column = self.row(leaving), self.column(entering)
        left, entered = (
            lax.iota(jnp.int32, len(own)) == place for own, place in ((column, leaving), (row, entering))
        )
        row = jnp.where(entered, 1, -row) / read(row, entering)
        slopes = jnp.where(left[:, None] | entered[None], 0, self.slopes)
        return Tableau(
            slopes + jnp.where(left, 1, column)[:, None] * row[None],
            jnp.where(left, read(self.nonbasic, entering), self.basic),
            jnp.where(entered, read(self.basic, leaving), self.nonbasic),
            self.age + 1,
        )

    def rebased(self, wanted: Array, least_pivot: float) -> "Tableau":
        """With the `wanted` variables basic, but for any that depend on the rest.

        This is Gauss-Jordan elimination with partial pivoting, and takes one pivot for each
        variable that is not basic already.
        """

        def exchange(run: tuple[Tableau, Array]) -> tuple[Tableau, Array]:
            tableau, waiting = run
            entering = first_true(waiting)
            sizes = jnp.abs(tableau.column(entering))
            candidates = jnp.where(wanted[tableau.basic], 0, sizes)
            leaving = largest(candidates)
            sound = read(candidates, leaving) > least_pivot * sizes.max()
            tableau = lax.cond(sound, lambda: tableau.pivoted(leaving, entering), lambda: tableau)
            return tableau, waiting.at[entering].set(False)

        return lax.while_loop(lambda run: run[1].any(), exchange, (self, wanted[self.nonbasic]))[0]
