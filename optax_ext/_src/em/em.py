"""Expectation-maximisation."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from optax_ext._src.core import checks, protocol, recipes, trees
from optax_ext._src.core.builder import make_solver
from optax_ext._src.core.protocol import Report, SolverSpec, first_status
from optax_ext._src.core.status import Status
from optax_ext._src.em import squarem
from optax_ext._src.termination import fixed_point
from optax_ext._src.termination.candidate import Candidate, Verdict
from optax_ext._src.termination.contraction import FixedPointTermination
from optax_ext._src.termination.tolerances import ROUNDINGS
from optax_ext._src.tracing import branches
from optax_ext._src.types import PyTree

E_STEPS_PER_CYCLE = 3  # Of SQUAREM: at θ₁, at the extrapolation, and one EM step after it.
# Our own: a rejected step length is divided by this to give the next limit.
STEP_MAX_SHRINK = 2

EStep = Callable[..., tuple[PyTree, Array]]
MStep = Callable[..., PyTree]
_REMEDY = "Both steps are called with their own first argument, and then with args."


@dataclasses.dataclass(frozen=True)
class Steps:
    """A user's E and M steps, with checks on what they return."""

    e_step_fn: EStep
    m_step_fn: MStep

    def __post_init__(self) -> None:
        checks.function("e_step", self.e_step_fn, "(params, *args) -> (stats, log_likelihood)")
        checks.function("m_step", self.m_step_fn, "(stats, *args) -> params")

    def e_step(self, params: PyTree, args: tuple[Any, ...]) -> tuple[PyTree, Array]:
        checks.check_arity("e_step", self.e_step_fn, 1 + len(args), _REMEDY)
        result = self.e_step_fn(params, *args)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("e_step must return a pair (stats, log_likelihood).")
        stats, value = result
        if not jax.tree_util.all_leaves([value]) or jnp.shape(value):
            raise TypeError(
                "e_step must return (stats, log_likelihood), whose second part is one number, got "
                f"shape {jax.tree.map(jnp.shape, value)}. Sum it over the rows."
            )
        return stats, jnp.asarray(value)

    def m_step(self, stats: PyTree, like: PyTree, args: tuple[Any, ...]) -> PyTree:
        checks.check_arity("m_step", self.m_step_fn, 1 + len(args), _REMEDY)
        return checks.like_params("m_step's result", self.m_step_fn(stats, *args), like)

    def em_map(self, params: PyTree, args: tuple[Any, ...]) -> tuple[Array, PyTree]:
        """Returns the log-likelihood at `params`, and the parameters after one EM step."""
        stats, value = self.e_step(params, args)
        return value.astype(trees.scalar_type(params)), self.m_step(stats, params, args)


class EmState(NamedTuple):
    report: Report
    iterate: PyTree
    following: PyTree  # The next parameters: one EM step from `iterate`.
    longest: Array  # SQUAREM's `step_max`, the limit on its step length.
    num_e_steps: Array  # Since `init`.
    settling: FixedPointTermination  # The state of the stopping test.


class _Point(NamedTuple):
    params: PyTree
    value: Array
    next_params: PyTree

    @property
    def move(self) -> PyTree:
        return trees.sub(self.next_params, self.params)

    @property
    def finite(self) -> Array:
        return jnp.isfinite(self.value) & jnp.isfinite(trees.max_norm(self.move))


