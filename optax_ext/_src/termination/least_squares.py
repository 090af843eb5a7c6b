"""When a nonlinear least-squares run may stop: the cheap test that nominates a point.

The tests and their constants are our own, not Moré's, and bench/certified_fits.py exercises them.
"""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Protocol

import jax.numpy as jnp
from jax import Array

from optax_ext._src.core.hashing import probe_vector
from optax_ext._src.core.numerics import safe_divide
from optax_ext._src.core.protocol import first_status
from optax_ext._src.core.status import Status
from optax_ext._src.linalg.products import matmul, norm
from optax_ext._src.termination.gradient import LEVEL_EXPONENT
from optax_ext._src.termination.tolerances import FUNCTION_PRECISION, ROUNDINGS, VANISHED, huge
from optax_ext._src.tracing import branches

# While steps still help, a parameter counts as 0 only at this fraction of typical x: an amplitude
# in SI units can be 10⁻²⁰ of its first guess, and the other parameters hang on it.
VANISHED_WHILE_MOVING = 1e-36
# A point where no step helps is near a root only if the linear model can remove this much of r.
MIN_REMOVABLE = 0.9
# A model is flat if it ignores a move of this fraction of each parameter.
PLATEAU_PROBE = 0.1


class LinearModel(Protocol):
    """r + J p."""

    @property
    def r(self) -> Array: ...
    @property
    def transposed_times(self) -> Callable[[Array], Array]: ...
    def abs_times(self, sizes: Array) -> Array: ...


@dataclasses.dataclass(frozen=True, eq=False)
class LeastSquaresTermination:
    """A point, and the linear model there."""

    x: Array
    model: LinearModel
    r_norm: Array
    finite: Array  # Whether r and J are.
    gauss_newton_step: Array
    projected_norm: Array  # The norm of the part of r that this step removes.
    typical_x: Array
    eps: float
    seeks_root: bool

    @cached_property
    def residual(self) -> Array:
        r = self.model.r
        return jnp.abs(r if self.seeks_root else self.model.transposed_times(r)).max()

    @cached_property
    def noise(self) -> Array:
        """The value's rounding, as a fraction of it."""
        return self.eps**FUNCTION_PRECISION + ROUNDINGS * safe_divide(
            norm(self._roundoff), self.r_norm
        )

    @cached_property
    def converged(self) -> Array:
        if self.seeks_root:
            return self._vanishes
        fine = self.eps**FUNCTION_PRECISION
        return (
            self._vanishes
            | self._step_is_within(fine, VANISHED_WHILE_MOVING)
            | (self._removable_fraction <= fine)
        )

    def status(
        self, residuals: Callable[[Array], Array], converged: Array, moved: Array, has_tol: bool
    ) -> Array:
        solved = self.finite & converged
        if not has_tol:
            solved |= self.finite & ~moved & self._at_limit
            is_suspect = solved & ~self._vanishes
            is_flat = branches.run_if(
                is_suspect,
                lambda _: _ignores_parameters(residuals, self.x, self.model.r),
                is_suspect,
            )
            solved &= ~is_flat
        has_escaped = jnp.abs(self.x).max() > huge(jnp.finfo(self.x.dtype))
        return first_status(
            (~self.finite, Status.NONFINITE),
            (solved & has_escaped, Status.PLATEAU),  # A sum of squares is never unbounded.
            (solved, Status.CONVERGED),
            (moved, Status.RUNNING),
            (True, Status.STALLED),
        )

    @cached_property
    def _roundoff(self) -> Array:
        """What rounding the parameters does to each residual."""
        return self.model.abs_times(
            self.eps * jnp.abs(self.x) + VANISHED_WHILE_MOVING * self.typical_x,
        )

    @cached_property
    def _vanishes(self) -> Array:
        return jnp.all(jnp.abs(self.model.r) <= ROUNDINGS * self._roundoff)

    @cached_property
    def _removable_fraction(self) -> Array:
        return safe_divide(self.projected_norm, self.r_norm)

    @cached_property
    def _at_limit(self) -> Array:
        """Where no step helps, the point is a solution if the step that is left is rounding, or if
        the gradient is: at a singular Jacobian only the second can hold."""
        rounding = self._step_is_within(self.eps**0.5, VANISHED)
        if self.seeks_root:
            return rounding & (self._removable_fraction > MIN_REMOVABLE)
        grad = jnp.abs(self.model.transposed_times(safe_divide(self.model.r, self.r_norm)))
        relative_grad = safe_divide(
            matmul(grad, jnp.maximum(jnp.abs(self.x), self.typical_x)), self.r_norm
        )
        return (
            rounding
            | (self._removable_fraction**2 <= self.noise)
            | (relative_grad <= self.eps**LEVEL_EXPONENT)
        )

    def _step_is_within(self, rtol: float, vanished: float) -> Array:
        return jnp.all(
            jnp.abs(self.gauss_newton_step) <= rtol * jnp.abs(self.x) + vanished * self.typical_x
        )


def _ignores_parameters(residuals: Callable[[Array], Array], x: Array, r: Array) -> Array:
    """A model that has underflowed, as a peak far from the data has, answers to no parameter."""
    moved = x + jnp.maximum(jnp.abs(x), 1) * probe_vector(x) * PLATEAU_PROBE
    return jnp.all(residuals(moved) == r)
