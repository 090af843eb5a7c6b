"""From files or a frame to a model."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_ext._src.io import outputs
from optax_ext._src.io.features.schema import ReadMode
from optax_ext._src.io.features.spec import Column, Features
from optax_ext._src.io.metrics import Evaluation
from optax_ext._src.io.model import serialization
from optax_ext._src.io.model.model import Model
from optax_ext._src.io.outputs import Target
from optax_ext._src.io.reader import Reader
from optax_ext._src.io.run import Run
from optax_ext._src.io.sources import Dialect, Source
from optax_ext._src.online.ftrl import ftrl
from optax_ext._src.sparse import internal, losses
from optax_ext._src.sparse.factory import linear_learner

# As in the command. A word is rarer than a category, and bench/free_text.py set its rate.
_DEFAULT_LEARNING_RATE = 0.1
_TEXT_LEARNING_RATE = 0.2


@dataclasses.dataclass(frozen=True, eq=False)
class Trained(Model):
    """A `Model`, and how its run went. With `num_models`, each score and `nonzero` is an array.

    Attributes:
        rows: How many rows a pass read.
        loss: The mean of each row's loss before it was first learnt from, weighted by the row
            weights. None if they are all 0. A normalised regression leaves out the rows that were
            predicted before any label had shown its size: the first, or for counts those up to the
            first that is not 0.
        auc: The area under the ROC curve of the same predictions. None unless the loss is logistic
            or hinge and both classes occur.
        nonzero: How many weights are not zero, apart from the intercept.
        seconds: The time taken to read, compile and learn.
        last_pass_loss: With several passes, the loss in the last, on rows that were not new.
        holdout: The model's `Evaluation` on the held-out rows, if there were any.
        best: With `num_models`, the one with the lowest held-out loss, or else the lowest `loss`.
        failures: With `num_models`, the file and line at which each overflowed, or None. Such a
            model is never the best.
        constant_loss: The loss of the best constant prediction, on the rows of `loss`. None for a
            loss function of yours.
        holdout_constant_loss: That constant's loss on the held-out rows.
        best_pass: With `holdout`, the pass from 1 after which its loss was lowest. The model, or
            the whole sweep, is as it was then.
        sorted_by_label: Whether the rows were, or nearly. Then `loss` and `auc` are optimistic.
        unlabelled: How many of the rows, in Vowpal Wabbit's format, had no label. They were
            predicted and not learnt from.
        looks_like_text: The columns that were taken as categories, but seem to hold free text.
        looks_like_id: Those in which nearly every one of the first rows has a value of its own.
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
    constant_loss: float | None = None
    holdout_constant_loss: float | None = None
    best_pass: int | None = None
    sorted_by_label: bool = False
    unlabelled: int = 0
    looks_like_text: tuple[Column, ...] = ()
    looks_like_id: tuple[Column, ...] = ()

    def _single(self) -> Model:
        return super()._single() if self.best is None else self.pick(self.best)


