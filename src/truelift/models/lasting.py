"""How much of an offer's effect is only brought forward, and is lost again after the window."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from truelift.arrays import Array
from truelift.display import percent
from truelift.encoding.features import Encoder, Features
from truelift.encoding.periods import Periods
from truelift.encoding.rows import FOLDS, Rows
from truelift.feedback import notice
from truelift.means import LATER, LATER_REVENUE, OUTCOME, REVENUE, Means
from truelift.models.dense import Dense
from truelift.models.drift import Range

_ROWS, _LEAST_ROWS = 300_000, 100
_FADES = 2.3  # Standard errors by which the later effect must be below zero.
_SHARE_SPREAD = 2.0  # Before the data speaks, how far one feature may move the log-odds of the share lost.
_MISFIT = 0.2  # Of the spread of that share over people: how far off it may be for those whom a plan picks.


@dataclass(frozen=True)
class Lasting:
    """Two regressions on the features, the outcome expected without the offer, and the uplift.

    Attributes:
        centre: With `spread`, standardises those columns.
        usual: The coefficients of the later outcome, apart from its mean in each period.
        lost: Those of the log-odds of the share of uplift that is lost later. None where no loss was found.
        error: The standard error of that share, over all rows.
        unproven: Where no loss was found, the share that the data still suggests.
    """

    dense: Dense
    centre: Array
    spread: Array
    usual: Array
    lost: Array | None
    error: float
    unproven: float = 0.0

    def columns(self, x: Features, means: Means) -> Array:
        columns = (_raw(self.dense, x, means) - self.centre) / self.spread
        return np.column_stack([np.ones(len(x)), columns.clip(-4, 4)])

    def share_lost(self, x: Features, means: Means) -> Array:
        # Summed without BLAS, whose rounding depends on the size of a batch.
        return (
            np.zeros(len(x))
            if self.lost is None
            else _share((self.columns(x, means) * self.lost).sum(axis=1)).clip(0, 1)
        )

    def __call__(self, x: Features, means: Means) -> Means:
        """The means with what each offer takes from the later span, if it takes anything."""
        if self.lost is None:
            return means
        return means.adding(as_quantities(-self.share_lost(x, means)[:, None] * means.uplift, means))

    def allowed_for(self, profit: Range, gross: float, share_sent: float) -> Range:
        """A profit that took the share lost as known, for sends that bring this `gross` profit in the window.

        The share is less sure for some of the rows than for all.
        """
        reach = 1.96 * self.error * gross / np.sqrt(max(share_sent, 0.25))
        below, above = (float(np.hypot(end - profit.estimate, reach)) for end in (profit.low, profit.high))
        return Range(
            profit.estimate, profit.estimate - below - self.unproven * max(gross, 0), profit.estimate + above
        )

    def residual(self, rows: Rows, means: Means, period_mean: Array) -> Array:
        """The later outcome and what is lost of the window's, less what is expected of them. If the share
        lost is right, no arm moves it. It is 0 where a row was not followed."""
        expected = (np.asarray(rows.propensity) * means.by_arm(OUTCOME)).sum(axis=1)
        later = np.asarray(rows.later) - period_mean - self.columns(rows.x, means) @ self.usual
        return np.nan_to_num(later + self.share_lost(rows.x, means) * (rows.outcome - expected))


def as_quantities(effect: Array, means: Means) -> dict[str, Array]:
    """An effect on the later outcome, by arm; and on revenue, at an order's value without the offer."""
    later = np.column_stack([np.zeros(len(effect)), effect])
    if REVENUE not in means.quantities:
        return {LATER: later}
    return {
        LATER: later,
        LATER_REVENUE: later * means.unsent(REVENUE) / means.unsent(OUTCOME).clip(min=1e-12),
    }


def period_means(rows: Rows, periods: Periods) -> Array:
    totals = np.bincount(
        periods.of_rows(rows), rows.weight * np.nan_to_num(np.asarray(rows.later)), len(periods)
    )
    return totals / periods.followed.clip(min=1e-300)


