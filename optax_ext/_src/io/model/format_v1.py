"""A saved model's tensors and JSON, as docs/saved_models.md describes them.

Every stored key is spelt out, so that no rename silently changes the format. Those of the
optimizers are in `model.OPTIMIZERS`.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext._src.core.kahan import KahanSum
from optax_ext._src.io.features.column_roles import ColumnRoles
from optax_ext._src.io.features.schema import Schema
from optax_ext._src.io.features.spec import Features
from optax_ext._src.io.model.model import OPTIMIZERS, Model, PartialBatch
from optax_ext._src.io.sources import Dialect
from optax_ext._src.rules.rule import Clock
from optax_ext._src.sparse import internal
from optax_ext._src.sparse.columns import ColumnSpec, Items, NumericColumns
from optax_ext._src.sparse.factory import linear_learner
from optax_ext._src.sparse.learner import LinearLearner
from optax_ext._src.sparse.state import LearnerState, Statistics, join, map_features, split

VERSION = 3
_FORMAT_1_DEFAULTS = {"normalize": False, "numeric": None, "inferred": ()}
_MAX_COMPARED_FEATURES = 2**20  # At a time, which bounds the temporary arrays.
Tensors = dict[str, np.ndarray]


class _Record(NamedTuple):
    """A class whose fields are stored under their names, in the order of `keys`."""

    type: type
    keys: tuple[str, ...]

    def write(self, record: Any) -> Any:
        return record and {key: getattr(record, key) for key in self.keys}

    def read(self, stored: Any) -> Any:
        """Returns the record. A key that an earlier format lacks takes the field's default."""
        if stored is None:
            return None
        return self.type(**{key: _as_tuples(stored[key]) for key in self.keys if key in stored})


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


_FEATURES = _Record(
    Features,
    (
        *("label", "weight", "ignore", "numeric", "bucket", "category", "cross", "bits"),
        *("text", "dates", "positive", "negative"),
    ),
)
_COLUMN_SPEC = _Record(ColumnSpec, ("indices", "crosses"))
_DIALECT = _Record(Dialect, ("format", "header", "separator", "quoting", "encoding"))
_LAYOUT = _Record(ColumnRoles, ("names", "roles", "crosses", "has_header"))
_STATISTICS = _Record(Statistics, ("scales", "crosses", "columns", "labels"))


def check_savable(learner: LinearLearner) -> None:
    rule = internal.rule_type(learner)
    if rule not in OPTIMIZERS:
        reason = f"it cannot hold your rule {rule.__name__}"
    elif callable(internal.loss(learner).given) or internal.has_schedule(learner):
        reason = "its loss and learning rate cannot be functions"
    else:
        return
    raise ValueError(
        f"A saved model holds no code, so {reason}. Checkpoint the learner's state with Orbax "
        "instead."
    )


def unseen_slots(model: Model) -> np.ndarray:
    """Returns what the table holds for a feature that no row has touched."""
    return np.asarray(dataclasses.replace(model.learner, num_features=1).init().table)[0]


