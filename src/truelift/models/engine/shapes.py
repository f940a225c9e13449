"""The shapes that a function of one column can take, each as a table over the column's bins."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from statistics import NormalDist

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import FEW_LABELS, MISSING, Column

BINS = 256
_DEGREE = 4
_FEW_VALUES = 4


class Kind(IntEnum):
    """A term is a constant `LEVEL`, one shape, or a product of shapes."""

    LEVEL = 0
    LINE = 1
    BEND = 2
    WAVE = 3
    STEP = 4
    FLAG = 5
    PAIR = 6
    TRIPLE = 7


@dataclass(frozen=True)
class Axis:
    """A column as the engine sees it: the `shares` of its bins, and their `scores` unless they are labels.

    A `derived` column was learned by an earlier stage. The `pilot` is an early fit of the first head,
    which lets that head bend, and lets the next ones follow it.
    """

    shares: Array
    scores: Array | None
    derived: bool = False
    pilot: bool = False

    @classmethod
    def of(cls, column: Column) -> Axis:
        """A number is placed by its rank, so skew and outliers do no harm."""
        shares = np.pad(np.asarray(column.shares), (0, BINS - column.size))
        return cls(shares, None if column.kind == "label" else normal_scores(shares))

    @cached_property
    def known(self) -> Array:
        """The shares among rows that are not blank."""
        return _without_blanks(self.shares)

    @cached_property
    def shapes(self) -> list[tuple[Kind, Array]]:
        """Flags for labels, blanks and a few values; otherwise orthonormal curves that level off."""
        values = np.flatnonzero(self.known)
        if self.scores is None:
            common = np.argsort(-self.shares, kind="stable")[
                : min(FEW_LABELS, int(np.count_nonzero(self.shares)))
            ]
            return self._flags(common[int(len(common) == 2) :])
        blank = self._flags([MISSING] if self.shares[MISSING] else [])
        if len(values) < 2:
            return blank
        degree = _DEGREE if len(values) > _FEW_VALUES else 1
        soft = np.tanh(self.scores / 2)
        powers = np.column_stack([soft**0, self.scores, *(soft**power for power in range(2, degree + 1))])
        curves = (
            (powers @ np.linalg.pinv(np.linalg.qr(powers * np.sqrt(self.known)[:, None], "r")))
            .T[1:]
            .clip(-4, 4)
        )
        curves[:, MISSING] = 0
        few = self._flags(values if 2 < len(values) <= _FEW_VALUES else [])
        return [*blank, *zip([Kind.LINE, Kind.BEND, *[Kind.WAVE] * degree], curves, strict=False), *few]

    def _flags(self, bins: Array | list[int]) -> list[tuple[Kind, Array]]:
        return [(Kind.FLAG, 2 * ((np.arange(BINS) == own) - self.shares[own])) for own in bins]

    def best_step(self, pull: Array, bend: Array, beside: Sequence[Array]) -> tuple[float, Array]:
        """The score test of the jump that explains most beside some shapes, and that jump.

        `pull` and `bend` are the loss's gradient and curvature, summed in each bin.
        """
        basis = np.array([np.ones(BINS), *beside])[:, 1:]
        pull, bend = pull[1:], bend[1:]
        inverse = np.linalg.inv((basis * bend) @ basis.T + np.eye(len(basis)))
        overlap = (basis * bend).cumsum(axis=1)
        gap = pull.cumsum() - basis @ pull @ inverse @ overlap
        evidence = gap**2 / np.maximum(bend.cumsum() - (inverse @ overlap * overlap).sum(axis=0) + 2, 2)
        evidence[self.known[1:] == 0] = 0
        above = np.arange(BINS) > evidence.argmax() + 1
        table = 2 * (above - above @ self.known)
        table[MISSING] = 0
        return float(evidence.max()), table


def _without_blanks(shares: Array) -> Array:
    return np.r_[0, shares[1:]] / max(shares[1:].sum(), 1e-12)


@cache
def _normal_quantiles() -> tuple[Array, Array]:
    scores = np.linspace(-3.5, 3.5, 701)
    return np.array([NormalDist().cdf(score) for score in scores]), scores


def normal_scores(shares: Array) -> Array:
    """Each bin's quantile on a standard normal scale, with blanks at the mean."""
    known = _without_blanks(shares)
    scores = np.interp(known.cumsum() - known / 2, *_normal_quantiles())
    scores -= known @ scores
    scores[MISSING] = 0
    return scores / max(float(np.sqrt(known @ scores**2)), 0.25)
