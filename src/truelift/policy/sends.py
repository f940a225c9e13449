"""What each possible send is worth to a model, under an incentive and a budget."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

import numpy as np

from truelift.cells import Array, Cells
from truelift.data.roles import Roles
from truelift.economics import Cash, Coupon, Incentive, Money, priced
from truelift.feedback import InputError, notice
from truelift.models.method import Ranking
from truelift.models.model import Model, fitted
from truelift.policy.budget import Budget
from truelift.policy.candidates import Candidates, eligible, untied


def check_terms(incentive: Incentive, budget: Budget | None, offers: list[str], roles: Roles) -> None:
    """Refuse, before any long work, money that does not suit a campaign."""
    if not (isinstance(incentive, Coupon | Cash) and isinstance(budget, Budget | None)):
        raise InputError(
            f"Got {type(incentive).__name__} and {type(budget).__name__}. Give the incentive as "
            "Coupon(margin=..., cost=...) or Cash(...), and then the budget as Budget(share=...)."
        )
    incentive.check(offers, revenue=bool(roles.revenue))
    if (
        budget
        and budget.spend is not None
        and not any(cost or send for _, cost, send in incentive.terms(offers))
    ):
        raise InputError("--spend limits nothing, as the offer is free. Give its --cost or --send-cost.")
    if len(offers) > 1 and isinstance(incentive.cost, Real) and incentive.cost:
        notice(
            f"Every offer is costed at {incentive.cost:g}. If they differ, give --cost ARM=AMOUNT for each."
        )


@dataclass(frozen=True)
class Valuation:
    """All that turns cells into candidates. It holds no fitted part, so it is cheap to pass around."""

    offers: list[str]
    arm_rows: list[int]
    order_spread: float
    incentive: Incentive
    budget: Budget
    seed: int

    @classmethod
    def of(cls, model: Model, incentive: Incentive, budget: Budget | None, seed: int) -> Valuation:
        check_terms(incentive, budget, fitted(model).offers, model.layout.roles)
        return cls(model.offers, model.arm_rows, model.order_spread, incentive, budget or Budget(), seed)

    def money(self, cells: Cells, amounts: Mapping[str, Array]) -> Money:
        return self.incentive.money(cells, self.offers, amounts)

    def candidates(
        self,
        cells: Cells,
        amounts: Mapping[str, Array],
        ranking: Ranking,
        keys: Array | None,
        user: Array | None = None,
    ) -> Candidates:
        """The papers' baselines rank by purchases or by uplift, blind to who redeems."""
        money = self.money(cells, amounts)
        gain = money.profit if ranking == "profit" else money.gross
        if ranking == "purchase":
            margin, basis = priced(self.incentive.terms(self.offers)[0][0], cells, amounts)
            gain = np.reshape(margin, (-1, 1)) * basis.mu1
        gain = eligible(untied(gain, keys, self.seed), money.profit, money.spend, self.budget)
        return Candidates(gain.T, money.spend.T, user=user)

    def variance(self, cells: Cells, amounts: Mapping[str, Array], rows: int) -> Array:
        """Each send's part in the variance of the spend on an audience of this many rows.

        It counts the luck of who redeems, and the error in rates that were learned from the log.
        """
        luck = self.incentive.spend_variance(cells, self.offers, amounts, self.order_spread)
        return (luck * (1 + rows / np.array(self.arm_rows[1:]))).T
