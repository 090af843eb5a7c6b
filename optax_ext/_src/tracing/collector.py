"""Pauses Python's garbage collector during a trace.

A trace makes millions of objects that live until its end. Searching them again and again takes a
third of its time.
"""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
