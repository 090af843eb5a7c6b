"""Gradient descent-ascent on the augmented Lagrangian, for an inner optimizer such as Adam.

Each update is one inner step, and a small step of the multipliers. They add up the violation, so
the constraints come to hold on average over the batches.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from optax_ext._src.constrained import kkt_conditions, monitor
from optax_ext._src.constrained.kkt_conditions import Accuracy, Linearised, Scales
from optax_ext._src.constrained.monitor import ConstrainedMonitor
from optax_ext._src.constrained.penalty import Penalty
from optax_ext._src.constrained.problem import Multipliers, Problem, ValueFn
from optax_ext._src.core import trees
from optax_ext._src.core.functions import with_keywords
from optax_ext._src.core.hashing import probe_vector
from optax_ext._src.core.numerics import safe_divide
from optax_ext._src.core.protocol import Report, first_status
from optax_ext._src.core.status import Status
from optax_ext._src.tracing import branches
from optax_ext._src.types import PyTree

# All are our own.
DUAL_STEP_SIZE = 0.03  # Times ρ. From 0.1 the multipliers would oscillate with a momentum of 0.9.
MIN_DUAL_DAMPING = 0.02  # The least factor on that step size.
WINDOW = 50  # Steps between updates of ρ.
NUM_PROBES = 16  # For the norms of the constraints' gradients.
AVERAGING_RATE = 0.1  # Of the moving averages in `PrimalLag`.
# ρ doubles if the mean residual keeps this fraction from one window to the next, with little lag.
SLOW_DECREASE = 0.75
MAX_LAG = 0.1
MAX_RHO_GROWTH = 2.0**30
ROUNDINGS = 100  # The rounding error of the parameters, in eps.


class PrimalLag(NamedTuple):
    """Moving averages that tell whether the parameters have caught up with the multipliers."""

    pull: PyTree  # Jᵀy.
    along: Array  # The Lagrangian's gradient and Jᵀy, each times the previous average of Jᵀy.

    @property
    def fraction(self) -> Array:
        """The fraction of Jᵀy that the objective's gradient does not cancel."""
        return safe_divide(self.along[0], jnp.maximum(self.along[1], 0))

    def update(self, lagrangian_grad: PyTree, jty: PyTree) -> "PrimalLag":
        along = jnp.stack([trees.dot(lagrangian_grad, self.pull), trees.dot(jty, self.pull)])
        latest = PrimalLag(jty, along)
        return jax.tree.map(lambda old, new: old + AVERAGING_RATE * (new - old), self, latest)


class Ascent(NamedTuple):
    """The field names are stored, here and in `PrimalLag`."""

    penalty: Penalty
    boosts: Array  # The growth of ρ so far, for constraints whose violation decreased slowly.
    moments: Array  # The mean primal residual and its mean square, so far in this window.
    last_mean: Array  # Of the previous window.
    balance: PrimalLag
    steps: Array  # Into the window.


class DualAscentState(NamedTuple):
    report: Report  # This and `violation` are of the point before the step.
    iterate: PyTree
    multipliers: Multipliers
    violation: Array
    inner_state: PyTree
    ascent: Ascent
    progress: ConstrainedMonitor