def learn(encoder: Encoder, rows: Rows, held_out: Means, periods: Periods) -> Sequence[Lasting | None]:
    """One for each fold, from the others' rows. The `rows` have their propensities.

    The arm is an instrument for the outcome in the window, so the share lost is a ratio of two effects. It
    stays right where the effect itself has drifted.
    """
    followed = np.flatnonzero(~np.isnan(np.asarray(rows.later)))[:_ROWS]
    if len(followed) < _LEAST_ROWS:
        return [None] * FOLDS
    mean_later = period_means(rows, periods)
    rows, means, dense = rows[followed], held_out[followed], Dense.of(encoder)
    raw, chances, place = _raw(dense, rows.x, means), np.asarray(rows.propensity), periods.of_rows(rows)
    blank = Lasting(dense, raw.mean(axis=0), raw.std(axis=0) + 1e-9, np.zeros(1), None, 0.0)
    columns, weight = blank.columns(rows.x, means), rows.weight / rows.weight.mean()
    hoped = np.column_stack(
        [np.zeros(len(rows)), means.uplift.clip(min=0) + 0.3 * abs(means.uplift).mean() + 1e-12]
    )
    instrument = rows.as_sent(hoped) - (chances * hoped).sum(axis=1)
    now = rows.outcome - (chances * means.by_arm(OUTCOME)).sum(axis=1)
    now -= (np.bincount(place, weight * now) / np.bincount(place, weight).clip(min=1e-300))[place]

    def fitted(among: Array) -> tuple[Array, Array, float, float]:
        """The usual later outcome, what is left of it, and the effects on that and in the window."""
        left = columns[among].T * weight[among]
        later = np.asarray(rows.later) - mean_later[place]
        usual = np.linalg.solve(left @ columns[among] + 20 * np.eye(len(left)), left @ later[among])
        rest, moved = later - columns @ usual, weight * instrument * among
        return usual, rest, float(moved @ rest), float(moved @ now)

    _, rest, after, during = fitted(np.ones(len(rows), bool))

    def error_of(residual: Array) -> float:
        return float(np.linalg.norm(np.bincount(rows.cluster_number, weight * instrument * residual)))

    share = -after / during if during > 0 else 0.0
    fades, error = (
        during > 0 and after < -_FADES * error_of(rest),
        error_of(rest + share * now) / max(during, 1e-300),
    )
    if during > 2 * error_of(now):
        low, high = (percent(float(np.clip(1 - share + side * 1.96 * error, 0, 1))) for side in (-1, 1))
        notice(
            "The effect fades after the window, as purchases were brought forward: "
            f"{percent(max(0, 1 - share))} of it lasts ({low} to {high}). Plans and profit count only what "
            "lasts."
            if fades
            else f"No loss after the window is shown: at least {low} of the effect lasts."
        )

    def without(fold: int) -> Lasting:
        usual, rest, after, during = fitted(among := rows.fold != fold)
        if not fades:
            return replace(blank, usual=usual, unproven=float(np.clip(share, 0, 1)))
        overall, root = float(np.clip(-after / max(during, 1e-300), 0, 1.5)), np.sqrt(weight[among])
        won = during / (weight * among @ instrument**2) * instrument[among] * root
        # With the effect in the window taken as known, what is lost of it is a regression on the share.
        lost = _share_regression(columns[among], won, overall * won - (rest + overall * now)[among] * root)
        spread = np.sqrt(np.cov(_share(columns[among] @ lost).clip(0, 1), aweights=won**2 + 1e-300))
        return replace(blank, usual=usual, lost=lost, error=float(np.hypot(error, _MISFIT * spread)))

    return [without(fold) for fold in range(FOLDS)]


def _raw(dense: Dense, x: Features, means: Means) -> Array:
    unsent = means.unsent(OUTCOME)[:, 0]
    return np.column_stack([dense(x.bins), unsent, np.sqrt(abs(unsent)), means.uplift.mean(axis=1)])


def _share(link: Array) -> Array:
    """A logistic curve, stretched so that it can reach 0 and 1."""
    return 1.3 * expit(link) - 0.15


def _share_regression(columns: Array, won: Array, lost: Array) -> Array:
    """`lost = won * share + noise`, by Gauss and Newton's steps.

    Each coefficient has its own prior variance, which MacKay's updates shrink if it shows nothing.
    """
    noise, weights = lost.var() + 1e-300, np.zeros(columns.shape[1])
    variance = np.full(len(weights), _SHARE_SPREAD**2)
    for _ in range(10):
        chance = expit(link := columns @ weights)
        design = (won * 1.3 * chance * (1 - chance))[:, None] * columns
        gram = design.T @ design / noise
        moment = design.T @ (lost - won * _share(link)) / noise + gram @ weights
        for _ in range(4):
            covariance = np.linalg.inv(gram + np.diag(1 / variance))
            mean, learned = covariance @ moment, 1 - covariance.diagonal() / variance
            variance = np.r_[
                4 * _SHARE_SPREAD**2, (mean**2 / (2 * learned + 1e-9)).clip(1e-8, _SHARE_SPREAD**2)[1:]
            ]
        weights += 0.7 * (mean - weights)
    return weights
