"""Figures 3 to 6 of the incentive paper."""

from __future__ import annotations

import polars as pl
from matplotlib.axes import Axes

from truelift.five_strata import STRATA
from truelift.reporting.charts import (
    BLUE,
    GREY,
    INK,
    NAMES,
    VERMILION,
    canvas,
    legend,
    name_rows,
    show_amounts,
    show_shares,
)


def sweep(table: pl.DataFrame, incentive: str, ax: Axes | None = None) -> Axes:
    """Reward against the cost or the budget."""
    ax, setting = canvas(ax), table.columns[2]
    for method, colour, style in (("CF-MTL", BLUE, "o-"), ("DR", INK, "s--"), ("Naive", VERMILION, "^-.")):
        own = table.filter(incentive=incentive, method=method)
        ax.plot(own[setting], own["reward"], style, color=colour, label=method)
    show_amounts(ax.yaxis)
    ax.set(xlabel=setting.capitalize(), ylabel="Reward")
    legend(ax)
    return ax


def group(shares: dict[str, float], ax: Axes | None = None) -> Axes:
    """The predicted strata of one group of pairs."""
    ax = canvas(ax, "x")
    ax.barh(range(len(STRATA)), [shares[name] for name in STRATA], 0.62, color=[GREY] * 3 + [BLUE, VERMILION])
    name_rows(ax, list(NAMES.values()))
    show_shares(ax.xaxis)
    ax.set_xlim(0, 0.7 if max(shares[name] for name in STRATA) < 0.7 else 1)
    return ax
