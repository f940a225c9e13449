"""A shallow tree in the user's own column names, as words and as a filter."""

from __future__ import annotations

import datetime as dt
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.encoding.features import MISSING, OTHER, Column
from truelift.feedback import InputError
from truelift.spelling import ages
from truelift.spelling.values import Reading

_LEAST_SHARE = 0.02
_LEAST_GAIN = 0.01  # Of the variance that a split must explain.
_EPOCH = dt.datetime(1970, 1, 1)
_DAY_ROUNDING = 2e-11  # Days are floats, so two equal times can differ by this much.


@dataclass(frozen=True)
class Condition:
    """A number, date or age is at most `cut`, or a label is among `labels`; or the opposite, if `negated`.

    `blank` says whether a missing value passes, after any negation.
    """

    column: Column
    cut: float | None = None
    labels: tuple[str, ...] = ()
    negated: bool = False
    blank: bool = False

    def opposite(self) -> Condition:
        return replace(self, negated=not self.negated, blank=not self.blank)

    @property
    def is_flag(self) -> bool:
        """Whether it asks yes or no."""
        column = self.column
        return self.cut is not None and column.kind == "number" and column.is_flag and _is_whole(column)

    @property
    def seconds(self) -> int:
        """The cut of a date or an age. Every database can count in whole seconds."""
        return round((self.cut or 0) * 86_400)

    @property
    def moment(self) -> dt.datetime:
        """The cut of a date, in UTC."""
        return _EPOCH + dt.timedelta(seconds=self.seconds)

    def holds(self, parsed: pl.Series) -> Array:
        if self.cut is None:
            inside = parsed.is_in(self.labels)
        elif self.column.kind == "number":
            inside = parsed <= self.cut
        else:
            inside = parsed <= self.seconds / 86_400 + _DAY_ROUNDING
        return (inside != self.negated).fill_null(self.blank).to_numpy()

    @cached_property
    def passing_bins(self) -> Array:
        """`holds` for the least value of each of the column's bins. A rare label is none of those named."""
        if self.column.edges is None:
            return self.holds(pl.Series([None, "", *(self.column.levels or ())], dtype=pl.String))
        return self.holds(pl.Series([None, -math.inf, *np.nextafter(self.column.edges, math.inf).tolist()]))

    def __str__(self) -> str:
        name, kind = self.column.name, self.column.kind
        if self.cut is None and not self.labels:
            return f"{name} is {'' if self.blank else 'not '}blank"
        if self.cut is None:
            labels = " or ".join(map(self.column.as_written, self.labels))
            text = f"{name} is {'not ' if self.negated else ''}{labels}"
        elif self.is_flag:
            text = f"{name} is {'yes' if self.negated else 'no'}"
        else:
            cut = str(self.moment).removesuffix(" 00:00:00") if kind == "date" else str(self.cut)
            subject = f"days since {name}" if kind == "age" else name
            text = f"{subject} {'>' if self.negated else '<='} {cut.removesuffix('.0')}"
        return f"{text} (or blank)" if self.blank and np.asarray(self.column.shares)[MISSING] else text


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

        def implied(wide: Condition, narrow: Condition) -> bool:
            alike = wide.column is narrow.column and wide.negated == narrow.negated
            return alike and bool((wide.passing_bins >= narrow.passing_bins).all())

        needed: list[Condition] = []
        for condition in self.conditions:
            needed = [earlier for earlier in needed if not implied(earlier, condition)] + [condition]
        return replace(self, conditions=tuple(needed))

    def among(self, columns: Sequence[Column], bins: Array) -> Array:
        places = {column.name: place for place, column in enumerate(columns)}
        inside = np.ones(len(bins), bool)
        for condition in self.conditions:
            inside &= condition.passing_bins.take(bins[:, places[condition.column.name]])
        return inside


def offers_by_rule(
    segments: Sequence[Segment], frame: pl.DataFrame, reading: Reading, as_of: str | None = None
) -> Array:
    """Each raw row's offer under the segments. Ages are counted up to `as_of`, a column or a date."""
    present = ages.present_day(_needed_as_of(segments, as_of), frame, reading)
    offer = np.zeros(len(frame), np.int8)
    for segment in segments:
        inside = np.ones(len(frame), bool)
        for condition in segment.conditions:
            inside &= condition.holds(condition.column.parse(frame[condition.column.name], reading, present))
        offer[inside] = segment.offer
    return offer


def as_sql(
    segments: Sequence[Segment], offers: Sequence[str], table: str, dialect: str, as_of: str | None = None
) -> str:
    """A query for the rows that `offers_by_rule` gives an offer."""
    from truelift.segments import sql  # sqlglot is slow to import.

    return sql.query(segments, offers, table, dialect, _needed_as_of(segments, as_of))


