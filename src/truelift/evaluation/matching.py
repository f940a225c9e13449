"""Weights that make a log resemble an audience, in what the model expects a send to earn and to cost."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtrc

from truelift.cells import Array, Cells
from truelift.data.observing import WEIGHT
from truelift.data.rows import FOLDS
from truelift.data.shards import unpack
from truelift.economics import Money
from truelift.evaluation.evaluator import Valuer
from truelift.evaluation.scored import Batch, ScoredLog
from truelift.feedback import notice
from truelift.models.method import in_chunks
from truelift.models.model import Model
from truelift.policy.audience import Audience
from truelift.policy.candidates import of_offer
from truelift.policy.valuation import amounts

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


def _by_fold(valuer: Valuer, batch: Batch) -> list[tuple[Array, Money]]:
    money = valuer.valuation.money(batch.predicted, valuer.prospects(batch).amounts)
    members = (batch.rows.fold == fold for fold in range(FOLDS))
    return [
        (inside, Money(money.gross[inside], money.profit[inside], money.spend[inside])) for inside in members
    ]


def _counts(group: Array, people: Array) -> Array:
    """The people in each group, scaled to as many rows as they are worth."""
    return np.bincount(group, people, _GROUPS) * people.sum() / (people @ people)


def matched(log: ScoredLog, valuer: Valuer, model: Model, audience: Audience) -> ScoredLog:
    """The held-out log, weighted if the audience is clearly another mix of people.

    Each fold is matched by the fit that never saw it, so no weight depends on its row's outcome.
    `model` is the one that scored the audience.
    """
    folds, some, reading = _by_fold(valuer, log.sample), audience.sample, audience.table.reading
    if min(inside.sum() for inside, _ in folds) < _LEAST_ROWS:
        return log
    x, their_amounts = (
        model.layout.encoder.encode(some, reading),
        amounts(some, valuer.valuation.incentive, reading),
    )
    their_people = unpack(some, WEIGHT) if WEIGHT in some.columns else np.ones(len(some))
    grids, ratios, surprise = [], [], 0.0
    for fit, (inside, money) in zip(model.fits, folds, strict=True):
        grids.append(grid := _Grid.of(money))
        theirs = valuer.valuation.money(Cells(in_chunks(fit, x)), their_amounts)
        past, future = (
            _counts(grid(money), log.sample.rows.weight[inside]),
            _counts(grid(theirs), their_people),
        )
        gaps = (future / future.sum() - past / past.sum()) ** 2 / (past + future).clip(1)
        surprise += past.sum() * future.sum() * gaps.sum() / len(folds)
        ratios.append(future / past.clip(1e-9) * past.sum() / max(future[past > 0].sum(), 1))
    if chdtrc(_GROUPS - 1, surprise) > 1e-3:
        return log
    notice(
        "The audience is a different mix of people from the log. Profit and spend come from held-out "
        "rows weighted to resemble it, in what a send is expected to earn and to cost."
    )

    def weights(batch: Batch) -> Array:
        weight = np.empty(len(batch))
        for (own, money), grid, ratio in zip(_by_fold(valuer, batch), grids, ratios, strict=True):
            weight[own] = ratio[grid(money)]
        return weight

    return replace(log, reweighting=weights)
