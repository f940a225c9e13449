"""From an assignment table and timestamped events to a campaign log."""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from truelift.ads.events import AT, KIND, START, VALUE, Clock, key_columns, read_assignments, read_events
from truelift.campaigns.arms import arm_keys, find_arms
from truelift.campaigns.roles import Roles
from truelift.display import Block, Shown, percent
from truelift.feedback import InputError, counted, notice, quoted
from truelift.files import PathLike, refuse_overwrite
from truelift.spelling import values
from truelift.spelling.values import Reading
from truelift.tables.shards import ROW
from truelift.tables.table import Source, open_table
from truelift.tables.writing import write_table

_UNITS = {"w": "weeks", "d": "days", "h": "hours", "m": "minutes"}
# The ad paper's observable groups: by `engaged` and `bought` if sent the offer, and by `bought` if not.
_SENT_GROUPS = {"A": (0, 0), "B": (0, 1), "C": (1, 0), "D+E": (1, 1)}
_CONTROL_GROUPS = {"B+E": 1, "A+C+D": 0}


@dataclass(frozen=True, repr=False)
class Prepared(Shown):
    """A log with the assignment's columns, `engaged`, `converted` and, with values, `revenue`.

    Attributes:
        frame: The log, as a polars table.
        counts: What became of the assignments and the events.
        groups: For each offer, the rows in each of the ad paper's observable groups.
        kind: Turns `frame` into the caller's kind of table, as `log` does.
        inputs: The files that were read, which `save` will not overwrite.

    Examples:
        >>> sends = pl.DataFrame({"id": [1, 2], "arm": ["ad", "none"], "at": "2026-03-01"})
        >>> events = pl.DataFrame({"id": 1, "at": ["2026-03-02", "2026-03-09"], "what": "order"})
        >>> roles = dict(id="id", treatment="arm", assigned_at="at", time="at", event="what")
        >>> tl.prepare(sends, events, window="7d", **roles).groups
        {'ad': {'A': 0, 'B': 1, 'C': 0, 'D+E': 0, 'B+E': 0, 'A+C+D': 1}}
    """

    frame: pl.DataFrame
    counts: dict[str, int]
    groups: dict[str, dict[str, int]]
    kind: Callable[..., Any]
    inputs: list[Path]

    @property
    def log(self) -> Any:
        """As the caller's kind of table."""
        return self.kind(self.frame, False)

    def save(self, path: PathLike) -> None:
        """Write the log, in the format that the extension of `path` names."""
        refuse_overwrite([path], self.inputs)
        write_table([self.frame], path)

    def free_rider_share(self, offer: str) -> float | None:
        """`E / (D + E)` from the arms' rates, which holds for a random split of any sizes."""
        n = self.groups[offer]
        sent, unsent = n["A"] + n["B"] + n["C"] + n["D+E"], n["B+E"] + n["A+C+D"]
        share = (n["B+E"] / unsent - n["B"] / sent) / (n["D+E"] / sent) if n["D+E"] and unsent else -1
        return share if 0 <= share <= 1 else None

    def to_dict(self) -> dict[str, Any]:
        groups = {o: n | {"free_rider_share": self.free_rider_share(o)} for o, n in self.groups.items()}
        return {"rows": len(self.frame), "counts": self.counts, "groups": groups}

    def blocks(self) -> list[Block]:
        rows = []
        for offer, sizes in self.groups.items():
            share = self.free_rider_share(offer)
            rows.append(
                (offer, *(f"{n:,}" for n in sizes.values()), "n/a" if share is None else percent(share))
            )
        key = (
            "Sent: A did nothing, B only converted, C only engaged, D+E did both. Not sent: B+E converted.",
            "The last column presumes a random split; `truelift strata` adjusts it and gives an interval.",
        )
        counts = [(fate.replace("_", " "), f"{n:,}") for fate, n in self.counts.items()]
        return [
            Block(f"A log of {counted(len(self.frame))}", rows=counts),
            Block("Observable groups", ("offer", *_SENT_GROUPS, *_CONTROL_GROUPS, "E/(D+E)"), rows, key),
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
    engagement: str | None = None,
    timezone: str | None = None,
    until: str | dt.datetime | None = None,
    reading: Reading | None = None,
) -> Prepared:
    """Attribute events to assignments. Every row, treated or not, gets the same window from its assignment.

    Args:
        assignments: Who was put in which arm, and when. Its other columns become features.
        events: One table, or a table for each of `exposure`, `click`, `redemption` and `conversion`.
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
        engagement: Which kind counts as engaging: `click`, `redemption` or `exposure`. By default, a
            redemption if there are any, and otherwise a click. Only a redemption may follow the conversion.
        timezone: The zone of times that state none.
        until: When the events were exported. By default, at the last of them.
        reading: Settles what a file leaves ambiguous.

    Returns:
        The log, with counts of what became of the assignments and the events.

    Examples:
        >>> sends = pl.DataFrame({"id": [1, 2], "arm": ["ad", "none"], "at": "2026-03-01"})
        >>> orders = pl.DataFrame({"id": [1, 2], "at": ["2026-03-02", "2026-03-09"]})
        >>> roles = dict(id="id", treatment="arm", assigned_at="at", time="at")
        >>> tl.prepare(sends, {"conversion": orders}, window="7d", **roles).log["converted"].to_list()
        [1, 0]
    """
    span, clock, keys = _span(window), Clock(timezone), [id, *([item] if item else [])]
    if engagement not in (None, "click", "redemption", "exposure"):
        raise InputError(f"--engagement must be click, redemption or exposure here; got {engagement!r}.")
    table = open_table(assignments, [*keys, treatment, assigned_at], reading)
    happened, paths = read_events(events, keys, time, event, value, labels or {}, clock, reading)
    engagement = _engaging_kind(engagement, set(happened[KIND].drop_nulls().unique()))
    assigned = read_assignments(table, keys, treatment, assigned_at, clock)
    end = happened[AT].max() if until is None else clock.read(pl.Series("--until", [until]), table.reading)[0]
    clock.check()
    if happened.select(pl.col(AT).max() + span < end).item():
        notice("--until is over a window later than the last event. If the export ended then, leave it out.")

    on, counts = key_columns(keys), {"assignments": len(assigned)}
    assigned = _first_assignments(assigned, on, treatment, span)
    closed = assigned.filter(pl.col(START) + span <= end)
    counts["repeated_assignments"] = counts["assignments"] - len(assigned)
    counts["windows_still_open"] = len(assigned) - len(closed)
    if closed.is_empty():
        raise InputError(
            f"No window of {window} had closed by {end!s}. Shorten --window, or give the export's time as "
            "--until."
        )
    inside = _attribute(happened, assigned, closed, on, span, counts)

    def of_kind(kind: str, column: str = AT) -> pl.Expr:
        return pl.col(column).filter(pl.col(KIND) == kind)

    did = inside.group_by(ROW).agg(
        __first=of_kind(engagement).min(),
        __last=of_kind("conversion").max(),
        __seen=of_kind("exposure").len() > 0,
        __revenue=of_kind("conversion", VALUE).sum(),
    )
    rows = closed.join(did, ROW, "left").sort(ROW)
    # A till often stamps a redemption just after its order, whereas a click cannot cause an earlier one.
    late = (pl.col("__first") > pl.col("__last")).fill_null(False) & (engagement != "redemption")
    converted = pl.col("__last").is_not_null()
    _check_order(rows.drop_nulls("__first").select(late=late, converted=converted), engagement)
    engaged = pl.col("__first").is_not_null() & ~late
    results = {"engaged": engaged.cast(pl.Int8), "converted": converted.cast(pl.Int8)}
    results |= {"revenue": pl.col("__revenue").fill_null(0)} if value else {}
    if clash := [name for name in results if table.has(name)]:
        raise InputError(f"{table.name} already has a column {quoted(clash)}. Rename it.")
    log = rows.select(pl.exclude("^__.*$"), **results)
    counts["rows_exposed"] = int(rows["__seen"].sum())
    counts["engaged_only_after_converting"] = rows.select(late.sum()).item()
    return Prepared(log, counts, _groups(log, treatment, control, counts), table.kind, [*table.paths, *paths])


