"""The value of an order, which depends on who buys and may change with the offer."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import Features
from truelift.encoding.layout import Layout
from truelift.encoding.rows import Rows
from truelift.models.engine.priors import EFFORTS
from truelift.models.engine.problem import Head, Problem, loadings
from truelift.models.engine.stages import Stages, Training, fit_stages
from truelift.models.response import by_offer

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
        revenue = np.asarray(orders.revenue)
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
