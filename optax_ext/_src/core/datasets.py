"""Checks on the arrays that a model is fitted to. Traced values are left to the status."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.core.checks import is_traced
from optax_ext._src.core.sharding import explicit_sharding, unsharded
from optax_ext._src.tracing import float64, intake, placement, staging
from optax_ext._src.tracing.precision import full_precision

_Result = TypeVar("_Result")
MAX_FLOAT32_INTEGER = 2**24
# Rounding by more than this fraction of a column's range visibly changes a fit.
MAX_ROUNDING = 0.01
# Up to this size, 32 MB in float64, float32 data are fitted in float64 too.
MAX_FLOAT64_ENTRIES = 2**22


def finite(name: str, value: Any, *, keep_integers: bool = False, entry: str = "row") -> Any:
    """An array of finite real numbers. A concrete one stays where it is."""
    for dense in ("toarray", "todense"):  # SciPy's and JAX's sparse matrices.
        if hasattr(value, dense):
            raise TypeError(f"{name} must be a dense array: pass {name}.{dense}().")
    intake.check_unmasked(name, value)
    if explicit_sharding(value):  # The models index and factor their data.
        value = unsharded(value) if is_traced(value) else np.asarray(value)
    array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(
            f"{name} must hold real numbers, got dtype {array.dtype}. For a table of numbers of "
            f"mixed types, pass {name}.astype(float)."
        )
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array if keep_integers else _as_floats(array)
    if is_traced(array):
        return array
    array = np.asarray(array)
    with np.errstate(over="ignore", invalid="ignore"):  # A sum is the quickest pass.
        is_finite = np.isfinite(array.sum()) or np.isfinite(array).all()
    if not is_finite:
        if not array.ndim:
            raise ValueError(f"{name} is {array}, which is not finite.")
        index = np.argwhere(~np.isfinite(array))[0]
        raise ValueError(
            f"{name} has {array[tuple(index)]} in {entry} {index[0]}, which is not finite. Drop "
            f"that {entry}."
        )
    return value if isinstance(value, jax.Array) else array


def as_array(value: Any) -> Any:
    """Unlike `jnp.asarray`, it rounds nothing."""
    if isinstance(value, jax.Array) or is_traced(value):
        return jnp.asarray(value)
    return np.asarray(value)


def _as_floats(integers: Any) -> Any:
    """In JAX's default dtype if they are narrow and it holds them all, and otherwise in float64."""
    is_narrow = integers.dtype.itemsize <= 4 and not float64.is_enabled()
    if is_traced(integers) or (is_narrow and not has_large_integers(integers)):
        return integers.astype(jnp.result_type(float))
    return integers.astype(np.float64)


def has_large_integers(array: Any) -> bool:
    """Whether it may hold integers that float32 would round."""
    if not jnp.issubdtype(array.dtype, jnp.integer) or array.dtype.itemsize < 4:
        return False
    if is_traced(array):
        return True
    return max(-int(array.min(initial=0)), int(array.max(initial=0))) > MAX_FLOAT32_INTEGER


def table(name: str, value: Any) -> Any:
    """`finite`, but traced integers are left for the fit to cast, since they may need float64."""
    array = finite(name, value, keep_integers=is_traced(value))
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    return array if is_float or has_large_integers(array) else _as_floats(array)


def weights(value: Any, shape: tuple[int, ...]) -> Any:
    """Row weights, spread to `shape`."""
    array = np.ones(shape, np.float32) if value is None else finite("weights", value)
    if array.shape not in (shape, shape[:1]):
        raise ValueError(f"weights must have shape {shape}, one for each row, got {array.shape}.")
    if not is_traced(array):
        for index in np.argwhere(array < 0)[:1]:
            raise ValueError(f"weights must be at least 0, but row {index[0]} has {array[*index]}.")
        if not array.any():
            raise ValueError("weights must leave at least one row, but all are 0.")
    array = array.reshape(array.shape + (1,) * (len(shape) - array.ndim))
    return (jnp if is_traced(array) else np).broadcast_to(array, shape)


def matrix(name: str, value: Any, columns: int | None = None) -> Any:
    array = table(name, value)
    if array.ndim != 2 or 0 in array.shape or columns not in (None, array.shape[1]):
        raise ValueError(
            f"{name} must have shape (rows, {columns or 'features'}), with at least one of each, "
            f"got {array.shape}. One feature is {name}[:, None], and one row {name}[None]."
        )
    return array


