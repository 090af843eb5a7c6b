"""AdaGrad."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from optax_ext._src.core import checks
from optax_ext._src.core.kahan import KahanSum
from optax_ext._src.core.leafwise import accumulators, map_leaves
from optax_ext._src.core.numerics import abs_sq, safe_rsqrt
from optax_ext._src.first_order.sgd import with_learning_rate
from optax_ext._src.rules.rule import UNCOMPENSATED, Clock, Rule, with_rule
from optax_ext._src.types import PyTree, Scalar, ScalarOrSchedule


class AdagradState(NamedTuple):
    sum_of_squares: PyTree  # n.


def _check_settings(initial_accumulator_value: Scalar, eps: Scalar) -> tuple[Scalar, Scalar]:
    initial = checks.nonnegative("initial_accumulator_value", initial_accumulator_value)
    return initial, checks.epsilon("eps", eps)


def scale_by_adagrad(
    initial_accumulator_value: Scalar = 0.1, eps: Scalar = 1e-7
) -> optax.GradientTransformationExtraArgs:
    """The direction `g / √(n + eps)`, where `n += g²`. See `adagrad`."""
    initial, eps = _check_settings(initial_accumulator_value, eps)

    def formula(grad: Array, sum_of_squares: Array, *, eps: Scalar) -> tuple[Array, Array]:
        sum_of_squares = sum_of_squares + abs_sq(grad)
        return grad * safe_rsqrt(sum_of_squares, eps), sum_of_squares

    def init(params: PyTree) -> AdagradState:
        checks.parameters("adagrad", params, allow_complex=True)
        return AdagradState(accumulators(params, initial, real=True))

    def update(
        updates: PyTree, state: AdagradState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, AdagradState]:
        updates, sum_of_squares = map_leaves(formula, updates, params, *state, eps=eps)
        return updates, AdagradState(sum_of_squares)

    return optax.GradientTransformationExtraArgs(init, update)


class AdagradSlots(NamedTuple):
    weight: KahanSum
    sum_of_squares: KahanSum


class Adagrad(Rule):
    learning_rate: ScalarOrSchedule
    initial_accumulator_value: Scalar
    eps: Scalar

    _is_adaptive = True
    _fixed_settings: ClassVar[dict[str, str]] = {
        "initial_accumulator_value": "it is already part of every sum of squared gradients"
    }

    def init(self, weight: Array) -> AdagradSlots:
        initial = jnp.zeros_like(weight) + self.initial_accumulator_value
        return AdagradSlots(KahanSum.of(weight), KahanSum.of(initial))

    def write(self, slots: AdagradSlots, weight: Array, grad: Array, clock: Clock) -> AdagradSlots:
        return self._write_sum(slots, weight, grad, grad * grad, clock)

    def _write_sum(
        self, slots: AdagradSlots, weight: Array, grad: Array, squares: Array, clock: Clock
    ) -> AdagradSlots:
        sum_of_squares = slots.sum_of_squares.add(squares)
        direction = grad * safe_rsqrt(sum_of_squares.high, self.eps)
        step = -clock.step_size(self.learning_rate) * direction
        return AdagradSlots(slots.weight.add(step), sum_of_squares)

    def read(self, slots: AdagradSlots, clock: Clock) -> Array:
        return slots.weight.high

    def _kept_in_table(self) -> AdagradSlots:
        return AdagradSlots(UNCOMPENSATED, UNCOMPENSATED)


def adagrad(
    learning_rate: ScalarOrSchedule, initial_accumulator_value: Scalar = 0.1, eps: Scalar = 1e-7
) -> optax.GradientTransformationExtraArgs:
    """AdaGrad: `n += g²`, `Δ = −η g / √(n + eps)`. `linear_learner` takes it too.

    Args:
        learning_rate: η, a number or a schedule.
        initial_accumulator_value: Where `n` starts.
        eps: Added under the root.

    Example:
        >>> optimizer = ox.adagrad(1.0, initial_accumulator_value=9.0, eps=0.0)
        >>> updates, _ = optimizer.update(jnp.array(4.0), optimizer.init(0.0))
        >>> round(float(updates), 6)
        -0.8

    Reference:
        Duchi, Hazan and Singer, Adaptive Subgradient Methods for Online Learning and Stochastic
        Optimization, 2011.
    """
    rule = Adagrad(checks.rate(learning_rate), *_check_settings(initial_accumulator_value, eps))
    direction = scale_by_adagrad(initial_accumulator_value, eps)
    return with_rule(rule, with_learning_rate(learning_rate, direction))
