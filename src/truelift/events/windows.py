"""Each assignment's window, and what its person did in it and after it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from truelift.arrays import Array, compiled
from truelift.events.clock import DAY
from truelift.events.people import Timeline
from truelift.events.reading import AT, BY, CONVERSION, EXPOSURE, KIND, OTHER, PERSON, VALUE
from truelift.feedback import InputError, counted, notice
from truelift.tables.shards import LocalShards, unpack

FATES = ("of_unassigned_ids", "before_assignment", "after_the_window", "in_open_windows", "used")
_NEW_SEND, _NEW_DRAW = 5 * DAY, DAY // 2  # A sooner repeat is the same send, unless arms were drawn anew.
_LEAST_DRAWS = 50
_WINDOWS_FOLLOWED, _MOST_WINDOWS = 6, 60
_LEAST_FOLLOWED, _SHARE_FOLLOWED = 200, 0.6
_NEVER = 2**62


def separate_sends(rows: Timeline, arm: Array, span: int) -> Array:
    """Which of the sorted rows are sends of their own, and not repeats of the person's one before."""
    gap = np.where(rows.is_first, _NEVER, np.diff(rows.time, prepend=0))
    soon = (gap >= _NEW_DRAW) & (gap < _NEW_SEND)
    redrawn = np.count_nonzero(soon) >= _LEAST_DRAWS and _drawn_anew(arm, soon)
    return gap >= min(span, _NEW_DRAW if redrawn else _NEW_SEND)


def _drawn_anew(arm: Array, among: Array) -> bool:
    """Whether these rows' arms differ from the row's before at least half as often as by chance."""
    by_chance = 1 - ((np.bincount(arm) / len(arm)) ** 2).sum()
    return bool((arm != np.roll(arm, 1))[among].mean() >= by_chance / 2)


class Did(NamedTuple):
    """What happened in each row's window. The bits of `later_windows` mark later ones with a conversion."""

    first_engaged: Array
    last_converted: Array
    exposed: Array
    revenue: Array
    later_windows: Array
    later_revenue: Array
    later_refunds: Array

    @property
    def converted(self) -> Array:
        return self.last_converted > -_NEVER

    @property
    def engaged(self) -> Array:
        return self.first_engaged < _NEVER


@dataclass(frozen=True)
class Windows:
    """For the sorted `rows`: each one's `arm`, the `end` of its window, and whether that has `closed`.

    Conversions are followed up to `follow_up` from the assignment, for the rows that are `followed`.
    """

    rows: Timeline
    arm: Array
    span: int
    end: Array
    closed: Array
    overlapping: int
    follow_up: int
    followed: Array

    @classmethod
    def of(cls, rows: Timeline, arm: Array, span: int, until: int, follow_up: int | None) -> Windows:
        end, next_send = (
            rows.time + span,
            np.where(np.roll(rows.is_first, -1), _NEVER, np.roll(rows.time, -1)),
        )
        overlaps, closed = next_send < end, end <= until
        if count := int(np.count_nonzero(overlaps)):
            redrawn = _drawn_anew(arm, np.roll(overlaps, 1))
            end = end if redrawn else np.minimum(end, next_send)
            notice(
                f"{counted(count, 'window')} run into the person's next send. "
                + (
                    "Arms were drawn anew, so a purchase counts in each window that holds it, and the effect "
                    "is that of one more send among the others. Added over sends, purchases count twice."
                    if redrawn
                    else "People kept their arms, so each ends there. Otherwise it would be credited with "
                    "the next send's effect, and not charged for it."
                )
            )
        if follow_up is None:
            known = int(np.quantile(until - rows.time[closed], 1 - _SHARE_FOLLOWED)) if closed.any() else 0
            follow_up = min(_WINDOWS_FOLLOWED * span, known - known % (DAY if span >= DAY else 1))
            enough = follow_up >= 1.5 * span and _SHARE_FOLLOWED * closed.sum() >= _LEAST_FOLLOWED
            follow_up = follow_up if enough else span
        elif not span <= follow_up <= _MOST_WINDOWS * span or not (rows.time + follow_up <= until).any():
            raise InputError(
                f"--follow-up counts from the send. It must be 1 to {_MOST_WINDOWS} times --window, and some "
                "row must have events for that long."
            )
        return cls(rows, arm, span, end, closed, count, follow_up, rows.time + follow_up <= until)

    @property
    def arms_persist(self) -> bool:
        """Whether people who were assigned again mostly kept their arms."""
        again = ~self.rows.is_first
        return int(again.sum()) >= _LEAST_DRAWS and not _drawn_anew(self.arm, again)

    def attribute(self, events: LocalShards, engagement: int) -> tuple[Did, dict[str, int]]:
        """What each row did, and how many events met each fate."""
        size, fates, counts = len(self.rows), np.zeros(len(FATES), np.int64), np.zeros(3, np.int64)
        did = Did(
            np.full(size, _NEVER),
            np.full(size, -_NEVER),
            np.zeros(size, bool),
            np.zeros(size),
            np.zeros(size, np.int64),
            np.zeros(size),
            np.zeros(size),
        )
        windows = self.rows.time, self.end, self.closed, self.arm > 0, self.span, self.follow_up
        for frame in events.regroup(PERSON):
            known = frame.filter(pl.col(KIND) != OTHER)
            distinct = known.unique().sort(PERSON, AT, VALUE)
            counts += len(frame), len(frame) - len(known), len(known) - len(distinct)
            at, by, kind, value = (np.array(unpack(distinct, name)) for name in (AT, BY, KIND, VALUE))
            rows = self.rows.rows_of(unpack(distinct, PERSON))
            _attribute(rows, at, by, kind, value, engagement, *windows, did, fates)
        names = "events", *(f"events_{fate}" for fate in ("of_other_kinds", "duplicated", *FATES))
        return did, dict(zip(names, [*counts.tolist(), *fates.tolist()], strict=True))


@compiled
def _attribute(
    rows: Array,
    at: Array,
    by: Array,
    kind: Array,
    value: Array,
    engagement: int,
    start: Array,
    end: Array,
    closed: Array,
    sent: Array,
    span: int,
    follow_up: int,
    did: Did,
    fates: Array,
) -> None:
    """An engagement belongs to the latest send whose window holds it or, with none, to the latest row.

    A conversion with a negative value is a refund, which takes off revenue and is no purchase.
    """
    for event, moment in enumerate(by):
        fate, owner = int(rows[event, 1] > 0), -1
        for row in range(rows[event, 1] - 1, rows[event, 0] - 1, -1):
            if start[row] > moment:
                continue
            inside = moment < end[row]
            fate = max(fate, 3 + closed[row] if inside else 2)
            if moment >= start[row] + follow_up:
                break
            if inside and (owner < 0 or (sent[row] and not sent[owner])):
                owner = row
            if kind[event] == CONVERSION and inside:
                did.last_converted[row] = max(
                    did.last_converted[row], moment if value[event] >= 0 else -_NEVER
                )
                did.revenue[row] += value[event]
            elif kind[event] == CONVERSION:
                did.later_windows[row] |= int(value[event] >= 0) << ((moment - start[row]) // span)
                did.later_refunds[row] -= min(value[event], 0.0)
                did.later_revenue[row] += value[event]
        if owner >= 0 and kind[event] == engagement:
            did.first_engaged[owner] = min(did.first_engaged[owner], at[event])
        if owner >= 0 and kind[event] == EXPOSURE:
            did.exposed[owner] = True
        fates[fate] += 1
