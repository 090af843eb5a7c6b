"""Convex quadratic programs."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ext._src.compat import platforms, xla_cpu
from optax_ext._src.constrained.problem import Multipliers
from optax_ext._src.constrained.qp import sensitivity, solver, warm_start
from optax_ext._src.constrained.qp.kkt_system import System
from optax_ext._src.constrained.qp.problem import Problem
from optax_ext._src.constrained.qp.warm_start import QPState
from optax_ext._src.core import checks, datasets, trees
from optax_ext._src.core.protocol import first_status
from optax_ext._src.core.solution import Solution
from optax_ext._src.core.status import Status
from optax_ext._src.drivers import implicit_diff
from optax_ext._src.models import qp_input
from optax_ext._src.models.common import RunOptions, stall_if
from optax_ext._src.models.qp_input import Plan
from optax_ext._src.models.qp_matrices import Structure, assemble
from optax_ext._src.tracing import capture, float64, packed, placement
from optax_ext._src.tracing.staging import Static
from optax_ext._src.types import PyTree, Scalar

# Our own (bench/qp.py). A problem of at most so many numbers is solved too soon for Ctrl-C to
# matter, and is called by the quickest route.
MAX_PACKED_ENTRIES = 20_000


def qp(
    P: Any,
    q: Any,
    *,
    A_ub: Any = None,
    b_ub: Any = None,
    A_eq: Any = None,
    b_eq: Any = None,
    lower: Any = None,
    upper: Any = None,
    tol: Scalar | None = None,
    max_steps: int = 1000,
    state: PyTree = None,
    history: bool | Literal["params"] = False,
) -> Solution:
    """Minimises `x·P x / 2 + q·x` with `A_ub x ≤ b_ub`, `A_eq x = b_eq` and `lower ≤ x ≤ upper`.

    It finds the active set, by an interior-point method where a few guesses do not, and solves for
    that set exactly. The result can be batched, and differentiated in all of the data.

    Args:
        P: Symmetric and positive semidefinite, or None for a linear program. Each matrix is an
            array, a SciPy sparse matrix or a `BCOO`.
        q: A vector.
        A_ub: Shape (constraints, variables).
        b_ub: One for each of its rows. Infinity switches the row off.
        A_eq: Likewise. Its rows may be dependent.
        b_eq: One for each of its rows.
        lower: A number or a vector, which may hold `-inf`. Unlike in `milp`, the default is none.
        upper: Likewise.
        tol: A bound on the largest error in the KKT conditions. By default each is within 1e-12 of
            its terms, or the rounding of float32 data.
        max_steps: Each factors at most one matrix.
        state: That of an earlier result with the same sizes. The run starts from its active set,
            and keeps its factor if the matrices are the same.
        history: As in `minimize`.

    Returns:
        A `Solution` whose `params` is x, and whose `state` holds the `ox.multipliers`. If it is
        `INFEASIBLE`, those weigh the constraints into a contradiction. If it is `UNBOUNDED`, x is
        feasible and `aux` is a direction in which the objective falls for ever.

    Example:
        >>> best = ox.models.qp([[2, 0], [0, 2]], [-2, -5], A_ub=[[1, 1]], b_ub=[1], lower=0)
        >>> best.params.round(6).tolist(), ox.multipliers(best).ineq.round(6).tolist()
        ([0.0, 1.0], [3.0])
    """
    given = {"P": P, "A_eq": A_eq, "A_ub": A_ub, "q": q, "b_eq": b_eq, "b_ub": b_ub}
    given |= {"lower": lower, "upper": upper}
    plan, structure, arrays = qp_input.checked(given)
    start, workspace = qp_input.earlier(state, plan)
    is_eager = capture.is_eager()
    size = _workspace_size(plan, *(() if structure is None else structure.sizes_and_shape))
    if workspace is None or np.shape(workspace) != (size,):
        # Outside a trace, zeros make a cold start the same program as a warm one.
        workspace = np.zeros(size, np.uint32) if is_eager else None
    settings = {"structure": structure, "workspace": workspace}
    if is_eager and not history and _is_small(arrays):
        stopping = checks.stopping(tol, max_steps)
        floats = arrays, start, stopping
        with placement.on_host(floats, settings):
            solution = packed.call(_solve_packed, plan, floats, settings, plan.dtype)
    else:
        options = RunOptions.checked(tol, max_steps, history)
        settings |= {"plan": Static(plan), "arrays": arrays, "start": start, "options": options}
        solution = datasets.fit(_solve, plan.dtype, 0, **settings)
        solution = jax.device_get(solution) if is_eager else solution
    if is_eager and solution.status != Status.CONVERGED:
        qp_input.raise_for(Status(solution.status), given)
    return solution


def _is_small(arrays: list[Any]) -> bool:
    return sum(array.size for array in arrays) <= MAX_PACKED_ENTRIES


@functools.lru_cache
def _workspace_size(plan: Plan, sizes: Any = None, shape: Any = None) -> int:
    def bits(arrays: list[Array], structure: Structure | None) -> Array:
        system = _system(plan, structure, arrays)[0]
        return warm_start.empty_workspace(system).bits()

    dtype = datasets.fitting_type(plan.dtype, 0)
    arrays = [jax.ShapeDtypeStruct(each, dtype) for each in plan.shapes]
    structure = sizes and Structure(jax.ShapeDtypeStruct((sum(sizes),), np.int32), sizes, shape)
    with jax.enable_x64(True):
        return len(jax.eval_shape(bits, arrays, structure))


def _solve_packed(plan: Plan, floats: Any, **settings: Any) -> Solution:
    arrays, start, (tol, max_steps) = floats
    options = RunOptions(tol, max_steps.astype(jnp.int32), False, None)
    dtype = max_steps.dtype
    return _solve(plan, arrays, start, options, dtype, dtype != plan.dtype, **settings)


def _system(plan: Plan, structure: Structure | None, arrays: list[Array]) -> tuple[System, Array]:
    """Returns the problem in the user's units, and whether `P` is given by one triangle."""
    given = dict(zip(plan.names, arrays, strict=True))
    q = given["q"]
    matrices = [given[name] for name in ("P", "A_eq", "A_ub") if name in given]
    P, A, layout, is_triangular = assemble(structure, matrices)
    limits = [given[name] for name in ("b_eq", "b_ub") if name in given]
    b = jnp.concatenate([*limits, jnp.full(len(A) - sum(map(len, limits)), jnp.inf, q.dtype)])
    bounds = None
    if "lower" in given or "upper" in given:
        sides = given.get("lower", -jnp.inf), given.get("upper", jnp.inf)
        bounds = [jnp.full_like(q, side) for side in sides]
    problem = Problem.of(P, q, A, b, len(given.get("b_eq", ())), bounds)
    return System(problem, layout, plan.hessian_rounding, plan.eps), is_triangular


