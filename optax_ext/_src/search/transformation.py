"""Wraps a tree search as a transformation whose parameters are the incumbent."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from optax_ext._src.core import hashing, protocol, trees
from optax_ext._src.core.builder import make_solver
from optax_ext._src.core.solution import Solution
from optax_ext._src.drivers.implicit_diff import with_derivative_of
from optax_ext._src.search.tree import CheckedTree, Tree
from optax_ext._src.tracing import branches, interrupts
from optax_ext._src.types import PyTree

MAX_COUNT = 2**31 - 1  # The largest int32.


class Search(Protocol):
    """A search of one problem. Its state has `report`, `iterate`, `num_nodes` and `fingerprint`."""

    def init(self) -> Any: ...

    def start(self, state: Any) -> Any: ...

    def step(self, state: Any, tol: Any) -> Any: ...


def make_transformation(
    name: str,
    make_search: Callable[[PyTree, tuple[Any, ...]], Search],
    value: Callable[..., Array] = lambda *_: jnp.zeros(()),
    args_like: Any = (),
    settings: tuple[Any, ...] = (),
    tree: Tree | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Returns the transformation that runs `make_search(params, args)`.

    `value(params, *args)` is the objective that is differentiated. The search restarts if `args`,
    `settings` or the values that a user's `tree` closes over have changed.
    """

    def init(params: PyTree, args: tuple[Any, ...]) -> Any:
        shaped = jax.tree.map(lambda x: jnp.zeros(jnp.shape(x), jnp.result_type(x)), args)
        return make_search(params, shaped).init()

    def step(state: Any, params: PyTree, *, args: Any, tol: Any, **_: Any) -> Any:
        state, params, args, tol = lax.stop_gradient((state, params, tuple(args), tol))
        search = make_search(params, args)
        closed_over = [] if tree is None else CheckedTree(tree, params, args).constants()
        fingerprint = hashing.fingerprint((*args, *settings, *closed_over))
        # Bounds proved on other data are invalid for these. Checkpoints before 0.3.0 have a
        # fingerprint without the closures.
        is_same = state.fingerprint == fingerprint
        is_same |= state.fingerprint == hashing.fingerprint((*args, *settings))
        state = branches.run_if(~is_same, search.start, state)
        return search.step(state._replace(fingerprint=fingerprint), tol)

    def differentiate(objective: None, args: tuple[Any, ...], solution: Solution) -> Solution:
        """The best point stays where it is as the problem moves, so only its value changes."""

        def formula() -> Array:
            return value(solution.params, *args).astype(solution.value.dtype)

        return solution._replace(
            value=with_derivative_of(solution.value, solution.success, formula)
        )

    spec = protocol.SolverSpec(
        lambda params, grad, *args: trees.zeros_like(params),
        lambda params, _, *args: value(params, *args),
        self_contained=True,
        sequential_vmap=True,
        discrete=True,
        differentiate=differentiate,
    )
    return make_solver(name, init, step, spec, args_like=args_like)


def visit_nodes(
    state: Any, expand: Callable[[Any, Any], Any], can_continue: Callable[[Any], Array], limit: Any
) -> Any:
    """Returns the state after up to `limit` calls of `expand(state, state.top())`.

    The loop carries the top entry, as reading a stack just before writing it would copy it.
    """

    def cond(carry: tuple[Any, Any, Array]) -> Array:
        state, _, num_nodes = carry
        return can_continue(state) & (num_nodes < limit)

    def body(carry: tuple[Any, Any, Array]) -> tuple[Any, Any, Array]:
        state, top, num_nodes = carry
        state = expand(state, top)
        return state, state.top(), num_nodes + 1

    state, _, num_nodes = interrupts.while_loop(cond, body, (state, state.top(), jnp.int32(0)))
    headroom = MAX_COUNT - state.num_nodes  # The count saturates.
    return state._replace(num_nodes=state.num_nodes + jnp.minimum(num_nodes, headroom))
