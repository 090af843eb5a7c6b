"""Ctrl-C and `kill` end the command with no traceback, once its temporary files are removed."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any

_ENDING = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextlib.contextmanager
def quiet_endings() -> Iterator[None]:
    received: list[int] = []

    def die() -> None:
        """By the signal itself, so that a shell stops the loop that ran the command."""
        if received:
            signal.signal(received[0], signal.SIG_DFL)
            os.kill(os.getpid(), received[0])

    def unwind(number: int, frame: Any) -> None:
        die()  # A second signal does not wait.
        received.append(number)
        raise KeyboardInterrupt

    def unraisable(error: Any) -> None:
        die()  # The signal came in a garbage collector's callback, which would swallow it.
        earlier_hook(error)

    # A background job inherits an ignored SIGINT, and keeps it.
    handled = [number for number in _ENDING if signal.getsignal(number) is not signal.SIG_IGN]
    earlier = {number: signal.signal(number, unwind) for number in handled}
    earlier_hook, sys.unraisablehook = sys.unraisablehook, unraisable
    try:
        yield
    finally:
        die()  # Whatever an extension module has turned the interrupt into.
        sys.unraisablehook = earlier_hook
        for number, handler in earlier.items():
            signal.signal(number, handler)


def take_back() -> None:
    """Importing Polars installs a handler under which a wait for a pipe outlasts Ctrl-C."""
    signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))
