"""Running sums that keep their rounding error (Kahan summation).

A plain float32 sum of equal terms is 1% off after 2²⁰ of them and stops growing soon after 2²⁴,
which is the first minute of a click log.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array


class Sum(NamedTuple):
    high: Array  # The sum, rounded.
    low: Array  # What the rounding dropped.

    @classmethod
    def of(cls, value: Array) -> Self:
        return cls(value, jnp.zeros_like(value))

    def plus(self, term: Array) -> "Sum":
        term = term + self.low
        high = self.high + term
        return Sum(high, term - (high - self.high))

    def since(self, earlier: "Sum") -> Array:
        """What was added after the reading `earlier`, however large the sum has grown."""
        return (self.high - earlier.high) + (self.low - earlier.low)

    def unless(self, condition: Array, value: Array | float) -> "Sum":
        """This sum, restarted from `value` where `condition` holds."""
        return Sum(jnp.where(condition, value, self.high), jnp.where(condition, 0, self.low))
