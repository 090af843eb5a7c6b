"""Checks a sparse learner's settings, and builds it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from optax_ext._src.core import checks
from optax_ext._src.core.leafwise import cast_floats
from optax_ext._src.sparse import losses, rule_check, sharded
from optax_ext._src.sparse.learner import LinearLearner
from optax_ext._src.sparse.normalized import NormalizedLearner

_MAX_BATCH_SIZE = 2**20


def _check_setting(name: str, value: Any, num_models: int | None, dtype: np.dtype) -> None:
    if np.shape(value) not in ((), (num_models,)):
        raise ValueError(
            f"{name} has shape {np.shape(value)}, but num_models is {num_models}: give a scalar, "
            "or one value for each model."
        )
    if not checks.is_traced(value):
        size, limits = np.asarray(value, np.float64), np.finfo(dtype)
        smallest = limits.tiny if name == "learning_rate" else 0  # Two methods divide by it.
        if np.any((size > 0) & (size < np.inf) & ((size < smallest) | (size > limits.max))):
            raise ValueError(f"{name} is {value}, which is outside the range of {dtype}.")


def linear_learner(
    optimizer: optax.GradientTransformation,
    num_features: int = 2**20,
    *,
    loss: str | Callable[[Array, Array], Array] = "logistic",
    intercept: bool = True,
    batch_size: int = 1,
    num_models: int | None = None,
    dtype: Any = jnp.float32,
    mesh: Mesh | None = None,
    normalize: bool = False,
) -> LinearLearner:
    """Builds a linear model whose cost for a row follows its features, and not the table's size.

    It learns what `ox.stream` would learn from the same rows made dense. The features that a row
    leaves out are caught up, exactly, when they are next read.

    Args:
        optimizer: One of the five L1 methods, `ox.adagrad`, `ox.lazy_adam`, `ox.sgd` without
            momentum, or one from `ox.from_rule`.
        num_features: The size of the table. Every index must be below it.
        loss: `"logistic"` or `"hinge"` (labels 0/1 or −1/+1, or for the first rates from 0 to 1),
            `"squared"` (`(m − y)² / 2`), `"poisson"` (`exp(m) − y m`), or a function of one margin
            and one label.
        intercept: Whether to learn one. It follows the same rule, unpenalised.
        batch_size: Rows in a step, which takes the mean over them of `weight × gradient`.
        num_models: Trains this many models in one pass. Hyperparameters may then have shape
            `(num_models,)`, and margins and weights gain a last axis of that size.
        dtype: float32 or float64.
        mesh: Splits the table by feature over all of this `jax.sharding.Mesh`, whose size must
            divide `num_features`. Each of its processes then passes its own rows to `learn` and
            `predict`, and gets their margins. The stream takes one row from each in turn.
        normalize: Makes learning independent of the units of each feature and of a regression's
            labels. Steps are then damped so that they do not overshoot, and a batch sums its
            rows' gradients. Weights and margins are still in your units. Not with `mesh`.

    Example:
        >>> rows = ox.SparseRows.from_indices([[0, 2], [1, -1]], y=[1, 0])
        >>> learner = ox.linear_learner(ox.sgd(1.0), num_features=4, intercept=False)
        >>> state, margins = learner.learn(learner.init(), rows)
        >>> learner.params(state)[0].tolist()
        [0.5, -0.5, 0.5, 0.0]
    """
    rule = rule_check.rule_of(optimizer, "one row's features")
    if rule._couples_rows:
        raise ValueError(
            "group_l1 penalises the rows of a table, and a linear model has one weight for each "
            "feature: use l1."
        )
    dtype = jnp.dtype(dtype)
    if dtype not in (jnp.float32, jnp.float64):
        raise ValueError(f"dtype must be float32 or float64, got {dtype}.")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError('dtype float64 needs jax.config.update("jax_enable_x64", True).')
    if num_models is not None:
        num_models = checks.static_int("num_models", num_models)
    for name, value in rule._numeric_settings().items():
        _check_setting(name, value, num_models, dtype)
    num_features = checks.static_int("num_features", num_features)
    if mesh is not None:
        sharded.check_mesh(mesh, num_features)
        if normalize:
            raise ValueError(
                "normalize=True keeps its statistics on one device, so it cannot have a mesh: "
                "scale the values and labels yourself."
            )
    rule_check.check(rule, () if num_models is None else (num_models,), bool(intercept))
    return (NormalizedLearner if normalize else LinearLearner)(
        num_features=num_features,
        intercept=bool(intercept),
        batch_size=checks.static_int("batch_size", batch_size, maximum=_MAX_BATCH_SIZE),
        num_models=num_models,
        dtype=dtype,
        _rule=cast_floats(rule._warm_variant(), dtype),
        _loss=losses.resolve(loss),
        mesh=mesh,
    )
