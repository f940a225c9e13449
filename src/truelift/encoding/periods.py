"""A log's periods, and which offers each one tested. A log without any is one period."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.arms import Arms
from truelift.campaigns.observing import PERIOD, PERIOD_LABEL
from truelift.encoding.rows import Rows
from truelift.feedback import InputError, notice, quoted
from truelift.spelling import periods

MOST_PERIODS = 250
_LEAST_ROWS = 5  # An arm with fewer in a period is absent from it.


@dataclass(frozen=True)
class Periods:
    """Each one's `order` and label, its `people`, how many of them were `followed` past the window, and which
    arms were `present` with what `shares` of the people, shaped (periods, arms)."""

    order: Array
    labels: list[str]
    people: Array
    followed: Array
    present: Array
    shares: Array

    @classmethod
    def of(cls, frame: pl.DataFrame, rows: Rows, arms: Arms, column: str | None) -> Periods:
        order, labels, place, count = np.zeros(1), [""], np.zeros(len(rows), int), 1 + len(arms.offers)
        if column:
            named = frame[PERIOD, PERIOD_LABEL].unique().sort(PERIOD, PERIOD_LABEL)
            periods.check_ordered(named[PERIOD_LABEL], column)
            named = named.unique(PERIOD, keep="first", maintain_order=True)
            order, labels = named[PERIOD].to_numpy(), named[PERIOD_LABEL].to_list()
            place = order.searchsorted(np.asarray(rows.period))
        if len(order) > MOST_PERIODS:
            raise InputError(
                f"Column {column!r} has {len(order):,} periods, and the limit is {MOST_PERIODS}. Give the "
                "week or the campaign as --period, or keep the latest."
            )
        sizes = np.bincount(place * count + rows.arm, minlength=len(order) * count).reshape(-1, count)
        followed = 0 * rows.weight if rows.later is None else rows.weight * ~np.isnan(rows.later)
        people, followed = (np.bincount(place, weight) for weight in (rows.weight, followed))
        by_arm = np.bincount(place * count + rows.arm, rows.weight, sizes.size).reshape(sizes.shape)
        return cls(
            order,
            labels,
            people,
            followed,
            (sizes >= _LEAST_ROWS) | (len(order) == 1),
            by_arm / people.clip(min=1e-300)[:, None],
        )

    def __len__(self) -> int:
        return len(self.order)

    @cached_property
    def tested(self) -> Array:
        """Which offers each period compared with a control, shaped (periods, offers)."""
        return self.present[:, 1:] & self.present[:, :1]

    @cached_property
    def usable(self) -> Array:
        """Which periods tested any offer."""
        return self.tested.sum(axis=1) > 0

    def of_rows(self, rows: Rows) -> Array:
        """Each row's place among them."""
        if rows.period is None:
            return np.zeros(len(rows), int)
        return self.order.searchsorted(rows.period).clip(max=len(self) - 1)

    def check(self, offers: list[str]) -> None:
        """Refuse an offer that no period tested, and say which periods tested none."""
        if untested := [
            offer for offer, ever in zip(offers, self.tested.sum(axis=0), strict=True) if not ever
        ]:
            raise InputError(
                f"No period has both {quoted(untested)} and a control, so its effect cannot be told from the "
                "season's. Leave it out with --offer, or give the next campaign a random holdout."
            )
        if idle := [label for label, some in zip(self.labels, self.usable, strict=True) if not some]:
            notice(f"Period {quoted(idle)} lacks a control or an offer, so estimates leave it out.")
