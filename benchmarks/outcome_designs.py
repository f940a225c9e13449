"""The claims audit's campaigns beyond a plain yes or no: amounts, counts, doses, guardrails and leaks.

Each person has a hidden reluctance to use an offer, and the keener buyers have less of it. The truth is
worked out here, by formulas that share nothing with truelift's own accounts.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from designs import AUDIENCE_ROWS, EFFECTS, Terms, Truth, World, draw_customers, keenness
from scipy.special import expit, ndtri

import truelift as tl
from truelift.arrays import Array

_QUANTILES = ndtri((np.arange(400) + 0.5) / 400)
_LEVELS = np.arange(1.0, 7)


class Happened(NamedTuple):
    engaged: Array
    outcome: Array
    unsubscribed: Array


@dataclass(frozen=True)
class OutcomeDesign:
    """How a log comes about, and the terms of each plan that is made from its one fit.

    Attributes:
        outcome: `bought`; `revenue`, which is mostly zero; or `rides`, which seldom is.
        spread: The standard deviation of the log of an order.
        refunds: The share of orders that are negative.
        dose: Whether the offer is any amount from 1 to 6.
        unsent_use: The share of controls who use an offer: a leak, or a `baseline` offer of their own.
        guardrail: Whether the offer makes some people unsubscribe, the lapsed most of all.
    """

    outcome: str = "bought"
    rows: int = 3_000
    margin: float | str = 20
    spread: float = 0.0
    refunds: float = 0.0
    dose: bool = False
    unsent_use: float = 0.0
    baseline: float = 0.0
    guardrail: bool = False
    plans: dict[str, Terms] = field(default_factory=lambda: {"": Terms()})

    def simulate(self, effect: str, seed: int) -> World:
        rng = np.random.default_rng([seed, EFFECTS.index(effect)])
        log, audience = draw_customers(rng, self.rows, 1), draw_customers(rng, AUDIENCE_ROWS, 1)
        sent = rng.random(self.rows) < (0.75 if self.dose else 0.5)
        dose = sent * (rng.uniform(1, 6, self.rows).round(2) if self.dose else 6.0)
        log = log.with_columns(arm=dose, **_People(self, effect, log).happened(rng, dose)._asdict())
        roles: dict[str, Any] = (
            {"guardrails": ["unsubscribed"]} if self.guardrail else {"ignore": ["unsubscribed"]}
        )
        roles |= {"dose": True, "offers": _LEVELS} if self.dose else {"control": 0}
        campaign = tl.Campaign(
            log, treatment="arm", engagement="engaged", outcome="outcome", id="customer", **roles
        )
        people = _People(self, effect, audience)
        return World(campaign, audience, self.incentive, lambda terms: people.truth(terms, seed))

    def incentive(self, terms: Terms) -> tl.Coupon:
        cost = {"0": self.baseline, "6": terms.cost} if self.baseline and terms.cost else terms.cost
        money = {} if "dose_cost" in terms.money else {"cost": cost}
        return tl.Coupon(margin=self.margin, send_cost=terms.send_cost, **money | terms.money)


@dataclass(frozen=True)
class _People:
    design: OutcomeDesign
    effect: str
    customers: pl.DataFrame

    @property
    def lapsed(self) -> Array:
        return ((self.customers["recency"] > 200) & (self.customers["channel"] != "store")).to_numpy()

    @property
    def alone(self) -> Array:
        """The chance of buying, or the mean of the rides, with no offer."""
        return (0.07 + 0.2 * expit(keenness(self.customers) - 0.5)) * (
            25 if self.design.outcome == "rides" else 1
        )

    @property
    def order(self) -> Array:
        return self.customers["basket"].to_numpy() ** 0.5 * 7

    def taking(self, dose: Array | float) -> Array:
        return np.where(np.greater(dose, 0), 0.3 + 0.05 * np.asarray(dose), self.design.unsent_use)

    def added(self, dose: Array | float) -> Array:
        """For those who use the offer. A leaked code is the full offer."""
        size = {"null": 0, "constant": 1, "varied": 0.25 + 2.5 * self.lapsed}[self.effect]
        depth = np.where(np.greater(dose, 0), dose, 1 if self.design.baseline else 6)
        return size * (0.8 if self.design.outcome == "rides" else 0.12) * np.sqrt(depth / 6)

    def unsubscribing(self, dose: Array | float) -> Array:
        return 0.01 + np.greater(dose, 0) * (0.01 + 0.05 * self.lapsed)

    def happened(self, rng: np.random.Generator, dose: Array) -> Happened:
        design, reluctance = self.design, rng.random(len(dose))
        engaged = reluctance < self.taking(dose)
        mean = self.alone * (1.4 - 0.8 * reluctance) + engaged * self.added(dose)
        if design.outcome == "rides":
            outcome = rng.poisson(mean * rng.gamma(4, 0.25, len(dose)))
        else:
            outcome = (rng.random(len(dose)) < mean) * 1
        if design.outcome == "revenue":
            sizes = self.order * rng.lognormal(-(design.spread**2) / 2, design.spread, len(dose))
            outcome = (outcome * sizes * np.where(rng.random(len(dose)) < design.refunds, -1, 1)).round(2)
        return Happened(engaged, outcome, rng.random(len(dose)) < self.unsubscribing(dose))

    def truth(self, terms: Terms, seed: int) -> Truth:
        design, doses = self.design, _LEVELS if self.design.dose else [6.0]
        sign, incentive = 1 - 2 * design.refunds, design.incentive(terms)
        worth = sign * self.order * 0.4 if design.outcome == "revenue" else float(design.margin)

        def payout(dose: float, outcome: Array) -> Array:
            if isinstance(incentive.cost, str):
                off = outcome * float(incentive.cost.removesuffix("%")) / 100
                if incentive.max_discount:
                    return off.clip(0, incentive.max_discount) * (outcome >= (incentive.min_order or 0))
                return off
            face = terms.money.get("dose_cost", 0) * dose or (
                terms.cost if dose or not design.baseline else design.baseline * bool(terms.cost)
            )
            return face * outcome

        def expected(dose: float) -> tuple[Array, Array]:
            """The gross profit and the payout."""
            k, each = self.taking(dose), payout(dose, np.ones(1))
            if design.outcome == "revenue":
                sizes = np.exp(design.spread * _QUANTILES)
                orders = self.order[:, None] * sizes / sizes.mean()
                each = (
                    (1 - design.refunds) * payout(dose, orders) + design.refunds * payout(dose, -orders)
                ).mean(axis=1)
            used = self.alone * k * (1.4 - 0.4 * k) + k * self.added(dose)
            return worth * (self.alone + k * self.added(dose)), each * used

        gross, paid = expected(0)
        profits, bills = [], []
        for dose in doses:
            engaged, outcome, _ = self.happened(np.random.default_rng(seed), np.full(len(gross), dose))
            gross_if_sent, paid_if_sent = expected(dose)
            profits.append(gross_if_sent - gross - (paid_if_sent - paid) - terms.send_cost)
            bills.append(engaged * payout(dose, outcome) - paid + terms.send_cost)
        harm = (self.unsubscribing(6) - self.unsubscribing(0))[:, None] if design.guardrail else None
        profit = np.column_stack(profits) - (
            0 if harm is None else incentive.guardrail_costs.get("unsubscribed", 0) * harm
        )
        return Truth([f"{dose:g}" for dose in doses], profit, np.column_stack(bills), harm)


def _money(spend: float, **terms: Any) -> dict[str, Terms]:
    """A free offer, which is the hardest null, and one with a cost under a money budget."""
    return {"": Terms(), "money": Terms(tl.Budget(spend=spend), **terms)}


OUTCOME_DESIGNS = {
    "amounts": OutcomeDesign(
        "revenue",
        margin="40%",
        spread=0.9,
        refunds=0.03,
        plans=_money(1_200, money={"cost": "10%"})
        | {
            "cap and minimum": Terms(
                tl.Budget(spend=900), money={"cost": "15%", "max_discount": 10, "min_order": 25}
            )
        },
    ),
    "counts": OutcomeDesign("rides", margin=3, plans=_money(1_000, cost=0.2, money={"uses": "each"})),
    "doses": OutcomeDesign(rows=5_000, dose=True, plans=_money(800, money={"dose_cost": 1})),
    "guardrail": OutcomeDesign(
        guardrail=True,
        plans={
            "priced": Terms(money={"guardrail_costs": {"unsubscribed": 10}}),
            "limited": Terms(tl.Budget(guardrail_limits={"unsubscribed": 80})),
        },
    ),
    "leaked code": OutcomeDesign(unsent_use=0.15, plans=_money(700, cost=4)),
    "no free arm": OutcomeDesign(unsent_use=0.4, baseline=1, plans=_money(800, cost=3)),
}
