"""The residuals to first order, r + J p: with J as a matrix, or through its products alone."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.core.hashing import probe_vector
from optax_ext._src.core.numerics import safe_divide
from optax_ext._src.least_squares import trust_region
from optax_ext._src.least_squares.factor import Reduced
from optax_ext._src.least_squares.jacobian import jacobian_and_residuals
from optax_ext._src.least_squares.problem import Problem
from optax_ext._src.least_squares.trust_region import Step
from optax_ext._src.linalg.cgls import cgls
from optax_ext._src.linalg.equilibration import row_sizes
from optax_ext._src.linalg.products import matmul, norm
from optax_ext._src.tracing import branches

# Products that estimate the column norms of J, each with a standard error of about an eighth.
NUM_PROBES = 32


class Subproblem(NamedTuple):
    """Minimises ‖r + J p‖ subject to ‖D p‖ ≤ Δ."""

    gauss_newton_step: Array  # Without a matrix, it ends at the first Δ.
    projected_norm: Array  # Of the part of r that this step removes.
    solve: Callable[[Array], Step]  # Of Δ.
    # (free, p, Δ) -> the best step from p that moves only the free parameters.
    on_face: Callable[[Array, Array, Array], Array]


class DenseModel(NamedTuple):
    r: Array
    jacobian: Array

    def times(self, p: Array) -> Array:
        return matmul(self.jacobian, p)

    def transposed_times(self, e: Array) -> Array:
        return matmul(e, self.jacobian)

    def abs_times(self, sizes: Array) -> Array:
        return matmul(jnp.abs(self.jacobian), sizes)

    def column_norms(self) -> Array:
        return norm(self.jacobian, axis=0)

    def weighted(self, rows: Array, r: Array) -> "DenseModel":
        return DenseModel(r, rows[:, None] * self.jacobian)

    def restricted(self, free: Array) -> "DenseModel":
        return self._replace(jacobian=jnp.where(free[None], self.jacobian, 0))

    def subproblem(self, diag: Array, radius: Array) -> Subproblem:
        reduced = Reduced.of(self.jacobian, -self.r)

        def on_face(free: Array, p: Array, radius: Array) -> Array:
            face = DenseModel(matmul(reduced.matrix, p) - reduced.target, reduced.matrix)
            return face.restricted(free).subproblem(diag, radius).solve(radius).p

        solve = trust_region.subproblem_solver(reduced, diag)
        return Subproblem(reduced.solve(), norm(reduced.target), solve, on_face)


class MatrixFreeModel(NamedTuple):
    r: Array
    times: Callable[[Array], Array]
    transposed_times: Callable[[Array], Array]

    def abs_times(self, sizes: Array) -> Array:
        """Returns a lower bound on |J| · sizes."""
        return row_sizes(lambda signs: self.times(sizes * signs), sizes, jnp.int32(0), self.r)

    def column_norms(self) -> Array:
        """For random signs z, the mean of |Jᵀz| is 0.7 to 1 times the norms (Khintchine)."""

        def add_probe(seed: Array, total: Array) -> Array:
            return total + jnp.abs(self.transposed_times(jnp.sign(probe_vector(self.r, seed))))

        like = jax.eval_shape(self.transposed_times, self.r)
        total = lax.fori_loop(jnp.int32(0), jnp.int32(NUM_PROBES), add_probe, jnp.zeros_like(like))
        return total / NUM_PROBES

    def weighted(self, rows: Array, r: Array) -> "MatrixFreeModel":
        return MatrixFreeModel(
            r, lambda p: rows * self.times(p), lambda e: self.transposed_times(rows * e)
        )

    def restricted(self, free: Array) -> "MatrixFreeModel":
        return MatrixFreeModel(
            self.r,
            lambda p: self.times(jnp.where(free, p, 0)),
            lambda e: jnp.where(free, self.transposed_times(e), 0),
        )

    def subproblem(self, diag: Array, radius: Array) -> Subproblem:
        first = self._truncated_step(diag, radius)

        def solve(radius: Array) -> Step:
            is_too_long = norm(diag * first) > (1 + trust_region.SIGMA) * radius
            p = branches.run_if(is_too_long, lambda _: self._truncated_step(diag, radius), first)
            return Step(p, norm(diag * p), None)

        def on_face(free: Array, p: Array, radius: Array) -> Array:
            face = self._replace(r=self.r + self.times(p)).restricted(free)
            return face._truncated_step(diag, radius)

        return Subproblem(first, norm(self.times(first)), solve, on_face)

    def _truncated_step(self, diag: Array, radius: Array) -> Array:
        """D is the preconditioner too, so that the iterates grow in the region's norm."""
        r_norm = norm(self.r)
        scaled = cgls(
            lambda z: self.times(z / diag),
            lambda e: self.transposed_times(e) / diag,
            safe_divide(-self.r, r_norm),
            safe_divide(radius, r_norm),
        )
        return scaled * (r_norm / diag)


LinearModel = DenseModel | MatrixFreeModel


def linearise(problem: Problem, x: Array) -> LinearModel:
    if problem.is_dense:
        jacobian, r = jacobian_and_residuals(problem.raw_residuals, x, problem.mode)
        return DenseModel(r, jacobian)
    r, pullback = jax.vjp(problem.raw_residuals, x)
    # The pullback is linear, so its own pullback is J. That needs no forward mode.
    _, pushforward = jax.vjp(pullback, r)
    return MatrixFreeModel(r, lambda p: pushforward((p,))[0], lambda e: pullback(e)[0])
