"""Losses of a margin and a label."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclasses.dataclass(frozen=True)
class Loss:
    """Two losses from one `given` are equal, so that they compile once."""

    # d loss / d margin, for the loop.
    derivative: Callable[[Array, Array], Array] = dataclasses.field(compare=False)
    # For summaries, on the host.
    value: Callable[[np.ndarray, np.ndarray], np.ndarray] = dataclasses.field(compare=False)
    # An upper bound on the second derivative near the margin, for a damped step.
    curvature: Callable[[Array, Array], Array] = dataclasses.field(compare=False)
    accepts: Callable[[Any], Any] = lambda y: y == y  # Which finite labels it takes.
    labels: str = "any number"  # The same in words.
    binary: bool = False
    given: Any = None  # The argument of `resolve`.

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets a learner be pickled, as process pools do, although lambdas cannot be."""
        return resolve, (self.given,)


def _sign(label: Any) -> Any:
    """Returns the nearer class, as −1 or +1."""
    return (label > 0.5).astype(label.dtype) * 2 - 1


def positive_rate(label: Any) -> Any:
    """Returns a binary label as a number from 0 to 1."""
    return label.clip(0)


def _other_rate(label: Any) -> Any:
    """Returns the rate of the farther class, which is exactly 0 for a label that is a class."""
    return abs((label > 0.5).astype(label.dtype) - positive_rate(label))


def _other_probability(margin: Array, label: Array) -> Array:
    return jax.nn.sigmoid(-_sign(label) * margin)


def _logistic_derivative(margin: Array, label: Array) -> Array:
    # Not sigmoid(m) − y, which cancels to 0 on a confident positive.
    return -_sign(label) * (_other_probability(margin, label) - _other_rate(label))


def _logistic_value(margin: np.ndarray, label: np.ndarray) -> np.ndarray:
    signed, rate = _sign(label) * margin, _other_rate(label)
    softplus = np.log1p(np.exp(-np.abs(signed))) + np.maximum(-signed, 0)  # `logaddexp` is slow.
    return softplus + rate * np.where(rate > 0, signed, 0)


def _hinge_derivative(margin: Array, label: Array) -> Array:
    return jnp.where(_sign(label) * margin < 1, -_sign(label), 0)


# With at least |derivative| as a binary loss's curvature, no batch moves a margin by more than 1.
_LOSSES = {
    "logistic": Loss(
        _logistic_derivative,
        _logistic_value,
        lambda m, y: jnp.maximum(_other_probability(m, y), _other_rate(y)),
        lambda y: (y == -1) | ((y >= 0) & (y <= 1)),
        "0 and 1, -1 and +1, or rates from 0 to 1",
        binary=True,
    ),
    "hinge": Loss(
        _hinge_derivative,
        lambda m, y: np.maximum(0, 1 - _sign(y) * m),
        lambda m, y: jnp.abs(_hinge_derivative(m, y)),
        lambda y: (y == 0) | (abs(y) == 1),
        "0 and 1, or -1 and +1",
        binary=True,
    ),
    "squared": Loss(
        lambda m, y: m - y, lambda m, y: (m - y) ** 2 / 2, lambda m, y: jnp.ones_like(m)
    ),
    "poisson": Loss(
        lambda m, y: jnp.exp(m) - y,
        lambda m, y: np.exp(m) - y * m,
        lambda m, y: jnp.maximum(jnp.exp(m), y),  # The largest on the way to the minimum.
        lambda y: y >= 0,
        "counts of at least 0",
    ),
}


def _from_function(loss: Callable[[Array, Array], Array]) -> Loss:
    def derivative(margin: Array, label: Array) -> Array:
        return jnp.vectorize(jax.grad(loss))(*jnp.broadcast_arrays(margin, label))

    def value(margin: np.ndarray, label: np.ndarray) -> np.ndarray:
        return np.asarray(jnp.vectorize(loss)(*np.broadcast_arrays(margin, label)))

    def curvature(margin: Array, label: Array) -> Array:
        """Returns the second derivative or, as at a kink, the first's magnitude if it is larger."""
        first, second = jax.jvp(lambda m: derivative(m, label), [margin], [jnp.ones_like(margin)])
        return jnp.fmax(jnp.abs(first), jnp.abs(second))

    return Loss(derivative, value, curvature, given=loss)


def resolve(loss: str | Callable[[Array, Array], Array]) -> Loss:
    if callable(loss):
        return _from_function(loss)
    if not isinstance(loss, str) or loss not in _LOSSES:
        raise ValueError(
            f"loss must be one of {', '.join(sorted(_LOSSES))} or a function (margin, label), "
            f"got {loss!r}."
        )
    return dataclasses.replace(_LOSSES[loss], given=str(loss))
