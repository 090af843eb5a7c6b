"""Writes what scoring needs of a model, and nothing of its optimizer."""

from typing import Any

import numpy as np

from optax_ext._src.io import outputs
from optax_ext._src.io.features.spec import namespace_crosses
from optax_ext._src.io.model import serialization
from optax_ext._src.io.model.model import Model
from optax_ext._src.io.outputs import Target
from optax_ext._src.scoring import export_format
from optax_ext._src.sparse import internal


def export(model: Model | Target, path: Target) -> int:
    """Writes the non-zero weights for `ox.scoring.Scorer`, and returns how many there are.

    It is what `optax-ext export` calls. The file also holds all that is needed to hash and scale a
    row. It takes the place of an earlier export only once it is whole, and never that of another
    file. `model` is a `Model`, or the path of a saved one. Of a sweep, the best is exported.
    """
    loaded = serialization.as_model(model)._single()
    outputs.check_export_target(path)
    kinds, loss = loaded._schema.kinds, internal.loss(loaded.learner).given
    if len(kinds) != 1:
        raise ValueError(
            "An export hashes rows of one kind: a table's, LIBSVM's or Vowpal Wabbit's. This model "
            f"has read {' and '.join(kinds) or 'none, since it was not trained by ox.io'}."
        )
    weights, intercept = internal.linear_form(loaded.learner, loaded.state)
    indices = np.flatnonzero(weights).astype(np.int32)
    features = loaded.features
    settings = {
        "kind": kinds[0],
        "bits": features.bits,
        "loss": "custom" if callable(loss) else loss,
        "intercept": float(intercept),
        "positive": features.positive,
        "negative": features.negative,
    }
    if layout := loaded._schema.layout:
        settings |= {"columns": _columns(loaded), "crosses": layout.crosses}
    elif kinds == ("vw",):
        crosses = namespace_crosses(features)
        settings |= {"ignore": list(map(str, features.ignore)), "crosses": crosses}
    with outputs.atomic_write(path) as write:
        write(export_format.to_bytes({"indices": indices, "weights": weights[indices]}, settings))
    return len(indices)


def _columns(model: Model) -> list[dict[str, Any]]:
    """Returns each column that gives features. Those of earlier tables alone may be absent."""
    schema, layout = model._schema, model._schema.layout
    assert layout is not None
    crossed = {position for cross in layout.cross_positions() for position in cross}
    unused = ("label", "weight", "ignore")
    columns: dict[str, dict[str, Any]] = {
        name: {"key": name, "name": name, "role": role, "is_required": False}
        for name, role in schema.roles.items()
        if name and role not in unused
    }
    for position, (name, role) in enumerate(zip(layout.names, layout.roles, strict=True)):
        if position in crossed or (name and role not in unused):
            key = str(layout.display_name(position))
            columns[name] = {"key": key, "name": name, "role": role, "is_required": True}
    for name in schema.date_names(model.features) & columns.keys():
        columns[name]["is_dates"] = True
    moments = internal.coefficients(model.learner, model.state).columns
    for position, (_, mean, deviation) in zip(
        layout.columns_with("numeric"), moments, strict=False
    ):
        columns[layout.names[position]] |= {"mean": mean, "deviation": deviation}
    return list(columns.values())
