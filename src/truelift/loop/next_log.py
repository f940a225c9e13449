"""The log for the next fit: a plan's rows with their features, chances and outcomes, after the old log."""

from __future__ import annotations

import shlex
from dataclasses import dataclass

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.roles import Roles
from truelift.encoding.encoded import with_covariates
from truelift.events.people import match_key
from truelift.events.reading import retyping, stream
from truelift.feedback import InputError, counted, notice, quoted, silenced
from truelift.loop.sends import Sends
from truelift.models.model import Model
from truelift.models.study import Study
from truelift.spelling import periods
from truelift.tables.shards import ROW, unpack
from truelift.tables.sheets import name_key
from truelift.tables.table import Table


@dataclass(frozen=True)
class NextLog:
    """The `rows`, and the `flags` that a fit of them needs beyond the model's own."""

    rows: pl.DataFrame
    flags: str


def next_log(
    sends: Sends, roles: Roles, audience: Table | None, earlier: Table | None, period: str | None
) -> NextLog:
    """The treatment is the plan's draw, which the propensities are true of, whatever was really sent."""
    model, arms = sends.model, sends.model.layout.arms
    outcomes = _plain(sends.outcomes, sends.table)
    new = _features(sends, audience) if audience else outcomes
    if lacking := [name for name in model.features if name_key(name) not in map(name_key, new.columns)]:
        raise InputError(f"The log needs the features {quoted(lacking)}. Give the plan's own --audience.")
    carried = [*roles.observations[1:], *filter(None, [roles.later, roles.period, roles.cluster])]
    columns = {name: outcomes[sends.table.find([name])[0]] for name in carried if sends.table.has(name)}
    columns |= {name: sends.plan[name] for name in roles.identifiers if name in sends.plan.columns}
    columns[roles.treatment] = pl.Series([arms.control or None, *sends.offers], dtype=pl.String).gather(
        sends.planned
    )
    names = (
        []
        if arms.doses
        else [f"propensity_{offer}" for offer in arms.offers]
        if len(arms.offers) > 1
        else ["propensity"]
    )
    chances = dict(zip(sends.offers, sends.chances.T, strict=True))
    columns |= {
        name: pl.Series(chances.get(offer, np.zeros(len(sends))))
        for name, offer in zip(names, arms.offers, strict=False)
    }
    period_column = roles.period or "period"
    if period is not None or (earlier and period_column not in columns):
        columns[period_column] = pl.repeat(_period(period, earlier, period_column), len(sends), eager=True)
    taken = set(map(name_key, columns))
    new = new.drop(name for name in new.columns if name_key(name) in taken).with_columns(**columns)
    if roles.blank_as_zero:
        notice("Blanks in the log's outcomes mean no, so fit it with --blank-as-zero.")
    chance = sends.chances.sum(axis=1)
    if np.ptp(chance[chance > 0]) > 1e-6:  # It explored, so only those who were excluded had no chance.
        new = new.filter(chance > 0)
        if excluded := len(sends) - len(new):
            notice(f"{counted(excluded)} had no chance of an offer, so the new log leaves them out.")
    flags = [
        word
        for name, offer in zip(names, arms.offers, strict=False)
        for word in ("--propensity", f"{offer}={name}" if len(names) > 1 else name)
    ]
    flags += ["--period", period_column] if period_column in columns else []
    return NextLog(_after(earlier, new, model, names, period_column) if earlier else new, shlex.join(flags))


def _plain(frame: pl.DataFrame, table: Table) -> pl.DataFrame:
    """With numbers and dates read, as the tables that are joined may spell them in different ways."""
    return retyping(stream(table, table.columns), table.columns, table.reading, with_dates=True)(frame).drop(
        ROW
    )


def _features(sends: Sends, audience: Table) -> pl.DataFrame:
    """The audience's row for each of the plan's."""
    frame, ids = (
        stream(audience, audience.columns).collect(),
        [n for n in sends.model.layout.roles.identifiers if n in sends.plan.columns],
    )
    place = (
        unpack(sends.plan, "row").astype(int) - 1 if "row" in sends.plan.columns else np.arange(len(sends))
    )
    if ids and not pl.Series(theirs := match_key(frame, audience.find(ids))).is_duplicated().any():
        order = theirs.argsort()
        place = order[theirs[order].searchsorted(match_key(sends.plan, ids)).clip(max=len(order) - 1)]
    if (
        place.max() >= len(frame)
        or (match_key(frame[place], audience.find(ids)) != match_key(sends.plan, ids)).any()
    ):
        raise InputError(
            f"{audience.name} does not have the plan's rows. Give the audience that it was made for."
        )
    return _plain(frame[place], audience)


def _period(given: str | None, earlier: Table | None, column: str) -> str:
    if given is not None:
        return str(given)
    if earlier and earlier.has(column):
        raise InputError(f"{earlier.name} has periods, in {column!r}. Name this campaign's with --period.")
    return "2"


def _after(earlier: Table, new: pl.DataFrame, model: Model, chances: list[str], period: str) -> pl.DataFrame:
    """The earlier log's rows and columns, and then the new rows. It gains propensities if it had none."""
    old = _plain(stream(earlier, earlier.columns).collect(), earlier)
    if not all(map(earlier.has, chances)):
        old = old.with_columns(map(pl.Series, chances, _propensities(model, earlier, len(old)).T)).drop_nans(
            chances
        )
    old = old if earlier.has(period) else old.with_columns(pl.lit("1").alias(period))
    spelled = {name_key(name): name for name in old.columns}
    new = new.select(
        new[name].alias(spelled[name_key(name)]) for name in new.columns if name_key(name) in spelled
    )
    period = spelled[name_key(period)]
    before, now = (periods.labels(frame[period], earlier.reading).unique() for frame in (old, new))
    periods.check_ordered(pl.concat([before, now]).unique().sort(), period)
    if periods.order(now).min() <= periods.order(before).max():  # type: ignore[operator]
        raise InputError(
            f"{earlier.name} already has period {now[0]!r}, or a later one. Give the log from before this "
            "campaign."
        )
    old, new = (_numbers_as_in(frame, other) for frame, other in ((old, new), (new, old)))
    unlike = [
        name
        for name in new.columns
        if new[name].dtype != old[name].dtype
        and not (new[name].dtype.is_numeric() and old[name].dtype.is_numeric())
    ]
    return pl.concat(
        [frame.cast(dict.fromkeys(unlike, pl.String)) for frame in (old, new)], how="diagonal_relaxed"
    )


def _numbers_as_in(frame: pl.DataFrame, other: pl.DataFrame) -> pl.DataFrame:
    """With columns of plain digits as whole numbers, where the other table has numbers."""
    numeric = {name for name, dtype in other.schema.items() if dtype.is_numeric()}
    texts = (column for column in frame if column.name in numeric and column.dtype == pl.String)
    return frame.with_columns(c.cast(pl.Int64) for c in texts if c.str.contains(r"^(0|[1-9]\d{0,17})$").all())


def _propensities(model: Model, log: Table, rows: int) -> Array:
    """Each row's chance of each offer, as a fit of that log has it. NaN for a row in an arm that it leaves
    out."""
    with silenced():
        study = Study.for_model(model, log)
        assignment, covariates, reading = study.assignment, study.log.covariates, study.log.reading
    found = np.full((rows, len(model.offers)), np.nan)
    for place, chances in study.log.shards.total(
        lambda frame: [
            (unpack(frame, ROW), assignment.apply(with_covariates(frame, covariates, reading)).propensity)
        ]
    ):
        found[place - 1] = chances[:, 1:]
    return found
