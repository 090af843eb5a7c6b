"""Coordinate descent on `‖y − X w‖² / 2 + l1 ‖w‖₁ + l2 ‖w‖² / 2`, stopped by the duality gap.

The steps are those of Friedman, Hastie and Tibshirani (2010). An update computes the whole gradient
once, and then sweeps a working set: the support, and the worst violators of optimality outside it.
Unlike the paper, it runs conjugate gradient between sweeps, which alone can converge slowly.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from optax_ext._src.coordinate.elastic_net.datafit import (
    DifferentiableDatafit,
    QuadraticDatafit,
)
from optax_ext._src.coordinate.elastic_net.gram import Blocks, KnownRows
from optax_ext._src.coordinate.projected_cg import Iterate, projected_cg
from optax_ext._src.core import protocol, trees
from optax_ext._src.core.bounds import Box
from optax_ext._src.core.builder import make_solver
from optax_ext._src.core.numerics import safe_divide, soft_threshold, true_first
from optax_ext._src.core.protocol import Report, SolverSpec, first_status
from optax_ext._src.core.status import Status
from optax_ext._src.termination.stall import StallCounter
from optax_ext._src.termination.tolerances import ROUNDINGS, max_gap
from optax_ext._src.tracing import interrupts

# These are our own (bench/sklearn_models.py).
# The default tolerance on the gap, as a fraction of the value and at least so many roundings.
DEFAULT_GAP_RTOL = 1e-9
GAP_ROUNDINGS = 30
# An update reduces the largest move by the factor that the gap still needs, over this divisor, but
# to no less than this fraction.
INNER_RTOL_DIVISOR = 3
MIN_INNER_RTOL = 1e-3
# Or to this one while features still enter, since the next working set will have another solution.
GROWING_INNER_RTOL = 0.1
MAX_SWEEPS = 30  # In one update.
CG_PERIOD = 3  # In sweeps.
CG_TOL_DIVISOR = 3  # CG aims this far below the tolerance of the sweeps.
CG_STEPS_PER_VARIABLE = 2
EXTRA_CG_STEPS = 11
ROWS_PER_SUM = 4  # Rows are added so many at a time, which spares loads and stores of the sum.
SUPPORT_PER_ROW = 2  # CG works on vectors this much longer than a column, if the support fits.
MIN_SHORTENING = 2  # Only vectors shorter by this factor repay compiling CG twice.
FLAT_ROUNDINGS = 100  # CG trusts no slope or curvature below so many of its roundings.
# A working set adds as many variables as the support has, and so many more.
MAX_EXTRA_VARIABLES = 20
# The threshold for entering rises by the distance to the best score over this divisor, and at
# least by this factor. Scores within this fraction of the best always enter.
THRESHOLD_DIVISOR = 8
MIN_THRESHOLD_GROWTH = 1.001
TIE_FRACTION = 0.999


class ElasticNetState(NamedTuple):
    report: Report
    iterate: Array
    cache: Array
    correlations: Array
    patience: StallCounter  # Counts the steps without progress.
    gram: KnownRows | None  # None where the datafit has all of its rows.


def make_transformation(
    data: QuadraticDatafit,
    smooth: DifferentiableDatafit,
    blocks: Blocks | None,
    l1: Array,
    l2: Array,
) -> optax.GradientTransformationExtraArgs:
    """Returns the method. The steps read `data`, and the derivatives the same sum in `smooth`.

    With `blocks` of X, the rows of `data` are computed from them as their features enter.
    """

    def init(w: Array) -> ElasticNetState:
        known = None if blocks is None else KnownRows.empty(w)
        if known is None:
            cache = _cache(data, w)
        else:
            cache = lax.cond(
                w.any(), lambda: smooth.correlations(smooth.cache(w)), lambda: data.null_cache
            )
        report, stall = protocol.initial_report(w), StallCounter.init(w)
        return ElasticNetState(report, w, cache, data.correlations(cache), stall, known)

    def step(state: ElasticNetState, params: Array, *, tol: Any, **extra: Any) -> ElasticNetState:
        gap, value, _ = _gap(data, l1, l2, state)
        norms = jnp.sqrt(data.squared_norms)
        chosen = choose_features(state.iterate, state.correlations, norms, l1, MAX_EXTRA_VARIABLES)
        is_growing = jnp.any(chosen & (state.iterate == 0))
        min_rtol = jnp.where(is_growing, GROWING_INNER_RTOL, jnp.asarray(MIN_INNER_RTOL, gap.dtype))
        # The gap decreases about as fast as the moves do.
        inner_rtol = jnp.fmax(gap_tol(value, tol) / gap / INNER_RTOL_DIVISOR, min_rtol)
        filled, known = data, state.gram
        if known is not None and blocks is not None:
            scores = safe_divide(jnp.abs(state.correlations) - l1, norms)
            known = known.extend(blocks, chosen, scores)
            filled, chosen = data._replace(rows=known.rows), known.is_known
        w = descend(filled, l1, l2, Point(state.iterate, state.cache), chosen, inner_rtol)
        cache = _cache(filled, w)
        correlations = data.correlations(cache)
        state = state._replace(iterate=w, cache=cache, correlations=correlations, gram=known)

        gap, value, _ = _gap(data, l1, l2, state)
        eps = float(jnp.finfo(gap.dtype).eps)
        stall = state.patience.after(gap, -value, eps)
        # No step removes the rounding error of Xᵀy along a dependence among the columns. In
        # float32, so wide a margin could hide a real slope.
        y_roundings = stall.spent * (FLAT_ROUNDINGS if w.dtype == jnp.float64 else 0)
        gap, _, at_roundoff = _gap(data, l1, l2, state, y_roundings.astype(w.dtype))
        rounding = data.loss_rounding(data.loss(w, state.cache), _residual_scale(data, w))
        bound = gap + eps * rounding
        if tol is None:
            solved = (gap <= gap_tol(value, tol)) | at_roundoff
            solved |= stall.spent & (gap <= eps**0.5 * value)
            solved &= bound <= max_gap(value, data.y_squared)
        else:
            solved = bound <= tol
        status = first_status(
            (jnp.isnan(l1 + l2), Status.INVALID_INPUT),
            (~jnp.isfinite(gap + value + state.correlations.sum()), Status.NONFINITE),
            (solved, Status.CONVERGED),
            (stall.spent, Status.STALLED),
        )
        return state._replace(report=Report(value, bound, status), patience=stall)

    def value(w: Array, _: Any) -> Array:
        return smooth.loss(w, smooth.cache(w)) + penalty(w, l1, l2)

    def optimality(w: Array, _: Any) -> Array:
        support = w != 0
        correlations = smooth.correlations(smooth.cache(jnp.where(support, w, 0)))
        grad = l2 * w + l1 * jnp.sign(w) - correlations
        curvature = lax.stop_gradient(jnp.where(data.squared_norms > 0, data.squared_norms, 1))
        return jnp.where(support, grad, curvature * w)

    spec = SolverSpec(optimality, value, stationary=True, self_contained=True, sequential_vmap=True)
    return make_solver("lasso", init, step, spec)


def _combination(rows: Array, features: Array, count: Array, factors: Array) -> Array:
    """Returns `factors[:count] @ rows[features[:count]]`."""

    def add_rows(group: Array, total: Array) -> Array:
        for offset in range(ROWS_PER_SUM):
            index = group * ROWS_PER_SUM + offset
            total += jnp.where(index < count, factors[index], 0) * rows[features[index]]
        return total

    num_groups = lax.div(count + (ROWS_PER_SUM - 1), jnp.int32(ROWS_PER_SUM))
    return lax.fori_loop(jnp.int32(0), num_groups, add_rows, jnp.zeros(rows.shape[1], rows.dtype))


def _cache(data: QuadraticDatafit, w: Array) -> Array:
    support, count = true_first(w != 0)
    return data.null_cache - _combination(data.rows, support, count, w[support])


def penalty(w: Array, l1: Array, l2: Array) -> Array:
    return jnp.sum(w * (l1 * jnp.sign(w) + l2 * w / 2))


def gap_tol(value: Array, tol: Array | None) -> Array:
    eps = float(jnp.finfo(value.dtype).eps)
    return max(DEFAULT_GAP_RTOL, GAP_ROUNDINGS * eps) * value if tol is None else tol


def _gap(
    data: QuadraticDatafit, l1: Array, l2: Array, state: ElasticNetState, y_roundings: Any = 0
) -> tuple[Array, Array, Array]:
    """Returns the duality gap, the value, and whether the gap is rounding error alone.

    The dual point is the residual, with the ridge's rows, rescaled until it is feasible. Xᵀy may
    err by `y_roundings`.
    """
    w = state.iterate
    eps = float(jnp.finfo(w.dtype).eps)
    neg_grad = state.correlations - l2 * w
    smooth = data.loss(w, state.cache) + penalty(w, 0 * l1, l2)
    y_scale = y_roundings / ROUNDINGS * jnp.sqrt(data.y_squared)
    residual_scale = jnp.maximum(_residual_scale(data, w), y_scale)
    # Without this, no point would be feasible for an `l1` of 0, or one below the rounding.
    roundoff = ROUNDINGS * eps * (jnp.sqrt(data.squared_norms) * residual_scale + l1)
    dual_norm = jnp.where(jnp.abs(neg_grad) > l1 + roundoff, jnp.abs(neg_grad), l1).max()
    scale = jnp.where(dual_norm > l1, safe_divide(l1, dual_norm), 1)
    complementarity = jnp.abs(w * (l1 * jnp.sign(w) - scale * neg_grad))
    gap = (1 - scale) ** 2 * smooth + complementarity.sum()
    value = smooth + penalty(w, l1, 0 * l2)
    return gap, value, (scale == 1) & jnp.all(complementarity <= roundoff * jnp.abs(w))


def _residual_scale(data: QuadraticDatafit, w: Array) -> Array:
    """Returns the size of the terms of `y − X w`, which sets its rounding error."""
    return jnp.sqrt(data.y_squared + jnp.sum(data.squared_norms * w * w))


def choose_features(w: Array, correlations: Array, norms: Array, l1: Array, extra: int) -> Array:
    """Returns whether each feature is in the working set.

    The set is at most about twice the support, since most new variables would return to 0.
    """
    support = w != 0
    scores = safe_divide(jnp.abs(correlations) - l1, norms)
    scores = jnp.where(support, 0, jnp.maximum(scores, 0))
    max_new = support.sum() + extra
    best = scores.max()
    threshold = lax.while_loop(
        lambda t: jnp.sum(scores > t) > max_new,
        lambda t: jnp.maximum(t + (best - t) / THRESHOLD_DIVISOR, t * MIN_THRESHOLD_GROWTH),
        jnp.zeros_like(best),
    )
    return support | (scores > threshold) | (scores > TIE_FRACTION * best)


class Point(NamedTuple):
    w: Array
    cache: Array


class _Sweeps(NamedTuple):
    num_sweeps: Array
    point: Point
    first_move: Array  # The largest change of `X w` by one coordinate, in the first sweep.
    not_done: Array


def descend(
    data: QuadraticDatafit, l1: Array, l2: Array, point: Point, chosen: Array, rtol: Array
) -> Array:
    """Returns w after sweeps that reduce the largest move to `rtol` of the first sweep's."""
    order, count = true_first(chosen)
    inverse_curvature = safe_divide(jnp.ones_like(data.squared_norms), data.squared_norms + l2)
    column_norms = jnp.sqrt(data.squared_norms)

    def coordinate_step(index: Array, point: Point) -> Point:
        w, cache = point
        j = order[index]
        partial_correlation = data.correlation(cache, j) + data.squared_norms[j] * w[j]
        new = soft_threshold(partial_correlation, l1) * inverse_curvature[j]
        return Point(w.at[j].set(new), cache - (new - w[j]) * data.rows[j])

    def sweep(carry: _Sweeps) -> _Sweeps:
        num_sweeps, point, first_move, _ = carry
        old = lax.cond(
            num_sweeps % CG_PERIOD == CG_PERIOD - 1,
            lambda: _cg_on_support(data, l1, l2, point, rtol * first_move),
            lambda: point,
        )
        new = lax.fori_loop(jnp.int32(0), count, coordinate_step, old)
        move = jnp.max(jnp.abs(new.w - old.w) * column_norms)
        first_move = jnp.where(num_sweeps == 0, move, first_move)
        not_done = (move > rtol * first_move) & (num_sweeps + 1 < MAX_SWEEPS)
        return _Sweeps(num_sweeps + 1, new, first_move, not_done)

    start = _Sweeps(jnp.int32(0), point, jnp.zeros_like(l1), count > 0)
    return interrupts.while_loop(lambda carry: carry.not_done, sweep, start).point.w


