"""What a plan gains, and what a ranking gains at every budget: the profit curves and the Qini curve."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from truelift.arrays import Array, compiled
from truelift.evaluation.evaluator import RULED_OUT, Evaluator, Valued
from truelift.evaluation.moments import ROWS, ZERO, Estimate, Moments, Score, Steps, cluster_starts, plain
from truelift.evaluation.scored import Batch
from truelift.means import is_guardrail
from truelift.models.model import Ranking
from truelift.policy.allocation import decide

SHARES = np.arange(1, 21) / 20
HEADLINE = ("profit", "spend", "conversions")
_LEARNED = ("profit", "conversions")  # The metrics that a ranking is fitted to raise.
Tables = tuple[Array, ...]  # A tuple's length is known to the compiler, which unrolls the loops over it.


@dataclass(frozen=True)
class Outcome:
    """A plan's gain over sending nothing in each named metric, as means over all the log's rows.

    The metric `waste` is the spend on always buyers, which rests on the five strata.
    """

    share_sent: float
    metrics: dict[str, Estimate]

    @classmethod
    def read(
        cls, moments: Moments, plan: Hashable, steps: Mapping[str, Steps], everyone: Hashable = None
    ) -> Outcome:
        """The metrics in `steps`. For a learned plan, also name the one that sends to `everyone`."""
        share = moments.mean(Score("sent", plan)).estimate

        def estimate(metric: str) -> Estimate:
            score, learned = Score(metric, plan), everyone and metric in _LEARNED
            over_random = {score: 1.0, Score(metric, everyone): -share}
            if everyone and is_guardrail(metric):
                return moments.side_effect(score, steps[metric], over_random)
            return moments.skewed_mean(score, steps[metric], over_random if learned else None)

        return cls(share, {metric: estimate(metric) if share else ZERO for metric in steps})

    @property
    def profit(self) -> Estimate:
        return self.metrics["profit"]

    @property
    def spend(self) -> Estimate:
        return self.metrics["spend"]

    @property
    def conversions(self) -> Estimate:
        return self.metrics["conversions"]

    @property
    def waste(self) -> Estimate:
        return self.metrics["waste"]

    def with_metrics(self, **metrics: Estimate) -> Outcome:
        return replace(self, metrics=self.metrics | metrics)

    def to_dict(self) -> dict[str, object]:
        return {metric: plain(self.metrics[metric]) for metric in HEADLINE} | {"share_sent": self.share_sent}


@dataclass(frozen=True)
class _Ladder:
    """A ranking's cut-offs, shaped (points, folds). One multiplier moves, and the other has a single row."""

    ranking: Ranking
    shadow_prices: Array
    thresholds: Array

    @classmethod
    def of(cls, sample: Valued, ranking: Ranking) -> _Ladder:
        budget, sends = sample.valuation.budget, sample.candidates(ranking)
        if budget.spend is None:
            thresholds = sample.batch.fold_quantiles(sends.best(0.0, budget.per_user)[1], 1 - SHARES)
            thresholds[-1] = RULED_OUT
            return cls(ranking, np.zeros_like(thresholds[:1]), thresholds.clip(min=RULED_OUT))
        returns = (sends.gain / sends.spend.clip(min=1e-12)).max(axis=0)
        shadow_prices = sample.batch.fold_quantiles(returns, 1 - SHARES).clip(min=-1)
        return cls(ranking, shadow_prices, np.zeros_like(shadow_prices[:1]))

    def runs(self, valued: Valued) -> Moments:
        """The moments of each run of points, stacked along two leading axes: its first point and its last."""
        batch, per_user = valued.batch, valued.valuation.budget.per_user
        sends, fold = valued.candidates(self.ranking), batch.rows.fold
        shadow_prices, thresholds = self.shadow_prices.take(fold, axis=1), self.thresholds.take(fold, axis=1)
        offers = np.vstack([decide(sends, price, thresholds, np.inf, per_user) for price in shadow_prices])
        everyone = valued.earned("everyone", sends.best(shadow_prices[-1], None)[0], *_LEARNED)
        common = batch.people.copy(), *(column * batch.people for column in everyone.values())
        scores = tuple(np.multiply(valued.scores[m].T, batch.people, order="C") for m in ("sent", *HEADLINE))
        starts = np.r_[cluster_starts(batch.rows.cluster), len(batch)]
        names = [ROWS, *everyone, *(Score(metric, "point") for metric in ("sent", *HEADLINE))]
        return Moments(names, *_run_moments(offers, common, scores, starts), len(starts) - 1, len(batch))


def curves(evaluator: Evaluator, rankings: Mapping[str, Ranking]) -> dict[str, list[Outcome]]:
    """For each ranking, from a twentieth of the rows to all. Under a money budget, rows rank by return."""
    valuation, steps = evaluator.valuation, {metric: evaluator.steps[metric] for metric in HEADLINE}
    ladders = [_Ladder.of(evaluator.sample, ranking) for ranking in set(rankings.values())]

    def summarise(batch: Batch) -> dict[Ranking, Moments]:
        valued = Valued(batch, valuation)
        return {ladder.ranking: ladder.runs(valued) for ladder in ladders}

    def outcome(runs: Moments, point: int) -> Outcome:
        """Each cluster has just one run that covers the point."""
        stacks = runs.sums, runs.products, runs.cubes
        sums, products, cubes = (stack[: point + 1, point:].sum(axis=(0, 1)) for stack in stacks)
        moments = replace(runs, sums=sums, products=products + np.tril(products, -1).T, cubes=cubes)
        return Outcome.read(moments, "point", steps, "everyone")

    runs = evaluator.log.gather(summarise)
    return {name: [outcome(runs[by], point) for point in range(len(SHARES))] for name, by in rankings.items()}


@compiled
def _run_moments(offers: Array, common: Tables, scores: Tables, starts: Array) -> tuple[Array, Array, Array]:
    """The sums, products (lower triangle) and cubes of `Moments`, for each run of points.

    A cluster's decisions change at only a few points, so its totals are taken once for each run between.
    `offers` is shaped (points, rows). The `common` columns, the weight first, are the same at every point.
    Each of the `scores` is shaped (offers, rows). Cluster `c` has the rows `starts[c] : starts[c + 1]`.
    """
    points, size = len(offers), len(common) + len(scores)
    sums, products = np.zeros((points, points, size)), np.zeros((points, points, size, size))
    cubes, totals = np.zeros((points, points, 3, size)), np.zeros(size)
    run_end = np.full(offers.shape, points - 1, np.int8)  # The last point before a row's decision changes.
    for point in range(points - 2, -1, -1):
        here, after, later = offers[point], offers[point + 1], run_end[point + 1]
        for row in range(len(here)):
            run_end[point, row] = min(later[row], point if here[row] != after[row] else points)
    for cluster in range(len(starts) - 1):
        first = 0
        while first < points:
            last, totals[:] = points - 1, 0
            for row in range(starts[cluster], starts[cluster + 1]):
                last, offer = min(last, run_end[first, row]), offers[first, row]
                for i in range(len(common)):
                    totals[i] += common[i][row]
                for i in range(len(scores)):
                    totals[len(common) + i] += scores[i][offer - 1, row] * (offer > 0)
            for i in range(size):
                total, weight = totals[i], totals[0]
                sums[first, last, i] += total
                cubes[first, last, 0, i] += total**3
                cubes[first, last, 1, i] += total**2 * weight
                cubes[first, last, 2, i] += total * weight**2
                for j in range(i + 1):
                    products[first, last, i, j] += total * totals[j]
            first = last + 1
    return sums, products, cubes
