"""A node's LP relaxation: warm-started from a basis, and re-solved until its bound is verified."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.core import trees
from optax_ext._src.core.bounds import Box
from optax_ext._src.linalg.products import matmul
from optax_ext._src.search.milp.dual_simplex import BasicSolution, Step, dual_simplex
from optax_ext._src.search.milp.safe_bounds import Certificate, all_reduced_costs, safe_bound
from optax_ext._src.search.milp.standard_form import Program, bound_violation, take_bounds
from optax_ext._src.search.milp.tableau import Tableau
from optax_ext._src.tracing import branches

# All our own.
# Attempt 0 starts from the given basis, 1 and 3 continue from refined values, and 2 reinverts.
MAX_ATTEMPTS = 4
STRICT_PIVOT_ATTEMPTS = 2  # Later attempts accept smaller pivots.
PIVOT_TOL_EPS, MIN_PIVOT_TOL = 100, 1e-8  # Relative to the pivot row: in units of eps, and a floor.
# Reinversion is due after this many pivots, plus one for each variable.
MAX_AGE_FLOAT64, MAX_AGE_FLOAT32 = 2000, 100
MIN_BOUND_SCALE = 1 / 16  # Keeps the primal tolerance positive at a bound of 0.
PRIMAL_TOL_GROWTH = 4  # For each attempt after the second.
CUTOFF_TOL_FACTOR = 8  # The simplex passes the cutoff by this many tolerances, for the safe bound.
VIOLATION_FACTOR = 2  # A refined solution may violate its bounds by this many primal tolerances.
MARGIN_FACTOR = 4  # The safe bound may be below the objective by this many of its margins.


class Basis(NamedTuple):
    basic: Array  # Whether each variable is basic.
    high: Array  # Whether it is nonbasic at its upper bound.

    @classmethod
    def slack(cls, program: Program) -> "Basis":
        basic = jnp.arange(sum(program.matrix.shape)) >= len(program.cost)
        return cls(basic, jnp.zeros_like(basic))

    @classmethod
    def of(cls, solution: BasicSolution, box: Box) -> "Basis":
        tableau = solution.tableau
        basic = tableau.scatter(
            jnp.full(len(tableau.basic), True), jnp.full(len(tableau.nonbasic), False)
        )
        return cls(basic, ~basic & (solution.z >= box.upper))


class Relaxation(NamedTuple):
    solution: BasicSolution
    certificate: Certificate  # Its bound is +inf if the relaxation is infeasible.
    attempt: Array


def solve_relaxation(
    program: Program, tableau: Tableau, basis: Basis, box: Box, cutoff: Array
) -> Relaxation:
    """Returns a solution and a safe bound. It may stop early at a bound of `cutoff` or more.

    `tableau` may be that of any basis: it is pivoted to `basis` first.
    """
    num_columns, dtype = len(program.cost), program.cost.dtype
    strict_pivot_tol = max(PIVOT_TOL_EPS * program.eps, MIN_PIVOT_TOL)
    z_cost = jnp.concatenate([program.cost, jnp.zeros_like(program.row_bounds.upper)])
    max_age = MAX_AGE_FLOAT64 if dtype == jnp.float64 else MAX_AGE_FLOAT32
    max_age += sum(program.matrix.shape)
    scale = jnp.minimum(jnp.abs(box.lower), jnp.abs(box.upper))
    base_tol = program.tolerance * (jnp.where(scale < jnp.inf, scale, 0) + MIN_BOUND_SCALE)
    base_tol += jnp.pad(program.shift_error, (num_columns, 0))

    def body(previous: Relaxation) -> Relaxation:
        solution, attempt = previous.solution, previous.attempt
        start = trees.where(attempt == 0, basis, Basis.of(solution, box))

        def restart(solution: BasicSolution) -> BasicSolution:
            reinvert = (attempt > 0) | (solution.tableau.age > max_age)
            tableau = branches.run_if(
                reinvert, lambda _: Tableau.of_slack_basis(program.matrix), solution.tableau
            ).pivot_to_basis(start.basic)
            reduced_costs = tableau.reduced_costs(z_cost)
            at_upper = start.high[tableau.nonbasic]
            return BasicSolution.of(program, tableau, box, reduced_costs, at_upper)

        solution = branches.run_if(attempt % 2 == 0, restart, solution)
        is_strict = attempt < STRICT_PIVOT_ATTEMPTS
        pivot_tol = jnp.where(is_strict, strict_pivot_tol, program.tolerance).astype(dtype)
        limit = cutoff + CUTOFF_TOL_FACTOR * program.tolerance * jnp.abs(cutoff)
        limit = jnp.where(attempt == 0, limit, jnp.inf)
        primal_tol = base_tol * PRIMAL_TOL_GROWTH ** jnp.maximum(attempt - 1, 0).astype(dtype)
        solution, step = dual_simplex(program, solution, box, limit, primal_tol, pivot_tol)
        solution = _refined_primal(program, solution)

        farkas = step.dual_unbounded
        cost = jnp.where(farkas, 0, program.cost)
        y, reduced_costs = _refined_duals(program, solution, step, cost)
        x = box.clip(solution.z)[:num_columns]
        certificate = safe_bound(program, box, cost, y, x)
        reduced_costs = jnp.where(farkas, solution.reduced_costs, reduced_costs)
        solution = solution._replace(reduced_costs=reduced_costs)
        farkas_bound = jnp.where(certificate.bound > 0, jnp.inf, -jnp.inf)
        farkas_certificate = Certificate(farkas_bound, jnp.zeros((), dtype), 0 * cost)
        certificate = trees.where(farkas, farkas_certificate, certificate)

        basic, bound = solution.tableau.basic, certificate.bound
        violation = bound_violation(take_bounds(box, basic), solution.z_basic)
        is_feasible = (violation <= VIOLATION_FACTOR * primal_tol[basic]).all()
        gap_tol = MARGIN_FACTOR * certificate.margin + program.tolerance * program.abs_objective(x)
        is_tight = jnp.isfinite(bound) & (solution.objective - bound <= gap_tol)
        done = (bound >= cutoff) | (is_feasible & is_tight)
        best = trees.where(bound >= previous.certificate.bound, certificate, previous.certificate)
        return Relaxation(solution, best, jnp.where(done, MAX_ATTEMPTS, attempt + 1))

    zeros = jnp.zeros_like(program.cost)
    solution = BasicSolution(tableau, jnp.zeros_like(program.row_bounds.upper), zeros, zeros)
    # Crossed bounds are infeasible without a solve.
    attempt = jnp.where((box.lower > box.upper).any(), MAX_ATTEMPTS, jnp.int32(0))
    bound = jnp.where(attempt > 0, jnp.inf, jnp.full((), -jnp.inf, dtype))
    start = Relaxation(solution, Certificate(bound, jnp.zeros((), dtype), zeros), attempt)
    return lax.while_loop(lambda carry: carry.attempt < MAX_ATTEMPTS, body, start)


def _refined_primal(program: Program, solution: BasicSolution) -> BasicSolution:
    """Returns the solution after one step of iterative refinement against the original matrix."""
    tableau = solution.tableau
    x = solution.z[: len(program.cost)]
    z = jnp.concatenate([x, matmul(program.matrix, x)])
    correction = tableau.basic_values(solution.z_nonbasic - z[tableau.nonbasic])
    return solution._replace(z_basic=z[tableau.basic] + correction)


def _refined_duals(
    program: Program, solution: BasicSolution, step: Step, cost: Array
) -> tuple[Array, Array]:
    """Returns the row duals and the nonbasic reduced costs, after a step of iterative refinement.

    If the dual is unbounded they are those of its ray, the Farkas proof. That is the pivot row: a
    linear function that is 0 wherever the rows hold, and yet positive throughout the box.
    """
    tableau, farkas = solution.tableau, step.dual_unbounded
    is_leaving, _ = step.pivot.masks()
    d_basic = jnp.where(farkas & is_leaving, step.direction, 0)
    d_basic = tableau.scatter(d_basic, jnp.zeros_like(solution.reduced_costs))

    def duals(d_nonbasic: Array) -> Array:
        """Returns y, which is the reduced costs of the logical variables."""
        d = d_basic + tableau.scatter(jnp.zeros_like(solution.z_basic), d_nonbasic)
        return d[len(cost) :]

    y = duals(jnp.where(farkas, -step.direction * step.pivot.row, solution.reduced_costs))
    d_nonbasic = tableau.reduced_costs(all_reduced_costs(program, cost, y) - d_basic)
    return duals(d_nonbasic), d_nonbasic
