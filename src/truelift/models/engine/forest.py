"""Boosted trees over bins: grown by LightGBM, and held and scored as plain arrays.

Scoring uses QuickScorer's idea: a bin rules some leaves of each tree out, and a row falls in the
first leaf that none of its bins rules out. That is several times faster than walking the trees,
quick for a single row, and leaves no model text to be parsed when a file is loaded.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from truelift.arrays import Array, by_column, compiled
from truelift.encoding.features import MISSING

LEAVES = 8
_BINS = np.arange(256)
_FIRST_LEAF = np.bitwise_count(_BINS ^ (_BINS - 1)).clip(1, LEAVES) - 1


@dataclass(frozen=True)
class Forest:
    """A row of `splits` is a tree, a column, and a bit for each leaf to the left of the split.

    `goes_right` has a bit for each bin at each split, and `leaves` a value for each leaf.
    """

    splits: Array
    goes_right: Array
    leaves: Array

    @cached_property
    def _tables(self) -> tuple[Array, Array, Array]:
        """The arguments of `_sum_leaves`."""
        columns, place = np.unique(self.splits[:, 1], return_inverse=True)
        possible = np.full((len(columns), len(_BINS), len(self.leaves)), 255, np.uint8)
        for (tree, _, left), column, right in zip(self.splits.tolist(), place, self.goes_right, strict=True):
            possible[column, np.unpackbits(right) == 1, tree] &= 255 ^ left
        return columns.astype(np.intp), possible, np.ascontiguousarray(self.leaves[:, _FIRST_LEAF])

    def __call__(self, bins: Array) -> Array:
        return _sum_leaves(by_column(bins), *self._tables)

    @classmethod
    def of(cls, trees: list[dict[str, Any]]) -> Forest:
        """From the trees of LightGBM's `dump_model`."""
        splits, goes_right, leaves = [], [], np.zeros((len(trees), LEAVES))

        def walk(node: dict[str, Any], tree: int, first: int) -> int:
            if "leaf_value" in node:
                leaves[tree, first] = node["leaf_value"]
                return first + 1
            middle = walk(node["left_child"], tree, first)
            if node["decision_type"] == "==":
                right = ~np.isin(_BINS, [int(bin_) for bin_ in node["threshold"].split("||")])
            else:
                right = node["threshold"] < _BINS
                if node["missing_type"] == "Zero":
                    right[MISSING] = not node["default_left"]
            splits.append((tree, node["split_feature"], (1 << middle) - (1 << first)))
            goes_right.append(np.packbits(right))
            return walk(node["right_child"], tree, middle)

        for place, tree in enumerate(trees):
            walk(tree["tree_structure"], place, 0)
        return cls(
            np.array(splits, int).reshape(-1, 3), np.array(goes_right, np.uint8).reshape(-1, 32), leaves
        )


@compiled
def _sum_leaves(bins: Array, columns: Array, possible: Array, values: Array) -> Array:
    """`possible` has the leaves that each bin of each column allows in each tree, as bits."""
    sums, left = np.zeros(bins.shape[1]), np.empty(len(values), np.uint8)
    for row in range(bins.shape[1]):
        left[:] = 255
        for place in range(len(columns)):
            allowed = possible[place, bins[columns[place], row]]
            for tree in range(len(left)):
                left[tree] &= allowed[tree]
        for tree in range(len(left)):
            sums[row] += values[tree, left[tree]]
    return sums


def boost(
    labels: list[int], bins: Array, target: Array, weight: Array, rng: np.random.Generator, proof: float = 1.0
) -> Forest | None:
    """Weighted least squares from zero, for as long as held-out rows gain. None if they never do."""
    import lightgbm

    held_out = rng.random(len(target)) < 0.25
    if min(held_out.sum(), (~held_out).sum()) < 20 or not np.ptp(bins[~held_out], axis=0).any():
        return None
    weight = weight / weight.mean()
    settings = {
        "objective": "l2",
        "boost_from_average": False,
        "learning_rate": 0.1,
        "num_leaves": LEAVES,
        "min_data_in_leaf": 20,
        "min_sum_hessian_in_leaf": 50,
        "lambda_l2": 100,
        "max_bin": 63,
        "zero_as_missing": True,
        "feature_pre_filter": False,
        "early_stopping_round": 10,
        "seed": int(rng.integers(2**31)),
        "num_threads": 1,
        "force_col_wise": True,
        "verbose": -1,
        "bin_construct_sample_cnt": 20_000,
    }
    train, check = (
        lightgbm.Dataset(
            bins[rows].astype(np.float32),
            target[rows],
            weight=weight[rows],
            categorical_feature=labels,
            params=settings,
        )
        for rows in (~held_out, held_out)
    )
    booster = lightgbm.train(settings, train, 400, valid_sets=[check])
    forest = Forest.of(booster.dump_model()["tree_info"])
    sample = np.flatnonzero(held_out)[:100_000]
    guess = forest(bins[sample])
    gain = weight[sample] * guess * (2 * target[sample] - guess)
    return forest if gain.sum() > proof * np.sqrt((gain**2).sum()) else None
