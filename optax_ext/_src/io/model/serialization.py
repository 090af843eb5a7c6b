"""Models as safetensors files."""

import contextlib
import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from optax_ext._src.io import outputs
from optax_ext._src.io.model import format_v1
from optax_ext._src.io.model.model import Model, Origin
from optax_ext._src.io.outputs import MODEL_KEY, Target
from optax_ext._src.scoring.export_format import checksum


def save(model: Model, path: Target) -> None:
    """Saves the optimizer's whole state, its settings and the features' definition.

    The file is safetensors, and its size follows the features seen. It takes the place of an
    earlier model only once it is whole, and never that of another file. Of a sweep that `train`
    returned, the best model is saved.

    Example:
        >>> import polars as pl, tempfile
        >>> trained = ox.io.train(pl.DataFrame({"label": [1, 0], "x": ["a", "b"]}), ox.ftrl(0.1))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     ox.io.save(trained, f"{folder}/clicks.model")
        ...     ox.io.load(f"{folder}/clicks.model").settings["learning_rate"]
        0.1
    """
    if not isinstance(model, Model):
        raise TypeError(f"save takes a model and then a path, got {type(model).__name__} first.")
    format_v1.check_savable(model.learner)
    with outputs.save_lock(path):
        write(model, path)


def write(model: Model, path: Target) -> None:
    """Does the work of `save`, for a caller that holds the path's lock."""
    outputs.check_model_target(path)
    check_no_lost_update(model, path)
    tensors, settings = format_v1.to_tensors(model._single())
    header = {
        "format_version": format_v1.VERSION,
        "sha256": checksum(tensors, settings),
        **settings,
    }
    with outputs.atomic_write(path) as write_bytes:
        write_bytes(safetensors.numpy.save(tensors, {MODEL_KEY: json.dumps(header)}))
    if model._origin and model._origin.path == Path(path).resolve():
        model._origin.checksums.add(header["sha256"])


def check_no_lost_update(model: Model, target: Target) -> None:
    """Raises if another run has saved since `load`, as no lock is held until `save`."""
    path, origin = Path(target).resolve(), model._origin
    if origin is None or origin.path != path or not path.exists():
        return
    with (
        contextlib.suppress(safetensors.SafetensorError),
        safetensors.safe_open(path, "numpy") as file,
    ):
        if json.loads(file.metadata()[MODEL_KEY])["sha256"] not in origin.checksums:
            raise ValueError(
                f"Another run has saved {target} since this model was loaded from it, and its rows "
                "would be lost. Resume from the file as it is now, or save to another."
            )


def load(path: Target) -> Model:
    """Opens what `save` or `optax-ext train --save` wrote. It runs no code from the file.

    A file that is cut short, damaged, another program's or in a later format raises `ValueError`.
    """
    if Path(path).is_fifo() or Path(path).is_char_device():
        raise ValueError(f"A model is opened from a regular file, which {path} is not.")
    if outputs.is_export(Path(path)):
        raise ValueError(
            f"{path} is an export, which only optax_ext.scoring.Scorer opens. Name the model that "
            "train saved."
        )
    is_ours = outputs.is_model(Path(path))
    try:
        with safetensors.safe_open(path, "numpy") as file:
            settings = _settings(file.metadata() or {}, path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, json.JSONDecodeError, TypeError) as error:
        fault = "cut short or damaged" if is_ours else "not an optax-ext model, or is cut short"
        raise ValueError(f"{path} is {fault}: {error}.") from None
    if (sha256 := settings.pop("sha256", None)) != checksum(tensors, settings):
        raise ValueError(f"{path} is damaged: its checksum does not match.")
    try:
        model = format_v1.from_tensors(tensors, settings)
    except ValueError as error:
        raise ValueError(f"{path} cannot be opened: {error}") from None
    return dataclasses.replace(model, _origin=Origin(Path(path).resolve(), {sha256}))


def as_model(model: Model | Target) -> Model:
    if not isinstance(model, Model | str | os.PathLike):
        raise TypeError(f"model must be ox.io.Model or a path, got {type(model).__name__}.")
    return model if isinstance(model, Model) else load(model)


def _settings(metadata: dict[str, str], path: Target) -> dict[str, Any]:
    if MODEL_KEY not in metadata:
        raise ValueError(f"{path} is a safetensors file, but not an optax-ext model.")
    settings = dict(json.loads(metadata[MODEL_KEY]))
    if (version := settings.pop("format_version", None)) is None:
        raise ValueError(f"{path} is damaged: it has no format version.")
    if version not in range(1, format_v1.VERSION + 1):
        raise ValueError(
            f"{path} has format version {version}, and this optax-ext reads up to version "
            f"{format_v1.VERSION}: upgrade it."
        )
    return settings
