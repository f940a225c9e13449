"""The shapes that a function of one column can take, each as a table over the column's bins."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from truelift.arrays import Array
from truelift.encoding.features import FEW_LABELS, MISSING, Column
from truelift.models.engine.priors import FEW_VALUES, MOST_DEGREE, Kind

BINS = 256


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
        """Indicators for labels, blanks and a few values; otherwise orthonormal curves that level off."""
        values = np.flatnonzero(self.known)
        if self.scores is None:
            labels = min(FEW_LABELS, int(np.count_nonzero(self.shares)))
            commonest = np.argsort(-self.shares, kind="stable")[:labels]
            return self._indicators(commonest[1:] if labels == 2 else commonest)
        blank = self._indicators([MISSING] if self.shares[MISSING] else [])
        if len(values) < 2:
            return blank
        degree = MOST_DEGREE if len(values) > FEW_VALUES else 1
        soft = np.tanh(self.scores / 2)
        powers = np.column_stack([soft**0, self.scores, *(soft**power for power in range(2, degree + 1))])
        triangle = np.linalg.qr(powers * np.sqrt(self.known)[:, None], "r")
        curves = (powers @ np.linalg.pinv(triangle)).T[1:].clip(-4, 4)
        curves[:, MISSING] = 0
        few = self._indicators(values if 2 < len(values) <= FEW_VALUES else [])
        return [
            *blank,
            *zip([Kind.LINEAR, Kind.QUADRATIC, *[Kind.HIGHER_ORDER] * degree], curves, strict=False),
            *few,
        ]

    def _indicators(self, bins: Array | list[int]) -> list[tuple[Kind, Array]]:
        return [(Kind.INDICATOR, 2 * ((np.arange(BINS) == bin_) - self.shares[bin_])) for bin_ in bins]

    @cached_property
    def takes_steps(self) -> bool:
        return self.scores is not None and bool(np.count_nonzero(self.known) > FEW_VALUES)

    def step(self, last_below: int) -> Array:
        """A centred jump after one bin."""
        above: Array = np.arange(BINS) > last_below
        table = 2 * (above - above @ self.known)
        table[MISSING] = 0
        return table


def step_scores(gradient: Array, hessian: Array, beside: Sequence[Sequence[Array]]) -> Array:
    """For some columns, the score test of a jump after each bin, beside the shapes already fitted to each.

    `gradient` and `hessian` are the loss's, summed in each bin. All three are shaped (columns, bins).
    """
    basis = np.zeros((len(beside), 1 + max(map(len, beside)), BINS))
    for shapes, tables in zip(basis, beside, strict=True):
        shapes[: 1 + len(tables)] = [np.ones(BINS), *tables]
    known = np.arange(BINS) != MISSING
    gradient, hessian = gradient * known, hessian * known
    weighted = basis * hessian[:, None]
    overlap = weighted.cumsum(axis=2)
    projection = np.linalg.inv(weighted @ basis.mT + np.eye(basis.shape[1])) @ overlap
    unexplained = gradient.cumsum(axis=1) - (gradient[:, None] @ basis.mT @ projection)[:, 0]
    return unexplained**2 / np.maximum(hessian.cumsum(axis=1) - (projection * overlap).sum(axis=1) + 2, 2)


def _without_blanks(shares: Array) -> Array:
    return np.r_[0, shares[1:]] / max(shares[1:].sum(), 1e-12)


def normal_scores(shares: Array) -> Array:
    """Each bin's quantile on a standard normal scale, with blanks at the mean."""
    known = _without_blanks(shares)
    scores = ndtri((known.cumsum() - known / 2).clip(0, 1)).clip(-3.5, 3.5)
    scores -= known @ scores
    scores[MISSING] = 0
    return scores / max(float(np.sqrt(known @ scores**2)), 0.25)
