"""The one decision rule, which plans, their evaluation and frozen policies all follow."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.display import figure
from truelift.economics import Money
from truelift.feedback import InputError, counted
from truelift.models.model import Ranking
from truelift.policy.allocation import Cutoff, solve
from truelift.policy.budget import Limits
from truelift.policy.candidates import Usage, of_offer, rounded
from truelift.policy.experiment import Experiment
from truelift.policy.valuation import Prospects, Valuation
from truelift.spelling.values import Reading
from truelift.tables.shards import Shards


@dataclass(frozen=True)
class Decisions:
    """Each row's `offer`, from 1, or 0 for no send, and the `money` of every offer. In an experiment, also
    which rows were `explored`, and each row's chance of each offer."""

    offer: Array
    money: Money
    explored: Array
    propensities: Array | None = None

    @cached_property
    def shown(self) -> Array:
        """The offer that describes each row: the one sent, or else the most profitable."""
        if self.money.profit.shape[1] == 1:
            return np.ones_like(self.offer)
        return np.where(self.offer > 0, self.offer, self.money.profit.argmax(axis=1) + 1)

    @property
    def profit(self) -> Array:
        return rounded(of_offer(self.money.profit, self.shown))

    @property
    def spend(self) -> Array:
        return of_offer(self.money.spend, self.shown)


@dataclass(frozen=True)
class Rule:
    """Send a row its best offer if that clears the `cutoff`, unless the `experiment` draws otherwise."""

    valuation: Valuation
    ranking: Ranking
    cutoff: Cutoff = field(default_factory=Cutoff)
    experiment: Experiment | None = None

    def decide(self, prospects: Prospects) -> Decisions:
        money = self.valuation.money(prospects.means, prospects.amounts)
        candidates = self.valuation.candidates(prospects, self.ranking, money)
        planned = self.cutoff.decide(candidates, self.valuation.budget.per_user)
        if not self.experiment:
            return Decisions(planned, money, np.zeros(len(planned), bool))
        draws = self.experiment.draw(prospects)
        offer = np.where(draws.follows, planned, draws.forced)
        return Decisions(offer, money, draws.forced > 0, self.experiment.propensities(draws, planned))

    def within(self, limits: Limits, scored: Shards, reading: Reading, *, strict: bool = True) -> Rule:
        """With the cut-off that earns most on these rows. Under a cap, a person's must be in one shard.

        Unless `strict`, exploring may use more than the limits, and then nothing else is sent.
        """
        valuation, ranking, experiment = self.valuation, self.ranking, self.experiment

        def competing(frame: pl.DataFrame) -> pl.DataFrame:
            prospects = Prospects.of(frame, valuation, reading)
            candidates = valuation.candidates(prospects, ranking).frame()
            return candidates.filter(experiment.draw(prospects).follows) if experiment else candidates

        def exploring(frame: pl.DataFrame) -> Usage:
            prospects = Prospects.of(frame, valuation, reading)
            forced = experiment.draw(prospects).forced if experiment else np.zeros(len(frame), int)
            return valuation.candidates(prospects, ranking).usage(forced)

        used = scored.total(exploring) if experiment and experiment.explore else Usage()
        if used.sends > limits.sends or used.spend > limits.spend:
            if strict:
                raise InputError(
                    f"--explore alone sends to {counted(round(used.sends))} and spends {figure(used.spend)}, "
                    "which is over the budget. Explore less, or raise the budget."
                )
            return replace(self, cutoff=Cutoff(threshold=np.inf))
        contest = scored.map(competing).keep()
        cutoff = solve(contest, limits, used)
        return replace(self, cutoff=cutoff if limits.per_user else cutoff.centred(contest))
