"""Running weighted means and standard deviations, in float64.

The sums are of differences from a column's first value (the shifted-data algorithm of Chan, Golub
and LeVeque, 1983), so an offset costs no digits. NumPy adds them in order, so no cut in the stream
changes a bit. The functions take NumPy arrays, or tracers under `jax.enable_x64`.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._src.core.checks import is_traced


def namespace(*arrays: Any) -> Any:
    return jnp if is_traced(arrays) else np


class Moments(NamedTuple):
    """Each field has one entry for each column, and may have a first axis of rows."""

    origin: Any  # The first value that had any weight, or 0 where columns are not centred.
    weight: Any  # Σ w.
    total: Any  # Σ w (x − origin).
    squares: Any  # Σ w (x − origin)².

    @classmethod
    def zeros(cls, num_columns: int) -> Self:
        return cls(*np.zeros((len(cls._fields), num_columns)))

    @classmethod
    def from_bits(cls, bits: Any) -> Self:
        if is_traced(bits):
            return cls(*lax.bitcast_convert_type(bits, jnp.float64))
        return cls(*np.array(bits, order="C").view(np.float64)[..., 0])

    def bits(self) -> Any:
        """As pairs of uint32, which a state can hold without JAX rounding them to float32."""
        if is_traced(self):
            return lax.bitcast_convert_type(jnp.stack(self), jnp.uint32)
        return np.stack(self)[..., None].view(np.uint32)

    def running(self, x: Any, weights: Any, centred: bool) -> "Moments":
        """The moments before each row of `x` and after the last. NaN is a missing value."""
        xp = namespace(self, x, weights)
        counts = (weights[:, None] > 0) & ~xp.isnan(x)
        origin = self.origin
        if centred and (xp is jnp or not self.weight.all()):
            # Not `argmax`, whose type is settled only after `jax.enable_x64` has ended.
            is_first = counts & (counts.cumsum(axis=0, dtype="i4") == 1)
            origin = xp.where(self.weight == 0, xp.where(is_first, x, 0).sum(axis=0), origin)
        weights, shifted = xp.where(counts, weights[:, None], 0), xp.where(counts, x - origin, 0)
        terms = (weights, weights * shifted, weights * shifted * shifted)
        weight, total, squares = (
            xp.cumsum(xp.concatenate([start[None], term]), axis=0)
            for start, term in zip(self[1:], terms, strict=True)
        )
        return Moments(xp.where(weight > 0, origin, 0), weight, total, squares)

    def at(self, rows: int | slice) -> "Moments":
        return Moments(*(field[rows] for field in self))

    def centre_and_scale(self, centred: bool) -> tuple[Any, Any]:
        """The mean and the standard deviation, or else 0 and the root mean square."""
        xp = namespace(self)
        mean_square = divided(self.squares, self.weight)
        mean = divided(self.total, self.weight) if centred else xp.zeros_like(mean_square)
        variance = mean_square - mean * mean
        # The root of 0 has no derivative.
        scale = xp.where(variance <= 0, 0, xp.sqrt(xp.where(variance <= 0, 1, variance)))
        return self.origin + mean, scale


def divided(numerator: Any, denominator: Any) -> Any:
    """The quotient, or 0 where the denominator is 0, as for a column that has never varied."""
    xp = namespace(numerator, denominator)
    return numerator / xp.where(denominator == 0, xp.inf, denominator)
