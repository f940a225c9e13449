"""Who gets which offer."""

from __future__ import annotations

import datetime as dt
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.checks.unused import check_amounts
from truelift.display import Block, Shown, figure
from truelift.economics import Incentive
from truelift.encoding.encoded import EncodedLog
from truelift.encoding.rows import PERSON
from truelift.feedback import InputError, counted, notice
from truelift.files import PathLike
from truelift.five_strata import row_strata
from truelift.models.model import Model, fitted
from truelift.policy import binding
from truelift.policy.allocation import Cutoff
from truelift.policy.audience import Audience, identifiers, open_audience, output, save
from truelift.policy.binding import LimitCost
from truelift.policy.budget import Budget, Limits
from truelift.policy.experiment import Experiment
from truelift.policy.live import Policy, described
from truelift.policy.rule import Rule
from truelift.policy.scores import harms
from truelift.policy.shift import check_strangers
from truelift.policy.spending import Bill, calibrated
from truelift.policy.valuation import Prospects, Valuation
from truelift.spelling.values import Reading
from truelift.tables.shards import ROW, Shards
from truelift.tables.table import Source, Table


@dataclass(frozen=True, repr=False)
class Plan(Shown):
    """A decision for every row of an audience.

    Attributes:
        rows: The size of the audience. With weights, this and the sends count people.
        sends: How many rows get each offer.
        explored: How many of those sends were drawn at random.
        spend: The expected spend, corrected by what held-out rows like the chosen ones were paid.
        spend_range: Where the real spend should fall, 95 times in 100.
        guardrails: What the sends are expected to add to each, corrected as the spend is.
        limits: What was planned to. Under `overspend_risk` that is less than the budget.
        held_out: Whether the audience is the model's own log, scored out of fold.

    Examples:
        >>> plan = tl.plan(model, shop.audience, coupon, tl.Budget(count=50))
        >>> len(plan.table), len(plan.send_list)
        (1000, 50)
    """

    rows: int
    sends: dict[str, int]
    explored: int
    spend: float
    spend_range: tuple[float, float]
    guardrails: dict[str, float]
    limits: Limits
    policy: Policy
    audience: Audience
    sent_only: bool = False
    held_out: bool = False

    @property
    def sent(self) -> int:
        return sum(self.sends.values())

    @property
    def source(self) -> Table:
        return self.audience.table

    @property
    def decisions(self) -> Shards:
        """The rows of `table`, worked out anew on each pass."""
        rule, reading = self.policy.rule, self.source.reading
        ids, menu = identifiers(self.policy.model, self.source), rule.valuation.menu
        controls_engage = self.policy.model.layout.controls_engage

        def describe(frame: pl.DataFrame) -> pl.DataFrame:
            prospects = Prospects.of(frame, rule.valuation, reading)
            decisions = rule.decide(prospects)
            means = menu.chosen(prospects.means, decisions.shown)
            figures = {**row_strata(means, controls_engage), "uplift": means.uplift, **harms(means, menu)}
            columns = {name: matrix[:, 0] for name, matrix in figures.items()}
            return output(frame, ids, columns | described(decisions, menu, prospects)).with_columns(
                frame[ROW]
            )

        decisions = self.audience.scored.map(describe)
        decisions = decisions.filter(pl.col("send")) if self.sent_only else decisions
        decisions = decisions.in_order() if self.limits.per_user else decisions
        return decisions.map(lambda frame: frame.drop(ROW))

    @cached_property
    def table(self) -> Source:
        """One row for each audience row, as the caller's kind of table (polars for a path)."""
        return self.decisions.deliver(self.source.kind)

    @cached_property
    def send_list(self) -> Source:
        """The chosen rows alone."""
        return self.decisions.filter(pl.col("send")).deliver(self.source.kind)

    @cached_property
    def limit_costs(self) -> list[LimitCost]:
        """What each limit costs, where there are more than a head count and money."""
        return binding.costs(self.policy.rule, self.limits, self.audience) if self.sent else []

    def __getitem__(self, column: str) -> Source:
        return self.table[column]

    def __len__(self) -> int:
        return self.rows

    def save(self, path: PathLike, *, sent_only: bool = False) -> None:
        """Stream the table, or the send list, to a file in the format of its extension."""
        save(self.decisions.filter(pl.col("send")) if sent_only else self.decisions, path, self.source)

    def freeze(self) -> Policy:
        """The cut-offs, the economics and any experiment, to decide on rows one at a time as they arrive."""
        if self.limits.per_user:
            raise InputError(
                "--per-user compares a user's rows with each other, so it cannot decide on one row "
                "alone. Freeze a plan made without it, and count each user's offers where they are sent."
            )
        model, rule = self.policy.model, self.policy.rule
        if self.held_out and self.sent:  # New rows get the folds' mean, which needs cut-offs of its own.
            audience = Audience.of(model, self.source, rule.valuation, accept_shift=True)
            return plan_scored(model, audience, rule).policy
        return self.policy

    def withdrawn(self) -> Plan:
        """The same audience, with nothing sent."""
        rule = replace(self.policy.rule, cutoff=Cutoff(threshold=math.inf), experiment=None)
        nobody, policy = dict.fromkeys(self.sends, 0), replace(self.policy, rule=rule)
        harmless = dict.fromkeys(self.guardrails, 0.0)
        return replace(
            self,
            sends=nobody,
            explored=0,
            spend=0.0,
            spend_range=(0.0, 0.0),
            guardrails=harmless,
            policy=policy,
        )

    def to_dict(self) -> dict[str, Any]:
        spend = dict(zip(("estimate", "low", "high"), (self.spend, *self.spend_range), strict=True))
        return {
            "rows": self.rows,
            "sent": self.sent,
            "sends": self.sends,
            "explored": self.explored,
            "spend": spend,
            **({"guardrails": self.guardrails} if self.guardrails else {}),
            **({"limits": [vars(cost) for cost in self.limit_costs]} if self.limit_costs else {}),
        }

    def blocks(self) -> list[Block]:
        low, high = map(figure, self.spend_range)
        roles = self.policy.model.layout.roles
        aim, rows = roles.aim, f"{self.rows:,} people" if roles.weight else counted(self.rows)
        notes = [f"Expected spend {figure(self.spend)}; likely between {low} and {high}."]
        if not self.sent:
            notes = ["Within the budget, no row is expected to earn more than it costs, at these amounts."]
        notes += [
            f"Expected extra {name!r}: {figure(harm)}, for which `evaluate` gives a range."
            for name, harm in self.guardrails.items()
            if self.sent
        ]
        if self.explored:
            notes.append(f"Of these sends, {self.explored:,} are drawn at random.")
        return [
            Block(
                f"Send to {self.sent:,} of {rows} ({self.sent / self.rows:.1%}), to {aim}",
                rows=[
                    (offer, f"{n:,}")
                    for offer, n in self.sends.items()
                    if len(self.sends) > 1 and (n or not roles.dose)
                ],
                notes=[*notes, "This is the model's choice. Whether it pays is for `evaluate` to say."],
            ),
            *([binding.tabulated(self.limit_costs)] if self.limit_costs else []),
        ]


