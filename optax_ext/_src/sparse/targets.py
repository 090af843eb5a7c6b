"""Labels in standard units, and margins back in the user's."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

from optax_ext._src.sparse.moments import Moments, divided, namespace


class Units(NamedTuple):
    """The user's margin is `base margin + shift + scale × the margin of the weights`."""

    shift: Any
    scale: Any


@dataclasses.dataclass(frozen=True)
class Target(abc.ABC):
    intercept: bool  # Without one there is no shift, since that would be one.
    num_moments: ClassVar[int] = 1

    def winsorized(
        self, moments: Moments, y: Any, base_margins: Any, weights: Any
    ) -> tuple[Moments, Any]:
        """As `Moments.winsorized`, for labels whose outliers would change the weights' meaning."""
        return moments, y

    @abc.abstractmethod
    def running(self, moments: Moments, y: Any, base_margins: Any, weights: Any) -> Moments:
        """As `Moments.running`, of what this target needs to know."""

    @abc.abstractmethod
    def is_known(self, moments: Moments) -> Any:
        """Whether the labels so far tell what size to predict."""

    @abc.abstractmethod
    def units(self, moments: Moments) -> Units: ...

    @abc.abstractmethod
    def standardized(
        self, before: Moments, after: Moments, y: Any, base_margins: Any
    ) -> tuple[Any, Any]:
        """The labels and base margins to learn from, given the moments without and with each."""


class Squared(Target):
    """Learns `(label − base margin − mean) / standard deviation`."""

    def winsorized(
        self, moments: Moments, y: Any, base_margins: Any, weights: Any
    ) -> tuple[Moments, Any]:
        given = y - base_margins
        moments, limited = moments.winsorized(given[:, None], weights, self.intercept)
        return moments, namespace(limited).where(
            limited[:, 0] == given, y, limited[:, 0] + base_margins
        )

    def running(self, moments: Moments, y: Any, base_margins: Any, weights: Any) -> Moments:
        return moments.running((y - base_margins)[:, None], weights, self.intercept)

    def is_known(self, moments: Moments) -> Any:
        return moments.weight[..., 0] > 0

    def units(self, moments: Moments) -> Units:
        return Units(*(part[..., 0] for part in moments.centre_and_scale(self.intercept)))

    def standardized(
        self, before: Moments, after: Moments, y: Any, base_margins: Any
    ) -> tuple[Any, Any]:
        mean, deviation = self.units(after)
        return divided(y - base_margins - mean, deviation), None


class Poisson(Target):
    """Learns the factor on the mean rate, from labels divided by `Σ y² / Σ y`.

    That unit is 1 for rare events and about the mean for large counts, so gradients are about 1.
    """

    num_moments = 2  # Of the labels and the exposures.

    def running(self, moments: Moments, y: Any, base_margins: Any, weights: Any) -> Moments:
        xp = namespace(y, base_margins)
        return moments.running(xp.stack([y, xp.exp(base_margins)], 1), weights, centred=False)

    def is_known(self, moments: Moments) -> Any:
        return moments.total[..., 0] > 0

    def units(self, moments: Moments) -> Units:
        rate = divided(moments.total[..., 0], moments.total[..., 1])
        log_rate = namespace(moments).log(self._or_one(moments, rate))
        return Units(log_rate * self.intercept, 1 + 0 * log_rate)

    def standardized(
        self, before: Moments, after: Moments, y: Any, base_margins: Any
    ) -> tuple[Any, Any]:
        unit = self._or_one(after, divided(after.squares[..., 0], after.total[..., 0]))
        return y / unit, base_margins + self.units(after).shift - namespace(unit).log(unit)

    def _or_one(self, moments: Moments, value: Any) -> Any:
        return namespace(moments).where(self.is_known(moments), value, 1)


class Logistic(Target):
    """Learns what to add to the log odds of the labels so far, beside standardised columns.

    A column that rises with the rows, such as a time, always stands the same distance above its
    running mean. It would take a share of the intercept, and spoil predictions for other times.
    """

    def running(self, moments: Moments, y: Any, base_margins: Any, weights: Any) -> Moments:
        return moments.running((y > 0)[:, None] * 1.0, weights, centred=False)

    def is_known(self, moments: Moments) -> Any:
        return moments.weight[..., 0] >= 0

    def units(self, moments: Moments) -> Units:
        # Half a row of each class, as in Krichevsky and Trofimov's estimator.
        positive, negative = moments.total + 0.5, moments.weight - moments.total + 0.5
        log_odds = namespace(moments).log(positive / negative)[..., 0]
        return Units(log_odds, 1 + 0 * log_odds)

    def standardized(
        self, before: Moments, after: Moments, y: Any, base_margins: Any
    ) -> tuple[Any, Any]:
        return y, base_margins + self.units(before).shift


class Hinge(Logistic):
    """The best constant is the larger class's −1 or +1, which the clipped log odds approach."""

    def units(self, moments: Moments) -> Units:
        log_odds, one = super().units(moments)
        return Units(log_odds.clip(-1, 1), one)


REGRESSIONS: dict[str, type[Target]] = {"squared": Squared, "poisson": Poisson}
CLASSIFIERS: dict[str, type[Target]] = {"logistic": Logistic, "hinge": Hinge}
