"""Ends a computation when Ctrl-C ends the call that waits for it.

An eager call on a CPU passes its compiled code a flag, which the long loops test at each iteration.
An interrupt raises the flag, so they all end, and the result is thrown away. Under `jit`, `vmap`
and `grad` there is no flag, and a loop is a plain `lax.while_loop`.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import get_opaque_trace_state

from optax_ext._src.compat import host_flag, platforms

_Carry = TypeVar("_Carry")


class Poll:
    """The flag, as the staged code that is being traced sees it."""

    def __init__(self, flag: Array | None) -> None:
        self.flag = flag
        self.first_position: Any = None if flag is None else host_flag.first_position(flag)
        self.is_used = False


_poll: contextvars.ContextVar[Poll | None] = contextvars.ContextVar("poll", default=None)
# The flag that a user's function was lent, and the trace in which that function runs.
_lent: contextvars.ContextVar[Any] = contextvars.ContextVar("lent", default=(None, None))


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[Any]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def flag_for_call(is_eager: bool) -> Any:
    """Returns the flag to pass to staged code, or None."""
    if not platforms.is_cpu() or not jax.sharding.get_abstract_mesh().empty:
        return None
    if is_eager:
        return host_flag.new()
    flag, trace = _lent.get()
    # JAX may cache a trace of the user's inside that one, which must not close over the flag.
    return flag if flag is not None and trace == get_opaque_trace_state() else None


def polling(flag: Array | None) -> contextlib.AbstractContextManager[Poll]:
    """Makes the loops that are traced inside it test `flag`."""
    return _setting(_poll, Poll(flag))


def current_flag() -> Array | None:
    poll = _poll.get()
    if poll is None or poll.flag is None or not jax.sharding.get_abstract_mesh().empty:
        return None
    poll.is_used = True
    return poll.flag


def lending(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function of `current_flag()` and then the arguments, whose solves test that."""

    @functools.wraps(function, updated=())
    def with_flag(flag: Array | None, *args: Any) -> Any:
        with _setting(_lent, (flag, get_opaque_trace_state())):
            return function(*args)

    return with_flag


def while_loop(
    cond: Callable[[_Carry], Any], body: Callable[[_Carry], _Carry], start: _Carry
) -> _Carry:
    """`lax.while_loop`, which an interrupt ends early.

    A loop around it must end even if this one makes no progress, or be of this kind too. It is not
    for a derivative rule, nor for any other function whose trace JAX keeps.
    """
    flag, poll = current_flag(), _poll.get()
    if flag is None or poll is None:
        return lax.while_loop(cond, body, start)

    def goes_on(counted: tuple[Array, _Carry]) -> Array:
        position, carry = counted
        return cond(carry) & ~host_flag.is_raised(flag, position)

    def step(counted: tuple[Array, _Carry]) -> tuple[Array, _Carry]:
        position, carry = counted
        return position + np.uint32(1), body(carry)

    return lax.while_loop(goes_on, step, (poll.first_position, start))[1]


@contextlib.contextmanager
def cancelling(flag: np.ndarray | None) -> Iterator[None]:
    """Raises `flag` if an exception, such as a signal handler's, ends the wait inside it."""
    try:
        yield
    except BaseException:
        if flag is not None and not _runs_on_several_devices():
            host_flag.set_raised(flag)
        raise


def _runs_on_several_devices() -> bool:
    """They could see the flag at different steps, and one would wait for the others for ever."""
    return any(
        len(array.sharding.device_set) > 1 and not array.is_ready() for array in jax.live_arrays()
    )
