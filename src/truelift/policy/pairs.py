"""The best offers over every user-item pair, a block of users at a time."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from truelift.arrays import Array
from truelift.economics import Incentive
from truelift.encoding.rows import identity
from truelift.feedback import InputError, counted, quoted
from truelift.models.model import Model, fitted
from truelift.policy.audience import Audience, open_audience
from truelift.policy.budget import Budget
from truelift.policy.planning import Plan, plan_scored
from truelift.policy.rule import Rule
from truelift.policy.valuation import Prospects, Valuation, money_in
from truelift.spelling import dates, values
from truelift.spelling.values import Reading
from truelift.tables.shards import ROW, LocalShards, Shards, batch_rows
from truelift.tables.table import Source, Table, open_table

MAX_ITEMS = 1_000_000


def plan_pairs(
    model: Model,
    users: Source,
    items: Source,
    incentive: Incentive,
    budget: Budget | None = None,
    *,
    as_of: str | dt.date | None = None,
    accept_shift: bool = False,
    seed: int = 0,
    reading: Reading | None = None,
) -> Plan:
    """`plan` over all pairs of a table of users and a table of items, which are never joined in memory.

    Each column that the model needs comes from whichever table has it. The plan's table holds the
    chosen pairs alone, and `row` counts the pairs user by user. A budget's share is of all the pairs.

    Args:
        model: A model fitted with `user` (or `id`) and `item`.
        users: One row for each user.
        items: One row for each item.
        incentive: A `Coupon` or `Cash`.
        budget: The limits.
        seed: Breaks ties.
        as_of: The column or date from which ages are counted. By default, the log's.
        accept_shift: Go on with an audience that looks broken.
        reading: Settles what a file leaves ambiguous.

    Returns:
        The plan.

    Examples:
        >>> from truelift.datasets.simulator import Scenario, simulate
        >>> log = simulate(Scenario(6000, shape="ids", effect=2)).log
        >>> roles = dict(treatment="arm", engagement="engaged", outcome="bought", user="user", item="item")
        >>> users, items = log.select("user").unique(), log.select("item").unique()
        >>> pairs_model = tl.fit(tl.Campaign(log, **roles))
        >>> tl.plan_pairs(pairs_model, users, items, tl.Coupon(margin=1), tl.Budget(count=30)).sent
        30
    """
    model = fitted(model).at(as_of)
    valuation, roles = Valuation.of(model, incentive, budget, seed), model.layout.roles
    needs = list(dict.fromkeys([*model.layout.encoder.inputs, *roles.identifiers, *valuation.columns]))
    sides = open_table(users, needs, reading), open_table(items, needs, reading)
    if not (roles.person and roles.item):
        raise InputError("Pairs need a model fitted with --user (or --id) and --item.")
    for side, name, word in zip(sides, (roles.person, roles.item), ("users", "items"), strict=True):
        _refuse_repeats(side, *side.find([name], f", so it cannot be the {word}"))
    if both := [name for name in needs if all(side.has(name) for side in sides)]:
        raise InputError(f"Both the users and the items have {quoted(both)}. Keep each in one table.")
    table = open_audience(model, _crossed(model, *sides, needs, incentive), valuation.columns, None)
    limits = valuation.budget
    hopeful = replace(valuation, budget=replace(limits, spend=None, overspend_risk=None, min_roi=None))

    least = -1e30 if limits.min_sends else 0

    def promising(frame: pl.DataFrame) -> Array:
        """Without a limit on money, no pair past a user's cap can be chosen."""
        sends = hopeful.candidates(Prospects.of(frame, valuation, table.given), model.ranking)
        return (
            sends.best(0.0, None if limits.on_money or limits.limits(1).many else limits.per_user)[1] > least
        )

    audience = Audience.of(model, table, valuation, accept_shift=accept_shift, shortlist=promising)
    return replace(plan_scored(model, audience, Rule(valuation, model.ranking)), sent_only=True)


def _refuse_repeats(side: Table, name: str) -> None:
    if not isinstance(shards := side.read([name]), LocalShards):
        raise InputError("On Spark, plan on users.crossJoin(items), which streams by itself.")
    ids = shards.map(lambda frame: pl.DataFrame({"id": identity(frame, [name])})).collect()
    if repeats := len(ids) - ids.n_unique():
        raise InputError(f"{side.name} repeats a {name!r} on {counted(repeats)}. Keep one row for each.")


def _typed(model: Model, side: Table, needs: list[str], incentive: Incentive) -> Shards:
    """Numbers and dates are read once for each user and item, and not once for each pair."""
    encoder = model.layout.encoder
    kinds = dict.fromkeys(encoder.inputs, "date") | {c.name: c.kind for c in encoder.columns}
    names, reading = [name for name in needs if side.has(name)], side.reading

    def typed(column: pl.Series) -> pl.Series:
        if column.name in incentive.columns and column.name not in kinds:
            return pl.Series(column.name, money_in(column, reading))
        if kinds.get(column.name) in ("date", "age"):
            return dates.moments(column, reading).alias(column.name)
        return values.numbers(column, reading) if kinds.get(column.name) == "number" else column

    return side.read(names).map(lambda frame: pl.DataFrame([typed(column) for column in frame]))


def _crossed(model: Model, users: Table, items: Table, needs: list[str], incentive: Incentive) -> Table:
    people, goods = (_typed(model, side, needs, incentive) for side in (users, items))
    assert isinstance(people, LocalShards)
    if (size := goods.total(len)) > MAX_ITEMS:
        raise InputError(f"There are over {MAX_ITEMS:,} items, which is the limit. Shortlist them first.")
    catalogue, block = goods.collect().drop(ROW), max(1, batch_rows(len(needs)) // max(size, 1))

    def frames(wanted: list[str]) -> Iterator[pl.DataFrame]:
        for frame in people:
            for start in range(0, max(len(frame), 1), block):
                pairs = frame.slice(start, block).join(catalogue, how="cross", maintain_order="left_right")
                yield pairs.select(
                    (pl.col(ROW) - 1) * size + pl.int_range(pl.len()) % max(size, 1) + 1, *pairs[wanted]
                )

    columns = [name for name in needs if users.has(name) or items.has(name)]
    paths = [*users.paths, *items.paths]
    return Table(
        f"{users.name} with {items.name}",
        columns,
        lambda w: LocalShards(lambda: frames(w)),
        pl.DataFrame,
        Reading(decimal="."),
        paths,
        lambda frame: users.kind(frame, False),
    )
