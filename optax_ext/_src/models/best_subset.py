"""Regression on the best k columns."""

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._src.core import checks, datasets
from optax_ext._src.core.numerics import safe_sqrt
from optax_ext._src.core.solution import Solution
from optax_ext._src.drivers.implicit_diff import with_derivative_of
from optax_ext._src.linalg.products import matmul
from optax_ext._src.models.lstsq import lstsq
from optax_ext._src.models.search_common import SearchOptions, search_dtype
from optax_ext._src.search.best_subset import SubsetNodeSolver
from optax_ext._src.tracing.staging import Static
from optax_ext._src.types import PyTree, Scalar

MAX_COLUMNS = 500  # Our own limit: every node takes a dense QR factorisation.


class Selection(NamedTuple):
    """The `aux` of `best_subset`."""

    selected: Array  # A boolean for each column.
    intercept: Array
    bound: Array  # No subset has a lower value.
    num_nodes: Array


def best_subset(
    x: Any,
    y: Any,
    k: Any,
    *,
    weights: Any = None,
    intercept: bool = False,
    tol: Scalar | None = None,
    max_steps: int = 1000,
    nodes_per_step: int = 1000,
    state: PyTree = None,
    history: bool | Literal["params"] = False,
) -> Solution:
    """Minimises `Σ wᵢ (xᵢᵀβ − yᵢ)² / 2` over all β with at most `k` entries that are not 0.

    The work can grow as the number of subsets. It suits up to about 50 columns, or more where `k`
    is small or a few columns stand out.

    Args:
        x: Shape (rows, columns), with at most 500 columns.
        y: Shape (rows,).
        k: An integer. It may be traced, so that one compilation serves every size.
        weights: One for each row. 0 leaves it out, as for a validation fold.
        intercept: Fits one too, which does not count towards `k`. It is `aux.intercept`.
        tol: The gap that is accepted. By default the rounding error of one fit.
        max_steps: With `nodes_per_step`, the budget.
        nodes_per_step: How many nodes a step visits.
        state: That of an earlier result, to resume from.
        history: Keeps the value and the gap after each step. With `"params"`, `history.params` is
            1 at the columns that were selected, and 0 elsewhere.

    Returns:
        A `Solution` whose `params` is β, with exact zeros, and whose `residual` is the gap.
        `aux.selected` marks the columns, no subset has a value below `aux.bound`, and
        `aux.num_nodes` were visited.

    Example:
        >>> x = [[1, 0, 1], [0, 1, 1], [0, 0, 1], [1, 1, 0]]
        >>> ox.models.best_subset(x, [2, -1, 0, 1], 2).params.round(4).tolist()
        [2.0, -1.0, 0.0]
    """
    x = datasets.matrix("x", x)
    y, weights = datasets.column("y", y, len(x)), datasets.weights(weights, (len(x),))
    if x.shape[1] > MAX_COLUMNS:
        raise ValueError(
            f"best_subset takes at most {MAX_COLUMNS} columns, got {x.shape[1]:,}. Screen them "
            "first, with ox.models.lasso_path for one."
        )
    k = checks.scalar("k", checks.traced_int("k", k, minimum=0))
    dtype, state = search_dtype(state, x=x, y=y)
    options = SearchOptions.checked(tol, max_steps, nodes_per_step, state, history)
    data = {"x": x, "y": y, "k": k, "weights": weights, "intercept": Static(bool(intercept))}
    return datasets.search(_solve, dtype, options=options, **data)


def _solve(
    x: Array,
    y: Array,
    k: Array,
    weights: Array,
    intercept: bool,
    options: SearchOptions,
    dtype: np.dtype,
) -> Solution:
    xy, weights = jnp.column_stack([x.astype(dtype), y.astype(dtype)]), weights.astype(dtype)
    centre = datasets.mean(xy, weights / weights.sum()) if intercept else 0 * xy[0]
    data = lax.stop_gradient((xy, weights, k, intercept))
    xy = xy - centre[None]
    weighted = lax.stop_gradient(xy * safe_sqrt(weights)[:, None])
    node_solver = SubsetNodeSolver.of(weighted[:, :-1], weighted[:, -1], k)
    solution = options.search("best_subset", node_solver, centre[:-1], data, capacity=len(centre))

    selected = solution.params > 0
    fit = lstsq(jnp.where(selected[None], xy[:, :-1], 0), xy[:, -1], weights=weights)
    coef = jnp.where(selected, fit.params, 0)
    fitted = coef, centre[-1] - matmul(coef, centre[:-1]), fit.value
    coef, offset, value = with_derivative_of(
        lax.stop_gradient(fitted), solution.success, lambda: fitted
    )
    bound = jnp.minimum(solution.aux.bound, lax.stop_gradient(value))
    aux = Selection(selected, offset, bound, solution.aux.num_nodes)
    return solution._replace(params=coef, value=value, aux=aux)
