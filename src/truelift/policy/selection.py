"""The k-th largest of many numbers, exactly, without bringing them together."""

from __future__ import annotations

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.tables.shards import Shards, unpack

FEW = 300_000  # Rows that may be brought together in one place.
_BUCKETS = 2**16


def worths(worth: Array, weight: Array | None) -> pl.DataFrame:
    """Rows for `first_left_out`. Each takes as many places as its weight, or one."""
    return pl.DataFrame({"worth": worth} | ({} if weight is None else {"places": weight}))


def first_left_out(rows: Shards, room: float, least: float) -> float:
    """The highest worth that misses one of `room` places, or `least` if that is higher.

    Positive floats sort as their bits do, so histograms of the bits close in on it.
    """
    low, high = int(np.float64(least).view(np.int64)) + 1, int(np.float64(np.inf).view(np.int64))
    room = max(room, 0) + 1e-7  # Above the rounding in a sum of weights.
    while True:
        shift = max(0, (high - low).bit_length() - 16)

        def survey(frame: pl.DataFrame, low: int = low, high: int = high, shift: int = shift) -> _Tally:
            bits = unpack(frame, "worth").view(np.int64)
            inside = (bits >= low) & (bits <= high)
            return _Tally(
                bits[inside] - low, unpack(frame, "places")[inside] if frame.width > 1 else None, shift
            )

        tally = rows.total(survey)
        if tally.bits is not None:
            first = _first_past(tally.bits, tally.places, room)
            return least if first is None else float(np.int64(first + low).view(np.float64))
        above = tally.histogram()[::-1].cumsum()
        if above[-1] <= room:
            return least
        from_top = int(np.searchsorted(above, room, "right"))
        room -= above[from_top - 1] if from_top else 0
        low += (_BUCKETS - 1 - from_top) << shift
        high = min(high, low + (1 << shift) - 1)
        if not shift:
            return float(np.int64(low).view(np.float64))


def _first_past(bits: Array, places: Array | None, room: float) -> int | None:
    """Going down from the highest, the first that does not fit."""
    if places is None:
        place = len(bits) - 1 - int(room)
        return int(np.partition(bits, place)[place]) if place >= 0 else None
    order = bits.argsort()[::-1]
    fitting = places[order].cumsum().searchsorted(room, "right")
    return int(bits[order[fitting]]) if fitting < len(bits) else None


class _Tally:
    """Whole numbers while they are few, and only their histogram once they are many."""

    def __init__(self, bits: Array, places: Array | None, shift: int) -> None:
        self.bits: Array | None = bits
        self.places, self.shift, self.counts = places, shift, np.zeros(0)
        if len(bits) > FEW:
            self.counts, self.bits, self.places = self.histogram(), None, None

    def histogram(self) -> Array:
        return (
            self.counts if self.bits is None else np.bincount(self.bits >> self.shift, self.places, _BUCKETS)
        )

    def __add__(self, other: _Tally) -> _Tally:
        if self.bits is not None and other.bits is not None:
            places = None if self.places is None else np.r_[self.places, other.places]
            return _Tally(np.concatenate([self.bits, other.bits]), places, self.shift)
        self.counts, self.bits, self.places = self.histogram() + other.histogram(), None, None
        return self
