"""From a campaign to a model: the methods by name, and `fit`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import fields
from typing import Any

from truelift.campaigns.campaign import Campaign
from truelift.economics import Incentive
from truelift.feedback import InputError, expect, notice, quoted
from truelift.models.auto import Auto
from truelift.models.estimators import CFDR, CFIPS, CFOR, DR, IPS, OR, Naive
from truelift.models.learners import NCF
from truelift.models.method import Method
from truelift.models.model import Model
from truelift.models.neural.methods import CFMTL, GCI
from truelift.models.study import Study

METHODS: dict[str, type[Method]] = {
    method.name: method for method in (Auto, CFMTL, GCI, CFOR, CFIPS, CFDR, Naive, OR, IPS, DR)
}


def method_named(name: str, preset: str | None = None, **settings: Any) -> Method:
    """A method by its name on the command line. Settings that are None keep their defaults."""
    if name not in METHODS:
        raise InputError(f"There is no method {name!r}. Choose from {', '.join(METHODS)}.")
    if preset not in (None, "default", "paper"):
        raise InputError(f"--preset must be default or paper; got {preset!r}.")
    method, paper = METHODS[name], preset == "paper"
    given = {setting: value for setting, value in settings.items() if value is not None}
    foreign = given.keys() - {field.name for field in fields(method)}
    make: Callable[..., Method] = CFMTL.paper if paper and method is CFMTL else method
    if (
        issubclass(method, CFOR)
        and given.get("learner", "ncf" if paper or "device" in given else None) == "ncf"
    ):
        given["learner"] = (NCF.paper if paper else NCF)(device=given.pop("device", "auto"))
        foreign.discard("device")
    elif paper and method is not CFMTL:
        foreign.add("preset")
    if foreign:
        raise InputError(f"--{min(foreign).replace('_', '-')} does not apply to this --method. Leave it out.")
    return make(**given)


def fit(
    campaign: Campaign, method: str | Method = "auto", *, seed: int = 0, within: Collection[str] | None = None
) -> Model:
    """Check a campaign and learn how its people respond.

    Args:
        campaign: The log and its roles.
        method: A method's name, or a method with its settings, such as `Auto(effort="fast")`.
        seed: The same seed gives the same model.
        within: Use only features among these columns, such as an audience's.

    Returns:
        The model, to `score`, `plan` and `evaluate` with.

    Examples:
        >>> tl.fit(campaign, within=["channel", "member"]).features
        ['channel', 'member']
    """
    chosen = chosen_method(method)
    return chosen.fit_study(Study.of(campaign, seed, within))


def chosen_method(method: str | Method) -> Method:
    chosen = method_named(method) if isinstance(method, str) else method
    return expect(chosen, Method, "Give a name such as 'cf-dr', or a method such as CFDR(learner=Ridge()).")  # type: ignore[type-abstract]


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
    model = method.fit_study(study)
    adjusted = [*model.features, *study.log.covariates.names]
    notice(f"Adjusting for these features: {quoted(adjusted, 60) or 'none'}.")
    return model, study
