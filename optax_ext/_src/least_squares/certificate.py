"""The certificate of a least-squares solution.

It uses the full Hessian, since JᵀJ cannot tell a maximum or a plateau from a minimum.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.core import trees
from optax_ext._src.core.hashing import probe_vector
from optax_ext._src.core.protocol import first_status
from optax_ext._src.core.status import Status
from optax_ext._src.core.trees import ravel, unravel
from optax_ext._src.least_squares.factor import Factor
from optax_ext._src.least_squares.jacobian import Mode, jacobian_and_residuals
from optax_ext._src.least_squares.linear_model import linearise
from optax_ext._src.least_squares.problem import Problem, Settings
from optax_ext._src.linalg.products import matmul, norm, power_of_two
from optax_ext._src.termination import minimum
from optax_ext._src.termination.candidate import Candidate, Verdict
from optax_ext._src.termination.derivatives import Evaluation, within
from optax_ext._src.termination.tolerances import FUNCTION_PRECISION, MAX_RELATIVE_GAP
from optax_ext._src.tracing import branches
from optax_ext._src.types import PyTree

# An entry of the Jacobian below this fraction of its column moves no value even in float64.
FADED = float(jnp.finfo(jnp.float64).eps) ** FUNCTION_PRECISION


def certify(settings: Settings, candidate: Candidate) -> Verdict:
    problem = settings.on(candidate.params, candidate.args)
    residuals, box, mode = problem.residuals, problem.box, problem.mode
    given, start = ravel(candidate.params), ravel(candidate.start)
    x_unit = _unit(jnp.maximum(jnp.abs(given), jnp.abs(start)))
    first, last = norm(residuals(start)), norm(residuals(given))
    r_unit = _unit(jnp.where(last > 1, last, jnp.minimum(first, 1)))  # A fit may be perfect.

    def scaled(z: Array) -> Array:
        return residuals(z * x_unit) / r_unit

    def value_and_grad(z: Array, seed: Array) -> Evaluation:
        if mode == "reverse" or not problem.is_dense:
            r, pullback = jax.vjp(scaled, z)
            return Evaluation(matmul(r, r) / 2, pullback(r)[0])
        jacobian, r = map(_without_nan_tangent, jacobian_and_residuals(scaled, z, mode, seed))
        return Evaluation(matmul(r, r) / 2, matmul(r, jacobian))

    def evaluate(params: PyTree, seed: Array) -> Evaluation:
        found = value_and_grad(ravel(params), seed)
        found = found._replace(grad=unravel(found.grad, params))
        if box is None:
            return found
        return within(found, params, *(unravel(side / x_unit, params) for side in box))

    like = candidate.params
    in_units = candidate._replace(
        params=unravel(given / x_unit, like),
        start=unravel(start / x_unit, like),
        start_value=(first / r_unit) ** 2 / 2,
    )
    found = minimum.certify(in_units, evaluate, is_root=problem.seeks_root)
    x, grad = ravel(found.params) * x_unit, ravel(found.grad) * r_unit / x_unit * r_unit
    verdict = found._replace(
        params=unravel(x, like), value=found.value * r_unit * r_unit, residual=jnp.abs(grad).max()
    )
    if problem.seeks_root:  # A minimum of ‖r‖ need not be a root: only the method's claim counts.
        is_claimed = candidate.status == int(Status.CONVERGED)
        status = jnp.where(is_claimed, verdict.status, candidate.status)
        return verdict._replace(residual=trees.max_norm(residuals(x)), status=status)
    if problem.loss.is_robust:
        is_hidden = (verdict.status == int(Status.CONVERGED)) & _hides_a_gain(problem, x)
        verdict = verdict._replace(
            status=first_status((is_hidden, Status.STALLED), (True, verdict.status))
        )
    if not problem.is_dense:
        return verdict
    # What a parameter at its bound switches off has not faded.
    end = jnp.where(problem.at_bound(x), start, x)
    is_doubted = (verdict.status == int(Status.CONVERGED)) & ~verdict.is_isolated
    has_faded = branches.run_if(
        is_doubted, lambda _: _has_faded(residuals, mode, start, end), is_doubted
    )
    status = first_status((has_faded, Status.PLATEAU), (True, verdict.status))
    return verdict._replace(status=status)


def _hides_a_gain(problem: Problem, x: Array) -> Array:
    """Whether a reweighted step would gain a visible part of what the typical rows add up to.

    An outlier such as a fill value of 10³⁶ is all of the value, so that any gain is rounding.
    """
    model = linearise(problem, x)
    typical = jnp.median(jnp.abs(problem.loss.signed_root(model.r))) * len(model.r) ** 0.5
    model = model.weighted(*problem.loss.reweighted(model.r, jnp.ones((), x.dtype)))
    model = model.restricted(~problem.at_bound(x))
    diag = power_of_two(model.column_norms())
    gain = model.subproblem(diag, jnp.full((), jnp.inf, x.dtype)).projected_norm
    return ~(gain <= MAX_RELATIVE_GAP**0.5 * jnp.maximum(typical, problem.loss.scale))


def _unit(size: Array) -> Array:
    """Returns 1, unless squares and products of numbers of this size could leave the range."""
    info = jnp.finfo(size.dtype)
    is_extreme = (size > float(info.max) ** 0.4) | (size < float(info.tiny) ** 0.4)
    return jnp.where(is_extreme, power_of_two(size), 1)


@jax.custom_jvp
def _without_nan_tangent(x: Array) -> Array:
    """For the residuals whose 0·∞ `jacobian_and_residuals` has replaced."""
    return x


_without_nan_tangent.defjvps(lambda tangent, _, x: jnp.where(jnp.isnan(tangent), 0, tangent))


def _has_faded(residuals: Callable[[Array], Array], mode: Mode, start: Array, x: Array) -> Array:
    """Whether the Jacobian has lost structural rank since the start, short of a perfect fit.

    A decay that has become so fast that only the first row feels it leaves a curve of equal values.
    Redundant parameters leave one too, but there the Jacobian's pattern is as it was.
    """

    def structure(x: Array) -> tuple[Array, Array]:
        jacobian, r = jacobian_and_residuals(residuals, x, mode)
        is_felt = jnp.abs(jacobian) > FADED * jnp.abs(jacobian).max(axis=0, keepdims=True)
        generic = jnp.where(is_felt, probe_vector(jacobian), 0)
        return Factor.of(generic, r[:, None]).rank, norm(r)

    ranks, sizes = lax.map(structure, jnp.stack([start, x]))
    return (ranks[1] < ranks[0]) & (sizes[1] > float(jnp.finfo(x.dtype).eps) * sizes[0])
