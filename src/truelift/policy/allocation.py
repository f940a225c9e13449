"""The best offers under shared limits.

Money has a `price` and a place on the list has a `bar`: the multipliers of the linear programme. A
row takes the offer with the highest `gain - price * spend`, if that clears the bar. Both are found
from totals over the shards, so the answer is global and exact however the rows are split.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from truelift.cells import Array
from truelift.data import values
from truelift.data.rows import CLUSTER
from truelift.data.shards import ROW, LocalShards, Shards, batch_rows, unpack
from truelift.feedback import InputError
from truelift.hashing import hash_text, mix, uniform
from truelift.policy.budget import Budget, Limits

GAIN, SPEND, VARIANCE = "__gain__", "__spend__", "__variance__"
_FEW = 300_000  # Rows that may be brought together in one place.
_BUCKETS = 2**16


def rounded(gain: Array) -> Array:
    """To single precision, which leaves the low bits free to break ties."""
    return gain.astype(np.float32).astype(float)


def untied(gain: Array, keys: Array | None, seed: int) -> Array:
    """Gains that differ, though by too little to reorder any two that were not equal.

    With no keys, every row gets the middle of that range.
    """
    gain = rounded(gain)
    luck: Any = 0.5
    if keys is not None:
        luck = uniform(mix(keys[:, None], np.arange(gain.shape[1])), seed, "ties")
    return gain + abs(gain) * 2.0**-24 * luck


def eligible(gain: Array, profit: Array, spend: Array, budget: Budget) -> Array:
    """The gains, with sends that break a limit on their own ruled out."""
    allowed = spend <= (math.inf if budget.spend is None else budget.spend)
    if budget.min_roi is not None:
        allowed &= profit >= budget.min_roi * spend
    return np.where(allowed, gain, -np.finfo(np.float32).max)


@dataclass(frozen=True)
class Candidates:
    """Each row's possible sends, shaped (offers, rows). In a frame, each offer is a column."""

    gain: Array
    spend: Array
    variance: Array | None = None
    user: Array | None = None

    @classmethod
    def of(cls, frame: pl.DataFrame) -> Candidates:
        def matrix(prefix: str) -> Any:
            columns = [unpack(frame, name) for name in frame.columns if name.startswith(prefix)]
            return np.array(columns) if columns else None

        user = unpack(frame, CLUSTER) if CLUSTER in frame.columns else None
        return cls(matrix(GAIN), matrix(SPEND), matrix(VARIANCE), user)

    def columns(self) -> list[pl.Series]:
        parts = {GAIN: self.gain, SPEND: self.spend, VARIANCE: self.variance}
        columns = [
            pl.Series(f"{prefix}{a}", np.ascontiguousarray(column))
            for prefix, matrix in parts.items()
            for a, column in enumerate(() if matrix is None else matrix)
        ]
        return columns if self.user is None else [*columns, pl.Series(CLUSTER, self.user)]

    def best(self, price: float | Array, per_user: int | None) -> tuple[Array, Array]:
        """Each row's best offer (from 1) and its worth; minus infinity past the user's cap."""
        worth = self.gain[0] - price * self.spend[0]
        offer = np.ones(len(worth), np.int8)
        for a in range(1, len(self.gain)):
            other = self.gain[a] - price * self.spend[a]
            np.maximum(offer, (other > worth) * np.int8(a + 1), out=offer)
            np.maximum(worth, other, out=worth)
        if per_user:
            worth[place_within(np.asarray(self.user), worth) >= per_user] = -np.inf
        return offer, worth

    def usage(self, offer: Array) -> Array:
        """The sends, their expected spend and its variance. Offer 0 is no send."""
        sent = np.flatnonzero(offer)
        at = offer[sent] - 1, sent
        return np.array(
            [len(sent), self.spend[at].sum(), 0 if self.variance is None else self.variance[at].sum()]
        )


