"""The KKT conditions at any point, from any solver."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from optax_ext._src.compat import containers, equinox
from optax_ext._src.constrained import kkt_conditions, sparsity
from optax_ext._src.constrained.kkt_check import multiplier_estimate
from optax_ext._src.constrained.kkt_check.multiplier_estimate import Rows
from optax_ext._src.constrained.kkt_check.report import Holds, KKTReport
from optax_ext._src.constrained.kkt_conditions import Accuracy, Linearised, Scales, estimate_scales
from optax_ext._src.constrained.problem import Constraints, Duals, Multipliers, Problem
from optax_ext._src.core import checks, trees
from optax_ext._src.core.functions import scalar_objective
from optax_ext._src.core.hashing import probe_vector
from optax_ext._src.core.trees import ravel, unravel
from optax_ext._src.drivers import implicit_diff
from optax_ext._src.drivers.solve import checked_args
from optax_ext._src.linalg import matrices
from optax_ext._src.tracing import staging
from optax_ext._src.tracing.precision import full_precision
from optax_ext._src.types import PyTree, Scalar

# All are our own.
NEAR_ACTIVE = 1e-3  # Other solvers stop about this relative slack inside an active constraint.
ZERO_ATOL = 1e-7  # A point that is all this near 0 may be a solution at 0 but for rounding.
MIN_INEQ_ROWS = 500  # The Jacobian is formed for this many inequalities, or 2n if that is more.
MAX_ROWS = 2_000  # Limits on that part of the Jacobian.
MAX_ENTRIES = 10**8


def kkt(
    fun: Callable[..., Array],
    params: PyTree,
    *,
    multipliers: Multipliers | None = None,
    eq: Callable[..., PyTree] | None = None,
    ineq: Callable[..., PyTree] | None = None,
    lower: PyTree = None,
    upper: PyTree = None,
    args: tuple[Any, ...] = (),
    tol: Scalar | None = None,
) -> KKTReport:
    """Checks the first-order conditions for a constrained minimum at `params`. Print the result.

    They hold at every minimum whose active constraints have independent gradients. They prove a
    minimum only of a convex problem. `eq`, `ineq`, `lower` and `upper` are as in `interior_point`.

    Args:
        fun: The objective, `fun(params, *args)`.
        params: The point.
        multipliers: An `ox.Multipliers`, in which None is 0. By default, those that fit best.
        args: Passed to `fun`, `eq` and `ineq`.
        tol: An absolute bound on each error. By default each is compared with the size of its
            terms: about 1e-6 of it in float64, and 3e-4 in float32.

    Example:
        >>> report = ox.kkt(lambda x: x @ x, jnp.array([0.5, 0.5]), ineq=lambda x: 1 - x.sum())
        >>> bool(report.satisfied), round(float(report.multipliers.ineq), 4)
        (True, 1.0)
    """
    checks.function("fun", fun, "(params, *args)")
    params = checks.solver_parameters("kkt", equinox.wrap_callables(params))
    args = checked_args(args)
    box = Constraints.checked(eq, ineq, lower, upper).box(params)
    if not isinstance(multipliers, Multipliers | None):
        raise TypeError(
            "multipliers must be ox.multipliers(state) or ox.Multipliers(eq=..., ineq=...), got "
            f"{type(multipliers).__name__}."
        )
    functions = tuple(map(staging.user_function, (fun, eq, ineq)))
    sides = tuple(
        None if side is None else bound for side, bound in zip((lower, upper), box, strict=True)
    )
    tol = None if tol is None else checks.scalar("tol", checks.nonnegative("tol", tol))
    arrays = {"params": params, "sides": sides, "given": multipliers, "args": args, "tol": tol}
    with full_precision():
        report = staging.call(_detached_report, functions=functions, **arrays)
    return equinox.drop_callables(report)


def _detached_report(functions: tuple[Any, ...], **arrays: Any) -> KKTReport:
    return implicit_diff.undifferentiated(lambda: _report(functions, **arrays), sequential=False)[0]


def _report(
    functions: tuple[Any, ...],
    params: PyTree,
    sides: tuple[PyTree, PyTree],
    given: Multipliers | None,
    args: tuple[Any, ...],
    tol: Array | None,
) -> KKTReport:
    objective = scalar_objective(functions[0], False)
    problem = Constraints.checked(*functions[1:], *sides).on(params, args)  # type: ignore[call-arg]
    value, grad = jax.value_and_grad(objective)(params, *args)
    at = kkt_conditions.linearise(problem, params, value, grad)
    accuracy = Accuracy.of(problem.precision(value), True, problem.dtype)
    min_size = jnp.maximum(ZERO_ATOL / accuracy.rtol, kkt_conditions.MIN_RELATIVE_SIZE)
    typical = kkt_conditions.typical_size(params, min_size)
    sizes = jax.tree.map(lambda x: jnp.abs(x) + typical.astype(x.dtype), params)

    def fun(x: PyTree) -> Array:
        return objective(x, *args)

    # These hold one entry for each constraint and bound, as the multipliers do.
    bound_slacks = trees.sub(params, problem.box.lower), trees.sub(problem.box.upper, params)
    slacks = Duals(jnp.where(problem.is_ineq, -at.c, 0), *bound_slacks)
    constraint_scale = estimate_scales(fun, at, jnp.zeros_like(at.c), sizes).constraint_scale
    slack_scales = Duals(constraint_scale, sizes, sizes)
    relative_slacks = jax.tree.map(
        lambda s, scale: jnp.clip(kkt_conditions.error_ratio(s, scale), 0, 1), slacks, slack_scales
    )
    tight = jax.tree.map(
        lambda s, scale: s <= accuracy.active_tol(scale, tol), slacks, slack_scales
    )
    near = jax.tree.map(lambda s, tight: tight | (s <= NEAR_ACTIVE), relative_slacks, tight)

    rows = _sparse_rows(at, sizes) or _nearest_rows(at, relative_slacks.constraints, sizes)
    if given is None:
        duals = _estimate_duals(at, rows, relative_slacks, near, slack_scales)
    else:
        duals = _given_duals(problem, given)
    scales = estimate_scales(fun, at, duals.constraints, sizes)
    errors = kkt_conditions.errors(at, duals)
    if tol is None:
        holds = _holds(at, duals, relative_slacks, scales, accuracy)
        # Many small products can add up to much of the value.
        duality_gap = trees.total(lambda y, s: jnp.abs(y * jnp.where(y == 0, 0, s)), duals, slacks)
        f_terms = scales.gradient_scale + trees.total(lambda g, x: jnp.abs(g * x), grad, params)
        max_gap = kkt_conditions.COMPLEMENTARITY_FACTOR * accuracy.rtol * f_terms
        holds = holds._replace(complementarity=holds.complementarity & (duality_gap <= max_gap))
    else:
        holds = Holds(*(error <= tol for error in errors))
    holds = holds._replace(stationarity=holds.stationarity & jnp.isfinite(value))

    def is_active(dual: Array, scale: Array, slack: Array, near: Array, tight: Array) -> Array:
        max_term = trees.largest(jnp.multiply, scales.gradient_terms, sizes).astype(dual.dtype)
        return tight | (near & (dual * scale > slack * max_term))

    active = jax.tree.map(is_active, duals, slack_scales, relative_slacks, near, tight)
    licq = None
    if rows is not None:
        # With only bounds, the one row is the placeholder 0 = 0.
        active_rows = active.constraints & bool(jax.tree.leaves(problem.shapes))
        at_bound = ravel_pytree(active.lower)[0] | ravel_pytree(active.upper)[0]
        licq = multiplier_estimate.licq(rows, active_rows, at_bound, accuracy.rtol)
    multipliers = problem.to_multipliers(*duals)
    return KKTReport(*errors, holds, multipliers, problem.to_multipliers(*active), licq)


def _sparse_rows(at: Linearised, sizes: PyTree) -> Rows | None:
    """Returns the whole scaled Jacobian, if it is large and sparse, from first derivatives."""
    problem, ones = at.problem, jnp.ones_like(at.c)

    def linearised(direction: Array) -> tuple[Array, Array]:
        # Traced here, so that any indices in it are seen to come from the call's inputs.
        pullback = jax.vjp(problem.constraints, at.params)[1]
        (change,) = jax.vjp(lambda y: pullback(y)[0], ones)[1](unravel(direction, at.params))
        return jnp.zeros((), change.dtype), change

    if (structure := sparsity.find(problem, linearised)) is None:
        return None
    x, products = ravel(at.params), sparsity.kkt_products(linearised)
    jacobian = structure.expand(products, x, ones, jnp.ones(len(x), bool)).jacobian
    indices = jnp.arange(len(ones), dtype=jnp.int32)
    return Rows(indices, matrices.scaled(jacobian, ones, ravel(sizes)), structure)


def _nearest_rows(at: Linearised, slacks: Array, sizes: PyTree) -> Rows | None:
    """Returns the scaled gradients of the tightest constraints, or None if they are too many."""
    size, is_ineq = trees.size(sizes), at.problem.is_ineq
    count = min(len(is_ineq), int((~is_ineq).sum()) + max(2 * size, MIN_INEQ_ROWS))
    if count > MAX_ROWS or count * size > MAX_ENTRIES:
        return None
    indices = lax.top_k(jnp.where(is_ineq, -slacks, 1), count)[1]

    def row(index: Array) -> Array:
        return ravel(at.jacobian_transpose(jnp.zeros_like(at.c).at[index].set(1))) * ravel(sizes)

    return Rows(indices, lax.map(row, indices), None)


def _estimate_duals(
    at: Linearised, rows: Rows | None, slacks: Duals, near: Duals, scales: Duals
) -> Duals:
    """`slacks` are relative to `scales`. Those of a bound are the parameters' sizes."""
    if rows is None:
        raise ValueError(
            f"Without a sparse structure, kkt estimates multipliers for at most {MAX_ROWS:,} "
            f"constraints, whose gradients have at most {MAX_ENTRIES:,} entries in all. It got "
            f"{len(at.c):,} of {trees.size(at.params):,} each. Pass multipliers=."
        )
    indices = rows.indices
    near_slacks = jax.tree.map(lambda near, slack: jnp.where(near, slack, 1), near, slacks)
    found = multiplier_estimate.least_squares_multipliers(
        ravel(at.grad) * ravel(scales.lower),
        rows.masked(near.constraints),
        (slacks.constraints * scales.constraints)[indices],
        jnp.asarray(at.problem.is_ineq)[indices],
        jnp.stack([ravel(near_slacks.lower), ravel(near_slacks.upper)]),
    )
    duals = jnp.zeros_like(at.c).at[indices].set(found)
    grad = at.lagrangian_grad(duals)
    lower = jax.tree.map(lambda near, r: jnp.where(near & (r > 0), r, 0), near.lower, grad)
    upper = jax.tree.map(lambda near, r: jnp.where(near & (r < 0), -r, 0), near.upper, grad)
    return Duals(duals, lower, upper)


