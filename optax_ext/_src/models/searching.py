"""What the models that search have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.core import checks
from optax_ext._src.core.solution import Solution
from optax_ext._src.core.types import PyTree
from optax_ext._src.drivers.solve import solve
from optax_ext._src.search.bounding import Bounding
from optax_ext._src.search.method import method_of


class Proof(NamedTuple):
    """The `aux` of a search."""

    bound: Array  # No solution has a better value.
    num_nodes: Array


class Effort(NamedTuple):
    tol: Any
    max_steps: Any
    nodes_per_step: Any
    state: PyTree

    @classmethod
    def checked(cls, tol: Any, max_steps: Any, nodes_per_step: Any, state: PyTree) -> Self:
        nodes = checks.scalar("nodes_per_step", checks.period("nodes_per_step", nodes_per_step))
        return cls(*checks.stopping(tol, max_steps), nodes, state)


def history_length(history: bool, max_steps: Any) -> int | None:
    return checks.size("max_steps", max_steps) if history else None


def searched(
    name: str,
    search: Bounding,
    data: PyTree,
    value: Callable[[Array, PyTree], Array],
    effort: Effort,
    history: int | None,
) -> Solution:
    """`data` is all that the search was made from: on other data, a state starts anew.

    The value's derivative is that of `value(params, data)`.
    """
    like = jnp.zeros(search.like.shape, search.like.dtype)
    search = search._replace(like=like, budget=effort.nodes_per_step)
    found = solve(
        method_of(name, lambda params, args: search, value),
        like,
        args=(data,),
        tol=effort.tol,
        max_steps=history or effort.max_steps,
        state=lax.stop_gradient(effort.state),
        history=bool(history),
    )
    return found._replace(aux=Proof(found.state.bound, found.state.num_nodes))


def too_large(what: str, dtype: Any) -> ValueError:
    remedy = 'Call jax.config.update("jax_enable_x64", True) and pass float64, or use larger units.'
    return ValueError(
        f"{what}, too much for {jnp.dtype(dtype)} to tell whole numbers apart. "
        + (remedy if dtype == jnp.float32 else "Use larger units.")
    )
