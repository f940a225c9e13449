"""Each row's choice at some prices: plain, or smoothed by a softmax for Newton's method."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from truelift.arrays import Array, compiled
from truelift.policy.constraints import CAPS, REACH, SENDS, SPEND
from truelift.policy.prices import Demands


class Point(NamedTuple):
    prices: Array
    temperature: float


class Smoothed(NamedTuple):
    """The smoothed dual's `value`, the expected `usage`, the `hessian`, and how many rows are in `doubt`."""

    value: float
    usage: Array
    hessian: Array
    doubt: float

    def plus(self, other: Smoothed) -> Smoothed:
        return Smoothed(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))  # type: ignore[operator]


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


def smoothed_sums(demands: Demands, point: Point, per_user: int | None) -> Smoothed:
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
