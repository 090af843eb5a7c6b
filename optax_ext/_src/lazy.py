"""Re-exports that load on first use (PEP 562), so that `--help` does not wait for JAX."""

import importlib
import sys
from collections.abc import Callable
from typing import Any


def exports(
    public: str, homes: dict[str, list[str]], submodules: tuple[str, ...] = ()
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Returns `__getattr__` and `__dir__` for `public`, given each private module's names."""
    home_of = {name: home for home, names in homes.items() for name in names}

    def load(name: str) -> Any:
        if name in submodules:
            return importlib.import_module(f"{public}.{name}")
        if name not in home_of:
            raise AttributeError(f"module {public!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"optax_ext._src.{home_of[name]}"), name)
        setattr(sys.modules[public], name, value)
        return value

    return load, lambda: sorted([*home_of, *submodules])
