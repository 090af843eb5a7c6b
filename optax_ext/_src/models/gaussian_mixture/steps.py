"""A Gaussian mixture and its E step, in log space and in blocks of rows."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._src.compat import platforms
from optax_ext._src.compat.xla_cpu import materialize, unless_transformed
from optax_ext._src.core import checks, datasets
from optax_ext._src.linalg.products import matmul

KINDS = "full", "tied", "diag", "spherical"
MATRIX_KINDS = "full", "tied"
# These are our own (bench/sklearn_models.py).
# The entries of a block's offsets from all the means. On a CPU they then stay in the cache.
CPU_BLOCK_ENTRIES = 2**15
MAX_BATCH_ENTRIES = 2**26  # Of an accelerator's block, or of the blocks that run together.
MIN_BLOCK_ROWS = 256
MAX_UNROLLED_DIMENSIONS = 32  # A sum that is written out is twice as quick as a reduction.
# A triangular product that is written out is three times as quick. At this width it adds half a
# second of compiling, which grows with the square.
MAX_UNROLLED_MATRIX = 16


def covariance_shapes(k: int, d: int) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each kind for k components in d dimensions, as in scikit-learn."""
    return {"full": (k, d, d), "tied": (d, d), "diag": (k, d), "spherical": (k,)}


class Mixture(NamedTuple):
    """A mixture of k Gaussians in d dimensions.

    The shape of `covariances` tells their kind. Only where k = d do `"tied"` and `"diag"` look
    alike, and there the methods need `covariance`.
    """

    weights: Array  # (k,).
    means: Array  # (k, d).
    covariances: Array  # Full (k, d, d), tied (d, d), diag (k, d) or spherical (k,).

    def log_density(self, x: Any, covariance: str | None = None) -> Array:
        """Returns the log-density at each row of `x`."""
        return _posterior(self, x, covariance)[1]

    def responsibilities(self, x: Any, covariance: str | None = None) -> Array:
        """Returns the probability that each row came from each component, of shape (rows, k)."""
        return _posterior(self, x, covariance)[0]


def kind_of(mixture: Mixture, given: str | None, name: str) -> str:
    weights, means, covariances = map(np.shape, mixture)
    if len(means) != 2 or weights != means[:1]:
        raise ValueError(
            f"{name} must have weights of shape (k,) and means (k, d), got {weights} and {means}. "
            "A batch of mixtures needs jax.vmap."
        )
    options = covariance_shapes(*means)
    if given is not None:
        checks.choice("covariance", given, KINDS)
        options = {given: options[given]}
    fitting = [kind for kind, shape in options.items() if shape == covariances]
    if not fitting:
        raise ValueError(f"{name} has covariances of shape {covariances}, but needs {options}.")
    if fitting[1:] and means != (1, 1):
        raise ValueError(
            f"With as many components as dimensions, covariances of shape {covariances} could be "
            'tied or diagonal: pass covariance="tied" or "diag".'
        )
    return fitting[0]


def _posterior(mixture: Mixture, x: Any, covariance: str | None) -> tuple[Array, Array]:
    mixture = Mixture(*(datasets.as_array(part) for part in mixture))
    kind = kind_of(mixture, covariance, "The mixture")
    x = datasets.matrix("x", x, mixture.means.shape[1])
    dtype = datasets.prediction_type(mixture.means, x)
    return datasets.compute(posterior, dtype, mixture=mixture, x=x, kind=kind)


def posterior(mixture: Mixture, x: Array, kind: str, dtype: np.dtype) -> tuple[Array, Array]:
    rows = BlockedData.of(x.astype(dtype), jnp.ones(len(x), dtype), len(mixture.weights))
    mixture = Mixture(*(part.astype(dtype) for part in mixture))
    return unblocked(*e_step(mixture, rows, kind), len(x))


def unblocked(responsibilities: Array, log_densities: Array, num_rows: int) -> tuple[Array, Array]:
    """Returns the results of `e_step` with one entry for each row."""
    by_rows = responsibilities.mT.reshape(-1, responsibilities.shape[1])
    return by_rows[:num_rows], log_densities.ravel()[:num_rows]


