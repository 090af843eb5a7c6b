"""Solves a sparse saddle-point system and finds its inertia, in an order that is fixed beforehand.

    [ H   Jᵀ ] [x]   [top   ]
    [ J   −D ] [y] = [bottom]

H may be indefinite or singular, D ≥ 0 may be 0, and rows of J may be dependent. Two things keep the
pivots away from 0. The substitution y = y′ + G J x, with G = (D + δ)⁻¹, adds a multiple of JᵀJ to H
and changes neither the solution nor the inertia (Golub and Greif, 2003). And a row of J is
eliminated only after its variables (Bridson, 2007). The few dense rows and columns go last.

The factor is in float64 wherever the device has it, and each solution is refined.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._src.core import trees
from optax_ext._src.core.sparse_matrix import SparseMatrix
from optax_ext._src.linalg import matrices, sparse_ldl, sparse_ordering
from optax_ext._src.linalg.sparse_ordering import Pattern
from optax_ext._src.tracing import float64, widening
from optax_ext._src.tracing.sparsity.index_sets import MAX_UNION_ENTRIES, TooDense, expand

# All are our own, and bench/trajectories.py exercises them.
DELTA = 1.0  # δ, after equilibration.
RUIZ_SWEEPS = 3
MAX_REFINEMENTS = 10
REFINED_ROUNDINGS = 100  # Refinement ends at a backward error of this many eps.


class Layout(NamedTuple):
    pattern: Pattern
    lower: Any  # The entries of H that are on or below its diagonal.
    first: Any  # With `second`, the pairs of entries of J whose products make up JᵀJ.
    second: Any
    places: Any  # In the factor, of `lower`, J, the pairs and D.
    is_short: Any  # For each row of J, whether it is part of JᵀJ.

    @property
    def num_multiplications(self) -> int:
        return int(np.square(np.diff(self.pattern.column_offsets), dtype=float).sum() / 2)


def analyse(hessian: SparseMatrix, jacobian: SparseMatrix, is_dense: np.ndarray) -> Layout:
    """Runs on the host. `is_dense` marks the variables and then the rows that are to go last."""
    count, size = jacobian.shape
    rows, columns, offsets = jacobian.rows, jacobian.columns, jacobian.offsets
    is_short = ~is_dense[size:]
    num_partners = np.where(is_short[rows], np.arange(len(rows)) - offsets[rows] + 1, 0)
    if num_partners.sum() > MAX_UNION_ENTRIES:
        raise TooDense
    first, second = (
        np.repeat(np.arange(len(rows)), num_partners),
        expand(offsets[rows], num_partners),
    )
    (lower,) = np.nonzero(hessian.rows >= hessian.columns)

    left = np.append(hessian.rows[lower], columns[first])
    right = np.append(hessian.columns[lower], columns[second])
    is_early = ~is_dense[left] & ~is_dense[right]
    graph = sparse_ordering.adjacency(size, left[is_early], right[is_early])
    diagonal = size + np.arange(count)
    entries = (
        np.concatenate([hessian.rows[lower], size + rows, columns[first], diagonal]),
        np.concatenate([hessian.columns[lower], columns, columns[second], diagonal]),
    )
    # Unsigned, or JAX would test each for a negative one.
    pairs = first.astype(np.uint32), second.astype(np.uint32)
    # A row that holds only dense variables has no others to wait for.
    is_last = is_dense.copy()
    is_last[size:] |= np.bincount(rows, ~is_dense[columns], count) == 0

    def ordered_by(ordering: Callable[[Any], np.ndarray]) -> Layout:
        times = np.append(ordering(graph), np.zeros(count, np.int64))
        np.maximum.at(times, size + rows, np.where(is_dense[columns], 0, times[columns]))
        steps = np.argsort(np.argsort(np.where(is_last, size, times), kind="stable"))
        pattern, places = sparse_ordering.analyse(size + count, *entries, steps)
        return Layout(pattern, lower.astype(np.uint32), *pairs, places, is_short)

    return cheapest(ordered_by, [sparse_ordering.narrow_band, sparse_ordering.minimum_degree])[1]


def cheapest(analyse: Callable[[Any], Layout], choices: Sequence[Any]) -> tuple[Any, Layout]:
    """Returns the choice whose factor takes the fewest multiplications, and its layout."""
    found = []
    for choice in choices:
        with contextlib.suppress(TooDense):
            found.append((choice, analyse(choice)))
    if not found:
        raise TooDense
    return min(found, key=lambda pair: pair[1].num_multiplications)


class Factor(NamedTuple):
    parts: tuple[Array, ...]  # L, the inverse pivots and G. If the system is narrower, their bits.
    scales: Array
    num_positive: Array  # Eigenvalues that are clear of rounding.
    num_zero: Array


class _Refinement(NamedTuple):
    solution: Array
    residual: Array
    num_steps: Array
    goes_on: Array


class System(NamedTuple):
    layout: Layout
    hessian: SparseMatrix  # It stores its whole diagonal.
    jacobian: SparseMatrix
    D: Array

    @property
    def _is_narrow(self) -> bool:
        return self.D.dtype != np.float64 and float64.is_available()

    def empty_factor(self) -> Factor:
        """Returns zeros in the shape of a factor, which saves tracing one."""
        pattern, count = self.layout.pattern, jnp.int32(0)
        words, dtype = ((2,), jnp.uint32) if self._is_narrow else ((), self.D.dtype)
        parts = (jnp.zeros((len(x), *words), dtype) for x in (pattern.rows, pattern.order, self.D))
        return Factor(tuple(parts), jnp.zeros(len(pattern.order), self.D.dtype), count, count)

    def factorize(self, sizes: Array) -> Factor:
        """`sizes` estimates the size of each variable."""
        scales = self._equilibrating(sizes)

        def widened() -> Factor:
            factor = System._factorize(*widening.widen((self, scales)))
            return _bitcast(factor, jnp.uint32)._replace(scales=scales)

        return float64.block(widened) if self._is_narrow else self._factorize(scales)

    def solve(self, factor: Factor, top: Array, bottom: Array) -> tuple[Array, Array]:
        """Where the matrix is singular, it solves the equations that are independent."""
        b = jnp.concatenate([top, bottom])

        def widened() -> Array:
            return System._solve(*widening.widen((self, _bitcast(factor, jnp.float64), b)))

        solution = (
            float64.block(widened).astype(b.dtype) if self._is_narrow else self._solve(factor, b)
        )
        return solution[: len(top)], solution[len(top) :]

    def matvec(self, vector: Array) -> Array:
        x, y = lax.split(vector, self.jacobian.shape[::-1])
        top = self.hessian.matvec(x) + self.jacobian.rmatvec(y)
        return jnp.concatenate([top, self.jacobian.matvec(x) - self.D * y])

    def _scaled(self, scales: Array) -> "System":
        columns, rows = lax.split(scales, self.jacobian.shape[::-1])
        hessian = matrices.scaled(self.hessian, columns, columns)
        jacobian = matrices.scaled(self.jacobian, rows, columns)
        return System(self.layout, hessian, jacobian, self.D * rows * rows)

    def _equilibrating(self, sizes: Array) -> Array:
        def sweep(_: Array, scales: Array) -> Array:
            hessian, jacobian, D = self._scaled(scales)[1:]
            columns = jnp.maximum(matrices.largest(hessian, 1), matrices.largest(jacobian, 0))
            norms = jnp.append(columns, jnp.maximum(matrices.largest(jacobian, 1), D))
            return scales * lax.rsqrt(jnp.where(norms > 0, norms, 1))

        norms = matrices.largest(matrices.scaled(self.jacobian, jnp.ones_like(self.D), sizes), 1)
        start = jnp.append(sizes, 1 / jnp.where(norms > 0, norms, 1))
        return lax.fori_loop(jnp.int32(0), jnp.int32(RUIZ_SWEEPS), sweep, start)

    def _factorize(self, scales: Array) -> Factor:
        layout, hessian, jacobian, D = self._scaled(scales)
        G = jnp.where(layout.is_short, 1 / (D + DELTA), 0)
        remainder = jnp.where(layout.is_short, DELTA * G, 1)  # 1 − D G.
        weighted = jacobian.values * (G * (1 + remainder))[jacobian.rows]
        values = [
            hessian.values[layout.lower],
            jacobian.values * remainder[jacobian.rows],
            weighted[layout.first] * jacobian.values[layout.second],
            -D,
        ]
        pattern = layout.pattern
        entries = jax.ops.segment_sum(jnp.concatenate(values), layout.places, len(pattern.rows))
        signs = jnp.where(pattern.order < len(hessian), 1, -1).astype(D.dtype)
        lower, inverse_pivots = sparse_ldl.factorize_indefinite(pattern, entries, signs)
        num_positive = jnp.sum(inverse_pivots > 0, dtype=jnp.int32)
        num_zero = jnp.sum(inverse_pivots == 0, dtype=jnp.int32)
        return Factor((lower, inverse_pivots, G), scales, num_positive, num_zero)

    def _solve(self, factor: Factor, b: Array) -> Array:
        scaled = self._scaled(factor.scales)
        pattern, jacobian, sizes = self.layout.pattern, scaled.jacobian, self.jacobian.shape[::-1]
        lower, inverse_pivots, G = factor.parts
        b *= factor.scales
        tol = REFINED_ROUNDINGS * float(jnp.finfo(b.dtype).eps)

        def refine(now: _Refinement) -> _Refinement:
            top, bottom = lax.split(now.residual, sizes)
            rhs = jnp.concatenate([top + jacobian.rmatvec(G * bottom), bottom])
            dx, dy = lax.split(sparse_ldl.solve(pattern, lower, inverse_pivots, rhs), sizes)
            solution = now.solution + jnp.concatenate([dx, dy + G * jacobian.matvec(dx)])
            residual = b - scaled.matvec(solution)
            error, last = jnp.abs(residual).max(), jnp.abs(now.residual).max()
            is_better = (now.num_steps == 0) | (error < last / 2)
            goes_on = is_better & (error > tol * jnp.abs(solution).max())
            solution = trees.where(is_better, solution, now.solution)
            return _Refinement(solution, residual, now.num_steps + 1, goes_on)

        start = _Refinement(jnp.zeros_like(b), b, jnp.int32(0), jnp.array(True))
        end = lax.while_loop(
            lambda now: now.goes_on & (now.num_steps < MAX_REFINEMENTS), refine, start
        )
        return end.solution * factor.scales


def _bitcast(factor: Factor, dtype: Any) -> Factor:
    return factor._replace(parts=tuple(lax.bitcast_convert_type(x, dtype) for x in factor.parts))
