"""Boosted oblivious trees, in which all the nodes of a level share one split.

They vary less than free trees where the signal is weak, and score a column at a time. One ensemble is
grown without each inner fold, all in step, which gives every row a held-out prediction and says how many
trees to grow on all the rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from truelift.arrays import Array, compiled
from truelift.models.engine import priors
from truelift.models.engine.problem import Problem

GROUPS = 32  # The values that an input can take.


@dataclass(frozen=True)
class ObliviousTrees:
    """`inputs` and `cuts` are shaped (trees, levels). Bit `d` of a leaf's number is `input > cut` at `d`."""

    start: float
    inputs: Array
    cuts: Array
    leaves: Array

    def __call__(self, groups: Array) -> Array:
        """The link, shaped (1, rows), from inputs shaped (inputs, rows)."""
        return _sum_leaves(groups, self.start, self.inputs, self.cuts, self.leaves)


class _Booster:
    """One ensemble as it grows. Its training rows come first, and then those that it holds out."""

    def __init__(self, groups: Array, problem: Problem, held_out: Array) -> None:
        order, self.size = held_out.argsort(kind="stable"), int(np.count_nonzero(~held_out))
        self.groups, self.held_out = groups.take(order, axis=1), order[self.size :]
        self.training, self.checking = problem[order[: self.size]], problem[self.held_out]
        self.start = problem.start
        growth = max(1, len(problem) / priors.TREE_RATE_ROWS) ** (1 / 3)
        self.rate = min(priors.TREE_RATE * growth, priors.MOST_TREE_RATE)
        self.link = np.full(len(order), self.start, np.float32)
        self.trees: list[tuple[Array, Array, Array]] = []

    def grow(self, rng: np.random.Generator) -> float:
        """Add a tree, and give the held-out loss. The splits come from a random stretch of the rows."""
        gradient, hessian = self.training.derivatives(self.link[: self.size])
        width = min(self.size // 2, priors.TREE_SPLIT_ROWS)
        first = int(np.clip(rng.integers(self.size) - width // 2, 0, self.size - width))
        tried = max(3, round(priors.TREE_INPUT_SHARE * len(self.groups)))
        candidates = rng.random((priors.TREE_DEPTH, len(self.groups))).argsort(axis=1)[:, :tried].copy()
        penalty = priors.TREE_PENALTY * width / self.size
        inputs, cuts, leaf = _split(self.groups, gradient, hessian, first, width, candidates, penalty)
        leaves = self.rate * _shrunken_leaves(leaf, gradient, hessian, priors.TREE_DEPTH, priors.TREE_PENALTY)
        self.link += leaves.take(leaf)
        self.trees.append((inputs, cuts, leaves))
        return self.checking.loss(self.link[self.size :])

    def first(self, count: int) -> ObliviousTrees:
        inputs, cuts, leaves = map(np.array, zip(*self.trees[:count], strict=True))
        return ObliviousTrees(self.start, inputs, cuts, leaves)


def boost(
    groups: Array, problem: Problem, inner_folds: Sequence[Array], rng: np.random.Generator
) -> tuple[ObliviousTrees, Array]:
    """Trees on all the rows, and each row's link from the ensemble that held it out."""
    boosters = [_Booster(groups, problem, held_out) for held_out in inner_folds]
    losses: list[float] = []
    best = 1
    while len(losses) < min(best + priors.TREE_PATIENCE, priors.MOST_TREES):
        losses.append(sum(booster.grow(rng) for booster in boosters))
        best = 1 + int(np.argmin(losses))
    link = np.empty(len(problem))
    for booster in boosters:
        link[booster.held_out] = booster.first(best)(groups.take(booster.held_out, axis=1))[0]

    whole, count = _Booster(groups, problem, np.zeros(len(problem), bool)), round(priors.TREE_OVERRUN * best)
    for _ in range(count):
        whole.grow(rng)
    return whole.first(count), link


@compiled
def _shrunken_leaves(leaf: Array, gradient: Array, hessian: Array, depth: int, penalty: float) -> Array:
    """A Newton step for each leaf, shrunk toward its parent's, so that a deep tree is safe on few rows."""
    sums = np.zeros((2 * 2**depth, 2))  # Node `n` of a level is at `2**level + n`.
    for row in range(len(gradient)):
        sums[2**depth + leaf[row], 0] += gradient[row]
        sums[2**depth + leaf[row], 1] += hessian[row]
    for level in range(depth, 0, -1):
        for node in range(2**level):
            for part in range(2):
                sums[2 ** (level - 1) + node % 2 ** (level - 1), part] += sums[2**level + node, part]
    values = np.empty(2**depth, np.float32)
    values[0] = -sums[1, 0] / (sums[1, 1] + 1)
    for level in range(1, depth + 1):
        for node in range(2**level - 1, -1, -1):
            parent, own = values[node % 2 ** (level - 1)], sums[2**level + node]
            values[node] = (penalty * parent - own[0]) / (penalty + own[1])
    return values


@compiled
def _split(
    groups: Array, gradient: Array, hessian: Array, first: int, width: int, candidates: Array, penalty: float
) -> tuple[Array, Array, Array]:
    """Each level's best input and cut among its `candidates`, on `width` rows; and every row's leaf."""
    inputs, cuts = np.zeros(len(candidates), np.intp), np.zeros(len(candidates), np.uint8)
    leaf = np.zeros(groups.shape[1], np.uint8)
    sums, gains = np.empty((2 ** len(candidates), GROUPS, 2), np.float32), np.empty(GROUPS)
    for level in range(len(candidates)):
        best = -1.0
        for candidate in candidates[level]:
            sums[: 2**level], gains[:] = 0, 0
            values, nodes, g, h = groups[candidate, first:], leaf[first:], gradient[first:], hessian[first:]
            for row in range(width):
                sums[nodes[row], values[row], 0] += g[row]
                sums[nodes[row], values[row], 1] += h[row]
            for node in range(2**level):
                below = sums[node]
                for cut in range(1, GROUPS):
                    below[cut, 0] += below[cut - 1, 0]
                    below[cut, 1] += below[cut - 1, 1]
                for cut in range(GROUPS):
                    gains[cut] += below[cut, 0] ** 2 / (below[cut, 1] + penalty)
                    gains[cut] += (below[-1, 0] - below[cut, 0]) ** 2 / (
                        below[-1, 1] - below[cut, 1] + penalty
                    )
            if gains.max() > best:
                best, inputs[level], cuts[level] = gains.max(), candidate, gains.argmax()
        values, chosen = groups[inputs[level]], cuts[level]
        for row in range(len(leaf)):
            leaf[row] |= np.uint8(values[row] > chosen) << level
    return inputs, cuts, leaf


@compiled
def _sum_leaves(groups: Array, start: float, inputs: Array, cuts: Array, leaves: Array) -> Array:
    rows = groups.shape[1]
    sums, leaf = np.full((1, rows), start), np.empty(rows, np.uint8)
    for tree in range(len(leaves)):
        for row in range(rows):
            leaf[row] = 0
        for level in range(inputs.shape[1]):
            column, cut, bit = np.uintp(inputs[tree, level]), cuts[tree, level], np.uint8(1 << level)
            for row in range(rows):
                leaf[row] |= bit if groups[column, row] > cut else np.uint8(0)
        for row in range(rows):
            sums[0, row] += leaves[tree, leaf[row]]
    return sums