@recipes.staged
def em(
    e_step: EStep, m_step: MStep, *, accelerate: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Maximises the likelihood of a model with hidden or missing data. Run it with `ox.solve`.

    Its value is the log-likelihood, which never decreases: a step that would lower it is not taken,
    and the status is `NOT_MONOTONE`. Its residual is the largest change that one more step would
    make to a parameter. It ignores the incoming gradient.

    Args:
        e_step: `e_step(params, *args)` returns `(stats, log_likelihood)`: any pytree of
            expectations, and the log-likelihood of the observed data at `params`, plus the
            log-prior if `m_step` uses one.
        m_step: `m_step(stats, *args)` returns the parameters that are best for those statistics.
        accelerate: Extrapolates with SQUAREM, at three E steps for each update. An extrapolation
            that gains less than a plain step is rejected.

    Example:
        >>> def e_step(mean):  # Lifetimes of 1 and 2, and one that is known to exceed 3.
        ...     return 6 + mean, -2 * jnp.log(mean) - 6 / mean
        >>> solution = ox.solve(ox.em(e_step, lambda total: total / 3), 1.0)
        >>> round(float(solution.params), 3)
        3.0

    Reference:
        Dempster, Laird and Rubin, Maximum Likelihood from Incomplete Data via the EM Algorithm,
        1977.
    """
    return make_transformation(
        Steps(e_step, m_step), bool(accelerate), monotone=True, units=fixed_point.largest_in_leaf
    )


def make_transformation(
    steps: Steps, accelerate: bool, *, monotone: bool, units: Callable[[PyTree], PyTree]
) -> optax.GradientTransformationExtraArgs:
    """Returns EM. Without `monotone`, a plain step is taken even if the likelihood decreases."""

    def init(params: PyTree) -> EmState:
        step_max = jnp.asarray(squarem.STEP_MAX_GROWTH, trees.scalar_type(params))
        stopping = FixedPointTermination.init(params)
        return EmState(
            protocol.initial_report(params), params, params, step_max, jnp.int32(0), stopping
        )

    def step(state: EmState, params: PyTree, *, args: Any, tol: Any, **_: Any) -> EmState:
        eps = float(trees.precision(params, jax.eval_shape(steps.e_step, params, args)[1]).eps)

        @jax.jit  # So that the steps are traced once.
        def evaluate(params: PyTree) -> _Point:
            return _Point(params, *steps.em_map(params, args))

        restart = ~protocol.is_continuing(state, params)
        current = _Point(state.iterate, state.report.value, state.following)
        current = branches.run_if(restart, lambda _: evaluate(params), current)
        stopping = trees.where(
            restart, FixedPointTermination.init(params, current.value), state.settling
        )
        if accelerate:
            plain, accepted, step_max = _squarem_cycle(evaluate, current, state.longest, eps)
        else:
            plain = accepted = evaluate(current.next_params)
            step_max = state.longest

        decreased = jnp.array(False)
        if monotone:
            stopping, decreased = stopping.fell(
                lambda x: evaluate(x).value, plain.params, plain.value, eps
            )
        finite = current.finite & plain.finite
        accepted = trees.where(finite & ~decreased, accepted, current)
        # The step lengths that SQUAREM has accepted estimate 1 / (1 − rate).
        steps_ahead = step_max / squarem.STEP_MAX_GROWTH
        stopping, status = stopping.after(
            current.params, accepted.params, accepted.move, accepted.value, eps, steps_ahead
        )
        residual = trees.max_norm(accepted.move)
        status = first_status(
            (~finite, Status.NONFINITE),
            (decreased & restart, Status.NOT_MONOTONE),
            (~decreased, status if tol is None else stopping.within(residual, tol)),
        )
        # The data may have changed since the last update, so a restart first confirms a decrease.
        report = Report(accepted.value, jnp.where(decreased & ~restart, jnp.inf, residual), status)
        num_e_steps = E_STEPS_PER_CYCLE if accelerate else 1
        count = state.num_e_steps + restart.astype(jnp.int32) + num_e_steps
        return EmState(report, accepted.params, accepted.next_params, step_max, count, stopping)

    def certify(candidate: Candidate) -> Verdict:
        def move(params: PyTree) -> tuple[Array, PyTree]:
            value, next_params = steps.em_map(params, candidate.args)
            return value, trees.sub(next_params, params)

        return fixed_point.certify(candidate, move, units)

    spec = SolverSpec(
        lambda params, grad, *args: trees.sub(params, steps.em_map(params, args)[1]),
        lambda params, value, *args: steps.em_map(params, args)[0],
        self_contained=True,
        units=units,
        certify=certify,
    )
    return make_solver("em", init, step, spec)


def _squarem_cycle(
    evaluate: Callable[[PyTree], _Point], current: _Point, step_max: Array, eps: float
) -> tuple[_Point, _Point, Array]:
    """Returns the plain EM step, the accepted point, and the next limit on the step length.

    Where the paper backtracks on the step length, we fall back on the plain step.
    """

    def body(stage: Array, carry: tuple[_Point, _Point, Array]) -> tuple[_Point, _Point, Array]:
        """Stage 0 is an EM step, 1 the extrapolation, and 2 the stabilising EM step."""
        plain, last, _ = carry
        target, alpha = squarem.extrapolate(
            current.params, plain.params, plain.next_params, step_max
        )
        point = evaluate(trees.where(stage == 1, target, last.next_params))
        value = jnp.where(last.finite, point.value, jnp.nan)
        return trees.where(stage == 0, point, plain), point._replace(value=value), alpha

    start = current, current, step_max
    plain, trial, alpha = lax.fori_loop(jnp.int32(0), jnp.int32(E_STEPS_PER_CYCLE), body, start)
    accept = trial.finite & (trial.value >= plain.value - ROUNDINGS * eps * jnp.abs(plain.value))
    grown = jnp.where(alpha < step_max, step_max, squarem.STEP_MAX_GROWTH * step_max)
    shrunk = jnp.maximum(alpha / STEP_MAX_SHRINK, squarem.STEP_MAX_GROWTH)
    return plain, trees.where(accept, trial, plain), jnp.where(accept, grown, shrunk)