def place_within(groups: Array, worth: Array) -> Array:
    """Each row's place in its group, from 0 for the highest worth."""
    frame = pl.DataFrame({"group": groups, "worth": -worth})
    order = frame.select(pl.arg_sort_by("group", "worth", maintain_order=True)).to_series().to_numpy()
    ordered, steps = groups[order], np.arange(len(order))
    places = np.empty(len(order), np.int64)
    places[order] = steps - np.maximum.accumulate(steps * (ordered != np.roll(ordered, 1)))
    return places


@dataclass(frozen=True)
class Cutoff:
    """A plan's multipliers. Of exact twins that sit on the bar, those with luck above `tie` are sent."""

    price: float = 0.0
    bar: float = 0.0
    tie: float = math.inf

    def decide(self, frame: pl.DataFrame, per_user: int | None) -> Array:
        """Each row's offer, from 1; 0 for no send."""
        offer, worth = Candidates.of(frame).best(self.price, per_user)
        sent = worth > self.bar
        if self.tie < math.inf:
            sent |= (worth == self.bar) & (_luck(frame) > self.tie)
        return offer * sent


def _luck(frame: pl.DataFrame) -> Array:
    return 1 + uniform(unpack(frame, ROW), 0, "twins")


def solve(shards: Shards, limits: Limits, used: Array | None = None) -> Cutoff:
    """The cut-off that earns most within the limits, less what is already `used`.

    With a cap for each user, a user's rows must be in one shard.
    """
    search = _Search(shards, limits, np.zeros(3) if used is None else used)
    low = search.cutoff(0.0)
    if limits.spend == math.inf:
        return search.with_twins(low)
    if search.affordable(low):
        return low
    high = search.cutoff(search.typical_price())
    while not search.affordable(high) and high.price < 1e30:
        low, high = high, search.cutoff(4 * high.price)
    for _ in range(200):
        search = search.between(low, high)
        if search.rows <= 1 or high.price - low.price <= 4e-16 * high.price:
            break
        middle = search.cutoff((low.price + high.price) / 2 if low.price else high.price / 4, high.bar)
        low, high = (low, middle) if search.affordable(middle) else (middle, high)
    return high


@dataclass(frozen=True)
class _Search:
    """The rows whose fate is still open, and what the others have `used`."""

    shards: Shards
    limits: Limits
    used: Array
    rows: float = math.inf

    def cutoff(self, price: float, least: float = 0.0) -> Cutoff:
        per_user, room = self.limits.per_user, self.limits.sends - self.used[0]
        worth = self.shards.map(lambda f: pl.DataFrame({"worth": Candidates.of(f).best(price, per_user)[1]}))
        return Cutoff(price, least if room == math.inf else _bar(worth, int(room), least))

    def usage(self, cutoff: Cutoff) -> Array:
        per_user = self.limits.per_user
        return self.used + self.shards.total(lambda f: Candidates.of(f).usage(cutoff.decide(f, per_user)))

    def affordable(self, cutoff: Cutoff) -> bool:
        _, spend, variance = self.usage(cutoff)
        return spend + self.limits.caution * math.sqrt(variance) <= self.limits.spend * (1 + 1e-12)

    def typical_price(self) -> float:
        def totals(frame: pl.DataFrame) -> Array:
            sends = Candidates.of(frame)
            return np.array([sends.gain.clip(min=0).sum(), sends.spend[sends.gain > 0].sum()])

        gain, spend = self.shards.total(totals)
        return float(gain / spend) if spend else 1.0

    def with_twins(self, cutoff: Cutoff) -> Cutoff:
        """Fill the places that rows with the very same id and features have left."""
        if not cutoff.bar or not (room := int(self.limits.sends - self.usage(cutoff)[0])):
            return cutoff
        per_user = self.limits.per_user

        def twins(frame: pl.DataFrame) -> pl.DataFrame:
            on_bar = Candidates.of(frame).best(0.0, per_user)[1] == cutoff.bar
            return pl.DataFrame({"worth": _luck(frame)[on_bar]})

        return replace(cutoff, tie=_bar(self.shards.map(twins), room, 0.0))

    def between(self, low: Cutoff, high: Cutoff) -> _Search:
        """Set aside the rows that every cut-off between these two treats alike.

        The multipliers under which a choice is best form a convex set, so the corners settle it.
        """
        per_user = self.limits.per_user

        def split(frame: pl.DataFrame) -> tuple[Array, Array]:
            sends = Candidates.of(frame)
            ends = sends.best(low.price, per_user), sends.best(high.price, per_user)
            corners = np.array(
                [offer * (worth > bar) for offer, worth in ends for bar in (low.bar, high.bar)]
            )
            undecided = (corners != corners[0]).any(axis=0)
            if per_user:
                undecided = np.isin(np.asarray(sends.user), np.asarray(sends.user)[undecided])
            return undecided, np.r_[sends.usage(corners[0] * ~undecided), undecided.sum()]

        *settled, rows = self.shards.total(lambda frame: split(frame)[1])
        if rows > 0.7 * self.rows:
            return self
        left = self.shards.map(lambda frame: frame.filter(split(frame)[0]))
        left = LocalShards.of(left.collect()) if rows <= _FEW else left.keep()
        return _Search(left, self.limits, self.used + settled, rows)


