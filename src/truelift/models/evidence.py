"""What held-out rows showed along each feature, kept so that a model can be explained without its log.

Each feature is cut into a few groups, and only their totals are kept. Profit is linear in the means, so the
same totals serve any margin and cost.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import MISSING, Column, Encoder
from truelift.encoding.rows import Rows, has_repeats
from truelift.means import OUTCOME, Means

GROUPS = 9  # A feature's blanks are group 0.
_GROUP_ROWS = 150  # Of the smallest arm, that a group should have on average.
_LEAST_ROWS = 20  # A smaller group is not kept, as its totals would say too much of its people.


def grouping(column: Column, groups: int) -> Array:
    """Each bin's group: a number's quantile, or a label's place by how common it is. The rarer share one."""
    shares = np.asarray(column.shares)
    if column.edges is None:
        group = (1 + np.argsort(np.argsort(-shares * (np.arange(column.size) > 1), kind="stable"))).clip(
            max=groups
        )
        group[1] = groups
    elif column.size - 1 <= groups:
        group = np.arange(column.size)
    else:
        known = np.r_[0, shares[1:]] / max(shares[1:].sum(), 1e-12)
        group = (1 + (known.cumsum() - known / 2) * groups).astype(int).clip(1, groups)
    group[MISSING] = 0
    return group


@dataclass(frozen=True)
class Evidence:
    """Each array begins with (features, groups). There is one more feature, whose group 0 has every row.

    Attributes:
        groups: How many each feature was cut into, besides blanks.
        shares: Of the people.
        predicted: The mean held-out prediction, by arm and quantity.
        residuals: What the doubly robust score adds to that.
        covariances: Of those residuals, between the quantities of each arm.
    """

    groups: int
    shares: Array
    predicted: Array
    residuals: Array
    covariances: Array

    @classmethod
    def of(cls, encoder: Encoder, rows: Rows, held_out: Means) -> Evidence:
        """The `rows` must have their propensities."""
        groups = int(
            np.clip(np.bincount(rows.arm, minlength=1 + held_out.offers).min() // _GROUP_ROWS, 2, GROUPS - 1)
        )
        columns = zip(encoder.binned, rows.x.bins.T, strict=True)
        groupings = chain((grouping(c, groups)[bins] for c, bins in columns), [np.zeros(len(rows), int)])
        return cls.by_groups(groups, rows, held_out, groupings)

    @classmethod
    def by_groups(cls, groups: int, rows: Rows, held_out: Means, groupings: Iterable[Array]) -> Evidence:
        """Each of the `groupings` gives every row's group, and takes the place of a feature."""
        from scipy.sparse import csr_array

        arms, observed = 1 + held_out.offers, rows.observed()
        by_name = {
            q: observed[q] - rows.as_sent(held_out.by_arm(q)) for q in held_out.quantities if q in observed
        }
        for later in held_out.quantities[len(by_name) :]:  # A known share of the outcome's effect is lost.
            uplift = held_out.uplift[:, 0]
            by_name[later] = (
                by_name[OUTCOME] * held_out.gain(later, 0) / np.where(uplift == 0, np.inf, uplift)
            )
        errors = np.column_stack([*by_name.values()])
        errors *= (rows.weight / rows.own_propensity)[:, None]
        predicted = (
            np.column_stack([np.ones(len(rows)), held_out.values.reshape(len(rows), -1)])
            * rows.weight[:, None]
        )
        clustered, squares = has_repeats(rows.cluster), _products(errors)

        def summed(cell: Array, cells: int, values: Array) -> Array:
            return (
                csr_array((np.ones(len(cell)), cell, np.arange(len(cell) + 1)), (len(cell), cells)).T @ values
            )

        def totals(group: Array) -> tuple[Array, ...]:
            cell, size = group * arms + rows.arm, GROUPS * arms
            if clustered:
                units, unit = np.unique(rows.cluster_number * size + cell, return_inverse=True)
                products = summed(units % size, size, _products(summed(unit, len(units), errors)))
            else:
                products = summed(cell, size, squares)
            people, sums = np.split(summed(group, GROUPS, predicted), [1], axis=1)
            smallest_arm = np.bincount(cell, minlength=size).reshape(GROUPS, arms).min(axis=1, keepdims=True)
            kept = (np.bincount(group, minlength=GROUPS)[:, None] >= _LEAST_ROWS) & (smallest_arm > 1)
            each, shape = kept / people.clip(min=1e-300), (GROUPS, arms, errors.shape[1])
            return (
                (kept * people)[:, 0] / rows.weight.sum(),
                (sums * each).reshape(shape),
                summed(cell, size, errors).reshape(shape) * each[:, :, None],
                products.reshape(*shape, -1) * each[:, :, None, None] ** 2,
            )

        parts = map(totals, groupings)
        shares, means, residuals, covariances = (
            np.array(part, np.float32) for part in zip(*parts, strict=True)
        )
        return cls(groups, shares, means, residuals, covariances)


def _products(errors: Array) -> Array:
    return (errors[:, :, None] * errors[:, None]).reshape(len(errors), -1)
