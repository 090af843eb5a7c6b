"""Labels in standard units, and margins back in the user's."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

from optax_ext._src.sparse.losses import positive_rate
from optax_ext._src.sparse.moments import Moments, divide_or_zero, namespace

_PSEUDOCOUNT = 0.5  # For each class, as in the Krichevsky-Trofimov estimator (1981).


class Labels(NamedTuple):
    """What each row has beside its features, in float64."""

    y: Any
    base_margins: Any
    weights: Any


class Units(NamedTuple):
    """The user's margin is `base margin + shift + scale × the margin of the weights`."""

    shift: Any
    scale: Any


@dataclasses.dataclass(frozen=True)
class TargetScaler(abc.ABC):
    intercept: bool  # Without one there is no shift, since that would be one.
    num_moments: ClassVar[int] = 1

    def winsorize(self, moments: Moments, labels: Labels) -> tuple[Moments, Labels]:
        """Clips labels as `Moments.winsorize` does, where outliers would rescale the weights."""
        return moments, labels

    @abc.abstractmethod
    def running(self, moments: Moments, labels: Labels) -> Moments:
        """Returns `Moments.running` of the quantities that this scaler needs."""

    @abc.abstractmethod
    def is_known(self, moments: Moments) -> Any:
        """Returns whether the labels so far determine the scale of a prediction."""

    @abc.abstractmethod
    def units(self, moments: Moments) -> Units: ...

    @abc.abstractmethod
    def standardize(self, before: Moments, after: Moments, labels: Labels) -> tuple[Any, Any]:
        """Returns the labels and base margins to learn, from the moments before and after each."""


class Squared(TargetScaler):
    """Learns `(label − base margin − mean) / standard deviation`."""

    def winsorize(self, moments: Moments, labels: Labels) -> tuple[Moments, Labels]:
        y, base_margins, weights = labels
        residual = y - base_margins
        moments, clipped = moments.winsorize(residual[:, None], weights, self.intercept)
        y = namespace(clipped).where(clipped[:, 0] == residual, y, clipped[:, 0] + base_margins)
        return moments, labels._replace(y=y)

    def running(self, moments: Moments, labels: Labels) -> Moments:
        residual = labels.y - labels.base_margins
        return moments.running(residual[:, None], labels.weights, self.intercept)

    def is_known(self, moments: Moments) -> Any:
        return moments.weight[..., 0] > 0

    def units(self, moments: Moments) -> Units:
        return Units(*(part[..., 0] for part in moments.centre_and_scale(self.intercept)))

    def standardize(self, before: Moments, after: Moments, labels: Labels) -> tuple[Any, Any]:
        mean, deviation = self.units(after)
        return divide_or_zero(labels.y - labels.base_margins - mean, deviation), None


class Poisson(TargetScaler):
    """Learns the factor on the mean rate, from labels divided by `Σ y² / Σ y`.

    That unit is 1 for rare events and about the mean for large counts, so gradients are about 1.
    """

    num_moments = 2  # Of the labels and the exposures.

    def running(self, moments: Moments, labels: Labels) -> Moments:
        y, base_margins, weights = labels
        xp = namespace(y, base_margins)
        return moments.running(xp.stack([y, xp.exp(base_margins)], 1), weights, centred=False)

    def is_known(self, moments: Moments) -> Any:
        return moments.total[..., 0] > 0

    def units(self, moments: Moments) -> Units:
        rate = divide_or_zero(moments.total[..., 0], moments.total[..., 1])
        log_rate = namespace(moments).log(self._or_one(moments, rate))
        return Units(log_rate * self.intercept, 1 + 0 * log_rate)

    def standardize(self, before: Moments, after: Moments, labels: Labels) -> tuple[Any, Any]:
        unit = self._or_one(after, divide_or_zero(after.squares[..., 0], after.total[..., 0]))
        y, base_margins, _ = labels
        return y / unit, base_margins + self.units(after).shift - namespace(unit).log(unit)

    def _or_one(self, moments: Moments, value: Any) -> Any:
        return namespace(moments).where(self.is_known(moments), value, 1)


class Logistic(TargetScaler):
    """Learns what to add to the log odds of the labels so far, beside standardised columns.

    A column that rises with the rows, such as a time, always stands the same distance above its
    running mean. It would absorb part of the intercept, and spoil predictions for other times.
    """

    def running(self, moments: Moments, labels: Labels) -> Moments:
        return moments.running(positive_rate(labels.y)[:, None], labels.weights, centred=False)

    def is_known(self, moments: Moments) -> Any:
        return moments.weight[..., 0] >= 0

    def units(self, moments: Moments) -> Units:
        positive = moments.total + _PSEUDOCOUNT
        negative = moments.weight - moments.total + _PSEUDOCOUNT
        log_odds = namespace(moments).log(positive / negative)[..., 0]
        return Units(log_odds, 1 + 0 * log_odds)

    def standardize(self, before: Moments, after: Moments, labels: Labels) -> tuple[Any, Any]:
        return labels.y, labels.base_margins + self.units(before).shift


class Hinge(Logistic):
    """The best constant is the larger class's −1 or +1, which the clipped log odds approach."""

    def units(self, moments: Moments) -> Units:
        log_odds, one = super().units(moments)
        return Units(log_odds.clip(-1, 1), one)


SCALERS: dict[str, type[TargetScaler]] = {
    "squared": Squared,
    "poisson": Poisson,
    "logistic": Logistic,
    "hinge": Hinge,
}
