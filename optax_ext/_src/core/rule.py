"""An online method as four elementwise functions.

`core.dense` runs a rule on every parameter at each step. `sparse.step` runs it on one row's
features alone. That is exact because a rule promises that writing a zero gradient changes no
later reading: whatever happens to an unseen feature is a function of the clock.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import optax
from jax import Array

from optax_ext._src.core.compensated import Sum
from optax_ext._src.core.nodes import pytree_node
from optax_ext._src.core.protocol import Method
from optax_ext._src.core.types import ScalarOrSchedule

Slots = Any  # A NamedTuple of arrays, each shaped like the weight.
_RuleType = TypeVar("_RuleType", bound=type)
# Stand-ins for the arrays in a rule's `layout`.
ARRAY: Any = 0
SUM = Sum(ARRAY, ARRAY)


def elastic_net(weight: Array, l1: Any, l2: Any) -> tuple[Array, Array, Array]:
    """`l1·|w| + l2·w²/2`, as `Rule.penalty` gives it."""
    value = l1 * jnp.abs(weight) + l2 * weight * weight / 2
    return value, l1 * jnp.sign(weight) + l2 * weight, l1 + jnp.zeros_like(weight)


class Clock(NamedTuple):
    """What all coordinates share."""

    # Steps taken, for schedules. As in Optax, it stops at 2³¹ − 1.
    count: Array  # type: ignore[assignment]
    phase: Array  # Steps since the last periodic one. Unlike `count`, it never runs out.
    elapsed: Sum  # Time in the rule's own unit: steps, or shrinkage handed out.

    @classmethod
    def start(cls, dtype: Any, shape: tuple[int, ...] = ()) -> Self:
        return cls(
            jnp.zeros(shape, jnp.int32),
            jnp.zeros(shape, jnp.int32),
            Sum.of(jnp.zeros(shape, dtype)),
        )

    def advanced(self, time: Array | None = None) -> "Clock":
        elapsed = self.elapsed if time is None else self.elapsed.plus(time)
        return Clock(optax.safe_increment(self.count), self.phase, elapsed)

    def step_size(self, learning_rate: ScalarOrSchedule) -> Array:
        """η for the step that is about to be taken."""
        if not callable(learning_rate):
            value = learning_rate
        elif self.count.ndim == 0:
            value = learning_rate(self.count)
        else:  # A schedule takes one count, and gives one rate or one for each model.
            value = jax.vmap(learning_rate)(self.count)
            value = value if value.ndim == 1 else jnp.diagonal(value)
        return jnp.asarray(value, self.elapsed.high.dtype)


class Rule(abc.ABC):
    """One step is `write` on the current clock, then `tick`; `read` gives the weight at any time.

    A subclass is a `rule_class` whose fields are its hyperparameters.
    """

    # An instance of the slots, of which only the tree structure counts.
    layout: ClassVar[Slots]
    # The fields that an intercept sets to zero.
    penalties: ClassVar[tuple[str, ...]] = ()
    # False where the slots hold nothing but the weight, so a dense state need not store them.
    has_memory: ClassVar[bool] = True

    @abc.abstractmethod
    def init(self, weight: Array) -> Slots:
        """The slots of a coordinate that starts at `weight`, with no time elapsed."""

    @abc.abstractmethod
    def write(self, slots: Slots, weight: Array, grad: Array, clock: Clock) -> Slots:
        """Takes in the gradient found at `weight`."""

    def tick(self, clock: Clock) -> Clock:
        return clock.advanced()

    @abc.abstractmethod
    def read(self, slots: Slots, clock: Clock) -> Array:
        """The weight, caught up on every step since it was last written."""

    def penalty(self, weight: Array) -> tuple[Array, Array, Array]:
        """What repeated steps on one objective add to it: `(value, slope, L1 strength at 0)`."""
        zeros = jnp.zeros_like(weight)
        return zeros, zeros, zeros

    def warm(self) -> Self:
        """The variant that reads back exactly the weight given to `init`."""
        return self

    def unpenalised(self) -> Self:
        """The variant for an intercept. It runs on the penalised rule's clock."""
        return self.replace(
            **{name: jnp.zeros_like(getattr(self, name)) for name in self.penalties}
        )

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def settings(self) -> dict[str, Any]:
        """The numeric hyperparameters by name."""
        return {path[0].name: value for path, value in jax.tree.leaves_with_path(self)}


@dataclass_transform(frozen_default=True)
def rule_class(cls: _RuleType) -> _RuleType:
    """Makes a rule a pytree of its hyperparameters, so that new values compile nothing."""
    dataclasses.dataclass(frozen=True, eq=False)(cls)
    return pytree_node(cls)


class RuleTransformation(Method):
    """A transformation that carries its rule, for `linear_learner`. `optax.chain` drops it."""

    rule: Rule | None = None


def carrying(
    rule: Rule, init: Callable[..., Any], update: Callable[..., Any]
) -> RuleTransformation:
    transformation = RuleTransformation(init, update)
    transformation.rule = rule
    return transformation
