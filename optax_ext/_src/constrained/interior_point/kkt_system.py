"""The linear system (13) of a Newton step, and its inertia correction (Algorithm IC, section 3.1).

    [ W + Σ + δ_w M   Jᵀ ] [dx]   [top   ]
    [ J               −D ] [dy] = [bottom]

The slacks are eliminated, which leaves `D = s / y` for an inequality and 0 for an equality. δ_w is
raised until the matrix has as many positive eigenvalues as there are parameters.

Departures: `M` holds the inverse squares of the parameters' sizes, where the paper has I, and the
slacks get no δ_w. The inverse drops dependent rows, so there is no δ_c (IC-2), and the negative
eigenvalues are not counted. A sparse system is factored by `linalg/saddle_point.py`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._src.constrained.sparsity import num_kept_rows
from optax_ext._src.core.sparse_matrix import SparseMatrix
from optax_ext._src.linalg import matrices, saddle_point
from optax_ext._src.linalg.products import matmul
from optax_ext._src.linalg.symmetric_indefinite import Inverse, inverse_and_inertia

DELTA_W_0 = 1e-4  # The first correction of a run, IC-3.
KAPPA_W_MINUS_INVERSE = 3  # 1 / κ_w⁻: the last δ_w over this is tried, IC-3, with no δ_w^min.
KAPPA_W_PLUS = 8  # The growth of δ_w, IC-5.
KAPPA_W_PLUS_BAR = 100  # Its growth where there was no earlier correction, IC-5.
MAX_SLOW_ATTEMPTS = 6  # Departure: after so many factorisations, the faster growth applies too.
# Departure: it replaces δ_w^max, and the last attempt is used where IC-6 would start restoration.
MAX_ATTEMPTS = 40


class DenseSystem(NamedTuple):
    hessian: Array  # W + Σ + δ_w M.
    jacobian: Array
    D: Array
    kept: Array | None  # The rows that are not condensed into the Hessian. None if all are kept.
    inverse: Array
    delta_w: Array

    def solve(self, top: Array, bottom: Array) -> tuple[Array, Array]:
        """Returns dx and dy, after one step of iterative refinement (section 3.10)."""
        dx, dy = self._apply_inverse(top, bottom)
        dx_correction, dy_correction = self._apply_inverse(
            top - matmul(self.hessian, dx) - matmul(self.jacobian.T, dy),
            bottom - matmul(self.jacobian, dx) + self.D * dy,
        )
        return dx + dx_correction, dy + dy_correction

    def _apply_inverse(self, top: Array, bottom: Array) -> tuple[Array, Array]:
        if self.kept is None:
            solution = matmul(self.inverse, jnp.concatenate([top, bottom]))
            return solution[: len(top)], solution[len(top) :]
        weights = _condensed_weights(self.D, self.kept)
        top += matmul(self.jacobian.T, weights * bottom)
        solution = matmul(self.inverse, jnp.concatenate([top, bottom[self.kept]]))
        dx, dy = solution[: len(top)], solution[len(top) :]
        return dx, (weights * (matmul(self.jacobian, dx) - bottom)).at[self.kept].set(dy)


class SparseSystem(NamedTuple):
    system: saddle_point.System
    factor: saddle_point.Factor
    delta_w: Array

    @property
    def jacobian(self) -> SparseMatrix:
        return self.system.jacobian

    @property
    def D(self) -> Array:
        return self.system.D

    def solve(self, top: Array, bottom: Array) -> tuple[Array, Array]:
        return self.system.solve(self.factor, top, bottom)


KKTSystem: TypeAlias = DenseSystem | SparseSystem


class _Attempt(NamedTuple):
    num_attempts: Array
    delta_w: Array
    factor: Any  # It has `num_positive`.


def _condensed_weights(D: Array, kept: Array) -> Array:
    return (1 / D).at[kept].set(0)


def correct_inertia(
    hessian: Array,
    jacobian: Array,
    D: Array,
    is_ineq: np.ndarray,
    sizes: Array,
    delta_w_last: Array,
    delta_w_start: Array,
) -> DenseSystem:
    """Returns the inverted system, with the first δ_w from `delta_w_start` that corrects it."""
    num_params = len(hessian)
    kept, condensed_hessian, kept_jacobian, kept_D = None, hessian, jacobian, D
    if (num_kept := num_kept_rows(num_params, is_ineq)) < len(is_ineq):
        # Departure: the inequalities that add least curvature, Jᵀ D⁻¹ J, are condensed into W.
        curvature = jnp.square(jacobian * sizes[None]).sum(axis=1) / D
        kept = lax.top_k(jnp.where(is_ineq, curvature, jnp.inf), num_kept)[1]
        condensed_hessian += matmul(jacobian.T * _condensed_weights(D, kept)[None], jacobian)
        kept_jacobian, kept_D = jacobian[kept], D[kept]
    matrix = jnp.block([[condensed_hessian, kept_jacobian.T], [kept_jacobian, -jnp.diag(kept_D)]])
    scales = jnp.concatenate([sizes, 1 / (1 + jnp.abs(kept_jacobian * sizes[None]).max(axis=1))])
    M = jnp.concatenate([sizes**-2, jnp.zeros_like(kept_D)])

    def invert(delta_w: Array) -> Inverse:
        return inverse_and_inertia(matrix + jnp.diag(delta_w * M), scales)

    empty = Inverse(matrix, jnp.int32(0))
    _, delta_w, inverse = _algorithm_ic(invert, empty, num_params, delta_w_last, delta_w_start)
    hessian += jnp.diag(delta_w * M[:num_params])
    return DenseSystem(hessian, jacobian, D, kept, inverse.matrix, delta_w)


def correct_sparse_inertia(
    system: saddle_point.System, sizes: Array, delta_w_last: Array, delta_w_start: Array
) -> SparseSystem:
    """As `correct_inertia`."""

    def shifted(delta_w: Array) -> saddle_point.System:
        return system._replace(hessian=matrices.plus_diagonal(system.hessian, delta_w / sizes**2))

    _, delta_w, factor = _algorithm_ic(
        lambda delta_w: shifted(delta_w).factorize(sizes),
        system.empty_factor(),
        len(sizes),
        delta_w_last,
        delta_w_start,
    )
    return SparseSystem(shifted(delta_w), factor, delta_w)


def _algorithm_ic(
    factorize: Callable[[Array], Any],
    empty: Any,
    num_params: int,
    delta_w_last: Array,
    delta_w_start: Array,
) -> _Attempt:
    initial = jnp.where(delta_w_last > 0, delta_w_last / KAPPA_W_MINUS_INVERSE, DELTA_W_0)  # IC-3

    def body(last: _Attempt) -> _Attempt:
        count, delta_w, _ = last
        grows_slowly = (delta_w_last > 0) & (count < MAX_SLOW_ATTEMPTS)
        growth = jnp.where(grows_slowly, jnp.asarray(KAPPA_W_PLUS, delta_w.dtype), KAPPA_W_PLUS_BAR)
        # IC-1 at first, then IC-3, then IC-5. A positive `delta_w_start` skips IC-3.
        delta_w = jnp.where(
            count == 0, delta_w_start, jnp.where(delta_w == 0, initial, growth * delta_w)
        )
        return _Attempt(count + 1, delta_w, factorize(delta_w))  # IC-4

    def cond(last: _Attempt) -> Array:
        return (last.factor.num_positive < num_params) & (last.num_attempts < MAX_ATTEMPTS)

    return lax.while_loop(cond, body, _Attempt(jnp.int32(0), delta_w_start, empty))
