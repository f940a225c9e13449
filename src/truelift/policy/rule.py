"""The one decision rule, which a plan and a frozen policy both follow."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.display import figure
from truelift.feedback import InputError, counted
from truelift.models.method import Ranking
from truelift.policy.allocation import Cutoff, solve
from truelift.policy.budget import Limits
from truelift.policy.candidates import Usage
from truelift.policy.experiment import Experiment
from truelift.policy.valuation import Prospects, Valuation
from truelift.spelling.values import Reading
from truelift.tables.shards import Shards


@dataclass(frozen=True)
class Decisions:
    """Each row's `offer`, from 1, or 0 for no send. In an experiment, also which rows were `explored`,
    and each row's chance of each offer."""

    offer: Array
    explored: Array
    propensities: Array | None = None


@dataclass(frozen=True)
class Rule:
    """Send a row its best offer if that clears the `cutoff`, unless the `experiment` draws otherwise."""

    valuation: Valuation
    ranking: Ranking
    cutoff: Cutoff = field(default_factory=Cutoff)
    experiment: Experiment | None = None

    def decide(self, prospects: Prospects) -> Decisions:
        candidates = self.valuation.candidates(prospects, self.ranking)
        planned = self.cutoff.decide(candidates, self.valuation.budget.per_user)
        if not self.experiment:
            return Decisions(planned, np.zeros(len(planned), bool))
        draws = self.experiment.draw(prospects)
        offer = np.where(draws.follows, planned, draws.forced)
        return Decisions(offer, draws.forced > 0, self.experiment.propensities(draws, planned))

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
