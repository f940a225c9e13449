"""The sparse regression and boosted trees, combined for each function by held-out evidence.

    P(engage | sent)        = take
    P(buy | not engaged)    = base, over the controls and those who ignored the offer together
    P(buy | sent, engaged)  = base + (1 - base) * won
    P(buy | sent, ignored) - P(buy | not sent) = gap

`won` adds to the chance, so the offer can win people who would never buy unsent; a gain in the odds cannot.
`gap` is small and hard to see, so it is a few simple forms, each kept as far as the data supports it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from truelift.arrays import Array
from truelift.encoding.features import Features
from truelift.encoding.layout import Layout
from truelift.encoding.rows import Rows
from truelift.five_strata import Chances
from truelift.hashing import uniform
from truelift.means import Means
from truelift.models.engine import priors
from truelift.models.engine.averaging import spike_and_slab, stacking_weights
from truelift.models.engine.groups import Groups
from truelift.models.engine.oblivious import GROUPS, ObliviousTrees, boost
from truelift.models.engine.problem import Head, Problem, loadings
from truelift.models.engine.shapes import BINS
from truelift.models.engine.stages import Scale, Stages, Training, fit_stages
from truelift.models.propensity import arm_shares
from truelift.models.response import Response, by_offer

_TINY = 1e-6


class Functions(NamedTuple):
    """The four functions above, each shaped (rows, offers). `base` has one column."""

    take: Array
    base: Array
    won: Array
    gap: Array

    @classmethod
    def of(cls, means: Means, shares: Array) -> Functions:
        p = Chances.of(means)
        take = p.engagement.clip(_TINY, 1)
        gap = np.where(take < 1 - _TINY, p.p01 / (1 - take).clip(_TINY) - p.mu0, 0)
        base = (p.mu0 + _pooled(gap, take, shares)).clip(_TINY, 1 - _TINY)
        return cls(take, base, (p.p11 / take - base) / (1 - base), gap)

    def means(self, shares: Array) -> Means:
        mu0 = self.base - _pooled(self.gap, self.take, shares)
        ignoring, engaging = (mu0 + self.gap).clip(0, 1), (self.base + (1 - self.base) * self.won).clip(0, 1)
        take = self.take
        return Chances(mu0.clip(0, 1), (1 - take) * ignoring, take * (1 - engaging), take * engaging).means()

    def gap_forms(self, level: float) -> Array:
        """One for each row of `priors.GAP_FORMS`, shaped (forms, rows, offers). `level` is a typical base."""
        slope, room = self.base * (1 - self.base), 1 - self.base
        return np.array(
            np.broadcast_arrays(-self.take * slope, slope, level * room, self.won * room, self.gap)
        )


def _pooled(by_offer: Array, take: Array, shares: Array) -> Array:
    """The mean of a value that is zero for controls, among rows like these that do not engage."""
    ignoring = shares[1:] * (1 - take)
    return (ignoring * by_offer).sum(axis=-1, keepdims=True) / (
        shares[0] + ignoring.sum(axis=1, keepdims=True)
    )


def _irregular_gap(regression: Functions, regular: Array) -> Array:
    """The regression's gap beyond selection and a shift in the odds, whose coefficients are `regular`."""
    return regression.gap - np.tensordot(regular, regression.gap_forms(0)[:2], 1)


def _regular(regression: Functions) -> Array:
    forms = regression.gap_forms(0)[:2].reshape(2, -1)
    return np.linalg.lstsq(forms.T, regression.gap.ravel())[0]


@dataclass(frozen=True)
class Ensemble:
    """`weights` has the share of each member in `take`, `base` and `won`, and the coefficients of the `gap`.

    `scale` bins the blended base and take-up, which `won` may follow.
    """

    regression: Response
    groups: Groups
    take_trees: ObliviousTrees | None
    base_trees: ObliviousTrees
    won_trees: ObliviousTrees
    won_regression: Stages
    scale: Scale
    weights: dict[str, Array]
    regular_gap: Array
    shares: Array
    level: float

    def predict(self, x: Features) -> Means:
        offers, weights = self.regression.offers, self.weights
        regression, inputs = Functions.of(self.regression.predict(x), self.shares), self.groups(x.bins)

        take = regression.take
        if self.take_trees:
            take = _mixed(weights["take"], take, expit(_links(self.take_trees, inputs, offers)))
        base = _mixed(weights["base"], regression.base, expit(_links(self.base_trees, inputs, 0)))
        x = self.scale.extend(x, _followed(base, take))
        added = expit(self.won_regression(x)[0] @ loadings(_winning(np.arange(1, offers + 1), offers)))
        by_trees = expit(_links(self.won_trees, _with_followed(inputs, x), offers))
        won = _mixed(weights["won"], regression.won, added, by_trees)
        blend = Functions(take, base, won, _irregular_gap(regression, self.regular_gap))
        return blend._replace(gap=np.tensordot(weights["gap"], blend.gap_forms(self.level), 1)).means(
            self.shares
        )


