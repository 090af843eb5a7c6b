"""Derivatives of a solution, by the implicit function theorem.

Where `F(x, θ) = 0` defines the solution, `dx = −(∂F/∂x)⁻¹ ∂F/∂θ dθ`. The loop that found `x` is
never differentiated, so the cost does not depend on its length. θ is everything that the problem's
functions close over. `lax.custom_root` would trace the Hessian on every call; this waits until a
derivative is asked for.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.sparse.linalg
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from optax_ext._src.core import trees
from optax_ext._src.core.linalg import equilibrated, flat, norm, rank_threshold, times, unflat
from optax_ext._src.core.types import PyTree

_MOST_FACTORED = 500  # Parameters. Above this, the linear solve needs only products.


def _opened(function: Callable[..., PyTree], *example: PyTree) -> tuple[Callable[..., PyTree], Any]:
    """Returns `(pure, captured)`, where `pure(captured, *args)` is `function(*args)`."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*example)
    jaxpr, structure = closed.jaxpr, jax.tree.structure(shapes)

    def pure(captured: Any, *args: PyTree) -> PyTree:
        leaves = jax.core.eval_jaxpr(jaxpr, captured, *jax.tree.leaves(args))
        return jax.tree.unflatten(structure, leaves)

    return pure, list(closed.consts)


def undifferentiated(function: Callable[[], PyTree]) -> tuple[PyTree, Any]:
    """`function()`, with the gradient stopped at all that it closes over; and those inputs."""
    pure, captured = _opened(function)
    return pure(lax.stop_gradient(captured)), captured


def attach(
    params: PyTree,
    value: Array,
    success: Array,
    optimality_fn: Callable[[PyTree], PyTree] | str,
    value_fn: Callable[[PyTree], Array],
    *,
    stationary: bool,
    inputs: PyTree,
) -> tuple[PyTree, Array]:
    """Returns `params` and `value` with their derivatives, which are NaN without `success`.

    `optimality_fn` is a message where there is none, raised when `inputs` are differentiated.
    `stationary` says that the value has no slope in the parameters, and so needs no linear solve.
    """
    if isinstance(optimality_fn, str):
        return _refusing(optimality_fn, (params, value), inputs)
    optimality, of_optimality = _opened(optimality_fn, params)
    valued, of_value = _opened(value_fn, params)

    @jax.custom_jvp
    def solution(found: PyTree, success: Array, captured: Any) -> tuple[PyTree, Array]:
        return found

    @functools.partial(solution.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> Any:
        params, value = solution(*primals)
        _, success, (of_optimality, of_value) = primals
        if any(map(jnp.iscomplexobj, jax.tree.leaves(params))):
            raise TypeError(
                "A solution with complex parameters cannot be differentiated: hold their real and "
                "imaginary parts as separate arrays."
            )
        validity = jnp.where(success, 1, jnp.nan)
        push = _slope(lambda own: flat(optimality(own, params)), of_optimality, tangents[2][0])
        _, jacobian = jax.linearize(
            lambda x: flat(optimality(of_optimality, unflat(x, params))), flat(params)
        )
        solve = functools.partial(_solve, symmetric=stationary)
        shift = lax.custom_linear_solve(jacobian, -push, solve, solve)
        shift = trees.scaled(validity, unflat(shift, params))
        change = _slope(lambda own: valued(own, params), of_value, tangents[2][1])
        if not stationary:
            change += jax.jvp(functools.partial(valued, of_value), (params,), (shift,))[1]
        return (params, value), (shift, trees.scaled(validity, change.astype(value.dtype)))

    return solution((params, value), success, (of_optimality, of_value))


def _slope(function: Callable[[list[Any]], Array], at: list[Any], tangents: list[Any]) -> Array:
    """Along the tangents that are not known to be zero: the others' slopes may not exist."""
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

    def partial(*values: Array) -> Array:
        given = dict(zip(moving, values, strict=True))
        return function([given.get(i, fixed) for i, fixed in enumerate(at)])

    return jax.jvp(partial, [at[i] for i in moving], [tangents[i] for i in moving])[1]


def _solve(matvec: Callable[[Array], Array], b: Array, symmetric: bool) -> Array:
    """NaN where the system has no solution, as where the minimum is not isolated."""
    eps, size = float(jnp.finfo(b.dtype).eps), norm(b)
    size = jnp.where(size == 0, 1, size)
    b = b / size
    if len(b) <= _MOST_FACTORED:
        matrix, scales = equilibrated(jax.jacfwd(matvec)(b))
        inverse = jnp.linalg.pinv(matrix, rtol=rank_threshold(matrix.shape, b.dtype))
        x = times(inverse, b / scales) / scales
    else:
        scales, solvers = jnp.ones_like(b), jax.scipy.sparse.linalg
        if symmetric:
            x = solvers.cg(matvec, b, tol=eps**0.8, maxiter=10 * len(b))[0]
        else:
            x = solvers.gmres(matvec, b, tol=eps**0.7, restart=50, maxiter=200)[0]
    solved = norm((matvec(x) - b) / scales) <= eps**0.25 * norm(b / scales)
    return jnp.where(solved, x * size, jnp.nan)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _refusing(message: str, found: PyTree, inputs: PyTree) -> PyTree:
    return found


@_refusing.defjvp
def _(message: str, primals: Any, tangents: Any) -> Any:
    raise ValueError(message)
