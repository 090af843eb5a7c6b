"""The certificate of a constrained minimum.

For any multipliers y ≥ 0 and weights ρ, a minimum of the augmented Lagrangian bounds the optimum
nearby from below. With a large ρ its Newton step is that on the null space of the active
constraints, and no active set has to be guessed. So a point is certified if it minimises that
function, is feasible, and has a value near the bound. Until it does, the multipliers are updated
(Nocedal and Wright, 2006, framework 17.3).
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.constrained import kkt_conditions, polish, sparsity
from optax_ext._src.constrained.certificate_scales import (
    Scales,
    estimate_scales,
    max_violation,
    total_imbalance,
    without_vanished,
)
from optax_ext._src.constrained.penalty import Penalty
from optax_ext._src.constrained.problem import Constraints, Duals, Problem, ValueFn
from optax_ext._src.constrained.sparse_newton import SparseNewton
from optax_ext._src.core import trees
from optax_ext._src.core.protocol import first_status
from optax_ext._src.core.status import Status
from optax_ext._src.termination import derivatives, tolerances
from optax_ext._src.termination.candidate import Candidate, Verdict, relative_length
from optax_ext._src.termination.derivatives import Evaluation, Objective
from optax_ext._src.termination.minimum import MIN_STEPS, refine
from optax_ext._src.termination.tolerances import FUNCTION_PRECISION, ROUNDINGS, Precision, max_gap
from optax_ext._src.tracing import interrupts, widening
from optax_ext._src.types import PyTree

# The penalty's curvature over the objective's is eps to this power. Each update gains that factor,
# and the Hessian loses as many digits. CG pays for it in steps, so there it is capped.
PENALTY_EXPONENT = -0.25
MAX_MATRIX_FREE_PENALTY = 100.0
# A weight grows by this factor unless the violation is divided by it (Birgin and Martínez, 2014).
PENALTY_GROWTH = 10.0
# After so many of those in a row, each with less effect, the violation is at a local minimum.
MAX_GROWTHS = 4
MAX_UPDATES = 16
# Dependent constraints with float32 data may be inconsistent by this fraction of their scale. Any
# larger violation that is left could be what makes the value low.
MAX_IRREDUCIBLE = 2.0 ** (-23 * FUNCTION_PRECISION)


class _Linearisation(NamedTuple):
    value: Array
    constraints: Array
    lagrangian_grad: PyTree


class _Loop(NamedTuple):
    x: PyTree
    penalty: Penalty
    margins: Array  # By which the constraints are moved, to survive rounding.
    violation: Array  # In the constraints' scales.
    decrease: Array  # Of the violation in the last update, if that did not halve it.
    num_growths: Array
    num_updates: Array
    lagrangian_grad: PyTree
    values: Array  # At the rounded point, the candidate and the start.
    constraints: Array  # Likewise.
    is_feasible: Array  # Before rounding.
    status: Array


def certify(constraints: Constraints, has_matrices: bool, candidate: Candidate) -> Verdict:
    params, args, objective = candidate.params, candidate.args, candidate.objective
    assert objective is not None
    problem = constraints.on(params, args)
    is_ineq, given_duals = problem.is_ineq, problem.to_duals(candidate.state.multipliers)
    returned = problem.precision(candidate.precision.dtype)

    def fun(x: PyTree) -> Array:
        return objective(x, *args).astype(problem.dtype)

    def merit(x: PyTree, penalty: Penalty, margins: Array) -> Array:
        return fun(x) + penalty.value(problem.constraints(x) + margins, is_ineq)

    def evaluate(x: PyTree, *rest: Any) -> Evaluation:
        return derivatives.within(derivatives.with_gradient(merit)(x, *rest), x, *problem.box)

    zeros, seed = jnp.zeros_like(given_duals.constraints), jnp.ones((), problem.dtype)
    flattened = sparsity.flattened(problem, fun, params)
    structure = sparsity.find(problem, flattened) if has_matrices else None
    trace = Objective.trace if structure is None else Objective.without_hessian
    traced = trace(evaluate, params, Penalty(zeros, zeros), zeros)
    functions = list(traced.functions)
    if structure is not None:
        functions.append(structure.trace(flattened, trees.ravel(params), zeros))
        functions.append(widening.Function.of(problem.constraints, params))
    coordinates = traced.coordinates
    encode, decode = coordinates.encode, coordinates.decode

    def linearise(x: PyTree, seed: Array, penalty: Penalty, margins: Array) -> _Linearisation:
        value, grad, _ = derivatives.with_gradient(fun)(decode(x), seed)
        at = kkt_conditions.linearise(problem, decode(x), value, grad)
        lagrangian_grad = at.lagrangian_grad(penalty.updated_multipliers(at.c + margins, is_ineq))
        return _Linearisation(value, at.c, encode(lagrangian_grad))

    given_duals = jax.tree.map(jnp.nan_to_num, given_duals)
    start = candidate.start if structure is None else without_vanished(candidate.start)
    scales, given_duals = estimate_scales(problem, fun, params, start, given_duals)
    given = encode(params), encode(start), encode(candidate.start), seed, given_duals.constraints
    linearisation = widening.Function.of(linearise, given[0], seed, Penalty(zeros, zeros), zeros)
    is_due, is_claimed = candidate.is_due, candidate.status == int(Status.CONVERGED)

    def body(cast: widening.Cast, precision: Precision, linearise: Any, *functions: Any) -> _Loop:
        x, start, whole_start, seed, duals = cast(given)
        rivals = x, whole_start
        objective, wide = traced.bind(functions), cast(scales)
        ratio = precision.eps**PENALTY_EXPONENT
        if structure is None and not coordinates.is_flat:
            ratio = min(ratio, MAX_MATRIX_FREE_PENALTY)
        weights = ratio * wide.objective / wide.constraints**2
        # A failed run can leave multipliers that shift a constraint by more than its whole scale.
        has_diverged = jnp.any(jnp.abs(duals) > weights * wide.constraints) & ~is_claimed
        penalty = Penalty(jnp.where(has_diverged, 0, duals), weights)
        is_polished: Any = False
        if structure is not None:
            box, sizes = cast(problem.box.flat()), trees.ravel(wide.sizes)
            first, products, values = functions
            newton = SparseNewton(structure, products, values, is_ineq, box, sizes, wide.objective)
            objective = traced.bind([first])._replace(newton_step=newton.step)
            x, penalty, is_polished = polish.prepare(
                newton, x, cast(given_duals), penalty, wide.constraints, precision
            )
        method = _Multipliers(
            problem, objective, linearise, seed, start, rivals, wide, precision, is_polished
        )
        return method.run(x, penalty, is_due)

    end = candidate.run_widened(body, [linearisation, *functions], returned)
    end = end._replace(x=decode(end.x), lagrangian_grad=decode(end.lagrangian_grad))
    return _verdict(problem, fun, candidate, end, scales, float(returned.eps))


class _Multipliers(NamedTuple):
    """The method of multipliers, with `refine` for its subproblems."""

    problem: Problem
    objective: Objective
    linearise: Callable[..., _Linearisation]
    seed: Array
    start: PyTree
    # The candidate and the start. In float32 their values could be wrong in every digit.
    rivals: tuple[PyTree, PyTree]
    scales: Scales
    precision: Precision
    is_polished: Any  # Whether the start is the end of the central path.

    def run(self, x: PyTree, penalty: Penalty, is_due: Array) -> _Loop:
        zero, zeros, count = jnp.zeros_like(self.seed), jnp.zeros_like(penalty.duals), jnp.int32(0)
        status = jnp.where(is_due, jnp.int32(Status.RUNNING), jnp.int32(Status.STALLED))
        first = _Loop(
            x=x,
            penalty=penalty,
            margins=zeros,
            violation=zero + jnp.inf,
            decrease=zero,
            num_growths=count,
            num_updates=count,
            lagrangian_grad=trees.zeros_like(x),
            values=jnp.stack([zero] * 3),
            constraints=jnp.stack([zeros] * 3),
            is_feasible=jnp.array(False),
            status=status,
        )
        end = interrupts.while_loop(
            lambda now: now.status == int(Status.RUNNING), self._update, first
        )
        return end._replace(x=self.objective.coordinates.rounded(end.x))

    def _update(self, now: _Loop) -> _Loop:
        problem, precision, scales, penalty = self.problem, self.precision, self.scales, now.penalty
        data = self.seed, penalty, now.margins
        objective = self.objective._replace(data=data)
        found = refine(
            objective, now.x, self.start, None, jnp.array(True), 2 * MIN_STEPS, precision
        )
        # A polished point that passes is kept as it is. However short, a last step may cross
        # weakly active constraints, and the weights would turn that into errors in the multipliers.
        is_kept: Any = False
        if objective.newton_step is not None:
            step = relative_length(trees.sub(found.x, now.x), scales.sizes)
            is_kept = self.is_polished & (now.num_updates == 0) & (step <= precision.eps**0.5)
            is_kept &= found.status == int(Status.CONVERGED)
            found = found._replace(x=trees.where(is_kept, now.x, found.x))
        updating = penalty._replace(weights=jnp.where(is_kept, 0, penalty.weights))
        data = self.seed, updating, now.margins
        points = found.x, self.objective.coordinates.rounded(found.x), *self.rivals
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *points)
        at_points = lax.map(lambda x: self.linearise(x, *data), stacked)
        exact, rounded = (jax.tree.map(lambda leaf, i=i: leaf[i], at_points) for i in range(2))

        c = exact.constraints + now.margins
        residuals = jnp.abs(penalty.primal_residual(c, problem.is_ineq))
        violation = jnp.max(residuals / scales.constraints)
        allowed = max_violation(scales, float(precision.returned.eps))
        is_slow = ~(violation < now.violation / 2)
        decrease = jnp.where(is_slow, jnp.maximum(now.violation - violation, 0), 0)
        # Where constraints are nearly dependent, each growth of the weights has more effect.
        is_stuck = is_slow & ~(decrease > 2 * now.decrease + ROUNDINGS**2 * precision.eps)
        noise = ROUNDINGS**2 * precision.eps * scales.constraints
        target = jnp.minimum(precision.step_rtol * scales.constraints, allowed / ROUNDINGS)
        irreducible = jnp.minimum(allowed, MAX_IRREDUCIBLE * scales.constraints)
        if objective.newton_step is not None:
            # Small violations add up along a trajectory. Only the polish shows that they must stay.
            strict = jnp.minimum(precision.eps**FUNCTION_PRECISION * scales.constraints, target)
            target, irreducible = trees.where(
                self.is_polished, (target, irreducible), (strict, strict)
            )
        is_settled = jnp.all(residuals <= jnp.maximum(noise, target))
        is_last = now.num_updates + 1 >= MAX_UPDATES
        is_settled |= (is_stuck | is_last | is_kept) & jnp.all(residuals <= irreducible)

        excess = jnp.abs(problem.excess(rounded.constraints))
        duals = updating.updated_multipliers(c, problem.is_ineq)
        gap = jnp.abs(rounded.value - (found.value - found.decrement))
        variation = scales.objective * trees.size(now.x)
        is_solved = jnp.all(excess <= allowed) & (gap <= max_gap(rounded.value, variation))
        is_solved &= jnp.isfinite(gap)
        # A constraint that rounding breaks is moved by that error: an inequality by twice as much.
        tightens = is_settled & (excess > allowed)
        shifts = jnp.where(problem.is_ineq, 2 * excess, rounded.constraints)
        # Without multipliers, as at a cusp, the value lags far behind the violation.
        lags = jnp.abs(exact.value - found.value) > max_gap(exact.value, variation) / 2
        is_final = is_settled & ~tightens.any() & ~lags

        is_minimum = found.status == int(Status.CONVERGED)
        num_growths = jnp.where(is_stuck & ~is_final, now.num_growths + 1, 0)
        # Neither rounding the point nor rounding the data makes a problem infeasible.
        significant = jnp.maximum(allowed, float(precision.returned.eps) * scales.constraints / 2)
        significant = jnp.maximum(significant, noise)
        is_infeasible = is_minimum & jnp.any(jnp.abs(problem.excess(c)) > significant)
        # A sparse subproblem that used up its steps took seconds, and the next would be harder.
        is_spent = (found.status == int(Status.MAX_STEPS)) & (objective.newton_step is not None)
        status = first_status(
            (is_settled & is_minimum & is_solved, Status.CONVERGED),
            (is_settled & (found.status == int(Status.PLATEAU)), Status.PLATEAU),
            ((num_growths >= MAX_GROWTHS) & is_infeasible & ~now.margins.any(), Status.INFEASIBLE),
            (found.status == int(Status.UNBOUNDED), Status.UNBOUNDED),
            (is_final | (num_growths >= MAX_GROWTHS) | is_last, Status.STALLED),
            (~jnp.isfinite(found.value) | is_spent, Status.STALLED),
        )
        needs_weight = ~(violation < now.violation / PENALTY_GROWTH)
        grows = (needs_weight & (residuals > target)) | (lags & is_settled)
        weights = penalty.weights * jnp.where(grows, PENALTY_GROWTH, 1)
        return _Loop(
            found.x,
            Penalty(duals, weights),
            now.margins + jnp.where(tightens, shifts, 0),
            jnp.where(tightens.any(), jnp.inf, violation),
            decrease,
            num_growths,
            now.num_updates + 1,
            exact.lagrangian_grad,
            at_points.value[1:],
            at_points.constraints[1:],
            jnp.all(residuals <= allowed),
            status,
        )


def _verdict(
    problem: Problem, fun: ValueFn, candidate: Candidate, end: _Loop, scales: Scales, eps: float
) -> Verdict:
    """Without a success, returns the best of the start, the candidate and the refined point."""
    narrow = functools.partial(jnp.asarray, dtype=problem.dtype)

    def bound_duals(sign: int, side: PyTree) -> PyTree:
        def bound_dual(x: Array, grad: Array, bound: Array, size: Array) -> Array:
            # A large problem's last step may leave a parameter short of its bound by its error.
            gap, dual = jnp.abs(x - bound) / size, jnp.maximum(sign * grad, 0)
            return jnp.where(gap <= jnp.minimum(dual * size / scales.objective, eps**0.5), dual, 0)

        return jax.tree.map(bound_dual, end.x, end.lagrangian_grad, side, scales.sizes)

    sides = bound_duals(1, problem.box.lower), bound_duals(-1, problem.box.upper)
    duals = Duals(narrow(end.penalty.duals), *sides)

    points = jax.tree.map(lambda *xs: jnp.stack(xs), end.x, candidate.params, candidate.start)
    values = narrow(end.values)
    excess = jnp.abs(jax.vmap(problem.excess)(narrow(end.constraints)))
    is_finite = jnp.isfinite(values) & jnp.isfinite(excess).all(axis=1)
    is_feasible = is_finite & jnp.all(excess <= max_violation(scales, eps)[None], axis=1)
    # A start that is infeasible within the tolerance may gain this much by that.
    penalised = values + jnp.sum(excess * jnp.abs(duals.constraints)[None], axis=1)
    slack = max_gap(values[0], scales.objective) + tolerances.value_noise(scales.objective, eps)
    is_worse = is_feasible[2] & (penalised[2] < values[0] - slack)
    solved = (end.status == int(Status.CONVERGED)) & ~is_worse
    # Multipliers that do worse than none prove nothing.
    imbalance = total_imbalance(end.lagrangian_grad, duals, scales.sizes)
    solved &= ~(imbalance > scales.gradient) | (scales.gradient == 0)

    # Short of a success, a violation that rounding forces does not outweigh a lower value.
    is_near = is_feasible | (is_finite & end.is_feasible & (jnp.arange(3) == 0))
    by_value = jnp.where(is_near, values, jnp.inf)
    by_violation = jnp.where(is_finite, excess.max(axis=1), jnp.inf)
    best = lax.argmin(jnp.where(is_near.any(), by_value, by_violation), 0, jnp.int32)
    best = jnp.where(solved, 0, best)
    params = jax.tree.map(lambda leaf: leaf[best], points)
    duals = trees.where(best == 0, duals, problem.to_duals(candidate.state.multipliers))
    at = kkt_conditions.linearise(problem, params, values[best], jax.grad(fun)(params))
    errors = kkt_conditions.errors(at, duals)
    # Like a success, infeasibility must be confirmed here. No penalty can do that, or refute it,
    # where the objective falls for ever.
    falls = end.status == int(Status.UNBOUNDED)
    falls |= candidate.state.progress.is_diverged(candidate.state.iterate)
    claims_infeasible = candidate.status == int(Status.INFEASIBLE)
    is_infeasible = (end.status == int(Status.INFEASIBLE)) | (falls & claims_infeasible)
    is_claim = claims_infeasible | (candidate.status == int(Status.CONVERGED))
    status = first_status(
        (solved, Status.CONVERGED),
        (is_infeasible & ~is_feasible.any(), Status.INFEASIBLE),
        (end.status == int(Status.PLATEAU), Status.PLATEAU),
        (~is_claim, candidate.status),
        (True, Status.STALLED),
    )
    changes = {"multipliers": problem.to_multipliers(*duals), "violation": errors.feasibility}
    return Verdict(params, at.f, errors.residual, status, at.grad, changes=changes)
