"""The rows of totals that reports and spreadsheets put under a table."""

from __future__ import annotations

import re

import polars as pl

_TOTAL = re.compile(
    r"(?:(?:grand|sub|overall|report)[ -]?)?(?:totals?|sum)(?: (?:general|général|geral|rows|result))?"
    r"|summe|gesamt(?:summe|ergebnis)?|insgesamt|ergebnis|somme|suma|totale|totales|totaal|totalt|razem"
    r"|celkem|итого|всего|合計|総計|合计|总计|합계"
)
_STATISTIC = re.compile(r"average|avg|mean|median|min(?:imum)?|max(?:imum)?|count")
_MOST_ROWS = 8


def names_a_total(cell: str) -> bool:
    """As `Total`, `GRAND TOTAL:` and `Total (1,500 rows)` do."""
    return bool(_TOTAL.fullmatch(_bare(cell)))


def _bare(cell: str) -> str:
    return re.sub(r"\s*[:(].*", "", cell.casefold()).strip(" *")


def split_totals(frame: pl.DataFrame) -> tuple[pl.DataFrame, list[str]]:
    """The table without a closing total and the summary lines beside it, and the labels of those."""
    labels: list[str] = []
    while len(labels) < min(_MOST_ROWS, len(frame)) and (
        label := _label(frame, len(frame) - len(labels) - 1)
    ):
        labels.insert(0, label)
    if not any(map(names_a_total, labels)):
        return frame, []
    return frame.head(len(frame) - len(labels)), labels


def _label(frame: pl.DataFrame, place: int) -> str | None:
    """What a summary row is called. None for a row of data, such as that of a customer named Total."""
    filled = {
        name: cell for name, cell in frame.row(place, named=True).items() if cell is not None and cell != ""
    }
    texts = {name: cell for name, cell in filled.items() if isinstance(cell, str)}
    words = {name: cell for name, cell in texts.items() if any(map(str.isalpha, cell))}
    if not words:
        return None
    (column, label), above = next(iter(words.items())), frame.head(place)
    if len(filled) == 1 < frame.width - 1 and " " in label.strip():  # A footnote.
        return label
    if not (names_a_total(label) or _STATISTIC.fullmatch(_bare(label))):
        return None
    among_figures = above[column].str.contains(r"\d").mean()
    if column != next(iter(filled)) and not (isinstance(among_figures, float) and among_figures > 0.9):
        return None
    return None if any((above[name] == word).any() for name, word in words.items()) else label
