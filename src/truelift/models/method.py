"""What a method must provide, and how any method becomes a fitted model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from truelift.campaigns.campaign import Campaign
from truelift.checks import validity
from truelift.encoding.layout import Layout
from truelift.encoding.rows import Rows
from truelift.feedback import InputError, notice, quoted
from truelift.means import Means
from truelift.models import lasting
from truelift.models.drift import Outlook, decay_of
from truelift.models.evidence import Evidence
from truelift.models.fold import completed
from truelift.models.folds import Predictor, cross_fit
from truelift.models.forward import Forward, Proof, first_proving
from truelift.models.model import Model, Ranking
from truelift.models.orders import order_sizes, order_spread
from truelift.models.params import Params
from truelift.models.payouts import Payouts
from truelift.models.record import TrackRecord
from truelift.models.seasons import recent
from truelift.models.study import Study
from truelift.models.watermark import Watermark

_HELD_OUT_ROWS, _BANDED_ROWS, _LEAST_PROVING = 200_000, 10_000, 200


@dataclass(frozen=True)
class Method(Params, ABC):
    """A way to learn what each row does in each arm. Settings go in the constructor, and data in `fit`."""

    name: ClassVar[str]
    ranking: ClassVar[Ranking] = "profit"
    needs_propensity: ClassVar[bool] = False
    classic_only: ClassVar[bool] = True

    @abstractmethod
    def learn(self, rows: Rows, layout: Layout, rng: np.random.Generator) -> Predictor:
        """Fit once, on these rows alone."""

    def learn_folds(self, rows: Rows, layout: Layout) -> list[Predictor]:
        """For each fold, a fit on the other folds."""
        return cross_fit(self.learn, rows, layout, "Fitting")

    def fit(self, campaign: Campaign, *, seed: int = 0) -> Model:
        """The same as `fit(campaign, method, seed=seed)`."""
        return self.fit_study(Study.of(campaign, seed))

    def fit_study(self, study: Study) -> Model:
        """One fit for each fold, and what the held-out rows then say of them."""
        rows = study.training_rows(with_propensity=self.needs_propensity)
        campaign, layout = study.log.campaign, study.log.layout
        if self.classic_only and not layout.classic:
            raise InputError(
                f"--method {self.name!r} is for a yes-or-no outcome, separate offers and controls who do not "
                "engage, as in its paper. Leave it out, to use the default."
            )
        if len(rows) < len(campaign):
            notice(
                f"Fitting on {len(rows):,} of {len(campaign):,} rows: the rarer combinations of arm, "
                "engagement and purchase are kept whole, and the rest are sampled and weighted."
            )
        periods, decay = study.log.periods, 1.0
        if len(periods) > 1:
            decay = decay_of(layout.encoder, study.as_logged, study.expected, periods)
        if decay < 1:
            notice(f"The effect has drifted, so each period counts {decay:.0%} as much as the next.")
        training = recent(rows, periods, decay, len(periods)) if decay < 1 else rows
        folds = completed(self.learn_folds(training, layout), training, layout)
        model = _with_lasting(Model(self.name, self.ranking, layout, folds, campaign.arm_rows, 1.0), study)
        if campaign.roles.period:
            model = self._with_forward(model, study, rows, decay)
        if study.is_levelled:  # Payouts are of the periods as they were.
            training = recent(study.counted_rows, periods, decay, len(periods))
        some = training[:_HELD_OUT_ROWS]  # They are in the order of a hash.
        held_out = model.held_out(some)
        as_logged = study.as_logged[:_HELD_OUT_ROWS]
        as_judged = held_out if training is rows else model.held_out(as_logged)
        comparable, counted = study.assignment.supports(as_logged), study.counted_rows
        return replace(
            model,
            evidence=_evidence(model, study, as_logged[comparable], as_judged[comparable], decay),
            record=_record(model, study, as_logged[comparable], as_judged[comparable]),
            order_spread=order_spread(training, some, held_out),
            order_sizes=order_sizes(some, held_out, layout),
            payouts=Payouts.learn(some, held_out, model.predict, layout),
            watermark=Watermark.of(layout.encoder, counted, counted[:_HELD_OUT_ROWS], as_judged),
        )

    def _with_forward(self, model: Model, study: Study, rows: Rows, decay: float) -> Model:
        """With a second fit, which stops before the periods that will prove its plans."""
        periods, layout, earlier = study.log.periods, model.layout, None
        first, enough = first_proving(rows, periods, decay)
        if enough:
            before = recent(rows, periods, decay, first)
            fits = completed(self.learn_folds(before, layout), before, layout)
            earlier = [
                replace(fit, lasting=fold.lasting) for fit, fold in zip(fits, model.folds, strict=True)
            ]
        else:
            notice(
                "Too few periods come before the latest, or some offer is in none of them. Profit is proven "
                "on held-out people of the latest, and not yet forward in time."
            )
        judged = study.as_logged[study.assignment.supports(study.as_logged)][: 2 * _HELD_OUT_ROWS]
        proving = np.count_nonzero(periods.of_rows(judged) >= first)
        if proving < min(_LEAST_PROVING, 0.05 * np.mean(periods.of_rows(rows) >= first) * len(judged)):
            names = quoted(validity.likeliest_deciders(layout, study.as_logged, study.as_logged.arm > 0), 3)
            raise InputError(
                f"The arms do not overlap in the latest periods: {names} all but decides who was sent the "
                "offer. If people keep their arms, --ignore what tells of past offers. Otherwise draw a new "
                "holdout each time."
            )
        predicted = replace(model, folds=earlier or model.folds).held_out(judged)
        outlook = Outlook.of(judged, predicted, periods, np.arange(len(periods)) >= first)
        counting = decay ** np.arange(len(periods))[::-1]
        payouts = Outlook.of_payouts(
            judged, model.held_out(judged) if earlier else predicted, periods, counting
        )
        return replace(
            model, forward=Forward(periods.order[-1], periods.order[first], earlier, decay, outlook, payouts)
        )


def _with_lasting(model: Model, study: Study) -> Model:
    if (rows := study.log.rows).later is None or np.isnan(rows.later).all():
        return model
    fits = lasting.learn(model.layout.encoder, study.as_logged, model.held_out(rows), study.log.periods)
    return replace(
        model, folds=[replace(fold, lasting=fit) for fold, fit in zip(model.folds, fits, strict=True)]
    )


def _evidence(model: Model, study: Study, rows: Rows, held_out: Means, decay: float) -> Evidence:
    age = len(study.log.periods) - 1 - study.log.periods.of_rows(rows)
    return Evidence.of(model.layout.encoder, replace(rows, weight=rows.weight * decay**age), held_out)


def _record(model: Model, study: Study, rows: Rows, held_out: Means) -> TrackRecord | None:
    """From the proving periods, by the fits that had not seen them."""
    periods, forward = study.log.periods, model.forward
    proof = Proof.of(
        periods, periods.order >= (forward.first_proving if forward else 0), 1.0, one_campaign=False
    )
    weights = (proof.weight[:, None] * proof.by_offer)[periods.of_rows(rows)]
    if not (weights > 0).any(axis=0).all():
        return None
    counts = weights.sum(axis=1) > 0
    rows, held_out, weights = rows[counts], held_out[counts], weights[counts]
    held_out = model.earlier.held_out(rows) if forward and forward.earlier else held_out
    return TrackRecord.of(rows, held_out, model.predict(rows.x[:_BANDED_ROWS]), weights)
