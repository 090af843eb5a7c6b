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
from optax_ext._src.core.numerics import safe_sqrt

# Ours. An outlier then counts as a value some ten deviations out, and a column that really has
# grown a thousandfold is followed within ten rows.
_MAX_GROWTH = 2
_ROUNDING = 4 * np.finfo(np.float64).eps  # A spread of a few last bits, as of 0.3 and 0.1 + 0.2.


def namespace(*arrays: Any) -> Any:
    return jnp if is_traced(arrays) else np


class Moments(NamedTuple):
    """Each field has one entry for each column, and may have a first axis of rows."""

    origin: Any  # The first value that had any weight, or 0 where columns are not centred.
    weight: Any  # Σ w.
    total: Any  # Σ w (x − origin).
    squares: Any  # Σ w (x − origin)².
    reach: Any  # The largest |x − origin| that `winsorized` has let through.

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
        origin, terms = self._terms(x, weights, centred)
        origin, reach = (
            namespace(origin, self).broadcast_to(field, (len(x) + 1, len(field)))
            for field in (origin, self.reach)
        )
        weight, total, squares = map(_running_sum, self[1:4], terms)
        return Moments(origin, weight, total, squares, reach)

    def plus(self, x: Any, weights: Any, centred: bool) -> "Moments":
        """Only those after the last row. This is quicker, but its rounding depends on the cuts."""
        origin, terms = self._terms(x, weights, centred)
        weight, total, squares = map(np.add, self[1:4], (term.sum(axis=0) for term in terms))
        return Moments(origin, weight, total, squares, self.reach)

    def winsorized(self, x: Any, weights: Any, centred: bool) -> tuple["Moments", Any]:
        """`x`, with no value more than twice as far from the origin as any before it.

        Weights keep their size when a deviation changes, so one stray cell would otherwise undo
        what was learnt. The moments that are returned have the new `reach`, and no other change.
        """
        xp = namespace(self, x, weights)
        origin, _, shifted = self._shifted(x, weights, centred)
        reach, sizes = (_limited_in_a_trace if xp is jnp else _limited)(self.reach, abs(shifted))
        return self._replace(reach=reach), xp.where(
            sizes < abs(shifted), origin + xp.sign(shifted) * sizes, x
        )

    def _shifted(self, x: Any, weights: Any, centred: bool) -> tuple[Any, Any, Any]:
        """The origin, which cells count, and their differences from it."""
        xp = namespace(self, x, weights)
        counts = (weights[:, None] > 0) & ~xp.isnan(x)
        origin = self.origin
        if centred and (xp is jnp or not self.weight.all()):
            # Not `argmax`, whose type is settled only after `jax.enable_x64` has ended.
            is_first = counts & (counts.cumsum(axis=0, dtype="i4") == 1)
            origin = xp.where(self.weight == 0, xp.where(is_first, x, 0).sum(axis=0), origin)
        return origin, counts, xp.where(counts, x - origin, 0)

    def _terms(self, x: Any, weights: Any, centred: bool) -> tuple[Any, tuple[Any, ...]]:
        origin, counts, shifted = self._shifted(x, weights, centred)
        weights = namespace(counts, weights).where(counts, weights[:, None], 0)
        weighted = weights * shifted
        return origin, (weights, weighted, weighted * shifted)

    def at(self, rows: int | slice) -> "Moments":
        return Moments(*(field[rows] for field in self))

    def centre_and_scale(self, centred: bool) -> tuple[Any, Any]:
        """The mean and the standard deviation, or else 0 and the root mean square."""
        inverse = divided(1, self.weight)
        mean = self.total * inverse * centred
        variance = (self.squares * inverse - mean * mean).clip(0)
        deviation = safe_sqrt(variance) if is_traced(variance) else np.sqrt(variance)
        centre = self.origin * (self.weight > 0) + mean
        return centre, deviation * (deviation > _ROUNDING * abs(centre))


def _limit(reach: Any) -> Any:
    return namespace(reach).where(reach > 0, _MAX_GROWTH * reach, np.inf)


def _limited(reach: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The last reach, and each size cut to its limit. Each round settles one more cut."""
    largest = sizes.max(axis=0, initial=0)
    if (largest <= _MAX_GROWTH * reach).all():
        return np.maximum(reach, largest), sizes
    limited = sizes
    while True:
        reaches = np.maximum.accumulate(np.concatenate([reach[None], limited]))
        earlier, limited = limited, np.minimum(sizes, _limit(reaches[:-1]))
        if np.array_equal(limited, earlier, equal_nan=True):
            return reaches[-1], limited


def _limited_in_a_trace(reach: Any, sizes: Any) -> tuple[Any, Any]:
    def row(reach: Any, sizes: Any) -> tuple[Any, Any]:
        limited = jnp.minimum(sizes, _limit(reach))
        return jnp.maximum(reach, limited), limited

    return lax.scan(row, reach, sizes)


def _running_sum(start: Any, terms: Any) -> Any:
    """Along the rows, which are made adjacent in memory, since NumPy is slow across them."""
    return namespace(start, terms).concatenate([start[:, None], terms.T], 1).cumsum(axis=1).T


def divided(numerator: Any, denominator: Any) -> Any:
    """The quotient, or 0 where the denominator is 0, as for a column that has never varied."""
    xp = namespace(numerator, denominator)
    return numerator / xp.where(denominator == 0, xp.inf, denominator)
