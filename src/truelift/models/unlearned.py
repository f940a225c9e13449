"""Labels and blanks that a log had too few of to learn from. Such a row is scored as the average one."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import MISSING, OTHER, Encoder, Features
from truelift.models.folds import Fitted

_DRAWS = 12


@dataclass(frozen=True)
class Unlearned:
    """`unlearned` marks, for each column, the bins that it has learned nothing of.

    `stand_ins` is shaped (draws, columns), and holds bins at even quantiles of the log.
    """

    unlearned: Array
    stand_ins: Array

    @classmethod
    def of(cls, encoder: Encoder) -> Unlearned:
        columns, rng = encoder.binned, np.random.default_rng(0)
        unlearned, stand_ins = np.zeros((len(columns), 256), bool), np.zeros((_DRAWS, len(columns)), np.uint8)
        for place, column in enumerate(columns):
            unlearned[place, list(column.unlearned)] = True
            shares = np.where(unlearned[place, : column.size], 0, np.asarray(column.shares))
            quantiles = (rng.permutation(_DRAWS) + 0.5) / _DRAWS
            stand_ins[:, place] = shares.cumsum().searchsorted(quantiles * shares.sum())
        return cls(unlearned, stand_ins)

    def averaged(self, predict: Fitted, x: Features) -> Array:
        """The predictions, averaged over the stand-ins wherever a row has such a value."""
        predictions = predict(x)
        unknown = ((x.bins == MISSING) & self.unlearned[:, MISSING]) | (
            (x.bins == OTHER) & self.unlearned[:, OTHER]
        )
        if unknown.any():
            rows = np.flatnonzero(unknown.any(axis=1))
            bins = np.where(unknown[rows], self.stand_ins[:, None], x.bins[rows])
            drawn = predict(Features(np.concatenate(bins), np.tile(x.ids[rows], (_DRAWS, 1))))
            predictions[rows] = drawn.reshape(_DRAWS, len(rows), *drawn.shape[1:]).mean(axis=0)
        return predictions
