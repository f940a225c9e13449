"""A shallow tree in the user's own column names, as words, as a filter and as SQL."""

from __future__ import annotations

import datetime as dt
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from truelift.cells import Array
from truelift.data.features import MISSING, OTHER, Column
from truelift.data.values import BLANK, NO, YES, Reading
from truelift.feedback import InputError

_LEAST_SHARE = 0.02
_LEAST_GAIN = 0.01  # Of the variance that a split must explain.
_EPOCH = dt.datetime(1970, 1, 1)
DIALECTS = ("standard", "mysql", "bigquery", "spark")


@dataclass(frozen=True)
class Condition:
    """A number or date is at most `cut`, or a label is among `labels`; or the opposite, if `negated`.

    `blank` says whether a missing value passes, after any negation.
    """

    column: Column
    cut: float | None = None
    labels: tuple[str, ...] = ()
    negated: bool = False
    blank: bool = False

    def opposite(self) -> Condition:
        return replace(self, negated=not self.negated, blank=not self.blank)

    def holds(self, parsed: pl.Series) -> Array:
        inside = parsed.is_in(self.labels) if self.cut is None else parsed <= self.cut
        return (inside != self.negated).fill_null(self.blank).to_numpy()

    def holds_for_bins(self) -> Array:
        column = self.column
        if self.cut is None:
            inside = np.isin(["", "", *(column.levels or [""] * (column.size - 2))], self.labels)
        else:
            inside = np.r_[-np.inf, -np.inf, np.asarray(column.edges)] < self.cut
        passes = inside != self.negated
        passes[MISSING] = self.blank
        return passes

    def _cut(self) -> str:
        cut = float(self.cut or 0)
        if self.column.kind == "date":
            return str(_EPOCH + dt.timedelta(days=cut))
        return repr(cut).removesuffix(".0")

    def __str__(self) -> str:
        name = self.column.name
        if self.cut is None and not self.labels:
            return f"{name} is {'' if self.blank else 'not '}blank"
        if self.cut is None:
            text = f"{name} is {'not ' * self.negated}{' or '.join(self.labels)}"
        elif self.column.is_flag:
            text = f"{name} is {'yes' if self.negated else 'no'}"
        else:
            text = f"{name} {'>' if self.negated else '<='} {self._cut().removesuffix(' 00:00:00')}"
        return text + " (or blank)" * bool(self.blank and np.asarray(self.column.shares)[MISSING])

    def sql(self, dialect: str) -> str:
        name, (text, timestamp) = identifier(self.column.name, dialect), _TYPES[dialect]
        key = f"LOWER(TRIM(CAST({name} AS {text})))"
        relation = ">" if self.negated else "<="

        def among(words: Sequence[str], negated: bool = False) -> str:
            return f"{key} {'NOT ' * negated}IN ({', '.join(literal(word, dialect) for word in words)})"

        if self.column.kind == "label":
            known, test = (among(BLANK, True), among(self.labels, self.negated) if self.labels else "")
        elif self.column.kind == "date":
            known, test = (
                f"{name} IS NOT NULL",
                f"CAST({name} AS {timestamp}) {relation} TIMESTAMP '{self._cut()}'",
            )
        elif self.column.is_flag:
            yes, no = ("1.0", *YES), ("0.0", *NO)
            known, test = among(yes + no), among(yes if self.negated else no)
        else:  # Times zero, neither a null nor a NaN equals zero.
            known, test = f"{name} * 0 = 0", f"{name} {relation} {self._cut()}"
        if self.cut is None and not self.labels:
            test = str(self.negated).upper()
        return f"CASE WHEN {known} THEN {test} ELSE {str(self.blank).upper()} END"


_TYPES = {
    "standard": ("VARCHAR", "TIMESTAMP"),
    "mysql": ("CHAR", "DATETIME"),
    "bigquery": ("STRING", "TIMESTAMP"),
    "spark": ("STRING", "TIMESTAMP"),
}


def identifier(name: str, dialect: str) -> str:
    if dialect == "bigquery":
        return "`" + name.replace("\\", "\\\\").replace("`", "\\`") + "`"
    mark = '"' if dialect == "standard" else "`"
    return mark + name.replace(mark, 2 * mark) + mark


def literal(text: str, dialect: str) -> str:
    if dialect in ("standard", "mysql"):
        return "'" + text.replace("\\", "\\" if dialect == "standard" else "\\\\").replace("'", "''") + "'"
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


@dataclass(frozen=True)
class Segment:
    """The rows that meet every condition, their `share` of the log, and their offer (0 for none)."""

    conditions: tuple[Condition, ...]
    share: float
    offer: int = 0

    def __str__(self) -> str:
        return " and ".join(map(str, self.conditions)) or "everyone"

    def simplified(self) -> Segment:
        """Without conditions that a later one makes needless."""
        own = self.conditions

        def implied(wide: Condition, narrow: Condition) -> bool:
            alike = wide.column is narrow.column and wide.negated == narrow.negated
            return alike and bool((wide.holds_for_bins() >= narrow.holds_for_bins()).all())

        return replace(
            self,
            conditions=tuple(c for i, c in enumerate(own) if not any(implied(c, d) for d in own[i + 1 :])),
        )

    def among(self, columns: Sequence[Column], bins: Array) -> Array:
        places = {column.name: place for place, column in enumerate(columns)}
        inside = np.ones(len(bins), bool)
        for condition in self.conditions:
            inside &= condition.holds_for_bins()[bins[:, places[condition.column.name]]]
        return inside


