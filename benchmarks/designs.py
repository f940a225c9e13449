"""The simulated campaigns of the claims audit. To audit a new feature, add its designs to `DESIGNS`.

Buying is a logistic curve, and the offer adds to its chance in a segment. The default model does not
have that form, as it would not have a real shop's.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy.special import expit, logit

import truelift as tl
from truelift.arrays import Array
from truelift.datasets.simulator import observe
from truelift.economics import Incentive
from truelift.five_strata import Chances

EFFECTS = ("null", "constant", "varied")
AUDIENCE_ROWS = 8_000
MARGIN = 20


@dataclass(frozen=True)
class Terms:
    """What a plan is made under. A free offer with no effect earns exactly zero, the hardest null."""

    budget: tl.Budget = field(default_factory=lambda: tl.Budget(share=0.3))
    cost: float = 0.0
    send_cost: float = 0.0
    holdout: float = 0.0
    explore: float = 0.0
    money: dict[str, Any] = field(default_factory=dict)  # Any other terms of the coupon.


@dataclass(frozen=True)
class Design:
    """How a log comes about, and the terms of each plan that is made from its one fit.

    Attributes:
        confounding: How strongly the features set the chance of a send.
        rules: Whether a few hard rules on the features set both the send rate and the buying.
        waves: Whether a column that the audience lacks sets both the send rate and the buying.
        stores: How many groups were randomised whole, each with its own rate of buying.
        repeats: How many rows each person has. They share an arm, and a keenness that no feature shows.
        copies: Whether those rows are exact copies.
        kept: The share of non-buyers left in the log, with a weight for the rest.
        order_spread: With revenue, the standard deviation of the log of an order.
        churn: Whether the log records the outcome's absence, and its recency as a date.
        roles: What the user says of all that.
    """

    rows: int = 3_000
    treated: float = 0.5
    buy_rate: float = 0.15
    offers: int = 1
    confounding: float = 0.0
    rules: bool = False
    waves: bool = False
    stores: int = 0
    repeats: int = 1
    copies: bool = False
    kept: float = 1.0
    order_spread: float = 0.0
    churn: bool = False
    roles: dict[str, Any] = field(default_factory=lambda: {"id": "customer"})
    plans: dict[str, Terms] = field(default_factory=lambda: {"": Terms()})

    def simulate(self, effect: str, seed: int) -> "World":
        return _simulate(self, effect, seed)


BUDGETS = {
    "": Terms(),
    "no budget": Terms(tl.Budget(), send_cost=1.4),
    "count": Terms(tl.Budget(count=800), cost=4),
    "money": Terms(tl.Budget(spend=1_000), cost=4),
    "money at 5% risk": Terms(tl.Budget(spend=1_000, overspend_risk=0.05), cost=4),
    "least return": Terms(tl.Budget(min_roi=1), cost=4),
    "experiment": Terms(holdout=0.1, explore=0.1),
    "holdout alone": Terms(holdout=0.1, cost=4),
    "limits": Terms(
        tl.Budget(exclude="suppressed", spend_by="channel", spend={"web": 150, "app": 250, "store": 100}),
        cost=4,
    ),
}
DESIGNS = {
    "balanced": Design(plans=BUDGETS),
    "thin control": Design(rows=5_000, treated=0.97, buy_rate=0.02),
    "confounded": Design(confounding=0.8),
    "hard rules": Design(rows=6_000, rules=True),
    "waves": Design(waves=True, roles={"id": "customer", "adjust_for": ["wave"]}),
    "clustered": Design(stores=40, roles={"id": "customer", "cluster": "store"}),
    "weighted": Design(rows=20_000, buy_rate=0.05, kept=0.1, roles={"id": "customer", "weight": "weight"}),
    "repeated people": Design(repeats=5, plans={"": Terms(), "one each": Terms(tl.Budget(per_user=1))}),
    "copies, no id": Design(rows=4_500, repeats=3, copies=True, roles={}),
    "rare outcome": Design(rows=6_000, buy_rate=0.008),
    "heavy revenue": Design(order_spread=1.3, roles={"id": "customer", "revenue": "paid"}),
    "several offers": Design(
        rows=4_500,
        treated=0.67,
        offers=2,
        plans={
            "": Terms(),
            "stock and reach": Terms(
                tl.Budget(cap={"a": 1_000}, eligible={"b": "adult"}, count=2_500, min_sends=2_000),
                holdout=0.1,
                explore=0.05,
            ),
        },
    ),
    "churn, with dates": Design(
        buy_rate=0.8, churn=True, roles={"id": "customer", "goal": "min", "as_of": "today_is"}
    ),
}


class Truth(NamedTuple):
    """What each of the `offers` would add for each row: its expected `profit` and `harm`, and one draw of
    its `bill`. All are shaped (rows, offers)."""

    offers: list[str]
    profit: Array
    bill: Array
    harm: Array | None = None


@dataclass(frozen=True)
class World:
    """A declared log, an audience, and under any terms the incentive and the truth."""

    campaign: tl.Campaign
    audience: pl.DataFrame
    incentive: Callable[[Terms], Incentive]
    truth: Callable[[Terms], Truth]
    played: Callable[[Array], pl.DataFrame] | None = None  # The audience's outcomes under some offers.


def draw_customers(rng: np.random.Generator, people: int, repeats: int) -> pl.DataFrame:
    columns = {
        "customer": rng.choice(10**9, people, replace=False),
        "recency": rng.integers(1, 365, people),
        "basket": rng.lognormal(4, 0.7, people).round(2),
        "visits": rng.poisson(5, people),
        "channel": rng.choice(["web", "app", "store"], people),
    }
    return pl.DataFrame({name: values.repeat(repeats) for name, values in columns.items()})


def keenness(customers: pl.DataFrame) -> Array:
    return ((180 - customers["recency"]) / 160 + 0.5 * (customers["basket"].log() - 4)).to_numpy()


def _by_rule(customers: pl.DataFrame) -> Array:
    recency, basket, visits, channel = map(pl.col, ("recency", "basket", "visits", "channel"))
    rules = (
        (visits >= 5) & (recency < 120) & (channel == "web"),
        (basket > 70) & (recency > 150) & (channel != "web"),
        (basket < 45) & (visits < 5) & recency.is_between(60, 240),
    )
    return customers.select(pl.any_horizontal(rules)).to_series().to_numpy()


def _truth(design: Design, effect: str, customers: pl.DataFrame, hidden: Array) -> Chances:
    """`hidden` multiplies the rarer of buying and not buying. Its mean is one, so the audience needs none."""
    rare = min(design.buy_rate, 1 - design.buy_rate)
    chance = (0.6 * rare + 0.5 * expit(logit(0.8 * rare) + keenness(customers)).clip(max=2 * rare)) * hidden
    if design.rules:
        chance = np.where(_by_rule(customers), 0.45, 0.04)
    alone = (chance if design.buy_rate < 0.5 else 1 - chance)[:, None]
    lapsed = ((customers["recency"] > 200) & (customers["channel"] != "store")).to_numpy()[:, None]
    size = min(0.07, 0.5 * rare) * {"null": 0, "constant": 1, "varied": 0.25 + 2.5 * lapsed}[effect]
    if design.buy_rate > 0.5:  # There must be churners to save.
        size = size * 0.4
    won = size * np.linspace(1, 0.6, design.offers) + 0 * alone
    return Chances(alone, 0.4 * alone + 0 * won, 0.1 * (1 - alone - won), 0.6 * alone + won)


def _simulate(design: Design, effect: str, seed: int) -> World:
    rng = np.random.default_rng([seed, EFFECTS.index(effect)])
    people = design.rows // design.repeats
    log = draw_customers(rng, people, design.repeats)
    person, hidden = np.arange(len(log)) // design.repeats, np.ones(len(log))
    chance = expit(logit(design.treated) + design.confounding * keenness(log))
    draw = rng.random(people)[person]
    if design.repeats > 1:
        hidden = rng.uniform(0.1, 1.9, people)[person]
    if design.rules:
        chance = np.where(_by_rule(log), 0.75, 0.25)
    if design.waves:
        wave = rng.integers(0, 2, len(log))
        log, chance, hidden = log.with_columns(wave=wave), np.array([0.3, 0.75])[wave], 0.6 + 0.8 * wave
    if design.stores:
        store = rng.integers(0, design.stores, len(log))
        draw, hidden = (
            rng.permutation(design.stores)[store] / design.stores,
            rng.uniform(0.3, 1.7, design.stores)[store],
        )
        log = log.with_columns(store=store)
    arm = (draw < chance) * rng.integers(1, design.offers + 1, people)[person]
    engaged, bought = observe(rng, _truth(design, effect, log, hidden), arm)
    if design.copies:
        engaged, bought = (event[:: design.repeats][person] for event in (engaged, bought))
        log = log.drop("customer")
    log = log.with_columns(arm=np.array(["none", "a", "b"])[arm], engaged=engaged, bought=bought)
    if spread := design.order_spread:
        log = log.with_columns(paid=bought * 2.5 * MARGIN * rng.lognormal(-(spread**2) / 2, spread, len(log)))
    if design.kept < 1:
        log = log.with_columns(weight=np.where(bought, 1, 1 / design.kept))
        log = log.filter((bought == 1) | (rng.random(len(log)) < design.kept))

    audience = draw_customers(rng, AUDIENCE_ROWS // design.repeats, design.repeats)
    chances = _truth(design, effect, audience, np.ones(len(audience)))
    audience = audience.with_columns(suppressed=pl.col("recency") > 300, adult=pl.col("visits") > 3)
    if design.churn:
        log = _dated(log.with_columns(bought=1 - pl.col("bought")), "2026-03-01")
        audience = _dated(audience, "2026-09-01")
    campaign = tl.Campaign(log, treatment="arm", engagement="engaged", outcome="bought", **design.roles)
    margin = "40%" if design.order_spread else MARGIN

    def truth(terms: Terms) -> Truth:
        arms = (np.full(len(chances), 1 + a) for a in range(design.offers))
        redeemed = np.column_stack(
            [np.prod(observe(np.random.default_rng(seed), chances, arm), axis=0) for arm in arms]
        )
        profit = MARGIN * chances.uplift - terms.cost * chances.p11 - terms.send_cost
        return Truth(["a", "b"][: design.offers], profit, terms.cost * redeemed + terms.send_cost)

    def played(offer: Array) -> pl.DataFrame:
        engaged, bought = observe(np.random.default_rng([seed, 1]), chances, offer)
        return audience.select("customer", engaged=engaged, bought=bought)

    return World(
        campaign,
        audience,
        lambda t: tl.Coupon(margin=margin, cost=t.cost, send_cost=t.send_cost),
        truth,
        played,
    )


def _dated(table: pl.DataFrame, today: str) -> pl.DataFrame:
    present = pl.lit(today).str.to_date()
    return table.with_columns(today_is=present, last_order=present - pl.duration(days="recency")).drop(
        "recency"
    )
