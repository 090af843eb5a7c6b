"""Compiles a long function of the user's once, however many places of a solver evaluate it.

XLA would inline it at each. An outlined function keeps the loop around it from being one kernel,
which adds some microseconds to a step. So it is for a solve outside `jit`, whose call costs more.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax

from optax_ext._src.compat import xla_cpu
from optax_ext._src.tracing import jaxprs

# Our own: about the length at which `bfgs` breaks even, on the 40 points of bench/first_call.py.
MIN_OPERATIONS = 256
_is_allowed = contextvars.ContextVar("outlining", default=False)


@contextlib.contextmanager
def allowed(is_allowed: bool) -> Iterator[None]:
    token = _is_allowed.set(is_allowed)
    try:
        yield
    finally:
        _is_allowed.reset(token)


def pays(jaxpr: Any, num_operations: int) -> bool:
    """With large arrays it does not: a gradient would store each intermediate, and fuse none."""
    return (
        _is_allowed.get()
        and num_operations >= MIN_OPERATIONS
        and xla_cpu.can_outline()
        and not jaxpr.effects
        and jax.sharding.get_abstract_mesh().empty
        and jaxprs.max_entries(jaxpr) <= xla_cpu.MAX_TINY_ENTRIES
    )
