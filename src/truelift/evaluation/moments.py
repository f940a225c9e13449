"""Means and ratios of per-row scores, with errors that allow for repeated people."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from scipy.special import stdtr, stdtrit

from truelift.cells import Array
from truelift.display import figure

ROWS = "rows"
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


def plain(estimate: Estimate | None) -> dict[str, float] | None:
    """For JSON."""
    return None if estimate is None else asdict(estimate)


def shown(estimate: Estimate | None, form: Callable[[float], str] = figure) -> list[str]:
    return ["n/a", ""] if estimate is None else estimate.cells(form)


@dataclass(frozen=True)
class Moments:
    """The sums and cross-products of the scores' totals in each cluster. They add up across shards."""

    names: list[Hashable]
    sums: Array
    products: Array
    clusters: int

    @classmethod
    def of(cls, scores: Mapping[Hashable, Array], cluster: Array) -> Moments:
        """The rows of a cluster must be next to each other. A score named `ROWS` is their weight."""
        scores = {ROWS: np.ones(len(cluster)), **scores}
        matrix = np.array([*scores.values()], float)
        starts = np.flatnonzero(np.r_[len(cluster) > 0, cluster[1:] != cluster[:-1]])
        if len(starts) < len(cluster):
            matrix = np.add.reduceat(matrix, starts, axis=1)
        return cls([*scores], matrix.sum(axis=1), matrix @ matrix.T, len(starts))

    def __add__(self, other: Moments) -> Moments:
        return Moments(
            self.names, self.sums + other.sums, self.products + other.products, self.clusters + other.clusters
        )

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
        margin = float(stdtrit(max(self.clusters - 1, 1), 0.975)) * error
        return Estimate(value, value - margin, value + margin)

    def ratio(self, above: Terms, below: Terms) -> Estimate | None:
        """None where the denominator is not above zero."""
        return self.mean(above, below) if self.total(below) > 1e-9 * self.rows else None

    def product(self, above: Sequence[Hashable], below: Sequence[Hashable]) -> Estimate | None:
        """Some totals multiplied, over as many others. None unless all are clearly above zero."""
        powers = Counter(above)
        powers.subtract(below)
        totals = {name: self.total(name) for name, power in powers.items() if power}
        if any(self.mean(name).low <= 0 for name in totals):
            return None
        value = math.prod(total ** powers[name] for name, total in totals.items())
        log = self.mean({name: powers[name] * self.rows / total for name, total in totals.items()})
        return Estimate(value, value * math.exp(log.low), value * math.exp(log.high))

    def chance_if_zero(self, terms: Terms) -> float:
        """The one-sided p-value against a mean that is zero or more."""
        error = self.error(terms) if self.rows else 0.0
        if error < 1e-12:
            return 1.0
        return float(stdtr(max(self.clusters - 1, 1), self.total(terms) / self.rows / error))
