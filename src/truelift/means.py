"""What is expected of each row in each arm: the one shape of predictions, observations and scores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from truelift.arrays import Array

# The quantities. One that starts with `engaged_` is multiplied by engagement, so it is a part of the other.
ENGAGED, OUTCOME, ENGAGED_OUTCOME = YES_OR_NO = ("engaged", "outcome", "engaged_outcome")
REVENUE, ENGAGED_REVENUE = BY_ORDER = ("revenue", "engaged_revenue")
PURCHASE, ENGAGED_PURCHASE = NUMERIC = ("purchase", "engaged_purchase")  # Whether a number is above zero.
LATER, LATER_REVENUE = (
    "later",
    "later_revenue",
)  # What an offer adds after the window, where its effect fades.
ENGAGED_PART = {OUTCOME: ENGAGED_OUTCOME, REVENUE: ENGAGED_REVENUE, PURCHASE: ENGAGED_PURCHASE}


def guardrail(place: int) -> str:
    """The quantity of a further outcome."""
    return f"guardrail {place}"


def is_guardrail(quantity: str) -> bool:
    return quantity.startswith("guardrail ")


@dataclass(frozen=True)
class Means:
    """`E[quantity | row, arm]`, with `values` shaped (rows, arms, quantities). Arm 0 is the control.

    Profit is linear in these, so one formula serves a model's predictions and doubly robust scores.
    """

    quantities: tuple[str, ...]
    values: Array

    @classmethod
    def stack(cls, by_name: Mapping[str, Array]) -> Means:
        """From each quantity's means, shaped (rows, arms). Each column is kept contiguous, for speed."""
        return cls(tuple(by_name), np.array([means.T for means in by_name.values()], float).T)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Array | slice) -> Means:
        return Means(self.quantities, self.values[rows])

    @property
    def offers(self) -> int:
        return self.values.shape[1] - 1

    @property
    def numeric(self) -> bool:
        """Whether the outcome is an amount or a count."""
        return PURCHASE in self.quantities

    @property
    def redeemed(self) -> str:
        """The quantity that is one where a row engages and buys."""
        return ENGAGED_PURCHASE if self.numeric else ENGAGED_OUTCOME

    def adding(self, by_name: Mapping[str, Array]) -> Means:
        """With further quantities, or other values for some."""
        return Means.stack({quantity: self.by_arm(quantity) for quantity in self.quantities} | {**by_name})

    def applied(self) -> Means:
        """As if the control had an offer too, that applied itself."""
        means = Means(self.quantities, self.values.copy())
        means.unsent(ENGAGED)[:] = 1
        for whole in ENGAGED_PART.keys() & self.quantities:
            means.unsent(ENGAGED_PART[whole])[:] = self.unsent(whole)
        return means

    def by_arm(self, quantity: str) -> Array:
        """Shaped (rows, arms)."""
        return self.values[:, :, self.quantities.index(quantity)]

    def unsent(self, quantity: str) -> Array:
        """In the control, shaped (rows, 1)."""
        return self.by_arm(quantity)[:, :1]

    def sent(self, quantity: str) -> Array:
        """Under each offer, shaped (rows, offers)."""
        return self.by_arm(quantity)[:, 1:]

    def effect(self, quantity: str) -> Array:
        """What each offer adds to the control, shaped (rows, offers)."""
        return self.sent(quantity) - self.unsent(quantity)

    def gain(self, quantity: str, offer: int) -> Array:
        """The `effect` of one offer, counted from 0."""
        by_arm = self.by_arm(quantity)
        return by_arm[:, 1 + offer] - by_arm[:, 0]

    @property
    def uplift(self) -> Array:
        return self.effect(OUTCOME)

    def with_sizes(self, ignoring: Array | float, engaging: Array | float) -> Means:
        """From the chances of a purchase, a numeric outcome that has these sizes when there is one."""
        purchase, redeemed = self.by_arm(OUTCOME), self.by_arm(ENGAGED_OUTCOME)
        amounts = {OUTCOME: (purchase - redeemed) * ignoring + redeemed * engaging}
        amounts |= {ENGAGED_OUTCOME: redeemed * engaging, PURCHASE: purchase, ENGAGED_PURCHASE: redeemed}
        return self.adding(amounts)

    def with_orders(self, ignoring: Array | float, engaging: Array | float) -> Means:
        """With revenue, from the value of an order when the offer is ignored and when it is used."""
        engaged_revenue = self.by_arm(ENGAGED_OUTCOME) * engaging
        revenue = (self.by_arm(OUTCOME) - self.by_arm(ENGAGED_OUTCOME)) * ignoring + engaged_revenue
        return self.adding({REVENUE: revenue, ENGAGED_REVENUE: engaged_revenue})

    def with_orders_of(self, other: Means, scale: float = 1.0) -> Means:
        """With `scale` times the order values that `other` expects, if it has revenue."""
        if REVENUE not in other.quantities:
            return self
        engaged, engaged_revenue = other.by_arm(ENGAGED_OUTCOME), other.by_arm(ENGAGED_REVENUE)
        ignoring = (other.by_arm(REVENUE) - engaged_revenue) / (other.by_arm(OUTCOME) - engaged).clip(1e-12)
        return self.with_orders(scale * ignoring, scale * engaged_revenue / engaged.clip(1e-12))
