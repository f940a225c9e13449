"""What each possible send is worth to a model, under an incentive and a budget."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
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
from truelift.policy.constraints import Constraints
from truelift.policy.prices import Demands, Prices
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
        group: Its place among the groups that have a budget, or -1.
        allowed: Which offers it may get, shaped (rows, offers).
    """

    means: Means
    amounts: Mapping[str, Array]
    key: Array
    person: Array
    cluster: Array
    row: Array
    weight: Array | None = None
    fold: Array | None = None
    group: Array | None = None
    allowed: Array | None = None

    @classmethod
    def of(cls, frame: pl.DataFrame, valuation: Valuation, reading: Reading) -> Prospects:
        group = valuation.constraints.group(frame.get_column)
        return cls(
            unpack_means(frame),
            amounts(frame, valuation.incentive, reading),
            key=unpack(frame, KEY),
            person=unpack(frame, PERSON),
            cluster=unpack(frame, CLUSTER),
            row=unpack(frame, ROW),
            weight=unpack(frame, WEIGHT) if WEIGHT in frame.columns else None,
            fold=unpack(frame, FOLD) if FOLD in frame.columns else None,
            group=group,
            allowed=valuation.constraints.allowed(frame.get_column, group, len(frame)),
        )

    @property
    def people(self) -> Array:
        return np.ones(len(self.key)) if self.weight is None else self.weight


@dataclass(frozen=True)
class Valuation:
    """All that turns means into candidates. It holds no fitted part, so it is cheap to pass around.

    Attributes:
        payout_ratio: How much more than predicted the rows that a plan picks are really paid.
        prices: Those that keep the plan within its limits, where it has more than a head count and money.
    """

    menu: Menu
    incentive: Incentive
    budget: Budget
    seed: int
    payout_ratio: float = 1.0
    prices: Prices | None = None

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

    @cached_property
    def constraints(self) -> Constraints:
        return Constraints(self.budget, self.menu)

    @cached_property
    def columns(self) -> list[str]:
        """Those that it reads from each row: the amounts, and what the limits go by."""
        return list(dict.fromkeys([*self.incentive.columns, *self.budget.columns]))

    @property
    def binds(self) -> bool:
        """Whether any of its prices changes the plan."""
        return bool(self.prices and self.prices.by_total.any())

    def ranks_as(self, other: Valuation) -> bool:
        """Whether a valuation of the same amounts makes the same choices at the same cut-off."""
        by_spend = self.budget.on_money or other.budget.on_money
        return self is other or not (
            by_spend or self.prices is not other.prices or self.budget.columns != other.budget.columns
        )

    def money(self, means: Means, amounts: Mapping[str, Array]) -> Money:
        """What predicted means are expected to earn and to cost."""
        return self.accounts.money(means, amounts, self.payout_ratio)

    def guardrail_charge(self, means: Means) -> Array | float:
        """What the limits on guardrails take off each send's worth."""
        limited = zip(
            reversed([*self.budget.guardrail_limits]),
            self.prices.by_total[::-1] if self.prices else (),
            strict=False,
        )
        return sum((price * self.accounts.harm(means, name) for name, price in limited), 0.0)

    def candidates(self, prospects: Prospects, ranking: Ranking, money: Money | None = None) -> Candidates:
        """Each send's gain, less any `prices`. Give the prospects' `money` if it is at hand."""
        if self.prices:
            return self.prices.candidates(self.demands(prospects, ranking, money))
        return self._unpriced(prospects, ranking, money)

    def demands(self, prospects: Prospects, ranking: Ranking, money: Money | None = None) -> Demands:
        sends = self._unpriced(prospects, ranking, money)
        harms = [
            rounded(self.accounts.harm(prospects.means, name).T) for name in self.budget.guardrail_limits
        ]
        group = np.full(len(prospects.key), -1, np.int32) if prospects.group is None else prospects.group
        return Demands(sends, prospects.key, group, np.reshape(harms, (len(harms), *sends.gain.shape)))

    def _unpriced(self, prospects: Prospects, ranking: Ranking, money: Money | None) -> Candidates:
        """The papers' baselines rank by purchases or by uplift, blind to who redeems."""
        money, means = money or self.money(prospects.means, prospects.amounts), prospects.means
        gain = money.profit if ranking == "profit" else money.gross
        if ranking == "purchase":
            buying = self.menu.sent(means, self.accounts.earned_on(means))
            buying = abs(buying) if means.numeric else buying  # An amount to prevent is below zero.
            gain = np.reshape(self.accounts.margin(prospects.amounts), (-1, 1)) * buying
        gain = untied(gain, prospects.key, self.seed)
        gain = eligible(gain, money.profit, money.spend, self.budget, prospects.allowed)
        person = prospects.person if self.budget.per_user else None
        return Candidates(gain.T, money.spend.T, prospects.row, person, prospects.weight)