def train(
    source: Source,
    optimizer: optax.GradientTransformation | None = None,
    features: Features | None = None,
    *,
    format: str | None = None,
    header: bool = True,
    separator: str | None = None,
    quoting: bool = True,
    encoding: str | None = None,
    loss: str | Callable[[Array, Array], Array] = "logistic",
    intercept: bool = True,
    batch_size: int = 1,
    num_models: int | None = None,
    normalize: bool = True,
    passes: int = 1,
    shuffle: bool = False,
    seed: int = 0,
    holdout: Source | None = None,
    save: Target | None = None,
    save_every: int | None = None,
    predictions: Target | None = None,
    progress: bool = False,
) -> Trained:
    """Trains a linear model in bounded memory. It is what `optax-ext train` calls.

    The arguments up to `encoding` are as in `ox.io.read`, but a column with fractional values is
    numeric unless `features` says otherwise. `optimizer` and those from `loss` to `num_models` are
    as in `ox.linear_learner`. The default is `ox.ftrl(0.1)`, or `ox.ftrl(0.2)` with text columns.
    A bad row, or a step that is not finite, raises `ValueError`, which names the file and the
    line. Paths to write are checked first: a model replaces only a model, and predictions only
    predictions.

    Args:
        normalize: Learns in standard units, so that those of the columns and of a regression's
            labels do not matter. False gives the textbook method on the raw values.
        passes: How many times to go over `source`.
        shuffle: Takes the rows of each pass in a random order, by way of a temporary file if they
            are many. `predictions` keep the order of `source`.
        seed: Of that order.
        holdout: Labelled rows, written like those of `source`, to score the model on after each
            pass. The best pass is the one that is returned and saved.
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
    dialect = Dialect(format, header, separator, quoting, encoding)
    is_binary = losses.resolve(loss).binary
    reader = Reader(source, features, ReadMode.LEARN, dialect, infers=True, is_binary=is_binary)
    rate = _TEXT_LEARNING_RATE if reader.features.text else _DEFAULT_LEARNING_RATE
    learner = linear_learner(
        ftrl(rate) if optimizer is None else optimizer,
        reader.finder.features.num_features,
        loss=loss,
        intercept=intercept,
        batch_size=batch_size,
        num_models=num_models,
        normalize=normalize,
    )
    options = passes, shuffle, seed, holdout, save, save_every, predictions, progress
    run = Run(learner, reader, *options)
    with outputs.save_lock(save):
        return _run_training(run, started)


def resume(
    model: Model | Target,
    source: Source,
    *,
    format: str | None = None,
    separator: str | None = None,
    quoting: bool | None = None,
    encoding: str | None = None,
    category: Sequence[Column] = (),
    passes: int = 1,
    shuffle: bool = False,
    seed: int = 0,
    holdout: Source | None = None,
    save: Target | None = None,
    save_every: int | None = None,
    predictions: Target | None = None,
    progress: bool = False,
    **hyperparameters: Any,
) -> Trained:
    """Resumes training with the model's settings. It is what `optax-ext train --resume` calls.

    The result is that of one run over the earlier rows and these, bit for bit, and its scores are
    of these alone. `model` is a `Model`, which stays as it is, or the path of a saved one. The
    arguments up to `encoding` are as in `predict`, and the others as in `train`. `category` names
    columns that were taken as categories for their integers, and may now hold fractions too.

    Any other keyword, such as `learning_rate` or `l1`, changes that setting of the optimizer from
    here on. One that the method's state cannot follow raises `ValueError`, which says why.

    Example:
        >>> import polars as pl
        >>> log = pl.DataFrame({"label": [1, 0] * 50, "site": ["a", "b"] * 50})
        >>> resumed = ox.io.resume(ox.io.train(log[:60], ox.ftrl(1.0)), log[60:])
        >>> resumed.rows, int(resumed.state.num_rows)
        (40, 100)
    """
    started = time.perf_counter()
    options = passes, shuffle, seed, holdout, save, save_every, predictions, progress
    with outputs.save_lock(save):
        start = serialization.as_model(model)
        schema = start._schema.with_categories(Features(category=category).category)
        state = jax.tree.map(jnp.copy, start.state) if start is model else start.state
        start = dataclasses.replace(start, state=state, _schema=schema)._retuned(hyperparameters)
        reader = start._reader(source, ReadMode.LEARN, format, separator, quoting, encoding)
        run = Run(start.learner, reader, *options, resumed=start)
        if save is not None:
            serialization.check_no_lost_update(start, save)
        return _run_training(run, started)


def _run_training(run: Run, started: float) -> Trained:
    num_passes, model, best, failures, holdout = run.train()
    is_sweep = model.learner.num_models is not None
    progressive, labels = run.first_pass.evaluation(), run.first_pass.labels
    weights = internal.standardized_coef(model.learner, model.state)
    nonzero = np.count_nonzero(np.asarray(weights), axis=0)
    return Trained(
        **vars(model),
        rows=run.rows,
        loss=progressive.loss,
        auc=progressive.auc,
        nonzero=nonzero if is_sweep else int(nonzero),
        seconds=time.perf_counter() - started,
        last_pass_loss=run.latest_pass.evaluation().loss if run.passes > 1 else None,
        holdout=holdout.evaluation() if holdout else None,
        best=best if is_sweep else None,
        failures=failures if is_sweep else None,
        constant_loss=labels.constant_loss(labels),
        holdout_constant_loss=holdout.labels.constant_loss(labels) if holdout else None,
        best_pass=num_passes if holdout else None,
        sorted_by_label=run.order.is_sorted,
        unlabelled=run.reader.num_unlabelled,
        looks_like_text=run.reader.finder.suspects.free_text,
        looks_like_id=run.reader.finder.suspects.ids,
    )
