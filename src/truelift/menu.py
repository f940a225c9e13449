"""The offers that a plan may choose from, and how they relate to a model's arms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.means import Means
from truelift.order_sizes import OrderSizes

T = TypeVar("T")


@dataclass(frozen=True)
class Menu:
    """All that money needs to know of a campaign.

    Attributes:
        offers: Their labels. An offer's number is its place, from 1.
        mix: Each offer as a weighted mean of the model's, shaped (the model's offers, these). A dose lies
            between two knots. None where they are the model's own.
        doses: The control's, and then each offer's.
        dose_is_share: Whether those are shares of a price, and not money.
        untested: Whether any lies in a gap between the few doses that were tested.
        counts_orders: Whether the outcome counts the orders that a row's revenue came from.
        engagement: Whether the log says who took an offer up. Otherwise each applies itself.
        guardrails: Their columns' names.
    """

    offers: Sequence[str]
    control: str = ""
    mix: Array | None = None
    doses: Sequence[float] | None = None
    dose_is_share: bool = False
    untested: bool = False
    counts_orders: bool = False
    engagement: bool = True
    guardrails: Sequence[str] = ()
    order_sizes: OrderSizes | None = None

    def by_offer(self, sent: Array) -> Array:
        """From a value under each of the model's offers, that under each of these. Rows come first."""
        return sent if self.mix is None else (self.mix.T @ sent.T).T

    def by_arm(self, values: Array) -> Array:
        """The same, for values that begin with the control's."""
        return values if self.mix is None else np.column_stack([values[:, 0], self.by_offer(values[:, 1:])])

    def neighbours(self) -> list[Menu]:
        """Where a dose is untested: as if each acted as the tested one below it, and as the one above."""
        if self.mix is None or not self.untested:
            return []
        below, above = (self.mix > 0).argmax(axis=0), len(self.mix) - 1 - (self.mix[::-1] > 0).argmax(axis=0)
        return [replace(self, mix=np.eye(len(self.mix))[:, knots]) for knots in (below, above)]

    def in_order(self, values: Sequence[T]) -> dict[str, T]:
        """A value for each offer, in the order in which they are shown: by dose, or else by name."""
        pairs = list(zip(self.offers, values, strict=True))
        return dict(pairs if self.doses else sorted(pairs, key=lambda pair: pair[0]))

    def decided(self, offer: Array) -> dict[str, pl.Series]:
        """The columns of each row's `offer`, which is 0 for no send, and of its `dose` in the log's units."""
        columns = {"offer": pl.Series([None, *self.offers]).gather(offer)}
        if self.doses:
            doses = [
                float(label.removesuffix("%")) / (100 if "%" in label else 1)
                for label in (self.control, *self.offers)
            ]
            columns["dose"] = pl.Series(doses).gather(offer)
        return columns

    def sent(self, means: Means, quantity: str) -> Array:
        return self.by_offer(means.sent(quantity))

    def effect(self, means: Means, quantity: str) -> Array:
        return self.by_offer(means.effect(quantity))

    def parts(self, offer: Array, arms: int) -> Array:
        """How much of each row's offer each of the model's is, shaped (the model's offers, rows)."""
        return (np.eye(arms) if self.mix is None else self.mix)[:, offer - 1] * (offer > 0)

    def chosen(self, means: Means, offer: Array) -> Means:
        """With just one offer: each row's own."""
        if means.offers == 1:
            return means
        sent = np.einsum("qar,ar->qr", means.values.T[:, 1:], self.parts(offer, means.offers))
        return Means(means.quantities, np.stack([means.values.T[:, 0], sent], axis=1).T)
