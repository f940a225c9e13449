"""Recognises a model's own log after a change has moved its rows to other folds.

Such rows would be judged by fits that have seen them. Two small tallies show it, and neither holds a row:

- the rows of each fold by arm and outcome, which recognise the whole log;
- each fold's residuals, summed by a hash of features so coarse that rounding leaves it alone. A new row's
  residual is independent of those sums, and a row that is in one of them is not.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import Column, Encoder
from truelift.encoding.rows import FOLDS, Rows
from truelift.feedback import InputError
from truelift.hashing import hash_rows
from truelift.means import OUTCOME, Means

_BUCKETS = 2048
_ENOUGH_BITS, _ROUNDED_GROUPS = 20, 8
_MOVED = 0.02  # The share of the rows that may change folds.


@dataclass(frozen=True)
class Watermark:
    """`counts` is shaped (folds, cells) and `sums` (folds, buckets).

    `misfit` is what the test gives on the log itself, through patterns that the model missed.
    """

    counts: Array
    sums: Array
    misfit: float = 0.0

    @classmethod
    def of(cls, encoder: Encoder, rows: Rows, some: Rows, held_out: Means) -> Watermark:
        """`held_out` holds the predictions for `some` of the `rows`."""
        mark = cls(_counts(rows), _sums(encoder, some, held_out)[0].astype(np.float32))
        return replace(mark, misfit=max(0.0, mark._seen(encoder, some, held_out)[0]))

    def check(self, encoder: Encoder, rows: Rows, some: Rows, held_out: Callable[[], Means]) -> None:
        """Refuse a log whose rows are the model's own, in other folds."""
        counts = _counts(rows)
        if counts.shape == self.counts.shape and (counts.sum(axis=0) == self.counts.sum(axis=0)).all():
            # Each row that moves adds two steps to a random walk.
            changed = ((counts - self.counts) ** 2).sum() / 2 > _MOVED * len(rows)
        else:
            share, z = self._seen(encoder, some, held_out())
            changed = z > 4.5 and share > 5 * _MOVED + 3 * self.misfit
        if changed:
            raise InputError(
                "These are rows that the model was fitted on, but their ids or features have changed since, "
                "as by rounding or saving again, so they cannot be held out. Give the log as it was, or fit "
                "again on this one."
            )

    def _seen(self, encoder: Encoder, rows: Rows, held_out: Means) -> tuple[float, float]:
        """About what share of the rows were in another fold of the model's log, and its z-score."""
        sums, squares = _sums(encoder, rows, held_out)
        agreement = (sums * (self.sums.sum(axis=0) - self.sums)).sum(axis=0)
        return agreement.sum() / (squares + 1e-9), agreement.sum() / np.sqrt(agreement @ agreement + 1e-9)


def _counts(rows: Rows) -> Array:
    cells = 4 * (int(rows.arm.max()) + 1)
    return np.bincount(rows.fold.astype(int) * cells + rows.cell, minlength=FOLDS * cells).reshape(FOLDS, -1)


def _sums(encoder: Encoder, rows: Rows, held_out: Means) -> tuple[Array, float]:
    """The residuals by fold and bucket, under random signs; and the sum of their squares."""
    residual = rows.outcome - rows.as_sent(held_out.by_arm(OUTCOME))
    residual = rows.weight * (np.sign(residual) - np.sign(residual).mean() if held_out.numeric else residual)
    hashes = hash_rows(np.column_stack([rows.arm.astype(np.uint8), *_sturdy_bins(encoder, rows.x.bins)]))
    sign, bucket = np.where(hashes >> np.uint64(63), 1, -1), (hashes % np.uint64(_BUCKETS)).astype(int)
    sums = np.bincount(rows.fold.astype(int) * _BUCKETS + bucket, sign * residual, FOLDS * _BUCKETS)
    return sums.reshape(FOLDS, -1), float(residual @ residual)


def _sturdy_bins(encoder: Encoder, bins: Array) -> list[Array]:
    """Labels and whole numbers first, then wide groups of other numbers, until they tell rows apart."""

    def exact(column: Column) -> bool:
        return column.kind == "label" or (column.kind == "number" and not np.any(np.mod(column.edges, 0.5)))  # type: ignore[arg-type]

    chosen, bits = [], 0.0
    for place, column in sorted(enumerate(encoder.binned), key=lambda pair: not exact(pair[1])):
        shares = np.asarray(column.shares)
        group = np.arange(column.size) if exact(column) else (shares.cumsum() - shares) * _ROUNDED_GROUPS
        group = group.astype(np.uint8)
        chosen.append(group[bins[:, place]])
        if (bits := bits - np.log2((np.bincount(group, shares) ** 2).sum())) >= _ENOUGH_BITS:
            break
    return chosen
