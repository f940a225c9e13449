"""The report's charts. Each draws on the matplotlib axes given, or on new ones, and returns them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from truelift.display import percent, printable

if TYPE_CHECKING:
    from truelift.ads.pricing import Prices
    from truelift.diagnosis.diagnostics import Diagnostics
    from truelift.diagnosis.population import OfferStrata, Strata
    from truelift.evaluation.moments import Estimate
    from truelift.evaluation.profit import Evaluation, Outcome

# From Okabe and Ito's palette. Lines also differ in their dashes, for print and for any eyes.
BLUE, VERMILION, SKY, GREY, INK = "#0072B2", "#D55E00", "#56B4E9", "#A9A9A9", "#22272e"
SIZE = (5.4, 3.2)
NAMES = {
    "never_buyer": "Never buyers",
    "never_taker": "Never takers",
    "coupon_taker": "Coupon takers",
    "coupon_buyer": "Coupon buyers",
    "always_buyer": "Always buyers",
}


def canvas(ax: Axes | None, grid: Any = "y") -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=SIZE, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(GREY)
    ax.grid(axis=grid, color="#e8e8e8")
    ax.set_axisbelow(True)
    ax.tick_params(length=0, pad=5)
    ax.xaxis.set_major_locator(MaxNLocator(5))
    ax.yaxis.set_major_locator(MaxNLocator(5))
    return ax


def label(text: str, most: int = 24) -> str:
    """Users' text, short enough for an axis, and never read as mathematics."""
    text = printable(text)
    return (text if len(text) <= most else text[: most - 1] + "…").replace("$", r"\$")


def show_amounts(axis: Any) -> None:
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))


def show_shares(axis: Any) -> None:
    axis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{100 * value:.6g}%" if abs(value) > 1e-12 else "0%")
    )


def name_rows(ax: Axes, names: Sequence[str]) -> None:
    ax.set_yticks(range(len(names)), [label(name) for name in names])
    ax.set_ylim(len(names) - 0.4, -0.6)


def whiskers(estimates: Sequence[Estimate]) -> Any:
    return np.array([(e.estimate - e.low, e.high - e.estimate) for e in estimates]).T


def legend(ax: Axes) -> None:
    ax.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.42, 1), ncols=2, fontsize="small")


def strata(result: Strata | OfferStrata, ax: Axes | None = None) -> Axes:
    """The share of people in each stratum."""
    ax = canvas(ax, "x")
    shares = {name: share.clip(0, 1) for name, share in result.strata.items() if share}
    colours = [{"coupon_buyer": BLUE, "always_buyer": VERMILION}.get(name, GREY) for name in shares]
    values = list(shares.values())
    ax.barh(
        range(len(values)),
        [v.estimate for v in values],
        0.62,
        color=colours,
        xerr=whiskers(values),
        ecolor=INK,
    )
    for place, share in enumerate(values):
        ax.annotate(
            percent(share.estimate), (share.high, place), (5, 0), textcoords="offset points", va="center"
        )
    name_rows(ax, [NAMES[name] for name in shares])
    ax.set(xlim=(0, 1.2 * max(v.high for v in values)), xticks=[], xlabel="Share of people")
    return ax


def waste(plans: Mapping[str, Outcome], ax: Axes | None = None, *, scale: float = 1.0) -> Axes:
    """Each plan's spend, split into what goes to free riders and the rest."""
    ax = canvas(ax, "x")
    spend = np.array([own.spend.estimate for own in plans.values()]) * scale
    wasted = (np.array([own.waste.estimate for own in plans.values()]) * scale).clip(0, spend)
    ax.barh(
        range(len(spend)), wasted, 0.6, color=VERMILION, hatch="//", edgecolor="white", label="To free riders"
    )
    ax.barh(range(len(spend)), spend - wasted, 0.6, wasted, color=BLUE, edgecolor="white", label="The rest")
    name_rows(ax, list(plans))
    show_amounts(ax.xaxis)
    ax.xaxis.set_major_locator(MaxNLocator(4))
    ax.set_xlabel("Spend")
    legend(ax)
    return ax


def _band(ax: Axes, x: Any, estimates: Sequence[Estimate], scale: float, name: str) -> None:
    middle, low, high = np.array([(0, 0, 0), *((e.estimate, e.low, e.high) for e in estimates)]).T * scale
    ax.fill_between(x, low, high, color=BLUE, alpha=0.16, linewidth=0)
    ax.plot(x, middle, color=BLUE, linewidth=2.2, label=name, zorder=3)
    ax.axhline(0, color=GREY, linewidth=0.8)
    show_amounts(ax.yaxis)


