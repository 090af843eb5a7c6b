"""One iteration of Algorithm A of Wächter and Biegler (2006)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.compat.xla_cpu import materialize
from optax_ext._src.constrained import restoration, sparsity
from optax_ext._src.constrained.interior_point import filter_linesearch, kkt_system
from optax_ext._src.constrained.interior_point.barrier import Barrier, Derivatives, Iterate
from optax_ext._src.constrained.interior_point.filter_linesearch import Filter
from optax_ext._src.constrained.kkt_conditions import MIN_RELATIVE_SIZE, Scaling, typical_size
from optax_ext._src.core import trees
from optax_ext._src.core.hashing import probe_vector
from optax_ext._src.core.protocol import first_status
from optax_ext._src.core.status import Status
from optax_ext._src.linalg import matrices, saddle_point
from optax_ext._src.linalg.matrices import Matrix, absolute, matvec, rmatvec
from optax_ext._src.linalg.products import matmul
from optax_ext._src.tracing import rare

MU_0 = 0.1  # The first barrier parameter, section 2.5.
KAPPA_EPSILON = 10  # A barrier problem is solved once E_μ ≤ κ_ε μ, step A-3.
KAPPA_MU_INVERSE = 5  # 1 / κ_μ, the linear decrease of μ in (7).
S_MAX = 100  # A mean multiplier above this scales E_μ down, through s_d in (5).
BOUND_PUSH = 1e-2  # κ₁ and κ₂, section 3.6.
THETA_MAX_FACTOR = 1e4  # θ_max is this times max(1, θ(x₀)), section 2.5.

# The rest are our own.
MAX_MU_UPDATES = 2  # In each iteration. Departure: the paper repeats A-3 only at k = 0.
MIN_MU_EXPONENT = 0.4  # Departure: the smallest float to this power replaces ε_tol / 10 in (7).
GUESSED_DELTA_W = 1e-2  # Departure: IC-1 tries this, not 0, while the multipliers are a guess.
# Rounding errors, in eps times the size of the terms.
VALUE_ROUNDINGS = 4
GRADIENT_ROUNDINGS = 10
NULL_STEP_ROUNDINGS = 100
SHORT_ALPHA = 1e-2  # A step size below this is short.
MAX_DUAL = 1e10  # Beyond it, the multipliers and δ_w drive each other up.
MAX_SHORT_STEPS = 8  # So many in a row start the restoration phase, if the point is infeasible.
SHORT_STEPS_BEFORE_FAILURE = 3  # After so many in a row, a failed line search ends the run.
FEASIBILITY_EXPONENT = 0.6  # A relative violation above eps to this power is infeasible.
RESTORED_PUSH_DIVISOR = 100  # The push after restoration is at most the old θ over this.
RESTORED_THETA_FACTOR = 0.9  # θ_max after restoration, as a fraction of the old θ.
MAX_ROWS_PER_COLUMN = 4  # A taller Jacobian is computed by columns.
MAX_SADDLE_ESCAPES = 3  # After them, a first-order point is accepted.
SADDLE_STEP_RTOL = 1e-3  # A shorter step that needed inertia correction suggests a saddle.
NUM_INVERSE_ITERATIONS = 12
NEGATIVE_CURVATURE_RATIO = 0.98  # Curvature below this times δ_w is negative without δ_w.
ESCAPE_STEP = 0.05  # Relative to the parameters' sizes.
ESCAPE_TAU = 0.5  # Its fraction to the boundary.


class BarrierState(NamedTuple):
    """What an iteration carries besides x, for the scaled problem. The field names are stored."""

    units: Scaling
    slacks: Array
    duals: Array
    bound_duals: Array
    mu: Array
    shift: Array  # δ_w^last: the last inertia correction that was not 0.
    filter: Filter
    guessed: (
        Array  # Whether the multipliers are a guess, as after. W then means little.
    )
    short_steps: Array  # In a row.
    escapes: Array  # From saddle points.

    @classmethod
    def init(cls, x: Array, num_constraints: int) -> "BarrierState":
        zeros = functools.partial(jnp.zeros, dtype=x.dtype)
        return cls(
            Scaling(zeros(()) + 1, zeros(num_constraints) + 1),
            slacks=zeros(num_constraints),
            duals=zeros(num_constraints),
            bound_duals=zeros((2, len(x))),
            mu=zeros(()),
            shift=zeros(()),
            filter=Filter.empty(zeros(())),
            guessed=jnp.array(True),
            short_steps=jnp.zeros((), jnp.int32),
            escapes=jnp.zeros((), jnp.int32),
        )

    def with_iterate(self, point: Iterate) -> "BarrierState":
        return self._replace(slacks=point.slacks, duals=point.duals, bound_duals=point.bound_duals)

    def unscaled_duals(self) -> tuple[Array, Array]:
        return self.duals * self.units.value / self.units.rows, self.bound_duals * self.units.value


class StepResult(NamedTuple):
    x: Array
    state: BarrierState
    failure: Array  # A `Status`, which is `RUNNING` if nothing failed.
    may_converge: Array  # False where the step left a saddle or restored feasibility.
    abs_jacobian: Matrix  # Both are unscaled, and from before the step.
    abs_hessian: Matrix


def start(point: Iterate, mu: Array, c: Array, scaling: Scaling) -> BarrierState:
    """Returns the state of step A-1. `c` is unscaled."""
    theta_max = THETA_MAX_FACTOR * jnp.maximum(jnp.abs(c / scaling.rows + point.slacks).sum(), 1)
    state = BarrierState.init(point.x, len(c)).with_iterate(point)
    return state._replace(units=scaling, mu=mu, filter=Filter.empty(theta_max))


def step(unscaled: Barrier, x: Array, state: BarrierState, diverged: Array) -> StepResult:
    """Returns the point and the state after steps A-3 to A-9."""
    scaling = state.units
    eps = unscaled.eps

    def evaluate(x: Array) -> tuple[Array, Array]:
        f, c = unscaled.evaluate(x)
        return f / scaling.value, c / scaling.rows

    barrier = dataclasses.replace(unscaled, evaluate=evaluate)
    current = Iterate(x, state.slacks, state.duals, state.bound_duals)
    at = _derivatives(barrier, x, current.duals)

    # decrease μ and reset the filter, if the barrier problem is solved.
    error = _optimality_error(barrier, current, at)
    mu = _update_mu(state, error)
    empty_filter = Filter.empty(state.filter.ceiling)
    filter = trees.where(mu < state.mu, empty_filter, state.filter)

    # the search direction.
    sizes = jnp.abs(x) + 1
    delta_w_start = jnp.where(state.guessed, GUESSED_DELTA_W, jnp.zeros_like(mu))
    blocks = barrier.kkt_blocks(current, at)
    shifts = state.shift, delta_w_start
    system: kkt_system.KKTSystem
    if barrier.structure is None:
        system = kkt_system.correct_inertia(*blocks, barrier.is_ineq, sizes, *shifts)
    else:
        sparse = saddle_point.System(barrier.structure.layout, *blocks)
        system = kkt_system.correct_sparse_inertia(sparse, sizes, *shifts)
    is_corrected = system.delta_w > delta_w_start

    # the line search.
    found = filter_linesearch.search(barrier, filter, current, at, system, mu)
    if barrier.structure is not None:
        # Without multipliers the constraints have no curvature, so a step can be far too long, and
        # a large problem seldom finds its way back. Then this step estimates them, as in 3.6.
        only_duals = state.guessed & found.is_less_feasible
        estimate = current._replace(
            duals=jnp.where(barrier.is_ineq, current.duals, found.full_duals)
        )
        stays = found._replace(iterate=estimate, filter=filter, alpha=jnp.ones_like(mu))
        found = trees.where(only_duals, stays, found)
        is_corrected &= ~only_duals
    new_x = found.iterate.x
    # Where the linearised constraints are inconsistent, even a full step can have no length.
    typical_x = jnp.abs(x) + typical_size(x, MIN_RELATIVE_SIZE)
    is_null = jnp.all(jnp.abs(new_x - x) <= NULL_STEP_ROUNDINGS * eps * typical_x)
    short_steps = jnp.where((found.alpha < SHORT_ALPHA) | is_null, state.short_steps + 1, 0)
    state = state.with_iterate(found.iterate)._replace(
        mu=mu,
        shift=jnp.where(is_corrected, system.delta_w, state.shift),
        filter=found.filter,
        guessed=jnp.array(False),
        short_steps=short_steps,
    )

    # Departure: the paper accepts any first-order point. We try to leave a saddle.
    is_still = jnp.all(jnp.abs(new_x - x) <= SADDLE_STEP_RTOL * sizes)
    maybe_saddle = is_still & is_corrected & (state.escapes < MAX_SADDLE_ESCAPES)
    escape = functools.partial(_escape_saddle, barrier, system, found.iterate, sizes)
    new_x, escaped = rare.run_if(maybe_saddle, lambda _: escape(), (new_x, jnp.array(False)))
    state = state._replace(
        filter=trees.where(escaped, empty_filter, state.filter),
        escapes=state.escapes + escaped.astype(jnp.int32),
    )

    # Departure: short steps and divergence start it too, and only at an infeasible point.
    excess = jnp.where(barrier.is_ineq, at.c, jnp.abs(at.c))
    constraint_scale = (
        matvec(absolute(at.jacobian), typical_x) + MIN_RELATIVE_SIZE * typical_x.min()
    )
    infeasible = jnp.any(excess > eps**FEASIBILITY_EXPONENT * constraint_scale)
    failed = (found.alpha == 0) & ~escaped
    if barrier.structure is not None:  # A sparse factor keeps rows that are all but dependent.
        diverged |= jnp.abs(state.duals).max() > MAX_DUAL
    needs_restoration = infeasible & (failed | diverged | (short_steps >= MAX_SHORT_STEPS))
    # Departure: a failure empties the filter, which may be all that blocks a feasible point.
    state = state._replace(filter=trees.where(failed, empty_filter, state.filter))
    gives_up = failed & (short_steps >= SHORT_STEPS_BEFORE_FAILURE)
    failure = first_status((gives_up, Status.LINESEARCH_FAILED))
    new_x, state, failure = rare.run_if(
        needs_restoration,
        lambda operands: _restore_feasibility(barrier, *operands[:2]),
        (new_x, state, failure),
    )
    return StepResult(
        new_x,
        state,
        first_status((at.is_misfit, Status.INVALID_INPUT), (True, failure)),
        may_converge=~escaped & ~(needs_restoration & (failure == int(Status.RUNNING))),
        abs_jacobian=matrices.scaled(absolute(at.jacobian), scaling.rows, jnp.ones_like(x)),
        abs_hessian=matrices.mapped(lambda entries: jnp.abs(entries) * scaling.value, at.hessian),
    )


def _derivatives(barrier: Barrier, x: Array, duals: Array) -> Derivatives:
    (f, c), pullback = jax.vjp(barrier.evaluate, x)
    # A fixed parameter may sit where the derivatives do not exist.
    grad = jnp.where(barrier.free, pullback((jnp.ones_like(f), jnp.zeros_like(c)))[0], 0)
    is_misfit: Any = False
    if barrier.structure is None:
        hessian, jacobian = _dense_matrices(barrier, x, duals)
    else:
        products = sparsity.kkt_products(barrier.evaluate)
        *_, hessian, jacobian, is_misfit = barrier.structure.expand(
            products, x, duals, barrier.free
        )
    f, c, grad, hessian, jacobian = materialize((f, c, grad, hessian, jacobian))
    f_noise = VALUE_ROUNDINGS * barrier.eps * matmul(jnp.abs(grad), jnp.abs(x))
    c_noise = VALUE_ROUNDINGS * barrier.eps * matvec(absolute(jacobian), jnp.abs(x))
    return Derivatives(f, c, grad, jacobian, hessian, f_noise, c_noise, is_misfit)


def _dense_matrices(barrier: Barrier, x: Array, duals: Array) -> tuple[Matrix, Matrix]:
    def lagrangian_grad(x: Array) -> Array:
        (f, _), pullback = jax.vjp(barrier.evaluate, x)
        return pullback((jnp.ones_like(f), duals))[0]

    c, jacobian_transpose = jax.vjp(lambda x: barrier.evaluate(x)[1], x)
    if len(c) <= MAX_ROWS_PER_COLUMN * len(x):
        (jacobian,) = jax.vmap(jacobian_transpose)(jnp.eye(len(c), dtype=x.dtype))
    else:  # By columns. Forward mode itself would refuse a function with only a `custom_vjp`.
        jacobian = jax.jacrev(lambda y: jacobian_transpose(y)[0])(c).T
    free = barrier.free
    hessian = matrices.masked(jax.jacfwd(lagrangian_grad)(x), free, free)
    return (hessian + hessian.T) / 2, matrices.masked(jacobian, None, free)


def _optimality_error(
    barrier: Barrier, point: Iterate, at: Derivatives
) -> Callable[[Array], Array]:
    """Returns E_μ of (5) as a function of μ.

    Departures: rounding error and the damping of section 3.7 are left out, products below μ do not
    count, and s_d, from the multipliers of the constraints alone, also serves as s_c.
    """
    z_lower, z_upper = point.bound_duals
    dual_residual = at.grad + rmatvec(at.jacobian, point.duals) - z_lower + z_upper
    terms = jnp.abs(at.grad) + rmatvec(absolute(at.jacobian), jnp.abs(point.duals))
    terms += matvec(absolute(at.hessian), jnp.abs(point.x))
    products, exists = barrier.complementarity(point)
    s_d = jnp.maximum(jnp.abs(point.duals).mean() / S_MAX, 1)
    stationarity = jnp.max(jnp.abs(dual_residual) - GRADIENT_ROUNDINGS * barrier.eps * terms) / s_d
    feasibility = jnp.max(jnp.abs(at.c + point.slacks) - at.c_noise)
    max_product = jnp.where(exists, products, 0).max()
    return lambda mu: jnp.maximum(jnp.maximum(stationarity, feasibility), (max_product - mu) / s_d)


def _update_mu(state: BarrierState, error: Callable[[Array], Array]) -> Array:
    """Returns the next barrier parameter, by (7) with θ_μ = 1.5. Departure: `guessed` keeps μ."""
    mu = state.mu
    min_mu = jnp.finfo(mu.dtype).tiny ** MIN_MU_EXPONENT
    for _ in range(MAX_MU_UPDATES):
        decreased = jnp.maximum(jnp.minimum(mu / KAPPA_MU_INVERSE, mu * jnp.sqrt(mu)), min_mu)
        mu = jnp.where((error(mu) <= KAPPA_EPSILON * mu) & ~state.guessed, decreased, mu)
    return mu


def _escape_saddle(
    barrier: Barrier, system: kkt_system.KKTSystem, point: Iterate, sizes: Array
) -> tuple[Array, Array]:
    """Returns x after a short step along negative curvature, and whether there is any."""

    def inverse_iteration(_: int, direction: Array) -> Array:
        dx = system.solve(direction / sizes**2, jnp.zeros_like(point.duals))[0]
        return dx / jnp.max(jnp.abs(dx) / sizes)

    guess = jnp.where(barrier.free, sizes * probe_vector(sizes), 0)
    direction = lax.fori_loop(0, NUM_INVERSE_ITERATIONS, inverse_iteration, guess)
    # The Rayleigh quotient of W + Σ + δ_w M against M, from one more iteration.
    rhs = direction / sizes**2
    curvature = matmul(rhs, direction) / matmul(rhs, system.solve(rhs, 0 * point.duals)[0])
    is_negative = (curvature > 0) & (curvature < NEGATIVE_CURVATURE_RATIO * system.delta_w)
    move = trees.zeros_like(point)._replace(x=ESCAPE_STEP * direction)
    alpha, _ = barrier.fraction_to_boundary(point, move, jnp.asarray(ESCAPE_TAU, sizes.dtype))
    x = point.x + alpha * move.x
    f, c = barrier.evaluate(x)
    is_negative &= jnp.isfinite(f + c.sum())
    return jnp.where(is_negative, x, point.x), is_negative


def _restore_feasibility(
    barrier: Barrier, x: Array, state: BarrierState
) -> tuple[Array, BarrierState, Array]:
    """Returns a less infeasible point, a restarted state and a `Status`.

    Departures: it minimises the squared violation, not the ℓ₁ problem of section 3.3. Then it
    restarts as in A-1, may raise μ, and lowers θ_max where the paper augments the filter.
    """

    def excess(x: Array) -> Array:
        c = barrier.evaluate(x)[1]
        return jnp.where(barrier.is_ineq, jnp.maximum(c, 0), c)

    old_theta = jnp.abs(excess(x)).sum()
    x, status = restoration.minimize_violation(
        excess, barrier.box, x, barrier.eps, barrier.structure
    )
    push = jnp.minimum(old_theta / RESTORED_PUSH_DIVISOR, BOUND_PUSH)
    x = jnp.where(status == int(Status.RUNNING), barrier.push_to_interior(x, push), x)
    c = barrier.evaluate(x)[1]
    mu = jnp.maximum(state.mu, push)
    point = barrier.initial_iterate(x, c, mu, push)
    # The lower θ_max keeps the run from returning to where it failed.
    theta_max = jnp.maximum(RESTORED_THETA_FACTOR * old_theta, 2 * jnp.abs(c + point.slacks).sum())
    fresh = BarrierState.init(x, len(c))._replace(units=state.units, escapes=state.escapes)
    return x, fresh.with_iterate(point)._replace(mu=mu, filter=Filter.empty(theta_max)), status
