"""Initial clusters: greedy k-means++ (Arthur and Vassilvitskii, 2007), then Lloyd."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.models.gaussian_mixture.steps import BlockedData, squared_distances

# These are our own (bench/sklearn_models.py).
LLOYD_STEPS = 10
# Distances this close are tied: XLA may compute them twice, so that none equals the minimum.
TIE_RTOL = 1e-4


def initial_responsibilities(rows: BlockedData, num_clusters: int, key: Array) -> Array:
    """Returns the assignments of k-means, in the layout of `steps.e_step`."""

    def lloyd(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        centres, _ = carry
        distances = _distances(rows, centres)
        nearest = distances <= distances.min(axis=1, keepdims=True) * (1 + TIE_RTOL)
        # Centres that coincide share their rows, so none starts empty.
        responsibilities = nearest.astype(distances.dtype)
        responsibilities /= responsibilities.sum(axis=1, keepdims=True)
        sizes, sums = rows.totals(responsibilities)
        return jnp.where(sizes[:, None] > 0, sums / sizes[:, None], centres), responsibilities

    responsibilities = jnp.zeros_like(rows.x, shape=(len(rows.x), num_clusters, rows.x.shape[2]))
    centres = _kmeans_plus_plus(rows, num_clusters, key)
    return lax.fori_loop(0, LLOYD_STEPS, lloyd, (centres, responsibilities))[1]


def _distances(rows: BlockedData, centres: Array) -> Array:
    return lax.map(lambda x: squared_distances(x, centres), rows.x)


def _kmeans_plus_plus(rows: BlockedData, num_clusters: int, key: Array) -> Array:
    """Returns centres, each the best of a few rows that are drawn by weighted D² sampling."""

    def add_centre(nearest: Array, draws: Array) -> tuple[Array, Array]:
        potentials = rows.weights * nearest
        potentials = jnp.where(
            jnp.isfinite(potentials.sum()) & potentials.any(), potentials, rows.weights
        )
        totals = jnp.cumsum(potentials.ravel())
        indices = jnp.searchsorted(totals, (1 - draws) * totals[-1], method="compare_all")
        candidates = rows.x[indices // rows.x.shape[2], :, indices % rows.x.shape[2]]
        distances = jnp.minimum(_distances(rows, candidates), nearest[:, None])
        best = jnp.argmin(jnp.sum(distances * rows.weights[:, None], axis=(0, 2)))
        return distances[:, best], candidates[best]

    num_trials = 2 + int(math.log(num_clusters))  # scikit-learn's `n_local_trials`.
    draws = jax.random.uniform(key, (num_clusters, num_trials), rows.x.dtype)
    draws = draws.at[0].set(draws[0, 0])  # The first is left to chance, so that restarts differ.
    return lax.scan(add_centre, jnp.full_like(rows.weights, jnp.inf), draws)[1]
