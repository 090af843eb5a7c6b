"""Format 1 of a saved model: the tensors and the JSON that docs/saved_models.md describes."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ext._src.core.compensated import Sum
from optax_ext._src.core.rule import Clock
from optax_ext._src.io.features import Features
from optax_ext._src.io.layout import Layout
from optax_ext._src.io.model import OPTIMIZERS, Model
from optax_ext._src.io.schema import Schema
from optax_ext._src.io.sources import Dialect
from optax_ext._src.io.unfinished import Unfinished
from optax_ext._src.sparse.factory import linear_learner
from optax_ext._src.sparse.learner import LinearLearner
from optax_ext._src.sparse.rows import SparseRows
from optax_ext._src.sparse.state import LearnerState

VERSION = 1
Tensors = dict[str, np.ndarray]
_COMPARED_AT_ONCE = 2**20


def check_savable(learner: LinearLearner) -> None:
    rule = learner._rule
    if type(rule) not in OPTIMIZERS:
        reason = f"it cannot hold your rule {type(rule).__name__}"
    elif callable(learner._loss.given) or callable(getattr(rule, "learning_rate", None)):
        reason = "its loss and learning rate cannot be functions"
    else:
        return
    raise ValueError(
        f"A saved model holds no code, so {reason}. Checkpoint the learner's state with Orbax "
        "instead."
    )


def unseen_slots(model: Model) -> np.ndarray:
    """What the table holds for a feature that no row has touched."""
    return np.asarray(dataclasses.replace(model.learner, num_features=1).init().table)[0]


def differ(slots: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    bits = f"u{slots.itemsize}"  # So that 0 and −0 do.
    return (slots.view(bits) != unseen.view(bits)).any(axis=tuple(range(1, slots.ndim)))


def seen(model: Model) -> np.ndarray:
    """The indices at which the table has changed."""
    table, unseen = np.asarray(model.state.table), unseen_slots(model)
    parts = np.array_split(table, math.ceil(len(table) / _COMPARED_AT_ONCE))
    return np.flatnonzero(np.concatenate([differ(part, unseen) for part in parts])).astype(np.int32)


def taken_apart(model: Model) -> tuple[Tensors, dict[str, Any]]:
    learner, layout = model.learner, model._schema.layout
    indices, unseen = seen(model), unseen_slots(model)
    state = model.state._replace(table=np.asarray(model.state.table)[indices])
    tensors = {"seen": indices, "unseen": unseen, **_of_state(state)}
    tensors |= _prefixed("optimizer", learner._rule._numeric_settings())
    if model._unfinished:
        rows, before = model._unfinished
        arrays = {"indices": rows._indices, "values": rows._values, "offsets": rows._offsets}
        arrays |= {"labels": rows.y, "weights": rows.weights, "base_margins": rows.base_margins}
        tensors |= _prefixed("unfinished", arrays | _of_state(before))
    settings = {
        "optimizer": OPTIMIZERS[type(learner._rule)].__name__,
        "loss": learner._loss.given,
        "batch_size": learner.batch_size,
        "features": dataclasses.asdict(model.features),
        "dialect": dataclasses.asdict(model._dialect),
        "kinds": model._schema.kinds,
        "layout": layout and layout._asdict(),
        "roles": model._schema.roles,
    }
    return {name: np.array(own) for name, own in tensors.items() if own is not None}, settings


def put_together(tensors: Tensors, settings: dict[str, Any]) -> Model:
    features, state = Features(**settings["features"]), _state(tensors)
    factories, name = {own.__name__: own for own in OPTIMIZERS.values()}, settings["optimizer"]
    if name not in factories:
        raise ValueError(f"this optax-ext has no optimizer {name!r}. Upgrade it.")
    learner = linear_learner(
        factories[name](**_under("optimizer", tensors)),
        features.num_features,
        loss=settings["loss"],
        intercept=state.intercept is not None,
        batch_size=settings["batch_size"],
        dtype=state.table.dtype,
    )
    table = _table(tensors["unseen"], tensors["seen"], state.table, features.num_features)
    unfinished = layout = None
    if own := _under("unfinished", tensors):
        entries = own["indices"], own.get("values"), own["offsets"]
        rows = SparseRows._from_ragged(*entries, own["labels"], own.get("weights"))
        rows = rows._based_on(own.get("base_margins"))._hashed_into(features.num_features)
        unfinished = Unfinished(rows, _state(own))
    if stored := settings["layout"]:
        names, roles, crosses = (tuple(stored[name]) for name in ("names", "roles", "crosses"))
        layout = Layout(names, roles, tuple(map(tuple, crosses)), stored["has_header"])
    return Model(
        learner,
        jax.tree.map(jnp.asarray, state._replace(table=table)),
        features,
        _schema=Schema(tuple(settings["kinds"]), layout, settings["roles"]),
        _dialect=Dialect(**settings["dialect"]),
        _unfinished=unfinished,
    )


def _table(unseen: np.ndarray, indices: np.ndarray, slots: Any, num_features: int) -> Array:
    table = np.tile(unseen, (num_features, 1))
    table[indices] = slots
    return jnp.asarray(table)


def _of_state(state: LearnerState) -> dict[str, Any]:
    return {
        "slots": state.table,
        "intercept": state.intercept,
        "clock.count": state.clock.count,
        "clock.phase": state.clock.phase,
        "clock.elapsed": np.stack(state.clock.elapsed),
        "num_rows": state.num_rows,
        "status": state.status,
        "first_bad_row": state.first_bad_row,
    }


def _state(own: dict[str, Any]) -> LearnerState:
    clock = Clock(own["clock.count"], own["clock.phase"], Sum(*own["clock.elapsed"]))
    counters = (own[name] for name in ("num_rows", "status", "first_bad_row"))
    return LearnerState(own["slots"], own.get("intercept"), clock, *counters)


def _prefixed(prefix: str, tensors: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{name}": own for name, own in tensors.items()}


def _under(prefix: str, tensors: Tensors) -> Tensors:
    start = prefix + "."
    return {name[len(start) :]: own for name, own in tensors.items() if name.startswith(start)}