def _engaging_kind(chosen: str | None, kinds: set[str]) -> str:
    if chosen and chosen not in kinds:
        raise InputError(
            f"No event is of the kind {chosen!r}, only {quoted(sorted(kinds))}. Choose another --engagement, "
            f"or name it with --label {chosen}=WORD."
        )
    if not chosen and {"click", "redemption"} <= kinds:
        notice("Redemptions count as engaging, and clicks do not. For clicks, give --engagement click.")
    return chosen or ("redemption" if "redemption" in kinds else "click")


def _check_order(engaged: pl.DataFrame, kind: str) -> None:
    """Engagements dropped for following the conversion cost nothing in the log, which overstates profit."""
    late, converted = engaged.sum().row(0)
    fix = (
        "If these are redemptions, whose order does not matter, give them as redemption=FILE or "
        "--label redemption=WORD, with --engagement redemption. Otherwise check the tables' clocks and zones."
    )
    if 2 * late > len(engaged):
        raise InputError(
            f"On {late:,} of the {counted(len(engaged))} that engaged, the first {kind} comes after the last "
            f"conversion, so they would count as not engaged. {fix}"
        )
    if 2 * late > converted:
        notice(
            f"On {late:,} of the {counted(converted)} that engaged and converted, the first {kind} comes "
            f"after the last conversion, so they count as not engaged. {fix}"
        )


