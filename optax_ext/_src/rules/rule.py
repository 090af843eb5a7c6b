"""An online method as four elementwise functions.

`rules.dense` runs a rule on every parameter at each step. `sparse.step` runs it on one row's
features alone, and `sparse.embedding.step` on the rows of a table that a batch names. That is exact
because a rule promises that writing a zero gradient changes no later reading: whatever happens to
an unseen feature is a function of the clock.
"""

import abc
import copy
import dataclasses
import enum
import functools
import inspect
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

import jax
import jax.numpy as jnp
import optax
from jax import Array

from optax_ext._src.compat.pytree_nodes import marked_static, pytree_node
from optax_ext._src.core.kahan import KahanSum
from optax_ext._src.core.protocol import Method
from optax_ext._src.types import ScalarOrSchedule

Slots = Any  # A pytree of arrays, each shaped like the weight.


class Kept(enum.Enum):
    """How an embedding table stores a slot."""

    PER_ENTRY = enum.auto()
    PER_ROW = enum.auto()  # It is the same throughout a row.
    NEVER = enum.auto()  # A rounding error that the dense method drops too. It is read as 0.


UNCOMPENSATED: Any = KahanSum._make([Kept.PER_ENTRY, Kept.NEVER])


def elastic_net(weight: Array, l1: Any, l2: Any) -> tuple[Array, Array, Array]:
    """Returns `l1·|w| + l2·w²/2`, as `Rule._known_penalty` gives it."""
    value = l1 * jnp.abs(weight) + l2 * weight * weight / 2
    return value, l1 * jnp.sign(weight) + l2 * weight, l1 + jnp.zeros_like(weight)


class Clock(NamedTuple):
    """What all the weights of a `Rule` share. Only `steps`, `time` and `step_size` are public."""

    # Steps taken, for schedules. As in Optax, it stops at 2³¹ − 1.
    count: Array  # type: ignore[assignment]
    phase: Array  # Steps since the last periodic one. Unlike `count`, it never runs out.
    elapsed: KahanSum  # Time in the rule's own unit: steps, or cumulative shrinkage.

    @classmethod
    def _start(cls, dtype: Any, shape: tuple[int, ...] = ()) -> Self:
        return cls(
            jnp.zeros(shape, jnp.int32),
            jnp.zeros(shape, jnp.int32),
            KahanSum.of(jnp.zeros(shape, dtype)),
        )

    @property
    def steps(self) -> Array:
        """How many have been taken, as a float. It stops at 2³¹ − 1."""
        return self.count.astype(self.time.dtype)

    @property
    def time(self) -> Array:
        """The total of `Rule.tick` over those steps, summed with compensation."""
        return self.elapsed.high

    def _advance(self, time: Array | None) -> "Clock":
        elapsed = self.elapsed if time is None else self.elapsed.add(time)
        return Clock(optax.safe_increment(self.count), self.phase, elapsed)

    def step_size(self, learning_rate: ScalarOrSchedule) -> Array:
        """A number, or a schedule's value, for the step that is about to be taken."""
        if not callable(learning_rate):
            value = learning_rate
        elif self.count.ndim == 0:
            value = learning_rate(self.count)
        else:  # A schedule takes one count, and gives one rate or one for each model.
            value = jax.vmap(learning_rate)(self.count)
            value = value if value.ndim == 1 else jnp.diagonal(value)
        return jnp.asarray(value, self.time.dtype)


def is_static(field: dataclasses.Field[Any]) -> bool:
    return marked_static(field) or field.type in (bool, str, "bool", "str")


