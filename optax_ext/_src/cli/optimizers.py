"""From flags to an optimizer."""

import enum
import inspect
from typing import Any

import optax_ext as ox


class Method(enum.StrEnum):
    FTRL = "ftrl"
    RDA = "rda"
    FOBOS = "fobos"
    TRUNCATED_GRADIENT = "truncated_gradient"
    SIMPLE_TRUNCATION = "simple_truncation"
    ADAGRAD = "adagrad"
    SGD = "sgd"


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def build(method: Method, **flags: float | None) -> Any:
    """A flag that the method would not use is an error, since ignoring it would mislead."""
    factory = getattr(ox, method)
    parameters = inspect.signature(factory).parameters
    settings = {name: value for name, value in flags.items() if value is not None}
    for name in settings:
        if name not in parameters:
            taken = ", ".join(_flag(name) for name in flags if name in parameters)
            raise ValueError(f"--optimizer {method} has no {_flag(name)}. It takes {taken}.")
    if "l1" in parameters:
        settings.setdefault("l1", 0.0)
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in settings:
            raise ValueError(f"--optimizer {method} needs {_flag(name)}.")
    return factory(**settings)
