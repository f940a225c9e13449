"""From an assignment table and timestamped events to a campaign log."""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.arms import Arms
from truelift.display import Block, Shown, percent
from truelift.events.assignments import Sends, read_people, with_customers
from truelift.events.clock import DAY, Clock, column_or_date, span_of
from truelift.events.history import History, Offers
from truelift.events.reading import KINDS, read_events
from truelift.events.windows import Did, Windows
from truelift.feedback import InputError, counted, notice, quoted
from truelift.files import PathLike, refuse_overwrite
from truelift.spelling import ages, values
from truelift.spelling.values import Reading
from truelift.tables.shards import ROW, LocalShards
from truelift.tables.table import Source, Table, open_table
from truelift.tables.writing import write_table

_FEW_BUYERS = 20
_MEASURED = ("engaged", "converted", "revenue", "converted_later", "revenue_later")
# The ad paper's observable groups: by `engaged` and `bought` if sent the offer, and by `bought` if not.
_SENT_GROUPS = {"A": (0, 0), "B": (0, 1), "C": (1, 0), "D+E": (1, 1)}
_CONTROL_GROUPS = {"B+E": 1, "A+C+D": 0}


@dataclass(frozen=True, repr=False)
class Prepared(Shown):
    """A log with the assignment's columns, `engaged`, `converted` and, with values, `revenue`.

    Where the events run well past the window it also has `converted_later` and `revenue_later`, by which a
    fit sees whether purchases were only brought forward.

    Attributes:
        rows: The log, as a stream.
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

    rows: LocalShards
    counts: dict[str, int]
    groups: dict[str, dict[str, int]]
    kind: Callable[..., Any]
    inputs: list[Path]

    def __len__(self) -> int:
        return (
            self.counts["assignments"]
            - self.counts["repeated_assignments"]
            - self.counts["windows_still_open"]
        )

    @cached_property
    def frame(self) -> pl.DataFrame:
        """The log, as a polars table."""
        return self.rows.collect()

    @property
    def log(self) -> Any:
        """As the caller's kind of table."""
        return self.kind(self.frame, False)

    def save(self, path: PathLike) -> None:
        """Write the log, in the format that the extension of `path` names."""
        refuse_overwrite([path], self.inputs)
        write_table(self.rows, path)

    def free_rider_share(self, offer: str) -> float | None:
        """`E / (D + E)` from the arms' rates, which holds for a random split of any sizes."""
        n = self.groups[offer]
        sent, unsent = n["A"] + n["B"] + n["C"] + n["D+E"], n["B+E"] + n["A+C+D"]
        share = (n["B+E"] / unsent - n["B"] / sent) / (n["D+E"] / sent) if n["D+E"] and unsent else -1
        return share if 0 <= share <= 1 else None

    def to_dict(self) -> dict[str, Any]:
        groups = {o: n | {"free_rider_share": self.free_rider_share(o)} for o, n in self.groups.items()}
        return {"rows": len(self), "counts": self.counts, "groups": groups}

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
            Block(f"A log of {counted(len(self))}", rows=counts),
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
    _check_reach(windows, did, happened.first_conversion)
    results = _results(windows, did, engagement, counts).with_columns(
        pl.Series(ROW, sends.place[windows.closed])
    )
    groups, paths = _groups(results, sends.arms, counts), [*table.paths, *happened.paths]
    results = results.select(ROW, *(name for name in written if name in results.columns)).sort(ROW)

    if remeasure and table.has("converted"):
        _check_none_lost(table, results)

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
            log.map(lambda frame: _beside(frame, results[[ROW]])), table.name, assigned_at, table.reading
        ).keep()
    return Prepared(
        log.map(timed).map(lambda frame: _beside(frame, results).drop(ROW)), counts, groups, table.kind, paths
    )


