"""The table of who was put in which arm, and any table of customers to join to it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.arms import Arms
from truelift.events.clock import Clock
from truelift.events.people import Timeline, match_key, named_key
from truelift.events.reading import AT, PERSON, arms_of, retyping, stream
from truelift.events.windows import separate_sends
from truelift.feedback import InputError, counted, notice, quoted
from truelift.spelling import values
from truelift.tables.shards import ROW, LocalShards, unpack
from truelift.tables.sheets import name_key
from truelift.tables.table import Table


def read_people(table: Table, roles: Sequence[str], without: Sequence[str] = ()) -> LocalShards:
    """The columns with `roles`, and then the others as numbers and dates where that is what they hold."""
    taken = set(map(name_key, [*roles, *without]))
    others = [name for name in table.columns if name_key(name) not in taken]
    rows = stream(table, [*roles, *others]).keep("Reading")
    return rows.map(retyping(rows, others, table.reading, with_dates=True))


@dataclass(frozen=True)
class Sends:
    """Of so many `assignments`, the `rows` that are not repeats, with their `arm` and table `place`."""

    assignments: int
    rows: Timeline
    arms: Arms
    arm: Array
    place: Array

    @classmethod
    def read(
        cls,
        rows: LocalShards,
        table: Table,
        keys: list[str],
        treatment: str,
        assigned_at: str,
        control: object,
        span: int,
        clock: Clock,
    ) -> Sends:
        def compact(frame: pl.DataFrame) -> pl.DataFrame:
            key, at = named_key(frame, keys, table.name), clock.instants(frame, assigned_at, table.reading)
            return frame[ROW, treatment].with_columns(pl.Series(PERSON, key), pl.Series(AT, at))

        frame = rows.map(compact).collect()
        if frame.is_empty():
            raise InputError(f"{table.name} has a header but no rows. Check the export.")
        arms, given = (
            arms_of(frame[treatment], control),
            Timeline.of(unpack(frame, PERSON), unpack(frame, AT)),
        )
        arm, place = arms.numbers(frame[treatment]).to_numpy()[given.order], unpack(frame, ROW)[given.order]
        at_once = ~given.is_first & (given.time == np.roll(given.time, 1)) & (arm != np.roll(arm, 1))
        if at_once.any():
            both = rows.filter(pl.col(ROW).is_in(place[at_once][:1000].tolist())).collect()[keys[0]]
            raise InputError(
                f"{quoted(values.text(both).unique().sort())} went into two arms at the same time. Keep the "
                "true one."
            )
        kept = separate_sends(given, arm, span)
        return cls(len(frame), Timeline.of(given.key[kept], given.time[kept]), arms, arm[kept], place[kept])


def with_customers(log: LocalShards, customers: Table, id: str) -> LocalShards:
    """Each row with its person's columns. The customers are held in memory."""
    people = read_people(customers, [id]).collect()
    people = people.with_columns(pl.Series(PERSON, named_key(people, [id], customers.name))).drop(ROW)
    people = people.unique(pl.exclude(id))
    if len(twice := people.filter(pl.col(PERSON).is_duplicated())[id]):
        raise InputError(
            f"{customers.name} has different rows for one {id!r}, such as "
            f"{quoted(twice.unique().sort(), 3)}. Keep one for each, as it stood before the sends."
        )
    people, taken = people.drop(id), set(map(name_key, next(iter(log)).columns))
    if clash := [name for name in people.columns if name_key(name) in taken]:
        raise InputError(f"The assignments and {customers.name} both have {quoted(clash)}. Keep it in one.")
    keyed = log.map(lambda frame: frame.with_columns(pl.Series(PERSON, match_key(frame, [id]))))
    unknown, rows = keyed.total(lambda f: np.array([len(f.join(people, PERSON, "anti")), len(f)])).tolist()
    if 2 * unknown > rows:
        raise InputError(
            f"{customers.name} lacks the {id!r} of {unknown:,} of {counted(rows)}. Check that both write it "
            "alike."
        )
    if unknown:
        notice(f"{customers.name} lacks the {id!r} of {counted(unknown)}, which get blanks in its columns.")
    return keyed.map(lambda frame: frame.join(people, PERSON, "left", maintain_order="left").drop(PERSON))
