"""What a send earns and costs, from the means of what people do in each arm.

    profit = margin * lasting uplift - extra payout - extra cost of sending - the guardrails' costs

Each term is the gain over the control, which may be paid too. All are linear in the means, so one formula
serves predictions and doubly robust scores. A payout that depends on each order's size is the exception.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from truelift.arrays import Array
from truelift.economics import Amount, Coupon, Incentive, PerOffer, by_label, percentage
from truelift.five_strata import free_riding
from truelift.means import (
    ENGAGED,
    ENGAGED_OUTCOME,
    ENGAGED_PART,
    LATER,
    LATER_REVENUE,
    OUTCOME,
    REVENUE,
    Means,
    guardrail,
)
from truelift.menu import Menu

Columns: TypeAlias = Mapping[str, Array]


class Rate(NamedTuple):
    """A `number`, times a `column` if one is named. It is money, unless it `is_share` of an amount."""

    number: float
    column: str | None = None
    is_share: bool = False

    @classmethod
    def of(cls, amount: Amount) -> Rate:
        if not isinstance(amount, str):
            return cls(amount)
        return cls(1.0, amount) if (share := percentage(amount)) is None else cls(share, None, True)

    def __call__(self, columns: Columns) -> float | Array:
        return self.number if self.column is None else self.number * columns[self.column]


class Money(NamedTuple):
    """What each send earns and costs, shaped (rows, offers).

    `gross` is the profit before the offer. `spend` is the `payout` of the incentive, and the cost of sending.
    """

    gross: Array
    profit: Array
    payout: Array
    spend: Array


def amount_in(means: Means) -> str:
    """The quantity that a share is taken of."""
    return REVENUE if REVENUE in means.quantities else OUTCOME


@dataclass(frozen=True)
class Accounts:
    """An incentive, applied to a menu. Lists of rates and of payouts begin with the control's."""

    incentive: Incentive
    menu: Menu

    @cached_property
    def margin(self) -> Rate:
        return Rate.of(self.incentive.margin)  # type: ignore[arg-type]

    @cached_property
    def coupon(self) -> Coupon:
        """Its conditions, which cash has none of."""
        return self.incentive if isinstance(self.incentive, Coupon) else Coupon(margin=0)

    @cached_property
    def costs(self) -> list[Rate]:
        """A control that is not named pays as the offer does when it engages, since the code has leaked."""
        incentive, menu = self.incentive, self.menu
        if menu.doses and incentive.cost is None:
            unit = (
                Rate(1.0, None, menu.dose_is_share)
                if incentive.dose_cost is None
                else Rate.of(incentive.dose_cost)
            )
            return [unit._replace(number=unit.number * dose) for dose in menu.doses]
        costs = self._by_offer(incentive.cost or 0.0)
        leaked = costs[0] if menu.engagement and len(set(costs)) == 1 else Rate(0.0)
        return [self._of_control(incentive.cost) or leaked, *costs]

    @cached_property
    def send_costs(self) -> list[Rate]:
        return [
            self._of_control(self.incentive.send_cost) or Rate(0.0),
            *self._by_offer(self.incentive.send_cost),
        ]

    @property
    def names_control(self) -> bool:
        """Whether the control was given a cost of its own."""
        return self._of_control(self.incentive.cost) is not None

    @property
    def paid_baseline(self) -> bool:
        """Whether the control is an offer too, and not the absence of one."""
        return bool(self.costs[0].number and (self.names_control or self.menu.doses))

    @property
    def dose_is_cost(self) -> bool:
        """Whether a dose is itself what the offer costs, as no other cost was given."""
        return self.incentive.cost is None and self.incentive.dose_cost is None

    def _of_control(self, value: PerOffer | None) -> Rate | None:
        amount = by_label(value).get(self.menu.control.lower()) if isinstance(value, Mapping) else None
        return None if amount is None else Rate.of(amount)

    def _by_offer(self, value: PerOffer) -> list[Rate]:
        given = (
            by_label(value)
            if isinstance(value, Mapping)
            else dict.fromkeys(map(str.lower, self.menu.offers), value)
        )
        return [Rate.of(given[offer.lower()]) for offer in self.menu.offers]

    @cached_property
    def by_order(self) -> bool:
        """Whether a payout depends on the size of each order, and not only on their total."""
        coupon, shares = self.coupon, any(cost.is_share for cost in self.costs)
        single_use = shares and coupon.uses == "once" and self.menu.counts_orders
        return coupon.max_discount is not None or bool(coupon.min_order) or single_use

    @property
    def uses_amounts(self) -> bool:
        return self.by_order or any(rate.is_share for rate in (self.margin, *self.costs))

    def earned_on(self, means: Means) -> str:
        """The quantity that the margin multiplies."""
        return amount_in(means) if self.margin.is_share else OUTCOME

    def paid_on(self, cost: Rate, means: Means) -> str:
        """The quantity that a payout goes with."""
        if not self.incentive.needs_purchase:
            return ENGAGED
        if cost.is_share and not self.by_order:
            return ENGAGED_PART[amount_in(means)]
        return ENGAGED_OUTCOME if self.coupon.uses == "each" and not self.by_order else means.redeemed

    def discount(self, cost: Rate, amount: Array, orders: Array) -> Array:
        """What a coupon takes off a logged `amount`, which came from so many equal `orders`."""
        coupon = self.coupon
        once, net = (coupon.uses or ("each" if cost.is_share else "once")) == "once", coupon.logged == "after"
        uses, value = 1 if once else orders, np.full(np.shape(amount), float(cost.number))
        if cost.is_share:
            value = (cost.number * amount / (orders - net * uses * cost.number)).clip(0, coupon.max_discount)
        order = (amount + net * uses * value) / orders
        return uses * value * (order >= (coupon.min_order or 0) * (1 - 1e-9))

    def _unit_cost(self, cost: Rate, columns: Columns) -> float | Array:
        """For each unit that it is paid on. 20% off is a quarter of what is left."""
        return (
            cost.number / (1 - cost.number)
            if cost.is_share and self.coupon.logged == "after"
            else cost(columns)
        )

    def as_paid(self, means: Means) -> Means:
        """With no engagement column, a control that has a cost is an offer that applies itself."""
        return means.applied() if self.costs[0].number and not self.menu.engagement else means

    def _in_each_arm(self, means: Means, quantity: str) -> Sequence[Array]:
        return [means.unsent(quantity)[:, 0], *self.menu.sent(means, quantity).T]

    def payouts(self, means: Means, columns: Columns) -> Array:
        """Shaped (1 + offers, rows)."""
        means, paid = self.as_paid(means), np.empty((len(self.costs), len(means)))
        quantities = [self.paid_on(cost, means) for cost in self.costs]
        events = {quantity: self._in_each_arm(means, quantity) for quantity in set(quantities)}
        sizes = self.menu.order_sizes if self.by_order else None
        amounts = self._in_each_arm(means, ENGAGED_PART[amount_in(means)]) if sizes else ()
        for arm, (cost, quantity) in enumerate(zip(self.costs, quantities, strict=True)):
            event = events[quantity][arm]
            if sizes:
                paid[arm] = event * sizes.mean_of(
                    partial(self.discount, cost), amounts[arm] / event.clip(min=1e-12)
                )
            else:
                paid[arm] = self._unit_cost(cost, columns) * event
        return paid

    def sending(self, columns: Columns, rows: int) -> Array:
        """The extra cost of each send, shaped (offers, rows)."""
        costs = np.empty((len(self.send_costs), rows))
        for arm, cost in enumerate(self.send_costs):
            costs[arm] = cost(columns)
        return costs[1:] - costs[0]

    def money(
        self, means: Means, columns: Columns, payout_ratio: float = 1.0, paid: Array | None = None
    ) -> Money:
        """Give `paid` in place of the `payouts` that the means imply.

        `payout_ratio` corrects the offers' payouts in the spend alone. Where a model has too few engaged
        buyers it also has too little uplift, so correcting only the cost would make profit, and the choices,
        worse.
        """
        paid, earned = self.payouts(means, columns) if paid is None else paid, self.earned_on(means)
        payout, sending, gain = (
            paid[1:] - paid[0],
            self.sending(columns, len(means)),
            self.menu.effect(means, earned).T,
        )
        if self.coupon.logged == "after" and earned == amount_in(means):
            gain = gain + payout
        gross = self.margin(columns) * gain
        if LATER in means.quantities:
            gross = gross + self.later(means, earned, columns).T
        profit = gross - (payout + sending)
        for name, cost in self.incentive.guardrail_costs.items():
            profit -= cost * self.harm(means, name).T
        return Money(gross.T, profit.T, payout.T, (payout_ratio * paid[1:] - paid[0] + sending).T)

    def later(self, means: Means, earned: str, columns: Columns) -> Array:
        """What each send adds to the gross profit after the window, shaped (rows, offers)."""
        return (
            self.margin(columns) * self.menu.effect(means, LATER_REVENUE if earned == REVENUE else LATER).T
        ).T

    def harm(self, means: Means, name: str) -> Array:
        """What each send adds to a guardrail, shaped (rows, offers)."""
        return self.menu.effect(means, guardrail(list(self.menu.guardrails).index(name)))

    def waste(self, means: Means, predicted: Means, columns: Columns) -> Array:
        """The extra payout on what would have been bought anyway, shaped (rows, offers).

        A payout that does not go by the unit is spread evenly over the units that are `predicted`.
        """
        means, predicted, found = self.as_paid(means), self.as_paid(predicted), []
        expected = self.payouts(predicted, columns)[1:] if self.by_order or means.numeric else None
        for a, cost in enumerate(self.costs[1:]):
            whole = amount_in(means) if cost.is_share else OUTCOME
            part, unit_cost = ENGAGED_PART[whole], self._unit_cost(cost, columns)
            if expected is not None and self.paid_on(cost, means) != part:
                units = self.menu.sent(predicted, part)[:, a]
                unit_cost = expected[a] / np.where(abs(units) > 1e-12, units, np.inf)
            anyway = self.menu.by_offer(free_riding(means, whole))[:, a]
            if cost.number and self.costs[0] != cost:  # Those who use the control's offer now get this one.
                anyway = anyway + (1 - self.costs[0].number / cost.number) * means.unsent(part)[:, 0]
            found.append(unit_cost * anyway)
        return np.array(found).T

    def spread(self, cost: Rate, means: Means, order_spread: float) -> float:
        """A payout's mean square over its squared mean. `order_spread` is the same for an amount."""
        if self.by_order and (sizes := self.menu.order_sizes):
            paid = self.discount(cost, sizes.amounts[1:-1], sizes.orders[1:-1])
            return float((paid**2).mean() / ((paid.mean(axis=1) ** 2).mean() + 1e-300))
        return 1.0 if self.paid_on(cost, means) in (ENGAGED, means.redeemed) else order_spread

    def payout_variance(self, means: Means, columns: Columns, order_spread: float) -> Array:
        """Of what one send is really paid, shaped (rows, offers)."""
        chance = self.menu.sent(means, means.redeemed if self.incentive.needs_purchase else ENGAGED)
        spread = [self.spread(cost, means, order_spread) for cost in self.costs[1:]]
        return self.payouts(means, columns)[1:].T ** 2 * (spread / chance.clip(min=1e-12) - 1).clip(min=0)
