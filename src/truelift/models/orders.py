"""The value of an order, which depends on who buys and may change with the offer."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import Features
from truelift.encoding.layout import Layout
from truelift.encoding.rows import Rows
from truelift.models.engine.problem import Head, Problem
from truelift.models.engine.stack import EFFORTS, Stack, Training, fit_stack

_LEAST_ORDERS = 10


def _loadings(offers: int) -> Array:
    """For each arm and engagement: a common head, one for being sent, one for engaging, one each offer."""
    arm, engaged = np.indices((offers + 1, 2)).reshape(2, -1)
    own = [engaged * (arm == offer) for offer in range(1, offers + 1) if offers > 1]
    return np.column_stack([np.ones_like(arm), arm > 0, engaged, *own]).astype(np.float32)


@dataclass(frozen=True)
class OrderValues:
    """The mean order, times a learned factor for each row and cell."""

    mean: float
    stack: Stack | None
    offers: int

    @classmethod
    def learn(cls, rows: Rows, layout: Layout, rng: np.random.Generator) -> OrderValues:
        orders, offers = rows[rows.bought], len(layout.arms.offers)
        revenue = np.asarray(orders.revenue)
        mean = float(np.average(revenue, weights=orders.weight)) if len(orders) else 0.0
        if len(orders) < _LEAST_ORDERS or mean <= 0:
            return cls(mean, None, offers)
        relative = (revenue.clip(min=0) / mean).astype(np.float32)
        loading = _loadings(offers)[2 * orders.arm + orders.engaged].T
        heads = [Head(rank=0), *[Head(doubted=True)] * (len(loading) - 1)]
        weight = (orders.weight / max(float(relative.var()), 0.01)).astype(np.float32)
        data, problem = (Training.of(layout.encoder, orders.x), Problem(heads, loading, relative, weight))
        return cls(mean, fit_stack(data, problem, EFFORTS["normal"], rng, last=True)[0], offers)

    def __call__(self, x: Features) -> tuple[Array, Array]:
        """An order's value in each arm, when the offer is ignored and when it is used."""
        loadings = _loadings(self.offers)
        logs = self.stack(x)[0] @ loadings.T if self.stack else np.zeros((len(x), len(loadings)))
        values = self.mean * np.exp(logs.clip(-5, 5))
        return values[:, 0::2], values[:, 1::2]