def _bar(worths: Shards, room: int, least: float) -> float:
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
        if len(bits) > _FEW:
            self.counts, self.bits = self.histogram(), None

    def histogram(self) -> Array:
        return self.counts if self.bits is None else np.bincount(self.bits >> self.shift, minlength=_BUCKETS)

    def __add__(self, other: _Tally) -> _Tally:
        if self.bits is not None and other.bits is not None:
            return _Tally(np.concatenate([self.bits, other.bits]), self.shift)
        self.counts, self.bits = self.histogram() + other.histogram(), None
        return self


def allocate(profit: Any, budget: Budget, *, spend: Any = None, user: Any = None, seed: int = 0) -> Array:
    """The most profitable sends within a budget, from anyone's scores.

    Args:
        profit: The expected profit of each send, shaped (rows,) or (rows, offers).
        budget: The limits.
        spend: The expected spend of each send, in the same shape.
        user: Each row's user, for `per_user`.
        seed: Breaks ties.

    Returns:
        Each row's offer, numbered from 1, or 0 for no send.
    """
    if (spend is None and (budget.spend, budget.min_roi) != (None, None)) or (
        user is None and budget.per_user
    ):
        raise InputError("Give spend= for a limit on money, and user= for a limit for each user.")
    if budget.overspend_risk:
        raise InputError("overspend_risk needs a model's chances. Use plan, or leave it out.")
    profits = np.asarray(profit, float)
    spends = np.zeros_like(profits) if spend is None else np.asarray(spend, float)
    if (
        spends.shape != profits.shape
        or not (np.isfinite(profits).all() and np.isfinite(spends).all())
        or (spends < 0).any()
    ):
        raise InputError("Give profit and spend in one shape, with no gaps and no negative spend.")
    if profits.ndim == 1:
        profits, spends = profits[:, None], spends[:, None]
    users = hash_text(values.text(pl.Series(user))) if budget.per_user else None

    def candidates(start: int) -> pl.DataFrame:
        part = slice(start, start + size)
        rows = np.arange(len(profits[part])) + start
        gain = eligible(untied(profits[part], rows, seed), profits[part], spends[part], budget)
        sends = Candidates(gain.T, spends[part].T, user=None if users is None else users[part])
        return pl.DataFrame([pl.Series(ROW, rows), *sends.columns()])

    size = batch_rows(100)
    frames = [candidates(start) for start in range(0, max(len(profits), 1), size)]
    shards = LocalShards(lambda: frames)
    shards = shards.regroup(CLUSTER) if budget.per_user else shards
    cutoff, chosen = solve(shards, budget.limits(len(profits))), np.zeros(len(profits), np.int8)
    for frame in shards:
        chosen[unpack(frame, ROW)] = cutoff.decide(frame, budget.per_user)
    return chosen
