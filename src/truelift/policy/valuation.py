"""What each possible send is worth to a model, under an incentive and a budget."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import polars as pl

from truelift.accounts import Accounts, Money
from truelift.arrays import Array
from truelift.campaigns.observing import KEY, WEIGHT
from truelift.economics import SHARES_IN_A_COLUMN, Incentive
from truelift.encoding.rows import CLUSTER, FOLD, PERSON
from truelift.feedback import InputError
from truelift.means import Means
from truelift.menu import Menu
from truelift.models.model import Model, Ranking, fitted
from truelift.policy.budget import Budget
from truelift.policy.candidates import Candidates, eligible, rounded, untied
from truelift.policy.terms import check_terms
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
        fold: Whose fit scored it, where the rows are the log's own.
    """

    means: Means
    amounts: Mapping[str, Array]
    key: Array
    person: Array
    cluster: Array
    row: Array
    weight: Array | None = None
    fold: Array | None = None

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
            fold=unpack(frame, FOLD) if FOLD in frame.columns else None,
        )

    @property
    def people(self) -> Array:
        return np.ones(len(self.key)) if self.weight is None else self.weight


@dataclass(frozen=True)
class Valuation:
    """All that turns means into candidates. It holds no fitted part, so it is cheap to pass around.

    Attributes:
        payout_ratio: How much more than predicted the rows that a plan picks are really paid.
        guardrail_prices: For each guardrail with a limit, the shadow price that keeps the plan within it.
    """

    menu: Menu
    incentive: Incentive
    budget: Budget
    seed: int
    payout_ratio: float = 1.0
    guardrail_prices: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Model, incentive: Incentive, budget: Budget | None, seed: int) -> Valuation:
        menu = check_terms(incentive, budget, fitted(model).layout)
        if budget and budget.per_user and not model.layout.roles.person:
            raise InputError("--per-user needs to know the users. Fit with --user or --id.")
        if Accounts(incentive, menu).by_order:
            if not model.order_sizes:
                raise InputError(
                    "A cap, a minimum order or a single use needs the sizes of discounted orders, and this "
                    "model has none. Fit it again, on a log in which the offer was used."
                )
            menu = replace(menu, order_sizes=model.order_sizes)
        return cls(menu, incentive, budget or Budget(), seed)

    @property
    def offers(self) -> list[str]:
        return list(self.menu.offers)

    @cached_property
    def accounts(self) -> Accounts:
        return Accounts(self.incentive, self.menu)

    def ranks_as(self, other: Valuation) -> bool:
        """Whether a valuation of the same amounts makes the same choices at the same cut-off."""
        by_spend = self.budget.on_money or other.budget.on_money
        return self is other or not (by_spend or self.guardrail_prices != other.guardrail_prices)

    def money(self, means: Means, amounts: Mapping[str, Array]) -> Money:
        """What predicted means are expected to earn and to cost."""
        return self.accounts.money(means, amounts, self.payout_ratio)

    def guardrail_charge(self, means: Means) -> Array | float:
        """What the limits on guardrails take off each send's worth."""
        charges = (price * self.accounts.harm(means, name) for name, price in self.guardrail_prices.items())
        return sum(charges, 0.0)

    def candidates(self, prospects: Prospects, ranking: Ranking, money: Money | None = None) -> Candidates:
        """The papers' baselines rank by purchases or by uplift, blind to who redeems.

        Give the prospects' `money` if it is at hand.
        """
        money, means = money or self.money(prospects.means, prospects.amounts), prospects.means
        gain = money.profit if ranking == "profit" else money.gross
        if ranking == "purchase":
            buying = self.menu.sent(means, self.accounts.earned_on(means))
            buying = abs(buying) if means.numeric else buying  # An amount to prevent is below zero.
            gain = np.reshape(self.accounts.margin(prospects.amounts), (-1, 1)) * buying
        gain = untied(gain, prospects.key, self.seed)
        if self.guardrail_prices:
            gain = gain - rounded(np.asarray(self.guardrail_charge(means)))
        gain = eligible(gain, money.profit, money.spend, self.budget)
        person = prospects.person if self.budget.per_user else None
        return Candidates(gain.T, money.spend.T, prospects.row, person, prospects.weight)
