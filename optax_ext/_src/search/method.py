"""What both searches do as transformations: begin at the root, go on, and hold the incumbent."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.core import checks, protocol, trees
from optax_ext._src.core.types import PyTree

MOST_COUNTED = 2**31 - 1
_MOST_STACKED = 2**31  # Bytes.


class Search(Protocol):
    """On one problem. Its state has `report`, `iterate`, `num_nodes` and `fingerprint`."""

    def blank(self) -> Any: ...

    def begun(self, state: Any) -> Any: ...

    def advanced(self, state: Any, tol: Any) -> Any: ...


def method_of(
    name: str,
    search_of: Callable[[PyTree, tuple[Any, ...]], Search],
    value: Callable[..., Array],
    args_like: Any = (),
    settings: tuple[Any, ...] = (),
) -> protocol.Method:
    """`search_of(params, args)` binds the problem. `value(params, *args)` is differentiated.

    `settings` are those that make it another problem, as other `args` do.
    """
    args_like = checks.args_like(args_like)

    def init(params: PyTree, args: tuple[Any, ...]) -> Any:
        params = checks.solver_parameters(name, params, allow_integers=True)
        shaped = jax.tree.map(lambda x: jnp.zeros(jnp.shape(x), jnp.result_type(x)), args)
        return search_of(params, shaped).blank()

    @jax.jit
    def advanced(state: Any, params: PyTree, args: tuple[Any, ...], tol: Any) -> Any:
        search, fingerprint = search_of(params, args), _fingerprint((*args, *settings))
        # What was proved of other `args` says nothing of these.
        state = trees.when(
            state.fingerprint != fingerprint,
            lambda old: search.begun(old)._replace(fingerprint=fingerprint),
            state,
        )
        return search.advanced(state, tol)

    def update(
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        args: tuple[Any, ...] = (),
        tol: Any = None,
        **extra: Any,
    ) -> tuple[PyTree, Any]:
        protocol.require(name, params=params)
        params = trees.as_arrays(params)
        state = advanced(*lax.stop_gradient((state, params, tuple(args), tol)))
        return trees.minus(state.iterate, params), state

    goal = protocol.Goal(
        lambda params, grad, *args: trees.zeros_like(params),
        lambda params, _, *args: value(params, *args),
        own_problem=True,
        uneven=True,
        discrete=True,
    )
    method = protocol.seeking(goal, lambda params: init(params, args_like), update)
    method.init_with_args = init
    return method


def stacked(size: int, like: PyTree) -> PyTree:
    """Room for `size` of them."""
    needed = size * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(like))
    if needed > _MOST_STACKED:
        raise ValueError(
            f"A search holds at most 2 GiB in one stack, and {size:,} entries would take "
            f"{needed / 2**30:,.1f}. Lower stack_size or num_solutions, or make the nodes smaller."
        )
    return jax.tree.map(lambda x: jnp.zeros((size, *x.shape), x.dtype), like)


def read(stack: PyTree, place: Array) -> PyTree:
    return jax.tree.map(
        lambda x: lax.dynamic_index_in_dim(x, place, keepdims=False, allow_negative_indices=False),
        stack,
    )


def written(stack: PyTree, place: Array, entry: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x, own: lax.dynamic_update_index_in_dim(
            x, own, place, 0, allow_negative_indices=False
        ),
        stack,
        entry,
    )


def counted(total: Array, more: Array) -> Array:
    """Their sum, which stops at the largest int32."""
    return total + jnp.minimum(more, MOST_COUNTED - total)


def _fingerprint(args: tuple[Any, ...]) -> Array:
    """A hash of their bits that is never 0, which marks a state that has not begun."""
    total, start = jnp.uint32(0), 1
    for leaf in map(jnp.asarray, jax.tree.leaves(args)):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        leaf = leaf.ravel()
        if leaf.dtype.itemsize < 4:
            leaf = leaf.astype(jnp.float32)
        bits = leaf.view(jnp.uint32)
        places = lax.iota(jnp.uint32, len(bits)) + jnp.uint32(start % 2**32)
        total += trees.mixed(bits ^ trees.mixed(places)).sum(dtype=jnp.uint32)
        start += len(bits)
    return lax.bitcast_convert_type(jnp.maximum(total, 1), jnp.int32)
