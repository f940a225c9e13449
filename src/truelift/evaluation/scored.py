"""A log scored out of fold: the one source of every figure of merit."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.campaign import Campaign
from truelift.campaigns.observing import KEY
from truelift.encoding.encoded import with_covariates
from truelift.encoding.rows import CLUSTER, FOLD, FOLDS, PERSON, PROPENSITY, Rows
from truelift.evaluation.moments import ROWS, Moments
from truelift.hashing import uniform
from truelift.means import Means
from truelift.models.folds import by_fold
from truelift.models.model import Model
from truelift.models.propensity import Assignment, supported
from truelift.models.study import Study
from truelift.policy.valuation import pack_means, unpack_means
from truelift.spelling.values import Reading
from truelift.tables.shards import Shards, pack, unpack

SAMPLE_ROWS = 500_000
_BATCH_ROWS = 40_000
_SUPPORTED, _SCORES, _FIT = "__supported__", "__scores__", "__fit__"


@dataclass(frozen=True)
class Batch:
    """Some held-out rows, with the model's `predicted` means and their doubly robust `scores`."""

    frame: pl.DataFrame
    offers: int

    def __len__(self) -> int:
        return len(self.frame)

    @cached_property
    def rows(self) -> Rows:
        return Rows.of(self.frame)

    @cached_property
    def predicted(self) -> Means:
        return unpack_means(self.frame)

    @cached_property
    def scores(self) -> Means:
        return unpack_means(self.frame, _SCORES)

    @cached_property
    def supported(self) -> Array:
        """Which rows had a real chance of every arm. The others' scores mean nothing."""
        return unpack(self.frame, _SUPPORTED)

    @cached_property
    def by_every_fit(self) -> list[Means]:
        """Each fit's predictions for all of these rows, where they were kept."""
        kept = any(name.startswith(_FIT) for name in self.frame.columns)
        return [unpack_means(self.frame, f"{_FIT}{fold}") for fold in range(FOLDS * kept)]

    def with_overlap(self) -> Batch:
        return self if self.supported.all() else Batch(self.frame.filter(self.supported), self.offers)


Columns: TypeAlias = Callable[[Batch], Mapping[Hashable, Array]]
"""From a batch, the per-row values whose means are wanted."""


