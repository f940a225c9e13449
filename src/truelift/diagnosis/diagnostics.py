"""Whether to believe a model: balance, overlap, calibration, and what a hidden confounder could do."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from truelift.arrays import Array
from truelift.campaigns.campaign import Campaign
from truelift.campaigns.roles import Roles
from truelift.diagnosis.population import Strata, strata_of
from truelift.diagnosis.sensitivity import Sensitivity, sensitivity_of
from truelift.display import Block, Shown, figure, percent
from truelift.economics import Incentive
from truelift.evaluation.areas import Areas, areas, areas_block, by_uplift
from truelift.evaluation.curves import Outcome, curves
from truelift.evaluation.evaluator import Evaluator
from truelift.evaluation.moments import PER_THOUSAND, ROWS, Columns, Estimate, Moments, plain
from truelift.evaluation.profit import Evaluation, evaluate
from truelift.evaluation.scored import Batch, ScoredLog
from truelift.models.engine.priors import Kind
from truelift.models.engine.shapes import Axis
from truelift.models.model import Model
from truelift.models.propensity import auc
from truelift.policy.budget import Budget, Limits
from truelift.policy.candidates import of_offer
from truelift.spelling.values import Reading
from truelift.tables.table import Source

_LEAST_IN_ARM = 5
_ASSIGNMENT = {
    "random": "No feature predicts who was sent an offer, as in a random split.",
    "stated": "The chances of being sent an offer were given, and the log agrees with them.",
    "learned": "Columns predict who was sent an offer (AUC {auc:.2f}), and estimates adjust for that.",
}


@dataclass(frozen=True)
class Balance:
    """The largest standardised gap between an offer's rows and the control's, before and after weighting."""

    feature: str
    raw: float
    weighted: float


@dataclass(frozen=True)
class Overlap:
    """`propensity` is `stated`, `random` or `learned`. `counts` is a histogram of it: unsent, then sent."""

    propensity: str
    auc: float
    lowest: float
    highest: float
    counts: list[list[int]]

    @property
    def varies(self) -> bool:
        return self.highest - self.lowest > 0.01


@dataclass(frozen=True)
class CalibrationBin:
    share: float
    predicted: float
    observed: Estimate


class Finding(NamedTuple):
    passed: bool
    name: str
    text: str


@dataclass(frozen=True, repr=False)
class Diagnostics(Shown):
    """The evidence behind each of `findings()`.

    Attributes:
        strata: The five strata, with any violation of their assumptions.
        balance: For each feature, how far the arms differ in it. The worst comes first.
        overlap: How the chance of being sent an offer is spread.
        calibration: Held-out uplift in each decile of predicted uplift.
        qini: The extra conversions from sending down the uplift ranking.
        sensitivity: What a hidden confounder could do. None unless assignment was learned and the plan pays.
        roles: The log's.

    Examples:
        >>> tl.diagnose(model, campaign, coupon).qini[-1].share_sent
        1.0
    """

    strata: Strata
    balance: list[Balance]
    overlap: Overlap
    calibration: list[CalibrationBin]
    qini: list[Outcome]
    sensitivity: Sensitivity | None
    roles: Roles
    _ranked: Evaluator = field(compare=False)

    @cached_property
    def areas(self) -> Areas:
        """The area under the uplift curve, and the Qini coefficient."""
        return areas(self._ranked, {"": by_uplift})[""]

    def findings(self) -> list[Finding]:
        """For each check: whether it passed, its name, and what it found."""
        overlap, offers, found = self.overlap, self.strata.offers, []
        # Against another offer, selling less is no sign of people being put off.
        for offer, result in () if self._ranked.valuation.accounts.paid_baseline else offers.items():
            text = "The data does not contradict them, though no test can prove them."
            if result.violations and result.always_buyer_bounds:
                low, high = map(percent, result.always_buyer_bounds)
                text = " ".join(map(str, result.violations))
                text += f" Always buyers are between {low} and {high} of the rows. Profit is not affected."
            elif result.violations:
                text = f"{' '.join(map(str, result.violations))} Profit is not affected."
            name = "Free riders' assumptions" if result.numeric else "Five strata"
            if result.violations or not self.roles.dose:
                found.append(
                    Finding(not result.violations, f"{name} ({offer})" if len(offers) > 1 else name, text)
                )
        text = _ASSIGNMENT[overlap.propensity].format(auc=overlap.auc)
        if overlap.varies:
            text += f" The chances run from {percent(overlap.lowest)} to {percent(overlap.highest)}."
        found.append(Finding(True, "Overlap", text))
        if self.balance:
            worst = self.balance[0]
            text = f"The arms differ most in {worst.feature!r}: {worst.weighted:.2f} standard deviations "
            text += f"after weighting, {worst.raw:.2f} before. Under 0.10 is good."
            found.append(Finding(worst.weighted < 0.1, "Balance", text))
        hits = sum(b.observed.low <= b.predicted <= b.observed.high for b in self.calibration)
        groups = len(self.calibration)
        text = f"Predicted uplift lies within the held-out interval in {hits} of {groups} groups."
        found.append(Finding(hits >= 0.7 * groups, "Calibration", text))
        if self.sensitivity:
            found.append(Finding(self.sensitivity.low > 1.25, "Hidden confounding", str(self.sensitivity)))
        return found

    def balance_block(self) -> Block:
        worst = sorted(self.balance, key=lambda gaps: -max(gaps.raw, gaps.weighted))[:8]
        rows = [(gaps.feature, f"{gaps.raw:.2f}", f"{gaps.weighted:.2f}") for gaps in worst]
        return Block("Gaps between the arms, in standard deviations", ("", "as logged", "weighted"), rows)

    def to_dict(self) -> dict[str, Any]:
        offers = self.strata.offers
        return {
            "violations": plain([found for result in offers.values() for found in result.violations]),
            "always_buyer_bounds": {offer: result.always_buyer_bounds for offer, result in offers.items()},
            "balance": plain(self.balance),
            "overlap": plain(self.overlap),
            "calibration": plain(self.calibration),
            "qini": [{"share_sent": p.share_sent, "conversions": plain(p.conversions)} for p in self.qini],
            **plain({"auuc": self.areas.auuc, "qini_coefficient": self.areas.qini}),
            "sensitivity": plain(self.sensitivity),
        }

    def blocks(self) -> list[Block]:
        checks = [f"{'ok  ' if passed else 'LOOK'} {name}: {text}" for passed, name, text in self.findings()]
        form = figure if self.roles.numeric else percent
        rows = [(percent(b.share), form(b.predicted), *b.observed.cells(form)) for b in self.calibration]
        header = "share of rows", "predicted", "held out", "95% interval"
        qini = [(percent(p.share_sent), *(p.conversions * 1000).cells()) for p in self.qini[3::4]]
        return [
            Block("Checks", notes=checks),
            Block(
                f"Qini: {self.roles.gained[0].lower()}{self.roles.gained[1:]}",
                ("sent to", PER_THOUSAND, "95% interval"),
                qini,
            ),
            areas_block({"The model": self.areas}),
            Block("Uplift, from the lowest predicted to the highest", header, rows),
        ]


def diagnose(
    model: Model,
    campaign: Campaign | Source,
    incentive: Incentive,
    budget: Budget | None = None,
    *,
    seed: int = 0,
    reading: Reading | None = None,
) -> Diagnostics:
    """Test the assumptions and the model on held-out rows.

    Args:
        model: A fitted model.
        campaign: The log it was fitted on, or any other. A bare table takes the model's roles.
        incentive: A `Coupon` or `Cash`.
        budget: The limits of the plan whose sensitivity is tested.
        seed: Breaks ties.
        reading: Settles what a file leaves ambiguous.

    Returns:
        The checks, and the figures behind them.

    Examples:
        >>> [finding.name for finding in tl.diagnose(model, campaign, coupon).findings()][:4]
        ['Five strata', 'Overlap', 'Balance', 'Calibration']
    """
    return diagnostics_of(evaluate(model, campaign, incentive, budget, seed=seed, reading=reading))


def diagnostics_of(evaluation: Evaluation) -> Diagnostics:
    """They describe the log as it is, whatever audience the evaluation was for."""
    log, valuation = evaluation.evaluator.log.with_overlap, evaluation.evaluator.valuation
    budget = valuation.budget
    unlimited = Evaluator(log, replace(valuation, budget=Budget(), prices=None), Limits())
    if log is evaluation.evaluator.log and not (
        budget.on_money or budget.per_user or budget.guardrail_limits
    ):
        qini = evaluation.uplift_curve
    else:
        qini = curves(unlimited, {"qini": "uplift"})["qini"]
    observational = log.assignment.kind == "learned" and evaluation.profit.estimate > 0
    sensitivity = sensitivity_of(evaluation) if observational else None
    return Diagnostics(
        strata_of(log),
        _balance(log),
        _overlap(log),
        _calibration(log),
        qini,
        sensitivity,
        log.campaign.roles,
        unlimited,
    )


def _balance(log: ScoredLog) -> list[Balance]:
    rows, arms, found = log.sample.rows, len(log.model.offers) + 1, []
    weights = rows.weight, rows.weight / rows.own_propensity
    for column, bins in zip(log.model.layout.encoder.binned, rows.x.bins.T, strict=True):
        axis, place = Axis.of(column), rows.arm * 256 + bins
        tables = np.array([table for kind, table in axis.shapes if kind in (Kind.LINEAR, Kind.INDICATOR)])
        tables /= np.sqrt(tables**2 @ axis.shares).clip(1e-9)[:, None]
        gaps = []
        for weight in weights:
            counts = np.bincount(place, weight, arms * 256).reshape(arms, 256)
            means = counts @ tables.T / counts.sum(axis=1, keepdims=True).clip(1e-9)
            gaps.append(float(abs(means - means[0]).max()))
        found.append(Balance(column.name, *gaps))
    return sorted(found, key=lambda balance: -balance.weighted)


def _overlap(log: ScoredLog) -> Overlap:
    rows = log.sample.rows
    chance, sent = 1 - np.asarray(rows.propensity)[:, 0], rows.arm > 0
    counts = [np.histogram(chance[arm], 40, (0, 1))[0].tolist() for arm in (~sent, sent)]
    return Overlap(log.assignment.kind, auc(chance, sent), float(chance.min()), float(chance.max()), counts)


def _calibration(log: ScoredLog) -> list[CalibrationBin]:
    """By decile of the best offer's predicted uplift, merging any with too few rows of an arm."""

    cuts = log.sample.fold_quantiles(log.sample.predicted.uplift.max(axis=1), np.arange(1, 10) / 10)

    def scores(batch: Batch) -> Columns:
        uplift = batch.predicted.uplift
        offer, predicted = uplift.argmax(axis=1) + 1, uplift.max(axis=1)
        observed, arm = of_offer(batch.scores.uplift, offer), batch.rows.arm
        return {"predicted": predicted, "observed": observed, "sent": arm == offer, "unsent": arm == 0}

    def decile(batch: Batch) -> Array:
        passed = batch.predicted.uplift.max(axis=1) > cuts.take(batch.rows.fold, axis=1)
        return passed.sum(axis=0, dtype=np.uint8)

    def enough(moments: Moments) -> bool:
        smaller_arm = min(moments.mean(arm).estimate for arm in ("sent", "unsent"))
        return smaller_arm * moments.count >= _LEAST_IN_ARM - 1e-6

    groups: list[Moments] = []
    for _, moments in sorted(log.moments_by(scores, decile).items()):
        groups.append(groups.pop() + moments if groups and not enough(groups[-1]) else moments)
    if len(groups) > 1 and not enough(groups[-1]):
        groups.append(groups.pop() + groups.pop())
    rows = sum(group.total(ROWS) for group in groups)
    return [
        CalibrationBin(g.total(ROWS) / rows, g.mean("predicted").estimate, g.mean("observed")) for g in groups
    ]
