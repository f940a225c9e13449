"""The report: one HTML file that needs nothing else."""

from __future__ import annotations

import html
import io
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truelift.ads.pricing import Prices
from truelift.campaigns.campaign import Campaign
from truelift.display import Block, Shown, figure, percent
from truelift.economics import Incentive, PerOffer
from truelift.evaluation.curves import HEADLINE
from truelift.evaluation.moments import Estimate
from truelift.evaluation.profit import evaluate
from truelift.explanation.explaining import Explanation
from truelift.feedback import listening, quoted
from truelift.files import PathLike, refuse_overwrite, write_text
from truelift.models.model import Model
from truelift.policy.budget import Budget
from truelift.reporting.summary import Summary
from truelift.spelling.values import Reading
from truelift.tables.table import Source
from truelift.tables.writing import write_table


@dataclass(frozen=True, repr=False)
class Report(Shown):
    """A campaign's findings. It prints as text, and shows as the whole page in a notebook.

    Examples:
        >>> tl.report(model, campaign, coupon).save("report.html")
    """

    summary: Summary
    inputs: list[Path]

    def html(self) -> str:
        from truelift.reporting import charts

        stops, terms = _stops(self.summary), _terms(self.summary, self.inputs)
        return render("report.html", s=self.summary, charts=charts, stops=stops, terms=terms)

    def save(self, path: PathLike) -> None:
        refuse_overwrite([path], self.inputs)
        write_text(path, self.html())

    def to_dict(self) -> dict[str, Any]:
        return self.summary.to_dict()

    def blocks(self) -> list[Block]:
        summary, rules = self.summary, self.summary.rules
        blocks = [Block(summary.headline, notes=[summary.arms, summary.targeting])]
        if summary.sent:
            blocks += [summary.totals(), summary.gains()]
        blocks.append(Block("Free riders", notes=summary.waste()))
        if rules and rules.segments:
            profit = figure(rules.profit.estimate * summary.scale)
            blocks.append(Block(f"Simpler rules, which earn about {profit}", notes=rules.lines()))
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
    seed: int = 0,
    reading: Reading | None = None,
) -> Report:
    """The recommendation, the strata, profit by budget and the checks.

    Args:
        model: A fitted model.
        campaign: The log it was fitted on, or any other. A bare table takes the model's roles.
        incentive: A `Coupon` or `Cash`.
        budget: The limits, applied to the log's rows.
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
        return Report(Summary(evaluation, notices), evaluation.evaluator.log.campaign.table.paths)


def render(template: str, **context: Any) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("truelift.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "percent": percent}
    return environment.get_template(template).render(svg=_svg, **context)


def _svg(chart: Callable[..., Any], *data: Any, height: float | None = None, **options: Any) -> Any:
    """A chart as inline SVG. Its text stays text, which matplotlib escapes and the browser sets."""
    import matplotlib
    from markupsafe import Markup
    from matplotlib.backends.backend_svg import FigureCanvasSVG
    from matplotlib.figure import Figure

    from truelift.reporting.charts import SIZE

    style: Any = {"svg.fonttype": "none", "svg.hashsalt": "truelift", "font.size": 11, "text.usetex": False}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        picture, text = (Figure(figsize=(SIZE[0], height or SIZE[1]), layout="constrained"), io.StringIO())
        chart(*data, picture.subplots(), **options)
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        FigureCanvasSVG(picture).print_svg(text, metadata=blank)  # `savefig` would draw it all twice.
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


def _stops(summary: Summary) -> list[dict[str, Any]]:
    """The slider's positions: the plan itself, among the points of the curve."""
    recommended = summary.sent / max(summary.rows, 1)

    def stop(sent: int, totals: list[Estimate], chosen: bool) -> dict[str, Any]:
        figures = {metric: total.cells() for metric, total in zip(HEADLINE, totals, strict=True)}
        figures["sent"] = [f"{sent:,}", "the recommended plan" if chosen else "not the recommended plan"]
        return {"chosen": chosen, "figures": figures}

    stops = [(recommended, stop(summary.sent, [summary.total(metric) for metric in HEADLINE], True))]
    for point in summary.evaluation.curves["plan"]:
        if abs(point.share_sent - recommended) > 0.005:
            totals = [point.metrics[metric] * summary.scale for metric in HEADLINE]
            stops.append((point.share_sent, stop(round(point.share_sent * summary.scale), totals, False)))
    return [position for _, position in sorted(stops, key=lambda pair: pair[0])]


def _terms(summary: Summary, inputs: list[Path]) -> list[tuple[str, str]]:
    def said(value: PerOffer) -> str:
        if isinstance(value, Mapping):
            return ", ".join(f"{said(amount)} for {offer}" for offer, amount in value.items())
        return value if isinstance(value, str) else f"{value:,.10g}"

    incentive, budget = summary.evaluation.evaluator.valuation.incentive, summary.budget
    roles, control = summary.campaign.roles, summary.campaign.arms.control
    limits = {
        "{:.4g}% of rows": None if budget.share is None else 100 * budget.share,
        "{:,.0f} rows": budget.count,
        "a spend of {:,.10g}": budget.spend,
        "a {:.0%} chance of overspending": budget.overspend_risk,
        "{:.0f} for each user": budget.per_user,
        "a return of at least {:g}": budget.min_roi,
    }
    limits |= {
        f"{{:,.10g}} extra {name.replace('{', '{{').replace('}', '}}')}": most
        for name, most in budget.guardrail_limits.items()
    }
    cost = said(incentive.cost or 0)
    if roles.dose and incentive.cost is None:
        cost = "its dose" + ("" if incentive.dose_cost is None else f" times {said(incentive.dose_cost)}")
    paid = "on a purchase that uses it" if incentive.needs_purchase else "when it is taken"
    return [
        (f"Margin on {roles.outcome}" if roles.numeric else "Margin of a sale", said(incentive.margin)),
        ("Cost of the offer", f"{cost}, paid {paid}"),
        *((f"Cost of each {name}", said(price)) for name, price in incentive.guardrail_costs.items()),
        ("Cost of a send", said(incentive.send_cost)),
        ("Budget", "; ".join(text.format(v) for text, v in limits.items() if v is not None) or "none"),
        ("Files", quoted(dict.fromkeys(path.name for path in inputs)) or "tables in memory"),
        ("Aim", f"To {roles.aim}, against the control {control!r}"),
        *([("Adjusted for", ", ".join(roles.adjust_for))] if roles.adjust_for else []),
        ("Method", summary.model.method),
        ("Features used", ", ".join(summary.model.features) or "none"),
    ]


def save_prices(prices: Prices, path: PathLike) -> None:
    """As a page with the chart where the path ends in `.html`, and otherwise as a table."""
    if not str(path).lower().endswith(".html"):
        return write_table([prices.table], path)
    from truelift.reporting import charts

    return write_text(path, render("prices.html", prices=prices, charts=charts))


def save_explanation(explanation: Explanation, path: PathLike) -> None:
    """As a page of curves where the path ends in `.html`, and otherwise as the table of reasons."""
    if not str(path).lower().endswith(".html"):
        return explanation.save(path)
    from truelift.reporting import charts

    return write_text(path, render("explanation.html", explanation=explanation, charts=charts))