@dataclasses.dataclass(frozen=True)
class DescentAscent:
    problem: Problem
    fun: ValueFn | None
    rho_factor: Any
    inner: optax.GradientTransformation

    def init(self, params: PyTree) -> DualAscentState:
        zeros = jnp.zeros(len(self.problem.is_ineq), self.problem.dtype)
        ones = jnp.ones_like(zeros)
        moments = jnp.zeros((2, len(zeros)), zeros.dtype)
        lag = PrimalLag(trees.zeros_like(params), jnp.zeros(2, zeros.dtype))
        return DualAscentState(
            **monitor.initial_fields(self.problem, params),
            inner_state=self.inner.init(params),
            ascent=Ascent(Penalty(zeros, ones), ones, moments, zeros, lag, jnp.int32(0)),
        )

    def step(
        self, state: DualAscentState, params: PyTree, tol: Any, incoming: PyTree, keywords: dict
    ) -> DualAscentState:
        problem, is_ineq = self.problem, self.problem.is_ineq
        x = problem.box.clip(monitor.match_iterate(state, params)[0])
        value = keywords.get("value")
        grad = trees.cast_like(keywords.get("grad", incoming), x)
        at = kkt_conditions.linearise(problem, x, 0 if value is None else value, grad)
        progress = trees.where(state.progress.started, state.progress, ConstrainedMonitor.start(x))
        progress = progress.update_extent(x)
        new_window = state.ascent.steps == 0
        ascent = branches.run_if(new_window, lambda last: self._update_rho(last, at), state.ascent)

        y = ascent.penalty.updated_multipliers(at.c, is_ineq)
        jty = at.jacobian_transpose(y)
        updates = jax.tree.map(jnp.add, trees.cast_like(incoming, x), jty)
        lagrangian_grad = jax.tree.map(jnp.add, grad, jty)
        augmented: dict[str, Any] = {"grad": lagrangian_grad}
        if value is not None:
            augmented["value"] = at.f + ascent.penalty.value(at.c, is_ineq)
        if (fun := self.fun) is not None:
            augmented["value_fn"] = lambda x: (
                fun(x) + ascent.penalty.value(problem.constraints(x), is_ineq)
            )
        update = with_keywords(self.inner).update
        step, inner_state = update(updates, state.inner_state, x, **keywords | augmented)
        new_x = problem.box.clip(optax.apply_updates(x, step))

        accuracy = Accuracy.of(problem.precision(), True, problem.dtype)
        sizes = accuracy.sizes(x, progress.extent)
        duals = kkt_conditions.with_bound_duals(at, y, lagrangian_grad, sizes, accuracy, tol)
        errors = kkt_conditions.errors(at, duals, lagrangian_grad)

        def check_convergence(unsolved: tuple[Any, ...]) -> tuple[Any, ...]:
            scales = Scales(sizes, *trees.zeros_like((x, y, at.f)))
            if self.fun is not None:
                scales = kkt_conditions.estimate_scales(self.fun, at, y, sizes)
            f_scale = trees.largest(jnp.multiply, scales.gradient_terms, scales.sizes)
            check = kkt_conditions.check_convergence(at, y, scales, f_scale, accuracy, tol)
            return trees.where(check.solved, (check.solved, check.duals, check.errors), unsolved)

        # The test takes several gradients, so it waits until the steps are short.
        due = new_window & (monitor.relative_step(x, new_x) <= accuracy.rtol)
        due = due if tol is None else errors.residual <= tol
        unsolved = jnp.array(False), duals, errors
        solved, duals, errors = branches.run_if(due, check_convergence, unsolved)
        solved = solved if tol is None else due
        status = first_status(
            (problem.box.invalid | jnp.isnan(self.rho_factor), Status.INVALID_INPUT),
            (~jnp.isfinite(at.f + errors.residual), Status.NONFINITE),
            (solved, Status.CONVERGED),
        )
        stepped = new_x, inner_state, self._update_duals(ascent, at, lagrangian_grad, jty)
        unchanged = x, state.inner_state, state.ascent
        new_x, inner_state, ascent = trees.where(solved, unchanged, stepped)
        report = Report(state.report.value if value is None else at.f, errors.residual, status)
        multipliers = problem.to_multipliers(*duals)
        return DualAscentState(
            report, new_x, multipliers, errors.feasibility, inner_state, ascent, progress
        )

    def _update_duals(
        self, ascent: Ascent, at: Linearised, lagrangian_grad: PyTree, jty: PyTree
    ) -> Ascent:
        def project(v: Array, grad: Array, x: Array, lower: Array, upper: Array) -> Array:
            return jnp.where(x == jnp.where(grad > 0, lower, upper), 0, v)

        penalty, is_ineq = ascent.penalty, self.problem.is_ineq
        projected = (
            jax.tree.map(project, v, lagrangian_grad, at.params, *self.problem.box)
            for v in (lagrangian_grad, jty)
        )
        lag = ascent.balance.update(*projected)
        # Multipliers that grew all the way to a distant constraint would carry the run far past it,
        # so their growth slows down as the lag goes from 1/4 to 1/2.
        damping = jnp.clip(2 - 4 * lag.fraction, MIN_DUAL_DAMPING, 1)
        rate = DUAL_STEP_SIZE * jnp.where(penalty.duals * at.c >= 0, damping, 1)
        residual = penalty.primal_residual(at.c, is_ineq)
        return ascent._replace(
            penalty=penalty._replace(duals=penalty.updated_multipliers(at.c, is_ineq, rate)),
            moments=ascent.moments + jnp.stack([residual, residual * residual]) / WINDOW,
            balance=lag,
            steps=(ascent.steps + 1) % WINDOW,
        )

    def _update_rho(self, ascent: Ascent, at: Linearised) -> Ascent:
        """Returns the state with a ρ that adds a curvature of about `rho_factor` times `boosts`."""
        jvp = jax.vjp(at.jacobian_transpose, at.c)[1]

        def probe(count: Array, total: Array) -> Array:
            (change,) = jvp(jax.tree.map(jnp.sign, probe_vector(at.params, count)))
            return total + change * change / NUM_PROBES

        # Hutchinson's estimate of the squared norm of each row of J.
        sq_norms = lax.fori_loop(jnp.int32(0), jnp.int32(NUM_PROBES), probe, jnp.zeros_like(at.c))
        mean, mean_square = ascent.moments
        noise = ROUNDINGS * float(self.problem.precision().eps) * (trees.max_norm(at.params) + 1)
        steady = (mean * mean > mean_square / 2) & (mean_square > noise * noise * sq_norms)
        slow = mean * jnp.sign(ascent.last_mean) > SLOW_DECREASE * jnp.abs(ascent.last_mean)
        grows = steady & slow & (jnp.abs(ascent.balance.fraction) < MAX_LAG)
        boosts = jnp.where(grows, jnp.minimum(2 * ascent.boosts, MAX_RHO_GROWTH), ascent.boosts)
        rho = jnp.asarray(self.rho_factor, boosts.dtype) * boosts / jnp.maximum(sq_norms, 1)
        return ascent._replace(
            penalty=ascent.penalty._replace(weights=rho),
            boosts=boosts,
            moments=jnp.zeros_like(ascent.moments),
            last_mean=mean,
        )
