"""A lower bound on held-out profit that holds at any sample size."""

from __future__ import annotations

import math

import numpy as np
import polars as pl

from truelift.evaluation.evaluator import Evaluator, Valued, one_purchase
from truelift.evaluation.moments import Columns, Score
from truelift.evaluation.scored import Batch


def empirical_bernstein(mean: float, variance: float, span: float, n: int, risk: float) -> float:
    """Maurer and Pontil's lower bound on the mean of `n` independent values within a `span`."""
    if n < 2:
        return mean - span
    log = math.log(2 / risk)
    return mean - math.sqrt(2 * variance * log / n) - 7 * span * log / (3 * (n - 1))


def profit_lower_bound(evaluator: Evaluator, risk: float = 0.05) -> float | None:
    """Only for unweighted rows, separate offers, and a profit that a yes-or-no outcome alone settles.

    The rows of a fold are independent given the other folds, so each fold is bounded with its part
    of the risk. The span is what the amounts and the propensities allow, not what was observed.
    """
    log, valuation, cutoffs = evaluator.log, evaluator.valuation, evaluator.cutoffs
    ranking, reading, profit = log.model.ranking, log.reading, Score("profit", "plan")
    accounts, roles = valuation.accounts, log.campaign.roles
    unbounded = accounts.uses_amounts or roles.numeric or accounts.incentive.guardrail_costs
    if (
        unbounded
        or accounts.names_control
        or roles.dose
        or log.reweighting
        or roles.weight
        or roles.period
        or log.model.fades
    ):
        return None

    if (evaluator.sample.judged.any(axis=1) != log.sample.supported).any():
        return None

    def earned(batch: Batch) -> Columns:
        valued = Valued(batch, valuation)
        return valued.earned("plan", cutoffs.decide(valued.candidates(ranking), batch), "profit")

    def widest(frame: pl.DataFrame) -> float:
        valued = Valued(Batch(frame, reading), valuation)
        purchase, rows = valued.money(one_purchase(valued.prospects.means)), valued.batch.rows
        propensity = valuation.menu.by_arm(np.asarray(rows.propensity))
        span = 2 * (purchase.gross + purchase.spend) / np.minimum(propensity[:, :1], propensity[:, 1:])
        spans = pl.DataFrame({"fold": rows.fold, "cluster": rows.cluster, "span": span.max(axis=1)})
        return float(spans.group_by("fold", "cluster").sum()["span"].to_numpy().max(initial=0))

    span, total = log.with_overlap.shards.gather(widest, max), 0.0
    folds = log.moments_by(earned, lambda batch: batch.rows.fold)
    for _, fold in sorted(folds.items()):
        n, mean = fold.clusters, fold.total(profit) / fold.clusters
        variance = max(fold.products[1, 1] - n * mean**2, 0) / max(n - 1, 1)
        total += n * empirical_bernstein(mean, variance, span, n, risk / len(folds))
    return total / sum(fold.rows for fold in folds.values())
