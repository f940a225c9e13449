"""Dates and times as people type them."""

from __future__ import annotations

from typing import Literal, NoReturn

import polars as pl

from truelift.feedback import InputError
from truelift.spelling.values import Reading, present, refuse_values

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_NAME = rf"(?:{'|'.join(_MONTHS)})[a-z]*"
_MOMENT = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+)?"
    rf"(?<a>\d{{1,4}}|{_NAME})(?:st|nd|rd|th)?[-/.\s]\s?"
    rf"(?<b>\d{{1,2}}|{_NAME})(?:st|nd|rd|th)?[-/.,\s]\s?(?<c>\d{{4}}|\d{{1,2}})"
    r"(?:(?:t|,?\s+)(?<hour>\d{1,2}):(?<minute>\d\d)(?::(?<second>\d\d(?:[.,]\d+)?))?"
    r"\s*(?<half>am|pm)?\s*(?<utc>z|utc|gmt)?"
    r"(?:(?<sign>[-+])(?<zone_hour>\d\d?):?(?<zone_minute>\d\d)?)?)?$"
)
_FIRST = {"dmy": "day", "mdy": "month"}
_EXCEL_EPOCH = 25_569
_LAST_SHORT_YEAR = 39  # 39 is 2039, and 40 is 1940.


def looks_like_dates(words: pl.Series) -> pl.Series:
    return words.str.contains(_MOMENT)


def zones_stated(column: pl.Series) -> set[bool]:
    """True if some times state their zone, and False if some do not."""
    if column.dtype.is_temporal():
        return {bool(getattr(column.dtype, "time_zone", None))}
    parts = present(column.unique()).drop_nulls().str.extract_groups(_MOMENT).struct.unnest()
    return set(parts["utc"].is_not_null() | parts["sign"].is_not_null())


def date_orders(words: pl.Series, zone: str = "UTC") -> dict[str, pl.Series]:
    """The reading of the words under each order of day and month that explains them all.

    Dates with dots, such as `01.02.2026`, have the day first unless they cannot.
    """
    readings = {order: _read(words, order, zone) for order in _FIRST}
    orders = {o: read for o, read in readings.items() if read.null_count() == words.null_count()}
    dotted = words.str.contains(r"\b\d\d?\.\s?\d\d?\.\s?\d").any()
    return {"dmy": orders["dmy"]} if dotted and "dmy" in orders else orders


def moments(column: pl.Series, reading: Reading, zone: str = "UTC") -> pl.Series:
    """Instants in UTC. Those that state no zone of their own are taken to be in `zone`."""
    if column.dtype == pl.Date or column.dtype == pl.Datetime:
        if getattr(column.dtype, "time_zone", None):
            return column.dt.convert_time_zone("UTC").dt.cast_time_unit("us")
        return pl.select(_in_utc(pl.lit(column.cast(pl.Datetime("us"))), zone)).to_series()
    distinct = column.unique(maintain_order=True)
    words = present(distinct).str.replace(r"^((?:19|20)\d\d)([01]\d)([0-3]\d)$", "$1-$2-$3")
    if words.str.contains(r"^\d{5}(\.\d+)?$").all():  # Excel's count of days, where the format was lost.
        seconds = ((words.cast(pl.Float64) - _EXCEL_EPOCH) * 86_400).round().cast(pl.Int64)
        words = pl.from_epoch(seconds).dt.to_string("%F %T")
    order = reading.date_order_in(column.name)
    orders = {order: _read(words, order, zone)} if order else date_orders(words, zone)
    values = next(iter(orders.values()), None)
    if values is None or values.null_count() > words.null_count():
        _refuse_odd_dates(distinct, words, order)
    if len(orders) == 2 and not orders["dmy"].equals(orders["mdy"]):
        raise InputError(
            f"In column {column.name!r}, {distinct.filter(orders['dmy'] != orders['mdy'])[0]!r} "
            "could have the day or the month first. Settle it with --date-order dmy or --date-order mdy."
        )
    return column.replace_strict(distinct, values, return_dtype=values.dtype)


def _refuse_odd_dates(cells: pl.Series, words: pl.Series, order: str | None) -> NoReturn:
    unread = {either: _read(words, either, "UTC").is_null() & words.is_not_null() for either in _FIRST}
    if (never := unread["dmy"] & unread["mdy"]).any():
        refuse_values(cells, cells.filter(never), "dates", "Write them as 2026-03-31.")
    order = order or min(unread, key=lambda either: unread[either].sum())
    refuse_values(
        cells,
        cells.filter(unread[order]),
        f"dates with the {_FIRST[order]} first",
        "Correct those cells or, if the order is the other one, name it with --date-order.",
    )


def _in_utc(local: pl.Expr, zone: str) -> pl.Expr:
    """A clock time that happens twice is the first; one that the clocks skip is an hour on."""
    ambiguous: Literal["earliest"] = "earliest"
    exact, later = (
        time.dt.replace_time_zone(zone, ambiguous=ambiguous, non_existent="null")
        for time in (local, local + pl.duration(hours=1))
    )
    return exact.fill_null(later).dt.convert_time_zone("UTC")


def _read(words: pl.Series, order: str, zone: str) -> pl.Series:
    parts = words.str.extract_groups(_MOMENT).struct.unnest()
    named = {p: pl.col(p).str.contains("^[a-z]") for p in "ab"}
    months = {name: str(number) for number, name in enumerate(_MONTHS, 1)}
    a, b, c = (pl.col(p).str.replace(r"^([a-z]{3}).*", "$1").replace(months).cast(pl.Int32) for p in "abc")
    year_first = (pl.col("a").str.len_bytes() == 4) & ~named["a"]
    month_first = named["a"] | (~named["b"] & (order == "mdy"))
    century = pl.when(c > 99).then(0).when(c > _LAST_SHORT_YEAR).then(1900).otherwise(2000)
    year = pl.when(year_first).then(a).otherwise(c + century)
    month = pl.when(month_first & ~year_first).then(a).otherwise(b)
    day = pl.when(year_first).then(c).when(month_first).then(b).otherwise(a)

    def number(name: str) -> pl.Expr:
        return pl.col(name).str.replace(",", ".").cast(pl.Float64).fill_null(0)

    half = pl.col("half")
    hour = pl.when(half.is_null()).then(number("hour")).otherwise(number("hour") % 12)
    minutes = (hour + 12 * half.eq_missing("pm")) * 60 + number("minute")
    east = number("zone_hour") * 60 + number("zone_minute")
    minutes -= pl.when(pl.col("sign") == "-").then(-east).otherwise(east)
    midnight = pl.format("{}-{}-{}", year, month, day).str.to_datetime(
        "%Y-%m-%d", time_unit="us", strict=False
    )
    clock = midnight + pl.duration(microseconds=((minutes * 60 + number("second")) * 1e6).round())
    stated = pl.col("utc").is_not_null() | pl.col("sign").is_not_null()
    instant = pl.when(stated).then(clock.dt.replace_time_zone("UTC")).otherwise(_in_utc(clock, zone))
    return parts.select(instant.alias(words.name)).to_series()
