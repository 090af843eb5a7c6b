"""NIST's Statistical Reference Datasets for regression, read from their own files."""

import re
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

_FUNCTIONS = {name: getattr(jnp, name) for name in ("exp", "sin", "cos", "arctan", "pi")}


class Certified(NamedTuple):
    model: object  # model(params, x), for a nonlinear set.
    x: np.ndarray  # One column for each predictor; for a linear set, the design matrix.
    y: np.ndarray
    starts: np.ndarray
    params: np.ndarray
    standard_errors: np.ndarray


def _read(path):
    """The header, the rows that start with a parameter's name, the predictors and the response."""
    header, table = re.split(r"\nData: +y\b.*\n", path.read_text())
    rows = re.findall(r"^ *[bB](\d+) +=?((?: +[-+.\dEe]+){2,4}) *$", header, re.MULTILINE)
    observations = np.loadtxt(table.splitlines())
    numbers = np.array([row.split() for _, row in rows], float)
    return (
        header,
        [int(index) for index, _ in rows],
        numbers,
        observations[:, 1:],
        observations[:, 0],
    )


def nonlinear(path):
    """The model is the formula in the file's header, which is close to Python already."""
    header, _, numbers, x, y = _read(path)
    left, right = re.search(r"^ *(y|log\[y\]) += (.*?)\+ +e\b *$", header, re.M | re.S).groups()
    formula = " ".join(right.replace("[", "(").replace("]", ")").split())

    def model(params, x):
        names = {f"b{index + 1}": params[index] for index in range(len(numbers))}
        names |= {"x": x[:, 0], "x1": x[:, 0], "x2": x[:, -1]}
        return eval(formula, {"__builtins__": {}}, _FUNCTIONS | names)

    return Certified(model, x, y if left == "y" else np.log(y), numbers[:, :2].T, *numbers[:, 2:].T)


def linear(path):
    _, powers, numbers, x, y = _read(path)
    design = x ** np.array(powers) if x.shape[1] == 1 else np.insert(x, 0, 1, axis=1)
    return Certified(None, design, y, None, *numbers.T)


def digits(found, certified):
    """Correct digits of the worst entry, up to the 11 that all the sets certify."""
    errors = np.abs(np.asarray(found) - certified) / np.where(certified == 0, 1, np.abs(certified))
    return float(-np.log10(np.clip(np.nan_to_num(errors.max(), nan=1), 1e-11, 1)))
