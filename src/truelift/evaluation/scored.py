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
from truelift.encoding.rows import CLUSTER, FOLDS, PERSON, Rows
from truelift.evaluation.moments import ROWS, Columns, Moments, cluster_starts
from truelift.evaluation.scoring import FIT, LATER_SCORES, SCORES, SUPPORTED, SUPPORTED_OFFERS, Scoring
from truelift.hashing import uniform
from truelift.means import Means
from truelift.menu import Menu
from truelift.models.drift import Outlook
from truelift.models.forward import Proof
from truelift.models.lasting import period_means
from truelift.models.model import Model
from truelift.models.propensity import Assignment
from truelift.models.study import Study
from truelift.policy.valuation import Valuation, unpack_means
from truelift.spelling.values import Reading
from truelift.tables.shards import Shards, unpack

SAMPLE_ROWS = 250_000
_BATCH_ROWS = 50_000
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
        return unpack_means(self.frame, SCORES)

    @cached_property
    def later_scores(self) -> Means | None:
        """Of the effect after the window, where it was followed up but no loss was found."""
        kept = any(name.startswith(LATER_SCORES) for name in self.frame.columns)
        return unpack_means(self.frame, LATER_SCORES) if kept else None

    @cached_property
    def supported(self) -> Array:
        """Which rows had a real chance of every arm."""
        return unpack(self.frame, SUPPORTED)

    def judges(self, menu: Menu) -> Array:
        """Which sends can be judged, shaped (rows, offers). A row that could not get one offer may judge
        another."""
        if SUPPORTED_OFFERS not in self.frame.columns:
            return np.broadcast_to(self.supported[:, None], (len(self), len(menu.offers)))
        return menu.by_offer(1.0 * ~unpack(self.frame, SUPPORTED_OFFERS)) < 1e-9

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
        kept = any(name.startswith(FIT) for name in self.frame.columns)
        return [unpack_means(self.frame, f"{FIT}{fold}") for fold in range(FOLDS)] if kept else []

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
        fits: The model or, for its own latest periods, its fit from before them.
        people: How many the rows stand for. With periods that is one campaign, which a budget is for.
        periods: The labels of those that prove a plan.
        outlook: How the next period may differ from those, where the estimates are a promise for it.
        degrees: The degrees of freedom, where the randomised clusters are few enough to set them.
        reweighting: Further weights, which make the rows resemble an audience.
    """

    model: Model
    campaign: Campaign
    assignment: Assignment
    shards: Shards
    fits: Model
    people: float
    periods: list[str]
    outlook: Outlook | None
    degrees: float | None = None
    reweighting: Callable[[Batch], Array] | None = None

    @classmethod
    def of(
        cls, model: Model, study: Study, valuation: Valuation | None = None, proof: Proof | None = None
    ) -> ScoredLog:
        """Under a `valuation` with a cap, a user's rows are in different folds, so every fit scores them.

        With a `valuation`, a plan is judged on the periods that the fits have not seen. Without, on them all.
        """
        roles = model.layout.roles
        every_fit = bool(valuation and valuation.budget.per_user and roles.user and not roles.cluster)
        log, periods, forward = study.log, study.log.periods, model.forward
        fits, proving, outlook = model, np.ones(len(periods), bool), None
        if valuation and forward and log.campaign.roles.period and periods.order[-1] >= forward.first_proving:
            if periods.order[-1] > forward.last:
                proving = periods.order > forward.last
            else:
                fits, proving, outlook = (
                    model.earlier,
                    periods.order >= forward.first_proving,
                    forward.outlook,
                )
        proof = proof or Proof.of(
            periods, proving, forward.decay if forward else 1.0, one_campaign=bool(valuation)
        )
        usual_later = period_means(log.rows, periods) if periods.followed.any() else None
        score = Scoring(
            fits,
            study.assignment,
            study.outcome_models,
            log.covariates,
            log.reading,
            proof,
            usual_later,
            every_fit,
        )
        shards = log.shards.map(lambda frame: pl.concat(map(score, [*_slices(frame)] or [frame])))
        if log.clustered:
            shards = shards.regroup(CLUSTER).map(lambda frame: frame.sort(CLUSTER, KEY))
        return cls(
            model,
            log.campaign,
            study.assignment,
            shards.keep("Scoring held-out rows"),
            fits,
            float(proof.weight @ periods.people) if len(periods) > 1 else log.campaign.people,
            [label for label, proves in zip(periods.labels, proof.proving, strict=True) if proves and label],
            outlook,
            _degrees_of_freedom(log.rows) if log.clustered else None,
        )

    @property
    def reading(self) -> Reading:
        return self.campaign.table.reading

    @property
    def proof(self) -> str:
        """Which periods the estimates are from, in words. Empty without any."""
        if not self.periods:
            return ""
        first, last = self.periods[0], self.periods[-1]
        named = f"period {first!r}" if first == last else f"periods {first!r} to {last!r}"
        return (
            f"{named}, by a model fitted on earlier ones"
            if self.is_forward
            else f"held-out people of {named}"
        )

    @property
    def is_forward(self) -> bool:
        """Whether the fits saw none of the proving periods."""
        if not (self.periods and (forward := self.model.forward)):
            return False
        return self.fits is not self.model or bool(self.assignment.periods.order[-1] > forward.last)

    @cached_property
    def with_overlap(self) -> ScoredLog:
        """The rows that can compare the arms, as they are in the log."""
        if self.shards.total(lambda frame: (~frame[SUPPORTED]).sum()):
            return replace(self, shards=self.shards.filter(pl.col(SUPPORTED)), reweighting=None)
        return replace(self, reweighting=None) if self.reweighting else self

    @cached_property
    def sample(self) -> Batch:
        """The rows or, of a large log, those of some people. Cut-offs are set on it, so it has no scores."""
        share, unit = SAMPLE_ROWS / len(self.campaign), PERSON if self.model.layout.roles.person else KEY

        def sampled(frame: pl.DataFrame) -> pl.DataFrame:
            return frame.drop(f"^{SCORES}.*$").filter(uniform(unpack(frame, unit), 0, "sample") < share)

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
        return {
            name: replace(moments, degrees=self.degrees, forward=self.is_forward)
            for name, moments in groups.items()
        }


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
