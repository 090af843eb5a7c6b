"""The certificate of a minimum under any `prox`: the semismooth Newton method as a test.

With x = prox(v, γ), the penalty has the subgradient s = (v − x) / γ at x, and the whole objective
has ∇f(x) + s. Let P be the Jacobian of `prox`, which is 0 across a kink or an active constraint. As
a function of v, the objective then has the gradient P (∇f + s), and near a solution the Hessian
P H P + P (I − P) / γ. Neither needs the penalty's value.

Each iteration takes a proximal gradient step, which decides what is active, and then a Newton step.
A point passes if that is negligible twice in a row, and γ is too large for rounding to hide s.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.core import trees
from optax_ext._src.core.hashing import probe_vector
from optax_ext._src.core.numerics import safe_divide
from optax_ext._src.core.protocol import first_status
from optax_ext._src.core.status import Status
from optax_ext._src.linalg.products import matmul
from optax_ext._src.proximal import damping
from optax_ext._src.proximal.penalty import Penalty
from optax_ext._src.termination import minimum, newton_step
from optax_ext._src.termination.candidate import Candidate, Verdict, relative_length, typical_size
from optax_ext._src.termination.derivatives import Evaluation, LocalModel, Objective, with_gradient
from optax_ext._src.termination.newton_step import NewtonStep
from optax_ext._src.termination.stall import StallCounter
from optax_ext._src.termination.tolerances import (
    FUNCTION_PRECISION,
    GAP_RTOL,
    ROUNDINGS,
    Precision,
    huge,
    max_gap,
    value_noise,
)
from optax_ext._src.tracing import branches, interrupts, widening
from optax_ext._src.types import PyTree

# These are our own. A failed trial shortens γ, or the Newton step, by this factor.
BACKTRACK = 0.25
# A shortened Newton step is lengthened by so many bisections, while it keeps this part of its gain.
# It then ends past the kink that cut it short.
NUM_BISECTIONS, KEPT_GAIN = 12, 0.5
# The search for γ starts at least this many trials above the least that rounding allows.
RESOLVED_TRIALS = 4
# The Newton step changes the gradient of what is held, so the next iteration must agree.
NUM_PASSES = 2
# A `prox` is none if it misses its defining identity by this fraction of what it moved the point.
MAX_INCONSISTENCY = 0.1


class _Point(NamedTuple):
    forward: PyTree  # v.
    step_size: Array
    x: PyTree
    at: Evaluation  # Of the smooth part.

    @property
    def penalty_grad(self) -> PyTree:
        return trees.scale(1 / self.step_size, trees.sub(self.forward, self.x))

    @property
    def subgradient(self) -> PyTree:
        return trees.add_scale(self.at.grad, 1, self.penalty_grad)


class _Search(NamedTuple):
    point: _Point
    accepted: Array  # The longest step that was, and the shortest that was not.
    refused: Array
    least_gain: Array
    num_left: Array


class _Problem(NamedTuple):
    objective: Objective
    prox: Callable[[PyTree, Array], PyTree]
    prox_times: Callable[[PyTree, Array, PyTree], PyTree]  # (v, γ, u) -> P u.
    is_projection: bool
    start: PyTree
    precision: Precision

    def point(self, forward: PyTree, step_size: Array) -> _Point:
        x = self.prox(forward, step_size)
        return _Point(forward, step_size, x, self.objective.evaluate(x))

    def jacobian_times(self, point: _Point, u: PyTree) -> PyTree:
        """At 0, P is that from above: JAX gives `relu` no slope there, which hides a saddle."""
        offset = float(self.precision.working.tiny) ** 0.25
        forward = jax.tree.map(lambda v: jnp.where(v == 0, offset, v), point.forward)
        return self.prox_times(forward, point.step_size, u)

    def is_balanced(self, point: _Point) -> Array:
        """Whether s cancels the part of the gradient that P hides. It does not if P is wrong."""
        free = self.jacobian_times(point, point.subgradient)
        held, rtol = trees.sub(point.subgradient, free), self.precision.quadratic_rtol
        rounding = ROUNDINGS * self.precision.eps * trees.max_norm(point.forward) / point.step_size
        allowed = rtol * trees.max_norm(point.penalty_grad) + trees.max_norm(free) / rtol
        return trees.max_norm(held) <= allowed + rounding

    def rise(self, old: _Point, new: _Point) -> Array:
        """Bounds the rise of the whole objective from above, if the penalty is convex."""
        rise = new.at.value - old.at.value
        if not self.is_projection:
            rise += trees.dot(new.penalty_grad, trees.sub(new.x, old.x))
        fits = trees.max_norm((new.x, new.at, rise)) <= float(self.precision.returned.max)
        return jnp.where(fits, rise, jnp.inf)

    def noise(self, point: _Point) -> Array:
        """That of the value, and what the rounding of `prox` does to it."""
        eps = self.precision.eps
        terms = trees.total(lambda g, v: jnp.abs(g * v), point.at.grad, point.forward)
        return value_noise(point.at.value, eps) + ROUNDINGS * eps * terms

    def search(
        self, old: _Point, trial: Callable[[Array], _Point], num_bisections: int = 0
    ) -> tuple[_Point, Array]:
        """Returns a `trial(t)` that is no higher than `old`, and t, which is 0 if there is none.

        It backtracks from 1, and then bisects towards the longest such step.
        """
        noise = self.noise(old)

        def body(state: _Search) -> _Search:
            is_bisecting = state.accepted > 0
            t = jnp.where(
                is_bisecting, (state.accepted + state.refused) / 2, BACKTRACK * state.refused
            )
            new = trial(t)
            gain = -self.rise(old, new)
            is_accepted = gain >= jnp.where(is_bisecting, state.least_gain, -noise)
            least_gain = jnp.where(is_bisecting, state.least_gain, KEPT_GAIN * gain)
            taken = state._replace(point=new, accepted=t, least_gain=least_gain)
            state = trees.where(is_accepted, taken, state._replace(refused=t))
            left = jnp.where(is_accepted & ~is_bisecting, num_bisections, state.num_left - 1)
            return state._replace(num_left=jnp.where(is_accepted & (t == 1), 0, left))

        zero = jnp.zeros_like(noise)
        first = _Search(old, zero, zero + 1 / BACKTRACK, zero, jnp.int32(minimum.MAX_TRIALS))
        found = lax.while_loop(lambda state: state.num_left > 0, body, first)
        return found.point, found.accepted


class _Loop(NamedTuple):
    point: _Point
    decrement: Array
    variation: Array  # Of the objective, as `tolerances.max_gap` takes it.
    gain: Array  # The decrease so far.
    damping: Array
    is_cut: Array  # Whether the last Newton step was shortened, and still gained.
    num_passes: Array
    stall: StallCounter
    num_products: Array
    status: Array


def certify(candidate: Candidate, smooth: Callable[..., Array], penalty: Penalty) -> Verdict:
    """Refines the candidate, and tests the result as the user's dtype holds it.

    The verdict's `grad` g and step size γ give the solution's v, as x − γ g. So g is the gradient
    plus the rounding of x over γ. Left in v, that rounding could hide what is active.
    """
    params, returned = candidate.params, candidate.precision
    traced = Objective.trace(
        lambda params, seed: with_gradient(smooth)(params, seed, *candidate.args), params
    )
    coordinates, seed = traced.coordinates, jnp.ones((), trees.scalar_type(params))
    given = coordinates.encode(params), coordinates.encode(candidate.start)

    def prox(v: PyTree, step_size: Array) -> PyTree:
        return coordinates.encode(penalty.shrink(coordinates.decode(v), step_size, None))

    def prox_times(v: PyTree, step_size: Array, u: PyTree) -> PyTree:
        return jax.jvp(lambda v: prox(v, step_size), (v,), (u,))[1]

    operators = [widening.Function.of(prox, given[0], seed), _jacobian(prox_times, given[0], seed)]
    is_due, max_steps = candidate.is_due, candidate.max_steps

    def body(cast: widening.Cast, precision: Precision, *functions: Any) -> Verdict:
        x, start = cast(given)
        objective = traced.bind(functions[2:], cast(seed))
        problem = _Problem(
            objective, functions[0], functions[1], penalty.is_projection, start, precision
        )
        found = _refine(problem, x, cast(candidate.state.step_size), is_due, max_steps)
        point, x = found.point, coordinates.rounded(found.point.x)
        at = objective.evaluate(x)
        gap = at.value - point.at.value + trees.dot(point.penalty_grad, trees.sub(x, point.x))
        is_close = gap + found.decrement <= max_gap(point.at.value, found.variation)
        status = first_status(
            (~jnp.isfinite(at.value), Status.NONFINITE),
            (_is_inconsistent(problem, point), Status.INVALID_INPUT),
            ((found.status == int(Status.CONVERGED)) & ~is_close, Status.STALLED),
            (True, found.status),
        )
        residual = trees.max_norm(point._replace(at=at).subgradient)
        point = _resolved(problem, point)
        grad = trees.scale(1 / point.step_size, trees.sub(x, point.forward))
        grad, step_size = trees.where(
            status == int(Status.CONVERGED),
            (grad, point.step_size),
            (at.grad, cast(candidate.state.step_size)),
        )
        return Verdict(x, at.value, residual, status, grad, changes={"step_size": step_size})

    found = candidate.run_widened(body, [*operators, *traced.functions], returned)
    value, residual = (part.astype(seed.dtype) for part in (found.value, found.residual))
    x, grad = (coordinates.decode(part) for part in (found.params, found.grad))
    changes = {"step_size": found.changes["step_size"].astype(seed.dtype)}
    return Verdict(x, value, residual, found.status, grad, changes=changes)


def _jacobian(prox_times: Callable[..., PyTree], x: PyTree, step_size: Array) -> widening.Function:
    """Where JAX cannot derive P, the identity overstates the Newton step, and so stays a test."""
    try:
        product = widening.Function.of(prox_times, x, step_size, x)
        if not product.needs_transpose:
            return product
    except (TypeError, ValueError, NotImplementedError):  # As for a callback.
        pass
    return widening.Function.of(lambda v, step_size, u: u, x, step_size, x)


def _is_inconsistent(problem: _Problem, point: _Point) -> Array:
    """Any proximal operator has prox(x + γ s / 2, γ / 2) = x. One that misuses γ does not."""
    moved = trees.sub(point.forward, point.x)
    again = problem.prox(trees.add_scale(point.x, 0.5, moved), point.step_size / 2)
    rounding = problem.precision.quadratic_rtol * trees.max_norm(point.forward)
    allowed = MAX_INCONSISTENCY * trees.max_norm(moved) + rounding
    return trees.max_norm(trees.sub(again, point.x)) > allowed


def _resolved(problem: _Problem, point: _Point) -> _Point:
    """Returns a v for the same x at which P has the digits that derivatives need, if there is one.

    Its s cancels the part of the gradient that P hides, and v − x is at least √eps of x.
    """
    held = trees.sub(point.subgradient, problem.jacobian_times(point, point.subgradient))
    moved = trees.add_scale(trees.sub(point.forward, point.x), -point.step_size, held)
    wanted = problem.precision.eps**0.5 * trees.max_norm(point.x)
    factor = jnp.maximum(safe_divide(wanted, trees.max_norm(moved)), 1)
    forward, step_size = trees.add_scale(point.x, factor, moved), factor * point.step_size
    x = problem.prox(forward, step_size)
    stays = trees.max_norm(trees.sub(x, point.x)) <= MAX_INCONSISTENCY * wanted
    stays &= trees.all_true(lambda new, old: jnp.sign(new) == jnp.sign(old), x, point.x)
    stays &= step_size < huge(problem.precision.returned)
    return trees.where(stays, point._replace(forward=forward, step_size=step_size), point)


def _newton(
    problem: _Problem, point: _Point, shift: Array, budget: Array
) -> tuple[NewtonStep, PyTree]:
    """Returns the Newton step in v, and that step with the change of s that it predicts."""
    objective, x, step_size = problem.objective, point.x, point.step_size
    smooth = LocalModel(objective, x, point.at, typical_size(x, problem.start), problem.precision)
    hessian = smooth.hessian() if objective.coordinates.is_flat else None

    def hessian_times(u: PyTree) -> PyTree:
        return smooth.hessian_times(u) if hessian is None else matmul(hessian, u)

    def jacobian_times(u: PyTree) -> PyTree:
        return problem.jacobian_times(point, u)

    def product(u: PyTree) -> PyTree:
        move = jacobian_times(u)
        return jacobian_times(
            trees.add_scale(hessian_times(move), 1 / step_size, trees.sub(u, move))
        )

    products = product if hessian is None else jax.vmap(product)
    in_v = Objective(objective.coordinates, [None, lambda u, x: products(u)], trees.size(x))
    at = Evaluation(point.at.value, jacobian_times(point.subgradient))
    model = smooth._replace(objective=in_v, at=at)
    if hessian is None:
        newton = newton_step.matrix_free(model, budget, shift)
    else:
        newton = newton_step.dense(model, shift)
    move = jacobian_times(newton.step)
    predicted = trees.add_scale(point.subgradient, 1, hessian_times(move))
    step = trees.add_scale(move, -step_size, predicted)
    # What damping or CG left unsolved would be a gradient step of length γ, which may be too long.
    return newton, trees.add_scale(step, 1, trees.sub(move, jacobian_times(step)))


def _refine(problem: _Problem, x: PyTree, step_size: Array, is_due: Array, max_steps: Any) -> _Loop:
    precision, eps = problem.precision, problem.precision.eps
    max_steps = jnp.maximum(jnp.asarray(max_steps, jnp.int32), minimum.MIN_STEPS)
    per_step = minimum.PRODUCTS_PER_STEP
    max_products = per_step * jnp.minimum(max_steps, 2**30 // per_step)

    def body(state: _Loop) -> _Loop:
        old = state.point
        # Rounding puts an error of eps·x / γ in s, which must be worth little over a length of x.
        scale = max_gap(old.at.value, state.variation)
        least_step_size = safe_divide(eps * trees.dot(old.x, old.x), scale)
        longest = jnp.maximum(step_size, least_step_size / BACKTRACK**RESOLVED_TRIALS)

        def gradient_step(fraction: Array) -> _Point:
            size = fraction * longest
            return problem.point(trees.add_scale(old.x, -size, old.at.grad), size)

        # It would free what the last step has just brought to a kink, and the run would zigzag.
        here, fraction = branches.run_if(
            ~state.is_cut, lambda _: problem.search(old, gradient_step), (old, 0 * step_size)
        )
        newton, step = _newton(problem, here, state.damping, max_products - state.num_products)

        def energy(u: PyTree) -> Array:
            return trees.total(lambda h, u: h * u * u, newton.diagonal, u)

        # A parameter that tends to 0 has no relative error.
        size = energy(here.x) + eps * energy(problem.start)
        small_gap = max(GAP_RTOL, eps**FUNCTION_PRECISION) * jnp.abs(here.at.value)
        is_short = energy(newton.step) <= precision.quadratic_rtol**2 * size
        has_levelled = newton.decrement <= small_gap
        is_exact = newton.decrement <= precision.step_rtol**2 * size
        is_stationary = is_short & (has_levelled | is_exact) & newton.is_solved
        is_stationary &= state.damping == 0
        passes = is_stationary & ~newton.is_indefinite & problem.is_balanced(here)
        passes &= (fraction > 0) & (here.step_size >= least_step_size)

        downwards = newton.flat_directions[0]  # From a saddle.
        length = relative_length(downwards, typical_size(here.x, problem.start))
        sign = jnp.copysign(jnp.ones_like(length), trees.total(lambda d: d, downwards))
        downwards = trees.scale(safe_divide(sign, length), downwards)
        step = trees.where(is_stationary & newton.is_indefinite, downwards, step)
        new, length = problem.search(
            here,
            lambda t: problem.point(trees.add_scale(here.forward, t, step), here.step_size),
            NUM_BISECTIONS,
        )

        actual, noise = -problem.rise(here, new), problem.noise(here)
        is_cut = (length < 1) & (actual > noise)
        shift = jnp.where(
            is_cut, jnp.maximum(state.damping, damping.LEAST), damping.lowered(state.damping)
        )
        shift = jnp.where((actual > noise) | state.is_cut, shift, 0)
        decrease = actual - problem.rise(old, here)
        gain = state.gain + jnp.where(decrease > 2 * noise, decrease, 0)
        stall = state.stall.after(newton.decrement, gain, eps)
        num_passes = jnp.where(passes, state.num_passes + 1, 0)
        num_products = state.num_products + newton.num_products
        is_level = (trees.max_norm(here.at.grad) == 0) & (trees.max_norm(newton.diagonal) == 0)
        is_level &= trees.max_norm(problem.jacobian_times(here, probe_vector(here.x))) > 0
        is_spent = (stall.num_steps >= max_steps) | (num_products >= max_products)
        has_vanished = jnp.abs(new.at.value) < eps**2 * jnp.abs(first.at.value)
        status = first_status(
            (new.at.value < -huge(precision.returned), Status.UNBOUNDED),
            (is_level, Status.PLATEAU),
            (num_passes >= NUM_PASSES, Status.CONVERGED),
            ((stall.spent | is_spent) & (has_levelled | has_vanished) & ~is_short, Status.PLATEAU),
            (stall.spent, Status.STALLED),
            (is_spent, Status.MAX_STEPS),
        )
        variation = newton.variation + ROUNDINGS * eps * size
        return _Loop(
            new,
            newton.decrement,
            variation,
            gain,
            shift,
            is_cut,
            num_passes,
            stall,
            num_products,
            status,
        )

    # The rounded candidate may lie outside the set, and lower than any point within it.
    grad = problem.objective.evaluate(x).grad
    first = problem.point(trees.add_scale(x, -step_size, grad), step_size)
    zero, count = jnp.zeros_like(step_size), jnp.int32(0)
    status = jnp.where(is_due, jnp.int32(Status.RUNNING), jnp.int32(Status.STALLED))
    shift, stall = zero + damping.INITIAL, StallCounter.init(zero)
    start = _Loop(first, zero, zero + 1, zero, shift, jnp.array(False), count, stall, count, status)
    return interrupts.while_loop(lambda state: state.status == int(Status.RUNNING), body, start)
