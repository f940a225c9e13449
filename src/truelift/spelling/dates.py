"""Dates and times as people type them."""

from __future__ import annotations

import re

import polars as pl

from truelift.spelling.values import Convention, Reading, by_distinct, complete, present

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
_ORDER = Convention(
    holds="dates",
    noun="order",
    flag="--date-order",
    ways={"dmy": "the day first", "mdy": "the month first"},
    doubt="have the day or the month first. Settle it with --date-order dmy or --date-order mdy",
)
_ISO, _LONG = re.compile(r"\d{4}-\d\d-\d\d([ T])\d\d:\d\d:\d\d(\.\d+)?$"), 10_000
_EXCEL_EPOCH = 25_569
_LAST_SHORT_YEAR = 39  # 39 is 2039, and 40 is 1940.


def looks_like_dates(words: pl.Series) -> pl.Series:
    return words.str.contains(_MOMENT)


def zones_stated(column: pl.Series) -> set[bool]:
    """True if some times state their zone, and False if some do not."""
    if column.dtype.is_temporal():
        return {bool(getattr(column.dtype, "time_zone", None))}
    if _as_exported(column) is not None:
        return {False}
    parts = present(column.unique()).drop_nulls().str.extract_groups(_MOMENT).struct.unnest()
    return set(parts["utc"].is_not_null() | parts["sign"].is_not_null())


def date_orders(words: pl.Series, zone: str = "UTC") -> dict[str, pl.Series]:
    """The reading of the words under each order of day and month that explains them all.

    Dates with dots, such as `01.02.2026`, have the day first unless they cannot.
    """
    orders = complete(words, {order: _read(words, order, zone) for order in _ORDER.ways})
    dotted = words.str.contains(r"\b\d\d?\.\s?\d\d?\.\s?\d").any()
    return {"dmy": orders["dmy"]} if dotted and "dmy" in orders else orders


def moments(column: pl.Series, reading: Reading, zone: str = "UTC") -> pl.Series:
    """Instants in UTC. Those that state no zone of their own are taken to be in `zone`."""
    if (exported := _as_exported(column)) is not None:
        column = exported
    if column.dtype == pl.Date or column.dtype == pl.Datetime:
        if getattr(column.dtype, "time_zone", None):
            return column.dt.convert_time_zone("UTC").dt.cast_time_unit("us")
        return pl.select(_in_utc(pl.lit(column.cast(pl.Datetime("us"))), zone)).to_series()
    return by_distinct(column, lambda cells: _spelled(cells, reading.date_order_in(column.name), zone))


def _as_exported(column: pl.Series) -> pl.Series | None:
    """A long column in ISO form with no zone, which needs none of the slow reading. Otherwise None."""
    if column.dtype != pl.String or len(column) < _LONG or not (form := _ISO.match(column[0] or "")):
        return None
    times = column.str.to_datetime(f"%Y-%m-%d{form[1]}%H:%M:%S%.f", time_unit="us", strict=False, cache=False)
    whole = times.null_count() == column.null_count() and column.str.slice(4, 1).eq("-").all()
    return times if whole else None


def _spelled(cells: pl.Series, order: str | None, zone: str) -> pl.Series:
    words = present(cells).str.replace(r"^((?:19|20)\d\d)([01]\d)([0-3]\d)$", "$1-$2-$3")
    if words.str.contains(r"^\d{5}(\.\d+)?$").all():  # Excel's count of days, where the format was lost.
        seconds = ((words.cast(pl.Float64) - _EXCEL_EPOCH) * 86_400).round().cast(pl.Int64)
        words = pl.from_epoch(seconds).dt.to_string("%F %T")
    fitting = complete(words, {order: _read(words, order, zone)}) if order else date_orders(words, zone)
    readings = fitting or {way: _read(words, way, zone) for way in _ORDER.ways}
    return _ORDER.choose(cells, words, readings, order, "Write them as 2026-03-31.")


def _in_utc(local: pl.Expr, zone: str) -> pl.Expr:
    """A clock time that happens twice is the first; one that the clocks skip is an hour on."""
    if zone == "UTC":
        return local.dt.replace_time_zone(zone)
    exact, later = (
        time.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")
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
