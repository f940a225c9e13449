"""Candidate ads in the order of bid times TCVR."""

from __future__ import annotations

import datetime as dt

import numpy as np
import polars as pl

from truelift.campaigns.observing import KEY
from truelift.economics import Amount, Coupon, checked_amount
from truelift.encoding.rows import PERSON
from truelift.feedback import InputError
from truelift.files import PathLike
from truelift.five_strata import identify
from truelift.models.model import Model, fitted
from truelift.policy.audience import Audience, hand_over, identifiers, open_audience, output
from truelift.policy.candidates import place_within, untied
from truelift.policy.valuation import Valuation, amounts, unpack_means
from truelift.spelling.values import Reading
from truelift.tables.shards import ROW, unpack
from truelift.tables.table import Source


def rank_ads(
    model: Model,
    candidates: Source,
    bid: Amount,
    *,
    out: PathLike | None = None,
    as_of: str | dt.date | None = None,
    accept_shift: bool = False,
    seed: int = 0,
    reading: Reading | None = None,
) -> Source:
    """Each user-ad row's `tcvr`, its `value` (bid times TCVR), and its `rank` among that user's rows.

    Args:
        model: A model with one offer, fitted with `user` or `id`.
        candidates: A row for each user and ad that could be shown.
        bid: A number or a column.
        out: Stream the rows to this file, and return None.
        seed: Breaks ties.
        as_of: The column or date from which ages are counted. By default, the log's.
        accept_shift: Go on with an audience that looks broken.
        reading: Settles what a file leaves ambiguous.

    Returns:
        A row for each candidate, as the caller's kind of table (polars for a path).

    Examples:
        >>> tl.rank_ads(model, shop.audience, bid=2).columns
        ['row', 'customer', 'tcvr', 'value', 'rank']
    """
    model = fitted(model).at(as_of)
    terms, person = Coupon(margin=checked_amount(bid, "--bid")), model.layout.roles.person
    table = open_audience(model, candidates, terms.columns, reading)
    if model.layout.roles.numeric:
        raise InputError("Ranking is by true conversions, so it needs a model of a yes-or-no outcome.")
    if len(model.offers) > 1 or not (person and table.has(person)):
        raise InputError("Ranking needs a model with one offer, fitted with --user or --id, and that column.")
    ids, spelling = identifiers(model, table), table.reading

    def rank(frame: pl.DataFrame) -> pl.DataFrame:
        tcvr = identify(unpack_means(frame))["coupon_buyer"]
        value = tcvr * np.reshape(amounts(frame, terms, spelling).get(str(bid), bid), (-1, 1))
        place = place_within(unpack(frame, PERSON), untied(value, unpack(frame, KEY), seed)[:, 0])
        return output(frame, ids, {"tcvr": tcvr[:, 0], "value": value[:, 0], "rank": place + 1}).with_columns(
            frame[ROW]
        )

    ranked = (
        Audience.of(model, table, Valuation.of(model, terms, None, seed), accept_shift=accept_shift)
        .scored.regroup(PERSON)
        .map(rank)
        .in_order()
    )
    return hand_over(ranked.map(lambda frame: frame.drop(ROW)), table, out)
