"""A simulated shop that sends a coupon every week, with the truth about each send.

Frequent buyers who use the coupon mostly bring a purchase forward. Lapsed bargain hunters are really won,
less so as the weeks pass, while the effect on app users grows.
"""

from __future__ import annotations

import datetime as dt
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import expit

from truelift.arrays import Array

FIRST_MONDAY = dt.datetime(2026, 1, 5, 9)
_WEEK, _HISTORY_WEEKS = dt.timedelta(weeks=1), 26
_BROUGHT_FORWARD_BY = 2  # Weeks, at most.


class Truth(NamedTuple):
    """For each customer: the `uplift` within the week, the part of it that is `lasting`, and the chance that
    a coupon is `redeemed`."""

    uplift: Array
    lasting: Array
    redeemed: Array

    def profit(self, margin: float, cost: float) -> Array:
        return margin * self.lasting - cost * self.redeemed


@dataclass
class WeeklyShop:
    """Call `play` once for each week. Its tables grow as a warehouse's would.

    Attributes:
        size: How many customers it has.
        effect: Scales what the coupon does.
        drift: The share of the effect on bargain hunters that goes each week.
        pull_forward: The share of the effect on frequent buyers that is only brought forward.
        week: The next to be played, from 0.
    """

    size: int = 20_000
    seed: int = 0
    effect: float = 1.0
    drift: float = 0.08
    pull_forward: float = 0.9
    week: int = field(default=-_HISTORY_WEEKS, init=False)

    def __post_init__(self) -> None:
        rng = self._rng = np.random.default_rng(self.seed)
        self._keenness, self._hunter = rng.normal(size=self.size), rng.beta(1.2, 1.8, self.size)
        self._on_app = rng.random(self.size) < 0.3
        self.customers = pl.DataFrame(
            {
                "customer": np.arange(self.size) + 100_000,
                "channel": np.where(self._on_app, "app", rng.choice(["web", "store"], self.size)),
                "region": rng.choice(["north", "south"], self.size),
                "visits_a_month": np.exp(1 + 0.6 * self._keenness + rng.normal(0, 0.1, self.size)).round(1),
                "share_bought_on_sale": self._hunter.round(2),
                "opted_out": rng.random(self.size) < 0.05,
            }
        )
        self._owed = np.zeros((_BROUGHT_FORWARD_BY, self.size))
        self._orders, self._sends = list[pl.DataFrame](), list[pl.DataFrame]()
        for _ in range(_HISTORY_WEEKS):
            self.play(np.zeros(self.size, bool))
        self._sends.clear()

    @property
    def monday(self) -> dt.datetime:
        """When the next week's coupons go out."""
        return FIRST_MONDAY + self.week * _WEEK

    @property
    def _usual(self) -> Array:
        """The chance of buying this week unsent, less what earlier coupons brought forward."""
        season = 1 + 0.15 * np.sin(self.week / 2 + self.seed)
        return (season * (0.02 + 0.4 * expit(3 * (self._keenness - 0.6))) - self._owed[0]).clip(min=0)

    @property
    def truth(self) -> Truth:
        """Of a coupon sent in the next week."""
        frequent, left = expit(5 * (self._keenness - 0.6)), (1 - self.drift) ** max(self.week, 0)
        won = 0.22 * (1 - frequent) * (left * expit(12 * (self._hunter - 0.5)) + (1 - left) * self._on_app)
        hurried = 0.25 * frequent
        uplift, lasting = won + hurried, won + (1 - self.pull_forward) * hurried
        return Truth(self.effect * uplift, self.effect * lasting, self.effect * uplift + 0.5 * self._usual)

    def play(self, send: Array) -> None:
        """One week, in which those customers get the coupon."""
        rng, truth, alone = self._rng, self.truth, self._usual
        draw = rng.random(self.size)
        moved = send & (draw > 1 - truth.uplift)
        bought, redeemed = (
            (draw < alone) | moved,
            moved | (send & (draw < alone) & (rng.random(self.size) < 0.5)),
        )
        self._owed = np.vstack([self._owed[1:], np.zeros(self.size)])
        self._owed += send * (truth.uplift - truth.lasting) / _BROUGHT_FORWARD_BY
        delay = pl.Series(rng.integers(60, 7 * 86_400, self.size) * 10**6).cast(pl.Duration("us"))
        paid = rng.lognormal(3.8, 0.4, self.size).round(2)
        who = self.customers[["customer"]]
        self._orders.append(
            who.with_columns(at=self.monday + delay, paid=paid, with_coupon=redeemed).filter(bought)
        )
        self._sends.append(who.with_columns(sent_at=self.monday, offer=np.where(send, "coupon", "none")))
        self.week += 1

    def test(self, weeks: int) -> None:
        """Some weeks, in each of which a random half get the coupon."""
        for _ in range(weeks):
            self.play(self._rng.random(self.size) < 0.5)

    @property
    def orders(self) -> pl.DataFrame:
        return pl.concat(self._orders)

    @property
    def redemptions(self) -> pl.DataFrame:
        return self.orders.filter("with_coupon").select("customer", "at")

    @property
    def assignments(self) -> pl.DataFrame:
        return pl.concat(self._sends)
