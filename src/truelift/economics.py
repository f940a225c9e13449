"""Incentives: what a send is expected to cost and to earn."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np

from truelift.arrays import Array
from truelift.feedback import InputError, quoted
from truelift.five_strata import free_riding
from truelift.means import ENGAGED, ENGAGED_OUTCOME, ENGAGED_REVENUE, OUTCOME, REVENUE, Means

Amount: TypeAlias = float | str
PerOffer: TypeAlias = Amount | Mapping[str, Amount]

SHARES_IN_A_COLUMN = (
    "A column is read as money: multiply it by the order's expected value. Or give one percentage for all "
    "rows, such as 40%, with --revenue."
)


def percentage(amount: object) -> float | None:
    """The share that `30%` means, or None for anything else."""
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*", amount) if isinstance(amount, str) else None
    return float(found[1]) / 100 if found else None


def checked_amount(amount: Amount, flag: str) -> Amount:
    if not (isinstance(amount, str) or (isinstance(amount, Real) and 0 <= float(amount) < math.inf)):
        got = amount if isinstance(amount, Real) else type(amount).__name__
        raise InputError(f"{flag} must be zero or more, or a column's name; got {got}.")
    return amount


def for_each_offer(value: PerOffer, offers: Sequence[str], flag: str) -> list[Amount]:
    """One amount for each offer, from a single amount or a mapping by label."""
    if not isinstance(value, Mapping):
        return [value] * len(offers)
    given = {str(label).strip().lower(): amount for label, amount in value.items()}
    if set(given) != {offer.lower() for offer in offers}:
        raise InputError(
            f"{flag} names {quoted(value)}, but the offers are {quoted(offers, 20)}. "
            f"Give {flag} ARM=AMOUNT once for each offer."
        )
    return [given[offer.lower()] for offer in offers]


class Terms(NamedTuple):
    """One offer's amounts."""

    margin: Amount
    cost: Amount
    send_cost: Amount


class Money(NamedTuple):
    """What each send earns and costs, shaped (rows, offers).

    `gross` is the profit before the offer. `spend` is the `payout` of the incentive, and the cost of sending.
    """

    gross: Array
    profit: Array
    payout: Array
    spend: Array


