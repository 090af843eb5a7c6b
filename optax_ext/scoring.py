"""Scores rows with an exported model. It imports neither JAX nor Polars."""

import lazy_loader as _lazy_loader

import optax_ext as _package

# As in `io.py`, each name in `scoring.pyi` loads on first use.
_load, __dir__, __all__ = _lazy_loader.attach_stub(_package.__name__, __file__)


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = _load(name)
    vars(_package).pop(name, None)
    return globals()[name]