def _needed_as_of(segments: Sequence[Segment], as_of: str | None) -> str | None:
    """None where no rule asks for an age."""
    aged = [c.column.name for segment in segments for c in segment.conditions if c.column.kind == "age"]
    if aged and as_of is None:
        raise InputError(
            f"A rule counts the days since {aged[0]!r}. Give the date to count to, with --as-of."
        )
    return as_of if aged else None


def grow(
    columns: Sequence[Column], bins: Array, worth: Array, depth: int, weight: Array | None = None
) -> list[Segment]:
    """The leaves of a regression tree on what each send is worth, shaped (rows, offers).

    `weight` is how many people each row stands for. Shares and splits count people.
    """
    people = np.ones(len(bins)) if weight is None else np.asarray(weight, float)

    def centred(rows: Array) -> Array:
        return worth[rows] - np.average(worth[rows], axis=0, weights=people[rows])

    everyone = np.arange(len(bins))
    least, spread = _LEAST_SHARE * people.sum(), (people @ centred(everyone) ** 2).sum()

    def leaves(rows: Array, conditions: tuple[Condition, ...]) -> Iterator[Segment]:
        splits: list[tuple[float, int, Condition]] = []
        if len(conditions) < depth:
            residuals, row_people = centred(rows), people[rows]
            splits = [
                (gain, place, condition)
                for place, column in enumerate(columns)
                for gain, condition in _splits(column, bins[rows, place], residuals, row_people, least)
            ]
        gain, place, condition = max(splits, key=lambda split: split[0], default=(0.0, 0, None))
        if condition is None or gain <= _LEAST_GAIN * spread + 1e-20:
            yield Segment(conditions, float(people[rows].sum() / people.sum()))
            return
        inside = condition.passing_bins[bins[rows, place]]
        yield from leaves(rows[inside], (*conditions, condition))
        yield from leaves(rows[~inside], (*conditions, condition.opposite()))

    return list(leaves(everyone, ()))


def _splits(
    column: Column, bins: Array, residuals: Array, people: Array, least: float
) -> Iterator[tuple[float, Condition]]:
    """The best splits of a column, with blanks on either side, and at least `least` people on each."""
    counts, everyone = np.bincount(bins, people, column.size), people.sum()
    sums = np.array([np.bincount(bins, people * offer, column.size) for offer in residuals.T]).T

    def best(order: Array) -> Iterator[tuple[float, int, bool]]:
        for blank in (False, True) if counts[MISSING] else (False,):
            n = np.r_[0, counts[order].cumsum()] + blank * counts[MISSING]
            total = np.vstack([0 * sums[0], sums[order].cumsum(axis=0)]) + blank * sums[MISSING]
            gains = (total**2).sum(axis=1) * everyone / (n * (everyone - n)).clip(least**2)
            gains[np.minimum(n, everyone - n) < least] = 0
            yield float(gains.max()), int(gains.argmax()), blank

    if column.edges is not None:
        for gain, taken, blank in best(np.arange(1, column.size - 1)):
            yield (gain, Condition(column, _readable(column, taken - 1) if taken else None, blank=blank))
        return
    seen = np.flatnonzero(counts[OTHER + 1 :]) + OTHER + 1
    order = seen[(sums[seen].sum(axis=1) / counts[seen]).argsort()]
    options = [(*found, ranked) for ranked in (order, order[::-1]) for found in best(ranked)]
    # Of two ways to say one split, the one that names fewer labels.
    gain, taken, blank, ranked = max(options, key=lambda option: option[0] * (1 - 1e-9 * option[1]))
    labels = sorted((column.levels or [])[place - OTHER - 1] for place in ranked[:taken])
    yield gain, Condition(column, None, tuple(labels), blank=blank)


def _is_whole(column: Column) -> bool:
    """Whether the log held only whole numbers. Edges lie midway between its values."""
    whole_ends = all(end % 1 == 0 for end in column.span or ())
    return whole_ends and bool((np.asarray(column.edges) % 0.5 == 0).all())


def _readable(column: Column, place: int) -> float:
    """The roundest number that splits the bins as this edge does."""
    edges = np.asarray(column.edges)
    high = float(edges[place])
    first_width = edges[1] - high if len(edges) > 1 else max(abs(high), 1)
    low = float(edges[place - 1]) if place else high - first_width
    if column.size < 200:  # Each bin is one value, and the cut must not pass under it.
        if _is_whole(column) and math.floor(high) > low:
            return math.floor(high)
        low = high - (high - low) / 50
    for digits in range(1, 17):
        if low < (cut := float(f"{low / 2 + high / 2:.{digits}g}")) <= high:
            return cut
    return high
