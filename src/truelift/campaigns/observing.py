"""The role columns of a frame, read as what each row was sent and what it did."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns import outcomes
from truelift.campaigns.arms import Arms, arm_keys, too_many_arms
from truelift.campaigns.doses import read_doses
from truelift.campaigns.roles import Roles
from truelift.economics import PerOffer, for_each_offer
from truelift.feedback import InputError, counted
from truelift.hashing import mix
from truelift.spelling import periods, values
from truelift.spelling.values import Reading
from truelift.tables.shards import ROW, Shards, pack, unpack

ARM, ENGAGED, BOUGHT, REVENUE, GIVEN, WEIGHT, KEY, CELL = (
    f"__{name}__" for name in ("arm", "engaged", "bought", "revenue", "given", "weight", "key", "cell")
)
AMOUNT, POSITION, GUARDRAILS = (f"__{name}__" for name in ("amount", "position", "guardrails"))
LATER, PERIOD = "__later__", "__period__"
PERIOD_LABEL = "the period"  # Messages name it, as they do any column that is adjusted for.
_MOST_LABELS = 1_000


class Tally(NamedTuple):
    """The `cells` count the `rows` and `people` of each arm's `label`, by whether they `engaged` and
    `bought`. The `outcomes` are from `outcomes.tallied`."""

    cells: pl.DataFrame
    outcomes: pl.DataFrame

    def merged(self, other: Tally) -> Tally:
        pairs = zip(self, other, strict=True)
        return Tally(*(pl.concat(pair).group_by(pl.exclude("rows", "people")).sum() for pair in pairs))


class Observer:
    """Reads the role columns of one frame. It holds no data, so it can be sent to a worker."""

    def __init__(self, roles: Roles, reading: Reading) -> None:
        self.roles, self.reading = roles, reading

    def count(self, frame: pl.DataFrame) -> Tally:
        roles, sent = self.roles, frame[self.roles.treatment]
        people = weights(frame[roles.weight], self.reading) if roles.weight else 1.0
        outcome = self._outcome(frame[roles.outcome])
        answers = (outcome > 0).cast(pl.Int8).to_frame("bought")
        answers = answers.with_columns(engaged=self._engaged(frame), label=sent, people=people)
        if roles.dose:
            share = pl.lit(False) if sent.dtype.is_numeric() else sent.cast(pl.String).str.contains("%")
            answers = answers.with_columns(label=read_doses(sent, self.reading, roles.control), share=share)
        cells = answers.group_by(pl.exclude("people")).agg(pl.sum("people"), rows=pl.len().cast(pl.Int64))
        if not roles.dose:
            if len(cells) > _MOST_LABELS:
                too_many_arms(roles.treatment)
            cells = cells.with_columns(label=values.text(cells["label"].alias(roles.treatment)))
        return Tally(cells, outcomes.tallied(outcome))

    def observe(self, frame: pl.DataFrame, arms: Arms) -> pl.DataFrame:
        roles = self.roles
        if arms.doses:
            doses = arms.doses.read(frame[roles.treatment], self.reading)
            columns = {ARM: arms.doses.arms(doses).astype(np.int8), POSITION: arms.doses.positions(doses)}
            frame = frame.with_columns(pack(**columns))
        else:
            frame = frame.with_columns(arms.numbers(frame[roles.treatment]).alias(ARM)).drop_nulls(ARM)
        outcome = self._outcome(frame[roles.outcome]).fill_null(0)
        bought = self.wanted((outcome > 0).cast(pl.Int8))
        engaged = self._engaged(frame).fill_null(0) if roles.engagement else (frame[ARM] > 0).cast(pl.Int8)
        frame = frame.with_columns(bought.alias(BOUGHT), engaged.alias(ENGAGED))
        if roles.numeric:
            frame = frame.with_columns((0.0 - outcome if roles.goal == "min" else outcome).alias(AMOUNT))
        if roles.guardrails:
            further = np.column_stack([self._guardrail(frame[name]) for name in roles.guardrails])
            frame = frame.with_columns(pack(**{GUARDRAILS: further}))
        if roles.revenue:
            frame = frame.with_columns(self._revenue(frame[roles.revenue], bought))
        if roles.later:
            later = values.numbers(frame[roles.later], self.reading).fill_null(np.nan)
            frame = frame.with_columns((0.0 - later if roles.goal == "min" else later).alias(LATER))
        if roles.period:
            label = periods.labels(frame[roles.period], self.reading)
            frame = frame.with_columns(label.alias(PERIOD_LABEL), periods.order(label).alias(PERIOD))
        if roles.weight:
            frame = frame.with_columns(weights(frame[roles.weight], self.reading).alias(WEIGHT))
        if roles.propensity is not None:
            frame = frame.with_columns(pack(**{GIVEN: self._given(frame, roles.propensity, arms)}))
        return frame

    def wanted(self, outcome: pl.Series) -> pl.Series:
        """Whether each row did what the offer is for. From here on, that is called buying.

        With a numeric outcome, buying is any amount above zero, and `AMOUNT` has the sign that is wanted.
        """
        flipped = self.roles.goal == "min" and not self.roles.numeric
        return (1 - outcome).cast(pl.Int8) if flipped else outcome

    def _engaged(self, frame: pl.DataFrame) -> pl.Series:
        if not self.roles.engagement:
            return pl.ones(len(frame), pl.Int8, eager=True)
        fix = "Give a yes-or-no column as --engagement, or leave that out."
        return values.yes_or_no(frame[self.roles.engagement], fix)

    def _guardrail(self, column: pl.Series) -> Array:
        found = outcomes.read_outcome(column, self.reading)
        if found.has_nulls() and not self.roles.blank_as_zero:
            raise InputError(blanks_message(column.name, found.null_count()))
        if (found < 0).any():
            raise InputError(
                f"Guardrail {column.name!r} has negative values. Give how much of it each row had."
            )
        return found.fill_null(0).cast(pl.Float64).to_numpy()

    def _outcome(self, column: pl.Series) -> pl.Series:
        if self.roles.positive is None:
            return outcomes.read_outcome(column, self.reading, self.roles.outcome_kind)
        labels, yes = arm_keys(column), arm_keys(pl.Series([self.roles.positive]))[0]
        unknown = (labels == "") | (labels == "na")
        return (labels == yes).cast(pl.Int8).set(unknown & (labels != yes), None)

    def _revenue(self, column: pl.Series, bought: pl.Series) -> pl.Series:
        revenue = values.numbers(column, self.reading)
        if unknown := revenue.filter(bought == 1).null_count():
            raise InputError(
                f"Column {column.name!r} is blank on {counted(unknown)} that bought. Fill them in."
            )
        if stray := int((revenue.filter(bought == 0) != 0).sum()):
            raise InputError(
                f"Column {column.name!r} shows revenue on {counted(stray)} that did not buy. "
                f"Make it agree with {self.roles.outcome!r}."
            )
        return revenue.fill_null(0).alias(REVENUE)

    def _given(self, frame: pl.DataFrame, propensity: PerOffer, arms: Arms) -> Array:
        """The stated chance of each arm, the control first."""
        if arms.doses and not arms.doses.exact:
            raise InputError("With this many doses, each one's --propensity is learned. Leave that out.")
        chances = np.empty((len(frame), len(arms.offers)))
        for a, chance in enumerate(for_each_offer(propensity, arms.offers, "--propensity")):
            named = isinstance(chance, str)
            chances[:, a] = values.numbers(frame[str(chance)], self.reading) if named else chance
        left = 1 - chances.sum(axis=1)
        if not ((chances >= 0).all() and (left >= -1e-3).all()):
            raise InputError(
                "--propensity must give every row a chance from 0 to 1, and with several offers they must "
                f"add up to at most 1; {propensity!r} does not. Correct it, or leave it out."
            )
        return np.column_stack([left.clip(min=0), chances])


def blanks_message(column: str, rows: int) -> str:
    return (
        f"Column {column!r} is blank on {counted(rows)}. If a blank means no, or nothing, add "
        "--blank-as-zero. Dropping those rows could bias the result."
    )


def weights(column: pl.Series, reading: Reading) -> pl.Series:
    """How many people each row stands for."""
    return values.amounts(column, reading, "As --weight, it must say how many people each row stands for.")


def check_people(column: str, people: float, rows: int) -> None:
    """Refuse weights that were scaled down, since totals and budgets count people."""
    if people < rows / 2:
        raise InputError(
            f"Column {column!r} averages {people / rows:.2g}, but --weight says how many people each row "
            "stands for. Multiply it so that it adds up to the people."
        )


def cell_number(arm: Array, engaged: Array, bought: Array) -> Array:
    return 4 * arm.astype(np.intp) + 2 * engaged + bought


def cell_of(frame: pl.DataFrame) -> Array:
    return cell_number(*(unpack(frame, name) for name in (ARM, ENGAGED, BOUGHT)))


def raw_hash(column: pl.Series) -> Array:
    """A quick hash of each cell, alike for a number and its text. It may change between releases."""
    if not (column.dtype.is_numeric() or column.dtype == pl.String):
        return column.hash().to_numpy()
    number = column.cast(pl.Float64, strict=False)
    if number.null_count() == column.null_count():
        return number.hash().to_numpy()
    return np.where(number.is_null() & column.is_not_null(), column.hash(), number.hash())


def numbered(key: Array) -> Array:
    """Sorted keys, made distinct: each is mixed with its place among those equal to it."""
    return mix(key, np.arange(len(key)) - np.searchsorted(key, key))


def content_keys(observed: Shards, columns: Sequence[str]) -> Shards:
    """`ROW`, `CELL` and a `KEY` for drawing samples, whatever the order of the rows and the columns."""

    def hashes(frame: pl.DataFrame) -> pl.DataFrame:
        cell = cell_of(frame)
        key, in_name_order = mix(cell), mix(cell)
        for name in [*sorted(columns), *(name for name in (AMOUNT, POSITION) if name in frame.columns)]:
            part = raw_hash(frame[name])
            key, in_name_order = key + mix(part), mix(part, in_name_order)
        return pl.DataFrame({ROW: frame[ROW], CELL: cell.astype(np.int8), KEY: key, "tie": in_name_order})

    def number(frame: pl.DataFrame) -> pl.DataFrame:
        frame = frame.sort(KEY, "tie").drop("tie")
        return frame.with_columns(pack(**{KEY: numbered(unpack(frame, KEY))}))

    return observed.map(hashes).regroup(KEY).map(number).keep()
