"""The classical optimisation toolbox for JAX, as Optax gradient transformations."""

from typing import TYPE_CHECKING

from optax_ext._src import lazy as _lazy

if TYPE_CHECKING:
    from optax_ext import io as io
    from optax_ext._src.core.status import Status as Status
    from optax_ext._src.drivers.stream import Streamed as Streamed
    from optax_ext._src.drivers.stream import stream as stream
    from optax_ext._src.first_order.adadelta import adadelta as adadelta
    from optax_ext._src.first_order.adadelta import scale_by_adadelta as scale_by_adadelta
    from optax_ext._src.first_order.adagrad import adagrad as adagrad
    from optax_ext._src.first_order.adagrad import scale_by_adagrad as scale_by_adagrad
    from optax_ext._src.first_order.adam import adam as adam
    from optax_ext._src.first_order.adam import adamax as adamax
    from optax_ext._src.first_order.adam import nadam as nadam
    from optax_ext._src.first_order.adam import scale_by_adam as scale_by_adam
    from optax_ext._src.first_order.adam import scale_by_adamax as scale_by_adamax
    from optax_ext._src.first_order.adam import scale_by_nadam as scale_by_nadam
    from optax_ext._src.first_order.rmsprop import rmsprop as rmsprop
    from optax_ext._src.first_order.rmsprop import scale_by_rmsprop as scale_by_rmsprop
    from optax_ext._src.first_order.sgd import momentum as momentum
    from optax_ext._src.first_order.sgd import nesterov as nesterov
    from optax_ext._src.first_order.sgd import scale_by_learning_rate as scale_by_learning_rate
    from optax_ext._src.first_order.sgd import scale_by_momentum as scale_by_momentum
    from optax_ext._src.first_order.sgd import scale_by_nesterov as scale_by_nesterov
    from optax_ext._src.first_order.sgd import sgd as sgd
    from optax_ext._src.online.fobos import fobos as fobos
    from optax_ext._src.online.ftrl import ftrl as ftrl
    from optax_ext._src.online.rda import rda as rda
    from optax_ext._src.online.truncation import simple_truncation as simple_truncation
    from optax_ext._src.online.truncation import truncated_gradient as truncated_gradient
    from optax_ext._src.sparse.learner import LinearLearner as LinearLearner
    from optax_ext._src.sparse.learner import linear_learner as linear_learner
    from optax_ext._src.sparse.rows import SparseRows as SparseRows
    from optax_ext._src.sparse.state import LearnerState as LearnerState

_HOMES = {
    "core.status": ["Status"],
    "drivers.stream": ["Streamed", "stream"],
    "first_order.adadelta": ["adadelta", "scale_by_adadelta"],
    "first_order.adagrad": ["adagrad", "scale_by_adagrad"],
    "first_order.adam": [
        "adam",
        "adamax",
        "nadam",
        "scale_by_adam",
        "scale_by_adamax",
        "scale_by_nadam",
    ],
    "first_order.rmsprop": ["rmsprop", "scale_by_rmsprop"],
    "first_order.sgd": [
        "momentum",
        "nesterov",
        "scale_by_learning_rate",
        "scale_by_momentum",
        "scale_by_nesterov",
        "sgd",
    ],
    "online.fobos": ["fobos"],
    "online.ftrl": ["ftrl"],
    "online.rda": ["rda"],
    "online.truncation": ["simple_truncation", "truncated_gradient"],
    "sparse.learner": ["LinearLearner", "linear_learner"],
    "sparse.rows": ["SparseRows"],
    "sparse.state": ["LearnerState"],
}

__all__ = [name for names in _HOMES.values() for name in names]
__getattr__, __dir__ = _lazy.exports(__name__, _HOMES, submodules=("io",))
