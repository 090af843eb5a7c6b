"""The factorisation behind every least-squares method: QR of scaled columns, then an SVD of R.

The normal equations would square the condition number, and without the scaling the rank would
depend on the columns' units.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from optax_ext._src.core.numerics import safe_divide
from optax_ext._src.linalg.products import matmul, norm, power_of_two
from optax_ext._src.linalg.qr import rank_threshold, tsqr_r
from optax_ext._src.tracing import branches

MAX_ENTRIES = 2**30  # Of a matrix to factor.
# A direction that explains this many standard deviations of the residual is no rounding: by
# chance, fewer than one in a million would.
SIGNIFICANCE = 5.0


class Factor(NamedTuple):
    """`A / scales = Q R`, and `R = left · diag(singular) · right`."""

    scales: Array
    targets: Array  # Qᵀ b, one column for each of b's.
    left: Array
    singular: Array
    right: Array
    kept: Array  # Which singular values stand above rounding.
    rounding: Array  # The singular value, as a fraction of the largest, that it could give.

    @classmethod
    def of(cls, a: Array, b: Array, is_rounded: Array | None = None) -> "Factor":
        """If `a` was cast from float32, `is_rounded` marks the columns that are not exact."""
        scales, width = power_of_two(norm(a)), a.shape[1]
        both = tsqr_r(jnp.concatenate([a / scales[None], b], axis=1))
        upper, targets = both[:width, :width], both[:width, width:]
        left, singular, right = jnp.linalg.svd(upper, full_matrices=False)
        rounding = rank_threshold(
            a.shape, a.dtype if is_rounded is None else jnp.dtype(jnp.float32)
        )
        threshold = rounding * singular[0]
        kept = singular > threshold
        if is_rounded is not None:
            # Columns of integers, such as the powers of a year, have not been rounded.
            threshold *= jnp.clip(matmul(jnp.abs(right), is_rounded.astype(a.dtype)), rounding, 1)
            kept = singular > threshold
            if len(a) > width:
                noise = norm(both[width:, width:]) / (len(a) - width) ** 0.5
                signal = jnp.maximum(SIGNIFICANCE * noise, rounding * norm(b))
                explains = jnp.any(jnp.abs(matmul(left.T, targets)) > signal[None], axis=1)
                kept |= explains & (singular > rounding**2 * singular[0])
            kept = jnp.cumsum(kept[::-1])[::-1] > 0
        return cls(scales, targets, left, singular, right, kept, jnp.array(rounding, a.dtype))

    @property
    def rank(self) -> Array:
        return self.kept.sum(dtype=jnp.int32)

    @property
    def explained(self) -> Array:
        """The part of b that the columns can reach, in the basis `left`."""
        return jnp.where(self.kept[:, None], matmul(self.left.T, self.targets), 0)

    @property
    def root(self) -> Array:
        """B, where `B Bᵀ` inverts `AᵀA` and `B · explained` solves `A x = b`."""
        return self.unit_root / self.scales[:, None]

    @property
    def unit_root(self) -> Array:
        """`root` for the scaled columns."""
        inverses = jnp.where(self.kept, 1 / jnp.where(self.kept, self.singular, 1), 0)
        return self.right.T * inverses[None]

    def solve(self) -> Array:
        """Returns the x that minimises ‖A x − b‖. Among equals, `scales · x` is the shortest."""
        return matmul(self.root, self.explained)

    def minimum_norm(self, x: Array) -> Array:
        """The columns of `x`, less all that A sends to zero, in the original variables."""

        def projected() -> Array:
            # With the largest rows first, QR keeps the accuracy of the smallest.
            order = jnp.argsort(-self.scales)
            basis = jnp.linalg.qr((self.right.T * self.scales[:, None])[order])[0]
            basis = jnp.where(self.kept[None], basis, 0)[jnp.argsort(order)]
            return matmul(basis, matmul(basis.T, x))

        return lax.cond(self.rank < len(self.scales), projected, lambda: x)


class Reduced(NamedTuple):
    """‖A x − b‖, less a constant, as ‖matrix · x − target‖ with a square matrix.

    It stands in for Moré's pivoted QR. Unlike a `Factor`, it takes an SVD only if the rank is in
    doubt, and then leaves out the directions that are rounding.
    """

    matrix: Array
    target: Array
    inverse: Array  # Of the matrix, on the directions that are left.

    @classmethod
    def of(cls, a: Array, b: Array) -> "Reduced":
        norms, width = norm(a), a.shape[1]
        scales = power_of_two(norms)
        # A row of its own keeps each zero column's unknown at 0, and the rank full.
        extra = jnp.eye(width, width + 1, dtype=a.dtype) * (norms == 0).astype(a.dtype)[:, None]
        both = tsqr_r(jnp.concatenate([jnp.column_stack([a / scales[None], b]), extra]))
        upper, target = both[:width, :width], both[:width, width]
        inverse = solve_triangular(upper, jnp.eye(width, dtype=a.dtype))
        rounding = rank_threshold(a.shape, a.dtype)
        # The Frobenius norms bound the condition number.
        is_full_rank = jnp.sum(upper**2) * jnp.sum(inverse**2) * rounding**2 < 1

        def truncated(_: Reduced) -> Reduced:
            left, singular, right = jnp.linalg.svd(upper)
            kept = jnp.where(singular > rounding * singular[0], singular, 0)
            rotated = jnp.where(kept > 0, matmul(left.T, target), 0)
            return cls(kept[:, None] * right, rotated, safe_divide(right.T, kept[None]))

        found = branches.run_if(~is_full_rank, truncated, cls(upper, target, inverse))
        is_used = (norms > 0)[:, None]
        inverse = jnp.where(is_used, found.inverse / scales[:, None], 0)
        return cls(jnp.where(is_used.T, found.matrix * scales[None], 0), found.target, inverse)

    def solve(self) -> Array:
        return matmul(self.inverse, self.target)


def check_size(method: str, num_rows: int, num_columns: int, remedy: str) -> None:
    if num_rows * num_columns > MAX_ENTRIES:
        raise ValueError(
            f"{method} factors a matrix of at most {MAX_ENTRIES:,} entries, got {num_rows:,} × "
            f"{num_columns:,}. {remedy}"
        )
