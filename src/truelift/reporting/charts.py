"""Charts for a notebook. Each draws on the matplotlib axes given, or on new ones, and returns them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator

from truelift.arrays import Array
from truelift.display import percent, printable
from truelift.feedback import InputError
from truelift.five_strata import ENGAGES_ANYWAY, STRATA
from truelift.reporting import plots

if TYPE_CHECKING:
    from truelift.ads.pricing import Prices
    from truelift.diagnosis.diagnostics import Diagnostics
    from truelift.diagnosis.population import OfferStrata, Strata
    from truelift.evaluation.curves import Outcome
    from truelift.evaluation.moments import Estimate
    from truelift.evaluation.profit import Evaluation
    from truelift.explanation.drivers import Driver

# From Okabe and Ito's palette. Lines also differ in their dashes, for print and for any eyes.
BLUE, VERMILION, SKY, GREY, INK = "#0072B2", "#D55E00", "#56B4E9", "#A9A9A9", "#22272e"
SIZE = (5.4, 3.2)
_STYLES: dict[str, dict[str, Any]] = {
    "band": {"color": BLUE, "linewidth": 2.2, "zorder": 3},
    "plan": {
        "color": BLUE,
        "marker": "o",
        "markeredgecolor": "white",
        "markersize": 9,
        "linestyle": "",
        "zorder": 4,
    },
    "rival": {"color": INK, "linewidth": 1.4, "linestyle": (0, (5, 2))},
    "other": {"color": VERMILION, "linewidth": 1.4, "linestyle": "-."},
    "chance": {"color": GREY, "linewidth": 1.4, "linestyle": ":"},
}
NAMES = {stratum: f"{stratum.replace('_', ' ').capitalize()}s" for stratum in STRATA}
NAMES[ENGAGES_ANYWAY] = "Use it anyway"


def canvas(ax: Axes | None, grid: Literal["x", "y"] = "y") -> Axes:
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


def show_amounts(axis: Axis) -> None:
    axis.set_major_formatter(lambda value, _: f"{value:,.10g}")


def show_shares(axis: Axis) -> None:
    axis.set_major_formatter(lambda value, _: f"{100 * value:.6g}%" if abs(value) > 1e-12 else "0%")


def name_rows(ax: Axes, names: Sequence[str]) -> None:
    ax.set_yticks(range(len(names)), [label(name) for name in names])
    ax.set_ylim(len(names) - 0.4, -0.6)


def whiskers(estimates: Sequence[Estimate]) -> Array:
    return np.array([(e.estimate - e.low, e.high - e.estimate) for e in estimates]).T


def legend(ax: Axes) -> None:
    ax.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.42, 1), ncols=2, fontsize="small")


def strata(result: Strata | OfferStrata, ax: Axes | None = None) -> Axes:
    """The share of people in each stratum.

    Args:
        result: What `strata` returned, or one of its offers.
        ax: Where to draw. By default, on new axes.

    Returns:
        The axes.

    Examples:
        >>> ax = tl.charts.strata(tl.strata(campaign, model=model))
    """
    if not any(result.strata.values()):
        raise InputError("There are no strata to draw. They need a yes-or-no outcome, and rows in both arms.")
    ax = canvas(ax, "x")
    shares = {name: share.clip(0, 1) for name, share in result.strata.items() if share}
    colours = [{"coupon_buyer": BLUE, "always_buyer": VERMILION}.get(name, GREY) for name in shares]
    values, lengths = list(shares.values()), [share.estimate for share in shares.values()]
    ax.barh(range(len(values)), lengths, 0.62, color=colours, xerr=whiskers(values), ecolor=INK)
    for row, share in enumerate(values):
        text = percent(share.estimate)
        ax.annotate(text, (share.high, row), (5, 0), textcoords="offset points", va="center")
    name_rows(ax, [NAMES[name] for name in shares])
    ax.set(xlim=(0, 1.2 * max(v.high for v in values)), xticks=[], xlabel="Share of people")
    return ax


def waste(plans: Mapping[str, Outcome], ax: Axes | None = None, *, scale: float = 1.0) -> Axes:
    """Each plan's spend, split into what goes to free riders and the rest.

    Args:
        plans: By name, such as an evaluation's `blanket`.
        ax: Where to draw. By default, on new axes.
        scale: The number of rows to show totals for.

    Returns:
        The axes.

    Examples:
        >>> ax = tl.charts.waste(tl.evaluate(model, campaign, coupon).blanket, scale=4000)
    """
    ax, rows = canvas(ax, "x"), range(len(plans))
    spend = np.array([plan.spend.estimate for plan in plans.values()]) * scale
    wasted = (np.array([plan.waste.estimate for plan in plans.values()]) * scale).clip(0, spend)
    ax.barh(rows, wasted, 0.6, color=VERMILION, hatch="//", edgecolor="white", label="To free riders")
    ax.barh(rows, spend - wasted, 0.6, wasted, color=BLUE, edgecolor="white", label="The rest")
    name_rows(ax, list(plans))
    show_amounts(ax.xaxis)
    ax.xaxis.set_major_locator(MaxNLocator(4))
    return _finished(ax, xlabel="Spend")


def _finished(ax: Axes, **settings: object) -> Axes:
    ax.set(**settings)
    legend(ax)
    return ax


def _drawn(plot: plots.Plot, ax: Axes | None) -> Axes:
    ax = canvas(ax)
    for name, style, x, y in plot.lines:
        middles = [value.estimate for value in y]
        if style == "points":
            ax.errorbar(x, middles, whiskers(y), fmt="o", color=BLUE, label=name)
        else:
            ax.plot(x, middles, label=name, **_STYLES[style])
        if style == "band":
            ax.fill_between(x, [v.low for v in y], [v.high for v in y], color=BLUE, alpha=0.16, linewidth=0)
    ax.axhline(0, color=GREY, linewidth=0.8)
    ax.xaxis.set_major_formatter(lambda value, _: plot.x.form(value))
    ax.yaxis.set_major_formatter(lambda value, _: plot.y.form(value))
    return _finished(ax, xlabel=plot.x.label, ylabel=label(plot.y.label, 48))


def profit_curve(
    evaluation: Evaluation, ax: Axes | None = None, *, scale: float | None = None, by_spend: bool = False
) -> Axes:
    """Held-out profit at every budget with its 95% band, the baselines, and the chosen plan.

    Args:
        evaluation: What `evaluate` returned.
        ax: Where to draw. By default, on new axes.
        scale: The number of rows to show totals for. By default, the log's.
        by_spend: Plot against the spend, in place of the share sent to.

    Returns:
        The axes.

    Examples:
        >>> ax = tl.charts.profit_curve(tl.evaluate(model, campaign, coupon))
    """
    return _drawn(
        plots.profit_curve(evaluation, scale or evaluation.rows + evaluation.left_out, by_spend), ax
    )


def depth(evaluation: Evaluation, ax: Axes | None = None, *, scale: float | None = None) -> Axes:
    """Held-out profit from giving everyone each dose, with its 95% band, beside the plan's own.

    Args:
        evaluation: What `evaluate` returned, for a campaign with doses.
        ax: Where to draw. By default, on new axes.
        scale: The number of rows to show totals for. By default, the log's.

    Returns:
        The axes.

    Examples:
        >>> log = shop.log.with_columns(off=(pl.col("group") == "coupon") * (2 + pl.int_range(pl.len()) % 3))
        >>> doses = tl.Campaign(log, treatment="off", dose=True, outcome="bought", features=["channel"])
        >>> ax = tl.charts.depth(tl.evaluate(tl.fit(doses), doses, tl.Coupon(margin=20)))
    """
    return _drawn(plots.depth(evaluation, scale or evaluation.rows + evaluation.left_out), ax)


def qini(diagnostics: Diagnostics, ax: Axes | None = None) -> Axes:
    """Extra conversions from sending down the uplift ranking, with a 95% band.

    Args:
        diagnostics: What `diagnose` returned.
        ax: Where to draw. By default, on new axes.

    Returns:
        The axes.

    Examples:
        >>> ax = tl.charts.qini(tl.diagnose(model, campaign, coupon))
    """
    return _drawn(plots.qini(diagnostics), ax)


def calibration(diagnostics: Diagnostics, ax: Axes | None = None) -> Axes:
    """Held-out uplift against predicted uplift, by decile.

    Args:
        diagnostics: What `diagnose` returned.
        ax: Where to draw. By default, on new axes.

    Returns:
        The axes.

    Examples:
        >>> ax = tl.charts.calibration(tl.diagnose(model, campaign, coupon))
    """
    return _drawn(plots.calibration(diagnostics), ax)


def driver(feature: Driver, ax: Axes | None = None, *, measure: str = "profit") -> Axes:
    """Held-out and predicted profit or uplift, along one feature's values.

    Args:
        feature: One of the `drivers` that `explain` found.
        ax: Where to draw. By default, on new axes.
        measure: `profit` or `uplift`.

    Returns:
        The axes.

    Examples:
        >>> ax = tl.charts.driver(tl.explain(model, coupon).drivers[0])
    """
    if not feature.curve or measure not in feature.reliance:
        raise InputError(
            f"There is no curve of {measure!r} by {feature.feature!r}. Choose profit or uplift, and no id."
        )
    ax, rows, held_out = (
        canvas(ax, "x"),
        range(len(feature.curve)),
        [p.held_out[measure] for p in feature.curve],
    )
    middles = [figure.estimate for figure in held_out]
    ax.errorbar(middles, rows, xerr=whiskers(held_out), fmt="o", color=BLUE, label="Held out (95%)")
    ax.plot(
        [p.predicted[measure] for p in feature.curve],
        rows,
        "D",
        color=VERMILION,
        fillstyle="none",
        label="Predicted",
    )
    ax.axvline(0, color=GREY, linewidth=0.8)
    name_rows(ax, [point.values for point in feature.curve])
    show_amounts(ax.xaxis)
    return _finished(ax, xlabel=f"{measure.capitalize()} a send", ylabel=label(feature.feature))


def overlap(diagnostics: Diagnostics, ax: Axes | None = None) -> Axes:
    """How the chance of being sent an offer is spread in each arm.

    Args:
        diagnostics: What `diagnose` returned.
        ax: Where to draw. By default, on new axes.

    Returns:
        The axes.

    Examples:
        >>> ax = tl.charts.overlap(tl.diagnose(model, campaign, coupon))
    """
    return _drawn(plots.overlap(diagnostics), ax)


def balance(diagnostics: Diagnostics, ax: Axes | None = None) -> Axes:
    """The features in which the arms differ most, before and after weighting.

    Args:
        diagnostics: What `diagnose` returned.
        ax: Where to draw. By default, on new axes.

    Returns:
        The axes.

    Examples:
        >>> ax = tl.charts.balance(tl.diagnose(model, campaign, coupon))
    """
    worst = sorted(diagnostics.balance, key=lambda gaps: -max(gaps.raw, gaps.weighted))[:8]
    ax, rows = canvas(ax, "x"), range(len(worst))
    ax.plot([b.raw for b in worst], rows, "s", color=VERMILION, fillstyle="none", label="As logged")
    ax.plot([b.weighted for b in worst], rows, "o", color=BLUE, label="Weighted", clip_on=False)
    ax.axvline(0.1, color=GREY, linestyle=":")
    name_rows(ax, [b.feature for b in worst])
    return _finished(ax, xlabel="Gap, in standard deviations", xlim=(0, None))


def free_riders(prices: Prices, ax: Axes | None = None) -> Axes:
    """Each ad's free-rider share against its conversions, as in the ad paper's Figure 3.

    Args:
        prices: What `price` returned.
        ax: Where to draw. By default, on new axes.

    Returns:
        The axes.

    Examples:
        >>> ax = tl.charts.free_riders(tl.price(campaign, basis="cpc", bid=2, model=model))
    """
    ax, volumes = canvas(ax), {name: ad.conversions for name, ad in prices.ads.items()}
    shares = {
        name: share for name, ad in prices.ads.items() if (share := ad.metrics.rates["free_rider_share"])
    }
    points = {name: (volumes[name], share.estimate) for name, share in shares.items()}
    if points:
        x, y = zip(*points.values(), strict=True)
        ax.errorbar(x, y, whiskers([*shares.values()]), fmt="o", color=BLUE, clip_on=False)
    for name in sorted(points, key=lambda name: -volumes[name])[:10]:
        ax.annotate(label(name, 16), points[name], (6, 3), textcoords="offset points", fontsize="small")
    show_amounts(ax.xaxis)
    show_shares(ax.yaxis)
    ax.set(xlabel="Conversions after a click", ylabel="Free-rider share", ylim=(0, 1))
    ax.set_xlim(0, 1.25 * max(volumes.values(), default=0) + 1)
    return ax