def plan(
    model: Model,
    audience: Source,
    incentive: Incentive,
    budget: Budget | None = None,
    *,
    holdout: float = 0.0,
    explore: float = 0.0,
    as_of: str | dt.date | None = None,
    accept_shift: bool = False,
    seed: int = 0,
    reading: Reading | None = None,
) -> Plan:
    """Choose the most profitable sends within a budget. What they earn is for `evaluate` to say.

    Args:
        model: A fitted model.
        audience: The rows to choose from, with the model's features.
        incentive: A `Coupon` or `Cash`.
        budget: The limits. Without any, every profitable row is chosen.
        holdout: The share of rows that get nothing, whatever the plan.
        explore: The share of rows that get a random offer, within the budget.
        as_of: The column or date from which the audience's ages are counted. By default, the log's.
        accept_shift: Go on with an audience that looks broken.
        seed: Breaks ties and makes the draws.
        reading: Settles what a file leaves ambiguous.

    Returns:
        A decision for every row, with the expected spend.

    Examples:
        >>> tl.plan(model, shop.audience, coupon, tl.Budget(share=0.05)).sends
        {'coupon': 50}
    """
    model = fitted(model).at(as_of)
    valuation = Valuation.of(model, incentive, budget, seed)
    rule = Rule(valuation, model.ranking, experiment=Experiment.of(model, valuation, holdout, explore))
    table = open_audience(model, audience, valuation.columns, reading)
    _check_amounts_of_a_log(model, table, incentive)
    scored = Audience.of(model, table, valuation, accept_shift=accept_shift)
    made = plan_scored(model, scored, rule)
    if made.sent and valuation.budget.spend is not None:
        check_strangers(model, scored.sample, table.reading, valuation, made.sent / made.rows, accept_shift)
    return made


