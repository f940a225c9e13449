"""How well a score ranks rows by uplift, over every budget at once.

Send to the top share `q` by the score, and the extra outcome a row is `G(q)`: the uplift curve. A row with a
share `u` of the rows above it is in that curve for `1 - u` of the way. So both areas are weighted means of
doubly robust scores, as in Yadlowsky and others (2025), and get intervals as any other mean does.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from truelift.arrays import Array
from truelift.display import Block
from truelift.evaluation.evaluator import Evaluator, Valued
from truelift.evaluation.moments import Columns, Estimate, Score
from truelift.evaluation.scored import Batch
from truelift.means import OUTCOME
from truelift.policy.candidates import of_offer, rounded

Scorer = Callable[[Valued], Array]


@dataclass(frozen=True)
class Areas:
    """In the outcome's units, for each row of the log.

    Attributes:
        auuc: The area under the uplift curve. A random ranking has half of the average uplift.
        qini: The Qini coefficient: the area between that curve and a random ranking's. Zero is no better.

    Examples:
        >>> areas = tl.diagnose(model, campaign, coupon).areas
        >>> areas.qini.low < areas.qini.estimate < areas.qini.high
        True
    """

    auuc: Estimate
    qini: Estimate


def by_uplift(valued: Valued) -> Array:
    """The model's own score."""
    return rounded(valued.valuation.menu.effect(valued.prospects.means, OUTCOME).max(axis=1))


def areas(evaluator: Evaluator, scorers: Mapping[str, Scorer]) -> dict[str, Areas]:
    """With several offers, each row gets the one that the model expects most uplift of."""
    valuation, steps = evaluator.valuation, evaluator.steps["conversions"]
    ranks = {
        name: _Ranks.of(evaluator.sample.batch, scorer(evaluator.sample)) for name, scorer in scorers.items()
    }

    def scores(batch: Batch) -> Columns:
        valued, menu = Valued(batch, valuation), valuation.menu
        best = menu.effect(batch.predicted, OUTCOME).argmax(axis=1) + 1
        uplift, columns = of_offer(menu.effect(batch.scores, OUTCOME), best) * batch.supported, Columns()
        for name, scorer in scorers.items():
            below = ranks[name].share_below(batch, scorer(valued))
            columns |= {Score("auuc", name): below * uplift, Score("qini", name): (below - 0.5) * uplift}
        return columns

    moments, half = evaluator.log.moments(scores), steps._replace(down=steps.down / 2, up=steps.up / 2)

    def read(name: str) -> Areas:
        learned = Score("qini", name) if scorers[name] is by_uplift else None
        auuc = moments.gain(Score("auuc", name), steps, learned)
        return Areas(auuc, moments.gain(Score("qini", name), half.either_way, learned))

    return {name: read(name) for name in scorers}


def areas_block(found: Mapping[str, Areas]) -> Block:
    rows = [(name, *(area.auuc * 1000).cells(), *(area.qini * 1000).cells()) for name, area in found.items()]
    header = "", "area (AUUC)", "95% interval", "Qini coefficient", "95% interval"
    return Block("Ranking by uplift, per 1,000 rows", header, rows)


@dataclass(frozen=True)
class _Ranks:
    """In each fold: the sample's scores in order, and the share of its people below each place."""

    scores: list[Array]
    shares: list[Array]

    @classmethod
    def of(cls, sample: Batch, score: Array) -> _Ranks:
        orders = [members[score[members].argsort()] for members in sample.folds]
        people = [np.r_[0, sample.rows.weight[order].cumsum()] for order in orders]
        return cls([score[order] for order in orders], [part / max(part[-1], 1e-300) for part in people])

    def share_below(self, batch: Batch, score: Array) -> Array:
        """Half of any ties count."""
        below = np.empty(len(batch))
        for members, scores, shares in zip(batch.folds, self.scores, self.shares, strict=True):
            order = members[score[members].argsort()]  # Searching in order is several times faster.
            below[order] = (
                sum(shares[scores.searchsorted(score[order], side)] for side in ("left", "right")) / 2
            )
        return below
