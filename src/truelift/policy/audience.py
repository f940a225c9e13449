"""An audience, scored and checked: the step that `score`, `plan` and a frozen policy share."""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from truelift.cells import Array, row_scores
from truelift.data.features import Features
from truelift.data.observing import KEY, WEIGHT, check_people, weights
from truelift.data.rows import CLUSTER, PERSON, content_hash, first_named, identity
from truelift.data.shards import ROW, LocalShards, Shards, pack, to_bytes, unpack
from truelift.data.tables import Source, Table, open_table
from truelift.data.values import Reading
from truelift.data.writing import write_table
from truelift.economics import Incentive
from truelift.feedback import InputError, counted, notice
from truelift.files import PathLike, refuse_overwrite
from truelift.hashing import mix, uniform
from truelift.models.model import Model, fitted
from truelift.policy.candidates import of_offer
from truelift.policy.shift import check_shift
from truelift.policy.valuation import amounts, pack_cells, unpack_cells

_SAMPLE_ROWS, _SAMPLE_CELLS = 30_000, 1_000_000
_UNFAMILIAR, _SAMPLE, _DRAW = "__unfamiliar__", "__sample__", "__draw__"


def open_audience(model: Model, audience: Source, columns: Collection[str], reading: Reading | None) -> Table:
    encoder = fitted(model).layout.encoder
    table = open_table(audience, [*model.layout.inputs, *columns], reading)
    table.find(encoder.names, ", which the model needs")
    if not all(map(table.has, encoder.inputs)):
        raise InputError(
            f"{table.name} has no column {encoder.as_of!r}, from which ages are counted. Add it, or give "
            "the audience's own date or column as --as-of."
        )
    table.find(columns, " to read an amount from")
    return table


def identifiers(model: Model, table: Table) -> list[str]:
    return [name for name in model.layout.roles.identifiers if table.has(name)]


def units_of(
    model: Model, x: Features, row: Array, hashed: Callable[[list[str | None]], Array]
) -> dict[str, Array]:
    """`KEY`, `PERSON` and `CLUSTER`. `hashed` is the `identity` of those columns that the rows have.

    The key breaks ties and makes draws. It is the row's ids and features, or its position if it has no id.
    """
    roles = model.layout.roles
    named = hashed([*roles.identifiers])
    key = np.where(named == 0, mix(row), mix(content_hash(x), named))
    person = first_named(named if roles.identifiers == [roles.person] else hashed([roles.person]), key)
    return {KEY: key, PERSON: person, CLUSTER: first_named(hashed([roles.cluster]), person)}