def _check_amounts_of_a_log(model: Model, table: Table, incentive: Incentive) -> None:
    """An audience that is also a log shows whether its amounts record what happened in it."""
    log = None
    if incentive.columns and all(map(table.has, model.layout.roles.observations)):
        with suppress(InputError):
            log = EncodedLog.of(
                model.layout.campaign(table), model.layout, [*incentive.columns], surveyed=True
            )
    if log:
        check_amounts(log.sample.as_events, incentive)


def plan_scored(model: Model, audience: Audience, rule: Rule) -> Plan:
    """Set the rule's cut-off on a scored audience."""
    table, roles, per_user = audience.table, model.layout.roles, rule.valuation.budget.per_user
    if not audience.people:
        raise InputError(f"{table.name} has a header but no rows. Check the export.")
    if per_user:
        if not table.has(str(roles.person)):
            raise InputError(f"{table.name} has no column {roles.person!r}, which --per-user needs. Add it.")
        audience = replace(audience, scored=audience.scored.regroup(PERSON))
    elif identifiers(model, table) == [roles.id] and audience.scored.total(_repeats_a_person):
        notice("Some ids repeat, and each of their rows may get an offer. For one each, add --per-user 1.")
    if by := rule.valuation.budget.spend_by:
        rule.valuation.constraints.check_groups(
            audience.scored.map(lambda frame: frame[[by]].unique()).collect()[by]
        )
    reading = table.reading
    calibration = calibrated(model, rule, audience.scored, audience.people, reading)
    rule = calibration.rule.within(calibration.limits, audience.scored, reading)

    def totals(frame: pl.DataFrame) -> Array:
        prospects = Prospects.of(frame, rule.valuation, reading)
        decisions, people = rule.decide(prospects), prospects.people
        sends = np.bincount(decisions.offer, people, 1 + len(rule.valuation.offers))[1:]
        return np.r_[people @ (decisions.spend * (decisions.offer > 0)), people @ decisions.explored, sends]

    spend, explored, *sends = audience.scored.total(totals).tolist()
    names, harm = roles.guardrails, np.zeros(0)
    if names:
        harm = audience.scored.total(
            lambda frame: rule.harm(Prospects.of(frame, rule.valuation, reading), names)
        )
    return Plan(
        round(audience.people) or 1,
        {offer: round(count) for offer, count in rule.valuation.menu.in_order(sends).items()},
        round(explored),
        spend,
        _likely_range(calibration.bill, spend),
        {
            name: calibration.harm_ratios[name] * total
            for name, total in zip(names, harm.tolist(), strict=True)
        },
        calibration.limits,
        Policy(model, rule),
        audience,
    )


def _repeats_a_person(frame: pl.DataFrame) -> bool:
    return frame[PERSON].n_unique() < len(frame)


def _likely_range(bill: Bill, spend: float) -> tuple[float, float]:
    """The bill is of a sample's plan, so it gives the range in proportion, unless spend is a difference."""
    ends = bill.quantile(0.025), bill.quantile(0.975)
    if bill.certain >= 0 and bill.mean:
        low, high = (spend * (end / bill.mean) for end in ends)
    else:
        low, high = (spend + (end - bill.mean) for end in ends)
    return float(min(low, spend)), float(max(high, spend))
