"""The work on one frame of a log: its held-out predictions, and their doubly robust scores."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.observing import WEIGHT
from truelift.encoding.encoded import with_covariates
from truelift.encoding.features import Encoder
from truelift.encoding.rows import PERSON, PROPENSITY, Rows
from truelift.hashing import mix
from truelift.means import Means
from truelift.models.fold import Fold, quantities_of
from truelift.models.folds import by_fold
from truelift.models.forward import Proof
from truelift.models.lasting import as_quantities
from truelift.models.model import Model
from truelift.models.propensity import Assignment
from truelift.policy.valuation import pack_means
from truelift.spelling.values import Reading
from truelift.tables.shards import pack, unpack

SUPPORTED_OFFERS = "__supported_offers__"
SUPPORTED, SCORES, FIT, LATER_SCORES = "__supported__", "__scores__", "__fit__", "__later_scores__"


@dataclass(frozen=True)
class Scoring:
    """It holds no rows, so it can be sent to a worker.

    Attributes:
        fits: The model whose folds have not seen the rows.
        usual_later: The mean later outcome in each period, where any row was followed up.
        every_fit: Whether each fold's predictions are kept for all the rows.
    """

    fits: Model
    assignment: Assignment
    outcome_models: list[Fold] | None
    covariates: Encoder
    reading: Reading
    proof: Proof
    usual_later: Array | None
    every_fit: bool

    def __call__(self, frame: pl.DataFrame) -> pl.DataFrame:
        periods, rows = self.assignment.periods, Rows.of(frame)
        if len(periods) > 1:  # A cap for each person holds within a period.
            place = periods.of_rows(rows)
            weighed = pack(
                **{WEIGHT: rows.weight * self.proof.weight[place], PERSON: mix(unpack(frame, PERSON), place)}
            )
            frame = frame.with_columns(weighed).filter(self.proof.weight[place] > 0)
            rows = Rows.of(frame)
        adjusted = self.assignment.apply(with_covariates(frame, self.covariates, self.reading))
        expected = predicted = self.fits.held_out(rows)
        if self.outcome_models:
            expected = Means(quantities_of(self.fits.layout), by_fold([*self.outcome_models], adjusted))
        for fold, alone in enumerate(self.fits.by_fit(rows.x) if self.every_fit else ()):
            frame = frame.with_columns(pack_means(alone, f"{FIT}{fold}"))
        scores, comparable = adjusted.doubly_robust(expected), self.assignment.supports(adjusted)
        if len(periods) > 1:
            control, scale = scores.values[:, :1], self.proof.by_offer[periods.of_rows(rows), :, None]
            scores.values[:, 1:] = control + scale * (scores.values[:, 1:] - control)
        if self.fits.folds[0].lasting:
            later = as_quantities(
                self._later(replace(rows, propensity=adjusted.propensity), predicted, scores), predicted
            )
            scores = scores.adding(later) if self.fits.fades else scores
            frame = (
                frame if self.fits.fades else frame.with_columns(pack_means(Means.stack(later), LATER_SCORES))
            )
        columns = pack(**{PROPENSITY: self.assignment.as_if_present(adjusted), SUPPORTED: comparable})
        if predicted.offers > 1:
            columns += pack(**{SUPPORTED_OFFERS: self.assignment.supports_offers(adjusted)})
        return frame.with_columns(*pack_means(predicted), *pack_means(scores, SCORES), *columns)

    def _later(self, rows: Rows, predicted: Means, scores: Means) -> Array:
        """Scores of each offer's effect after the window: the share of its effect in the window that the
        model takes to be lost, and a correction from the rows that were followed up."""
        place, lost, residual = (
            self.assignment.periods.of_rows(rows),
            np.zeros(len(rows)),
            np.zeros(len(rows)),
        )
        for number, fold in enumerate(self.fits.folds):
            assert fold.lasting
            members = np.flatnonzero(rows.fold == number)
            some, means = rows[members], predicted[members]
            lost[members] = fold.lasting.share_lost(some.x, means)
            if self.usual_later is not None:
                residual[members] = fold.lasting.residual(some, means, self.usual_later[place[members]])
        inverse, tested = rows.inverse_propensity(1 + predicted.offers), self.assignment.periods.tested[place]
        correction = (
            (inverse[:, 1:] - inverse[:, :1]) * tested * (residual * self.proof.later[place])[:, None]
        )
        return correction - lost[:, None] * scores.uplift
