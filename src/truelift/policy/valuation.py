"""What each possible send is worth to a model, under an incentive and a budget."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

import numpy as np
import polars as pl

from truelift.cells import Array, Cells
from truelift.data import values
from truelift.data.observing import KEY, WEIGHT
from truelift.data.roles import Roles
from truelift.data.rows import CLUSTER, PERSON
from truelift.data.shards import ROW, pack, unpack
from truelift.data.values import Reading
from truelift.economics import SHARES_IN_A_COLUMN, Cash, Coupon, Incentive, Money, priced
from truelift.feedback import InputError, notice
from truelift.models.method import Ranking
from truelift.models.model import Model, fitted
from truelift.policy.budget import Budget
from truelift.policy.candidates import Candidates, eligible, untied

CELLS = "__cells__"


def pack_cells(cells: Cells, name: str = CELLS) -> list[pl.Series]:
    return pack(**{name: cells.values.reshape(len(cells), np.prod(cells.values.shape[1:]))})


def unpack_cells(frame: pl.DataFrame, offers: int, name: str = CELLS) -> Cells:
    flat = unpack(frame, name)
    return Cells(flat.reshape(len(flat), flat.shape[1] // (1 + 3 * offers), 1 + 3 * offers))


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

    cells: Cells
    amounts: Mapping[str, Array]
    key: Array
    person: Array
    cluster: Array
    row: Array
    weight: Array | None = None

    @classmethod
    def of(cls, frame: pl.DataFrame, valuation: Valuation, reading: Reading) -> Prospects:
        return cls(
            unpack_cells(frame, len(valuation.offers)),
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
    """All that turns cells into candidates. It holds no fitted part, so it is cheap to pass around.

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

    def money(self, cells: Cells, amounts: Mapping[str, Array]) -> Money:
        """What predicted cells are expected to earn and to cost."""
        return self.incentive.money(cells, self.offers, amounts, self.payout_ratio)

    def candidates(self, prospects: Prospects, ranking: Ranking) -> Candidates:
        """The papers' baselines rank by purchases or by uplift, blind to who redeems."""
        money = self.money(prospects.cells, prospects.amounts)
        gain = money.profit if ranking == "profit" else money.gross
        if ranking == "purchase":
            margin, basis = priced(
                self.incentive.terms(self.offers)[0][0], prospects.cells, prospects.amounts
            )
            gain = np.reshape(margin, (-1, 1)) * basis.mu1
        gain = eligible(untied(gain, prospects.key, self.seed), money.profit, money.spend, self.budget)
        person = prospects.person if self.budget.per_user else None
        return Candidates(gain.T, money.spend.T, prospects.row, person, prospects.weight)
