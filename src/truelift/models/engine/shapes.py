"""The shapes that a function of one column can take, each as a table over the column's bins."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from statistics import NormalDist

import numpy as np

from truelift.cells import Array
from truelift.data.features import FEW_LABELS, MISSING, Column
from truelift.tmpknobs import K

BINS = 256


class Kind(IntEnum):
    LEVEL = 0
    LINE = 1
    BEND = 2
    WAVE = 3
    STEP = 4
    FLAG = 5
    PAIR = 6
    TRIPLE = 7
    SOFT_LINE = 8


@dataclass(frozen=True)
class Axis:
    """A column as the engine sees it: the `shares` of its bins, and their `scores` unless they are labels."""

    shares: Array
    scores: Array | None
    derived: bool = False

    @classmethod
    def of(cls, column: Column) -> Axis:
        """A number is placed by its rank, so skew and outliers do no harm."""
        shares = np.pad(np.asarray(column.shares), (0, BINS - column.size))
        return cls(shares, None if column.kind == "label" else normal_scores(shares))

    def shapes(self) -> list[tuple[Kind, Array]]:
        shares = self.shares
        if self.scores is None:
            seen = np.argsort(-shares, kind="stable")[:FEW_LABELS]
            seen = seen[shares[seen] > 0]
            return [
                (Kind.FLAG, flag(np.arange(BINS) == level, shares))
                for level in seen[int(len(seen) == 2) :]
            ]
        shapes = [(Kind.FLAG, flag(np.arange(BINS) == MISSING, shares))] if shares[MISSING] else []
        degree = min(int(K("degree", 4)), np.count_nonzero(shares[1:]) - 1)
        if degree < 1:
            return shapes
        known, soft = np.r_[0, shares[1:]] / shares[1:].sum(), np.tanh(self.scores / K("soft", 2))
        powers = np.column_stack(
            [soft**0, self.scores, *(soft**power for power in range(2, degree + 1))]
        )
        upper = np.linalg.qr(powers * np.sqrt(known)[:, None], "r")
        curves = (powers @ np.linalg.pinv(upper)).T[1:].clip(-4, 4)
        curves[:, MISSING] = 0
        if 1 < np.count_nonzero(shares[1:]) - 1 < K("few", 4):
            levels = np.flatnonzero(shares[1:]) + 1
            return [
                *shapes,
                (Kind.LINE, curves[0]),
                *((Kind.FLAG, flag(np.arange(BINS) == level, shares)) for level in levels),
            ]
        kinds = [Kind.LINE, Kind.BEND, *[Kind.WAVE] * degree]
        return [*shapes, *zip(kinds, curves, strict=False)]


def flag(inside: Array, shares: Array) -> Array:
    return 2 * (inside - inside @ shares)


@cache
def _normal_quantiles() -> tuple[Array, Array]:
    scores = np.linspace(-3.5, 3.5, 701)
    return np.array([NormalDist().cdf(score) for score in scores]), scores


def normal_scores(shares: Array) -> Array:
    """Each bin's quantile on a standard normal scale, with blanks at the mean."""
    known = np.r_[0, shares[1:]] / max(shares[1:].sum(), 1e-12)
    scores = np.interp(known.cumsum() - known / 2, *_normal_quantiles())
    scores -= known @ scores
    scores[MISSING] = 0
    return scores / max(np.sqrt(known @ scores**2), 0.25)


def best_step(
    axis: Axis, pull: Array, bend: Array, known: Sequence[Array]
) -> tuple[float, Array] | None:
    """The threshold at which a jump explains most beside the `known` shapes, and its score test.

    `pull` and `bend` are the loss's gradient and curvature, summed in each bin.
    """
    if axis.scores is None or np.count_nonzero(axis.shares[1:]) < 4:
        return None
    basis = np.array([np.ones(BINS), *known])[:, 1:]
    pull, bend = pull[1:], bend[1:]
    inverse = np.linalg.inv((basis * bend) @ basis.T + np.eye(len(basis)))
    overlap = (basis * bend).cumsum(axis=1)
    gap = pull.cumsum() - basis @ pull @ inverse @ overlap
    evidence = gap**2 / (bend.cumsum() - (inverse @ overlap * overlap).sum(axis=0) + 2).clip(2)
    evidence[axis.shares[1:] == 0] = 0
    above = np.arange(BINS) > evidence.argmax() + 1
    table = flag(above, np.r_[0, axis.shares[1:]] / axis.shares[1:].sum())
    table[MISSING] = 0
    return float(evidence.max()), table
