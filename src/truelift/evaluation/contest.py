"""A plan and the rivals that it must beat, as columns of scores on held-out rows."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from truelift.arrays import Array
from truelift.encoding.rows import FOLDS
from truelift.evaluation.evaluator import Evaluator, FoldCutoffs, Valuer, only
from truelift.evaluation.scored import Batch
from truelift.models.model import Ranking
from truelift.policy.budget import Limits
from truelift.policy.candidates import Candidates, of_offer

RANKED: dict[str, Ranking] = {"purchase_probability": "purchase", "uplift": "uplift"}


class Mix(NamedTuple):
    """An audience's sends, a row of it: `planned` for each one in the log, and `explored` at random.

    `limited` says whether a budget set how many were planned, or the model did.
    """

    planned: float
    explored: float
    limited: bool

    def of(self, chosen: Array, by_offer: Array) -> Array:
        """A value under the plan's own choices, with that of a random offer for the sends explored."""
        return self.planned * chosen + self.explored * by_offer.mean(axis=1)


@dataclass(frozen=True)
class Contest:
    """The plan and its rivals, each with its cut-offs. It holds no data, so it can be sent to a worker.

    `random_shares` is shaped (folds, offers): the share of rows that get that offer at random.
    """

    valuer: Valuer
    ranking: Ranking
    cutoffs: dict[Hashable, FoldCutoffs]
    random_shares: Array
    mix: Mix

    @classmethod
    def of(cls, evaluator: Evaluator, mix: Mix) -> Contest:
        sample, ranking = evaluator.log.sample, evaluator.log.model.ranking
        rival_limits, no_limits = (
            _rival_limits(evaluator),
            [Limits(per_user=evaluator.limits.per_user)] * FOLDS,
        )
        cutoffs: dict[Hashable, FoldCutoffs] = {"plan": evaluator.cutoffs}
        for name, candidates in _contenders(evaluator.valuer, sample, ranking).items():
            if name != "plan":
                limits = no_limits if name == "unlimited" else rival_limits
                cutoffs[name] = FoldCutoffs.solve(candidates, sample.rows.fold, limits)
        return cls(evaluator.valuer, ranking, cutoffs, _random_shares(evaluator), mix)

    def columns(self, batch: Batch) -> dict[Hashable, Array]:
        """`(plan, metric)` for each plan, `("over", rival)` for the gain over each, and those `left out`."""
        scores, fold, mix = self.valuer.scores(batch), batch.rows.fold, self.mix
        sends, tables = _contenders(self.valuer, batch, self.ranking), scores._asdict()
        offers = {name: self.cutoffs[name].decide(candidates, fold) for name, candidates in sends.items()}
        rivals = {name: scores.under(offer) for name, offer in offers.items()}
        chosen = rivals.pop("plan")
        plan = {metric: mix.of(chosen[metric], table) for metric, table in tables.items()}

        plans: dict[Hashable, dict[str, Array]] = {"plan": plan, "unlimited": rivals.pop("unlimited")}
        gains = {name: mix.planned * (chosen["profit"] - rival["profit"]) for name, rival in rivals.items()}
        for a, everyone in enumerate(scores.profit.T):
            plans["everyone", a] = {metric: table[:, a] for metric, table in tables.items()}
            gains["everyone", a] = plan["profit"] - everyone
            gains["random", a] = mix.planned * (chosen["profit"] - self.random_shares[fold, a] * everyone)

        left_out, predicted = ~batch.supported, sends["plan"].spend.T
        spend = mix.of(of_offer(predicted, offers["plan"]) * chosen["sent"], predicted)
        return {
            **{(name, metric): value for name, metrics in plans.items() for metric, value in metrics.items()},
            **{("over", name): gain for name, gain in gains.items()},
            "left out": left_out,
            ("left out", "sent"): left_out * plan["sent"],
            ("left out", "spend"): left_out * spend,
        }


def _contenders(valuer: Valuer, batch: Batch, ranking: Ranking) -> dict[Hashable, Candidates]:
    """The plan, it with no limit, the other rankings and, with several offers, each one alone.

    Only sends to rows with overlap can be compared, so the rivals choose among those.
    """
    sends, offers = valuer.candidates(batch, ranking), np.arange(batch.offers)[:, None]
    contenders: dict[Hashable, Candidates] = {"plan": sends, "unlimited": sends}
    contenders |= {name: only(valuer.candidates(batch, by), batch.supported) for name, by in RANKED.items()}
    singles = range(batch.offers) if batch.offers > 1 else ()
    return contenders | {a: only(sends, batch.supported & (offers == a)) for a in singles}


def _shares_sent(evaluator: Evaluator, people: Array) -> Array:
    """The share of these people that the plan sends to, in each fold."""
    fold = evaluator.log.sample.rows.fold
    sent, everyone = (np.bincount(fold, weight, FOLDS) for weight in (people * (evaluator.offer > 0), people))
    return sent / everyone.clip(min=1e-300)


def _rival_limits(evaluator: Evaluator) -> list[Limits]:
    """In each fold: the plan's budget or, where it puts less than that to the test, what it does."""
    limits, sample, found = evaluator.limits, evaluator.log.sample, []
    people = sample.rows.weight
    for fold, cutoff in enumerate(evaluator.cutoffs.cutoffs):
        inside = sample.rows.fold == fold
        used = evaluator.candidates.usage(evaluator.offer * (inside & sample.supported))
        whole = people.sum() / max(people[inside].sum(), 1e-200)
        if cutoff.binds and sample.supported[inside].all():
            found.append(limits)
        elif cutoff.shadow_price:
            found.append(replace(limits, spend=used.spend * whole))
        else:
            found.append(replace(limits, sends=used.sends * whole))
    return found


def _random_shares(evaluator: Evaluator) -> Array:
    """As many sends as the plan makes among rows with overlap, unless a budget cannot pay for them."""
    log, priced = evaluator.log, [[bool(cutoff.shadow_price)] for cutoff in evaluator.cutoffs.cutoffs]
    as_many = _shares_sent(evaluator, log.people * log.sample.supported)
    affordable = evaluator.limits.spend / (evaluator.candidates.spend @ log.sample.rows.weight).clip(
        min=1e-200
    )
    return np.minimum(as_many[:, None], np.where(priced, affordable, 1.0))
