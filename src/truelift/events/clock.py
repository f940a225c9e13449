"""Times from several tables, read onto one clock; and lengths of time."""

from __future__ import annotations

import datetime as dt
import re
import zoneinfo

import polars as pl

from truelift.arrays import Array
from truelift.feedback import InputError, counted
from truelift.spelling import ages, dates, values
from truelift.spelling.values import Reading

MICROSECOND = dt.timedelta(microseconds=1)
DAY = dt.timedelta(days=1) // MICROSECOND
_UNITS = {"w": "weeks", "d": "days", "h": "hours", "m": "minutes"}


class Clock:
    """Reads times, and refuses to guess the zone of some when others state theirs."""

    def __init__(self, zone: str | None) -> None:
        self.zone, self.stated = zone, set[bool]()
        if zone and zone not in zoneinfo.available_timezones():
            raise InputError(f"--timezone {zone} is unknown. Give a name such as UTC or Europe/Berlin.")

    def read(self, column: pl.Series, reading: Reading) -> pl.Series:
        if column.dtype.is_numeric() or values.text(column.head(100)).str.contains(r"^\d{9,}(\.\d+)?$").any():
            since = values.numbers(column, Reading(decimal="."))
            per_unit = pl.when(since < 1e11).then(1e6).when(since < 1e14).then(1e3).otherwise(1)
            if not since.is_between(1e8, 1e17).all():
                raise InputError(
                    f"Column {column.name!r} holds numbers that are not Unix times. Write them as "
                    "2026-03-31 14:00."
                )
            times = pl.select((since * per_unit).cast(pl.Int64).cast(pl.Datetime("us", "UTC"))).to_series()
            self.stated.add(True)
        else:
            times = dates.moments(column, reading, self.zone or "UTC")
            self.stated |= dates.zones_stated(column)
        if blank := times.null_count():
            raise InputError(f"Column {column.name!r} is blank on {counted(blank)}. Fill in the times.")
        return times

    def instants(self, frame: pl.DataFrame, when: str, reading: Reading) -> Array:
        """In microseconds since 1970. `when` is one of the frame's columns, or one date for all its rows."""
        if when in frame.columns:
            return self.read(frame[when], reading).dt.epoch("us").to_numpy()
        moment = self.read(pl.Series("the date", [when]), reading).dt.epoch("us")
        return moment.new_from_index(0, len(frame)).to_numpy()

    def as_written(self, column: pl.Series, reading: Reading) -> pl.Series:
        """For an output: in UTC, unless no time had a zone and none was given."""
        times = self.read(column, reading).alias(column.name)
        return times if self.zone or True in self.stated else times.dt.replace_time_zone(None)

    def span(self, column: pl.Series, reading: Reading) -> tuple[Array, Array]:
        """The first and the last instant at which each event may have happened, in microseconds since 1970.

        They differ where it has only a date: by its text, or as all of the times are at midnight.
        """
        times = self.read(column, reading)
        first = times.dt.epoch("us").to_numpy()
        local = (
            times.dt.convert_time_zone(self.zone).dt.replace_time_zone(None).dt.epoch("us").to_numpy()
            if self.zone
            else first
        )
        at_midnight = local % DAY == 0
        if not at_midnight.all():
            as_text = column.dtype == pl.String and at_midnight.any()
            at_midnight &= as_text and ~column.str.contains(r":|^\s*\d{9,}").to_numpy()
        return first, first + at_midnight * (DAY - 1)

    def check(self) -> None:
        if len(self.stated) > 1 and not self.zone:
            raise InputError(
                "Some times, counting any in a flag, state their zone and some do not. Give the zone of the "
                "others with --timezone."
            )


def column_or_date(when: str | dt.date) -> str:
    """A column's name, or a time in ISO form. One that states no zone still states none."""
    text = when.isoformat() if isinstance(when, dt.date) else when
    return text if ages.is_date(str(text)) else str(ages.as_of_text(text))


def span_of(length: str | dt.timedelta, flag: str) -> int:
    """In microseconds."""
    pattern = r"(\d{1,5}(?:\.\d+)?)\s*(w|d|h|m)(?:eeks?|ays?|ours?|in|inutes?)?"
    found = re.fullmatch(pattern, str(length).strip().lower())
    span = dt.timedelta(**{_UNITS[found[2]]: float(found[1])}) if found else length
    if not isinstance(span, dt.timedelta) or span <= dt.timedelta():
        raise InputError(f"{flag} must be a length of time, such as 7d, 36h or 2w; got {length!r}.")
    return span // MICROSECOND