def _mixed(weights: Array, *members: Array) -> Array:
    return np.tensordot(weights, np.array(members), 1)


def _followed(base: Array, take: Array) -> Array:
    return logit(np.column_stack([base, take.mean(axis=1)]).clip(_TINY, 1 - _TINY))


def _with_followed(inputs: Array, extended: Features) -> Array:
    return np.vstack([inputs, extended.bins.T[-2:] // (BINS // GROUPS)])


def _with_arm(inputs: Array, arm: Array, offers: int) -> Array:
    """With a flag for each of several offers, or else one constant input, so that there is always one."""
    return np.vstack([inputs, *(by_offer(arm, offers).values() or [np.zeros(len(arm), np.uint8)])])


def _links(trees: ObliviousTrees, inputs: Array, offers: int) -> Array:
    """A column for each offer, or just one where the offer plays no part."""
    arms = (np.full(inputs.shape[1], offer + 1) for offer in range(offers or 1))
    return np.column_stack([trees(_with_arm(inputs, arm, offers)) for arm in arms])


def _winning(arm: Array, offers: int) -> list[Head]:
    offer_heads = [Head(f"won {offer}", rows) for offer, rows in by_offer(arm, offers).items()]
    return [Head("won", arm > 0, rank=priors.ID_RANK), *offer_heads]


def learn_ensemble(rows: Rows, layout: Layout, rng: np.random.Generator) -> Ensemble | Response:
    """Every weight comes from inner folds of these rows. Too few to weigh by, and it is the regression."""
    regression = Response.learn(rows, layout, rng, priors.EFFORTS["normal"])
    unit = rows.key if layout.roles.user and not layout.roles.cluster else rows.cluster
    inner = (uniform(unit, layout.seed, "inner") * priors.INNER_FOLDS).astype(int)
    folds = [inner == fold for fold in range(priors.INNER_FOLDS)]
    kinds = [
        engaged & bought
        for engaged in (rows.engaged, ~rows.engaged)
        for bought in (rows.bought, ~rows.bought)
    ]
    if min(np.count_nonzero(kind & fold) for kind in kinds for fold in folds) < priors.LEAST_STACKING_ROWS:
        return regression
    return _Stacking(rows, layout, folds, rng).ensemble(regression)


@dataclass(frozen=True)
class _Stacking:
    """The rows to learn from, and the members of each inner fold."""

    rows: Rows
    layout: Layout
    folds: Sequence[Array]
    rng: np.random.Generator

    def ensemble(self, regression: Response) -> Ensemble:
        rows, offers, shares = self.rows, regression.offers, arm_shares(self.rows, self.layout)
        taking, buying = self._problem(rows.arm > 0, rows.engaged), self._problem(~rows.engaged, rows.bought)
        responses = [buying, self._problem(rows.engaged, rows.bought), *([taking] if regression.take else [])]
        groups, inputs = Groups.learn(self.layout.encoder, rows.x.bins, responses)
        held_out, weights, take_trees = self._held_out_regression(shares), {}, None

        take = held_out.take
        if regression.take:
            take_trees, by_trees = self._boosted(inputs, taking, offers)
            weights["take"] = self._weights(taking, priors.STACKING_PRIOR, take, by_trees)
            take = _mixed(weights["take"], take, by_trees)
        base_trees, by_trees = self._boosted(inputs, buying, 0)
        weights["base"] = self._weights(buying, priors.STACKING_PRIOR, held_out.base, by_trees)
        base = _mixed(weights["base"], held_out.base, by_trees)

        scale, data = Training.of(self.layout.encoder, rows.x).extend(_followed(base, take))
        winning = Problem.of(_winning(rows.arm * rows.engaged, offers), rows.bought, rows.weight, base[:, 0])
        won_trees, by_trees = self._boosted(_with_followed(inputs, data.x), winning, offers)
        won_regression, added = self._added(data, winning)
        members = held_out.won, added, by_trees
        chances = (base + (1 - base) * won for won in members)
        weights["won"] = self._weights(winning, priors.WON_STACKING_PRIOR, *chances)

        level = float(np.average(base[:, 0], weights=rows.weight))
        blend = Functions(take, base, _mixed(weights["won"], *members), held_out.gap)
        weights["gap"] = (
            self._gap(blend, shares, level) if regression.take else np.zeros(len(priors.GAP_FORMS))
        )
        regular = _regular(Functions.of(regression.predict(rows.x[:20_000]), shares))
        return Ensemble(
            regression,
            groups,
            take_trees,
            base_trees,
            won_trees,
            won_regression,
            scale,
            weights,
            regular,
            shares,
            level,
        )

    def _problem(self, among: Array, target: Array) -> Problem:
        return Problem.of([Head("chance", among)], target, self.rows.weight)

    def _cross_predicted(self, fit_without: Callable[[Array], Array]) -> Array:
        """`fit_without` gives its predictions for the rows of one inner fold."""
        places = np.concatenate([np.flatnonzero(fold) for fold in self.folds])
        return np.concatenate([fit_without(fold) for fold in self.folds])[places.argsort()]

    def _held_out_regression(self, shares: Array) -> Functions:
        """Its `gap` is the irregular part alone."""

        def fit_without(fold: Array) -> Array:
            means = Response.learn(self.rows[~fold], self.layout, self.rng).predict(self.rows.x[fold])
            found = Functions.of(means, shares)
            return np.stack(
                np.broadcast_arrays(*found._replace(gap=_irregular_gap(found, _regular(found)))), 1
            )

        take, base, won, gap = self._cross_predicted(fit_without).transpose(1, 0, 2)
        return Functions(take, base[:, :1], won, gap)

    def _boosted(self, inputs: Array, problem: Problem, offers: int) -> tuple[ObliviousTrees, Array]:
        """The trees, and their chances under each offer. Where a row taught them, its own is held out."""
        among, arm = np.flatnonzero(problem.loading[0]), self.rows.arm
        training = _with_arm(inputs[:, among], arm[among], offers)
        trees, held_out = boost(training, problem[among], [fold[among] for fold in self.folds], self.rng)
        links = _links(trees, inputs, offers)
        links[among, arm[among] - 1 if offers else 0] = held_out
        return trees, expit(links)

    def _added(self, data: Training, problem: Problem) -> tuple[Stages, Array]:
        """A regression for `won`, and its held-out chances under each offer."""
        offers = len(self.layout.arms.offers)
        by_offer = loadings(_winning(np.arange(1, offers + 1), offers))

        def fitted(among: Array) -> Stages:
            some = replace(data, x=data.x[among])
            return fit_stages(some, problem[among], priors.EFFORTS["fast"], self.rng).stages

        engaged = self.rows.engaged
        links = self._cross_predicted(lambda fold: fitted(engaged & ~fold)(data.x[fold])[0] @ by_offer)
        return fitted(engaged), expit(links)

    def _weights(self, problem: Problem, prior: Sequence[float], *members: Array) -> Array:
        among = np.flatnonzero(problem.loading[0])
        offer = self.rows.arm[among] - 1 if members[0].shape[1] > 1 else 0
        chances = np.array([member[among, offer] for member in members])
        return stacking_weights(chances, problem.target[among], problem.weight[among], prior)

    def _gap(self, blend: Functions, shares: Array, level: float) -> Array:
        """Robinson's residual-on-residual regression, among the rows that did not engage."""
        among = np.flatnonzero(~self.rows.engaged)
        blend, rows = Functions(*(function[among] for function in blend)), self.rows[among]
        forms, base = blend.gap_forms(level), blend.base[:, 0]
        in_arm = forms[:, np.arange(len(rows)), rows.arm - 1] * (rows.arm > 0)
        regressors, residual = in_arm - _pooled(forms, blend.take, shares)[..., 0], rows.bought - base
        precision = rows.weight / (base * (1 - base) + 0.1 * level * (1 - level))
        # Sampled and weighted rows are noisier than their weights say.
        precision *= min(1.0, precision**2 @ (base * (1 - base) / rows.weight) / (precision**2 @ residual**2))
        return spike_and_slab(regressors, residual, precision, priors.GAP_FORMS.values())
