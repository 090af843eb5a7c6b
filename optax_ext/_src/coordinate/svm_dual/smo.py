"""Sequential minimal optimisation, inside the decomposition method of Joachims (1999).

LIBSVM selects each pair from all the variables, and then updates the whole gradient. Here a step
selects a working set, takes many pair steps inside it, and updates the whole gradient once, by rows
of K that are read, or computed, together. Unlike SVMlight, it keeps half of the last working set.
Unlike both, it has neither shrinking nor a kernel cache.

`box_qp.py` has the problem, the papers' notation and the stopping test, and `working_set_solver.py`
the steps on pairs (Platt; Fan, Chen and Lin).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from optax_ext._src.compat import platforms
from optax_ext._src.coordinate.svm_dual import box_qp
from optax_ext._src.coordinate.svm_dual.box_qp import BoxQP, DualIterate
from optax_ext._src.coordinate.svm_dual.working_set_solver import solve_subproblem
from optax_ext._src.core import checks, datasets, recipes, trees
from optax_ext._src.core.bounds import Box, bounds, check_bounds
from optax_ext._src.core.numerics import true_first
from optax_ext._src.core.trees import ravel
from optax_ext._src.linalg.products import matmul
from optax_ext._src.types import PyTree, Scalar

# Our own: the asymmetry, relative to the largest entry, that is taken for rounding error.
SYMMETRY_RTOL = 1e-4
# The sizes are our own (bench/sklearn_models.py).
WORKING_SET_SIZE = 128  # Joachims's q.
BLOCK_ROWS = 32  # The rows of K that are held at once.
# Scores for selection lie in [−1, 1], so these rank last, and no variable is selected twice.
SCORE_AT_BOUND = -2
SCORE_SELECTED = -3


@recipes.staged
def smo(
    matrix: Any, linear: PyTree, *, lower: PyTree, upper: PyTree, total: Scalar = 0.0
) -> optax.GradientTransformationExtraArgs:
    """Maximises `linear·β − βᵀK β / 2` with `lower ≤ β ≤ upper` and `Σ β = total`, for `ox.solve`.

    It moves coordinates in pairs, which preserves the sum. One update takes many such steps, in a
    set of at most 128 coordinates. Its residual is the duality gap, which bounds what any feasible
    point could gain if K is positive semidefinite. `state.multiplier` is that of the sum: an SVM's
    intercept. The start need not be feasible. It ignores the incoming gradient.

    Args:
        matrix: The symmetric K, over the flattened parameters. Or a function
            `matrix(rows, columns, *args)` of two vectors of indices, which returns that block of K.
        linear: A pytree like the parameters.
        lower: A finite number, or a pytree like the parameters or a prefix of one.
        upper: Likewise.
        total: The sum of the parameters.

    Example:
        >>> method = ox.smo(jnp.eye(3), [0.9, 0.5, -1.0], lower=0.0, upper=1.0, total=1.0)
        >>> [round(x, 4) for x in ox.solve(method, jnp.zeros(3)).params.tolist()]
        [0.7, 0.3, 0.0]

    Reference:
        Platt, Sequential Minimal Optimization: A Fast Algorithm for Training Support Vector
        Machines, 1998.

        Joachims, Making Large-Scale SVM Learning Practical, 1999.

        Fan, Chen and Lin, Working Set Selection Using Second Order Information for Training Support
        Vector Machines, 2005.
    """
    total = checks.scalar("total", datasets.finite("total", total))
    if not callable(matrix):
        matrix = datasets.matrix("matrix", matrix)
        if matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"matrix must be square, got shape {matrix.shape}.")
        is_known = not checks.is_traced(matrix)
        if is_known and np.abs(matrix - matrix.T).max() > SYMMETRY_RTOL * abs(matrix).max():
            raise ValueError("matrix must be symmetric: pass (matrix + matrix.T) / 2.")
    for name, bound in {"lower": lower, "upper": upper}.items():
        checks.finite_bound(name, bound)

    def make_problem(params: PyTree) -> BoxQP:
        size = trees.size(params)
        if not callable(matrix) and len(matrix) != size:
            raise ValueError(
                f"matrix must have a row for each of {size} params, got {len(matrix)}."
            )
        flat_linear = ravel(checks.like_params("linear", linear, params))
        box = bounds(lower, upper, params).flat()
        return BoxQP(flat_linear, box, jnp.asarray(total, flat_linear.dtype))

    def make_solver(like: Array, *args: Any) -> SMO:
        if not callable(matrix):
            return SMO.from_matrix(jnp.asarray(matrix, like.dtype))

        def entries(rows: Array, columns: Array | None) -> Array:
            columns = jnp.arange(len(like), dtype=jnp.int32) if columns is None else columns
            remedy = "It is called with rows, columns and then args."
            checks.check_arity("matrix", matrix, 2 + len(args), remedy)
            block = matrix(rows, columns, *args)
            if jnp.shape(block) != (len(rows), len(columns)):
                raise ValueError(
                    f"matrix must return a block of shape {(len(rows), len(columns))} for so many "
                    f"rows and columns, got {jnp.shape(block)}."
                )
            return jnp.asarray(block, like.dtype)

        return SMO(entries)

    check = functools.partial(check_bounds, lower, upper)
    return box_qp.make_transformation("smo", make_problem, make_solver, check)


@dataclasses.dataclass(frozen=True)
class SMO:
    """A `DualSolver` for any K. Its memory is the half of the working set that stays."""

    entries: Callable[[Array, Array | None], Array]  # K[rows, columns]. None is every column.
    stored: Array | None = None  # K, if it is held.

    @classmethod
    def from_matrix(cls, matrix: Array) -> "SMO":
        def entries(rows: Array, columns: Array | None) -> Array:
            return matrix[rows] if columns is None else matrix[rows[:, None], columns[None]]

        return cls(entries, matrix)

    def step(self, problem: BoxQP, point: DualIterate, num_steps: Array) -> DualIterate:
        return self.step_with(problem, point, self._update_grad)

    def step_with(
        self, problem: BoxQP, point: DualIterate, update_grad: Callable[..., Array]
    ) -> DualIterate:
        """Returns the iterate after one working set, given a function like `_update_grad`."""
        working_set = _select_working_set(problem, point)
        block = self.entries(working_set, working_set)
        box = Box(*(bound[working_set] for bound in problem.box))
        solved = solve_subproblem(block, box, point.beta[working_set], point.grad[working_set])
        beta = point.beta.at[working_set].set(solved)
        grad = update_grad(point.grad, working_set, solved - point.beta[working_set])
        max_diagonal = jnp.maximum(point.max_diagonal, jnp.diagonal(block).max())
        kept = working_set[-len(point.memory) :]
        return DualIterate(beta, grad, problem.multiplier(beta, grad), max_diagonal, kept)

    def matvec(self, beta: Array) -> Array:
        indices = jnp.arange(len(beta), dtype=jnp.int32)
        rows = jnp.pad(indices, (0, -len(beta) % BLOCK_ROWS)).reshape(-1, BLOCK_ROWS)
        block_product = jax.checkpoint(lambda rows: matmul(self.entries(rows, None), beta))
        return lax.map(block_product, rows).ravel()[: len(beta)]

    def init_memory(self, beta: Array) -> Array:
        """Returns an arbitrary half of a working set, as the first step has no last one."""
        return jnp.arange(min(len(beta), WORKING_SET_SIZE // 2), dtype=jnp.int32)

    def recompute_grad(self, problem: BoxQP, point: DualIterate) -> DualIterate:
        rows = jnp.arange(len(point.beta), dtype=jnp.int32)
        grad = self._update_grad(problem.linear, rows, point.beta)
        return point._replace(grad=grad, multiplier=problem.multiplier(point.beta, grad))

    def _update_grad(self, grad: Array, rows: Array, changes: Array) -> Array:
        """Returns `grad − changes @ K[rows]`. Rows whose change is 0 cost nothing."""
        order, count = true_first(changes != 0)
        rows = jnp.pad(rows[order], (0, BLOCK_ROWS))
        changes = jnp.pad(changes[order], (0, BLOCK_ROWS))

        def subtract_block(index: Array, grad: Array) -> Array:
            block_rows = lax.dynamic_slice_in_dim(rows, index * BLOCK_ROWS, BLOCK_ROWS)
            block_changes = lax.dynamic_slice_in_dim(changes, index * BLOCK_ROWS, BLOCK_ROWS)
            return grad - matmul(block_changes, self.entries(block_rows, None))

        if (matrix := self.stored) is not None and platforms.is_cpu():
            # Reading one row at a time avoids a copy.
            return lax.fori_loop(
                jnp.int32(0), count, lambda i, grad: grad - changes[i] * matrix[rows[i]], grad
            )
        num_blocks = (count + BLOCK_ROWS - 1) // BLOCK_ROWS
        return lax.fori_loop(jnp.int32(0), num_blocks, subtract_block, grad)


def _select_working_set(problem: BoxQP, point: DualIterate) -> Array:
    """Returns the newer half of the last set, against zigzagging, and as many new variables.

    Those are Joachims's steepest feasible direction: the largest gradients in I_up, and the
    smallest in I_low, in equal numbers. So the set holds a maximal violating pair.
    """
    if len(point.beta) <= WORKING_SET_SIZE:
        return jnp.arange(len(point.beta), dtype=jnp.int32)
    reduced_grad = point.grad - point.multiplier
    working_set = point.memory
    # On a CPU, `top_k` is quick only in float32. Reduced and rescaled, the gradients fit in it.
    scale = jnp.abs(reduced_grad).max() + jnp.finfo(reduced_grad.dtype).tiny
    reduced_grad = (reduced_grad / scale).astype(jnp.float32)
    for scores in (
        jnp.where(point.beta < problem.box.upper, reduced_grad, SCORE_AT_BOUND),
        jnp.where(point.beta > problem.box.lower, -reduced_grad, SCORE_AT_BOUND),
    ):
        scores = jnp.nan_to_num(scores).at[working_set].set(SCORE_SELECTED)
        _, chosen = lax.top_k(scores, WORKING_SET_SIZE // 4)
        working_set = jnp.concatenate([working_set, chosen])
    return working_set
