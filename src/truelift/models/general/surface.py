"""The mean of any target in each arm, with and without engaging, once fitted.

A sparse regression gives it, on the scale that suits the target, and may follow trees for the target's level.
A `Contrast` then corrects what the offer adds, by models of other kinds.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import expit

from truelift.arrays import Array
from truelift.encoding.features import Features
from truelift.models.engine.groups import Groups
from truelift.models.engine.oblivious import ObliviousTrees
from truelift.models.engine.stages import Scale, Stages
from truelift.models.ensemble import with_followed
from truelift.models.general.design import Design

Link = Literal["logit", "log", "identity"]


def inverse(link: Link, value: Array, highest: float) -> Array:
    """A product of several extreme features must not take a log link beyond the `highest` mean."""
    if link == "log":
        return np.exp(value.clip(-8, np.log(highest)))
    return expit(value) if link == "logit" else value


class Given(NamedTuple):
    """What earlier responses say of some rows, along the last axis.

    Attributes:
        k: The chance of engaging in each arm.
        shares: The chance of being in each arm, for a row that this response learns from.
        followed: Further columns for the regression.
    """

    k: Array
    shares: Array
    followed: Array

    @classmethod
    def of(cls, shares: Array, rows: int, k: Array | None = None) -> Given:
        """With no `k`, all who are sent an offer engage."""
        shape = len(shares), rows
        sent = np.broadcast_to((np.arange(len(shares)) > 0)[:, None], shape).astype(float)
        return cls(sent if k is None else k, np.broadcast_to(shares[:, None], shape), np.empty((0, rows)))

    def at(self, rows: Array) -> Given:
        return Given(*(part[:, rows] for part in self))

    def exposure(self, design: Design) -> Array:
        """How much of the offer a row is expected to use."""
        return design.depth @ (self.shares * self.k)


class Pilot(NamedTuple):
    """The regression's means in each arm, when `ignoring` and `engaging`; what it has an offer of full depth
    add, as `contrast`; and its `base` link."""

    ignoring: Array
    engaging: Array
    contrast: Array
    base: Array

    @classmethod
    def of(cls, heads: Array, design: Design, link: Link, highest: float, k: Array) -> Pilot:
        ignoring, engaging, idle = (inverse(link, links, highest) for links in design.links(heads, k))
        contrast = design.depth @ (engaging - idle) / (design.depth @ design.depth)
        return cls(
            ignoring, engaging, contrast, heads[:, 0].clip(-8, np.log(highest) if link == "log" else 8)
        )

    def unit(self, link: Link) -> Array:
        """What the trees measure an effect in. A large customer's is likely to be larger."""
        return np.exp(self.base / 2) if link == "log" else np.ones(len(self.base))

    def followed(self, given: Given) -> Array:
        return np.column_stack([self.base, given.k[1:].mean(axis=0)])


@dataclass(frozen=True)
class Contrast:
    """What the offer adds, by an additive `regression` and by `trees`, in multiples of `noise`.

    `weights` are those of the pilot and of these two. `scale` bins what they follow.
    """

    regression: Stages
    trees: ObliviousTrees
    scale: Scale
    noise: float
    weights: Array

    def __call__(self, x: Features, inputs: Array, pilot: Pilot, given: Given, link: Link) -> Array:
        x = self.scale.extend(x, pilot.followed(given))
        by_trees = self.trees(with_followed(inputs, x))[0] * pilot.unit(link)
        added = self.weights[1] * self.regression(x)[0][:, 0] + self.weights[2] * by_trees
        return self.weights[0] * pilot.contrast + self.noise * added


@dataclass(frozen=True)
class Surface:
    """The target is `centre + size * mean`. With no `regression` it is `centre`, as it hardly varies.

    `scale` bins the `level` that the trees give, and whatever else the regression follows.
    """

    design: Design
    link: Link
    centre: float
    size: float = 1.0
    highest: float = 1.0
    groups: Groups | None = None
    level: ObliviousTrees | None = None
    scale: Scale | None = None
    regression: Stages | None = None
    contrast: Contrast | None = None

    def __call__(self, x: Features, given: Given) -> tuple[Array, Array]:
        """When ignoring the offer and when engaging, each shaped (arms, rows)."""
        if not self.regression:
            return np.full(given.k.shape, self.centre), np.full(given.k.shape, self.centre)
        inputs = self.groups(x.bins) if self.groups else np.empty((0, len(x)), np.uint8)
        followed = np.vstack([self.level(inputs), given.followed]) if self.level else given.followed
        extended = self.scale.extend(x, followed.T) if self.scale else x
        pilot = Pilot.of(self.regression(extended)[0], self.design, self.link, self.highest, given.k)
        means = pilot.ignoring, pilot.engaging
        if self.contrast:  # It moves the arms apart, and leaves their mean in the log as it was.
            change = self.contrast(x, inputs, pilot, given, self.link) - pilot.contrast
            exposure = given.exposure(self.design)
            means = (
                pilot.ignoring - exposure * change,
                pilot.engaging + (self.design.depth[:, None] - exposure) * change,
            )
        least, most = {"logit": (0, 1), "log": (0, None), "identity": (-np.inf, None)}[self.link]
        ignoring, engaging = (self.centre + self.size * mean.clip(least, most) for mean in means)
        return ignoring, engaging

    def by_arm(self, x: Features, given: Given) -> Array:
        """The mean in each arm, whatever the row chooses."""
        ignoring, engaging = self(x, given)
        return ignoring + given.k * (engaging - ignoring)