def _to_multipliers(plan: Plan, problem: Problem, z: Array) -> Multipliers:
    rows, *bounds = problem.split(z)
    found = dict(zip(("lower", "upper"), bounds, strict=False))
    if bounds:  # A fixed variable has one multiplier, of either sign.
        is_negative = found["upper"] < 0
        found["lower"] -= jnp.where(is_negative, found["upper"], 0)
        found["upper"] = jnp.where(is_negative, 0, found["upper"])
    num_eq, num_ub = plan.length("b_eq"), plan.length("b_ub")
    found |= {"b_eq": rows[:num_eq], "b_ub": rows[num_eq : num_eq + num_ub]}
    return Multipliers(*(found[name] if name in plan.names else None for name in qp_input.LIMITS))


def _to_duals(problem: Problem, multipliers: Multipliers) -> Array:
    eq, ineq, lower, upper = multipliers
    given = [part for part in (eq, ineq) if part is not None]
    rows = jnp.concatenate(given) if given else jnp.zeros(1, problem.q.dtype)
    lower, upper = (jnp.zeros_like(problem.q) if z is None else z for z in (lower, upper))
    is_fixed = problem.split(problem.is_eq)[-1] if problem.has_bounds else False
    return problem.join(rows, lower, jnp.where(is_fixed, upper - lower, upper))


