"""What each offer is worth to each row that arrives, by the policy's rule, before any ledger is asked."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.arms import arm_keys
from truelift.encoding.features import Features
from truelift.feedback import InputError
from truelift.means import LATER, OUTCOME
from truelift.policy.arrivals import Arrival, constrained, scored
from truelift.policy.budget import Budget
from truelift.policy.constraints import CAPS, REACH, SENDS, SPEND
from truelift.policy.experiment import Experiment
from truelift.policy.live import Policy
from truelift.policy.pacing import Uses
from truelift.policy.valuation import Valuation
from truelift.spelling.values import Reading
from truelift.tables.sheets import name_key

_PLAIN = Reading(decimal=".")
_RULED_OUT = -1e30


class Option(NamedTuple):
    """An `offer` that a row may get, from 1; its `gain` before the served limits' prices; its `uses`."""

    offer: int
    gain: float
    uses: Uses


class Weighed(NamedTuple):
    """One row.

    Attributes:
        person: Whose cap it counts against.
        chosen: The policy's own offer for it, apart from any draw.
        lot: Its person's draw, from 0 to 1, which says whether they are explored or held out.
        pick: A draw of its own, which picks an offer to explore with.
        group: The total of its group's spend, if it has one.
        figures: By name, a figure for each of the menu's offers.
    """

    arrival: Arrival
    person: int
    options: list[Option]
    chosen: int
    lot: float
    pick: float
    group: str | None
    figures: Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class Weighing:
    """A `policy`, under the `budget` that is served and the `experiment` that is run."""

    policy: Policy
    budget: Budget
    experiment: Experiment

    @cached_property
    def valuation(self) -> Valuation:
        own = self.policy.rule.valuation
        valuation = replace(own, budget=self.budget, prices=None)
        valuation.constraints.check()
        self._check_groups()
        if unknown := self.budget.guardrail_limits.keys() - set(own.menu.guardrails):
            raise InputError(f"--limit names {min(unknown)!r}, which is no guardrail of this policy.")
        if self.budget.per_user and not self.policy.model.layout.roles.person:
            raise InputError("--per-user needs to know the users. Fit with --user or --id.")
        return valuation

    @cached_property
    def _own(self) -> Valuation:
        """The policy's, with its prices, but with the least return that is served."""
        own = self.policy.rule.valuation
        return replace(own, budget=replace(own.budget, min_roi=self.budget.min_roi))

    @cached_property
    def _reads_rows_alike(self) -> bool:
        own, served = self._own.budget, self.budget
        return (own.columns, [*own.group_spend.items()]) == (served.columns, [*served.group_spend.items()])

    def _check_groups(self) -> None:
        """Refuse a group that is nearly, but not quite, a label that the model knows."""
        for column in self.policy.model.layout.encoder.binned:
            if column.levels and name_key(column.name) == name_key(self.budget.spend_by or ""):
                known = arm_keys(pl.Series(column.levels)).to_list()
                named = arm_keys(pl.Series([*self.budget.group_spend])).to_list()
                for name in set(named).difference(known):
                    if near := difflib.get_close_matches(name, set(known).difference(named), 1, 0.8):
                        raise InputError(
                            f"--spend names {name!r}, which the log never had. Did you mean {near[0]!r}?"
                        )

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """Those that are read from a row."""
        return *self.policy.model.layout.inputs, *self.valuation.columns

    def warm_up(self) -> None:
        """Load the compiled loops now, and not while requests wait."""
        names = self.policy.model.layout.encoder.names
        blank = Arrival(
            dict.fromkeys(self.columns),
            dict.fromkeys(names),
            {},
            dict.fromkeys(self.valuation.incentive.columns, 1.0),
        )
        for rows in (1, 2):
            self([blank] * rows, np.arange(rows, dtype=np.uint64))

    @cached_property
    def totals(self) -> list[str]:
        return [name.total for name in self.valuation.constraints.names]

    @cached_property
    def limits(self) -> dict[str, float]:
        """By the totals' names. A share of the rows has no total, and is kept by the policy's threshold."""
        bounds = self.valuation.constraints.bounds(replace(self.budget, share=None).limits(0))
        return {
            name: bound for name, bound in zip(self.totals, bounds.tolist(), strict=True) if bound < np.inf
        }

    @cached_property
    def prices(self) -> dict[str, float]:
        """The policy's own, for those limits."""
        valuation, cutoff = self.policy.rule.valuation, self.policy.rule.cutoff
        names = [name.total for name in valuation.constraints.names]
        own = dict(zip(names, valuation.prices.by_total.tolist(), strict=True)) if valuation.prices else {}
        own |= {names[SENDS]: cutoff.threshold, names[SPEND]: cutoff.shadow_price}
        return {name: own.get(name, 0.0) for name in self.limits if own.get(name, 0.0) < np.inf}

    def read(self, row: Mapping[str, object], as_of: str | None) -> Arrival:
        model = self.policy.model.at(as_of)
        arrival, person = Arrival.of(row, model, self.valuation, _PLAIN), model.layout.roles.person
        if (
            person
            and not arrival.ids.get(person)
            and (self.budget.per_user or self.experiment.holdout or self.experiment.explore)
        ):
            raise InputError(f"The row has no {person!r}, by which its draw and its cap go. Add it.")
        self.valuation.constraints.check_row(arrival.row)
        return arrival

    def __call__(self, arrivals: Sequence[Arrival], places: Array) -> tuple[Features, list[Weighed]]:
        rule, valuation, totals = self.policy.rule, self.valuation, self.totals
        x, prospects = scored(arrivals, places, self.policy.model, valuation)
        money, cutoff = valuation.money(prospects.means, prospects.amounts), rule.cutoff
        own_rows = prospects if self._reads_rows_alike else constrained(prospects, arrivals, self._own)
        sends = self._own.candidates(own_rows, rule.ranking, money)
        worth = (sends.gain - cutoff.shadow_price * sends.spend - cutoff.threshold).clip(min=_RULED_OUT).T
        means, accounts = prospects.means, valuation.accounts
        figures = {
            "profit": money.profit,
            "spend": money.spend,
            "uplift": valuation.menu.effect(means, OUTCOME),
        }
        figures["certain"] = accounts.sending(prospects.amounts, len(means)).T
        if LATER in means.quantities:
            figures["lasting_uplift"] = figures["uplift"] + valuation.menu.effect(means, LATER)
        first_harm = len(totals) - len(self.budget.guardrail_limits)
        harms = {
            totals[k]: accounts.harm(means, name).tolist()
            for k, name in enumerate(self.budget.guardrail_limits, first_harm)
        }
        listed, offers, prices = (
            {name: matrix.tolist() for name, matrix in figures.items()},
            len(valuation.offers),
            self.prices,
        )
        allowed = (np.ones(worth.shape, bool) if prospects.allowed is None else prospects.allowed).tolist()
        groups = [-1] * len(means) if prospects.group is None else prospects.group.tolist()
        people, chosen, worths = (
            prospects.person.view(np.int64).tolist(),
            cutoff.decide(sends, None).tolist(),
            worth.tolist(),
        )
        lots, picks = (draws.tolist() for draws in self.experiment.lots(prospects))
        found = []
        for row, arrival in enumerate(arrivals):
            options, group = [], totals[CAPS + offers + groups[row]] if groups[row] >= 0 else None
            for a, spend in enumerate(listed["spend"][row]):
                if allowed[row][a]:
                    uses: dict[Any, float] = {
                        totals[SENDS]: 1,
                        totals[SPEND]: spend,
                        totals[REACH]: -1,
                        totals[CAPS + a]: 1,
                    }
                    uses |= {name: harm[row][a] for name, harm in harms.items()} | (
                        {group: spend} if group else {}
                    )
                    charged = sum(price * uses.get(name, 0.0) for name, price in prices.items())
                    options.append(Option(a + 1, worths[row][a] + charged, uses))
            own = {name: matrix[row] for name, matrix in listed.items()}
            found.append(
                Weighed(arrival, people[row], options, chosen[row], lots[row], picks[row], group, own)
            )
        return x, found
