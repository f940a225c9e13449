"""Whether the effect drifts from period to period: how to weigh the past, and what to allow for next time."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from truelift.arrays import Array
from truelift.encoding.features import Encoder
from truelift.encoding.periods import Periods
from truelift.encoding.rows import Rows
from truelift.means import OUTCOME, Means
from truelift.models.dense import Dense

_ROWS, _COLUMNS = 400_000, 60
_CLEAR = 3.0  # The gain in log likelihood at which drift is believed.
_LEAST_DECAY = 0.25
# The log odds against a trend, a random walk and swings. Redemptions follow the seasons, and an effect may
# not.
_EFFECT_DOUBT, _PAYOUT_DOUBT = np.array([0.5, 1.5, 2.0]), np.array([1.0, -1.0, 1.0])
_RECENT = 12  # Periods that say where the effect is heading.


def decay_of(encoder: Encoder, rows: Rows, expected: Means, periods: Periods) -> float:
    """How much a period counts beside the next one: 1 unless the effect has clearly drifted.

    The effect is taken to be linear in the features, with coefficients that follow a random walk. The Kalman
    filter gives the likelihood of each pace of drift, and its steady-state gain gives the decay. The `rows`
    have their propensities, and `expected` is held out.
    """
    rows, expected = rows[:_ROWS], expected[:_ROWS]
    chances = np.asarray(rows.propensity)
    residual = rows.outcome - (chances * expected.by_arm(OUTCOME)).sum(axis=1)
    surprise = ((rows.arm[:, None] == np.arange(chances.shape[1])) - chances)[:, 1:]
    features = standardised(Dense.of(encoder)(rows.x.bins)[:, :_COLUMNS])
    design = np.column_stack([surprise, surprise.sum(axis=1, keepdims=True) * features])
    weight, place = (
        rows.weight / (rows.weight**2 @ residual**2 / rows.weight.sum() + 1e-300),
        periods.of_rows(rows),
    )
    parts = [(design[own].T * weight[own], own) for own in (place == p for p in range(len(periods)))]
    grams, moments = (
        [left @ design[own] for left, own in parts],
        [left @ residual[own] for left, own in parts],
    )
    information = np.mean(grams, axis=0).diagonal().clip(min=1e-12)
    is_slope, best = np.arange(len(information)) >= surprise.shape[1], dict[float, float]()
    for spread, pace, slopes_move in product(
        (0.03, 0.3, 3.0), (0, 0.01, 0.04, 0.15, 0.6, 2.5), (0.0, 0.3, 1.0)
    ):
        prior = np.where(is_slope, spread, 100.0) / information
        steps = pace * np.where(is_slope, slopes_move, 1.0) / information
        fit = _log_likelihood(grams, moments, prior, steps)
        best[pace] = max(fit, best.get(pace, -np.inf))
    pace = max(best, key=lambda pace: best[pace])
    if best[pace] - best[0] < _CLEAR:
        return 1.0
    # The model must also learn who responds, from the same rows, so it forgets more slowly than the filter.
    return max(_LEAST_DECAY, 1 - (np.sqrt(pace**2 + 4 * pace) - pace) / 2 * 0.7)


def standardised(features: Array) -> Array:
    return (features - features.mean(axis=0)) / (features.std(axis=0) + 1e-9)


def _log_likelihood(grams: list[Array], moments: list[Array], prior: Array, steps: Array) -> float:
    """Up to a constant, from each period's `X'X` and `X'y` in units of the noise."""
    mean, covariance, total = np.zeros(len(prior)), np.diag(prior), 0.0
    for gram, moment in zip(grams, moments, strict=True):
        spread, surprise = np.eye(len(mean)) + covariance @ gram, moment - gram @ mean
        covariance = np.linalg.solve(spread, covariance)
        total += (
            mean @ (moment - gram @ mean / 2)
            + (surprise @ covariance @ surprise - np.linalg.slogdet(spread)[1]) / 2
        )
        mean, covariance = mean + covariance @ surprise, covariance + np.diag(steps)
    return float(total)


class Range(NamedTuple):
    estimate: float
    low: float
    high: float


