"""A user's own online method."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_ext._src.core import checks, trees
from optax_ext._src.core.dense import dense
from optax_ext._src.core.rule import Clock, Rule


def from_rule(rule: Rule) -> optax.GradientTransformationExtraArgs:
    """The transformation of a `Rule`, for any pytree and for `linear_learner`.

    Like the L1 methods, it goes last in a chain, and needs `params` in `update`. Its slots decide
    the weights, so a change that you make to the parameters between steps is undone unless `write`
    takes it in.

    Args:
        rule: Its fields hold numbers, which may be traced, or schedules. A whole number becomes a
            float unless its field is annotated `int`. A field of another kind needs
            `dataclasses.field(metadata={"static": True})`.

    Example:
        >>> class SignDescent(ox.Rule):
        ...     rate: float
        ...
        ...     def init(self, weight):
        ...         return weight
        ...
        ...     def write(self, slots, weight, grad, clock):
        ...         return weight - self.rate * jnp.sign(grad)
        ...
        ...     def read(self, slots, clock):
        ...         return slots
        >>> learner = ox.linear_learner(ox.from_rule(SignDescent(0.5)), num_features=3)
        >>> state, _ = learner.learn(learner.init(), ox.SparseRows.from_indices([[0, 2]], y=[1]))
        >>> learner.params(state)[0].tolist()
        [0.5, 0.0, 0.5]
    """
    if not isinstance(rule, Rule):
        raise TypeError(
            f"rule must be an instance of a subclass of ox.Rule, with its settings, got {rule!r}."
        )
    name, fields = type(rule).__name__, dataclasses.fields(rule)
    settings = {
        field.name: _setting(f"{name}.{field.name}", field, getattr(rule, field.name))
        for field in fields
        if not field.metadata.get("static")
    }
    rule = dataclasses.replace(rule, **settings)
    numbers = rule._settings()
    if isinstance(rule.penalties, str) or not set(rule.penalties) <= set(numbers):
        raise ValueError(
            f"{name}.penalties must be a tuple of names from {tuple(numbers)}, and have no "
            f"annotation, got {rule.penalties!r}."
        )
    _check_results(name, rule)
    return dense(name, rule)


def _setting(name: str, field: dataclasses.Field[Any], value: Any) -> Any:
    if value is None or callable(value):
        return value if value is None else checks.rate(value)
    try:
        if field.type in (int, "int"):
            return checks.period(name, value, least=0)
        return checks.number(name, value)
    except TypeError as error:
        error.add_note('Any other field needs dataclasses.field(metadata={"static": True}).')
        raise


def _check_results(name: str, rule: Rule) -> None:
    """Or a loop would fail later, in words that name nothing of the rule."""
    weight = jax.ShapeDtypeStruct((2,), jnp.float32)

    def stepped(rule: Rule, weight: jax.Array) -> dict[str, Any]:
        clock, first = Clock._start(weight.dtype), rule.init(weight)
        slots = rule.write(first, weight, weight, clock)
        if not isinstance(later := rule.tick(clock), Clock):
            raise TypeError(f"{name}.tick must return clock.advanced(time), got {later!r}.")
        needed, given = (trees.shapes(own)[0] for own in (first, slots))
        if given != needed:
            raise TypeError(f"{name}.write must return slots as init does, {needed}, got {given}.")
        if not isinstance(found := rule.read(slots, later), jax.Array):
            raise TypeError(f"{name}.read must return one array, got {type(found).__name__}.")
        return {"init": first, "write": slots, "read": found}

    for method, found in jax.eval_shape(stepped, rule._abstract(), weight).items():
        types = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(found)]
        if set(types) != {(weight.shape, weight.dtype)}:
            shown = ", ".join(f"{dtype} of shape {shape}" for shape, dtype in types) or "no array"
            raise TypeError(
                f"{name}.{method} must return arrays like the weight, as jnp.zeros_like(weight) "
                f"is. For float32 of shape {weight.shape} it gave {shown}. What all the weights "
                "share belongs on the clock."
            )
