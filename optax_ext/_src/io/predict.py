"""A model's predictions and scores on new rows."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from optax_ext._src.io import outputs, score_lines, shuffling
from optax_ext._src.io.chunks import Chunk, split_for_sweep
from optax_ext._src.io.features.schema import ReadMode
from optax_ext._src.io.features.spec import Column, Features
from optax_ext._src.io.metrics import Evaluation, StreamingMetrics
from optax_ext._src.io.model import format_v1, serialization
from optax_ext._src.io.model.model import Model
from optax_ext._src.io.outputs import Target
from optax_ext._src.io.reader import Reader
from optax_ext._src.io.sources import Source
from optax_ext._src.sparse import internal
from optax_ext._src.sparse.learner import LinearLearner

_LINES_PER_WRITE = 2**14
# For the warning of unfamiliar features.
_SAMPLE_ROWS = 1000
_MIN_FEATURES = 4  # Fewer may well all be new.
_MIN_SEEN_FRACTION = 0.1  # Our own.


def predictions(learner: LinearLearner, margins: np.ndarray) -> np.ndarray:
    """Returns probabilities for the logistic loss, mean counts for Poisson's, and else margins."""
    values = margins.astype(float)
    with np.errstate(over="ignore"):
        match internal.loss(learner).given:
            case "logistic":
                values = 1 / (1 + np.exp(-values))
            case "poisson":
                values = np.exp(values)
        return values.astype(margins.dtype)


@contextlib.contextmanager
def writing(
    target: Target | None, learner: LinearLearner, reader: Reader, header: bytes = b""
) -> Iterator[Callable[..., None] | None]:
    """Yields a function that writes predictions in the order of the source, if there is a target.

    With a `header` they are CSV, beside their ids. A target that holds anything but predictions is
    refused, at the start and at the end.
    """
    if target is None:
        yield None
        return
    checked = target, learner.num_models or 1, reader.kinds == {"vw"}, header
    outputs.check_predictions_target(*checked)
    with outputs.atomic_write(target) as write, contextlib.ExitStack() as stack:
        file, ordered = None, np.zeros((0, 0))
        unwritten = [header]  # Until the first rows have been read, so that an error comes alone.

        def add(
            numbers: np.ndarray,
            ids: pl.DataFrame | None = None,
            positions: np.ndarray | None = None,
        ) -> None:
            nonlocal file, ordered
            if header and ids is not None:
                write(b"".join([*unwritten, score_lines.with_ids(numbers, ids)]))
                unwritten.clear()
            elif positions is None:
                write(score_lines.plain(numbers, None if ids is None else ids.to_series()))
            else:
                file = file or stack.enter_context(shuffling.scratch_file())
                if (size := int(positions.max()) + 1) > len(ordered):
                    ordered = np.memmap(file, numbers.dtype, "r+", shape=(size, numbers.shape[1]))
                ordered[positions] = numbers

        yield add
        write(b"".join(unwritten))
        for start in range(0, len(ordered), _LINES_PER_WRITE):
            write(score_lines.plain(np.array(ordered[start : start + _LINES_PER_WRITE])))
        outputs.check_predictions_target(*checked)


def _margins(model: Model, reader: Reader, progress: bool) -> Iterator[tuple[Chunk, np.ndarray]]:
    with reader.progress_bar(progress) as bar:
        for index, chunk in enumerate(split_for_sweep(reader.chunks(bar.update), model.learner)):
            if index == 0:
                _warn_if_unfamiliar(model, chunk)
            with chunk.locations.annotate_errors():
                margins = internal.predict_on_host(model.learner, model.state, chunk.rows)
            yield chunk, margins.reshape(len(chunk.rows), -1)


