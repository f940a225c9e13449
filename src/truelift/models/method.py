"""What a method must provide, and how any method becomes a fitted model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from truelift.campaigns.campaign import Campaign
from truelift.encoding.layout import Layout
from truelift.encoding.rows import Rows
from truelift.feedback import InputError, notice
from truelift.models.evidence import Evidence
from truelift.models.fold import completed
from truelift.models.folds import Predictor, cross_fit
from truelift.models.model import Model, Ranking
from truelift.models.orders import order_sizes, order_spread
from truelift.models.params import Params
from truelift.models.payouts import Payouts
from truelift.models.propensity import supported
from truelift.models.study import Study
from truelift.models.watermark import Watermark

_HELD_OUT_ROWS = 200_000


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
        folds = completed(self.learn_folds(rows, layout), rows, layout)
        model = Model(self.name, self.ranking, layout, folds, campaign.arm_rows, 1.0)
        some = rows[:_HELD_OUT_ROWS]  # They are in the order of a hash.
        held_out = model.held_out(some)
        as_logged = replace(study.log.rows, propensity=study.propensity)[:_HELD_OUT_ROWS]
        comparable = supported(as_logged, study.assignment.shares)
        return replace(
            model,
            evidence=Evidence.of(layout.encoder, as_logged[comparable], held_out[comparable]),
            order_spread=order_spread(rows, some, held_out),
            order_sizes=order_sizes(some, held_out, layout),
            payouts=Payouts.learn(some, held_out, model.predict, layout),
            watermark=Watermark.of(layout.encoder, rows, some, held_out),
        )