class BlockedData(NamedTuple):
    x: Array  # (blocks, d, rows of a block), so that the innermost axis is long.
    weighted: Array  # (blocks, rows of a block, d): the rows times their weights, for their sums.
    weights: Array  # (blocks, rows of a block). Those of the padding are 0.

    @classmethod
    def of(cls, x: Array, weights: Array, num_components: int) -> "BlockedData":
        max_entries = CPU_BLOCK_ENTRIES if platforms.is_cpu() else MAX_BATCH_ENTRIES
        max_rows = max(max_entries // (num_components * x.shape[1]), MIN_BLOCK_ROWS)
        size = min(1 << (max_rows.bit_length() - 1), len(x))
        padding = -len(x) % size
        blocks = jnp.pad(x, ((0, padding), (0, 0))).reshape(-1, size, x.shape[1])
        weights = jnp.pad(weights, (0, padding)).reshape(-1, size)
        return cls(blocks.mT, blocks * weights[:, :, None], weights)

    def totals(self, responsibilities: Array) -> tuple[Array, Array]:
        """Returns each component's weight, and its weighted sum of the rows."""
        counts = jnp.sum(responsibilities * self.weights[:, None], axis=(0, 2))
        return counts, matmul(responsibilities, self.weighted).sum(axis=0)


def squared_distances(x: Array, centres: Array, scales: Array | None = None) -> Array:
    """Returns `‖scales (x − centre)‖²` for each centre and each row of a block."""
    scales = jnp.ones_like(centres) if scales is None else scales
    if len(x) > MAX_UNROLLED_DIMENSIONS:
        return jnp.sum(((x[None] - centres[:, :, None]) * scales[:, :, None]) ** 2, axis=1)
    terms = (((x[None, j] - centres[:, j, None]) * scales[:, j, None]) ** 2 for j in range(len(x)))
    return functools.reduce(jnp.add, terms)


def _whitened_distances(x: Array, means: Array, whiteners: Array) -> Array:
    """Returns `‖whitener (x − mean)‖²` for each component and each row of a block."""
    return jnp.sum(matmul(whiteners, x[None] - means[:, :, None]) ** 2, axis=1)


def _blockwise_distances(blocks: Array, means: Array, whiteners: Array) -> Array:
    return lax.map(jax.checkpoint(lambda x: _whitened_distances(x, means, whiteners)), blocks)


@jax.jit  # So that it is traced once.
def _unrolled_distances(blocks: Array, means: Array, whiteners: Array) -> Array:
    """Returns `_blockwise_distances`, with the triangular products written out."""
    shape = len(blocks), len(means), blocks.shape[2]

    def spread(entries: Array) -> Array:
        return lax.broadcast_in_dim(entries, shape, (1,))

    offsets, total = [], jnp.zeros(shape, blocks.dtype)
    for i in range(means.shape[1]):
        offsets.append(lax.broadcast_in_dim(blocks[:, i], shape, (0, 2)) - spread(means[:, i]))
        terms = (spread(whiteners[:, i, j]) * offset for j, offset in enumerate(offsets))
        total += functools.reduce(jnp.add, terms) ** 2
    return total


def e_step(mixture: Mixture, rows: BlockedData, kind: str) -> tuple[Array, Array]:
    """Returns the responsibilities, of shape (blocks, k, block rows), and the log-densities."""
    means = mixture.means
    num_components, width = means.shape
    if kind in MATRIX_KINDS:
        factors = jnp.linalg.cholesky(mixture.covariances)
        identity = jnp.broadcast_to(jnp.eye(width, dtype=factors.dtype), factors.shape)
        whiteners = jax.scipy.linalg.solve_triangular(factors, identity, lower=True)
        scales = jnp.diagonal(whiteners, axis1=-2, axis2=-1)
    else:
        scales = lax.rsqrt(mixture.covariances).reshape(num_components, -1)
    scales = jnp.broadcast_to(scales, means.shape)
    log_normalizers = jnp.log(mixture.weights) + jnp.log(scales).sum(axis=1)
    log_normalizers -= width * math.log(2 * math.pi) / 2

    def normalize(mahalanobis: Array) -> tuple[Array, Array]:
        log_joint = materialize(log_normalizers[:, None] - mahalanobis / 2)
        shift = lax.stop_gradient(log_joint.max(axis=0, keepdims=True))
        terms = jnp.exp(log_joint - shift)
        total = terms.sum(axis=0, keepdims=True)
        return terms / total, (shift + jnp.log(total))[0]

    if kind == "full" and width <= MAX_UNROLLED_MATRIX and platforms.is_cpu():
        # The derivatives of the long form would be slow to compile.
        distances = unless_transformed(_unrolled_distances, _blockwise_distances)
        return jax.vmap(normalize)(distances(rows.x, means, whiteners))

    def block_posterior(x: Array) -> tuple[Array, Array]:
        if kind == "full":
            return normalize(_whitened_distances(x, means, whiteners))
        if kind == "tied":
            return normalize(squared_distances(matmul(whiteners, x), matmul(means, whiteners.T)))
        return normalize(squared_distances(x, means, scales))

    together = max(MAX_BATCH_ENTRIES // (num_components * rows.x[0].size), 1)
    batch_size = None if kind in MATRIX_KINDS else min(together, len(rows.x))
    return lax.map(jax.checkpoint(block_posterior), rows.x, batch_size=batch_size)


def typical_sizes(mixture: Mixture, kind: str) -> Mixture:
    """Returns the natural size of each parameter."""
    weights, means, covariances = mixture
    if kind in MATRIX_KINDS:
        deviations = jnp.sqrt(jnp.diagonal(covariances, axis1=-2, axis2=-1))
        covariances = deviations[..., None] * deviations[..., None, :]
    else:
        deviations = jnp.sqrt(covariances.reshape(len(covariances), -1))
    return Mixture(jnp.ones_like(weights), jnp.broadcast_to(deviations, means.shape), covariances)
