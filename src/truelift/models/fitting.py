"""From a campaign to a model: the checks, then one fit for each fold."""

from __future__ import annotations

import importlib
from collections.abc import Collection
from dataclasses import fields
from typing import Any

import numpy as np

from truelift.data import checks
from truelift.data.campaign import Campaign, declared
from truelift.data.rows import FOLDS, Layout, Rows
from truelift.feedback import InputError, expect, notice, quoted
from truelift.models.learners import NCF
from truelift.models.method import Method, cross_fit
from truelift.models.model import Fold, Model
from truelift.models.orders import OrderValues
from truelift.models.propensity import assignment_of, check_assignment

METHODS = {
    "auto": "auto.Auto",
    "cf-mtl": "neural.methods.CFMTL",
    "gci": "neural.methods.GCI",
    "cf-or": "estimators.CFOR",
    "cf-ips": "estimators.CFIPS",
    "cf-dr": "estimators.CFDR",
    "naive": "estimators.Naive",
    "or": "estimators.OR",
    "ips": "estimators.IPS",
    "dr": "estimators.DR",
}


def method_named(name: str, preset: str | None = None, **settings: Any) -> Method:
    """A method by its name on the command line. Settings that are None keep their defaults."""
    if name not in METHODS:
        raise InputError(f"There is no method {name!r}. Choose from {', '.join(METHODS)}.")
    if preset not in (None, "default", "paper"):
        raise InputError(f"--preset must be default or paper; got {preset!r}.")
    module, _, kind = METHODS[name].rpartition(".")
    method = getattr(importlib.import_module(f"truelift.models.{module}"), kind)
    given = {setting: value for setting, value in settings.items() if value is not None}
    known, paper = {field.name for field in fields(method)}, preset == "paper"
    networked = paper or "device" in given
    if "learner" in known and given.get("learner", "ncf" if networked else None) == "ncf":
        given["learner"] = (NCF.paper if paper else NCF)(device=given.pop("device", "auto"))
        paper = False
    if foreign := (given.keys() - known) | ({"preset"} if paper and not hasattr(method, "paper") else set()):
        raise InputError(f"--{min(foreign).replace('_', '-')} does not apply to this --method. Leave it out.")
    return (method.paper if paper else method)(**given)


def fit(
    campaign: Campaign, method: str | Method = "auto", *, seed: int = 0, within: Collection[str] | None = None
) -> Model:
    """Check a campaign and learn how its people respond.

    Args:
        campaign: The log and its roles.
        method: A method's name, or a method with its settings, such as `Auto(effort="fast")`.
        seed: The same seed gives the same model.
        within: Use only features among these columns, such as an audience's.
    """
    chosen: Any = method_named(method) if isinstance(method, str) else method
    expect(chosen, Method, "Give a name such as 'cf-dr', or a method such as CFDR(learner=Ridge()).")  # type: ignore[type-abstract]
    layout = Layout.learn(declared(campaign), seed, within)
    rows = layout.training_rows(campaign)
    if len(rows) < len(campaign):
        notice(
            f"Fitting on {len(rows):,} of {len(campaign):,} rows: the rarer combinations of arm, "
            "engagement and purchase are kept whole, and the rest are sampled and weighted."
        )
    checks.check(layout, rows)
    check_assignment(campaign, layout, rows)
    if chosen.needs_propensity:
        rows = assignment_of(campaign, layout, rows).apply(rows)
    orders: list[Any] = [None] * FOLDS
    if rows.revenue is not None:
        orders = cross_fit(
            lambda own, rng: OrderValues.learn(own, layout, rng), rows, seed, "Learning order values"
        )
    folds = list(map(Fold, chosen.learn_folds(rows, layout), orders))
    arm_rows = np.bincount(campaign.cells["arm"], campaign.cells["rows"]).astype(int).tolist()
    return Model(chosen.name, chosen.ranking, layout, folds, arm_rows, _order_spread(rows))


def fit_aside(campaign: Campaign, method: str | Method = "auto", *, seed: int = 0) -> Model:
    """A fit that the user will not see, and so must be told the features of."""
    model = fit(campaign, method, seed=seed)
    notice(f"Adjusting for these features: {quoted(model.features, 60) or 'none'}.")
    return model


def _order_spread(rows: Rows) -> float:
    orders = np.ones(1) if rows.revenue is None else rows.revenue[rows.bought]
    return float((orders**2).mean() / orders.mean() ** 2) if orders.mean() else 1.0
