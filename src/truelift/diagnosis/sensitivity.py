"""What a hidden confounder could do to a plan's profit, under the marginal sensitivity model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from truelift.arrays import Array
from truelift.evaluation.evaluator import Valued, surely
from truelift.evaluation.profit import Evaluation
from truelift.five_strata import Chances
from truelift.policy.candidates import of_offer

_GAMMAS = np.geomspace(1, 20, 61)
_MOST_ROWS = 20_000


@dataclass(frozen=True)
class Sensitivity:
    """How many times a hidden factor must change the odds of being sent the offer to erase the profit's
    `estimate`, and the `low` end of its interval. 20 means at least that."""

    estimate: float
    low: float

    def __str__(self) -> str:
        return (
            "A factor missing from the log would have to change the odds of being sent the offer "
            f"{self.estimate:.2f} times to erase the profit, and {self.low:.2f} times to leave it unproven."
        )


def worst_case_loss(values: Array, chances: Array, gamma: float) -> Array:
    """How far each row's mean can fall if each outcome's chance may be off by a factor of `gamma`.

    Both are shaped (rows, outcomes). The worst case piles weight on the lowest outcomes.
    """
    order = values.argsort(axis=1)
    values, chances = (np.take_along_axis(part, order, axis=1) for part in (values, chances))
    lowest = np.diff(chances.cumsum(axis=1).clip(max=1 / (gamma + 1)), prepend=0)
    return ((chances - chances / gamma - lowest * (gamma - 1 / gamma)) * values).sum(axis=1)


def sensitivity_of(evaluation: Evaluation) -> Sensitivity:
    """Only the outcomes in the arms that a row was not in are in doubt."""
    evaluator, profit, sample = evaluation.evaluator, evaluation.profit, evaluation.evaluator.log.sample
    if not len(some := sample.thinned(_MOST_ROWS, np.flatnonzero(evaluator.offer * sample.supported))):
        return Sensitivity(1.0, 1.0)
    batch, offer = sample[some], evaluator.offer[some]
    valued, chance = Valued(batch, evaluator.valuation), np.asarray(batch.rows.propensity)

    def losses(unseen: Array, **events: Array) -> Array:
        """At each gamma, in one arm. Its `events` come with their chances, and otherwise nothing happens."""
        endings = [*(surely(batch.predicted, **{event: 1}) for event in events), surely(batch.predicted)]
        values = np.column_stack([of_offer(valued.money(means).profit, offer) for means in endings])
        chances = np.column_stack([of_offer(event, offer) for event in events.values()])
        chances = np.c_[chances, 1 - chances.sum(axis=1)]
        by_row = [unseen * worst_case_loss(values, chances, gamma) for gamma in _GAMMAS]
        return np.average(by_row, axis=1, weights=batch.rows.weight)

    p = Chances.of(batch.predicted)
    if_sent = losses(1 - of_offer(chance[:, 1:], offer), p01=p.p01, p10=p.p10, p11=p.p11)
    if_unsent = losses(1 - chance[:, 0], mu0=p.mu0)
    loss = (if_sent + if_unsent) * (evaluation.share_sent - evaluation.share_unsupported)
    return Sensitivity(*(float(np.interp(margin, loss, _GAMMAS)) for margin in (profit.estimate, profit.low)))
