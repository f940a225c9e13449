"""What each line chart shows, apart from how it is drawn: in a page's own markup, or by matplotlib."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from truelift.diagnosis.diagnostics import Diagnostics
from truelift.display import Form
from truelift.evaluation.curves import Outcome
from truelift.evaluation.moments import ZERO, Estimate
from truelift.evaluation.profit import Evaluation
from truelift.feedback import InputError

Style = Literal["band", "points", "plan", "rival", "other", "chance"]


def short(value: float) -> str:
    """For an axis: `12k`, `1.5M`."""
    size, suffix = next(
        ((size, suffix) for size, suffix in ((1e9, "B"), (1e6, "M"), (1e4, "k")) if abs(value) >= size),
        (1, ""),
    )
    return f"{value / (1e3 if suffix == 'k' else size):,.6g}{suffix}" if abs(value) > 1e-12 else "0"


def share(value: float) -> str:
    return f"{100 * value:.6g}%" if abs(value) > 1e-12 else "0%"


class Line(NamedTuple):
    """A `band` or `points` show the intervals of `y`. A `plan` is a single mark, or a level."""

    name: str
    style: Style
    x: Sequence[float]
    y: Sequence[Estimate]

    @classmethod
    def exact(cls, name: str, style: Style, x: Sequence[float], y: Sequence[float]) -> Line:
        return cls(name, style, x, [Estimate(value, value, value) for value in y])


class Axis(NamedTuple):
    label: str
    form: Form
    ticks: list[float]

    @classmethod
    def over(cls, label: str, form: Form, values: Sequence[float], most: int) -> Axis:
        """With up to about `most` steps of a round size."""
        low, high = min(values), max(values)
        rough = (high - low or abs(high) or 1) / most
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 2.5, 5, 10) if power * factor >= rough * (1 - 1e-9))
        first = math.floor(low / step + 1e-9)
        return cls(
            label, form, [step * k for k in range(first, max(math.ceil(high / step - 1e-9), first + 1) + 1)]
        )

    @property
    def widest(self) -> int:
        """The characters in its longest tick."""
        return max(len(self.form(tick)) for tick in self.ticks)

    def place(self, value: float) -> float:
        """In hundredths of its length."""
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)


@dataclass(frozen=True)
class Plot:
    lines: list[Line]
    x: Axis
    y: Axis

    @classmethod
    def of(cls, lines: list[Line], x: tuple[str, Form], y: tuple[str, Form]) -> Plot:
        across = [value for line in lines for value in line.x]
        up = [0.0, *(end for line in lines for value in line.y for end in (value.low, value.high))]
        return cls(lines, Axis.over(*x, across, 4), Axis.over(*y, up, 5))

    def path(self, x: Sequence[float], y: Sequence[float]) -> str:
        """Points in a square of side 100, as SVG takes them."""
        return " ".join(f"{self.x.place(a)},{100 - self.y.place(b):.2f}" for a, b in zip(x, y, strict=True))


def profit_curve(evaluation: Evaluation, scale: float, by_spend: bool) -> Plot:
    def line(name: str, style: Style, points: Sequence[Outcome]) -> Line:
        across = [point.spend.estimate * scale if by_spend else point.share_sent for point in points]
        profits = [point.profit * scale for point in points]
        if style == "band":
            return Line(name, style, [0, *across], [ZERO, *profits])
        start = [] if style == "plan" else [0.0]
        return Line.exact(name, style, [*start, *across], [*start, *map(float, profits)])

    curves, best = evaluation.curves, max(evaluation.blanket.values(), key=lambda plan: plan.profit.estimate)
    lines = [
        line("By profit (95% band)", "band", curves["plan"]),
        line("By uplift alone", "rival", curves["uplift"]),
        line("Likeliest buyers", "other", curves["purchase_probability"]),
        line("At random", "chance", [best]),
        line(
            "Rejected plan" if evaluation.verdict == "do_not_send" else "This plan", "plan", [evaluation.plan]
        ),
    ]
    return Plot.of(
        lines, ("Spend", short) if by_spend else ("Share of rows sent to", share), ("Extra profit", short)
    )


def depth(evaluation: Evaluation, scale: float, money: Form = short) -> Plot:
    menu = evaluation.evaluator.valuation.menu
    if not menu.doses:
        raise InputError(
            "This campaign has no doses. Fit with --dose, or see each offer's profit in `blanket`."
        )
    everyone = Line(
        "Everyone gets that depth (95% band)",
        "band",
        menu.doses,
        [ZERO, *(p.profit * scale for p in evaluation.blanket.values())],
    )
    plan = Line.exact(
        "The plan, with each person's own",
        "other",
        [menu.doses[0], menu.doses[-1]],
        [evaluation.profit.estimate * scale] * 2,
    )
    return Plot.of(
        [everyone, plan],
        ("Depth of the offer", share if menu.dose_is_share else short),
        ("Extra profit", money),
    )


def qini(diagnostics: Diagnostics) -> Plot:
    shares = [0, *(point.share_sent for point in diagnostics.qini)]
    gains = [ZERO, *(point.conversions * 1000 for point in diagnostics.qini)]
    lines = [
        Line("By uplift (95% band)", "band", shares, gains),
        Line.exact("At random", "chance", [0, shares[-1]], [0, gains[-1].estimate]),
    ]
    return Plot.of(
        lines, ("Share of rows sent to", share), (f"{diagnostics.roles.gained} per 1,000 rows", short)
    )


def calibration(diagnostics: Diagnostics) -> Plot:
    bins, form = diagnostics.calibration, short if diagnostics.roles.numeric else share
    predicted = [group.predicted for group in bins]
    ends = [min(predicted), max(predicted)]
    lines = [
        Line("Held out (95%)", "points", predicted, [group.observed for group in bins]),
        Line.exact("As predicted", "chance", ends, ends),
    ]
    return Plot.of(lines, ("Predicted uplift", form), ("Held-out uplift", form))


def overlap(diagnostics: Diagnostics) -> Plot:
    unsent, sent = diagnostics.overlap.counts
    edges = [(place + side) / len(sent) for place in range(len(sent)) for side in (0, 1)]
    arms: list[tuple[str, Style, list[int]]] = [("Sent", "band", sent), ("Not sent", "rival", unsent)]
    lines = [
        Line.exact(name, style, edges, [count for count in counts for _ in (0, 1)])
        for name, style, counts in arms
    ]
    return Plot.of(lines, ("Chance of being sent an offer", share), ("Rows", short))
