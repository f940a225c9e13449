"""A lower bound on held-out profit that holds at any sample size."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import polars as pl

from truelift.cells import Array, Cells
from truelift.evaluation.heldout import HeldOut, Piece, fold_of
from truelift.evaluation.policies import Judge


def empirical_bernstein(mean: float, variance: float, span: float, n: int, risk: float) -> float:
    """Maurer and Pontil's lower bound on the mean of `n` independent values within a `span`."""
    if n < 2:
        return mean - span
    log = math.log(2 / risk)
    return mean - math.sqrt(2 * variance * log / n) - 7 * span * log / (3 * (n - 1))


def profit_lower_bound(
    held: HeldOut, judge: Judge, profit: Callable[[Piece], Array], risk: float = 0.05
) -> float | None:
    """None where an amount is a share of the order, which has no limit, or the rows are weighted.

    The rows of a fold are independent given the other folds, so each fold is bounded with its part
    of the risk. The span is what the amounts and the propensities allow, not what was observed.
    """
    incentive, offers = judge.valuation.incentive, held.model.offers
    if incentive.uses_revenue or held.weights:
        return None

    def widest(frame: pl.DataFrame) -> float:
        piece = Piece(frame, len(offers))
        won = np.ones((len(piece), len(offers)))
        best = judge.valuation.money(Cells.of(0 * won[:, 0], 0 * won, 0 * won, won), judge.amounts(piece))
        chance = np.asarray(piece.rows.propensity)
        span = 2 * (best.gross + best.spend) / np.minimum(chance[:, :1], chance[:, 1:])
        totals = pl.DataFrame(
            {"fold": piece.rows.fold, "cluster": piece.rows.cluster, "span": span.max(axis=1)}
        )
        return float(totals.group_by("fold", "cluster").sum()["span"].to_numpy().max(initial=0))

    span = held.supported.gather(widest, max)
    folds = [
        own for _, own in sorted(held.moments_by(lambda piece: {"profit": profit(piece)}, fold_of).items())
    ]
    total = 0.0
    for own in folds:
        n, mean = own.clusters, own.total("profit") / own.clusters
        variance = max(own.products[1, 1] - n * mean**2, 0) / max(n - 1, 1)
        total += n * empirical_bernstein(mean, variance, span, n, risk / len(folds))
    return total / sum(own.rows for own in folds)
