"""A shadow price for each of many limits, which comes off the worth of every send that uses it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.observing import KEY
from truelift.hashing import mix, uniform
from truelift.policy.candidates import Candidates
from truelift.policy.constraints import CAPS, REACH, SENDS, SPEND
from truelift.tables.shards import unpack

_GROUP, _HARM = "__group__", "__harm__"


@dataclass(frozen=True)
class Demands:
    """The `sends`, with what each would take of every limit. `harm` is shaped (guardrails, offers, rows)."""

    sends: Candidates
    key: Array
    group: Array
    harm: Array

    @classmethod
    def of(cls, frame: pl.DataFrame) -> Demands:
        sends = Candidates.of(frame)
        harm = np.array([unpack(frame, name) for name in frame.columns if name.startswith(_HARM)], float)
        harm = harm.reshape(len(harm) // len(sends.gain), *sends.gain.shape)
        return cls(sends, unpack(frame, KEY), np.array(unpack(frame, _GROUP)), harm)

    def frame(self) -> pl.DataFrame:
        harms = (
            pl.Series(f"{_HARM}{h} {a}", np.ascontiguousarray(column))
            for h, of in enumerate(self.harm)
            for a, column in enumerate(of)
        )
        return self.sends.frame().with_columns(
            pl.Series(KEY, self.key), pl.Series(_GROUP, self.group, pl.Int32), *harms
        )

    def __len__(self) -> int:
        return len(self.key)

    @property
    def people(self) -> Array:
        return np.ones(len(self)) if self.sends.weight is None else self.sends.weight

    def charge(self, prices: Array) -> Array:
        """What each send pays at these prices, apart from those of the head count and the money."""
        offers, harms = len(self.sends.gain), len(self.harm)
        by_group = np.r_[prices[CAPS + offers : len(prices) - harms], 0.0]
        charge = (prices[CAPS : CAPS + offers] - prices[REACH])[:, None] + by_group[
            self.group
        ] * self.sends.spend
        for price, harm in zip(prices[len(prices) - harms :], self.harm, strict=True):
            charge += price * harm
        return charge

    def worth(self, prices: Array) -> Array:
        """Each send's gain, less all that it pays."""
        return self.sends.gain - self.charge(prices) - prices[SPEND] * self.sends.spend - prices[SENDS]

    def uses(self, row: Array, offer: Array, totals: int) -> tuple[Array, Array]:
        """For some sends, the places among the totals that each adds to, and how much. Both have a column
        for each send. `offer` counts from 0."""
        spend, group, ones = self.sends.spend[offer, row], self.group[row], np.ones(len(row), int)
        places = [SENDS * ones, SPEND * ones, REACH * ones, CAPS + offer, CAPS + len(self.sends.gain) + group]
        amounts = [ones, spend, -ones, ones, spend * (group >= 0), *self.harm[:, offer, row]]
        places += [place * ones for place in range(totals - len(self.harm), totals)]
        return np.array(places), np.array(amounts) * self.people[row]

    def usage(self, offer: Array, totals: int) -> Array:
        """The totals of some decisions, in which 0 is no send."""
        sent = np.flatnonzero(offer)
        places, amounts = self.uses(sent, offer[sent].astype(int) - 1, totals)
        return np.bincount(places.ravel(), amounts.ravel(), totals).astype(float)

    def jittered(self, size: float) -> Demands:
        """With gains that differ, by up to `size`, even between rows that the model cannot tell apart."""
        draws = np.array([uniform(self.key, offer, "jitter") for offer in range(len(self.sends.gain))])
        return replace(self, sends=replace(self.sends, gain=self.sends.gain - size * draws))


@dataclass(frozen=True)
class Prices:
    """The prices `by_total`, and how ties are broken under them.

    Prices leave about one row for each limit with two equally good choices. The rows nearest to such a tie
    are settled one by one: that with each of the sorted `tags` leans to its `offers` by the `nudge`.
    """

    by_total: Array
    jitter: float
    tags: Array = field(default_factory=lambda: np.zeros(0, np.uint64))
    offers: Array = field(default_factory=lambda: np.zeros(0, np.int32))
    nudge: float = 0.0

    def candidates(self, demands: Demands) -> Candidates:
        """With gains that a `Cutoff` at the first two prices decides on."""
        return self.charged(demands.jittered(self.jitter))

    def charged(self, demands: Demands) -> Candidates:
        """The same, for demands that are `jittered` already."""
        gain = demands.sends.gain - demands.charge(self.by_total)
        for tag in tags_of(demands) if len(self.tags) else ():
            place = self.tags.searchsorted(tag).clip(max=len(self.tags) - 1)
            row = np.flatnonzero(self.tags[place] == tag)
            chosen = np.arange(1, len(gain) + 1)[:, None] == self.offers[place[row]]
            gain[:, row] += np.where(chosen, self.nudge, -self.nudge)
        return replace(demands.sends, gain=gain)


def tags_of(demands: Demands) -> tuple[Array, Array]:
    """What a row is known by: its key and group or, if a twin shares those, its position too."""
    alone = mix(demands.key, demands.group.astype(np.int64) + 1)
    return alone, mix(alone, demands.sends.row)
