"""The format of model and policy files: each record's tag and fields, and the class that holds it.

Tags and fields are the format, and change only with its version. Classes and attributes may be renamed or
moved freely: write `field=attribute` where the two differ. A file can name no other class.
"""

from __future__ import annotations

from importlib import import_module
from typing import NamedTuple

FORMAT = 2


class Record(NamedTuple):
    home: str
    fields: str

    @property
    def attributes(self) -> dict[str, str]:
        """By the name of the field in the file."""
        return {field.partition("=")[0]: field.rpartition("=")[2] for field in self.fields.split()}

    @property
    def kind(self) -> type:
        module, _, name = self.home.rpartition(".")
        return getattr(import_module(f"truelift.{module}"), name)


RECORDS = {
    "model": Record(
        "models.model.Model",
        "method ranking layout folds arm_rows order_spread payouts watermark order_sizes evidence record "
        "forward",
    ),
    "layout": Record(
        "encoding.layout.Layout", "roles arms encoder distinct seed crowds verbatim controls_engage"
    ),
    "roles": Record(
        "campaigns.roles.Roles",
        "treatment outcome engagement revenue control offers id user item features ignore user_features "
        "item_features propensity blank_as_zero adjust_for cluster weight goal positive as_of "
        "outcome_kind dose guardrails period later",
    ),
    "arms": Record("campaigns.arms.Arms", "control offers doses"),
    "doses": Record("campaigns.doses.Doses", "knots cuts levels unit control"),
    "encoder": Record("encoding.features.Encoder", "columns as_of"),
    "column": Record(
        "encoding.features.Column",
        "name kind side edges levels known shares span spellings unlearned verbatim",
    ),
    "fold": Record("models.fold.Fold", "chances=predictor orders guardrails lasting"),
    "order_values": Record("models.orders.OrderValues", "mean stages offers"),
    "order_sizes": Record("order_sizes.OrderSizes", "expected amounts orders"),
    "payouts": Record("models.payouts.Payouts", "tables"),
    "payout_table": Record(
        "models.payouts.PayoutTable", "return_cuts payout_cuts expected observed variance payout"
    ),
    "evidence": Record("models.evidence.Evidence", "groups shares predicted residuals covariances"),
    "track_record": Record("models.record.TrackRecord", "cuts evidence"),
    "lasting": Record("models.lasting.Lasting", "dense centre spread usual lost error unproven"),
    "forward": Record("models.forward.Forward", "last first_proving earlier decay outlook payouts"),
    "outlook": Record("models.drift.Outlook", "shift error"),
    "watermark": Record("models.watermark.Watermark", "counts sums misfit"),
    # The default model.
    "response": Record("models.response.Response", "context take buy offers"),
    "stages": Record(
        "models.engine.stages.Stages", "factors id_scale pilot pilot_scale regression forests result_scale"
    ),
    "scale": Record("models.engine.stages.Scale", "low step"),
    "regression": Record("models.engine.regression.Regression", "columns tables terms weights"),
    "factors": Record("models.engine.factors.Factors", "effects users items"),
    "forest": Record("models.engine.forest.Forest", "splits goes_right leaves"),
    "ensemble": Record(
        "models.ensemble.Ensemble",
        "regression groups take_trees base_trees won_trees won_regression scale weights shares",
    ),
    "average": Record("models.ensemble.Average", "members"),
    "groups": Record("models.engine.groups.Groups", "columns tables"),
    "oblivious_trees": Record("models.engine.oblivious.ObliviousTrees", "start inputs cuts leaves"),
    "purchases": Record("models.general.predictors.Purchases", "take buy shares"),
    "amounts": Record("models.general.predictors.Amounts", "purchases size hurdle factor shares"),
    "rising": Record("models.general.predictors.Rising", "predictor"),
    "guardrails": Record("models.general.guardrails.Guardrails", "surfaces unit"),
    "surface": Record(
        "models.general.surface.Surface",
        "design link centre size highest groups level scale regression contrast",
    ),
    "design": Record("models.general.design.Design", "depth doses optional controls crossover"),
    "contrast": Record("models.general.surface.Contrast", "regression trees scale noise weights"),
    # The papers' methods.
    "by_arm": Record("models.estimators.ByArm", "control offers engagement"),
    "from_scores": Record("models.estimators.FromScores", "fit engagement"),
    "each_target": Record("models.learners.EachTarget", "fits"),
    "tree_fit": Record("models.learners.TreeFit", "mean ids scale forest"),
    "learner_fit": Record("models.learners.LearnerFit", "dense ids learned"),
    "network_fit": Record("models.learners.NetworkFit", "network binary"),
    "id_means": Record("models.learners.IdMeans", "tables"),
    "linear": Record("models.foreign.Linear", "weights intercept logistic"),
    "booster_text": Record("models.foreign.BoosterText", "text"),
    "dense": Record("models.dense.Dense", "columns tables is_item"),
    "strata_network": Record("models.neural.methods.StrataNetwork", "network offers engagement"),
    "arm_networks": Record("models.neural.methods.ArmNetworks", "network offers engagement"),
    "feature_network": Record("models.neural.settings.FeatureNetwork", "dense network"),
    "network": Record("models.neural.network.Network", "architecture weights"),
    "architecture": Record(
        "models.neural.network.Architecture",
        "join embedding hidden outputs dense_is_item id_is_item id_counts",
    ),
    # Policies.
    "policy": Record("policy.live.Policy", "model rule"),
    "rule": Record("policy.rule.Rule", "valuation ranking cutoff experiment"),
    "valuation": Record("policy.valuation.Valuation", "menu incentive budget seed payout_ratio prices"),
    "menu": Record(
        "menu.Menu",
        "offers control mix doses dose_is_share untested counts_orders engagement guardrails order_sizes",
    ),
    "coupon": Record(
        "economics.Coupon",
        "margin cost send_cost dose_cost guardrail_costs max_discount min_order uses logged",
    ),
    "cash": Record("economics.Cash", "margin cost send_cost dose_cost guardrail_costs"),
    "budget": Record(
        "policy.budget.Budget",
        "share count spend per_user min_roi overspend_risk offers guardrail_limits "
        "exclude eligible cap min_sends spend_by group_spend",
    ),
    "prices": Record("policy.prices.Prices", "by_total jitter tags offers nudge"),
    "cutoff": Record("policy.allocation.Cutoff", "shadow_price threshold tie_break"),
    "experiment": Record("policy.experiment.Experiment", "holdout explore offers per_user by_cluster seed"),
}
TAGS = {f"truelift.{record.home}": tag for tag, record in RECORDS.items()}
