"""Mixed-integer linear programs."""

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._src.core import checks, datasets
from optax_ext._src.core.bounds import Box
from optax_ext._src.core.protocol import first_status
from optax_ext._src.core.solution import Solution
from optax_ext._src.core.status import Status
from optax_ext._src.drivers.implicit_diff import with_derivative_of
from optax_ext._src.models.common import stall_if
from optax_ext._src.models.linear_constraints import check_limit
from optax_ext._src.models.search_common import SearchOptions, check_exact, search_dtype
from optax_ext._src.search.milp.node_solver import MilpNodeSolver
from optax_ext._src.search.milp.relaxation import Basis
from optax_ext._src.search.milp.standard_form import Program, concatenate_bounds
from optax_ext._src.tracing import float64
from optax_ext._src.tracing.staging import Static
from optax_ext._src.types import PyTree, Scalar

# All our own. bench/miplib.py and bench/search_speed.py exercise them.
MAX_DIMENSION, MAX_ENTRIES = 2000, 250_000  # Of the dense tableau.
NODES_PER_VARIABLE, MIN_STACK_SIZE, MAX_STACK_SIZE = 32, 256, 8192  # The default `stack_size`.
DIVE_NODES_PER_VARIABLE, MIN_DIVE_NODES = 4, 256  # The part of the stack kept for depth first.


class _Data(NamedTuple):
    c: Any
    A_ub: Any
    b_ub: Any
    A_eq: Any
    b_eq: Any
    lower: Any
    upper: Any
    integrality: Any

    def dtype_arrays(self) -> dict[str, Any]:
        """Returns the arrays that decide the dtype. Bounds such as 0 and 1 do not."""
        arrays = {name: getattr(self, name) for name in ("c", "A_ub", "b_ub", "A_eq", "b_eq")}
        bounds = {"lower": self.lower, "upper": self.upper}
        arrays |= {name: x for name, x in bounds.items() if not datasets.fits_float32(x)}
        return {name: x for name, x in arrays.items() if x.size}

    def standard_form(self, dtype: np.dtype) -> tuple[Array, Array, Box, Box, Array]:
        *arrays, integrality = self
        c, a_ub, b_ub, a_eq, b_eq, *bounds = (jnp.asarray(x, dtype) for x in arrays)
        if not len(b_ub) + len(b_eq):  # A state holds no empty array.
            a_ub, b_ub = jnp.zeros_like(c)[None], jnp.full(1, jnp.inf, dtype)
        rows = concatenate_bounds(Box(jnp.full_like(b_ub, -jnp.inf), b_ub), Box(b_eq, b_eq))
        columns = Box(*(jnp.broadcast_to(bound, c.shape) for bound in bounds))
        is_integer = jnp.broadcast_to(integrality.astype(bool), c.shape)
        return c, jnp.concatenate([a_ub, a_eq]), columns, rows, is_integer


def milp(
    c: Any,
    *,
    A_ub: Any = None,
    b_ub: Any = None,
    A_eq: Any = None,
    b_eq: Any = None,
    lower: Any = 0.0,
    upper: Any = np.inf,
    integrality: Any = None,
    tol: Scalar | None = None,
    max_steps: int = 1000,
    nodes_per_step: int = 100,
    stack_size: int | None = None,
    state: PyTree = None,
    history: bool | Literal["params"] = False,
) -> Solution:
    """Minimises `c · x` with `A_ub x ≤ b_ub`, `A_eq x = b_eq` and `lower ≤ x ≤ upper`.

    It is branch and bound over a dense dual simplex, for many small problems: at most 2,000
    variables, 2,000 constraints and 250,000 of their product. For one large problem use HiGHS.

    Args:
        c: The costs, a vector. To maximise, negate it.
        A_ub: Shape (constraints, variables).
        b_ub: One for each of its rows. Infinity switches the row off.
        A_eq: Likewise.
        b_eq: One for each of its rows.
        lower: A number or a vector. It may be `-inf`.
        upper: A number or a vector. A binary variable has `upper=1`.
        integrality: A boolean for each variable, or one for all. By default none is an integer.
        tol: The gap that is accepted. By default 0 where the value is an integer, and otherwise
            about 1e-9 of `|c| · |x|` in float64, and 1e-5 in float32.
        max_steps: With `nodes_per_step`, the budget.
        nodes_per_step: How many nodes a step visits.
        stack_size: How many nodes may be open. By default 32 for each variable, from 256 to 8,192.
        state: That of an earlier result, to resume from.
        history: Keeps the value and the gap after each step, and with `"params"` the best x.

    Returns:
        A `Solution` whose `params` is x and whose `residual` is the gap. No solution costs less
        than `aux.bound`, and `aux.num_nodes` were visited. Until one is found, the value is `inf`.

    Example:
        >>> best = ox.models.milp(
        ...     [-5, -4], A_ub=[[6, 4], [1, 2]], b_ub=[24, 6], integrality=[True, True]
        ... )
        >>> best.params.tolist(), float(best.value)
        ([4.0, 0.0], -20.0)
    """
    data = _check_data(_Data(c, A_ub, b_ub, A_eq, b_eq, lower, upper, integrality))
    dtype, state = search_dtype(state, **data.dtype_arrays())
    options = SearchOptions.checked(tol, max_steps, nodes_per_step, state, history)
    default_size = min(max(NODES_PER_VARIABLE * len(data.c), MIN_STACK_SIZE), MAX_STACK_SIZE)
    capacity = default_size if stack_size is None else stack_size
    solution = datasets.search(
        _solve,
        dtype,
        data=data,
        options=options,
        capacity=Static(checks.static_int("stack_size", capacity)),
        rounds_results=Static(float64.rounds_results(dtype)),
    )
    return check_exact(solution, lambda digits: f"The value or a row totals 2**{digits} or more")


