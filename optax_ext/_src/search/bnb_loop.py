"""The loop of branch and bound, which minimises."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from optax_ext._src.core import protocol
from optax_ext._src.core.protocol import Describes, Report, first_status
from optax_ext._src.core.status import Status
from optax_ext._src.search import advice
from optax_ext._src.search.bitset import any_set, pop_lowest
from optax_ext._src.search.node_pool import Entry, Pool
from optax_ext._src.search.transformation import visit_nodes
from optax_ext._src.tracing import branches
from optax_ext._src.types import PyTree


class NodeResult(NamedTuple):
    node: PyTree
    choices: Array  # Its children, as a bitset.
    bound: Array
    value: Array  # Of the solution that it offers. Infinite without one.
    unresolved: Any = False  # Whether its bound stays in the gap although it has no children.
    error_status: Any = int(Status.RUNNING)  # Any other status ends the search.


class Cutoffs(NamedTuple):
    """The values that a child is compared with."""

    parent_bound: Array
    cutoff: Array  # A node whose bound reaches it is pruned.
    incumbent_value: Array


class NodeSolver(Protocol):
    """Evaluates nodes. Its `memory` passes from each node to the next one visited."""

    def root(self) -> tuple[PyTree, NodeResult]: ...

    def child(
        self, memory: PyTree, node: PyTree, choice: Array, cutoffs: Cutoffs
    ) -> tuple[PyTree, NodeResult]: ...

    def accept(self, memory: PyTree, node: PyTree) -> tuple[PyTree, PyTree, Array]:
        """Returns the memory, the new incumbent's parameters, and the default gap tolerance."""


@Describes.register
class BranchAndBoundState(NamedTuple):
    report: Report
    iterate: PyTree  # The incumbent.
    bound: Array  # The global dual bound. Like the report's value, it is in the problem's sense.
    num_nodes: Array
    pool: Pool
    best: Array  # The incumbent's value, as minimised.
    slack: Array  # The default gap tolerance: the rounding error of that value.
    floor: Array  # The pruned bound: the lowest bound of any node pruned, dropped or unresolved.
    overflowed: Array  # Whether a node was dropped from a full pool.
    fault: Array  # The error status, or RUNNING.
    memory: PyTree  # The node solver's.
    fingerprint: Array  # Of the data being searched.

    def top(self) -> Entry:
        return self.pool.top()

    @property
    def advice(self) -> dict[Status, str]:
        return advice.SEARCH

    @property
    def shown(self) -> dict[str, Array]:
        return {"bound": self.bound, "num_nodes": self.num_nodes}


_CutoffFn = Callable[[BranchAndBoundState], Array]


