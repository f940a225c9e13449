"""The best offers under shared limits.

Each limit has a multiplier in the linear programme: money a `shadow_price`, and a place on the list a
`threshold`. A row takes the offer with the highest `gain - shadow_price * spend`, if that clears the
threshold. Both come from totals over the shards, so the answer is exact however the rows are split.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.encoding.rows import PERSON
from truelift.hashing import uniform
from truelift.policy import selection
from truelift.policy.budget import Limits
from truelift.policy.candidates import Candidates, Usage
from truelift.policy.selection import first_left_out, worths
from truelift.tables.shards import ROW, LocalShards, Shards, unpack

_SAMPLE_ROWS, _MARGIN = 40_000, 1.05


@dataclass(frozen=True)
class Cutoff:
    """A plan's multipliers. Of exact twins at the threshold, those who draw above `tie_break` are sent."""

    shadow_price: float = 0.0
    threshold: float = 0.0
    tie_break: float = math.inf

    @property
    def binds(self) -> bool:
        """Whether a limit leaves out any profitable send."""
        return bool(self.shadow_price or self.threshold)

    def decide(self, sends: Candidates, per_user: int | None) -> Array:
        """Each row's offer, from 1; 0 for no send."""
        return decide(sends, self.shadow_price, self.threshold, self.tie_break, per_user)

    def centred(self, contest: Shards) -> Cutoff:
        """With the threshold halfway between the last row in and the first out, so neither sits on it."""
        if self.tie_break < math.inf or not self.binds:
            return self

        def last_in(frame: pl.DataFrame) -> float:
            worth = Candidates.of(frame).best(self.shadow_price, None)[1]
            return float(worth[worth > self.threshold].min(initial=math.inf))

        last = contest.gather(last_in, min)
        middle = (self.threshold + last) / 2
        return replace(self, threshold=middle) if middle < last else self


def decide(
    sends: Candidates,
    shadow_price: float | Array,
    threshold: float | Array,
    tie_break: float | Array,
    per_user: int | None,
) -> Array:
    """Each row's offer under the multipliers of a `Cutoff`, which here may differ from row to row."""
    offer, worth = sends.best(shadow_price, per_user)
    sent, at_threshold = worth > threshold, (worth == threshold) & (tie_break < math.inf)
    return offer * (sent | (at_threshold & (_draws(sends) > tie_break)) if at_threshold.any() else sent)


def _draws(sends: Candidates) -> Array:
    return 1 + uniform(sends.row, 0, "twins")


def solve(shards: Shards, limits: Limits, used: Usage | None = None, *, guessing: bool = True) -> Cutoff:
    """The cut-off that earns most within the limits, less what is already `used`.

    With a cap for each user, a user's rows must be in one shard.
    """
    search = _Search(shards, limits, used or Usage())
    if limits.spend == math.inf:
        return search.with_twins(search.cutoff(0.0))
    guess = search.guess() if guessing else 0.0
    low = search.cutoff(guess / _MARGIN)
    while search.affordable(low):
        if not low.shadow_price:
            return low
        low, guess = search.cutoff(0.0), guess / _MARGIN**2
    high = search.cutoff(guess * _MARGIN or search.typical_shadow_price())
    while not search.affordable(high) and high.shadow_price < 1e30:
        low, high = high, search.cutoff(4 * high.shadow_price)
    for _ in range(200):
        search = search.between(low, high)
        if search.rows <= 1 or high.shadow_price - low.shadow_price <= 4e-16 * high.shadow_price:
            break
        middle = search.cutoff(
            (low.shadow_price + high.shadow_price) / 2 if low.shadow_price else high.shadow_price / 4,
            high.threshold,
        )
        low, high = (low, middle) if search.affordable(middle) else (middle, high)
    return high


