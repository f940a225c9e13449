"""Each row's possible sends, with ties broken and the best of them at a shadow price on money."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import polars as pl

from truelift.arrays import Array, by_column, compiled
from truelift.campaigns.observing import WEIGHT
from truelift.encoding.rows import PERSON
from truelift.hashing import mix, uniform
from truelift.policy.budget import Budget
from truelift.tables.shards import ROW, unpack

GAIN, SPEND = "__gain__", "__spend__"


def rounded(gain: Array) -> Array:
    """To single precision, which leaves the low bits free to break ties."""
    return gain.astype(np.float32).astype(float)


def untied(gain: Array, keys: Array, seed: int) -> Array:
    """Gains that differ, though by too little to reorder any two that were not equal."""
    gain, draws = rounded(gain), [uniform(mix(keys, offer), seed, "ties") for offer in range(gain.shape[1])]
    return gain + abs(gain) * 2.0**-24 * np.array(draws).T


def of_offer(matrix: Array, offer: Array) -> Array:
    """Each row's entry for the offer that it has, numbered from 1."""
    return matrix[:, 0] if matrix.shape[1] == 1 else matrix[np.arange(len(matrix)), offer - 1]


def eligible(gain: Array, profit: Array, spend: Array, budget: Budget, allowed: Array | None) -> Array:
    """The gains, with sends ruled out that are not `allowed`, or that break a limit on their own."""
    if budget.on_money:
        affordable = spend <= (math.inf if budget.spend is None else budget.spend)
        if budget.min_roi is not None:
            affordable &= profit >= budget.min_roi * spend
        allowed = affordable if allowed is None else allowed & affordable
    return gain if allowed is None else np.where(allowed, gain, -np.finfo(np.float32).max)


@dataclass(frozen=True)
class Usage:
    """What some decisions take of the shared limits."""

    sends: float = 0.0
    spend: float = 0.0

    def __add__(self, other: Usage) -> Usage:
        return Usage(self.sends + other.sends, self.spend + other.spend)


@dataclass(frozen=True)
class Candidates:
    """Each row's possible sends, shaped (offers, rows). In a frame, each offer is a column.

    `person` is there under a cap, and `weight` where a row stands for several people.
    """

    gain: Array
    spend: Array
    row: Array
    person: Array | None = None
    weight: Array | None = None

    @classmethod
    def of(cls, frame: pl.DataFrame) -> Candidates:
        names, columns = frame.columns, frame.get_columns()
        gain, spend = (
            np.array(
                [
                    column.to_numpy()
                    for name, column in zip(names, columns, strict=True)
                    if name.startswith(prefix)
                ]
            )
            for prefix in (GAIN, SPEND)
        )
        person, weight = (unpack(frame, name) if name in names else None for name in (PERSON, WEIGHT))
        return cls(gain, spend, unpack(frame, ROW), person, weight)

    def frame(self) -> pl.DataFrame:
        columns: dict[str, Array | None] = {ROW: self.row, PERSON: self.person, WEIGHT: self.weight}
        for prefix, matrix in {GAIN: self.gain, SPEND: self.spend}.items():
            columns |= {f"{prefix}{a}": np.ascontiguousarray(column) for a, column in enumerate(matrix)}
        return pl.DataFrame({name: column for name, column in columns.items() if column is not None})

    def best(self, shadow_price: float | Array, per_user: int | None) -> tuple[Array, Array]:
        """Each row's best offer (from 1) and its worth; minus infinity past the person's cap."""
        worth = self.gain[0] - shadow_price * self.spend[0]
        offer = np.ones(len(worth), offer_type(len(self.gain)))
        if len(self.gain) > 1:
            prices = np.full(len(worth), shadow_price, float)
            _take_better(by_column(self.gain.T), by_column(self.spend.T), prices, offer, worth)
        if per_user:
            worth[place_within(np.asarray(self.person), worth) >= per_user] = -np.inf
        return offer, worth

    def usage(self, offer: Array) -> Usage:
        """Offer 0 is no send."""
        sent = np.flatnonzero(offer)
        spend = self.spend[offer[sent] - 1, sent]
        if self.weight is None:
            return Usage(len(sent), float(spend.sum()))
        return Usage(float(self.weight[sent].sum()), float(self.weight[sent] @ spend))


@compiled
def _take_better(gain: Array, spend: Array, shadow_price: Array, offer: Array, worth: Array) -> None:
    for other in range(1, len(gain)):
        for row in range(len(worth)):
            value = gain[other, row] - shadow_price[row] * spend[other, row]
            offer[row], worth[row] = other + 1 if value > worth[row] else offer[row], max(value, worth[row])


def offer_type(offers: int) -> type[np.int8 | np.int32]:
    """The smallest whole numbers that can name each offer."""
    return np.int8 if offers < 128 else np.int32


def place_within(groups: Array, worth: Array) -> Array:
    """Each row's place in its group, from 0 for the highest worth."""
    frame = pl.DataFrame({"group": groups, "worth": -worth})
    order = frame.select(pl.arg_sort_by("group", "worth", maintain_order=True)).to_series().to_numpy()
    ordered, steps = groups[order], np.arange(len(order))
    places = np.empty(len(order), np.int64)
    places[order] = steps - np.maximum.accumulate(steps * (ordered != np.roll(ordered, 1)))
    return places
