"""Dual coordinate descent with shrinking (Hsieh et al., 2008, Algorithm 3), where `K = X Xᵀ`.

Each step moves one coordinate and `w = Xᵀβ`, at the cost of one row of X. The paper has no
constraint on the sum. We enforce it by the method of multipliers: the quadratic penalty acts as a
constant feature, whose weight is the intercept, and the multiplier is updated after each pass. So
the intercept ends unpenalised. Also unlike the paper, it turns to SMO where progress is slow.
"""

import abc
import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.compat.xla_cpu import BLOCK_BYTES
from optax_ext._src.coordinate.svm_dual.box_qp import BoxQP, DualIterate, is_free
from optax_ext._src.coordinate.svm_dual.smo import SMO
from optax_ext._src.core.hashing import mixed
from optax_ext._src.core.numerics import safe_divide, true_first
from optax_ext._src.linalg.products import matmul, sliced_dot
from optax_ext._src.tracing import branches
from optax_ext._src.types import PyTree

# These are our own (bench/sklearn_models.py).
# An update ends when the largest violation has fallen to this fraction, or after the work of so
# many passes over all rows.
INNER_RTOL = 0.1
MAX_FULL_PASSES = 8
# A pass also counts as one visit for so many of all rows, which bounds the passes (bench/svm.py).
ROWS_PER_EXTRA_VISIT = 128
# A slow update is followed by so many working sets of SMO, if few variables are free or many
# updates have been made.
NUM_WORKING_SETS = 8
MAX_FREE_FOR_SMO = 256
MAX_STEPS_WITHOUT_SMO = 30
MAX_LOG2_BLOCK_SIZE = 7  # Of the rows that are gathered at once.
# A pass moves the intercept by the penalty times Σ β, which a small C keeps small. So the penalty
# times the sum of the costs is at least this, in units of the margin.
MIN_REACH = 4


class Coordinate(NamedTuple):
    """What a step needs of one variable, or of a block of them."""

    beta: Array
    linear: Array
    lower: Array
    upper: Array
    inverse_curvature: Array

    def maximise(self, score: Array, intercept: Array) -> tuple[Array, Array]:
        """Returns the best β, and the reduced gradient before the step. `score` is x·w."""
        reduced_grad = self.linear - intercept - score
        new = jnp.clip(self.beta + reduced_grad * self.inverse_curvature, self.lower, self.upper)
        return new, reduced_grad


class Sweep(NamedTuple):
    """The state after the steps on one block."""

    w: PyTree
    intercept: Array
    beta: Array
    reduced_grad: Array


class _Pass(NamedTuple):
    beta: Array
    w: PyTree  # As `_unpack` gives it.
    intercept: Array
    sum_residual: Array  # Σ β − total.
    # Two lists of rows. A pass reads one and writes the other, so that it copies neither.
    active: Array
    offset: Array  # Of the list whose first `num_active` rows are still visited.
    num_active: Array
    violation: Array  # The max-norm of the projected gradient.


