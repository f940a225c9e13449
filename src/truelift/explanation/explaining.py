"""`explain`: the drivers of a model, and the reasons for each row of an audience."""

from __future__ import annotations

import datetime as dt
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from truelift.display import Block, Shown, figure, percent
from truelift.economics import Incentive
from truelift.encoding.features import Encoder, Features
from truelift.evaluation.moments import plain, shown
from truelift.explanation.drivers import Background, Driver
from truelift.explanation.reasons import Reasons
from truelift.feedback import InputError, quoted
from truelift.files import PathLike
from truelift.models.model import Model, fitted
from truelift.policy.audience import Audience, identifiers, open_audience, save
from truelift.policy.valuation import Valuation, amounts
from truelift.spelling.values import Reading
from truelift.tables.shards import Shards
from truelift.tables.table import Source, Table

_BACKGROUND_ROWS, _LISTED, _CURVES = 3_000, 8, 3


@dataclass(frozen=True, repr=False)
class Explanation(Shown):
    """What drives the profit and uplift of one offer and, given an audience, each row's reasons.

    Attributes:
        drivers: Every feature. Those that profit leans on most come first.
        offer: The offer or dose that earns most, by the model, where it is sent to those whom it suits.
        numeric: Whether uplift is in the units of a numeric outcome.
        rows: What `table` is made from.

    Examples:
        >>> tl.explain(model, coupon, shop.audience).table.columns[-5:]
        ['uplift_low', 'uplift_high', 'reason_1', 'reason_2', 'reason_3']
    """

    drivers: list[Driver]
    offer: str
    numeric: bool
    rows: tuple[Shards, Table] | None

    @cached_property
    def table(self) -> Source:
        """For each audience row: its best offer, its profit, its uplift with an interval, and why."""
        shards, source = self._of_audience()
        return shards.deliver(source.kind)

    def save(self, path: PathLike) -> None:
        """Stream `table` to a file, in the format of its extension."""
        shards, source = self._of_audience()
        save(shards, path, source)

    def _of_audience(self) -> tuple[Shards, Table]:
        if not self.rows:
            raise InputError("Each row's reasons need an audience. Give one.")
        return self.rows

    def to_dict(self) -> dict[str, Any]:
        return {"offer": self.offer, "drivers": plain(self.drivers)}

    def blocks(self) -> list[Block]:
        form, listed = figure if self.numeric else percent, self.drivers[:_LISTED]
        rows = [
            (
                d.feature,
                figure(d.reliance["profit"]),
                form(d.reliance["uplift"]),
                *shown(d.gap["profit"]),
                "both" if len(d.confirmed) > 1 else "".join(d.confirmed) or "neither",
            )
            for d in listed
        ]
        header = "", "moves profit", "moves uplift", "held-out gap", "95% interval", "confirmed"
        notes = [
            "Moves: how far a typical row's prediction changes with the feature. Gap: the held-out profit a "
            "send of the values that the model favours, minus that of the rest. These say who responds, and "
            "not what would happen if the feature were changed."
        ]
        if not (confirmed := [driver for driver in listed if driver.confirmed]):
            notes.insert(0, "Held-out rows confirm none of these, so they may be noise.")
        blocks = [Block(f"What drives the profit of {self.offer!r}", header, rows, notes)]
        for driver in confirmed[:_CURVES]:
            rows = [
                (p.values, percent(p.share), *p.held_out["uplift"].cells(form), *p.held_out["profit"].cells())
                for p in driver.curve
            ]
            columns = "", "share", "uplift", "95% interval", "profit a send", "95% interval"
            blocks.append(Block(f"Held out, by {driver.feature}", columns, rows))
        return blocks


def explain(
    model: Model,
    incentive: Incentive,
    audience: Source | None = None,
    *,
    as_of: str | dt.date | None = None,
    accept_shift: bool = False,
    reading: Reading | None = None,
) -> Explanation:
    """Which features drive profit and uplift, judged by what the model kept of its held-out rows.

    Args:
        model: A fitted model.
        incentive: A `Coupon` or `Cash`.
        audience: Rows to give reasons for. It is needed where an amount is a column.
        as_of: The column or date from which ages are counted. By default, the log's.
        accept_shift: Go on with an audience that looks broken.
        reading: Settles what a file leaves ambiguous.

    Returns:
        The drivers with their curves and, for an audience, a `table` of reasons.

    Examples:
        >>> len(tl.explain(model, coupon).drivers) == len(model.features)
        True
    """
    model = fitted(model).at(as_of)
    valuation, encoder, rows = Valuation.of(model, incentive, None, 0), model.layout.encoder, None
    if not (evidence := model.evidence):
        raise InputError("This model is from an earlier release, and kept no held-out curves. Fit it again.")
    if audience is None:
        if incentive.columns:
            raise InputError(
                f"The amounts in {quoted(incentive.columns)} need an audience. Give one, or numbers."
            )
        background = Background.of(model, valuation, _like_the_log(encoder), {})
        drivers = background.drivers(evidence)
    else:
        table = open_audience(model, audience, incentive.columns, reading)
        sample = Audience.of(model, table, valuation, accept_shift=accept_shift).sample.head(_BACKGROUND_ROWS)
        if not len(sample):
            raise InputError(f"{table.name} has a header but no rows. Check the export.")
        x, given, ids = (
            Features.of(sample),
            amounts(sample, incentive, table.reading),
            identifiers(model, table),
        )
        if len(x) < _BACKGROUND_ROWS / 10:  # A few rows cannot show what is typical.
            x = _like_the_log(encoder)
            given = {name: np.resize(amount, len(x)) for name, amount in given.items()}
        background = Background.of(model, valuation, x, given)
        drivers = background.drivers(evidence)
        reasons = Reasons.of(background, evidence, drivers, table.reading, ids)
        rows = table.read([*dict.fromkeys([*encoder.inputs, *ids, *incentive.columns])]).map(reasons), table
    return Explanation(drivers, valuation.offers[background.offer], model.layout.roles.numeric, rows)


def _like_the_log(encoder: Encoder) -> Features:
    """Rows in which each feature, by itself, is spread as it was in the log."""
    rng = np.random.default_rng(0)
    bins = [rng.choice(column.size, _BACKGROUND_ROWS, p=column.shares) for column in encoder.binned]
    ids = [rng.integers(0, column.id_count, _BACKGROUND_ROWS) for column in encoder.indexed]
    shape = -1, _BACKGROUND_ROWS
    return Features(np.reshape(bins, shape).astype(np.uint8).T, np.reshape(ids, shape).astype(np.int32).T)
