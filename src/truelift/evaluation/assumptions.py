"""Whether the data agrees with the five strata, which imply `0 <= mu0 - p01 <= p11` for everyone."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from truelift.cells import Array, Cells, identify
from truelift.display import percent
from truelift.evaluation.heldout import HeldOut, Piece
from truelift.evaluation.moments import Estimate, Moments, plain

FALSE_ALARM = 0.05
_SEGMENTS = np.array([1.0, 0.3, 0.1])  # Everyone, then those whom the other folds suspect most.
_STRATUM = {"reminder": "always_buyer", "sleeping_dogs": "coupon_buyer"}


@dataclass(frozen=True)
class Violation:
    """A `reminder` effect or `sleeping_dogs` among a `share` of the rows.

    `size` is the least share of those rows that it touches. `p_value` allows for all the tests made.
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


def _margins(cells: Cells) -> dict[str, Array]:
    """The two strata that the assumptions keep from going below zero."""
    strata = identify(cells, clip=False)
    return {kind: strata[stratum] for kind, stratum in _STRATUM.items()}


@dataclass(frozen=True)
class AssumptionTest:
    """`cuts[kind, offer]` holds, for each fold and segment, the predicted margin that bounds it."""

    offers: list[str]
    cuts: dict[tuple[str, int], Array]

    @classmethod
    def of(cls, held: HeldOut) -> AssumptionTest:
        margins, offers = _margins(held.sample.predicted), held.model.offers
        kinds = list(_STRATUM) if held.model.layout.roles.engagement else ["sleeping_dogs"]
        cuts = {
            (kind, a): held.fold_quantiles(margins[kind][:, a], _SEGMENTS)
            for kind, a in product(kinds, range(len(offers)))
        }
        for own in cuts.values():
            own[:, 0] = np.inf
        return cls(offers, cuts)

    def scores(self, piece: Piece) -> dict[Hashable, Array]:
        predicted, scores = _margins(piece.predicted), _margins(piece.scores)
        columns: dict[Hashable, Array] = {}
        for (kind, a), cuts in self.cuts.items():
            for segment, cut in enumerate(cuts.T):
                inside = predicted[kind][:, a] <= cut[piece.rows.fold]
                columns[kind, a, segment] = inside * scores[kind][:, a]
                columns[kind, a, segment, "rows"] = inside
                columns[kind, a, segment, "expected"] = inside * _rarer_buyers(piece, a)
        return columns

    def violations(self, moments: Moments, families: int = 1) -> list[Violation]:
        """The strongest finding of each kind for each offer. `families` counts sets of rows tested."""
        tests, found = families * len(self.cuts) * len(_SEGMENTS), []
        for kind, a in self.cuts:
            # With only a handful of buyers, a score's mean is far from normal.
            chances = {
                s: moments.chance_if_zero((kind, a, s))
                for s in range(len(_SEGMENTS))
                if moments.total((kind, a, s, "expected")) >= 5
            }
            if chances and (p_value := tests * min(chances.values())) < FALSE_ALARM:
                key = kind, a, min(chances, key=lambda s: chances[s])
                share, size = (moments.mean((*key, "rows")).estimate, moments.mean(key, (*key, "rows")))
                found.append(Violation(kind, self.offers[a], share, size * -1, p_value))
        return found


def _rarer_buyers(piece: Piece, offer: int) -> Array:
    """The buyers that each row adds to the smaller of the two arms, if the offer did nothing."""
    chances = np.asarray(piece.rows.propensity)
    return np.minimum(chances[:, 0], chances[:, offer + 1]) * piece.predicted.mu0[:, 0]
