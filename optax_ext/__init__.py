"""The classical optimisation toolbox for JAX, as Optax gradient transformations."""

import lazy_loader as _lazy_loader

__version__ = "0.3.0"

# Each name in `__init__.pyi` loads on first use, so that `--help` does not wait for JAX.
__getattr__, __dir__, _names = _lazy_loader.attach_stub(__name__, __file__)
# A star import leaves out the submodules, one of which would hide the standard library's `io`.
__all__ = [name for name in _names if name not in ("estimators", "io", "models", "scoring")]
