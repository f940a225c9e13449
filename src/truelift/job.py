"""The main job, from a log to a send list, its proven profit and a report."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truelift.data.campaign import Campaign, declared
from truelift.data.tables import Source, open_table
from truelift.display import Block, Shown
from truelift.economics import Incentive
from truelift.evaluation.heldout import HeldOut
from truelift.evaluation.matching import matched
from truelift.evaluation.policies import Judge, judged
from truelift.feedback import listening
from truelift.files import PathLike, refuse_overwrite, together, write_text
from truelift.models.fitting import fit
from truelift.models.method import Method
from truelift.models.model import Model
from truelift.policy.audience import open_audience, predicted
from truelift.policy.budget import Budget, Limits
from truelift.policy.live import Policy
from truelift.policy.planning import Plan, decide, experiment_for
from truelift.policy.sends import check_terms
from truelift.reporting.page import Report
from truelift.reporting.summary import Summary

OUTPUTS = ("model.truelift", "report.html", "summary.json", "send-list.csv")


@dataclass(frozen=True, repr=False)
class Result(Shown):
    """What `run` gives: the `model`, the `plan` and the `report`."""

    model: Model
    plan: Plan
    report: Report

    def save(self, folder: PathLike) -> None:
        """Write the model, the report, the summary and the send list: all four, or none."""
        model, report, summary, sends = paths = [Path(folder) / name for name in OUTPUTS]
        refuse_overwrite(paths, self.report.inputs)
        with together():
            self.model.save(model)
            self.report.save(report)
            write_text(summary, json.dumps(self.to_dict(), indent=1, allow_nan=False))
            self.plan.save(sends, sent_only=True)

    def to_dict(self) -> dict[str, Any]:
        return self.report.to_dict()

    def blocks(self) -> list[Block]:
        return self.report.blocks()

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
    seed: int = 0,
) -> Result:
    """Fit, plan, evaluate and report.

    With an `audience`, the budget is the audience's, and the model uses only columns that it has.
    Without one, the plan is for the log's own rows, scored out of fold. The other arguments are
    those of `fit` and `plan`.
    """
    with listening() as notices:
        roles, table = declared(campaign).roles, campaign.table
        check_terms(incentive, budget, campaign.arms.offers, roles)
        table.find(incentive.columns, " to read an amount from")
        if audience is not None:
            needs = [*campaign.features, *roles.identifiers]
            table = open_table(audience, needs, campaign.table.given)
            table.find([*roles.named_features, *incentive.columns], ", which the plan needs")
        model = fit(campaign, method, seed=seed, within=None if audience is None else table.columns)
        held, judge = judged(model, campaign, incentive, budget, seed, carry=roles.identifiers)
        valuation, limits = judge.valuation, None
        experiment = experiment_for(model, table, valuation, holdout, explore)
        if audience is None:
            plan = decide(model, table, held.everyone.in_order(), valuation, experiment)
        else:
            table = open_audience(model, table, incentive.columns, None)
            plan = decide(model, table, predicted(model, table, incentive.columns), valuation, experiment)
        if audience is not None or experiment:
            limits = _same_cutoff(held, judge, plan.policy)
        if audience is not None:
            held = matched(held, judge, table, plan.rows)
        summary = Summary.of(held, judge, notices, plan, limits)
        return Result(model, plan, Report(summary, [*campaign.table.paths, *table.paths]))


def _same_cutoff(held: HeldOut, judge: Judge, policy: Policy) -> Limits:
    """What an audience's cut-off would use on the held-out sample, going by features alone."""
    piece, model, per_user = held.sample, held.model, judge.valuation.budget.per_user
    rows = piece.rows
    sends = judge.valuation.candidates(
        model.predict(rows.x), judge.amounts(piece), model.ranking, rows.key, rows.cluster
    )
    offer, worth = sends.best(policy.price, per_user)
    count, spend, _ = sends.usage(offer * (worth > policy.bar))
    return Limits(int(count), spend if policy.price else math.inf, per_user)
