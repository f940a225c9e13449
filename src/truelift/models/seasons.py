"""A log's periods made alike, so that a model which knows no period can learn from them all."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from truelift.arrays import Array
from truelift.encoding.periods import Periods
from truelift.encoding.rows import Rows

_MOST_CHANGE = 4.0


def levelled(rows: Rows, unsent: Array, periods: Periods) -> Rows:
    """As if every period had the same outcome without the offer, which is expected to be `unsent`.

    An offer that ran only in a busy season would otherwise get the credit for it.
    """
    place = periods.of_rows(rows)
    level = np.bincount(place, rows.weight * unsent) / np.bincount(place, rows.weight).clip(min=1e-300)
    overall = np.average(unsent, weights=rows.weight)
    busy = np.clip(level / overall if overall else level**0, 1 / _MOST_CHANGE, _MOST_CHANGE)[place]
    if rows.amount is not None:
        return replace(rows, amount=rows.amount / busy)
    if overall > 0.5:  # It is the rarer outcome that a season multiplies.
        event, busy = (
            ~rows.bought,
            np.clip((1 - level) / (1 - overall), 1 / _MOST_CHANGE, _MOST_CHANGE)[place],
        )
    else:
        event = rows.bought
    cell = place * periods.present.shape[1] + rows.arm
    rate = (np.bincount(cell, rows.weight * event) / np.bincount(cell, rows.weight).clip(min=1e-300))[cell]
    rest = (1 - rate / busy).clip(min=0.05) / (1 - rate).clip(min=0.05)
    return replace(rows, weight=rows.weight * np.where(event, 1 / busy, rest))


def recent(rows: Rows, periods: Periods, decay: float, before: int) -> Rows:
    """The rows of the periods `before` one, each period counting `decay` times the next."""
    age = before - 1 - periods.of_rows(rows)
    weight = decay ** age.clip(min=0) * (age >= 0)
    # An offer that has not run lately keeps enough of its rows to be learned from.
    newest = np.array([weight[rows.arm == arm].max(initial=0) for arm in range(periods.present.shape[1])])
    weight = weight * (0.3 / newest.clip(min=1e-300)).clip(min=1)[rows.arm]
    return replace(rows, weight=rows.weight * weight)[weight > 0.01]