def profit_curve(
    evaluation: Evaluation, ax: Axes | None = None, *, scale: float | None = None, by_spend: bool = False
) -> Axes:
    """Held-out profit at every budget with its 95% band, the baselines, and the chosen plan."""
    ax, factor = canvas(ax), scale or evaluation.rows + evaluation.left_out

    def across(points: Sequence[Any]) -> list[float]:
        return [0, *(p.spend.estimate * factor if by_spend else p.share_sent for p in points)]

    def line(points: Sequence[Any], name: str, **style: Any) -> None:
        ax.plot(
            across(points),
            [0, *(p.profit.estimate * factor for p in points)],
            label=name,
            linewidth=1.4,
            **style,
        )

    curves = evaluation.curves
    _band(ax, across(curves["plan"]), [p.profit for p in curves["plan"]], factor, "By profit (95% band)")
    line(curves["uplift"], "By uplift alone", color=INK, linestyle=(0, (5, 2)))
    line(curves["purchase_probability"], "Likeliest buyers", color=VERMILION, linestyle="-.")
    line(
        [max(evaluation.blanket.values(), key=lambda own: own.profit.estimate)],
        "At random",
        color=GREY,
        linestyle=":",
    )
    chosen = across([evaluation.plan])[1], evaluation.profit.estimate * factor
    ax.plot(
        *chosen,
        "o",
        color=BLUE,
        markeredgecolor="white",
        markersize=9,
        zorder=4,
        clip_on=False,
        label="Rejected plan" if evaluation.verdict == "do_not_send" else "This plan",
    )
    (show_amounts if by_spend else show_shares)(ax.xaxis)
    ax.set(
        xlabel="Spend" if by_spend else "Share of rows sent to",
        ylabel="Extra profit",
        xlim=(0, None if by_spend else 1),
    )
    legend(ax)
    return ax


def qini(diagnostics: Diagnostics, ax: Axes | None = None) -> Axes:
    """Extra conversions from sending down the uplift ranking, with a 95% band."""
    ax, points = canvas(ax), diagnostics.qini
    _band(
        ax,
        [0, *(p.share_sent for p in points)],
        [p.conversions for p in points],
        1000,
        "By uplift (95% band)",
    )
    ax.plot(
        [0, points[-1].share_sent],
        [0, 1000 * points[-1].conversions.estimate],
        ":",
        color=GREY,
        label="At random",
    )
    show_shares(ax.xaxis)
    ax.set(xlabel="Share of rows sent to", ylabel="Extra conversions per 1,000 rows", xlim=(0, 1))
    legend(ax)
    return ax


def calibration(diagnostics: Diagnostics, ax: Axes | None = None) -> Axes:
    """Held-out uplift against predicted uplift, by decile."""
    ax, bins = canvas(ax), diagnostics.calibration
    predicted, observed = [b.predicted for b in bins], [b.observed for b in bins]
    ax.errorbar(
        predicted,
        [o.estimate for o in observed],
        whiskers(observed),
        fmt="o",
        color=BLUE,
        label="Held out (95%)",
    )
    ax.axline((predicted[0], predicted[0]), slope=1, color=GREY, linestyle=":", label="As predicted")
    show_shares(ax.xaxis)
    show_shares(ax.yaxis)
    ax.set(xlabel="Predicted uplift", ylabel="Held-out uplift")
    legend(ax)
    return ax


def overlap(diagnostics: Diagnostics, ax: Axes | None = None) -> Axes:
    """How the chance of being sent an offer is spread in each arm."""
    ax, (unsent, sent) = canvas(ax), diagnostics.overlap.counts
    edges = np.linspace(0, 1, len(sent) + 1)
    ax.stairs(sent, edges, fill=True, color=SKY, label="Sent")
    ax.stairs(unsent, edges, color=INK, linewidth=1.4, label="Not sent")
    show_shares(ax.xaxis)
    show_amounts(ax.yaxis)
    ax.set(xlabel="Chance of being sent an offer", ylabel="Rows", xlim=(0, 1))
    legend(ax)
    return ax


def balance(diagnostics: Diagnostics, ax: Axes | None = None) -> Axes:
    """The features in which the arms differ most, before and after weighting."""
    ax, worst = (
        canvas(ax, "x"),
        sorted(diagnostics.balance, key=lambda own: -max(own.raw, own.weighted))[:8],
    )
    ax.plot(
        [b.raw for b in worst], range(len(worst)), "s", color=VERMILION, fillstyle="none", label="As logged"
    )
    ax.plot([b.weighted for b in worst], range(len(worst)), "o", color=BLUE, label="Weighted", clip_on=False)
    ax.axvline(0.1, color=GREY, linestyle=":")
    name_rows(ax, [b.feature for b in worst])
    ax.set(xlabel="Gap, in standard deviations", xlim=(0, None))
    legend(ax)
    return ax


def free_riders(prices: Prices, ax: Axes | None = None) -> Axes:
    """Each ad's free-rider share against its conversions, as in the ad paper's Figure 3."""
    ax = canvas(ax)
    ads = [
        (name, ad.conversions, share)
        for name, ad in prices.ads.items()
        if (share := ad.metrics.rates["free_rider_share"])
    ]
    if ads:
        _, volumes, shares = zip(*ads, strict=True)
        ax.errorbar(
            volumes,
            [share.estimate for share in shares],
            whiskers(shares),
            fmt="o",
            color=BLUE,
            clip_on=False,
        )
    for name, volume, share in sorted(ads, key=lambda ad: -ad[1])[:10]:
        ax.annotate(
            label(name, 16), (volume, share.estimate), (6, 3), textcoords="offset points", fontsize="small"
        )
    show_amounts(ax.xaxis)
    show_shares(ax.yaxis)
    ax.set(xlabel="Conversions after a click", ylabel="Free-rider share", ylim=(0, 1))
    ax.set_xlim(0, 1.25 * max((ad.conversions for ad in prices.ads.values()), default=0) + 1)
    return ax
