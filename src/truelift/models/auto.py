"""The default method."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from truelift.encoding.layout import Layout
from truelift.encoding.rows import Rows
from truelift.feedback import InputError
from truelift.models.engine.priors import ENSEMBLE_SEARCHES, Effort
from truelift.models.ensemble import Average
from truelift.models.folds import Predictor
from truelift.models.general.learning import Recipe
from truelift.models.general.predictors import learn_general, learn_quickly
from truelift.models.method import Method
from truelift.models.paired import learn_paired
from truelift.models.stacking import learn_ensemble


@dataclass(frozen=True)
class Auto(Method):
    """The engagement-aware model, which stays right where the five strata's assumptions fail.

    Attributes:
        effort: `fast` is a sparse regression alone, `normal` blends it with trees, and `thorough` is the
            mean of three such blends, with wider searches.

    Examples:
        >>> tl.fit(campaign, tl.Auto(effort="fast")).method
        'auto'
    """

    effort: str = "normal"

    name: ClassVar[str] = "auto"
    classic_only: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.effort not in ("fast", *ENSEMBLE_SEARCHES):
            raise InputError(f"--effort must be fast, normal or thorough; got {self.effort!r}.")

    def learn(self, rows: Rows, layout: Layout, rng: np.random.Generator) -> Predictor:
        if self.effort == "fast":
            return learn_quickly(rows, layout, rng)
        paired = layout.encoder.paired

        def learn(search: Effort) -> Predictor:
            def chances(rows: Rows) -> Predictor:
                return (
                    learn_paired(rows, layout, rng) if paired else learn_ensemble(rows, layout, rng, search)
                )

            return learn_general(rows, layout, rng, Recipe(search, trees=True, blend=True), chances)

        fits = [learn(search) for search in ENSEMBLE_SEARCHES["normal" if paired else self.effort]]
        return Average(fits) if len(fits) > 1 else fits[0]
