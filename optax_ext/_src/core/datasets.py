"""Checks on the arrays that a model is fitted to. Traced values are left to the status."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.core.checks import is_traced
from optax_ext._src.core.linalg import explicit_sharding, unsharded
from optax_ext._src.core.numerics import accumulator_dtype


def finite(name: str, value: Any, *, keep_integers: bool = False, entry: str = "row") -> Any:
    """An array of finite real numbers. A concrete one stays where it is."""
    if hasattr(value, "toarray"):
        raise TypeError(f"{name} must be a dense array: pass {name}.toarray().")
    if explicit_sharding(value):  # The models index and factor their data.
        value = unsharded(value) if is_traced(value) else np.asarray(value)
    array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(
            f"{name} must hold real numbers, got dtype {array.dtype}. For a table of numbers of "
            f"mixed types, pass {name}.astype(float)."
        )
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array if keep_integers else array.astype(float)
    if not is_traced(array):
        dtype = jnp.result_type(array)
        most = float(jnp.finfo(dtype).max)
        if not (-most <= float(array.min(initial=0)) and float(array.max(initial=0)) <= most):
            if not array.ndim:
                raise ValueError(f"{name} is {array}, which is not finite in {dtype}.")
            place = np.argwhere(~(np.abs(array) <= most))[0]
            raise ValueError(
                f"{name} has {array[tuple(place)]} in {entry} {place[0]}, which is not finite in "
                f"{dtype}. Drop that {entry}."
            )
    return value if isinstance(value, jax.Array) else array


def weights(value: Any, shape: tuple[int, ...]) -> Any:
    """Row weights, spread to `shape`."""
    array = np.ones(shape, np.float32) if value is None else finite("weights", value)
    if array.shape not in (shape, shape[:1]):
        raise ValueError(f"weights must have shape {shape}, one for each row, got {array.shape}.")
    if not is_traced(array):
        for place in np.argwhere(array < 0)[:1]:
            raise ValueError(f"weights must be at least 0, but row {place[0]} has {array[*place]}.")
        if not array.any():
            raise ValueError("weights must leave at least one row, but all are 0.")
    array = array.reshape(array.shape + (1,) * (len(shape) - array.ndim))
    return (jnp if is_traced(array) else np).broadcast_to(array, shape)


def matrix(name: str, value: Any, columns: int | None = None) -> Any:
    array = finite(name, value)
    if array.ndim != 2 or 0 in array.shape or columns not in (None, array.shape[1]):
        raise ValueError(
            f"{name} must have shape (rows, {columns or 'features'}), with at least one of each, "
            f"got {array.shape}. One feature is {name}[:, None], and one row {name}[None]."
        )
    return array


def column(name: str, value: Any, rows: int) -> Any:
    array = finite(name, value)
    if array.shape != (rows,):
        raise ValueError(f"{name} must have shape {(rows,)}, one for each row, got {array.shape}.")
    return array


def mean(x: jax.Array, shares: jax.Array) -> jax.Array:
    """Of the rows. Measured from one of them, so that a constant column less its mean is just 0."""
    row = x[jnp.argmax(shares)]
    return row + jnp.sum(shares[:, None] * (x - row[None]), 0)


def working_type(*arrays: Any) -> np.dtype:
    """The widest of their dtypes that JAX allows, and at least float32."""
    return max((accumulator_dtype(array) for array in arrays), key=lambda dtype: dtype.itemsize)
