"""What the constrained methods tell a driver: how to rank points, and how to differentiate."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from optax_ext._src.constrained import certificate, kkt_conditions, sparse_newton, sparsity
from optax_ext._src.constrained.problem import Constraints
from optax_ext._src.core import trees
from optax_ext._src.core.bounds import check_bounds
from optax_ext._src.core.protocol import UNCONSTRAINED, SolverSpec
from optax_ext._src.core.solution import Solution
from optax_ext._src.core.status import Status
from optax_ext._src.drivers import implicit_diff
from optax_ext._src.termination.gradient import Point
from optax_ext._src.tracing import branches
from optax_ext._src.types import PyTree

# Our own. In ranking points, a relative violation below this or √eps counts as none. Otherwise a
# feasible start would rank above a point that all but solves the problem.
NEGLIGIBLE_VIOLATION = 1e-6


def make_spec(constraints: Constraints, *, has_matrices: bool) -> SolverSpec:
    """Returns the spec of a method whose state has `multipliers` and `progress`.

    If the method `has_matrices`, dense or sparse, so have its certificate and its derivatives.
    """

    def violation(params: PyTree, *args: Any) -> Array:
        problem = constraints.on(params, args)
        found = kkt_conditions.violation(problem, params, problem.constraints(params))
        rtol = max(NEGLIGIBLE_VIOLATION, float(problem.precision().eps) ** 0.5)
        size = kkt_conditions.typical_size(params, kkt_conditions.MIN_RELATIVE_SIZE)
        return jnp.where(found <= rtol * size, 0, found)

    def finalize(
        objective: Any, args: tuple[Any, ...], state: Any, status: Array, best: Point, last: Point
    ) -> Point:
        point = trees.where(status == int(Status.UNBOUNDED), last, best)

        def kkt_residual(_: Array) -> Array:
            problem = constraints.on(point.params, args)
            at = kkt_conditions.Linearised.of(problem, lambda x: objective(x, *args), point.params)
            return kkt_conditions.errors(at, problem.to_duals(state.multipliers)).residual

        failed = status != int(Status.CONVERGED)
        return point._replace(residual=branches.run_if(failed, kkt_residual, point.residual))

    def resume(params: PyTree, state: Any) -> PyTree:
        # A run that was cut short returns its best point, which need not be its last.
        running = state.progress.started & (state.report.status == int(Status.RUNNING))
        return trees.where(running, state.iterate, params)

    def project(params: PyTree) -> PyTree:
        return constraints.box(params).clip(params)

    return UNCONSTRAINED._replace(
        stationary=False,
        project=project,
        check=functools.partial(check_bounds, constraints.lower, constraints.upper),
        sequential_vmap=True,
        infeasibility=violation,
        resume=resume,
        finalize=finalize,
        certify=functools.partial(certificate.certify, constraints, has_matrices),
        differentiate=functools.partial(_differentiate, constraints, has_matrices),
    )


def _differentiate(
    constraints: Constraints,
    has_matrices: bool,
    objective: Any,
    args: tuple[Any, ...],
    solution: Solution,
) -> Solution:
    """Returns the solution with its derivatives as a saddle point of the Lagrangian.

    The active constraints are taken as equalities, and the others are left out.
    """
    params, state = solution.params, solution.state
    problem = constraints.on(params, args)
    duals, box = problem.to_duals(state.multipliers), problem.box
    active = (duals.constraints > 0) | ~problem.is_ineq

    def is_at_bound(z_lower: Array, z_upper: Array, lower: Array, upper: Array) -> Array:
        return (z_lower > 0) | (z_upper > 0) | (lower == upper)

    at_bound = jax.tree.map(is_at_bound, duals.lower, duals.upper, *box)

    def follow_bound(
        x: Array, at_bound: Array, z_upper: Array, lower: Array, upper: Array
    ) -> Array:
        # The solution may be a little inside its bound, and the objective not defined on it.
        bound = jnp.where(at_bound, jnp.where(z_upper > 0, upper, lower), 0)
        return x + (bound - lax.stop_gradient(bound))

    anchors = jax.tree.map(follow_bound, params, at_bound, duals.upper, *box)

    def lagrangian(x: PyTree, y: Array) -> Array:
        return objective(x, *args).astype(y.dtype) + trees.dot(y, problem.constraints(x))

    def function(unknowns: tuple[PyTree, Array]) -> Array:
        x, y = unknowns
        point = jax.tree.map(jnp.where, at_bound, anchors, x)
        # These squares are 0. They give each unknown that is left out an equation.
        unused = trees.sub(x, point), jnp.where(active, 0, y)
        return lagrangian(point, jnp.where(active, y, 0)) + trees.dot(unused, unused) / 2

    solve, evaluate = None, sparsity.flattened(problem, lambda x: objective(x, *args), params)
    if has_matrices and (structure := sparsity.find(problem, evaluate)) is not None:
        free = ~ravel_pytree(at_bound)[0]
        point = trees.ravel(params), jnp.where(active, duals.constraints, 0)
        solve = functools.partial(
            sparse_newton.solve_active, structure, evaluate, *point, free, active
        )
    saddle = implicit_diff.implicit_root(
        solution._replace(params=(params, duals.constraints)),
        jax.grad(function),
        function,
        UNCONSTRAINED._replace(jacobian="reverse" if has_matrices else None),
        is_saddle=True,
        solve=solve,
    )
    x, y = saddle.params

    def multipliers() -> PyTree:
        lagrangian_grad = jax.grad(lagrangian)(x, y)
        lower = jax.tree.map(lambda z, r: jnp.where(z > 0, r, 0), duals.lower, lagrangian_grad)
        upper = jax.tree.map(lambda z, r: jnp.where(z > 0, -r, 0), duals.upper, lagrangian_grad)
        return problem.to_multipliers(y, lower, upper)

    if jax.tree.leaves(state.multipliers):
        found = implicit_diff.with_derivative_of(state.multipliers, solution.success, multipliers)
        state = state._replace(multipliers=found)
    return saddle._replace(params=x, state=state)
