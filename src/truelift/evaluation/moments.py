"""Means and ratios of per-row scores, with errors that allow for repeated people."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

from truelift.arrays import Array
from truelift.display import figure

ROWS = "rows"
_CHUNK = 2048  # Clusters whose scores stay in the processor's cache.
_DIRECTIONS = 25  # About how many a fit can follow. A gain of its root, in standard errors, is half learned.
_CORRELATED = 0.45  # The variance that shared teachers add. At most 1; with the default model, 0.1 to 0.4.
Terms = Hashable | Mapping[Any, float]


@dataclass(frozen=True)
class Estimate:
    """An estimate with its 95% interval."""

    estimate: float
    low: float
    high: float

    def __mul__(self, factor: float) -> Estimate:
        return Estimate(self.estimate * factor, *sorted((self.low * factor, self.high * factor)))

    def __float__(self) -> float:
        return self.estimate

    def __str__(self) -> str:
        return self.text()

    def clip(self, low: float, high: float = math.inf) -> Estimate:
        return Estimate(*(min(max(x, low), high) for x in (self.estimate, self.low, self.high)))

    def inverse(self) -> Estimate | None:
        """None where the interval reaches zero, so that the inverse has no upper end."""
        return Estimate(1 / self.estimate, 1 / self.high, 1 / self.low) if self.low > 0 else None

    def cells(self, form: Callable[[float], str] = figure) -> list[str]:
        return [form(self.estimate), f"{form(self.low)} to {form(self.high)}"]

    def text(self, form: Callable[[float], str] = figure) -> str:
        return "{} (95% interval {})".format(*self.cells(form))


ZERO = Estimate(0.0, 0.0, 0.0)


def plain(estimate: Estimate | None) -> dict[str, float] | None:
    """For JSON."""
    return None if estimate is None else asdict(estimate)


def shown(estimate: Estimate | None, form: Callable[[float], str] = figure) -> list[str]:
    return ["n/a", ""] if estimate is None else estimate.cells(form)


class Steps(NamedTuple):
    """How far one more rare event would move a total, `down` and `up`.

    Where events differ in size, those are `spread` times an ordinary one.
    """

    down: float = 0.0
    up: float = 0.0
    spread: float = 1.0

    @property
    def reversed(self) -> Steps:
        return Steps(self.up, self.down, self.spread)

    @property
    def either_way(self) -> Steps:
        """For a difference between plans, either of which may hold the event."""
        return Steps(max(self.down, self.up), max(self.down, self.up), self.spread)


@dataclass(frozen=True)
class Moments:
    """The sums and cross-products of the scores' totals in each cluster. They add up across shards.

    `cubes` holds, for each score `s` and the weight `w`, the sums of `s**3`, `s**2 * w` and `s * w**2`.
    `count` is the number of rows, whatever their weights. `degrees` limits the degrees of freedom.
    """

    names: list[Hashable]
    sums: Array
    products: Array
    cubes: Array
    clusters: int
    count: int
    degrees: float | None = None

    @classmethod
    def of(cls, scores: Mapping[Hashable, Array], cluster: Array) -> Moments:
        """The rows of a cluster must be next to each other. A score named `ROWS` is their weight."""
        scores = {ROWS: np.ones(len(cluster)), **scores}
        starts = np.flatnonzero(np.r_[len(cluster) > 0, cluster[1:] != cluster[:-1]])
        columns = [*scores.values()]
        if len(starts) < len(cluster):
            columns = [np.add.reduceat(column, starts, dtype=float) for column in columns]
        size = len(columns)
        sums, products, cubes = np.zeros(size), np.zeros((size, size)), np.zeros((3, size))
        for start in range(0, len(starts), _CHUNK):
            matrix = np.array([column[start : start + _CHUNK] for column in columns], float)
            squares = matrix * matrix
            sums += matrix.sum(axis=1)
            products += matrix @ matrix.T
            cubes += np.einsum("ij,ij->i", squares, matrix), squares @ matrix[0], matrix @ squares[0]
        return cls([*scores], sums, products, cubes, len(starts), len(cluster))

    def __add__(self, other: Moments) -> Moments:
        parts = "sums", "products", "cubes", "clusters", "count"
        return replace(self, **{part: getattr(self, part) + getattr(other, part) for part in parts})

    @property
    def rows(self) -> int:
        return round(self.sums[0])

    def _weights(self, terms: Terms) -> Array:
        weights = np.zeros(len(self.names))
        for name, weight in (terms if isinstance(terms, Mapping) else {terms: 1.0}).items():
            weights[self.names.index(name)] += weight
        return weights

    def total(self, terms: Terms) -> float:
        return float(self._weights(terms) @ self.sums)

    def error(self, above: Terms, below: Terms = ROWS) -> float:
        """The standard error of a ratio, by the delta method."""
        scale = self.total(below)
        influence = self._weights(above) - self.total(above) / scale * self._weights(below)
        spread = max(float(influence @ self.products @ influence), 0.0)
        return math.sqrt(spread * self.clusters / max(self.clusters - 1, 1)) / abs(scale)

    def mean(self, above: Terms, below: Terms = ROWS, least_error: float = 0.0) -> Estimate:
        """A score, or a weighted sum of scores, over the rows or over another score."""
        value = self.total(above) / self.total(below)
        error = math.hypot(self.error(above, below), least_error)
        return Estimate(value, value - self._critical * error, value + self._critical * error)

    @property
    def _degrees(self) -> float:
        return max(min(self.clusters - 1, self.degrees or math.inf), 1)

    @property
    def _critical(self) -> float:
        return float(stdtrit(self._degrees, 0.975))

    def is_zero(self, name: Hashable) -> bool:
        """Whether a score is zero on every row, as is the difference between two plans that are the same."""
        return not self.products[(self.names.index(name),) * 2]

    def skewed_mean(self, name: Hashable, steps: Steps, gain: Terms | None = None) -> Estimate:
        """A score's mean, with an interval that holds when its events are rare or its amounts heavy-tailed.

        As in Wilson's interval, each end is judged by the variance that it would have if it were the
        truth, which grows toward the side of the skew. Events that were never seen are not impossible,
        so each end also allows for one more on its side.

        For a plan that was learned from the other folds, give the `gain` that the learning accounts for:
        over sending at random or, if it also chose how many to send to, over sending nothing.
        """
        place, people = self.names.index(name), float(self.sums[0])
        value, (cube, by_weight, by_weight_squared) = self.total(name) / people, self.cubes[:, place]
        third = cube - 3 * value * by_weight + 3 * value**2 * by_weight_squared - value**3 * self.cubes[0, 0]
        variance, z = (self.error(name) * people) ** 2, self._critical
        extra_error, still_to_learn = (0.0, 0.0) if gain is None else self._learning(gain)

        def reach(step: float, opposite: float, skew: float) -> float:
            """The root of `reach**2 = z**2 * (variance + slope * reach)`."""
            slope = (skew + step**3) / (variance + step**2) if variance + step**2 > 1e-20 else 0.0
            # Ordinary events may narrow an end. A few outliers hardly may, as they moved the mean.
            slope = max(slope, step * (1 - steps.spread**-0.5) - opposite)
            spread = variance + (extra_error * people) ** 2
            return float(z**2 * slope / 2 + z * math.sqrt(spread + (z * slope / 2) ** 2)) / people

        return Estimate(
            value,
            value - reach(steps.down, steps.up, -third),
            value + reach(steps.up, steps.down, third) + still_to_learn,
        )

    def _learning(self, gain: Terms) -> tuple[float, float]:
        """What learning a ranking adds to the error, and how much more the final model may gain.

        Each fold is ranked by a fit on the others. Where those fits follow noise, a pair of rows counts
        twice, once with each as the teacher, so the folds' errors are correlated (Wager, 2024, "Sequential
        Validation of Treatment Heterogeneity"). And those fits had a quarter fewer rows than their mean,
        which matters while the gain is still growing with the rows. Both fade as the gain becomes plain.
        """
        if not (error := self.error(gain)):
            return 0.0, 0.0
        strength = max(0.0, self.total(gain) / float(self.sums[0]) / error)
        unlearned = _DIRECTIONS / (_DIRECTIONS + strength**2)
        surely_unlearned = _DIRECTIONS / (_DIRECTIONS + max(0.0, strength - self._critical) ** 2)
        return error * math.sqrt(_CORRELATED * surely_unlearned), error * strength * unlearned / 4

    def ratio(self, above: Terms, below: Terms) -> Estimate | None:
        """None where the denominator is not above zero."""
        return self.mean(above, below) if self.total(below) > 1e-9 * self.sums[0] else None

    def product(self, above: Sequence[Hashable], below: Sequence[Hashable]) -> Estimate | None:
        """Some totals multiplied, over as many others. None unless all are clearly above zero."""
        powers = Counter(above)
        powers.subtract(below)
        totals = {name: self.total(name) for name, power in powers.items() if power}
        if any(self.mean(name).low <= 0 for name in totals):
            return None
        value = math.prod(total ** powers[name] for name, total in totals.items())
        log = self.mean({name: powers[name] * self.sums[0] / total for name, total in totals.items()})
        return Estimate(value, value * math.exp(log.low), value * math.exp(log.high))

    def chance_if_zero(self, terms: Terms) -> float:
        """The one-sided p-value against a mean that is zero or more."""
        error = self.error(terms) if self.sums[0] else 0.0
        if error < 1e-12:
            return 1.0
        return float(stdtr(self._degrees, self.total(terms) / self.sums[0] / error))
