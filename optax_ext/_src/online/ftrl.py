"""FTRL-Proximal."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import optax
from jax import Array

from optax_ext._src.core import checks
from optax_ext._src.core.kahan import KahanSum
from optax_ext._src.core.numerics import safe_divide, safe_sqrt, soft_threshold
from optax_ext._src.online import group_lasso
from optax_ext._src.rules.dense import dense
from optax_ext._src.rules.rule import Clock, Rule
from optax_ext._src.types import Scalar


class FtrlSlots(NamedTuple):
    linear: KahanSum  # z.
    grad_sq: Array  # n.
    # The rounding error of n. While n is 0 there is none, and this holds the starting weight:
    # four slots are one 16-byte load.
    spare: Array


class Ftrl(Rule):
    learning_rate: Scalar
    beta: Scalar
    l1: Scalar
    l2: Scalar
    warm_start: bool

    penalties = ("l1", "l2")
    _is_adaptive = True

    @property
    def _inverse_rate(self) -> Scalar:
        """1/α, which leaves the loop, and takes a division off each step's critical path."""
        return 1 / self.learning_rate

    def init(self, weight: Array) -> FtrlSlots:
        """Centres the first proximal term on `weight`. A warm start cancels the penalties too."""
        linear = -self.beta * self._inverse_rate * weight
        if self.warm_start:
            linear -= self.l2 * weight + self.l1 * jnp.sign(weight)
        return FtrlSlots(KahanSum.of(linear), jnp.zeros_like(weight), weight)

    def write(self, slots: FtrlSlots, weight: Array, grad: Array, clock: Clock) -> FtrlSlots:
        """Adds one gradient, and a proximal term centred on the weight that produced it."""
        return self._write_sum(slots, weight, grad, grad * grad, clock)

    def _write_sum(
        self, slots: FtrlSlots, weight: Array, grad: Array, squares: Array, clock: Clock
    ) -> FtrlSlots:
        error = jnp.where(slots.grad_sq == 0, 0, slots.spare)
        grad_sq, error = KahanSum(slots.grad_sq, error).add(squares)
        # 1/η_t − 1/η_{t−1}, written so that a small gradient is not lost to cancellation.
        roots = safe_sqrt(grad_sq) + safe_sqrt(slots.grad_sq)
        sigma = safe_divide(squares * self._inverse_rate, roots)
        linear = slots.linear.add(grad - sigma * weight)
        return FtrlSlots(linear, grad_sq, jnp.where(grad_sq == 0, slots.spare, error))

    def _curvature(self, slots: FtrlSlots) -> Array:
        return (self.beta + safe_sqrt(slots.grad_sq)) * self._inverse_rate + self.l2

    def read(self, slots: FtrlSlots, clock: Clock) -> Array:
        curvature = self._curvature(slots)
        weight = safe_divide(soft_threshold(-slots.linear.high, self.l1), curvature)
        at_start = slots.grad_sq == 0 if self.warm_start else curvature == 0
        return jnp.where(at_start, slots.spare, weight)

    def _slots_for(self, retuned: Self, slots: FtrlSlots, clock: Clock) -> FtrlSlots:
        """Centres the change in 1/η on the weight, as a step does, so that no weight jumps."""
        inverse_steps = [
            (rule.beta + safe_sqrt(slots.grad_sq)) * rule._inverse_rate for rule in (self, retuned)
        ]
        sigma = inverse_steps[1] - inverse_steps[0]
        return slots._replace(linear=slots.linear.add(-sigma * self.read(slots, clock)))

    def _warm_variant(self) -> Self:
        return self._with_settings({"warm_start": True})


class GroupFtrl(Ftrl):
    group_l1: Scalar

    _couples_rows = True

    def init(self, weight: Array) -> FtrlSlots:
        slots = super().init(weight)
        if not self.warm_start:
            return slots
        subgradient = self.group_l1 * safe_divide(weight, group_lasso.row_norms(weight))
        return slots._replace(linear=KahanSum.of(slots.linear.high - subgradient))

    def read(self, slots: FtrlSlots, clock: Clock) -> Array:
        linear = soft_threshold(-slots.linear.high, self.l1)
        weight = group_lasso.minimize_rows(linear, self._curvature(slots), self.group_l1)
        if not self.warm_start:
            return weight
        is_unseen = (slots.grad_sq == 0).all(range(1, weight.ndim), keepdims=True)
        return jnp.where(is_unseen, slots.spare, weight)


def ftrl(
    learning_rate: Scalar,
    *,
    beta: Scalar = 1.0,
    l1: Scalar = 0.0,
    l2: Scalar = 0.0,
    group_l1: Scalar | None = None,
    warm_start: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """FTRL-Proximal: a step size for each coordinate, and L1 on the whole stream's gradient.

    With `α = learning_rate` and `σ = (√(n + g²) − √n) / α`, a step is `z += g − σ w`, `n += g²`,
    `w = −soft(z, l1) / ((beta + √n) / α + l2)`. Put it last in a chain, and pass `params` to
    `update`.

    Args:
        learning_rate: α, a number. The method has its own decay, so a schedule is refused.
        beta: Damps a coordinate's first steps.
        l1: The penalty `l1·|w|` of the whole stream, not of one step as in the other L1 methods.
        l2: The penalty `l2·w²/2` of the whole stream. Keras's `Ftrl` doubles it.
        group_l1: The penalty `group_l1·‖w[i]‖` of the whole stream, on each row `i` of each array.
            It sets whole rows to zero, and needs `beta` above 0.
        warm_start: Takes the initial parameters as already trained under these penalties, so a
            zero gradient keeps them. Leave it off for a random start, where it would cancel L1.

    Example:
        >>> optimizer, params = ox.ftrl(1.0, l1=1.0), jnp.zeros(2)
        >>> updates, _ = optimizer.update(jnp.array([0.5, 3.0]), optimizer.init(params), params)
        >>> optax.apply_updates(params, updates).tolist()
        [0.0, -0.5]

    Reference:
        McMahan et al., Ad Click Prediction: a View from the Trenches, 2013.
    """
    settings = (
        checks.constant_rate("ftrl", learning_rate),
        (checks.nonnegative if group_l1 is None else checks.positive)("beta", beta),
        checks.nonnegative("l1", l1),
        checks.nonnegative("l2", l2),
        bool(warm_start),
    )
    if group_l1 is None:
        return dense("ftrl", Ftrl(*settings))
    return dense("ftrl", GroupFtrl(*settings, checks.nonnegative("group_l1", group_l1)))
