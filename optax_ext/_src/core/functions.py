"""A user's functions and optimizers, in the form that the loops call."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_ext._src.core import trees
from optax_ext._src.core.types import PyTree


def scalar_objective(
    fun: Callable[..., Any], has_aux: bool, name: str = "fun"
) -> Callable[..., jax.Array]:
    @jax.jit  # So that `fun` is traced once, however many places call it.
    def objective(params: PyTree, *args: Any) -> jax.Array:
        value = fun(params, *args)
        if has_aux:
            if not isinstance(value, tuple | list) or len(value) != 2:
                raise TypeError("With has_aux=True, fun must return a pair (value, aux).")
            value = value[0]
        if isinstance(value, tuple | list | dict) or value is None:
            raise TypeError(
                f"{name} must return a real scalar, got a {type(value).__name__}. For a pair "
                "(value, aux), minimize takes has_aux=True."
            )
        if jnp.shape(value) or not jnp.issubdtype(jnp.result_type(value), jnp.floating):
            raise TypeError(
                f"{name} must return a real scalar, got {jnp.result_type(value)} of shape "
                f"{jnp.shape(value)}. Sum it, or for residuals use ox.levenberg_marquardt."
            )
        return trees.as_arrays(value)

    return objective


def hashable(function: Any) -> Any:
    """For a static argument of `jit`. A callable object that holds arrays has no hash."""
    try:
        hash(function)
    except TypeError:
        return functools.partial(function)
    return function


def with_keywords(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    if isinstance(optimizer, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optimizer)
