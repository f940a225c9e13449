"""The one decision rule, which plans, their evaluation and frozen policies all follow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import polars as pl

from truelift.accounts import Money
from truelift.arrays import Array
from truelift.display import figure
from truelift.feedback import InputError, counted
from truelift.models.model import Ranking
from truelift.policy.allocation import Cutoff, solve
from truelift.policy.budget import Limits
from truelift.policy.candidates import Usage, of_offer, rounded
from truelift.policy.constraints import REACH, SENDS, SPEND
from truelift.policy.experiment import Experiment
from truelift.policy.programme import Programme, cutoff_at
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
        """With the prices that earn most on these rows. Under a cap, a person's must be in one shard.

        Unless `strict`, many limits hold only to within some rows; and exploring may use more than the
        limits, and then nothing else is sent.
        """
        rule = replace(self, valuation=replace(self.valuation, prices=None))
        names, bounds = rule.valuation.constraints.names, rule.valuation.constraints.bounds(limits)
        explored = (
            rule.usage(scored, reading, explored=True)
            if self.experiment and self.experiment.explore
            else 0 * np.isinf(bounds)
        )
        if over := [place for place in np.flatnonzero(explored > bounds) if place != REACH]:
            if strict:
                raise InputError(
                    f"--explore alone sends to {counted(round(explored[SENDS]))} and spends "
                    f"{figure(explored[SPEND])}, which is over the budget "
                    f"({', '.join(str(names[place]) for place in over)}). Explore less, or raise the budget."
                )
            return replace(rule, cutoff=Cutoff(threshold=np.inf))
        contest = rule.contest(scored, reading, limits.many).keep()
        if not limits.many:
            cutoff = solve(contest, limits, Usage(explored[SENDS], explored[SPEND]))
            return replace(rule, cutoff=cutoff if limits.per_user else cutoff.centred(contest))
        programme = Programme.of(contest, bounds - explored, limits.per_user, names)
        prices = programme.exactly() if strict else programme.roughly()
        return replace(rule, valuation=replace(rule.valuation, prices=prices), cutoff=cutoff_at(prices))

    def contest(self, scored: Shards, reading: Reading, many: bool) -> Shards:
        """The rows that no draw has decided: their `Candidates` or, for `many` limits, their `Demands`."""
        valuation, ranking, experiment = self.valuation, self.ranking, self.experiment

        def competing(frame: pl.DataFrame) -> pl.DataFrame:
            prospects = Prospects.of(frame, valuation, reading)
            sends = (valuation.demands if many else valuation.candidates)(prospects, ranking).frame()
            return sends.filter(experiment.draw(prospects).follows) if experiment else sends

        return scored.map(competing)

    def usage(self, scored: Shards, reading: Reading, *, explored: bool = False) -> Array:
        """The totals of `Constraints` for its sends to these rows, or for those `explored` alone."""

        def totals(frame: pl.DataFrame) -> Array:
            prospects = Prospects.of(frame, self.valuation, reading)
            decisions = self.decide(prospects)
            offer = decisions.offer * decisions.explored if explored else decisions.offer
            demands = self.valuation.demands(prospects, self.ranking, decisions.money)
            return demands.usage(offer, len(self.valuation.constraints.names))

        return scored.total(totals)

    def harm(self, prospects: Prospects, names: Sequence[str]) -> Array:
        """What its sends to these rows are expected to add to each of some guardrails."""
        offer, accounts = self.decide(prospects).offer, self.valuation.accounts
        people = prospects.people * (offer > 0)
        return np.array([people @ of_offer(accounts.harm(prospects.means, name), offer) for name in names])
