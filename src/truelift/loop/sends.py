"""A plan's file joined to its outcomes: what each row was meant to get, what it got, and what it did."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.arms import Arms, arm_keys
from truelift.campaigns.observing import Observer, blanks_message
from truelift.campaigns.roles import Roles
from truelift.events.people import match_key
from truelift.feedback import InputError, counted, notice, quoted
from truelift.models.model import Model
from truelift.spelling import values
from truelift.tables.shards import ROW, unpack
from truelift.tables.table import Table

_SENT = "__sent__"
_PLAN_COLUMNS = (
    "row",
    "uplift",
    "lasting_uplift",
    "never_taker",
    "always_buyer",
    "profit",
    "spend",
    "weight",
    "dose",
)


@dataclass(frozen=True)
class Sends:
    """The rows of a `plan`, and those of the `outcomes` in the same order.

    Attributes:
        offers: The labels of those that the plan could send.
        planned: Each row's offer by the plan, from 1, or 0.
        chances: Each row's chance of each offer.
    """

    model: Model
    plan: pl.DataFrame
    outcomes: pl.DataFrame
    table: Table
    key: Array
    offers: list[str]
    planned: Array
    chances: Array

    @classmethod
    def of(cls, model: Model, plan: Table, outcomes: Table, roles: Roles) -> Sends:
        plan.find(["send", "offer", "profit", "spend", "uplift"], ", so `plan` did not write it")
        chances = [name for name in plan.columns if name == "propensity" or name.startswith("propensity_")]
        if not chances:
            raise InputError(
                f"{plan.name} has no 'propensity', so the plan held nobody out, and nothing shows what its "
                "people would have done unsent. Make the next one with --holdout 10%."
            )
        ids = [name for name in roles.identifiers if plan.has(name)] or [
            "request_id" if plan.has("request_id") else "row"
        ]
        outcomes.find(ids, ", by which its rows are matched to the plan's")
        outcomes.find(roles.observations[1:], ", which the model's log had")
        numbers = [
            name for name in (*_PLAN_COLUMNS, *chances) if plan.has(name) and name not in roles.identifiers
        ]
        frame = (
            plan.read(["send", "offer", *ids, *numbers, *["request_id"] * plan.has("request_id")])
            .collect()
            .sort(ROW)
        )
        frame = frame.with_columns(values.numbers(frame[name], plan.reading) for name in numbers)
        frame = frame.with_columns(
            values.text(frame["offer"]), values.yes_or_no(frame["send"], "Give the plan as it was written.")
        )
        sent = frame["offer"].drop_nulls().unique().sort().to_list()
        offers = (
            [name.removeprefix("propensity_") for name in chances]
            if len(chances) > 1
            else sent[:1] or model.offers[:1]
        )
        known = arm_keys(pl.Series(offers))
        if len(model.offers) == 1:  # A spreadsheet may have respelled a label such as `true`.
            offers = model.offers
        planned = (
            arm_keys(frame["offer"]).replace_strict(known, range(1, len(known) + 1), default=0).to_numpy()
        )
        if ((planned > 0) != (frame["send"].fill_null(0).to_numpy() == 1)).any() or frame[
            chances
        ].null_count().sum_horizontal()[0]:
            raise InputError(
                f"In {plan.name}, 'send', 'offer' and the propensities do not agree. Give the plan as it was "
                "written, and put who was really sent an offer in the outcomes, as --treatment."
            )
        key, joined = match_key(frame, ids), _matched(frame, plan.name, outcomes, ids, roles)
        return cls(model, frame, joined, outcomes, key, offers, planned, frame[chances].to_numpy())

    def __len__(self) -> int:
        return len(self.plan)

    @cached_property
    def people(self) -> Array:
        return unpack(self.plan, "weight") if "weight" in self.plan.columns else np.ones(len(self))

    @cached_property
    def owner(self) -> Array:
        """The row that each one's outcome counts for: its own, unless a service saw its person again.

        A visit that had no chance of an offer may hold the purchase that an earlier send brought. So it
        counts for the person's latest earlier row that had one.
        """
        rows = pl.DataFrame({"person": self.key, "open": self.chances.sum(axis=1) > 0}).with_row_index(
            "place"
        )
        latest = pl.when("open").then("place").forward_fill().over("person").fill_null(pl.col("place"))
        return rows.select(latest if "request_id" in self.plan.columns else "place").to_series().to_numpy()

    def count(self, rows: Array) -> int:
        """How many people some rows stand for."""
        return round(float(self.people @ rows))

    def in_order_of(self, offers: list[str]) -> Sends:
        """With the same offers numbered as in a menu."""
        ours, theirs = (arm_keys(pl.Series(labels)).to_list() for labels in (self.offers, offers))
        numbers = np.array([0, *(1 + theirs.index(key) for key in ours)])
        return replace(
            self, offers=offers, planned=numbers[self.planned], chances=self.chances[:, numbers[1:].argsort()]
        )

    def column(self, name: str) -> pl.Series:
        """One of the outcomes'."""
        return self.outcomes[self.table.find([name])[0]].alias(name)

    def really_sent(self, treatment: str) -> Array:
        """Each row's offer by a column of labels, or of yes and no. A row that the outcomes lack is as
        planned."""
        keys, labels = (
            arm_keys(self.column(treatment)),
            arm_keys(pl.Series([self.model.layout.arms.control, *self.offers])),
        )
        numbers = {"": 0, "0": 0, "none": 0, "1": -1} | dict(zip(labels, range(len(labels)), strict=True))
        offer = keys.replace_strict(numbers, default=None, return_dtype=pl.Int64)
        if offer.has_nulls():
            raise InputError(
                f"Column {treatment!r} of {self.table.name} holds "
                f"{quoted(keys.filter(offer.is_null()).unique().sort())}, but the plan's offers are "
                f"{quoted(self.offers)}. If it is not who was really sent one, give --treatment ''."
            )
        found = np.where(offer.to_numpy() < 0, np.maximum(self.planned, 1), offer.to_numpy())
        return np.where(self.outcomes[ROW].is_null(), self.planned, found)

    def observed(self, roles: Roles, sent: Array) -> pl.DataFrame:
        """What each row did, in the columns of `Observer.observe`."""
        roles = replace(roles, treatment=_SENT, dose=False, propensity=None, weight=None, period=None)
        names = [*roles.observations[1:], *filter(None, [roles.later])]
        frame = pl.DataFrame([*map(self.column, names), pl.Series(_SENT, (sent > 0).astype(np.int8))])
        observer = Observer(roles, self.table.reading)
        cells = observer.count(frame).cells
        blanks = {roles.outcome: cells.filter(pl.col("bought").is_null())}
        blanks[str(roles.engagement)] = cells.filter(pl.col("engaged").is_null(), label="1")
        for column, blank in blanks.items():
            if len(blank) and not roles.blank_as_zero:
                raise InputError(blanks_message(column, int(blank["rows"].sum())))
        return observer.observe(frame, Arms("0", ["1"]))


