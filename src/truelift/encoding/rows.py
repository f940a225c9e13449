"""Encoded rows of a log in memory, and their doubly robust scores."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
import polars as pl

from truelift import means
from truelift.arrays import Array
from truelift.campaigns.observing import (
    AMOUNT,
    ARM,
    BOUGHT,
    ENGAGED,
    GIVEN,
    GUARDRAILS,
    KEY,
    LATER,
    PERIOD,
    POSITION,
    REVENUE,
    WEIGHT,
    cell_number,
)
from truelift.encoding.features import Features, id_text
from truelift.hashing import hash_rows, hash_text, mix
from truelift.means import Means
from truelift.tables.shards import unpack

FOLDS = 4
FOLD, CLUSTER, PERSON, PROPENSITY = (f"__{name}__" for name in ("fold", "cluster", "person", "propensity"))


@dataclass(frozen=True)
class Rows:
    """Encoded rows in memory.

    Attributes:
        arm: 0 for the control, and otherwise the offer's number.
        weight: How many people the row stands for.
        key: Breaks ties.
        cluster: Rows that share it share an error.
        propensity: The chance of each arm, the control first.
        amount: A numeric outcome. `bought` is then whether the log had it above zero.
        position: Where the row's dose lies among the arms, which are its knots.
        guardrails: Shaped (rows, guardrails).
        period: A number that rises with the periods.
        later: The outcome after its window, or NaN where that was not followed.
    """

    x: Features
    arm: Array
    engaged: Array
    bought: Array
    weight: Array
    key: Array
    fold: Array
    cluster: Array
    revenue: Array | None
    propensity: Array | None
    amount: Array | None = None
    position: Array | None = None
    guardrails: Array | None = None
    period: Array | None = None
    later: Array | None = None

    @classmethod
    def of(cls, frame: pl.DataFrame) -> Rows:
        def optional(*names: str) -> Array | None:
            return next((unpack(frame, name) for name in names if name in frame.columns), None)

        weight = optional(WEIGHT)
        return cls(
            Features.of(frame),
            unpack(frame, ARM).astype(np.intp),
            unpack(frame, ENGAGED) == 1,
            unpack(frame, BOUGHT) == 1,
            np.ones(len(frame)) if weight is None else weight,
            unpack(frame, KEY),
            unpack(frame, FOLD),
            unpack(frame, CLUSTER),
            optional(REVENUE),
            optional(PROPENSITY, GIVEN),
            optional(AMOUNT),
            optional(POSITION),
            optional(GUARDRAILS),
            optional(PERIOD),
            optional(LATER),
        )

    def __len__(self) -> int:
        return len(self.arm)

    def __getitem__(self, rows: Array | slice) -> Rows:
        if not isinstance(rows, slice) and rows.dtype == bool:
            rows = np.flatnonzero(rows)
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: part[rows] for name, part in parts.items() if part is not None})

    @property
    def cell(self) -> Array:
        return cell_number(self.arm, self.engaged, self.bought)

    @cached_property
    def cluster_number(self) -> Array:
        """The clusters, numbered from 0."""
        return np.unique(self.cluster, return_inverse=True)[1]

    @cached_property
    def one_a_cluster(self) -> Array:
        """The place of one row of each cluster, whose rows may have been assigned together."""
        return np.unique(self.cluster, return_index=True)[1]

    @property
    def own_propensity(self) -> Array:
        """Each row's chance of the arm that it was in."""
        return np.asarray(self.propensity)[np.arange(len(self)), self.arm].clip(min=1e-9)

    @property
    def outcome(self) -> Array:
        return self.bought if self.amount is None else self.amount

    def orders(self, counted: bool) -> Array:
        """How many orders each row's amount holds: one, unless the outcome has `counted` them."""
        return self.outcome.clip(min=1) if counted else np.ones(len(self))

    def as_sent(self, by_arm: Array) -> Array:
        """From a value in each arm, shaped (rows, arms) or (arms,), that of what each row was sent."""
        by_arm, place = np.broadcast_to(by_arm, (len(self), by_arm.shape[-1])), np.arange(len(self))
        if self.position is None:
            return by_arm[place, self.arm]
        below = self.position.astype(np.intp).clip(max=by_arm.shape[1] - 2)
        onward = self.position - below
        return (1 - onward) * by_arm[place, below] + onward * by_arm[place, below + 1]

    def observed(self) -> dict[str, Array]:
        """Each quantity, as the row showed it in its own arm."""
        wholes = {means.OUTCOME: self.outcome, means.REVENUE: self.revenue}
        wholes[means.PURCHASE] = None if self.amount is None else self.bought
        seen = {means.ENGAGED: self.engaged}
        for name, whole in wholes.items():
            if whole is not None:
                seen |= {name: whole, means.ENGAGED_PART[name]: self.engaged * whole}
        further = () if self.guardrails is None else self.guardrails.T
        return seen | {means.guardrail(place): column for place, column in enumerate(further)}

    def inverse_propensity(self, arms: int) -> Array:
        """Shaped (rows, arms), and zero but in each row's own arm."""
        return ((self.arm == np.arange(arms)[:, None]) / self.own_propensity).T

    def doubly_robust(self, predicted: Means) -> Means:
        """Unbiased scores for the means, if either the predictions or the propensities are right."""
        observed, weight, scores = self.observed(), self.inverse_propensity(1 + predicted.offers), {}
        for quantity in (name for name in predicted.quantities if name in observed):
            mean = predicted.by_arm(quantity)
            expected = mean if self.position is None else self.as_sent(mean)[:, None]
            scores[quantity] = mean + weight * (observed[quantity][:, None] - expected)
        return Means.stack(scores)


def identity(frame: pl.DataFrame, columns: Sequence[str | None], verbatim: bool = False) -> Array:
    """A hash of the id columns; 0 where all of them are blank."""
    return _hash_ids((id_text(frame[name], verbatim) for name in columns if name), len(frame))


def identity_of_rows(rows: Sequence[Mapping[str, str]], columns: Sequence[str | None]) -> Array:
    """`identity` of a few rows, whose ids are text already. A row may lack some."""
    return _hash_ids(([row.get(name, "") for row in rows] for name in columns if name), len(rows))


def _hash_ids(ids: Iterable[pl.Series | list[str]], rows: int) -> Array:
    hashes = np.zeros(rows, np.uint64)
    for part in map(hash_text, ids):
        hashes = np.where(part == 0, hashes, mix(part, hashes))
    return hashes


def content_hash(x: Features) -> Array:
    return mix(hash_rows(x.bins), hash_rows(x.ids))


def has_repeats(hashes: Array) -> bool:
    return not np.diff(np.sort(hashes)).all()


def first_named(*hashes: Array) -> Array:
    """For each row, the first of the hashes that is not blank."""
    first = hashes[-1]
    for earlier in hashes[-2::-1]:
        first = np.where(earlier == 0, first, earlier)
    return first
