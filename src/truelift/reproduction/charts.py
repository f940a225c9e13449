"""Figures 3 to 6 of the incentive paper."""

from __future__ import annotations

import polars as pl
from matplotlib.axes import Axes

from truelift.five_strata import STRATA
from truelift.reporting import charts
from truelift.reporting.charts import BLUE, GREY, INK, VERMILION


def sweep(table: pl.DataFrame, incentive: str, ax: Axes | None = None) -> Axes:
    """Reward against the cost or the budget."""
    ax, setting = charts.canvas(ax), table.columns[2]
    for method, colour, style in (("CF-MTL", BLUE, "o-"), ("DR", INK, "s--"), ("Naive", VERMILION, "^-.")):
        line = table.filter(incentive=incentive, method=method)
        ax.plot(line[setting], line["reward"], style, color=colour, label=method)
    charts.show_amounts(ax.yaxis)
    ax.set(xlabel=setting.capitalize(), ylabel="Reward")
    charts.legend(ax)
    return ax


def group(shares: dict[str, float], ax: Axes | None = None) -> Axes:
    """The predicted strata of one group of pairs."""
    ax = charts.canvas(ax, "x")
    ax.barh(range(len(STRATA)), [shares[name] for name in STRATA], 0.62, color=[GREY] * 3 + [BLUE, VERMILION])
    charts.name_rows(ax, list(charts.NAMES.values()))
    charts.show_shares(ax.xaxis)
    ax.set_xlim(0, 0.7 if max(shares[name] for name in STRATA) < 0.7 else 1)
    return ax
