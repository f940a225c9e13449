"""What the engine fits: one response, whose link is a sum of functions of the features."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from truelift.arrays import Array


@dataclass(frozen=True)
class Head:
    """One function to learn. A `doubted` head is zero unless the data says otherwise.

    `rank` is the most factors that its user-item term may have, and None for no id effects at all.
    """

    doubted: bool = False
    rank: int | None = None


@dataclass(frozen=True)
class Problem:
    """`link = sum(loading[h] * f[h](x))`, with `loading` shaped (heads, rows).

    A yes-or-no `target` has a logit link. Any other has a log link and a gamma likelihood, which
    needs only the mean to be right.
    """

    heads: list[Head]
    loading: Array
    target: Array
    weight: Array

    def __len__(self) -> int:
        return len(self.target)

    def __getitem__(self, rows: Array | slice) -> Problem:
        return replace(
            self, loading=self.loading[:, rows], target=self.target[rows], weight=self.weight[rows]
        )

    @property
    def start(self) -> float:
        """The link of the overall mean."""
        hits = float(self.weight @ self.target) + 0.5
        return float(np.log(hits / (self.weight.sum() + 1 - hits * (self.target.dtype == bool))))

    def slopes(self, link: Array) -> tuple[Array, Array]:
        """The gradient and the curvature of each row's weighted loss."""
        if self.target.dtype != bool:
            return self.weight * (1 - self.target * np.exp(-link.clip(-5, 5))), self.weight
        chance = sigmoid(link)
        return self.weight * (chance - self.target), self.weight * (chance * (1 - chance) + 1e-6)

    def loss(self, link: Array) -> float:
        if self.target.dtype != bool:
            return float((self.weight * (link + self.target * np.exp(-link.clip(-30)))).sum(dtype=float))
        softplus = np.maximum(link, 0) + np.log1p(np.exp(-abs(link)))
        return float((self.weight * (softplus - self.target * link)).sum(dtype=float))


def sigmoid(z: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * z)


def softmax(z: Array) -> Array:
    odds = np.exp(z - z.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)
