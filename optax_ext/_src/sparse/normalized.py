"""The scale-free learner: the same loop, on values and labels in standard units.

Every statistic is of the rows so far, so neither chunks nor a saved state change the result. A row
counts by its weight, and is standardised after it has been counted, which bounds its values. Its
prediction uses earlier labels only.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ext._src.core import checks
from optax_ext._src.sparse import blocks, row_validation, scales
from optax_ext._src.sparse.blocks import Block, Plan
from optax_ext._src.sparse.columns import ColumnSpec, NumericColumns, table_entries
from optax_ext._src.sparse.learner import LinearLearner
from optax_ext._src.sparse.moments import Moments, divide_or_zero, namespace
from optax_ext._src.sparse.rows import SparseRows
from optax_ext._src.sparse.state import Statistics, join, split
from optax_ext._src.sparse.targets import SCALERS, Labels, TargetScaler, Units

_AFTER, _BEFORE = slice(1, None), slice(-1)  # Each row, in `Moments.running`.
_MAX_CACHED_CELLS = 2**15  # So many, with their moments, stay in the processor's cache.


class Coefficients(NamedTuple):
    coef: Any  # In the user's units, as is `intercept`.
    intercept: Any
    standardized: Any  # The weights that are learnt and penalised.
    # The index, mean and standard deviation of each standardised column.
    columns: tuple[tuple[int, float, float], ...] = ()


@contextlib.contextmanager
def _in_float64() -> Iterator[None]:
    """Enables float64 and silences overflow, which is reported afterwards with its row."""
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"), np.errstate(all="ignore"):
        yield


def _as_float64(array: Any, default: float = 0, size: int = 0) -> Any:
    return np.full(size, default, float) if array is None else namespace(array).asarray(array, "f8")


def _labels_of(rows: SparseRows) -> Labels:
    y, base_margins = (_as_float64(array, 0, len(rows)) for array in (rows.y, rows.base_margins))
    return Labels(y, base_margins, _as_float64(rows.weights, 1, len(rows)))


@dataclasses.dataclass(frozen=True, eq=False)
class NormalizedLearner(LinearLearner):
    """What `linear_learner` returns with `normalize=True`."""

    normalize: ClassVar[bool] = True
    # For tables, in which numeric columns are standardised and all other values are counts.
    # Otherwise None, and every feature is scaled.
    _column_spec: ColumnSpec | None = dataclasses.field(default=None, repr=False)

    def init(self, coef: Any = None, intercept: Any = None) -> Any:
        """Returns a state that starts from zeros."""
        if coef is not None or intercept is not None:
            raise ValueError(
                "With normalize=True a learner starts from zeros, as it knows no units yet. Give "
                "another model's margins as base_margins instead."
            )
        return join(super().init(), jax.tree.map(jnp.asarray, self._initial_statistics()))

    def params(self, state: Any) -> tuple[Array, Array]:
        coefficients = self._coefficients(state)
        with _in_float64():
            coef = self._to_device(coefficients.coef.astype(self.dtype))
            intercept = self._to_device(coefficients.intercept.astype(self.dtype))
        return coef, intercept

    def _initial_statistics(self) -> Statistics:
        def zeros(dtype: Any) -> np.ndarray:
            return np.broadcast_to(np.zeros((), dtype), self.num_features)

        columns, crosses = self._column_spec or ((), ())
        return Statistics(
            scales=zeros(self.dtype) if self._column_spec is None else None,
            crosses=zeros(np.min_scalar_type(len(crosses))) if crosses else None,
            columns=Moments.zeros(len(columns)).bits() if columns else None,
            labels=self._target_scaler and Moments.zeros(self._target_scaler.num_moments).bits(),
        )

    @property
    def _target_scaler(self) -> TargetScaler | None:
        has_centred_columns = self.intercept and self._column_spec and self._column_spec.indices
        if callable(self._loss.given) or (self._loss.binary and not has_centred_columns):
            return None
        return SCALERS[self._loss.given](self.intercept)

    @property
    def _data_dtype(self) -> np.dtype:
        return np.dtype(np.float64) if self._loss.given == "squared" else self.dtype

    def _planner(self, batch_size: int) -> blocks.Planner:
        # A classifier's loss derivative is bounded, so a single row cannot make it diverge.
        is_damped = batch_size > 1 or (self._target_scaler is not None and not self._loss.binary)
        return super()._planner(batch_size)._replace(is_damped=is_damped)

    def _check_state(self, state: Any) -> None:
        weights, statistics = split(state)
        super()._check_state(weights)
        if jax.tree.map(np.shape, statistics) != jax.tree.map(np.shape, self._initial_statistics()):
            raise ValueError(
                "state is another learner's: it lacks the statistics that this one keeps with "
                "normalize=True, or has others."
            )

    def _learn_async(
        self, state: Any, rows: SparseRows, donate: bool
    ) -> tuple[Any, Callable[[], Any]]:
        self._check_arguments(state, rows)
        weights, statistics = split(state)
        rows = self._require_labels(rows)
        if numeric := self._numeric_columns(state, rows):
            statistics, rows = self._observe_columns(statistics, rows, numeric)
        rows = self._validate_rows(state, rows)
        units = None
        if self._target_scaler is not None:
            bits, rows, units = self._observe_labels(self._target_scaler, statistics.labels, rows)
            statistics = statistics._replace(labels=bits)
        # Only the scales go through the compiled code, so that the host need not wait for it.
        scaled = join(weights, Statistics(statistics.scales))
        scaled, margins = self._learn_rows(scaled, rows, donate)
        weights, updated = split(scaled)
        state = join(weights, statistics._replace(scales=updated.scales))
        return state, margins if units is None else lambda: self._unstandardize(margins(), units)

    def _learn_span(
        self, plan: Plan, state: Any, span: Block, is_traced: bool
    ) -> tuple[Any, Array]:
        weights, statistics = split(state)
        if statistics.scales is not None:
            has_weight = span.weights > 0
            if is_traced:
                valid = row_validation.valid_rows(span, self._loss, self.num_features)
                new, values = scales.running_traced(statistics.scales, span, has_weight & valid)
                span = span._replace(weights=jnp.where(valid, span.weights, jnp.nan))
            else:
                mask = None if has_weight.all() else has_weight
                new, values = scales.running(statistics.scales, span, mask)
            statistics, span = statistics._replace(scales=new), span._replace(values=values)
        weights, margins = super()._learn_span(plan, weights, span, is_traced)
        return join(weights, statistics), margins

    def _margins(self, state: Any, rows: SparseRows) -> Any:
        self._check_arguments(state, rows)
        _, statistics = split(state)
        if numeric := self._numeric_columns(state, rows):
            z_scores = self._z_scores(numeric.numbers, Moments.from_bits(statistics.columns))
            rows = self._standardize_rows(rows, numeric, z_scores)
        if self._target_scaler is None:
            return super()._margins(state, rows)
        margins = super()._margins(state, dataclasses.replace(rows, base_margins=None))
        with _in_float64():
            shift, scale = self._target_scaler.units(Moments.from_bits(statistics.labels))
            shift = shift + _as_float64(rows.base_margins, 0, len(rows))
        return self._unstandardize(margins, Units(shift, scale))

    def _predict_span(self, plan: Plan, state: Any, span: Block, is_traced: bool) -> Array:
        weights, statistics = split(state)
        if statistics.scales is not None:
            span = span._replace(values=scales.scale_values(statistics.scales, span))
        return super()._predict_span(plan, weights, span, is_traced)

    def _numeric_columns(self, state: Any, rows: SparseRows) -> NumericColumns | None:
        if self._column_spec is None:
            return None
        found = rows._columns.spec if rows._columns else ColumnSpec((), ())
        if found != self._column_spec or (found.indices and checks.is_traced(split(state)[1])):
            raise ValueError(
                f"The model standardises a table's {len(self._column_spec.indices)} numeric "
                "columns on the host, in float64. So it takes its rows from ox.io.read(source, "
                "model.features), outside jit. For other rows, train with normalize=False."
            )
        if rows._columns:
            row_validation.check_numbers(rows._columns.numbers)
        return rows._columns

    def _observe_columns(
        self, statistics: Statistics, rows: SparseRows, numeric: NumericColumns
    ) -> tuple[Statistics, SparseRows]:
        weights = _as_float64(rows.weights, 1, len(rows))
        moments = Moments.from_bits(statistics.columns)
        z_scores = np.empty_like(numeric.numbers)
        size = max(_MAX_CACHED_CELLS // z_scores.shape[1], 1)
        with _in_float64():
            for part in (slice(start, start + size) for start in range(0, len(rows), size)):
                counting = weights[part], self.intercept
                moments, numbers = moments.winsorize(numeric.numbers[part], *counting)
                running = moments.running(numbers, *counting)
                z_scores[part] = self._z_scores(numbers, running.at(_AFTER))
                moments = running.at(-1)
        if numeric.spec.crosses:
            crosses = np.array(statistics.crosses)
            for number, indices in enumerate(numeric.cross_indices().T, 1):
                present = indices[indices >= 0]
                crosses[present] = np.maximum(crosses[present], number)
            statistics = statistics._replace(crosses=crosses)
        statistics = statistics._replace(columns=moments.bits())
        return statistics, self._standardize_rows(rows, numeric, z_scores)

    def _z_scores(self, numbers: np.ndarray, moments: Moments) -> np.ndarray:
        mean, deviation = moments.centre_and_scale(self.intercept)
        with np.errstate(all="ignore"):
            return divide_or_zero(numbers - mean, deviation)

    def _standardize_rows(
        self, rows: SparseRows, numeric: NumericColumns, z_scores: np.ndarray
    ) -> SparseRows:
        """Returns rows of z-scores. A missing cell gives no feature, so it counts as the mean."""
        row_validation.check_scores(z_scores, numeric.numbers, self.dtype)
        with np.errstate(over="ignore"):  # Of a cross, which is refused with its row.
            values = numeric.values(z_scores.astype(self.dtype))
        entries = table_entries(numeric.indices, values, numeric.items)
        # Reading has merged the same repeats, so a row with any has fewer entries there.
        repeating = np.diff(entries[-1]) > np.diff(rows._offsets)
        return SparseRows._from_csr(*entries, repeating)._with_labels(rows.y, rows.weights)

    def _observe_labels(
        self, target: TargetScaler, bits: Any, rows: SparseRows
    ) -> tuple[Any, SparseRows, Units]:
        """Returns the labels' new moments, the rows to learn from, and their margins' units."""
        valid: Any = True
        if checks.is_traced(rows):
            span = blocks.single_span(rows, self._planner(1).plan(0), self.dtype)
            valid = row_validation.valid_rows(span, self._loss, self.num_features)[: len(rows)]
        with _in_float64():
            xp = namespace(bits, rows)
            labels = _labels_of(rows)
            weights = xp.where(valid, labels.weights, 0)
            labels = labels._replace(weights=weights)
            moments, labels = target.winsorize(Moments.from_bits(bits), labels)
            moments = target.running(moments, labels)
            before, after = moments.at(_BEFORE), moments.at(_AFTER)
            y, learnt_base = target.standardize(before, after, labels)
            # A row without weight was not counted, so its label may be of any size.
            y = xp.where(valid, xp.where(weights > 0, y, 0), np.nan).astype(self.dtype)
            shift, scale = target.units(before)
            if learnt_base is not None:
                learnt_base = learnt_base.astype(self.dtype)
                shift = shift - learnt_base
            rows = dataclasses.replace(rows, y=y, base_margins=learnt_base)
            return moments.at(-1).bits(), rows, Units(shift + labels.base_margins, scale)

    def _unstandardize(self, margins: Any, units: Units) -> Any:
        """Returns margins in the labels' units: float64 for a squared loss, for large offsets."""
        with _in_float64():
            shift, scale = (part[..., None] if self._model_shape else part for part in units)
            margins = shift + scale * margins
            return margins.astype(self.dtype if checks.is_traced(margins) else self._data_dtype)

    def _num_warmup_rows(self, state: Any, rows: SparseRows) -> int:
        if self._target_scaler is None:
            return 0
        moments = Moments.from_bits(state.statistics.labels)
        if self._target_scaler.is_known(moments):
            return 0
        with _in_float64():
            moments = self._target_scaler.running(moments, _labels_of(rows))
        return int((~self._target_scaler.is_known(moments.at(_BEFORE))).sum())

    def _linear_form(self, state: Any) -> tuple[Any, Any]:
        """Returns the weights and intercept, in float64, for a row with standardised columns."""
        weights, intercept = (np.asarray(part, float) for part in super().params(state))
        _, statistics = split(state)
        with _in_float64():
            if statistics.scales is not None:
                weights = divide_or_zero(weights, np.asarray(statistics.scales, float))
            if self._target_scaler is None:
                return weights, intercept
            shift, scale = self._target_scaler.units(Moments.from_bits(statistics.labels))
            return np.asarray(scale * weights), np.asarray(shift + scale * intercept)

    def _coefficients(self, state: Any) -> Coefficients:
        standardized, intercept = super().params(state)
        _, statistics = split(state)
        spec = self._column_spec
        columns: list[tuple[int, float, float]] = []
        with _in_float64():
            coef, intercept = _as_float64(standardized), _as_float64(intercept)
            # What each feature's value is divided by.
            units = _as_float64(statistics.scales, 1, self.num_features)
            if spec is not None and spec.indices:
                moments = Moments.from_bits(statistics.columns)
                mean, deviation = moments.centre_and_scale(self.intercept)
                columns += zip(spec.indices, mean.tolist(), deviation.tolist(), strict=True)
                indices = np.array(spec.indices)
                intercept = intercept - divide_or_zero(mean, deviation) @ coef[indices]
                if spec.crosses:
                    products = [deviation[list(cross)].prod() for cross in spec.crosses]
                    units = np.array([1, *products])[np.asarray(statistics.crosses)]
                units[indices] = deviation
            coef = divide_or_zero(coef, units[:, None] if self._model_shape else units)
            if self._target_scaler is not None:
                shift, scale = self._target_scaler.units(Moments.from_bits(statistics.labels))
                coef, intercept = scale * coef, shift + scale * intercept
        return Coefficients(coef, intercept, standardized, tuple(columns))
