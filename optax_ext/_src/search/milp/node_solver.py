"""One node of a mixed-integer program: propagate, solve the relaxation, round, and branch.

A search may solve three programs, its phases, and one compiled simplex serves them all.
The dual simplex needs a dual feasible basis. If the slack basis is not one, dual phase 1 minimises
the cost over the recession cone, with infinite bounds replaced by ±1 (the subproblem approach in
Koberstein, 2005). An optimum of 0 has a dual feasible basis, from which phase 2 starts. A negative
one is an improving ray, and then any feasible point proves the program unbounded.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from optax_ext._src.core import trees
from optax_ext._src.core.bounds import Box
from optax_ext._src.core.protocol import first_status
from optax_ext._src.core.status import Status
from optax_ext._src.search.bitset import BOTH_CHILDREN
from optax_ext._src.search.bnb_loop import Cutoffs, NodeResult
from optax_ext._src.search.integrality import ceil_to_multiple, max_exact_integer
from optax_ext._src.search.milp.branching import Branch, Pseudocosts
from optax_ext._src.search.milp.dual_simplex import BasicSolution
from optax_ext._src.search.milp.propagation import propagate_bounds, reduced_cost_fixing
from optax_ext._src.search.milp.relaxation import MARGIN_FACTOR, Basis, solve_relaxation
from optax_ext._src.search.milp.safe_bounds import check_feasibility
from optax_ext._src.search.milp.standard_form import Program, concatenate_bounds
from optax_ext._src.search.milp.tableau import Tableau
from optax_ext._src.tracing import branches

DUAL_PHASE_1, PHASE_2, FEASIBILITY = range(3)

# All our own.
RAY_TOL_FACTOR = 8  # A ray must lower the cost by this many tolerances.
GAP_RTOL_EPS, MIN_GAP_RTOL = 32, 1e-9  # The default relative gap: in units of eps, and a floor.
MAX_MARGIN_DIVISOR = 4  # A safe bound's margin widens that gap by at most √eps over this.
SPACING_EPS = 4  # A relative increase of this many eps survives rounding.
MAX_ROUNDING_DISTANCE = 0.01  # An LP solution this near to integral is rounded and checked.


class Node(NamedTuple):
    box: Box  # The column bounds.
    basis: Basis  # The children's warm start.
    split: Branch
    value: Array  # The relaxation's objective.


class Memory(NamedTuple):
    stage: Array  # The phase.
    tableau: Tableau  # The last node's, so that its child starts without a pivot.
    pseudocosts: Pseudocosts
    point: Array  # The last node's candidate solution.
    margin: Array  # The rounding error of that node's bound.
    active: Basis  # The incumbent's basis, for derivatives.


class MilpNodeSolver(NamedTuple):
    program: Program
    error_status: Array

    def root(self) -> tuple[Memory, NodeResult]:
        program = self.program
        phase = _initial_phase(program)
        basis = Basis.slack(program)
        zeros = jnp.zeros_like(program.cost)
        tableau = Tableau.of_slack_basis(program.matrix)
        unobserved = jnp.zeros((2, len(zeros)), zeros.dtype)
        memory = Memory(phase, tableau, Pseudocosts(unobserved, unobserved), zeros, zeros[0], basis)
        return memory, self._dummy_root(phase, basis)

    def child(
        self, memory: Memory, parent: Node, choice: Array, cutoffs: Cutoffs
    ) -> tuple[Memory, NodeResult]:
        phase = memory.stage
        program = _phase_program(self.program, phase)
        memory, result = _solve_node(program, memory, parent, choice, cutoffs)
        found = result.value < jnp.inf

        # Given an improving ray, any feasible point makes the program unbounded.
        bound, value = (
            jnp.where((phase == FEASIBILITY) & (objective < jnp.inf), -jnp.inf, objective)
            for objective in (result.bound, result.value)
        )
        result = result._replace(bound=bound, value=value)

        next_phase = _phase_after_phase_1(self.program, memory.point, found)
        basis = trees.where(next_phase == FEASIBILITY, Basis.slack(self.program), result.node.basis)
        restart = next_phase, self._dummy_root(next_phase, basis)
        phase, result = trees.where(phase == DUAL_PHASE_1, restart, (phase, result))
        return memory._replace(stage=phase), result

    def accept(self, memory: Memory, node: Node) -> tuple[Memory, Array, Array]:
        program = self.program
        # A big M makes the scales of its row's other columns big too.
        unscaled = program._replace(cost=program.cost / jnp.maximum(program.column_scale, 1))
        min_cost = unscaled.min_cost
        scale = program.abs_objective(memory.point) + min_cost
        gap_tol = max(GAP_RTOL_EPS * program.eps, MIN_GAP_RTOL) * scale
        max_margin = program.eps**0.5 / MAX_MARGIN_DIVISOR * scale
        gap_tol += jnp.minimum(MARGIN_FACTOR * memory.margin, max_margin)
        x = jnp.where(memory.point == 0, 0, program.column_scale * memory.point)  # Not -0.
        gap_tol = jnp.where(program.objective_gcd > 0, 0, gap_tol)
        return memory._replace(active=node.basis), x, gap_tol

    def _dummy_root(self, phase: Array, basis: Basis) -> NodeResult:
        """Returns a node whose only child is the whole program of `phase`."""
        program = _phase_program(self.program, phase)
        zero = jnp.zeros_like(self.program.objective_gcd)
        no_branch = Branch(jnp.int32(-1), zero, zero, jnp.array(False))
        node = Node(program.column_bounds, basis, no_branch, zero)
        return NodeResult(
            node, jnp.int32(1), zero - jnp.inf, zero + jnp.inf, error_status=self.error_status
        )


def _initial_phase(program: Program) -> Array:
    cheaper_bound = jnp.where(program.cost > 0, *program.column_bounds)
    dual_infeasible = jnp.isinf(cheaper_bound) & (program.cost != 0)
    return jnp.where(dual_infeasible.any(), jnp.int32(DUAL_PHASE_1), PHASE_2)


def _phase_after_phase_1(program: Program, direction: Array, is_feasible: Array) -> Array:
    tol = RAY_TOL_FACTOR * program.tolerance * (program.abs_objective(direction) + program.min_cost)
    is_ray = is_feasible & (jnp.sum(program.cost * direction) < -tol)
    return jnp.where(is_ray, jnp.int32(FEASIBILITY), PHASE_2)


def _phase_program(program: Program, phase: Array) -> Program:
    in_phase_1, in_phase_2 = phase == DUAL_PHASE_1, phase == PHASE_2
    boxes = program.column_bounds, program.row_bounds
    column_bounds, row_bounds = trees.where(in_phase_1, tuple(map(_recession_box, boxes)), boxes)
    # Where any feasible point will do, costs that point at the bounds keep the search near them.
    has_lower, has_upper = (jnp.isfinite(b).astype(b.dtype) for b in program.column_bounds)
    return program._replace(
        cost=jnp.where(phase == FEASIBILITY, jnp.where(has_lower > 0, 1, -has_upper), program.cost),
        column_bounds=column_bounds,
        row_bounds=row_bounds,
        is_integer=program.is_integer & ~in_phase_1,
        is_integral_row=program.is_integral_row & ~in_phase_1,
        objective_gcd=jnp.where(in_phase_2, program.objective_gcd, 0),
    )


def _recession_box(box: Box) -> Box:
    return Box(*(jnp.where(jnp.isinf(bound), jnp.sign(bound), 0) for bound in box))


def _solve_node(
    program: Program, memory: Memory, parent: Node, choice: Array, cutoffs: Cutoffs
) -> tuple[Memory, NodeResult]:
    gcd = program.objective_gcd
    up = parent.split.up_first == (choice == 0)
    bounds = propagate_bounds(program, parent.split.child_bounds(parent.box, up))
    origin = program.shift_origin(bounds.lower, bounds.lower == bounds.upper)
    shifted, offset = program.shift(origin), jnp.sum(program.cost * origin)
    box = concatenate_bounds(Box(*(bound - origin for bound in bounds)), shifted.row_bounds)
    # With an integral objective, the next better value is one gcd down: any bound above it prunes.
    target = ceil_to_multiple(cutoffs.cutoff, gcd) - gcd
    cutoff = target + jnp.where(gcd > 0, _spacing(program, target), 0)
    offset_error = program.roundoff * program.abs_objective(origin)
    solution, certificate, _ = solve_relaxation(
        shifted, memory.tableau, parent.basis, box, cutoff - offset + 2 * offset_error
    )
    certificate = certificate._replace(
        bound=certificate.bound + (offset - offset_error), margin=certificate.margin + offset_error
    )
    x, found, too_large = _round_solution(program, bounds, solution, certificate.bound < cutoff)
    value = jnp.where(found, jnp.sum(program.cost * x), jnp.inf)
    too_large |= found & (gcd > 0) & (program.abs_objective(x) >= max_exact_integer(value.dtype))

    bound = jnp.maximum(ceil_to_multiple(certificate.bound, gcd), _box_bound(program, bounds))
    # If every column is fixed, the feasibility check decides the node.
    bound = jnp.where((bounds.lower == bounds.upper).all(), value, bound)
    # It branches even on a column that reduced costs then fix, so that a child checks what is left.
    has_children = (program.is_integer & (bounds.lower < bounds.upper)).any()
    lp_value = solution.objective + offset
    gain = jnp.where(certificate.bound < jnp.inf, lp_value - parent.value, jnp.inf)
    pseudocosts = memory.pseudocosts.update(parent.split, up, gain)
    branch = pseudocosts.select_branch(program, box, solution)
    bounds = reduced_cost_fixing(program, bounds, certificate, cutoffs.incumbent_value - gcd)
    memory = memory._replace(
        tableau=solution.tableau, pseudocosts=pseudocosts, point=x, margin=certificate.margin
    )
    return memory, NodeResult(
        Node(bounds, Basis.of(solution, box), branch, lp_value),
        jnp.where(has_children, jnp.int32(BOTH_CHILDREN), 0),
        bound,
        jnp.where(too_large, jnp.inf, value),
        unresolved=~has_children,
        error_status=first_status((too_large, Status.INVALID_INPUT)),
    )


def _spacing(program: Program, value: Array) -> Array:
    """Returns an increment of `value` that survives rounding, but at most the objective's gcd."""
    gcd = program.objective_gcd
    return jnp.minimum(SPACING_EPS * program.eps * (jnp.abs(value) + gcd), gcd)


