"""Plans on held-out rows: each fold gets its own share of the budget, and its own cut-off."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from truelift.cells import Array
from truelift.data.campaign import Campaign
from truelift.data.rows import FOLDS
from truelift.data.shards import ROW, LocalShards
from truelift.data.tables import Source
from truelift.data.values import Reading
from truelift.economics import Incentive, Money
from truelift.evaluation.heldout import HeldOut, Piece
from truelift.feedback import InputError
from truelift.models.method import Ranking
from truelift.models.model import Model
from truelift.policy.allocation import solve
from truelift.policy.audience import amounts, of_offer
from truelift.policy.budget import Budget, Limits
from truelift.policy.candidates import Candidates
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
class CappedCandidates(Candidates):
    """Under a cap, a row competes with its user's other rows, whose own fits saw its outcome.

    So its rivals are scored by the fit that holds it out: `views` has each fit's candidates.
    """

    fold: Any = None
    views: Sequence[Candidates] = ()

    def best(self, price: float | Array, per_user: int | None) -> tuple[Array, Array]:
        offer, worth = super().best(price, None)
        for fold, view in enumerate(self.views if per_user else ()):
            if (own := self.fold == fold).any():
                worth[own] = view.best(np.broadcast_to(price, own.shape)[own.argmax()], per_user)[1][own]
        return offer, worth


@dataclass(frozen=True)
class Judge:
    """Turns held-out rows into candidates, by any ranking, and into what they would really earn."""

    valuation: Valuation
    reading: Reading

    def amounts(self, piece: Piece) -> dict[str, Array]:
        return amounts(piece.frame, self.valuation.incentive, self.reading)

    def candidates(self, piece: Piece, ranking: Ranking) -> Candidates:
        rows, own = piece.rows, self.amounts(piece)
        sends, *views = (
            self.valuation.candidates(cells, own, ranking, rows.key, rows.cluster)
            for cells in (piece.predicted, *piece.by_every_fit)
        )
        return (
            CappedCandidates(sends.gain, sends.spend, None, sends.user, rows.fold, views) if views else sends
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
        if isinstance(sends, CappedCandidates):
            cutoffs = [solve(_as_shards(view), limits) for view in sends.views]
        else:
            cutoffs = [
                solve(
                    _as_shards(
                        Candidates(sends.gain[:, own], sends.spend[:, own], user=np.asarray(sends.user)[own])
                    ),
                    _scaled(limits, own.mean()),
                )
                for own in (fold == k for k in range(FOLDS))
            ]
        return cls(np.array([c.price for c in cutoffs]), np.array([c.bar for c in cutoffs]), limits.per_user)

    def decide(self, sends: Candidates, fold: Array) -> Array:
        offer, worth = sends.best(self.price[fold], self.per_user)
        return offer * (worth > self.bar[fold])


def _as_shards(sends: Candidates) -> LocalShards:
    return LocalShards.of(pl.DataFrame(sends.columns()).with_row_index(ROW))


def only_offer(sends: Candidates, offer: int) -> Candidates:
    """The same candidates with every other offer ruled out."""
    if isinstance(sends, CappedCandidates):
        sends = replace(sends, views=[only_offer(view, offer) for view in sends.views])
    return replace(sends, gain=np.where(np.arange(len(sends.gain))[:, None] == offer, sends.gain, RULED_OUT))


def judged(
    model: Model,
    log: Campaign | Source,
    incentive: Incentive,
    budget: Budget | None,
    seed: int,
    reading: Reading | None = None,
    carry: Sequence[str] = (),
) -> tuple[HeldOut, Judge]:
    """A log scored out of fold, and what values its rows under these terms."""
    valuation = Valuation.of(model, incentive, budget, seed)
    capped = bool(valuation.budget.per_user)
    if capped and not model.layout.roles.person:
        raise InputError("--per-user needs to know the users. Fit with --user or --id.")
    held = HeldOut.of(
        model, log, [*incentive.columns, *carry], reading, every_fit=capped and bool(model.layout.roles.user)
    )
    return held, Judge(valuation, held.reading)


def sample_limits(held: HeldOut, judge: Judge) -> Limits:
    """The budget, which is for the whole log, scaled to the sample."""
    piece, rows = held.sample, len(held.campaign)
    whole, share = judge.valuation.budget.limits(rows), len(piece) / rows
    limits = _scaled(whole, share)
    if not whole.caution:
        return limits
    variance = share * judge.valuation.variance(piece.predicted, judge.amounts(piece), rows)
    sends = replace(judge.candidates(piece, held.model.ranking), variance=variance)
    shards = _as_shards(sends)
    cutoff = solve(shards, replace(limits, caution=whole.caution))
    planned = sends.usage(cutoff.decide(shards.collect(), whole.per_user))[1]
    return replace(limits, spend=planned) if cutoff.price else limits


def _scaled(limits: Limits, share: float) -> Limits:
    sends = limits.sends if limits.sends == math.inf else math.floor(limits.sends * share + 1e-6)
    return Limits(sends, limits.spend if limits.spend == math.inf else limits.spend * share, limits.per_user)
