"""The loop over passes and their chunks: learn, score, write predictions, save."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from optax_ext._src.core import checks
from optax_ext._src.io import chunks, outputs, predict, shuffling
from optax_ext._src.io.chunks import Chunk, SourceLocations
from optax_ext._src.io.features.schema import ReadMode
from optax_ext._src.io.metrics import LabelOrder, StreamingMetrics
from optax_ext._src.io.model import format_v1, serialization
from optax_ext._src.io.model.model import Model, PartialBatch
from optax_ext._src.io.outputs import Target
from optax_ext._src.io.reader import Reader
from optax_ext._src.io.row_cache import RowCache
from optax_ext._src.io.sources import Source
from optax_ext._src.sparse import internal
from optax_ext._src.sparse.columns import ColumnSpec
from optax_ext._src.sparse.learner import LinearLearner

_MAX_SEED = 2**63 - 1
_MAX_SAVE_EVERY = 2**62  # Still an int64 once it is rounded up to whole batches.
_OVERFLOW = "makes the step overflow: lower the learning rate, or rescale the values"


class Snapshot(NamedTuple):
    """A run as it stood after one pass."""

    num_passes: int
    model: Model
    best: int  # Of a sweep's models.
    failures: tuple[str | None, ...]
    holdout: StreamingMetrics | None


@dataclasses.dataclass(eq=False)
class Run:
    """Trains `learner` from zeros, or from `resumed`, whose state is unusable afterwards.

    The fields from `passes` to `progress` are the arguments of `train`, and are checked at once.
    """

    learner: LinearLearner
    reader: Reader
    passes: int
    shuffle: bool
    seed: int
    holdout: Source | None
    save: Target | None
    save_every: int | None
    predictions: Target | None
    progress: bool
    resumed: dataclasses.InitVar[Model | None] = None

    def __post_init__(self, resumed: Model | None) -> None:
        self._check_options()
        self._state: Any = resumed and resumed.state
        self._partial_batch = resumed._partial_batch if resumed else None
        self._origin = resumed._origin if resumed else None
        self._labels = internal.label_validator(self.learner)
        self._write: Callable[..., None] | None = None
        self._num_learnt = 0
        self.rows = 0  # In a pass.
        self.first_pass = self.latest_pass = StreamingMetrics(self.learner)
        self.order = LabelOrder(internal.loss(self.learner))
        # Where each model of a sweep first overflowed.
        self._failures: list[str | None] = [None] * (self.learner.num_models or 1)

    def _check_options(self) -> None:
        if checks.static_int("passes", self.passes) > 1:
            self.reader.check_rereadable(f"{self.passes} passes read each file {self.passes} times")
        if checks.static_int("seed", self.seed, minimum=0, maximum=_MAX_SEED) and not self.shuffle:
            raise ValueError("--seed (seed=) needs --shuffle (shuffle=True).")
        if self.save_every is not None:
            checks.static_int("save_every", self.save_every, maximum=_MAX_SAVE_EVERY)
            if self.save is None:
                raise ValueError("--save-every (save_every=) needs --save (save=).")
        self._check_no_input_overwritten(self.reader)
        if self.save is not None:
            format_v1.check_savable(self.learner)

    def _check_no_input_overwritten(self, reader: Reader) -> None:
        outputs.check_not_in_use(self.save, "the model", reader.paths)
        outputs.check_not_in_use(self.predictions, "predictions", reader.paths, self.save)

    def train(self) -> Snapshot:
        """Saves and returns the pass with the lowest held-out loss, or else the last."""
        with predict.writing(self.predictions, self.learner, self.reader) as self._write:
            with (
                self.reader.progress_bar(self.progress, self.passes) as bar,
                contextlib.closing(RowCache(is_wanted=self.passes > 1)) as self._cache,
            ):
                kept = self._run_passes(bar)
            self._save(kept.model, kept.best)
        return kept

    def _run_passes(self, bar: tqdm) -> Snapshot:
        lowest_loss = np.inf
        for epoch in range(self.passes):
            if epoch:  # Only the first pass predicts rows that the model has not seen.
                self.latest_pass = StreamingMetrics(self.learner, with_auc=False)
                self._write = None
            self._learn_pass(epoch, bar)
            model, holdout = self._model(), self._score_holdout(self.progress)
            best = self._best_model(holdout or self.first_pass)
            loss = holdout.ranking_losses()[best] if holdout else np.inf
            if loss <= lowest_loss:
                lowest_loss = loss
                if holdout and epoch + 1 < self.passes:  # The next pass donates the state.
                    model = dataclasses.replace(model, state=jax.tree.map(jnp.copy, model.state))
                kept = Snapshot(epoch + 1, model, best, tuple(self._failures), holdout)
        return kept

    def _model(self) -> Model:
        return Model(
            self.learner,
            self._state,
            self.reader.features,
            _schema=self.reader.finder.schema,
            _dialect=self.reader.dialect,
            _partial_batch=self._partial_batch,
            _origin=self._origin,
        )

    def _best_model(self, metrics: StreamingMetrics) -> int:
        """Returns the index of the lowest loss among the models that skipped no row."""
        candidates = np.flatnonzero([failure is None for failure in self._failures])
        return int(candidates[metrics.ranking_losses()[candidates].argmin()])

    def _save(self, model: Model, best: int) -> None:
        if self.save is not None:
            serialization.write(model.pick(best) if self.learner.num_models else model, self.save)

    def _score_holdout(self, progress: bool) -> StreamingMetrics | None:
        if self.holdout is None:
            return None
        model = self._model()
        reader = model._reader(self.holdout, ReadMode.EVALUATE, encoding=self.reader.encoding)
        reader.check_rereadable("Held-out rows are checked before training and scored after it")
        self._check_no_input_overwritten(reader)
        return predict.score(model, reader, progress)

    def _learn_pass(self, epoch: int, bar: tqdm) -> None:
        batch_size = self.learner.batch_size
        period = self.save_every and -(-self.save_every // batch_size) * batch_size
        partial_batch, self._partial_batch = self._partial_batch, None
        num_repeated = 0
        if partial_batch:
            self._state = partial_batch.undo(self._state)
            num_repeated = len(partial_batch.rows)
            self._num_learnt -= self._num_learnt % batch_size
        aligned = chunks.align_to_batches(self._chunks(epoch, partial_batch, bar), batch_size)
        cut = chunks.split_for_sweep(aligned, self.learner)
        # One chunk is left to train in the background while the next is read.
        pending: list[Callable[[], None]] = []
        for chunk in chunks.split_every(cut, period, self._num_learnt) if period else cut:
            pending.append(self._learn_async(chunk, num_repeated))
            self._num_learnt += len(chunk.rows)
            num_repeated = 0
            is_due = period and self._num_learnt % period == 0
            while len(pending) > (0 if is_due else 1):
                pending.pop(0)()
            if is_due:
                self._save(self._model(), self._best_model(self.first_pass))
            bar.set_postfix_str(f"{self._num_learnt:,} rows", refresh=False)
        for record in pending:
            record()

    def _learn_async(self, chunk: Chunk, num_repeated: int) -> Callable[[], None]:
        """Starts learning, and returns a call that waits for the margins and records them.

        The first `num_repeated` rows come from a partial batch, and were scored before.
        """
        learner, rows = self.learner, chunk.rows
        if len(rows) % learner.batch_size:
            self._partial_batch = PartialBatch.of(rows, self._state)
        with chunk.locations.annotate_errors():
            self._labels.check(rows)
            num_warmup = internal.num_warmup_rows(learner, self._state, rows)
            self._state, wait_for_margins = internal.learn_async(learner, self._state, rows)

        def record() -> None:
            margins = np.asarray(wait_for_margins()).reshape(len(rows), -1)
            self._note_failures(margins, chunk.locations)
            scored = slice(max(num_repeated, num_warmup), None)
            weights = None if rows.weights is None else rows.weights[scored]
            self.latest_pass.add(margins[scored], rows.y[scored], weights)
            if self._write and num_repeated < len(rows):
                positions = None if chunk.positions is None else chunk.positions[num_repeated:]
                predictions = predict.predictions(learner, margins[num_repeated:])
                self._write(predictions, positions=positions)

        return record

    def _chunks(self, epoch: int, partial_batch: PartialBatch | None, bar: tqdm) -> Iterator[Chunk]:
        if partial_batch:
            numbers = np.arange(len(partial_batch.rows)) + 1
            locations = SourceLocations.of("The model's unfinished batch, row", numbers)
            positions = -numbers if self.shuffle else None
            yield Chunk(partial_batch.rows, locations, positions=positions)
        stream = self._later_reading(bar) if epoch else self._first_reading(bar)
        if self.shuffle:
            stream = shuffling.shuffle(stream, self.seed, epoch)
        for chunk in stream:
            if not epoch:
                y, weights = chunk.rows.y, chunk.rows.weights
                self.order.add(y if weights is None else y[weights > 0])
            yield Chunk(chunk.rows, chunk.locations, positions=chunk.positions)

    def _first_reading(self, bar: tqdm) -> Iterator[Chunk]:
        for chunk in self.reader.chunks(bar.update):
            if self._state is None:
                self._initialize(chunk)
            if not self.rows:  # So that a fault in the held-out rows costs no training.
                self._score_holdout(progress=False)
            self.rows += len(chunk.rows)
            self._cache.add(chunk)
            yield chunk

    def _later_reading(self, bar: tqdm) -> Iterator[Chunk]:
        if not self._cache.num_chunks:
            yield from self.reader.chunks(bar.update)
            return
        for chunk in self._cache.chunks():
            bar.update((bar.total or 0) / self.passes * len(chunk.rows) / self.rows)
            yield chunk

    def _initialize(self, first: Chunk) -> None:
        """Builds the state, once the columns are known."""
        if self.learner.normalize and self.reader.kinds == {"table"}:
            numeric = internal.numeric_columns(first.rows)
            spec = numeric.spec if numeric else ColumnSpec((), ())
            self.learner = internal.with_column_spec(self.learner, spec)
        self._state = self.learner.init()

    def _note_failures(self, margins: np.ndarray, locations: SourceLocations) -> None:
        """Records where each model first overflowed, and raises once all of them have."""
        skipped = np.isnan(margins)
        if not skipped.any():
            return
        first_rows = skipped.argmax(axis=0)
        new = np.flatnonzero(skipped.any(axis=0) & [not failure for failure in self._failures])
        for model in new:
            self._failures[model] = locations.describe(int(first_rows[model]))
        if all(self._failures):
            raise ValueError(f"{locations.describe(int(first_rows[new].max()))} {_OVERFLOW}.")
