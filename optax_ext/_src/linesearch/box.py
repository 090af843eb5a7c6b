"""Bounds on a flat vector."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Box(NamedTuple):
    lower: Array
    upper: Array

    def clip(self, x: Array) -> Array:
        return jnp.clip(x, self.lower, self.upper)

    def ahead(self, direction: Array) -> Array:
        """The bound that each coordinate is heading for."""
        return jnp.where(direction > 0, self.upper, self.lower)

    def rooms(self, x: Array, direction: Array) -> Array:
        """The step at which each coordinate meets its bound."""
        still = direction == 0
        return jnp.where(
            still, jnp.inf, (self.ahead(direction) - x) / jnp.where(still, 1, direction)
        )

    def along(self, x: Array, step: Array, direction: Array) -> Array:
        """`x + step·direction`, exactly on each bound that it reaches."""
        reached = step >= self.rooms(x, direction)
        return jnp.where(reached, self.ahead(direction), self.clip(x + step * direction))

    def projected_gradient(self, x: Array, grad: Array) -> Array:
        """A coordinate held by its bound is its own condition, so that it follows that bound."""
        bound = self.ahead(-grad)
        return jnp.where(x == bound, x - bound, grad)