def _check_data(given: _Data) -> _Data:
    c = datasets.finite("c", given.c, entry="variable")
    if c.ndim != 1 or not c.size:
        raise ValueError(f"c must be a vector, got shape {c.shape}. For several, use jax.vmap.")
    size = len(c)
    count = sum(np.shape(a)[0] for a in (given.A_ub, given.A_eq) if hasattr(a, "shape") and a.shape)
    _check_size(count, size)
    a_ub, b_ub = _check_rows("ub", given.A_ub, given.b_ub, size)
    a_eq, b_eq = _check_rows("eq", given.A_eq, given.b_eq, size)
    _check_size(len(b_ub) + len(b_eq), size)
    lower = check_limit("lower", -np.inf if given.lower is None else given.lower, -np.inf)
    upper = check_limit("upper", np.inf if given.upper is None else given.upper, np.inf)
    mask = False if given.integrality is None else given.integrality
    mask = datasets.finite("integrality", mask, keep_integers=True)
    for name, array in {"lower": lower, "upper": upper, "integrality": mask}.items():
        if array.shape not in ((), (size,)):
            raise ValueError(
                f"{name} must be one value, or one for each of {size} variables, got {array.shape}."
            )
    if not checks.is_traced(mask) and not np.isin(mask, (0, 1)).all():
        raise ValueError(
            "integrality must be a mask, true or 1 for each integer variable. It takes no indices, "
            "and has no semi-continuous kinds."
        )
    if not checks.is_traced(lower, upper):
        for index in np.flatnonzero(np.asarray(lower) > np.asarray(upper))[:1]:
            raise ValueError(f"lower must be at most upper, but is above it for variable {index}.")
    return _Data(c, a_ub, b_ub, a_eq, b_eq, lower, upper, mask)


def _check_size(rows: int, columns: int) -> None:
    if max(rows, columns) > MAX_DIMENSION or rows * columns > MAX_ENTRIES:
        raise ValueError(
            f"milp holds a dense tableau, and takes at most {MAX_DIMENSION:,} variables, as many "
            f"constraints and {MAX_ENTRIES:,} of their product, got {columns:,} variables and "
            f"{rows:,} constraints. Use HiGHS, through scipy.optimize.milp or highspy."
        )


def _check_rows(kind: str, a: Any, b: Any, size: int) -> tuple[Any, Any]:
    if (a is None) != (b is None):
        raise ValueError(f"A_{kind} and b_{kind} go together: pass both or neither.")
    if a is None:
        return np.zeros((0, size), np.float32), np.zeros(0, np.float32)
    a = datasets.finite(f"A_{kind}", a)
    b = check_limit("b_ub", b, np.inf) if kind == "ub" else datasets.finite("b_eq", b)
    if a.ndim != 2 or a.shape[1] != size or b.shape != a.shape[:1]:
        raise ValueError(
            f"A_{kind} must have shape (constraints, {size}) and b_{kind} (constraints,), got "
            f"{a.shape} and {b.shape}."
        )
    return a, b


def _solve(
    data: _Data, options: SearchOptions, capacity: int, rounds_results: bool, dtype: np.dtype
) -> Solution:
    standard = data.standard_form(dtype)
    fixed = c, matrix, columns, rows, is_integer = lax.stop_gradient(standard)
    box = concatenate_bounds(columns, rows)
    is_finite = jnp.isfinite(c).all() & jnp.isfinite(matrix).all()
    is_finite &= ((box.lower < jnp.inf) & (box.upper > -jnp.inf)).all()
    program = Program.of(*fixed)
    node_solver = MilpNodeSolver(program, first_status((~is_finite, Status.NONFINITE)))
    # Depth-first search stays in one subtree, so it gets only the space that its dives may need.
    best_first_limit = max(
        capacity // 2, capacity - max(DIVE_NODES_PER_VARIABLE * len(c), MIN_DIVE_NODES)
    )
    solution = options.search(
        "milp", node_solver, c, fixed, capacity=capacity, best_first_limit=best_first_limit
    )
    x, value = solution.params, solution.value

    def differentiable() -> tuple[Array, Array]:
        change = _vertex_tangent(*standard, x, solution.state.memory.active)
        return change, jnp.sum(standard[0] * (x + change))

    x, value = with_derivative_of((x, value), solution.success, differentiable)
    if rounds_results:
        # Float32 cannot hold a large integer, or a start time within a window of Unix times.
        error = jnp.abs(float64.rounding_error(x))
        ranges = columns.upper - columns.lower
        max_error = datasets.MAX_ROUNDING * jnp.where(ranges > 0, ranges, jnp.inf)
        solution = stall_if(solution, jnp.any(error > jnp.where(is_integer, 0, max_error)))
    return solution._replace(params=x, value=value)


def _vertex_tangent(
    c: Array, matrix: Array, columns: Box, rows: Box, is_integer: Array, x: Array, active: Basis
) -> Array:
    """Returns 0, with the derivative of x when its integers and its active set are held fixed."""
    size = len(c)
    normals = jnp.concatenate([jnp.eye(size, dtype=c.dtype), matrix])
    box = concatenate_bounds(columns, rows)
    active_bounds = jnp.where(active.high, box.upper, box.lower)
    is_relevant = jnp.isfinite(active_bounds) & ((normals != 0) & ~is_integer[None]).any(1)
    residuals = jnp.where(is_relevant, active_bounds - jnp.sum(normals * x[None], 1), 0)
    indices = jnp.nonzero(~active.basic, size=size)[0]
    residuals = (residuals - lax.stop_gradient(residuals))[indices]
    return jnp.where(
        is_integer, 0, jnp.linalg.solve(lax.stop_gradient(normals[indices]), residuals)
    )
