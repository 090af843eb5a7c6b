"""Argument checks.

Each check returns the value to use. A concrete value outside its range raises. A traced one
cannot, so it becomes NaN, which the drivers report through their status.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.core.types import PyTree, Scalar, ScalarOrSchedule


def is_traced(*trees: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def _as_array(name: str, value: Any, kinds: tuple[Any, ...], needed: str) -> Any:
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if isinstance(value, int) and array.dtype == object:
        raise ValueError(f"{name} must be {needed}, got a whole number of over 64 bits.")
    if not any(jnp.issubdtype(array.dtype, kind) for kind in kinds):
        given = "a function" if callable(value) else repr(value)
        raise TypeError(f"{name} must be {needed}, got {given}.")
    return array


def _real(name: str, value: Any, holds: Callable[[Any], Any], needed: str) -> Scalar:
    array = _as_array(name, value, (jnp.floating, jnp.integer), needed)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        array = array.astype(float)
    if is_traced(array):
        return jnp.where(holds(array), array, jnp.nan)
    concrete = np.asarray(array, np.float64)
    if not np.all(holds(concrete)):
        raise ValueError(f"{name} must be {needed}, got {value}.")
    # A Python float is weakly typed: it takes on the precision of whatever it meets.
    return float(concrete) if concrete.ndim == 0 else concrete


def nonnegative(name: str, value: Any) -> Scalar:
    return _real(name, value, lambda x: (x >= 0) & (x < math.inf), "a finite number, at least 0")


def positive(name: str, value: Any) -> Scalar:
    return _real(name, value, lambda x: (x > 0) & (x < math.inf), "a finite number above 0")


def threshold(name: str, value: Any) -> Scalar:
    return _real(name, value, lambda x: x >= 0, "a number, at least 0")


def _refuse_half_precision(name: str, value: Any) -> None:
    dtype = getattr(value, "dtype", None)
    if dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        raise ValueError(
            f"{name} has dtype {dtype}, too coarse for values such as 0.999 or 1e-8. Give it in "
            "float32; with optax.inject_hyperparams, pass hyperparam_dtype=jnp.float32."
        )


def decay(name: str, value: Any, *, allow_one: bool = False) -> Scalar:
    """A forgetting factor. At 1 a bias correction divides by zero, so 1 is opt-in."""
    _refuse_half_precision(name, value)
    if allow_one:
        return _real(name, value, lambda x: (x >= 0) & (x <= 1), "a number from 0 to 1")
    return _real(name, value, lambda x: (x >= 0) & (x < 1), "a number, at least 0 and below 1")


def epsilon(name: str, value: Any) -> Scalar:
    _refuse_half_precision(name, value)
    return nonnegative(name, value)


def rate(value: Any) -> ScalarOrSchedule:
    """A learning rate or a schedule. Zero is allowed, since a warm-up starts there."""
    # `Partial` makes a schedule a pytree without leaves, so that a `Rule` can cross `jit`.
    return jax.tree_util.Partial(value) if callable(value) else nonnegative("learning_rate", value)


def constant_rate(method: str, value: Any) -> Scalar:
    if callable(value):
        raise TypeError(
            f"{method} decays its own step size, so its learning_rate cannot be a schedule: "
            "pass a number."
        )
    return positive("learning_rate", value)


def period(name: str, value: Any) -> Scalar:
    """A number of steps. It shapes no array, so it may be traced."""
    array = _as_array(name, value, (jnp.integer,), "a whole number")
    if is_traced(array):
        return array.astype(jnp.int32)
    concrete = np.asarray(array)
    if not np.all((concrete >= 1) & (concrete <= np.iinfo(np.int32).max)):
        raise ValueError(f"{name} must be from 1 to 2**31 - 1, got {value}.")
    return concrete.astype(np.int32)


def size(name: str, value: Any, *, most: int = 2**31 - 1) -> int:
    """A whole number that shapes an array."""
    if is_traced(value):
        raise TypeError(
            f"{name} sets a shape, so it cannot be traced: pass a Python int (with "
            "optax.inject_hyperparams, name it in static_args)."
        )
    array = _as_array(name, value, (jnp.integer,), f"a whole number from 1 to {most:,}")
    if array.ndim or not 1 <= array <= most:
        raise ValueError(f"{name} must be a whole number from 1 to {most:,}, got {value}.")
    return operator.index(array)


def parameters(method: str, params: PyTree, *, allow_complex: bool) -> None:
    for path, leaf in jax.tree.leaves_with_path(params):
        dtype = jnp.result_type(leaf)
        if jnp.issubdtype(dtype, jnp.inexact if allow_complex else jnp.floating):
            continue
        remedy = (
            "Hold its real and imaginary parts as separate arrays"
            if jnp.issubdtype(dtype, jnp.complexfloating)
            else "Cast it to a float dtype, or leave it out with optax.masked"
        )
        kind = "complex" if jnp.issubdtype(dtype, jnp.complexfloating) else "not floating-point"
        raise TypeError(
            f"{method} cannot update params{jax.tree_util.keystr(path)}, which is {kind} "
            f"({dtype}). {remedy}."
        )
