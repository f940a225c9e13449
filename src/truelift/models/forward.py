"""Which periods prove a plan, and by which fits. With periods, a promise is proven forward in time."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from truelift.arrays import Array
from truelift.encoding.periods import Periods
from truelift.encoding.rows import Rows
from truelift.models.drift import Outlook
from truelift.models.fold import Fold

_MOST_SHARE = 0.25  # Of the people, that prove a plan. The earlier fit needs the rest.
_LEAST_ROWS = 40  # Of each arm, for the earlier fit.
_BORROWED = 0.02  # The weight of a period that only lends what the proving ones lack.


@dataclass(frozen=True)
class Forward:
    """What a model knows of its log's periods.

    Attributes:
        last: The order of the latest.
        first_proving: That of the first of the recent ones, which prove a plan.
        earlier: Folds fitted on the periods before those. None where they were too few.
        decay: How much a period counted beside the next one.
        outlook: For the effect in the next period.
        payouts: For what its sends are paid.
    """

    last: float
    first_proving: float
    earlier: list[Fold] | None
    decay: float
    outlook: Outlook
    payouts: Outlook


def first_proving(rows: Rows, periods: Periods, decay: float) -> tuple[int, bool]:
    """The place of the first proving period, and whether those before it are enough to fit on."""
    people = periods.people * periods.usable
    share = min(_MOST_SHARE, max(1.0, 0.5 / (1 - decay + 1e-9)) / np.count_nonzero(people))
    recent = int(np.flatnonzero(people[::-1].cumsum()[::-1] >= 0.9 * share * people.sum())[-1])
    place, arms = periods.of_rows(rows), periods.present.shape[1]
    for first in range(max(recent, 1), int(np.flatnonzero(people)[-1]) + 1):
        before = place < first
        if np.bincount(rows.arm[before], minlength=arms).min() >= _LEAST_ROWS and rows.bought[before].any():
            return first, True
    return recent, False


@dataclass(frozen=True)
class Proof:
    """How much each period counts in the estimates.

    An offer that the `proving` periods lack is valued by the latest that had it, and the later outcome by
    those that were followed up. Such a period has a small `weight`, and its scores are scaled up to match.

    Attributes:
        by_offer: Scales each offer's effect, shaped (periods, offers).
        later: Scales the evidence on the later outcome.
    """

    proving: Array
    weight: Array
    by_offer: Array
    later: Array

    @classmethod
    def each_alone(cls, periods: Periods) -> Proof:
        """For estimates within each period."""
        later = np.divide(
            periods.people, periods.followed, np.zeros(len(periods)), where=periods.followed > 0
        )
        return cls(periods.usable, np.ones(len(periods)), 1.0 * periods.tested, later)

    @classmethod
    def of(cls, periods: Periods, proving: Array, decay: float, *, one_campaign: bool) -> Proof:
        """With `one_campaign`, the weights add up to as many people as a proving period had."""
        tested, people = periods.tested, periods.people
        proving = proving & periods.usable if (proving & periods.usable).any() else periods.usable
        valuing = tested & proving[:, None]
        valuing |= tested & ~valuing.any(axis=0) & (tested[::-1].cumsum(axis=0)[::-1] <= 2)
        followed = periods.usable * (periods.followed > 0) * decay ** np.arange(len(periods))[::-1]
        followed = followed * proving if (periods.followed == people)[proving].all() else followed
        followed *= followed >= 0.02 * followed.max()
        weight = np.where(proving, 1.0, _BORROWED * (valuing.any(axis=1) | (followed > 0)))
        whole = weight @ people / weight.clip(min=1e-300) * (weight > 0)
        by_offer = valuing * whole[:, None] / (people @ valuing)
        later = followed * whole / max(followed @ periods.followed, 1e-300)
        typical = people[proving] @ people[proving] / people[proving].sum()
        return cls(proving, weight * (typical / (weight @ people) if one_campaign else 1), by_offer, later)
