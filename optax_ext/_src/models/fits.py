"""Least-squares fits, with their uncertainty."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.core import checks, datasets, holding, trees
from optax_ext._src.core.functions import hashable
from optax_ext._src.core.linalg import flat, times, unflat
from optax_ext._src.core.numerics import safe_sqrt
from optax_ext._src.core.protocol import first_status
from optax_ext._src.core.solution import Solution
from optax_ext._src.core.status import Status
from optax_ext._src.core.types import PyTree, Scalar
from optax_ext._src.drivers.solve import solve
from optax_ext._src.least_squares import nonlinear
from optax_ext._src.least_squares.factor import Factor, inverse_gram
from optax_ext._src.least_squares.linear import Regression, method_of


class Uncertainty(NamedTuple):
    """A fit's `aux`. With no more rows than parameters the noise is unknown, and so infinite."""

    rank: Array  # Of the design matrix or the Jacobian.
    covariance: Array  # Over the flattened parameters; with several targets, one for each.
    standard_errors: PyTree  # Like the parameters.


def _with_noise(unscaled: Array, squares: Array, freedom: Array) -> Array:
    known = freedom > 0.5
    return jnp.where(known, squares / jnp.where(known, freedom, 1) * unscaled, jnp.inf)


def lstsq(x: Any, y: Any, *, weights: Any = None, l2: Scalar = 0.0) -> Solution:
    """Linear regression: minimises `Σ wᵢ (xᵢᵀβ − yᵢ)² / 2 + l2 ‖β‖² / 2`.

    It adds no intercept: give `x` a column of ones. Where the columns are dependent it returns the
    shortest β, and that estimate's covariance.

    Args:
        x: Shape (rows, columns), with at most 10,000 columns.
        y: Shape (rows,), or (rows, targets).
        weights: One for each row, proportional to 1 / variance. A weight of 0 leaves the row out.
        l2: The ridge penalty, which is scikit-learn's `alpha`. It counts towards the rank.

    Returns:
        A `Solution` whose `params` is β, of shape (columns,) or (columns, targets), and whose `aux`
        is an `Uncertainty`.

    Example:
        >>> fit = ox.models.lstsq([[1, 0], [1, 1], [1, 2]], [1.0, 3.0, 5.0])
        >>> fit.params.round(4).tolist(), int(fit.aux.rank)
        ([1.0, 2.0], 2)
    """
    y = datasets.finite("y", y)
    return _lstsq(Regression.checked("lstsq", x, y, weights, l2), y.ndim == 1)


@functools.partial(jax.jit, static_argnums=1)
def _lstsq(problem: Regression, single: bool) -> Solution:
    x, y, weights, l2 = problem
    shape = (x.shape[1],) if single else (x.shape[1], y.shape[1])
    solution = solve(method_of(problem), jnp.zeros(shape, x.dtype))
    factor, ridge = problem.factor(), jnp.zeros((), x.dtype) if l2 is None else l2
    root = factor.shortest(factor.root)
    inverse = inverse_gram(times(root, root.T), x, weights, ridge)
    # A ridge shrinks the estimate, and spends less than one degree of freedom on each column.
    unscaled = inverse if l2 is None else inverse - l2 * times(inverse, inverse)
    spent = factor.rank.astype(x.dtype) - ridge * jnp.trace(inverse)
    squares = problem.squares(solution.params.reshape(x.shape[1], -1))
    freedom = (weights > 0).sum().astype(x.dtype) - spent
    covariance = _with_noise(unscaled[None], squares[:, None, None], freedom)
    errors = safe_sqrt(jnp.maximum(jnp.diagonal(covariance, axis1=1, axis2=2), 0)).T.reshape(shape)
    aux = Uncertainty(factor.rank, covariance[0] if single else covariance, errors)
    return solution._replace(aux=aux)


