"""The one loop behind `minimize` and `solve`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from optax_ext._src.compat.xla_cpu import materialize
from optax_ext._src.core import protocol, trees
from optax_ext._src.core.protocol import Report, SolverSpec, first_status
from optax_ext._src.core.solution import History, Solution
from optax_ext._src.core.status import Status
from optax_ext._src.drivers import state_view
from optax_ext._src.drivers.monitor import Monitor, Snapshot
from optax_ext._src.drivers.state_view import StateView
from optax_ext._src.termination import gradient
from optax_ext._src.termination.gradient import GradientTermination, Point
from optax_ext._src.tracing import interrupts
from optax_ext._src.types import PyTree


class _Run(NamedTuple):
    point: Point
    state: PyTree
    status: Array
    num_steps: Array
    stopping: GradientTermination | None  # None where the method has its own stopping test.
    confirming: Array | None  # The gradient has passed, and the curvature is being tested.
    best: Point | None  # None where the last point is the best.
    least_infeasibility: Array | None  # That of `best`, if the spec measures any.
    history: History | None


@dataclasses.dataclass(frozen=True)
class Loop:
    optimizer: optax.GradientTransformationExtraArgs
    objective: Callable[..., Array] | None  # (params, *args). None under `solve`.
    args: tuple[Any, ...]
    spec: SolverSpec
    view: StateView
    tol: Array | None
    resuming: bool = False  # Whether the state is that of an earlier run.
    is_certified: bool = False  # Whether a certificate follows, so that a success is a candidate.
    monitor: Monitor | None = None

    def run(
        self, params: PyTree, state: PyTree, max_steps: Any, history: tuple[int, bool] | None
    ) -> tuple[Solution, Point]:
        """Also returns the start. `history` gives its length, and whether it holds the params."""
        first = self._start(params, state, history)
        step = functools.partial(self._step, first.point.value)

        def is_running(run: _Run) -> Array:
            return (run.status == int(Status.RUNNING)) & (run.num_steps < max_steps)

        if self.monitor is None:
            run, is_stopped = interrupts.while_loop(is_running, step, first), None
        else:
            run, is_stopped = self.monitor.while_loop(is_running, step, first, _snapshot, max_steps)
        point, status = run.point, run.status
        if run.best is not None:
            point = trees.where(status == int(Status.CONVERGED), _bare(point), run.best)
        if self.spec.finalize is not None:
            state = state_view.method_state(run.state)
            point = self.spec.finalize(
                self.objective, self.args, state, status, point, _bare(run.point)
            )
        status = gradient.at_end(point.params, status)
        if is_stopped is not None:  # A run that ended by itself at that step keeps its status.
            is_cut_short = is_stopped & (status == int(Status.MAX_STEPS))
            status = first_status((is_cut_short, Status.STOPPED), (True, status))
        kept = None if run.history is None else _pad(run.history, run.num_steps)
        solution = Solution(
            point.params, point.value, None, point.residual, status, run.num_steps, run.state, kept
        )
        return solution, first.point if first.best is None else first.best

    def _start(self, params: PyTree, state: PyTree, history: tuple[int, bool] | None) -> _Run:
        params = params if self.spec.project is None else self.spec.project(params)
        value, grad = self._evaluate(params)
        stopping = confirming = None
        if self.view.reports:
            # Until the method has looked, nothing is known.
            unknown = protocol.initial_report(params)
            point = Point(
                params, unknown.value if value is None else value, grad, None, unknown.residual
            )
            status = unknown.status
        else:
            point, stopping = self._point(params, value, grad), GradientTermination.init(params)
            status = gradient.at_start(point, self.tol)
        if self.view.tests_curvature and not self.is_certified:
            status, confirming = _hold_back(status)
        entries = None
        if history is not None:
            entry = History(point.value, point.residual, params if history[1] else None)
            entries = jax.tree.map(lambda x: jnp.broadcast_to(x, (history[0], *x.shape)), entry)
        best, least = None if self.view.descends else _bare(point), None
        if self.spec.infeasibility is not None:
            best, least = _bare(point), self.spec.infeasibility(params, *self.args)
            least = jnp.where(jnp.isfinite(value + least), least, jnp.inf)
        if self.spec.resume is not None and self.resuming:
            params = self.spec.resume(params, state_view.method_state(state))
            point = Point(params, *self._evaluate(params), None, point.residual)
        return _Run(point, state, status, jnp.int32(0), stopping, confirming, best, least, entries)

    def _step(self, first_value: Array, run: _Run) -> _Run:
        old = run.point
        params, state = self._update(run)
        value, grad = state_view.cached_value_and_grad(state) or self._evaluate(params)
        moved = ~trees.all_true(jnp.equal, params, old.params)
        stopping, confirming = run.stopping, run.confirming
        if stopping is None:
            report = state_view.method_state(state).report
            value = report.value if value is None else value
            new, status = Point(params, value, grad, None, report.residual), self._apply_tol(report)
        else:
            new = self._point(params, value, grad)
            failures = state_view.search_failures(state, moved)
            grad_fn = None if self.is_certified and self.view.minimises else self._grad
            stopping, status = gradient.after_step(
                stopping, old, new, self.tol, failures, grad_fn, self._precision(params)
            )
        if self.is_certified and self.view.minimises:
            # A loss that only tends to 0, as on separable classes, would use up the steps.
            floor = float(self._precision(params).eps) ** 3 * first_value
            has_vanished = (status == int(Status.RUNNING)) & (new.value > 0) & (new.value < floor)
            status = first_status((has_vanished, Status.CONVERGED), (True, status))
        if run.confirming is not None:
            status, confirming = _hold_back(status)
            indefinite = state_view.is_indefinite(state)
            verdict = first_status(
                (~indefinite, Status.CONVERGED), (~moved, Status.NOT_POSITIVE_DEFINITE)
            )
            status = jnp.where(run.confirming & (verdict != int(Status.RUNNING)), verdict, status)

        best, least = self._best(run, new)
        # A last update that only tested the point is no step, unless updates need not move it.
        counts = moved | (status == int(Status.RUNNING)) | self.spec.discrete
        history = run.history
        if history is not None:
            entry = History(new.value, new.residual, None if history.params is None else params)
            history = jax.tree.map(lambda all, x: all.at[run.num_steps].set(x), history, entry)
        num_steps = run.num_steps + counts.astype(jnp.int32)
        return _Run(new, state, status, num_steps, stopping, confirming, best, least, history)

    def _best(self, run: _Run, new: Point) -> tuple[Point | None, Array | None]:
        if run.best is None:
            return None, None
        # Without the method's own objective, the latest point is the best that is known.
        better = True if self.spec.value is None else ~(new.value > run.best.value)
        least: Any = run.least_infeasibility
        found = None
        if self.spec.infeasibility is not None:
            found = self.spec.infeasibility(new.params, *self.args)
            better = (found < least) | ((found == least) & better)
        return trees.where(better & new.finite, (_bare(new), found), (run.best, least))

    def _update(self, run: _Run) -> tuple[PyTree, PyTree]:
        params, grad = run.point.params, run.point.grad
        keywords: dict[str, Any] = {"args": self.args}
        incoming = trees.zeros_like(params) if grad is None else grad
        if (objective := self.objective) is not None:
            # Optax's line searches refuse a keyword that `value_fn` does not name.
            def value_fn(params: PyTree, args: tuple[Any, ...] = self.args) -> Array:
                return objective(params, *args)

            keywords |= {"value": run.point.value, "grad": grad, "value_fn": value_fn}
        if self.view.reports:
            keywords["tol"] = self.tol
        if run.confirming is not None:
            incoming = trees.where(run.confirming, trees.zeros_like(grad), grad)
        updates, state = self.optimizer.update(incoming, run.state, params, **keywords)
        exact = state_view.exact_iterate(state)
        return optax.apply_updates(params, updates) if exact is None else exact, state

    def _apply_tol(self, report: Report) -> Array:
        """The method's status, held to `tol` in case it ignores that keyword."""
        if self.tol is None:
            return report.status
        claimed, within = report.status == int(Status.CONVERGED), report.residual <= self.tol
        return first_status(
            (claimed & ~within, Status.STALLED),
            (report.status != int(Status.RUNNING), report.status),
            (within, Status.CONVERGED),
        )

    def _evaluate(self, params: PyTree) -> tuple[Any, PyTree]:
        if self.objective is None:
            return None, None
        value, grad = materialize(jax.value_and_grad(self.objective)(params, *self.args))
        return value.astype(trees.scalar_type(params)), jax.tree.map(jnp.conj, grad)

    def _grad(self, params: PyTree) -> PyTree:
        return self._evaluate(params)[1]

    def _precision(self, params: PyTree) -> Any:
        assert self.objective is not None
        return trees.precision(params, jax.eval_shape(self.objective, params, *self.args).dtype)

    def _point(self, params: PyTree, value: Array, grad: PyTree) -> Point:
        optimality = self.spec.optimality(params, grad, *self.args)
        if self.spec.value is not None:
            value = self.spec.value(params, value, *self.args)
        return Point(params, value, grad, optimality, trees.max_norm(optimality))


def _snapshot(run: _Run) -> Snapshot:
    return Snapshot(run.num_steps, run.point.value, run.point.residual, run.point.params)


def _bare(point: Point) -> Point:
    return point._replace(grad=None, optimality=None)


def _hold_back(status: Array) -> tuple[Array, Array]:
    """Holds back a success, until the curvature has been tested too."""
    confirming = status == int(Status.CONVERGED)
    return jnp.where(confirming, int(Status.RUNNING), status), confirming


def _pad(history: History, num_steps: Array) -> History:
    positions = jnp.arange(len(history.value), dtype=jnp.int32)
    return jax.tree.map(lambda x: x[jnp.minimum(positions, jnp.maximum(num_steps - 1, 0))], history)
