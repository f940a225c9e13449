"""From an assignment table and timestamped events to a campaign log."""

from __future__ import annotations

import datetime as dt
from collections.abc import Mapping

import numpy as np
import polars as pl

from truelift.events.assignments import Sends, read_people, with_customers
from truelift.events.clock import Clock, column_or_date, span_of
from truelift.events.history import History, Offers
from truelift.events.outcomes import beside, check_none_lost, check_reach, outcomes_of
from truelift.events.prepared import Prepared, observable_groups
from truelift.events.reading import KINDS, read_events
from truelift.events.windows import Windows
from truelift.feedback import InputError, notice, quoted
from truelift.spelling import ages
from truelift.spelling.values import Reading
from truelift.tables.shards import ROW
from truelift.tables.table import Source, open_table

_MEASURED = ("engaged", "converted", "revenue", "converted_later", "revenue_later")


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
    follow_up: str | dt.timedelta | None = None,
    customers: Source | None = None,
    features: bool = False,
    discount: str | None = None,
    category: str | None = None,
    remeasure: bool = False,
    reading: Reading | None = None,
) -> Prepared:
    """Attribute events to assignments. Every row, treated or not, gets the same window from its assignment.

    Args:
        assignments: Who was put in which arm, and when. Its other columns become features.
        events: One table, or a table for each of `exposure`, `click`, `redemption` and `conversion`.
        id: The person, in every table.
        treatment: The arm, in the assignments.
        assigned_at: When the row was assigned: a column, or one date for all.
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
        follow_up: How long after the assignment conversions are followed. By default up to six windows.
        customers: One row for each person, whose columns are joined on.
        features: Add those of `features`, from the table that has the conversions and from the assignments.
        discount: For those, a conversion's discount.
        category: For those, its kind.
        remeasure: The assignments are an earlier log, whose outcomes are to be worked out again.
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
    span, clock, keys = span_of(window, "--window"), Clock(timezone), [id, *([item] if item else [])]
    if engagement not in (None, "click", "redemption", "exposure"):
        raise InputError(f"--engagement must be click, redemption or exposure here; got {engagement!r}.")
    if (discount or category) and not features:
        raise InputError("--discount and --category are for the columns that --features adds. Give that too.")
    assigned_at = column_or_date(assigned_at)
    roles = [*keys, treatment, *ages.as_of_columns(assigned_at)]
    table = open_table(assignments, roles, reading)
    happened = read_events(events, keys, time, event, value, labels or {}, clock, reading)
    engagement = _engaging_kind(engagement, happened.kinds)
    written = [name for name in _MEASURED if value or "revenue" not in name]
    if not remeasure and (clash := [name for name in written if table.has(name)]):
        raise InputError(
            f"{table.name} already has a column {quoted(clash)}. Rename it or, to bring an earlier log's "
            "outcomes up to date, give --remeasure."
        )
    rows = read_people(table, roles, without=written)
    end = (
        happened.last
        if until is None
        else int(clock.read(pl.Series("--until", [until]), table.reading).dt.epoch("us")[0])
    )
    if happened.last + span < end:
        notice("--until is over a window later than the last event. If the export ended then, leave it out.")

    sends = Sends.read(rows, table, keys, treatment, assigned_at, control, span, clock)
    clock.check()
    longer = None if follow_up is None else span_of(follow_up, "--follow-up")
    windows = Windows.of(sends.rows, sends.arm, span, end, longer)
    if not windows.closed.any():
        raise InputError(
            f"No window of {window} had closed by {dt.datetime.fromtimestamp(end / 1e6, dt.UTC)}. Shorten "
            "--window, or give the export's time as --until."
        )
    did, fates = windows.attribute(happened.rows, list(KINDS).index(engagement))
    counts = {
        "assignments": sends.assignments,
        "repeated_assignments": sends.assignments - len(sends.rows),
        "windows_still_open": int(np.count_nonzero(~windows.closed)),
        **({"windows_that_overlap": windows.overlapping} if windows.overlapping else {}),
        **fates,
    }
    if not counts["events_used"]:
        raise InputError(
            f"No event falls in any window: {counts}. Check that the tables write ids and times alike."
        )
    check_reach(windows, did, happened.first_conversion)
    results = outcomes_of(windows, did, engagement, counts).with_columns(
        pl.Series(ROW, sends.place[windows.closed])
    )
    groups, paths = observable_groups(results, sends.arms, counts), [*table.paths, *happened.paths]
    results = results.select(ROW, *(name for name in written if name in results.columns)).sort(ROW)

    if remeasure and table.has("converted"):
        check_none_lost(table, results)

    def timed(frame: pl.DataFrame) -> pl.DataFrame:
        names = ages.as_of_columns(assigned_at)
        return frame.with_columns(clock.as_written(frame[name], table.reading) for name in names)

    log = rows
    if customers is not None:
        people = open_table(customers, [id], reading)
        log, paths = with_customers(log, people, id), [*paths, *people.paths]
    if features:
        offers: Offers | None = Offers.read(table, id, assigned_at, treatment, control, window, clock)
        if windows.arms_persist:
            offers = None
            notice(
                "People kept their arms, so past offers would only tell who is in the control, and are left "
                "out."
            )
        history = History(happened.main, id, time, clock, value, discount, category, offers=offers)
        log = history.added_to(
            log.map(lambda frame: beside(frame, results[[ROW]])), table.name, assigned_at, table.reading
        ).keep()
    return Prepared(
        log.map(timed).map(lambda frame: beside(frame, results).drop(ROW)), counts, groups, table.kind, paths
    )


def _engaging_kind(chosen: str | None, kinds: set[str]) -> str:
    if chosen and chosen not in kinds:
        raise InputError(
            f"No event is of the kind {chosen!r}, only {quoted(sorted(kinds))}. Choose another --engagement, "
            f"or name it with --label {chosen}=WORD."
        )
    if not chosen and {"click", "redemption"} <= kinds:
        notice("Redemptions count as engaging, and clicks do not. For clicks, give --engagement click.")
    return chosen or ("redemption" if "redemption" in kinds else "click")
