"""L-BFGS, which keeps the last few pairs in place of a matrix.

The two-loop recursion runs on the pairs' products with each other, which are kept up to date. A
step then reads the history twice, in two large operations, and sharded parameters need one sum.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from optax_ext._src.compat import reductions
from optax_ext._src.compat.matmul import highest_precision
from optax_ext._src.core import checks, recipes, trees
from optax_ext._src.core.sharding import explicit_sharding
from optax_ext._src.linalg.products import matmul
from optax_ext._src.linesearch.transforms import with_linesearch
from optax_ext._src.second_order.quasi_newton import CurvaturePair, make_transformation
from optax_ext._src.types import PyTree

# From this many entries in a leaf, a broadcast product is slower than the alternatives. Our own,
# exercised by bench/solver_speed.py.
MIN_LARGE_LEAF = 2**12


class LimitedMemory(NamedTuple):
    """A ring buffer of pairs with sᵀy = 1, along each leaf's first axis."""

    steps: PyTree  # S, the history of s.
    changes: PyTree  # Y, the history of y.
    products: Array  # sᵢᵀyⱼ, where pair i is the older, and yᵢᵀyⱼ.
    along: Array  # The projections S g and Y g of the last gradient.
    newest: Array  # The index of the newest pair.
    num_pairs: Array
    scale: Array  # γ in the initial estimate H⁰ = γI.

    @classmethod
    def empty(cls, capacity: int, params: PyTree) -> "LimitedMemory":
        def ring(x: Array) -> Array:
            return jnp.broadcast_to(jnp.zeros_like(x), (capacity, *x.shape))

        dtype = trees.scalar_type(params)
        return cls(
            steps=jax.tree.map(ring, params),
            changes=jax.tree.map(ring, params),
            products=jnp.zeros((2, capacity, capacity), dtype),
            along=jnp.zeros((2, capacity), dtype),
            newest=jnp.zeros((), jnp.int32),
            num_pairs=jnp.zeros((), jnp.int32),
            scale=jnp.ones((), dtype),
        )

    @property
    def capacity(self) -> int:
        return self.along.shape[1]

    def index_of(self, age: Array) -> Array:
        """Returns the index of the pair that is `age` updates older than the newest."""
        return lax.rem(self.newest - age + self.capacity, jnp.int32(self.capacity))

    def update(self, pair: CurvaturePair, grad: PyTree) -> "LimitedMemory":
        """Returns the memory with `pair`, if it is usable, and with the projections of `grad`."""
        index = lax.rem(self.newest + 1, jnp.int32(self.capacity))

        def store(ring: Array, new: Array) -> Array:
            # Dropping the write, where a `where` on the ring would copy all of it.
            return ring.at[jnp.where(pair.usable, index, self.capacity)].set(new, mode="drop")

        steps, changes = jax.tree.map(store, (self.steps, self.changes), (pair.s, pair.y))
        stored = self._replace(steps=steps, changes=changes)
        projections = stored._project(grad)
        gamma = pair.inverse_curvature
        # y is a difference of gradients, so its products need no further pass over the history.
        is_new = jnp.arange(self.capacity, dtype=jnp.int32) == index
        diagonal = jnp.stack([jnp.ones_like(gamma), trees.dot(pair.y, pair.y)])
        off_diagonal = (projections - self.along) * pair.factor
        column = jnp.where(is_new[None], diagonal[:, None], off_diagonal)
        products = jnp.where(is_new[None, :, None], column[:, None, :], self.products)
        products = jnp.where(is_new[None, None, :], column[:, :, None], products)
        num_pairs = jnp.where(pair.resets_memory, 1, jnp.minimum(self.num_pairs + 1, self.capacity))
        old = self.products, self.newest, self.num_pairs, self.scale
        new = products, index, num_pairs, gamma
        products, newest, num_pairs, gamma = trees.where(pair.usable, new, old)
        return LimitedMemory(steps, changes, products, projections, newest, num_pairs, gamma)

    def matvec(self, vector: PyTree) -> PyTree:
        return self._replace(along=self._project(vector)).two_loop_recursion(vector)

    def two_loop_recursion(self, grad: PyTree) -> PyTree:
        """Returns H g for the gradient that `update` was last given.

        This is algorithm 7.4 of Nocedal and Wright with each ρᵢ = 1. Its vectors q = g − Σ αᵢ yᵢ
        and r = γ q + Σ (αᵢ − βᵢ) sᵢ are formed only at the end. `weights` holds αᵢ − βᵢ.
        """
        sy, yy = self.products
        sg, yg = self.along

        def at(array: Array, age: Array, axis: int = 0) -> Array:
            index = self.index_of(age).astype(jnp.uint32)
            return lax.dynamic_index_in_dim(array, index, axis, keepdims=False)

        def put(weights: Array, age: Array, weight: Array) -> Array:
            return lax.dynamic_update_index_in_dim(weights, weight, self.index_of(age), 0)

        def first_loop(age: Array, alphas: Array) -> Array:
            return put(alphas, age, at(sg, age) - matmul(at(sy, age), alphas))

        def second_loop(i: Array, weights: Array) -> Array:
            age = self.num_pairs - 1 - i
            return put(weights, age, at(rhs, age) - matmul(at(sy, age, 1), weights))

        alphas = lax.fori_loop(jnp.int32(0), self.num_pairs, first_loop, jnp.zeros_like(sg))
        rhs = alphas - self.scale * (yg - matmul(yy, alphas))  # αᵢ − γ yᵢᵀq.
        weights = lax.fori_loop(jnp.int32(0), self.num_pairs, second_loop, jnp.zeros_like(sg))

        def assemble(g: Array, steps: Array, changes: Array) -> Array:
            q = g - _combination(alphas, changes)
            return self.scale.astype(g.dtype) * q + _combination(weights, steps)

        return jax.tree.map(assemble, grad, self.steps, self.changes)

    def _project(self, vector: PyTree) -> Array:
        def sum_over_leaves(rings: PyTree) -> Array:
            parts = jax.tree.leaves(jax.tree.map(_projection, rings, vector))
            return jnp.stack([part.astype(self.along.dtype) for part in parts]).sum(axis=0)

        return jnp.stack([sum_over_leaves(self.steps), sum_over_leaves(self.changes)])