def _check_reach(windows: Windows, did: Did, first_conversion: int) -> None:
    """Refuse an export that starts after some windows had ended. Their rows would look like non-buyers."""
    early = windows.closed & (windows.end <= first_conversion)
    if early.any() and early.sum() * did.converted[windows.closed & ~early].mean() > _FEW_BUYERS:
        raise InputError(
            f"The windows of {counted(int(early.sum()))} ended before the first conversion in the events, so "
            "none of them could have bought. Export the events from the first send on, or leave those sends "
            "out."
        )


def _check_none_lost(log: Table, results: pl.DataFrame) -> None:
    """Refuse to measure a log again from events that lack purchases which it has."""

    def buyers(frame: pl.DataFrame) -> Array:
        frame = _beside(frame.select(ROW, before=values.yes_or_no(frame["converted"], "Rename it.")), results)
        return np.array(
            frame.select(pl.sum("before"), lost=(pl.col("before") > pl.col("converted")).sum()).row(0)
        )

    before, lost = log.read(["converted"]).total(buyers).tolist()
    if lost > max(_FEW_BUYERS, 0.01 * before):
        raise InputError(
            f"{lost:,} of the {before:,} rows that bought in {log.name} have no conversion in these events. "
            "Export the events from the first send on, and give the same --window."
        )


def _beside(frame: pl.DataFrame, results: pl.DataFrame) -> pl.DataFrame:
    """The rows that have results, with them. Both are in the order of `ROW`."""
    first, last = results[ROW].search_sorted(frame[ROW][[0, -1]]) if len(frame) else (0, 0)
    return frame.join(results[first : last + 1], ROW, maintain_order="left")


def _results(windows: Windows, did: Did, engagement: str, counts: dict[str, int]) -> pl.DataFrame:
    """The arm and the outcomes of each row whose window has closed."""
    # A till often stamps a redemption just after its order, whereas a click cannot cause an earlier one.
    late = (
        did.engaged & did.converted & (did.first_engaged > did.last_converted) & (engagement != "redemption")
    )
    engaged = did.engaged & windows.closed
    _check_order(pl.DataFrame({"late": late[engaged], "converted": did.converted[engaged]}), engagement)
    counts["rows_exposed"] = int(np.count_nonzero(did.exposed & windows.closed))
    counts["engaged_only_after_converting"] = int(np.count_nonzero(late & windows.closed))
    results = pl.DataFrame({"arm": windows.arm, "engaged": engaged & ~late, "converted": did.converted})
    results = results.cast(pl.Int8).with_columns(revenue=did.revenue * did.converted)
    if windows.follow_up > windows.span:
        followed, later = (
            pl.when(pl.Series(windows.followed)),
            pl.Series(np.bitwise_count(did.later_windows)).cast(pl.Int8),
        )
        if did.later_refunds.any():  # Each takes back its share of a usual purchase.
            later = later - pl.Series(did.later_refunds / did.revenue[did.converted].clip(min=1e-9).mean())
        results = results.with_columns(
            converted_later=followed.then(later),
            revenue_later=followed.then(pl.Series(did.later_revenue)),
        )
        counts["rows_followed_up"] = int(np.count_nonzero(windows.followed))
        notice(
            f"Conversions are followed for {windows.follow_up / DAY:.3g} days from the send. A fit reads "
            "'converted_later' by itself, and plans on what lasts if the effect fades."
        )
    return results.filter(windows.closed)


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


def _groups(results: pl.DataFrame, arms: Arms, counts: dict[str, int]) -> dict[str, dict[str, int]]:
    cells = results.group_by("arm", "engaged", bought="converted").agg(rows=pl.len())

    def count(**conditions: int) -> int:
        return int(cells.filter(**conditions)["rows"].sum())

    counts["controls_who_engaged"] = count(arm=0, engaged=1)
    groups = {}
    for arm, label in enumerate(arms.offers, 1):
        groups[label] = {name: count(arm=arm, engaged=e, bought=b) for name, (e, b) in _SENT_GROUPS.items()}
        groups[label] |= {name: count(arm=0, bought=bought) for name, bought in _CONTROL_GROUPS.items()}
    return dict(sorted(groups.items()))