def predict(
    model: Model | Target,
    source: Source,
    *,
    output: Target | None = None,
    margins: bool = False,
    tags: bool = False,
    id: Sequence[Column] = (),
    format: str | None = None,
    separator: str | None = None,
    quoting: bool | None = None,
    encoding: str | None = None,
    progress: bool = False,
) -> Any:
    """Returns one prediction for each row. It is what `optax-ext predict` calls.

    That is a probability for the logistic loss, a mean count for Poisson's, and else the margin.
    For a normalised squared loss they are float64. Rows are read as the model's were. Labels are
    not used, and may be absent or `?`. In a table with a header, so may weights.

    Args:
        model: A `Model`, or the path of a saved one.
        source: As in `read`.
        output: A path, or `"-"` for standard output, to write one prediction a line to, in
            bounded memory. Without it they are returned as an array.
        margins: Gives the margins themselves.
        tags: Adds a tab and the row's tag to each line of `output`, for Vowpal Wabbit's format.
        id: Columns of a table to copy beside each prediction. `output` is then CSV with a header,
            and without it a Polars frame is returned. Its last column is `prediction` or `margin`.
        format: As in `read`. Where neither it nor an extension tells, it is the model's.
        separator: As in `read`. For a file in the model's format, the default is the model's.
        quoting: Likewise.
        encoding: As in `read`. The default is the one that the model was given, if any.
        progress: Shows a bar on standard error.

    Example:
        >>> import polars as pl
        >>> log = pl.DataFrame({"label": [1, 0] * 50, "site": ["a", "b"] * 50})
        >>> trained = ox.io.train(log, ox.ftrl(1.0))
        >>> ox.io.predict(trained, pl.DataFrame({"site": ["a", "b"]})).round().tolist()
        [1.0, 0.0]
    """
    loaded = serialization.as_model(model)
    ids = Features(ignore=id).ignore
    reader = loaded._reader(source, ReadMode.PREDICT, format, separator, quoting, encoding, ids)
    if tags and (output is None or reader.kinds != {"vw"}):
        raise ValueError("Tags come from Vowpal Wabbit's format only, and are written to output.")
    if ids and reader.kinds != {"table"}:
        raise ValueError("--id (id=) names a table's columns. Vowpal Wabbit's rows have --tags.")
    model_files = [loaded._origin.path] if loaded._origin else []
    outputs.check_not_in_use(output, "predictions", [*model_files, *reader.paths])
    learner = loaded.learner
    names = _column_names(ids, "margin" if margins else "prediction", learner) if ids else []
    found = [np.zeros((0, learner.num_models or 1), internal.margin_dtype(learner))]
    found_ids: list[Any] = []
    with writing(output, learner, reader, score_lines.header(names) if ids else b"") as write:
        for chunk, numbers in _margins(loaded, reader, progress):
            numbers = numbers if margins else predictions(learner, numbers)
            if write:
                write(numbers, chunk.ids if tags or ids else None)
            else:
                found.append(numbers)
                found_ids += [chunk.ids] if ids else []
    if write:
        return None
    if not ids:
        return np.concatenate(found).reshape(-1, *internal.model_shape(learner))
    id_columns: Any = pl.concat(found_ids, how="vertical_relaxed") if found_ids else [[]] * len(ids)
    return pl.DataFrame(dict(zip(names, [*id_columns, *np.concatenate(found).T], strict=True)))


def _column_names(ids: Sequence[Column], score: str, learner: LinearLearner) -> list[str]:
    scores = [f"{score}_{model}" for model in range(learner.num_models or 0)] or [score]
    names = [*map(str, ids), *scores]
    if len(set(names)) < len(names):
        raise ValueError(f"The output would have two columns of one name, among {names}.")
    return names


def evaluate(
    model: Model | Target,
    source: Source,
    *,
    format: str | None = None,
    separator: str | None = None,
    quoting: bool | None = None,
    encoding: str | None = None,
    progress: bool = False,
) -> Evaluation:
    """Returns the loss and AUC on labelled rows. The arguments are as in `predict`."""
    loaded = serialization.as_model(model)
    reader = loaded._reader(source, ReadMode.EVALUATE, format, separator, quoting, encoding)
    return score(loaded, reader, progress).evaluation()


def score(model: Model, reader: Reader, progress: bool) -> StreamingMetrics:
    scores = StreamingMetrics(model.learner)
    labels = internal.label_validator(model.learner)
    for chunk, margins in _margins(model, reader, progress):
        with chunk.locations.annotate_errors():
            labels.check(chunk.rows)
        scores.add(margins, chunk.rows.y, chunk.rows.weights)
    return scores


def _warn_if_unfamiliar(model: Model, chunk: Chunk) -> None:
    """Warns of features that the model has rarely seen, which mostly means a misread file."""
    entries = internal.csr(chunk.rows[:_SAMPLE_ROWS])
    start = chunk.locations.describe(0)
    if len(entries.indices) < _MIN_FEATURES or not model.state.num_rows:
        return
    known = format_v1.differs_bitwise(
        np.asarray(model.state.table)[entries.indices], format_v1.unseen_slots(model)
    )
    first, others = np.split(known, entries.offsets[1:2])
    if known.mean() < _MIN_SEEN_FRACTION:
        warnings.warn(
            f"{start} and those after it have {len(known):,} features, of which the model has seen "
            f"{known.sum():,}. Are their format, quoting and columns as in training?",
            stacklevel=2,
        )
    elif (
        not model._dialect.header
        and len(first) > 1
        and first.mean() < _MIN_SEEN_FRACTION < others.mean()
    ):
        warnings.warn(
            f"{start} is scored as a row, but the model has seen {first.sum()} of its {len(first)} "
            "features. If it is a header, remove it: the model was trained with none.",
            stacklevel=2,
        )
