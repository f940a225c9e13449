"""A log scored out of fold: the one source of every figure of merit."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from truelift.cells import Array, Cells
from truelift.data.campaign import Campaign
from truelift.data.rows import CLUSTER, FOLD, KEY, PROPENSITY, Rows
from truelift.data.shards import Shards, pack, unpack
from truelift.data.tables import Source
from truelift.data.values import Reading
from truelift.evaluation.moments import ROWS, Moments
from truelift.hashing import uniform
from truelift.models.model import Model, fitted
from truelift.models.propensity import Assignment, assignment_of, supported
from truelift.policy.audience import pack_cells, unpack_cells

SAMPLE_ROWS = 500_000
_PIECE_ROWS = 40_000
_SUPPORTED, _FIT = "__supported__", "__fit__"


@dataclass(frozen=True)
class Piece:
    """Some held-out rows, with the model's `predicted` cells and their doubly robust `scores`."""

    frame: pl.DataFrame
    offers: int

    def __len__(self) -> int:
        return len(self.frame)

    @cached_property
    def rows(self) -> Rows:
        return Rows.of(self.frame)

    @cached_property
    def predicted(self) -> Cells:
        return unpack_cells(self.frame, self.offers)

    @cached_property
    def by_every_fit(self) -> list[Cells]:
        """Each fit's predictions for all of these rows, where they were kept."""
        return [
            unpack_cells(self.frame, self.offers, name)
            for name in self.frame.columns
            if name.startswith(_FIT)
        ]

    @cached_property
    def scores(self) -> Cells:
        return self.rows.doubly_robust(self.predicted)


Scores: TypeAlias = Callable[[Piece], Mapping[Hashable, Array]]


@dataclass(frozen=True)
class HeldOut:
    """`everyone` is the scored log, sorted by cluster. Estimates use the rows that have overlap."""

    model: Model
    campaign: Campaign
    assignment: Assignment
    everyone: Shards
    weights: Callable[[Piece], Array] | None = None

    @classmethod
    def of(
        cls,
        model: Model,
        log: Campaign | Source,
        carry: Sequence[str] = (),
        reading: Reading | None = None,
        *,
        every_fit: bool = False,
    ) -> HeldOut:
        """`carry` names the raw columns that later steps will need."""
        campaign = fitted(model).layout.campaign(log, reading)
        campaign.table.find(carry)
        assignment = assignment_of(campaign, model.layout)

        def score(frame: pl.DataFrame) -> pl.DataFrame:
            rows = assignment.apply(Rows.of(frame))
            more = {PROPENSITY: np.asarray(rows.propensity), _SUPPORTED: supported(rows, assignment.shares)}
            for fold in range(len(model.folds) * every_fit):
                alone = replace(model, folds=[model.folds[fold]])
                frame = frame.with_columns(pack_cells(alone.predict(rows.x), f"{_FIT}{fold}"))
            return frame.with_columns(*pack_cells(model.held_out(rows)), *pack(**more))

        shards = model.layout.rows(campaign, carry).map(score)
        if model.layout.roles.person:
            shards = shards.regroup(CLUSTER).map(lambda frame: frame.sort(CLUSTER, KEY))
        return cls(model, campaign, assignment, shards.keep("Scoring held-out rows"))

    @property
    def reading(self) -> Reading:
        return self.campaign.table.reading

    @property
    def supported(self) -> Shards:
        return self.everyone.filter(pl.col(_SUPPORTED))

    @cached_property
    def sample(self) -> Piece:
        """The supported rows or, of a large log, those of some people. Cut-offs are set on it."""
        share = SAMPLE_ROWS / len(self.campaign)
        some = self.supported.map(lambda f: f.filter(uniform(unpack(f, CLUSTER), 0, "sample") < share))
        return Piece(some.collect().sort(CLUSTER, KEY), len(self.model.offers))

    def moments(self, scores: Scores) -> Moments:
        return self.moments_by(scores, None)[None]

    def moments_by(self, scores: Scores, group: Callable[[Piece], Any] | None) -> dict[Any, Moments]:
        """The moments of the scores in each group of rows."""
        offers, weights = len(self.model.offers), self.weights

        def summarise(frame: pl.DataFrame) -> dict[Any, Moments]:
            found: dict[Any, Moments] = {}
            for piece in _pieces(frame, offers):
                own = scores(piece)
                if weights:
                    weight = weights(piece)
                    own = {ROWS: weight, **{name: weight * score for name, score in own.items()}}
                found = _merged(found, _summarise(piece, own, group))
            return found

        return self.supported.gather(summarise, _merged)

    def fold_quantiles(self, values: Array, shares: Array) -> Array:
        """Of values on the sample, shaped (folds, shares). Folds' scores are never ranked together.

        A fold whose own luck was bad has a model that saw better luck, so a common ranking would
        prefer the unlucky rows.
        """
        fold = self.sample.rows.fold
        parts = [values[fold == k] for k in range(len(self.model.folds))]
        return np.array([np.quantile(p if len(p) else values, shares, method="lower") for p in parts])


def fold_of(piece: Piece) -> pl.Series:
    return piece.frame[FOLD]


def _pieces(frame: pl.DataFrame, offers: int) -> Iterator[Piece]:
    """Slices that split no cluster."""
    cluster = unpack(frame, CLUSTER)
    starts = np.r_[0, np.flatnonzero(cluster[1:] != cluster[:-1]) + 1, len(frame)]
    cuts = np.unique(starts[np.searchsorted(starts, np.r_[0 : len(frame) : _PIECE_ROWS, len(frame)])])
    return (
        Piece(frame[start:end], offers) for start, end in zip(cuts.tolist(), cuts[1:].tolist(), strict=False)
    )


def _summarise(
    piece: Piece, scores: Mapping[Hashable, Array], group: Callable[[Piece], Any] | None
) -> dict[Any, Moments]:
    cluster = piece.rows.cluster
    if group is None:
        return {None: Moments.of(scores, cluster)}
    members = pl.DataFrame({"group": group(piece)}).with_row_index().group_by("group").agg("index")
    return {
        name: Moments.of({key: score[rows] for key, score in scores.items()}, cluster[rows])
        for name, rows in zip(members["group"], (own.to_numpy() for own in members["index"]), strict=True)
    }


def _merged(first: dict[Any, Moments], second: dict[Any, Moments]) -> dict[Any, Moments]:
    return first | {name: first[name] + part if name in first else part for name, part in second.items()}
