"""The pages of `price` and `explain`. Each result is saved as a page or as a table, by the path's ending."""

from __future__ import annotations

from truelift.ads.pricing import Prices
from truelift.explanation.explaining import Explanation
from truelift.files import PathLike, write_text
from truelift.reporting.markup import render
from truelift.tables.writing import write_table


def _is_page(path: PathLike) -> bool:
    return str(path).lower().endswith(".html")


def save_prices(prices: Prices, path: PathLike) -> None:
    if _is_page(path):
        write_text(path, render("prices.html", prices=prices))
    else:
        write_table([prices.table], path)


def save_explanation(explanation: Explanation, path: PathLike) -> None:
    if _is_page(path):
        write_text(path, render("explanation.html", explanation=explanation))
    else:
        explanation.save(path)