@dataclass(frozen=True)
class Outlook:
    """How the next period's effect may differ from that in the periods which proved it: its expected `shift`,
    and that one's standard `error`. Both are shares of the effect that the model predicts."""

    shift: float = 0.0
    error: float = 0.0

    @classmethod
    def of(cls, rows: Rows, predicted: Means, periods: Periods, proving: Array) -> Outlook:
        """From each period's slope of the observed on the predicted uplift. That series is a level, with or
        without a trend, a random walk and swings of a single period; each mix counts by its likelihood."""
        place, hoped = periods.of_rows(rows), predicted.uplift.clip(min=0)
        hoped = (hoped + 0.2 * abs(predicted.uplift).mean() + 1e-12) * periods.tested[place]
        residual, inverse = (
            rows.outcome - rows.as_sent(predicted.by_arm(OUTCOME)),
            rows.inverse_propensity(1 + predicted.offers),
        )
        residual -= (
            np.bincount(place, rows.weight * residual) / np.bincount(place, rows.weight).clip(min=1e-300)
        )[place]
        scores = (hoped * (predicted.uplift + (inverse[:, 1:] - inverse[:, :1]) * residual[:, None])).sum(
            axis=1
        )
        return cls._of_ratio(rows, scores, (hoped**2).sum(axis=1), periods, proving, _EFFECT_DOUBT)

    @classmethod
    def of_payouts(cls, rows: Rows, predicted: Means, periods: Periods, counting: Array) -> Outlook:
        """The same for redemptions, as a share of those in the periods as each is `counting`. It leans to the
        rows that a budget would choose."""
        expected, observed = (
            rows.as_sent(predicted.by_arm(predicted.redeemed)),
            rows.observed()[predicted.redeemed],
        )
        uplift = rows.as_sent(predicted.by_arm(OUTCOME)) - predicted.unsent(OUTCOME)[:, 0]
        worth = (uplift.clip(min=0) + 0.2 * abs(uplift).mean() + 1e-12) / (
            expected + 0.2 * expected.mean() + 1e-12
        )
        worth *= rows.arm > 0
        counted = rows.weight * counting[periods.of_rows(rows)] * worth
        ratio = max(counted @ observed / (counted @ expected + 1e-300), 1e-3)
        return cls._of_ratio(
            rows, worth * observed, ratio * worth * expected, periods, counting, _PAYOUT_DOUBT
        )

    @classmethod
    def _of_ratio(
        cls, rows: Rows, observed: Array, expected: Array, periods: Periods, counting: Array, doubt: Array
    ) -> Outlook:
        place = periods.of_rows(rows)
        sizes = np.bincount(place, rows.weight * expected, len(periods))
        ratios = np.bincount(place, rows.weight * observed, len(periods)) / sizes.clip(min=1e-300)
        errors, seen = (
            rows.weight * (observed - ratios[place] * expected),
            np.flatnonzero(sizes > 1e-100)[-_RECENT:],
        )
        noise = np.bincount(place, errors**2, len(periods))[seen] / sizes[seen] ** 2 + 1e-12
        share = (counting * periods.people)[seen]
        return (
            cls(*_forecast(ratios[seen], noise, share / share.sum(), doubt))
            if len(seen) > 1 and share.any()
            else cls()
        )

    def allowed_for(self, profit: Range, gross: float) -> Range:
        """A profit, where the model predicts this `gross` profit. A fall is expected, and a rise only hoped
        for."""
        shift, reach = self.shift * abs(gross), 1.96 * self.error * gross
        below, above = (float(np.hypot(end - profit.estimate, reach)) for end in (profit.low, profit.high))
        estimate = profit.estimate + min(shift, 0)
        return Range(estimate, estimate - below, profit.estimate + max(shift, shift / 2) + above)


def _forecast(series: Array, noise: Array, shares: Array, doubt: Array) -> tuple[float, float]:
    """The posterior mean and deviation of the next value, less the true mean of some weighted by `shares`."""
    time = np.arange(len(series) + 1.0)
    centred, contrast, size = time - time.mean(), np.r_[-shares, 1.0], float(np.median(noise))
    kernels = np.array([np.outer(centred, centred) / 16, np.minimum.outer(time, time) / 2, np.eye(len(time))])
    found = []
    for variances in product((0, 1, 10, 100), (0, 0.5, 5, 50), (0, 2, 20)):
        signal = size * (np.tensordot(variances, kernels, 1) + 1e4)
        inverse = np.linalg.inv(signal[:-1, :-1] + np.diag(noise))
        link = contrast @ signal[:, :-1]
        fit = (np.linalg.slogdet(inverse)[1] - series @ inverse @ series) / 2 - doubt @ np.sign(variances)
        found.append((fit, link @ inverse @ series, contrast @ signal @ contrast - link @ inverse @ link))
    fits, means, spreads = np.transpose(found)
    weights = softmax(fits)
    mean = float(weights @ means)
    return mean, float(np.sqrt(max(weights @ (spreads + means**2) - mean**2, 0)))
