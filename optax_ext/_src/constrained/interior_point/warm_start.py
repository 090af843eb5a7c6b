"""Starts from the solution of a nearby problem.

Its multipliers are kept. Slacks or multipliers of 0 would block any change of the active set, so
each pair is moved back to a central path, whose μ reflects how much the problem has changed.
"""

import jax.numpy as jnp
from jax import Array

from optax_ext._src.constrained.interior_point.barrier import Barrier, Iterate
from optax_ext._src.constrained.interior_point.step import BOUND_PUSH, MU_0
from optax_ext._src.constrained.kkt_conditions import Linearised, Scaling
from optax_ext._src.constrained.polish import recentred
from optax_ext._src.constrained.problem import Duals
from optax_ext._src.core.trees import ravel
from optax_ext._src.termination.tolerances import FUNCTION_PRECISION

# Our own: μ over the scaled error of the old solution. Of the powers of ten from this to 1, it took
# the fewest steps on trajectories and small programs whose data changed by 0.1% to 10%.
MU_PER_ERROR = 1e-3


def start(barrier: Barrier, at: Linearised, old: Duals, scaling: Scaling) -> tuple[Iterate, Array]:
    """Returns the scaled iterate and μ. `at` is the new problem at the old solution."""
    (lower, upper), is_ineq, bounded = barrier.box, barrier.is_ineq, barrier.bounded
    x, c = barrier.box.clip(ravel(at.params)), at.c / scaling.rows
    sizes = jnp.where(barrier.free, jnp.minimum(jnp.abs(x) + 1, upper - lower), 1)
    y = old.constraints * scaling.rows / scaling.value
    z = jnp.where(bounded, jnp.stack([ravel(old.lower), ravel(old.upper)]) / scaling.value, 0)
    grad = ravel(at.lagrangian_grad(old.constraints)) / scaling.value - z[0] + z[1]
    gaps = barrier.bound_slacks(x)
    errors = (
        jnp.where(barrier.free, jnp.abs(grad) * sizes, 0),
        jnp.where(is_ineq, jnp.maximum(c, jnp.minimum(-c, y)), jnp.abs(c)),
        jnp.minimum(gaps, z),
    )
    error = jnp.stack([part.max() for part in errors]).max()
    mu = jnp.clip(MU_PER_ERROR * error, barrier.eps**FUNCTION_PRECISION, MU_0)

    pushes = jnp.minimum(recentred(gaps / sizes[None], z * sizes[None], mu)[0], BOUND_PUSH)
    below, above = jnp.where(bounded, pushes * sizes[None], 0)
    x = jnp.clip(x, lower + below, upper - above)
    z = jnp.where(bounded, jnp.maximum(z, mu / barrier.bound_slacks(x)), 0)
    slacks, lifted = recentred(-c, y, mu)
    return Iterate(x, jnp.where(is_ineq, slacks, 0), jnp.where(is_ineq, lifted, y), z), mu
