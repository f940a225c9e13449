"""From a campaign to a model: the checks, then one fit for each fold."""

from __future__ import annotations

import importlib
from collections.abc import Collection, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from truelift.campaigns.campaign import Campaign
from truelift.economics import Incentive
from truelift.encoding.rows import Rows
from truelift.feedback import InputError, expect, notice, quoted
from truelift.models.learners import NCF
from truelift.models.method import Method
from truelift.models.model import Model, learn_folds
from truelift.models.payouts import Payouts
from truelift.models.study import Study
from truelift.models.watermark import Watermark

_HELD_OUT_ROWS = 200_000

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
    chosen = chosen_method(method)
    return fit_study(Study.of(campaign, seed, within), chosen)


def chosen_method(method: str | Method) -> Method:
    chosen: Any = method_named(method) if isinstance(method, str) else method
    return expect(chosen, Method, "Give a name such as 'cf-dr', or a method such as CFDR(learner=Ridge()).")  # type: ignore[type-abstract]


def fit_study(study: Study, method: Method) -> Model:
    """One fit for each fold, and what the held-out rows then say of them."""
    log, rows = study.log, study.training_rows(with_propensity=method.needs_propensity)
    campaign, layout = log.campaign, log.layout
    if len(rows) < len(campaign):
        notice(
            f"Fitting on {len(rows):,} of {len(campaign):,} rows: the rarer combinations of arm, "
            "engagement and purchase are kept whole, and the rest are sampled and weighted."
        )
    folds = learn_folds(method, rows, layout)
    model = Model(method.name, method.ranking, layout, folds, campaign.arm_rows, _order_spread(rows))
    some = rows[:_HELD_OUT_ROWS]  # They are in the order of a hash.
    held_out = model.held_out(some)
    return replace(
        model,
        payouts=Payouts.learn(some, held_out, model.predict),
        watermark=Watermark.of(layout.encoder, rows, some, held_out),
    )


def fit_aside(
    campaign: Campaign,
    model: Model | None,
    method: Method,
    seed: int,
    incentive: Incentive | None = None,
    carry: Sequence[str] = (),
) -> tuple[Model, Study]:
    """A log with its model. With none given, one is fitted, and the user is told its features."""
    if model:
        return model, Study.for_model(model, campaign, None, incentive, carry)
    study = Study.of(campaign, seed, None, incentive, carry)
    model = fit_study(study, method)
    adjusted = [*model.features, *study.log.covariates.names]
    notice(f"Adjusting for these features: {quoted(adjusted, 60) or 'none'}.")
    return model, study


def _order_spread(rows: Rows) -> float:
    orders = np.ones(1) if rows.revenue is None else rows.revenue[rows.bought]
    return float((orders**2).mean() / orders.mean() ** 2) if orders.mean() else 1.0
