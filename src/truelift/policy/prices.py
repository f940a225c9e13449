"""The least shadow prices at which a plan keeps some further limits, found one limit at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from truelift.arrays import Array

T = TypeVar("T")

_CLOSE = 0.001  # The share of a limit that may be left unused.
_ROUNDS, _STEPS = 12, 70
_HIGHEST = 1e15


class _Trial(NamedTuple, Generic[T]):
    prices: Array
    plan: T
    excess: Array


def least_prices(planned: Callable[[Array], tuple[T, Array]], limits: Array, start: Array) -> T | None:
    """`planned` gives the best plan at some prices, and what it uses of each limit. None if none will do.

    The dual of the linear programme is convex, so each price in turn is set to the least that keeps its own
    limit. Later rounds only raise them, and aim a little under, so that they end within all the limits.
    """

    def trial(prices: Array) -> _Trial[T]:
        plan, used = planned(prices)
        return _Trial(prices, plan, used - limits)

    found, tolerance = trial(start), _CLOSE * limits

    def settled(place: int) -> bool:
        return found.excess[place] <= 0 and (
            not found.prices[place] or found.excess[place] >= -20 * tolerance[place]
        )

    for turn in range(2 * _ROUNDS):
        late = turn >= _ROUNDS
        unsettled = [p for p in range(len(limits)) if (found.excess[p] > 0 if late else not settled(p))]
        if not unsettled or (turn and len(limits) == 1):
            break
        for place in unsettled:
            slack = tolerance[place] * (len(limits) > 1) * 2 ** max(0, turn - _ROUNDS)
            found = _one_price(trial, found, place, slack, tolerance[place])
    return found.plan if (found.excess <= 0).all() else None


def _one_price(
    trial: Callable[[Array], _Trial[T]], start: _Trial[T], place: int, slack: float, tolerance: float
) -> _Trial[T]:
    """Bracket it from the `start`, then close in, by the secant and by halves in turn."""

    def at(price: float) -> _Trial[T]:
        return trial(np.where(np.arange(len(start.prices)) == place, price, start.prices))

    def over(found: _Trial[T]) -> float:
        return float(found.excess[place] + slack)

    low, high, factor = start, start, 1.05
    while over(high) > 0:
        if high.prices[place] > _HIGHEST:
            return high
        low, high, factor = high, at(high.prices[place] * factor or 1.0), min(factor**4, 100)
    while over(low) <= 0:
        if not low.prices[place]:
            return low
        high, low, factor = low, at(low.prices[place] / factor if factor < 100 else 0.0), factor**4
    for step in range(_STEPS):
        # One row can tip it, so near the limit a close price will do. Many equal rows need a closer one.
        narrow = high.prices[place] <= (1 + 5 * _CLOSE) * low.prices[place]
        if over(high) >= -tolerance * (20 if narrow else 1):
            break
        share = (
            0.5 if step % 2 else np.clip((over(low) + tolerance / 2) / (over(low) - over(high)), 0.02, 0.98)
        )
        middle = at(low.prices[place] + share * (high.prices[place] - low.prices[place]))
        low, high = (middle, high) if over(middle) > 0 else (low, middle)
    return high
