"""Means and ratios of per-row scores, with errors that allow for repeated people."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy.special import stdtr, stdtrit

from truelift.arrays import Array
from truelift.display import Block, Form, figure

ROWS, PER_THOUSAND = "rows", "per 1,000 rows"
_CHUNK = 2048  # Clusters whose scores stay in the processor's cache.
_DIRECTIONS = 25  # About how many a fit can follow. A gain of its root, in standard errors, is half learned.
_CORRELATED = 0.45  # The variance that shared teachers add. At most 1; with the default model, 0.1 to 0.4.


class Score(NamedTuple):
    """Names a column of per-row scores: a `metric` of a `subject`, such as a plan, an offer or a test."""

    metric: str
    subject: Hashable


Name: TypeAlias = str | Score
Columns: TypeAlias = dict[Name, Array]
Terms: TypeAlias = Name | Mapping[Name, float] | Mapping[Score, float]


@dataclass(frozen=True)
class Estimate:
    """An `estimate`, with the `low` and `high` ends of its 95% interval. Multiplying scales all three.

    Examples:
        >>> total = tl.evaluate(model, campaign, coupon).profit * 1000
        >>> total.low <= total.estimate <= total.high
        True
    """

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

    def cells(self, form: Form = figure) -> list[str]:
        return [form(self.estimate), f"{form(self.low)} to {form(self.high)}"]

    def text(self, form: Form = figure) -> str:
        return "{} (95% interval {})".format(*self.cells(form))


ZERO = Estimate(0.0, 0.0, 0.0)


def plain(value: object) -> Any:
    """For JSON: a result, or a container of results, as dicts and lists."""
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if isinstance(value, list):
        return [plain(item) for item in value]
    if is_dataclass(value):
        value = vars(value)
    return {name: plain(item) for name, item in value.items()} if isinstance(value, dict) else value


def shown(estimate: Estimate | None, form: Form = figure) -> list[str]:
    return ["n/a", ""] if estimate is None else estimate.cells(form)


def tabulated(
    title: str,
    figures: Mapping[str, Estimate],
    scale: float = 1000,
    unit: str = PER_THOUSAND,
    notes: Sequence[str] = (),
    form: Form = figure,
) -> Block:
    rows = [(name, *(value * scale).cells(form)) for name, value in figures.items()]
    return Block(title, ("", unit, "95% interval"), rows, notes)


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


def cluster_starts(cluster: Array) -> Array:
    """The first row of each cluster, where a cluster's rows are next to each other."""
    return np.flatnonzero(np.concatenate([[len(cluster) > 0], cluster[1:] != cluster[:-1]]))


@dataclass(frozen=True)
class Moments:
    """The sums and cross-products of the scores' totals in each cluster. They add up across shards.

    `cubes` holds, for each score `s` and the weight `w`, the sums of `s**3`, `s**2 * w` and `s * w**2`.
    `count` is the number of rows, whatever their weights. `degrees` limits the degrees of freedom.
    `forward` says that the fits learned from earlier rows alone, so that the folds did not teach each other.
    """

    names: list[Name]
    sums: Array
    products: Array
    cubes: Array
    clusters: int
    count: int
    degrees: float | None = None
    forward: bool = False

    @classmethod
    def of(cls, scores: Columns, cluster: Array) -> Moments:
        """The rows of a cluster must be next to each other. A score named `ROWS` is their weight."""
        scores = {ROWS: np.ones(len(cluster)), **scores}
        starts = cluster_starts(cluster)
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

    def error(self, numerator: Terms, denominator: Terms = ROWS) -> float:
        """The standard error of a ratio, by the delta method."""
        scale = self.total(denominator)
        influence = self._weights(numerator) - self.total(numerator) / scale * self._weights(denominator)
        spread = max(float(influence @ self.products @ influence), 0.0)
        return math.sqrt(spread * self.clusters / max(self.clusters - 1, 1)) / abs(scale)

    def mean(self, numerator: Terms, denominator: Terms = ROWS, least_error: float = 0.0) -> Estimate:
        """A score, or a weighted sum of scores, over the rows or over another score."""
        value = self.total(numerator) / self.total(denominator)
        error = math.hypot(self.error(numerator, denominator), least_error)
        return Estimate(value, value - self._critical * error, value + self._critical * error)

    @property
    def _degrees(self) -> float:
        return max(min(self.clusters - 1, self.degrees or math.inf), 1)

    @property
    def _critical(self) -> float:
        return float(stdtrit(self._degrees, 0.975))

    def skewed_mean(self, name: Name, steps: Steps, gain: Terms | None = None) -> Estimate:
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
        if variance < 1e-12 * self.products[place, place]:  # A constant score, whose skew is rounding noise.
            variance = third = 0.0
        extra_error, still_to_learn = (0.0, 0.0) if gain is None else self._learning(gain)

        def reach(step: float, opposite: float, skew: float) -> float:
            """The root of `reach**2 = z**2 * (variance + slope * reach)`."""
            slope = (skew + step**3) / (variance + step**2) if variance + step**2 > 1e-20 else 0.0
            # Ordinary events may narrow an end. A few outliers hardly may, as they moved the mean.
            slope = max(slope, step * (1 - steps.spread**-0.5) - opposite)
            spread = variance + (extra_error * people) ** 2
            return float(z**2 * slope / 2 + z * math.sqrt(spread + (z * slope / 2) ** 2)) / people

        below, above = reach(steps.down, steps.up, -third), reach(steps.up, steps.down, third)
        return Estimate(value, value - below, value + above + still_to_learn)

    def side_effect(self, name: Name, steps: Steps, over_random: Mapping[Score, float]) -> Estimate:
        """`skewed_mean` of a metric that a learned plan may raise or lower, such as a guardrail."""
        side = 1.0 if self.total(over_random) >= 0 else -1.0
        gain = {score: side * weight for score, weight in over_random.items()}
        found, still_to_learn = self.skewed_mean(name, steps, gain), self._learning(gain)[1]
        return (
            found
            if side > 0
            else Estimate(found.estimate, found.low - still_to_learn, found.high - still_to_learn)
        )

    def gain(self, name: Name, steps: Steps, learned: Terms | None) -> Estimate:
        """`skewed_mean`, or exactly zero for a score that is so on every row, as between two equal plans."""
        place = self.names.index(name)
        return self.skewed_mean(name, steps, learned) if self.products[place, place] else ZERO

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
        correlated = 0.0 if self.forward else _CORRELATED
        return error * math.sqrt(correlated * surely_unlearned), error * strength * unlearned / 4

    def ratio(self, numerator: Terms, denominator: Terms) -> Estimate | None:
        """None where the denominator is not above zero."""
        return self.mean(numerator, denominator) if self.total(denominator) > 1e-9 * self.sums[0] else None

    def product(self, numerator: Sequence[Name], denominator: Sequence[Name]) -> Estimate | None:
        """Some totals multiplied, over as many others. None unless all are clearly above zero."""
        powers = Counter(numerator)
        powers.subtract(denominator)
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