@dataclass(frozen=True)
class Audience:
    """A table with the model's predictions.

    Attributes:
        scored: The columns that `Prospects.of` reads, and the ids.
        people: How many people the table's rows stand for.
        sample: Some raw rows, drawn and ordered at random.
    """

    table: Table
    scored: Shards
    people: float
    sample: pl.DataFrame

    @classmethod
    def of(
        cls,
        model: Model,
        table: Table,
        incentive: Incentive | None = None,
        *,
        accept_shift: bool = False,
        shortlist: Callable[[pl.DataFrame], Array] | None = None,
    ) -> Audience:
        """Score the table in one pass. `shortlist` marks the rows that are worth keeping."""
        layout, reading, ids = model.layout, table.reading, identifiers(model, table)
        roles, encoder, carry = layout.roles, layout.encoder, [*(incentive.columns if incentive else ())]
        if roles.id and roles.id not in ids:
            notice(f"The audience has no column {roles.id!r}, so its rows are named by position alone.")
        weight, cluster = (
            name if name and table.has(name) else None for name in (roles.weight, roles.cluster)
        )
        names = list(dict.fromkeys([*encoder.inputs, *ids, *carry, *filter(None, [weight, cluster])]))
        wanted = min(_SAMPLE_ROWS, _SAMPLE_CELLS // (len(names) + 1))

        def predict(frame: pl.DataFrame) -> pl.DataFrame:
            x, row = encoder.encode(frame, reading), unpack(frame, ROW)
            if weight:
                frame = frame.with_columns(weights(frame[weight], reading).alias(WEIGHT))
            units = units_of(
                model,
                x,
                row,
                lambda columns: identity(frame, [c for c in columns if c in names], layout.verbatim),
            )
            # Any row of the final sample passes this test, whatever the table's length turns out to be.
            draw = uniform(row, 0, "sample")
            sample = frame.with_columns(pl.Series(_DRAW, draw)).filter(draw * row < wanted)
            people = frame[WEIGHT].sum() if weight else len(frame)
            # A frame's summaries ride on its first row, so that no second pass over the source is needed.
            riders = [
                pl.Series(_UNFAMILIAR, [[people, *encoder.unfamiliar(x)]], pl.List(pl.Float64), strict=False),
                pl.Series(_SAMPLE, [to_bytes(sample)]),
            ]
            frame = frame[list(dict.fromkeys([ROW, *ids, *carry, *[WEIGHT] * bool(weight)]))].with_columns(
                *pack_cells(model.predict(x)),
                *pack(**units),
                *(rider.extend_constant(None, max(len(frame) - 1, 0)).head(len(frame)) for rider in riders),
            )
            return (
                frame.filter(pl.Series(shortlist(frame)) | frame[_SAMPLE].is_not_null())
                if shortlist
                else frame
            )

        shards = table.read(names).map(predict).keep("Scoring")
        riders = shards.map(lambda frame: frame[_UNFAMILIAR, _SAMPLE].drop_nulls()).collect()
        people, *unfamiliar = np.array([[0] * (1 + len(encoder.names)), *riders[_UNFAMILIAR].to_list()]).sum(
            axis=0
        )
        sample = pl.DataFrame()
        if len(riders):
            sample = (
                pl.concat(map(pl.read_ipc, riders[_SAMPLE]), how="vertical_relaxed").sort(_DRAW).head(wanted)
            )
            if incentive and model.mean_order:
                largest = {
                    name: money.max(initial=0) for name, money in amounts(sample, incentive, reading).items()
                }
                incentive.refuse_fractions(model.mean_order, largest)
            if weight:
                check_people(weight, float(sample[WEIGHT].sum()), len(sample))
            check_shift(model, sample, reading, incentive, accept_shift)
        _say_unfamiliar(dict(zip(encoder.names, map(int, unfamiliar), strict=True)))
        return cls(table, shards.map(lambda frame: frame.drop(_UNFAMILIAR, _SAMPLE)), float(people), sample)


def _say_unfamiliar(counts: dict[str, int]) -> None:
    if odd := [f"{name!r} ({counted(n)})" for name, n in sorted(counts.items()) if n]:
        notice(
            f"New values, or blanks where the log had next to none, in {', '.join(odd[:8])}"
            f"{' and more' if len(odd) > 8 else ''}. Those rows are scored by their other features."
        )


def output(frame: pl.DataFrame, ids: list[str], columns: Mapping[str, Any]) -> pl.DataFrame:
    """`row`, the ids as they were read, then the columns. An id named like one of those gains `_id`."""
    named = [frame[n].alias(f"{n}_id" if n == "row" or n in columns else n) for n in ids]
    results = [pl.Series(name, column, nan_to_null=True) for name, column in columns.items()]
    return pl.DataFrame([frame[ROW].alias("row"), *named, *results])


def save(shards: Shards, path: PathLike, table: Table) -> None:
    refuse_overwrite([path], table.paths)
    if not isinstance(shards, LocalShards):
        raise InputError("These rows are on a cluster. Write the table with Spark's own writer.")
    write_table(shards, path)


def hand_over(shards: Shards, table: Table, out: PathLike | None) -> Any:
    """The rows as the caller's kind of table or, with `out`, streamed to that file."""
    return shards.deliver(table.kind) if out is None else save(shards, out, table)


def score(
    model: Model,
    audience: Source,
    *,
    out: PathLike | None = None,
    as_of: str | dt.date | None = None,
    accept_shift: bool = False,
    reading: Reading | None = None,
) -> Any:
    """Each row's strata, uplift and rates, as the caller's kind of table (polars for a path).

    With several offers the plain columns are for the `offer` with the most uplift, and every offer
    also has its own, such as `uplift_off10`. With `out`, the rows stream to that file instead.
    The other arguments are those of `plan`.
    """
    model = fitted(model).at(as_of)
    table = open_audience(model, audience, (), reading)
    ids, offers = identifiers(model, table), model.offers

    def describe(frame: pl.DataFrame) -> pl.DataFrame:
        every = row_scores(unpack_cells(frame, len(offers)))
        best = every["uplift"].argmax(axis=1) + 1
        columns: dict[str, Any] = {name: of_offer(matrix, best) for name, matrix in every.items()}
        if len(offers) > 1:
            columns["offer"] = pl.Series(offers).gather(best - 1)
            for a in np.argsort(offers):
                columns |= {f"{name}_{offers[a]}": matrix[:, a] for name, matrix in every.items()}
        return output(frame, ids, columns)

    return hand_over(Audience.of(model, table, accept_shift=accept_shift).scored.map(describe), table, out)
