"""Weights that make a log resemble an audience, in what the model expects a send to earn and to cost."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtrc

from truelift.cells import Array, Cells
from truelift.data.shards import ROW, unpack
from truelift.data.tables import Table
from truelift.economics import Money
from truelift.evaluation.heldout import HeldOut, Piece
from truelift.evaluation.policies import Judge
from truelift.feedback import notice
from truelift.hashing import uniform
from truelift.models.method import in_chunks
from truelift.policy.audience import amounts, of_offer

_AUDIENCE_ROWS = 50_000
_PROFIT_CUTS, _SPEND_CUTS = (
    np.array([0.05, 0.2, 0.4, 0.6, 0.75, 0.85, 0.92, 0.97]),
    np.array([0.35, 0.65, 0.88]),
)
_GROUPS = (len(_PROFIT_CUTS) + 1) * (len(_SPEND_CUTS) + 1)
_LEAST_ROWS = 300  # Of a fold. Fewer cannot fill the groups.


@dataclass(frozen=True)
class _Grid:
    """Groups of rows by expected profit, then within each by expected spend."""

    profit: Array
    spend: Array

    @classmethod
    def of(cls, money: Money) -> _Grid:
        profit, spend = _best(money)
        cuts = np.quantile(profit, _PROFIT_CUTS, method="lower")
        bands = [spend[cuts.searchsorted(profit) == band] for band in range(len(cuts) + 1)]
        return cls(
            cuts,
            np.array([np.quantile(own if len(own) else spend, _SPEND_CUTS, method="lower") for own in bands]),
        )

    def __call__(self, money: Money) -> Array:
        profit, spend = _best(money)
        band = self.profit.searchsorted(profit)
        return band * (len(_SPEND_CUTS) + 1) + (spend[:, None] > self.spend[band]).sum(axis=1)


def _best(money: Money) -> tuple[Array, Array]:
    offer = money.profit.argmax(axis=1) + 1
    return of_offer(money.profit, offer).astype(np.float32), of_offer(money.spend, offer).astype(np.float32)


def _by_fold(judge: Judge, piece: Piece, folds: int) -> list[tuple[Array, Money]]:
    money = judge.valuation.money(piece.predicted, judge.amounts(piece))
    members = (piece.rows.fold == fold for fold in range(folds))
    return [(own, Money(money.gross[own], money.spend[own])) for own in members]


def matched(held: HeldOut, judge: Judge, audience: Table, rows: int) -> HeldOut:
    """The held-out log, weighted if the audience is clearly another mix of people.

    Each fold is matched by the fit that never saw it, so no weight depends on its row's outcome.
    """
    model, incentive = held.model, judge.valuation.incentive
    folds = _by_fold(judge, held.sample, len(model.folds))
    if min(own.sum() for own, _ in folds) < _LEAST_ROWS:
        return held
    shards = audience.read([*model.features, *incentive.columns])
    some = shards.map(
        lambda f: f.filter(uniform(unpack(f, ROW), 0, "match") * rows < _AUDIENCE_ROWS)
    ).collect()
    x, own_amounts = (
        model.layout.encoder.encode(some, audience.reading),
        amounts(some, incentive, audience.reading),
    )
    grids, ratios, surprise = [], [], 0.0
    for fit, (_, money) in zip(model.folds, folds, strict=True):
        grids.append(grid := _Grid.of(money))
        theirs = judge.valuation.money(Cells(in_chunks(fit, x)), own_amounts)
        past, future = (np.bincount(grid(part), minlength=_GROUPS) for part in (money, theirs))
        gaps = (future / future.sum() - past / past.sum()) ** 2 / (past + future).clip(1)
        surprise += past.sum() * future.sum() * gaps.sum() / len(folds)
        ratios.append(future / past.clip(1) * past.sum() / max(future[past > 0].sum(), 1))
    if chdtrc(_GROUPS - 1, surprise) > 1e-3:
        return held
    notice(
        "The audience is a different mix of people from the log. Profit and spend come from held-out "
        "rows weighted to resemble it, in what a send is expected to earn and to cost."
    )

    def weights(piece: Piece) -> Array:
        weight = np.empty(len(piece))
        for (own, money), grid, ratio in zip(_by_fold(judge, piece, len(grids)), grids, ratios, strict=True):
            weight[own] = ratio[grid(money)]
        return weight

    return replace(held, weights=weights)
