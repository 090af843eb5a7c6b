"""Truncated Newton, on Hessian-vector products."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from optax_ext._src.core import checks, trees
from optax_ext._src.core.types import PyTree, Scalar
from optax_ext._src.second_order.conjugate import Conjugate
from optax_ext._src.second_order.newton import newton_direction
from optax_ext._src.second_order.searched import searched


class _Inner(NamedTuple):
    x: PyTree
    conjugate: Conjugate
    gain: Array  # Twice the fall of the quadratic model.
    stiffest: Array  # The largest curvature met, for each unit of length squared.
    indefinite: Array
    turns: Array
    going: Array


def _solve(
    max_cg_steps: Scalar, fun: Callable[[PyTree], Array], params: PyTree, grad: PyTree
) -> tuple[PyTree, Array]:
    _, hessian_times = jax.linearize(jax.grad(fun), params)
    eps, size = float(trees.precision(params).eps), trees.max_norm(grad)
    # From an arbitrary vector, CG meets negative curvature before it can converge.
    at_rest = size == 0
    b = trees.select(at_rest, trees.irregular(params), trees.normalised(grad))
    initial, most = trees.dot(b, b), jnp.minimum(max_cg_steps, min(10 + 4 * trees.size(b), 2**30))

    def turn(now: _Inner) -> _Inner:
        conjugate, length, curvature = now.conjugate.step(hessian_times)
        quotient = curvature / trees.dot(conjugate.direction, conjugate.direction)
        stiffest, turns = jnp.maximum(now.stiffest, jnp.abs(quotient)), now.turns + 1
        # Along negative curvature the model falls the other way, and as far.
        x = trees.plus(now.x, jnp.abs(length), conjugate.direction)
        gained = jnp.abs(length) * conjugate.product
        left = trees.dot(conjugate.remainder, conjugate.remainder) / initial
        # A small remainder alone would miss a soft direction, so the model must level off too
        # (Nash and Sofer, 1990).
        enough = (left < 1e-2) & (turns.astype(left.dtype) * gained < 0.1 * (now.gain + gained))
        solved = (left < eps**1.5) | (enough & ~at_rest)
        going = (curvature > 0) & ~solved & (turns < most)
        indefinite = quotient < -(eps**0.5) * stiffest
        return _Inner(x, conjugate, now.gain + gained, stiffest, indefinite, turns, going)

    zero, no = jnp.zeros_like(size), jnp.array(False)
    start = _Inner(trees.zeros_like(b), Conjugate.start(b), zero, zero, no, jnp.int32(0), ~no)
    end = lax.while_loop(lambda now: now.going, turn, start)
    escape = trees.scaled(end.indefinite, trees.normalised(end.conjugate.direction))
    step = trees.select(end.stiffest == 0, b, trees.scaled(size, end.x))  # No curvature at all.
    return trees.select(at_rest, escape, step), end.indefinite


def scale_by_newton_cg(*, max_cg_steps: int = 500) -> optax.GradientTransformationExtraArgs:
    """The direction of `newton_cg`. Its `update` needs `value_fn`."""
    solver = functools.partial(_solve, checks.period("max_cg_steps", max_cg_steps))
    return newton_direction("newton_cg", solver)


def newton_cg(
    *, max_cg_steps: int = 500, linesearch: optax.GradientTransformation | None = None
) -> optax.GradientTransformationExtraArgs:
    """Newton's method for large problems, which never forms the Hessian.

    Conjugate gradient solves `H d = −g` from Hessian-vector products, until that stops paying or it
    meets negative curvature, which it follows. Before `minimize` reports success, it searches for
    negative curvature once more, from an arbitrary vector.

    Args:
        max_cg_steps: The most products in one step, and in that last search.
        linesearch: By default `ox.wolfe()`.

    Example:
        >>> solution = ox.minimize(lambda x: jnp.cosh(x - 2).sum(), jnp.zeros(2), ox.newton_cg())
        >>> solution.params.round(4).tolist()
        [2.0, 2.0]

    Reference:
        Nocedal and Wright, Numerical Optimization, 2006, section 7.1.
    """
    return searched(scale_by_newton_cg(max_cg_steps=max_cg_steps), linesearch)
