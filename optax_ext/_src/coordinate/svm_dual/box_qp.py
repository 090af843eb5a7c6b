"""Maximise `linear·β − βᵀK β / 2` with `lower ≤ β ≤ upper` and `Σ β = total`: an SVM's dual.

An SVM has `β = y α`, `linear = y` and `total = 0`. So `βᵀK β = αᵀQ α`, and the labels move into the
bounds: β is in [0, C] where y = 1, and in [−C, 0] where y = −1. The notation of Fan, Chen and Lin
(2005) and of LIBSVM then reads:

    f(α)          minus our value: they minimise
    −yₜ ∇f(α)ₜ    grad[t], where grad = linear − K β
    I_up(α)       the t with β[t] < upper[t]
    I_low(α)      the t with β[t] > lower[t]
    m(α), M(α)    the largest grad in I_up, and the smallest in I_low
    b, or −ρ      the multiplier of the sum, which is an SVM's intercept

They start from α = 0, and stop on `m − M ≤ ε`. We make any start feasible, and stop on the duality
gap `Σ max((grad − b)(upper − β), (grad − b)(lower − β))`. For any b, no feasible point gains more
than that, if K is positive semidefinite. A `DualSolver` takes the steps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from optax_ext._src.core import builder, protocol, trees
from optax_ext._src.core.bounds import Box
from optax_ext._src.core.hashing import probe_vector
from optax_ext._src.core.numerics import safe_divide
from optax_ext._src.core.protocol import Report, SolverSpec, first_status
from optax_ext._src.core.status import Status
from optax_ext._src.core.trees import ravel, unravel
from optax_ext._src.linalg.products import norm
from optax_ext._src.termination.stall import StallCounter
from optax_ext._src.termination.tolerances import (
    ACCEPTABLE_GAP_RTOL,
    GAP_RTOL,
    MAX_RELATIVE_GAP,
    ROUNDINGS,
)
from optax_ext._src.tracing import branches
from optax_ext._src.types import PyTree

# Our own (bench/sklearn_models.py): an acceptable relative gap is at least this multiple of √eps.
ACCEPTABLE_GAP_FACTOR = 2


class DualIterate(NamedTuple):
    beta: Array
    grad: Array  # linear − K β.
    multiplier: Array  # b.
    max_diagonal: Array  # The largest Kₜₜ seen so far. It scales the gradient's rounding error.
    memory: PyTree  # What the `DualSolver` keeps between steps.


def extreme_grads(box: Box, beta: Array, grad: Array) -> tuple[Array, Array]:
    """Returns m(α) and M(α), the gradients of the maximal violating pair. β is optimal if m ≤ M."""
    max_up = jnp.where(beta < box.upper, grad, -jnp.inf).max()
    min_low = jnp.where(beta > box.lower, grad, jnp.inf).min()
    return max_up, min_low


def is_free(box: Box, beta: Array) -> Array:
    return (beta > box.lower) & (beta < box.upper)


class BoxQP(NamedTuple):
    """All of the problem but K."""

    linear: Array
    box: Box
    total: Array

    def multiplier(self, beta: Array, grad: Array) -> Array:
        """Returns b as LIBSVM does: the mean gradient of the free set, or else (m + M) / 2."""
        free = is_free(self.box, beta)
        extremes = jnp.stack(extreme_grads(self.box, beta, grad))
        # Unlike LIBSVM, we leave out the infinite m or M of an empty I_up or I_low.
        averaged = jnp.concatenate([free, jnp.isfinite(extremes) & ~free.any()])
        grad_sum = jnp.where(averaged, jnp.concatenate([grad, extremes]), 0).sum()
        return safe_divide(grad_sum, averaged.sum().astype(grad_sum.dtype))

    def gap(self, point: DualIterate) -> Array:
        """Returns the duality gap. A term's maximum is at the bound that `grad − b` points to."""
        reduced_grad = point.grad - point.multiplier
        return jnp.sum(reduced_grad * (self.box.bound_ahead(reduced_grad) - point.beta))

    def gap_roundoff(self, point: DualIterate) -> Array:
        """Returns what the gradient's rounding error, times the bounds, may add to `gap`."""
        beta = point.beta
        eps = float(jnp.finfo(beta.dtype).eps)
        error = eps * (point.max_diagonal * norm(beta) + jnp.abs(self.linear))
        reduced_grad = point.grad - point.multiplier
        worst = jnp.maximum(
            (reduced_grad + error) * (self.box.upper - beta),
            (reduced_grad - error) * (self.box.lower - beta),
        )
        return jnp.sum(worst - reduced_grad * (self.box.bound_ahead(reduced_grad) - beta))

    def value(self, beta: Array, grad: Array) -> Array:
        return jnp.sum(beta * (self.linear + grad)) / 2

    def make_feasible(self, beta: Array) -> Array:
        """Returns `beta` clipped to the box, and then moved until its sum is `total`."""
        beta = self.box.clip(beta)
        deficit = self.total - beta.sum()
        ends = self.box.bound_ahead(deficit)
        # The free entries move first, in proportion to their slack, which keeps the active set.
        slack = jnp.where(
            is_free(self.box, beta), jnp.minimum(*(abs(end - beta) for end in self.box)), 0
        )
        shifts = slack * jnp.minimum(safe_divide(jnp.abs(deficit), slack.sum()), 1)
        # What remains fills the entries to their bounds, in order.
        remaining = jnp.abs(deficit) - shifts.sum()
        capacity = jnp.abs(ends - beta) - shifts
        remaining = jnp.where(remaining > _sum_roundoff(beta), remaining, 0)
        before = jnp.concatenate([jnp.zeros_like(capacity[:1]), jnp.cumsum(capacity)[:-1]])
        fills = jnp.maximum(remaining - before, 0)
        moved = self.box.clip(beta + jnp.sign(deficit) * (shifts + fills))
        return jnp.where((fills > 0) & (fills >= capacity), ends, moved)

    def is_at_upper(self, beta: Array, solver: "DualSolver") -> Array:
        """Whether that bound is active. Of equal ones, it is the one that β would follow."""
        grad = self.linear - solver.matvec(beta)
        is_fixed = self.box.lower == self.box.upper
        return jnp.where(is_fixed, grad > self.multiplier(beta, grad), beta >= self.box.upper)

    def project_on_face(self, beta: Array, is_at_upper: Array) -> Array:
        """Returns the projection on the active constraints, which derivatives then follow."""
        free = is_free(self.box, beta)
        active_bound = jnp.where(is_at_upper, self.box.upper, self.box.lower)
        pinned = jnp.where(free, beta, active_bound)
        num_free = free.sum().astype(beta.dtype)
        return pinned + jnp.where(free, safe_divide(self.total - pinned.sum(), num_free), 0)


