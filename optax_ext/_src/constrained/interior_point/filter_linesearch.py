"""The filter line search of Wächter and Biegler (2006), sections 2.3 and 2.4.

A step must decrease the constraint violation θ or the barrier function φ, compared with the current
point and with each entry of the filter.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optax_ext._src.compat.xla_cpu import materialize
from optax_ext._src.constrained.interior_point.barrier import Barrier, Derivatives, Iterate
from optax_ext._src.constrained.interior_point.kkt_system import KKTSystem
from optax_ext._src.core import trees

TAU_MIN = 0.99  # Fraction to the boundary, (8).
GAMMA_THETA = 1e-5  # Sufficient decrease of θ, (18a).
GAMMA_PHI = 1e-5  # Sufficient decrease of φ, (18b).
ETA_PHI = 1e-5  # Armijo condition, (20). Departure: the paper has 1e-4.
THETA_MIN = 1e-4  # θ_min of case I. Departure: the paper multiplies it by max(1, θ(x₀)).
PHI_ROUNDINGS = 10  # Comparisons of φ are relaxed by this many eps |φ|, section 3.10.
MAX_TRIALS = 30  # Departure: it replaces α_min of (23).
FILTER_CAPACITY = 16  # Departure: shapes are static, so the oldest entry is dropped.
MAX_RELATIVE_STEP = 1e3  # Our own: no parameter moves by more than this times |x| + 1.


class Filter(NamedTuple):
    entries: Array  # A row of θ and a row of φ, newest first.
    ceiling: Array  # θ_max of (21). It is kept when μ changes.

    @classmethod
    def empty(cls, theta_max: Array) -> "Filter":
        return cls(jnp.full((2, FILTER_CAPACITY), jnp.inf, theta_max.dtype), theta_max)

    def accepts(self, theta: Array, phi: Array) -> Array:
        is_undominated = jnp.all((theta < self.entries[0]) | (phi < self.entries[1]))
        return (theta <= self.ceiling) & is_undominated

    def augment(self, theta: Array, phi: Array) -> "Filter":
        """Returns the filter with this point and its margins added, (22)."""
        entry = jnp.stack([(1 - GAMMA_THETA) * theta, phi - GAMMA_PHI * theta])[:, None]
        return self._replace(entries=jnp.concatenate([entry, self.entries[:, :-1]], axis=1))


class LinesearchResult(NamedTuple):
    iterate: Iterate
    filter: Filter
    alpha: Array  # The step size, or 0 if no trial was accepted. Before any correction.
    is_less_feasible: Array
    full_duals: Array  # After a full Newton step.


class _Trial(NamedTuple):
    num_trials: Array
    alpha: Array  # Along the uncorrected Newton step.
    needs_correction: Array  # Whether the next trial is the second-order correction.
    primal_residual: Array  # c + s at `iterate`.
    iterate: Iterate
    accepted: Array
    is_armijo_step: Array  # Whether (19) and (20) both hold.


def search(
    barrier: Barrier, filter: Filter, current: Iterate, at: Derivatives, kkt: KKTSystem, mu: Array
) -> LinesearchResult:
    """Returns the next iterate and filter, by steps A-5 to A-7."""

    def violation(primal_residual: Array) -> Array:
        # Departure: θ leaves out rounding error, which no step can remove.
        return jnp.maximum(jnp.abs(primal_residual) - at.c_noise, 0).sum()

    primal_residual = at.c + current.slacks
    # (8). Departure: τ stays √eps below 1, so that rounding leaves the slacks positive.
    tau = jnp.clip(1 - mu, TAU_MIN, 1 - barrier.eps**0.5)
    theta = violation(primal_residual)
    phi = barrier.phi(current.x, current.slacks, at.f, mu)
    phi_noise = at.f_noise + PHI_ROUNDINGS * barrier.eps * jnp.abs(phi)

    def direction_and_step_sizes(primal_residual: Array) -> tuple[Iterate, Array, Array]:
        direction = barrier.newton_step(kkt, current, at.grad, mu, primal_residual)
        alpha_max, alpha_z = barrier.fraction_to_boundary(current, direction, tau)
        overshoot = jnp.max(jnp.abs(direction.x) / (jnp.abs(current.x) + 1)) / MAX_RELATIVE_STEP
        return direction, alpha_max / jnp.maximum(alpha_max * overshoot, 1), alpha_z

    newton_direction, alpha_max, newton_alpha_z = direction_and_step_sizes(primal_residual)
    dphi = barrier.directional_derivative(current, newton_direction, at.grad, mu)

    def second_order_correction(trial: _Trial) -> tuple[Iterate, Array, Array]:
        """Returns the corrected direction and its step sizes, for the c_soc of (27)."""
        return direction_and_step_sizes(alpha_max * primal_residual + trial.primal_residual)

    def switching_condition(alpha: Array) -> Array:
        """Returns whether (19) holds, with δ = 1.

        Departure: s_φ = 2 and s_θ = 1 in place of 2.3 and 1.1, and it always holds where θ = 0.
        """
        return ((dphi < 0) & (alpha * jnp.square(dphi) > theta)) | (theta == 0)

    def body(last: _Trial) -> _Trial:
        # the trial point.
        direction, alpha, alpha_z = lax.cond(
            last.needs_correction,
            lambda: second_order_correction(last),
            lambda: (newton_direction, last.alpha, newton_alpha_z),
        )
        x = barrier.box.clip(current.x + alpha * direction.x)
        f, c = materialize(barrier.evaluate(x))
        slacks = current.slacks + alpha * direction.slacks
        # Departure: a slack is reset to −c, and adds nothing to θ, unless that would halve it.
        slacks = jnp.where(barrier.is_ineq & (-c > slacks / 2), -c, slacks)
        # (14). The multiplier of an inequality is the z of its slack, so it moves by α_z.
        # Departure: after a correction, the multipliers follow the corrected direction too.
        duals = current.duals + jnp.where(barrier.is_ineq, alpha_z, alpha) * direction.duals
        iterate = Iterate(x, slacks, duals, current.bound_duals + alpha_z * direction.bound_duals)
        new_theta = violation(c + slacks)
        new_phi = barrier.phi(x, slacks, f, mu)

        # the filter.
        finite = jnp.isfinite(new_phi + c.sum())
        passes_filter = finite & filter.accepts(new_theta, new_phi - phi_noise)
        # the Armijo condition (20) in case I, and (18) in case II.
        switches = switching_condition(last.alpha)
        armijo = new_phi <= phi + ETA_PHI * last.alpha * dphi + phi_noise
        theta_decreased = new_theta <= (1 - GAMMA_THETA) * theta
        sufficient_decrease = theta_decreased | (new_phi <= phi - GAMMA_PHI * theta)
        is_case_one = switches & (theta <= THETA_MIN)
        accepted = jnp.where(is_case_one, armijo, sufficient_decrease) & passes_filter

        # against the Maratos effect. Departures: p_max is 1, not 4, and θ = 0 needs none.
        needs_correction = (last.num_trials == 0) & finite & (new_theta >= theta) & (new_theta > 0)
        return _Trial(
            num_trials=last.num_trials + 1,
            alpha=jnp.where(accepted | needs_correction, last.alpha, last.alpha / 2),
            needs_correction=needs_correction,
            primal_residual=c + slacks,
            iterate=iterate,
            accepted=accepted,
            is_armijo_step=switches & armijo,
        )

    def cond(trial: _Trial) -> Array:
        return ~trial.accepted & (trial.num_trials < MAX_TRIALS)

    false = jnp.array(False)
    first = _Trial(jnp.int32(0), alpha_max, false, primal_residual, current, false, false)
    end = lax.while_loop(cond, body, first)
    return LinesearchResult(
        trees.where(end.accepted, barrier.safeguard_duals(end.iterate, mu), current),
        # Departure: a point with θ = 0 never enters the filter.
        trees.where(end.is_armijo_step | (theta == 0), filter, filter.augment(theta, phi)),
        jnp.where(end.accepted, end.alpha, 0),
        violation(end.primal_residual) > theta,
        current.duals + newton_direction.duals,
    )
