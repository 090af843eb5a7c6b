"""`minimize` and `solve`: the arguments, the compiled call, and the derivatives."""

import contextlib
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_ext._src.compat import equinox, platforms
from optax_ext._src.core import checks, recipes, trees, wrappers
from optax_ext._src.core.functions import scalar_objective, with_keywords
from optax_ext._src.core.protocol import (
    UNCONSTRAINED,
    HasGradient,
    Method,
    SolverSpec,
    first_status,
)
from optax_ext._src.core.solution import Solution
from optax_ext._src.core.status import Status
from optax_ext._src.core.trees import ravel, unravel
from optax_ext._src.drivers import implicit_diff, state_view
from optax_ext._src.drivers.certification import certified
from optax_ext._src.drivers.checkpoints import Earlier, checked_state
from optax_ext._src.drivers.loop import Loop
from optax_ext._src.drivers.monitor import Callback, Monitor
from optax_ext._src.drivers.state_view import StateView
from optax_ext._src.termination.candidate import Candidate
from optax_ext._src.tracing import intake, outlining, placement, staging, widening
from optax_ext._src.tracing.precision import full_precision
from optax_ext._src.tracing.staging import Static, user_function
from optax_ext._src.types import PyTree, Scalar


class _Problem(NamedTuple):
    """All but the arrays."""

    fun: Any
    has_aux: Any
    optimizer: Any  # From `recipes.stageable`.
    optimality_fn: Any
    history: Any  # Its length, and whether it holds the parameters.
    monitor: Monitor | None