class DualCoordinateDescent(abc.ABC):
    """A `DualSolver` for the linear kernel. Its memory is w. A subclass holds X."""

    squared_norms: Array  # Of its rows.

    @property
    @abc.abstractmethod
    def _block_size(self) -> int:
        """The number of rows that are gathered at once: a power of 2."""

    @abc.abstractmethod
    def _mean_square(self) -> Array:
        """Returns that of an entry of X. The constant feature is made as large."""

    @abc.abstractmethod
    def scores(self, w: Array) -> Array:
        """Returns X w."""

    @abc.abstractmethod
    def primal(self, beta: Array) -> Array:
        """Returns w = Xᵀβ."""

    @abc.abstractmethod
    def _combine_rows(self, rows: Array, factors: Array) -> Array:
        """Returns `factors @ X[rows]`."""

    @abc.abstractmethod
    def _gram(self, rows: Array) -> Array:
        """Returns `K[rows, rows]`."""

    @abc.abstractmethod
    def _sweep(
        self, rows: Array, block: Coordinate, w: PyTree, intercept: Array, penalty: Array
    ) -> Sweep:
        """Takes a step on each of `rows` in turn. Those of inverse curvature 0 are padding."""

    def _quick_scores(self, w: Array) -> Array:
        """`scores`, where no derivative is needed."""
        return self.scores(w)

    def _quick_primal(self, beta: Array) -> Array:
        """`primal`, likewise."""
        return self.primal(beta)

    def _unpack(self, w: Array) -> PyTree:
        """Returns w in the form that `_sweep` updates."""
        return w

    def _pack(self, w: PyTree) -> Array:
        return w

    def _max_diagonal(self) -> Array:
        return self.squared_norms.max()

    def matvec(self, beta: Array) -> Array:
        return self.scores(self.primal(beta))

    def init_memory(self, beta: Array) -> Array:
        return jnp.zeros_like(self.primal(beta))

    def recompute_grad(self, problem: BoxQP, point: DualIterate) -> DualIterate:
        w = self._quick_primal(point.beta)
        return point._replace(grad=problem.linear - self._quick_scores(w), memory=w)

    def step(self, problem: BoxQP, point: DualIterate, num_steps: Array) -> DualIterate:
        reduced_grad = point.grad - point.multiplier
        can_move = problem.box.bound_ahead(reduced_grad) != point.beta
        initial_violation = jnp.where(can_move, jnp.abs(reduced_grad), 0).max()
        has_weight = problem.box.lower < problem.box.upper
        may_move = has_weight & (jnp.abs(reduced_grad) <= initial_violation)
        active, num_active = true_first(can_move | may_move)
        start = _Pass(
            beta=point.beta,
            w=self._unpack(point.memory),
            intercept=point.multiplier,
            sum_residual=point.beta.sum() - problem.total,
            active=jnp.pad(active, (0, len(active) + 2 * self._block_size)),
            offset=jnp.int32(0),
            num_active=num_active,
            violation=initial_violation,
        )
        mean_square = self._mean_square()
        penalty = jnp.where(mean_square > 0, mean_square, 1)
        total_cost = jnp.sum(problem.box.upper - problem.box.lower)
        penalty = jnp.maximum(penalty, safe_divide(jnp.ones_like(penalty), total_cost) * MIN_REACH)

        def cond(carry: tuple[Array, _Pass]) -> Array:
            work, last = carry
            is_violated = last.violation > INNER_RTOL * initial_violation
            return (work == 0) | (is_violated & (work < MAX_FULL_PASSES * len(point.beta)))

        def body(carry: tuple[Array, _Pass]) -> tuple[Array, _Pass]:
            work, last = carry
            new = self._run_pass(problem, last, penalty, seed=work + num_steps)
            return work + last.num_active + 1 + len(point.beta) // ROWS_PER_EXTRA_VISIT, new

        _, end = lax.while_loop(cond, body, (jnp.int32(0), start))
        w = self._pack(end.w)
        grad = problem.linear - self._quick_scores(w)
        point = DualIterate(end.beta, grad, end.intercept, self._max_diagonal(), w)
        # Slow progress on few rows, or for long, means ill-conditioning, which SMO handles better.
        few_free = is_free(problem.box, end.beta).sum() <= MAX_FREE_FOR_SMO
        late = few_free | (num_steps >= MAX_STEPS_WITHOUT_SMO)
        slow_progress = (end.violation > INNER_RTOL * initial_violation) & late
        return branches.run_if(slow_progress, lambda point: self._smo_steps(problem, point), point)

    def _smo_steps(self, problem: BoxQP, point: DualIterate) -> DualIterate:
        def update_grad(grad: Array, rows: Array, changes: Array) -> Array:
            return grad - self._quick_scores(self._combine_rows(rows, changes))

        smo = SMO(lambda rows, _: self._gram(rows))  # It asks only for a working set's block.
        point = self.recompute_grad(problem, point._replace(beta=problem.make_feasible(point.beta)))
        free_first, _ = true_first(is_free(problem.box, point.beta))
        point = point._replace(memory=free_first[: len(smo.init_memory(point.beta))])
        point = lax.fori_loop(
            0, NUM_WORKING_SETS, lambda _, point: smo.step_with(problem, point, update_grad), point
        )
        return point._replace(memory=self._quick_primal(point.beta))

    def _run_pass(self, problem: BoxQP, last: _Pass, penalty: Array, seed: Array) -> _Pass:
        """Returns the state after one pass over the active rows, in a random order.

        It shrinks the rows whose gradient points out of the box by more than the last pass's
        violation. The paper has a threshold for each bound, and we have one for both.
        """
        size = self._block_size
        num_rows = len(last.beta)
        num_blocks = (last.num_active + size - 1) // size
        seed = mixed(seed.astype(jnp.uint32))

        def visit_block(index: Array, state: _Pass) -> _Pass:
            # Read across the last pass's blocks, and shuffled, so that no order repeats.
            indices = index + num_blocks * _permutation(size, seed + index.astype(seed.dtype))
            valid = indices < last.num_active
            rows = state.active[last.offset + jnp.where(valid, indices, 0)]
            beta = state.beta[rows]
            lower, upper = problem.box.lower[rows], problem.box.upper[rows]
            inverse_curvature = jnp.where(valid, 1 / (self.squared_norms[rows] + penalty), 0)
            block = Coordinate(beta, problem.linear[rows], lower, upper, inverse_curvature)
            w, intercept, new, reduced_grad = self._sweep(
                rows, block, state.w, state.intercept, penalty
            )
            can_move = valid & (jnp.where(reduced_grad > 0, upper, lower) != beta)
            kept = can_move | (valid & (jnp.abs(reduced_grad) <= last.violation))
            order, count = true_first(kept)
            end = state.offset + state.num_active
            return _Pass(
                state.beta.at[jnp.where(valid, rows, num_rows)].set(new, mode="drop"),
                w,
                intercept,
                state.sum_residual + jnp.sum(new - beta),
                lax.dynamic_update_slice_in_dim(state.active, rows[order], end, 0),
                state.offset,
                state.num_active + count,
                jnp.maximum(state.violation, jnp.where(can_move, jnp.abs(reduced_grad), 0).max()),
            )

        start = last._replace(
            intercept=last.intercept + penalty * last.sum_residual,
            offset=num_rows + size - last.offset,
            num_active=jnp.int32(0),
            violation=jnp.zeros_like(penalty),
        )
        return lax.fori_loop(jnp.int32(0), num_blocks, visit_block, start)