@dataclass(frozen=True)
class _Search:
    """The rows whose fate is still open, and what the others have `used`."""

    shards: Shards
    limits: Limits
    used: Usage
    rows: float = math.inf

    def cutoff(self, shadow_price: float, least: float = 0.0) -> Cutoff:
        per_user, room = self.limits.per_user, self.limits.sends - self.used.sends

        def ranked(frame: pl.DataFrame) -> pl.DataFrame:
            sends = Candidates.of(frame)
            return worths(sends.best(shadow_price, per_user)[1], sends.weight)

        return Cutoff(
            shadow_price, least if room == math.inf else first_left_out(self.shards.map(ranked), room, least)
        )

    def usage(self, cutoff: Cutoff) -> Usage:
        per_user = self.limits.per_user

        def usage(frame: pl.DataFrame) -> Usage:
            sends = Candidates.of(frame)
            return sends.usage(cutoff.decide(sends, per_user))

        return self.used + self.shards.total(usage)

    def affordable(self, cutoff: Cutoff) -> bool:
        return self.usage(cutoff).spend <= self.limits.spend * (1 + 1e-12)

    def guess(self) -> float:
        """The shadow_price on a sample of a large table, which only saves passes over it; otherwise 0."""
        if (rows := self.shards.total(len)) <= 2 * _SAMPLE_ROWS:
            return 0.0
        share, unit = _SAMPLE_ROWS / rows, PERSON if self.limits.per_user else ROW
        some = self.shards.map(lambda f: f.filter(uniform(unpack(f, unit), 0, "guess") < share)).collect()
        used = Usage(math.floor(self.used.sends * share), self.used.spend * share)
        return solve(LocalShards.of(some), self.limits.scaled(share), used, guessing=False).shadow_price

    def typical_shadow_price(self) -> float:
        def totals(frame: pl.DataFrame) -> Array:
            sends = Candidates.of(frame)
            return np.array([sends.gain.clip(min=0).sum(), sends.spend[sends.gain > 0].sum()])

        gain, spend = self.shards.total(totals)
        return float(gain / spend) if min(gain, spend) > 0 else 1.0

    def with_twins(self, cutoff: Cutoff) -> Cutoff:
        """Fill the places that rows with the very same id and features have left."""
        if not cutoff.threshold or (room := self.limits.sends - self.usage(cutoff).sends) < 1:
            return cutoff
        per_user = self.limits.per_user

        def twins(frame: pl.DataFrame) -> pl.DataFrame:
            sends = Candidates.of(frame)
            return worths(_draws(sends), sends.weight).filter(
                sends.best(0.0, per_user)[1] == cutoff.threshold
            )

        return replace(cutoff, tie_break=first_left_out(self.shards.map(twins), room, 0.0))

    def between(self, low: Cutoff, high: Cutoff) -> _Search:
        """Set aside the rows that every cut-off between these two treats alike.

        The multipliers under which a choice is best form a convex set, so the corners settle it.
        """
        per_user = self.limits.per_user

        def split(frame: pl.DataFrame) -> tuple[Array, Usage]:
            """Which rows are undecided, and what the others use."""
            sends = Candidates.of(frame)
            ends = [sends.best(cutoff.shadow_price, per_user) for cutoff in (low, high)]
            corners = np.array(
                [offer * (worth > end.threshold) for offer, worth in ends for end in (low, high)]
            )
            undecided = (corners != corners[0]).any(axis=0)
            if per_user:
                undecided = np.isin(np.asarray(sends.person), np.asarray(sends.person)[undecided])
            return undecided, sends.usage(corners[0] * ~undecided)

        def totals(frame: pl.DataFrame) -> Array:
            undecided, settled = split(frame)
            return np.array([settled.sends, settled.spend, undecided.sum()])

        sends, spend, rows = self.shards.total(totals)
        if rows > 0.7 * self.rows:
            return self
        left = self.shards.map(lambda frame: frame.filter(split(frame)[0]))
        left = LocalShards.of(left.collect()) if rows <= selection.FEW else left.keep()
        return _Search(left, self.limits, self.used + Usage(sends, spend), rows)
