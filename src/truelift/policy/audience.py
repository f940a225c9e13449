"""An audience, scored and checked: the step that `score`, `plan` and a frozen policy share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.observing import KEY, WEIGHT, check_people, weights
from truelift.encoding.features import Features
from truelift.encoding.rows import CLUSTER, PERSON, content_hash, first_named, identity
from truelift.feedback import InputError, counted, notice
from truelift.files import PathLike, refuse_overwrite
from truelift.hashing import mix, uniform
from truelift.models.model import Model, fitted
from truelift.policy.shift import check_shift
from truelift.policy.valuation import Valuation, amounts, pack_means
from truelift.spelling.values import Reading
from truelift.tables.shards import ROW, LocalShards, Shards, pack, to_bytes, unpack
from truelift.tables.table import Source, Table, open_table
from truelift.tables.writing import write_table

_SAMPLE_ROWS, _SAMPLE_CELLS = 30_000, 1_000_000
_PEOPLE, _UNFAMILIAR, _SAMPLE = _SUMMARIES = ["__people__", "__unfamiliar__", "__sample__"]
_DRAW = "__draw__"


def open_audience(model: Model, audience: Source, columns: Collection[str], reading: Reading | None) -> Table:
    encoder = fitted(model).layout.encoder
    table = open_table(audience, [*model.layout.inputs, *columns], reading)
    table.find(encoder.names, ", which the model needs")
    if not all(map(table.has, encoder.inputs)):
        raise InputError(
            f"{table.name} has no column {encoder.as_of!r}, from which ages are counted. Add it, or give "
            "the audience's own date or column as --as-of."
        )
    table.find(columns, " to read an amount or a limit from")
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
        sample: Some raw rows, drawn and ordered at random, with the columns that `Features.of` reads.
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
        valuation: Valuation | None = None,
        *,
        accept_shift: bool = False,
        shortlist: Callable[[pl.DataFrame], Array] | None = None,
    ) -> Audience:
        """Score the table in one pass. `shortlist` marks the rows that are worth keeping."""
        roles, encoder, ids = model.layout.roles, model.layout.encoder, identifiers(model, table)
        if roles.id and roles.id not in ids:
            notice(f"The audience has no column {roles.id!r}, so its rows are named by position alone.")
        kept = [*ids, *(valuation.columns if valuation else ())]
        design = [name for name in (roles.weight, roles.cluster) if name and table.has(name)]
        names = list(dict.fromkeys([*encoder.inputs, *kept, *design]))
        sample_rows = min(_SAMPLE_ROWS, _SAMPLE_CELLS // (len(names) + 1))
        scoring = _Scoring(model, table.reading, kept, sample_rows, shortlist)
        shards = table.read(names).map(scoring).keep("Scoring")

        summaries = shards.map(lambda frame: frame[_SUMMARIES].drop_nulls()).collect()
        sample = pl.DataFrame()
        if len(summaries):
            sample = pl.concat(map(pl.read_ipc, summaries[_SAMPLE]), how="vertical_relaxed")
            sample = sample.sort(_DRAW).head(sample_rows)
            _check(model, sample, table.reading, valuation, accept_shift)
            unfamiliar = np.array(summaries[_UNFAMILIAR].to_list()).sum(axis=0)
            _say_unfamiliar(dict(zip(encoder.names, unfamiliar.tolist(), strict=True)))
        return cls(table, shards.map(lambda f: f.drop(_SUMMARIES)), float(summaries[_PEOPLE].sum()), sample)

    def thinned(self, most: int, unit: str) -> Audience:
        """About `most` of its rows at most, in memory, weighted to stand for all. Those of a `unit` stay
        whole."""
        share = min(1.0, most / max(self.scored.total(len), 1))

        def drawn(frame: pl.DataFrame) -> pl.DataFrame:
            frame = frame.filter(uniform(unpack(frame, unit), 0, "thinned") < share)
            people = pl.col(WEIGHT) if WEIGHT in frame.columns else pl.lit(1.0)
            return frame.with_columns((people / share).alias(WEIGHT)) if share < 1 else frame

        return replace(self, scored=LocalShards.of(self.scored.map(drawn).collect()))


@dataclass(frozen=True)
class _Scoring:
    """The work on one raw frame. Its summaries ride on its first row, to save a pass over the source."""

    model: Model
    reading: Reading
    kept: list[str]
    sample_rows: int
    shortlist: Callable[[pl.DataFrame], Array] | None

    def __call__(self, frame: pl.DataFrame) -> pl.DataFrame:
        layout, row, kept = self.model.layout, unpack(frame, ROW), [ROW, *self.kept]
        x, weighted = layout.encoder.encode(frame, self.reading), layout.roles.weight in frame.columns
        if weighted:
            frame = frame.with_columns(weights(frame[str(layout.roles.weight)], self.reading).alias(WEIGHT))
            kept.append(WEIGHT)

        def hashed(columns: list[str | None]) -> Array:
            return identity(frame, [name for name in columns if name in frame.columns], layout.verbatim)

        # Any row of the final sample passes this test, whatever the table's length turns out to be.
        draw = uniform(row, 0, "sample")
        sample = frame.with_columns(pl.Series(_DRAW, draw)).filter(drawn := draw * row < self.sample_rows)
        sample = sample.with_columns(x[drawn].packed())
        summaries = [
            pl.Series(_PEOPLE, [float(frame[WEIGHT].sum() if weighted else len(frame))]),
            pl.Series(_UNFAMILIAR, [layout.encoder.unfamiliar(x).tolist()], pl.List(pl.Int64)),
            pl.Series(_SAMPLE, [to_bytes(sample)]),
        ]
        scored = frame[list(dict.fromkeys(kept))].with_columns(
            *pack_means(self.model.predict(x)),
            *pack(**units_of(self.model, x, row, hashed)),
            *(first.extend_constant(None, max(len(frame) - 1, 0)).head(len(frame)) for first in summaries),
        )
        if self.shortlist:
            return scored.filter(pl.Series(self.shortlist(scored)) | scored[_SAMPLE].is_not_null())
        return scored


def _check(
    model: Model, sample: pl.DataFrame, reading: Reading, valuation: Valuation | None, accept: bool
) -> None:
    """Refuse an audience whose amounts, weights or features look wrong."""
    if valuation and model.mean_order:
        incentive = valuation.incentive
        largest = {name: money.max(initial=0) for name, money in amounts(sample, incentive, reading).items()}
        incentive.refuse_fractions(model.mean_order, largest)
    if WEIGHT in sample.columns:
        check_people(str(model.layout.roles.weight), float(sample[WEIGHT].sum()), len(sample))
    check_shift(model, sample, reading, valuation, accept)


def _say_unfamiliar(counts: dict[str, int]) -> None:
    if odd := [f"{name!r} ({counted(n)})" for name, n in sorted(counts.items()) if n]:
        notice(
            f"New values, or blanks where the log had next to none, in {', '.join(odd[:8])}"
            f"{' and more' if len(odd) > 8 else ''}. Those rows are scored by their other features."
        )


def output(frame: pl.DataFrame, ids: list[str], columns: Mapping[str, Array | pl.Series]) -> pl.DataFrame:
    """`row`, the ids as they were read, then the columns. An id named like one of those gains `_id`."""
    named = [frame[n].alias(f"{n}_id" if n == "row" or n in columns else n) for n in ids]
    results = [pl.Series(name, column, nan_to_null=True) for name, column in columns.items()]
    return pl.DataFrame([frame[ROW].alias("row"), *named, *results])


def save(shards: Shards, path: PathLike, table: Table) -> None:
    refuse_overwrite([path], table.paths)
    if not isinstance(shards, LocalShards):
        raise InputError("These rows are on a cluster. Write the table with Spark's own writer.")
    write_table(shards, path)


def hand_over(shards: Shards, table: Table, out: PathLike | None) -> Source:
    """The rows as the caller's kind of table or, with `out`, streamed to that file."""
    return shards.deliver(table.kind) if out is None else save(shards, out, table)