def _given_duals(problem: Problem, given: Multipliers) -> Duals:
    def part(name: str, field: PyTree, zeros: PyTree) -> PyTree:
        if field is None:
            return zeros
        if zeros is None:
            raise ValueError(f"multipliers.{name} is given, but {name}= is not.")
        with contextlib.suppress(ValueError):  # Those of an `nnx.Optimizer` are in boxes.
            field = containers.restructure_like(name, field, zeros)
        field = jnp.asarray(field) if isinstance(zeros, Array) else field
        if trees.shapes(field) != trees.shapes(zeros):
            found, needed = (jax.tree.map(np.shape, x) for x in (field, zeros))
            raise ValueError(f"multipliers.{name} must have shape {needed}, got {found}.")
        return trees.cast_like(field, zeros)

    zeros = problem.zero_multipliers(problem.box.lower)
    return problem.to_duals(Multipliers(*map(part, Multipliers._fields, given, zeros)))


def _holds(
    at: Linearised, duals: Duals, slacks: Duals, scales: Scales, accuracy: Accuracy
) -> Holds:
    def is_stationary(grad: PyTree, duals: Duals) -> Array:
        return kkt_conditions.stationarity_error(at.params, grad, duals, scales, accuracy) <= 1

    def negligible(part: Duals) -> Array:
        """Returns whether dropping these multipliers would leave stationarity intact."""
        # Random weights keep their terms from cancelling.
        y = jnp.where(at.problem.is_ineq, part.constraints, 0) * probe_vector(part.constraints)
        terms = at.jacobian_transpose(y), part.lower, part.upper
        total = jax.tree.map(lambda *leaves: sum(map(jnp.abs, leaves)), *terms)
        return is_stationary(total, trees.zeros_like(part))

    def inside(x: Array, lower: Array, upper: Array, size: Array) -> Array:
        return jnp.maximum(lower - x, x - upper) <= accuracy.max_violation(size)

    return Holds(
        is_stationary(at.lagrangian_grad(duals.constraints), duals),
        jnp.all(at.violations <= accuracy.max_violation(scales.constraint_scale))
        & trees.all_true(inside, at.params, *at.problem.box, scales.sizes),
        negligible(jax.tree.map(lambda dual: jnp.minimum(dual, 0), duals)),
        negligible(jax.tree.map(jnp.multiply, duals, slacks)),
    )
