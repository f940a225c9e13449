"""The time at which dates become ages: a column, or one date for every row."""

from __future__ import annotations

import datetime as dt
import re
from typing import TypeAlias

import polars as pl

from truelift.feedback import InputError
from truelift.spelling import dates
from truelift.spelling.values import Reading

Present: TypeAlias = float | pl.Series  # In days since 1970: one for all rows, or one for each.
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ].*)?")


def as_of_text(as_of: object) -> str | None:
    """A column's name, or a date in ISO form. `today` is fixed when it is given."""
    if isinstance(as_of, dt.date):
        return as_of.isoformat()
    if as_of is None:
        return None
    if not isinstance(as_of, str):
        raise InputError(f"--as-of must be a column's name or a date; got {type(as_of).__name__}.")
    if as_of.strip().lower() == "today":
        return dt.date.today().isoformat()
    if not is_date(as_of) and not dates.looks_like_dates(pl.Series([as_of.strip().lower()]))[0]:
        return as_of
    try:
        return dates.moments(pl.Series([as_of]), Reading())[0].isoformat().removesuffix("T00:00:00+00:00")
    except InputError:
        raise InputError(f"Write the date of --as-of as 2026-03-31; got {as_of!r}.") from None


def is_date(as_of: str) -> bool:
    return bool(_ISO.fullmatch(as_of))


def as_of_columns(as_of: str | None) -> list[str]:
    """The column that must be read, if there is one."""
    return [] if as_of is None or is_date(as_of) else [as_of]


def days(column: pl.Series, reading: Reading) -> pl.Series:
    """Dates as days since 1970."""
    return dates.moments(column, reading).dt.epoch("us") / 86_400e6


def day(moment: dt.date) -> float:
    """`days` of one date. With no zone, it is in UTC."""
    if not isinstance(moment, dt.datetime):
        moment = dt.datetime.combine(moment, dt.time())
    return moment.replace(tzinfo=moment.tzinfo or dt.UTC).timestamp() / 86_400


def present_day(as_of: str | None, frame: pl.DataFrame, reading: Reading) -> Present | None:
    """The day from which ages are counted. None without `as_of`."""
    if as_of is None:
        return None
    if is_date(as_of):
        return day(dt.datetime.fromisoformat(as_of))
    present = days(frame[as_of], reading)
    if present.has_nulls():
        raise InputError(f"Column {as_of!r} has blanks, and --as-of needs every row's date. Fill them in.")
    return present
