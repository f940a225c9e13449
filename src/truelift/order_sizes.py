"""How orders vary about what is expected of them. A cap or a minimum order needs more than their mean."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from truelift.arrays import Array

_BAND_ROWS, _MOST_BANDS = 150, 8
_GROUP_ROWS, _MOST_GROUPS = 3, 200  # A group is the mean of several rows, so no customer's amount is kept.
# The factors by which the outer bands are scaled. A capped payout is curved, so they must lie close together.
_BEYOND = 2 ** (np.arange(1, 9) / 4)


@dataclass(frozen=True)
class OrderSizes:
    """Held-out rows that used an offer, in bands by the amount `expected` of them.

    `amounts` and `orders` are shaped (bands, groups), and each group is an equal share of its band's people.
    """

    expected: Array
    amounts: Array
    orders: Array

    @classmethod
    def of(cls, expected: Array, amount: Array, orders: Array, weight: Array) -> OrderSizes:
        bands = np.array_split(
            expected.argsort(kind="stable"), np.clip(len(amount) // _BAND_ROWS, 1, _MOST_BANDS)
        )
        groups = int(np.clip(len(bands[-1]) // _GROUP_ROWS, 1, _MOST_GROUPS))

        # Each order is moved to its band's centre, since a mix of customers spreads wider than one.
        elasticity, amount = _elasticity(expected, amount, weight), amount.astype(float)
        for band in bands:
            if (centre := np.average(expected[band], weights=weight[band])) > 0:
                amount[band] *= (expected[band] / centre).clip(1 / _BEYOND[-1], _BEYOND[-1]) ** -elasticity

        def grouped(values: Array, band: Array) -> Array:
            ranked = band[(amount / orders)[band].argsort(kind="stable")]
            people, totals = (np.r_[0, part.cumsum()] for part in (weight[ranked], (weight * values)[ranked]))
            return (
                np.diff(np.interp(np.linspace(0, people[-1], groups + 1), people, totals))
                * groups
                / people[-1]
            )

        # The outer bands come again, scaled, for rows that are expected to lie beyond them. Their orders
        # move only as far as held-out orders follow what was expected: a plan seeks the rows where it errs.
        factors = np.r_[1 / _BEYOND[::-1], np.ones(len(bands)), _BEYOND]
        repeated = np.pad(np.arange(len(bands)), len(_BEYOND), mode="edge")
        centres, amounts, counts = (
            np.array([grouped(values, band) for band in bands])[repeated]
            for values in (expected, amount, orders)
        )
        return cls(centres.mean(axis=1) * factors, amounts * factors[:, None] ** elasticity, counts)

    def mean_of(self, payout: Callable[[Array, Array], Array], expected: Array) -> Array:
        """Of a function of the amount and its number of orders, for rows with these `expected` amounts."""
        return np.interp(expected, self.expected, payout(self.amounts, self.orders).mean(axis=1))


def _elasticity(expected: Array, amount: Array, weight: Array) -> float:
    """The slope of the log of an amount on the log of what was expected of it, from 0 to 1."""
    usable = (expected > 0) & (amount > 0)
    if usable.sum() < _GROUP_ROWS:
        return 1.0
    (variance, covariance), _ = np.cov(np.log([expected[usable], amount[usable]]), aweights=weight[usable])
    return float(np.clip(covariance / variance, 0, 1)) if variance > 1e-12 else 1.0
