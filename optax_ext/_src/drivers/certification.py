"""Puts the end of a run to the certificate that suits its method, and records the verdict."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import ad

from optax_ext._src.core import trees
from optax_ext._src.core.protocol import Report, SolverSpec, first_status
from optax_ext._src.core.solution import History, Solution
from optax_ext._src.core.status import Status
from optax_ext._src.drivers.state_view import StateView, move_to
from optax_ext._src.termination import derivatives, fixed_point, minimum
from optax_ext._src.termination.candidate import Candidate, Verdict
from optax_ext._src.termination.derivatives import Evaluation
from optax_ext._src.termination.tolerances import value_noise
from optax_ext._src.tracing import branches, segments
from optax_ext._src.types import PyTree


def certified(
    solution: Solution, candidate: Candidate, spec: SolverSpec, view: StateView, *, seeks_root: bool
) -> Solution:
    """`seeks_root` says that only the optimality condition is known, as with a `prox`."""
    if view.reports and spec.certify is None:
        return solution
    is_claimed = candidate.status == int(Status.CONVERGED)
    if not view.reports and not view.minimises:
        # It may rest short of the minimum on purpose, as under weight decay.
        candidate = candidate._replace(status=first_status((is_claimed, Status.CONVERGED)))

    def test() -> Verdict:
        if view.reports and spec.certify is not None:
            return spec.certify(candidate)
        return _root(candidate, spec) if seeks_root else _minimum(candidate, spec, view)

    is_due = candidate.is_due
    verdict = segments.shared(lambda: _if_due(is_due, test))
    # A certificate that could not even start leaves the point as it was, and unproved.
    is_usable = is_due & (verdict.status != int(Status.NONFINITE))
    is_usable &= trees.all_true(jnp.isfinite, verdict.params)
    unproved = first_status((is_claimed, Status.STALLED), (True, solution.status))
    updated = _apply_verdict(solution, verdict, candidate.max_steps)
    return trees.where(is_usable, updated, solution._replace(status=unproved))


def _if_due(is_due: Array, test: Callable[[], Verdict]) -> Verdict:
    """Returns `test()`, or zeros. It is traced only once."""
    closed, shapes = jax.make_jaxpr(test, return_shape=True)()
    zeros = [ad.instantiate_zeros(ad.Zero(aval)) for aval in closed.out_avals]  # Sharded alike.
    leaves = branches.run_if(is_due, lambda _: jaxpr_as_fun(closed)(), zeros)
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _minimum(candidate: Candidate, spec: SolverSpec, view: StateView) -> Verdict:
    objective, args = candidate.objective, candidate.args
    assert objective is not None

    def evaluate(params: PyTree, seed: Array) -> Evaluation:
        found = derivatives.with_gradient(objective)(params, seed, *args)
        if spec.orthant is not None and spec.value is not None:
            grad, *bounds = spec.orthant(params, found.grad)
            found = Evaluation(spec.value(params, found.value, *args), grad)
            return derivatives.within(found, params, *bounds)
        if not view.has_masks:
            return found
        frozen = jax.tree.map(
            lambda x, start: jnp.all(x == start), candidate.params, candidate.start
        )
        lower, upper = (
            jax.tree.map(lambda held, x, end=end: jnp.where(held, x, end), frozen, params)
            for end in (-jnp.inf, jnp.inf)
        )
        return derivatives.within(found, params, lower, upper)

    return minimum.certify(candidate, evaluate)


def _root(candidate: Candidate, spec: SolverSpec) -> Verdict:
    objective, args = candidate.objective, candidate.args
    assert objective is not None

    def move(params: PyTree) -> tuple[Array, PyTree]:
        value, grad = jax.value_and_grad(objective)(params, *args)
        value = value if spec.value is None else spec.value(params, value, *args)
        return value, trees.scale(-1, spec.optimality(params, grad, *args))

    return fixed_point.certify(candidate, move, is_map=False)


def _apply_verdict(solution: Solution, verdict: Verdict, max_steps: Array) -> Solution:
    """The refinement counts as one step, if it changed the value by more than rounding."""
    value, residual = (
        part.astype(solution.value.dtype) for part in (verdict.value, verdict.residual)
    )
    eps = float(trees.precision(verdict.params).eps)
    step_length = trees.max_norm(trees.sub(verdict.params, solution.params))
    counts = jnp.abs(value - solution.value) > value_noise(value, eps)
    counts &= step_length > eps**0.5 * trees.max_norm(verdict.params)
    num_steps = solution.num_steps + (counts & (solution.num_steps < max_steps)).astype(jnp.int32)
    history = solution.history
    if history is not None:
        entry = History(value, residual, None if history.params is None else verdict.params)
        is_last = jnp.arange(len(history.value), dtype=jnp.int32) >= num_steps - 1
        history = jax.tree.map(
            lambda entries, x: jax.vmap(jnp.where, (0, None, 0))(is_last, x, entries),
            history,
            entry,
        )
    # A state that said `MAX_STEPS` would not be told from one that is still running.
    ended = first_status(
        (verdict.status == int(Status.MAX_STEPS), Status.STALLED), (True, verdict.status)
    )
    report, changes = Report(value, residual, ended), verdict.changes or {}
    state = move_to(solution.state, verdict.params, report, verdict.grad, **changes)
    return Solution(
        verdict.params, value, None, residual, verdict.status, num_steps, state, history
    )
