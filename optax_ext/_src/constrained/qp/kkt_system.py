"""The regularised system of every step, for weights `W ≥ 0` on the rows:

    [ P + δ   Gᵀ    ] [x]   [top   ]
    [ G       −1 / W] [z] = [bottom]

A row of weight 0 has `z = 0`. The bounds are eliminated first. The dense form then eliminates the
other rows too, and the sparse form factors the quasi-definite matrix that is left.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.compat import platforms
from optax_ext._src.constrained.qp.problem import Problem
from optax_ext._src.linalg import matrices, sparse_ldl
from optax_ext._src.linalg.matrices import matvec, rmatvec
from optax_ext._src.linalg.products import MAX_FUSED_ENTRIES, matmul, vecmat
from optax_ext._src.linalg.sparse_ordering import Pattern

# All our own, for a scaled problem.
MAX_ROUNDING_FORCE = 0.1  # The multiplier that the rounding of a row may cause.
# δ is this fraction of the diagonal of P + Aᵀ W A, just above its rounding, plus the minimum.
RELATIVE_SHIFT = 1e-14
MIN_SHIFT = 1e-12
MAX_LOOP_SIDE = 32  # Up to this side, elimination in a compiled loop is quicker than LAPACK.


class Layout(NamedTuple):
    """The pattern of a sparse factor, and where the entries of `P` and of `A` go in it."""

    pattern: Pattern
    places: Array
    fingerprint: Array  # Of the problem's pattern.


class DenseFactor(NamedTuple):
    lower: Array  # Cholesky's factor, or for a small matrix its inverse.
    has_inertia: Array


class System(NamedTuple):
    problem: Problem
    layout: Layout | None
    # How far below 0 the rounding of the data can take P's eigenvalues, in units of its diagonal.
    rounding: float
    data_eps: float

    @property
    def max_weight(self) -> float:
        """Rows that only their rounding makes inconsistent must not get large multipliers."""
        return MAX_ROUNDING_FORCE / self.data_eps

    def factorize(self, weights: Array) -> Any:
        problem = self.problem
        weights, *bounds = problem.split(weights)
        curvature = jnp.abs(matrices.diagonal(problem.P))
        condensed = curvature + rmatvec(matrices.mapped(jnp.square, problem.A), weights)
        shifts = self.rounding * curvature + RELATIVE_SHIFT * condensed + MIN_SHIFT
        return self._factorize(sum(bounds, shifts), weights)

    @property
    def is_small(self) -> bool:
        """Whether it is dense, and a CPU solves it quickest without a library call."""
        P, A = self.problem.P, self.problem.A
        return self.layout is None and _is_small(P) and A.size <= MAX_FUSED_ENTRIES

    def empty_factor(self) -> Any:
        """Returns zeros in the shape of a factor, which saves tracing one."""
        zeros = functools.partial(jnp.zeros_like, dtype=self.problem.q.dtype)
        if self.layout is None:
            return DenseFactor(zeros(self.problem.P), jnp.array(False))
        pattern = self.layout.pattern
        return sparse_ldl.Factor(zeros(pattern.rows), zeros(pattern.order), jnp.array(False))

    def is_convex(self) -> Array:
        """Returns whether `P` is positive semidefinite but for rounding, in any units."""
        P, ones = self.problem.P, jnp.ones_like(self.problem.q)
        diagonal = matrices.diagonal(P)
        is_curved = diagonal > 0
        scales = lax.rsqrt(jnp.where(is_curved, diagonal, 1))
        unit = self._replace(problem=self.problem._replace(P=matrices.scaled(P, scales, scales)))
        factor = unit._factorize(self.rounding * ones, jnp.zeros(len(self.problem.A), ones.dtype))
        return factor.has_inertia & (is_curved | (matrices.largest(P, 0) == 0)).all()

    def _factorize(self, shifts: Array, weights: Array) -> Any:
        P, A = self.problem.P, self.problem.A
        if self.layout is None:
            if self.is_small:
                gram = jnp.sum((weights[:, None] * A)[:, :, None] * A[:, None], axis=0)
            else:
                gram = matmul(A.T * weights[None], A)
            return _cholesky(P + gram + jnp.diag(shifts))
        # Each row is scaled by the root of its weight, so that a weight of 0 takes it out.
        pattern, places, _ = self.layout
        lower_triangle = jnp.where(P.rows >= P.columns, P.values, 0)
        values = jnp.concatenate([lower_triangle, A.values * jnp.sqrt(weights)[A.rows]])
        diagonal = jnp.concatenate([shifts, -jnp.ones_like(weights)])
        places = jnp.concatenate([places, pattern.column_offsets[pattern.steps]])
        entries = jax.ops.segment_sum(jnp.append(values, diagonal), places, len(pattern.rows))
        return sparse_ldl.factorize(pattern, entries, diagonal)

    def solve(self, factor: Any, weights: Array, top: Array, bottom: Array) -> tuple[Array, Array]:
        problem = self.problem
        if self.layout is None:
            x = _cholesky_solve(factor, top + problem.columns(weights * bottom))
            return x, weights * (problem.rows(x) - bottom)
        (row_weights, *bound_weights), (rows, *bounds) = map(problem.split, (weights, bottom))
        lower, upper = (
            (w * b for w, b in zip(bound_weights, bounds, strict=True)) if bounds else (0, 0)
        )
        roots = jnp.sqrt(row_weights)
        b = jnp.concatenate([top + upper - lower, roots * rows])
        solution = sparse_ldl.solve(self.layout.pattern, factor.lower, factor.inverse_pivots, b)
        x, z = lax.split(solution, [len(top), len(rows)])
        if not bounds:
            return x, roots * z
        return x, problem.join(
            roots * z, -bound_weights[0] * x - lower, bound_weights[1] * x - upper
        )

    def residuals(
        self, x: Array, z: Array, top: Array, bottom: Array, softness: Any = 0
    ) -> tuple[Array, Array]:
        """Returns those of the system without regularisation, whose last block is `−softness`."""
        problem = self.problem
        return top - matvec(problem.P, x) - problem.columns(z), bottom - problem.rows(
            x
        ) + softness * z


def _is_small(matrix: Array) -> bool:
    return len(matrix) <= MAX_LOOP_SIDE and platforms.is_cpu()


def _cholesky(matrix: Array) -> DenseFactor:
    if not _is_small(matrix):
        lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
        return DenseFactor(lower, (jnp.diagonal(lower) > 0).all())
    size = len(matrix)
    rows = lax.iota(jnp.int32, size)[:, None]

    def eliminate(k: Array, system: Array) -> Array:
        """Row operations take `[M I]` to `[Lᵀ L⁻¹]`."""
        row, column = (lax.dynamic_slice_in_dim(system, k, 1, axis) for axis in (0, 1))
        root = lax.rsqrt(lax.dynamic_slice_in_dim(row, k, 1, 1))
        row *= root
        return jnp.where(rows == k, row, system - jnp.where(rows > k, column * root, 0) * row)

    start = jnp.concatenate([matrix, jnp.eye(size, dtype=matrix.dtype)], axis=1)
    inverse = lax.fori_loop(jnp.uint32(0), jnp.uint32(size), eliminate, start)[:, size:]
    return DenseFactor(inverse, jnp.isfinite(inverse[-1, -1]))


def _cholesky_solve(factor: DenseFactor, b: Array) -> Array:
    if _is_small(b):
        return vecmat(matmul(factor.lower, b), factor.lower)
    return jax.scipy.linalg.cho_solve((factor.lower, True), b)