@dataclass(frozen=True)
class ScoredLog:
    """A model's predictions and scores on a log.

    Attributes:
        shards: The rows that estimates are means over, with each cluster's together.
        degrees: The degrees of freedom, where the randomised clusters are few enough to set them.
        reweighting: Further weights, which make the rows resemble an audience.
    """

    model: Model
    campaign: Campaign
    assignment: Assignment
    shards: Shards
    degrees: float | None = None
    reweighting: Callable[[Batch], Array] | None = None

    @classmethod
    def of(cls, model: Model, study: Study, *, every_fit: bool = False) -> ScoredLog:
        assignment, outcome_models = study.assignment, study.outcome_models
        covariates, reading = study.log.covariates, study.log.reading

        def score(frame: pl.DataFrame) -> pl.DataFrame:
            rows, adjusted = Rows.of(frame), assignment.apply(with_covariates(frame, covariates, reading))
            predicted = model.held_out(rows)
            expected = (
                replace(predicted, values=by_fold([*outcome_models], adjusted))
                if outcome_models
                else predicted
            )
            for fold, alone in enumerate(model.by_fit(rows.x) if every_fit else ()):
                frame = frame.with_columns(pack_means(alone, f"{_FIT}{fold}"))
            overlap = {
                PROPENSITY: np.asarray(adjusted.propensity),
                _SUPPORTED: supported(adjusted, assignment.shares),
            }
            scores = pack_means(adjusted.doubly_robust(expected), _SCORES)
            return frame.with_columns(*pack_means(predicted), *scores, *pack(**overlap))

        shards = study.log.shards.map(score)
        if study.log.clustered:
            shards = shards.regroup(CLUSTER).map(lambda frame: frame.sort(CLUSTER, KEY))
        degrees = _degrees_of_freedom(study.log.rows) if study.log.clustered else None
        return cls(model, study.log.campaign, assignment, shards.keep("Scoring held-out rows"), degrees)

    @property
    def reading(self) -> Reading:
        return self.campaign.table.reading

    @cached_property
    def with_overlap(self) -> ScoredLog:
        """The rows that can compare the arms, as they are in the log."""
        if self.shards.total(lambda frame: (~frame[_SUPPORTED]).sum()):
            return replace(self, shards=self.shards.filter(pl.col(_SUPPORTED)), reweighting=None)
        return replace(self, reweighting=None) if self.reweighting else self

    @cached_property
    def sample(self) -> Batch:
        """The rows or, of a large log, those of some people. Cut-offs are set on it."""
        roles, share = self.model.layout.roles, SAMPLE_ROWS / len(self.campaign)
        unit = PERSON if roles.person else KEY
        some = self.shards.map(lambda f: f.filter(uniform(unpack(f, unit), 0, "sample") < share))
        return Batch(some.collect().sort(CLUSTER, KEY), len(self.model.offers))

    @property
    def sampled_share(self) -> float:
        """The share of the log's people that the sample holds."""
        return float(self.sample.rows.weight.sum() / self.campaign.people)

    @property
    def people(self) -> Array:
        """How many people each row of the sample stands for in the estimates."""
        return self.sample.rows.weight * (self.reweighting(self.sample) if self.reweighting else 1)

    def moments(self, columns: Columns) -> Moments:
        return self.moments_by(columns, None)[None]

    def moments_by(self, columns: Columns, group: Callable[[Batch], Any] | None) -> dict[Any, Moments]:
        """The moments of the columns in each group of rows, weighted by people."""
        offers, reweighting = len(self.model.offers), self.reweighting

        def summarise(frame: pl.DataFrame) -> dict[Any, Moments]:
            found: dict[Any, Moments] = {}
            for batch in _batches(frame, offers):
                values, weight = (
                    columns(batch),
                    batch.rows.weight * (reweighting(batch) if reweighting else 1),
                )
                if (weight != 1).any():
                    values = {ROWS: weight, **{name: weight * value for name, value in values.items()}}
                found = _merged(found, _summarise(batch, values, group))
            return found

        groups = self.shards.gather(summarise, _merged)
        return {name: replace(moments, degrees=self.degrees) for name, moments in groups.items()}

    def fold_quantiles(self, values: Array, shares: Array) -> Array:
        """Of values on the sample, shaped (folds, shares). Folds' scores are never ranked together.

        A fold whose own luck was bad has a model that saw better luck, so a common ranking would
        prefer the unlucky rows.
        """
        rows = self.sample.rows
        members = [rows.fold == fold for fold in range(FOLDS)]
        members = [inside if rows.weight[inside].any() else slice(None) for inside in members]
        return np.array(
            [np.quantile(values[m], shares, weights=rows.weight[m], method="inverted_cdf") for m in members]
        )


def fold_of(batch: Batch) -> pl.Series:
    return batch.frame[FOLD]


def _degrees_of_freedom(rows: Rows) -> float:
    """Welch and Satterthwaite's, for the control against the rest, from each side's effective clusters."""
    sizes = [np.bincount(rows.cluster_number, rows.weight * side) for side in (rows.arm == 0, rows.arm > 0)]
    clusters = np.array([max(size.sum() ** 2 / (size @ size), 2) for size in sizes])
    return float((1 / clusters).sum() ** 2 / (1 / clusters**2 / (clusters - 1)).sum())


def _batches(frame: pl.DataFrame, offers: int) -> Iterator[Batch]:
    """Slices that split no cluster."""
    cluster = unpack(frame, CLUSTER)
    starts = np.r_[0, np.flatnonzero(cluster[1:] != cluster[:-1]) + 1, len(frame)]
    cuts = np.unique(starts[np.searchsorted(starts, np.r_[0 : len(frame) : _BATCH_ROWS, len(frame)])])
    return (Batch(frame[start:end], offers) for start, end in pairwise(cuts.tolist()))


def _summarise(
    batch: Batch, columns: Mapping[Hashable, Array], group: Callable[[Batch], Any] | None
) -> dict[Any, Moments]:
    cluster = batch.rows.cluster
    if group is None:
        return {None: Moments.of(columns, cluster)}
    members = pl.DataFrame({"group": group(batch)}).with_row_index().group_by("group").agg("index")
    return {
        name: Moments.of({key: column[rows] for key, column in columns.items()}, cluster[rows])
        for name, rows in zip(members["group"], (index.to_numpy() for index in members["index"]), strict=True)
    }


def _merged(first: dict[Any, Moments], second: dict[Any, Moments]) -> dict[Any, Moments]:
    return first | {name: first[name] + part if name in first else part for name, part in second.items()}
