"""Plans on held-out rows: each fold gets its own share of the budget, and its own cut-off."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from truelift.cells import Array
from truelift.data.rows import FOLDS
from truelift.data.shards import ROW, LocalShards
from truelift.data.values import Reading
from truelift.economics import Money
from truelift.evaluation.heldout import HeldOut, Piece
from truelift.models.method import Ranking
from truelift.policy.allocation import Candidates, solve
from truelift.policy.audience import amounts, of_offer
from truelift.policy.budget import Limits
from truelift.policy.sends import Valuation

RULED_OUT = -1e38


@dataclass(frozen=True)
class Ledger:
    """Doubly robust scores of what each send would earn, shaped (rows, offers)."""

    money: Money
    conversions: Array
    waste: Array

    def of(self, offer: Array, metric: str) -> Array:
        """A metric under these decisions, where 0 is no send."""
        if metric == "sent":
            return offer > 0
        return of_offer(self.table(metric), offer) * (offer > 0)

    def table(self, metric: str) -> Array:
        return getattr(self if hasattr(self, metric) else self.money, metric)


@dataclass(frozen=True)
class Judge:
    """Turns held-out rows into candidates, by any ranking, and into what they would really earn."""

    valuation: Valuation
    reading: Reading

    def amounts(self, piece: Piece) -> dict[str, Array]:
        return amounts(piece.frame, self.valuation.incentive, self.reading)

    def candidates(self, piece: Piece, ranking: Ranking) -> Candidates:
        rows = piece.rows
        return self.valuation.candidates(
            piece.predicted, self.amounts(piece), ranking, rows.key, rows.cluster
        )

    def ledger(self, piece: Piece) -> Ledger:
        own, valuation = self.amounts(piece), self.valuation
        waste = valuation.incentive.payout(piece.scores.free_riders(), valuation.offers, own)
        return Ledger(valuation.money(piece.scores, own), piece.scores.uplift, waste)


@dataclass(frozen=True)
class FoldCutoffs:
    """A price and a bar for each fold."""

    price: Array
    bar: Array
    per_user: int | None

    @classmethod
    def solve(cls, sends: Candidates, fold: Array, limits: Limits) -> FoldCutoffs:
        """`limits` are for all of these rows together."""
        gain = sends.gain
        if limits.per_user:  # The cap spans the folds, so it is settled first.
            price = solve(_as_shards(sends), limits).price if limits.spend < math.inf else 0.0
            gain = np.where(sends.best(price, limits.per_user)[1] > -np.inf, gain, RULED_OUT)
        cutoffs = []
        for own in (fold == k for k in range(FOLDS)):
            share = own.mean()
            room = limits.sends if limits.sends == math.inf else math.floor(limits.sends * share + 1e-6)
            money = limits.spend if limits.spend == math.inf else limits.spend * share
            cutoffs.append(
                solve(_as_shards(Candidates(gain[:, own], sends.spend[:, own])), Limits(room, money))
            )
        return cls(np.array([c.price for c in cutoffs]), np.array([c.bar for c in cutoffs]), limits.per_user)

    def decide(self, sends: Candidates, fold: Array) -> Array:
        offer, worth = sends.best(self.price[fold], self.per_user)
        return offer * (worth > self.bar[fold])


def _as_shards(sends: Candidates) -> LocalShards:
    return LocalShards.of(pl.DataFrame(sends.columns()).with_row_index(ROW))


def only_offer(sends: Candidates, offer: int) -> Candidates:
    """The same candidates with every other offer ruled out."""
    return replace(sends, gain=np.where(np.arange(len(sends.gain))[:, None] == offer, sends.gain, RULED_OUT))


def sample_limits(held: HeldOut, judge: Judge) -> Limits:
    """The budget, which is for the whole log, scaled to the sample."""
    budget, size, rows = judge.valuation.budget, len(held.sample), len(held.campaign)
    whole = budget.limits(rows)
    spend = whole.spend
    if whole.caution:
        sends = judge.candidates(held.sample, held.model.ranking)
        variance = judge.valuation.variance(held.sample.predicted, judge.amounts(held.sample), rows)
        sends = replace(sends, spend=sends.spend * rows / size, variance=variance * rows / size)
        shards = _as_shards(sends)
        cutoff = solve(shards, replace(whole, sends=_scaled(whole.sends, size / rows)))
        spend = sends.usage(cutoff.decide(shards.collect(), whole.per_user))[1] if cutoff.price else spend
    return Limits(_scaled(whole.sends, size / rows), spend * size / rows, whole.per_user)


def _scaled(count: float, share: float) -> float:
    return count if count == math.inf else math.floor(count * share + 1e-6)
