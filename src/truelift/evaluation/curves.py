"""Profit at every budget, and the Qini curve."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from truelift.arrays import Array
from truelift.evaluation.evaluator import RULED_OUT, Evaluator
from truelift.evaluation.moments import ZERO, Estimate, Moments, Steps, plain
from truelift.evaluation.scored import Batch
from truelift.models.model import Ranking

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


def curve(evaluator: Evaluator, ranking: Ranking) -> list[CurvePoint]:
    """From a twentieth of the rows to all of them. Under a money budget, rows rank by return."""
    log, valuer = evaluator.log, evaluator.valuer
    budget, sends = valuer.valuation.budget, valuer.candidates(log.sample, ranking)
    if budget.spend is None:
        bars = log.fold_quantiles(sends.best(0.0, budget.per_user)[1], 1 - SHARES).clip(min=RULED_OUT)
        bars[:, -1] = RULED_OUT
        prices = np.zeros_like(bars)
    else:
        prices = log.fold_quantiles((sends.gain / sends.spend.clip(min=1e-12)).max(axis=0), 1 - SHARES)
        prices, bars = prices.clip(min=-1), np.zeros_like(prices)
    metrics, places = ("sent", "profit", "spend", "conversions"), range(len(SHARES))

    def columns(batch: Batch) -> dict[Hashable, Array]:
        candidates, scores, fold = valuer.candidates(batch, ranking), valuer.scores(batch), batch.rows.fold
        found: dict[Hashable, Array] = {}
        for place in places:
            if not place or budget.spend is not None:
                offer, worth = candidates.best(prices[fold, place], budget.per_user)
                earned = scores.under(offer)
            sent = worth > bars[fold, place]
            found |= {(place, metric): sent * earned[metric] for metric in metrics}
        return found | {("everyone", metric): earned[metric] for metric in metrics}

    moments = log.moments(columns)
    return [
        CurvePoint(
            moments.mean((place, "sent")).estimate,
            *(learned_mean(moments, place, metric, "everyone", evaluator.steps) for metric in metrics[1:]),
        )
        for place in places
    ]


def learned_mean(
    moments: Moments, plan: Hashable, metric: str, everyone: Hashable, steps: Mapping[str, Steps]
) -> Estimate:
    """A metric of a plan learned from the other folds. `everyone` names the plan that sends to all."""
    if not (share := moments.mean((plan, "sent")).estimate):
        return ZERO
    gain = {(plan, metric): 1.0, (everyone, metric): -share}
    learned = metric in ("profit", "conversions") and plan != everyone
    return moments.skewed_mean((plan, metric), steps[metric], gain if learned else None)