def _sum_roundoff(beta: Array) -> Array:
    return ROUNDINGS * float(jnp.finfo(beta.dtype).eps) * jnp.abs(beta).sum()


class DualSolver(Protocol):
    """A solver for the SVM dual: multiplies by the kernel matrix and takes ascent steps."""

    def matvec(self, beta: Array) -> Array:
        """Returns K β, in a form that can be differentiated."""

    def init_memory(self, beta: Array) -> PyTree:
        """Returns `DualIterate.memory` before the first step."""

    def recompute_grad(self, problem: BoxQP, point: DualIterate) -> DualIterate:
        """Returns `point` with the gradient computed from `point.beta`."""

    def step(self, problem: BoxQP, point: DualIterate, num_steps: Array) -> DualIterate:
        """Returns the next iterate, when `num_steps` have been taken."""


class BoxQPState(NamedTuple):
    report: Report
    iterate: PyTree  # β. This and the next four are a `DualIterate`, under their stored names.
    multiplier: Array
    slopes: Array  # `DualIterate.grad`.
    stiffest: Array  # `DualIterate.max_diagonal`.
    memory: PyTree
    patience: StallCounter  # Counts the steps without progress.


def make_transformation(
    name: str,
    make_problem: Callable[[PyTree], BoxQP],
    make_solver: Callable[..., DualSolver],
    check: Callable[[PyTree], Any] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Returns the method, given `make_problem(params)` and `make_solver(beta, *args)`."""

    def init(params: PyTree) -> BoxQPState:
        beta = jnp.zeros_like(make_problem(params).linear)
        zero = beta.sum()
        return BoxQPState(
            report=protocol.initial_report(params),
            iterate=params,
            multiplier=zero,
            slopes=beta,
            stiffest=zero,
            memory=make_solver(beta).init_memory(beta),
            patience=StallCounter.init(zero),
        )

    def step(state: BoxQPState, params: PyTree, *, args: Any, tol: Any, **_: Any) -> BoxQPState:
        return _step(make_problem(params), make_solver(ravel(params), *args), state, params, tol)

    def value(params: PyTree, _: Any, *args: Any) -> Array:
        problem = make_problem(params)
        beta = ravel(params)
        solver = make_solver(beta, *args)
        beta = problem.project_on_face(beta, problem.is_at_upper(beta, solver))
        return problem.value(beta, problem.linear - solver.matvec(beta))

    def optimality(params: PyTree, _: Any, *args: Any) -> PyTree:
        """Returns ∇f on the face. As it is a gradient, its Jacobian is symmetric."""
        problem = make_problem(params)
        beta = ravel(params)
        solver = make_solver(beta, *args)
        is_at_upper = problem.is_at_upper(beta, solver)
        projected, pullback = jax.vjp(lambda b: problem.project_on_face(b, is_at_upper), beta)
        (grad,) = pullback(solver.matvec(projected) - problem.linear)
        # Any curvature normal to the face would do. One like K's keeps the system well scaled.
        probe = probe_vector(beta)
        curvature = lax.stop_gradient(norm(solver.matvec(probe)) / norm(probe))
        return unravel(grad + jnp.where(curvature > 0, curvature, 1) * (beta - projected), params)

    spec = SolverSpec(
        optimality, value, stationary=True, self_contained=True, sequential_vmap=True, check=check
    )
    return builder.make_solver(name, init, step, spec)


def _step(
    problem: BoxQP, solver: DualSolver, state: BoxQPState, params: PyTree, tol: Array | None
) -> BoxQPState:
    eps = float(trees.precision(params).eps)
    restart = ~protocol.is_continuing(state, params)
    beta = ravel(trees.where(restart, params, state.iterate))
    point = DualIterate(beta, state.slopes, state.multiplier, state.stiffest, state.memory)
    stall = trees.where(restart, StallCounter.init(state.stiffest), state.patience)

    @jax.jit  # So that it is traced once.
    def refresh(point: DualIterate) -> DualIterate:
        feasible = point._replace(beta=problem.make_feasible(point.beta))
        return solver.recompute_grad(problem, feasible)

    def check_convergence(point: DualIterate, stalled: Array) -> Array:
        beta, grad = point.beta, point.grad
        gap = problem.gap(point)
        value = problem.value(beta, grad)
        gap_bound = gap + problem.gap_roundoff(point)
        if tol is not None:
            return first_status((gap_bound <= tol, Status.CONVERGED), (stalled, Status.STALLED))
        # The bounds multiply the gradient's rounding error, so the gap has a floor. A larger gap is
        # therefore accepted once m − M is rounding error, or progress has stalled.
        max_up, min_low = extreme_grads(problem.box, beta, grad)
        grad_scale = jnp.abs(grad).mean() + point.max_diagonal * norm(beta)
        at_roundoff = max_up - min_low <= ROUNDINGS * eps * grad_scale
        # The value alone can cancel to 0, so its scale includes βᵀK β / 2.
        scale = jnp.abs(value) + jnp.abs(jnp.sum(beta * (problem.linear - grad))) / 2
        is_small = gap <= max(GAP_RTOL, ROUNDINGS * eps) * jnp.abs(value)
        # The gap is of first order in the error of β, and the value of second.
        acceptable_rtol = max(ACCEPTABLE_GAP_RTOL, ACCEPTABLE_GAP_FACTOR * eps**0.5)
        is_acceptable = (at_roundoff | stalled) & (gap <= acceptable_rtol * scale)
        is_solved = (is_small | is_acceptable) & (gap_bound <= MAX_RELATIVE_GAP * scale)
        return first_status((is_solved, Status.CONVERGED), (stalled, Status.STALLED))

    point = solver.step(problem, branches.run_if(restart, refresh, point), stall.num_steps)
    stall = stall.after(problem.gap(point), problem.value(point.beta, point.grad), eps)
    # The updated gradient accumulates rounding error, so a run ends only on a recomputed one.
    is_ending = check_convergence(point, stall.spent) != int(Status.RUNNING)
    point = branches.run_if(is_ending, refresh, point)
    gap = problem.gap(point)
    value = problem.value(point.beta, point.grad)
    min_sum, max_sum = (bound.sum() for bound in problem.box)
    infeasibility = jnp.maximum(min_sum - problem.total, problem.total - max_sum)
    status = first_status(
        (problem.box.invalid | ~jnp.isfinite(jnp.stack(problem.box)).all(), Status.INVALID_INPUT),
        (~jnp.isfinite(gap + value + problem.total), Status.NONFINITE),
        (infeasibility > _sum_roundoff(point.beta), Status.INFEASIBLE),
        (True, check_convergence(point, stall.spent)),
    )
    beta = jnp.where(jnp.isfinite(point.beta).all(), point.beta, beta)
    # Until the end, Σ β may miss its total. The Lagrangian plus the gap is still the primal value.
    lagrangian = value + point.multiplier * (problem.total - point.beta.sum())
    value = jnp.where(status == int(Status.RUNNING), lagrangian, value)
    return BoxQPState(
        report=Report(value, gap + problem.gap_roundoff(point), status),
        iterate=unravel(beta, params),
        multiplier=point.multiplier,
        slopes=point.grad,
        stiffest=point.max_diagonal,
        memory=point.memory,
        patience=stall,
    )