def _box_bound(program: Program, box: Box) -> Array:
    """Returns the minimum over the box alone. It is exact for integers, and for an optimum of 0."""
    minimizer = jnp.where(program.cost == 0, 0, jnp.where(program.cost > 0, *box))
    scale = program.abs_objective(minimizer)
    is_exact = (program.objective_gcd > 0) & (scale < max_exact_integer(scale.dtype))
    return jnp.sum(program.cost * minimizer) - jnp.where(is_exact, 0, program.roundoff * scale)


def _round_solution(
    program: Program, box: Box, solution: BasicSolution, can_improve: Array
) -> tuple[Array, Array, Array]:
    """Returns the rounded solution, whether it is feasible, and whether the dtype cannot tell."""
    # The clip also restores the fixed integers that were shifted to 0.
    x = box.clip(jnp.nan_to_num(solution.z[: len(program.cost)]))
    rounded = jnp.where(program.is_integer, jnp.round(x), x)
    should_check = can_improve & (jnp.abs(rounded - x).max() < MAX_ROUNDING_DISTANCE)
    should_check |= (box.lower == box.upper).all()
    false = jnp.array(False)
    found, too_large = branches.run_if(
        should_check, lambda _: check_feasibility(program, solution, rounded), (false, false)
    )
    return rounded, found, too_large
