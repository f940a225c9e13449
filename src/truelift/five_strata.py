"""A yes-or-no outcome in the papers' terms: its joint chances, the five strata and the ad rates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from truelift.arrays import Array
from truelift.means import ENGAGED, ENGAGED_OUTCOME, ENGAGED_PART, OUTCOME, YES_OR_NO, Means

STRATA = ("never_buyer", "never_taker", "coupon_taker", "coupon_buyer", "always_buyer")
ENGAGES_ANYWAY = "engages_anyway"  # Even if not sent. What such people would do without the offer is unknown.


@dataclass(frozen=True)
class Chances:
    """The chances of each way to respond.

    Attributes:
        mu0: Of buying if not sent, shaped (rows, 1).
        p01: Of ignoring the offer and buying, if sent. This and the others are shaped (rows, offers).
        p10: Of engaging and not buying.
        p11: Of engaging and buying.
    """

    mu0: Array
    p01: Array
    p10: Array
    p11: Array

    @classmethod
    def of(cls, means: Means) -> Chances:
        p11 = means.sent(ENGAGED_OUTCOME)
        return cls(means.unsent(OUTCOME), means.sent(OUTCOME) - p11, means.sent(ENGAGED) - p11, p11)

    def means(self) -> Means:
        """The same as named quantities. No control engages."""
        values = np.zeros((len(self), 1 + self.p11.shape[1], len(YES_OR_NO)), order="F")
        means = Means(YES_OR_NO, values)
        means.unsent(OUTCOME)[:] = self.mu0
        for quantity, sent in {
            ENGAGED: self.engagement,
            OUTCOME: self.mu1,
            ENGAGED_OUTCOME: self.p11,
        }.items():
            means.sent(quantity)[:] = sent
        return means

    def __len__(self) -> int:
        return len(self.mu0)

    def __getitem__(self, rows: Array | slice) -> Chances:
        return Chances(self.mu0[rows], self.p01[rows], self.p10[rows], self.p11[rows])

    @property
    def mu1(self) -> Array:
        return self.p01 + self.p11

    @property
    def engagement(self) -> Array:
        return self.p10 + self.p11

    @property
    def uplift(self) -> Array:
        return self.mu1 - self.mu0


def free_riding(means: Means, quantity: str = OUTCOME) -> Array:
    """What those whom a send brings to engage would have bought anyway: `mu0 - p01`, unclipped."""
    return means.effect(ENGAGED_PART[quantity]) - means.effect(quantity)


def identify(means: Means, *, clip: bool = True) -> dict[str, Array]:
    """The five strata. Unclipped they are linear in the means, so unbiased scores stay unbiased.

    Where controls engage too, the last three are of the compliers, and all five leave out `ENGAGES_ANYWAY`.
    """
    p, won_over = Chances.of(means), means.effect(ENGAGED_OUTCOME)
    never_buyer, always_buyer = 1 - p.p01 - p.p10 - p.p11, free_riding(means)
    never_taker, compliers = p.p01, means.effect(ENGAGED)
    if clip:
        never_taker, compliers = never_taker.clip(min=0), compliers.clip(min=0)
        never_buyer, won_over = never_buyer.clip(min=0), won_over.clip(0, compliers)
        always_buyer = always_buyer.clip(0, won_over)
    shares = never_buyer, never_taker, compliers - won_over, won_over - always_buyer, always_buyer
    return dict(zip(STRATA, shares, strict=True))


class Rate(NamedTuple):
    """A rate's terms. With no `denominator`, it is a share of all rows."""

    numerator: Array
    denominator: Array | None = None


def rates(means: Means, *, clip: bool = True) -> dict[str, Rate]:
    """The ad paper's Table 2. For a numeric outcome, those that still mean something, in its units."""
    clicks, conversions = means.sent(ENGAGED), means.sent(ENGAGED_OUTCOME)
    compliers, extra = means.effect(ENGAGED), means.effect(ENGAGED_OUTCOME)
    if means.numeric:
        anyway = free_riding(means).clip(0, extra.clip(min=0)) if clip else free_riding(means)
        found = {"ctr": Rate(clicks), "uplift": Rate(means.uplift), "late": Rate(means.uplift, compliers)}
        return found | {"free_rider_share": Rate(anyway, extra)}
    strata = identify(means, clip=clip)
    return {
        "ctr": Rate(clicks),
        "cvr": Rate(conversions),
        "tcvr": Rate(strata["coupon_buyer"]),
        "uplift": Rate(means.uplift),
        "late": Rate(strata["coupon_buyer"], compliers),
        "free_rider_share": Rate(strata["always_buyer"], extra),
    }


def row_strata(means: Means, controls_engage: bool) -> dict[str, Array]:
    """Each row's strata, shaped (rows, offers). A numeric outcome has none."""
    if means.numeric:
        return {}
    strata = identify(means)
    return (
        strata | {ENGAGES_ANYWAY: (1 - sum(strata.values(), np.zeros(1))).clip(min=0)}
        if controls_engage
        else strata
    )


def row_scores(means: Means, controls_engage: bool = False) -> dict[str, Array]:
    """Each row's strata and rates, shaped (rows, offers). An undefined rate is NaN."""
    strata = row_strata(means, controls_engage)
    ratios = {
        name: above if below is None else above / np.where(below > 0, below, np.nan)
        for name, (above, below) in rates(means).items()
    }
    uplift = ratios.pop("uplift")
    unexplained = {"other_effect": uplift - strata["coupon_buyer"]} if strata else {}
    return {**strata, "uplift": uplift, **unexplained, **ratios}