def column(name: str, value: Any, rows: int) -> Any:
    array = table(name, value)
    if array.shape != (rows,):
        raise ValueError(f"{name} must have shape {(rows,)}, one for each row, got {array.shape}.")
    return array


def mean(x: jax.Array, normalized_weights: jax.Array) -> jax.Array:
    """Of the rows. Measured from one of them, so that a constant column less its mean is just 0."""
    row = x[jnp.argmax(normalized_weights)]
    return row + jnp.sum(normalized_weights[:, None] * (x - row[None]), 0)


def working_type(**arrays: Any) -> np.dtype:
    """Float64 if any of them needs it, with or without `jax_enable_x64`, and otherwise float32."""
    if not any(x.dtype == np.float64 or has_large_integers(x) for x in arrays.values()):
        return np.dtype(np.float32)
    if float64.is_enabled() or float64.is_available():
        return np.dtype(np.float64)
    for name, array in arrays.items():
        check_resolution(name, array, "this device has no float64")
    return np.dtype(np.float32)


def fits_float32(array: Any) -> bool:
    """Whether rounding to float32 changes nothing, as far as can be known."""
    with np.errstate(over="ignore"):
        return is_traced(array) or bool(np.all(np.asarray(array, np.float32) == np.asarray(array)))


def check_resolution(name: str, array: Any, why: str) -> None:
    """Refuses a column whose values differ only in digits that float32 drops, as times can."""
    if is_traced(array) or array.dtype == np.float32 or array.size < 2:
        return
    columns = np.asarray(array, np.float64).reshape(len(array), -1)
    with np.errstate(over="ignore"):
        errors, ranges = (
            np.abs(columns - columns.astype(np.float32)).max(0),
            np.ptp(columns, axis=0),
        )
    for index in np.flatnonzero((ranges > 0) & (errors > MAX_ROUNDING * ranges))[:1]:
        where = f"Column {index} of {name}" if array.ndim == 2 else name
        raise ValueError(
            f"{where} varies too little beside its size for float32 to hold, and {why}. Subtract "
            f"its mean before the fit, or {intake.USE_FLOAT64}."
        )


def compute(function: Callable[..., _Result], dtype: np.dtype, /, **arguments: Any) -> _Result:
    """Returns `function(dtype=dtype, **arguments)`, compiled once, in full precision."""
    call = float64.call if dtype == np.float64 else staging.call
    with full_precision(), placement.solving():
        return call(function, dtype=staging.Static(dtype), **arguments)


def search(function: Callable[..., _Result], dtype: np.dtype, /, **arguments: Any) -> _Result:
    """`compute`, for a tree search."""
    with placement.solving(is_search=True):
        return compute(function, dtype, **arguments)


def fitting_type(data_type: np.dtype, num_entries: int) -> np.dtype:
    """Float64, unless a float32 problem is large or the device has none."""
    is_affordable = num_entries <= MAX_FLOAT64_ENTRIES and float64.is_available()
    return np.dtype(np.float64) if is_affordable else data_type


def fit(
    function: Callable[..., _Result], data_type: np.dtype, num_entries: int, /, **arguments: Any
) -> _Result:
    """`compute`, in float64 unless the problem is large. The results have `data_type`.

    `function` also gets `is_rounded`: whether its results will be rounded to float32.
    """
    if fitting_type(data_type, num_entries) == data_type:
        is_rounded = staging.Static(float64.rounds_results(data_type))
        return compute(function, data_type, is_rounded=is_rounded, **arguments)
    result = compute(_rounded, np.dtype(np.float64), function=staging.Static(function), **arguments)
    return jax.tree.map(jnp.asarray, result)


def _rounded(function: Callable[..., _Result], **arguments: Any) -> _Result:
    return float64.narrowed(function(is_rounded=True, **arguments))


def prediction_type(parameters: Any, x: Any) -> np.dtype:
    """That of a fitted model's parameters, if it can tell the rows of `x` apart."""
    dtype = working_type(model=parameters)
    if dtype == np.float32:
        check_resolution("x", x, "the model is float32, as one fitted under jit or vmap is")
    return dtype