def _cg_on_support(data: QuadraticDatafit, l1: Array, l2: Array, start: Point, tol: Array) -> Point:
    """Returns the point after CG, which ends once no coordinate step would move `X w` by `tol`."""
    order, count = true_first(start.w != 0)

    def among(size: int) -> Callable[[], Point]:
        return lambda: _cg_among(data, l1, l2, start, tol, order[:size], count)

    # A lasso's support is at most about the number of rows, which on wide data is a small part.
    size = SUPPORT_PER_ROW * len(start.cache)
    if MIN_SHORTENING * size > len(order):
        return among(len(order))()
    return lax.cond(count <= size, among(size), among(len(order)))


def _cg_among(
    data: QuadraticDatafit,
    l1: Array,
    l2: Array,
    start: Point,
    tol: Array,
    features: Array,
    count: Array,
) -> Point:
    """`_cg_on_support`, on vectors of these `features`, whose first `count` are the support."""
    w, squared_norms = start.w[features], data.squared_norms[features]
    inverse_curvature = safe_divide(jnp.ones_like(w), squared_norms + l2)
    norms = jnp.sqrt(squared_norms)
    unit = FLAT_ROUNDINGS * float(jnp.finfo(tol.dtype).eps)
    residual_scale = _residual_scale(data, start.w)
    zeros = jnp.zeros_like(w)
    orthant = Box(jnp.where(w < 0, -jnp.inf, zeros), jnp.where(w > 0, jnp.inf, zeros))

    def residual_fn(w: Array, cache: Array) -> Array:
        return data.correlations_at(cache, features, count) - l2 * w - l1 * jnp.sign(w)

    def matvec(direction: Array) -> tuple[Array, Array]:
        change = _combination(data.rows, features, count, direction)
        curvature = data.curvature(direction, features, change)
        curvature += l2 * jnp.sum(direction * direction)
        # Dependent columns leave directions in which both the loss's slope and its curvature are
        # rounding error. Unless the penalty leads along one, CG has diverged, and is undone.
        size = jnp.sqrt(jnp.sum(squared_norms * direction * direction))
        is_flat = curvature <= unit * data.loss_rounding(curvature / 2, size)
        is_led = l1 * jnp.abs(direction).sum() > unit * residual_scale * size
        return change, jnp.where(is_flat & ~is_led, jnp.nan, curvature)

    def is_unsolved(state: Iterate, residual: Array) -> Array:
        return jnp.max(jnp.abs(residual) * inverse_curvature * norms) > tol / CG_TOL_DIVISOR

    w, cache = projected_cg(
        orthant,
        w,
        start.cache,
        residual_fn=residual_fn,
        matvec=matvec,
        project=lambda w, v: jnp.where(w != 0, v, 0),
        preconditioner=inverse_curvature,
        is_unsolved=is_unsolved,
        max_steps=CG_STEPS_PER_VARIABLE * count + EXTRA_CG_STEPS,
    )
    return trees.where(jnp.isnan(w).any(), start, Point(start.w.at[features].set(w), cache))
