"""What each limit costs a plan, by the model's own scores."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from truelift.campaigns.observing import KEY
from truelift.display import Block, Form, figure
from truelift.encoding.rows import PERSON
from truelift.policy.audience import Audience
from truelift.policy.budget import Limits
from truelift.policy.constraints import REACH, SENDS, SPEND
from truelift.policy.dual import Point
from truelift.policy.programme import Programme
from truelift.policy.rule import Rule

_SAMPLE_ROWS = 20_000


@dataclass(frozen=True)
class LimitCost:
    """A limit by its `name`, what is `used` of it, its shadow `price` for one more unit, and the profit that
    is `forgone` for keeping it while the others stand. The last two are the model's opinion."""

    name: str
    limit: float
    used: float
    price: float
    forgone: float


def costs(rule: Rule, limits: Limits, audience: Audience) -> list[LimitCost]:
    """What is forgone comes from planning a sample again without each limit in turn."""
    constraints, reading, prices = rule.valuation.constraints, audience.table.reading, rule.valuation.prices
    if not prices:
        return []
    used, bounds = rule.usage(audience.scored, reading), constraints.bounds(limits)
    given = constraints.bounds(rule.valuation.budget.limits(audience.people))
    sample = audience.thinned(_SAMPLE_ROWS, PERSON if limits.per_user else KEY).scored
    room = bounds - rule.usage(sample, reading, explored=True)
    dual = Programme.of(
        rule.contest(sample, reading, many=True), room, limits.per_user, constraints.names
    ).dual
    start = Point(prices.by_total, dual.scale.typical / 64)
    within_all, found = dual.best_gain(start)[0], []
    for place in np.flatnonzero(np.isfinite(given)):
        forgone, price, others = 0.0, float(prices.by_total[place]), np.arange(len(room)) != place
        if price:
            lifted = replace(dual, room=np.where(others, room, math.inf))
            forgone = max(lifted.best_gain(start._replace(prices=start.prices * others))[0] - within_all, 0.0)
        # A guardrail is planned in the model's own units, which held-out rows have corrected.
        ratio = given[place] / bounds[place] if bounds[place] and place not in (SENDS, SPEND) else 1.0
        sign = -1 if place == REACH else 1
        name = constraints.names[place].total
        found.append(
            LimitCost(
                name, float(sign * given[place]), float(sign * ratio * used[place]), price / ratio, forgone
            )
        )
    return found


def tabulated(found: list[LimitCost], money: Form = figure) -> Block:
    def count(value: float) -> str:
        return f"{value:,.0f}" if value % 1 == 0 else figure(value)

    rows = [
        (
            cost.name,
            count(cost.limit),
            count(cost.used),
            *(map(money, (cost.price, cost.forgone)) if cost.price else ("", "")),
        )
        for cost in found
    ]
    note = "By the model, a unit of slack would earn the price, and lifting that limit alone what it costs."
    return Block("What each limit costs", ("", "limit", "used", "price", "costs"), rows, [note])
