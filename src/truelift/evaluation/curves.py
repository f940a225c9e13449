"""Profit at every budget, and the Qini curve."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from truelift.cells import Array
from truelift.evaluation.heldout import HeldOut, Piece
from truelift.evaluation.moments import Estimate, plain
from truelift.evaluation.policies import RULED_OUT, FoldCutoffs, Judge
from truelift.models.method import Ranking

SHARES = np.arange(1, 21) / 20


@dataclass(frozen=True)
class CurvePoint:
    """Sending to the top of a ranking, as means over all the log's rows."""

    share_sent: float
    profit: Estimate
    spend: Estimate
    conversions: Estimate

    def to_dict(self) -> dict[str, Any]:
        return {"share_sent": self.share_sent} | {
            f.name: plain(getattr(self, f.name)) for f in fields(self)[1:]
        }


def curve(held: HeldOut, judge: Judge, ranking: Ranking) -> list[CurvePoint]:
    """From a twentieth of the rows to all of them. Under a money budget, rows rank by return."""
    budget, sends = judge.valuation.budget, judge.candidates(held.sample, ranking)
    if budget.spend is None:
        bars = held.fold_quantiles(sends.best(0.0, budget.per_user)[1], 1 - SHARES).clip(min=RULED_OUT)
        bars[:, -1] = RULED_OUT
        prices = np.zeros_like(bars)
    else:
        prices = held.fold_quantiles((sends.gain / sends.spend.clip(min=1e-12)).max(axis=0), 1 - SHARES)
        prices, bars = prices.clip(min=-1), np.zeros_like(prices)
    steps = [FoldCutoffs(price, bar, budget.per_user) for price, bar in zip(prices.T, bars.T, strict=True)]
    metrics = "sent", "profit", "spend", "conversions"

    def scores(piece: Piece) -> dict[Hashable, Array]:
        own, ledger, fold = judge.candidates(piece, ranking), judge.ledger(piece), piece.rows.fold
        columns: dict[Hashable, Array] = {}
        for place, step in enumerate(steps):
            if not place or budget.spend is not None:
                offer, worth = own.best(step.price[fold], budget.per_user)
                earned = {metric: ledger.of(offer, metric) for metric in metrics}
            sent = worth > step.bar[fold]
            columns |= {(place, metric): sent * values for metric, values in earned.items()}
        return columns

    moments = held.moments(scores)
    points = [[moments.mean((place, metric)) for metric in metrics] for place in range(len(steps))]
    return [CurvePoint(sent.estimate, *rest) for sent, *rest in points]
