"""From a campaign to a model: the checks, then one fit for each fold."""

from __future__ import annotations

import importlib
from collections.abc import Collection
from dataclasses import fields
from typing import Any

import numpy as np

from truelift.data import checks
from truelift.data.campaign import Campaign
from truelift.data.rows import Layout, Rows
from truelift.feedback import InputError
from truelift.models.method import Method, cross_fit
from truelift.models.model import Fold, Model
from truelift.models.orders import OrderValues
from truelift.models.propensity import assignment_of

METHODS = {
    "auto": "auto.Auto",
}


def method_named(name: str, **settings: Any) -> Method:
    """A method by its name on the command line. Settings that are None keep their defaults."""
    if name not in METHODS:
        raise InputError(f"There is no method {name!r}. Choose from {', '.join(METHODS)}.")
    module, _, kind = METHODS[name].rpartition(".")
    method = getattr(importlib.import_module(f"truelift.models.{module}"), kind)
    given = {setting: value for setting, value in settings.items() if value is not None}
    if foreign := given.keys() - {field.name for field in fields(method)}:
        raise InputError(f"--{min(foreign)} does not apply to --method {name}. Leave it out.")
    return method(**given)


def fit(
    campaign: Campaign,
    method: str | Method = "auto",
    *,
    seed: int = 0,
    within: Collection[str] | None = None,
) -> Model:
    """Check a campaign and learn how its people respond.

    Args:
        campaign: The log and its roles.
        method: A method's name, or a method with its settings, such as `Auto(effort="fast")`.
        seed: The same seed gives the same model.
        within: Use only features among these columns, such as an audience's.
    """
    if not isinstance(campaign, Campaign):
        raise InputError(
            "Declare the log's roles first: fit(Campaign(log, treatment=..., outcome=...))."
        )
    chosen = method_named(method) if isinstance(method, str) else method
    layout = Layout.learn(campaign, seed, within)
    rows = layout.training_rows(campaign)
    checks.check(layout, rows)
    rows = assignment_of(campaign, layout, rows).apply(rows)

    def learn(own: Rows, rng: np.random.Generator) -> Fold:
        chances = chosen.learn(own, layout, rng)
        return Fold(chances, None if own.revenue is None else OrderValues.learn(own, layout, rng))

    folds = cross_fit(learn, rows, seed, "Fitting", chosen.parallel_folds)
    arm_rows = np.bincount(campaign.cells["arm"], campaign.cells["rows"]).astype(int).tolist()
    return Model(chosen.name, chosen.ranking, layout, folds, arm_rows, _order_spread(rows))


def _order_spread(rows: Rows) -> float:
    orders = np.ones(1) if rows.revenue is None else rows.revenue[rows.bought]
    return float((orders**2).mean() / orders.mean() ** 2) if orders.mean() else 1.0
