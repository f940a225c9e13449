"""Labels and blanks that a log had too few of to learn from. Such a row is scored as the average one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import MISSING, OTHER, Encoder, Features

_DRAWS = 12


@dataclass(frozen=True)
class Unlearned:
    """Whether each column has learned nothing of a `blank`, or of an `other` label.

    `stand_ins` is shaped (draws, columns), and holds bins at even quantiles of the log.
    """

    blank: Array
    other: Array
    stand_ins: Array

    @classmethod
    def of(cls, encoder: Encoder) -> Unlearned:
        columns, rng = encoder.binned, np.random.default_rng(0)
        stand_ins = np.zeros((_DRAWS, len(columns)), np.uint8)
        for place, column in enumerate(columns):
            shares = np.array(column.shares, float)
            shares[list(column.unlearned)] = 0
            quantiles = (rng.permutation(_DRAWS) + 0.5) / _DRAWS
            stand_ins[:, place] = shares.cumsum().searchsorted(quantiles * shares.sum())
        blank, other = (np.array([bin_ in c.unlearned for c in columns], bool) for bin_ in (MISSING, OTHER))
        return cls(blank, other, stand_ins)

    def averaging(self, predict: Callable[[Features], Array]) -> Callable[[Features], Array]:
        """`predict`, averaged over the stand-ins wherever a row has such a value."""

        def averaged(x: Features) -> Array:
            predictions = predict(x)
            unknown = ((x.bins == MISSING) & self.blank) | ((x.bins == OTHER) & self.other)
            if unknown.any():
                rows = np.flatnonzero(unknown.any(axis=1))
                bins = np.where(unknown[rows], self.stand_ins[:, None], x.bins[rows])
                drawn = predict(Features(np.concatenate(bins), np.tile(x.ids[rows], (_DRAWS, 1))))
                predictions[rows] = drawn.reshape(_DRAWS, len(rows), *drawn.shape[1:]).mean(axis=0)
            return predictions

        return averaged
