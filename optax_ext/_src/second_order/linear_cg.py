"""Conjugate gradient for a linear system."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from optax_ext._src.core import checks, protocol, recipes, trees
from optax_ext._src.core.builder import make_solver
from optax_ext._src.core.numerics import safe_divide
from optax_ext._src.core.protocol import Report, SolverSpec, first_status
from optax_ext._src.core.status import Status
from optax_ext._src.linalg.cg import CGState
from optax_ext._src.linalg.equilibration import Matvec, row_sizes, scaled_by
from optax_ext._src.linalg.products import power_of_two
from optax_ext._src.termination import minimum
from optax_ext._src.termination.candidate import Candidate, Verdict
from optax_ext._src.termination.derivatives import MAX_DENSE, Evaluation
from optax_ext._src.termination.tolerances import FUNCTION_PRECISION, ROUNDINGS
from optax_ext._src.tracing import branches
from optax_ext._src.types import PyTree

# The stopping test is our own. Its `roundoff` is eps (‖b‖ + ‖A‖ ‖x‖), the attainable residual.
# The true residual is computed once the recurrence's is below the roundoff over this.
RECOMPUTE_DIVISOR = 4
# A residual within this multiple of the roundoff may be rounding alone.
ROUNDOFF_MARGIN = 100
# A residual is small below ‖b‖ times eps to this power.
SMALL_RESIDUAL_EXPONENT = 0.25
# A run has stalled if the true residual has not decreased by this factor between two checks.
MIN_REDUCTION = 2


class LinearCgState(NamedTuple):
    report: Report
    iterate: PyTree
    conjugate: CGState  # Divided by `verified`, which keeps its products in range.
    verified: Array  # The max-norm of the true residual b − A x, when it was last computed.
    stiffest: Array  # The maximum curvature pᵀA p / pᵀp so far: an estimate of ‖A‖.


@recipes.staged
def linear_cg(
    matvec: Callable[..., PyTree], b: PyTree, *, preconditioner: Callable[..., PyTree] | None = None
) -> optax.GradientTransformationExtraArgs:
    """Solves `A x = b` for a symmetric positive definite A, given only its products.

    Run it with `ox.solve`. It ignores the incoming gradient. Its value is `xᵀA x / 2 − bᵀx`, and
    its residual is the max-norm of `b − A x`, recomputed before any success is reported. It
    stops with `NOT_POSITIVE_DEFINITE` where it meets a direction without positive curvature.

    Args:
        matvec: `matvec(v, *args)` returns `A v`, as a pytree like `v`.
        b: A pytree like the parameters.
        preconditioner: `preconditioner(v, *args)` applies a positive definite estimate of `A⁻¹`.

    Example:
        >>> method = ox.linear_cg(lambda v: jnp.array([1.0, 4.0]) * v, jnp.array([3.0, 2.0]))
        >>> ox.solve(method, jnp.zeros(2)).params.round(4).tolist()
        [3.0, 0.5]

    Reference:
        Hestenes and Stiefel, Methods of Conjugate Gradients for Solving Linear Systems, 1952.
    """
    checks.function("matvec", matvec, "(v, *args), such as lambda v: matrix @ v")
    if preconditioner is not None:
        checks.function("preconditioner", preconditioner, "(v, *args)")

    def apply(name: str, function: Any, v: PyTree, args: tuple[Any, ...]) -> PyTree:
        return v if function is None else checks.like_params(name, function(v, *args), v)

    def residual_at(x: PyTree, args: tuple[Any, ...]) -> PyTree:
        ax = apply("matvec's result", matvec, x, args)
        return trees.sub(checks.like_params("b", b, x), ax)

    def value(x: PyTree, r: PyTree) -> Array:
        return -(trees.dot(x, r) + trees.dot(x, checks.like_params("b", b, x))) / 2

    def init(params: PyTree) -> LinearCgState:
        zero = jnp.zeros((), trees.scalar_type(params))
        conjugate = CGState.start(trees.zeros_like(params))
        return LinearCgState(protocol.initial_report(params), params, conjugate, zero, zero)

    def step(state: LinearCgState, params: PyTree, *, args: Any, tol: Any, **_: Any) -> Any:
        eps = float(trees.precision(params).eps)
        rhs = checks.like_params("b", b, params)
        b_norm = trees.max_norm(rhs)
        target = eps**FUNCTION_PRECISION * b_norm if tol is None else tol

        def product(v: PyTree) -> PyTree:
            return apply("matvec's result", matvec, v, args)

        def recompute_residual(state: LinearCgState) -> LinearCgState:
            r = residual_at(state.iterate, args)
            conjugate = CGState.start(trees.normalised(r))
            return state._replace(conjugate=conjugate, verified=trees.max_norm(r))

        # The recurrence holds only at its last iterate, and after termination A or b may be new.
        has_terminated = state.report.status != int(Status.RUNNING)
        x_tol = eps**FUNCTION_PRECISION * trees.max_norm(params)
        has_moved = trees.max_norm(trees.sub(params, state.iterate)) > x_tol
        restart = has_terminated | has_moved | (state.verified == 0)
        x = trees.where(restart, params, state.iterate)
        # With b = 0 no relative residual could be met, but the answer is known.
        x = trees.where(b_norm == 0, trees.zeros_like(params), x)
        state = branches.run_if(restart, recompute_residual, state._replace(iterate=x))

        conjugate, alpha, curvature = state.conjugate.step(
            product, lambda v: apply("preconditioner's result", preconditioner, v, args)
        )
        done = restart & (state.verified <= (0 if tol is None else tol))
        not_definite = ~done & ((curvature <= 0) | (conjugate.product <= 0))
        moves = ~done & ~not_definite & jnp.isfinite(alpha)
        pp = trees.dot(conjugate.direction, conjugate.direction)
        stepped = state._replace(
            iterate=trees.add_scale(x, alpha * state.verified, conjugate.direction),
            conjugate=conjugate,
            stiffest=jnp.maximum(state.stiffest, safe_divide(curvature, pp)),
        )
        previous_norm = state.verified
        state = trees.where(moves, stepped, state)

        # The recurrence keeps decreasing after the true residual has reached the roundoff.
        roundoff = eps * (b_norm + state.stiffest * trees.max_norm(state.iterate))
        estimate = previous_norm * trees.max_norm(state.conjugate.remainder)
        trigger = jnp.maximum(target, roundoff / RECOMPUTE_DIVISOR)
        if tol is None:  # Once the large rows hold, each restart is a step of iterative refinement.
            trigger = jnp.where(previous_norm <= trigger, eps**0.5 * previous_norm, trigger)
        recomputed = moves & (estimate <= trigger)
        state = branches.run_if(recomputed, recompute_residual, state)
        r = trees.scale(state.verified, state.conjugate.remainder)
        residual = trees.max_norm(r)
        is_roundoff = residual <= ROUNDOFF_MARGIN * roundoff
        is_small = residual <= eps**SMALL_RESIDUAL_EXPONENT * b_norm
        # Otherwise a check that gained nothing means that the system changed along the way.
        stalled = recomputed & (residual > previous_norm / MIN_REDUCTION) & (is_roundoff | is_small)
        converged = (done | recomputed) & (residual <= target)
        if tol is None:
            error = branches.run_if(
                converged | stalled,
                lambda _: _backward_error(product, state.iterate, rhs, r),
                jnp.full_like(residual, jnp.inf),
            )
            converged &= error <= ROUNDINGS**2 * eps**FUNCTION_PRECISION
            converged |= stalled & is_roundoff & is_small & (error <= eps**0.5)
        status = first_status(
            (~jnp.isfinite(residual + curvature), Status.NONFINITE),
            (converged, Status.CONVERGED),
            (not_definite, Status.NOT_POSITIVE_DEFINITE),
            (stalled | ~moves, Status.STALLED),
        )
        return state._replace(report=Report(value(state.iterate, r), residual, status))

    def certify(candidate: Candidate) -> Verdict:
        """A small system is also solved to its last digit. A large one keeps its preconditioner."""
        if trees.size(candidate.params) > MAX_DENSE:
            report = candidate.state.report
            return Verdict(candidate.params, report.value, report.residual, candidate.status)

        rhs = checks.like_params("b", b, candidate.params)
        x_unit, b_unit = (1 / power_of_two(trees.max_norm(v)) for v in (candidate.params, rhs))

        def evaluate(x: PyTree, seed: Array) -> Evaluation:
            """Returns the value and gradient, scaled so that the value cannot overflow."""
            r, scaled_b = trees.scale(b_unit, (residual_at(x, candidate.args), rhs))
            value = -trees.dot(trees.scale(x_unit, x), trees.add_scale(r, 1, scaled_b)) / 2
            return Evaluation(value, trees.scale(-x_unit, r))

        verdict = minimum.certify(candidate, evaluate)
        is_unbounded = verdict.status == int(Status.UNBOUNDED)
        status = first_status((is_unbounded, Status.NOT_POSITIVE_DEFINITE), (True, verdict.status))
        has_failed = is_unbounded | ~jnp.isfinite(verdict.value)
        x = trees.where(has_failed, candidate.params, verdict.params)
        r = residual_at(x, candidate.args)
        return Verdict(x, value(x, r), trees.max_norm(r), status)

    spec = SolverSpec(
        lambda x, grad, *args: trees.scale(-1, residual_at(x, args)),
        lambda x, _, *args: value(x, residual_at(x, args)),
        stationary=True,
        self_contained=True,
        certify=certify,
    )
    return make_solver("linear_cg", init, step, spec)


def _backward_error(matvec: Matvec, x: PyTree, b: PyTree, residual: PyTree) -> Array:
    """Returns an upper estimate of max |rᵢ| / (|A||x| + |b|)ᵢ (Oettli and Prager, 1964).

    Entries of x that are all but 0 count as √eps of the largest, or a row that has only those could
    never pass (Arioli, Demmel and Duff, 1989).
    """
    floor = float(trees.precision(x).eps) ** 0.5 * trees.max_norm(x)
    sizes = jax.tree.map(lambda x: jnp.abs(x) + floor.astype(x.dtype), x)
    terms = row_sizes(lambda signs: matvec(scaled_by(sizes, signs)), x, jnp.int32(0))
    return trees.largest(lambda r, t, b: safe_divide(abs(r), t + abs(b)), residual, terms, b)
