"""Training and predicting on files and frames, and saved models. Needs the `data` extra."""

from typing import TYPE_CHECKING

from optax_ext._src import lazy as _lazy

if TYPE_CHECKING:
    from optax_ext._src.io.features import Features as Features
    from optax_ext._src.io.inspecting import inspect as inspect
    from optax_ext._src.io.model import Model as Model
    from optax_ext._src.io.predicting import evaluate as evaluate
    from optax_ext._src.io.predicting import predict as predict
    from optax_ext._src.io.reading import read as read
    from optax_ext._src.io.saving import load as load
    from optax_ext._src.io.saving import save as save
    from optax_ext._src.io.scores import Evaluation as Evaluation
    from optax_ext._src.io.training import Trained as Trained
    from optax_ext._src.io.training import resume as resume
    from optax_ext._src.io.training import train as train

_HOMES = {
    "io.features": ["Features"],
    "io.inspecting": ["inspect"],
    "io.model": ["Model"],
    "io.predicting": ["evaluate", "predict"],
    "io.reading": ["read"],
    "io.saving": ["load", "save"],
    "io.scores": ["Evaluation"],
    "io.training": ["Trained", "resume", "train"],
}

__all__ = [name for names in _HOMES.values() for name in names]
__getattr__, __dir__ = _lazy.exports(__name__, _HOMES)
