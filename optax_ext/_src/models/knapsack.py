"""The 0/1 knapsack."""

from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._src.core import checks, datasets
from optax_ext._src.core.kahan import KahanSum
from optax_ext._src.core.solution import Solution
from optax_ext._src.models.search_common import SearchOptions, check_exact, search_dtype
from optax_ext._src.search.knapsack.expanding_core import KnapsackNodeSolver
from optax_ext._src.types import PyTree, Scalar

MAX_ITEMS = 1_000_000  # Our own limit.
LOW_BITS = 12  # These last bits of an integer weight always go to its low part. Our own.


def knapsack(
    values: Any,
    weights: Any,
    capacity: Scalar,
    *,
    tol: Scalar | None = None,
    max_steps: int = 1000,
    nodes_per_step: int = 100_000,
    state: PyTree = None,
    history: bool | Literal["params"] = False,
) -> Solution:
    """Maximises `values · x` with `weights · x ≤ capacity`, where each of x is 0 or 1.

    Integer values are solved exactly. Their total must be below 2²⁴ in float32, and 2⁵³ in float64.

    Args:
        values: A vector of at most a million numbers, of any sign.
        weights: Likewise. A non-integer weight is allowed its rounding error, so that 0.1 and 0.2
            fit in 0.3.
        capacity: One number.
        tol: The gap that is accepted. By default 0 for integer values, and otherwise about 16 eps
            of the value.
        max_steps: With `nodes_per_step`, the budget.
        nodes_per_step: How many nodes a step visits.
        state: That of an earlier result, to resume from.
        history: Keeps the value and the gap after each step, and with `"params"` the best x.

    Returns:
        A `Solution` whose `params` is x, as floats, and whose `residual` is the gap. No solution
        is worth more than `aux.bound`, and `aux.num_nodes` were visited.

    Example:
        >>> best = ox.models.knapsack([60, 100, 120], [10, 20, 30], 50)
        >>> best.params.tolist(), float(best.value)
        ([0.0, 1.0, 1.0], 220.0)
    """
    values = datasets.finite("values", values, entry="item")
    weights = datasets.finite("weights", weights, keep_integers=True, entry="item")
    if values.ndim != 1 or weights.shape != values.shape or not 0 < len(values) <= MAX_ITEMS:
        raise ValueError(
            f"values and weights must be vectors of one length, from 1 to {MAX_ITEMS:,}, got "
            f"shapes {values.shape} and {weights.shape}. For several problems, use jax.vmap; for "
            "several capacity constraints, ox.models.milp."
        )
    capacity = checks.scalar("capacity", datasets.finite("capacity", capacity, keep_integers=True))
    is_large = not checks.is_traced(values) and np.abs(values).sum() >= datasets.MAX_FLOAT32_INTEGER
    floats = {"values": values, "weights": datasets.finite("weights", weights)}
    dtype, state = search_dtype(state, needs_float64=bool(is_large), **floats)
    options = SearchOptions.checked(tol, max_steps, nodes_per_step, state, history)
    # Concrete ones are split on the host, before JAX can round them.
    sizes = [
        given if checks.is_traced(given) else _split_high_low(given, dtype, direction)
        for given, direction in ((weights, -1), (capacity, 1))
    ]
    return check_exact(
        datasets.search(_solve, dtype, values=values, sizes=sizes, options=options),
        lambda digits: f"The values can total 2**{digits}, or the weights 2**{2 * digits - 2}",
    )


def _split_high_low(given: Any, dtype: Any, direction: int) -> tuple[Any, Any]:
    """Returns `given` as high + low in `dtype`. A non-integer moves by its rounding error."""
    xp: Any = jnp if checks.is_traced(given) else np
    given = lax.stop_gradient(given) if xp is jnp else np.asarray(given)
    if not jnp.issubdtype(given.dtype, jnp.floating):
        given = given if given.dtype.itemsize >= 4 else given.astype(np.int32)
        # Past the dtype's digits, an integer is the sum of its leading bits and the rest.
        leading = given - given % 2**LOW_BITS
        high = leading.astype(dtype)
        return high, (given - high.astype(given.dtype)).astype(dtype)
    high = given.astype(dtype)
    wide = max(given.dtype, dtype, key=lambda candidate: candidate.itemsize)
    error = max(float(jnp.finfo(given.dtype).eps) / 2, float(jnp.finfo(dtype).eps) ** 2)
    allowance = xp.where(given == xp.round(given), 0, direction * error * xp.abs(high))
    return high, (given.astype(wide) - high.astype(wide)).astype(dtype) + allowance.astype(dtype)


def _solve(values: Array, sizes: list[Any], options: SearchOptions, dtype: np.dtype) -> Solution:
    parts = [
        given if isinstance(given, tuple) else _split_high_low(given, dtype, direction)
        for given, direction in zip(sizes, (-1, 1), strict=True)
    ]
    weights, capacity = (KahanSum.of(high).two_sum(KahanSum.of(low)) for high, low in parts)
    values = values.astype(dtype)
    node_solver = KnapsackNodeSolver.of(lax.stop_gradient(values), weights, capacity)
    data = values, weights, capacity
    return options.search(
        "knapsack", node_solver, values, data, _total_value, capacity=len(values), maximize=True
    )


def _total_value(x: Array, data: tuple[Array, KahanSum, KahanSum]) -> Array:
    values, _, _ = data
    return jnp.sum(x * values)
