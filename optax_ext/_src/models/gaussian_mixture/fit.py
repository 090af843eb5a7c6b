"""Gaussian mixtures, by EM."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._src.core import checks, datasets
from optax_ext._src.core.solution import Solution
from optax_ext._src.core.status import Status
from optax_ext._src.em import em
from optax_ext._src.linalg.products import matmul
from optax_ext._src.models.common import RunOptions, fail_if, init_field, map_params, stall_if
from optax_ext._src.models.gaussian_mixture import kmeans, maximization, steps
from optax_ext._src.models.gaussian_mixture.steps import BlockedData, Mixture
from optax_ext._src.termination.tolerances import MAX_RELATIVE_GAP
from optax_ext._src.tracing import float64
from optax_ext._src.tracing.staging import Static
from optax_ext._src.types import PyTree, Scalar

# scikit-learn's floor on a variance. It holds for columns with a standard deviation of 0.1 or more,
# and those in smaller units get the fraction of their variance that it is there.
REG_COVAR = 1e-6
MAX_RELATIVE_REG_COVAR = 1e-4


class MixtureFit(NamedTuple):
    """The `aux` of `gaussian_mixture`. Of two models, that with the lower criterion is better."""

    responsibilities: Array  # (rows, components).
    log_density: Array  # (rows,).
    bic: Array
    aic: Array


class _Settings(NamedTuple):
    components: int
    kind: str
    num_restarts: int
    accelerate: bool


def gaussian_mixture(
    x: Any,
    num_components: int,
    *,
    key: Array | None = None,
    init: Mixture | None = None,
    weights: Any = None,
    covariance: Literal["full", "tied", "diag", "spherical"] = "full",
    reg_covar: Scalar | None = None,
    num_restarts: int = 1,
    accelerate: bool = False,
    tol: Scalar | None = None,
    max_steps: int = 10_000,
    state: PyTree = None,
    history: bool | Literal["params"] = False,
) -> Solution:
    """Fits a mixture of Gaussians by `em`. From the same start, its steps are scikit-learn's.

    Args:
        x: Shape (rows, features).
        num_components: At most the number of rows.
        key: For the k-means++ starts. By default `jax.random.key(0)`.
        init: A `Mixture` to start from instead.
        weights: One for each row. A weight of 2 counts the row twice, and 0 leaves it out.
        covariance: `"full"`; `"tied"`, one matrix for all; `"diag"`; or `"spherical"`.
        reg_covar: Added to each variance, in the squared units of `x`, so that none reaches 0.
            By default 1e-6, or 1e-4 of a column's variance where that is less.
        num_restarts: How many starts to try. The highest likelihood is kept.
        accelerate: As in `em`. It can end at another local maximum.
        tol: A bound on how far one more step would move a parameter.
        max_steps: As in `minimize`.
        state: That of an earlier result for the same problem, to resume from. Only the start
            that was kept is resumed.
        history: As in `minimize`.

    Returns:
        A `Solution` whose `params` is a `Mixture`, whose `value` is the log-likelihood, summed over
        the rows, and whose `aux` is a `MixtureFit`.

    Example:
        >>> fit = ox.models.gaussian_mixture([[0.0], [1.0], [10.0], [12.0]], 2)
        >>> sorted(fit.params.means.ravel().round(4).tolist())
        [0.5, 11.0]
    """
    x = datasets.matrix("x", x)
    weights = datasets.weights(weights, (len(x),))
    count = checks.static_int("num_components", num_components)
    rows = len(x) if checks.is_traced(weights) else np.count_nonzero(weights)
    if count > rows:
        raise ValueError(f"num_components is {count:,}, but only {rows:,} rows of x count.")
    checks.choice("covariance", covariance, steps.KINDS)
    num_restarts = checks.static_int("num_restarts", num_restarts)
    if init is not None:
        init = _checked_start(init, (count, x.shape[1]), covariance)
        if num_restarts > 1:
            raise ValueError("init is one start, so num_restarts must be 1. For more, use vmap.")
    num_starts = num_restarts if state is None else 1
    settings = Static(_Settings(count, covariance, num_starts, bool(accelerate)))
    if reg_covar is not None:
        reg_covar = checks.scalar("reg_covar", checks.nonnegative("reg_covar", reg_covar))
    options = RunOptions.checked(tol, max_steps, history, state)
    dtype = datasets.working_type(x=x)
    data = {"x": x, "weights": weights, "reg_covar": reg_covar, "init": init}
    key = checks.key(key)
    return datasets.fit(_fit, dtype, x.size, settings=settings, key=key, options=options, **data)


def _checked_start(init: Any, shape: tuple[int, int], kind: str) -> Mixture:
    means = init_field(init, Mixture, "means", shape)
    weights = datasets.finite("init.weights", init.weights)
    init = Mixture(weights, means, datasets.finite("init.covariances", init.covariances))
    steps.kind_of(init, kind, "init")
    if not checks.is_traced(init.weights) and not (init.weights > 0).all():
        raise ValueError(f"init.weights must be above 0, got {init.weights}.")
    variances: Any = np.linalg.eigvalsh if kind in steps.MATRIX_KINDS else np.asarray
    if not checks.is_traced(init.covariances) and variances(init.covariances).min() <= 0:
        raise ValueError("init.covariances must be positive definite.")
    return init


def _fit(
    settings: _Settings,
    x: Array,
    weights: Array,
    reg_covar: Any,
    init: Mixture | None,
    key: Array,
    options: RunOptions,
    dtype: np.dtype,
    is_rounded: bool,
) -> Solution:
    kind = settings.kind
    x, weights = x.astype(dtype), weights.astype(dtype)
    if reg_covar is None:
        reg_covar = _default_reg_covar(x, weights)
    else:
        reg_covar = jnp.full(x.shape[1], reg_covar, dtype)
    # From the centre of the data, the means keep the digits that tell them apart.
    centre = lax.stop_gradient(matmul(weights / weights.sum(), x))[None]
    rows = BlockedData.of(x - centre, weights, settings.components)

    def e_step(mixture: Mixture) -> tuple[tuple[Array, Mixture], Array]:
        responsibilities, log_densities = steps.e_step(mixture, rows, kind)
        return (responsibilities, mixture), jnp.sum(rows.weights * log_densities)

    def m_step(stats: tuple[Array, Mixture | None]) -> Mixture:
        responsibilities, previous = stats
        return maximization.m_step(responsibilities, rows, kind, reg_covar, previous)

    # `reg_covar` is in the M step alone, as in scikit-learn, so the likelihood may decrease.
    method = em.make_transformation(
        em.Steps(e_step, m_step),
        settings.accelerate,
        monotone=False,
        units=lambda mixture: steps.typical_sizes(mixture, kind),
    )

    def definite_in_float32(mixture: Mixture) -> Mixture:
        return maximization.make_definite(mixture, kind, float(jnp.finfo(jnp.float32).eps))

    def run(start: Mixture) -> Solution:
        state = options.state_or(method.init(start))
        if is_rounded and options.state is not None:  # Then that state was rounded too.
            iterate, following = map(definite_in_float32, (state.iterate, state.following))
            state = state._replace(iterate=iterate, following=following)
        return options.solve_from(method, state)

    def from_key(key: Array) -> Solution:
        responsibilities = kmeans.initial_responsibilities(
            lax.stop_gradient(rows), settings.components, key
        )
        return run(m_step((responsibilities, None)))

    if init is None:
        restarts = lax.map(from_key, jax.random.split(key, settings.num_restarts))
        failed = restarts.status == int(Status.NONFINITE)
        best = jnp.argmax(jnp.where(failed, -jnp.inf, restarts.value))
        solution = jax.tree.map(lambda leaf: leaf[best], restarts)
    else:
        proportions, means, covariances = (part.astype(dtype) for part in init)
        solution = run(Mixture(proportions / proportions.sum(), means - centre, covariances))

    free = _num_free_parameters(solution.params, kind)
    criteria = (cost * free - 2 * solution.value for cost in (jnp.log(weights.sum()), 2))
    aux = MixtureFit(
        *steps.unblocked(*steps.e_step(solution.params, rows, kind), len(x)), *criteria
    )
    solution = map_params(solution, lambda mixture: mixture._replace(means=mixture.means + centre))
    if is_rounded:
        mixture = definite_in_float32(solution.params)
        rounded = jax.tree.map(lambda part: part + float64.rounding_error(part), mixture)
        rounded = lax.stop_gradient(rounded._replace(means=rounded.means - centre))
        terms = rows.weights * steps.e_step(rounded, rows, kind)[1]
        loss = solution.value - jnp.sum(jnp.where(rows.weights == 0, 0, terms))
        # A log-likelihood has no natural zero, so the unit is one for each row.
        lost_to_rounding = ~(jnp.abs(loss) <= MAX_RELATIVE_GAP * weights.sum())
        value = solution.value - lax.stop_gradient(jnp.where(lost_to_rounding, loss, 0))
        solution = stall_if(solution._replace(params=mixture, value=value), lost_to_rounding)
    invalid_weights = (weights < 0).any() | ((weights > 0).sum() < settings.components)
    return fail_if(solution._replace(aux=aux), invalid_weights | jnp.isnan(reg_covar).any())


def _default_reg_covar(x: Array, weights: Array) -> Array:
    """Returns a value for each column. A constant column gets the absolute default."""
    fractions = weights / weights.sum()
    variances = matmul(fractions, (x - datasets.mean(x, fractions)[None]) ** 2)
    relative = jnp.minimum(MAX_RELATIVE_REG_COVAR * variances, REG_COVAR)
    return jnp.where(variances > 0, relative, REG_COVAR)


def _num_free_parameters(mixture: Mixture, kind: str) -> int:
    count, width = mixture.means.shape
    num_covariances = mixture.covariances.size
    if kind in steps.MATRIX_KINDS:
        num_covariances = num_covariances // width * (width + 1) // 2
    return count - 1 + count * width + num_covariances
