"""Totals of the events before each row's time, taken as the events stream by in any order.

An event is added to the first of its person's rows that comes after it, and noted as gone at the first row
for which it has left each window. Running sums over a person's rows then give every row's totals.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from truelift.arrays import Array, compiled
from truelift.events.people import Timeline

_NEVER = 2**62


class Totals:
    """Of some `quantities` of each event, the first of which is 1. `windows` are lengths of time, rising."""

    def __init__(self, rows: Timeline, windows: Sequence[int], quantities: int, categories: int = 0) -> None:
        self.rows, self._windows, self.matched = rows, np.array(windows, np.int64), 0
        self._sums = np.zeros((len(rows), 1 + len(windows), quantities))
        self._ends = np.full((len(rows), 3), -_NEVER)  # The latest, and minus the earliest and the next.
        self._by_category = np.zeros((categories, len(rows)), np.int32)

    def add(self, key: Array, at: Array, by: Array, amounts: Array, category: Array | None = None) -> None:
        """Events `at` some times, which are sure to have happened `by` others. `amounts` is (events,
        quantities)."""
        rows, kinds = (
            self.rows.rows_of(key),
            np.full(len(key), -1, np.int32) if category is None else category,
        )
        self.matched += int(np.count_nonzero(rows[:, 1]))
        outputs = self._sums, self._ends, self._by_category
        _add(
            rows,
            self.rows.time,
            self._windows,
            np.array(at),
            np.array(by),
            amounts,
            np.array(kinds),
            *outputs,
        )

    def finish(self) -> None:
        """Call it once, after the last event."""
        _carry_on(self.rows.is_first, self._sums, self._ends)

    def total(self, quantity: int, window: int | None = None) -> Array:
        """Over all earlier events, or over those within one of the windows."""
        sums = self._sums[:, 0] if window is None else self._sums[:, 0] - self._sums[:, 1 + window]
        # Rounding takes off what the order of the additions would leave in the last digits.
        return np.where(sums[:, 0] > 0, sums[:, quantity].round(8), 0.0)

    def in_category(self, category: int) -> Array:
        """How many of the earlier events were in it."""
        running, first = self._by_category[category].cumsum(), np.flatnonzero(self.rows.is_first)
        before = running[first] - self._by_category[category, first]
        return running - np.repeat(before, np.diff(first, append=len(running)))

    @property
    def since_last(self) -> Array:
        return np.where(self._ends[:, 0] > -_NEVER, self.rows.time - self._ends[:, 0], np.nan)

    @property
    def since_first(self) -> Array:
        return np.where(self._ends[:, 1] > -_NEVER, self.rows.time + self._ends[:, 1], np.nan)

    @property
    def next_event(self) -> Array:
        """When the first event at or after each row's time is sure to have happened."""
        return -self._ends[:, 2]


@compiled
def _add(
    rows: Array,
    row_time: Array,
    windows: Array,
    at: Array,
    by: Array,
    amounts: Array,
    category: Array,
    sums: Array,
    ends: Array,
    by_category: Array,
) -> None:
    def first_after(moment: int, low: int, high: int) -> int:
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if row_time[middle] > moment else (middle + 1, high)
        return low

    for event in range(len(at)):
        start, end, known = rows[event, 0], rows[event, 1], by[event]
        row = first_after(known, start, end)
        if row > start:
            ends[row - 1, 2] = max(ends[row - 1, 2], -known)
        if row == end:
            continue
        ends[row, 0], ends[row, 1] = max(ends[row, 0], at[event]), max(ends[row, 1], -at[event])
        if category[event] >= 0:
            by_category[category[event], row] += 1
        for place in range(1 + len(windows)):
            row = first_after(known + windows[place - 1], row, end) if place else row
            if row == end:
                break
            for quantity in range(amounts.shape[1]):
                sums[row, place, quantity] += amounts[event, quantity]


@compiled
def _carry_on(is_first: Array, sums: Array, ends: Array) -> None:
    for row in range(1, len(sums)):
        if not is_first[row]:
            for place in range(sums.shape[1]):
                for quantity in range(sums.shape[2]):
                    sums[row, place, quantity] += sums[row - 1, place, quantity]
            ends[row, 0], ends[row, 1] = (
                max(ends[row, 0], ends[row - 1, 0]),
                max(ends[row, 1], ends[row - 1, 1]),
            )
    for row in range(len(sums) - 1, 0, -1):
        if not is_first[row]:
            ends[row - 1, 2] = max(ends[row - 1, 2], ends[row, 2])
