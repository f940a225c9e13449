"""All that is learned without one fold of a log."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import Features
from truelift.encoding.layout import Layout
from truelift.encoding.rows import Rows
from truelift.means import BY_ORDER, NUMERIC, YES_OR_NO, guardrail
from truelift.models.folds import Predictor, predicted, without_each_fold
from truelift.models.general.guardrails import Guardrails
from truelift.models.lasting import Lasting
from truelift.models.orders import OrderValues


def quantities_of(layout: Layout) -> tuple[str, ...]:
    """What a fold predicts in each arm, in order, before any loss after the window."""
    roles, further = layout.roles, map(guardrail, range(len(layout.roles.guardrails)))
    return *YES_OR_NO, *NUMERIC * roles.numeric, *BY_ORDER * bool(roles.revenue), *further


@dataclass(frozen=True)
class Fold:
    """A method's `predictor` of the outcome and, where the log has them, its revenue, its guardrails and
    what lasts of it."""

    predictor: Predictor
    orders: OrderValues | None = None
    guardrails: Guardrails | None = None
    lasting: Lasting | None = None

    def __call__(self, x: Features) -> Array:
        """The values of `Means`."""
        means = self.predictor.predict(x)
        means = means.with_orders(*self.orders(x)) if self.orders else means
        means = means.adding(self.guardrails(x, means)) if self.guardrails else means
        return (self.lasting(x, means) if self.lasting else means).values


def completed(predictors: Sequence[Predictor], rows: Rows, layout: Layout) -> list[Fold]:
    """Each fold's predictor, with whatever else the log can teach."""
    if rows.revenue is None and rows.guardrails is None:
        return list(map(Fold, predictors))

    def complete(fold: int, training: Rows, rng: np.random.Generator) -> Fold:
        predictor, orders, guardrails = predictors[fold], None, None
        if rows.revenue is not None:
            orders = OrderValues.learn(training, layout, rng)
        if rows.guardrails is not None:
            guardrails = Guardrails.learn(training, layout, predicted(predictor, training.x), rng)
        return Fold(predictor, orders, guardrails)

    return without_each_fold(complete, rows, layout, "Learning further outcomes")
