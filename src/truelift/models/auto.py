"""The default method."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from truelift.encoding.layout import Layout
from truelift.encoding.rows import Rows
from truelift.feedback import InputError
from truelift.models.engine.priors import EFFORTS
from truelift.models.ensemble import learn_ensemble
from truelift.models.method import Method
from truelift.models.model import Predictor
from truelift.models.paired import learn_paired
from truelift.models.response import Response


@dataclass(frozen=True)
class Auto(Method):
    """The engagement-aware model, which stays right where the five strata's assumptions fail.

    Attributes:
        effort: `fast`, `normal` or `thorough`. The last adds trees, and misses much less on real tables.

    Examples:
        >>> tl.fit(campaign, tl.Auto(effort="fast")).method
        'auto'
    """

    effort: str = "normal"

    name: ClassVar[str] = "auto"

    def __post_init__(self) -> None:
        if self.effort not in (*EFFORTS, "thorough"):
            raise InputError(f"--effort must be fast, normal or thorough; got {self.effort!r}.")

    def learn(self, rows: Rows, layout: Layout, rng: np.random.Generator) -> Predictor:
        if self.effort != "fast" and layout.encoder.paired:
            return learn_paired(rows, layout, rng)
        if self.effort == "thorough":
            return learn_ensemble(rows, layout, rng)
        return Response.learn(rows, layout, rng, EFFORTS[self.effort])
