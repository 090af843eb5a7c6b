"""What truncation and FOBOS share: a gradient step, then a lazy proximal step."""

import abc
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from optax_ext._src.core.kahan import KahanSum
from optax_ext._src.core.numerics import within
from optax_ext._src.rules.rule import UNCOMPENSATED, Clock, Kept, Rule
from optax_ext._src.types import ScalarOrSchedule


class ShrinkingSlots(NamedTuple):
    # v = w − η g. Compensated, since one step's shrinkage can be below its last bit.
    weight: KahanSum
    stamp: KahanSum  # The clock when v was written. The shrinkage since then is pending.


class ShrinkingRule(Rule):
    learning_rate: ScalarOrSchedule

    _has_memory = False

    @abc.abstractmethod
    def shrink(self, weight: KahanSum, elapsed: Array) -> KahanSum:
        """Applies the shrinkage of `elapsed` time. Two calls must equal one with the total."""

    def init(self, weight: Array) -> ShrinkingSlots:
        return ShrinkingSlots(KahanSum.of(weight), KahanSum.of(jnp.zeros_like(weight)))

    def write(
        self, slots: ShrinkingSlots, weight: Array, grad: Array, clock: Clock
    ) -> ShrinkingSlots:
        stepped = self._catch_up(slots, clock).add(-clock.step_size(self.learning_rate) * grad)
        stamp = KahanSum(*(jnp.zeros_like(weight) + part for part in clock.elapsed))
        return ShrinkingSlots(stepped, stamp)

    def read(self, slots: ShrinkingSlots, clock: Clock) -> Array:
        return self._catch_up(slots, clock).high

    def _slots_for(self, retuned: Self, slots: ShrinkingSlots, clock: Clock) -> ShrinkingSlots:
        """Applies the pending shrinkage, which is owed under the old penalties."""
        return self.write(slots, slots.weight.high, jnp.zeros_like(slots.weight.high), clock)

    def _kept_in_table(self) -> ShrinkingSlots:
        return ShrinkingSlots(UNCOMPENSATED, KahanSum._make([Kept.PER_ROW, Kept.PER_ROW]))

    def _catch_up(self, slots: ShrinkingSlots, clock: Clock) -> KahanSum:
        return self.shrink(slots.weight, clock.elapsed.since(slots.stamp))


def soft_threshold_sum(weight: KahanSum, amount: Array) -> KahanSum:
    """Returns sign(w)·max(|w| − amount, 0)."""
    return weight.add(-jnp.sign(weight.high) * amount).reset_where(within(weight.high, amount), 0)
