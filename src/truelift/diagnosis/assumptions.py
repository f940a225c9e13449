"""Whether the data agrees with the five strata, which imply `0 <= mu0 - p01 <= p11` for everyone."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from truelift.arrays import Array
from truelift.display import percent
from truelift.evaluation.moments import Estimate, Moments, plain
from truelift.evaluation.scored import Batch
from truelift.five_strata import Chances, identify
from truelift.models.model import Model

FALSE_ALARM = 0.05
_SPLIT = {"everyone": 0.2, "suspects": 0.8}  # How two tests share the chance of a false alarm.
_STRATUM = {"reminder": "always_buyer", "sleeping_dogs": "coupon_buyer"}


@dataclass(frozen=True)
class Violation:
    """A `reminder` effect or `sleeping_dogs` among a `share` of the rows.

    `size` is the least share of them that it touches, weighted toward those most suspected. `p_value`
    allows for all the tests made.
    """

    kind: str
    offer: str
    share: float
    size: Estimate
    p_value: float

    def __str__(self) -> str:
        where = "Overall" if self.share > 0.99 else f"In {self.share:.0%} of the rows, found on other rows"
        if self.kind == "reminder":
            return (
                f"Reminder effect. {where}, at least {percent(self.size.estimate)} of people buy "
                "because of the message without using the offer."
            )
        return (
            f"Sleeping dogs. {where}, the message puts at least {percent(self.size.estimate)} of "
            "people off buying."
        )

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"size": plain(self.size), "reason": str(self)}


@dataclass(frozen=True)
class AssumptionTest:
    """Tests that two strata are not below zero: among everyone, and among the suspects.

    The suspects are the rows for which the other folds predict so. Each is weighted by that prediction
    over its variance, which is the most powerful test if the predictions are right.
    """

    offers: list[str]
    kinds: list[str]

    @classmethod
    def of(cls, model: Model) -> AssumptionTest:
        return cls(model.offers, list(_STRATUM) if model.layout.roles.engagement else ["sleeping_dogs"])

    def scores(self, batch: Batch) -> dict[Hashable, Array]:
        p, chance = Chances.of(batch.predicted), np.asarray(batch.rows.propensity)
        predicted, scores = identify(batch.predicted, clip=False), identify(batch.scores, clip=False)
        unsent, sent = chance[:, :1], chance[:, 1:]
        variance = p.mu0 * (1 - p.mu0) / unsent + p.mu1 * (1 - p.mu1) / sent + 0.01
        buyers = np.minimum(unsent, sent) * p.mu0  # In the smaller arm, if the offer did nothing.
        columns: dict[Hashable, Array] = {}
        for kind, a in product(self.kinds, range(len(self.offers))):
            suspicion = np.maximum(-predicted[_STRATUM[kind]][:, a], 0) / variance[:, a]
            for among, weight in (("everyone", np.ones(len(batch))), ("suspects", suspicion)):
                key = kind, a, among
                columns[key] = weight * scores[_STRATUM[kind]][:, a]
                columns[*key, "weight"], columns[*key, "rows"] = weight, weight > 0
                columns[*key, "buyers"] = (weight > 0) * buyers[:, a]
        return columns

    def violations(self, moments: Moments, families: int = 1) -> list[Violation]:
        """The strongest finding of each kind for each offer. `families` counts sets of rows tested."""
        tests, found = families * len(self.kinds) * len(self.offers), []
        for kind, a in product(self.kinds, range(len(self.offers))):
            p_value, key = min(
                (tests * moments.chance_if_zero((kind, a, among)) / part, (kind, a, among))
                # With only a handful of buyers, a score's mean is far from normal.
                if moments.total((kind, a, among, "buyers")) >= 5
                else (1.0, (kind, a, among))
                for among, part in _SPLIT.items()
            )
            if p_value < FALSE_ALARM:
                share, size = moments.mean((*key, "rows")).estimate, moments.mean(key, (*key, "weight"))
                found.append(Violation(kind, self.offers[a], share, size * -1, p_value))
        return found
