"""Imports JAX and Polars, once a subcommand needs them."""

import functools
import gc

import optax_ext as ox
from optax_ext._src.cli import signals


@functools.cache
def load_library() -> None:
    # Modules live as long as the process, and searching them for garbage takes half a second.
    gc.disable()
    try:
        ox.io.train  # noqa: B018
    finally:
        gc.freeze()
        gc.enable()
    signals.take_back()
