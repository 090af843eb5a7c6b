"""The step within a radius: Levenberg-Marquardt's, or a fraction of the Gauss-Newton step.

The symbols are those of Moré, The Levenberg-Marquardt Algorithm: Implementation and Theory, 1978:
p minimises ‖r + J p‖ subject to ‖D p‖ ≤ Δ, so `(JᵀJ + λ D²) p = −Jᵀr` for some damping λ ≥ 0. The
diagonal D scales the variables, and r is his f.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.core.numerics import safe_divide, safe_rsqrt
from optax_ext._src.least_squares.factor import Reduced
from optax_ext._src.linalg.products import matmul, norm
from optax_ext._src.tracing import branches

# σ: ‖D p‖ may miss Δ by this fraction (Moré, section 5). Our iterates approach it only from above.
SIGMA = 0.1
# Our own, exercised by bench/certified_fits.py:
# The first radius is at least ‖r‖ times eps to this power. From x near 0, a step of ‖D x‖ would be
# lost in the rounding of r.
MIN_INITIAL_RADIUS_EXPONENT = 0.25
# A second-order correction is dropped as unreliable unless the step is this many times as long.
MIN_STEP_TO_CORRECTION = 4


class Step(NamedTuple):
    p: Array
    length: Array  # ‖D p‖; when backtracking, the fraction of the Gauss-Newton step.
    # Maps Jᵀe, where e = r(x + p) − r − J p, to the correction −(JᵀJ + λ D²)⁻¹ Jᵀe.
    second_order_correction: Callable[[Array], Array] | None


class TrustRegion(NamedTuple):
    """The steps with ‖D p‖ ≤ Δ."""

    radius: Array  # Δ. It is 0 before the first step.
    metric: Array  # The diagonal of D: the largest norm that each column of J has had.

    @property
    def diag(self) -> Array:
        return jnp.where(self.metric > 0, self.metric, 1)

    def rescale(self, x: Array, column_norms: Array, r_norm: Array) -> "TrustRegion":
        """Returns the region with D updated (Moré, section 6).

        The first Δ is our own: ‖D x‖, where MINPACK takes 100 times that, and at x = 0 no limit.
        """
        eps = float(jnp.finfo(x.dtype).eps)
        # Moré's D never decreases. Ours is capped where the column would round to 0 beside it.
        max_diag = jnp.where(column_norms > 0, column_norms / eps, jnp.inf)
        diag = jnp.clip(self.metric, column_norms, max_diag)
        x_norm = norm(diag * x)
        min_radius = eps**MIN_INITIAL_RADIUS_EXPONENT * r_norm
        initial_radius = jnp.where(x_norm > 0, jnp.maximum(x_norm, min_radius), jnp.inf)
        return TrustRegion(jnp.where(self.radius > 0, self.radius, initial_radius), diag)


def backtracking_solver(gauss_newton_step: Array) -> Callable[[Array], Step]:
    """Returns the map from a fraction, which stands for the radius, to that much of the step."""
    return lambda radius: Step(radius * gauss_newton_step, radius, None)


def subproblem_solver(reduced: Reduced, diag: Array) -> Callable[[Array], Step]:
    """Returns the map from Δ to the Levenberg-Marquardt step."""
    gauss_newton_step = reduced.solve()
    gauss_newton_length = norm(diag * gauss_newton_step)

    def solve(radius: Array) -> Step:
        p, root = branches.run_if(
            gauss_newton_length > (1 + SIGMA) * radius,
            lambda _: _on_boundary(reduced, diag, radius),
            (gauss_newton_step, reduced.inverse),
        )
        length = norm(diag * p)

        def second_order_correction(error_grad: Array) -> Array:
            correction = -matmul(root, matmul(root.T, error_grad))
            is_small = norm(diag * correction) <= length / MIN_STEP_TO_CORRECTION
            return jnp.where(is_small, correction, 0)

        return Step(p, length, second_order_correction)

    return solve


def _on_boundary(reduced: Reduced, diag: Array, radius: Array) -> tuple[Array, Array]:
    """Returns the p with ‖D p‖ ≈ Δ, and a B for which B Bᵀ inverts JᵀJ + λ D².

    Moré updates a QR factor for each λ. Here one SVD, `R D⁻¹ = U diag(s) Vᵀ` with J = Q R, serves
    every λ: `Vᵀ D p(λ) = −s UᵀQᵀr / (s² + λ)`.
    """
    u, s, vt = jnp.linalg.svd(reduced.matrix / diag[None])
    rhs = s * matmul(u.T, reduced.target)

    def relative_step(damping: Array) -> Array:
        """Returns w = Vᵀ D p(λ) / Δ, whose norm is 1 on the boundary."""
        return safe_divide(rhs / radius, s**2 + damping)

    def next_damping(damping: Array) -> Array:
        """Returns Newton's iterate for 1/‖w(λ)‖ = 1 (Hebden's, in Moré, section 5)."""
        w_norm = norm(relative_step(damping))
        # −d log‖w‖ / dλ.
        decay = safe_divide((relative_step(damping) / w_norm) ** 2, s**2 + damping).sum()
        return damping + (w_norm - 1) / decay

    def is_too_long(damping: Array) -> Array:
        return (norm(relative_step(damping)) > 1 + SIGMA) & (next_damping(damping) > damping)

    # |wᵢ| ≤ 1 bounds λ from below. From there the iterates increase to the root, so Moré's
    # safeguarding interval is not needed. The loop also ends if rounding stops that increase.
    min_damping = jnp.maximum((jnp.abs(rhs) / radius - s**2).max(), 0)
    damping = lax.while_loop(is_too_long, next_damping, min_damping)
    basis = vt.T / diag[:, None]
    return matmul(basis, relative_step(damping) * radius), basis * safe_rsqrt(s**2 + damping)[None]
