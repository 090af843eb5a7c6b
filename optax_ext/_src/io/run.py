"""The loop over a run's chunks: learn, score, write predictions, save."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np
from jax import Array

from optax_ext._src.core import checks
from optax_ext._src.io import outputs, predicting, saving, stored
from optax_ext._src.io.chunks import Chunk, Places, for_sweep, in_periods, in_whole_batches
from optax_ext._src.io.model import Model
from optax_ext._src.io.outputs import Target
from optax_ext._src.io.reading import Reader
from optax_ext._src.io.schema import Purpose
from optax_ext._src.io.scores import Scores
from optax_ext._src.io.sources import Source
from optax_ext._src.io.unfinished import Unfinished
from optax_ext._src.sparse import screening
from optax_ext._src.sparse.learner import LinearLearner

_OVERFLOW = "makes the step overflow: lower the learning rate, or rescale the values"


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments that `train` and `resume` share."""

    passes: int
    holdout: Source | None
    save: Target | None
    save_every: int | None
    predictions: Target | None
    progress: bool

    def check(self, learner: LinearLearner, reader: Reader) -> None:
        if checks.size("passes", self.passes) > 1:
            reader.refuse_pipes(f"{self.passes} passes read each file {self.passes} times")
        if self.save_every is not None:
            checks.size("save_every", self.save_every, most=2**62)
            if self.save is None:
                raise ValueError("--save-every (save_every=) needs --save (save=).")
        self.refuse_overwriting(reader)
        outputs.refuse_overwriting(self.predictions, "predictions", [self.save])
        saving.refuse_replacing_a_model(self.predictions)
        if self.save is not None:
            stored.check_savable(learner)
            saving.check_target(self.save)

    def refuse_overwriting(self, reader: Reader) -> None:
        paths = [file.path for file in reader.files]
        outputs.refuse_overwriting(self.save, "the model", paths)
        outputs.refuse_overwriting(self.predictions, "predictions", paths)


def best_of(losses: np.ndarray | None, failed: np.ndarray) -> int:
    """The lowest loss among the models that skipped no row."""
    sound = np.flatnonzero(~failed)
    return int(sound[0 if losses is None else np.nan_to_num(losses[sound], nan=np.inf).argmin()])


class Run:
    """Takes over the state of `start`, which is unusable afterwards."""

    def __init__(self, start: Model, reader: Reader, options: Options) -> None:
        self._start, self._reader, self._options = start, reader, options
        self._learner, self._state = start.learner, start.state
        self._unfinished: Unfinished | None = None
        self.first_pass, self.last_pass = Scores(self._learner), Scores(self._learner, False)
        # Where each model of a sweep first overflowed.
        self.failures: list[str | None] = [None] * (self._learner.num_models or 1)
        self._pass_rows = math.inf
        # Rows of a batch that is taken up again come before 0, as they have been scored.
        self._position = -len(start._unfinished.rows) if start._unfinished else 0

    @property
    def model(self) -> Model:
        return Model(
            self._learner,
            self._state,
            self._start.features,
            _schema=self._reader.schema,
            _dialect=self._reader.dialect,
            _unfinished=self._unfinished,
        )

    @property
    def failed(self) -> np.ndarray:
        return np.array([failure is not None for failure in self.failures])

    def learn(self) -> None:
        options, batch_size = self._options, self._learner.batch_size
        period = options.save_every and -(-options.save_every // batch_size) * batch_size
        labels, learnt = screening.Labels(self._learner._loss, self._learner.dtype), 0
        if self._start._unfinished:
            self._state = self._start._unfinished.undone(self._state)
        with contextlib.ExitStack() as stack:
            target = options.predictions
            write = None if target is None else stack.enter_context(outputs.writing(target))
            bar = stack.enter_context(self._reader.progress_bar(options.progress, options.passes))
            chunks = for_sweep(
                in_whole_batches(self._chunks(bar.update), batch_size), self._learner
            )
            # One chunk is left to train in the background while the next is read.
            running: list[tuple[Chunk, Callable[[], Array]]] = []
            for chunk in in_periods(chunks, period) if period else chunks:
                if len(chunk.rows) % batch_size:
                    self._unfinished = Unfinished.of(chunk.rows, self._state)
                with chunk.places.in_errors():
                    labels.check(chunk.rows)
                    self._state, margins = self._learner._start_learning(
                        self._state, chunk.rows, donate=True
                    )
                running.append((chunk, margins))
                learnt += len(chunk.rows)
                is_due = period and learnt % period == 0
                while len(running) > (0 if is_due else 1):
                    self._record(*running.pop(0), write)
                if is_due:
                    self.save(best_of(self.first_pass.losses(), self.failed))
                bar.set_postfix_str(f"{learnt:,} rows", refresh=False)
            for last in running:
                self._record(*last, write)

    def save(self, best: int) -> None:
        if self._options.save is not None:
            model = self.model
            saving.save(model.pick(best) if self._learner.num_models else model, self._options.save)

    def _chunks(self, on_progress: Callable[[float], object]) -> Iterator[Chunk]:
        rows = 0
        for chunk in self._reader.chunks(on_progress):
            if not rows:
                self._check_holdout()
                if own := self._start._unfinished:
                    numbers = np.arange(len(own.rows)) + 1
                    yield Chunk(own.rows, Places.of("The model's unfinished batch, row", numbers))
            rows += len(chunk.rows)
            yield Chunk(chunk.rows, chunk.places)
        if not rows:
            raise ValueError(f"There are no rows in {self._reader.name}.")
        self._pass_rows = rows
        for _ in range(self._options.passes - 1):
            yield from self._reader.chunks(on_progress)

    def _check_holdout(self) -> None:
        """Reads all of it once the columns are known, so that a fault in it costs no training."""
        if self._options.holdout is not None:
            reader = self.model._reader(self._options.holdout, Purpose.EVALUATE)
            reader.refuse_pipes("Held-out rows are checked before training and scored after it")
            self._options.refuse_overwriting(reader)
            predicting.evaluate(self.model, self._options.holdout)

    def _record(
        self, chunk: Chunk, found: Callable[[], Array], write: outputs.Write | None
    ) -> None:
        rows, passes = chunk.rows, self._options.passes
        margins = np.asarray(found()).reshape(len(rows), -1)
        self._note_failures(margins, chunk.places)

        def score(scores: Scores, start: float, stop: float) -> np.ndarray:
            part = slice(*(int(np.clip(at - self._position, 0, len(rows))) for at in (start, stop)))
            weights = None if rows.weights is None else rows.weights[part]
            scores.add(margins[part], rows.y[part], weights)
            return margins[part]

        # Only the first pass predicts rows that the model has not seen.
        progressive = score(self.first_pass, 0, self._pass_rows)
        if write and len(progressive):
            write(predicting.lines(predicting.predictions(self._learner, progressive)))
        if passes > 1:
            score(self.last_pass, self._pass_rows * (passes - 1), math.inf)
        self._position += len(rows)

    def _note_failures(self, margins: np.ndarray, places: Places) -> None:
        """A sweep goes on while one of its models does."""
        skipped = np.isnan(margins)
        if skipped.any():
            firsts = skipped.argmax(axis=0)
            new = np.flatnonzero(skipped.any(axis=0) & ~self.failed)
            for model in new:
                self.failures[model] = places.shown(int(firsts[model]))
            if self.failed.all():
                raise ValueError(f"{places.shown(int(firsts[new].max()))} {_OVERFLOW}.")
