"""The decimal mark and the order of dates, settled once from a table's first rows."""

from __future__ import annotations

from dataclasses import dataclass

import polars as pl

from truelift.spelling import dates, values
from truelift.spelling.values import Reading
from truelift.tables.sheets import name_key

_SAMPLE_ROWS = 2_000


@dataclass(frozen=True)
class _Settled(Reading):
    """A table's reading, with the convention of each column that shows its own."""

    decimals: tuple[tuple[str, str], ...] = ()
    date_orders: tuple[tuple[str, str], ...] = ()

    def decimal_in(self, column: str) -> str | None:
        return dict(self.decimals).get(name_key(column), self.decimal)

    def date_order_in(self, column: str) -> str | None:
        return dict(self.date_orders).get(name_key(column), self.date_order)


def settle(head: pl.DataFrame, given: Reading, usual_decimal: str | None) -> Reading:
    """What was given holds everywhere. Failing that a column shows its own way, or follows the others."""
    decimals, orders = {}, {}
    for column in head.select(pl.col(pl.String)):
        words = _words(column.head(_SAMPLE_ROWS))
        if dates.looks_like_dates(words).any():
            if not given.date_order and (order := _date_order(column)):
                orders[name_key(column.name)] = order
        elif not given.decimal and words.str.contains("[.,]").any():
            marks = values.decimal_marks(words)
            if len(marks) == 1:
                decimals[name_key(column.name)] = next(iter(marks))
    return _Settled(
        encoding=given.encoding,
        separator=given.separator,
        decimal=given.decimal or (_shared(decimals) if decimals else usual_decimal),
        date_order=given.date_order or _shared(orders),
        sheet=given.sheet,
        decimals=tuple(decimals.items()),
        date_orders=tuple(orders.items()),
    )


def _words(column: pl.Series) -> pl.Series:
    return values.present(column.unique()).drop_nulls()


def _date_order(column: pl.Series) -> str | None:
    """Sorted dates can stay ambiguous for long, so those are followed past the sample."""
    orders = dates.date_orders(_words(column.head(_SAMPLE_ROWS)))
    if len(orders) == 2 and column.head(_SAMPLE_ROWS).str.contains(r"^\s*\d\d?[-/ ]\d").any():
        orders = dates.date_orders(_words(column))
    return next(iter(orders)) if len(orders) == 1 else None


def _shared(conventions: dict[str, str]) -> str | None:
    distinct = set(conventions.values())
    return distinct.pop() if len(distinct) == 1 else None
