"""Surfaces put together as the means of a campaign."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from scipy.special import logit

from truelift.arrays import Array
from truelift.encoding.features import Features
from truelift.encoding.layout import Layout
from truelift.encoding.rows import Rows
from truelift.means import ENGAGED, ENGAGED_OUTCOME, ENGAGED_PURCHASE, OUTCOME, PURCHASE, Means
from truelift.models.engine import priors
from truelift.models.folds import Predictor, predicted
from truelift.models.general.design import Design
from truelift.models.general.learning import Learner, Recipe
from truelift.models.general.surface import Given, Surface
from truelift.models.propensity import arm_shares
from truelift.models.response import Response

LearnChances: TypeAlias = Callable[[Rows], Predictor]
_TINY = 1e-6


def _by_engagement(k: Array, ignoring: Array, engaging: Array) -> dict[str, Array]:
    """The outcome's quantities, from means shaped (arms, rows)."""
    used = k * engaging
    return {ENGAGED: k.T, OUTCOME: ((1 - k) * ignoring + used).T, ENGAGED_OUTCOME: used.T}


@dataclass(frozen=True)
class Purchases:
    """The chances of engaging and of buying. `shares` are those of the arms in the log."""

    take: Surface | None
    buy: Surface
    shares: Array

    @classmethod
    def learn(cls, learner: Learner, buying: Recipe) -> Purchases:
        rows, layout = learner.rows, learner.layout
        shares, take = arm_shares(rows, layout), None
        if layout.roles.engagement:
            some = rows if layout.controls_engage else rows[rows.arm > 0]
            taking = replace(learner, rows=some, recipe=learner.recipe._replace(blend=False))
            design = Design.of(layout, optional=False, controls=layout.controls_engage)
            take = taking.surface(some.engaged, design, Given.of(shares, len(some)))
        given, design = _given_take(take, shares, rows.x), Design.of(layout, optional=bool(take))
        return cls(take, replace(learner, recipe=buying).surface(rows.bought, design, given), shares)

    def predict(self, x: Features) -> Means:
        given = _given_take(self.take, self.shares, x)
        return Means.stack(_by_engagement(given.k, *self.buy(x, given)))


def _given_take(take: Surface | None, shares: Array, x: Features) -> Given:
    if not take:
        return Given.of(shares, len(x))
    k = take.by_arm(x, Given.of(shares, len(x)))
    k[0] *= take.design.controls
    return Given.of(shares, len(x), k)._replace(followed=_log_odds(k[1:].mean(axis=0))[None])


def _log_odds(chance: Array) -> Array:
    return logit(chance.clip(_TINY, 1 - _TINY))


@dataclass(frozen=True)
class Amounts:
    """A numeric outcome. As a `hurdle`, it is the chance of a purchase times its `size`. Otherwise `size` is
    the whole mean, and the `purchases` only say who is paid.

    `factor` has the outcome's sign, and takes off any refunds in each arm.
    """

    purchases: Predictor
    size: Surface
    hurdle: bool
    factor: Array
    shares: Array

    @classmethod
    def learn(cls, learner: Learner, learn_chances: LearnChances | None) -> Amounts:
        """`learn_chances` is the better model of a purchase, where it applies."""
        rows, layout, sign = learner.rows, learner.layout, -1 if learner.layout.roles.goal == "min" else 1
        amount, shares, factor = (
            sign * rows.outcome,
            arm_shares(rows, layout),
            np.ones(len(layout.arms.offers) + 1),
        )
        sales, refunds = rows.weight * amount.clip(min=0), -rows.weight * amount.clip(max=0)
        few = np.count_nonzero(refunds) < priors.SIGNED_SHARE * np.count_nonzero(sales)
        if refunds_alone := few and refunds.sum() < priors.SIGNED_SHARE * sales.sum():
            amount, factor = amount.clip(min=0), 1 - _refunded(rows, sales, refunds, len(factor))
        hurdle = bool(refunds_alone and np.average(rows.bought, weights=rows.weight) < priors.HURDLE_BUYERS)

        if hurdle and learn_chances:
            purchases = learn_chances(rows)
        else:
            purchases = Purchases.learn(learner, learner.recipe if hurdle else Recipe())
        sized = rows[rows.bought] if hurdle else rows
        chances = predicted(purchases, sized.x)
        design, given = (
            Design.of(layout, optional=bool(layout.roles.engagement)),
            _given_chances(chances, shares, hurdle),
        )
        size = replace(learner, rows=sized).surface(amount[rows.bought] if hurdle else amount, design, given)
        return cls(purchases, size, hurdle, sign * factor, shares)

    def predict(self, x: Features) -> Means:
        chances = self.purchases.predict(x)
        given = _given_chances(chances, self.shares, self.hurdle)
        ignoring, engaging = (self.factor[:, None] * size for size in self.size(x, given))
        if self.hurdle:
            return chances.with_sizes(ignoring.T, engaging.T)
        purchases = {PURCHASE: chances.by_arm(OUTCOME), ENGAGED_PURCHASE: chances.by_arm(ENGAGED_OUTCOME)}
        return Means.stack(_by_engagement(given.k, ignoring, engaging) | purchases)


