"""The inputs of oblivious trees: each feature as a few ordered groups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from truelift.arrays import Array, by_column, compiled
from truelift.encoding.features import Encoder
from truelift.models.engine.oblivious import GROUPS
from truelift.models.engine.problem import Problem
from truelift.models.engine.shapes import BINS, Axis

_FLAGGED_LABELS, _FLAGGED_SHARE = 4, 0.1
_ENCODING_FOLDS = 10


@dataclass(frozen=True)
class Groups:
    """Input `i` is `tables[i][bins[:, columns[i]]]`."""

    columns: Array
    tables: Array

    @classmethod
    def learn(cls, encoder: Encoder, bins: Array, responses: Sequence[Problem]) -> tuple[Groups, Array]:
        """Numbers by quantile; labels as flags, and by their mean in each response.

        Also gives the inputs of these rows, in which no row's label is ordered by the row's own outcome.
        """
        columns, tables, inputs = [], [], []
        for place, column in enumerate(encoder.binned):
            shares, values = Axis.of(column).shares, bins[:, place]
            plain = _flags(shares) if column.kind == "label" else [_quantile_groups(shares)]
            found = [(table, table[values]) for table in plain]
            if column.kind == "label" and np.count_nonzero(shares) > 3:
                found += [_target_groups(values, response) for response in responses]
            columns += [place] * len(found)
            tables += [table for table, _ in found]
            inputs += [groups for _, groups in found]
        return cls(np.array(columns), np.array(tables, np.uint8)), np.array(inputs, np.uint8)

    def __call__(self, bins: Array) -> Array:
        """Shaped (inputs, rows)."""
        return _looked_up(by_column(bins), self.columns, self.tables)


@compiled
def _looked_up(bins: Array, columns: Array, tables: Array) -> Array:
    inputs = np.empty((len(columns), bins.shape[1]), np.uint8)
    for place in range(len(columns)):
        column = np.uintp(columns[place])
        for row in range(bins.shape[1]):
            inputs[place, row] = tables[place, bins[column, row]]
    return inputs


def _flags(shares: Array) -> list[Array]:
    commonest = np.argsort(-shares, kind="stable")[: 1 if np.count_nonzero(shares) == 2 else _FLAGGED_LABELS]
    return [np.arange(BINS) == label for label in commonest if shares[label] > _FLAGGED_SHARE]


def _quantile_groups(shares: Array) -> Array:
    """Blanks are group 0. A very common value, such as a count of zero, takes up just one group."""
    known = shares[1:]
    if np.count_nonzero(known) < GROUPS:
        return np.r_[0, np.cumsum(known > 0).clip(min=1)]
    widths = known.clip(max=0.8 / GROUPS)
    middles = (widths.cumsum() - widths / 2) / widths.sum()
    return np.r_[0, 1 + (middles * (GROUPS - 1)).astype(int).clip(max=GROUPS - 2)]


def _target_groups(labels: Array, response: Problem) -> tuple[Array, Array]:
    """Each label's group by its shrunken mean, and each row's from the other rows alone."""
    weight, fold = response.weight * response.loading[0], np.arange(len(labels)) % _ENCODING_FOLDS
    centred = response.target - np.average(response.target, weights=weight)
    noise, cell = np.average(centred**2, weights=weight) + 1e-9, labels.astype(int) * _ENCODING_FOLDS + fold
    sums, counts = (
        np.bincount(cell, part, BINS * _ENCODING_FOLDS).reshape(BINS, -1)
        for part in (weight * centred, weight)
    )
    total, count = sums.sum(axis=1), counts.sum(axis=1)
    between = ((total**2 / count.clip(min=1)).sum() - noise * np.count_nonzero(count)) / count.sum()
    prior_rows = noise / max(between, noise / 2000)
    held_out = ((total[:, None] - sums) / (count[:, None] - counts + prior_rows)).take(cell)
    edges = np.quantile(held_out, np.arange(1, GROUPS) / GROUPS)
    return edges.searchsorted(total / (count + prior_rows)), edges.searchsorted(held_out)
