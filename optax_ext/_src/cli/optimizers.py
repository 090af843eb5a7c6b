"""From flags to an optimizer, or to a sweep of them."""

import enum
import inspect
import itertools
import math
from typing import Any

import optax_ext as ox

_MOST_SETTINGS = 1024
_DEFAULTS = {"learning_rate": 0.1, "l1": 0.0}


class Method(enum.StrEnum):
    FTRL = "ftrl"
    RDA = "rda"
    FOBOS = "fobos"
    TRUNCATED_GRADIENT = "truncated_gradient"
    SIMPLE_TRUNCATION = "simple_truncation"
    ADAGRAD = "adagrad"
    SGD = "sgd"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parsed(**flags: str | None) -> dict[str, list[float]]:
    """The numbers in each flag that was given."""
    found: dict[str, list[float]] = {}
    for name, text in flags.items():
        number, what = (int, "a whole number") if name == "every" else (float, "a number")
        try:
            if text is not None:
                found[name] = [number(part) for part in text.split(",")]
        except ValueError:
            raise ValueError(
                f"{flag(name)} takes {what}, or several with commas between, got {text!r}."
            ) from None
    return found


def swept(given: dict[str, list[float]]) -> list[dict[str, float]]:
    """Every combination of the flags that hold lists. Empty if none does."""
    lists = {name: values for name, values in given.items() if len(values) > 1}
    if (count := math.prod(map(len, lists.values()))) > _MOST_SETTINGS:
        raise ValueError(
            f"The sweep has {count:,} settings, above the limit of {_MOST_SETTINGS:,}."
        )
    grid = itertools.product(*lists.values()) if lists else ()
    return [dict(zip(lists, values, strict=True)) for values in grid]


def build(method: str, given: dict[str, list[float]]) -> Any:
    """A flag that the method would not use is an error, since ignoring it would mislead."""
    factory, grid = getattr(ox, method), swept(given)
    parameters = inspect.signature(factory).parameters
    settings: dict[str, Any] = {name: own for name, own in _DEFAULTS.items() if name in parameters}
    for name, values in given.items():
        if name not in parameters:
            known = ("learning_rate", "beta", "l1", "l2", "threshold", "every", "rho")
            taken = ", ".join(flag(name) for name in known if name in parameters)
            raise ValueError(f"--optimizer {method} has no {flag(name)}. It takes {taken}.")
        settings[name] = values[0] if len(values) == 1 else [own[name] for own in grid]
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in settings:
            raise ValueError(f"--optimizer {method} needs {flag(name)}.")
    return factory(**settings)
