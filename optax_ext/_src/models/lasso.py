"""The lasso and the elastic net."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._src.coordinate.elastic_net import coordinate_descent
from optax_ext._src.coordinate.elastic_net.datafit import (
    CentredRows,
    DifferentiableDatafit,
    QuadraticDatafit,
)
from optax_ext._src.coordinate.elastic_net.design import ByColumns, ByRows, Dense, Design
from optax_ext._src.coordinate.elastic_net.gram import Blocks
from optax_ext._src.coordinate.elastic_net.losses import LOSSES
from optax_ext._src.core import checks, datasets, sparse_matrix
from optax_ext._src.core.numerics import safe_divide
from optax_ext._src.core.solution import Solution
from optax_ext._src.linalg.products import matmul
from optax_ext._src.models import glm
from optax_ext._src.models.common import RunOptions, fail_if, init_field, map_params, stall_if
from optax_ext._src.termination.tolerances import max_gap
from optax_ext._src.tracing import float64
from optax_ext._src.tracing.staging import Static
from optax_ext._src.types import Scalar

# Our own (bench/sklearn_models.py). XᵀX costs a pass over the rows for each feature, which one fit
# repays only if they are few. With more, it computes the rows of the features that enter.
MAX_GRAM_FEATURES = 300
MAX_STORED_GRAM_FEATURES = 3000
# The default path: K and ε of Friedman, Hastie and Tibshirani (2010), section 2.5.
PATH_LENGTH = 100
PATH_MIN_RATIO = 1e-3
LossName = Literal["squared", "logistic", "poisson"]


class LinearModel(NamedTuple):
    """A prediction is `x @ coef + intercept`."""

    coef: Array
    intercept: Array

    def predict(self, x: Any, loss: LossName = "squared") -> Array:
        """Returns predictions of shape (rows,), or for a path (penalties, rows).

        `x` may be sparse. The model does not store its loss: pass `loss="logistic"` for the
        probability of class 1, or `"poisson"` for the mean count, in place of their logit and log.
        """
        checks.choice("loss", loss, LOSSES)
        width = self.coef.shape[-1]
        if sparse_matrix.is_sparse(x):
            x = sparse_matrix.checked("x", x, width)
            dtype = datasets.working_type(model=self.coef)
            if dtype == np.float32:
                _check_full_columns(x)
            x = sparse_matrix.padded(x)
        else:
            x = datasets.matrix("x", x, width)
            dtype = datasets.prediction_type(self.coef, x)
        return datasets.compute(_predict, dtype, model=self, x=x, loss=Static(loss))


def _check_full_columns(x: sparse_matrix.SparseMatrix) -> None:
    """Only a column without zeros can vary too little for a float32 model."""
    if checks.is_traced(x) or x.dtype == np.float32:
        return
    is_full = (np.bincount(x.columns, minlength=x.shape[1]) == len(x))[x.columns]
    if is_full.any():
        columns = np.asarray(x.values)[is_full].reshape(len(x), -1)
        why = "the model is float32, as one fitted under jit or vmap is"
        datasets.check_resolution("x's columns without zeros", columns, why)


def _predict(model: LinearModel, x: Any, loss: str, dtype: np.dtype) -> Array:
    coef, x = jnp.asarray(model.coef), x.astype(dtype)
    if isinstance(x, sparse_matrix.SparseMatrix):
        # One model at a time, as all at once would copy the entries for each.
        products = lax.map(sparse_matrix.with_rows(x).matvec, coef.reshape(-1, x.shape[1])).reshape(
            *coef.shape[:-1], -1
        )
    else:
        products = matmul(coef, x.T)
    return LOSSES[loss].mean(products + jnp.asarray(model.intercept)[..., None])


class Penalties(NamedTuple):
    """The `aux` of `lasso` and `lasso_path`."""

    l1: Array
    l1_max: Array  # The smallest `l1` at which every coefficient is 0.


def lasso(
    x: Any,
    y: Any,
    l1: Scalar,
    *,
    init: LinearModel | None = None,
    loss: LossName = "squared",
    l2: Scalar = 0.0,
    weights: Any = None,
    intercept: bool = True,
    tol: Scalar | None = None,
    max_steps: int = 1000,
    history: bool | Literal["params"] = False,
) -> Solution:
    """Minimises `mean((y − x·coef − intercept)²) / 2 + l1 ‖coef‖₁ + l2 ‖coef‖² / 2`.

    Another `loss` replaces the first term with half the mean deviance, which for labels is the log
    loss. scikit-learn's `alpha` is `l1 + l2`, and its `l1_ratio` is `l1 / alpha`.

    Args:
        x: Shape (rows, features), dense, or a SciPy or JAX sparse matrix, which stays sparse. The
            features are not rescaled, so their units matter to the penalty.
        y: Shape (rows,). For `"logistic"`, labels of 0 and 1 or of −1 and 1, or rates from 0 to 1.
            For `"poisson"`, counts or rates of at least 0.
        l1: One number. For many, `lasso_path` is quicker.
        init: A `LinearModel` to start from, such as an earlier fit's `params`. This is also how
            to resume a fit.
        loss: `"squared"`, `"logistic"` or `"poisson"`. Pass it to the model's `predict` too.
        l2: Above 0, this is the elastic net.
        weights: One for each row, for a weighted mean. 0 leaves it out, as for a validation fold.
        intercept: Whether to fit one. It is not penalised.
        tol: A bound on the duality gap. By default 1e-9 of the value, where rounding allows.
        max_steps: Each is several sweeps over the coefficients that are not 0.
        history: As in `minimize`.

    Returns:
        A `Solution` whose `params` is a `LinearModel` with exact zeros, and whose `residual` is the
        duality gap: no model has a lower value than `value - residual`.

    Example:
        >>> fit = ox.models.lasso([[-1, 0.1], [0, -0.2], [1, 0.1]], [0.0, 2.0, 6.0], 0.5)
        >>> fit.params.coef.round(4).tolist()
        [2.25, 0.0]
        >>> fit = ox.models.lasso([[-1.0], [1.0]], [0, 1], 0.1, loss="logistic")
        >>> fit.params.predict([[1.0]], loss="logistic").round(4).tolist()
        [0.9]
    """
    if np.ndim(l1):
        raise ValueError(f"l1 must be one number, got shape {np.shape(l1)}. Use lasso_path.")
    l1 = checks.nonnegative("l1", l1)
    options = RunOptions.checked(tol, max_steps, history)
    return _check_and_fit(x, y, l1, l2, weights, loss, intercept, init, options)


def lasso_path(
    x: Any,
    y: Any,
    l1: Any = None,
    *,
    loss: LossName = "squared",
    l2: Scalar = 0.0,
    weights: Any = None,
    intercept: bool = True,
    tol: Scalar | None = None,
    max_steps: int = 1000,
    history: bool | Literal["params"] = False,
) -> Solution:
    """Fits `lasso` for each of a vector of `l1`, from the largest down, with warm starts.

    By default they are 100 values, from `l1_max` to a thousandth of it in equal ratios. Every array
    of the result has a leading axis in the order of `l1`, and `aux.l1` holds the values.

    Example:
        >>> path = ox.models.lasso_path([[-1.0], [1.0]], [-3.0, 3.0], [4.0, 2.0, 0.5])
        >>> path.params.coef.round(4).tolist()
        [[0.0], [1.0], [2.5]]
    """
    if l1 is not None:
        l1 = checks.nonnegative("l1", jnp.asarray(l1) if checks.is_traced(l1) else l1)
        if np.ndim(l1) != 1 or not np.size(l1):
            raise ValueError(
                f"l1 must be a vector of at least one number, got shape {np.shape(l1)}."
            )
    options = RunOptions.checked(tol, max_steps, history)
    return _check_and_fit(x, y, l1, l2, weights, loss, intercept, None, options)


def _check_and_fit(
    x: Any,
    y: Any,
    l1: Any,
    l2: Any,
    weights: Any,
    loss: str,
    intercept: bool,
    init: Any,
    options: RunOptions,
) -> Solution:
    checks.choice("loss", loss, LOSSES)
    layout, features = "dense", None
    if sparse_matrix.is_sparse(x):
        shape = x.shape
        layout = "rows" if _uses_gram(shape, MAX_GRAM_FEATURES) else "columns"
        x = sparse_matrix.padded(sparse_matrix.checked("x", x, transpose=layout == "columns"))
        if layout == "columns":  # Most words or hashed features may never occur.
            x, features = sparse_matrix.without_empty_rows(x)
    else:
        x = datasets.matrix("x", x)
        shape = x.shape
    y = datasets.column("y", y, shape[0])
    weights = datasets.weights(weights, shape[:1])
    glm.check_labels(loss, y, weights, intercept)
    l2 = checks.scalar("l2", checks.nonnegative("l2", l2))
    start = init_field(init, LinearModel, "coef", shape[1:])
    is_quadratic = loss == "squared" and layout == "dense"
    if start is not None and not is_quadratic:
        start = start, init_field(init, LinearModel, "intercept", ())
    dtype = datasets.working_type(x=x.values if layout != "dense" else x, y=y)
    # A Newton step's gap needs float64 at any size.
    return datasets.fit(
        _fit,
        dtype,
        x.size if is_quadratic else 0,
        x=x,
        features=features,
        arrays=(y, weights, l1, l2, start),
        kind=Static((loss, layout, bool(intercept), shape[1])),
        options=options,
    )


def _uses_gram(shape: tuple[int, ...], max_features: int) -> bool:
    return len(shape) == 2 and shape[1] <= min(shape[0], max_features)


def _fit(
    x: Any,
    features: Array | None,
    arrays: Any,
    kind: tuple[str, str, bool, int],
    options: RunOptions,
    dtype: np.dtype,
    is_rounded: bool,
) -> Solution:
    y, weights, l1, l2, init = jax.tree.map(lambda array: jnp.asarray(array, dtype), arrays)
    loss, layout, intercept, width = kind
    x = jax.tree.map(jnp.asarray, x).astype(dtype)
    is_path = l1 is None or l1.ndim == 1
    normalized_weights = weights / weights.sum()
    if loss == "squared" and layout == "dense":
        problem = _least_squares(x, y, normalized_weights, l2, intercept, is_path)
    else:
        design: Design = ByRows(x) if layout == "rows" else ByColumns(x)
        if layout == "dense":
            design = Dense(x, _uses_gram(x.shape, MAX_GRAM_FEATURES))
        problem = glm.formulate(design, loss, y, normalized_weights, l2, intercept)
        problem = problem if features is None else glm.among(problem, features, width)
    if l1 is None:
        l1 = jnp.asarray(np.geomspace(1, PATH_MIN_RATIO, PATH_LENGTH), dtype) * problem.l1_max

    def fit(start: Array, l1: Array) -> tuple[Solution, Array]:
        found = options.solve(problem.method(l1), start)
        solution = map_params(found, lambda params: LinearModel(*problem.to_model(params)))
        if is_rounded:
            errors = LinearModel(*map(float64.rounding_error, solution.params))
            excess = lax.stop_gradient(problem.rounding_loss(found.params, *errors))
            value, gap = solution.value + excess, solution.residual + excess
            allowed = max_gap(value, problem.variation) if options.tol is None else options.tol
            solution = stall_if(solution._replace(value=value, residual=gap), ~(gap <= allowed))
        solution = fail_if(solution, ~(normalized_weights >= 0).all() | problem.is_invalid)
        return solution._replace(aux=Penalties(l1, problem.l1_max), state=None), found.params

    def path_step(previous: Any, l1: Array) -> tuple[Any, Solution]:
        """Fits from a linear extrapolation, which a squared loss follows at a fixed support."""
        last_l1, params, slope = previous
        guess = params + slope * (l1 - last_l1)
        solution, new = fit(jnp.where(guess * params > 0, guess, 0), l1)
        new = jnp.nan_to_num(new)
        return lax.stop_gradient((l1, new, safe_divide(new - params, l1 - last_l1))), solution

    if not is_path:
        return fit(problem.null if init is None else problem.from_init(init), l1)[0]
    order = jnp.argsort(-l1)
    first = lax.stop_gradient((problem.l1_max, problem.null, jnp.zeros_like(problem.null)))
    path = lax.scan(path_step, first, l1[order])[1]
    return jax.tree.map(lambda leaf: leaf[jnp.argsort(order)], path)


def _least_squares(
    x: Array, y: Array, normalized_weights: Array, l2: Array, intercept: bool, is_path: bool
) -> glm.Formulation:
    """Returns the problem in the coefficients alone, with the intercept centred away."""
    x_mean, y_mean = (
        datasets.mean(columns, normalized_weights) if intercept else jnp.zeros_like(columns[0])
        for columns in (x, y[:, None])
    )
    centred = CentredRows(x, x_mean, y - y_mean[0], normalized_weights)
    datafit, smooth, blocks = _datafits(centred, is_path)
    # `l1_max` has the value that the steps compute, so they leave every coefficient at 0 there.
    # Its derivative needs only the strongest column.
    strengths = lax.stop_gradient(jnp.abs(datafit.correlations(datafit.null_cache)))
    differentiable = jnp.abs(centred.column(jnp.argmax(strengths)).correlations(centred.y)[0])
    l1_max = strengths.max() + (differentiable - lax.stop_gradient(differentiable))

    def rounding_loss(params: Array, coef: Array, intercept: Array) -> Array:
        offset = intercept + matmul(coef, x_mean)
        return (offset * offset + smooth.quadratic_form(coef) + l2 * matmul(coef, coef)) / 2

    return glm.Formulation(
        method=lambda l1: coordinate_descent.make_transformation(datafit, smooth, blocks, l1, l2),
        null=jnp.zeros_like(x_mean),
        l1_max=l1_max,
        variation=datafit.y_squared,
        is_invalid=False,
        to_model=lambda coef: (coef, y_mean[0] - matmul(coef, x_mean)),
        from_init=lambda coef: coef,
        rounding_loss=rounding_loss,
    )


def _datafits(
    data: CentredRows, is_path: bool
) -> tuple[QuadraticDatafit, DifferentiableDatafit, Blocks | None]:
    """Returns those for steps and for derivatives, and X if the steps must compute XᵀX's rows."""
    if _uses_gram(data.x.shape, MAX_STORED_GRAM_FEATURES if is_path else MAX_GRAM_FEATURES):
        return (gram := data.covariance_updates()), gram, None
    # In float32 the residuals resolve a close fit better than XᵀX does.
    if data.x.dtype == np.float64 and _uses_gram(data.x.shape, MAX_STORED_GRAM_FEATURES):
        return data.covariance_updates_without_rows(), data, data.blocks()
    return data.naive_updates(), data, None
