"""When a method that repeats one ascending map has reached its fixed point.

A slow map moves little while it is still far away. So the default test multiplies the next move by
the number of steps that its rate leaves to go.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optax_ext._src.core import convergence, trees
from optax_ext._src.core.patience import Patience
from optax_ext._src.core.protocol import first_status
from optax_ext._src.core.status import Status
from optax_ext._src.core.types import PyTree


class Settling(NamedTuple):
    extent: PyTree  # The largest size that each parameter has had, up to 1.
    stride: Array  # The next move, as a share of the parameters.
    peak: Array  # The highest value.
    calm: Array  # Whether the last step passed the test. One alone may be a passing transient.
    patience: Patience

    @classmethod
    def begun(cls, params: PyTree, value: Any = 0) -> "Settling":
        extent = jax.tree.map(lambda x: convergence.extended(jnp.zeros_like(x), x), params)
        stride, peak = (jnp.array(own, trees.scalar_type(params)) for own in (0, value))
        return cls(extent, stride, peak, jnp.array(False), Patience.begun(peak))

    def share(self, params: PyTree, move: PyTree, eps: float) -> Array:
        """An entry near 0 is as uncertain as the rounding of the largest in its array makes it."""

        def own(x: Array, move: Array, extent: Array) -> Array:
            floor = eps**0.25 * jnp.max(jnp.abs(x), initial=0) + eps**0.5 * extent
            return jnp.abs(move) / (jnp.abs(x) + floor + jnp.finfo(x.dtype).tiny)

        return trees.largest(own, params, move, self.extent)

    def fell(self, params: PyTree, move: PyTree, value: Array, eps: float) -> Array:
        """Whether `value`, reached by `move`, is below the peak by more than rounding."""
        lower = self.peak - value > eps**0.6 * (jnp.abs(self.peak) + 1)
        return lower & (self.share(params, move, eps) > 100 * eps)

    def after(
        self, params: PyTree, move: PyTree, value: Array, eps: float, least_ahead: Any = 1
    ) -> tuple["Settling", Array]:
        """Also the `Status` by the default test. `move` is the next one, from `params`."""
        stride = self.share(params, move, eps)
        accuracy = max(1e-7, 1000 * eps)
        calm = stride * stride <= accuracy * (self.stride - stride)
        calm &= stride * least_ahead <= accuracy
        new = Settling(
            jax.tree.map(convergence.extended, self.extent, params),
            stride,
            jnp.maximum(self.peak, value),
            calm,
            self.patience.after(stride, value, eps),
        )
        # A move that has stopped shrinking is rounding, if it is this small.
        spent = new.patience.spent & (stride <= max(1e-9, eps**0.5))
        return new, first_status(
            ((calm & self.calm) | (stride <= 4 * eps) | spent, Status.CONVERGED),
            (new.patience.spent, Status.STALLED),
        )

    def within(self, residual: Array, tol: Array) -> Array:
        """The `Status` under a given `tol`."""
        return first_status(
            (residual <= tol, Status.CONVERGED), (self.patience.spent, Status.STALLED)
        )
