"""Backtracking."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from optax_ext._src.core import checks, protocol, recipes, trees
from optax_ext._src.core.protocol import Describes, Report, first_status
from optax_ext._src.core.status import Status
from optax_ext._src.search import advice
from optax_ext._src.search.bitset import any_set, pop_lowest
from optax_ext._src.search.stacks import allocate, read, write
from optax_ext._src.search.transformation import MAX_COUNT, make_transformation, visit_nodes
from optax_ext._src.search.tree import DEPTH_MARGIN, CheckedTree, Tree, check_tree
from optax_ext._src.tracing import branches
from optax_ext._src.types import PyTree


class Stack(NamedTuple):
    """The nodes on the path that have a choice left. The last entry is spare."""

    nodes: PyTree
    choices: Array
    height: Array
    overflowed: Array  # Whether a node was dropped from a full stack.


@Describes.register
class BacktrackingState(NamedTuple):
    report: Report
    iterate: PyTree  # The first solution.
    solutions: PyTree  # The first few, along a leading axis. Those from `count` on are zeros.
    count: Array  # type: ignore[assignment]  # It hides the method of tuples.
    num_nodes: Array
    stack: Stack
    fingerprint: Array  # Of the data being searched.

    def top(self) -> tuple[PyTree, Array]:
        return read((self.stack.nodes, self.stack.choices), jnp.maximum(self.stack.height - 1, 0))

    @property
    def advice(self) -> dict[Status, str]:
        return advice.SEARCH

    @property
    def shown(self) -> dict[str, Array]:
        return {"count": self.count, "num_nodes": self.num_nodes}


@recipes.staged
def backtracking(
    tree: Tree,
    *,
    num_solutions: int = 1,
    count_all: bool = False,
    nodes_per_step: int = 100_000,
    stack_size: int | None = None,
    args_like: tuple[Any, ...] = (),
) -> optax.GradientTransformationExtraArgs:
    """Depth-first search for the solutions of a `Tree`, for `ox.solve`.

    The parameters become the first solution. `state.count` says how many were found, and
    `state.solutions` holds the first `num_solutions`. `CONVERGED` means that it has that many, or
    all that there are; `INFEASIBLE` that there is none. It ignores the incoming gradient.

    Args:
        tree: Its `value` and `bound` are not used.
        num_solutions: How many to keep. It stops at that many, so 2 tests uniqueness.
        count_all: Continues to the end of the tree.
        nodes_per_step: How many nodes one update visits.
        stack_size: The depth of the tree is enough. By default, 64 more than there are parameters.
        args_like: Shaped like the `args` of `update`, where `ox.solve` cannot fill it in.

    Example:
        Strings of three bits with no two ones in a row:

        >>> strings = ox.Tree(
        ...     root=lambda: (0, jnp.zeros(3, int)),
        ...     choices=lambda node: (node[0] < 3) & jnp.array([True, node[1][node[0] - 1] == 0]),
        ...     child=lambda node, bit: (node[0] + 1, node[1].at[node[0]].set(bit)),
        ...     solution=lambda node: (node[1], node[0] == 3),
        ... )
        >>> method = ox.backtracking(strings, num_solutions=3, count_all=True)
        >>> state = ox.solve(method, jnp.zeros(3, int)).state
        >>> int(state.count), state.solutions.tolist()
        (5, [[0, 0, 0], [0, 0, 1], [0, 1, 0]])
    """
    check_tree("backtracking", tree)
    num_solutions = checks.static_int("num_solutions", num_solutions)
    max_nodes = checks.scalar("nodes_per_step", checks.traced_int("nodes_per_step", nodes_per_step))
    given_size = None if stack_size is None else checks.static_int("stack_size", stack_size)

    def make_search(params: PyTree, args: tuple[Any, ...]) -> _Backtracking:
        capacity = given_size or trees.size(params) + DEPTH_MARGIN
        return _Backtracking(
            CheckedTree(tree, params, args), num_solutions, bool(count_all), max_nodes, capacity
        )

    unbounded = tree._replace(bound=None)  # So that `CheckedTree.constants` does not call it.
    return make_transformation("backtracking", make_search, args_like=args_like, tree=unbounded)


class _Backtracking(NamedTuple):
    tree: CheckedTree
    num_solutions: int
    count_all: bool
    nodes_per_step: Any
    capacity: int

    def init(self) -> BacktrackingState:
        params = self.tree.params_like
        node = jax.eval_shape(self.tree.root)
        entry = node, jax.eval_shape(self.tree.choices, node)
        nodes, choices = allocate(self.capacity + 1, entry)
        zero = jnp.zeros((), jnp.int32)
        return BacktrackingState(
            report=protocol.initial_report(params),
            iterate=params,
            solutions=allocate(self.num_solutions, params),
            count=zero,
            num_nodes=zero,
            stack=Stack(nodes, choices, height=zero, overflowed=jnp.zeros((), bool)),
            fingerprint=zero,
        )

    def start(self, state: BacktrackingState) -> BacktrackingState:
        return self._visit(self.init(), self.tree.root())._replace(num_nodes=jnp.int32(1))

    def step(self, state: BacktrackingState, tol: Any) -> BacktrackingState:
        max_count = MAX_COUNT if self.count_all else self.num_solutions
        state = visit_nodes(
            state,
            self._expand,
            lambda state: (state.stack.height > 0) & (state.count < max_count),
            self.nodes_per_step,
        )
        count = state.count
        exhausted = state.stack.height == 0
        status = first_status(
            (self.nodes_per_step < 1, Status.INVALID_INPUT),
            (count >= max_count, Status.CAPACITY_EXCEEDED if self.count_all else Status.CONVERGED),
            (exhausted & state.stack.overflowed, Status.CAPACITY_EXCEEDED),
            (exhausted, jnp.where(count > 0, Status.CONVERGED, Status.INFEASIBLE)),
        )
        dtype = state.report.value.dtype
        residual = jnp.where(status == int(Status.CONVERGED), 0, jnp.inf).astype(dtype)
        first = trees.where(count > 0, read(state.solutions, jnp.int32(0)), self.tree.params_like)
        return state._replace(report=Report(count.astype(dtype), residual, status), iterate=first)

    def _expand(self, state: BacktrackingState, entry: tuple[PyTree, Array]) -> BacktrackingState:
        parent, choices = entry
        stack, top = state.stack, state.stack.height - 1
        choice, remaining = pop_lowest(choices)
        node = self.tree.child(parent, choice)
        # A node's last child replaces it, so the stack holds no exhausted node.
        stack = stack._replace(
            choices=write(stack.choices, top, remaining),
            height=top + any_set(remaining).astype(jnp.int32),
        )
        return self._visit(state._replace(stack=stack), node)

    def _visit(self, state: BacktrackingState, node: PyTree) -> BacktrackingState:
        stack = state.stack
        choices = self.tree.choices(node)
        _, found = self.tree.solution(node)
        has_children = any_set(choices)
        is_full = stack.height == self.capacity
        stack = Stack(
            write(stack.nodes, stack.height, node),
            write(stack.choices, stack.height, choices),
            stack.height + (has_children & ~is_full).astype(jnp.int32),
            stack.overflowed | (has_children & is_full),
        )
        solutions = branches.run_if(
            found & (state.count < self.num_solutions),
            lambda solutions: write(solutions, state.count, self.tree.solution(node)[0]),
            state.solutions,
        )
        count = state.count + found.astype(jnp.int32)
        return state._replace(stack=stack, solutions=solutions, count=count)
