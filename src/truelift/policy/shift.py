"""Whether an audience is broken: in other units, emptied, relabelled, or with dates that have moved on.

A segment of the log's people has values that the log had, at most a few times as often. A column that
goes beyond that is put back to the log's distribution, and is refused if that moves the decisions.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.display import figure, percent
from truelift.encoding.features import MISSING, OTHER, Column, Features
from truelift.feedback import InputError, notice, quoted
from truelift.means import ENGAGED_OUTCOME, Means
from truelift.models.model import Model
from truelift.policy.valuation import Valuation, amounts
from truelift.spelling.values import Reading

_ROWS = 4_000
_STRANGE, _LEAST_STRANGE = 0.05, 5  # The share and the count of rows with values that the log lacked.
_SLIVER, _IN_SLIVER = 5.5, 0.2  # Values this many times as common as in the log, on this share of the rows.
_UNUSUAL = 0.15
_GROUPS, _FEW_VALUES = 20, 4
_MOVED = 0.15  # Of the profit or spend of the sends; with no amounts, of uplift or of engaged purchases.
_STRANGERS, _MOVED_BY_IDS = 0.2, 0.4  # A share of the sends, and how far knowing their ids would move them.
_ADVICE = {
    "date": " If the dates have only moved on, fit with --as-of, which turns them into ages.",
    "age": " Those are ages in days. If the dates have moved on, give the audience's own date as --as-of "
    "(in `run`, --audience-as-of).",
}


def check_shift(
    model: Model, sample: pl.DataFrame, reading: Reading, valuation: Valuation | None, accept: bool
) -> None:
    """Refuse an audience that looks broken, or with `accept` say so. `sample` is in a random order."""
    encoder, frame = model.layout.encoder, sample.head(_ROWS)
    if not len(frame):
        return
    ids = [frame[name] for name in model.layout.roles.identifiers if name in frame.columns]
    columns = encoder.parse(frame, reading)
    compared = [_Comparison(c, parsed, _independent(parsed, ids)) for c, parsed in columns if c.kind != "id"]
    # People who often had a blank are a segment if they are unusual in some other way too.
    unusual = any(comparison.is_unusual and not comparison.fault for comparison in compared)
    if not (suspects := [c for c in compared if c.fault and not (unusual and c.often_blank)]):
        return
    x, stakes = Features.of(frame), _stakes(model, frame, reading, valuation)
    as_given, findings, harmless = stakes(model.predict(x)), [], []
    for suspect in suspects:
        repaired = stakes(model.predict(suspect.repaired(x, model)))
        moved = _moved(as_given, repaired)
        if suspect.fault == "range" and valuation and suspect.column.name in valuation.incentive.columns:
            findings.append(f"{suspect} It is an amount, so every figure moves with it.")
        elif moved > _MOVED:
            findings.append(f"{suspect} That moves what is expected of the sends by {moved:.0%}.")
        elif suspect.fault == "range":
            harmless.append(suspect.column.name)
    if harmless and not findings:
        notice(f"Column {quoted(sorted(harmless))} is unlike the log's, but hardly moves the decisions.")
    if findings and accept:
        notice(f"Going on with an audience unlike the log. {' '.join(findings[:5])}")
    elif findings:
        raise InputError(
            f"The audience looks broken. {' '.join(findings[:5])} Correct it to match the log. If these "
            "really are such people, go on with --accept-shift."
        )


def check_strangers(
    model: Model, sample: pl.DataFrame, reading: Reading, valuation: Valuation, sent: float, accept: bool
) -> None:
    """Refuse to promise a figure for sends to new users or items, where the model leans on knowing them.

    The held-out rows that prove a profit and correct a spend had ids that the model knew. `sent` is the
    plan's share of the rows.
    """
    columns, frame = model.layout.encoder.indexed, sample.head(_ROWS)
    if not len(frame) or all(column.kind != "id" for column in columns):
        return
    given = amounts(frame, valuation.incentive, reading)
    profit = valuation.money(model.predict(Features.of(frame)), given).profit.max(axis=1)
    frame = frame[np.argsort(-profit, kind="stable")[: round(sent * len(frame))]]
    x, rng = Features.of(frame), np.random.default_rng(0)
    for place, column in enumerate(columns):
        new = x.ids[:, place] == 0
        if column.kind != "id" or new.sum() < max(_LEAST_STRANGE, _STRANGERS * len(new)):
            continue
        known, stakes = x[new], _stakes(model, frame.filter(new), reading, valuation)
        known.ids[:, place] = rng.integers(0, column.id_count, len(known))
        if _moved(stakes(model.predict(x[new])), stakes(model.predict(known))) > _MOVED_BY_IDS:
            finding = (
                f"About {new.mean():.0%} of the sends go to a {column.name!r} that the log never had. The "
                "model leans on knowing it, so the log cannot say what they will earn or cost."
            )
            if not accept:
                raise InputError(
                    f"{finding} For those rows, fit a model without that id: --ignore the column, or give a "
                    "person's as --id. To go on with unproven figures, use --accept-shift."
                )
            notice(finding)


def _moved(before: list[Array], after: list[Array]) -> float:
    """The largest share by which one of the stakes differs."""
    return max(
        abs(a - b).sum() / (np.maximum(abs(a), abs(b)).sum() + 1e-300)
        for a, b in zip(before, after, strict=True)
    )


def _independent(parsed: pl.Series, ids: list[pl.Series]) -> int:
    """How many separate values a column holds. A user's or an item's counts once, on any number of rows."""
    counts = [len(parsed)]
    for column in ids:
        owners = column.n_unique()
        if not column.has_nulls() and pl.DataFrame({"id": column, "value": parsed}).n_unique() == owners:
            counts.append(owners)
    return min(counts)


def _stakes(
    model: Model, frame: pl.DataFrame, reading: Reading, valuation: Valuation | None
) -> Callable[[Means], list[Array]]:
    """What the decisions rest on."""
    if valuation is None:
        return lambda means: [means.uplift, means.sent(ENGAGED_OUTCOME)]
    given = amounts(frame, valuation.incentive, reading)

    def stakes(means: Means) -> list[Array]:
        money = valuation.money(means, given)
        return [money.profit.clip(min=0), money.spend * (money.profit > 0)]

    return stakes


@dataclass(frozen=True)
class _Comparison:
    """A column of the log, and the audience's `parsed` values, of which so many are `independent`."""

    column: Column
    parsed: pl.Series
    independent: int

    @cached_property
    def bins(self) -> Array:
        return self.column.bin(self.parsed)

    @cached_property
    def shares(self) -> Array:
        return np.asarray(self.column.shares)

    @cached_property
    def fault(self) -> str | None:
        """`blank`, `new` for labels, `range` for numbers and dates, or None."""
        if self.independent < 2:
            return None
        if self._swollen(MISSING):
            return "blank"
        if self.column.edges is None:
            return "new" if self._swollen(OTHER) else None
        return "range" if self._many(self._strange_numbers()) or self._in_a_sliver() else None

    @property
    def often_blank(self) -> bool:
        return self.fault == "blank" and self.shares[MISSING] * _SLIVER >= 1

    @property
    def is_unusual(self) -> bool:
        """Whether the distribution is clearly not the log's, by Kolmogorov's distance."""
        here = np.bincount(self.bins, minlength=len(self.shares)) / len(self.bins)
        return bool(abs((here - self.shares).cumsum()).max() > _UNUSUAL + 2 / np.sqrt(self.independent))

    def _many(self, rows: Array) -> bool:
        return bool(rows.sum() >= max(_LEAST_STRANGE, _STRANGE * len(self.bins)))

    def _swollen(self, special: int) -> bool:
        """Whether blanks, or new labels, are over twice as common as in the log, or are all there is."""
        count, expected = np.count_nonzero(self.bins == special), self.shares[special] * len(self.bins)
        excess = count - expected - 3 * np.sqrt(expected * (1 - self.shares[special]))
        swollen = count > 2 * expected or count > 0.98 * len(self.bins)
        return bool(swollen and excess >= max(_LEAST_STRANGE - 1, _STRANGE * len(self.bins)))

    def _strange_numbers(self) -> Array:
        """Those outside the log's range, or between its whole numbers."""
        numbers, edges = self.parsed.drop_nulls().to_numpy(), np.asarray(self.column.edges)
        if not len(edges):
            return np.zeros(0, bool)
        low, high = self.column.span or (-np.inf, np.inf)
        slack = 1e-6 * (edges[-1] - edges[0] + abs(edges[-1]) * (self.column.kind == "number"))
        whole = self.column.kind == "number" and not (np.r_[edges, self.column.span or ()] % 0.5).any()
        return (numbers < low - slack) | (numbers > high + slack) | (whole & (numbers % 0.5 != 0))

    def _in_a_sliver(self) -> bool:
        if self.column.size - 1 <= _FEW_VALUES:
            return False
        group = np.r_[_GROUPS, (self.shares.cumsum() - self.shares / 2)[1:] * _GROUPS].astype(int)
        in_log, here = np.bincount(group, self.shares), np.bincount(group[self.bins], minlength=_GROUPS + 1)
        counts = here * self.independent / len(self.bins)
        crowded = (counts - 2 * np.sqrt(counts) > _SLIVER * in_log * self.independent)[:_GROUPS]
        return bool(counts[:_GROUPS][crowded].sum() >= max(_LEAST_STRANGE, _IN_SLIVER * self.independent))

    def repaired(self, x: Features, model: Model) -> Features:
        """Numbers keep their order and take the log's distribution. Lost values are drawn from it."""
        encoder, rng = model.layout.encoder, np.random.default_rng(0)
        bins, ids, shares = x.bins.copy(), x.ids.copy(), self.shares.copy()
        if self.fault == "range":
            rows = np.flatnonzero(self.bins != MISSING)
            rows, shares[MISSING] = rows[self.parsed.to_numpy()[rows].argsort(kind="stable")], 0
        else:
            rows = rng.permutation(np.flatnonzero(self.bins == (MISSING if self.fault == "blank" else OTHER)))
            if self.column.edges is None:  # A renamed label is one that the audience now lacks.
                shares = (shares - np.bincount(self.bins, minlength=len(shares)) / len(self.bins)).clip(min=0)
        quantiles = (np.arange(len(rows)) + 0.5) / len(rows) * shares.sum()
        place = [c.name for c in encoder.binned].index(self.column.name)
        bins[rows, place] = shares.cumsum().searchsorted(quantiles)
        if self.column.id_count:
            place = [c.name for c in encoder.indexed].index(self.column.name)
            ids[rows, place] = rng.integers(0, self.column.id_count, len(rows))
        return Features(bins, ids)

    def __str__(self) -> str:
        column, name = self.column, repr(self.column.name)
        if self.fault == "blank":
            here, there = percent(float((self.bins == MISSING).mean())), percent(self.shares[MISSING])
            return f"Column {name} is blank on {here} of its rows, and was on {there} of the log's."
        if self.fault == "new":
            new = self.parsed.filter(self.bins == OTHER)
            commonest = new.value_counts(sort=True, name="__rows__").to_series().head(3)
            return (
                f"In column {name}, {percent(len(new) / len(self.bins))} of its rows have labels such as "
                f"{quoted(commonest)}, where the log's were {quoted(column.levels or (), 5)}."
            )
        levels, edges, known = np.array([0.05, 0.95, 0.5]), np.asarray(column.edges), self.shares[1:].cumsum()
        low, high = column.span or (edges[0], edges[-1])
        middles = np.r_[low, edges[1:] / 2 + edges[:-1] / 2, high]
        quantiles = (
            np.quantile(self.parsed.drop_nulls(), levels),
            middles[known.searchsorted(levels * known[-1])],
        )
        here, there = ("{} to {}, median {}".format(*map(self._shown, values)) for values in quantiles)
        advice = _ADVICE.get(column.kind, "")
        return f"Column {name} mostly runs from {here}; in the log, from {there}.{advice}"

    def _shown(self, value: float) -> str:
        if self.column.kind == "date" and abs(value) < 700_000:
            return str(dt.date(1970, 1, 1) + dt.timedelta(int(value)))
        return figure(value)
