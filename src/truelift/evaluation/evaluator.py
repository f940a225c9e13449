"""Plans on held-out rows: each fold gets its own share of the budget, and its own cut-off."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from truelift.arrays import Array
from truelift.campaigns.campaign import Campaign
from truelift.economics import Incentive
from truelift.encoding.rows import FOLDS
from truelift.evaluation.moments import Steps
from truelift.evaluation.scored import Batch, ScoredLog
from truelift.five_strata import Chances
from truelift.means import Means
from truelift.models.model import Model, Ranking
from truelift.models.study import Study
from truelift.policy.allocation import Cutoff, decide, solve
from truelift.policy.budget import Budget, Limits
from truelift.policy.candidates import Candidates, of_offer
from truelift.policy.rule import Rule
from truelift.policy.spending import calibrated
from truelift.policy.valuation import Prospects, Valuation
from truelift.spelling.values import Reading
from truelift.tables.shards import LocalShards
from truelift.tables.table import Source

RULED_OUT = -1e38


class Scores(NamedTuple):
    """Doubly robust scores of each send, shaped (rows, offers). They are zero on rows without overlap."""

    sent: Array
    profit: Array
    spend: Array
    conversions: Array
    waste: Array

    def under(self, offer: Array) -> dict[str, Array]:
        """Each of them under these decisions, where 0 is no send."""
        return {metric: of_offer(table, offer) * (offer > 0) for metric, table in self._asdict().items()}


@dataclass(frozen=True)
class CappedCandidates(Candidates):
    """Under a cap, a row competes with its user's other rows, whose own fits saw its outcome.

    So its rivals are scored by the fit that holds it out: `views` has each fit's candidates.
    """

    fold: Any = None
    views: Sequence[Candidates] = ()

    def best(self, price: float | Array, per_user: int | None) -> tuple[Array, Array]:
        offer, worth = super().best(price, None)
        for fold, view in enumerate(self.views if per_user else ()):
            if (inside := self.fold == fold).any():
                folds_price = np.broadcast_to(price, inside.shape)[inside.argmax()]
                worth[inside] = view.best(folds_price, per_user)[1][inside]
        return offer, worth


@dataclass(frozen=True)
class Valuer:
    """Turns held-out rows into candidates, and into what they would really earn. It holds no data."""

    valuation: Valuation
    reading: Reading

    def prospects(self, batch: Batch) -> Prospects:
        return Prospects.of(batch.frame, self.valuation, self.reading)

    def candidates(self, batch: Batch, ranking: Ranking) -> Candidates:
        prospects = self.prospects(batch)
        sends, *views = (
            self.valuation.candidates(replace(prospects, means=means), ranking)
            for means in (batch.predicted, *batch.by_every_fit)
        )
        return CappedCandidates(**vars(sends), fold=batch.rows.fold, views=views) if views else sends

    def scores(self, batch: Batch) -> Scores:
        incentive, offers = self.valuation.incentive, self.valuation.offers
        amounts = self.prospects(batch).amounts
        money = incentive.money(batch.scores, offers, amounts)
        waste = incentive.waste(batch.scores, offers, amounts)
        tables = money.profit, money.spend, batch.scores.uplift, waste
        return Scores(np.ones_like(waste), *(table * batch.supported[:, None] for table in tables))


@dataclass(frozen=True)
class FoldCutoffs:
    """A cut-off for each fold."""

    cutoffs: list[Cutoff]
    per_user: int | None

    @classmethod
    def solve(cls, sends: Candidates, fold: Array, limits: Sequence[Limits]) -> FoldCutoffs:
        """Each fold's `limits` are for all of these rows together, and it gets its share of them."""
        people, cutoffs = np.ones(len(fold)) if sends.weight is None else sends.weight, []
        frame = sends.frame()
        for k, whole in enumerate(limits):
            if isinstance(sends, CappedCandidates):
                cutoffs.append(solve(LocalShards.of(sends.views[k].frame()), whole))
            else:
                share = people[fold == k].sum() / people.sum()
                cutoffs.append(solve(LocalShards.of(frame.filter(fold == k)), whole.scaled(share)))
        return cls(cutoffs, limits[0].per_user)

    def decide(self, sends: Candidates, fold: Array) -> Array:
        price, bar, tie = np.array(
            [(each.shadow_price, each.threshold, each.tie_break) for each in self.cutoffs]
        )[fold].T
        return decide(sends, price, bar, tie, self.per_user)