def solve(
    optimizer: optax.GradientTransformation,
    params: PyTree,
    *,
    args: tuple[Any, ...] = (),
    tol: Scalar | None = None,
    max_steps: int = 1000,
    state: PyTree = None,
    history: bool | Literal["params"] = False,
    optimality_fn: Callable[..., PyTree] | None = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> Solution:
    """Runs a self-contained method, such as `levenberg_marquardt` or `linear_cg`.

    It is the loop of `minimize`, with the same keywords. `args` go to the method's functions.

    Example:
        >>> solution = ox.solve(ox.gauss_newton(lambda x, a: x * x - a), 1.0, args=(9.0,))
        >>> float(solution.params), bool(solution.success)
        (3.0, True)
    """
    monitor = Monitor.of(callback, progress)
    return run(
        None, False, optimizer, params, args, tol, max_steps, state, history, optimality_fn, monitor
    )


def run(
    fun: Callable[..., Any] | None,
    has_aux: bool,
    optimizer: Any,
    params: PyTree,
    args: tuple[Any, ...],
    tol: Scalar | None,
    max_steps: Any,
    state: PyTree,
    history: bool | str,
    optimality_fn: Callable[..., PyTree] | None,
    monitor: Monitor | None = None,
) -> Solution:
    checks.optimizer(optimizer)
    name = "solve" if fun is None else "minimize"
    params, args = equinox.wrap_callables(params), checked_args(args)
    spec = _find_spec(optimizer, params, args, state)
    discrete = (spec or UNCONSTRAINED).discrete
    params = checks.solver_parameters(name, params, allow_complex=True, allow_integers=discrete)
    if trees.size(params) == 0:
        raise ValueError(f"params must hold at least one number, got {params!r}.")
    if spec is not None and spec.check is not None:
        spec.check(params)
    if history not in (False, True, "params"):
        raise ValueError(f'history must be False, True or "params", got {history!r}.')
    kept = (checks.static_int("max_steps", max_steps), history == "params") if history else None
    tol, max_steps = checks.stopping(tol, max_steps)
    if optimality_fn is not None:
        checks.function("optimality_fn", optimality_fn, "(params, *args)")
    problem = _Problem(
        user_function(fun),
        Static(bool(has_aux)),
        recipes.stageable(optimizer, spec),
        user_function(optimality_fn),
        Static(kept),
        monitor,
    )
    arrays = {"params": params, "args": args, "tol": tol, "max_steps": max_steps}
    remainders = [widening.remainder(leaf) for leaf in jax.tree.leaves(args) if tol is None]
    with full_precision(), placement.solving(is_search=discrete), outlining.allowed(not discrete):
        solution = staging.call(
            _solve, problem=problem, earlier=Earlier.of(state), remainders=remainders, **arrays
        )
    return equinox.unwrap_result(solution)


def _find_spec(
    optimizer: Any, params: PyTree, args: tuple[Any, ...], state: PyTree
) -> SolverSpec | None:
    """That of the optimizer, or of a method inside it that sees all of the parameters."""
    if isinstance(optimizer, Method):
        return optimizer.spec
    spec, args = None, intake.take("args", args)
    with contextlib.suppress(TypeError):  # Bad params, which the driver's own checks will name.
        params = trees.as_arrays(intake.take("params", params))
        spec, seen = wrappers.first_spec(lambda: optimizer.init(params), args)
    if spec is None or trees.shapes(seen) != trees.shapes(params):
        return None
    if state is None:
        return spec
    fresh = jax.eval_shape(lambda: wrappers.initial_state(optimizer, params, args))
    if not state_view.injected(fresh):
        return spec
    # The settings are then those in the state, which the user may have changed.
    state, zeros = checked_state(state, fresh), trees.zeros_like(params)
    keywords = {"value": 0.0, "grad": zeros, "value_fn": lambda params, args=None: 0.0}
    update = with_keywords(optimizer).update
    return wrappers.first_spec(lambda: update(zeros, state, params, args=args, **keywords), args)[0]


def checked_args(args: Any) -> tuple[Any, ...]:
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, got {type(args).__name__}: write args=(value,).")
    args = tuple(map(equinox.wrap_callables, args))
    for path, leaf in jax.tree.leaves_with_path(args):
        if not isinstance(leaf, Array | np.ndarray | np.generic | int | float | complex):
            raise TypeError(
                f"args{jax.tree_util.keystr(path)} is a {type(leaf).__name__}, but args are traced "
                "and hold only arrays and numbers. Convert it, or bind it with functools.partial."
            )
    return args


def _solve(
    problem: _Problem,
    params: PyTree,
    args: tuple[Any, ...],
    tol: Array | None,
    max_steps: Array,
    earlier: Earlier,
    remainders: list[Array | None],
) -> Solution:
    optimizer = problem.optimizer.build()
    objective = None if problem.fun is None else scalar_objective(problem.fun, problem.has_aux)
    fresh = wrappers.initial_state(optimizer, params, args)
    view = StateView(fresh, params)
    method_spec = getattr(optimizer, "spec", None)
    _check_objective(objective is not None, method_spec, fresh)
    state, resuming = earlier.start(fresh)
    spec, known = _resolve_spec(method_spec, problem.optimality_fn, view)
    tol = None if tol is None else jnp.asarray(tol, trees.scalar_type(params))
    # Under a hidden penalty no gradient is small enough: the run ends when it comes to rest.
    bound = tol if known or view.reports else jnp.array(-jnp.inf)
    is_certified = bound is None
    loop = Loop(
        with_keywords(optimizer),
        objective,
        args,
        spec,
        view,
        bound,
        resuming,
        is_certified,
        problem.monitor,
    )
    pairs = zip(jax.tree.leaves(args), remainders, strict=False)
    digits = {id(leaf): low for leaf, low in pairs if low is not None}

    def solved() -> Solution:
        solution, first = loop.run(params, state, max_steps, problem.history)
        if not is_certified:
            return solution
        candidate = Candidate(
            solution.params,
            solution.status,
            first.params,
            None if objective is None else first.value,
            state_view.method_state(solution.state),
            objective,
            args,
            digits,
            max_steps,
        )
        seeks_root = problem.optimality_fn is not None or spec.value is None
        seeks_root |= view.penalized and spec.orthant is None  # As for a group penalty.
        return certified(solution, candidate, spec, view, seeks_root=seeks_root)

    sequential = spec.sequential_vmap and platforms.is_cpu()
    solution, inputs = implicit_diff.undifferentiated(solved, sequential=sequential)
    invalid = max_steps < 1 if tol is None else (max_steps < 1) | jnp.isnan(tol)
    status = first_status((invalid, Status.INVALID_INPUT), (True, solution.status))
    solution = solution._replace(status=status, state=trees.as_arrays(solution.state))
    if spec.differentiate is not None:
        inner = state_view.method_state(solution.state)
        found = spec.differentiate(objective, args, solution._replace(state=inner))
        solution = found._replace(state=state_view.replace_node(solution.state, inner, found.state))
    elif known:
        solution = implicit_diff.from_optimality(spec, objective, args, solution)
    else:
        solution = implicit_diff.refuse_derivatives(solution, inputs)
    aux = problem.fun(solution.params, *args)[1] if problem.fun and problem.has_aux else None
    return solution._replace(aux=aux)


def _check_objective(is_given: bool, spec: SolverSpec | None, state: PyTree) -> None:
    if is_given and spec is not None and spec.self_contained:
        raise TypeError(
            "This optimizer is self-contained, and would ignore fun: use "
            "ox.solve(optimizer, params)."
        )
    inner = state_view.method_state(state)
    needs_one = inner is None or isinstance(inner, HasGradient)
    if not is_given and (needs_one or (spec is not None and not spec.self_contained)):
        raise TypeError(
            "solve runs a self-contained method, such as ox.levenberg_marquardt. "
            "This optimizer needs an objective: use ox.minimize(fun, params, optimizer)."
        )


def _resolve_spec(spec: SolverSpec | None, given: Any, view: StateView) -> tuple[SolverSpec, bool]:
    """What the optimizer seeks, and whether that is known. `given` is the `optimality_fn`."""
    if view.drifts and not view.reports:
        spec = None
    known = spec is not None or not (view.reports or view.penalized)
    if spec is None:
        spec = UNCONSTRAINED if known else SolverSpec(UNCONSTRAINED.optimality)
    if given is None:
        return spec, known

    def optimality(params: PyTree, grad: PyTree, *args: Any) -> PyTree:
        found = given(params, *args)
        if trees.size(found) != trees.size(params):
            raise ValueError(
                f"optimality_fn must return one number for each of the {trees.size(params)} "
                f"parameters, got {trees.size(found)}."
            )
        return unravel(ravel(found), params)

    general = spec._replace(stationary=False, jacobian=None, differentiate=None)
    return general._replace(optimality=optimality), True
