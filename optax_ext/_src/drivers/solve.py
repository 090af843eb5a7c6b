"""`minimize` and `solve`: the arguments, the compiled call, and the derivatives."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_ext._src.core import checks, holding, trees
from optax_ext._src.core.functions import hashable, scalar_objective, with_keywords
from optax_ext._src.core.linalg import flat, unflat
from optax_ext._src.core.protocol import Goal, first_status, initial_state
from optax_ext._src.core.solution import Solution
from optax_ext._src.core.status import Status
from optax_ext._src.core.types import PyTree, Scalar
from optax_ext._src.drivers import implicit
from optax_ext._src.drivers.layout import Layout
from optax_ext._src.drivers.loop import Loop
from optax_ext._src.drivers.resuming import checked_state

_HIDDEN = (
    "This solution cannot be differentiated, because the optimizer does not show its optimality "
    "condition: optax.chain and other wrappers hide it. Pass the method itself, or pass "
    "optimality_fn=, a function (params, *args) that is zero at the solution."
)
PLAIN = Goal(lambda params, grad, *args: grad, lambda params, value, *args: value, stationary=True)


class _Problem(NamedTuple):
    """All that is static."""

    fun: Callable[..., Any] | None
    has_aux: bool
    optimizer: optax.GradientTransformationExtraArgs
    optimality_fn: Callable[..., PyTree] | None
    history: tuple[int, bool] | None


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
) -> Solution:
    """Runs a method that carries its own problem, such as `levenberg_marquardt` or `linear_cg`.

    It is the loop of `minimize`, with the same keywords. `args` go to the method's functions.

    Example:
        >>> solution = ox.solve(ox.gauss_newton(lambda x, a: x * x - a), 1.0, args=(9.0,))
        >>> float(solution.params), bool(solution.success)
        (3.0, True)
    """
    return run(None, False, optimizer, params, args, tol, max_steps, state, history, optimality_fn)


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
) -> Solution:
    checks.optimizer(optimizer)
    discrete = (getattr(optimizer, "goal", None) or PLAIN).discrete
    name, params = "solve" if fun is None else "minimize", holding.held(params)
    params = checks.solver_parameters(name, params, allow_complex=True, allow_integers=discrete)
    if trees.size(params) == 0:
        raise ValueError(f"params must hold at least one number, got {params!r}.")
    args = checked_args(args)
    if history not in (False, True, "params"):
        raise ValueError(f'history must be False, True or "params", got {history!r}.')
    kept = (checks.size("max_steps", max_steps), history == "params") if history else None
    tol, max_steps = checks.stopping(tol, max_steps)
    if optimality_fn is not None:
        checks.function("optimality_fn", optimality_fn, "(params, *args)")
    problem = _Problem(hashable(fun), bool(has_aux), optimizer, hashable(optimality_fn), kept)
    return holding.returned(_compiled(problem, params, args, tol, max_steps, state))


def checked_args(args: Any) -> tuple[Any, ...]:
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, got {type(args).__name__}: write args=(value,).")
    args = tuple(map(holding.held, args))
    for path, leaf in jax.tree.leaves_with_path(args):
        if not isinstance(leaf, Array | np.ndarray | np.generic | int | float | complex):
            raise TypeError(
                f"args{jax.tree_util.keystr(path)} is a {type(leaf).__name__}, but args are traced "
                "and hold only arrays and numbers. Convert it, or bind it with functools.partial."
            )
    return args


@functools.partial(jax.jit, static_argnums=0)
def _compiled(
    problem: _Problem,
    params: PyTree,
    args: tuple[Any, ...],
    tol: Array | None,
    max_steps: Array,
    state: PyTree,
) -> Solution:
    optimizer = with_keywords(problem.optimizer)
    objective = None if problem.fun is None else scalar_objective(problem.fun, problem.has_aux)
    fresh = initial_state(problem.optimizer, params, args)
    layout = Layout(fresh, params)
    if objective is None and (not layout.reports or layout.landing(fresh) is not None):
        raise TypeError(
            "solve runs a method that carries its own problem, such as ox.levenberg_marquardt. "
            "This optimizer needs an objective: use ox.minimize(fun, params, optimizer)."
        )
    resuming = state is not None
    state = trees.cast_like(checked_state(state, fresh), fresh) if resuming else fresh
    goal, known = _goal(problem, layout)
    if objective is not None and goal.own_problem:
        raise TypeError(
            "This optimizer carries its own problem, and would ignore fun: use "
            "ox.solve(optimizer, params)."
        )
    tol = None if tol is None else jnp.asarray(tol, trees.scalar_type(params))
    # Under a hidden penalty no gradient is small enough: the run ends when it comes to rest.
    judged = known or layout.reports
    bound = tol if judged else jnp.array(-jnp.inf)
    loop = Loop(optimizer, objective, args, goal, layout, bound, resuming)
    solution, inputs = implicit.undifferentiated(
        lambda: loop.run(params, state, max_steps, problem.history),
        in_turn=goal.uneven and jax.default_backend() == "cpu",
    )
    invalid = max_steps < 1 if tol is None else (max_steps < 1) | jnp.isnan(tol)
    status = first_status((invalid, Status.INVALID_INPUT), (True, solution.status))

    def value_fn(params: PyTree) -> Any:
        value = None if objective is None else objective(params, *args)
        return value if goal.value is None else goal.value(params, value, *args)

    def optimality_fn(params: PyTree) -> PyTree:
        grad = None if objective is None else jax.grad(objective)(params, *args)
        return goal.optimality(params, grad, *args)

    success, state = status == int(Status.CONVERGED), solution.state
    if goal.constrained is not None and problem.optimality_fn is None:
        saddle = goal.constrained.saddle(objective, solution.params, state, *args)
        params, value, multipliers = implicit.attach_saddle(
            saddle, solution.value, state.multipliers, success, goal
        )
        state = state._replace(multipliers=multipliers)
    elif goal.discrete and problem.optimality_fn is None:
        params = solution.params
        value = implicit.following(
            solution.value, success, lambda: value_fn(params).astype(solution.value.dtype)
        )
    else:
        condition = optimality_fn if known else _HIDDEN
        valued = None if objective is None and goal.value is None else value_fn
        params, value = implicit.attach(
            solution.params, solution.value, success, condition, valued, goal=goal, inputs=inputs
        )
    aux = problem.fun(params, *args)[1] if problem.fun and problem.has_aux else None
    return solution._replace(params=params, value=value, aux=aux, status=status, state=state)


def _goal(problem: _Problem, layout: Layout) -> tuple[Goal, bool]:
    """What the optimizer seeks, and whether that is known."""
    goal = getattr(problem.optimizer, "goal", None)
    known = goal is not None or not (layout.reports or layout.penalised)
    if goal is None:
        goal = PLAIN if known else Goal(PLAIN.optimality, None)
    if (given := problem.optimality_fn) is None:
        return goal, known

    def optimality(params: PyTree, grad: PyTree, *args: Any) -> PyTree:
        found = given(params, *args)
        if trees.size(found) != trees.size(params):
            raise ValueError(
                f"optimality_fn must return one number for each of the {trees.size(params)} "
                f"parameters, got {trees.size(found)}."
            )
        return unflat(flat(found), params)

    return goal._replace(optimality=optimality, stationary=False, jacobian=None), True
