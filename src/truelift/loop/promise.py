"""What a plan's sends were promised to earn, from the model's track record."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from truelift.accounts import Accounts
from truelift.arrays import Array
from truelift.evaluation.moments import Estimate
from truelift.explanation.drivers import by_delta_method
from truelift.loop.sends import Sends
from truelift.means import Means
from truelift.models.drift import Range
from truelift.tables.shards import unpack

_CORRELATED = 1.25  # The folds taught each other, which adds to the variance.


def promised(sends: Sends, accounts: Accounts, amounts: Mapping[str, Array]) -> Estimate | None:
    """The plan's own figures, corrected by what held-out rows in the same bands of uplift earned. None for a
    model that has no record."""
    model, plan = sends.model, sends.plan
    if not model.record:
        return None
    people, uplift = sends.people * (sends.planned > 0), unpack(plan, "uplift")
    total, variance = float(people @ unpack(plan, "profit")), 0.0
    nearest = accounts.menu.parts(sends.planned, len(model.offers)).argmax(axis=0)
    for arm, evidence in enumerate(model.record.evidence):
        band = model.record.bands(arm, uplift, sends.key)
        for place in np.unique(band[(nearest == arm) & (people > 0)]):
            among = people * (nearest == arm) * (band == place)
            by_offer = np.bincount(sends.planned, among, 1 + len(sends.offers))[1:]
            typical = {name: np.average(amount, weights=among) for name, amount in amounts.items()}

            def profit(
                values: Array, by_offer: Array = by_offer, typical: Mapping[str, Array] = typical
            ) -> Array:
                return (accounts.money(Means(model.quantities, values), typical).profit @ by_offer)[None]

            parts = evidence.predicted, evidence.residuals, evidence.covariances
            (predicted,), (held_out,), (error,) = by_delta_method(
                profit, *(part[0, place].astype(float) for part in parts)
            )
            total, variance = (
                total + held_out - predicted,
                variance + (1 if model.forward else _CORRELATED) * error**2,
            )
    gross = float(people @ (unpack(plan, "profit") + unpack(plan, "spend")))
    found = Range(float(total), float(total - 1.96 * variance**0.5), float(total + 1.96 * variance**0.5))
    if lasting := model.folds[0].lasting:
        kept = people @ unpack(plan, "lasting_uplift") / (people @ uplift) if model.fades else 1.0
        found = lasting.allowed_for(found, gross / max(kept, 0.05), people.sum() / sends.people.sum())
    return Estimate(*(model.forward.outlook.allowed_for(found, gross) if model.forward else found))
