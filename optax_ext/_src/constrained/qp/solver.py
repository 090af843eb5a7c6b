"""The transformation for a convex QP.

It first tries a few steps of the primal-dual active-set method (Hintermüller, Ito and Kunisch,
2002), from an earlier solution's active set or from none. That often ends a warm start at once, but
it can cycle. The interior-point method then follows, and whenever that has gained a digit, the
active set that it suggests is tried. So a solution is exact, however it was found.

A ray proves unboundedness only of a feasible problem. So once there is one, the run starts again
without `q`, and a solution of that problem means `UNBOUNDED`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from optax_ext._src.constrained.qp import active_set, certificates, interior
from optax_ext._src.constrained.qp.kkt_system import System
from optax_ext._src.constrained.qp.problem import Problem, Scaling
from optax_ext._src.core import protocol, trees
from optax_ext._src.core.builder import make_solver
from optax_ext._src.core.protocol import Report, SolverSpec, first_status
from optax_ext._src.core.status import Status
from optax_ext._src.tracing import branches

# All our own.
# A row enters if it has this fraction of the worst violation. With all of them, a third of the
# small problems of bench/qp.py cycle.
ENTERING_FRACTION = 0.5
FIRST_GUESSES = 12  # Active-set steps before the interior-point method.
LATER_GUESSES = 3  # After each digit that it gains.
FIRST_GUESS_MU = 1e-3
MU_DECREASE = 0.1
MIN_MU = 1e-30
SHORT_STEP = 0.01
MAX_SHORT_STEPS = 5  # In a row.
MAX_INTERIOR_STEPS = 200


class Guess(NamedTuple):
    active: Array
    x: Array  # With `z`, the point to stay near where the solution is not unique.
    z: Array
    is_homogeneous: Array  # Whether it seeks a certificate, with q and h taken as 0.
    num_left: Array  # Active-set steps. At 0, the next step is an interior one.
    attempt: Array  # Which of `active_set.WEIGHTS` they take.


class Run(NamedTuple):
    """All but `report` and `iterate` are scaled."""

    report: Report
    iterate: Array  # The point of least `error` so far.
    duals: Array  # Its multipliers, or else the proof of infeasibility.
    error: Array
    guess: Guess
    path: interior.Iterate
    guess_mu: Array  # The next guess is taken from the path once μ is below this.
    num_interior_steps: Array
    num_short_steps: Array
    ray: Array  # 0 until one is proved.
    weights: Array  # Those of `factor`.
    factor: Any


def start(
    system: System, scaling: Scaling, point: tuple[Array, Array], weights: Array, factor: Any
) -> Run:
    """Returns the run that first tries the active set of this scaled point."""
    x, z = point
    problem, count = system.problem, jnp.int32(0)
    active = problem.is_eq | (problem.is_ineq & (z > 0))
    return Run(
        report=protocol.initial_report(x),
        iterate=x * scaling.columns,
        duals=problem.signed(z),
        error=jnp.full((), jnp.inf, x.dtype),
        guess=Guess(active, x, z, jnp.array(False), count + FIRST_GUESSES, count),
        path=interior.start(problem),
        guess_mu=jnp.full((), FIRST_GUESS_MU, x.dtype),
        num_interior_steps=count,
        num_short_steps=count,
        ray=jnp.zeros_like(x),
        weights=weights,
        factor=factor,
    )


def _active_set_step(system: System, run: Run) -> tuple[Run, Array, Array]:
    problem, guess = system.problem, run.guess
    top, bottom = (jnp.where(guess.is_homogeneous, 0, side) for side in (-problem.q, problem.h))
    x, z = active_set.refine(system, run.factor, run.weights, (guess.x, guess.z), top, bottom, True)
    violations = jnp.where(problem.is_ineq & ~guess.active, problem.rows(x) - bottom, 0)
    enters = violations > ENTERING_FRACTION * jnp.maximum(violations.max(), 0)
    stays = jnp.where(guess.active, z > 0, enters)
    active = problem.is_eq | (problem.is_ineq & stays)
    num_left = jnp.where((active == guess.active).all(), 0, guess.num_left - 1)
    return run._replace(guess=guess._replace(active=active, num_left=num_left)), x, z


def _interior_step(system: System, run: Run) -> tuple[Run, Array, Array]:
    problem, old = system.problem, run.path
    new, alpha = interior.step(system, run.factor, old)
    is_finite = trees.all_true(jnp.isfinite, new)
    new = trees.where(is_finite, new, old)
    # Of each pair, the one that shrinks faster tends to 0 (El-Bakry, Tapia and Zhang, 1994).
    active = problem.is_eq | (problem.is_ineq & (new.s * old.z < new.z * old.s))
    is_short = ~is_finite | (alpha < SHORT_STEP)
    is_homogeneous = jnp.where(
        is_short, run.guess.is_homogeneous, new.tau * old.kappa < new.kappa * old.tau
    )
    active = jnp.where(is_short, problem.is_eq | (new.z > new.s), active)
    mu = interior.mu(problem, new)
    is_due = (mu < run.guess_mu) | (is_short & (mu < FIRST_GUESS_MU))
    x, z = new.x / new.tau, new.z / new.tau
    has_failed = run.guess_mu < FIRST_GUESS_MU
    attempt = run.guess.attempt + (is_due & has_failed).astype(jnp.int32)
    num_left = jnp.where(is_due, jnp.int32(LATER_GUESSES), 0)
    run = run._replace(
        guess=Guess(active, x, z, is_homogeneous, num_left, attempt),
        path=new,
        guess_mu=jnp.where(is_due, MU_DECREASE * mu, run.guess_mu),
        num_interior_steps=run.num_interior_steps + 1,
        num_short_steps=jnp.where(is_short, run.num_short_steps + 1, 0),
    )
    return run, x, jnp.where(active, z, 0)


def _is_stalled(problem: Problem, run: Run) -> Array:
    is_spent = interior.mu(problem, run.path) < MIN_MU
    is_spent |= run.num_short_steps >= MAX_SHORT_STEPS
    is_spent |= run.num_interior_steps >= MAX_INTERIOR_STEPS
    return is_spent & (run.guess.num_left == 0)


def step(given: System, scaling: Scaling, run: Run, tol: Array | None) -> Run:
    has_ray = (run.ray != 0).any()
    problem = given.problem._replace(q=jnp.where(has_ray, 0, given.problem.q))
    system = given._replace(problem=problem)
    is_guess, data_eps = run.guess.num_left > 0, system.data_eps
    weights = jnp.where(
        is_guess,
        active_set.weights(system, run.guess.active, run.guess.attempt),
        interior.weights(system, run.path),
    )
    is_new = (weights != run.weights).any()
    factor = branches.run_if(is_new, lambda _: system.factorize(weights), run.factor)
    run = run._replace(weights=weights, factor=factor)
    run, x, z = lax.cond(
        is_guess, lambda: _active_set_step(system, run), lambda: _interior_step(system, run)
    )

    z = problem.signed(z)
    found = certificates.check(problem, scaling, x, z, data_eps)
    is_solved = found.error <= certificates.rtol(data_eps)
    if tol is not None:
        is_solved = jnp.where(has_ray, is_solved, found.residual <= tol)
    is_solved &= ~has_ray | certificates.is_near(problem, x, data_eps)
    # No residual of the problem without q may pass for that of the user's.
    report = run.report._replace(
        value=found.value, residual=jnp.where(has_ray, jnp.inf, found.residual)
    )
    improved = run._replace(
        report=report, iterate=x * scaling.columns, duals=found.z, error=found.error
    )
    run = trees.where(is_solved | (found.error < run.error), improved, run)

    def seek_certificates(run_and_flag: tuple[Run, Array]) -> tuple[Run, Array]:
        run, _ = run_and_flag
        proof, is_infeasible = certificates.farkas(problem, scaling, z, data_eps)
        direction, is_ray = certificates.ray(problem, x, system.rounding, data_eps)
        without_q = system._replace(problem=problem._replace(q=jnp.zeros_like(x)))
        again = start(without_q, scaling, trees.zeros_like((x, z)), run.weights, run.factor)
        run = trees.where(is_ray & ~is_infeasible, again._replace(ray=direction), run)
        return run._replace(duals=jnp.where(is_infeasible, proof, run.duals)), is_infeasible

    may_fail = run.guess.is_homogeneous & ~is_solved
    run, is_infeasible = branches.run_if(may_fail, seek_certificates, (run, jnp.array(False)))
    is_stalled = _is_stalled(problem, run)
    if tol is None:
        is_solved |= is_stalled & ~has_ray & (run.error <= certificates.acceptable_rtol(data_eps))
    status = first_status(
        (is_infeasible, Status.INFEASIBLE),
        (is_solved & has_ray, Status.UNBOUNDED),
        (is_solved, Status.CONVERGED),
        (is_stalled, Status.STALLED),
    )
    return run._replace(report=run.report._replace(status=status))


def make_transformation(
    system: System, scaling: Scaling, first: Run, fault: Array
) -> optax.GradientTransformationExtraArgs:
    """Returns the transformation whose state starts as `first`. A `fault` ends it at once."""

    def update(run: Run, params: Array, *, tol: Any, **_: Any) -> Run:
        run = step(system, scaling, run, tol)
        is_valid = fault == int(Status.RUNNING)
        invalid = run.report._replace(residual=jnp.full_like(run.error, jnp.inf), status=fault)
        return run._replace(report=trees.where(is_valid, run.report, invalid))

    # The caller attaches the derivatives, in the user's units.
    spec = SolverSpec(
        protocol.objective_gradient,
        self_contained=True,
        differentiate=lambda objective, args, solution: solution,
    )
    return make_solver("qp", lambda _: first, update, spec)