def _refunded(rows: Rows, sales: Array, refunds: Array, arms: int) -> Array:
    """Each arm's refunds as a share of its sales, drawn toward the overall share by 30 refunds."""
    overall, counts = refunds.sum() / sales.sum(), np.bincount(rows.arm, refunds > 0, arms)
    by_arm = np.bincount(rows.arm, refunds, arms) / np.bincount(rows.arm, sales, arms).clip(min=1e-300)
    return overall + (by_arm.clip(max=1) - overall) * counts / (counts + 30)


def _given_chances(chances: Means, shares: Array, hurdle: bool) -> Given:
    """Among buyers, the size may follow the chance of buying unsent, and the part that an offer wins."""
    k, buying = chances.by_arm(ENGAGED).T, chances.by_arm(OUTCOME).T + _TINY
    given, taking = Given.of(shares, len(chances), k), _log_odds(k[1:].mean(axis=0))
    if not hurdle:
        return given._replace(followed=taking[None])
    among, used = shares[:, None] * buying, chances.by_arm(ENGAGED_OUTCOME).T
    won = (buying[1:] - buying[0]).mean(axis=0) / (used[1:].mean(axis=0) + _TINY)
    return Given(
        used / buying, among / among.sum(axis=0), np.array([_log_odds(buying[0]), taking, won.clip(-1, 1)])
    )


@dataclass(frozen=True)
class Rising:
    """A response to the dose that never falls: each row's is replaced by the nearest that does not."""

    predictor: Predictor

    @classmethod
    def unless_refuted(cls, predictor: Predictor, rows: Rows) -> Predictor:
        """Deeper offers may truly do less: on the whole, as with revenue after the discount, or for some."""
        rising, rows = cls(predictor), rows[:50_000]
        free, held = (model.predict(rows.x).by_arm(OUTCOME) for model in (predictor, rising))
        residual = rows.weight * (rows.outcome - rows.as_sent(held))

        def z_score(falling: Array) -> float:
            scores = rows.as_sent(falling) * residual
            return float(scores.sum() / np.sqrt(scores @ scores + 1e-300))

        average = free.mean(axis=0)
        on_the_whole, for_some = np.r_[0, average[1:] - _rising(average[None, 1:])[0]], free - held
        falls = (
            z_score(on_the_whole) > priors.FALLING_EVIDENCE
            or z_score(for_some) > priors.FALLING_EVIDENCE_BY_ROW
        )
        return predictor if falls else rising

    def predict(self, x: Features) -> Means:
        means = self.predictor.predict(x)
        outcome, used = means.sent(OUTCOME), means.sent(ENGAGED_OUTCOME)
        rising = _rising(outcome)
        used *= np.divide(rising, outcome, out=np.ones_like(rising), where=outcome * rising > 0)
        if not means.numeric:
            used[:] = used.clip(rising - 1 + means.sent(ENGAGED), means.sent(ENGAGED))
        outcome[:] = rising
        return means


def _rising(by_dose: Array) -> Array:
    """Halfway between the highest at any smaller dose and the lowest at any greater."""
    lowest_above = np.minimum.accumulate(by_dose[:, ::-1], axis=1)[:, ::-1]
    return (np.maximum.accumulate(by_dose, axis=1) + lowest_above) / 2


def learn_general(
    rows: Rows, layout: Layout, rng: np.random.Generator, recipe: Recipe, learn_chances: LearnChances
) -> Predictor:
    """`learn_chances` learns a yes-or-no outcome in the papers' setting."""
    learner, separate_offers = (
        Learner(rows, layout, recipe, rng),
        not (layout.roles.dose or layout.controls_engage),
    )
    predictor: Predictor
    if layout.roles.numeric:
        predictor = Amounts.learn(learner, learn_chances if separate_offers else None)
    else:
        predictor = learn_chances(rows) if separate_offers else Purchases.learn(learner, recipe)
    return Rising.unless_refuted(predictor, rows) if layout.roles.dose else predictor


def learn_quickly(rows: Rows, layout: Layout, rng: np.random.Generator) -> Predictor:
    """By sparse regressions alone."""
    return learn_general(rows, layout, rng, Recipe(), lambda rows: Response.learn(rows, layout, rng))
