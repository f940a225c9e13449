"""What the engine fits: one response, whose link is a sum of functions of the features."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from truelift.arrays import Array


class Head(NamedTuple):
    """One function to learn, which enters each row's link times its `loading`.

    A `sparse` head is zero unless the data says otherwise. `rank` is the most factors that its user-item
    term may have, and None for no id effects at all.
    """

    name: str
    loading: Array
    sparse: bool = False
    rank: int | None = None


def loadings(heads: Sequence[Head]) -> Array:
    """Shaped (heads, rows)."""
    return np.array([head.loading for head in heads], np.float32)


@dataclass(frozen=True)
class Problem:
    """`link = sum(loading[h] * f[h](x))`.

    A yes-or-no `target` has a logit link. Any other has a log link and a gamma likelihood, which
    needs only the mean to be right. With a `floor`, the chance is `floor + (1 - floor) * expit(link)`.
    An `additive` target is the link itself, with a squared loss.
    """

    heads: Sequence[Head]
    loading: Array
    target: Array
    weight: Array
    floor: Array | None = None
    additive: bool = False

    @classmethod
    def of(
        cls,
        heads: Sequence[Head],
        target: Array,
        weight: Array,
        floor: Array | None = None,
        *,
        additive: bool = False,
    ) -> Problem:
        floor = None if floor is None else floor.astype(np.float32)
        return cls(heads, loadings(heads), target, weight.astype(np.float32), floor, additive)

    def __len__(self) -> int:
        return len(self.target)

    def __getitem__(self, rows: Array | slice) -> Problem:
        floor = None if self.floor is None else self.floor[rows]
        return Problem(
            self.heads, self.loading[:, rows], self.target[rows], self.weight[rows], floor, self.additive
        )

    @property
    def start(self) -> float:
        """The link of the overall mean."""
        if self.additive:
            return float(self.weight @ self.target / (self.weight.sum() + 1e-9))
        if self.floor is not None:
            above = self.weight @ (self.target - self.floor) / (self.weight @ (1 - self.floor))
            return float(logit(np.clip(above, 0.05 * self.floor.mean(), 0.99)))
        events = float(self.weight @ self.target) + 0.5
        exposure = self.weight.sum() + 1
        return float(np.log(events / (exposure - events if self.target.dtype == bool else exposure)))

    def derivatives(self, link: Array) -> tuple[Array, Array]:
        """The gradient and the hessian of each row's weighted loss."""
        if self.additive:
            return self.weight * (link - self.target), self.weight + 1e-9
        if self.target.dtype != bool:
            return self.weight * (1 - self.target * np.exp(-link.clip(-5, 5))), self.weight
        chance = expit(link)
        if self.floor is not None:  # Fisher's scoring.
            won, chance = chance, self.floor + (1 - self.floor) * chance
            credit = won / chance
            return self.weight * (chance - self.target) * credit, self.weight * (
                (1 - chance) * won * credit + 1e-6
            )
        return self.weight * (chance - self.target), self.weight * (chance * (1 - chance) + 1e-6)

    def loss(self, link: Array) -> float:
        if self.additive:
            return float((self.weight * (link - self.target) ** 2).sum(dtype=float)) / 2
        if self.target.dtype != bool:
            return float((self.weight * (link + self.target * np.exp(-link.clip(-30)))).sum(dtype=float))
        if self.floor is not None:
            chance = self.floor + (1 - self.floor) * expit(link)
            return float(-(self.weight * np.log(abs(1 - chance - self.target) + 1e-9)).sum(dtype=float))
        softplus = np.maximum(link, 0) + np.log1p(np.exp(-abs(link)))
        return float((self.weight * (softplus - self.target * link)).sum(dtype=float))
