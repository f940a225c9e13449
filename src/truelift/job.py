"""The main job, from a log to a send list, its proven profit and a report."""

from __future__ import annotations

import datetime as dt
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl

from truelift.campaigns.campaign import Campaign, declared
from truelift.display import Block, Blocks, Shown
from truelift.economics import Incentive
from truelift.evaluation.lists import evaluator_of, with_bill
from truelift.evaluation.matching import constrained, matched, repriced
from truelift.evaluation.profit import evaluation_of
from truelift.evaluation.scored import ScoredLog
from truelift.feedback import InputError, listening
from truelift.files import PathLike, refuse_overwrite, together, write_text
from truelift.models.fitting import chosen_method
from truelift.models.method import Method
from truelift.models.model import Model
from truelift.models.study import Study
from truelift.policy.audience import Audience, open_audience
from truelift.policy.budget import Budget
from truelift.policy.experiment import Experiment, check_shares
from truelift.policy.planning import Plan, plan_scored
from truelift.policy.rule import Rule
from truelift.policy.shift import check_strangers
from truelift.policy.terms import check_terms
from truelift.policy.valuation import Valuation
from truelift.reporting.page import Report
from truelift.reporting.summary import SEND_LIST, Summary
from truelift.tables.table import Source, Table, open_table

OUTPUTS = ("model.truelift", "report.html", "summary.json", SEND_LIST)
EXPERIMENT = "experiment.csv"


@dataclass(frozen=True, repr=False)
class Result(Shown):
    """What `run` gives: the `model`, the `plan` and the `report`. All follow the one `verdict`.

    Examples:
        >>> tl.run(campaign, coupon).save("spring")
    """

    model: Model
    plan: Plan
    report: Report

    @property
    def verdict(self) -> str:
        """`send`, `unproven` or `do_not_send`. Under the last, the plan sends nothing."""
        return self.report.summary.verdict

    def save(self, folder: PathLike) -> None:
        """Write the model, the report, the summary and the send list: all into `folder`, or none.

        With a holdout or exploration, every row's decision goes there too, for `readout`.
        """
        model, report, summary, sends, *experiment = paths = [Path(folder) / name for name in self.outputs]
        refuse_overwrite(paths, self.report.inputs)
        with together():
            self.model.save(model)
            self.report.save(report)
            write_text(summary, json.dumps(self.to_dict(), indent=1, allow_nan=False))
            self.plan.save(sends, sent_only=True)
            for path in experiment:
                self.plan.save(path)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the files that `save` writes."""
        return *OUTPUTS, *[EXPERIMENT] * bool(self.report.summary.experiment)

    def to_dict(self) -> dict[str, Any]:
        return self.report.to_dict()

    def blocks(self) -> list[Block]:
        return self.report.blocks()

    @property
    def detail(self) -> Blocks:
        """To print: the comparisons, the waste and the rules too."""
        return self.report.detail

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def run(
    campaign: Campaign,
    incentive: Incentive,
    budget: Budget | None = None,
    *,
    audience: Source | None = None,
    method: str | Method = "auto",
    holdout: float = 0.0,
    explore: float = 0.0,
    audience_as_of: str | dt.date | None = None,
    accept_shift: bool = False,
    currency: str = "",
    seed: int = 0,
) -> Result:
    """Fit, plan, evaluate and report.

    Args:
        campaign: The log and its roles.
        incentive: A `Coupon` or `Cash`.
        budget: The limits, applied to the audience. Without any, every profitable row is chosen.
        audience: The rows to choose from. The model uses only columns that it has. Without one, the plan
            is for the log's own rows, scored out of fold; or with periods, for those of the latest.
        method: A method, or its name.
        holdout: The share of rows that get nothing, whatever the plan.
        explore: The share of rows that get a random offer, within the budget.
        audience_as_of: The column or date from which the audience's ages are counted, if not the log's.
        accept_shift: Go on with an audience that looks broken.
        currency: Shown with money, such as `"$"` or `"EUR"`.
        seed: Sets the folds, breaks ties and makes the draws.

    Returns:
        The model, the plan and the report.

    Examples:
        >>> tl.run(campaign, coupon, tl.Budget(count=100), audience=shop.audience).plan.rows
        1000
    """
    with listening() as notices:
        roles, chosen, table = declared(campaign).roles, chosen_method(method), None
        check_terms(incentive, budget, campaign)
        check_shares(holdout, explore)
        campaign.table.find(incentive.columns, " to read an amount from")
        if audience_as_of and (audience is None or not roles.as_of):
            raise InputError("--audience-as-of needs an --audience, and the log's own --as-of. Give both.")
        if audience is not None:
            table = open_table(audience, [*campaign.features, *roles.identifiers], campaign.table.given)
            table.find([*roles.named_features, *incentive.columns], ", which the plan needs")
        limited_by = budget.columns if budget else []
        (table or campaign.table).find(limited_by, " to read a limit from")
        job = Job.fitted(campaign, incentive, table, chosen, seed, [*filter(campaign.table.has, limited_by)])
        summary = job.conclude(incentive, budget, holdout, explore, audience_as_of, accept_shift)
        summary = replace(summary, notices=notices, currency=currency)
        assert summary.plan is not None
        inputs = [*campaign.table.paths, *(table.paths if table else ())]
        return Result(job.model, summary.plan, Report(summary, inputs))


@dataclass(frozen=True)
class Job:
    """A checked log, its model and any audience. One fit serves any number of plans."""

    study: Study
    model: Model
    audience: Table | None

    @classmethod
    def fitted(
        cls,
        campaign: Campaign,
        incentive: Incentive,
        audience: Table | None,
        method: Method,
        seed: int,
        carry: Sequence[str] = (),
    ) -> Job:
        if campaign.roles.period and not audience:
            audience = campaign.rows_of(campaign.periods[-1:])
        study = Study.of(campaign, seed, audience.columns if audience else None, incentive, carry)
        return cls(study, method.fit_study(study), audience)

    def conclude(
        self,
        incentive: Incentive,
        budget: Budget | None,
        holdout: float = 0.0,
        explore: float = 0.0,
        as_of: str | dt.date | None = None,
        accept_shift: bool = False,
    ) -> Summary:
        """Plan for the audience, or else for the log's own rows, and judge that plan on the log."""
        model, campaign = self.model.at(as_of), self.study.log.campaign
        valuation = Valuation.of(model, incentive, budget, model.layout.seed)
        rule = Rule(valuation, model.ranking, experiment=Experiment.of(model, valuation, holdout, explore))
        log = ScoredLog.of(self.model, self.study, valuation)
        if self.audience:
            table = open_audience(model, self.audience, valuation.columns, None)
            audience = Audience.of(model, table, valuation, accept_shift=accept_shift)
        else:
            audience = Audience(campaign.table, log.shards.in_order(), campaign.people, pl.DataFrame())
        plan = replace(plan_scored(model, audience, rule), held_out=not self.audience)
        valuation = plan.policy.rule.valuation
        if self.audience:
            reading, sent = audience.table.reading, plan.sent / plan.rows
            check_strangers(model, audience.sample, reading, valuation, sent, accept_shift)
            log = constrained(repriced(log, valuation, audience, accept_shift), valuation, audience)
            log = matched(log, valuation, audience)
        return Summary(with_bill(evaluation_of(*evaluator_of(log, plan)), plan), [], plan)
