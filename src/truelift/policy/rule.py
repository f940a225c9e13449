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
from truelift.feedback import InputError, counted, quoted
from truelift.models.model import Ranking
from truelift.policy.allocation import Cutoff, solve
from truelift.policy.budget import Limits
from truelift.policy.candidates import Usage, of_offer, rounded
from truelift.policy.experiment import Experiment
from truelift.policy.prices import least_prices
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

        Unless `strict`, exploring may use more than the limits, and then nothing else is sent.
        """
        if not limits.guardrails:
            return self._with_cutoff(limits, scored, reading, strict)
        names = list(limits.guardrails)

        def priced(prices: Array) -> tuple[Rule, Array]:
            valuation = replace(
                self.valuation, guardrail_prices=dict(zip(names, prices.tolist(), strict=True))
            )
            rule = replace(self, valuation=valuation)._with_cutoff(limits, scored, reading, strict)
            return rule, scored.total(lambda frame: rule.harm(Prospects.of(frame, valuation, reading), names))

        start = np.array([self.valuation.guardrail_prices.get(name, 0.0) for name in names])
        if found := least_prices(priced, np.array([*limits.guardrails.values()], float), start):
            return found
        if strict:
            raise InputError(
                f"No plan keeps within --limit for {quoted(names)}, with what --explore sends. Explore less, "
                "or raise the limit."
            )
        return replace(self, cutoff=Cutoff(threshold=np.inf))

    def harm(self, prospects: Prospects, names: Sequence[str]) -> Array:
        """What its sends to these rows are expected to add to each of some guardrails."""
        offer, accounts = self.decide(prospects).offer, self.valuation.accounts
        people = prospects.people * (offer > 0)
        return np.array([people @ of_offer(accounts.harm(prospects.means, name), offer) for name in names])

    def _with_cutoff(self, limits: Limits, scored: Shards, reading: Reading, strict: bool) -> Rule:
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
