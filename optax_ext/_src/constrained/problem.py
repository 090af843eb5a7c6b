"""The constraints as one vector, equalities first, and their multipliers in the user's shapes."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_ext._src.core import checks, protocol, trees
from optax_ext._src.core.bounds import Box, bounds, check_numbers
from optax_ext._src.core.sparse_matrix import Sparsity
from optax_ext._src.types import PyTree

ValueFn: TypeAlias = Callable[[PyTree], Array]  # A scalar function of the parameters alone.

_NO_ARGS = (
    " In your own loop, give the factory args_like=, and update args=. Flax's "
    "TrainState.apply_gradients passes on no keywords: call state.tx.update."
)


class Multipliers(NamedTuple):
    """The y and z in `L = fun + y_eq·eq + y_ineq·ineq + z_lower·(lower − x) + z_upper·(x − upper)`.

    Each has the shapes of its constraint, a bound's those of the parameters, and is None where
    there is none. All but `eq` are at least 0. Loosening a constraint by δ lowers the optimum by
    about δ times its multiplier.
    """

    eq: PyTree = None
    ineq: PyTree = None
    lower: PyTree = None
    upper: PyTree = None


def multipliers(state: PyTree) -> Multipliers:
    """The Lagrange multipliers in the state of `interior_point` or `augmented_lagrangian`.

    After a success, those of inactive constraints are exactly 0, and those of a `minimize` can be
    differentiated as its solution can. Before it, they are the method's current estimates.

    Args:
        state: The optimizer's state, also inside a chain's, or a `Solution`.

    Example:
        >>> optimizer = ox.interior_point(ineq=lambda x: 1 - x)
        >>> solution = ox.minimize(lambda x: x**2, 3.0, optimizer)
        >>> round(float(ox.multipliers(solution.state).ineq), 4)
        2.0
    """
    found = protocol.find(state, Multipliers)
    if len(found) != 1:
        raise ValueError(
            "state must come from one ox.interior_point or ox.augmented_lagrangian, but it holds "
            f"{len(found)} sets of multipliers. To estimate them at any point, use ox.kkt."
        )
    return found[0]


@dataclasses.dataclass(frozen=True)
class Constraints:
    """The constraints as the user gives them."""

    eq: Callable[..., PyTree] | None
    ineq: Callable[..., PyTree] | None
    lower: PyTree
    upper: PyTree
    jac_sparsity: Sparsity | None = None
    hess_sparsity: Sparsity | None = None

    @classmethod
    def checked(
        cls, eq: Any, ineq: Any, lower: PyTree, upper: PyTree, **hints: Any
    ) -> "Constraints":
        check_numbers(lower, upper)
        patterns = {name: Sparsity.of(name, hint) for name, hint in hints.items()}
        return cls(_jit_checked("eq", eq), _jit_checked("ineq", ineq), lower, upper, **patterns)

    def on(self, params: PyTree, args: tuple[Any, ...]) -> "Problem":
        functions = self.eq, self.ineq
        shapes = tuple(f and jax.eval_shape(f, params, *args) for f in functions)
        return Problem(self, args, shapes, self.box(params))

    def box(self, params: PyTree) -> Box:
        return bounds(self.lower, self.upper, params)


def _jit_checked(name: str, function: Callable[..., PyTree] | None) -> Any:
    if function is None:
        return None
    checks.function(name, function, "(params, *args), which may return several values")

    def checked(params: PyTree, *args: Any) -> PyTree:
        remedy = "It is called with params and then args, as fun is." + ("" if args else _NO_ARGS)
        checks.check_arity(name, function, 1 + len(args), remedy)
        values = function(params, *args)
        dtypes = [jnp.result_type(leaf) for leaf in jax.tree.leaves(values)]
        wrong = [dtype for dtype in dtypes if not jnp.issubdtype(dtype, jnp.floating)]
        if values is None or wrong:
            raise TypeError(
                f"{name} must return real numbers, got {wrong[0] if wrong else None}. Write "
                "x == a as eq = x - a, x <= a as ineq = x - a, and x >= a as ineq = a - x."
            )
        # A state may hold no empty array.
        return jax.tree.map(lambda leaf: leaf if np.size(leaf) else None, values)

    return jax.jit(checked)


@dataclasses.dataclass(frozen=True)
class Problem:
    """Constraints on given parameters and `args`. With only bounds, the vector holds `0 = 0`."""

    given: Constraints
    args: tuple[Any, ...]
    shapes: tuple[PyTree, ...]  # Of `eq` and `ineq`.
    box: Box

    @property
    def dtype(self) -> np.dtype:
        return trees.scalar_type(self.box.lower)

    @property
    def is_ineq(self) -> np.ndarray:
        num_eq, num_ineq = (sum(x.size for x in jax.tree.leaves(tree)) for tree in self.shapes)
        return np.arange(max(num_eq + num_ineq, 1)) >= (num_eq if num_ineq else np.inf)

    def precision(self, *others: PyTree) -> Any:
        dtypes = [x.dtype for x in jax.tree.leaves(self.shapes)]
        return trees.precision(self.box.lower, *others, dtypes)

    def constraints(self, params: PyTree) -> Array:
        functions = self.given.eq, self.given.ineq
        return self._concatenate([f and f(params, *self.args) for f in functions])

    def excess(self, c: Array) -> Array:
        """Returns the signed violation of each constraint."""
        return jnp.where(self.is_ineq, jnp.maximum(c, 0), c)

    def _concatenate(self, parts: PyTree) -> Array:
        leaves = [jnp.ravel(leaf).astype(self.dtype) for leaf in jax.tree.leaves(parts)]
        return jnp.concatenate(leaves) if leaves else jnp.zeros(1, self.dtype)

    def to_multipliers(self, y: Array, lower: PyTree, upper: PyTree) -> Multipliers:
        """Returns one number for each constraint and bound, in the user's shapes."""
        leaves, structure = jax.tree.flatten(self.shapes)
        parts = lax.split(y, [leaf.size for leaf in leaves]) if leaves else []
        arrays = (part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True))
        eq, ineq = jax.tree.unflatten(structure, arrays)
        lower = None if self.given.lower is None else lower
        upper = None if self.given.upper is None else upper
        return Multipliers(eq, ineq, lower, upper)

    def to_duals(self, multipliers: Multipliers) -> "Duals":
        """Returns the multipliers with those of the constraints in one vector."""
        eq, ineq, lower, upper = multipliers
        if trees.shapes((eq, ineq)) != trees.shapes(self.shapes):
            found, needed = (jax.tree.map(np.shape, x) for x in ((eq, ineq), self.shapes))
            raise ValueError(
                f"eq and ineq return shapes {needed}, but their multipliers have {found}. If args "
                "set those shapes, give the factory args_like=."
            )
        zeros = trees.zeros_like(self.box.lower)
        sides = (zeros if side is None else side for side in (lower, upper))
        return Duals(self._concatenate((eq, ineq)), *sides)

    def zero_multipliers(self, params: PyTree) -> Multipliers:
        y = jnp.zeros(len(self.is_ineq), self.dtype)
        return self.to_multipliers(y, trees.zeros_like(params), trees.zeros_like(params))


class Duals(NamedTuple):
    """The multipliers as the methods use them."""

    constraints: Array  # y: equalities first.
    lower: PyTree
    upper: PyTree
