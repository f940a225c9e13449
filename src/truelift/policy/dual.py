"""The prices of many limits, by Newton's method on a smoothed dual of the linear programme.

Each row chooses by a softmax of its sends' worth, which makes the dual smooth. Its value, gradient and
Hessian are sums over rows, so they add across shards. The softmax's temperature falls until only a row or so
for each limit is in doubt, and rows whose choice is plain are set aside on the way.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.encoding.rows import PERSON
from truelift.hashing import uniform
from truelift.policy import selection
from truelift.policy.prices import Demands
from truelift.policy.softmax import Point, Smoothed, choices, leads, smoothed_sums
from truelift.tables.shards import ROW, LocalShards, Shards, unpack

T = TypeVar("T")
_SAMPLED_ABOVE, _SAMPLE_SHARE = 60_000, 0.05
_KEPT_ROWS = 5_000
_COOLING, _LEVELS, _STEPS = 4, 26, 60
_PLAIN = 15  # A choice that leads by so many temperatures is set aside.
HIGHEST = 1e3  # Times the largest gain. Only limits that cannot hold together need a higher price.


class Scale(NamedTuple):
    """A `typical` and the `largest` gain, the `people` in a typical row, and what a typical send takes of
    each total, as its `units`."""

    typical: float
    largest: float
    people: float
    units: Array


@dataclass(frozen=True)
class Dual:
    """Frames of `Demands`, and the `room` that is left for them. Under a cap `per_user`, each person's rows
    are next to each other."""

    shards: Shards
    rows: int
    room: Array
    per_user: int | None
    scale: Scale

    @cached_property
    def _in_memory(self) -> Demands | None:
        return Demands.of(self.shards.collect()) if self.rows <= selection.FEW else None

    def gather(self, summarise: Callable[[Demands], T], merge: Callable[[T, T], T]) -> T:
        if self._in_memory is not None:
            return summarise(self._in_memory)
        return self.shards.gather(lambda frame: summarise(Demands.of(frame)), merge)

    def solve(
        self, doubt: float | None = None, start: Point | None = None, coldest: float = 0
    ) -> tuple[Point, Dual]:
        """The prices, and the rows that are near a tie under them.

        It stops with so many rows in `doubt`, or at the `coldest` temperature as a share of a typical gain.
        """
        dual, point = self, start or self._start()
        for _ in range(_LEVELS):
            point, found = dual._newton(point)
            priced = np.count_nonzero(point.prices)
            if found.doubt <= (doubt or 0.5 * priced + 0.1) or not priced or self.is_stuck(point):
                break
            if point.temperature < coldest * self.scale.typical:
                break
            dual = dual._narrowed(point, found.doubt)
            point = point._replace(temperature=point.temperature / _COOLING)
        return point, dual

    def best_gain(self, start: Point) -> tuple[float, Point]:
        """The most that any plan gains, by duality, and the prices that show it."""
        point = self.solve(doubt=self.rows / 100 + 1, start=start, coldest=1e-3)[0]
        limited, cold = np.isfinite(self.room), point._replace(temperature=point.temperature / 1000)
        return float(self.smoothed(cold).value + point.prices[limited] @ self.room[limited]), point

    def is_stuck(self, point: Point) -> bool:
        return bool((point.prices * self.scale.units).max() > HIGHEST * self.scale.largest)

    def _start(self) -> Point:
        """From a sample, as far as its own noise allows."""
        cold = Point(np.zeros(len(self.room)), self.scale.typical / 4)
        if self.rows <= _SAMPLED_ABOVE:
            return cold
        unit, seed = PERSON if self.per_user else ROW, self.rows
        some = self.shards.map(
            lambda f: f.filter(uniform(unpack(f, unit), seed, "dual") < _SAMPLE_SHARE)
        ).keep()
        rows = some.total(len)
        sample = Dual(some, rows, self.room * rows / self.rows, self.per_user, self.scale)
        point = sample.solve(math.sqrt(rows * np.isfinite(self.room).sum()) + 1)[0] if rows else cold
        return cold if self.is_stuck(point) else point

    def smoothed(self, point: Point) -> Smoothed:
        per_user = self.per_user
        return self.gather(lambda demands: smoothed_sums(demands, point, per_user), Smoothed.plus)

    def _newton(self, point: Point) -> tuple[Point, Smoothed]:
        """Damped, so that no price moves by much more than a `radius`, and with none below zero."""
        from scipy.optimize import nnls

        limited = np.isfinite(self.room)
        room, units, temperature = self.room[limited], self.scale.units[limited], point.temperature
        found, radius = self.smoothed(point), 4 * temperature
        for _ in range(_STEPS):
            prices, gradient = point.prices[limited] * units, (room - found.usage[limited]) / units
            hessian = found.hessian[np.ix_(limited, limited)] / np.outer(units, units)
            off = np.where(prices > 0, abs(gradient), -gradient)
            if (off <= 0.05 * (self.scale.people + temperature * hessian.diagonal())).all() or self.is_stuck(
                point
            ):
                break
            damping = (abs(gradient) + 0.01 * self.scale.people) / radius + 1e-9 * hessian.diagonal()
            root = np.linalg.cholesky(hessian + np.diag(damping))
            moved = nnls(root.T, root.T @ prices - np.linalg.solve(root, gradient), maxiter=50 * len(prices))[
                0
            ]
            trial = Point(np.zeros(len(limited)), temperature)
            trial.prices[limited] = moved / units
            there, step = self.smoothed(trial), (trial.prices - point.prices)[limited]
            still_falling = (room - there.usage[limited]) @ step <= 0  # Which rounding cannot hide.
            if still_falling or there.value + room @ step < found.value:
                point, found, radius = trial, there, radius * (4 if still_falling else 1)
            else:
                radius = min(radius, abs(moved - prices).max()) / 4
                if radius < 1e-6 * temperature:
                    break
        return point, found

    def _narrowed(self, point: Point, doubt: float) -> Dual:
        """Without the rows whose choice is plain, if that is most of them."""
        if self.rows <= 2 * _KEPT_ROWS or 1.5 * _PLAIN * doubt > self.rows / 2:
            return self
        per_user = self.per_user
        width = _PLAIN * point.temperature * max(1.0, _KEPT_ROWS / (1.5 * _PLAIN * (doubt + 1)))

        def in_doubt(frame: pl.DataFrame) -> pl.DataFrame:
            demands = Demands.of(frame)
            near = leads(demands, point, per_user) < width
            person = unpack(frame, PERSON)
            return frame.filter(np.isin(person, person[near]) if per_user else near)

        left = self.shards.map(in_doubt).keep()
        rows = left.total(len)
        narrowed = replace(
            self, shards=LocalShards.of(left.collect()) if rows <= selection.FEW else left, rows=rows
        )
        set_aside = self._usage(point.prices) - narrowed._usage(point.prices)
        return replace(narrowed, room=self.room - set_aside)

    def _usage(self, prices: Array) -> Array:
        per_user = self.per_user
        return self.gather(
            lambda demands: demands.usage(choices(demands, prices, per_user), len(prices)), np.add
        )
