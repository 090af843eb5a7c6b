"""What a model has learnt."""

import collections
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from optax_ext._src.core import checks
from optax_ext._src.io.features.schema import ReadMode
from optax_ext._src.io.model import format_v1, serialization
from optax_ext._src.io.model.model import Model, to_python
from optax_ext._src.io.outputs import Target
from optax_ext._src.io.reader import Reader
from optax_ext._src.io.sources import Source
from optax_ext._src.sparse import internal

_MAX_NAMES = 20  # For one weight. A small table may hash millions to it.
# While counting, a weight's names are pruned to the most frequent, which bounds the memory.
_MAX_COUNTED_NAMES = 100 * _MAX_NAMES
_NAMES_AFTER_PRUNING = 50 * _MAX_NAMES


def inspect(
    model: Model | Target,
    source: Source | None = None,
    *,
    top: int = 20,
    format: str | None = None,
    separator: str | None = None,
    quoting: bool | None = None,
    encoding: str | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Returns a model's settings, sparsity and largest weights, as `optax-ext inspect` does.

    A model keeps hashes and no names, so those are looked up in `source`, if it is given. `top`
    is how many weights to list. The other arguments are as in `predict`.

    Returns:
        A dict of `settings`, `rows` (learnt from, in all), `num_features`, `seen` (weights that a
        row has touched), `nonzero`, `intercept` and `heaviest`. That is a list of dicts with
        `index`, `weight` in your units, and `standardized`, the weight that was learnt, by whose
        decreasing magnitude they are listed. With `source` they also have `count`, how often the
        weight occurs there, and `names`, the features that hash to it, most frequent first.
        `columns` has the `name`, `index`, `mean` and `deviation` of each standardised column.

    Example:
        >>> import polars as pl
        >>> log = pl.DataFrame({"label": [1, 0, 0, 0] * 50, "site": ["a", "b", "c", "d"] * 50})
        >>> report = ox.io.inspect(ox.io.train(log, ox.ftrl(1.0)), log, top=1)
        >>> report["nonzero"], report["heaviest"][0]["names"]
        (4, ['site=a'])
    """
    top = checks.static_int("top", top, minimum=0)
    loaded = serialization.as_model(model)._single()
    coefficients = internal.coefficients(loaded.learner, loaded.state)
    coef = np.asarray(coefficients.coef)
    standardized = np.asarray(coefficients.standardized)
    nonzero = np.flatnonzero(standardized)
    indices = nonzero[np.argsort(-np.abs(standardized[nonzero]), kind="stable")[:top]]
    weights, learnt = to_python(coef[indices]), to_python(standardized[indices])
    heaviest = [
        {"index": index, "weight": weights[rank], "standardized": learnt[rank]}
        for rank, index in enumerate(indices.tolist())
    ]
    if source is not None:
        reader = loaded._reader(source, ReadMode.PREDICT, format, separator, quoting, encoding)
        counts, names = _look_up(indices, reader, progress)
        for entry in heaviest:
            entry["count"] = counts[entry["index"]]
            entry["names"] = [name for name, _ in names[entry["index"]].most_common(_MAX_NAMES)]
    return {
        "settings": loaded.settings,
        "rows": int(loaded.state.num_rows),
        "num_features": len(coef),
        "seen": len(format_v1.seen_indices(loaded)),
        "nonzero": len(nonzero),
        "intercept": to_python(coefficients.intercept),
        "heaviest": heaviest,
        "columns": _describe_columns(loaded, coefficients.columns),
    }


def _describe_columns(
    model: Model, columns: tuple[tuple[int, float, float], ...]
) -> list[dict[str, Any]]:
    names: Iterable[Any] = itertools.repeat(None)
    if layout := model._schema.layout:
        names = map(layout.display_name, layout.columns_with("numeric"))
    return [
        {"name": name, "index": index, "mean": mean, "deviation": deviation}
        for name, (index, mean, deviation) in zip(names, columns, strict=False)
    ]


def _look_up(
    wanted: np.ndarray, reader: Reader, progress: bool
) -> tuple[collections.Counter[int], dict[int, collections.Counter[str]]]:
    """Returns how often each wanted index occurs, and the feature names that hash to it."""
    counts: collections.Counter[int] = collections.Counter()
    names: dict[int, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    size = reader.finder.features.num_features
    is_wanted = np.zeros(size + 1, bool)  # The last is for −1, an absent feature.
    is_wanted[wanted] = True
    with reader.progress_bar(progress) as bar:
        for term in (term for chunk in reader.chunks(bar.update) for term in chunk.terms):
            indices = term.indices(size)
            if not len(positions := np.flatnonzero(is_wanted[indices])):
                continue
            found = term.names(positions).to_frame("name").with_columns(index=indices[positions])
            for name, index, count in found.group_by("name", "index").len().sort("name").rows():
                counts[index] += count
                names[index][name] += count
                if len(names[index]) > _MAX_COUNTED_NAMES:
                    kept = names[index].most_common(_NAMES_AFTER_PRUNING)
                    names[index] = collections.Counter(dict(kept))
    return counts, names
