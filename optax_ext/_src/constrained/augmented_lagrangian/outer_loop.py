"""The method of multipliers: each update minimises the augmented Lagrangian, then moves `y`.

This is framework 17.3 of Nocedal and Wright (2006), with a ρ for each constraint. The inner
optimizer restarts each time, since its curvature estimates were of another function. Departure:
where a larger ρ does not reduce the violation, the next subproblems minimise the violation alone.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_ext._src.constrained import kkt_conditions, monitor, restoration
from optax_ext._src.constrained.kkt_conditions import Accuracy, Linearised, Scaling
from optax_ext._src.constrained.monitor import ConstrainedMonitor
from optax_ext._src.constrained.penalty import Penalty
from optax_ext._src.constrained.problem import Multipliers, Problem, ValueFn
from optax_ext._src.core import protocol, trees
from optax_ext._src.core.bounds import Box
from optax_ext._src.core.functions import with_keywords
from optax_ext._src.core.protocol import Report, first_status
from optax_ext._src.core.solution import Solution
from optax_ext._src.core.status import Status
from optax_ext._src.core.trees import ravel
from optax_ext._src.drivers.loop import Loop
from optax_ext._src.drivers.state_view import StateView
from optax_ext._src.linalg.equilibration import equilibrate_hessian
from optax_ext._src.termination import tolerances
from optax_ext._src.termination.stall import StallCounter
from optax_ext._src.tracing import branches
from optax_ext._src.types import PyTree

# The usual values in the method of multipliers (Bertsekas, 1982).
RHO_GROWTH = 10.0
RESIDUAL_DECREASE = 0.25  # ρ grows unless the primal residual decreases to this fraction.

# The rest are our own, and bench/constrained_power.py exercises them.
RHO_0 = 10.0  # For the scaled problem.
INNER_RTOL = 1e-3  # The reduction of the gradient in one subproblem.
MAX_INNER_STEPS = 5000
MAX_PENALTY_DECREASES = 6
MAX_SCALE_GROWTH = 300  # A constraint's scale over its divisor, before the scaling is renewed.
MAX_VIOLATION_GROWTH = 100  # A subproblem that multiplies the squared violation by more is undone.
MAX_STEP_FACTOR = 10  # Times the divergence threshold. A much longer step would overflow.
ROUNDINGS = 1e2  # The rounding error of a scaled constraint, in eps.
STEPS_BEFORE_LENIENT = 2  # Updates in a row without progress.
MAX_STALLED_STEPS = 8
MAX_STEPS_SINCE_BEST = 40  # Updates without a new least residual.
STEPS_BEFORE_RESTORATION = 4  # Updates in a row that do not halve the primal residual.
MAX_RESTORATIONS = 5
RESTORATION_RHO_GROWTH = 100  # Of the first ρ, after each restoration.
RESTORATION_REDUCTION = 100  # Restoration succeeds once it divides the squared violation by this.
NEW_BASIN_RATIO = 0.9  # A smaller ratio of squared violations resets the count of restarts.
STATIONARY_RTOL = 0.1  # The violation is stationary if its gradient predicts a smaller reduction.


class OuterState(NamedTuple):
    """The field names are stored."""

    units: Scaling
    penalty: Penalty
    gap: Array  # The largest scaled primal residual. Negative if the scaling is stale.
    futile: Array  # Stalled updates in a row, in which it did not halve.
    restorations: Array
    easings: Array  # The number of penalty decreases.
    balanced: Array  # Whether the parameters are equilibrated. Each failed subproblem toggles it.


@protocol.HasGradient.register
class SubproblemsState(NamedTuple):
    report: Report
    iterate: PyTree
    grad: PyTree
    multipliers: Multipliers
    violation: Array  # The largest, at `iterate`.
    outer: OuterState
    progress: ConstrainedMonitor
    patience: StallCounter  # Of updates since the least residual.


@dataclasses.dataclass(frozen=True)
class MethodOfMultipliers:
    problem: Problem
    fun: ValueFn  # `init` does not need it.
    rho_factor: Any
    make_inner: Callable[[Box], optax.GradientTransformation]
    bounds_penalised: bool  # If the inner optimizer ignores them, they join the constraints.

    @property
    def is_ineq(self) -> np.ndarray:
        num_bounds = trees.size(self.problem.box) if self.bounds_penalised else 0
        return np.append(self.problem.is_ineq, np.ones(num_bounds, bool))

    def _with_bounds(self, c: Array, lower: PyTree, upper: PyTree) -> Array:
        return jnp.concatenate([c, ravel(lower), ravel(upper)]) if self.bounds_penalised else c

    def _constraints(self, x: PyTree) -> Array:
        lower, upper = self.problem.box
        c = self.problem.constraints(x)
        return self._with_bounds(c, trees.sub(lower, x), trees.sub(x, upper))

    def init(self, params: PyTree) -> SubproblemsState:
        one = jnp.ones((), self.problem.dtype)
        ones = jnp.ones(len(self.is_ineq), self.problem.dtype)
        zero = jnp.int32(0)
        penalty = Penalty(jnp.zeros_like(ones), ones)
        gap = jnp.full_like(one, jnp.inf)
        return SubproblemsState(
            **monitor.initial_fields(self.problem, params),
            grad=trees.zeros_like(params),
            outer=OuterState(Scaling(one, ones), penalty, gap, zero, zero, zero, jnp.array(False)),
            patience=StallCounter.init(one),
        )

    def step(self, state: SubproblemsState, params: PyTree, tol: Array | None) -> SubproblemsState:
        problem = self.problem
        precision = problem.precision(jax.eval_shape(self.fun, params).dtype)
        eps = float(precision.eps)
        params, same = monitor.match_iterate(state, params)
        at = Linearised.of(problem, self.fun, problem.box.clip(params))
        restart = ~same | monitor.problem_changed(state, at, state.outer.units.value)
        progress = trees.where(restart, ConstrainedMonitor.start(at.params), state.progress)
        start = functools.partial(self._start, at, restart, state.report.status)
        before = branches.run_if(restart | (state.outer.gap < 0), start, state.outer)
        x, outer, inner_failed, failure = self._iterate(at.params, before, progress, eps)
        relative_step = monitor.relative_step(at.params, x)
        at = Linearised.of(problem, self.fun, x)
        progress = progress.update_extent(x)

        y = outer.penalty.duals[: len(problem.is_ineq)]
        stalled = progress.idle >= STEPS_BEFORE_LENIENT
        # Where the inner optimizer can do no better, the multipliers may still lower the violation.
        primal = Accuracy.of(precision, stalled, problem.dtype)
        accuracy = Accuracy.of(precision, inner_failed | stalled, problem.dtype)._replace(
            violation_atol=primal.violation_atol, violation_roundoff=primal.violation_roundoff
        )
        sizes = accuracy.sizes(x, progress.extent)
        scales = kkt_conditions.estimate_scales(self.fun, at, y, sizes)
        f_scale, c_scale = outer.units.value, scales.constraint_scale
        check = kkt_conditions.check_convergence(at, y, scales, f_scale, accuracy, tol)
        y = jnp.where(check.solved, check.duals.constraints, y)
        duals = check.duals._replace(constraints=y)
        errors = kkt_conditions.errors(at, duals)

        outgrown = jnp.any(c_scale > MAX_SCALE_GROWTH * outer.units.rows[: len(y)])
        outer = outer._replace(gap=jnp.where(outgrown & (outer.futile == 0), -1, outer.gap))

        # Once the constraints hold, a smaller ρ conditions the subproblem better.
        decrease_rho = check.feasible & inner_failed & (outer.easings < MAX_PENALTY_DECREASES)
        smaller = outer.penalty._replace(weights=before.penalty.weights / RHO_GROWTH)
        decreased = outer._replace(penalty=smaller, easings=outer.easings + 1)
        outer = trees.where(decrease_rho, decreased, outer)

        patience = trees.where(restart, StallCounter.init(at.f), state.patience)
        patience = patience.after(errors.residual, patience.value, 0)
        noise = tolerances.value_noise(at.f, eps)
        advancing = (jnp.abs(at.f - state.report.value) > noise) & (relative_step > accuracy.rtol)
        progress = progress.update(errors.residual, advancing | decrease_rho | (outer.futile > 0))
        divergence = progress.divergence_status(at, c_scale, outer.units.value)
        gives_up = (progress.idle >= MAX_STALLED_STEPS) | (patience.idle >= MAX_STEPS_SINCE_BEST)
        status = first_status(
            (problem.box.invalid | jnp.isnan(self.rho_factor), Status.INVALID_INPUT),
            (divergence != int(Status.RUNNING), divergence),
            (~jnp.isfinite(at.f + errors.residual), Status.NONFINITE),
            (check.solved, Status.CONVERGED),
            (failure != int(Status.RUNNING), failure),
            (gives_up, Status.STALLED),
        )
        report = Report(at.f, errors.residual, status)
        multipliers = problem.to_multipliers(*duals)
        new = SubproblemsState(
            report, x, at.grad, multipliers, errors.feasibility, outer, progress, patience
        )
        return trees.where(~restart & monitor.is_finished(state.report, tol), state, new)

    def _start(self, at: Linearised, restart: Array, status: Array, last: OuterState) -> OuterState:
        """Returns the state with a new scaling and the first ρ for it."""
        scaling = Scaling.estimate(self.fun, at)
        sizes = jax.tree.map(
            lambda x: (jnp.abs(x) + 1) / kkt_conditions.SCALED_CONSTRAINT, at.params
        )
        scaling = scaling._replace(rows=self._with_bounds(scaling.rows, sizes, sizes))
        # The multipliers of a solved problem are a good guess for one like it.
        duals = jnp.where(restart & (status > int(Status.CONVERGED)), 0, last.penalty.duals)
        restorations = jnp.where(restart, 0, last.restorations)
        rho = RHO_0 * jnp.asarray(self.rho_factor, duals.dtype)
        rho *= RESTORATION_RHO_GROWTH ** restorations.astype(duals.dtype)
        penalty = Penalty(duals, rho * (scaling.value / scaling.rows) / scaling.rows)
        gap = jnp.full_like(rho, jnp.inf)
        zero = jnp.int32(0)
        return OuterState(scaling, penalty, gap, zero, restorations, zero, last.balanced & ~restart)

    def _solve_subproblem(
        self, merit: ValueFn, x: PyTree, rtol: Array, equilibrate: Array, eps: float
    ) -> Solution:
        """Returns the solution once the projected gradient is a fraction `rtol` of the first."""
        box = self.problem.box
        ones = jax.tree.map(jnp.ones_like, x)
        scaling = branches.run_if(
            equilibrate, lambda _: equilibrate_hessian(merit, x, box, eps), ones
        )

        def scaled(z: PyTree) -> Array:
            return merit(jax.tree.map(jnp.multiply, z, scaling))

        def projected_grad(z: Array, grad: Array, lower: Array, upper: Array) -> Array:
            return jnp.where(z == jnp.where(grad > 0, lower, upper), 0, jnp.abs(grad))

        z, *sides = (jax.tree.map(jnp.divide, tree, scaling) for tree in (x, *box))
        tol = rtol * trees.largest(projected_grad, z, jax.grad(scaled)(z), *sides)
        inner = self.make_inner(Box(*sides))
        state = inner.init(z)
        spec = getattr(inner, "spec", None) or protocol.UNCONSTRAINED
        loop = Loop(with_keywords(inner), scaled, (), spec, StateView(state, z), tol)
        found, _ = loop.run(z, state, MAX_INNER_STEPS, None)
        return found._replace(params=jax.tree.map(jnp.multiply, found.params, scaling))

    def _iterate(
        self, x: PyTree, outer: OuterState, progress: ConstrainedMonitor, eps: float
    ) -> tuple[PyTree, OuterState, Array, Array]:
        """Returns x and the state after a subproblem, whether that failed, and a `Status`."""
        box, is_ineq = self.problem.box, self.is_ineq
        f_scale, c_scale = outer.units
        diverged = progress.is_diverged(x)
        num_stalled = jnp.maximum(outer.futile, jnp.where(diverged, STEPS_BEFORE_RESTORATION, 0))
        restoring = num_stalled >= STEPS_BEFORE_RESTORATION
        num_restarts = num_stalled - STEPS_BEFORE_RESTORATION
        quadratic = Penalty(jnp.zeros_like(c_scale), f_scale / c_scale / c_scale)
        penalty = trees.where(restoring, quadratic, outer.penalty)

        @jax.jit
        def merit(x: PyTree) -> Array:
            f = self.fun(x).astype(f_scale.dtype)
            return jnp.where(restoring, 0 * f, f) + penalty.value(self._constraints(x), is_ineq)

        start = trees.where(num_restarts > 0, restoration.perturb(x, box, num_restarts), x)
        rtol = jnp.where(restoring, 0, jnp.asarray(INNER_RTOL, f_scale.dtype))
        found = self._solve_subproblem(merit, start, rtol, outer.balanced, eps)
        move = trees.sub(found.params, x)
        fraction = MAX_STEP_FACTOR * progress.horizon / trees.max_norm(move)
        end = trees.where(fraction < 1, trees.add_scale(x, fraction, move), found.params)
        old_c, new_c = self._constraints(x), self._constraints(end)
        old_violation, new_violation = (quadratic.value(c, is_ineq) for c in (old_c, new_c))

        # The update of y and ρ.
        residuals = jnp.abs(outer.penalty.primal_residual(new_c, is_ineq)) / c_scale
        residual = residuals.max()
        growth = trees.max_norm(end) / (trees.max_norm(x) + 1) + 1
        # With too small a ρ, the objective can outgrow the penalty far from the constraints.
        reference = jnp.maximum(old_violation, f_scale * (1 + eps * growth * growth))
        rejected = ~(new_violation <= MAX_VIOLATION_GROWTH * reference)
        roundoff = ROUNDINGS * eps
        finished = found.status != int(Status.MAX_STEPS)
        slow = (residuals > jnp.maximum(RESIDUAL_DECREASE * outer.gap, roundoff)) & finished
        rho_growth = jnp.where(slow | rejected, RHO_GROWTH, 1).astype(residual.dtype)
        rho = rho_growth * outer.penalty.weights
        y = outer.penalty.updated_multipliers(new_c, is_ineq)
        insufficient_decrease = (residual > outer.gap / 2) & (new_violation > roundoff * f_scale)
        next_stalled = jnp.where(insufficient_decrease & finished, num_stalled + 1, 0)
        after_update = outer._replace(
            penalty=Penalty(jnp.where(rejected, outer.penalty.duals, y), rho),
            gap=jnp.where(rejected, outer.gap, residual),
            futile=jnp.where(rejected, num_stalled, next_stalled),
        )

        # The update after a subproblem of the restoration phase.
        restored = new_violation <= old_violation / RESTORATION_REDUCTION
        reset = outer._replace(
            penalty=quadratic,
            gap=jnp.full_like(residual, -1),
            futile=jnp.int32(0),
            restorations=outer.restorations + 1,
        )
        new_basin = new_violation < NEW_BASIN_RATIO * old_violation
        attempts = jnp.where(new_basin, STEPS_BEFORE_RESTORATION + 1, num_stalled + 1)
        after_restoration = trees.where(restored, reset, outer._replace(futile=attempts))
        accepted = jnp.where(restoring, new_violation < old_violation, ~rejected)
        x = trees.where(accepted, box.clip(end), x)

        def linear_reduction(x: Array, grad: Array, lower: Array, upper: Array) -> Array:
            bound_slack = jnp.where(grad > 0, x - lower, upper - x)
            return jnp.abs(grad) * jnp.minimum(bound_slack, jnp.abs(x) + 1)

        max_attempts = STEPS_BEFORE_RESTORATION + restoration.MAX_RESTARTS
        exhausted = restoring & ~restored & (attempts > max_attempts)
        num_violated = jnp.sum(quadratic.primal_residual(old_c, is_ineq) != 0)
        noise = roundoff * f_scale * num_violated.astype(residual.dtype)
        predicted_reduction = trees.total(linear_reduction, x, jax.grad(merit)(x), *box)
        threshold = STATIONARY_RTOL * jnp.fmin(old_violation, new_violation) + noise
        gives_up = exhausted | (outer.restorations > MAX_RESTORATIONS) | ~jnp.isfinite(rho.sum())
        failure = first_status(
            (exhausted & (predicted_reduction <= threshold), Status.INFEASIBLE),
            (gives_up, Status.STALLED),
        )
        inner_failed = finished & (found.status != int(Status.CONVERGED))
        outer = trees.where(restoring, after_restoration, after_update)
        return x, outer._replace(balanced=outer.balanced == found.success), inner_failed, failure
