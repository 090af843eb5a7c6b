"""The M step of a Gaussian mixture.

Sums of squares about the means take two passes. Raw moments take one, but they cancel on a
component that is narrow beside its distance from the origin, so they are used only where they
leave the accuracy of a computed function.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._src.compat import platforms
from optax_ext._src.compat.xla_cpu import unless_transformed
from optax_ext._src.linalg.products import matmul
from optax_ext._src.models.gaussian_mixture.steps import MATRIX_KINDS, BlockedData, Mixture
from optax_ext._src.termination.tolerances import FUNCTION_PRECISION, ROUNDINGS

# Our own (bench/sklearn_models.py). The components share the products of pairs of columns, which
# repays forming them with at least so many components, and at most so many columns for each.
MIN_SHARING_COMPONENTS = 5
MAX_COLUMNS_PER_COMPONENT = 4
MIN_SHARING_ROWS = 2**13  # Fewer do not repay a quarter of a second of compiling.
PANEL_WIDTH = 4  # XLA's product takes so many columns at a time, and the rest one by one.
# Raw moments are accurate enough if a variance is at least this fraction of its mean square.
MIN_VARIANCE_FRACTION = float(np.finfo(np.float64).eps) ** (1 - FUNCTION_PRECISION)


class _Estimate(NamedTuple):
    counts: Array
    means: Array
    covariances: Array  # Without `reg_covar`. A spherical one is still diagonal.


def m_step(
    responsibilities: Array,
    rows: BlockedData,
    kind: str,
    reg_covar: Array,
    previous: Mixture | None,
) -> Mixture:
    """Returns the next mixture. The `previous` one tells whether raw moments are worth trying."""
    if kind == "full" and previous is not None and _shares_products(rows, previous):
        counts, means, covariances = _full_estimate(responsibilities, rows, previous)
    else:
        counts, means, covariances = _estimate(responsibilities, rows, kind)
    weights = counts / counts.sum()
    if kind not in MATRIX_KINDS:
        variances = covariances + reg_covar[None]
        return Mixture(weights, means, variances if kind == "diag" else variances.mean(axis=1))
    symmetric = (covariances + covariances.mT) / 2
    regularized = symmetric + jnp.broadcast_to(jnp.diag(reg_covar), symmetric.shape)
    eps = float(jnp.finfo(means.dtype).eps)
    return make_definite(Mixture(weights, means, regularized), kind, eps)


def _min_count(rows: BlockedData) -> Array:
    """Returns the count that keeps a component without rows finite."""
    return float(jnp.finfo(rows.weights.dtype).eps) ** 2 * rows.weights.sum()


def _estimate(responsibilities: Array, rows: BlockedData, kind: str) -> _Estimate:
    counts, sums = rows.totals(responsibilities)
    counts += _min_count(rows)
    means = sums / counts[:, None]

    def scatter(x: Array, responsibilities: Array, weights: Array) -> Array:
        if kind == "tied":  # About each row's expected mean. The rest is added below.
            offsets = x - matmul(means.T, responsibilities)
            return matmul(offsets * weights[None], offsets.T)
        offsets = x[None] - means[:, :, None]
        responsibilities = responsibilities * weights[None]
        if kind == "full":
            return matmul(offsets * responsibilities[:, None], offsets.mT)
        return matmul(offsets**2, responsibilities[:, :, None])[..., 0]

    def about_means() -> Array:
        return _sum_over_blocks(scatter, responsibilities, rows)

    if kind == "full":
        return _Estimate(counts, means, about_means() / counts[:, None, None])
    if kind == "tied":
        mean_differences = (means[:, None] - means[None]).reshape(-1, means.shape[1])
        weighted = responsibilities * rows.weights[:, None]
        overlaps = matmul(weighted, responsibilities.mT).sum(axis=0).reshape(1, -1)
        total = about_means() + matmul(mean_differences.T * overlaps, mean_differences) / 2
        return _Estimate(counts, means, total / counts.sum())
    if means.dtype != np.float64:  # Float32 has no digits to spare.
        return _Estimate(counts, means, about_means() / counts[:, None])
    squares = matmul(responsibilities, rows.weighted * rows.x.mT).sum(axis=0)
    total = squares - counts[:, None] * means**2
    total = lax.cond(jnp.all(MIN_VARIANCE_FRACTION * squares <= total), lambda: total, about_means)
    return _Estimate(counts, means, total / counts[:, None])


def _sum_over_blocks(term: Callable[..., Any], responsibilities: Array, rows: BlockedData) -> Any:
    """Returns the sum of `term(x, responsibilities, weights)`."""

    def add_block(total: Any, block: tuple[Array, ...]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, term(*block)), None

    blocks = rows.x, responsibilities, rows.weights
    shapes = jax.eval_shape(lambda: term(*(part[0] for part in blocks)))
    return lax.scan(jax.checkpoint(add_block), jax.tree.map(jnp.zeros_like, shapes), blocks)[0]


def _shares_products(rows: BlockedData, mixture: Mixture) -> bool:
    count, width = mixture.means.shape
    is_quicker = count >= MIN_SHARING_COMPONENTS and width <= MAX_COLUMNS_PER_COMPONENT * count
    is_long = rows.weights.size >= MIN_SHARING_ROWS
    return is_quicker and is_long and rows.x.dtype == np.float64 and platforms.is_cpu()


def _full_estimate(responsibilities: Array, rows: BlockedData, previous: Mixture) -> _Estimate:
    def two_passes(_: Array, __: Array, responsibilities: Array, *rows: Array) -> _Estimate:
        return _estimate(responsibilities, BlockedData(*rows), "full")

    def one_pass_if_accurate(*arrays: Array) -> _Estimate:
        means, covariances, responsibilities, *rows = arrays
        found = lax.cond(
            _survives_cancellation(means, covariances),
            lambda: _from_raw_moments(responsibilities, BlockedData(*rows)),
            lambda: _Estimate(*map(jnp.zeros_like, (means[:, 0], means, covariances))),
        )
        is_accurate = _survives_cancellation(found.means, found.covariances)
        return lax.cond(is_accurate, lambda: found, lambda: two_passes(*arrays))

    # Under `vmap` both branches would run.
    estimate = unless_transformed(one_pass_if_accurate, two_passes)
    return estimate(previous.means, previous.covariances, responsibilities, *rows)


def _survives_cancellation(means: Array, covariances: Array) -> Array:
    """Returns whether the variance is above `MIN_VARIANCE_FRACTION` in every direction."""
    squares = jnp.diagonal(covariances, axis1=1, axis2=2) + means**2
    margins = covariances - MIN_VARIANCE_FRACTION * jax.vmap(jnp.diag)(squares)
    return jnp.isfinite(jnp.linalg.cholesky(margins)).all()


def _from_raw_moments(responsibilities: Array, rows: BlockedData) -> _Estimate:
    width = rows.x.shape[1]
    left, right = np.tril_indices(width)
    pair = np.empty((width, width), np.int32)
    pair[left, right] = pair[right, left] = np.arange(len(left))

    count = responsibilities.shape[1]
    padding = (0, -count % PANEL_WIDTH), (0, 0)

    def moments(x: Array, responsibilities: Array, weights: Array) -> tuple[Array, ...]:
        weighted = jnp.pad(responsibilities * weights[None], padding).T
        return weighted.sum(axis=0), matmul(x, weighted), matmul(x[left] * x[right], weighted)

    totals = _sum_over_blocks(moments, responsibilities, rows)
    counts, sums, products = (total.T[:count] for total in totals)
    counts += _min_count(rows)
    means, squares = sums / counts[:, None], products / counts[:, None]
    return _Estimate(counts, means, squares[:, pair] - means[:, :, None] * means[:, None])


def make_definite(mixture: Mixture, kind: str, eps: float) -> Mixture:
    """Raises each variance by its rounding error, so that collinear rows have a Cholesky factor."""
    if kind not in MATRIX_KINDS:
        return mixture
    covariances, width = mixture.covariances, mixture.means.shape[1]
    eye = jnp.broadcast_to(jnp.eye(width, dtype=covariances.dtype), covariances.shape)
    jitter = ROUNDINGS * width**0.5 * eps * eye * covariances
    return mixture._replace(covariances=covariances + jitter)
