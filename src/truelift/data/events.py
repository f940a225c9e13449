"""From an assignment table and timestamped events to a campaign log."""

from __future__ import annotations

import datetime as dt
import re
import zoneinfo
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from truelift.data import dates, values
from truelift.data.features import kind_of
from truelift.data.roles import Roles, arm_keys, find_arms
from truelift.data.shards import ROW
from truelift.data.sheets import name_key
from truelift.data.tables import Source, Table, open_table
from truelift.data.values import Reading
from truelift.data.writing import write_table
from truelift.display import Block, Shown, percent
from truelift.feedback import InputError, counted, notice, quoted
from truelift.files import PathLike, refuse_overwrite

KINDS = {
    "exposure": ("exposure", "exposed", "impression", "view"),
    "click": ("click", "clicked", "redemption", "redeemed"),
    "conversion": ("conversion", "converted", "purchase", "order", "install", "download"),
}
_UNITS = {"w": "weeks", "d": "days", "h": "hours", "m": "minutes"}
_GROUPS = {
    (1, 0, 0): "A",
    (1, 0, 1): "B",
    (1, 1, 0): "C",
    (1, 1, 1): "D+E",
    (0, 0, 1): "B+E",
    (0, 0, 0): "A+C+D",
}
_START, _AT, _KIND, _VALUE = "__start__", "__at__", "__kind__", "__value__"


@dataclass(frozen=True, repr=False)
class Prepared(Shown):
    """A log with the assignment's columns, `engaged`, `converted` and, with values, `revenue`.

    Attributes:
        counts: What became of the assignments and the events.
        groups: For each offer, the rows in each of the ad paper's observable groups.
    """

    frame: pl.DataFrame
    counts: dict[str, int]
    groups: dict[str, dict[str, int]]
    kind: Any
    inputs: list[Path]

    @property
    def log(self) -> Any:
        """As the caller's kind of table."""
        return self.kind(self.frame, False)

    def save(self, path: PathLike) -> None:
        refuse_overwrite([path], self.inputs)
        write_table([self.frame], path)

    def free_rider_share(self, offer: str) -> float | None:
        """`E / (D + E)` from the arms' rates, which holds for a random split of any sizes."""
        n = self.groups[offer]
        sent, unsent = n["A"] + n["B"] + n["C"] + n["D+E"], n["B+E"] + n["A+C+D"]
        share = (n["B+E"] / unsent - n["B"] / sent) / (n["D+E"] / sent) if n["D+E"] and unsent else -1
        return share if 0 <= share <= 1 else None

    def to_dict(self) -> dict[str, Any]:
        groups = {o: own | {"free_rider_share": self.free_rider_share(o)} for o, own in self.groups.items()}
        return {"rows": len(self.frame), "counts": self.counts, "groups": groups}

    def blocks(self) -> list[Block]:
        rows = [
            (
                offer,
                *(f"{n:,}" for n in own.values()),
                "n/a" if (s := self.free_rider_share(offer)) is None else percent(s),
            )
            for offer, own in self.groups.items()
        ]
        key = (
            "Sent: A did nothing, B only converted, C only engaged, D+E did both. Not sent: B+E converted.",
            "The last column presumes a random split; `truelift strata` adjusts it and gives an interval.",
        )
        return [
            Block(
                f"A log of {counted(len(self.frame))}",
                rows=[(k.replace("_", " "), f"{n:,}") for k, n in self.counts.items()],
            ),
            Block("Observable groups", ("offer", *_GROUPS.values(), "E/(D+E)"), rows, key),
        ]