@dataclasses.dataclass(frozen=True)
class DenseCoordinateDescent(DualCoordinateDescent):
    """X as an array."""

    x: Array
    squared_norms: Array

    def scores(self, w: Array) -> Array:
        return matmul(self.x, w)

    def primal(self, beta: Array) -> Array:
        return matmul(beta, self.x)

    def _combine_rows(self, rows: Array, factors: Array) -> Array:
        return matmul(factors, self.x[rows])

    def _gram(self, rows: Array) -> Array:
        return matmul(self.x[rows], self.x[rows].T)

    def _mean_square(self) -> Array:
        return self.squared_norms.mean() / self.x.shape[1]

    @property
    def _block_size(self) -> int:
        log2_size = max((BLOCK_BYTES // self.x[0].nbytes).bit_length() - 1, 0)
        return 2 ** min(log2_size, MAX_LOG2_BLOCK_SIZE)

    def _sweep(
        self, rows: Array, block: Coordinate, w: PyTree, intercept: Array, penalty: Array
    ) -> Sweep:
        def coordinate_step(carry: tuple[Array, Array], row: tuple) -> tuple[tuple, tuple]:
            (w, intercept), (x, coordinate) = carry, row
            new, reduced_grad = coordinate.maximise(sliced_dot(x, w), intercept)
            change = new - coordinate.beta
            return (w + change * x, intercept + penalty * change), (new, reduced_grad)

        carry, results = lax.scan(coordinate_step, (w, intercept), (self.x[rows], block))
        return Sweep(*carry, *results)


def _permutation(size: int, seed: Array) -> Array:
    """Returns a permutation of `size`, a power of 2. The shifts only pick bits of the seed."""
    seed = mixed(seed)
    indices = lax.iota(jnp.uint32, size)
    for shift in (0, 14):
        indices = (indices * (seed >> shift | 1) + (seed >> (shift + 7))) % size
        indices ^= indices >> 3
    return indices.astype(jnp.int32)
