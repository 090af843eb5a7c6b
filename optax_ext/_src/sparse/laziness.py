"""Tries a user's rule for the two promises on which the sparse learner rests.

A rule that breaks one would train without an error, into another model than it does dense.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._src.core import checks
from optax_ext._src.core.rule import Clock, Rule, Slots
from optax_ext._src.sparse.loop import compiled

_STEPS, _WEIGHTS = 24, 32


def check(rule: Rule, dtype: np.dtype, models: tuple[int, ...]) -> None:
    random, shape = np.random.default_rng(0), (_WEIGHTS, *(1 for _ in models))
    sizes = 10 ** random.uniform(-2, 1, shape)
    start = (random.normal(size=shape) * sizes * (random.random(shape) < 0.5)).astype(dtype)
    grads = random.normal(0.5, size=(_STEPS, *shape)) * (random.random((_STEPS, *shape)) < 0.3)
    found = _tried(rule, np.broadcast_to(start, (_WEIGHTS, *models)), (grads * sizes).astype(dtype))
    if checks.is_traced(found):
        return
    name, (first, eager, lazy) = type(rule).__name__, map(np.asarray, found)
    if _differ(first, start):
        raise ValueError(
            f"{name} does not start from the weights that it is given: before the first step, "
            "read(init(weight), clock) must be weight."
        )
    if _differ(lazy, eager):
        raise ValueError(
            f"{name} cannot learn sparse rows, because writing a zero gradient changes its later "
            "weights, as momentum or a decay in write does. Make that a function of the clock in "
            "read, or run it on dense rows with ox.stream."
        )


def _differ(found: np.ndarray, expected: np.ndarray) -> bool:
    """Beyond rounding. Steps that overflowed say nothing."""
    usable = np.isfinite(expected)
    expected = np.where(usable, expected, 0)
    allowed = np.finfo(found.dtype).eps ** 0.5 * (np.abs(expected) + np.abs(expected).mean())
    return not np.all((np.abs(found - expected) <= allowed) | ~usable)


@compiled
def _tried(rule: Rule, start: Array, grads: Array) -> tuple[Array, Array, Array]:
    """The first weights, and those after each step: with zeros written, and with them left out."""

    def step(carry: tuple[Slots, Slots, Clock], grad: Array) -> tuple[Any, tuple[Array, Array]]:
        *both, clock = carry
        grad = jnp.broadcast_to(grad, start.shape)
        eager, lazy = (rule.write(own, rule.read(own, clock), grad, clock) for own in both)
        lazy = jax.tree.map(lambda new, old: jnp.where(grad == 0, old, new), lazy, both[1])
        clock = rule.tick(clock)
        return (eager, lazy, clock), (rule.read(eager, clock), rule.read(lazy, clock))

    slots, clock = rule.init(start), Clock._start(start.dtype, start.shape[1:])
    return rule.read(slots, clock), *lax.scan(step, (slots, slots, clock), grads)[1]
