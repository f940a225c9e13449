"""Rows that arrive as plain dicts, read one at a time and scored together."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.observing import KEY
from truelift.encoding.features import Encoder, Features, day_of, id_text_of_one, require
from truelift.encoding.rows import CLUSTER, PERSON, identity_of_rows
from truelift.feedback import InputError
from truelift.models.model import Model
from truelift.policy.audience import units_of
from truelift.policy.valuation import Prospects, Valuation, money_in
from truelift.spelling.values import Reading
from truelift.tables.sheets import name_key


class Arrival(NamedTuple):
    """A `row` with just the columns that are used, and its `features`, `ids` and `amounts` once read."""

    row: dict[str, object]
    features: dict[str, Any]
    ids: dict[str, str]
    amounts: dict[str, float]

    @classmethod
    def of(cls, given: Mapping[str, object], model: Model, valuation: Valuation, reading: Reading) -> Arrival:
        layout = model.layout
        row = _as_named(given, [*layout.inputs, *valuation.columns])
        if len(row) < len(layout.inputs) or valuation.columns:
            require(row, [*layout.encoder.inputs, *valuation.columns])
        _refuse_stale_date(layout.encoder, row, reading)
        named = (name for name in (*layout.roles.identifiers, layout.roles.cluster) if name and name in row)
        ids = {name: id_text_of_one(name, row[name], layout.verbatim) or "" for name in named}
        amounts = {name: _amount(name, row[name], reading) for name in valuation.incentive.columns}
        return cls(row, layout.encoder.parse_row(row, reading), ids, amounts)


def scored(
    arrivals: Sequence[Arrival], places: Array, model: Model, valuation: Valuation
) -> tuple[Features, Prospects]:
    """`places` tell apart rows that have no id."""
    x, ids = (
        model.layout.encoder.encode_parsed([one.features for one in arrivals]),
        [one.ids for one in arrivals],
    )
    units = units_of(model, x, places, lambda names: identity_of_rows(ids, names))
    amounts = {
        name: np.array([one.amounts[name] for one in arrivals]) for name in valuation.incentive.columns
    }
    prospects = Prospects(model.predict(x), amounts, units[KEY], units[PERSON], units[CLUSTER], places)
    return x, constrained(prospects, arrivals, valuation)


def constrained(prospects: Prospects, arrivals: Sequence[Arrival], valuation: Valuation) -> Prospects:
    """With the rows' groups, and the offers that they may get, under a valuation's budget."""
    if not valuation.budget.constraints and prospects.allowed is None:
        return prospects

    def column(name: str) -> pl.Series:
        cells = (one.row[name] for one in arrivals)
        return pl.Series(name, [None if cell is None else str(cell) for cell in cells], pl.String)

    group = valuation.constraints.group(column)
    return replace(
        prospects, group=group, allowed=valuation.constraints.allowed(column, group, len(arrivals))
    )


def _as_named(row: Mapping[str, object], names: list[str]) -> dict[str, object]:
    """The row's values for these columns, whose names match as they do in a table."""
    found = {name: row[name] for name in names if name in row}
    if len(found) < len(names) and (lacking := [name for name in names if name not in row]):
        by_key = {name_key(name): value for name, value in row.items()}
        found |= {name: by_key[name_key(name)] for name in lacking if name_key(name) in by_key}
    if (missing := getattr(sys.modules.get("pandas"), "NA", None)) is None:
        return found
    return {name: None if value is missing else value for name, value in found.items()}


def _refuse_stale_date(encoder: Encoder, row: Mapping[str, object], reading: Reading) -> None:
    """One row cannot show a shift, but a date that has not come yet shows that the day has moved on."""
    for column in encoder.aged if encoder.inputs == encoder.names else ():
        day = day_of(column.name, row[column.name], reading)
        if day and column.span and column.span[0] >= 0 and day > encoder.present_of(row, reading) + 1:
            raise InputError(
                f"The row's {column.name!r} is after {encoder.as_of}, from which ages are counted. Give "
                "the day of the decision, as with --as-of today."
            )


def _amount(name: str, value: object, reading: Reading) -> float:
    if isinstance(value, Real) and 0 <= float(value) < np.inf:
        return float(value)
    return float(money_in(pl.Series(name, [value]), reading)[0])
