"""Further outcomes, each with a regression of its own. They may follow who responds to the offer."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import Features
from truelift.encoding.layout import Layout
from truelift.encoding.rows import Rows
from truelift.means import OUTCOME, Means, guardrail
from truelift.models.engine.priors import ENSEMBLE_SEARCHES
from truelift.models.general.design import Design
from truelift.models.general.learning import Learner, Recipe
from truelift.models.general.surface import Given, Surface


@dataclass(frozen=True)
class Guardrails:
    """`unit` is a typical outcome."""

    surfaces: list[Surface]
    unit: float

    @classmethod
    def learn(cls, rows: Rows, layout: Layout, means: Means, rng: np.random.Generator) -> Guardrails:
        """`means` are the outcome's, on these rows."""
        learner, unit = (
            Learner(rows, layout, Recipe(ENSEMBLE_SEARCHES["normal"][0]), rng),
            float(abs(rows.outcome).mean()),
        )
        design, given = Design.of(layout, optional=False), _given(means, unit)
        targets = (c == 1 if np.isin(c, (0, 1)).all() else c for c in np.asarray(rows.guardrails).T)
        return cls([learner.surface(target, design, given) for target in targets], unit)

    def __call__(self, x: Features, means: Means) -> dict[str, Array]:
        given = _given(means, self.unit)
        return {guardrail(place): surface.by_arm(x, given).T for place, surface in enumerate(self.surfaces)}


def _given(means: Means, unit: float) -> Given:
    followed = np.arcsinh([means.unsent(OUTCOME)[:, 0] / unit, means.uplift.mean(axis=1) / unit])
    return Given.of(np.zeros(1 + means.offers), len(means))._replace(followed=followed)
