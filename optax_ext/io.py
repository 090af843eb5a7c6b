"""Files and frames as hashed `SparseRows`, and training on them. Needs the `data` extra."""

from typing import TYPE_CHECKING

from optax_ext._src import lazy as _lazy

if TYPE_CHECKING:
    from optax_ext._src.io.features import Features as Features
    from optax_ext._src.io.reading import read as read
    from optax_ext._src.io.training import Trained as Trained
    from optax_ext._src.io.training import train as train

_HOMES = {
    "io.features": ["Features"],
    "io.reading": ["read"],
    "io.training": ["Trained", "train"],
}

__all__ = [name for names in _HOMES.values() for name in names]
__getattr__, __dir__ = _lazy.exports(__name__, _HOMES)
