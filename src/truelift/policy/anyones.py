"""`allocate`: the best sends from anyone's scores, by the rule that plans use."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from truelift.arrays import Array
from truelift.encoding.rows import PERSON
from truelift.feedback import InputError, quoted
from truelift.hashing import hash_text
from truelift.menu import Menu
from truelift.policy.allocation import solve
from truelift.policy.budget import Budget
from truelift.policy.candidates import Candidates, eligible, offer_type, untied
from truelift.policy.constraints import Constraints
from truelift.policy.prices import Demands
from truelift.policy.programme import Programme, cutoff_at
from truelift.spelling import values
from truelift.tables.shards import LocalShards, batch_rows
from truelift.tables.table import Source


def allocate(
    profit: ArrayLike,
    budget: Budget,
    *,
    spend: ArrayLike | None = None,
    user: Source = None,
    group: Source = None,
    allowed: ArrayLike | None = None,
    harm: Mapping[str, ArrayLike] | None = None,
    seed: int = 0,
) -> Array:
    """The most profitable sends within a budget, from anyone's scores.

    Args:
        profit: The expected profit of each send, shaped (rows,) or (rows, offers).
        budget: The limits. Its `cap` names the offers by their numbers.
        spend: The expected spend of each send, in the same shape.
        user: Each row's user, for `per_user`.
        group: Each row's group, for `spend_by`.
        allowed: Which sends may be made, in the shape of `profit`. It stands for `exclude` and `eligible`.
        harm: What each send adds to each guardrail that has a limit, in the same shape.
        seed: Breaks ties.

    Returns:
        Each row's offer, numbered from 1, or 0 for no send.

    Examples:
        >>> tl.allocate([3.0, -1.0, 2.0, 0.5], tl.Budget(count=2)).tolist()
        [1, 0, 1, 0]
    """
    if (spend is None and budget.on_money) or (user is None and budget.per_user):
        raise InputError("Give spend= for a limit on money, and user= for a limit for each user.")
    if budget.exclude or budget.eligible or (budget.spend_by is None) != (group is None):
        raise InputError("There are no columns here. Give allowed= for exclusions, and group= with spend_by.")
    if lacking := budget.guardrail_limits.keys() - (harm or {}).keys():
        raise InputError(f"Give harm= for {quoted(sorted(lacking))}, which has a limit.")
    if budget.overspend_risk:
        raise InputError("overspend_risk needs a model's chances. Use plan, or leave it out.")
    profits = np.asarray(profit, float)
    spends = np.zeros_like(profits) if spend is None else np.asarray(spend, float)
    if (
        spends.shape != profits.shape
        or not (np.isfinite(profits).all() and np.isfinite(spends).all())
        or (spends < 0).any()
    ):
        raise InputError("Give profit and spend in one shape, with no gaps and no negative spend.")
    if profits.ndim == 1:
        profits, spends = profits[:, None], spends[:, None]
    users = hash_text(values.text(pl.Series(user))) if budget.per_user else None

    harms = [_shaped(np.asarray((harm or {})[name], float), profits) for name in budget.guardrail_limits]
    constraints = Constraints(budget, Menu([str(1 + offer) for offer in range(profits.shape[1])]))
    constraints.check()
    if (groups := constraints.group(lambda _: pl.Series(group))) is not None:
        constraints.check_groups(pl.Series(group).unique())
    masks = [constraints.allowed(lambda _: pl.Series(), groups, len(profits))]
    masks.append(None if allowed is None else _shaped(np.asarray(allowed, bool), profits))
    limits, size = budget.limits(len(profits)), batch_rows(100)

    def candidates(start: int) -> pl.DataFrame:
        part = slice(start, start + size)
        rows = np.arange(len(profits[part])) + start
        gain = untied(profits[part], rows, seed)
        for mask in masks:
            gain = eligible(gain, profits[part], spends[part], budget, None if mask is None else mask[part])
        sends = Candidates(gain.T, spends[part].T, rows, None if users is None else users[part])
        if not limits.many:
            return sends.frame()
        added = np.reshape([by_row[part].T for by_row in harms], (len(harms), *sends.gain.shape))
        return Demands(sends, rows, np.full(len(rows), -1) if groups is None else groups[part], added).frame()

    starts = range(0, max(len(profits), 1), size)
    frames = [candidates(start) for start in starts]
    shards = LocalShards(lambda: frames)
    shards = shards.regroup(PERSON) if budget.per_user else shards
    prices = None
    if limits.many:
        prices = Programme.of(
            shards, constraints.bounds(limits), budget.per_user, constraints.names
        ).exactly()
    cutoff = cutoff_at(prices) if prices else solve(shards, limits)

    def decided(frame: pl.DataFrame) -> pl.DataFrame:
        sends = prices.candidates(Demands.of(frame)) if prices else Candidates.of(frame)
        return pl.DataFrame({"row": sends.row, "offer": cutoff.decide(sends, budget.per_user)})

    chosen = np.zeros(len(profits), offer_type(profits.shape[1]))
    for frame in shards.map(decided):
        chosen[frame["row"].to_numpy()] = frame["offer"].to_numpy()
    return chosen


def _shaped(given: Array, profits: Array) -> Array:
    if given.size != profits.size or len(given) != len(profits) or not np.isfinite(given).all():
        raise InputError("Give allowed and harm in the shape of profit, with no gaps.")
    return given.reshape(profits.shape)
