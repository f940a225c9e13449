"""The best offers over every user-item pair, a block of users at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from truelift.cells import Array
from truelift.data import dates, values
from truelift.data.rows import CLUSTER, KEY, identity
from truelift.data.shards import ROW, LocalShards, Shards, batch_rows, unpack
from truelift.data.tables import Source, Table, open_table
from truelift.data.values import Reading
from truelift.economics import Incentive
from truelift.feedback import InputError, counted, quoted
from truelift.models.model import Model
from truelift.policy import audience as scored
from truelift.policy.budget import Budget
from truelift.policy.planning import Plan, decide, experiment_for
from truelift.policy.sends import Valuation

MAX_ITEMS = 1_000_000


def plan_pairs(
    model: Model,
    users: Source,
    items: Source,
    incentive: Incentive,
    budget: Budget | None = None,
    *,
    seed: int = 0,
    reading: Reading | None = None,
) -> Plan:
    """`plan` over all pairs of a table of users and a table of items, which are never joined in memory.

    Each column that the model needs comes from whichever table has it. The plan's table holds the
    chosen pairs alone, and `row` counts the pairs user by user. A budget's share is of all the pairs.
    """
    valuation, roles = Valuation.of(model, incentive, budget, seed), model.layout.roles
    needs = list(dict.fromkeys([*model.features, *roles.identifiers, *incentive.columns]))
    sides = open_table(users, needs, reading), open_table(items, needs, reading)
    if not (roles.person and roles.item):
        raise InputError("Pairs need a model fitted with --user (or --id) and --item.")
    for side, name, word in zip(sides, (roles.person, roles.item), ("users", "items"), strict=True):
        _refuse_repeats(side, *side.find([name], f", so it cannot be the {word}"))
    if both := [name for name in needs if all(side.has(name) for side in sides)]:
        raise InputError(f"Both the users and the items have {quoted(both)}. Keep each in one table.")
    table, pairs = _crossed(model, *sides, needs, incentive)
    table = scored.open_audience(model, table, incentive.columns, None)
    limits = valuation.budget

    def promising(frame: pl.DataFrame) -> Array:
        """Without a price on money, no pair past a user's cap can be chosen."""
        cells, amounts = (
            scored.unpack_cells(frame, len(model.offers)),
            scored.amounts(frame, incentive, table.given),
        )
        sends = valuation.candidates(
            cells, amounts, model.ranking, unpack(frame, KEY), unpack(frame, CLUSTER)
        )
        return sends.best(0.0, limits.per_user if limits.spend is None else None)[1] > 0

    shortlist = scored.predicted(model, table, incentive.columns, promising)
    plan = decide(model, table, shortlist, valuation, experiment_for(model, table, valuation, 0, 0), pairs)
    return replace(plan, decisions=plan.decisions.filter(pl.col("send")))


def _refuse_repeats(side: Table, name: str) -> None:
    if not isinstance(shards := side.read([name]), LocalShards):
        raise InputError("On Spark, plan on users.crossJoin(items), which streams by itself.")
    ids = shards.map(lambda frame: pl.DataFrame({"id": identity(frame, [name])})).collect()
    if repeats := len(ids) - ids.n_unique():
        raise InputError(f"{side.name} repeats a {name!r} on {counted(repeats)}. Keep one row for each.")


def _typed(model: Model, side: Table, needs: list[str], incentive: Incentive) -> Shards:
    """Numbers and dates are read once for each user and item, and not once for each pair."""
    kinds = dict.fromkeys(incentive.columns, "number") | {
        c.name: c.kind for c in model.layout.encoder.columns
    }
    parsers, reading = {"number": values.numbers, "date": dates.moments}, side.reading
    names = [name for name in needs if side.has(name)]
    typed = [(name, parsers[kinds[name]]) for name in names if kinds.get(name) in parsers]
    return side.read(names).map(lambda f: f.with_columns(parse(f[n], reading).alias(n) for n, parse in typed))


def _crossed(
    model: Model, users: Table, items: Table, needs: list[str], incentive: Incentive
) -> tuple[Table, int]:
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
    table = Table(
        f"{users.name} with {items.name}",
        columns,
        lambda w: LocalShards(lambda: frames(w)),
        pl.DataFrame,
        Reading(decimal="."),
        paths,
        lambda frame: users.kind(frame, False),
    )
    return table, people.total(len) * size
