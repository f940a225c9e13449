"""A log scored out of fold: the one source of every figure of merit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import pairwise
from typing import TypeVar

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.campaign import Campaign
from truelift.campaigns.observing import KEY
from truelift.encoding.encoded import with_covariates
from truelift.encoding.rows import CLUSTER, FOLDS, PERSON, PROPENSITY, Rows
from truelift.evaluation.moments import ROWS, Columns, Moments, cluster_starts
from truelift.hashing import uniform
from truelift.means import Means
from truelift.models.folds import by_fold
from truelift.models.model import Model
from truelift.models.propensity import Assignment, supported
from truelift.models.study import Study
from truelift.policy.valuation import Valuation, pack_means, unpack_means
from truelift.spelling.values import Reading
from truelift.tables.shards import Shards, pack, unpack

SAMPLE_ROWS = 250_000
_BATCH_ROWS = 50_000
_SUPPORTED, _SCORES, _FIT = "__supported__", "__scores__", "__fit__"
Key = TypeVar("Key")


@dataclass(frozen=True)
class Batch:
    """Some held-out rows, with the model's `predicted` means and their doubly robust `scores`."""

    frame: pl.DataFrame
    reading: Reading
    reweighting: Callable[[Batch], Array] | None = None

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, rows: Array) -> Batch:
        return replace(self, frame=self.frame[rows])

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
    def people(self) -> Array:
        """How many people each row stands for in the estimates."""
        return self.rows.weight * self.reweighting(self) if self.reweighting else self.rows.weight

    @cached_property
    def folds(self) -> list[Array]:
        """The places of each fold's rows."""
        return [np.flatnonzero(self.rows.fold == fold) for fold in range(FOLDS)]

    @cached_property
    def by_every_fit(self) -> list[Means]:
        """Each fit's predictions for all of these rows, where they were kept."""
        kept = any(name.startswith(_FIT) for name in self.frame.columns)
        return [unpack_means(self.frame, f"{_FIT}{fold}") for fold in range(FOLDS)] if kept else []

    def thinned(self, most: int, among: Array | slice = slice(None)) -> Array:
        """The places of up to `most` rows, chosen by their hashes so that the file's order plays no part."""
        rows = pl.DataFrame({CLUSTER: self.rows.cluster[among], KEY: self.rows.key[among]})
        order = rows.select(pl.arg_sort_by(CLUSTER, KEY)).to_series().to_numpy()
        return np.arange(len(self))[among][order[:: len(order) // most + 1]]

    def fold_quantiles(self, values: Array, shares: Array) -> Array:
        """Of a value for each row, shaped (shares, folds). Folds' scores are never ranked together.

        A fold whose outcomes were unlucky has a model that saw luckier ones, so a common ranking would
        prefer the unlucky rows.
        """
        weight = self.rows.weight
        folds = [members if weight[members].any() else slice(None) for members in self.folds]
        return np.column_stack(
            [np.quantile(values[rows], shares, weights=weight[rows], method="inverted_cdf") for rows in folds]
        )

    def moments(self, columns: Columns, rows: Array | slice = slice(None)) -> Moments:
        """Of per-row values on some of the rows, weighted by people."""
        columns, people = {name: column[rows] for name, column in columns.items()}, self.people[rows]
        if (people != 1).any():
            columns = {ROWS: people, **{name: people * column for name, column in columns.items()}}
        return Moments.of(columns, self.rows.cluster[rows])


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
    def of(cls, model: Model, study: Study, valuation: Valuation | None = None) -> ScoredLog:
        """Under a `valuation` with a cap, a user's rows are in different folds, so every fit scores them."""
        roles = model.layout.roles
        every_fit = bool(valuation and valuation.budget.per_user and roles.user and not roles.cluster)
        assignment, outcome_models = study.assignment, study.outcome_models
        covariates, reading = study.log.covariates, study.log.reading

        def score(frame: pl.DataFrame) -> pl.DataFrame:
            rows, adjusted = Rows.of(frame), assignment.apply(with_covariates(frame, covariates, reading))
            expected = predicted = model.held_out(rows)
            if outcome_models:
                expected = replace(predicted, values=by_fold([*outcome_models], adjusted))
            for fold, alone in enumerate(model.by_fit(rows.x) if every_fit else ()):
                frame = frame.with_columns(pack_means(alone, f"{_FIT}{fold}"))
            scores = pack_means(adjusted.doubly_robust(expected), _SCORES)
            comparable = pl.Series(_SUPPORTED, supported(adjusted, assignment.shares))
            propensity = pack(**{PROPENSITY: np.asarray(adjusted.propensity)})
            return frame.with_columns(*pack_means(predicted), *scores, *propensity, comparable)

        shards = study.log.shards.map(lambda frame: pl.concat(map(score, [*_slices(frame)] or [frame])))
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
        """The rows or, of a large log, those of some people. Cut-offs are set on it, so it has no scores."""
        share, unit = SAMPLE_ROWS / len(self.campaign), PERSON if self.model.layout.roles.person else KEY

        def sampled(frame: pl.DataFrame) -> pl.DataFrame:
            return frame.drop(f"^{_SCORES}.*$").filter(uniform(unpack(frame, unit), 0, "sample") < share)

        return Batch(self.shards.map(sampled).collect(), self.reading, self.reweighting)

    @cached_property
    def as_new(self) -> Means:
        """What the `sample` would be predicted if it were an audience."""
        return self.model.predict(self.sample.rows.x)

    def moments(self, columns: Callable[[Batch], Columns]) -> Moments:
        return self.gather(lambda batch: {"all": batch.moments(columns(batch))})["all"]

    def moments_by(
        self, columns: Callable[[Batch], Columns], group: Callable[[Batch], Array | pl.Series]
    ) -> dict[int | str, Moments]:
        """`moments` in each group of rows."""

        def summarise(batch: Batch) -> dict[int | str, Moments]:
            values, rows = columns(batch), pl.DataFrame({"group": group(batch), "row": np.arange(len(batch))})
            groups = zip(*rows.group_by("group").agg("row"), strict=True)
            return {name: batch.moments(values, members.to_numpy()) for name, members in groups}

        return self.gather(summarise)

    def gather(self, summarise: Callable[[Batch], dict[Key, Moments]]) -> dict[Key, Moments]:
        """One pass over the log, which adds up the batches' moments by their keys."""
        reading, reweighting = self.reading, self.reweighting

        def of_shard(frame: pl.DataFrame) -> dict[Key, Moments]:
            batches = (Batch(part, reading, reweighting) for part in _slices(frame))
            return reduce(_merged, map(summarise, batches), {})

        groups = self.shards.gather(of_shard, _merged)
        return {name: replace(moments, degrees=self.degrees) for name, moments in groups.items()}


def _degrees_of_freedom(rows: Rows) -> float:
    """Welch and Satterthwaite's, for the control against the rest, from each side's effective clusters."""
    sizes = [np.bincount(rows.cluster_number, rows.weight * side) for side in (rows.arm == 0, rows.arm > 0)]
    clusters = np.array([max(size.sum() ** 2 / (size @ size), 2) for size in sizes])
    return float((1 / clusters).sum() ** 2 / (1 / clusters**2 / (clusters - 1)).sum())


def _slices(frame: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Parts that stay in the processor's cache, and split no cluster."""
    starts = np.r_[cluster_starts(unpack(frame, CLUSTER)), len(frame)]
    cuts = np.unique(starts[np.searchsorted(starts, np.r_[0 : len(frame) : _BATCH_ROWS, len(frame)])])
    return (frame[start:end] for start, end in pairwise(cuts.tolist()))


def _merged(first: dict[Key, Moments], second: dict[Key, Moments]) -> dict[Key, Moments]:
    return first | {name: first[name] + part if name in first else part for name, part in second.items()}
