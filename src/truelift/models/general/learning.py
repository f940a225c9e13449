"""Learning a `Surface`. As in the yes-or-no blend, every weight comes from inner folds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from truelift.arrays import Array
from truelift.encoding.layout import Layout
from truelift.encoding.rows import Rows
from truelift.models.engine import priors
from truelift.models.engine.averaging import least_squares_weights
from truelift.models.engine.groups import Groups
from truelift.models.engine.oblivious import boost
from truelift.models.engine.problem import Head, Problem
from truelift.models.engine.stages import Stages, Training, fit_stages
from truelift.models.ensemble import with_followed
from truelift.models.folds import cross_predicted, inner_folds
from truelift.models.general.design import Design
from truelift.models.general.surface import Contrast, Given, Link, Pilot, Surface, inverse

_LEAST_EVENTS, _LEAST_FOLD_ROWS = 5, 60
_FAST = priors.EFFORTS["fast"]


class Recipe(NamedTuple):
    """The regression's `search`, and whether to grow `trees` for the level and to `blend` the contrast."""

    search: priors.Effort = _FAST
    trees: bool = False
    blend: bool = False


@dataclass(frozen=True)
class Target:
    """A target on the engine's scale: the real one is `centre + size * values`.

    `variance` is each row's, given its features. `level` is a first guess at its mean.
    """

    link: Link
    values: Array
    centre: float
    size: float
    level: Array
    variance: Array

    @classmethod
    def of(cls, target: Array, weight: Array) -> Target:
        """A chance, a positive amount in multiples of its mean, or a signed one in standard deviations."""
        mean, ones = float(np.average(target, weights=weight)), np.ones(len(target))
        if target.dtype == bool:
            return cls("logit", target, 0.0, 1.0, mean * ones, mean * (1 - mean) * ones)
        spread = float(np.sqrt(np.average((target - mean) ** 2, weights=weight)))
        if target.min() >= 0 and spread > 0.1 * mean:
            return cls("log", target / mean, 0.0, mean, ones, ones * (spread / mean) ** 2)
        return cls("identity", (target - mean) / spread, mean, spread, 0 * ones, ones)

    @property
    def highest(self) -> float:
        """The mean of the largest values. A feature's top bin holds about as many."""
        return float(np.sort(self.values)[-(len(self.values) // 200 + 1) :].mean())

    def about(self, level: Array) -> Target:
        """With the variance at each `level`, and outliers drawn in. The mean stays as it was."""
        if self.link == "logit":
            return replace(self, level=level, variance=level * (1 - level) + 0.1 * self.variance)
        level = level.clip(*np.quantile(level, [0.001, 0.999]))
        residual = self.values - level
        standard = residual / np.sqrt(_variance_at(level, residual))
        reach = max(priors.LEAST_CLIP, float(np.quantile(abs(standard), 1 - priors.CLIPPED_SHARE)))
        residual = residual * (reach / abs(standard).clip(min=reach))
        values, variance = level + residual, _variance_at(level, residual)
        if self.link == "log":
            size = self.size * self.values.sum() / values.sum()
            return replace(self, values=values, size=size, level=level, variance=variance)
        centre = self.centre + self.size * (self.values - values).mean()
        return replace(self, values=values, centre=centre, level=level, variance=variance)

    def problem(self, heads: Sequence[Head], weight: Array) -> Problem:
        """By quasi-likelihood: a row counts by what it says of the link."""
        if self.link == "logit":
            return Problem.of(heads, self.values, weight)
        information = (self.level**2 if self.link == "log" else 1) / self.variance
        values = self.values.astype(np.float32)
        return Problem.of(heads, values, weight * information, additive=self.link == "identity")

    def for_trees(self, weight: Array) -> Problem:
        """A number's row counts as an even yes or no does, which the trees' penalty was chosen for."""
        values = self.values if self.link == "logit" else self.values.astype(np.float32)
        weight = weight if self.link == "logit" else weight / 4
        return Problem.of(
            [Head("level", np.ones(len(weight)))], values, weight, additive=self.link == "identity"
        )


def _variance_at(level: Array, residual: Array) -> Array:
    """The mean squared residual in bands of the level, joined by lines through their logarithms."""
    bands = np.array_split(level.argsort(kind="stable"), np.clip(len(level) // 200, 1, priors.VARIANCE_BANDS))
    overall = (residual**2).mean() + 1e-12
    variances = [np.log(((residual[band] ** 2).sum() + 2 * overall) / (len(band) + 2)) for band in bands]
    if np.ptp(level) < 1e-9:
        return np.full(len(level), overall)
    return np.exp(np.interp(level, [level[band].mean() for band in bands], variances))


@dataclass(frozen=True)
class Learner:
    """The rows to learn from, and how."""

    rows: Rows
    layout: Layout
    recipe: Recipe
    rng: np.random.Generator

    def surface(self, observed: Array, design: Design, given: Given) -> Surface:
        rows, encoder, rng = self.rows, self.layout.encoder, self.rng
        if not len(rows) or np.count_nonzero(observed != np.sort(observed)[len(rows) // 2]) < _LEAST_EVENTS:
            return Surface(design, "identity", float(rows.weight @ observed / (rows.weight.sum() + 1e-300)))
        target, folds = Target.of(observed, rows.weight), inner_folds(rows, self.layout, rng)
        plain, followed, groups, trees, inputs = (
            Training.of(encoder, rows.x),
            given.followed,
            None,
            None,
            None,
        )
        if self.recipe.trees and encoder.binned and min(map(np.count_nonzero, folds)) >= _LEAST_FOLD_ROWS:
            problem = target.for_trees(rows.weight)
            groups, inputs = Groups.learn(encoder, rows.x.bins, [problem])
            trees, level = boost(inputs, problem, folds, rng)
            followed = np.vstack([level, followed])
        scale, data = plain.extend(followed.T) if len(followed) else (None, plain)

        if design.doses or target.link != "logit":
            target, design = self._first_pass(data, target, design, given)
        problem, contrast = target.problem(design.heads(rows, given.k), rows.weight), None
        regression = fit_stages(data, problem, self.recipe.search, rng, last=True).stages

        def heads_without(fold: Array) -> Array:
            fit = fit_stages(replace(data, x=data.x[~fold]), problem[~fold], _FAST, rng, last=True)
            return fit.stages(data.x[fold])[0].T

        if self.recipe.blend and inputs is not None:
            pilot = Pilot.of(
                cross_predicted(heads_without, folds).T, design, target.link, target.highest, given.k
            )
            contrast = self._contrast(plain, inputs, folds, target, design, given, pilot)
        scaling = target.link, target.centre, target.size, target.highest
        return Surface(design, *scaling, groups, trees, scale, regression, contrast)

    def _first_pass(
        self, data: Training, target: Target, design: Design, given: Given
    ) -> tuple[Target, Design]:
        """A quick fit, which shows each row's variance and the curve of the dose."""
        rows = self.rows
        problem = target.problem(design.heads(rows, given.k), rows.weight)
        fit = fit_stages(data, problem, priors.Effort(0, 0.6, np.inf), self.rng)
        link = (fit.heads.T * problem.loading).sum(axis=0)
        target = target.about(inverse(target.link, link, target.highest))
        if self.layout.arms.doses:
            derivatives = target.problem(problem.heads, rows.weight).derivatives(link)
            design = design.refitted(rows, self.layout.arms.doses.knots, fit.heads[:, 1], *derivatives)
        return target, design

    def _contrast(
        self,
        data: Training,
        inputs: Array,
        folds: Sequence[Array],
        target: Target,
        design: Design,
        given: Given,
        pilot: Pilot,
    ) -> Contrast:
        """The R-learner of Nie and Wager (2021), on the residuals of the held-out `pilot`."""
        rows, engaged = self.rows, design.engaged(self.rows)
        expected = np.where(engaged, rows.as_sent(pilot.engaging.T), rows.as_sent(pilot.ignoring.T))
        surprise = engaged * rows.as_sent(design.depth) - given.exposure(design)
        surprise = np.copysign(abs(surprise).clip(min=1e-3), surprise)
        noise = float(np.mean(1 / target.variance) ** -0.5)
        shown = ((target.values - expected) / surprise + pilot.contrast) / noise
        precision = rows.weight * (surprise * noise) ** 2 / target.variance
        # Sampled and weighted rows are noisier than their weights say.
        errors = precision * (shown - pilot.contrast / noise)
        precision *= min(1.0, precision.sum() / (errors @ errors))

        def problem(unit: Array | float, caution: float = 1.0) -> Problem:
            heads, values = [Head("contrast", np.ones(len(rows)), rank=priors.ID_RANK)], shown / unit
            return Problem.of(heads, values.astype(np.float32), precision * unit**2 / caution, additive=True)

        def additive(among: Array) -> Stages:
            fit = fit_stages(replace(data, x=data.x[among]), problem(1.0)[among], _FAST, self.rng)
            return replace(fit.stages, result_scale=None)

        scale, data = data.extend(pilot.followed(given))
        unit, inputs = pilot.unit(target.link), with_followed(inputs, data.x)
        trees, by_trees = boost(inputs, problem(unit, priors.CONTRAST_TREE_CAUTION), folds, self.rng)
        added = cross_predicted(lambda fold: additive(~fold)(data.x[fold])[0][:, 0], folds)
        members = np.array([pilot.contrast / noise, added, by_trees * unit])
        weights = least_squares_weights(members, shown, precision, priors.CONTRAST_PRIOR)
        return Contrast(additive(np.ones(len(rows), bool)), trees, scale, noise, weights)
