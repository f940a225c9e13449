"""The four functions that the default model blends.

    P(engage | sent)        = take
    P(buy | not engaged)    = base, over the controls and those who ignored the offer together
    P(buy | sent, engaged)  = base + (1 - base) * won
    P(buy | sent, ignored) - P(buy | not sent) = gap

`won` adds to the chance, so the offer can win people who would never buy unsent; a gain in the odds cannot.
`gap` is small and hard to see, so it is a few simple forms, each kept as far as the data supports it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from truelift.arrays import Array, compiled
from truelift.means import YES_OR_NO, Means

_TINY = 1e-6


class Functions(NamedTuple):
    """Each is shaped (offers, rows), but `base`, which has one row. `shares` below are those of the arms."""

    take: Array
    base: Array
    won: Array
    gap: Array

    @classmethod
    def of(cls, means: Means, shares: Array) -> Functions:
        return cls(*_functions(means.values.T, shares))

    def means(self, shares: Array) -> Means:
        return Means(YES_OR_NO, _means(*self, shares).T)

    def at(self, rows: Array) -> Functions:
        return Functions(*(function.take(rows, axis=1) for function in self))

    def gap_from(self, coefficients: Array) -> Array:
        """A sum of the forms in `priors.GAP_FORMS`, of which the last is the present `gap`."""
        return _gap(*self, coefficients)

    def gap_forms(self) -> Array:
        """Each form alone, shaped (forms, offers, rows)."""
        return np.array([self.gap_from(unit) for unit in np.eye(5)])

    def irregular(self) -> Array:
        """The coefficients of what the gap holds beyond selection and a shift in the odds."""
        regular = np.linalg.lstsq(self.gap_forms()[:2].reshape(2, -1).T, self.gap.ravel())[0]
        return np.r_[-regular, 0, 0, 1]

    def followed(self) -> Array:
        """The log-odds of `base` and of the mean `take`, shaped (rows, 2), which `won` may follow."""
        return _log_odds(self.base, self.take).T


@compiled
def _functions(means: Array, shares: Array) -> tuple[Array, Array, Array, Array]:
    engaged, outcome, engaged_outcome = means[0], means[1], means[2]
    offers, rows = len(shares) - 1, means.shape[2]
    take, won, gap = np.empty((offers, rows)), np.empty((offers, rows)), np.zeros((offers, rows))
    base = np.empty((1, rows))
    for row in range(rows):
        unengaged, buying = shares[0], shares[0] * outcome[0, row]
        for arm in range(1, offers + 1):
            ignoring, buying_anyway = 1 - engaged[arm, row], outcome[arm, row] - engaged_outcome[arm, row]
            unengaged, buying = unengaged + shares[arm] * ignoring, buying + shares[arm] * buying_anyway
            if ignoring > _TINY:
                gap[arm - 1, row] = buying_anyway / ignoring - outcome[0, row]
        base[0, row] = min(max(buying / unengaged, _TINY), 1 - _TINY)
        for arm in range(1, offers + 1):
            take[arm - 1, row] = max(engaged[arm, row], _TINY)
            if_engaged = engaged_outcome[arm, row] / take[arm - 1, row]
            won[arm - 1, row] = (if_engaged - base[0, row]) / (1 - base[0, row])
    return take, base, won, gap


@compiled
def _means(take: Array, base: Array, won: Array, gap: Array, shares: Array) -> Array:
    def chance(value: float) -> float:
        return min(max(value, 0.0), 1.0)

    means = np.zeros((3, len(shares), take.shape[1]))
    engaged, outcome, engaged_outcome = means[0], means[1], means[2]
    for row in range(take.shape[1]):
        unengaged, gaps = shares[0], 0.0
        for offer in range(len(take)):
            ignoring = shares[1 + offer] * (1 - take[offer, row])
            unengaged, gaps = unengaged + ignoring, gaps + ignoring * gap[offer, row]
        unsent = base[0, row] - gaps / unengaged
        outcome[0, row] = chance(unsent)
        for offer in range(len(take)):
            k, if_ignored = chance(take[offer, row]), chance(unsent + gap[offer, row])
            if_engaged = chance(base[0, row] + (1 - base[0, row]) * won[offer, row])
            engaged[1 + offer, row] = k
            engaged_outcome[1 + offer, row] = k * if_engaged
            outcome[1 + offer, row] = (1 - k) * if_ignored + k * if_engaged
    return means


@compiled
def _gap(take: Array, base: Array, won: Array, gap: Array, coefficients: Array) -> Array:
    selection, odds, added = coefficients[0], coefficients[1], coefficients[2]
    winning, kept, total = coefficients[3], coefficients[4], np.empty(take.shape)
    for offer in range(len(take)):
        for row in range(take.shape[1]):
            shift, lift = odds - selection * take[offer, row], added + winning * won[offer, row]
            total[offer, row] = (1 - base[0, row]) * (base[0, row] * shift + lift) + kept * gap[offer, row]
    return total


@compiled
def _log_odds(base: Array, take: Array) -> Array:
    def logit(chance: float) -> float:
        return math.log(max(chance, _TINY) / max(1 - chance, _TINY))

    links = np.empty((2, take.shape[1]))
    for row in range(take.shape[1]):
        taking = 0.0
        for offer in range(len(take)):
            taking += take[offer, row]
        links[0, row], links[1, row] = logit(base[0, row]), logit(taking / len(take))
    return links
