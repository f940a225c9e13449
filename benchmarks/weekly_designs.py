"""The claims audit's designs for a weekly campaign. Each log comes from raw events, through `prepare`."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl
from designs import EFFECTS, MARGIN, Terms, Truth, World

import truelift as tl
from truelift.arrays import Array
from truelift.datasets import weekly

ROLES = {"treatment": "offer", "outcome": "converted", "engagement": "engaged", "id": "customer"}
PLANS = {"": Terms(holdout=0.1)}


def log_of(shop: weekly.WeeklyShop, sends: pl.DataFrame, **settings: object) -> pl.DataFrame:
    events = {"conversion": shop.orders, "redemption": shop.redemptions}
    columns = {"id": "customer", "treatment": "offer", "assigned_at": "sent_at", "time": "at"}
    return tl.prepare(sends, events, **columns, window="7d", until=shop.monday, **settings).log


class HurriedShop(weekly.WeeklyShop):
    """Every purchase that the coupon brings is only brought forward."""

    @property
    def truth(self) -> weekly.Truth:
        uplift, lasting, redeemed = super().truth
        return weekly.Truth(uplift - lasting, 0 * lasting, redeemed - lasting)


class FadingShop(weekly.WeeklyShop):
    """The whole effect falls by a tenth of its first size each week, until it is gone."""

    @property
    def truth(self) -> weekly.Truth:
        (uplift, lasting, redeemed), left = super().truth, max(0, 1 - 0.1 * max(self.week, 0))
        return weekly.Truth(left * uplift, left * lasting, redeemed - (1 - left) * uplift)


@dataclass(frozen=True)
class Weekly:
    """So many `weeks` of a random test, and then any that are `quiet`. The promise is for the week after."""

    size: int = 2_000
    weeks: int = 8
    quiet: int = 0
    drift: float = 0.0
    pull_forward: float = 0.0
    follow_up: str = "7d"
    kind: type[weekly.WeeklyShop] = weekly.WeeklyShop
    plans: dict[str, Terms] = field(default_factory=lambda: PLANS)

    def simulate(self, effect: str, seed: int) -> World:
        strength = {"null": 0.0, "constant": 0.5, "varied": 1.0}[effect]
        shop = self.kind(self.size, 3 * seed + EFFECTS.index(effect), strength, self.drift, self.pull_forward)
        shop.test(self.weeks)
        sends = shop.assignments
        for _ in range(self.quiet):
            shop.play(np.zeros(self.size, bool))
        log, true = log_of(shop, sends, customers=shop.customers, follow_up=self.follow_up), shop.truth
        campaign = tl.Campaign(
            log, **ROLES, **{"period": "sent_at"} if self.weeks > 1 else {"ignore": "sent_at"}
        )

        def truth(terms: Terms) -> Truth:
            bill = terms.cost * (np.random.default_rng(seed).random(self.size) < true.redeemed)
            return Truth(["coupon"], true.profit(MARGIN, terms.cost)[:, None], bill[:, None])

        def played(offer: Array) -> pl.DataFrame:
            shop.play(offer > 0)
            return log_of(shop, shop.assignments.tail(self.size)).select("customer", "engaged", "converted")

        return World(
            campaign, shop.customers, lambda terms: tl.Coupon(margin=MARGIN, cost=terms.cost), truth, played
        )


WITH_MONEY = {"money": Terms(tl.Budget(spend=500), cost=4), **PLANS}
WEEKLY_DESIGNS = {
    "steady weeks": Weekly(),
    "shifting weeks": Weekly(drift=0.15, plans=WITH_MONEY),
    "fading weeks": Weekly(kind=FadingShop),
    "pull-forward": Weekly(12_000, weeks=1, quiet=2, pull_forward=0.9, follow_up="21d"),
    "only brought forward": Weekly(
        12_000, weeks=1, quiet=2, pull_forward=1, follow_up="21d", kind=HurriedShop
    ),
    "weeks with drift and pull-forward": Weekly(drift=0.08, pull_forward=0.9, follow_up="21d"),
}
