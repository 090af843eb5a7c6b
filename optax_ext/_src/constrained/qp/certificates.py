"""The tests that end a run, on the scaled problem.

Each equation is compared with the size of its own terms, which no change of units alters. A point
that passes is exact for data that differ from those given by that fraction (Oettli and Prager,
1964). The constants are our own.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from optax_ext._src.constrained.qp.problem import Problem, Scaling
from optax_ext._src.core import trees
from optax_ext._src.linalg.matrices import matvec
from optax_ext._src.termination.tolerances import MAX_VIOLATION, ROUNDINGS
from optax_ext._src.tracing import branches

RTOL = 1e-12  # Or the rounding of the data, if that is larger.
ACCEPTABLE_RTOL = 1e-8  # Once rounding has ended the progress.
ACCEPTABLE_ROUNDINGS = 256
# A point is no solution if the rounding of the data accounts for this fraction of its value.
MAX_ROUNDING_EFFECT = 0.01
# An entry that should be 0 has no terms of its own. It has this many eps of the largest.
NOISE_ROUNDINGS = 32
# That counts as at most this times the typical datum, so that a Unix time in one variable, or a
# huge cost on another, excuses no error in the rest.
MAX_NOISE_SOURCE = 1e4
# However large the terms that cancel, the gradient is balanced to this fraction of itself.
MAX_IMBALANCE = 1e-6
CERTIFICATE_RTOL = 1e-11
MARGIN = 100  # What a certificate proves must exceed its own error by this factor.


class Check(NamedTuple):
    z: Array
    error: Array  # The least relative tolerance that the point meets.
    residual: Array  # The largest error in the KKT conditions, in the user's units.
    value: Array  # In the user's units.


def rtol(data_eps: float) -> float:
    return max(RTOL, ROUNDINGS * data_eps)


def acceptable_rtol(data_eps: float) -> float:
    return max(ACCEPTABLE_RTOL, ACCEPTABLE_ROUNDINGS * data_eps)


def _noise(x: Array) -> float:
    return NOISE_ROUNDINGS * float(jnp.finfo(x.dtype).eps)


def _ratio(error: Array, terms: Array) -> Array:
    """Returns the largest. It is NaN if any error is."""
    return jnp.max(jnp.where(error <= 0, 0, error / terms))


def check(problem: Problem, scaling: Scaling, x: Array, z: Array, data_eps: float) -> Check:
    """Tests the KKT conditions. `z` has the right signs."""
    noise, q, h = _noise(x), problem.q, problem.h
    Px, residuals = matvec(problem.P, x), problem.rows(x) - h
    z = jnp.where((Px + q == 0).all(), 0, z)  # Nothing is to be balanced, so they are noise.
    violations, imbalance = problem.violations(residuals), jnp.abs(Px + q + problem.columns(z))
    products = jnp.abs(z * residuals)
    row_terms = problem.row_terms(x) + jnp.abs(h)
    column_terms = problem.hessian_terms(x) + jnp.abs(q) + problem.column_terms(z)
    curvature, slope = jnp.sum(x * Px), jnp.sum(q * x)
    largest = trees.max_norm(x), column_terms.max()

    def equations_error(primal_noise: Array, dual_noise: Array) -> Array:
        primal = jnp.where(z > 0, jnp.abs(residuals), violations) - primal_noise
        return jnp.maximum(_ratio(primal, row_terms), _ratio(imbalance - dual_noise, column_terms))

    def whole_error(_: Array) -> Array:
        cap = MAX_NOISE_SOURCE * problem.typical_data()
        primal_noise, dual_noise = (noise * jnp.minimum(size, cap) for size in largest)
        value_terms = jnp.sum(jnp.abs(z) * row_terms) + jnp.sum(jnp.abs(x) * column_terms)
        gap = jnp.sum(products - jnp.abs(z) * primal_noise) - noise * value_terms
        gap += jnp.sum(jnp.abs(x) * (imbalance - dual_noise))
        value_size = jnp.abs(curvature) + jnp.abs(slope)
        error = jnp.maximum(equations_error(primal_noise, dual_noise), _ratio(gap, value_size))
        # Far along a ray, of x or of z, the terms would excuse anything.
        limit = trees.max_norm(jnp.where(problem.is_eq | (z != 0) | (h < 0), h, 0))
        max_imbalance = max(MAX_IMBALANCE, acceptable_rtol(data_eps)) * trees.max_norm((Px, q))
        is_bounded = imbalance.max() <= max_imbalance + rtol(data_eps) * limit
        value_size += limit * (limit + trees.max_norm(q))  # For a value near 0.
        is_bounded &= data_eps * value_terms <= MAX_ROUNDING_EFFECT * value_size
        max_violations = MAX_VIOLATION * scaling.rows + noise * row_terms
        is_bounded &= (violations <= max_violations).all()
        return jnp.where(is_bounded, error, error + MAX_ROUNDING_EFFECT)

    # Most points fail this part, which is quick to test.
    error = equations_error(*(noise * size for size in largest))
    error = branches.run_if(error <= acceptable_rtol(data_eps), whole_error, error)
    in_users_units = (
        violations / scaling.rows,
        imbalance / scaling.columns / scaling.cost,
        products / scaling.cost,
    )
    return Check(z, error, trees.max_norm(in_users_units), (curvature / 2 + slope) / scaling.cost)


def is_near(problem: Problem, x: Array, data_eps: float) -> Array:
    """Returns whether `x` is too near to be feasible only through the rounding of the data."""
    needed = trees.max_norm(problem.violations(-problem.h))
    return (data_eps**0.5 * trees.max_norm(x) <= needed) | (needed == 0)


def _cleaned(direction: Array) -> Array:
    """Returns it with a largest entry of 1, and without the entries that are rounding error."""
    direction /= trees.max_norm(direction) + jnp.finfo(direction.dtype).tiny
    return jnp.where(jnp.abs(direction) > CERTIFICATE_RTOL, direction, 0)


def farkas(problem: Problem, scaling: Scaling, z: Array, data_eps: float) -> tuple[Array, Array]:
    """Returns multipliers, and whether they prove infeasibility by `Gᵀ z = 0` and `h·z < 0`."""
    z = _cleaned(problem.signed(z))
    error = _ratio(jnp.abs(problem.columns(z)), problem.column_terms(z))
    limits = jnp.abs(problem.h)
    # Rows that only the rounding of the data makes inconsistent are left to pass as feasible.
    allowed = jnp.minimum(acceptable_rtol(data_eps) * limits, MAX_VIOLATION * scaling.rows)
    allowed += (MARGIN * error + _noise(z)) * limits
    is_contradiction = -jnp.sum(problem.h * z) > jnp.sum(jnp.abs(z) * allowed)
    return z, (error <= CERTIFICATE_RTOL) & is_contradiction


def ray(problem: Problem, x: Array, rounding: float, data_eps: float) -> tuple[Array, Array]:
    """Returns a direction, and whether the objective falls for ever along it within the rows."""
    d = _cleaned(x)
    Pd, terms = matvec(problem.P, d), problem.hessian_terms(d)
    error = _ratio(problem.violations(problem.rows(d)), problem.row_terms(d))
    is_flat = _ratio(jnp.abs(Pd), terms) <= max(CERTIFICATE_RTOL, rounding)
    is_flat &= jnp.sum(d * Pd) <= _noise(d) * jnp.sum(jnp.abs(d) * terms)
    slopes = problem.q * d
    descends = -slopes.sum() > (MARGIN * error + acceptable_rtol(data_eps)) * jnp.abs(slopes).sum()
    return d, (error <= CERTIFICATE_RTOL) & is_flat & descends
