from .ads.pricing import AdPrice as AdPrice, Prices as Prices, price as price
from .ads.ranking import rank_ads as rank_ads
from .campaigns.campaign import Campaign as Campaign
from .datasets.public import fetch as fetch
from .datasets.shop import shop as shop
from .diagnosis.diagnostics import Diagnostics as Diagnostics, diagnose as diagnose
from .diagnosis.population import OfferStrata as OfferStrata, Strata as Strata, strata as strata
from .economics import Cash as Cash, Coupon as Coupon
from .estimator import QiniScorer as QiniScorer, UpliftEstimator as UpliftEstimator
from .evaluation.areas import Areas as Areas
from .evaluation.comparison import Comparison as Comparison, compare as compare
from .evaluation.moments import Estimate as Estimate
from .evaluation.power import Power as Power, power as power
from .evaluation.profit import Evaluation as Evaluation, evaluate as evaluate
from .events.features import features as features
from .events.prepared import Prepared as Prepared
from .events.preparing import prepare as prepare
from .explanation.drivers import Driver as Driver
from .explanation.explaining import Explanation as Explanation, explain as explain
from .feedback import InputError as InputError
from .job import Result as Result, run as run
from .loop.backtesting import Backtest as Backtest, backtest as backtest
from .loop.readout import readout as readout
from .loop.totals import Readout as Readout
from .models.auto import Auto as Auto
from .models.estimators import (
    CFDR as CFDR,
    CFIPS as CFIPS,
    CFOR as CFOR,
    DR as DR,
    IPS as IPS,
    OR as OR,
    Naive as Naive,
)
from .models.fitting import fit as fit
from .models.learners import NCF as NCF
from .models.model import Model as Model, load as load
from .models.neural.methods import CFMTL as CFMTL, GCI as GCI
from .policy.anyones import allocate as allocate
from .policy.budget import Budget as Budget
from .policy.live import Decision as Decision, Policy as Policy, load_policy as load_policy
from .policy.pacing import Pacer as Pacer
from .policy.pairs import plan_pairs as plan_pairs
from .policy.planning import Plan as Plan, plan as plan
from .policy.scores import score as score
from .reporting import charts as charts
from .reporting.page import Report as Report, report as report
from .reproduction.experiments import reproduce as reproduce
from .segments.rules import Rules as Rules, rules as rules
from .serving.export import export as export
from .serving.server import serve as serve
from .spelling.values import Reading as Reading
from .tables.locations import Replace as Replace

__version__: str
