"""The incentive paper's plug-in estimators, and the baselines that it compares them with.

A baseline learns what its counterfactual twin learns, and differs in what it ranks by.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import Features
from truelift.encoding.layout import Layout
from truelift.encoding.rows import Rows
from truelift.feedback import InputError
from truelift.five_strata import Chances
from truelift.means import YES_OR_NO, Means
from truelift.models.fold import Fold
from truelift.models.folds import Fitted, Predictor, in_chunks
from truelift.models.foreign import Learner
from truelift.models.learners import regress
from truelift.models.method import Method
from truelift.models.model import Ranking


@dataclass(frozen=True)
class ByArm:
    """`mu0` from the controls, and three chances from the rows of each offer."""

    control: Fitted
    offers: list[Fitted]
    engagement: bool

    def predict(self, x: Features) -> Means:
        p01, p10, p11 = np.array([fit(x) for fit in self.offers]).transpose(2, 1, 0)
        return _valid(self.control(x), p01, p10, p11, self.engagement)


@dataclass(frozen=True)
class FromScores:
    """Per-row scores regressed on the features. Uplift is one of them, so it is smoothed directly."""

    fit: Fitted
    engagement: bool

    def predict(self, x: Features) -> Means:
        values = self.fit(x)
        mu0, (uplift, p10, p11) = values[:, :1].clip(0, 1), np.split(values[:, 1:], 3, axis=1)
        return _valid(mu0, mu0 + uplift - p11.clip(min=0), p10, p11.clip(min=0), self.engagement)


def _valid(mu0: Array, p01: Array, p10: Array, p11: Array, engagement: bool) -> Means:
    """The purchases of the treated stay as estimated, wherever they have to be put."""
    mu1 = (p01 + p11).clip(0, 1)
    p11 = p11.clip(0, mu1) if engagement else mu1
    return Chances(mu0.clip(0, 1), mu1 - p11, p10.clip(0, 1 - mu1) if engagement else 1 - mu1, p11).means()


@dataclass(frozen=True)
class CFOR(Method):
    """Counterfactual outcome regression: a regression for each joint outcome, in its own arm.

    Attributes:
        learner: `"lightgbm"`, `NCF()`, or a scikit-learn learner. By default NCF where there are
            user or item ids, and otherwise LightGBM.

    Examples:
        >>> tl.fit(campaign, tl.CFOR()).method
        'cf-or'
    """

    learner: Learner = None

    name: ClassVar[str] = "cf-or"

    def __post_init__(self) -> None:
        if self.learner not in (None, "lightgbm") and not hasattr(self.learner, "get_params"):
            raise InputError(
                f"The learner must be 'lightgbm', NCF() or a scikit-learn learner; got {self.learner!r}."
            )

    def learn(self, rows: Rows, layout: Layout, rng: np.random.Generator) -> Predictor:
        def fit(arm: int) -> Fitted:
            in_arm = rows[rows.arm == arm]
            c, y = in_arm.engaged, in_arm.bought
            events = np.column_stack([~c & y, c & ~y, c & y] if arm else [y])
            return regress(self.learner, layout.encoder, in_arm.x, events, in_arm.weight, rng)

        return ByArm(
            fit(0), [fit(a + 1) for a in range(len(layout.arms.offers))], bool(layout.roles.engagement)
        )


@dataclass(frozen=True)
class CFIPS(CFOR):
    """Counterfactual inverse propensity scoring, regressed on the features so that it scores new rows.

    Attributes:
        floor: No propensity counts as less than this part of its arm's share.

    Examples:
        >>> tl.fit(campaign, tl.CFIPS(floor=0.2)).method
        'cf-ips'
    """

    floor: float = 0.1

    name: ClassVar[str] = "cf-ips"
    needs_propensity: ClassVar[bool] = True

    def imputed(self, rows: Rows, layout: Layout, rng: np.random.Generator) -> Means:
        return Means(YES_OR_NO, np.zeros((len(rows), 1 + len(layout.arms.offers), len(YES_OR_NO))))

    def learn(self, rows: Rows, layout: Layout, rng: np.random.Generator) -> Predictor:
        chances = np.asarray(rows.propensity)
        rows = replace(rows, propensity=chances.clip(min=self.floor * chances.mean(axis=0)))
        scores = Chances.of(rows.doubly_robust(self.imputed(rows, layout, rng)))
        targets = np.hstack([scores.mu0, scores.uplift, scores.p10, scores.p11])
        return FromScores(
            regress(self.learner, layout.encoder, rows.x, targets, rows.weight, rng),
            bool(layout.roles.engagement),
        )


@dataclass(frozen=True)
class CFDR(CFIPS):
    """Counterfactual doubly robust estimation: CF-IPS on the residuals of a cross-fitted CF-OR.

    Examples:
        >>> tl.fit(campaign, tl.CFDR()).method
        'cf-dr'
    """

    name: ClassVar[str] = "cf-dr"

    def imputed(self, rows: Rows, layout: Layout, rng: np.random.Generator) -> Means:
        means, half = super().imputed(rows, layout, rng), np.empty(len(rows), bool)
        half[np.lexsort((rng.random(len(rows)), rows.arm))] = np.arange(len(rows)) % 2
        for inside in (half, ~half):
            other = CFOR(self.learner).learn(rows[~inside], layout, rng)
            means.values[inside] = in_chunks(Fold(other), rows.x[inside])
        return means


class Naive(CFOR):
    """Ranks by the chance of buying if sent.

    Examples:
        >>> tl.fit(campaign, tl.Naive()).method
        'naive'
    """

    name = "naive"
    ranking: ClassVar[Ranking] = "purchase"


class OR(CFOR):
    """Outcome regression, ranking by uplift alone.

    Examples:
        >>> tl.fit(campaign, tl.OR()).method
        'or'
    """

    name = "or"
    ranking: ClassVar[Ranking] = "uplift"


class IPS(CFIPS):
    """Inverse propensity scoring, ranking by uplift alone.

    Examples:
        >>> tl.fit(campaign, tl.IPS()).method
        'ips'
    """

    name = "ips"
    ranking: ClassVar[Ranking] = "uplift"


class DR(CFDR):
    """Doubly robust estimation, ranking by uplift alone.

    Examples:
        >>> tl.fit(campaign, tl.DR()).method
        'dr'
    """

    name = "dr"
    ranking: ClassVar[Ranking] = "uplift"
