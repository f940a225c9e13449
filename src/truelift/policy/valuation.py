"""What each possible send is worth to a model, under an incentive and a budget."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.observing import KEY, WEIGHT
from truelift.campaigns.roles import Roles
from truelift.economics import SHARES_IN_A_COLUMN, Cash, Coupon, Incentive, Money, earned_on, rate
from truelift.encoding.rows import CLUSTER, PERSON
from truelift.feedback import InputError, notice
from truelift.means import Means
from truelift.models.model import Model, Ranking, fitted
from truelift.policy.budget import Budget
from truelift.policy.candidates import Candidates, eligible, untied
from truelift.spelling import values
from truelift.spelling.values import Reading
from truelift.tables.shards import ROW, unpack

PREDICTED = "__predicted__"


def pack_means(means: Means, name: str = PREDICTED) -> list[pl.Series]:
    """A column for each quantity in each arm."""
    return [
        pl.Series(f"{name}{quantity} {arm}", column)
        for quantity in means.quantities
        for arm, column in enumerate(means.by_arm(quantity).T)
    ]


def unpack_means(frame: pl.DataFrame, name: str = PREDICTED) -> Means:
    columns = [column for column in frame.columns if column.startswith(name)]
    quantities = tuple(dict.fromkeys(column.removeprefix(name).rpartition(" ")[0] for column in columns))
    values = np.array([unpack(frame, column) for column in columns])
    return Means(quantities, values.reshape(len(quantities), len(columns) // len(quantities), len(frame)).T)


def amounts(frame: pl.DataFrame, incentive: Incentive, reading: Reading) -> dict[str, Array]:
    """The incentive's columns, as money."""
    return {name: money_in(frame[name], reading) for name in incentive.columns}


def money_in(column: pl.Series, reading: Reading) -> Array:
    if not column.dtype.is_numeric() and column.cast(pl.String).str.contains("%", literal=True).any():
        raise InputError(
            f"Column {column.name!r} holds percentages, which could be shares of the order or amounts of "
            f"money. {SHARES_IN_A_COLUMN}"
        )
    return values.amounts(column, reading).to_numpy()


@dataclass(frozen=True)
class Prospects:
    """Scored rows, with all that a decision on them needs.

    Attributes:
        key: Breaks ties.
        person: Whose cap the row counts against.
        cluster: Rows that share it can share a draw.
        row: The position, which tells apart rows that are alike in all else.
        weight: How many people each stands for, where that is not one.
    """

    means: Means
    amounts: Mapping[str, Array]
    key: Array
    person: Array
    cluster: Array
    row: Array
    weight: Array | None = None

    @classmethod
    def of(cls, frame: pl.DataFrame, valuation: Valuation, reading: Reading) -> Prospects:
        return cls(
            unpack_means(frame),
            amounts(frame, valuation.incentive, reading),
            key=unpack(frame, KEY),
            person=unpack(frame, PERSON),
            cluster=unpack(frame, CLUSTER),
            row=unpack(frame, ROW),
            weight=unpack(frame, WEIGHT) if WEIGHT in frame.columns else None,
        )

    @property
    def people(self) -> Array:
        return np.ones(len(self.key)) if self.weight is None else self.weight


def check_terms(incentive: Incentive, budget: Budget | None, offers: list[str], roles: Roles) -> None:
    """Refuse, before any long work, money that does not suit a campaign."""
    if not (isinstance(incentive, Coupon | Cash) and isinstance(budget, Budget | None)):
        raise InputError(
            f"Got {type(incentive).__name__} and {type(budget).__name__}. Give the incentive as "
            "Coupon(margin=..., cost=...) or Cash(...), and then the budget as Budget(share=...)."
        )
    incentive.check(offers, revenue=bool(roles.revenue))
    free = not any(cost or send_cost for _, cost, send_cost in incentive.terms(offers))
    if budget and budget.spend is not None and free:
        raise InputError("--spend limits nothing, as the offer is free. Give its --cost or --send-cost.")
    if len(offers) > 1 and isinstance(incentive.cost, Real) and incentive.cost:
        notice(
            f"Every offer is costed at {incentive.cost:g}. If they differ, give --cost ARM=AMOUNT for each."
        )


@dataclass(frozen=True)
class Valuation:
    """All that turns means into candidates. It holds no fitted part, so it is cheap to pass around.

    `payout_ratio` is how much more than predicted the rows that a plan picks are really paid.
    """

    offers: list[str]
    incentive: Incentive
    budget: Budget
    seed: int
    payout_ratio: float = 1.0

    @classmethod
    def of(cls, model: Model, incentive: Incentive, budget: Budget | None, seed: int) -> Valuation:
        check_terms(incentive, budget, fitted(model).offers, model.layout.roles)
        if budget and budget.per_user and not model.layout.roles.person:
            raise InputError("--per-user needs to know the users. Fit with --user or --id.")
        return cls(model.offers, incentive, budget or Budget(), seed)

    def money(self, means: Means, amounts: Mapping[str, Array]) -> Money:
        """What predicted means are expected to earn and to cost."""
        return self.incentive.money(means, self.offers, amounts, self.payout_ratio)

    def candidates(self, prospects: Prospects, ranking: Ranking, money: Money | None = None) -> Candidates:
        """The papers' baselines rank by purchases or by uplift, blind to who redeems.

        Give the prospects' `money` if it is at hand.
        """
        money = money or self.money(prospects.means, prospects.amounts)
        gain = money.profit if ranking == "profit" else money.gross
        if ranking == "purchase":
            margin = self.incentive.terms(self.offers)[0].margin
            buying = prospects.means.sent(earned_on(margin))
            gain = np.reshape(rate(margin, prospects.amounts), (-1, 1)) * buying
        gain = eligible(untied(gain, prospects.key, self.seed), money.profit, money.spend, self.budget)
        person = prospects.person if self.budget.per_user else None
        return Candidates(gain.T, money.spend.T, prospects.row, person, prospects.weight)
