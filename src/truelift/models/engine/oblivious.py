"""Boosted oblivious trees, in which all the nodes of a level share one split.

They vary less than free trees where the signal is weak, and score a column at a time. One ensemble is
grown without each inner fold, all in step, so that every row has a held-out prediction.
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
        """The link, from inputs shaped (inputs, rows)."""
        return self.start + _sum_leaves(np.ascontiguousarray(groups), self.inputs, self.cuts, self.leaves)


class _Booster:
    """One ensemble as it grows. Its training rows come first, and then those that it holds out."""

    def __init__(self, groups: Array, problem: Problem, held_out: Array) -> None:
        order, self.size = held_out.argsort(kind="stable"), int(np.count_nonzero(~held_out))
        self.groups, self.held_out = groups.take(order, axis=1), order[self.size :]
        self.training, self.checking = problem[order[: self.size]], problem[self.held_out]
        self.link = np.full(len(order), problem.start, np.float32)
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
        leaves = priors.TREE_RATE * _shrunken_leaves(leaf[: self.size], gradient, hessian)
        self.link += leaves.take(leaf)
        self.trees.append((inputs, cuts, leaves))
        return self.checking.loss(self.link[self.size :])


def boost(
    groups: Array, problem: Problem, inner_folds: Sequence[Array], rng: np.random.Generator
) -> tuple[ObliviousTrees, Array]:
    """The mean of the ensembles, and each row's link from the one that held it out."""
    boosters = [_Booster(groups, problem, held_out) for held_out in inner_folds]
    losses: list[float] = []
    wanted = best = 1
    while len(losses) < min(max(best + priors.TREE_PATIENCE, wanted), priors.MOST_TREES):
        losses.append(sum(booster.grow(rng) for booster in boosters))
        best = 1 + int(np.argmin(losses))
        wanted = int(priors.TREE_OVERRUN * best)

    def joined(trees: list[tuple[Array, Array, Array]], share: float) -> ObliviousTrees:
        inputs, cuts, leaves = map(np.array, zip(*trees, strict=True))
        return ObliviousTrees(problem.start, inputs, cuts, share * leaves)

    link = np.empty(len(problem))
    for booster in boosters:
        link[booster.held_out] = joined(booster.trees[:wanted], 1)(booster.groups[:, booster.size :])
    return joined([tree for booster in boosters for tree in booster.trees[:wanted]], 1 / len(boosters)), link


def _shrunken_leaves(leaf: Array, gradient: Array, hessian: Array) -> Array:
    """A Newton step for each leaf, shrunk toward its parent's, so that a deep tree is safe on few rows."""
    sums = np.array([np.bincount(leaf, part, 2**priors.TREE_DEPTH) for part in (gradient, hessian)])
    values = np.array([-sums[0].sum() / (sums[1].sum() + 1)])
    for level in range(1, priors.TREE_DEPTH + 1):
        node_gradient, node_hessian = sums.reshape(2, -1, 2**level).sum(axis=1)
        parent = np.concatenate([values, values])
        values = (priors.TREE_PENALTY * parent - node_gradient) / (priors.TREE_PENALTY + node_hessian)
    return values.astype(np.float32)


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
def _sum_leaves(groups: Array, inputs: Array, cuts: Array, leaves: Array) -> Array:
    sums, leaf = np.zeros(groups.shape[1]), np.empty(groups.shape[1], np.uint8)
    for tree in range(len(leaves)):
        leaf[:] = 0
        for level in range(inputs.shape[1]):
            values, cut, bit = groups[inputs[tree, level]], cuts[tree, level], np.uint8(1 << level)
            for row in range(len(leaf)):
                leaf[row] |= bit if values[row] > cut else np.uint8(0)
        for row in range(len(leaf)):
            sums[row] += leaves[tree, leaf[row]]
    return sums
