"""A plan and the rivals that it must beat, as columns of scores on held-out rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from truelift.arrays import Array
from truelift.encoding.rows import FOLDS
from truelift.evaluation.evaluator import Evaluator, FoldCutoffs, Valued, alone, only, under
from truelift.evaluation.moments import ZERO, Columns, Estimate, Moments, Score, Steps
from truelift.menu import Menu
from truelift.models.model import Ranking
from truelift.policy.budget import Limits
from truelift.policy.candidates import Candidates, of_offer
from truelift.policy.valuation import Valuation

RANKED: dict[str, Ranking] = {"purchase_probability": "purchase", "uplift": "uplift"}
GAIN, LEFT_OUT = "the plan's gain over", "left out"
_SINGLE_DOSES = 8
NEARLY_EVERYONE = 0.995  # A plan that sends one offer to more than this share has not chosen among rows.


class Contender(NamedTuple):
    """A way to choose sends, and the `offer` that it keeps to, if any, counted from 0."""

    name: str
    offer: int | None = None


PLAN, UNLIMITED = Contender("plan"), Contender("unlimited")


class Mix(NamedTuple):
    """An audience's sends, a row of it: `planned` for each one in the log, and `explored` at random.

    `limited` says whether a budget set how many were planned, or the model did. `share_sent` is the
    share of the audience that gets an offer.
    """

    planned: float
    explored: float
    limited: bool
    share_sent: float = 0.0

    def of(self, offer: Array, by_offer: Array) -> Array:
        """A value under the plan's own choices, with that of a random offer for the sends explored."""
        planned = self.planned * under(by_offer, offer)
        return planned + self.explored * by_offer.mean(axis=1) if self.explored else planned


@dataclass(frozen=True)
class Contest:
    """The plan and its rivals, each with its cut-offs. It holds no data, so it can be sent to a worker.

    `random_shares` is shaped (folds, offers): the share of rows that get that offer at random. Only the
    offers in `blanket` are tried on everyone, and at random.
    """

    valuation: Valuation
    ranking: Ranking
    cutoffs: dict[Contender, FoldCutoffs]
    random_shares: Array
    mix: Mix
    blanket: Sequence[int]

    @classmethod
    def against_chance(cls, evaluator: Evaluator, mix: Mix, offer: int) -> Contest:
        """With no rival but one offer, sent to everyone or at random."""
        cutoffs = {PLAN: evaluator.cutoffs}
        return cls(
            evaluator.valuation, evaluator.log.model.ranking, cutoffs, _random_shares(evaluator), mix, [offer]
        )

    @classmethod
    def of(cls, evaluator: Evaluator, mix: Mix) -> Contest:
        sample, rival_limits = evaluator.log.sample, _rival_limits(evaluator)
        no_limits = [Limits(per_user=evaluator.limits.per_user)] * FOLDS
        cutoffs = {PLAN: evaluator.cutoffs}
        cutoffs[UNLIMITED] = FoldCutoffs.solve(evaluator.candidates, sample, no_limits)
        for rival, candidates in _rivals(evaluator.sample, evaluator.candidates):
            cutoffs[rival] = FoldCutoffs.solve(candidates, sample, rival_limits)
        offers = range(len(evaluator.valuation.offers))
        return replace(cls.against_chance(evaluator, mix, 0), cutoffs=cutoffs, blanket=offers)

    def columns(self, valued: Valued) -> Columns:
        """The plans' metrics, the plan's `GAIN` over each rival, and its sends to rows `LEFT_OUT`."""
        batch, mix, full = valued.batch, self.mix, UNLIMITED in self.cutoffs
        sends, scores = valued.candidates(self.ranking), valued.scores
        offer = self.cutoffs[PLAN].decide(sends, batch)
        plan = {metric: mix.of(offer, table) for metric, table in scores.items()}
        columns = valued.earned(UNLIMITED, self.cutoffs[UNLIMITED].decide(sends, batch)) if full else {}
        columns |= {Score(metric, PLAN): column for metric, column in plan.items()}

        rival_profits = {
            rival: under(
                scores["profit"], self.cutoffs[rival].decide(candidates, batch) * (1 + (rival.offer or 0))
            )
            for rival, candidates in (_rivals(valued, sends) if full else ())
        }
        for a in self.blanket:
            everyone, blanket_profit = Contender("everyone", a), scores["profit"][:, a]
            columns |= {Score(metric, everyone): table[:, a] for metric, table in scores.items()}
            columns[Score(GAIN, everyone)] = plan["profit"] - blanket_profit
            rival_profits[Contender("random", a)] = self.random_shares[batch.rows.fold, a] * blanket_profit
        chosen_profit = under(scores["profit"], offer)
        for rival, profit in rival_profits.items():
            columns[Score(GAIN, rival)] = mix.planned * (chosen_profit - profit)

        columns[LEFT_OUT], unjudged = valued.judged.sum(axis=1) == 0, 1.0 * ~valued.judged
        columns[Score("sent", LEFT_OUT)] = mix.of(offer, unjudged)
        columns[Score("spend", LEFT_OUT)] = mix.of(offer, unjudged * sends.spend.T)
        return columns

    def hardest(self, moments: Moments, name: str) -> Contender:
        """Where there is a choice of offer, a baseline gets the one that did best, in hindsight."""
        offers = _single_offers(self.valuation.menu) if name == "best_single_offer" else self.blanket
        rivals = (Contender(name, a) for a in offers)
        return min(rivals, key=lambda rival: moments.total(Score(GAIN, rival)))

    def baselines(self, moments: Moments, steps: Steps) -> dict[str, Estimate]:
        """The plan's gain over each kind of rival. `steps` are those of profit."""
        everyone, random = self.hardest(moments, "everyone"), self.hardest(moments, "random")
        full, several = UNLIMITED in self.cutoffs, len(self.valuation.offers) > 1
        rivals = [random, *map(Contender, RANKED if full else ())]
        if several and full:
            rivals.append(self.hardest(moments, "best_single_offer"))
        elif (
            not several and self.mix.share_sent > NEARLY_EVERYONE
        ):  # Every rival then sends to the same rows.
            return {rival.name: ZERO for rival in (everyone, *rivals)}
        gains = {"everyone": moments.gain(Score(GAIN, everyone), steps.reversed, Score(GAIN, random))}
        for rival in rivals:
            gains[rival.name] = moments.gain(Score(GAIN, rival), steps.either_way, Score(GAIN, rival))
        return gains