@dataclass(frozen=True, kw_only=True)
class Incentive:
    """The economics of an offer. Use `Coupon` or `Cash`.

    Each amount is a number, or the name of a column. With revenue in the log, `margin` and a
    coupon's `cost` may be a share of the order, such as `"30%"`. With several offers, each may be a
    mapping from the offer's label to its amount.

    Attributes:
        margin: The gross profit of a sale, before any incentive.
        cost: The face value of the incentive.
        send_cost: What every send costs, whatever comes of it.
    """

    margin: PerOffer
    cost: PerOffer = 0.0
    send_cost: PerOffer = 0.0

    needs_purchase: ClassVar[bool]

    def __post_init__(self) -> None:
        for flag, amount in self._amounts():
            by_order = flag == "--margin" or (flag == "--cost" and self.needs_purchase)
            if percentage(amount) is not None and not by_order:
                raise InputError(
                    f"{flag} {amount} is paid without an order, so it cannot be a share of one. Give an "
                    "amount."
                )
            checked_amount(amount, flag)

    def _amounts(self) -> list[tuple[str, Amount]]:
        terms = {"--margin": self.margin, "--cost": self.cost, "--send-cost": self.send_cost}
        return [
            (flag, amount)
            for flag, value in terms.items()
            for amount in (value.values() if isinstance(value, Mapping) else [value])
        ]

    @cached_property
    def columns(self) -> dict[str, str]:
        """The columns that the amounts are read from, each with its flag."""
        return {a: flag for flag, a in self._amounts() if isinstance(a, str) and percentage(a) is None}

    @property
    def uses_revenue(self) -> bool:
        return any(percentage(amount) is not None for _, amount in self._amounts())

    def check(self, offers: Sequence[str], *, revenue: bool) -> None:
        """Refuse, before any long work, amounts that do not suit a campaign."""
        self.terms(offers)
        if not revenue and (shares := [a for _, a in self._amounts() if percentage(a) is not None]):
            raise InputError(
                f"{shares[0]} is a share of the order, but there is no order value. "
                "Fit with --revenue COLUMN, or give an amount."
            )

    def refuse_fractions(self, mean_order: float, largest: Mapping[str, float]) -> None:
        """Refuse an amount such as 0.3, which is too small to be money beside the orders.

        `largest` has the highest value in each column.
        """
        by_order = self.needs_purchase and percentage(self.margin) is not None
        for flag, amount in self._amounts():
            size = largest.get(amount, 0.0) if isinstance(amount, str) else amount
            could_be_share = flag == "--margin" or (flag == "--cost" and by_order)
            if not (could_be_share and 0 < size < min(1, mean_order / 10)):
                continue
            if isinstance(amount, str):
                raise InputError(
                    f"Column {amount!r} is always below 1, so it could hold shares of the order or amounts "
                    f"of money. {SHARES_IN_A_COLUMN}"
                )
            raise InputError(
                f"{flag} {amount:g} could be {100 * amount:g}% of the order, or {amount:g} in money on an "
                f"order of about {mean_order:,.0f}. For the share, give {flag} {100 * amount:g}%. For the "
                "money, fit without --revenue, and give that column to --ignore."
            )

    def terms(self, offers: Sequence[str]) -> list[Terms]:
        """The margin, cost and send cost of each offer."""
        if isinstance(self.margin, Mapping):
            raise InputError("--margin is a sale's profit before any offer. Give it once.")
        costs = for_each_offer(self.cost, offers, "--cost")
        sends = for_each_offer(self.send_cost, offers, "--send-cost")
        return [Terms(self.margin, cost, send) for cost, send in zip(costs, sends, strict=True)]

    def paid_on(self, cost: Amount) -> str:
        """The quantity on which a cost is paid."""
        if not self.needs_purchase:
            return ENGAGED
        return ENGAGED_OUTCOME if percentage(cost) is None else ENGAGED_REVENUE

    def money(
        self, means: Means, offers: Sequence[str], columns: Mapping[str, Array], payout_ratio: float = 1.0
    ) -> Money:
        """`profit = margin * uplift - cost * P(paid) - send_cost`. It is linear in the means.

        `payout_ratio` corrects `P(paid)` in the spend alone. Where a model has too few engaged buyers it also
        has too little uplift, so correcting only the cost would make the profit, and the choices, worse.
        """
        gross, payout, sending = np.empty((3, len(offers), len(means)))
        for a, (margin, cost, send_cost) in enumerate(self.terms(offers)):
            gross[a] = rate(margin, columns) * means.gain(earned_on(margin), a)
            payout[a] = rate(cost, columns) * means.gain(self.paid_on(cost), a)
            sending[a] = rate(send_cost, columns)
        return Money(gross.T, (gross - (payout + sending)).T, payout.T, (payout_ratio * payout + sending).T)

    def waste(self, means: Means, offers: Sequence[str], columns: Mapping[str, Array]) -> Array:
        """The payout to always buyers, who engage and buy under either incentive."""
        costs = (terms.cost for terms in self.terms(offers))
        paid = [
            rate(cost, columns) * free_riding(means, earned_on(cost))[:, a] for a, cost in enumerate(costs)
        ]
        return np.array(paid).T

    def spend_variance(
        self, means: Means, offers: Sequence[str], columns: Mapping[str, Array], order_spread: float
    ) -> Array:
        """Of what one send really costs. `order_spread` is an order's mean square over its squared mean."""
        payout = self.money(means, offers, columns).payout
        chance = means.sent(ENGAGED_OUTCOME if self.needs_purchase else ENGAGED)
        spread = [1 if percentage(terms.cost) is None else order_spread for terms in self.terms(offers)]
        return payout**2 * (spread / chance.clip(min=1e-12) - 1).clip(min=0)


class Coupon(Incentive):
    """Paid when someone takes the offer and buys. In advertising, cost per action.

    Examples:
        >>> tl.Coupon(margin="40%", cost={"small": "10%", "large": "20%"}).uses_revenue
        True
    """

    needs_purchase = True


class Cash(Incentive):
    """Paid when someone takes the offer, whether or not they buy. In advertising, cost per click.

    Examples:
        >>> tl.Cash(margin="basket_profit", cost=2, send_cost=0.05).cost
        2
    """

    needs_purchase = False


def rate(amount: Amount, columns: Mapping[str, Array]) -> float | Array:
    """An amount as a number, or one for each row."""
    if not isinstance(amount, str):
        return amount
    return columns[amount] if (share := percentage(amount)) is None else share


def earned_on(margin: Amount) -> str:
    """The quantity that a margin multiplies."""
    return OUTCOME if percentage(margin) is None else REVENUE
