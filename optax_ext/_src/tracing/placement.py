"""Runs what is sequential by nature on the CPU, on a host whose default device is an accelerator.

An accelerator takes microseconds to launch each operation, and a step of such work has hundreds.
Nothing is moved under a trace, or where the user has set a device or a mesh, or placed an array.
"""

import contextlib
import contextvars
import math
from collections.abc import Iterator
from typing import Any

import jax

from optax_ext._src.compat import platforms
from optax_ext._src.tracing import capture, jaxprs

# A solve is small if no array in it has more entries. Our own, and not tuned on an accelerator:
# bench/accelerator.py shows the crossover.
MAX_SMALL_ENTRIES = 2**16
_max_entries = contextvars.ContextVar[float]("max_entries", default=0)


class Stays(BaseException):
    """Ends an attempt on the CPU. It is no `Exception`, so that no handler on the way takes it."""


def host_device() -> Any:
    """Returns the CPU, or None if `JAX_PLATFORMS` leaves it out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def is_placed(tree: Any) -> bool:
    leaves = jax.tree.leaves(tree)
    return any(isinstance(x, jax.core.Tracer) or getattr(x, "committed", False) for x in leaves)


def _may_move(tree: Any) -> bool:
    if platforms.is_cpu() or platforms.default_device() is not None:
        return False
    is_free = capture.is_eager() and jax.sharding.get_abstract_mesh().empty and not is_placed(tree)
    return is_free and host_device() is not None


def on_host(*arrays: Any) -> contextlib.AbstractContextManager[Any]:
    """Makes the CPU the default device for work on these arrays, if that may move."""
    return jax.default_device(host_device()) if _may_move(arrays) else contextlib.nullcontext()


@contextlib.contextmanager
def solving(is_search: bool = False) -> Iterator[None]:
    """Lets `staging.call` move a solve that is small, or a tree search of any size."""
    token = _max_entries.set(max(_max_entries.get(), math.inf if is_search else MAX_SMALL_ENTRIES))
    try:
        yield
    finally:
        _max_entries.reset(token)


def is_worth_trying(arguments: Any) -> bool:
    return _max_entries.get() > 0 and _may_move(arguments)


def check(jitted: Any, inputs: tuple[Any, ...]) -> None:
    """Raises `Stays` unless the program suits the CPU. `inputs` hold what it closed over, too."""
    limit = _max_entries.get()
    if is_placed(inputs) or any(getattr(x, "size", 1) > limit for x in jax.tree.leaves(inputs)):
        raise Stays
    if not hasattr(jitted, "largest"):
        jitted.largest = jaxprs.max_entries(jitted.trace(*inputs).jaxpr.jaxpr)
    if jitted.largest > limit:
        raise Stays