def _single_offers(menu: Menu) -> list[int]:
    """Those to try alone. Profit is smooth in the dose, so of many doses a few will do."""
    offers = len(menu.offers)
    tried = min(offers, _SINGLE_DOSES) if menu.doses else offers
    return np.linspace(0, offers - 1, tried).round().astype(int).tolist() if offers > 1 else []


def _rivals(valued: Valued, plan: Candidates) -> Iterator[tuple[Contender, Candidates]]:
    """The other rankings and, with several offers, the `plan` with each one alone.

    Only sends to rows with overlap can be compared, so the rivals choose among those.
    """
    supported = valued.judged.T
    for name, ranking in RANKED.items():
        yield Contender(name), only(valued.candidates(ranking), supported)
    for a in _single_offers(valued.valuation.menu):
        yield Contender("best_single_offer", a), only(alone(plan, a), supported[a])


def _rival_limits(evaluator: Evaluator) -> list[Limits]:
    """In each fold: the plan's budget or, where it puts less than that to the test, what it does."""
    limits, sample, found = evaluator.limits, evaluator.log.sample, []
    people, compared = (
        sample.rows.weight,
        evaluator.offer * of_offer(evaluator.sample.judged, evaluator.offer),
    )
    for fold, (members, cutoff) in enumerate(zip(sample.folds, evaluator.cutoffs.cutoffs, strict=True)):
        used = evaluator.candidates.usage(compared * (sample.rows.fold == fold))
        whole = people.sum() / max(people[members].sum(), 1e-200)
        if cutoff.binds and evaluator.sample.judged[members].all():
            found.append(limits)
        elif cutoff.shadow_price:
            found.append(replace(limits, spend=used.spend * whole))
        else:
            found.append(replace(limits, sends=used.sends * whole))
    return found


def _random_shares(evaluator: Evaluator) -> Array:
    """As many sends as the plan makes among rows with overlap, unless a budget cannot pay for them."""
    sample, priced = evaluator.log.sample, [[bool(c.shadow_price)] for c in evaluator.cutoffs.cutoffs]
    people, fold = sample.people * evaluator.sample.judged.any(axis=1), sample.rows.fold
    sent = np.bincount(fold, people * (evaluator.offer > 0), FOLDS)
    as_many = sent / np.bincount(fold, people, FOLDS).clip(min=1e-300)
    blanket_spend = evaluator.candidates.spend @ sample.rows.weight
    affordable = evaluator.limits.spend / blanket_spend.clip(min=1e-200)
    return np.minimum(as_many[:, None], np.where(priced, affordable, 1.0))
