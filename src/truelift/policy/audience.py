"""An audience, scored: the step that `score`, `plan` and a frozen policy share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from truelift.cells import Array, Cells, row_scores
from truelift.data import values
from truelift.data.features import Features
from truelift.data.rows import CLUSTER, KEY, content_hash, identity
from truelift.data.shards import ROW, LocalShards, Shards, pack, unpack
from truelift.data.tables import Source, Table, open_table
from truelift.data.values import Reading
from truelift.data.writing import write_table
from truelift.economics import Incentive
from truelift.feedback import InputError, counted, notice, quoted
from truelift.files import PathLike, refuse_overwrite
from truelift.hashing import mix
from truelift.models.model import Model, fitted

CELLS, _UNFAMILIAR = "__cells__", "__unfamiliar__"


def open_audience(model: Model, audience: Source, columns: Sequence[str], reading: Reading | None) -> Table:
    table = open_table(
        audience, [*fitted(model).features, *model.layout.roles.identifiers, *columns], reading
    )
    table.find(model.features, ", which the model needs")
    table.find(columns, " to read an amount from")
    return table


def identifiers(model: Model, table: Table) -> list[str]:
    return [name for name in model.layout.roles.identifiers if table.has(name)]


def pack_cells(cells: Cells, name: str = CELLS) -> list[pl.Series]:
    return pack(**{name: cells.values.reshape(len(cells), np.prod(cells.values.shape[1:]))})


def unpack_cells(frame: pl.DataFrame, offers: int, name: str = CELLS) -> Cells:
    flat = unpack(frame, name)
    return Cells(flat.reshape(len(flat), flat.shape[1] // (1 + 3 * offers), 1 + 3 * offers))


def amounts(frame: pl.DataFrame, incentive: Incentive, reading: Reading) -> dict[str, Array]:
    return {name: values.amounts(frame[name], reading).to_numpy() for name in incentive.columns}


def tie_keys(frame: pl.DataFrame, ids: list[str], x: Features) -> Array:
    """What breaks ties and draws lots: the row's ids and features, or its position if it has no id."""
    named, place = identity(frame, ids), mix(unpack(frame, ROW))
    return np.where(named == 0, place, mix(content_hash(x), named)) if ids else place


def predicted(
    model: Model,
    table: Table,
    carry: Sequence[str] = (),
    shortlist: Callable[[pl.DataFrame], Array] | None = None,
) -> Shards:
    """`ROW`, the ids, the columns `carry`, `KEY`, `CLUSTER` and `CELLS`, computed once.

    `shortlist` marks the rows that are worth keeping.
    """
    ids, encoder, reading = identifiers(model, table), model.layout.encoder, table.reading
    person = [name for name in ids if name == model.layout.roles.person]
    if (wanted := model.layout.roles.id) and wanted not in ids:
        notice(f"The audience has no column {wanted!r}, so its rows are named by position alone.")

    def predict(frame: pl.DataFrame) -> pl.DataFrame:
        x = encoder.encode(frame, reading)
        key, user = tie_keys(frame, ids, x), identity(frame, person)
        # The batch's counts ride on its first row, so that no second pass over the source is needed.
        counts = pl.Series(_UNFAMILIAR, [encoder.unfamiliar(x).tolist()], pl.List(pl.Int64))
        frame = frame[list(dict.fromkeys([ROW, *ids, *carry]))].with_columns(
            *pack_cells(model.predict(x)),
            *pack(**{KEY: key, CLUSTER: np.where(user == 0, key, user)}),
            counts.extend_constant(None, max(len(frame) - 1, 0)).head(len(frame)),
        )
        return (
            frame.filter(pl.Series(shortlist(frame)) | frame[_UNFAMILIAR].is_not_null())
            if shortlist
            else frame
        )

    shards = table.read([*encoder.names, *ids, *carry]).map(predict).keep("Scoring")
    none = np.zeros(len(encoder.names), int)
    counts = shards.total(lambda f: sum(map(np.array, f[_UNFAMILIAR].drop_nulls().to_list()), none))
    if odd := [
        f"{name!r} ({counted(n)})" for name, n in sorted(zip(encoder.names, counts, strict=True)) if n
    ]:
        notice(
            f"New values, or blanks where the log had none, in {', '.join(odd[:8])}"
            f"{' and more' if len(odd) > 8 else ''}. Those rows are scored by their other features."
        )
    if late := [c.name for c, n in zip(encoder.columns, counts, strict=True) if n and c.kind == "date"]:
        notice(
            f"Dates in {quoted(late)} are compared with the log's as they stand. If what matters is how "
            "long ago they were, give both tables a column of days instead, and fit again."
        )
    return shards.map(lambda frame: frame.drop(_UNFAMILIAR))


def output(frame: pl.DataFrame, ids: list[str], columns: Mapping[str, Any]) -> pl.DataFrame:
    """`row`, the ids as they were read, then the columns. An id named like one of those gains `_id`."""
    named = [frame[n].alias(f"{n}_id" if n == "row" or n in columns else n) for n in ids]
    results = [pl.Series(name, column, nan_to_null=True) for name, column in columns.items()]
    return pl.DataFrame([frame[ROW].alias("row"), *named, *results])


def of_offer(matrix: Array, offer: Array) -> Array:
    """Each row's entry for its own offer, numbered from 1."""
    return matrix[np.arange(len(matrix)), offer - 1]


def scores(model: Model, table: Table) -> Shards:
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

    return predicted(model, table).map(describe)


def save(shards: Shards, path: PathLike, table: Table) -> None:
    refuse_overwrite([path], table.paths)
    if not isinstance(shards, LocalShards):
        raise InputError("These rows are on a cluster. Write the table with Spark's own writer.")
    write_table(shards, path)


def hand_over(shards: Shards, table: Table, out: PathLike | None) -> Any:
    """The rows as the caller's kind of table or, with `out`, streamed to that file."""
    return shards.deliver(table.kind) if out is None else save(shards, out, table)


def score(
    model: Model, audience: Source, *, out: PathLike | None = None, reading: Reading | None = None
) -> Any:
    """Each row's strata, uplift and rates, as the caller's kind of table (polars for a path).

    With several offers the plain columns are for the `offer` with the most uplift, and every offer
    also has its own, such as `uplift_off10`. With `out`, the rows stream to that file instead.
    """
    table = open_audience(model, audience, (), reading)
    return hand_over(scores(model, table), table, out)
