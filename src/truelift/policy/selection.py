"""The k-th largest of many numbers, exactly, without bringing them together."""

from __future__ import annotations

import numpy as np
import polars as pl

from truelift.cells import Array
from truelift.data.shards import Shards, unpack

FEW = 300_000  # Rows that may be brought together in one place.
_BUCKETS = 2**16


def first_left_out(worths: Shards, room: int, least: float) -> float:
    """The highest worth that misses one of `room` places, or `least` if that is higher.

    Positive floats sort as their bits do, so histograms of the bits close in on it.
    """
    low, high = int(np.float64(least).view(np.int64)) + 1, int(np.float64(np.inf).view(np.int64))
    while True:
        shift = max(0, (high - low).bit_length() - 16)

        def survey(frame: pl.DataFrame, low: int = low, high: int = high, shift: int = shift) -> _Tally:
            bits = unpack(frame, "worth").view(np.int64)
            return _Tally(bits[(bits >= low) & (bits <= high)] - low, shift)

        tally = worths.total(survey)
        if tally.bits is not None:
            if len(tally.bits) <= room:
                return least
            place = len(tally.bits) - 1 - room
            return float((np.partition(tally.bits, place)[place] + low).view(np.float64))
        above = tally.histogram()[::-1].cumsum()
        if above[-1] <= room:
            return least
        from_top = int(np.searchsorted(above, room, "right"))
        room -= int(above[from_top - 1]) if from_top else 0
        low += (_BUCKETS - 1 - from_top) << shift
        high = min(high, low + (1 << shift) - 1)
        if not shift:
            return float(np.int64(low).view(np.float64))


class _Tally:
    """Whole numbers while they are few, and only their histogram once they are many."""

    def __init__(self, bits: Array, shift: int) -> None:
        self.bits: Array | None = bits
        self.shift, self.counts = shift, np.zeros(0, int)
        if len(bits) > FEW:
            self.counts, self.bits = self.histogram(), None

    def histogram(self) -> Array:
        return self.counts if self.bits is None else np.bincount(self.bits >> self.shift, minlength=_BUCKETS)

    def __add__(self, other: _Tally) -> _Tally:
        if self.bits is not None and other.bits is not None:
            return _Tally(np.concatenate([self.bits, other.bits]), self.shift)
        self.counts, self.bits = self.histogram() + other.histogram(), None
        return self
