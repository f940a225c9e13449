"""A lower bound on held-out profit that holds at any sample size."""

from __future__ import annotations

import math

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.evaluation.evaluator import Evaluator, sure_purchase
from truelift.evaluation.scored import Batch, fold_of


def empirical_bernstein(mean: float, variance: float, span: float, n: int, risk: float) -> float:
    """Maurer and Pontil's lower bound on the mean of `n` independent values within a `span`."""
    if n < 2:
        return mean - span
    log = math.log(2 / risk)
    return mean - math.sqrt(2 * variance * log / n) - 7 * span * log / (3 * (n - 1))


def profit_lower_bound(evaluator: Evaluator, risk: float = 0.05) -> float | None:
    """None where an amount is a share of the order, which has no limit, or the rows are weighted.

    The rows of a fold are independent given the other folds, so each fold is bounded with its part
    of the risk. The span is what the amounts and the propensities allow, not what was observed.
    """
    log, valuer, cutoffs = evaluator.log, evaluator.valuer, evaluator.cutoffs
    incentive, offers, ranking = valuer.valuation.incentive, log.model.offers, log.model.ranking
    if incentive.uses_revenue or log.reweighting or log.campaign.roles.weight:
        return None

    def profit(batch: Batch) -> Array:
        return valuer.scores(batch).under(cutoffs.decide(valuer.candidates(batch, ranking), batch.rows.fold))[
            "profit"
        ]

    def widest(frame: pl.DataFrame) -> float:
        batch = Batch(frame, len(offers))
        best = incentive.money(sure_purchase(batch.predicted), offers, valuer.prospects(batch).amounts)
        chance = np.asarray(batch.rows.propensity)
        span = 2 * (best.gross + best.spend) / np.minimum(chance[:, :1], chance[:, 1:])
        totals = pl.DataFrame(
            {"fold": batch.rows.fold, "cluster": batch.rows.cluster, "span": span.max(axis=1)}
        )
        return float(totals.group_by("fold", "cluster").sum()["span"].to_numpy().max(initial=0))

    span = log.with_overlap.shards.gather(widest, max)
    folds = [
        own for _, own in sorted(log.moments_by(lambda batch: {"profit": profit(batch)}, fold_of).items())
    ]
    total = 0.0
    for own in folds:
        n, mean = own.clusters, own.total("profit") / own.clusters
        variance = max(own.products[1, 1] - n * mean**2, 0) / max(n - 1, 1)
        total += n * empirical_bernstein(mean, variance, span, n, risk / len(folds))
    return total / sum(own.rows for own in folds)
