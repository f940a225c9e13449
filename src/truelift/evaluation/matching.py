"""A log made to resemble an audience: in its amounts, and in what a send should earn and cost."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from scipy.special import chdtrc

from truelift.accounts import Money
from truelift.arrays import Array
from truelift.campaigns.observing import KEY, WEIGHT
from truelift.display import figure
from truelift.encoding.features import Features
from truelift.encoding.rows import FOLD
from truelift.evaluation.evaluator import Valued
from truelift.evaluation.scored import Batch, ScoredLog
from truelift.feedback import InputError, notice
from truelift.hashing import uniform
from truelift.policy.audience import Audience
from truelift.policy.candidates import of_offer
from truelift.policy.valuation import Valuation, amounts, unpack_means
from truelift.tables.shards import unpack

_PROFIT_CUTS = np.array([0.05, 0.2, 0.4, 0.6, 0.75, 0.85, 0.92, 0.97])
_SPEND_CUTS = np.array([0.35, 0.65, 0.88])
_GROUPS = (len(_PROFIT_CUTS) + 1) * (len(_SPEND_CUTS) + 1)
_MOST_CHANGE = 5  # An amount that changes by more is likelier to be in other units.
_NEIGHBOURS = 10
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
        within = [np.quantile(band if len(band) else spend, _SPEND_CUTS, method="lower") for band in bands]
        return cls(cuts, np.array(within))

    def __call__(self, money: Money) -> Array:
        profit, spend = _best(money)
        band = self.profit.searchsorted(profit)
        return band * (len(_SPEND_CUTS) + 1) + (spend[:, None] > self.spend[band]).sum(axis=1)


def _best(money: Money) -> tuple[Array, Array]:
    offer = money.profit.argmax(axis=1) + 1
    return of_offer(money.profit, offer).astype(np.float32), of_offer(money.spend, offer).astype(np.float32)


def _by_fold(valuation: Valuation, batch: Batch) -> list[tuple[Array, Money]]:
    money = Valued(batch, valuation).expected
    return [(members, Money(*(part[members] for part in money))) for members in batch.folds]


def repriced(log: ScoredLog, valuation: Valuation, audience: Audience, accept_shift: bool) -> ScoredLog:
    """The log with the audience's margins and costs, where those have changed. Each row keeps its rank."""
    incentive, reading, changes = valuation.incentive, log.reading, {}
    theirs = amounts(audience.sample, incentive, audience.table.reading)
    for name, ours in amounts(log.sample.frame, incentive, reading).items():
        before, after = np.sort(ours), np.sort(theirs[name])
        noise = np.sqrt(before.var() / len(before) + after.var() / len(after))
        if abs(after.mean() - before.mean()) <= 3 * noise + 1e-9 * before.mean():
            continue
        here, there = figure(after.mean()), figure(before.mean())
        change = f"Column {name!r} averages {here} in the audience, and {there} in the log."
        factor = after.mean() / max(before.mean(), 1e-300)
        if not (accept_shift or 1 / _MOST_CHANGE <= factor <= _MOST_CHANGE):
            raise InputError(
                f"{change} Put both in the same units or, if it has really changed, give --accept-shift."
            )
        notice(f"{change} Held-out rows are valued at the audience's amounts.")
        changes[name] = before, after

    def reprice(frame: pl.DataFrame) -> pl.DataFrame:
        given, draws = amounts(frame, incentive, reading), uniform(unpack(frame, KEY), 0, "amount")
        for name, (before, after) in changes.items():
            below, up_to = (before.searchsorted(given[name], side) for side in ("left", "right"))
            place = (below + draws * (up_to - below)) / len(before) * len(after)
            frame = frame.with_columns(pl.Series(name, after[place.astype(int).clip(max=len(after) - 1)]))
        return frame

    return replace(log, shards=log.shards.map(reprice)) if changes else log


def constrained(log: ScoredLog, valuation: Valuation, audience: Audience) -> ScoredLog:
    """The log with the audience's exclusions, eligibility and groups.

    Each row takes those of someone in the audience whom its fold's fit expects about as much of, unless the
    log has such columns of its own in much the same proportions.
    """
    names, some = valuation.budget.columns, audience.sample
    if not names or _has_alike(log.sample.frame, some, valuation):
        return log
    accounts, reading = valuation.accounts, log.reading
    theirs = amounts(some, valuation.incentive, audience.table.reading)
    profits = [_best(accounts.money(means, theirs))[0] for means in log.fits.by_fit(Features.of(some))]
    orders, donors = [profit.argsort(kind="stable") for profit in profits], some[names]

    def borrow(frame: pl.DataFrame) -> pl.DataFrame:
        profit = _best(accounts.money(unpack_means(frame), amounts(frame, valuation.incentive, reading)))[0]
        draws, donor = uniform(unpack(frame, KEY), 0, "donor"), np.zeros(len(frame), int)
        for fold, order in enumerate(orders):
            members = unpack(frame, FOLD) == fold
            low, high = (
                profits[fold][order].searchsorted(profit[members], side) for side in ("left", "right")
            )
            low, high = (low - _NEIGHBOURS).clip(min=0), (high + _NEIGHBOURS).clip(max=len(order))
            donor[members] = order[(low + draws[members] * (high - low)).astype(int)]
        return frame.with_columns(donors[donor])

    return replace(log, shards=log.shards.map(borrow).keep())


def _has_alike(log: pl.DataFrame, audience: pl.DataFrame, valuation: Valuation) -> bool:
    constraints = valuation.constraints

    def shares(frame: pl.DataFrame) -> Array:
        group = constraints.group(frame.get_column)
        allowed = np.asarray(constraints.allowed(frame.get_column, group, len(frame))).mean(axis=0)
        sizes = (
            np.zeros(0)
            if group is None
            else np.bincount(group + 1, minlength=1 + len(valuation.budget.group_spend))
        )
        return np.r_[allowed, np.divide(sizes, len(frame))]

    if not set(valuation.budget.columns) <= set(log.columns):
        return False
    return bool(
        abs(shares(log) - shares(audience)).max() < 0.02 + 1.5 / np.sqrt(min(len(log), len(audience)))
    )


def _counts(group: Array, people: Array) -> Array:
    """The people in each group, scaled to as many rows as they are worth."""
    return np.bincount(group, people, _GROUPS) * people.sum() / (people @ people)


def matched(log: ScoredLog, valuation: Valuation, audience: Audience) -> ScoredLog:
    """The held-out log, weighted if the audience is clearly another mix of people.

    Each fold is matched by the fit that never saw it, so no weight depends on its row's outcome.
    """
    folds, some, reading = _by_fold(valuation, log.sample), audience.sample, audience.table.reading
    if min(len(members) for members, _ in folds) < _LEAST_ROWS:
        return log
    x = Features.of(some)
    their_amounts = amounts(some, valuation.incentive, reading)
    their_people = unpack(some, WEIGHT) if WEIGHT in some.columns else np.ones(len(some))
    grids, ratios, surprise = [], [], 0.0
    for predicted, (members, money) in zip(log.fits.by_fit(x), folds, strict=True):
        grids.append(grid := _Grid.of(money))
        theirs = valuation.money(predicted, their_amounts)
        past = _counts(grid(money), log.sample.rows.weight[members])
        future = _counts(grid(theirs), their_people)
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
        for (members, money), grid, ratio in zip(_by_fold(valuation, batch), grids, ratios, strict=True):
            weight[members] = ratio[grid(money)]
        return weight

    return replace(log, reweighting=weights)