def _matched(plan: pl.DataFrame, name: str, outcomes: Table, ids: list[str], roles: Roles) -> pl.DataFrame:
    """The outcomes' row for each of the plan's, or blanks."""
    frame = outcomes.read(outcomes.columns).collect()
    if plan[ids].is_duplicated().any():
        ids = [
            *ids,
            *(
                name
                for name in ("row", "request_id")
                if outcomes.has(name) and name in plan.columns and name not in ids
            ),
        ]
    theirs, ours = match_key(frame, outcomes.find(ids)), match_key(plan, ids)
    frame = frame.with_columns(pl.Series(_SENT, theirs)).filter(
        pl.Series(theirs).is_in(pl.Series(ours).implode())
    )
    frame = frame.unique(pl.exclude(ROW), keep="first", maintain_order=True)
    for table, keys in (name, pl.Series(ours)), (outcomes.name, frame[_SENT]):
        if repeats := len(keys) - keys.n_unique():
            raise InputError(
                f"{table} repeats a {quoted(ids)} on {counted(repeats)}. The outcomes need one row for each "
                "of the plan's: add up a person's orders, keep this campaign's alone, or add "
                "the plan's 'row' or 'request_id'."
            )
    if frame.is_empty():
        raise InputError(f"No {quoted(ids)} of {name} is in {outcomes.name}. Check that both write it alike.")
    if missing := len(plan) - len(frame):
        if not roles.blank_as_zero:
            raise InputError(
                f"{outcomes.name} lacks {missing:,} of the plan's {counted(len(plan))}. It needs them all, "
                "sent or not. If it lists only those who bought or engaged, add --blank-as-zero."
            )
        notice(f"{counted(missing)} of the plan are not in the outcomes, and count as having done nothing.")
    return pl.DataFrame({_SENT: ours}).join(frame, _SENT, "left", maintain_order="left").drop(_SENT)
