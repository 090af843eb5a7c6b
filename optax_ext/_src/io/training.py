"""From files or a frame to a model."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_ext._src.io import predicting, saving
from optax_ext._src.io.features import Features
from optax_ext._src.io.model import Model
from optax_ext._src.io.outputs import Target
from optax_ext._src.io.reading import Reader
from optax_ext._src.io.run import Options, Run, best_of
from optax_ext._src.io.schema import Purpose
from optax_ext._src.io.scores import Evaluation
from optax_ext._src.io.sources import Dialect, Source
from optax_ext._src.sparse.factory import linear_learner


@dataclasses.dataclass(frozen=True, eq=False)
class Trained(Model):
    """A `Model`, and how its run went. With `num_models`, each score and `nonzero` is an array.

    Attributes:
        rows: How many rows a pass read.
        loss: The mean of each row's loss before it was first learnt from, weighted by the row
            weights. None if they are all 0.
        auc: The area under the ROC curve of the same predictions. None unless the loss is logistic
            or hinge and both classes occur.
        nonzero: How many weights are not zero, apart from the intercept.
        seconds: The time taken to read, compile and learn.
        last_pass_loss: With several passes, the loss in the last, on rows that were not new.
        holdout: The final model's `Evaluation` on the held-out rows, if there were any.
        best: With `num_models`, the one with the lowest held-out loss, or else the lowest `loss`.
        failures: With `num_models`, the file and line at which each overflowed, or None. Such a
            model is never the best.
    """

    rows: int
    loss: Any
    auc: Any
    nonzero: Any
    seconds: float
    last_pass_loss: Any = None
    holdout: Evaluation | None = None
    best: int | None = None
    failures: tuple[str | None, ...] | None = None

    def _single(self) -> Model:
        return super()._single() if self.best is None else self.pick(self.best)


def train(
    source: Source,
    optimizer: optax.GradientTransformation,
    features: Features | None = None,
    *,
    format: str | None = None,
    header: bool = True,
    separator: str | None = None,
    quoting: bool = True,
    loss: str | Callable[[Array, Array], Array] = "logistic",
    intercept: bool = True,
    batch_size: int = 1,
    num_models: int | None = None,
    passes: int = 1,
    holdout: Source | None = None,
    save: Target | None = None,
    save_every: int | None = None,
    predictions: Target | None = None,
    progress: bool = False,
) -> Trained:
    """Trains a linear model in bounded memory. It is what `optax-ext train` calls.

    The arguments up to `quoting` are as in `ox.io.read`. `optimizer` and those from `loss` to
    `num_models` are as in `ox.linear_learner`. A bad row, or a step that is not finite, raises
    `ValueError`, which names the file and the line. Paths to write are checked first.

    Args:
        passes: How many times to go over `source`, in its order.
        holdout: Labelled rows to score the final model on, written like those of `source`.
        save: A path for the model, or for the best of a sweep.
        save_every: Saves after every so many rows as well, rounded up to whole batches.
        predictions: A path, or `"-"`, for each row's prediction before it was first learnt from.
        progress: Shows a bar on standard error.

    Example:
        >>> import polars as pl
        >>> frame = pl.DataFrame({"click": [1, 0] * 50, "site": ["a", "b"] * 50})
        >>> trained = ox.io.train(frame, ox.ftrl(1.0, l1=1.0), ox.io.Features(label="click"))
        >>> trained.rows, trained.nonzero, trained.auc > 0.99
        (100, 2, True)
    """
    started = time.perf_counter()
    reader = Reader(source, features, Purpose.LEARN, Dialect(format, header, separator, quoting))
    learner = linear_learner(
        optimizer,
        reader.features.num_features,
        loss=loss,
        intercept=intercept,
        batch_size=batch_size,
        num_models=num_models,
    )
    options = Options(passes, holdout, save, save_every, predictions, progress)
    options.check(learner, reader)
    return _trained(Model(learner, learner.init(), reader.features), reader, options, started)


def resume(
    model: Model | Target,
    source: Source,
    *,
    format: str | None = None,
    separator: str | None = None,
    quoting: bool | None = None,
    passes: int = 1,
    holdout: Source | None = None,
    save: Target | None = None,
    save_every: int | None = None,
    predictions: Target | None = None,
    progress: bool = False,
) -> Trained:
    """Trains on, with every setting from the model. It is what `optax-ext train --resume` calls.

    The result is that of one run over the earlier rows and these, bit for bit, and its scores are
    of these alone. `model` is a `Model`, which stays as it is, or the path of a saved one. The
    arguments up to `quoting` are as in `predict`, and the others as in `train`.

    Example:
        >>> import polars as pl
        >>> log = pl.DataFrame({"label": [1, 0] * 50, "site": ["a", "b"] * 50})
        >>> resumed = ox.io.resume(ox.io.train(log[:60], ox.ftrl(1.0)), log[60:])
        >>> resumed.rows, int(resumed.state.num_rows)
        (40, 100)
    """
    started = time.perf_counter()
    start = saving.opened(model)
    reader = start._reader(source, Purpose.LEARN, format, separator, quoting)
    options = Options(passes, holdout, save, save_every, predictions, progress)
    options.check(start.learner, reader)
    if isinstance(model, Model):
        start = dataclasses.replace(start, state=jax.tree.map(jnp.copy, start.state))
    return _trained(start, reader, options, started)


def _trained(start: Model, reader: Reader, options: Options, started: float) -> Trained:
    run, is_sweep = Run(start, reader, options), start.learner.num_models is not None
    run.learn()
    model, progressive, holdout = run.model, run.first_pass.evaluation(), None
    if options.holdout is not None:
        holdout = predicting.evaluate(model, options.holdout, progress=options.progress)
    best = best_of((holdout or progressive).loss, run.failed) if is_sweep else 0
    run.save(best)
    nonzero = np.count_nonzero(np.asarray(model.learner.params(model.state)[0]), axis=0)
    return Trained(
        **vars(model),
        **progressive._asdict(),
        nonzero=nonzero if is_sweep else int(nonzero),
        seconds=time.perf_counter() - started,
        last_pass_loss=run.last_pass.evaluation().loss,
        holdout=holdout,
        best=best if is_sweep else None,
        failures=tuple(run.failures) if is_sweep else None,
    )
