"""Incentives: the terms on which an offer costs and earns."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import ClassVar, TypeAlias

from truelift.feedback import InputError, quoted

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


def checked_number(number: object, flag: str) -> None:
    if not (isinstance(number, Real) and 0 <= float(number) < math.inf):
        raise InputError(f"{flag} must be a number, zero or more; got {number!r}.")


def for_each_offer(
    value: PerOffer, offers: Sequence[str], flag: str, others: Sequence[str] = ()
) -> list[Amount]:
    """One amount for each offer, from a single amount or a mapping by label. That may name `others` too."""
    if not isinstance(value, Mapping):
        return [value] * len(offers)
    given, needed = by_label(value), {offer.lower() for offer in offers}
    if not needed <= set(given) <= needed | {label.lower() for label in others}:
        raise InputError(
            f"{flag} names {quoted(value)}, but the offers are {quoted(offers, 20)}. "
            f"Give {flag} ARM=AMOUNT once for each offer."
        )
    return [given[offer.lower()] for offer in offers]


def by_label(amounts: Mapping[str, Amount]) -> dict[str, Amount]:
    return {str(label).strip().lower(): amount for label, amount in amounts.items()}


@dataclass(frozen=True, kw_only=True)
class Incentive:
    """The economics of an offer. Use `Coupon` or `Cash`.

    Each amount is a number, or the name of a column. Where the log has amounts of money, `margin` and a
    coupon's `cost` may be a share of them, such as `"30%"`. `cost` and `send_cost` may be a mapping from each
    offer's label to its amount, which names the control too if that is an offer with a cost of its own.

    Attributes:
        margin: The gross profit of a sale, or of each unit of a numeric outcome, before any incentive.
        cost: The face value of the incentive. By default nothing or, where there are doses, the dose.
        send_cost: What every send costs, whatever comes of it.
        dose_cost: What a dose is multiplied by to give its cost: `"1%"` where a dose of 10 means 10% off, or
            the price where doses are percentages and the log has no amounts.
        guardrail_costs: What one more of a guardrail costs, by its column. It comes off the profit.
    """

    margin: PerOffer
    cost: PerOffer | None = None
    send_cost: PerOffer = 0.0
    dose_cost: Amount | None = None
    guardrail_costs: Mapping[str, float] = field(default_factory=dict, hash=False)

    needs_purchase: ClassVar[bool]

    def __post_init__(self) -> None:
        for flag, amount in self._amounts():
            by_order = flag == "--margin" or (flag in ("--cost", "--dose-cost") and self.needs_purchase)
            if percentage(amount) is not None and not by_order:
                raise InputError(
                    f"{flag} {amount} is paid without an order, so it cannot be a share of one. Give an "
                    "amount."
                )
            checked_amount(amount, flag)
        if isinstance(self.margin, Mapping):
            raise InputError("--margin is a sale's profit before any offer. Give it once.")
        if self.cost is not None and self.dose_cost is not None:
            raise InputError("--cost takes the place of the dose's own. Give it or --dose-cost, not both.")
        for name, cost in self.guardrail_costs.items():
            checked_number(cost, f"--guardrail-cost for {name!r}")

    def _amounts(self) -> list[tuple[str, Amount]]:
        terms = {"--margin": self.margin, "--cost": self.cost, "--send-cost": self.send_cost}
        terms |= {"--dose-cost": self.dose_cost}
        return [
            (flag, amount)
            for flag, value in terms.items()
            for amount in (value.values() if isinstance(value, Mapping) else [value])
            if amount is not None
        ]

    @cached_property
    def columns(self) -> dict[str, str]:
        """The columns that the amounts are read from, each with its flag."""
        return {a: flag for flag, a in self._amounts() if isinstance(a, str) and percentage(a) is None}

    @property
    def uses_revenue(self) -> bool:
        return any(percentage(amount) is not None for _, amount in self._amounts())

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


@dataclass(frozen=True, kw_only=True)
class Coupon(Incentive):
    """Paid when someone takes the offer and buys. In advertising, cost per action.

    Attributes:
        max_discount: The most that a percentage takes off one order.
        min_order: The least order, before the discount, on which it is paid.
        uses: `once`, or on `each` order that a count holds. By default money is paid once, and a percentage
            comes off everything.
        logged: Whether the log's amounts are from `before` the discount, or `after` it.

    Examples:
        >>> tl.Coupon(margin="40%", cost={"small": "10%", "large": "20%"}, max_discount=15).uses_revenue
        True
    """

    max_discount: float | None = None
    min_order: float | None = None
    uses: str | None = None
    logged: str = "before"

    needs_purchase: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag, limit in {"--max-discount": self.max_discount, "--min-order": self.min_order}.items():
            checked_number(0 if limit is None else limit, flag)
        if self.uses not in (None, "once", "each"):
            raise InputError(f"--uses must be once or each; got {self.uses!r}.")
        if self.logged not in ("before", "after"):
            raise InputError(f"--logged must be before or after the discount; got {self.logged!r}.")


class Cash(Incentive):
    """Paid when someone takes the offer, whether or not they buy. In advertising, cost per click.

    Examples:
        >>> tl.Cash(margin="basket_profit", cost=2, send_cost=0.05).cost
        2
    """

    needs_purchase = False