@dataclass_transform(frozen_default=True)
class Rule(abc.ABC):
    """An online method, written once for `from_rule` to run dense and `linear_learner` sparse.

    A subclass annotates its hyperparameters, as a frozen dataclass would, and takes no decorator.
    Its methods work entry by entry, on slots: one finite array like the weight, or any pytree of
    such. A step is `write` and then `tick`, and `read` gives the weight at any time.

    `linear_learner` and `embedding_table` write only the weights that a step uses, so for them
    writing a zero gradient must change no later reading. What happens to a feature that is not
    seen belongs in `read`, as a function of the clock.

    Attributes:
        penalties: The names of the fields that are 0 for a learner's intercept. The intercept
            shares the clock, so apply them in `read` or `write`, and not in `tick`.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    penalties: ClassVar[tuple[str, ...]] = ()
    # False where the slots hold nothing but the weight, so a dense state need not store them.
    _has_memory: ClassVar[bool] = True
    _is_adaptive: ClassVar[bool] = False  # Whether `_write_sum` uses its squares.
    _couples_rows: ClassVar[bool] = False  # Whether it works on `weight[i]` as a whole.
    # The settings that a trained state cannot change, each with the reason.
    _fixed_settings: ClassVar[dict[str, str]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        """As a pytree of its hyperparameters, a rule with new values compiles nothing."""
        super().__init_subclass__(**options)
        annotated = inspect.get_annotations(cls)
        inherited = getattr(cls, "__dataclass_fields__", {})
        if "__init__" in vars(cls):
            raise TypeError(f"{cls.__name__} needs no __init__: list its fields, as `l1: float`.")
        if "penalties" in annotated and "ClassVar" not in str(annotated["penalties"]):
            raise TypeError(f"{cls.__name__}.penalties is no field: leave out its annotation.")
        for name in (inherited.keys() & vars(cls).keys()) - annotated.keys() - {"penalties"}:
            raise TypeError(f"{cls.__name__}.{name} needs an annotation to get a new default.")
        dataclasses.dataclass(frozen=True, eq=False)(cls)
        pytree_node(cls, is_static)

    @abc.abstractmethod
    def init(self, weight: Array) -> Slots:
        """The slots that read as `weight` before the first step."""

    @abc.abstractmethod
    def write(self, slots: Slots, weight: Array, grad: Array, clock: Clock) -> Slots:
        """The slots after taking in `grad`, which was found at `weight`."""

    def tick(self, clock: Clock) -> Array | None:
        """How much this step adds to `clock.time`. By default, nothing."""
        return None

    @abc.abstractmethod
    def read(self, slots: Slots, clock: Clock) -> Array:
        """The weight, caught up on every step since the slots were written."""

    def _write_sum(
        self, slots: Slots, weight: Array, grad: Array, squares: Any, clock: Clock
    ) -> Slots:
        """`write`, for the sum of several rows' gradients and the sum of their `squares`."""
        return self.write(slots, weight, grad, clock)

    def _next_clock(self, clock: Clock) -> Clock:
        return clock._advance(self.tick(clock))

    def _known_penalty(self, weight: Array) -> tuple[Array, Array, Array]:
        """Returns the penalty that repeated steps minimise: `(value, gradient, L1 weight at 0)`."""
        zeros = jnp.zeros_like(weight)
        return zeros, zeros, zeros

    def _slots_for(self, retuned: Self, slots: Slots, clock: Clock) -> Slots:
        """Returns the slots from which `retuned`, this rule with other settings, goes on."""
        return slots

    def _warm_variant(self) -> Self:
        """The variant that reads back exactly the weight given to `init`."""
        return self

    def _kept_in_table(self) -> Slots:
        """Returns the slots' tree, with a `Kept` for each array."""
        return jax.tree.map(lambda _: Kept.PER_ENTRY, self._slot_layout)

    def _for_intercept(self) -> Self:
        """Returns the rule without penalties, which runs on the penalised rule's clock."""
        zeros = {name: jnp.zeros_like(getattr(self, name)) for name in self.penalties}
        return self._with_settings(zeros)

    def _with_settings(self, changes: dict[str, Any]) -> Self:
        """Unlike `dataclasses.replace`, it runs no `__post_init__` of the user's."""
        copied = copy.copy(self)
        vars(copied).update(changes)
        return copied

    def _numeric_settings(self) -> dict[str, Any]:
        return {path[0].name: value for path, value in jax.tree.leaves_with_path(self)}

    def _abstract_settings(self) -> Self:
        """With the type of a scalar for each hyperparameter, as `jax.eval_shape` takes it."""

        def scalar(leaf: Any) -> jax.ShapeDtypeStruct:
            is_float = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
            return jax.ShapeDtypeStruct((), jnp.result_type(float) if is_float else jnp.int32)

        return jax.tree.map(scalar, self)

    @functools.cached_property
    def _slot_layout(self) -> Slots:
        """The slots' tree, with 0 for each array."""
        weight = jax.ShapeDtypeStruct((), jnp.result_type(float))
        slots = jax.eval_shape(type(self).init, self._abstract_settings(), weight)
        return jax.tree.map(lambda _: 0, slots)


def with_rule(rule: Rule, transformation: optax.GradientTransformation) -> Method:
    """Returns the transformation with a `rule`, for `linear_learner`. `optax.chain` drops it."""
    method: Any = transformation if isinstance(transformation, Method) else Method(*transformation)
    method.rule = rule
    return method