def prepare(
    assignments: Source,
    events: Source | Mapping[str, Source],
    *,
    id: str,
    treatment: str,
    assigned_at: str,
    time: str,
    window: str | dt.timedelta,
    event: str | None = None,
    item: str | None = None,
    value: str | None = None,
    control: object = None,
    labels: Mapping[str, str] | None = None,
    engagement: str = "click",
    timezone: str | None = None,
    until: str | dt.datetime | None = None,
    reading: Reading | None = None,
) -> Prepared:
    """Attribute events to assignments. Every row, treated or not, gets the same window from its assignment.

    Args:
        assignments: Who was put in which arm, and when. Its other columns become features.
        events: One table, or a table for each of `exposure`, `click` and `conversion`.
        id: The person, in every table.
        treatment: The arm, in the assignments.
        assigned_at: When the row was assigned.
        time: When an event happened.
        window: How long events count for, such as `7d`, `36h` or `2w`.
        event: The kind of event, where they are in one table.
        item: An ad or item that events must match too.
        value: A conversion's revenue.
        control: The arm that got nothing, where its label does not make that plain.
        labels: What the event column calls each kind, where that is not a usual word.
        engagement: Which kind counts as engaging: `click` or `exposure`.
        timezone: The zone of times that state none.
        until: When the events were exported. By default, at the last of them.
        reading: Settles what a file leaves ambiguous.
    """
    span, clock, keys = _span(window), _Clock(timezone), [id, *([item] if item else [])]
    if engagement not in ("click", "exposure"):
        raise InputError(f"--engagement must be click or exposure here; got {engagement!r}.")
    table = open_table(assignments, [*keys, treatment, assigned_at], reading)
    happened, paths = _events(events, keys, time, event, value, labels or {}, clock, reading)
    assigned = _assignments(table, keys, treatment, assigned_at, clock)
    end = (
        happened[_AT].max() if until is None else clock.read(pl.Series("--until", [until]), table.reading)[0]
    )
    clock.check()
    if happened.select(pl.col(_AT).max() + span < end).item():
        notice("--until is over a window later than the last event. If the export ended then, leave it out.")

    on = [f"__{place}__" for place in range(len(keys))]
    counts = {"assignments": len(assigned)}
    assigned = _first_assignments(assigned, on, treatment, span)
    closed = assigned.filter(pl.col(_START) + span <= end)
    counts |= {
        "repeated_assignments": counts["assignments"] - len(assigned),
        "windows_still_open": len(assigned) - len(closed),
    }
    if closed.is_empty():
        raise InputError(
            f"No window of {window} had closed by {end!s}. Shorten --window, or give the export's time as "
            "--until."
        )
    inside = _attribute(happened, assigned, closed, on, span, counts)

    def of_kind(kind: str, column: str = _AT) -> pl.Expr:
        return pl.col(column).filter(pl.col(_KIND) == kind)

    did = inside.group_by(ROW).agg(
        __first=of_kind(engagement).min(),
        __last=of_kind("conversion").max(),
        __seen=of_kind("exposure").len() > 0,
        __revenue=of_kind("conversion", _VALUE).sum(),
    )
    rows = closed.join(did, ROW, "left").sort(ROW)
    late = (pl.col("__first") > pl.col("__last")).fill_null(False)
    results = {
        "engaged": (pl.col("__first").is_not_null() & ~late).cast(pl.Int8),
        "converted": pl.col("__last").is_not_null().cast(pl.Int8),
    }
    results |= {"revenue": pl.col("__revenue").fill_null(0)} if value else {}
    if clash := [name for name in results if table.has(name)]:
        raise InputError(f"{table.name} already has a column {quoted(clash)}. Rename it.")
    log = rows.select(pl.exclude("^__.*$"), **results)
    counts |= {
        "rows_exposed": int(rows["__seen"].sum()),
        "engaged_only_after_converting": rows.select(late.sum()).item(),
    }
    return Prepared(log, counts, _groups(log, treatment, control, counts), table.kind, [*table.paths, *paths])


def _span(window: str | dt.timedelta) -> dt.timedelta:
    found = re.fullmatch(
        r"(\d{1,5}(?:\.\d+)?)\s*(w|d|h|m)(?:eeks?|ays?|ours?|in|inutes?)?", str(window).strip().lower()
    )
    span = dt.timedelta(**{_UNITS[found[2]]: float(found[1])}) if found else window
    if not isinstance(span, dt.timedelta) or span <= dt.timedelta():
        raise InputError(f"--window must be a length of time, such as 7d, 36h or 2w; got {window!r}.")
    return span


class _Clock:
    """Reads times, and refuses to guess the zone of some when others state theirs."""

    def __init__(self, zone: str | None) -> None:
        self.zone, self.stated = zone, set[bool]()
        if zone and zone not in zoneinfo.available_timezones():
            raise InputError(f"--timezone {zone} is unknown. Give a name such as UTC or Europe/Berlin.")

    def read(self, column: pl.Series, reading: Reading) -> pl.Series:
        if column.dtype.is_numeric() or values.text(column.head(100)).str.contains(r"^\d{9,}(\.\d+)?$").any():
            since = values.numbers(column, Reading(decimal="."))
            micros = (
                pl.when(since < 1e11).then(since * 1e6).when(since < 1e14).then(since * 1e3).otherwise(since)
            )
            if not since.is_between(1e8, 1e17).all():
                raise InputError(
                    f"Column {column.name!r} holds numbers that are not Unix times. Write them as "
                    "2026-03-31 14:00."
                )
            times = pl.select(micros.cast(pl.Int64).cast(pl.Datetime("us", "UTC"))).to_series()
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


def _keys(frame: pl.DataFrame, keys: list[str]) -> list[pl.Series]:
    return [values.text(frame[key]).alias(f"__{place}__") for place, key in enumerate(keys)]


