"""Newton's method on the dense Hessian."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from optax_ext._src.compat.xla_cpu import materialize
from optax_ext._src.core import checks, recipes, trees
from optax_ext._src.core.builder import make_method
from optax_ext._src.core.protocol import Curvature
from optax_ext._src.core.trees import ravel, unravel
from optax_ext._src.linalg.equilibration import equilibrate_dense
from optax_ext._src.linalg.products import matmul, norm
from optax_ext._src.linesearch.transforms import with_linesearch
from optax_ext._src.second_order import quasi_newton
from optax_ext._src.types import PyTree

ValueFn = Callable[[PyTree], Array]
# (objective, params, gradient) -> (direction, whether the Hessian is indefinite). For a zero
# gradient the direction is one of negative curvature.
Solver = Callable[[ValueFn, PyTree, PyTree], tuple[PyTree, Array]]
# Where H is indefinite, the step's component along the lowest eigenvector is at least its norm over
# this. Our own, exercised by bench/solving_power.py.
NEGATIVE_CURVATURE_DIVISOR = 100


class NewtonState(NamedTuple):
    curvature: Curvature
    point: PyTree  # The last parameters. If they have not moved, the line search failed.
    started: Array  # False before the first update.


def newton_direction(
    name: str, solver: Solver, check: Callable[[PyTree], Any] = lambda params: None
) -> optax.GradientTransformationExtraArgs:
    def init(params: PyTree) -> NewtonState:
        check(params)
        return NewtonState(Curvature(jnp.array(False)), trees.zeros_like(params), jnp.array(False))

    def update(
        updates: PyTree, state: Any, params: PyTree, *, value_fn: Any, grad: PyTree = None, **_: Any
    ) -> tuple[PyTree, NewtonState]:
        updates = trees.cast_like(updates, params)
        direction, indefinite = solver(value_fn, params, updates)
        # Both signs of a direction of negative curvature descend, but the gradient may favour one.
        true_grad = updates if grad is None else trees.cast_like(grad, params)
        is_stationary = trees.max_norm(updates) == 0
        sign = jnp.where(is_stationary & (trees.dot(true_grad, direction) < 0), -1, 1)
        direction = trees.scale(sign, direction)
        is_unmoved = state.started & trees.all_true(jnp.equal, params, state.point)
        search_failed = is_unmoved & ~is_stationary
        unusable = search_failed | ~trees.all_true(jnp.isfinite, direction)
        fallback = quasi_newton.steepest_descent_step(params, updates, search_failed)
        direction = trees.where(unusable, fallback, direction)
        return direction, NewtonState(Curvature(indefinite), params, jnp.array(True))

    return make_method(name, init, update, needs=["value_fn"])


def _modified_newton_step(fun: ValueFn, params: PyTree, grad: PyTree) -> tuple[PyTree, Array]:
    """Returns `(H + τI)⁻¹ g` with τ = max(−2 λ_min, 0), and whether H is indefinite.

    H is first scaled to a unit diagonal, so that τ does not depend on the variables' units.
    """
    eps = float(trees.precision(params).eps)
    hessian = materialize(jax.hessian(lambda x: fun(unravel(x, params)))(ravel(params)))
    matrix, scales = equilibrate_dense(hessian)
    grad = ravel(grad) / scales
    factor = jnp.linalg.cholesky(matrix)

    def cholesky_step() -> tuple[Array, Array]:
        return jax.scipy.linalg.cho_solve((factor, True), grad) / scales, jnp.array(False)

    def shifted_step() -> tuple[Array, Array]:
        eigenvalues, eigenvectors = jnp.linalg.eigh(matrix)
        indefinite = eigenvalues[0] < -(eps**0.5)
        shifted = eigenvalues - 2 * jnp.minimum(eigenvalues[0], 0)
        step = matmul(eigenvectors.T, grad) / jnp.maximum(shifted, eps)
        # A gradient orthogonal to the lowest eigenvector, as on a line of symmetry, would lead to a
        # saddle. So a component along it is added.
        step_norm = norm(step)
        min_component = jnp.where(
            step_norm == 0,
            1 / jnp.abs(eigenvectors[:, 0] / scales).max(),
            step_norm / NEGATIVE_CURVATURE_DIVISOR,
        )
        is_hard_case = indefinite & (jnp.abs(step[0]) < min_component)
        component = jnp.where(is_hard_case, jnp.copysign(min_component, step[0]), step[0])
        step = step.at[0].set(component)
        return matmul(eigenvectors, step) / scales, indefinite

    step, indefinite = lax.cond(jnp.diagonal(factor).min() > eps**0.5, cholesky_step, shifted_step)
    return unravel(step, params), indefinite


@recipes.staged
def scale_by_newton() -> optax.GradientTransformationExtraArgs:
    """The direction of `newton`: the gradient times the inverse Hessian of `value_fn`."""
    return newton_direction(
        "newton", _modified_newton_step, lambda x: checks.dense_size("newton", x, "ox.newton_cg")
    )


@recipes.staged
def newton(
    *, linesearch: optax.GradientTransformation | None = None
) -> optax.GradientTransformationExtraArgs:
    """Newton's method on `jax.hessian`: the most dependable choice for a small problem.

    It solves `H d = −g`. Where H has a negative eigenvalue λ, it uses `H − 2λI`, after scaling H
    to a unit diagonal, and follows negative curvature off a saddle. Under `minimize`, success also
    means that H has no clearly negative eigenvalue. A step costs O(n³), and it takes at most
    10,000 parameters.

    Args:
        linesearch: By default `ox.wolfe()`.

    Example:
        >>> solution = ox.minimize(lambda x: x**4 / 4 - x**2 / 2, 0.0, ox.newton())  # A maximum.
        >>> abs(float(solution.params)), bool(solution.success)
        (1.0, True)

    Reference:
        Nocedal and Wright, Numerical Optimization, 2006, section 3.4.
    """
    return with_linesearch(scale_by_newton(), linesearch)