def _projection(ring: Array, x: Array) -> Array:
    if reductions.has_one_pass(x):  # A matrix product would read `x` again for each row.
        rows, sums = [ring[i] for i in range(len(ring))], []
        for start in range(0, len(rows), reductions.MAX_TERMS):
            group = rows[start : start + reductions.MAX_TERMS]
            sums += reductions.reduce(lambda x, *group: [row * x for row in group], x, *group)
        return jnp.stack(sums)
    # With explicit sharding, a matrix product would ask where its result belongs.
    if x.size < MIN_LARGE_LEAF or explicit_sharding(x):
        return (ring * x[None]).sum(axis=tuple(range(1, ring.ndim)))
    # Not raveled, which would gather a ring that is sharded along any axis of `x` but the first.
    return highest_precision(functools.partial(jnp.tensordot, axes=x.ndim), ring, x)


def _combination(weights: Array, ring: Array) -> Array:
    weights = weights.astype(ring.dtype)
    if ring[0].size < MIN_LARGE_LEAF:
        return (weights.reshape(-1, *(1,) * (ring.ndim - 1)) * ring).sum(axis=0)
    return sum((weights[i] * ring[i] for i in range(1, len(ring))), weights[0] * ring[0])


@recipes.staged
def scale_by_lbfgs(*, memory_size: int = 10) -> optax.GradientTransformationExtraArgs:
    """The direction of `lbfgs`: the gradient times the estimate of the inverse Hessian."""
    empty = functools.partial(LimitedMemory.empty, checks.static_int("memory_size", memory_size))
    return make_transformation(
        "lbfgs", empty, LimitedMemory.update, LimitedMemory.two_loop_recursion
    )


@recipes.staged
def lbfgs(
    *, memory_size: int = 10, linesearch: optax.GradientTransformation | None = None
) -> optax.GradientTransformationExtraArgs:
    """Limited-memory BFGS, for any number of parameters.

    The BFGS estimate is rebuilt at each step from the last `memory_size` pairs, in O(mn) time and
    memory. It shares only its name with `optax.lbfgs`.

    Args:
        memory_size: m, the number of pairs kept.
        linesearch: By default `ox.wolfe()`.

    Example:
        >>> solution = ox.minimize(lambda x: jnp.cosh(x - 2).sum(), jnp.zeros(2), ox.lbfgs())
        >>> solution.params.round(4).tolist()
        [2.0, 2.0]

    Reference:
        Nocedal and Wright, Numerical Optimization, 2006, section 7.2.
    """
    return with_linesearch(scale_by_lbfgs(memory_size=memory_size), linesearch)
