"""The augmented Lagrangian method, around any optimizer."""

from collections.abc import Callable
from typing import Any

import optax

from optax_ext._src.constrained import sensitivity
from optax_ext._src.constrained.augmented_lagrangian.descent_ascent import DescentAscent
from optax_ext._src.constrained.augmented_lagrangian.outer_loop import MethodOfMultipliers
from optax_ext._src.constrained.problem import Constraints
from optax_ext._src.core import checks, recipes
from optax_ext._src.core.bounds import Box
from optax_ext._src.core.builder import make_solver, require
from optax_ext._src.drivers.state_view import StateView
from optax_ext._src.second_order.lbfgs import lbfgs
from optax_ext._src.second_order.lbfgsb import lbfgsb
from optax_ext._src.types import PyTree, Scalar


@recipes.staged
def augmented_lagrangian(
    *,
    eq: Callable[..., PyTree] | None = None,
    ineq: Callable[..., PyTree] | None = None,
    lower: PyTree = None,
    upper: PyTree = None,
    inner: optax.GradientTransformation | None = None,
    penalty: Scalar = 1.0,
    args_like: tuple[Any, ...] = (),
) -> optax.GradientTransformationExtraArgs:
    """The method of multipliers for `eq = 0`, `ineq ≤ 0`, `lower ≤ params ≤ upper`, at any size.

    `inner` minimises `f + y·c + ρ c² / 2`, and the multipliers `y` move by `ρ c`. It needs only
    gradients, and holds no matrix. Its residual is the largest error in the KKT conditions.

    If `inner` ends in a line search, one update is a whole minimisation, of up to 5,000 inner
    steps, and needs `value_fn`. Otherwise, as with Adam, one update is one inner step from the
    incoming gradient of `f`, and the constraints may be estimates from a minibatch.

    `eq`, `ineq`, `lower`, `upper` and `args_like` are as in `interior_point`.

    Args:
        inner: Any Optax optimizer. By default `ox.lbfgs()`, or `ox.lbfgsb` if there are bounds.
            Only one that you give, with a line search, tries points outside the bounds.
        penalty: A factor on the first `ρ`, which follows from the problem's scale and then grows
            as needed. A larger one keeps the path nearer to the constraints.

    Example:
        >>> optimizer = ox.augmented_lagrangian(eq=lambda x: x.sum() - 1, lower=0.0)
        >>> target = jnp.array([0.9, 0.5, -1.0])
        >>> solution = ox.minimize(lambda x: jnp.sum((x - target) ** 2), jnp.zeros(3), optimizer)
        >>> [round(x, 3) for x in solution.params.tolist()]
        [0.7, 0.3, 0.0]

    Reference:
        Birgin and Martínez, Practical Augmented Lagrangian Methods for Constrained Optimization,
        2014.
    """
    constraints = Constraints.checked(eq, ineq, lower, upper)
    penalty = checks.scalar("penalty", checks.positive("penalty", penalty))
    bounded = lower is not None or upper is not None
    optimizer = lbfgs() if inner is None else _check_inner(inner)

    def make_inner(box: Box) -> optax.GradientTransformation:
        return lbfgsb(*box) if bounded and inner is None else optimizer

    def method(params: PyTree, args: Any, fun: Any) -> MethodOfMultipliers | DescentAscent:
        problem = constraints.on(params, args)
        view = StateView(optimizer.init(params), params)
        if view.searches or view.reports:
            bounds_penalised = bounded and inner is not None
            return MethodOfMultipliers(problem, fun, penalty, make_inner, bounds_penalised)
        return DescentAscent(problem, fun, penalty, optimizer)

    def init(params: PyTree, args: tuple[Any, ...]) -> PyTree:
        return method(params, args, None).init(params)

    def step(
        state: Any, params: PyTree, *, updates: PyTree, tol: Any, value_fn: Any = None, **rest: Any
    ) -> PyTree:
        solver = method(params, rest["args"], value_fn)
        if isinstance(solver, DescentAscent):
            return solver.step(state, params, tol, updates, rest)
        require("augmented_lagrangian", params=params, value_fn=value_fn)
        return solver.step(state, params, tol)

    spec = sensitivity.make_spec(constraints, has_matrices=False)
    return make_solver("augmented_lagrangian", init, step, spec, args_like=args_like)


def _check_inner(inner: Any) -> Any:
    if not isinstance(inner, optax.GradientTransformation | optax.MultiSteps):
        raise TypeError(f"inner must be an optimizer such as optax.adam(1e-3), got {inner!r}.")
    spec = getattr(inner, "spec", None)
    if spec is not None and (spec.self_contained or spec.project is not None):
        raise TypeError(
            "inner must minimise the objective that it is given, as ox.lbfgs() does, but this one "
            "is self-contained, or has constraints or bounds of its own."
        )
    return inner
