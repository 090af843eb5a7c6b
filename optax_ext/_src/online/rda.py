"""Regularised dual averaging."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from optax_ext._src.core import checks, trees
from optax_ext._src.core.kahan import KahanSum
from optax_ext._src.core.numerics import soft_threshold
from optax_ext._src.core.protocol import SolverSpec
from optax_ext._src.online import group_lasso
from optax_ext._src.rules.dense import dense
from optax_ext._src.rules.rule import Clock, Rule, elastic_net
from optax_ext._src.types import Scalar


class RdaSlots(NamedTuple):
    grad_sum: KahanSum  # Σ g.
    start: Array  # w₀, the centre of the quadratic term.


class Rda(Rule):
    """Its clock counts steps."""

    learning_rate: Scalar
    l1: Scalar
    l2: Scalar
    rho: Scalar

    penalties = ("l1", "l2", "rho")
    _fixed_settings: ClassVar[dict[str, str]] = {
        "learning_rate": "each weight is the rate times the mean of all past gradients, so a new "
        "rate would rescale everything that was learnt"
    }

    def init(self, weight: Array) -> RdaSlots:
        return RdaSlots(KahanSum.of(jnp.zeros_like(weight)), weight)

    def write(self, slots: RdaSlots, weight: Array, grad: Array, clock: Clock) -> RdaSlots:
        return RdaSlots(slots.grad_sum.add(grad), slots.start)

    def _known_penalty(self, weight: Array) -> tuple[Array, Array, Array]:
        return elastic_net(weight, self.l1, self.l2)

    def tick(self, clock: Clock) -> Array:
        return jnp.ones_like(clock.time)

    def read(self, slots: RdaSlots, clock: Clock) -> Array:
        steps = jnp.maximum(clock.time, 1)
        c = 1 / (self.learning_rate * jnp.sqrt(steps))
        dual_average = c * slots.start - slots.grad_sum.high / steps
        weight = self._shrink(dual_average, self.l1 + self.rho * c) / (self.l2 + c)
        return jnp.where(clock.time == 0, slots.start, weight)

    def _shrink(self, x: Array, l1: Scalar) -> Array:
        return soft_threshold(x, l1)


class GroupRda(Rda):
    group_l1: Scalar

    _couples_rows = True

    def _shrink(self, x: Array, l1: Scalar) -> Array:
        return group_lasso.shrink_rows(soft_threshold(x, l1), self.group_l1)

    def make_spec(self) -> SolverSpec:
        """Returns the spec for the penalised objective, whose minima a proximal step keeps."""

        def residual(weight: Array, grad: Array) -> Array:
            return weight - self._shrink(weight - grad, self.l1) / (1 + self.l2)

        def penalty(weight: Array) -> Array:
            groups = self.group_l1 * group_lasso.row_norms(weight).sum()
            return self._known_penalty(weight)[0].sum() + groups

        return SolverSpec(
            lambda params, grad, *args: jax.tree.map(residual, params, grad),
            lambda params, value, *args: value + trees.total(penalty, params).astype(value.dtype),
        )


def rda(
    learning_rate: Scalar,
    *,
    l1: Scalar = 0.0,
    l2: Scalar = 0.0,
    rho: Scalar = 0.0,
    group_l1: Scalar | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Regularised dual averaging: a weight is zero while its mean gradient is below `l1`.

    With `ḡ` the mean of all `t` gradients and `c = 1 / (learning_rate·√t)`, it sets
    `w = soft(c w₀ − ḡ, l1 + rho·c) / (l2 + c)`. Put it last in a chain, and pass `params` to
    `update`.

    Args:
        learning_rate: A number. The method has its own decay, so a schedule is refused.
        l1: The penalty `l1·|w|` of one step.
        l2: The penalty `l2·w²/2` of one step.
        rho: Extra L1 that fades as 1/√t, for sparsity early in the stream.
        group_l1: The penalty `group_l1·‖w[i]‖` of one step, on each row `i` of each array. It sets
            whole rows to zero.

    Example:
        >>> optimizer, params = ox.rda(1.0, l1=0.5), jnp.zeros(2)
        >>> updates, _ = optimizer.update(jnp.array([0.25, 2.0]), optimizer.init(params), params)
        >>> optax.apply_updates(params, updates).tolist()
        [0.0, -1.5]

    Reference:
        Xiao, Dual Averaging Methods for Regularized Stochastic Learning and Online Optimization,
        2010.
    """
    settings = (
        checks.constant_rate("rda", learning_rate),
        checks.nonnegative("l1", l1),
        checks.nonnegative("l2", l2),
        checks.nonnegative("rho", rho),
    )
    if group_l1 is None:
        return dense("rda", Rda(*settings))
    rule = GroupRda(*settings, checks.nonnegative("group_l1", group_l1))
    return dense("rda", rule, spec=rule.make_spec())
