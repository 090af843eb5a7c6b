"""What the augmented Lagrangian adds to the objective (Hestenes, Powell and Rockafellar)."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array


class Penalty(NamedTuple):
    """`y·c + ρ c² / 2` for each constraint. That of an inequality is level where it would rise."""

    duals: Array  # y.
    weights: Array  # ρ.

    def gaps(self, values: Array, is_ineq: np.ndarray) -> Array:
        """0 where a constraint holds, and is active or has no multiplier."""
        least = -self.duals / self.weights
        return jnp.where(is_ineq & (values < least), least, values)

    def value(self, values: Array, is_ineq: np.ndarray) -> Array:
        gaps = self.gaps(values, is_ineq)
        return jnp.sum(gaps * (self.duals + self.weights * gaps / 2))

    def slopes(self, values: Array, is_ineq: np.ndarray, rate: Array | float = 1.0) -> Array:
        """Of `value`, and so the next multipliers. A `rate` below 1 goes part of the way."""
        duals = self.duals + rate * self.weights * values
        return jnp.where(is_ineq, jnp.maximum(duals, 0), duals)
