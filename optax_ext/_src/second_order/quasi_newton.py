"""Curvature pairs `s = x₊ − x`, `y = g₊ − g`, and the restarts that quasi-Newton methods share.

A direction cannot see the line search that follows it. It knows that the search failed because the
parameters did not move, and then takes a steepest-descent step. The memory is dropped only
if that step works, so that the estimate at a solution survives the searches that fail there.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from optax_ext._src.core import checks, protocol, trees
from optax_ext._src.core.builder import make_method
from optax_ext._src.core.numerics import safe_divide, safe_rsqrt
from optax_ext._src.linalg.equilibration import scaled_by
from optax_ext._src.termination.tolerances import ROUNDINGS
from optax_ext._src.types import PyTree

# After a failed search, each parameter moves by at most its size over this. Our own, exercised by
# bench/solving_power.py.
RELATIVE_STEP_DIVISOR = 10


class Previous(NamedTuple):
    """The previous iterate."""

    point: PyTree
    gradient: PyTree
    restarted: Array  # Whether the direction given there used no memory.
    started: Array  # False before the first update.


class QuasiNewtonState(NamedTuple):
    memory: Any
    previous: Previous


class CurvaturePair(NamedTuple):
    """A pair scaled to sᵀy = 1, which changes no update formula and keeps products in range."""

    s: PyTree
    y: PyTree
    factor: Array  # By which they were scaled.
    usable: Array  # Whether the curvature condition sᵀy > 0 holds. If not, both are 0.
    resets_memory: Array  # Whether the memory restarts from this pair.
    search_failed: Array

    @property
    def inverse_curvature(self) -> Array:
        """Returns γ = sᵀy / yᵀy, the initial scaling (Nocedal and Wright, equation 6.20)."""
        return safe_divide(jnp.ones((), trees.scalar_type(self.y)), trees.dot(self.y, self.y))


def init_previous(params: PyTree) -> Previous:
    point, gradient = trees.zeros_like((params, params))
    return Previous(point, gradient, jnp.array(True), jnp.array(False))


def next_pair(previous: Previous, params: PyTree, grad: PyTree) -> tuple[CurvaturePair, Previous]:
    """Returns the pair from `previous` to this iterate, and this iterate as the next `previous`."""
    eps = float(trees.precision(params).eps)
    s, y = trees.sub(params, previous.point), trees.sub(grad, previous.gradient)
    # With abs(s * y) two sums would share a product, which XLA may then write to memory.
    curvature, abs_curvature, distance = trees.totals(
        lambda s, y: (s * y, abs(s) * abs(y), abs(s)), s, y
    )
    # Σ|sᵢyᵢ| bounds the rounding, where ‖s‖‖y‖ would refuse badly scaled variables.
    usable = curvature > ROUNDINGS * eps * abs_curvature
    usable &= previous.started
    search_failed = previous.started & (distance == 0)
    factor = safe_rsqrt(jnp.where(usable, curvature, 0))
    s, y = trees.where(usable, trees.scale(factor, (s, y)), trees.zeros_like((s, y)))
    pair = CurvaturePair(s, y, factor, usable, usable & previous.restarted, search_failed)
    restarted = search_failed | (previous.restarted & ~usable)
    return pair, Previous(params, grad, restarted, jnp.array(True))


def steepest_descent_step(params: PyTree, grad: PyTree, relative: Array) -> PyTree:
    """Returns the gradient scaled to a max-norm of 1, or more where rounding would lose that.

    After a failure it is `relative`: in units of each parameter's size, which frees a run that
    is stuck because those sizes differ widely.
    """
    unit = jnp.maximum(1, float(trees.precision(params).eps) ** 0.5 * trees.max_norm(params))

    def max_move(x: Array) -> Array:
        fraction = jnp.abs(x) / RELATIVE_STEP_DIVISOR
        return jnp.where(relative & (x != 0), fraction, unit.astype(x.dtype))

    scales = jax.tree.map(max_move, params)
    return scaled_by(scales, trees.normalised(scaled_by(scales, grad)))


def make_transformation(
    name: str,
    init_memory: Callable[[PyTree], Any],
    update_memory: Callable[[Any, CurvaturePair, PyTree], Any],
    apply: Callable[[Any, PyTree], PyTree],
) -> optax.GradientTransformationExtraArgs:
    """Returns the transformation that multiplies the gradient by an inverse Hessian estimate."""

    def init(params: PyTree) -> QuasiNewtonState:
        return QuasiNewtonState(init_memory(params), init_previous(params))

    def update(updates: PyTree, state: QuasiNewtonState, params: PyTree, **_: Any) -> Any:
        grad = trees.cast_like(updates, params)
        pair, previous = next_pair(state.previous, params, grad)
        memory = update_memory(state.memory, pair, grad)
        scaled = lax.cond(
            previous.restarted,
            lambda _: steepest_descent_step(params, grad, pair.search_failed),
            lambda product: product,
            apply(memory, grad),
        )
        return scaled, QuasiNewtonState(memory, previous)

    return make_method(name, init, update)


def inverse_hessian(state: PyTree, vector: PyTree = None) -> PyTree:
    """The estimate of the inverse Hessian that `bfgs`, `dfp`, `lbfgs` or `lbfgsb` has built.

    It is close only along the directions that the run explored, so for standard errors invert
    `jax.hessian` at the solution instead.

    Args:
        state: The optimizer's state, such as `solution.state`.
        vector: A pytree like the parameters, to multiply by the estimate.

    Returns:
        The product; or, without `vector`, the matrix, in the order of `ravel_pytree`.

    Example:
        >>> solution = ox.minimize(lambda x: 2 * (x - 0.3) ** 2, 5.0, ox.bfgs())
        >>> ox.inverse_hessian(solution.state).round(4).tolist()
        [[0.25]]
    """
    states = protocol.find(state, QuasiNewtonState)
    if len(states) != 1:
        raise ValueError(
            f"state must hold one of bfgs, dfp, lbfgs and lbfgsb, but it holds {len(states)}."
        )
    memory = states[0].memory
    like = states[0].previous.point

    def product(vector: Array) -> Array:
        return trees.ravel(memory.matvec(trees.unravel(vector, like)))

    if vector is None:
        size = checks.dense_size("inverse_hessian", like, "its vector argument")
        return jax.vmap(product)(jnp.eye(size, dtype=trees.scalar_type(like)))
    vector = trees.as_arrays(vector)
    if trees.size(vector) != trees.size(like):
        raise ValueError(
            f"vector must be like the parameters, with {trees.size(like)} numbers, got "
            f"{trees.size(vector)}. For a batch of states, use jax.vmap."
        )
    return trees.unravel(product(trees.ravel(vector)), vector)