def offers_by_rule(segments: Sequence[Segment], frame: pl.DataFrame, reading: Reading) -> Array:
    """Each raw row's offer under the segments."""
    offer = np.zeros(len(frame), np.int8)
    for segment in segments:
        inside = np.ones(len(frame), bool)
        for condition in segment.conditions:
            inside &= condition.holds(condition.column.parse(frame[condition.column.name], reading))
        offer[inside] = segment.offer
    return offer


def as_sql(segments: Sequence[Segment], offers: Sequence[str], table: str, dialect: str) -> str:
    if dialect not in DIALECTS:
        raise InputError(f"--dialect must be one of {', '.join(DIALECTS)}; got {dialect!r}.")
    tests = ["\n      AND ".join(c.sql(dialect) for c in s.conditions) or "TRUE" for s in segments]
    cases = "".join(
        f"\n    WHEN {test}\n    THEN {literal(offers[s.offer - 1], dialect)}"
        for test, s in zip(tests, segments, strict=True)
    )
    source = ".".join(identifier(part, dialect) for part in table.split("."))
    choice = f"CASE{cases}\n  END" if cases else "NULL"
    return (
        f"SELECT * FROM (\n  SELECT t.*, {choice} AS truelift_offer\n  FROM {source} t\n) chosen\nWHERE "
        "truelift_offer IS NOT NULL"
    )


def grow(columns: Sequence[Column], bins: Array, worth: Array, depth: int) -> list[Segment]:
    """The leaves of a regression tree on what each send is worth, shaped (rows, offers)."""
    least, spread = max(1, _LEAST_SHARE * len(bins)), worth.var(axis=0).sum() * len(bins)

    def leaves(rows: Array, conditions: tuple[Condition, ...]) -> Iterator[Segment]:
        splits: list[tuple[float, int, Condition]] = []
        if len(conditions) < depth:
            own = worth[rows] - worth[rows].mean(axis=0)
            splits = [
                (g, p, c)
                for p, column in enumerate(columns)
                for g, c in _splits(column, bins[rows, p], own, least)
            ]
        gain, place, condition = max(splits, key=lambda split: split[0], default=(0.0, 0, None))
        if condition is None or gain <= _LEAST_GAIN * spread + 1e-20:
            yield Segment(conditions, len(rows) / len(bins))
            return
        inside = condition.holds_for_bins()[bins[rows, place]]
        yield from leaves(rows[inside], (*conditions, condition))
        yield from leaves(rows[~inside], (*conditions, condition.opposite()))

    return list(leaves(np.arange(len(bins)), ()))


def _splits(column: Column, bins: Array, centred: Array, least: float) -> Iterator[tuple[float, Condition]]:
    """The best splits of a column, with blanks on either side."""
    counts = np.bincount(bins, minlength=column.size)
    sums = np.array([np.bincount(bins, offer, column.size) for offer in centred.T]).T

    def best(order: Array) -> Iterator[tuple[float, int, bool]]:
        for blank in (False, True) if counts[MISSING] else (False,):
            n = np.r_[0, counts[order].cumsum()] + blank * counts[MISSING]
            total = np.vstack([0 * sums[0], sums[order].cumsum(axis=0)]) + blank * sums[MISSING]
            gains = (total**2).sum(axis=1) * len(bins) / (n * (len(bins) - n)).clip(1)
            gains[np.minimum(n, len(bins) - n) < least] = 0
            yield float(gains.max()), int(gains.argmax()), blank

    if column.edges is not None:
        for gain, taken, blank in best(np.arange(1, column.size - 1)):
            yield (gain, Condition(column, _readable(column, taken - 1) if taken else None, blank=blank))
        return
    seen = np.flatnonzero(counts[OTHER + 1 :]) + OTHER + 1
    order = seen[(sums[seen].sum(axis=1) / counts[seen]).argsort()]
    options: list[Any] = [(*found, own) for own in (order, order[::-1]) for found in best(own)]
    # Of two ways to say one split, the one that names fewer labels.
    gain, taken, blank, own = max(options, key=lambda option: option[0] * (1 - 1e-9 * option[1]))
    yield (
        gain,
        Condition(
            column,
            None,
            tuple(sorted((column.levels or [])[b - OTHER - 1] for b in own[:taken])),
            blank=blank,
        ),
    )


def _readable(column: Column, place: int) -> float:
    """The roundest number that splits the bins as this edge does."""
    edges = np.asarray(column.edges)
    high = float(edges[place])
    low = (
        float(edges[place - 1])
        if place
        else high - (edges[1] - high if len(edges) > 1 else max(abs(high), 1))
    )
    if column.size < 200:  # Each bin is one value, and the cut must not pass under it.
        if (edges % 0.5 == 0).all() and math.floor(high) > low:
            return math.floor(high)
        low = high - (high - low) / 50
    for digits in range(1, 17):
        if low < (cut := float(f"{low / 2 + high / 2:.{digits}g}")) <= high:
            return cut
    return high
