"""Whether the data agrees with the five strata, which imply `0 <= mu0 - p01 <= p11` for everyone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from truelift.arrays import Array
from truelift.display import figure, percent
from truelift.evaluation.moments import ROWS, Columns, Estimate, Moments, Name, Score, plain
from truelift.evaluation.scored import Batch
from truelift.five_strata import free_riding
from truelift.means import OUTCOME, PURCHASE, Means
from truelift.models.model import Model

FALSE_ALARM = 0.05
_SPLIT = {"everyone": 0.2, "suspects": 0.8}  # How two tests share the chance of a false alarm.
_LEAST_BUYERS = 5  # With fewer, a score's mean is far from normal.
# What each kind of violation takes below zero: the always buyers, or the coupon buyers.
_STRATUM: dict[str, Callable[[Means], Array]] = {
    "reminder": free_riding,
    "sleeping_dogs": attrgetter("uplift"),
}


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
    numeric: bool = False

    def __str__(self) -> str:
        where = "Overall" if self.share > 0.99 else f"In {self.share:.0%} of the rows, found on other rows"
        if self.numeric and self.kind == "reminder":
            return (
                f"Reminder effect. {where}, those who do not use the offer buy more because of the message."
            )
        if self.numeric:
            return (
                f"Sleeping dogs. {where}, the offer lowers the outcome, by {figure(self.size.estimate)} a "
                "head."
            )
        some = f"at least {percent(self.size.estimate)} of people"
        if self.kind == "reminder":
            return f"Reminder effect. {where}, {some} buy because of the message without using the offer."
        return f"Sleeping dogs. {where}, the message puts {some} off buying."

    def to_dict(self) -> dict[str, object]:
        return {name: plain(value) for name, value in vars(self).items() if name != "numeric"} | {
            "reason": str(self)
        }


class _Test(NamedTuple):
    """For one `kind` of violation under one `offer`, `among` everyone or the suspects."""

    kind: str
    offer: int
    among: str

    def rows(self, counted_by: str) -> Name:
        """The rows tested, counted by `weight` or by `number`."""
        return ROWS if self.among == "everyone" else Score(counted_by, self)

    def p_value(self, moments: Moments) -> float:
        if moments.total(Score("buyers", self)) < _LEAST_BUYERS:
            return 1.0
        return moments.chance_if_zero(Score("stratum", self)) / _SPLIT[self.among]


@dataclass(frozen=True)
class AssumptionTest:
    """Tests that two strata are not below zero: among everyone, and among the suspects.

    The suspects are the rows for which the other folds predict so. Each is weighted by that prediction
    over its variance, which is the most powerful test if the predictions are right.
    """

    offers: list[str]
    kinds: list[str]
    numeric: bool
    doses: bool

    @classmethod
    def of(cls, model: Model) -> AssumptionTest:
        roles = model.layout.roles
        kinds = list(_STRATUM) if roles.engagement else ["sleeping_dogs"]
        return cls(
            model.offers, [] if roles.numeric and roles.goal == "min" else kinds, roles.numeric, roles.dose
        )

    def scores(self, batch: Batch) -> Columns:
        chance, means = np.asarray(batch.rows.propensity), batch.predicted
        predicted, scores = (
            {kind: _STRATUM[kind](of) for kind in self.kinds} for of in (means, batch.scores)
        )
        outcome, buying = means.by_arm(OUTCOME), means.unsent(PURCHASE if self.numeric else OUTCOME)
        noise = (abs(outcome) if self.numeric else outcome * (1 - outcome)) / chance
        variance = noise[:, :1] + noise[:, 1:] + 0.01
        buyers = (
            np.minimum(chance[:, :1], chance[:, 1:]) * buying
        )  # In the smaller arm, if the offer did nothing.
        columns: Columns = {}
        for kind, a in product(self.kinds, range(len(self.offers))):
            everyone, suspects = _Test(kind, a, "everyone"), _Test(kind, a, "suspects")
            suspicion = np.maximum(-predicted[kind][:, a], 0) / variance[:, a]
            stratum, suspected = scores[kind][:, a], suspicion > 0
            columns |= {
                Score("stratum", everyone): stratum,
                Score("buyers", everyone): buyers[:, a],
                Score("stratum", suspects): suspicion * stratum,
                Score("buyers", suspects): suspected * buyers[:, a],
                suspects.rows("weight"): suspicion,
                suspects.rows("number"): suspected,
            }
        return columns

    def violations(self, moments: Moments, families: int = 1) -> list[Violation]:
        """The strongest finding of each kind for each offer. `families` counts sets of rows tested."""
        tests, found = families * len(self.kinds) * len(self.offers), []
        for kind, a in product(self.kinds, range(len(self.offers))):
            versions = (_Test(kind, a, among) for among in _SPLIT)
            p_value, test = min((tests * test.p_value(moments), test) for test in versions)
            if p_value < FALSE_ALARM:
                share = moments.mean(test.rows("number")).estimate
                size = moments.mean(Score("stratum", test), test.rows("weight"))
                found.append(Violation(kind, self.offers[a], share, size * -1, p_value, self.numeric))
        return found