def _assignments(
    table: Table, keys: list[str], treatment: str, assigned_at: str, clock: _Clock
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
            typed.append(
                (values.numbers if kind == "number" else dates.moments)(column, reading).alias(column.name)
            )
    return frame.with_columns(*typed, typed[0].alias(_START), *_keys(frame, keys))


def _first_assignments(
    assigned: pl.DataFrame, on: list[str], treatment: str, span: dt.timedelta
) -> pl.DataFrame:
    """An assignment within a window of the person's one before is not a new row."""
    arms = assigned[*on, _START].with_columns(arm=arm_keys(assigned[treatment])).unique()
    if len(both := arms.filter(pl.struct(*on, _START).is_duplicated())):
        raise InputError(
            f"{quoted(both[on[0]].unique().sort())} went into two arms at the same time. Keep the true one."
        )
    gap = pl.col(_START).diff().over(on)
    return assigned.sort(_START, ROW).filter(gap.is_null() | (gap >= span))


def _events(
    events: Any,
    keys: list[str],
    time: str,
    event: str | None,
    value: str | None,
    labels: Mapping[str, str],
    clock: _Clock,
    reading: Reading | None,
) -> tuple[pl.DataFrame, list[Path]]:
    sources: dict[str | None, Source] = dict(events) if isinstance(events, Mapping) else {None: events}
    if odd := {*sources, *labels} - {None, *KINDS} or (
        {"--event"} if None in sources and not event else set()
    ):
        raise InputError(
            f"Check {quoted(odd)}: give one table with an --event column, or one for each of "
            f"{', '.join(KINDS)}."
        )
    kinds = {
        word + s: kind
        for kind, words in KINDS.items()
        if kind not in labels
        for word in words
        for s in ("", "s")
    }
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
        parts.append(
            pl.DataFrame(
                [
                    *_keys(frame, keys),
                    clock.read(frame[time], table.reading).alias(_AT),
                    sort.alias(_KIND),
                    worth.alias(_VALUE),
                ]
            )
        )
    happened = pl.concat(parts)
    conversions = happened.filter(pl.col(_KIND) == "conversion")
    if conversions.is_empty():
        raise InputError(
            f"No event is a conversion{f': they are {quoted(sorted(other))}' if other else ''}. Name it "
            "with --label conversion=WORD."
        )
    if blank := conversions[_VALUE].null_count():
        raise InputError(f"Column {value!r} is blank on {counted(blank, 'conversion')}. Fill them in.")
    if other:
        notice(
            f"Events of the kinds {quoted(sorted(other))} are not used. To use one, give --label KIND=WORD."
        )
    return happened, paths


def _attribute(
    happened: pl.DataFrame,
    assigned: pl.DataFrame,
    closed: pl.DataFrame,
    on: list[str],
    span: dt.timedelta,
    counts: dict[str, int],
) -> pl.DataFrame:
    """The events inside a closed window, each with its assignment's `ROW`. The others are counted."""
    known = happened.drop_nulls(_KIND)
    distinct = known.unique()
    ours = distinct.join(assigned[on], on, "semi")
    matched = ours.sort(_AT).join_asof(
        assigned[*on, _START, ROW], left_on=_AT, right_on=_START, by=on, check_sortedness=False
    )
    after = matched.drop_nulls(ROW)
    timely = after.filter(pl.col(_AT) < pl.col(_START) + span)
    inside = timely.join(closed[[ROW]], ROW, "semi")
    steps = happened, known, distinct, ours, after, timely, inside
    fates = (
        "of_other_kinds",
        "duplicated",
        "of_unassigned_ids",
        "before_assignment",
        "after_the_window",
        "in_open_windows",
    )
    counts["events"] = len(happened)
    counts |= {f"events_{fate}": len(a) - len(b) for fate, a, b in zip(fates, steps, steps[1:], strict=False)}
    counts["events_used"] = len(inside)
    if inside.is_empty():
        raise InputError(
            f"No event falls in any window: {counts}. Check that the tables write ids and times alike."
        )
    return inside


def _groups(
    log: pl.DataFrame, treatment: str, control: object, counts: dict[str, int]
) -> dict[str, dict[str, int]]:
    cells = log.group_by("engaged", label=values.text(log[treatment]), bought="converted").agg(rows=pl.len())
    arms = find_arms(
        cells,
        Roles(treatment=treatment, outcome="converted", control=None if control is None else str(control)),
    )
    cells = cells.with_columns(arm=arms.numbers(cells["label"]))
    counts["controls_who_engaged"] = int(cells.filter(arm=0, engaged=1)["rows"].sum())

    def count(offer: int, sent: int, engaged: int, bought: int) -> int:
        return int(
            (cells.filter(arm=offer, engaged=engaged) if sent else cells.filter(arm=0))
            .filter(bought=bought)["rows"]
            .sum()
        )

    return {
        label: {name: count(a, *cell) for cell, name in _GROUPS.items()}
        for a, label in sorted(enumerate(arms.offers, 1), key=lambda p: p[1])
    }
