"""A primal-dual interior-point method."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from optax_ext._src.constrained import kkt_conditions, monitor, sensitivity, sparsity
from optax_ext._src.constrained.interior_point import step, warm_start
from optax_ext._src.constrained.interior_point.barrier import Barrier
from optax_ext._src.constrained.interior_point.step import BarrierState
from optax_ext._src.constrained.kkt_conditions import Accuracy, Linearised, Scales, Scaling
from optax_ext._src.constrained.monitor import ConstrainedMonitor
from optax_ext._src.constrained.problem import Constraints, Duals, Multipliers, Problem, ValueFn
from optax_ext._src.core import protocol, recipes, trees
from optax_ext._src.core.builder import make_solver
from optax_ext._src.core.protocol import Report, first_status
from optax_ext._src.core.status import Status
from optax_ext._src.core.trees import ravel, unravel
from optax_ext._src.linalg.matrices import matvec, rmatvec
from optax_ext._src.termination import tolerances
from optax_ext._src.tracing import branches
from optax_ext._src.types import PyTree

# All are our own.
STEPS_BEFORE_LENIENT = 3  # So many in a row without progress loosen the tolerances.
MAX_STALLED_STEPS = 20  # So many end the run.
MAX_FINAL_STEP = 0.1  # Relative. The scales are the last point's, so a longer step voids them.
MIN_STEP_FACTOR = 10  # A relative step below this times the tolerance is no progress.


@protocol.HasGradient.register
class InteriorPointState(NamedTuple):
    report: Report
    iterate: PyTree
    grad: PyTree
    multipliers: Multipliers
    violation: Array  # The largest, at `iterate`.
    path: BarrierState  # The position along the central path.
    progress: ConstrainedMonitor


@recipes.staged
def interior_point(
    *,
    eq: Callable[..., PyTree] | None = None,
    ineq: Callable[..., PyTree] | None = None,
    lower: PyTree = None,
    upper: PyTree = None,
    args_like: tuple[Any, ...] = (),
    jac_sparsity: Any = None,
    hess_sparsity: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Newton's method on the KKT conditions of `eq = 0`, `ineq ≤ 0`, `lower ≤ params ≤ upper`.

    It follows the minima of a logarithmic barrier as its weight decreases, with exact Hessians,
    inertia correction, a filter line search and feasibility restoration. The start may be
    infeasible, and no point outside the bounds is evaluated. Its residual is the largest error in
    the KKT conditions. It differentiates `value_fn` itself, and ignores the incoming gradient.
    The Hessian and the Jacobian of a large problem are sparse, with a pattern that it finds itself.

    Args:
        eq: `eq(params, *args)` returns a scalar, an array or a pytree that must be 0.
        ineq: Likewise, and must be at most 0.
        lower: A number, or a pytree like the parameters or a prefix of one. None is no bound.
        upper: Likewise.
        args_like: An example of `args`, from which `init` learns the shapes of the constraints.
            `minimize` and `stream` fill it in.
        jac_sparsity: The Jacobian's pattern, if the functions hide it: a dense or sparse matrix
            with a row for each entry of `eq` and then of `ineq`, and a column for each parameter,
            in the order of `ravel_pytree`. If it lacks an entry, the status is `INVALID_INPUT`.
        hess_sparsity: Likewise, for the Hessians of the objective and of all the constraints
            together. One triangle is enough.

    Example:
        >>> optimizer = ox.interior_point(eq=lambda x: x @ x - 2, upper=jnp.array([0.2, 9.0]))
        >>> solution = ox.minimize(lambda x: -x.sum(), jnp.zeros(2), optimizer)
        >>> [round(x, 4) for x in solution.params.tolist()]
        [0.2, 1.4]

    Reference:
        Wächter and Biegler, On the Implementation of an Interior-Point Filter Line-Search Algorithm
        for Large-Scale Nonlinear Programming, 2006.
    """
    constraints = Constraints.checked(
        eq, ineq, lower, upper, jac_sparsity=jac_sparsity, hess_sparsity=hess_sparsity
    )

    def init(params: PyTree, args: tuple[Any, ...]) -> InteriorPointState:
        problem = constraints.on(params, args)
        path = BarrierState.init(ravel(params), len(problem.is_ineq))
        fields = monitor.initial_fields(problem, params)
        return InteriorPointState(**fields, grad=trees.zeros_like(params), path=path)

    def iterate(
        state: InteriorPointState, params: PyTree, *, value_fn: Any, args: Any, tol: Any, **_: Any
    ) -> InteriorPointState:
        return _update(constraints.on(params, args), value_fn, state, params, tol)

    spec = sensitivity.make_spec(constraints, has_matrices=True)
    return make_solver(
        "interior_point", init, iterate, spec, needs=["value_fn"], args_like=args_like
    )


def _find_structure(problem: Problem, evaluate: sparsity.Evaluate) -> sparsity.Structure | None:
    structure, size = sparsity.find(problem, evaluate), trees.size(problem.box.lower)
    if structure is None and not sparsity.fits_dense(size, problem.is_ineq):
        raise ValueError(
            f"interior_point found no sparse structure (parameters: {size:,}, constraints: "
            f"{len(problem.is_ineq):,}). As dense matrices it takes at most "
            f"{sparsity.MAX_DENSE_ROWS:,} of both together, and {sparsity.MAX_ENTRIES:,} entries "
            "in the Jacobian. Use ox.augmented_lagrangian. Or, if the structure lies in arrays "
            "that are traced, pass jac_sparsity= and hess_sparsity=."
        )
    return structure


