"""A linear model that learns from sparse rows."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from optax_ext._src.core import checks
from optax_ext._src.core.sharding import explicit_sharding
from optax_ext._src.rules.rule import Rule
from optax_ext._src.sparse import blocks, loop, losses, row_validation, sharded
from optax_ext._src.sparse.blocks import Plan
from optax_ext._src.sparse.moments import namespace
from optax_ext._src.sparse.routing import Router
from optax_ext._src.sparse.rows import SparseRows
from optax_ext._src.sparse.state import LearnerState, NormalizedState, split
from optax_ext._src.tracing import placement

_MESH_PREDICT_BATCH_SIZE = 256  # Rows that are planned as one step on a mesh.


@dataclasses.dataclass(frozen=True, eq=False)
class LinearLearner:
    """The functions that `linear_learner` returns. It holds settings only, and no weights."""

    num_features: int
    intercept: bool
    batch_size: int
    num_models: int | None
    dtype: np.dtype
    _rule: Rule = dataclasses.field(repr=False)
    _loss: losses.Loss = dataclasses.field(repr=False)
    mesh: Mesh | None = None
    normalize: ClassVar[bool] = False

    def init(self, coef: Any = None, intercept: Any = None) -> LearnerState:
        """Returns a state that starts from exactly these weights, or from zeros.

        Args:
            coef: Of shape `(num_features,)`, or `(num_features, num_models)`.
            intercept: A scalar, or of shape `(num_models,)`.
        """
        coef = self._initial_weights("coef", coef, (self.num_features,))
        intercept = self._initial_weights("intercept", intercept, ())
        if not self.intercept:
            if not checks.is_traced(intercept) and np.any(intercept):
                raise ValueError("intercept is not zero, but the learner has intercept=False.")
            intercept = None
        if self.mesh is not None:
            self._reject_tracers(coef, intercept)
            return sharded.initial_state(self.mesh, self._table_shape, self._rule, coef, intercept)
        with self._placed(coef, intercept):
            return loop.initial_state(self._table_shape, self._rule, coef, intercept)

    def learn(
        self, state: LearnerState, rows: SparseRows, *, donate: bool = False
    ) -> tuple[LearnerState, Array]:
        """Predicts each row, then learns from it. Returns the new state and those margins.

        Concrete rows are checked first, and a bad one raises `ValueError` before anything is
        learnt. What shows only in the loop (a step that is not finite, or a bad row inside a trace)
        skips that row: its margin is NaN, and `state.status` and `state.first_bad_row` record it.

        Args:
            state: From `init` or an earlier `learn`.
            rows: Labelled rows. Chunks cut at multiples of `batch_size` give the same model as the
                whole, bit for bit; on a mesh, to within rounding.
            donate: Reuses the table instead of copying it. `state` is unusable afterwards.
        """
        state, margins = self._learn_async(state, rows, donate)
        return state, self._to_device(margins())

    def predict(self, state: LearnerState, rows: SparseRows) -> Array:
        """Returns margins, `x·coef + intercept + base_margin`. In a trace, a bad row's is NaN."""
        return self._to_device(self._margins(state, rows))

    def params(self, state: LearnerState) -> tuple[Array, Array]:
        """Returns `(coef, intercept)`, with lazy updates applied. Without an intercept, that is 0.

        With `normalize`, they are in the units of the rows as they were given.
        """
        self._check_state(state)
        weights, _ = split(state)
        with self._placed(weights):
            return loop.read_params(self._rule, weights)

    def _learn_async(
        self, state: LearnerState, rows: SparseRows, donate: bool
    ) -> tuple[LearnerState, Callable[[], Any]]:
        """Starts `learn`. Returns the new state, and a call that waits for the host's margins."""
        state, rows = self._prepare("learn", state, rows, self._require_labels)
        return self._learn_rows(state, rows, donate)

    def _learn_rows(
        self, state: Any, rows: SparseRows, donate: bool
    ) -> tuple[Any, Callable[[], Any]]:
        with self._placed(state):
            return self._learn_spans(state, rows, donate)

    def _learn_spans(
        self, state: Any, rows: SparseRows, donate: bool
    ) -> tuple[Any, Callable[[], Any]]:
        if not donate and not checks.is_traced(state, rows, self._rule):
            state = _copy(state)  # Under `jit` this is a tracer, even of a concrete state.
        if checks.is_traced(state, rows, self._rule):
            longest_step = min(rows._longest * self.batch_size, len(rows._indices))
            plan = self._planner(self.batch_size).plan(longest_step)
            span = blocks.single_span(rows, plan, self.dtype)
            state, span_margins = self._learn_span(plan, state, span, is_traced=True)
            return state, lambda: span_margins[: len(rows)]
        margins = []
        for plan, span, positions in self._spans(rows, self.batch_size):
            state, span_margins = self._learn_span(plan, state, span, is_traced=False)
            margins.append((span_margins, positions))
        return state, lambda: self._concatenate_margins(margins)

    def _learn_span(self, plan: Plan, state: Any, span: Any, is_traced: bool) -> tuple[Any, Array]:
        if self.mesh is not None:
            return sharded.learn_span(self.mesh, self._loss, plan, self._rule, state, *span)
        learn = loop.learn_span_traced if is_traced else loop.learn_span
        return learn(self._loss, plan, self._rule, state, span)

    def _margins(self, state: LearnerState, rows: SparseRows) -> Any:
        """Returns the margins of `predict`, on the host."""
        state, rows = self._prepare("predict", state, rows, _drop_labels)
        if checks.is_traced(state, rows, self._rule):
            span = blocks.single_span(rows, plan := self._planner(1).plan(0), self.dtype)
            return self._predict_span(plan, state, span, is_traced=True)[: len(rows)]
        batch_size = 1 if self.mesh is None else _MESH_PREDICT_BATCH_SIZE
        with self._placed(state):
            margins = [
                (self._predict_span(plan, state, span, is_traced=False), positions)
                for plan, span, positions in self._spans(rows, batch_size)
            ]
        return self._concatenate_margins(margins)

    def _predict_span(self, plan: Plan, state: Any, span: Any, is_traced: bool) -> Array:
        if self.mesh is not None:
            return sharded.predict_span(self.mesh, plan, self._rule, state, *span)
        predict = loop.predict_traced if is_traced else loop.predict_span
        return predict(plan, self._rule, state, span)

    def _placed(self, *arrays: Any) -> contextlib.AbstractContextManager[Any]:
        """Single rows are sequential, so their table lives on the CPU."""
        is_sequential = self.batch_size == 1 and self.mesh is None
        return placement.on_host(*arrays) if is_sequential else contextlib.nullcontext()

    def _prepare(
        self, call: str, state: LearnerState, rows: SparseRows, handle_labels: Callable[..., Any]
    ) -> tuple[LearnerState, SparseRows]:
        """Returns the state on its devices, and the validated rows."""
        if self.mesh is None:
            return state, handle_labels(self._validate_rows(state, rows))
        self._reject_tracers(state, rows)
        with self._router.failing_together(self._describe_call(call)):
            rows = handle_labels(self._validate_rows(state, rows))
        return sharded.shard_state(self.mesh, state), rows

    def _spans(self, rows: SparseRows, batch_size: int) -> Iterator[tuple[Plan, Any, Any]]:
        """Yields each plan, its span, and the positions in it of the caller's rows."""
        if self.mesh is None:
            return blocks.spans(rows, self._planner(batch_size), self.dtype)
        return self._router.spans(rows, self._planner(batch_size))

    @functools.cached_property
    def _router(self) -> Router:
        assert self.mesh is not None
        return Router(self.mesh, self.num_features, self.dtype)

    @property
    def _data_dtype(self) -> np.dtype:
        """The dtype in which labels are validated, and in which margins reach the host."""
        return self.dtype

    def _to_device(self, margins: Any) -> Array:
        if checks.is_traced(margins):
            return margins
        return jax.device_put(margins.astype(self.dtype, copy=False))

    def _describe_call(self, call: str) -> str:
        settings = {
            name: np.asarray(value).tolist()
            for name, value in self._rule._numeric_settings().items()
        }
        settings |= {"batch_size": self.batch_size, "intercept": self.intercept}
        settings["loss"] = "a function" if callable(self._loss.given) else self._loss.given
        table = f"a {self.dtype} table of shape {self._table_shape}"
        return f"{call}, by {type(self._rule).__name__} on {table}, with {settings}"

    def _reject_tracers(self, *given: Any) -> None:
        # Under `jit`, even a copy of a constant is a tracer.
        if checks.is_traced(given, self._rule, _copy(0)):
            raise TypeError(
                "A learner with a mesh sorts its rows on the host, so it cannot run inside jit, "
                "vmap or grad. Call it outside them, where it compiles itself; num_models sweeps."
            )

    @property
    def _model_shape(self) -> tuple[int, ...]:
        return () if self.num_models is None else (self.num_models,)

    @property
    def _table_shape(self) -> tuple[int, ...]:
        num_slots = len(jax.tree.leaves(self._rule._slot_layout))
        return self.num_features, num_slots, *self._model_shape

    def _planner(self, batch_size: int) -> blocks.Planner:
        bytes_per_feature = int(np.prod(self._table_shape[1:])) * self.dtype.itemsize
        on_mesh = self.mesh is not None
        return blocks.Planner(batch_size, self.dtype.itemsize, bytes_per_feature, on_mesh)

    def _initial_weights(self, name: str, given: Any, shape: tuple[int, ...]) -> Any:
        """Returns starting weights that broadcast to `shape` and the models' axis."""
        if given is None:
            return np.zeros((), self.dtype)
        # Weights that are sharded over a mesh may fit on no one host.
        is_sharded = self.mesh is not None and isinstance(given, Array)
        xp: Any = jnp if is_sharded or checks.is_traced(given) else np
        with np.errstate(over="ignore"):
            array = xp.asarray(given, self.dtype)
        shapes = dict.fromkeys([shape, shape + self._model_shape])
        if array.shape not in shapes:
            needed = " or ".join(map(str, shapes))
            raise ValueError(f"{name} must have shape {needed}, got {array.shape}.")
        if not checks.is_traced(array) and not xp.isfinite(array).all():
            raise ValueError(f"{name} must be finite in {self.dtype}.")
        return array[..., None] if self._model_shape and array.shape == shape else array

    def _check_state(self, state: LearnerState) -> None:
        if isinstance(state, NormalizedState):
            raise ValueError("state is another learner's: it has normalize=True, and this has not.")
        if not isinstance(state, LearnerState):
            raise TypeError(f"state must come from learner.init(), got {type(state).__name__}.")
        actual = (state.table.shape, state.table.dtype, state.intercept is not None)
        expected = (self._table_shape, self.dtype, self.intercept)
        if actual != expected:
            describe = "a table of shape {} and dtype {}, with intercept={}".format
            raise ValueError(
                f"state is another learner's: it has {describe(*actual)}, where this learner has "
                f"{describe(*expected)}."
            )

    def _validate_rows(self, state: LearnerState, rows: SparseRows) -> SparseRows:
        self._check_arguments(state, rows)
        if not checks.is_traced(rows):
            bounds = rows._bounds  # Transient, so `tree.map` drops it.
            rows = jax.tree.map(np.asarray, rows)
            row_validation.check_features(rows, bounds, self.num_features, self.dtype)
        return rows

    def _check_arguments(self, state: LearnerState, rows: SparseRows) -> None:
        self._check_state(state)
        if self.mesh is None and explicit_sharding(state.table):
            raise ValueError(
                "state is split over a mesh, but this learner has none: give it mesh=, or pass "
                "jax.device_get(state)."
            )
        if not isinstance(rows, SparseRows):
            raise TypeError(
                f"rows must be SparseRows, got {type(rows).__name__}: build them with "
                "ox.SparseRows.from_indices or ox.SparseRows.from_scipy."
            )
        if rows._table_size not in (None, self.num_features):
            raise ValueError(
                f"rows were hashed into {rows._table_size:,} features, but the learner has "
                f"{self.num_features:,}: read them with the Features that trained the model."
            )

    def _require_labels(self, rows: SparseRows) -> SparseRows:
        if rows.y is None:
            raise ValueError("learn needs labels: pass y when you build the SparseRows.")
        if not checks.is_traced(rows):
            self._label_validator().check(rows)
        return rows

    def _label_validator(self) -> row_validation.LabelValidator:
        return row_validation.LabelValidator(self._loss, self.dtype, self._data_dtype)

    def _concatenate_margins(self, margins: list[tuple[Array, Any]]) -> Any:
        """Returns the caller's rows' margins, from each span's and those rows' positions in it."""
        empty = np.zeros((0, *self._model_shape), self.dtype)
        # A schedule or a loss may close over a tracer. Otherwise this runs on the host, since JAX
        # would compile a concatenation for each new length.
        xp = namespace(margins)
        return xp.concatenate([empty, *(xp.asarray(span)[rows] for span, rows in margins)])


def _drop_labels(rows: SparseRows) -> SparseRows:
    return dataclasses.replace(rows, y=None, weights=None)


@jax.jit
def _copy(state: LearnerState) -> LearnerState:
    return jax.tree.map(jnp.copy, state)
