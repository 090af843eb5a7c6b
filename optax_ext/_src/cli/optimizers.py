"""From flags to an optimizer, or to a sweep of them."""

import enum
import inspect
import itertools
import math
from typing import Any

import optax_ext as ox

_MAX_SWEEP_SETTINGS = 1024
_DEFAULTS = {"learning_rate": 0.1, "l1": 0.0}
_FTRL_TEXT_DEFAULTS = _DEFAULTS | {"learning_rate": 0.2}  # As in `ox.io.train`.
_HYPERPARAMETERS = ("learning_rate", "beta", "l1", "l2", "threshold", "every", "rho")

Method = enum.StrEnum(
    "Method", ["ftrl", "rda", "fobos", "truncated_gradient", "simple_truncation", "adagrad", "sgd"]
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_numbers(flags: dict[str, Any]) -> dict[str, list[float]]:
    """Returns the numbers in each hyperparameter's flag that was given."""
    found: dict[str, list[float]] = {}
    for name in _HYPERPARAMETERS:
        number, what = (int, "an integer") if name == "every" else (float, "a number")
        try:
            if (text := flags.get(name)) is not None:
                found[name] = [number(part) for part in text.split(",")]
        except ValueError:
            raise ValueError(
                f"{flag(name)} takes {what}, or several with commas between, got {text!r}."
            ) from None
    return found


def sweep_grid(given: dict[str, list[float]]) -> list[dict[str, float]]:
    """Returns every combination of the flags that hold lists, which is empty if none does."""
    lists = {name: values for name, values in given.items() if len(values) > 1}
    if (count := math.prod(map(len, lists.values()))) > _MAX_SWEEP_SETTINGS:
        raise ValueError(
            f"The sweep has {count:,} settings, above the limit of {_MAX_SWEEP_SETTINGS:,}."
        )
    grid = itertools.product(*lists.values()) if lists else ()
    return [dict(zip(lists, values, strict=True)) for values in grid]


def build(
    method: str, given: dict[str, list[float]], grid: list[dict[str, float]], has_text: bool
) -> Any:
    """Returns the optimizer. A flag that it would not use is an error, and is never ignored."""
    factory = getattr(ox, method)
    parameters = inspect.signature(factory).parameters
    defaults = _FTRL_TEXT_DEFAULTS if has_text and method == "ftrl" else _DEFAULTS
    settings: dict[str, Any] = {
        name: value for name, value in defaults.items() if name in parameters
    }
    for name, values in given.items():
        if name not in parameters:
            taken = ", ".join(flag(name) for name in _HYPERPARAMETERS if name in parameters)
            raise ValueError(f"--optimizer {method} has no {flag(name)}. It takes {taken}.")
        settings[name] = values[0] if len(values) == 1 else [point[name] for point in grid]
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in settings:
            raise ValueError(f"--optimizer {method} needs {flag(name)}.")
    return factory(**settings)