def curve_fit(
    model: Callable[[PyTree, PyTree], Array],
    params: PyTree,
    x: PyTree,
    y: Any,
    *,
    weights: Any = None,
    absolute_weights: bool = False,
    jacobian: nonlinear.Mode = "forward",
    tol: Scalar | None = None,
    max_steps: int = 1000,
) -> Solution:
    """Fits `model(params, x)` to `y` by Levenberg-Marquardt: minimises `Σ wᵢ (modelᵢ − yᵢ)² / 2`.

    Args:
        model: `model(params, x)` returns an array shaped like `y`.
        params: The start, any pytree of floats.
        x: An array, which becomes floats; or a pytree of arrays, whose integers stay integers.
        y: The observations.
        weights: Shaped like `y` or its first axis, and proportional to 1 / variance: SciPy's
            `sigma` is `weights=1 / sigma**2`. A weight of 0 leaves the observation out.
        absolute_weights: Takes the weights as exactly 1 / variance. Otherwise the noise level is
            estimated from the residuals.
        jacobian: As in `levenberg_marquardt`.
        tol: As in `minimize`.
        max_steps: As in `minimize`.

    Returns:
        A `Solution` whose `aux` is an `Uncertainty`, with the covariance `s² (JᵀW J)⁻¹`. A
        parameter that the data do not determine has an infinite standard error.

    Example:
        >>> def model(params, x):
        ...     return params["start"] * params["ratio"] ** x
        >>> fit = ox.models.curve_fit(model, {"start": 1.0, "ratio": 1.0}, [0, 1, 2], [3, 6, 12])
        >>> round(float(fit.params["ratio"]), 4), bool(fit.success)
        (2.0, True)
    """
    checks.function("model", model, "(params, x)")
    y = datasets.finite("y", y)
    numbers = isinstance(x, list) and all(isinstance(entry, int | float) for entry in x)
    if numbers or jax.tree_util.all_leaves([x]):
        x = datasets.finite("x", x)  # As floats, since a power of an int32 overflows unseen.
    x = jax.tree.map(lambda leaf: datasets.finite("x", leaf, keep_integers=True), x)
    weights = datasets.weights(weights, y.shape)
    params = checks.solver_parameters("curve_fit", holding.held(params))
    tol, max_steps = checks.stopping(tol, max_steps)
    settings = hashable(model), bool(absolute_weights), jacobian
    return holding.returned(_curve_fit(*settings, params, x, y, weights, tol, max_steps))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _curve_fit(
    model: Callable[[PyTree, PyTree], Array],
    absolute_weights: bool,
    mode: nonlinear.Mode,
    params: PyTree,
    x: PyTree,
    y: Array,
    weights: Array,
    tol: Array | None,
    max_steps: Any,
) -> Solution:
    dtype = trees.scalar_type(params)
    y, weights = y.astype(dtype), weights.astype(dtype)

    def residual_fn(params: PyTree) -> Array:
        predicted = model(params, x)
        if jnp.shape(predicted) != y.shape:
            raise ValueError(
                f"model must return an array shaped like y, {y.shape}, got {jnp.shape(predicted)}."
            )
        if jnp.iscomplexobj(predicted):
            raise TypeError("model must return real numbers: stack the real and imaginary parts.")
        return jnp.where(weights == 0, 0, safe_sqrt(weights) * (predicted.astype(dtype) - y))

    method = nonlinear.levenberg_marquardt(residual_fn, jacobian=mode)
    solution = holding.held(solve(method, params, tol=tol, max_steps=max_steps))
    invalid = jnp.any(weights < 0) | ~jnp.any(weights != 0)
    status = first_status((invalid, Status.INVALID_INPUT), (True, solution.status))

    residuals = nonlinear.flattened(residual_fn, params, ())
    slopes, r = nonlinear.linearised(residuals, flat(solution.params), mode)
    factor = Factor.of(*lax.stop_gradient((slopes, r[:, None])))
    covariance = times(factor.root, factor.root.T)
    covariance = inverse_gram(covariance, slopes, jnp.ones_like(r), jnp.zeros((), dtype))
    if not absolute_weights:
        freedom = ((weights > 0).sum(dtype=jnp.int32) - factor.rank).astype(dtype)
        covariance = _with_noise(covariance, (r * r).sum(), freedom)
    # The data fix a parameter only if its whole axis lies in the span of the Jacobian's rows.
    seen = jnp.where(factor.kept[:, None], factor.right**2, 0).sum(axis=0)
    fixed = seen > 1 - float(jnp.finfo(dtype).eps) ** 0.5
    covariance = jnp.where(fixed[:, None] & fixed[None], covariance, jnp.inf)
    errors = unflat(safe_sqrt(jnp.diagonal(covariance)), params)
    return solution._replace(status=status, aux=Uncertainty(factor.rank, covariance, errors))