def only(sends: Candidates, allowed: Array) -> Candidates:
    """The same candidates with all others ruled out. `allowed` broadcasts to (offers, rows)."""
    if isinstance(sends, CappedCandidates):
        sends = replace(sends, views=[only(view, allowed) for view in sends.views])
    return replace(sends, gain=np.where(allowed, sends.gain, RULED_OUT))


@dataclass(frozen=True)
class Evaluator:
    """A scored log, and the plan to judge on it. `limits` are for the log's sample."""

    log: ScoredLog
    valuer: Valuer
    limits: Limits

    @classmethod
    def of(
        cls,
        model: Model,
        log: Campaign | Source,
        incentive: Incentive,
        budget: Budget | None,
        seed: int,
        reading: Reading | None = None,
    ) -> Evaluator:
        """For the plan that these terms give on the log's own rows."""
        valuation = Valuation.of(model, incentive, budget, seed)
        return cls.on(model, Study.for_model(model, log, reading, incentive), valuation)

    @classmethod
    def on(cls, model: Model, study: Study, valuation: Valuation) -> Evaluator:
        scored = scored_for(model, study, valuation)
        people = scored.campaign.people
        plan = calibrated(model, Rule(valuation, model.ranking), scored.shards, people, scored.reading)
        limits = plan.limits.scaled(scored.sampled_share)
        return cls(scored, Valuer(plan.rule.valuation, scored.reading), limits)

    @cached_property
    def candidates(self) -> Candidates:
        """The sample's, by the model's own ranking."""
        return self.valuer.candidates(self.log.sample, self.log.model.ranking)

    @cached_property
    def cutoffs(self) -> FoldCutoffs:
        return FoldCutoffs.solve(self.candidates, self.log.sample.rows.fold, [self.limits] * FOLDS)

    @cached_property
    def offer(self) -> Array:
        """The plan's decisions on the sample."""
        return self.cutoffs.decide(self.candidates, self.log.sample.rows.fold)

    @property
    def share_passed_over(self) -> float:
        """Of the people in the sample whom a cap leaves open, the share that get nothing."""
        allowed = self.candidates.best(0.0, self.limits.per_user)[1] > -np.inf
        return float(np.average(self.offer == 0, weights=self.log.sample.rows.weight * allowed + 1e-300))

    @cached_property
    def steps(self) -> dict[str, Steps]:
        """For each metric, how far one more of the rarer outcome would move its total."""
        batch, incentive = self.log.sample.with_overlap(), self.valuer.valuation.incentive
        rows, offers, amounts = batch.rows, self.log.model.offers, self.valuer.prospects(batch).amounts
        spread = self.log.model.order_spread if incentive.uses_revenue else 1.0
        purchase = sure_purchase(batch.predicted, spread)
        buying_is_rare = np.average(rows.bought, weights=rows.weight) < 0.5
        rarer = rows.weight[rows.bought == buying_is_rare]
        people = (rarer if len(rarer) else rows.weight).mean() / np.asarray(rows.propensity)

        def in_each_arm(worth: Array | float) -> tuple[float, float]:
            """What one event adds among the controls, and under the offer where it adds most."""
            control, offer = ((worth * arms).mean(axis=0).max() for arms in (people[:, :1], people[:, 1:]))
            return float(control), float(offer)

        def moves(worth: Array | float) -> Steps:
            steps = Steps(*in_each_arm(worth))
            return steps if buying_is_rare else steps.reversed

        payout = incentive.money(purchase, offers, amounts).payout
        profit, paid = moves(incentive.money(purchase, offers, amounts).gross), in_each_arm(payout)[1]
        return {
            "profit": Steps(max(profit.down, paid), profit.up, spread),
            "spend": Steps(0.0, paid),
            "conversions": moves(1.0),
            "waste": Steps(paid, moves(payout).down),
        }


def sure_purchase(predicted: Means, spread: float = 1.0) -> Means:
    """Each row surely engages and buys. Its order is `spread` times the usual, as large ones matter most."""
    sure = np.ones((len(predicted), predicted.offers))
    return Chances(0 * sure[:, :1], 0 * sure, 0 * sure, sure).means().with_orders_of(predicted, spread)


def scored_for(model: Model, study: Study, valuation: Valuation) -> ScoredLog:
    """Under a cap, a user's rows are in different folds, so every fit must score them all."""
    roles = model.layout.roles
    return ScoredLog.of(
        model, study, every_fit=bool(valuation.budget.per_user and roles.user and not roles.cluster)
    )