class BranchAndBound(NamedTuple):
    node_solver: NodeSolver
    params_like: PyTree
    nodes_per_step: Any
    capacity: int  # Of the pool.
    best_first_limit: int = 0  # With at most this many open nodes, dives start at the best bound.
    maximize: bool = False  # Whether the node solver's values are the negatives of the problem's.

    def init(self) -> BranchAndBoundState:
        memory, root = jax.eval_shape(self.node_solver.root)

        def scalar(value: Any, dtype: Any = root.bound.dtype) -> Array:
            return jnp.full((), value, dtype)

        return BranchAndBoundState(
            report=protocol.initial_report(self.params_like),
            iterate=self.params_like,
            bound=scalar(jnp.inf if self.maximize else -jnp.inf),
            num_nodes=scalar(0, jnp.int32),
            pool=Pool.empty(self.capacity, root.node, root.choices, root.bound),
            best=scalar(jnp.inf),
            slack=scalar(0),
            floor=scalar(jnp.inf),
            overflowed=scalar(False, bool),
            fault=scalar(int(Status.RUNNING), jnp.int32),
            memory=jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), memory),
            fingerprint=scalar(0, jnp.int32),
        )

    def start(self, state: BranchAndBoundState) -> BranchAndBoundState:
        memory, root = self.node_solver.root()
        fresh = self.init()
        pool = fresh.pool._replace(nodes=state.pool.nodes)  # They may be many megabytes to clear.
        state = fresh._replace(pool=pool, memory=memory, num_nodes=jnp.int32(1))
        state, _ = self._record(state, root, lambda state: state.best - state.slack)
        return state

    def step(self, state: BranchAndBoundState, tol: Any) -> BranchAndBoundState:
        def gap_tol(state: BranchAndBoundState) -> Array:
            return state.slack if tol is None else jnp.asarray(tol, state.slack.dtype)

        def cutoff(state: BranchAndBoundState) -> Array:
            """Returns `best − gap`, rounded up so that pruning keeps the gap within tolerance."""
            gap = jnp.maximum(gap_tol(state), state.slack)
            roundoff = float(jnp.finfo(gap.dtype).eps) * (jnp.abs(state.best) + gap)
            return state.best - jnp.maximum(gap - roundoff, 0)

        state = visit_nodes(
            state if tol is None else _prune(state, cutoff(state)),
            lambda state, top: self._expand(state, top, cutoff),
            lambda state: (state.pool.height > 0) & (state.fault == int(Status.RUNNING)),
            self.nodes_per_step,
        )
        return self._report(state, gap_tol(state))

    def _expand(
        self, state: BranchAndBoundState, top: Entry, cutoff: _CutoffFn
    ) -> BranchAndBoundState:
        """Returns the state after visiting the next child of the top node."""
        choice, remaining = pop_lowest(top.choices)
        pool = state.pool.update_top(top, remaining)
        cutoffs = Cutoffs(top.bound, cutoff(state), state.best)
        memory, result = self.node_solver.child(state.memory, top.node, choice, cutoffs)
        result = result._replace(bound=jnp.maximum(result.bound, top.bound))
        state, diving = self._record(state._replace(pool=pool, memory=memory), result, cutoff)
        if not self.best_first_limit:
            return state
        new_dive = ~diving & (state.pool.height > 1) & (state.pool.height <= self.best_first_limit)
        return state._replace(pool=branches.run_if(new_dive, Pool.move_best_to_top, state.pool))

    def _record(
        self, state: BranchAndBoundState, result: NodeResult, cutoff: _CutoffFn
    ) -> tuple[BranchAndBoundState, Array]:
        """Returns the state with the node's solution and children, and whether it was pushed."""

        def update_incumbent(state: BranchAndBoundState) -> BranchAndBoundState:
            memory, iterate, gap_tol = self.node_solver.accept(state.memory, result.node)
            state = state._replace(memory=memory, iterate=iterate, slack=gap_tol, best=result.value)
            return _prune(state, cutoff(state))

        state = branches.run_if(result.value < state.best, update_incumbent, state)
        has_children = any_set(result.choices)
        is_full = state.pool.height == self.capacity
        is_open = has_children & (result.bound < cutoff(state))
        pushed = is_open & ~is_full
        discarded = (has_children & ~pushed) | result.unresolved
        return state._replace(
            pool=state.pool.push_if(pushed, result.node, result.choices, result.bound),
            floor=jnp.where(discarded, jnp.minimum(state.floor, result.bound), state.floor),
            overflowed=state.overflowed | (is_open & is_full),
            fault=jnp.asarray(result.error_status, jnp.int32),
        ), pushed

    def _report(self, state: BranchAndBoundState, gap_tol: Array) -> BranchAndBoundState:
        best = state.best
        has_error = state.fault != int(Status.RUNNING)
        bound = jnp.minimum(jnp.minimum(state.pool.open_bounds().min(), state.floor), best)
        bound = jnp.where(has_error, -jnp.inf, bound)
        finite = jnp.isfinite(best)
        gap = jnp.where(finite, jnp.where(finite, best, 0) - bound, jnp.inf)
        exhausted = state.pool.height == 0
        status = first_status(
            (self.nodes_per_step < 1, Status.INVALID_INPUT),
            (has_error, state.fault),
            (best == -jnp.inf, Status.UNBOUNDED),
            (gap <= gap_tol, Status.CONVERGED),
            (bound == jnp.inf, Status.INFEASIBLE),
            (exhausted & state.overflowed, Status.CAPACITY_EXCEEDED),
            (exhausted, Status.STALLED),
        )
        # Subtracted from 0, a total of 0 does not print as -0.
        value, bound = (0 - best, 0 - bound) if self.maximize else (best, bound)
        return state._replace(report=Report(value, gap, status), bound=bound)


def _prune(state: BranchAndBoundState, cutoff: Array) -> BranchAndBoundState:
    pool, pruned_bound = state.pool.prune(cutoff)
    return state._replace(pool=pool, floor=jnp.minimum(state.floor, pruned_bound))