def _update(
    problem: Problem, fun: ValueFn, state: InteriorPointState, params: PyTree, tol: Array | None
) -> InteriorPointState:
    """Returns the state after one iteration and its convergence test."""
    precision = problem.precision(jax.eval_shape(fun, params).dtype)
    params, same = monitor.match_iterate(state, params)

    def linearise(x: Array) -> Linearised:
        return Linearised.of(problem, fun, unravel(x, params))

    evaluate = sparsity.flattened(problem, fun, params)
    structure = _find_structure(problem, evaluate)
    barrier = Barrier(
        evaluate, problem.box.flat(), problem.is_ineq, float(precision.eps), structure
    )
    ended = state.report.status != int(Status.RUNNING)

    # A-1, at the first update and wherever the problem or the parameters have changed.
    def restart_if_changed(run: tuple[Array, BarrierState, ConstrainedMonitor, Array]) -> Any:
        x, path, progress, _ = run
        at = linearise(x)
        restart = ~same | monitor.problem_changed(state, at, state.path.units.value)
        x0 = barrier.push_to_interior(x, step.BOUND_PUSH)
        scaling = Scaling.estimate(fun, linearise(x0))
        mu = jnp.asarray(step.MU_0, x.dtype)
        cold = barrier.initial_iterate(x0, evaluate(x0)[1] / scaling.rows, mu, step.BOUND_PUSH), mu
        warm = warm_start.start(barrier, at, problem.to_duals(state.multipliers), scaling)
        is_warm = (state.report.status == int(Status.CONVERGED)) & trees.all_true(
            jnp.isfinite, warm
        )
        point, mu = trees.where(is_warm, warm, cold)
        first_path = step.start(point, mu, evaluate(point.x)[1], scaling)._replace(guessed=~is_warm)
        first = point.x, first_path, ConstrainedMonitor.start(unravel(point.x, params))
        x, path, progress = trees.where(restart, first, (x, path, progress))
        return x, path, progress, ~restart & monitor.is_finished(state.report, tol)

    run = ravel(params), state.path, state.progress, jnp.array(False)
    x, path, progress, finished = branches.run_if(ended | ~same, restart_if_changed, run)
    result = step.step(barrier, x, path, progress.is_diverged(x))
    at = linearise(result.x)
    progress = progress.update_extent(unravel(x, params))
    y, z = result.state.unscaled_duals()
    barrier_duals = Duals(y, *(unravel(side, params) for side in z))  # Positive even if inactive.
    errors = kkt_conditions.errors(at, barrier_duals)

    # Departure: the relative test of kkt_conditions.py replaces E₀ ≤ ε_tol of (6).
    failed = result.failure != int(Status.RUNNING)
    is_lenient = (progress.idle >= STEPS_BEFORE_LENIENT) | failed
    accuracy = Accuracy.of(precision, is_lenient, problem.dtype)
    sizes = ravel(accuracy.sizes(at.params, progress.extent))
    objective_terms = jnp.abs(ravel(at.grad)) + matvec(result.abs_hessian, sizes)
    scales = Scales(
        sizes=unravel(sizes, params),
        gradient_terms=unravel(objective_terms + rmatvec(result.abs_jacobian, jnp.abs(y)), params),
        constraint_scale=matvec(result.abs_jacobian, sizes),
        gradient_scale=jnp.max(objective_terms * sizes),
    )
    check = kkt_conditions.check_convergence(at, y, scales, path.units.value, accuracy, tol)
    typical_x = ravel(Accuracy.of(precision, True, problem.dtype).sizes(at.params, progress.extent))
    relative_step = jnp.max(jnp.abs(result.x - x) / typical_x)
    residual = check.errors.residual
    if tol is None:
        solved = check.solved & ((relative_step <= MAX_FINAL_STEP) | (residual == 0))
        # While μ is large, the barrier's curvature can hide a saddle.
        objective_scale = jnp.abs(at.f) + path.units.value
        solved &= errors.complementarity <= jnp.sqrt(accuracy.rtol) * objective_scale
        zero_inactive_duals = solved
    else:
        solved = check.solved
        zero_inactive_duals = solved | (errors.residual <= tol)
    duals, residual = trees.where(
        zero_inactive_duals, (check.duals, residual), (barrier_duals, errors.residual)
    )

    noise = tolerances.value_noise(at.f, float(precision.eps))
    changing = (jnp.abs(at.f - state.report.value) > noise) | ~check.feasible
    moving = changing & (relative_step > MIN_STEP_FACTOR * accuracy.rtol)
    progress = progress.update(errors.residual, moving | (result.state.mu < path.mu))
    divergence = progress.divergence_status(at, scales.constraint_scale, path.units.value)
    status = first_status(
        (problem.box.invalid | (result.failure == int(Status.INVALID_INPUT)), Status.INVALID_INPUT),
        (divergence != int(Status.RUNNING), divergence),
        (~jnp.isfinite(at.f + residual), Status.NONFINITE),
        (solved & result.may_converge, Status.CONVERGED),
        (failed, result.failure),
        (progress.idle >= MAX_STALLED_STEPS, Status.STALLED),
    )
    new = InteriorPointState(
        report=Report(at.f, residual, status),
        iterate=at.params,
        grad=at.grad,
        multipliers=problem.to_multipliers(*duals),
        violation=errors.feasibility,
        path=result.state,
        progress=progress,
    )
    return trees.where(finished, state, new)
