"""A learner and its state, with all that is needed to read more rows alike."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_ext._src.first_order.adagrad import Adagrad, adagrad
from optax_ext._src.first_order.sgd import Sgd, sgd
from optax_ext._src.io.features import labels
from optax_ext._src.io.features.schema import COLUMN_SETTINGS, ReadMode, Schema
from optax_ext._src.io.features.spec import Column, Features
from optax_ext._src.io.reader import Reader
from optax_ext._src.io.sources import Dialect, Source
from optax_ext._src.online import fobos, ftrl, rda, truncation
from optax_ext._src.sparse import internal, retuning
from optax_ext._src.sparse.learner import LinearLearner
from optax_ext._src.sparse.rows import SparseRows
from optax_ext._src.sparse.state import LearnerState, join, map_features, split


class StoredOptimizer(NamedTuple):
    """How a saved model names an optimizer. The strings are part of the file format."""

    name: str
    factory: Callable[..., Any]
    hyperparameters: tuple[str, ...]


OPTIMIZERS: dict[type, StoredOptimizer] = {
    Adagrad: StoredOptimizer(
        "adagrad", adagrad, ("learning_rate", "initial_accumulator_value", "eps")
    ),
    Sgd: StoredOptimizer("sgd", sgd, ("learning_rate",)),
    fobos.Fobos: StoredOptimizer("fobos", fobos.fobos, ("learning_rate", "l1", "l2")),
    ftrl.Ftrl: StoredOptimizer("ftrl", ftrl.ftrl, ("learning_rate", "beta", "l1", "l2")),
    rda.Rda: StoredOptimizer("rda", rda.rda, ("learning_rate", "l1", "l2", "rho")),
    truncation.SimpleTruncation: StoredOptimizer(
        "simple_truncation", truncation.simple_truncation, ("learning_rate", "threshold", "every")
    ),
    truncation.TruncatedGradient: StoredOptimizer(
        "truncated_gradient",
        truncation.truncated_gradient,
        ("learning_rate", "l1", "threshold", "every"),
    ),
}


class Origin(NamedTuple):
    """The file that a model, or the one that it was resumed from, was loaded from."""

    path: Path
    checksums: set[str]  # Of the file then, and of what has been saved there from it since.


class PartialBatch(NamedTuple):
    """A short last batch, which a resumed run undoes and then fills as an unbroken one would."""

    rows: SparseRows
    before: Any  # A state with only the features of `rows`, by ascending index.

    @classmethod
    def of(cls, rows: SparseRows, state: Any) -> "PartialBatch":
        """Records what is needed to undo `rows`, before `state` learns from them."""
        touched = np.unique(internal.csr(rows).indices)
        return cls(rows, jax.tree.map(np.array, map_features(lambda array: array[touched], state)))

    def undo(self, state: Any) -> Any:
        def restore(before: Array, now: Array) -> Array:
            return jnp.asarray(now).at[np.unique(internal.csr(self.rows).indices)].set(before)

        return map_features(restore, jax.tree.map(jnp.array, self.before), state)

    def is_last_batch_of(self, state: LearnerState) -> bool:
        """Returns False once the user has swapped in a state that has learnt more rows."""
        saturated = np.iinfo(np.int32).max
        return int(state.num_rows) in (int(self.before.num_rows) + len(self.rows), saturated)


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """What `load` returns, and what `save`, `resume`, `predict`, `evaluate` and `inspect` take.

    `Trained` is one. To save a learner that you ran yourself, build one from these three.

    Attributes:
        learner: With `state`, it predicts and goes on learning.
        state: The model after the last row.
        features: To read new rows with, so that they are hashed alike.
    """

    learner: LinearLearner = dataclasses.field(repr=False)
    state: LearnerState = dataclasses.field(repr=False)
    features: Features
    _: dataclasses.KW_ONLY
    _schema: Schema = dataclasses.field(default=Schema(), repr=False)
    _dialect: Dialect = dataclasses.field(default=Dialect(), repr=False)
    _partial_batch: PartialBatch | None = dataclasses.field(default=None, repr=False)
    _origin: Origin | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        internal.check_state(self.learner, self.state)
        if self.learner.mesh is not None:
            self._gather_to_one_device()
        if self.features.num_features != self.learner.num_features:
            raise ValueError(
                f"features hash into {self.features.num_features:,} weights, but the learner has "
                f"{self.learner.num_features:,}: give it a table of 2**bits."
            )
        if self._partial_batch and not self._partial_batch.is_last_batch_of(self.state):
            object.__setattr__(self, "_partial_batch", None)

    def _gather_to_one_device(self) -> None:
        if not getattr(self.state.table, "is_fully_addressable", True):
            raise ValueError(
                "A Model lives on one device, and this table is spread over several processes. "
                "Checkpoint the state with Orbax instead."
            )
        object.__setattr__(self, "learner", dataclasses.replace(self.learner, mesh=None))
        object.__setattr__(self, "state", jax.device_put(jax.device_get(self.state)))

    @property
    def settings(self) -> dict[str, Any]:
        """The optimizer's name and hyperparameters, the learner's settings, and the columns."""
        learner = self.learner
        rule = internal.rule_type(learner)
        return {
            "optimizer": OPTIMIZERS[rule].name if rule in OPTIMIZERS else rule.__name__,
            **{name: to_python(value) for name, value in internal.hyperparameters(learner).items()},
            "loss": internal.loss(learner).given,
            "intercept": learner.intercept,
            "normalize": learner.normalize,
            "batch_size": learner.batch_size,
            "bits": self.features.bits,
            "header": self._dialect.header,
            "positive": self.features.positive,
            "negative": self.features.negative,
            **self._schema.settings(self.features),
        }

    def check_settings(self, **expected: Any) -> None:
        """Raises `ValueError` for the first that is not as in `settings`.

        Columns may be named in any of the ways that `Features` takes.
        """
        settings = self.settings
        hyperparameters = internal.hyperparameters(self.learner)
        for name, given in expected.items():
            self._check_has_setting(name, settings)
            if name in hyperparameters:
                with np.errstate(over="ignore"):
                    given = to_python(np.asarray(given).astype(hyperparameters[name].dtype))
            elif name == "positive":
                if labels.key_of(str(given)) == labels.key_of(settings[name] or "1"):
                    continue
                settings[name] = settings[name] or "1"
            elif name in COLUMN_SETTINGS:
                given = self._schema.resolve(name, given)
                if name == "numeric":  # The inferred ones need not be repeated.
                    given = self._schema.resolve(name, given + settings["inferred"])
            if given != settings[name]:
                raise ValueError(
                    f"{name} is {expected[name]!r}, which contradicts the model's "
                    f"{settings[name]!r}. Leave it out, as the model remembers it, or train anew."
                )

    def _check_has_setting(self, name: str, settings: Mapping[str, Any]) -> None:
        if name not in settings:
            optimizer = self.settings["optimizer"]
            raise ValueError(f"The model has no {name}: its optimizer is {optimizer}.")

    def _retuned(self, changes: Mapping[str, Any]) -> "Model":
        """Returns the model that goes on with these hyperparameters."""
        if not changes:
            return self
        optimizer = OPTIMIZERS.get(internal.rule_type(self.learner))
        if optimizer is None or internal.has_schedule(self.learner):
            raise ValueError("A rule or a schedule of your own is code, which cannot be retuned.")
        old = internal.hyperparameters(self.learner)
        for name in changes:
            if name not in old and name in self.settings:
                raise ValueError(f"The model's {name} cannot change. Leave it out, or train anew.")
            self._check_has_setting(name, old)
        learner, state = retuning.retune(
            self.learner, self.state, optimizer.factory(**old | dict(changes))
        )
        new = internal.hyperparameters(learner)
        if all(np.array_equal(old[name], new[name]) for name in old):
            return self
        # An unfinished batch stays as it was learnt, under the old settings.
        return dataclasses.replace(self, learner=learner, state=state, _partial_batch=None)

    def pick(self, index: int) -> "Model":
        """Returns one model of a sweep."""
        count = self.learner.num_models
        if count is None or not 0 <= index < count:
            raise ValueError(f"There is no model {index} in a learner with num_models={count}.")

        def pick_state(state: LearnerState) -> LearnerState:
            weights, statistics = split(state)
            picked = jax.tree.map(lambda array: array[..., index] if array.ndim else array, weights)
            return join(picked, statistics)

        partial_batch = self._partial_batch
        return Model(
            internal.select_model(self.learner, index),
            pick_state(self.state),
            self.features,
            _schema=self._schema,
            _dialect=self._dialect,
            _partial_batch=partial_batch
            and partial_batch._replace(before=pick_state(partial_batch.before)),
            _origin=self._origin,
        )

    def _single(self) -> "Model":
        """Returns this model or, where that is known, the best of its sweep."""
        if self.learner.num_models is not None:
            raise ValueError("This model is a sweep: choose one of it with model.pick(index).")
        return self

    def _reader(
        self,
        source: Source,
        mode: ReadMode,
        format: str | None = None,
        separator: str | None = None,
        quoting: bool | None = None,
        encoding: str | None = None,
        ids: Sequence[Column] = (),
    ) -> Reader:
        dialect = Dialect(format, self._dialect.header, separator, quoting, encoding)
        known = self._schema, self._dialect
        is_binary = internal.loss(self.learner).binary
        return Reader(source, self.features, mode, dialect, *known, is_binary=is_binary, ids=ids)


def to_python(array: Any) -> Any:
    """Returns Python numbers with no more digits than the dtype has: 0.1, not 0.10000000149."""
    array = np.asarray(array)
    return (array.astype(str).astype(float) if array.dtype.kind == "f" else array).tolist()
