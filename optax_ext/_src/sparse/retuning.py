"""Changes a trained learner's hyperparameters."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_ext._src.rules.rule import Rule
from optax_ext._src.sparse import loop
from optax_ext._src.sparse.factory import linear_learner
from optax_ext._src.sparse.learner import LinearLearner
from optax_ext._src.sparse.state import LearnerState, join, pack_slots, split, unpack_slots


def retune(
    learner: LinearLearner, state: Any, optimizer: optax.GradientTransformation
) -> tuple[LinearLearner, Any]:
    """Returns the learner and its state for `optimizer`: the same method, with other settings."""
    old = learner._rule
    new = linear_learner(optimizer, 1, num_models=learner.num_models, dtype=learner.dtype)._rule
    for name, reason in old._fixed_settings.items():
        if jnp.any(getattr(old, name) != getattr(new, name)):
            raise ValueError(
                f"The {name} of a trained {type(old).__name__.lower()} model cannot change: "
                f"{reason}. Leave it out, or train anew."
            )
    weights, statistics = split(state)
    weights = _convert(old, new, weights)
    if not all(jnp.isfinite(slots).all() for slots in jax.tree.leaves(weights[:2])):
        raise ValueError(f"The new settings make the model's state overflow in {learner.dtype}.")
    return dataclasses.replace(learner, _rule=new), join(weights, statistics)


@loop.compiled
def _convert(old: Rule, new: Rule, state: LearnerState) -> LearnerState:
    table = pack_slots(old._slots_for(new, unpack_slots(old, state.table, 1), state.clock), 1)
    # A feature that no row has touched stays so, and out of the saved model.
    unseen = pack_slots(old.init(jnp.zeros_like(state.clock.time)), 0)
    is_seen = (state.table != unseen).any(axis=1, keepdims=True)
    state = state._replace(table=jnp.where(is_seen, table, state.table))
    if state.intercept is None:
        return state
    slots = unpack_slots(old, state.intercept, 0)
    slots = old._for_intercept()._slots_for(new._for_intercept(), slots, state.clock)
    return state._replace(intercept=pack_slots(slots, 0))
