"""The file that `export` writes, as docs/serving.md describes it."""

import hashlib
import json
import os
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

KEY = "optax-ext-export"
VERSION = 1
Tensors = dict[str, np.ndarray]


def checksum(tensors: Tensors, settings: dict[str, Any]) -> str:
    """Safetensors notices a missing byte, but not a changed one. Saved models have this too."""
    digest = hashlib.sha256(json.dumps(settings).encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def to_bytes(tensors: Tensors, settings: dict[str, Any]) -> bytes:
    header = {"format_version": VERSION, "sha256": checksum(tensors, settings), **settings}
    return safetensors.numpy.save(tensors, {KEY: json.dumps(header)})


def read(path: str | os.PathLike[str]) -> tuple[Tensors, dict[str, Any]]:
    remedy = "`optax-ext export MODEL FILE` writes one"
    try:
        with safetensors.safe_open(path, "numpy") as file:
            settings = dict(json.loads((file.metadata() or {})[KEY]))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except KeyError:
        raise ValueError(f"{path} is not an export: {remedy}.") from None
    except (safetensors.SafetensorError, json.JSONDecodeError, TypeError) as error:
        raise ValueError(f"{path} is damaged or not an export ({error}): {remedy}.") from None
    if (version := settings.pop("format_version", None)) != VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this optax-ext reads version {VERSION}: "
            "upgrade it."
        )
    if settings.pop("sha256", None) != checksum(tensors, settings):
        raise ValueError(f"{path} is damaged: its checksum does not match.")
    return tensors, settings