def _solve(
    plan: Plan,
    arrays: list[Array],
    start: tuple[Array, Multipliers],
    options: RunOptions,
    dtype: np.dtype,
    is_rounded: bool,
    structure: Structure | None,
    workspace: Array | None,
) -> Solution:
    arrays, start = jax.tree.map(lambda array: jnp.asarray(array, dtype), (arrays, start))
    given, is_triangular = _system(plan, structure, arrays)

    def run() -> tuple[Solution, Problem, Any]:
        old = warm_start.empty_workspace(given)
        old = old if workspace is None else old.from_bits(workspace)
        z = _to_duals(given.problem, start[1])
        system, scaling, new = warm_start.prepare(given, old, start[0], z)
        fault = first_status(
            (~trees.all_true(jnp.isfinite, warm_start.numbers(given)), Status.NONFINITE),
            (is_triangular, Status.INVALID_INPUT),
            (~new.is_convex, Status.NOT_POSITIVE_DEFINITE),
        )
        method = solver.make_transformation(system, scaling, new.run, fault)
        found = options.solve(method, new.run.iterate)
        end = found.state
        z = end.duals * scaling.rows / scaling.cost
        x = _on_bounds(given.problem, found.params, z)
        is_unbounded = found.status == int(Status.UNBOUNDED)
        is_infeasible = found.status == int(Status.INFEASIBLE)
        found = found._replace(
            params=(x, jnp.where(is_unbounded, 0, z)),
            value=jnp.where(is_infeasible, jnp.inf, jnp.where(is_unbounded, -jnp.inf, found.value)),
            aux=jnp.where(is_unbounded, trees.normalised(end.ray * scaling.columns), 0),
            state=QPState(end.report, x, Multipliers(), new._replace(run=end).bits()),
        )
        return found, system.problem, scaling

    is_sequential = platforms.is_cpu()
    is_short = is_sequential and structure is not None and _is_small(arrays)
    whole = functools.partial(xla_cpu.one_kernel, run) if given.is_small or is_short else run
    (solution, scaled, scaling), _ = implicit_diff.undifferentiated(whole, sequential=is_sequential)
    system = given._replace(problem=scaled)
    solution = sensitivity.differentiable(solution, given.problem, system, scaling)
    x, z = solution.params
    if is_rounded:
        solution = stall_if(solution, _is_lost_in_float32(given.problem, x))
    state = solution.state._replace(multipliers=_to_multipliers(plan, given.problem, z))
    return solution._replace(params=x, state=state)


def _is_lost_in_float32(problem: Problem, x: Array) -> Array:
    """It cannot hold a start time within a window of Unix times, as in `milp`."""
    _, *bounds = problem.split(jnp.where(problem.is_ineq, problem.h, jnp.inf))
    ranges = bounds[0] + bounds[1] if bounds else jnp.finfo(x.dtype).max
    return ~(jnp.abs(float64.rounding_error(x)) <= datasets.MAX_ROUNDING * ranges).all()


def _on_bounds(problem: Problem, x: Array, z: Array) -> Array:
    """Returns `x` within its bounds, and exactly on those that have a multiplier."""
    if not problem.has_bounds:
        return x
    is_limit = problem.is_eq | problem.is_ineq
    _, below, upper = problem.split(jnp.where(is_limit, problem.h, jnp.inf))
    _, at_lower, at_upper = problem.split(problem.is_eq | (z > 0))
    return jnp.where(at_upper, upper, jnp.where(at_lower, -below, jnp.clip(x, -below, upper)))
