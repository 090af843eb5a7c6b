"""The one place where a user's NumPy arrays and integers become inputs of compiled code."""

from typing import Any

import jax
import numpy as np

from optax_ext._src.compat import xla_cpu

_MIN_ALIGNED_SIZE = 2**14  # Aligning a smaller array costs more than its second copy.
USE_FLOAT64 = 'call jax.config.update("jax_enable_x64", True)'
_ON_HOST = (np.ndarray, np.generic, int)


def take_leaf(name: str, leaf: Any) -> Any:
    """Returns a private copy of a NumPy array, in the dtype that JAX computes in.

    JAX reads a NumPy buffer in place, and may do so after the call has returned. It also wraps
    integers that its dtype cannot hold, so those are refused.
    """
    if not isinstance(leaf, _ON_HOST):
        return leaf
    check_unmasked(name, leaf)
    dtype = jax.dtypes.canonicalize_dtype(int if type(leaf) is int else np.asarray(leaf).dtype)
    if dtype.kind in "iu" and getattr(leaf, "dtype", None) != dtype and np.size(leaf):
        limits, array = np.iinfo(dtype), np.asarray(leaf)
        for extreme in (int(array.max()), int(array.min())):
            if not limits.min <= extreme <= limits.max:
                wider = f", or {USE_FLOAT64}" if dtype.itemsize < 8 else ""
                raise ValueError(
                    f"{name} holds {extreme:,}, which does not fit in {dtype}. Subtract an offset, "
                    f"or cast it to float{wider}."
                )
    if isinstance(leaf, int):
        return leaf  # It keeps its weak type.
    with np.errstate(over="ignore"):  # An infinity is reported by the status.
        if np.size(leaf) < _MIN_ALIGNED_SIZE:
            return np.array(leaf, dtype)
        copy = xla_cpu.aligned_empty(np.shape(leaf), dtype)  # JAX would copy any other again.
        copy[...] = leaf
        return copy


def take(name: str, tree: Any) -> Any:
    """`take_leaf` for each leaf of a pytree."""
    if not any(isinstance(leaf, _ON_HOST) for leaf in jax.tree.leaves(tree)):
        return tree
    return jax.tree.map_with_path(
        lambda path, leaf: take_leaf(name + jax.tree_util.keystr(path), leaf), tree
    )


def snapshot(leaf: Any) -> Any:
    """A copy of an array on the host, with all its digits, for a method that keeps it."""
    check_unmasked("An array", leaf)
    on_host = hasattr(type(leaf), "__array__") and not isinstance(leaf, jax.Array)
    return np.array(leaf) if on_host else leaf


def check_unmasked(name: str, value: Any) -> None:
    """`np.asarray` would drop a mask, and so use the entries that it hides."""
    if np.ma.is_masked(value):
        raise TypeError(
            f"{name} has masked entries, which would be used as they are. Drop them, or fill them "
            "in and give them a weight of 0."
        )
