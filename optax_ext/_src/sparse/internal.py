"""What `io` and `estimators` need of a learner and of `SparseRows`, beyond their public attributes.

Outside this folder, the library reaches their underscore attributes only through these functions.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from optax_ext._src.rules.rule import Rule
from optax_ext._src.sparse import blocks, duplicates
from optax_ext._src.sparse.columns import ColumnSpec, NumericColumns
from optax_ext._src.sparse.learner import LinearLearner
from optax_ext._src.sparse.losses import Loss
from optax_ext._src.sparse.normalized import Coefficients, NormalizedLearner
from optax_ext._src.sparse.row_validation import LabelValidator
from optax_ext._src.sparse.rows import SparseRows
from optax_ext._src.sparse.state import LearnerState


class CSR(NamedTuple):
    """Compressed sparse rows: row r has the entries from `offsets[r]` up to `offsets[r + 1]`."""

    indices: np.ndarray
    values: np.ndarray | None  # None where every value is 1.
    offsets: np.ndarray


def csr(rows: SparseRows) -> CSR:
    return CSR(rows._indices, rows._values, rows._offsets)


def from_csr(entries: CSR, y: Any, weights: Any = None, base_margins: Any = None) -> SparseRows:
    """Returns validated rows, in which the values of a repeated index are summed."""
    return SparseRows._from_csr(*entries)._with_labels(y, weights, base_margins)


def mark_hashed(
    rows: SparseRows, num_features: int, numeric: NumericColumns | None = None
) -> SparseRows:
    """Returns the rows, with the size of their hash table and their source's numeric columns."""
    return dataclasses.replace(rows, _table_size=num_features, _columns=numeric)


def with_values(rows: SparseRows, values: np.ndarray | None) -> SparseRows:
    """Returns the rows with their values taken off, or put back. Nothing is checked."""
    return dataclasses.replace(rows, _values=values)


def with_labels(rows: SparseRows, y: np.ndarray, weights: np.ndarray | None) -> SparseRows:
    return rows._with_labels(y, weights, rows.base_margins)


def numeric_columns(rows: SparseRows) -> NumericColumns | None:
    return rows._columns


def take(rows: SparseRows, positions: np.ndarray) -> SparseRows:
    """Returns the concrete rows at these positions."""
    lengths = np.diff(rows._offsets)[positions]
    offsets = np.concatenate([[0], lengths]).cumsum(dtype=np.int32)
    return rows._subset(positions, duplicates.ranges(rows._offsets[positions], lengths), offsets)


def rule_type(learner: LinearLearner) -> type[Rule]:
    return type(learner._rule)


def hyperparameters(learner: LinearLearner) -> dict[str, Any]:
    """Returns the optimizer's numeric hyperparameters by name."""
    return learner._rule._numeric_settings()


def has_schedule(learner: LinearLearner) -> bool:
    return callable(getattr(learner._rule, "learning_rate", None))


def loss(learner: LinearLearner) -> Loss:
    return learner._loss


def margin_dtype(learner: LinearLearner) -> np.dtype:
    """Returns the dtype in which margins reach the host."""
    return learner._data_dtype


def model_shape(learner: LinearLearner) -> tuple[int, ...]:
    """Returns `(num_models,)` for a sweep, and `()` otherwise."""
    return learner._model_shape


def select_model(learner: LinearLearner, index: int) -> LinearLearner:
    """Returns the learner of one model of a sweep."""
    rule = jax.tree.map(lambda value: value[index] if np.ndim(value) else value, learner._rule)
    return dataclasses.replace(learner, num_models=None, _rule=rule)


def column_spec(learner: LinearLearner) -> ColumnSpec | None:
    """Returns the columns that the learner standardises, or None unless it normalises a table."""
    return learner._column_spec if isinstance(learner, NormalizedLearner) else None


def with_column_spec(learner: LinearLearner, spec: ColumnSpec) -> LinearLearner:
    """Returns a learner that standardises these columns. It needs `normalize=True`."""
    assert isinstance(learner, NormalizedLearner)
    return dataclasses.replace(learner, _column_spec=spec)


class _DampedLearner(LinearLearner):
    def _planner(self, batch_size: int) -> blocks.Planner:
        return super()._planner(batch_size)._replace(is_damped=True)


def damped(learner: LinearLearner, loss: Loss) -> LinearLearner:
    """Returns a learner of `loss` with the damped steps of `normalize=True`, and no scaling."""
    fields = {field.name: getattr(learner, field.name) for field in dataclasses.fields(learner)}
    return dataclasses.replace(_DampedLearner(**fields), _loss=loss)


def check_state(learner: LinearLearner, state: LearnerState) -> None:
    learner._check_state(state)


def label_validator(learner: LinearLearner) -> LabelValidator:
    """Returns a new validator, for one stream."""
    return learner._label_validator()


def learn_async(
    learner: LinearLearner, state: LearnerState, rows: SparseRows
) -> tuple[LearnerState, Callable[[], Any]]:
    """Starts `learn`, donating `state`. Returns the new state and a call that waits for margins."""
    return learner._learn_async(state, rows, donate=True)


def predict_on_host(learner: LinearLearner, state: LearnerState, rows: SparseRows) -> np.ndarray:
    """Returns the margins of `predict`, in `margin_dtype`."""
    return np.asarray(learner._margins(state, rows))


def num_warmup_rows(learner: LinearLearner, state: LearnerState, rows: SparseRows) -> int:
    """Returns how many of the first rows are predicted before the labels' scale is known."""
    return learner._num_warmup_rows(state, rows) if isinstance(learner, NormalizedLearner) else 0


def coefficients(learner: LinearLearner, state: LearnerState) -> Coefficients:
    if isinstance(learner, NormalizedLearner):
        return learner._coefficients(state)
    coef, intercept = learner.params(state)
    return Coefficients(coef, intercept, coef)


def linear_form(learner: LinearLearner, state: LearnerState) -> tuple[np.ndarray, np.ndarray]:
    """Returns what gives one model's margin, from a row whose numeric columns are standardised."""
    if isinstance(learner, NormalizedLearner):
        return learner._linear_form(state)
    weights, intercept = learner.params(state)
    return np.asarray(weights, float), np.asarray(intercept, float)


def standardized_coef(learner: LinearLearner, state: LearnerState) -> Array:
    """Returns `coefficients(...).standardized` alone, without converting any units."""
    coef, _ = LinearLearner.params(learner, state)
    return coef
