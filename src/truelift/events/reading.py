"""Tables of events and of people, as streams of rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import polars as pl

from truelift.campaigns.arms import Arms, find_arms
from truelift.campaigns.roles import Roles
from truelift.encoding.binning import kind_of
from truelift.events.clock import Clock
from truelift.events.people import match_key
from truelift.feedback import InputError, counted, notice, quoted
from truelift.spelling import dates, values
from truelift.spelling.values import Reading
from truelift.tables.shards import LocalShards, Transform
from truelift.tables.table import Source, Table, open_table

KINDS = {
    "exposure": ("exposure", "exposed", "impression", "view"),
    "click": ("click", "clicked"),
    "redemption": ("redemption", "redeemed", "redeem"),
    "conversion": ("conversion", "converted", "purchase", "order", "install", "download"),
}
EXPOSURE, CLICK, REDEMPTION, CONVERSION = range(4)
OTHER = -1
PERSON, AT, BY, KIND, VALUE = (f"__{name}__" for name in ("person", "at", "by", "kind", "value"))


def stream(table: Table, names: Iterable[str]) -> LocalShards:
    if not isinstance(shards := table.read(names), LocalShards):
        raise InputError(
            "Events are read on one machine. Write the DataFrame as Parquet, and give its folder."
        )
    return shards


def retyping(rows: LocalShards, names: Sequence[str], reading: Reading, *, with_dates: bool) -> Transform:
    """Reads text as numbers and dates while the file's own way of spelling them is known."""

    def kinds(frame: pl.DataFrame) -> set[tuple[str, str]]:
        texts = (frame[name] for name in names if frame[name].dtype == pl.String and frame[name].count())
        return {(c.name, "digits" if c.str.contains(r"^\d*$").all() else kind_of(c, reading)) for c in texts}

    found = rows.gather(kinds, lambda some, more: some | more)
    numbers, times, labels = (
        {name for name, its in found if its == kind} for kind in ("number", "date", "label")
    )
    readers: dict[str, Callable[[pl.Series, Reading], pl.Series]] = dict.fromkeys(
        numbers - times - labels, values.numbers
    )
    readers |= dict.fromkeys(times - numbers - labels if with_dates else (), dates.moments)
    return lambda frame: frame.with_columns(read(frame[n], reading).alias(n) for n, read in readers.items())


def arms_of(labels: pl.Series, control: object) -> Arms:
    cells = values.text(labels).rename("label").value_counts(name="rows").with_columns(bought=0, engaged=0)
    roles = Roles(
        treatment=labels.name, outcome="converted", control=None if control is None else str(control)
    )
    return find_arms(cells, roles)


@dataclass(frozen=True)
class Events:
    """Each event's `PERSON`, `KIND` and `VALUE`, and when it happened: `AT` the earliest, and `BY` the
    latest.

    The `main` table is the one with the conversions.
    """

    rows: LocalShards
    kinds: set[str]
    first_conversion: int
    last: int
    main: Table
    paths: list[Path]


def read_events(
    events: Source | Mapping[str, Source],
    keys: list[str],
    time: str,
    event: str | None,
    value: str | None,
    labels: Mapping[str, str],
    clock: Clock,
    reading: Reading | None,
) -> Events:
    sources = dict[str | None, Source](events.items() if isinstance(events, Mapping) else [(None, events)])
    odd = {*sources, *labels} - {None, *KINDS}
    if odd or (None in sources and not event):
        raise InputError(
            f"Check {quoted(odd or ['--event'])}: give one table with an --event column, or one for each of "
            f"{', '.join(KINDS)}."
        )
    usual = {word: kind for kind, words in KINDS.items() if kind not in labels for word in words}
    words = usual | {f"{word}s": kind for word, kind in usual.items()}
    words |= {label.strip().lower(): kind for kind, label in labels.items()}
    numbers, other = {word: list(KINDS).index(kind) for word, kind in words.items()}, set[str]()

    def compact(kind: str | None, spelling: Reading, frame: pl.DataFrame) -> pl.DataFrame:
        if kind:
            number = pl.repeat(list(KINDS).index(kind), len(frame), dtype=pl.Int8, eager=True)
        else:
            word = values.labels(frame[str(event)]).fill_null("")
            number = word.replace_strict(numbers, default=OTHER, return_dtype=pl.Int8)
            other.update(word.filter(number == OTHER).unique().head(20))
        worth = (
            values.numbers(frame[value], spelling)
            if value in frame.columns
            else pl.zeros(len(frame), eager=True)
        )
        if blank := worth.filter(number == CONVERSION).null_count():
            raise InputError(f"Column {value!r} is blank on {counted(blank, 'conversion')}. Fill them in.")
        at, by = clock.span(frame[time], spelling)
        return pl.DataFrame(
            {PERSON: match_key(frame, keys), AT: at, BY: by, KIND: number, VALUE: worth.fill_null(0)}
        )

    tables, streams = {}, list[Iterable[pl.DataFrame]]()
    for kind, source in sources.items():
        names = [
            *keys,
            time,
            *filter(None, [None if kind else event, value if kind in (None, "conversion") else None]),
        ]
        table = tables[kind] = open_table(source, names, reading)
        streams.append(stream(table, names).map(partial(compact, kind, table.reading)))

    def frames() -> Iterator[pl.DataFrame]:
        return chain.from_iterable(streams)

    rows = LocalShards(frames).keep("Reading events")
    latest = rows.map(lambda frame: frame.group_by(KIND).agg(pl.max(AT), pl.min(BY))).collect()
    if CONVERSION not in latest[KIND]:
        raise InputError(
            f"No event is a conversion{f': they are {quoted(sorted(other))}' if other else ''}. Name it "
            "with --label conversion=WORD."
        )
    if other:
        notice(
            f"Events of the kinds {quoted(sorted(other))} are not used. To use one, give --label KIND=WORD."
        )
    kinds = {kind for number, kind in enumerate(KINDS) if number in latest[KIND]}
    paths = [path for table in tables.values() for path in table.paths]
    return Events(
        rows,
        kinds,
        int(latest.filter(pl.col(KIND) == CONVERSION)[BY].to_numpy().min()),
        int(latest[AT].to_numpy().max()),
        tables.get(None) or tables["conversion"],
        paths,
    )
