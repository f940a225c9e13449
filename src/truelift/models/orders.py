"""The value of an order, which depends on who buys and may change with the offer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import Features
from truelift.encoding.layout import Layout
from truelift.encoding.rows import Rows
from truelift.means import ENGAGED_PART, OUTCOME, PURCHASE, REVENUE, Means
from truelift.models.engine.priors import EFFORTS
from truelift.models.engine.problem import Head, Problem, loadings
from truelift.models.engine.stages import Stages, Training, fit_stages
from truelift.models.response import by_offer
from truelift.order_sizes import OrderSizes

_LEAST_ORDERS = 10


def _heads(arm: Array, engaged: Array, offers: int) -> list[Head]:
    return [
        Head("order", np.ones(len(arm)), rank=0),
        Head("sent", arm > 0, sparse=True),
        Head("engaged", engaged, sparse=True),
        *(Head(f"engaged {a}", engaged & rows, sparse=True) for a, rows in by_offer(arm, offers).items()),
    ]


@dataclass(frozen=True)
class OrderValues:
    """The mean order, times a learned factor for each row, arm and engagement."""

    mean: float
    stages: Stages | None
    offers: int

    @classmethod
    def learn(cls, rows: Rows, layout: Layout, rng: np.random.Generator) -> OrderValues:
        orders, offers = rows[rows.bought], len(layout.arms.offers)
        revenue = np.asarray(orders.revenue) / orders.outcome  # Of one unit, where the outcome counts them.
        orders = (
            replace(orders, weight=orders.weight * orders.outcome / orders.outcome.mean())
            if rows.amount is not None and len(orders)
            else orders
        )
        mean = float(np.average(revenue, weights=orders.weight)) if len(orders) else 0.0
        if len(orders) < _LEAST_ORDERS or mean <= 0:
            return cls(mean, None, offers)
        relative = (revenue.clip(min=0) / mean).astype(np.float32)
        weight = orders.weight / max(float(relative.var()), 0.01)
        problem = Problem.of(_heads(orders.arm, orders.engaged, offers), relative, weight)
        fit = fit_stages(Training.of(layout.encoder, orders.x), problem, EFFORTS["normal"], rng, last=True)
        return cls(mean, fit.stages, offers)

    @cached_property
    def _loadings(self) -> Array:
        engaged, arm = np.indices((2, 1 + self.offers)).reshape(2, -1)
        return loadings(_heads(arm, engaged == 1, self.offers)).T.astype(float)

    def __call__(self, x: Features) -> tuple[Array, Array]:
        """An order's value in each arm, when the offer is ignored and when it is used."""
        heads = self.stages(x)[0] if self.stages else np.zeros((len(x), self._loadings.shape[1]))
        values = self.mean * np.exp((self._loadings @ heads.T).clip(-5, 5))
        return values[: 1 + self.offers].T, values[1 + self.offers :].T


def order_spread(rows: Rows, some: Rows, held_out: Means) -> float:
    """How much orders vary: their mean square, over that of what was expected of each.

    `held_out` holds the predictions for `some` of the `rows`.
    """
    if rows.amount is None:
        orders = np.ones(1) if rows.revenue is None else rows.revenue[rows.bought]
        return float((orders**2).mean() / orders.mean() ** 2) if orders.mean() else 1.0
    quantity = OUTCOME if rows.revenue is None else REVENUE
    expected = some.as_sent(held_out.by_arm(quantity) / held_out.by_arm(PURCHASE).clip(min=1e-9))[some.bought]
    residual = some.observed()[quantity][some.bought] - expected
    return 1 + float(residual @ residual / (expected @ expected + 1e-300))


def order_sizes(rows: Rows, held_out: Means, layout: Layout) -> OrderSizes | None:
    """From the rows that were sent an offer and used it, where the log has their amounts."""
    quantity, used = REVENUE if rows.revenue is not None else OUTCOME, rows.engaged & rows.bought
    if (rows.revenue is None and rows.amount is None) or not used.any():
        return None
    expected, redeemed = (
        rows.as_sent(held_out.by_arm(q)) for q in (ENGAGED_PART[quantity], held_out.redeemed)
    )
    amount, orders = rows.observed()[quantity], rows.orders(layout.roles.counts_orders)
    return OrderSizes.of(
        *(part[used] for part in (expected / redeemed.clip(min=1e-12), amount, orders, rows.weight))
    )
