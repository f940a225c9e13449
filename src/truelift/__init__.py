"""Who should get an incentive, and what it really earns."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that the command starts quickly and torch stays optional.
_HOMES = {
    "campaigns.campaign": "Campaign",
    "ads.attribution": "prepare",
    "reproduction.experiments": "reproduce",
    "ads.pricing": "price",
    "ads.ranking": "rank_ads",
    "spelling.values": "Reading",
    "datasets.public": "fetch",
    "datasets.shop": "shop",
    "economics": "Cash Coupon",
    "evaluation.comparison": "compare",
    "diagnosis.diagnostics": "diagnose",
    "segments.rules": "rules",
    "diagnosis.population": "strata",
    "evaluation.power": "power",
    "evaluation.profit": "evaluate",
    "feedback": "InputError",
    "job": "run",
    "models.auto": "Auto",
    "models.estimators": "CFDR CFIPS CFOR DR IPS OR Naive",
    "models.learners": "NCF",
    "models.neural.methods": "CFMTL GCI",
    "models.fitting": "fit",
    "models.model": "load",
    "policy.allocation": "allocate",
    "policy.audience": "score",
    "policy.budget": "Budget",
    "policy.live": "load_policy",
    "policy.pairs": "plan_pairs",
    "policy.planning": "plan",
    "reporting": "charts",
    "reporting.page": "report",
}
_MODULES = {name: f"truelift.{home}" for home, names in _HOMES.items() for name in names.split()}
__all__ = sorted(_MODULES)

if TYPE_CHECKING:
    from truelift.ads.attribution import prepare as prepare
    from truelift.ads.pricing import price as price
    from truelift.ads.ranking import rank_ads as rank_ads
    from truelift.campaigns.campaign import Campaign as Campaign
    from truelift.datasets.public import fetch as fetch
    from truelift.datasets.shop import shop as shop
    from truelift.diagnosis.diagnostics import diagnose as diagnose
    from truelift.diagnosis.population import strata as strata
    from truelift.economics import Cash as Cash
    from truelift.economics import Coupon as Coupon
    from truelift.evaluation.comparison import compare as compare
    from truelift.evaluation.power import power as power
    from truelift.evaluation.profit import evaluate as evaluate
    from truelift.feedback import InputError as InputError
    from truelift.job import run as run
    from truelift.models.auto import Auto as Auto
    from truelift.models.estimators import CFDR as CFDR
    from truelift.models.estimators import CFIPS as CFIPS
    from truelift.models.estimators import CFOR as CFOR
    from truelift.models.estimators import DR as DR
    from truelift.models.estimators import IPS as IPS
    from truelift.models.estimators import OR as OR
    from truelift.models.estimators import Naive as Naive
    from truelift.models.fitting import fit as fit
    from truelift.models.learners import NCF as NCF
    from truelift.models.model import load as load
    from truelift.models.neural.methods import CFMTL as CFMTL
    from truelift.models.neural.methods import GCI as GCI
    from truelift.policy.allocation import allocate as allocate
    from truelift.policy.audience import score as score
    from truelift.policy.budget import Budget as Budget
    from truelift.policy.live import load_policy as load_policy
    from truelift.policy.pairs import plan_pairs as plan_pairs
    from truelift.policy.planning import plan as plan
    from truelift.reporting import charts as charts
    from truelift.reporting.page import report as report
    from truelift.reproduction.experiments import reproduce as reproduce
    from truelift.segments.rules import rules as rules
    from truelift.spelling.values import Reading as Reading
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"truelift has no attribute {name!r}")
        home = import_module(_MODULES[name])
        return getattr(home, name, None) or import_module(f"{home.__name__}.{name}")

    def __dir__() -> list[str]:
        return __all__
