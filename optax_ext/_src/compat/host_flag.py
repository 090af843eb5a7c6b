"""A flag that Python can raise while compiled code on a CPU is reading it.

JAX cannot cancel a computation, and a callback that asks the host costs as much as hundreds of
small steps. But on a CPU an aligned NumPy argument is read in place, and a loop does not copy what
it only reads. Neither is promised. If either ends, a run no longer sees the flag and goes on to its
normal end. `tests/compat/test_host_flag.py` then fails.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._src.compat import xla_cpu

# XLA runs a program of under 1,000 operations on the caller's thread, where Python would handle no
# signal until it ends, and it counts a loop's body once. `first_position` adds this many.
_SIZE = 1024


def new() -> np.ndarray:
    flag = xla_cpu.aligned_empty((_SIZE,), np.uint8)
    flag.fill(0)
    return flag


def has_flag_type(aval: Any) -> bool:
    return (aval.shape, aval.dtype) == ((_SIZE,), np.uint8)


def set_raised(flag: np.ndarray) -> None:
    flag.fill(1)


def first_position(flag: Array) -> Array:
    """Returns a uint32 from which a loop counts its positions."""
    return jnp.sum(flag, dtype=jnp.uint32)


def is_raised(flag: Array, position: Array) -> Array:
    """A loop passes a new position each time, or the compiler would move the read out of it."""
    index = position % np.uint32(_SIZE)
    return lax.dynamic_index_in_dim(flag, index, keepdims=False) != 0
