"""The default method."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from truelift.encoding.layout import Layout
from truelift.encoding.rows import Rows
from truelift.feedback import InputError
from truelift.models.engine.priors import EFFORTS, ENSEMBLE_SEARCHES
from truelift.models.ensemble import Average
from truelift.models.method import Method
from truelift.models.model import Predictor
from truelift.models.paired import learn_paired
from truelift.models.response import Response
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

    def __post_init__(self) -> None:
        if self.effort not in ("fast", *ENSEMBLE_SEARCHES):
            raise InputError(f"--effort must be fast, normal or thorough; got {self.effort!r}.")

    def learn(self, rows: Rows, layout: Layout, rng: np.random.Generator) -> Predictor:
        if self.effort == "fast":
            return Response.learn(rows, layout, rng, EFFORTS["fast"])
        if layout.encoder.paired:
            return learn_paired(rows, layout, rng)
        fits = [learn_ensemble(rows, layout, rng, search) for search in ENSEMBLE_SEARCHES[self.effort]]
        return Average(fits) if len(fits) > 1 else fits[0]
