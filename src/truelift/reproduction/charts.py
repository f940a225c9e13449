"""Figures 3 to 6 of the incentive paper."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
import polars as pl
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure

from truelift.five_strata import STRATA
from truelift.reporting import charts
from truelift.reporting.charts import BLUE, GREY, INK, SIZE, VERMILION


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


def svg(chart: Callable[..., Any], *data: Any, height: float | None = None, **options: Any) -> Any:
    """A chart as inline SVG. Its text stays text, which matplotlib escapes and the browser sets."""

    style: Any = {"svg.fonttype": "none", "svg.hashsalt": "truelift", "font.size": 11, "text.usetex": False}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        picture, text = (Figure(figsize=(SIZE[0], height or SIZE[1]), layout="constrained"), io.StringIO())
        chart(*data, picture.subplots(), **options)
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        FigureCanvasSVG(picture).print_svg(text, metadata=blank)  # `savefig` would draw it all twice.
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])
