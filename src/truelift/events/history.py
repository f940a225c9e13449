"""Features from each person's events, as they stood at each row's own time."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.events.clock import DAY, Clock, span_of
from truelift.events.people import Timeline, match_key, named_key
from truelift.events.reading import AT, BY, PERSON, VALUE, arms_of, stream
from truelift.events.totals import Totals
from truelift.feedback import InputError, progress, quoted
from truelift.spelling import ages, values
from truelift.spelling.values import Reading
from truelift.tables.shards import LocalShards, unpack
from truelift.tables.sheets import name_key
from truelift.tables.table import Table
from truelift.threads import ahead

WINDOWS = ("7d", "30d", "90d", "365d")
MOST_CATEGORIES = 60
BLOCK_ROWS = 1_500_000  # Whose totals are in memory at once. Each block is one pass over the events.
_DISCOUNT, _DISCOUNTED, _CATEGORY = "__discount__", "__discounted__", "__category__"


@dataclass(frozen=True)
class Offers:
    """Past sends, and how long after one an event is a response."""

    sends: Timeline
    window: int

    @classmethod
    def read(
        cls,
        table: Table,
        id: str,
        assigned_at: str,
        treatment: str | None,
        control: object,
        window: str | dt.timedelta,
        clock: Clock,
    ) -> Offers:
        def compact(frame: pl.DataFrame) -> pl.DataFrame:
            sends = {PERSON: match_key(frame, [id]), AT: clock.instants(frame, assigned_at, table.reading)}
            return pl.DataFrame(sends).with_columns(frame[name] for name in [treatment] if name)

        names = [id, *ages.as_of_columns(assigned_at), *filter(None, [treatment])]
        sends = stream(table, names).map(compact).collect()
        if treatment:
            sends = sends.filter(arms_of(sends[treatment], control).numbers(sends[treatment]) > 0)
        sends = sends[PERSON, AT].unique()
        return cls(Timeline.of(unpack(sends, PERSON), unpack(sends, AT)), span_of(window, "--window"))


@dataclass(frozen=True)
class History:
    """A table of events, and the settings of `features`."""

    events: Table
    id: str
    time: str
    clock: Clock
    value: str | None = None
    discount: str | None = None
    category: str | None = None
    categories: Sequence[str] = ()
    windows: Sequence[str] = WINDOWS
    offers: Offers | None = None
    prefix: str = ""

    def added_to(self, rows: LocalShards, name: str, as_of: str, reading: Reading) -> LocalShards:
        """The `rows` of the table of that `name`, each with its features, worked out on each pass."""

        def placed(frame: pl.DataFrame) -> pl.DataFrame:
            spelled = {name_key(column): column for column in frame.columns}
            key, when = (
                named_key(frame, [spelled[name_key(self.id)]], name),
                spelled.get(name_key(as_of), as_of),
            )
            return frame.with_columns(
                pl.Series(PERSON, key), pl.Series(AT, self.clock.instants(frame, when, reading))
            )

        rows = rows.map(placed).keep("Reading", sparing=True)
        sizes, latest = (
            rows.total(lambda frame: [len(frame)]),
            rows.gather(lambda f: unpack(f, AT).max(initial=0), max),
        )
        again = sum(sizes) > BLOCK_ROWS or self.offers
        events = self._compact.keep("Reading events", sparing=True) if again else self._compact

        def frames() -> Iterator[pl.DataFrame]:
            block, responses, matched = list[pl.DataFrame](), self._responses(events), 0
            for count, frame in enumerate(rows, 1):
                block.append(frame)
                if sum(map(len, block)) >= BLOCK_ROWS or count == len(sizes):
                    people = pl.concat(part[PERSON, AT] for part in block)
                    timeline = Timeline.of(unpack(people, PERSON), unpack(people, AT))
                    columns, hits = self._of_rows(timeline, events, latest, responses)
                    yield from self._joined(block, columns)
                    block, matched = [], matched + hits
            if sum(sizes) and not matched:
                raise InputError(
                    f"No {self.id!r} of {name} is in {self.events.name}. Check that both write it alike: "
                    "007 is not 7."
                )

        return LocalShards(frames)

    @cached_property
    def _spans(self) -> dict[str, int]:
        """The windows by their names, shortest first."""
        names = [self.windows] if isinstance(self.windows, str) else self.windows
        spans = {span_of(name, "--windows"): str(name).replace(" ", "") for name in names}
        return {spans[span]: span for span in sorted(spans)}

    @cached_property
    def _raw(self) -> LocalShards:
        names = self.id, self.time, self.value, self.discount, self.category
        return stream(self.events, filter(None, names))

    @cached_property
    def _compact(self) -> LocalShards:
        reading = self.events.reading

        def compact(frame: pl.DataFrame) -> pl.DataFrame:
            at, by = self.clock.span(frame[self.time], reading)
            columns: dict[str, Array | pl.Series] = {PERSON: match_key(frame, [self.id]), AT: at, BY: by}
            if self.value:
                columns[VALUE] = values.numbers(frame[self.value], reading).fill_null(0)
            if self.discount:
                discount = values.numbers(frame[self.discount], reading).fill_null(0).abs()
                columns |= {_DISCOUNT: discount, _DISCOUNTED: discount > 0}
            if self.category:
                columns[_CATEGORY] = values.labels(frame[self.category])
            return pl.DataFrame(columns)

        return self._raw.map(compact)

    def _responses(self, events: LocalShards) -> tuple[Array, Array] | None:
        """Who responded to each past offer that had a response, and when that was known."""
        if not self.offers:
            return None
        sends = self.offers.sends
        totals = Totals(sends, [], 0)
        for frame in events:
            totals.add(*_placed(frame), np.zeros((len(frame), 0)))
        totals.finish()
        responded = totals.next_event < sends.time + self.offers.window
        return sends.key[responded], totals.next_event[responded]

    def _of_rows(
        self, rows: Timeline, events: LocalShards, latest: int, responses: tuple[Array, Array] | None
    ) -> tuple[pl.DataFrame, int]:
        """The rows' features, and how many of the events are their people's."""
        quantities = [*[VALUE] * bool(self.value), *[_DISCOUNT, _DISCOUNTED] * bool(self.discount)]
        kinds = (
            values.labels(pl.Series(self.categories, dtype=pl.String)).unique(maintain_order=True).to_list()
        )
        room = len(kinds) or MOST_CATEGORIES * bool(self.category)
        totals = Totals(rows, [*self._spans.values()], 1 + len(quantities), room)

        def add(frame: pl.DataFrame) -> int:
            amounts = np.column_stack([np.ones(len(frame)), *(unpack(frame, name) for name in quantities)])
            category = self._numbered(frame, kinds, latest) if self.category else None
            totals.add(*_placed(frame), amounts, category)
            return len(frame)

        with progress("Adding up events") as step:
            for added in ahead(add, events, 1):  # One thread adds while the others read.
                step(added)
        self.clock.check()
        totals.finish()
        named = chain(self._of_events(totals, ["", *quantities], kinds), self._of_offers(rows, responses))
        columns = [
            pl.Series(self.prefix + name, rows.unsorted(column), nan_to_null=True) for name, column in named
        ]
        return pl.DataFrame(columns), totals.matched

    def _numbered(self, frame: pl.DataFrame, kinds: list[str], latest: int) -> Array:
        """Each event's place among the `kinds`, which grow by those of events before the `latest` row."""
        if not self.categories:
            seen = frame.filter(pl.col(BY) < latest)[_CATEGORY].drop_nulls().unique()
            kinds += set(seen).difference(kinds)
        if len(kinds) > MOST_CATEGORIES:
            raise InputError(
                f"Column {self.category!r} has over {MOST_CATEGORIES} values, such as "
                f"{quoted(sorted(kinds), 3)}. Give a coarser column, or choose some with --categories."
            )
        known = pl.Series(kinds, dtype=pl.String)
        return (
            frame[_CATEGORY]
            .replace_strict(known, range(len(kinds)), default=-1, return_dtype=pl.Int32)
            .to_numpy()
        )

    def _of_events(
        self, totals: Totals, quantities: list[str], kinds: list[str]
    ) -> Iterator[tuple[str, Array]]:
        events = totals.total(0)
        each = 1 / np.where(events > 0, events, np.nan)
        yield "events", events.astype(np.int64)
        yield "days_since_last_event", totals.since_last / DAY
        yield "days_since_first_event", totals.since_first / DAY
        yield from self._by_window("events", totals, 0)
        if self.value:
            yield "total_value", totals.total(1)
            yield "mean_value", totals.total(1) * each
            yield from self._by_window("value", totals, 1)
        if self.discount:
            yield "total_discount", totals.total(quantities.index(_DISCOUNT))
            yield "discounted_share", totals.total(quantities.index(_DISCOUNTED)) * each
        for kind in sorted(kinds):
            yield (
                f"share_{kind.replace(' ', '_')}",
                (totals.in_category(kinds.index(kind)) * each).astype(np.float32),
            )

    def _by_window(self, name: str, totals: Totals, quantity: int) -> Iterator[tuple[str, Array]]:
        """A trend is a window's total, less what it would be at the pace of the next longer one."""
        sums = {window: totals.total(quantity, place) for place, window in enumerate(self._spans)}
        for window, total in sums.items():
            yield f"{name}_{window}", total if quantity else total.astype(np.int64)
        for short, long in pairwise(sums):
            trend = sums[short] - sums[long] * self._spans[short] / self._spans[long]
            yield f"{name}_trend_{short}", trend.round(8)

    def _of_offers(
        self, rows: Timeline, responses: tuple[Array, Array] | None
    ) -> Iterator[tuple[str, Array]]:
        if not (self.offers and responses):
            return
        sent, responded = Totals(rows, [*self._spans.values()], 1), Totals(rows, [], 1)
        for totals, (key, at) in (
            (sent, (self.offers.sends.key, self.offers.sends.time)),
            (responded, responses),
        ):
            totals.add(key, at, at, np.ones((len(key), 1)))
            totals.finish()
        yield "offers", sent.total(0).astype(np.int64)
        yield from (
            (f"offers_{name}", sent.total(0, place).astype(np.int64))
            for place, name in enumerate(self._spans)
        )
        yield "days_since_last_offer", sent.since_last / DAY
        yield "responses", responded.total(0).astype(np.int64)
        yield "response_rate", responded.total(0) / np.where(sent.total(0) > 0, sent.total(0), np.nan)

    def _joined(self, block: list[pl.DataFrame], columns: pl.DataFrame) -> Iterator[pl.DataFrame]:
        taken, start = set(map(name_key, block[0].columns)), 0
        if clash := [name for name in columns.columns if name_key(name) in taken]:
            raise InputError(f"The table already has {quoted(clash)}. Rename that, or give --prefix.")
        for frame in block:
            yield frame.drop(PERSON, AT).hstack(columns.slice(start, len(frame)))
            start += len(frame)


def _placed(events: pl.DataFrame) -> tuple[Array, Array, Array]:
    return unpack(events, PERSON), unpack(events, AT), unpack(events, BY)
