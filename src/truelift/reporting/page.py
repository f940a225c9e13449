"""The report: one HTML file that needs nothing else."""

from __future__ import annotations

import html
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from truelift.ads.pricing import Prices
from truelift.campaigns.campaign import Campaign
from truelift.display import Block, Shown, figure, percent
from truelift.economics import Incentive
from truelift.evaluation.curves import CurvePoint
from truelift.evaluation.evaluator import Evaluator
from truelift.evaluation.moments import ZERO
from truelift.evaluation.profit import evaluation_of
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
    """A campaign's findings. It prints as text, and shows as the whole page in a notebook."""

    summary: Summary
    inputs: list[Any]

    def html(self) -> str:
        from truelift.reporting import charts

        return render(
            "report.html",
            s=self.summary,
            charts=charts,
            stops=_stops(self.summary),
            terms=_terms(self.summary, self.inputs),
        )

    def save(self, path: PathLike) -> None:
        refuse_overwrite([path], self.inputs)
        write_text(path, self.html())

    def to_dict(self) -> dict[str, Any]:
        return self.summary.to_dict()

    def blocks(self) -> list[Block]:
        summary = self.summary
        flagged = [f"{name}: {text}" for passed, name, text in summary.diagnostics.findings() if not passed]
        return [
            Block(summary.headline, notes=[summary.arms, summary.targeting]),
            *([summary.totals(), summary.gains()] if summary.sent else []),
            Block("Free riders", notes=summary.waste()),
            *(
                [
                    Block(
                        "Simpler rules, which earn about "
                        f"{figure(summary.rules.profit.estimate * summary.scale)}",
                        notes=summary.rules.lines(),
                    )
                ]
                if summary.rules and summary.rules.segments
                else []
            ),
            *([Block("Checks to look at", notes=flagged)] if flagged else []),
            Block(f"Features used: {quoted(summary.model.features, 60) or 'none'}"),
        ]

    def _repr_html_(self) -> str:
        return (
            f'<iframe srcdoc="{html.escape(self.html())}" style="width:100%;height:820px;border:0"></iframe>'
        )


def report(
    model: Model,
    campaign: Campaign | Source,
    incentive: Incentive,
    budget: Budget | None = None,
    *,
    seed: int = 0,
    reading: Reading | None = None,
) -> Report:
    """The recommendation, the strata, profit by budget and the checks. The arguments are `evaluate`'s."""
    with listening() as notices:
        evaluator = Evaluator.of(model, campaign, incentive, budget, seed, reading)
        return Report(Summary(evaluation_of(evaluator), notices), evaluator.log.campaign.table.paths)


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
    from matplotlib.figure import Figure

    from truelift.reporting.charts import SIZE

    style: Any = {"svg.fonttype": "none", "svg.hashsalt": "truelift", "font.size": 11, "text.usetex": False}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        picture, text = (Figure(figsize=(SIZE[0], height or SIZE[1]), layout="constrained"), io.StringIO())
        chart(*data, picture.subplots(), **options)
        picture.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


def _stops(summary: Summary) -> list[dict[str, Any]]:
    """The slider's positions: the plan itself, among the points of the curve."""
    evaluation, stops = summary.evaluation, []
    recommended = CurvePoint(summary.sent / max(summary.rows, 1), ZERO, ZERO, ZERO)
    others = (p for p in evaluation.curves["plan"] if abs(p.share_sent - recommended.share_sent) > 0.005)
    for point in sorted([recommended, *others], key=lambda stop: stop.share_sent):
        chosen = point is recommended
        sent = summary.sent if chosen else round(point.share_sent * summary.scale)
        figures = {"sent": [f"{sent:,}", "the recommended plan" if chosen else "not the recommended plan"]}
        for metric in ("profit", "spend", "conversions"):
            figures[metric] = (
                summary.total(metric) if chosen else getattr(point, metric) * summary.scale
            ).cells()
        stops.append({"chosen": chosen, "figures": figures})
    return stops


def _terms(summary: Summary, inputs: list[Any]) -> list[tuple[str, str]]:
    def said(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{said(amount)} for {offer}" for offer, amount in value.items())
        return value if isinstance(value, str) else f"{value:,.10g}"

    incentive, budget = summary.incentive, summary.budget
    limits = {
        "{:.4g}% of rows": None if budget.share is None else 100 * budget.share,
        "{:,.0f} rows": budget.count,
        "a spend of {:,.10g}": budget.spend,
        "a {:.0%} chance of overspending": budget.overspend_risk,
        "{:.0f} for each user": budget.per_user,
        "a return of at least {:g}": budget.min_roi,
    }
    paid = "on a purchase that uses it" if incentive.needs_purchase else "when it is taken"
    return [
        ("Margin of a sale", said(incentive.margin)),
        ("Cost of the offer", f"{said(incentive.cost)}, paid {paid}"),
        ("Cost of a send", said(incentive.send_cost)),
        ("Budget", "; ".join(text.format(v) for text, v in limits.items() if v is not None) or "none"),
        ("Files", quoted(dict.fromkeys(path.name for path in inputs)) or "tables in memory"),
        ("Aim", f"To {summary.campaign.roles.aim}, against the control {summary.campaign.arms.control!r}"),
        *[("Adjusted for", ", ".join(summary.campaign.roles.adjust_for))]
        * bool(summary.campaign.roles.adjust_for),
        ("Method", summary.model.method),
        ("Features used", ", ".join(summary.model.features) or "none"),
    ]


def save_prices(prices: Prices, path: PathLike) -> None:
    """As a page with the chart where the path ends in `.html`, and otherwise as a table."""
    if not str(path).lower().endswith(".html"):
        return write_table([prices.table], path)
    from truelift.reporting import charts

    return write_text(path, render("prices.html", prices=prices, charts=charts))