def _span(window: str | dt.timedelta) -> dt.timedelta:
    found = re.fullmatch(
        r"(\d{1,5}(?:\.\d+)?)\s*(w|d|h|m)(?:eeks?|ays?|ours?|in|inutes?)?", str(window).strip().lower()
    )
    span = dt.timedelta(**{_UNITS[found[2]]: float(found[1])}) if found else window
    if not isinstance(span, dt.timedelta) or span <= dt.timedelta():
        raise InputError(f"--window must be a length of time, such as 7d, 36h or 2w; got {window!r}.")
    return span


def _first_assignments(
    assigned: pl.DataFrame, on: list[str], treatment: str, span: dt.timedelta
) -> pl.DataFrame:
    """An assignment within a window of the person's one before is not a new row."""
    arms = assigned[*on, START].with_columns(arm=arm_keys(assigned[treatment])).unique()
    if len(both := arms.filter(pl.struct(*on, START).is_duplicated())):
        raise InputError(
            f"{quoted(both[on[0]].unique().sort())} went into two arms at the same time. Keep the true one."
        )
    gap = pl.col(START).diff().over(on)
    return assigned.sort(START, ROW).filter(gap.is_null() | (gap >= span))


def _attribute(
    happened: pl.DataFrame,
    assigned: pl.DataFrame,
    closed: pl.DataFrame,
    on: list[str],
    span: dt.timedelta,
    counts: dict[str, int],
) -> pl.DataFrame:
    """The events inside a closed window, each with its assignment's `ROW`. The others are counted."""
    counts["events"] = len(inside := happened)

    def narrow(fate: str, remaining: pl.DataFrame) -> pl.DataFrame:
        counts[f"events_{fate}"] = len(inside) - len(remaining)
        return remaining

    inside = narrow("of_other_kinds", inside.drop_nulls(KIND))
    inside = narrow("duplicated", inside.unique())
    inside = narrow("of_unassigned_ids", inside.join(assigned[on], on, "semi"))
    matched = inside.sort(AT).join_asof(
        assigned[*on, START, ROW], left_on=AT, right_on=START, by=on, check_sortedness=False
    )
    inside = narrow("before_assignment", matched.drop_nulls(ROW))
    inside = narrow("after_the_window", inside.filter(pl.col(AT) < pl.col(START) + span))
    inside = narrow("in_open_windows", inside.join(closed[[ROW]], ROW, "semi"))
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
    roles = Roles(treatment=treatment, outcome="converted", control=None if control is None else str(control))
    arms = find_arms(cells, roles)
    cells = cells.with_columns(arm=arms.numbers(cells["label"]))

    def count(**conditions: int) -> int:
        return int(cells.filter(**conditions)["rows"].sum())

    counts["controls_who_engaged"] = count(arm=0, engaged=1)
    groups = {}
    for arm, label in enumerate(arms.offers, 1):
        groups[label] = {name: count(arm=arm, engaged=e, bought=b) for name, (e, b) in _SENT_GROUPS.items()}
        groups[label] |= {name: count(arm=0, bought=bought) for name, bought in _CONTROL_GROUPS.items()}
    return dict(sorted(groups.items()))
