"""Kernels, as pytrees, so that a fitted model can cross `jit` and `vmap`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from optax_ext._src.core import checks
from optax_ext._src.core.linalg import times
from optax_ext._src.core.nodes import pytree_node

NAMES = "linear", "rbf", "poly"


@pytree_node
@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str = dataclasses.field(metadata={"static": True})  # One of `NAMES`, or "custom".
    degree: int = dataclasses.field(default=1, metadata={"static": True})
    gamma: Any = None
    coef0: Any = None
    function: jax.tree_util.Partial | None = None

    def origin(self, x: Array) -> Array:
        """Where the kernel allows, rows are measured from their mean, or their products cancel."""
        return x.mean(axis=0) if self.name == "rbf" else jnp.zeros_like(x[0])

    def __call__(self, a: Array, b: Array) -> Array:
        """Between each row of `a` and each of `b`."""
        if self.function is not None:
            return jax.vmap(jax.vmap(self._pair, (None, 0)), (0, None))(a, b)
        products = times(a, b.T)
        if self.name == "rbf":
            squares = jnp.sum(a * a, axis=1)[:, None] + jnp.sum(b * b, axis=1)[None]
            return jnp.exp(self.gamma * jnp.minimum(2 * products - squares, 0))
        if self.name == "poly":
            return (self.gamma * products + self.coef0) ** self.degree
        return products

    def _pair(self, a: Array, b: Array) -> Array:
        function: Any = self.function
        checks.takes("kernel", function, 2, "It is called with two rows.")
        found = function(a, b)
        if jnp.shape(found):
            raise ValueError(
                f"kernel must return one number for two rows, got shape {jnp.shape(found)}."
            )
        return jnp.asarray(found, a.dtype)
