"""Each row's possible sends, with ties broken and the best of them at a price on money."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from truelift.cells import Array
from truelift.data.rows import CLUSTER
from truelift.data.shards import unpack
from truelift.hashing import mix, uniform
from truelift.policy.budget import Budget

GAIN, SPEND, VARIANCE = "__gain__", "__spend__", "__variance__"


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
