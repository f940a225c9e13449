"""The report: one HTML file that needs nothing else."""

from __future__ import annotations

import html
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truelift.campaigns.campaign import Campaign
from truelift.display import Block, Blocks, Shown, in_currency
from truelift.economics import Incentive
from truelift.evaluation.moments import ZERO
from truelift.evaluation.profit import evaluate
from truelift.feedback import listening, quoted
from truelift.files import PathLike, refuse_overwrite, write_text
from truelift.models.model import Model
from truelift.policy.budget import Budget
from truelift.reporting import budgets, inputs, plots
from truelift.reporting.markup import render
from truelift.reporting.summary import SEND_LIST, Summary
from truelift.spelling.values import Reading
from truelift.tables.table import Source


@dataclass(frozen=True, repr=False)
class Report(Shown):
    """A campaign's findings. It prints as text, and shows as the whole page in a notebook.

    Examples:
        >>> tl.report(model, campaign, coupon).save("report.html")
    """

    summary: Summary
    inputs: list[Path]

    def html(self) -> str:
        summary, stops = self.summary, budgets.stops(self.summary)
        evaluator = summary.evaluation.evaluator
        return render(
            "report.html",
            s=summary,
            stops=stops,
            chosen=[stop is summary for stop in stops].index(True),
            by_budget=_profit_by_budget(summary, stops),
            terms=inputs.terms(evaluator, summary.currency, self.inputs),
            assumptions=inputs.assumptions(evaluator),
            budgets=budgets,
            send_list=SEND_LIST,
        )

    def save(self, path: PathLike) -> None:
        refuse_overwrite([path], self.inputs)
        write_text(path, self.html())

    def to_dict(self) -> dict[str, Any]:
        return self.summary.to_dict()

    def blocks(self) -> list[Block]:
        return self._blocks([])

    @property
    def detail(self) -> Blocks:
        """To print: the comparisons, the waste and the rules too."""
        summary, rules = self.summary, self.summary.close_rules
        blocks = [summary.gains()] if summary.sent else []
        blocks += [summary.waste_block()] if summary.pays_users else []
        if rules:
            profit = summary.money(rules.profit.estimate * summary.scale)
            blocks.append(
                Block(
                    f"Simpler rules, which earn about {profit}",
                    notes=[*rules.lines(), *rules.harms(summary.scale)],
                )
            )
        return Blocks(self._blocks(blocks))

    def _blocks(self, detail: list[Block]) -> list[Block]:
        summary = self.summary
        notes = [summary.earnings, summary.targeting, summary.mix, summary.arms]
        blocks = [
            Block(f"{summary.title}.", notes=[*filter(None, notes)]),
            *[summary.totals()] * bool(summary.sent),
            *filter(None, [summary.limit_costs]),
            *detail,
        ]
        if flagged := [f"{f.name}: {f.text}" for f in summary.diagnostics.findings() if not f.passed]:
            blocks.append(Block("Checks to look at", notes=flagged))
        return [*blocks, Block(f"Features used: {quoted(summary.model.features, 60) or 'none'}")]

    def _repr_html_(self) -> str:
        page = html.escape(self.html())
        return f'<iframe srcdoc="{page}" style="width:100%;height:820px;border:0"></iframe>'


def report(
    model: Model,
    campaign: Campaign | Source,
    incentive: Incentive,
    budget: Budget | None = None,
    *,
    currency: str = "",
    seed: int = 0,
    reading: Reading | None = None,
) -> Report:
    """The recommendation, the strata, profit by budget and the checks.

    Args:
        model: A fitted model.
        campaign: The log it was fitted on, or any other. A bare table takes the model's roles.
        incentive: A `Coupon` or `Cash`.
        budget: The limits, applied to the log's rows.
        currency: Shown with money, such as `"$"` or `"EUR"`.
        seed: Breaks ties.
        reading: Settles what a file leaves ambiguous.

    Returns:
        The findings, to print or to `save` as one HTML file.

    Examples:
        >>> tl.report(model, campaign, coupon).to_dict()["totals"]["rows"]
        4000
    """
    with listening() as notices:
        evaluation = evaluate(model, campaign, incentive, budget, seed=seed, reading=reading)
        return Report(
            Summary(evaluation, notices, currency=currency), evaluation.evaluator.log.campaign.table.paths
        )


def _profit_by_budget(summary: Summary, stops: list[Summary]) -> plots.Plot:
    """The slider's stops, by what each uses of the budget."""
    by_spend, money = summary.budget.spend is not None, in_currency(summary.currency, plots.short)
    used = [stop.evaluation.spend.estimate * stop.scale if by_spend else stop.considered for stop in stops]
    profits = [stop.evaluation.profit * stop.scale for stop in stops]
    at_random = [
        (stop.evaluation.profit.estimate - stop.evaluation.baselines["random"].estimate) * stop.scale
        for stop in stops
    ]
    lines = [
        plots.Line("Chosen by the model (95% band)", "band", [0, *used], [ZERO, *profits]),
        plots.Line.exact("Chosen at random", "chance", [0, *used], [0, *at_random]),
    ]
    spend = f"Spend ({summary.currency})" if summary.currency else "Spend"
    return plots.Plot.of(lines, (spend if by_spend else "Sends", plots.short), ("Extra profit", money))
