"""The default model once fitted: for each of the four `functions`, a weighted mean of several models."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from truelift.arrays import Array, compiled
from truelift.encoding.features import Features
from truelift.means import Means
from truelift.models.engine.groups import Groups
from truelift.models.engine.oblivious import GROUPS, ObliviousTrees
from truelift.models.engine.priors import ID_RANK
from truelift.models.engine.problem import Head, loadings
from truelift.models.engine.shapes import BINS
from truelift.models.engine.stages import Scale, Stages
from truelift.models.folds import Predictor
from truelift.models.functions import Functions
from truelift.models.response import Response, by_offer


@dataclass(frozen=True)
class Ensemble:
    """The sparse regression and boosted trees.

    Attributes:
        scale: Bins what `won` follows.
        weights: Each member's share of `take`, `base` and `won`, the regression first; and the coefficients
            of the `gap`, and of the regression's `irregular` gap.
        shares: Of the arms in the log, the control first.
    """

    regression: Response
    groups: Groups
    take_trees: ObliviousTrees | None
    base_trees: ObliviousTrees
    won_trees: ObliviousTrees
    won_regression: Stages
    scale: Scale
    weights: dict[str, Array]
    shares: Array

    @cached_property
    def _won_loadings(self) -> Array:
        return won_loadings(self.regression.offers)

    def predict(self, x: Features) -> Means:
        offers, weights, inputs = self.regression.offers, self.weights, self.groups(x.bins)
        take, base, won, _ = regression = Functions.of(self.regression.predict(x), self.shares)
        gap = regression.gap_from(weights["irregular"])

        if self.take_trees:
            take = mixed(weights["take"], take, tree_links(self.take_trees, inputs, offers))
        base = mixed(weights["base"], base, self.base_trees(inputs))
        x = self.scale.extend(x, Functions(take, base, won, gap).followed())
        added = np.dot(self._won_loadings, self.won_regression(x)[0].T)
        won = mixed(weights["won"], won, added, tree_links(self.won_trees, with_followed(inputs, x), offers))
        gap = Functions(take, base, won, gap).gap_from(weights["gap"])
        return Functions(take, base, won, gap).means(self.shares)


@dataclass(frozen=True)
class Average:
    """The mean of several fits to the same rows."""

    members: list[Predictor]

    def predict(self, x: Features) -> Means:
        fits = [member.predict(x) for member in self.members]
        return Means(fits[0].quantities, np.mean([fit.values for fit in fits], axis=0))


@compiled
def _mixed(weights: Array, chance: Array, links: tuple[Array, ...]) -> Array:
    total = np.empty(chance.shape)
    for offer in range(len(chance)):
        for row in range(chance.shape[1]):
            total[offer, row] = weights[0] * chance[offer, row]
            for member in range(len(links)):
                total[offer, row] += weights[1 + member] / (1 + math.exp(-links[member][offer, row]))
    return total


def mixed(weights: Array, chance: Array, *links: Array) -> Array:
    """The weighted mean of one member's chances, and of those of others given as log-odds."""
    return _mixed(weights, chance, links)


def with_followed(inputs: Array, extended: Features) -> Array:
    return np.concatenate([inputs, extended.bins.T[-2:] // (BINS // GROUPS)])


def with_offer(inputs: Array, arm: Array, offers: int) -> Array:
    """With a flag for each of several offers."""
    return np.vstack([inputs, *by_offer(arm, offers).values()])


def tree_links(trees: ObliviousTrees, inputs: Array, offers: int) -> Array:
    """Shaped (offers, rows)."""
    if offers == 1:
        return trees(inputs)
    arms = (np.full(inputs.shape[1], offer + 1) for offer in range(offers))
    return np.concatenate([trees(with_offer(inputs, arm, offers)) for arm in arms])


def winning(arm: Array, offers: int) -> list[Head]:
    offer_heads = [Head(f"won {offer}", rows) for offer, rows in by_offer(arm, offers).items()]
    return [Head("won", arm > 0, rank=ID_RANK), *offer_heads]


def won_loadings(offers: int) -> Array:
    """Shaped (offers, heads)."""
    return loadings(winning(np.arange(1, offers + 1), offers)).T.astype(float, order="C")
