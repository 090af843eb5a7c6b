"""`callback=` and `progress=`: a loop that reports to Python between its steps."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ext._src.compat import equinox
from optax_ext._src.core import checks
from optax_ext._src.drivers.progress import NO_BAR, Bars, import_tqdm
from optax_ext._src.tracing import callbacks, float64, interrupts, precision, segments, staging
from optax_ext._src.types import PyTree

Callback = Callable[[int, float, float, PyTree], Any]
FROM_CALLBACK = "The callback raised this, which ended the run."
_Run = TypeVar("_Run")


class Snapshot(NamedTuple):
    """What a callback is called with."""

    step: Any
    value: Any
    residual: Any
    params: PyTree


class _Message(NamedTuple):
    """Under `vmap`, each array has the batch's dimensions first."""

    snapshot: Snapshot
    was_running: Any  # False for a member that only waits for the rest of its batch.
    has_stepped: Any
    is_running: Any
    max_steps: Any
    bar: Any


class _Reply(NamedTuple):
    is_stopped: Any
    stride: Any  # The steps until the next message.
    bar: Any  # Its number. One compiled program may be running on several threads.


class Monitor(NamedTuple):
    """A user's `callback` and `progress`, as an argument of staged code."""

    token: Any  # Supplies the number by which compiled code reaches them.
    has_callback: Any

    @classmethod
    def of(cls, callback: Callback | None, progress: bool, sign: int = 1) -> "Monitor | None":
        """Returns None if neither is asked for. They see the driver's value times `sign`."""
        if not isinstance(progress, bool | np.bool_):
            raise TypeError(f"progress must be True or False, got {progress!r}.")
        if callback is not None:
            signature = "(step, value, residual, params)"
            checks.function("callback", callback, signature)
            checks.check_arity("callback", callback, 4, f"It is called as callback{signature}.")
            callback = _in_current_settings(callback)
        elif not progress:
            return None
        register = functools.partial(_register, callback, import_tqdm() if progress else None, sign)
        return cls(staging.Supplier(register), staging.Static(callback is not None))

    def while_loop(
        self,
        is_running: Callable[[_Run], Array],
        step: Callable[[_Run], _Run],
        first: _Run,
        snapshot: Callable[[_Run], Snapshot],
        max_steps: Any,
    ) -> tuple[_Run, Array]:
        """Returns the end of the loop, and whether the callback asked for it.

        The steps between two messages are a loop of their own, as fast as one without a monitor.
        """
        token = self.token()

        def goes_on(carry: tuple[_Run, _Reply]) -> Array:
            return is_running(carry[0]) & ~carry[1].is_stopped

        def advance(carry: tuple[_Run, _Reply]) -> tuple[_Run, _Reply]:
            run, reply = carry
            was_running, start = goes_on(carry), snapshot(run).step

            def is_within_stride(run: _Run) -> Array:
                return was_running & is_running(run) & (snapshot(run).step - start < reply.stride)

            run = interrupts.while_loop(is_within_stride, step, run)
            seen = snapshot(run) if self.has_callback else snapshot(run)._replace(params=None)
            message = _Message(
                seen, was_running, seen.step > start, is_running(run), max_steps, reply.bar
            )
            # JAX refuses an `io_callback` in a batched loop. This one stays, as its result is used.
            return run, segments.on_host(callbacks.dispatch, reply, token, message)

        start = _Reply(jnp.array(False), jnp.int32(1), jnp.int32(NO_BAR))
        run, reply = interrupts.while_loop(goes_on, advance, (first, start))
        return run, reply.is_stopped


def _in_current_settings(callback: Callback) -> Callback:
    """It is called from inside a solve, which changes these settings."""
    x64, products = float64.is_enabled(), precision.current()

    def call(*snapshot: Any) -> Any:
        with jax.enable_x64(x64), jax.default_matmul_precision(products):
            return callback(*snapshot)

    return call


def _register(callback: Callback | None, tqdm: Any, sign: int) -> Array:
    """Returns a token, which reaches a new `_Listener` for as long as a program can pass it."""
    calls = callbacks.calls_under_way()
    bars = None if tqdm is None else Bars(tqdm, is_one_of_many=len(calls) > 1)
    registered: Any = callbacks.Registered(_Listener(callback, bars, calls, sign))
    for call in calls:  # Each holds it until its end.
        call.at_end.append(lambda: registered.callback.close())
    token = jax.device_put(registered.token)
    if isinstance(token, jax.core.Tracer):  # The user's compiled program holds this function.
        return jax.pure_callback(lambda: registered.token, jax.ShapeDtypeStruct((), np.int32))
    # Under `grad`, a backward pass may hold the token after the call has ended.
    weakref.finalize(token, lambda registered: None, registered)
    return token


class _Listener:
    """The host's side of a monitor."""

    def __init__(
        self,
        callback: Callback | None,
        bars: Bars | None,
        calls: tuple[callbacks.Call, ...],
        sign: int,
    ) -> None:
        self._callback = callback
        self._bars = bars
        self._calls = calls
        self._sign = sign

    def close(self) -> None:
        if self._bars is not None:
            self._bars.close()

    def __call__(self, message: _Message) -> _Reply:
        shape = np.shape(message.was_running)
        waiting = [call for call in self._calls if not call.has_ended]
        reply = _Reply(True, 1, NO_BAR)
        if not any(call.error is not None for call in waiting):
            try:
                reply = self._reply(jax.tree.map(np.asarray, message))
            except BaseException as error:
                self.close()
                if not waiting:
                    raise
                waiting[-1].error = error  # JAX would turn it into text.
        dtypes = _Reply(bool, np.int32, np.int32)
        return jax.tree.map(lambda x, dtype: np.full(shape, x, dtype), reply, dtypes)

    def _reply(self, message: _Message) -> _Reply:
        snapshot = message.snapshot._replace(value=np.asarray(self._sign * message.snapshot.value))
        is_stopped = np.zeros_like(message.was_running)
        if self._callback is not None:
            for index in map(tuple, np.argwhere(message.has_stepped)):
                is_stopped[index] = _asks_to_stop(self._callback, snapshot, index)
        if self._bars is None:
            return _Reply(is_stopped, 1, NO_BAR)
        # Of a batch, the bar shows the running member that is furthest from a solution.
        worst = np.argmax(np.where(message.was_running, snapshot.residual, -np.inf))
        number, stride = self._bars.show(
            int(message.bar.max()),
            *(part.flat[worst].item() for part in (*snapshot[:3], message.max_steps)),
        )
        if not np.any(message.was_running & message.is_running & ~is_stopped):
            self._bars.finish(number)
        return _Reply(is_stopped, stride if self._callback is None else 1, number)


def _asks_to_stop(callback: Callback, snapshot: Snapshot, index: tuple[Any, ...]) -> bool:
    # Copies, since the loop reuses its buffers.
    step, value, residual, params = jax.tree.map(lambda x: np.array(x[index]), snapshot)
    try:
        answer = callback(
            step.item(), value.item(), residual.item(), equinox.unwrap_callables(params)
        )
    except StopIteration:
        return True
    except Exception as error:
        error.add_note(FROM_CALLBACK)
        raise
    # Only a boolean counts, so that `lambda *seen: file.write(...)` does not end the run.
    is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
    return is_boolean and bool(answer)
