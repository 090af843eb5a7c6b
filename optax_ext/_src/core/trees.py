"""Pytrees as vectors. Each leaf keeps its dtype and its sharding."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from optax_ext._src.compat import reductions
from optax_ext._src.core.numerics import safe_divide
from optax_ext._src.core.sharding import explicit_sharding, unsharded
from optax_ext._src.types import PyTree, Scalar

# Optax's. `scale`, `add_scale`, `dot` and `cast_like` are ours, since they must cast for each leaf.
size, sub, where = optax.tree.size, optax.tree.sub, optax.tree.where
zeros_like = optax.tree.zeros_like


def as_arrays(tree: PyTree) -> PyTree:
    """Without weak types, which would change in a first step and so compile twice."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), tree)


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf, x: jnp.asarray(leaf, jnp.result_type(x)), tree, like)


def _real_types(tree: PyTree) -> list[Any]:
    # `optax.tree.map_params` calls `init` on a tree without leaves.
    dtypes = map(jnp.result_type, jax.tree.leaves(tree) or [np.float32(0)])
    default = jnp.result_type(float)  # For the integers of a search.
    return [default if jnp.issubdtype(x, jnp.integer) else jnp.finfo(x).dtype for x in dtypes]


def scalar_type(tree: PyTree) -> np.dtype:
    """The dtype of dot products: the widest among the leaves."""
    return max(_real_types(tree), key=lambda dtype: dtype.itemsize)


def precision(*trees: PyTree) -> Any:
    """The `finfo` of the narrowest leaf, which limits what can be resolved."""
    return jnp.finfo(min(_real_types(trees), key=lambda dtype: dtype.itemsize))


def _reduce(reduce: Any, join: Any, function: Callable[..., Array], *trees: PyTree) -> Array:
    dtype, parts = scalar_type(trees[0]), jax.tree.leaves(jax.tree.map(function, *trees))
    return functools.reduce(join, (reduce(part).astype(dtype) for part in parts))


def total(function: Callable[..., Array], *trees: PyTree) -> Array:
    return _reduce(jnp.sum, operator.add, function, *trees)


def largest(function: Callable[..., Array], *trees: PyTree) -> Array:
    """For a function that is never negative. NaN wins."""
    return _reduce(functools.partial(jnp.max, initial=0), jnp.maximum, function, *trees)


def totals(
    terms: Callable[..., Sequence[Array]], *trees: PyTree, num_maxima: int = 0
) -> list[Array]:
    """Returns the `largest` of the first `num_maxima` terms and the `total` of each other one.

    A large leaf is read once for all of them.
    """
    dtype = scalar_type(trees[0])
    by_leaf = (
        [x.astype(dtype) for x in reductions.reduce(terms, *arrays, num_maxima=num_maxima)]
        for arrays in zip(*map(jax.tree.leaves, trees), strict=True)
    )
    return [
        functools.reduce(jnp.maximum if index < num_maxima else operator.add, parts)
        for index, parts in enumerate(zip(*by_leaf, strict=True))
    ]


def all_true(condition: Callable[..., Array], *trees: PyTree) -> Array:
    parts = jax.tree.leaves(jax.tree.map(condition, *trees))
    return functools.reduce(operator.and_, map(jnp.all, parts))


def dot(x: PyTree, y: PyTree) -> Array:
    return total(operator.mul, x, y)


def max_norm(x: PyTree) -> Array:
    return largest(jnp.abs, x)


def scale(factor: Scalar, x: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.asarray(factor, leaf.dtype) * leaf, x)


def normalised(x: PyTree) -> PyTree:
    """At a max-norm of 1, unless it is 0."""
    size = max_norm(x)
    return jax.tree.map(lambda leaf: safe_divide(leaf, size.astype(leaf.dtype)), x)


def add_scale(x: PyTree, factor: Scalar, y: PyTree) -> PyTree:
    """x + factor·y."""
    return jax.tree.map(operator.add, x, scale(factor, y))


def close(x: PyTree, y: PyTree) -> Array:
    """Whether `x` may be `y` but for the rounding of `optax.apply_updates`."""
    eps = float(precision(x).eps)
    return all_true(lambda a, b: jnp.abs(a - b) <= 8 * eps * jnp.abs(b).max(initial=0), x, y)


def shapes(x: PyTree) -> tuple[Any, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(x)
    return structure, [np.shape(leaf) for leaf in leaves]


def ravel(tree: PyTree) -> Array:
    """The leaves as one vector, in the order of `jax.flatten_util.ravel_pytree`."""
    dtype = scalar_type(tree)
    return jnp.concatenate(
        [unsharded(leaf).ravel().astype(dtype) for leaf in jax.tree.leaves(tree)]
    )


def unravel(vector: Array, like: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(like)
    parts = lax.split(vector, [np.size(leaf) for leaf in leaves]) if leaves[1:] else [vector]
    shaped = [_shaped_like(part, leaf) for part, leaf in zip(parts, leaves, strict=True)]
    return cast_like(jax.tree.unflatten(structure, shaped), like)


def _shaped_like(part: Array, leaf: Any) -> Array:
    part, sharding = part.reshape(np.shape(leaf)), explicit_sharding(leaf)
    return jax.reshard(part, sharding) if sharding else part
