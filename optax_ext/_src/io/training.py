"""One pass over files or a frame, from text to model."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import optax
from jax import Array
from tqdm import tqdm

from optax_ext._src.io.chunks import in_whole_batches
from optax_ext._src.io.features import Features
from optax_ext._src.io.reading import Dialect, Reader, Source
from optax_ext._src.io.scores import Scores
from optax_ext._src.sparse import screening
from optax_ext._src.sparse.learner import LinearLearner, linear_learner
from optax_ext._src.sparse.rows import refuse
from optax_ext._src.sparse.state import LearnerState


@dataclasses.dataclass(frozen=True, eq=False)
class Trained:
    """The result of `train`. With `num_models`, `loss`, `auc` and `nonzero` are arrays.

    Attributes:
        learner: With `state`, it predicts and goes on learning.
        state: The model after the last row.
        features: To read new rows with, so that they are hashed alike.
        rows: How many rows were read.
        loss: The mean of each row's loss before it was learnt from, weighted by the row weights.
            None if they are all 0.
        auc: The area under the ROC curve of the same predictions. None unless the loss is logistic
            or hinge and both classes occur.
        nonzero: How many weights are not zero, apart from the intercept.
        seconds: The time taken to read, compile and learn.
    """

    learner: LinearLearner = dataclasses.field(repr=False)
    state: LearnerState = dataclasses.field(repr=False)
    features: Features
    rows: int
    loss: Any
    auc: Any
    nonzero: Any
    seconds: float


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
    progress: bool = False,
) -> Trained:
    """Trains a linear model in one pass, in bounded memory. It is what `optax-ext train` calls.

    The arguments up to `quoting` are as in `ox.io.read`, and the others and `optimizer` as in
    `ox.linear_learner`. A bad row, or a step that is not finite, raises `ValueError`, which names
    the file and the line. `progress` shows a bar on standard error.

    Example:
        >>> import polars as pl
        >>> frame = pl.DataFrame({"click": [1, 0] * 50, "site": ["a", "b"] * 50})
        >>> trained = ox.io.train(frame, ox.ftrl(1.0, l1=1.0), ox.io.Features(label="click"))
        >>> trained.rows, trained.nonzero, trained.auc > 0.99
        (100, 2, True)
    """
    started = time.perf_counter()
    reader = Reader(source, features, Dialect(format, header, separator, quoting))
    learner = linear_learner(
        optimizer,
        reader.features.num_features,
        loss=loss,
        intercept=intercept,
        batch_size=batch_size,
        num_models=num_models,
    )
    state, scores = learner.init(), Scores(learner._loss, num_models or 1)
    num_rows, negative_label = 0, None
    unit = "B" if reader.frame is None else " rows"
    with tqdm(
        total=reader.size, unit=unit, unit_scale=True, leave=False, disable=not progress
    ) as bar:
        for rows, places in in_whole_batches(reader.chunks(True, bar.update), learner.batch_size):
            with places.in_errors():
                if learner._loss.binary:
                    negative_label = screening.check_one_negative_class(rows.y, negative_label)
                state, found = learner.learn(state, rows, donate=True)
                margins = np.asarray(found).reshape(len(rows), -1)
                fault = "makes the step overflow: lower the learning rate, or rescale the values"
                refuse(np.isnan(margins).any(axis=1), rows.y, fault)
            scores.add(margins, rows.y, rows.weights)
            num_rows += len(rows)
            bar.set_postfix_str(f"{num_rows:,} rows", refresh=False)
    if not num_rows:
        names = ", ".join(str(file.path) for file in reader.files)
        raise ValueError(f"There are no rows in {names or 'the source'}.")

    def of_models(values: Any) -> Any:
        return values if values is None or num_models else values.item()

    nonzero = np.count_nonzero(np.asarray(learner.params(state)[0]), axis=0)
    mean_loss, auc, nonzero = map(of_models, (scores.loss(), scores.auc(), nonzero))
    return Trained(
        learner,
        state,
        reader.features,
        num_rows,
        mean_loss,
        auc,
        nonzero,
        time.perf_counter() - started,
    )
