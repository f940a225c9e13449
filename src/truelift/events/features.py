"""`features`: a table, with what each person had done by each row's own time."""

from __future__ import annotations

import datetime as dt
from collections.abc import Sequence

from truelift.events.clock import Clock, column_or_date
from truelift.events.history import WINDOWS, History, Offers
from truelift.events.reading import retyping, stream
from truelift.feedback import InputError
from truelift.files import PathLike, refuse_overwrite
from truelift.spelling import ages
from truelift.spelling.values import Reading
from truelift.tables.shards import ROW
from truelift.tables.sheets import name_key
from truelift.tables.table import Source, open_table
from truelift.tables.writing import write_table


def features(
    table: Source,
    events: Source,
    *,
    id: str,
    time: str,
    as_of: str | dt.date,
    value: str | None = None,
    discount: str | None = None,
    category: str | None = None,
    categories: Sequence[str] = (),
    windows: Sequence[str] = WINDOWS,
    past_offers: Source | None = None,
    assigned_at: str | None = None,
    treatment: str | None = None,
    control: object = None,
    window: str | dt.timedelta = "7d",
    prefix: str = "",
    timezone: str | None = None,
    out: PathLike | None = None,
    reading: Reading | None = None,
) -> Source:
    """Add recency, frequency, value and trend to a table, from the events strictly before each row's time.

    Args:
        table: A log or an audience.
        events: Orders, visits or any other events, in any order.
        id: The person, in every table.
        time: When an event happened. One that has only a date counts once that day is over.
        as_of: The column with each row's time, or one date for all.
        value: An event's amount. A blank adds nothing.
        discount: An event's discount, or whether it had one.
        category: An event's kind. Each gets its share of the person's events.
        categories: Only these of the kinds.
        windows: How far back counts and sums look.
        past_offers: Who was sent an offer, and when.
        assigned_at: The time in `past_offers`.
        treatment: The arm in `past_offers`, where some of its rows were sent nothing.
        control: The arm of those rows, where its label does not make that plain.
        window: An event this soon after an offer is a response to it.
        prefix: Goes before each new column's name, to tell several histories apart.
        timezone: The zone of times that state none.
        out: Stream the table to this file, and return None.
        reading: Settles what a file leaves ambiguous.

    Returns:
        The table's rows in order, with the new columns, as the caller's kind of table (polars for a path).

    Examples:
        >>> orders = pl.DataFrame({"id": 1, "at": ["2026-02-01", "2026-02-27", "2026-03-01"]})
        >>> row = tl.features(pl.DataFrame({"id": [1]}), orders, id="id", time="at", as_of="2026-03-01")
        >>> row.select("events", "events_7d", "days_since_last_event").row(0)
        (2, 1, 2.0)
    """
    as_of, clock = column_or_date(as_of), Clock(timezone)
    rows = open_table(table, [id, *ages.as_of_columns(as_of)], reading)
    happened = open_table(events, [id, time, *filter(None, [value, discount, category])], reading)
    offers, paths = None, [*rows.paths, *happened.paths]
    if (past_offers is None) != (assigned_at is None) or (categories and not category):
        raise InputError(
            "--past-offers goes with --assigned-at, and --categories with --category. Give both."
        )
    if assigned_at:
        sends = open_table(past_offers, [id, assigned_at], reading)
        offers, paths = (
            Offers.read(sends, id, assigned_at, treatment, control, window, clock),
            [*paths, *sends.paths],
        )
    refuse_overwrite([out], paths)
    history = History(
        happened, id, time, clock, value, discount, category, categories, windows, offers, prefix
    )
    rows.find([id, *ages.as_of_columns(as_of)])
    shards = stream(rows, rows.columns).keep("Reading", sparing=True)
    if rows.reading.decimal != ".":  # The new columns have a point, so the others must too.
        others = [name for name in rows.columns if name_key(name) != name_key(id)]
        shards = shards.map(retyping(shards, others, rows.reading, with_dates=False))
    extended = history.added_to(shards, rows.name, as_of, rows.reading).map(lambda frame: frame.drop(ROW))
    if out is not None:
        return write_table(extended, out)
    return rows.kind(extended.collect(), False)