def differs_bitwise(slots: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """Returns which features' slots differ from `unseen` in any bit."""
    bits = f"u{slots.itemsize}"  # So that 0 differs from −0.
    return (slots.view(bits) != unseen.view(bits)).any(axis=tuple(range(1, slots.ndim)))


def seen_indices(model: Model) -> np.ndarray:
    """Returns the indices at which the table, or a feature's statistics, have changed."""
    table, unseen = np.asarray(model.state.table), unseen_slots(model)
    parts = np.array_split(table, math.ceil(len(table) / _MAX_COMPARED_FEATURES))
    changed = np.concatenate([differs_bitwise(part, unseen) for part in parts])
    _, statistics = split(model.state)
    for array in jax.tree.leaves([statistics.scales, statistics.crosses]):
        changed |= np.asarray(array) != 0
    return np.flatnonzero(changed).astype(np.int32)


def to_tensors(model: Model) -> tuple[Tensors, dict[str, Any]]:
    """Returns the tensors and the JSON settings to save."""
    indices = seen_indices(model)
    state = map_features(lambda array: np.asarray(array)[indices], model.state)
    tensors = {"seen": indices, "unseen": unseen_slots(model), **_write_state(state)}
    optimizer = OPTIMIZERS[internal.rule_type(model.learner)]
    hyperparameters = internal.hyperparameters(model.learner)
    tensors |= {f"optimizer.{key}": hyperparameters[key] for key in optimizer.hyperparameters}
    spec = internal.column_spec(model.learner)
    if model._partial_batch:
        tensors |= _add_prefix("unfinished", _write_partial_batch(model._partial_batch, spec))
    arrays = {
        key: np.array(value, order="C") for key, value in tensors.items() if value is not None
    }
    # The checksum depends on the order of these keys, and of those nested in them.
    return arrays, {
        "optimizer": optimizer.name,
        "loss": internal.loss(model.learner).given,
        "batch_size": model.learner.batch_size,
        "normalize": model.learner.normalize,
        "numeric": _COLUMN_SPEC.write(spec),
        "features": _FEATURES.write(model.features),
        "dialect": _DIALECT.write(model._dialect),
        "kinds": model._schema.kinds,
        "layout": _LAYOUT.write(model._schema.layout),
        "roles": model._schema.roles,
        "inferred": model._schema.inferred,
    }


def from_tensors(tensors: Tensors, settings: dict[str, Any]) -> Model:
    """Returns the model that `to_tensors` was given."""
    settings = _FORMAT_1_DEFAULTS | settings
    features = _FEATURES.read(settings["features"])
    state = _read_state(tensors)
    learner = linear_learner(
        _read_optimizer(settings["optimizer"], tensors),
        features.num_features,
        loss=settings["loss"],
        intercept=state.intercept is not None,
        batch_size=settings["batch_size"],
        dtype=state.table.dtype,
        normalize=settings["normalize"],
    )
    if spec := _COLUMN_SPEC.read(settings["numeric"]):
        learner = internal.with_column_spec(learner, spec)

    def densify(array: np.ndarray) -> np.ndarray:
        """Returns an entry for every feature. The statistics of an unseen one are 0."""
        dense = np.empty((features.num_features, *array.shape[1:]), array.dtype)
        dense[:] = tensors["unseen"] if array is state.table else 0
        dense[tensors["seen"]] = array
        return dense

    batch = _strip_prefix("unfinished", tensors)
    return Model(
        learner,
        jax.tree.map(jnp.asarray, map_features(densify, state)),
        features,
        _schema=Schema(
            kinds=tuple(settings["kinds"]),
            layout=_LAYOUT.read(settings["layout"]),
            roles=settings["roles"],
            inferred=tuple(settings["inferred"]),
        ),
        _dialect=_DIALECT.read(settings["dialect"]),
        _partial_batch=_read_partial_batch(batch, spec, features.num_features) if batch else None,
    )


def _read_optimizer(name: str, tensors: Tensors) -> optax.GradientTransformation:
    for optimizer in OPTIMIZERS.values():
        if optimizer.name == name:
            keys = optimizer.hyperparameters
            return optimizer.factory(**{key: tensors[f"optimizer.{key}"] for key in keys})
    raise ValueError(f"this optax-ext has no optimizer {name!r}. Upgrade it.")


def _add_prefix(prefix: str, tensors: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{key}": array for key, array in tensors.items()}


def _strip_prefix(prefix: str, tensors: Tensors) -> Tensors:
    """Returns the tensors that `_add_prefix` was given."""
    start = f"{prefix}."
    return {key.removeprefix(start): tensors[key] for key in tensors if key.startswith(start)}


def _write_state(state: LearnerState) -> dict[str, Any]:
    _, statistics = split(state)
    return {
        "slots": state.table,
        "intercept": state.intercept,
        "clock.count": state.clock.count,
        "clock.phase": state.clock.phase,
        "clock.elapsed": np.stack([state.clock.elapsed.high, state.clock.elapsed.low]),
        "num_rows": state.num_rows,
        "status": state.status,
        "first_bad_row": state.first_bad_row,
        **_add_prefix("statistics", _STATISTICS.write(statistics)),
    }


def _read_state(stored: dict[str, Any]) -> LearnerState:
    high, low = stored["clock.elapsed"]
    elapsed = KahanSum(high=high, low=low)
    state = LearnerState(
        table=stored["slots"],
        intercept=stored.get("intercept"),
        clock=Clock(count=stored["clock.count"], phase=stored["clock.phase"], elapsed=elapsed),
        num_rows=stored["num_rows"],
        status=stored["status"],
        first_bad_row=stored["first_bad_row"],
    )
    return join(state, _STATISTICS.read(_strip_prefix("statistics", stored)))


def _write_partial_batch(batch: PartialBatch, spec: ColumnSpec | None) -> dict[str, Any]:
    entries = internal.csr(batch.rows)
    stored = {
        "indices": entries.indices,
        "values": entries.values,
        "offsets": entries.offsets,
        "labels": batch.rows.y,
        "weights": batch.rows.weights,
        "base_margins": batch.rows.base_margins,
        **_write_state(batch.before),
    }
    if spec and (numeric := internal.numeric_columns(batch.rows)):
        stored |= {"numbers": numeric.numbers, "features": numeric.indices}
        if numeric.items:
            stored |= {"items": numeric.items.indices, "item_offsets": numeric.items.offsets}
    return stored


def _read_partial_batch(
    stored: Tensors, spec: ColumnSpec | None, num_features: int
) -> PartialBatch:
    rows = internal.from_csr(
        internal.CSR(stored["indices"], stored.get("values"), stored["offsets"]),
        y=stored["labels"],
        weights=stored.get("weights"),
        base_margins=stored.get("base_margins"),
    )
    numeric = None
    if spec and "numbers" in stored:
        items = Items(stored["items"], stored["item_offsets"]) if "items" in stored else None
        numeric = NumericColumns(spec, stored["numbers"], stored["features"], items)
    return PartialBatch(internal.mark_hashed(rows, num_features, numeric), _read_state(stored))
