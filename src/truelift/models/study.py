"""A log that has passed the checks, and the nuisance models that its estimates rest on."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.campaign import Campaign, declared
from truelift.campaigns.observing import PERIOD_LABEL
from truelift.checks import unused, validity
from truelift.economics import Incentive
from truelift.encoding.encoded import EncodedLog
from truelift.encoding.rows import CLUSTER, FOLD, FOLDS, Rows
from truelift.encoding.survey import Survey
from truelift.feedback import InputError
from truelift.means import OUTCOME, Means
from truelift.models.fold import Fold, completed, quantities_of
from truelift.models.folds import by_fold, cross_fit
from truelift.models.general.predictors import learn_quickly
from truelift.models.model import Model, fitted
from truelift.models.propensity import Assignment, Propensity, arm_shares, check_overlap
from truelift.models.seasons import levelled
from truelift.spelling.values import Reading
from truelift.tables.table import Source

_LARGEST_WEIGHT = 20  # In balancing the arms, which only steers the fit.
_RECOGNISED_ROWS = 200_000


@dataclass(frozen=True)
class Study:
    """`trial` is a first fit of the propensity, and None where the user stated it."""

    log: EncodedLog
    trial: Propensity | None

    @classmethod
    def of(
        cls,
        campaign: Campaign,
        seed: int,
        within: Collection[str] | None = None,
        incentive: Incentive | None = None,
        carry: Sequence[str] = (),
    ) -> Study:
        """A log to fit on. It keeps the columns `carry` and, for an `incentive`, its amounts and the ids."""
        survey = Survey.of(
            declared(campaign), seed, within, [*carry, *(incentive.columns if incentive else ())]
        )
        layout = survey.layout()
        carry = [*carry, *incentive.columns, *layout.roles.identifiers] if incentive else carry
        return cls._checked(EncodedLog.of(campaign, layout, carry, surveyed=True), incentive, survey)

    @classmethod
    def for_model(
        cls,
        model: Model,
        log: Campaign | Source,
        reading: Reading | None = None,
        incentive: Incentive | None = None,
        carry: Sequence[str] = (),
    ) -> Study:
        """A log to judge a model on: its own, or any other."""
        layout, carry = fitted(model).layout, [*(incentive.columns if incentive else ()), *carry]
        study = cls._checked(EncodedLog.of(layout.campaign(log, reading), layout, carry), incentive)
        _refuse_split_clusters(model, study.log)
        validity.check_ages(study.log.sample)
        if model.watermark:
            rows = study.counted_rows
            some = rows[:_RECOGNISED_ROWS]
            model.watermark.check(layout.encoder, rows, some, lambda: model.held_out(some))
        return study

    @classmethod
    def _checked(cls, log: EncodedLog, incentive: Incentive | None, survey: Survey | None = None) -> Study:
        validity.check_revenue(log)
        validity.check_repeats(log.as_events)
        if incentive:
            unused.check_amounts(log.sample.as_events, incentive)
        validity.check_features(log.sample.as_events, survey)
        validity.check_size(log)
        log.periods.check(log.layout.arms.offers)
        rows = _counted_as_buyers(log.adjusted_rows)
        study = cls(log, check_overlap(log.adjusted_layout, rows, log.periods, log.covariates.names))
        learned = bool(study.trial and (study.trial.stages or log.covariates.columns))
        unused.check_spare(log.as_events, lambda: study.propensity, learned=learned)
        return study

    @cached_property
    def assignment(self) -> Assignment:
        """This log's own. Another log may have been assigned otherwise."""
        layout, rows = self.log.adjusted_layout, _counted_as_buyers(self.log.adjusted_rows)
        if self.trial and (self.trial.stages or set(self.log.covariates.names) - {PERIOD_LABEL}):
            return Assignment.learn(rows, layout, self.log.periods)
        return Assignment(
            arm_shares(rows, layout), [self.trial] * FOLDS if self.trial else None, self.log.periods
        )

    @cached_property
    def propensity(self) -> Array:
        """Of each of `log.rows`, out of fold."""
        return np.asarray(self.assignment.apply(self.log.adjusted_rows).propensity)

    @cached_property
    def outcome_models(self) -> list[Fold] | None:
        """Where there are covariates, fits that use them. Otherwise the model itself corrects the scores."""
        if not self.log.covariates.columns:
            return None
        rows, layout = _counted_as_buyers(self.log.adjusted_rows), self.log.adjusted_layout
        return completed(cross_fit(learn_quickly, rows, layout, "Fitting"), rows, layout)

    @property
    def counted_rows(self) -> Rows:
        """`log.rows`, with weights that a fit can take for counts."""
        return _counted_as_buyers(self.log.rows)

    @cached_property
    def as_logged(self) -> Rows:
        """`log.rows`, with their propensities."""
        return replace(self.log.rows, propensity=self.propensity)

    @cached_property
    def expected(self) -> Means:
        """What the `outcome_models` expect of each of `log.rows`, out of fold."""
        assert self.outcome_models
        return Means(quantities_of(self.log.layout), by_fold([*self.outcome_models], self.log.adjusted_rows))

    @property
    def is_levelled(self) -> bool:
        """Whether the period is all that is adjusted for, so that the periods can be made alike."""
        return self.log.covariates.names == [PERIOD_LABEL]

    def training_rows(self, *, with_propensity: bool) -> Rows:
        """The rows for a model that knows the features alone.

        It cannot adjust for the covariates, so they are balanced between the arms by weights, unless the
        method weights by the propensity itself. Periods are made alike instead, which wastes no rows.
        """
        rows = self.counted_rows
        if not (with_propensity or self.log.covariates.columns):
            return rows
        rows = replace(rows, propensity=self.propensity)
        if with_propensity:
            return rows
        if self.is_levelled:
            return levelled(rows, self.expected.unsent(OUTCOME)[:, 0], self.log.periods)
        balancing = (self.assignment.shares[rows.arm] / rows.own_propensity).clip(max=_LARGEST_WEIGHT)
        return replace(rows, weight=rows.weight * balancing)


def _refuse_split_clusters(model: Model, log: EncodedLog) -> None:
    """A model's own log cannot be held out by units that its fit did not know of, other than users."""
    if log.clustered and not model.layout.roles.user and log.campaign.arm_rows == model.arm_rows:
        folds = log.frame.group_by(CLUSTER).agg(pl.col(FOLD).n_unique())[FOLD]
        if (folds > 1).any():
            raise InputError(
                "The model was fitted on this log as if its rows were independent, but some belong to one "
                "person or cluster, so they cannot be held out. Fit it again, with any --id or --cluster."
            )


def _counted_as_buyers(rows: Rows) -> Rows:
    """With weights scaled so that a row of the rarer outcome counts once, as a fit takes them for counts."""
    rarer = rows.bought if np.average(rows.bought, weights=rows.weight) < 0.5 else ~rows.bought
    unit = rows.weight[rarer].mean() if rows.weight[rarer].any() else rows.weight.mean()
    return rows if unit == 1 else replace(rows, weight=rows.weight / unit)
