"""Assignment tables and event tables, read onto one clock."""

from __future__ import annotations

import zoneinfo
from collections.abc import Mapping
from pathlib import Path

import polars as pl

from truelift.encoding.binning import kind_of
from truelift.feedback import InputError, counted, notice, quoted
from truelift.spelling import dates, values
from truelift.spelling.values import Reading
from truelift.tables.sheets import name_key
from truelift.tables.table import Source, Table, open_table

KINDS = {
    "exposure": ("exposure", "exposed", "impression", "view"),
    "click": ("click", "clicked"),
    "redemption": ("redemption", "redeemed", "redeem"),
    "conversion": ("conversion", "converted", "purchase", "order", "install", "download"),
}
START, AT, KIND, VALUE = "__start__", "__at__", "__kind__", "__value__"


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

    def check(self) -> None:
        if len(self.stated) > 1 and not self.zone:
            raise InputError(
                "Some times, counting --until, state their zone and some do not. Give the zone of the "
                "others with --timezone."
            )


def key_columns(keys: list[str]) -> list[str]:
    """The names under which assignments and events hold the text of their keys."""
    return [f"__{place}__" for place in range(len(keys))]


def _keys(frame: pl.DataFrame, keys: list[str]) -> list[pl.Series]:
    return [values.text(frame[key]).alias(name) for key, name in zip(keys, key_columns(keys), strict=True)]


def read_assignments(
    table: Table, keys: list[str], treatment: str, assigned_at: str, clock: Clock
) -> pl.DataFrame:
    """Numbers and dates are typed here, where the file's own way of spelling them is known."""
    roles = [*keys, treatment, assigned_at]
    others = [name for name in table.columns if name_key(name) not in map(name_key, roles)]
    frame, reading = table.read([*roles, *others]).collect(), table.reading
    if blank := max(key.null_count() for key in _keys(frame, keys)):
        raise InputError(f"{counted(blank)} of {table.name} lack {quoted(keys)}. Fill them in.")
    typed = [clock.read(frame[assigned_at], reading).alias(assigned_at)]
    for column in frame[others].select(pl.col(pl.String)) if others else ():
        kind = kind_of(column, reading)
        if kind != "label" and not column.str.contains(r"^\d*$").all():
            read = values.numbers if kind == "number" else dates.moments
            typed.append(read(column, reading).alias(column.name))
    return frame.with_columns(*typed, typed[0].alias(START), *_keys(frame, keys))


def read_events(
    events: Source | Mapping[str, Source],
    keys: list[str],
    time: str,
    event: str | None,
    value: str | None,
    labels: Mapping[str, str],
    clock: Clock,
    reading: Reading | None,
) -> tuple[pl.DataFrame, list[Path]]:
    sources = dict[str | None, Source](events.items() if isinstance(events, Mapping) else [(None, events)])
    odd = {*sources, *labels} - {None, *KINDS}
    if odd or (None in sources and not event):
        raise InputError(
            f"Check {quoted(odd or ['--event'])}: give one table with an --event column, or one for each of "
            f"{', '.join(KINDS)}."
        )
    usual = {word: kind for kind, words in KINDS.items() if kind not in labels for word in words}
    kinds = usual | {f"{word}s": kind for word, kind in usual.items()}
    kinds |= {label.strip().lower(): kind for kind, label in labels.items()}
    parts, paths, other = [], list[Path](), set()
    for kind, source in sources.items():
        valued = value if kind in (None, "conversion") else None
        names = [name for name in (*keys, time, None if kind else event, valued) if name]
        table = open_table(source, names, reading)
        frame, paths = table.read(names).collect(), [*paths, *table.paths]
        word = pl.Series([kind] * len(frame), dtype=pl.String) if kind else values.labels(frame[str(event)])
        sort = word if kind else word.replace_strict(kinds, default=None, return_dtype=pl.String)
        other |= set(word.filter(sort.is_null()).unique().fill_null(""))
        worth = values.numbers(frame[valued], table.reading) if valued else pl.zeros(len(frame), eager=True)
        times = clock.read(frame[time], table.reading)
        parts.append(pl.DataFrame({AT: times, KIND: sort, VALUE: worth}).with_columns(_keys(frame, keys)))
    happened = pl.concat(parts)
    conversions = happened.filter(pl.col(KIND) == "conversion")
    if conversions.is_empty():
        raise InputError(
            f"No event is a conversion{f': they are {quoted(sorted(other))}' if other else ''}. Name it "
            "with --label conversion=WORD."
        )
    if blank := conversions[VALUE].null_count():
        raise InputError(f"Column {value!r} is blank on {counted(blank, 'conversion')}. Fill them in.")
    if other:
        notice(
            f"Events of the kinds {quoted(sorted(other))} are not used. To use one, give --label KIND=WORD."
        )
    return happened, paths
