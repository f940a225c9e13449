"""Commands that turn timestamped events into a log, and into features."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

import truelift as tl
from truelift.cli import flags as f
from truelift.cli.app import command, show, wrote
from truelift.feedback import InputError

Id = Annotated[str, f.flag("COL", "The person, in every table.", "--id")]
Time = Annotated[str, f.flag("COL", "When an event happened.")]
Control = Annotated[str | None, f.flag("VALUE", "The arm that got nothing.")]
Timezone = Annotated[str | None, f.flag("NAME", "The zone of times that state none.")]
Discount = Annotated[str | None, f.flag("COL", "An event's discount, or whether it had one.")]
Category = Annotated[str | None, f.flag("COL", "An event's kind. Each gets its share of the events.")]


@dataclass
class EventFlags:
    id: Id
    treatment: Annotated[str, f.flag("COL", "The arm.")]
    assigned_at: Annotated[str, f.flag("COL|DATE", "When the row was assigned.")]
    time: Time
    window: Annotated[str, f.flag("7d|36h|2w", "How long after the assignment events count.")]
    event: Annotated[str | None, f.flag("COL", "The kind of event, where they are in one table.")] = None
    item: Annotated[str | None, f.flag("COL", "An ad or item that events must match too.")] = None
    value: Annotated[str | None, f.flag("COL", "A conversion's revenue.")] = None
    control: Control = None
    engagement: Annotated[
        str | None,
        f.flag("click|redemption|exposure", "What counts as engaging. Default: a redemption, else a click."),
    ] = None
    timezone: Timezone = None
    until: Annotated[str | None, f.flag("TIME", "When the events were exported. Default: the last.")] = None
    follow_up: Annotated[
        str | None, f.flag("28d", "How long conversions are followed. Default: up to 6 windows.")
    ] = None
    customers: Annotated[str | None, f.flag("FILE", "One row for each person, to join on.")] = None
    features: Annotated[
        bool, Option("--features", help="Add the columns of `features`, as of each send.")
    ] = False
    discount: Discount = None
    category: Category = None
    remeasure: Annotated[bool, Option("--remeasure", help="Bring an earlier log's outcomes up to date.")] = (
        False
    )


@command(
    "prepare arms.csv events.csv --id user --treatment arm --assigned-at since --event type --time at "
    "--window 7d --out log.csv"
)
def prepare(
    assignments: Annotated[str, f.Argument(metavar="ASSIGNMENTS", help="Who got which arm, and when.")],
    events: Annotated[
        list[str],
        f.Argument(
            metavar="EVENTS...",
            help="One table, or KIND=FILE for exposure, click, redemption and conversion.",
        ),
    ],
    roles: EventFlags,
    to: f.OutTable,
    files: f.FileFlags,
    label: Annotated[
        f.Texts, f.flag("KIND=WORD", "What --event calls a kind, as in conversion=signup.")
    ] = None,
    as_json: f.Json = False,
) -> None:
    """Turn assignments and timestamped events into a campaign log."""
    from truelift.events.reading import KINDS

    by_kind = _pairs(events)
    out = to.checked(assignments, roles.customers, *events, *by_kind.values())
    if len(events) > 1 and len(by_kind.keys() & KINDS.keys()) < len(events):
        raise InputError(
            "Give one table of events (a folder or a quoted glob will do), or KIND=FILE for each kind."
        )
    tables = by_kind if len(events) > 1 or "conversion" in by_kind else events[0]
    log = tl.prepare(assignments, tables, **vars(roles), labels=_pairs(label or []), reading=files.reading())
    log.save(out)
    show(log, as_json)
    wrote(out)


def _pairs(texts: list[str]) -> dict[str, str]:
    return dict(text.partition("=")[::2] for text in texts)


@dataclass
class HistoryFlags:
    id: Id
    time: Time
    as_of: Annotated[str, f.flag("COL|DATE", "Each row's time. Only earlier events count.")]
    value: Annotated[str | None, f.flag("COL", "An event's amount.")] = None
    discount: Discount = None
    category: Category = None
    categories: Annotated[str | None, f.flag("A,B", "Only these of the kinds.")] = None
    windows: Annotated[str | None, f.flag("7d,30d", "How far back to look. Default: 7d,30d,90d,365d.")] = None
    past_offers: Annotated[str | None, f.flag("FILE", "Who was sent an offer, and when.")] = None
    assigned_at: Annotated[str | None, f.flag("COL", "The time in --past-offers.")] = None
    treatment: Annotated[str | None, f.flag("COL", "The arm in --past-offers, if some got nothing.")] = None
    control: Control = None
    window: Annotated[str, f.flag("7d", "An event this soon after an offer is a response.")] = "7d"
    prefix: Annotated[str, f.flag("TEXT", "Goes before each new column's name.")] = ""
    timezone: Timezone = None


@command(
    "features customers.csv orders.csv --id customer --time at --value paid --as-of today --out audience.csv"
)
def features(
    table: Annotated[str, f.Argument(metavar="TABLE", help="A log or an audience.")],
    events: Annotated[str, f.Argument(metavar="EVENTS", help="Orders, or any other events.")],
    history: HistoryFlags,
    to: f.OutTable,
    files: f.FileFlags,
) -> None:
    """Add recency, frequency, value and trend, from the events before each row's time."""
    from truelift.events.history import WINDOWS

    out = to.checked(table, events, history.past_offers)
    lists: f.Arguments = {
        "windows": f.names(history.windows) or WINDOWS,
        "categories": f.names(history.categories),
    }
    tl.features(table, events, **vars(history) | lists, out=out, reading=files.reading())
    wrote(out)
