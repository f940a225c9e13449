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

from truelift.arrays import Array, compiled
from truelift.encoding.rows import PERSON
from truelift.hashing import uniform
from truelift.policy import selection
from truelift.policy.constraints import CAPS, REACH, SENDS, SPEND
from truelift.policy.prices import Demands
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


class Smoothed(NamedTuple):
    """The smoothed dual's `value`, the expected `usage`, the `hessian`, and how many rows are in `doubt`."""

    value: float
    usage: Array
    hessian: Array
    doubt: float

    def plus(self, other: Smoothed) -> Smoothed:
        return Smoothed(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))  # type: ignore[operator]


class Point(NamedTuple):
    prices: Array
    temperature: float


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
        return self.gather(lambda demands: _smoothed(demands, point, per_user), Smoothed.plus)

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


def choices(demands: Demands, prices: Array, per_user: int | None) -> Array:
    """Each row's offer at these prices, from 1, or 0 for no send."""
    offer, worth = replace(demands.sends, gain=demands.worth(prices)).best(0.0, per_user)
    return offer * (worth > 0)


def leads(demands: Demands, point: Point, per_user: int | None) -> Array:
    """By how much each row's best choice is worth more than its next best."""
    worth = demands.worth(point.prices)
    best = floors(demands, worth, point.temperature, per_user)
    second = np.full(len(best), -np.inf)
    for other in worth:
        best, second = np.maximum(best, other), np.maximum(second, np.minimum(best, other))
    return best - second


def floors(demands: Demands, worth: Array, temperature: float, per_user: int | None) -> Array:
    """What a send must be worth: the price of a place among its person's, or else nothing."""
    floor = np.zeros(len(demands))
    if per_user:
        inclusive = temperature * np.logaddexp.reduce(worth / temperature, axis=0)
        _person_prices(inclusive, _people_starts(demands), per_user, temperature, floor)
    return floor


def _people_starts(demands: Demands) -> Array:
    person = np.asarray(demands.sends.person)
    return np.flatnonzero(np.r_[True, person[1:] != person[:-1], len(person) > 0])


def _smoothed(demands: Demands, point: Point, per_user: int | None) -> Smoothed:
    worth, totals = demands.worth(point.prices), len(point.prices)
    floor = floors(demands, worth, point.temperature, per_user)
    starts = _people_starts(demands) if per_user else np.arange(len(demands) + 1)
    usage, hessian, people = np.zeros(totals), np.zeros((totals, totals)), np.array(demands.people)
    takes = np.ascontiguousarray(demands.sends.spend), demands.group, demands.harm
    value, doubt = _softmax_sums(
        np.ascontiguousarray(worth),
        *takes,
        people,
        floor,
        starts,
        per_user or 0,
        point.temperature,
        usage,
        hessian,
    )
    return Smoothed(value, usage, hessian / point.temperature, doubt)


@compiled
def _person_prices(inclusive: Array, starts: Array, cap: int, temperature: float, floor: Array) -> None:
    """For each person, by bisection, the least price at which at most `cap` sends are expected."""
    for person in range(len(starts) - 1):
        rows = inclusive[starts[person] : starts[person + 1]]
        if len(rows) <= cap:
            continue
        ranked = np.sort(rows)[::-1]
        if ranked[cap] < -30 * temperature:
            continue
        middle = (ranked[cap - 1] + ranked[cap]) / 2
        low, high = middle - 12 * temperature, middle + 12 * temperature
        for _ in range(30 * (ranked[cap - 1] - ranked[cap] < 60 * temperature)):
            excess = 0.0
            for place, worth in enumerate(ranked):
                if worth < ranked[cap] - 30 * temperature:
                    break
                side = 1.0 if place >= cap else -1.0  # Each tail by itself, so that none is lost to rounding.
                excess += side / (1 + math.exp(side * (middle - worth) / temperature))
            low, high = (middle, high) if excess > 0 else (low, middle)
            middle = (low + high) / 2
        floor[starts[person] : starts[person + 1]] = max(middle, 0.0)


@compiled
def _softmax_sums(
    worth: Array,
    spend: Array,
    group: Array,
    harm: Array,
    people: Array,
    floor: Array,
    starts: Array,
    cap: int,
    temperature: float,
    usage: Array,
    covariance: Array,
) -> tuple[float, float]:
    """Adds the mean and the covariance of what each row takes of the totals, as `Demands.uses` has it.

    A person's own price moves with the others, which takes a Schur complement off the covariance.
    """
    offers, harms, totals = len(worth), len(harm), len(usage)
    place, amount = np.empty((offers, 5 + harms), np.int64), np.empty((offers, 5 + harms))
    chance, with_floor, value, doubt = np.empty(offers), np.zeros(totals), 0.0, 0.0
    for offer in range(offers):
        place[offer, :4], amount[offer, :4] = (SENDS, SPEND, REACH, CAPS + offer), (1.0, 0.0, -1.0, 1.0)
        place[offer, 5:] = np.arange(totals - harms, totals)
    for person in range(len(starts) - 1):
        floor_variance = 0.0
        for row in range(starts[person], starts[person + 1]):
            best, total = max(floor[row], worth[:, row].max()), 0.0
            for offer in range(offers):
                lag = (best - worth[offer, row]) / temperature
                chance[offer] = math.exp(-lag) if lag < 30 else 0.0
                total += chance[offer]
            unsent = math.exp((floor[row] - best) / temperature)
            total += unsent
            value += people[row] * (best - floor[row] + temperature * math.log(total))
            doubt += 1 - 1 / total
            for offer in range(offers):
                chance[offer] /= total
                if not chance[offer]:
                    continue
                amount[offer, 1], amount[offer, 4] = spend[offer, row], spend[offer, row] * (group[row] >= 0)
                place[offer, 4] = CAPS + offers + group[row]
                for guardrail in range(harms):
                    amount[offer, 5 + guardrail] = harm[guardrail, offer, row]
                for slot in range(5 + harms):
                    mean = people[row] * chance[offer] * amount[offer, slot]
                    usage[place[offer, slot]] += mean
                    if floor[row] > 0:
                        with_floor[place[offer, slot]] += mean * unsent / total
            if total < 1 + 1e-7 and not floor[row]:
                continue
            floor_variance += people[row] * unsent / total * (1 - unsent / total) * (floor[row] > 0)
            for first in range(offers):
                for second in range(offers if chance[first] else 0):
                    weight = people[row] * chance[first] * ((first == second) - chance[second])
                    for i in range(5 + harms if weight else 0):
                        for j in range(5 + harms):
                            covariance[place[first, i], place[second, j]] += (
                                weight * amount[first, i] * amount[second, j]
                            )
        if starts[person + 1] > starts[person] and floor[starts[person]] > 0:
            value += people[starts[person]] * cap * floor[starts[person]]
            if floor_variance > 1e-9:
                covariance -= np.outer(with_floor, with_floor) / floor_variance
            with_floor[:] = 0
    return value, doubt
