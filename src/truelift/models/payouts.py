"""What held-out rows were really paid, beside what the model expected.

A plan picks the rows that look cheap for what they earn, and so picks those whose cost the model has
underestimated. These tables measure that for any plan. They group an offer's rows by expected return, and
then by the chance of a payout, and keep only each group's totals. A guardrail is one more kind of payout.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import Features
from truelift.encoding.layout import Layout
from truelift.encoding.rows import FOLDS, Rows
from truelift.hashing import uniform
from truelift.means import ENGAGED, OUTCOME, REVENUE, Means, guardrail

_PAYOUTS_A_BAND, _MOST_BANDS, _PARTS = 8, 60, 3
_PLACED_ROWS = 20_000


@dataclass(frozen=True)
class PayoutTable:
    """One offer's groups.

    Attributes:
        return_cuts: Where the bands of expected gain over expected payout meet.
        payout_cuts: For each band, where its parts by expected payout meet.
        expected: Each group's payouts, as predicted.
        observed: What they were.
        variance: Of `observed`.
        payout: The size of a typical single payout.
    """

    return_cuts: Array
    payout_cuts: Array
    expected: Array
    observed: Array
    variance: Array
    payout: float

    @classmethod
    def learn(
        cls,
        rows: Rows,
        paid: Array,
        expected: Array,
        held_out: tuple[Array, Array],
        final: tuple[Array, Array],
    ) -> PayoutTable:
        """`held_out` is the gain and the payout predicted for each row; `final` is the same for the first
        rows, by the mean of the folds. Each fold is ranked by itself, and new rows by the final model."""
        bands = int(np.clip(np.count_nonzero(paid) // _PAYOUTS_A_BAND, 1, _MOST_BANDS))
        group = _groups_by_fold(_axes(*held_out, rows.key), rows.fold, bands)
        return_cuts, payout_cuts = _cuts(_axes(*final, rows.key[: len(final[0])]), bands)

        residual, paid = rows.weight * (paid - expected), rows.weight * paid
        by_cluster = np.bincount(rows.cluster_number, residual)
        design_effect = max(1.0, by_cluster @ by_cluster / (residual @ residual + 1e-300))
        totals = rows.weight * expected, paid, design_effect * residual**2
        expected, observed, variance = (np.bincount(group, total, bands * _PARTS) for total in totals)
        payout = float(paid @ paid / abs(paid).sum()) if paid.any() else 0.0
        return cls(return_cuts, payout_cuts, expected, observed, variance, payout)

    def scale(self, gain: Array, payout: Array, key: Array, fold: Array | None, spend: Array) -> Array:
        """For each group, what these rows would `spend` in it for each payout that it was expected.

        The log's own rows have a `fold`, whose fit scored them, and are ranked within it as they were here.
        """
        sent = spend > 0
        if fold is None:
            group = _groups(_axes(gain[sent], payout[sent], key[sent]), self.return_cuts, self.payout_cuts)
        else:
            group = _groups_by_fold(_axes(gain, payout, key), fold, len(self.payout_cuts))[sent]
        planned = np.bincount(group, spend[sent], len(self.expected))
        return np.divide(planned, self.expected, out=np.zeros(len(planned)), where=self.expected > 1e-9)


def _axes(gain: Array, payout: Array, key: Array) -> Array:
    """Return and payout, with ties spread at random, so that equal rows fill their groups evenly."""
    axes = np.array([gain / payout.clip(min=1e-12), payout]).astype(np.float32).astype(float)
    ties = np.array([uniform(key, 0, "return"), uniform(key, 0, "payout")])
    return axes + (abs(axes) * 2.0**-25 + 1e-30) * ties


def _cuts(axes: Array, bands: int) -> tuple[Array, Array]:
    def quantiles(values: Array, parts: int) -> Array:
        places = np.arange(1, parts) * len(values) // parts
        return np.sort(values)[places] if len(values) else np.zeros(parts - 1)

    return_cuts = quantiles(axes[0], bands)
    band = return_cuts.searchsorted(axes[0], "right")
    return return_cuts, np.array([quantiles(axes[1, band == b], _PARTS) for b in range(bands)])


def _groups(axes: Array, return_cuts: Array, payout_cuts: Array) -> Array:
    band = return_cuts.searchsorted(axes[0], "right")
    return band * _PARTS + (axes[1, :, None] >= payout_cuts[band]).sum(axis=1)


def _groups_by_fold(axes: Array, fold: Array, bands: int) -> Array:
    group = np.empty(len(fold), int)
    for members in (fold == number for number in range(FOLDS)):
        group[members] = _groups(axes[:, members], *_cuts(axes[:, members], bands))
    return group


@dataclass(frozen=True)
class Payouts:
    """A table for each offer, each kind of margin and each kind of cost.

    Where the control may be paid too, it has tables of its own, in which its rows are grouped as each
    offer's.
    """

    tables: dict[str, PayoutTable]

    @classmethod
    def learn(
        cls, rows: Rows, held_out: Means, predict: Callable[[Features], Means], layout: Layout
    ) -> Payouts:
        tables, roles = {}, layout.roles
        margins = [quantity for quantity in (OUTCOME, REVENUE) if quantity in held_out.quantities]
        costs = [quantity for quantity in held_out.quantities if quantity.startswith(ENGAGED)]
        harms = [guardrail(place) for place in range(len(roles.guardrails))]
        in_control = [*costs, *harms] if layout.controls_engage or not roles.engagement else harms
        if not roles.engagement:
            rows, held_out = replace(rows, engaged=np.ones(len(rows), bool)), held_out.applied()
        for arm in range(0 if in_control else 1, 1 + held_out.offers):
            members = np.flatnonzero(rows.arm == arm)
            some, by_fold, final = rows[members], held_out[members], predict(rows.x[members[:_PLACED_ROWS]])
            offers, observed = [arm - 1] if arm else range(held_out.offers), some.observed()
            for a, margin, cost in product(offers, margins, [*costs, *harms] if arm else in_control):
                axes = (_grouped_by(means, a, margin, cost) for means in (by_fold, final))
                table = PayoutTable.learn(some, observed[cost], some.as_sent(by_fold.by_arm(cost)), *axes)
                tables[_name(a, margin, cost, not arm)] = table
        return cls(tables)

    def like(
        self,
        means: Means,
        keys: Array,
        fold: Array | None,
        planned: Array,
        margin: str,
        cost: str,
        *,
        control: bool = False,
    ) -> Iterator[tuple[PayoutTable, Array]]:
        """Each offer's table, with the `scale` that makes its groups stand for the chosen rows.

        `planned` is what each row is expected to be paid under each offer, shaped (offers, rows). `margin`
        and `cost` name the quantities that are earned on and paid on.
        """
        for a, spend in enumerate(planned):
            if (table := self.tables.get(_name(a, margin, cost, control))) and (spend > 0).any():
                yield table, table.scale(*_grouped_by(means, a, margin, cost), keys, fold, spend)


def _grouped_by(means: Means, offer: int, margin: str, cost: str) -> tuple[Array, Array]:
    paid = means.sent(cost)[:, offer] if cost.startswith(ENGAGED) else means.gain(cost, offer)
    return means.gain(margin, offer), paid


def _name(offer: int, margin: str, cost: str, control: bool) -> str:
    return f"{offer} {margin} {cost}{' unsent' * control}"
