"""The E and M steps of a Gaussian mixture, in log space and in blocks of rows."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._src.core import checks, datasets
from optax_ext._src.core.linalg import times

KINDS = "full", "tied", "diag", "spherical"
_BLOCK_ENTRIES = 2**15  # Of a block's offsets from all the means, which then stay in a CPU's cache.


def shapes(count: int, width: int) -> dict[str, tuple[int, ...]]:
    """Of the covariances, as in scikit-learn."""
    found = (count, width, width), (width, width), (count, width), (count,)
    return dict(zip(KINDS, found, strict=True))


class Mixture(NamedTuple):
    """A mixture of k Gaussians in d dimensions.

    The shape of `covariances` tells their kind. Only where k = d do `"tied"` and `"diag"` look
    alike, and there the methods need `covariance`.
    """

    weights: Array  # (k,).
    means: Array  # (k, d).
    covariances: Array  # Full (k, d, d), tied (d, d), diag (k, d) or spherical (k,).

    def log_density(self, x: Any, covariance: str | None = None) -> Array:
        """At each row of `x`."""
        return _posterior(self, x, covariance)[1]

    def responsibilities(self, x: Any, covariance: str | None = None) -> Array:
        """Shape (rows, k): the probability that each row came from each component."""
        return _posterior(self, x, covariance)[0]


def kind_of(mixture: Mixture, given: str | None, name: str) -> str:
    weights, means, covariances = map(np.shape, mixture)
    if len(means) != 2 or weights != means[:1]:
        raise ValueError(
            f"{name} must have weights of shape (k,) and means (k, d), got {weights} and {means}. "
            "A batch of mixtures needs jax.vmap."
        )
    options = shapes(*means)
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
    mixture = Mixture(*map(jnp.asarray, mixture))
    kind = kind_of(mixture, covariance, "The mixture")
    return posterior(mixture, datasets.matrix("x", x, mixture.means.shape[1]), kind)


@jax.jit(static_argnums=2)
def posterior(mixture: Mixture, x: Array, kind: str) -> tuple[Array, Array]:
    dtype = datasets.working_type(x, mixture.means)
    rows = Rows.of(x.astype(dtype), jnp.ones(len(x), dtype), len(mixture.weights))
    shares, densities = expected(Mixture(*(own.astype(dtype) for own in mixture)), rows, kind)
    return shares.mT.reshape(-1, shares.shape[1])[: len(x)], densities.ravel()[: len(x)]


class Rows(NamedTuple):
    x: Array  # (blocks, d, rows of a block), so that the innermost axis is long.
    weights: Array  # (blocks, rows of a block). Those of the padding are 0.

    @classmethod
    def of(cls, x: Array, weights: Array, count: int) -> "Rows":
        cpu = jax.default_backend() == "cpu"
        most = max((_BLOCK_ENTRIES if cpu else 2**26) // (count * x.shape[1]), 256)
        size = min(1 << (most.bit_length() - 1), len(x))
        spare = -len(x) % size
        blocks = jnp.pad(x, ((0, spare), (0, 0)), "edge").reshape(-1, size, x.shape[1])
        return cls(blocks.mT, jnp.pad(weights, (0, spare)).reshape(-1, size))


def expected(mixture: Mixture, rows: Rows, kind: str) -> tuple[Array, Array]:
    """The responsibilities, of shape (blocks, k, rows of a block), and the log-densities."""
    count, width = mixture.means.shape
    if kind in ("full", "tied"):
        factors = jnp.linalg.cholesky(mixture.covariances.reshape(-1, width, width))
        identity = jnp.broadcast_to(jnp.eye(width, dtype=factors.dtype), factors.shape)
        whiteners = jax.scipy.linalg.solve_triangular(factors, identity, lower=True)
        whiteners = jnp.broadcast_to(whiteners, (count, width, width))
        scales = jnp.diagonal(whiteners, axis1=1, axis2=2)
    else:
        scales = jnp.broadcast_to(lax.rsqrt(mixture.covariances).reshape(count, -1), (count, width))
    peaks = jnp.log(mixture.weights) + jnp.log(scales).sum(axis=1)
    peaks -= width * math.log(2 * math.pi) / 2

    def block(x: Array) -> tuple[Array, Array]:
        offsets = x[None] - mixture.means[:, :, None]
        white = times(whiteners, offsets) if kind in KINDS[:2] else scales[:, :, None] * offsets
        logs = peaks[:, None] - jnp.sum(white * white, axis=1) / 2
        top = lax.stop_gradient(logs.max(axis=0, keepdims=True))
        terms = jnp.exp(logs - top)
        total = terms.sum(axis=0, keepdims=True)
        return terms / total, (top + jnp.log(total))[0]

    return lax.map(jax.checkpoint(block), rows.x)


def maximised(shares: Array, rows: Rows, kind: str, floor: Array) -> Mixture:
    """The means come first, since a variance from raw moments would cancel."""
    shares, width = shares * rows.weights[:, None], rows.x.shape[1]
    finfo = jnp.finfo(shares.dtype)
    # A component without rows stays finite.
    counts = shares.sum(axis=(0, 2)) + finfo.eps**2 * rows.weights.sum()
    means = times(shares, rows.x.mT).sum(axis=0) / counts[:, None]
    matrices = kind in ("full", "tied")

    def block(sums: tuple[Array, Array], own: tuple[Array, Array]) -> tuple[Any, None]:
        offsets = own[0][None] - means[:, :, None]
        weighted = offsets * own[1][:, None]
        second = times(weighted, offsets.mT) if matrices else jnp.sum(weighted * offsets, axis=2)
        return (sums[0] + weighted.sum(axis=2), sums[1] + second), None

    zeros = jnp.zeros_like(means), jnp.zeros((*means.shape, *[width] * matrices), means.dtype)
    first, second = lax.scan(jax.checkpoint(block), zeros, (rows.x, shares))[0]
    means, weights = means + first / counts[:, None], counts / counts.sum()
    if not matrices:
        variances = second / counts[:, None] + floor
        return Mixture(weights, means, variances if kind == "diag" else variances.mean(axis=1))
    second = second.sum(axis=0) / counts.sum() if kind == "tied" else second / counts[:, None, None]
    eye = jnp.broadcast_to(jnp.eye(width, dtype=second.dtype), second.shape)
    # Rounding would drown `floor` beside a large variance, and leave collinear rows no factor.
    covariances = (second + second.mT) / 2 + eye * (floor + 4 * width**0.5 * finfo.eps * second)
    return Mixture(weights, means, covariances)
