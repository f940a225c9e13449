"""Learning an `Ensemble`. Every weight comes from inner folds, so the log's own folds stay out of sample."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from truelift.arrays import Array
from truelift.encoding.layout import Layout
from truelift.encoding.rows import Rows
from truelift.models.engine import priors
from truelift.models.engine.averaging import spike_and_slab, stacking_weights
from truelift.models.engine.groups import Groups
from truelift.models.engine.oblivious import ObliviousTrees, boost
from truelift.models.engine.problem import Head, Problem
from truelift.models.engine.stages import Stages, Training, fit_stages
from truelift.models.ensemble import (
    Ensemble,
    mixed,
    tree_links,
    winning,
    with_followed,
    with_offer,
    won_loadings,
)
from truelift.models.folds import cross_predicted, inner_folds
from truelift.models.functions import Functions
from truelift.models.propensity import arm_shares
from truelift.models.response import Response


def learn_ensemble(
    rows: Rows, layout: Layout, rng: np.random.Generator, search: priors.Effort
) -> Ensemble | Response:
    """With too few rows to weigh the members by, it is the regression alone."""
    regression = Response.learn(rows, layout, rng, search)
    folds = inner_folds(rows, layout, rng)
    kinds = [
        engaged & bought
        for engaged in (rows.engaged, ~rows.engaged)
        for bought in (rows.bought, ~rows.bought)
    ]
    fewest = min(np.count_nonzero(kind & fold) for kind in kinds for fold in folds)
    if fewest < priors.LEAST_STACKING_ROWS or not layout.encoder.binned:
        return regression
    return _Stacking(rows, layout, folds, arm_shares(rows, layout), rng).ensemble(regression)


@dataclass(frozen=True)
class _Stacking:
    """The rows to learn from, the members of each inner fold, and the arms' shares."""

    rows: Rows
    layout: Layout
    folds: Sequence[Array]
    shares: Array
    rng: np.random.Generator

    def ensemble(self, regression: Response) -> Ensemble:
        rows, offers = self.rows, regression.offers
        taking, buying = self._problem(rows.arm > 0, rows.engaged), self._problem(~rows.engaged, rows.bought)
        responses = [buying, taking] if regression.take else [buying]  # Too few rows teach `won`.
        groups, inputs = Groups.learn(self.layout.encoder, rows.x.bins, responses)
        blend, weights, take_trees = self._held_out_regression(), {}, None

        if regression.take:
            take_trees, by_trees = self._boosted(inputs, taking, offers)
            weights["take"] = self._weights(taking, priors.STACKING_PRIOR, blend.take, expit(by_trees))
            blend = blend._replace(take=mixed(weights["take"], blend.take, by_trees))
        base_trees, by_trees = self._boosted(inputs, buying, 1)
        weights["base"] = self._weights(buying, priors.STACKING_PRIOR, blend.base, expit(by_trees))
        blend = blend._replace(base=(base := mixed(weights["base"], blend.base, by_trees)))

        scale, data = Training.of(self.layout.encoder, rows.x).extend(blend.followed())
        won = Problem.of(winning(rows.arm * rows.engaged, offers), rows.bought, rows.weight, floor=base[0])
        won_trees, by_trees = self._boosted(with_followed(inputs, data.x), won, offers)
        won_regression, added = self._added(data, won)
        chances = (base + (1 - base) * member for member in (blend.won, expit(added), expit(by_trees)))
        weights["won"] = self._weights(won, priors.WON_STACKING_PRIOR, *chances)
        blend = blend._replace(won=mixed(weights["won"], blend.won, added, by_trees))

        weights["gap"] = self._gap(blend) if regression.take else np.zeros(len(priors.GAP_FORMS))
        weights["irregular"] = Functions.of(regression.predict(rows.x[:20_000]), self.shares).irregular()
        return Ensemble(
            regression, groups, take_trees, base_trees, won_trees, won_regression, scale, weights, self.shares
        )

    def _problem(self, among: Array, target: Array) -> Problem:
        return Problem.of([Head("chance", among)], target, self.rows.weight)

    def _held_out_regression(self) -> Functions:
        """Its `gap` is the irregular part alone."""

        def fit_without(fold: Array) -> Array:
            means = Response.learn(self.rows[~fold], self.layout, self.rng).predict(self.rows.x[fold])
            found = Functions.of(means, self.shares)
            return np.array(np.broadcast_arrays(*found._replace(gap=found.gap_from(found.irregular()))))

        take, base, won, gap = cross_predicted(fit_without, self.folds)
        return Functions(take, base[:1], won, gap)

    def _boosted(self, inputs: Array, problem: Problem, offers: int) -> tuple[ObliviousTrees, Array]:
        """The trees, and their log-odds under each offer. Where a row taught them, its own is held out."""
        among, arm = np.flatnonzero(problem.loading[0]), self.rows.arm
        training = with_offer(inputs.take(among, axis=1), arm[among], offers)
        trees, held_out = boost(training, problem[among], [fold[among] for fold in self.folds], self.rng)
        links = tree_links(trees, inputs, offers)
        links[arm[among] - 1 if offers > 1 else 0, among] = held_out
        return trees, links

    def _added(self, data: Training, problem: Problem) -> tuple[Stages, Array]:
        """A regression for `won`, and its held-out log-odds under each offer."""
        engaged, by_offer = self.rows.engaged, won_loadings(len(self.layout.arms.offers))

        def fitted(among: Array) -> Stages:
            some = replace(data, x=data.x[among])
            return fit_stages(some, problem[among], priors.EFFORTS["fast"], self.rng).stages

        links = cross_predicted(
            lambda fold: by_offer @ fitted(engaged & ~fold)(data.x[fold])[0].T, self.folds
        )
        return replace(fitted(engaged), result_scale=None), links

    def _weights(self, problem: Problem, prior: Sequence[float], *members: Array) -> Array:
        among = np.flatnonzero(problem.loading[0])
        offer = self.rows.arm[among] - 1 if len(members[0]) > 1 else 0
        chances = np.array([member[offer, among] for member in members])
        return stacking_weights(chances, problem.target[among], problem.weight[among], prior)

    def _gap(self, blend: Functions) -> Array:
        """Robinson's residual-on-residual regression, among the rows that did not engage."""
        level = float(np.average(blend.base[0], weights=self.rows.weight))
        among = np.flatnonzero(~self.rows.engaged)
        blend, arm, weight = blend.at(among), self.rows.arm[among], self.rows.weight[among]
        base, ignoring = blend.base[0], self.shares[1:, None] * (1 - blend.take)
        in_arm = arm == np.arange(1, len(self.shares))[:, None]
        arm_residual = in_arm - ignoring / (self.shares[0] + ignoring.sum(axis=0))
        units = np.array([1, 1, level, 1, 1])  # What adds to the chance is a share of a typical one.
        regressors = units[:, None] * (blend.gap_forms() * arm_residual).sum(axis=1)
        residual, variance = self.rows.bought[among] - base, base * (1 - base)
        precision = weight / (variance + 0.1 * level * (1 - level))
        # Sampled and weighted rows are noisier than their weights say.
        precision *= min(1.0, precision**2 @ (variance / weight) / (precision**2 @ residual**2))
        return units * spike_and_slab(regressors, residual, precision, priors.GAP_FORMS.values())
