"""What a hidden confounder could do to a plan's profit, under the marginal sensitivity model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.evaluation.evaluator import Valued
from truelift.evaluation.profit import Evaluation
from truelift.evaluation.scored import Batch
from truelift.hashing import uniform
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
    """Only the outcomes in the arms that a row was not in are in doubt.

    How far a row's profit can stray in an arm is read from the residuals of the chosen rows that were in it.
    """
    evaluator, profit, menu = evaluation.evaluator, evaluation.profit, evaluation.evaluator.valuation.menu
    valuation, ranking, cutoffs, log = (
        evaluator.valuation,
        evaluator.log.model.ranking,
        evaluator.cutoffs,
        evaluator.log,
    )
    share, reading = _MOST_ROWS / len(log.campaign) / evaluation.share_sent, log.reading

    def residuals(frame: pl.DataFrame) -> pl.DataFrame:
        batch = Batch(frame, reading)
        valued, rows = Valued(batch, valuation), batch.rows
        offer = cutoffs.decide(valued.candidates(ranking), batch)
        inverse = menu.by_arm(rows.inverse_propensity(1 + batch.predicted.offers))
        weight = np.where(rows.arm == 0, inverse[:, 0], of_offer(inverse[:, 1:], offer))
        surprise = of_offer(valued.scores["profit"] - valued.money(batch.predicted).profit, offer)
        # A row speaks for those like it that were not in its arm: `weight - 1` of them.
        found = {
            "sent": rows.arm > 0,
            "residual": surprise / weight.clip(min=1e-9),
            "people": rows.weight * weight,
        }
        found["unseen"] = rows.weight * (weight - weight * rows.own_propensity)
        return pl.DataFrame(found).filter(
            (offer > 0) & batch.supported & (weight > 0) & (uniform(rows.key, 0, "doubt") < share)
        )

    loss = np.zeros(len(_GAMMAS))
    for _, arm in log.shards.map(residuals).collect().group_by("sent"):
        values, unseen = arm["residual"].to_numpy()[None], arm["unseen"].to_numpy()[None]
        chances = unseen / max(unseen.sum(), 1e-300)
        loss += [
            worst_case_loss(values, chances, gamma)[0] * unseen.sum() / arm["people"].sum()
            for gamma in _GAMMAS
        ]
    if not loss.any():
        return Sensitivity(1.0, 1.0)
    loss *= evaluation.share_sent - evaluation.share_unsupported
    return Sensitivity(*(float(np.interp(margin, loss, _GAMMAS)) for margin in (profit.estimate, profit.low)))
