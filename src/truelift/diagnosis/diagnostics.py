"""Whether to believe a model: balance, overlap, calibration, and what a hidden confounder could do."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from truelift.arrays import Array
from truelift.campaigns.campaign import Campaign
from truelift.diagnosis.population import Strata, strata_of
from truelift.display import Block, Shown, percent
from truelift.economics import Incentive
from truelift.evaluation.curves import CurvePoint, curve
from truelift.evaluation.evaluator import Evaluator
from truelift.evaluation.moments import Estimate
from truelift.evaluation.profit import Evaluation, evaluation_of
from truelift.evaluation.scored import Batch, ScoredLog
from truelift.five_strata import Chances
from truelift.models.engine.priors import Kind
from truelift.models.engine.shapes import Axis
from truelift.models.model import Model
from truelift.models.propensity import auc
from truelift.policy.budget import Budget, Limits
from truelift.policy.candidates import of_offer
from truelift.spelling.values import Reading
from truelift.tables.table import Source

_LEAST_IN_ARM = 5
_GAMMAS = np.geomspace(1, 20, 61)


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


@dataclass(frozen=True)
class CalibrationBin:
    share: float
    predicted: float
    observed: Estimate


@dataclass(frozen=True)
class Sensitivity:
    """How many times a hidden factor must change the odds of being sent the offer to erase the profit's
    `estimate`, and the `low` end of its interval. 20 means at least that."""

    estimate: float
    low: float


@dataclass(frozen=True, repr=False)
class Diagnostics(Shown):
    """`qini` is the extra conversions from sending down the uplift ranking."""

    strata: Strata
    balance: list[Balance]
    overlap: Overlap
    calibration: list[CalibrationBin]
    qini: list[CurvePoint]
    sensitivity: Sensitivity | None

    def findings(self) -> list[tuple[bool, str, str]]:
        """For each check: whether it passed, its name, and what it found."""
        overlap, found = self.overlap, []
        for offer, own in self.strata.offers.items():
            name = "Five strata" + (f" ({offer})" if len(self.strata.offers) > 1 else "")
            text = "The data does not contradict them, though no test can prove them."
            if own.violations and own.always_buyer_bounds:
                low, high = map(percent, own.always_buyer_bounds)
                text = " ".join(map(str, own.violations))
                text += f" Always buyers are between {low} and {high} of the rows. Profit is not affected."
            found.append((not own.violations, name, text))
        how = {
            "random": "No feature predicts who was sent an offer, as in a random split.",
            "stated": "The chances of being sent an offer were given, and the log agrees with them.",
            "learned": (
                f"Columns predict who was sent an offer (AUC {overlap.auc:.2f}), and estimates adjust "
                "for that."
            ),
        }[overlap.propensity]
        span = f" The chances run from {percent(overlap.lowest)} to {percent(overlap.highest)}."
        found.append((True, "Overlap", how + span * (overlap.highest - overlap.lowest > 0.01)))
        if self.balance:
            worst = self.balance[0]
            text = (
                f"The arms differ most in {worst.feature!r}: {worst.weighted:.2f} standard deviations "
                "after weighting"
            )
            found.append(
                (worst.weighted < 0.1, "Balance", f"{text}, {worst.raw:.2f} before. Under 0.10 is good.")
            )
        hits = sum(b.observed.low <= b.predicted <= b.observed.high for b in self.calibration)
        text = (
            f"Predicted uplift lies within the held-out interval in {hits} of {len(self.calibration)} groups."
        )
        found.append((hits >= 0.7 * len(self.calibration), "Calibration", text))
        if self.sensitivity:
            text = (
                "A factor missing from the log would have to change the odds of being sent the offer "
                f"{self.sensitivity.estimate:.2f} times to erase the profit, and {self.sensitivity.low:.2f} "
                "times to leave it unproven."
            )
            found.append((self.sensitivity.low > 1.25, "Hidden confounding", text))
        return found

    def to_dict(self) -> dict[str, Any]:
        offers = self.strata.offers
        return {
            "violations": [found.to_dict() for own in offers.values() for found in own.violations],
            "always_buyer_bounds": {offer: own.always_buyer_bounds for offer, own in offers.items()},
            "balance": list(map(asdict, self.balance)),
            "overlap": asdict(self.overlap),
            "calibration": list(map(asdict, self.calibration)),
            "qini": [{"share_sent": p.share_sent, "conversions": asdict(p.conversions)} for p in self.qini],
            "sensitivity": asdict(self.sensitivity) if self.sensitivity else None,
        }

    def blocks(self) -> list[Block]:
        checks = [f"{'ok  ' if passed else 'LOOK'} {name}: {text}" for passed, name, text in self.findings()]
        rows = [
            (percent(b.share), percent(b.predicted), *b.observed.cells(percent)) for b in self.calibration
        ]
        header = "share of rows", "predicted", "held out", "95% interval"
        qini = [(percent(p.share_sent), *(p.conversions * 1000).cells()) for p in self.qini[3::4]]
        return [
            Block("Checks", notes=checks),
            Block("Qini: extra conversions", ("sent to", "per 1,000 rows", "95% interval"), qini),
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
    """Test the assumptions and the model on held-out rows. The arguments are those of `evaluate`."""
    return diagnostics_of(evaluation_of(Evaluator.of(model, campaign, incentive, budget, seed, reading)))


def diagnostics_of(evaluation: Evaluation) -> Diagnostics:
    """They describe the log as it is, whatever audience the evaluation was for."""
    evaluator = evaluation.evaluator
    log, valuer = evaluator.log.with_overlap, evaluator.valuer
    unlimited = replace(valuer, valuation=replace(valuer.valuation, budget=Budget()))
    observational = log.assignment.kind == "learned" and evaluation.profit.estimate > 0
    return Diagnostics(
        strata_of(log),
        _balance(log),
        _overlap(log),
        _calibration(log),
        curve(Evaluator(log, unlimited, Limits()), "uplift"),
        _sensitivity(evaluator, evaluation) if observational else None,
    )


def _balance(log: ScoredLog) -> list[Balance]:
    rows, arms, found = log.sample.rows, log.sample.offers + 1, []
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
    counts = [np.histogram(chance[own], 40, (0, 1))[0].tolist() for own in (~sent, sent)]
    return Overlap(log.assignment.kind, auc(chance, sent), float(chance.min()), float(chance.max()), counts)


def _calibration(log: ScoredLog) -> list[CalibrationBin]:
    """By decile of predicted uplift, merging any that has too few rows of an arm to compare."""

    def best(batch: Batch) -> tuple[Array, Array]:
        offer = batch.predicted.uplift.argmax(axis=1) + 1
        return offer, of_offer(batch.predicted.uplift, offer)

    cuts = log.fold_quantiles(best(log.sample)[1], np.arange(1, 10) / 10)

    def scores(batch: Batch) -> dict[Hashable, Array]:
        offer, predicted = best(batch)
        observed, arm = of_offer(batch.scores.uplift, offer), batch.rows.arm
        return {"predicted": predicted, "observed": observed, "sent": arm == offer, "unsent": arm == 0}

    def decile(batch: Batch) -> Any:
        return (best(batch)[1][:, None] > cuts[batch.rows.fold]).sum(axis=1)

    def enough(moments: Any) -> bool:
        return bool(
            min(moments.mean(arm).estimate for arm in ("sent", "unsent")) * moments.count
            >= _LEAST_IN_ARM - 1e-6
        )

    groups: list[Any] = []
    for _, moments in sorted(log.moments_by(scores, decile).items()):
        groups.append(groups.pop() + moments if groups and not enough(groups[-1]) else moments)
    if len(groups) > 1 and not enough(groups[-1]):
        groups.append(groups.pop() + groups.pop())
    rows = sum(group.total("rows") for group in groups)
    return [
        CalibrationBin(g.total("rows") / rows, g.mean("predicted").estimate, g.mean("observed"))
        for g in groups
    ]


def worst_case_loss(values: Array, chances: Array, gamma: float) -> Array:
    """How far each row's mean can fall if each outcome's chance may be off by a factor of `gamma`.

    Both are shaped (rows, outcomes). The worst case piles weight on the lowest outcomes.
    """
    order = values.argsort(axis=1)
    values, chances = (np.take_along_axis(part, order, axis=1) for part in (values, chances))
    lowest = np.diff(chances.cumsum(axis=1).clip(max=1 / (gamma + 1)), prepend=0)
    return ((chances - chances / gamma - lowest * (gamma - 1 / gamma)) * values).sum(axis=1)


def _sensitivity(evaluator: Evaluator, evaluation: Evaluation) -> Sensitivity:
    """The marginal sensitivity model: only the outcomes in the arms that a row was not in are in doubt."""
    batch, valuer, profit = evaluator.log.sample, evaluator.valuer, evaluation.profit
    sent = np.flatnonzero(evaluator.offer * batch.supported)
    if not len(some := sent[:: len(sent) // 20_000 + 1]):
        return Sensitivity(1.0, 1.0)
    means, offer, chance = (
        batch.predicted[some],
        evaluator.offer[some],
        np.asarray(batch.rows.propensity)[some],
    )
    amounts = {name: column[some] for name, column in valuer.prospects(batch).amounts.items()}
    people = batch.rows.weight[some] / batch.rows.weight[some].sum()

    p = Chances.of(means)

    def worth(mu0: int = 0, p01: int = 0, p10: int = 0, p11: int = 0) -> Array:
        """The profit of a send that surely ends in this way."""
        sure = Chances(0 * p.mu0 + mu0, *(0 * p.p11 + event for event in (p01, p10, p11))).means()
        valuation = valuer.valuation
        money = valuation.incentive.money(sure.with_orders_of(means), valuation.offers, amounts)
        return of_offer(money.profit, offer)

    nothing, unsent, treated = worth(), worth(mu0=1), [worth(p01=1), worth(p10=1), worth(p11=1)]
    shares = np.column_stack([of_offer(event, offer) for event in (p.p01, p.p10, p.p11)])
    arms = [
        (
            1 - of_offer(chance[:, 1:], offer),
            np.column_stack([*treated, nothing]),
            np.c_[shares, 1 - shares.sum(axis=1)],
        ),
        (1 - chance[:, 0], np.column_stack([unsent, nothing]), np.c_[p.mu0, 1 - p.mu0]),
    ]
    losses = [
        sum(people @ (unseen * worst_case_loss(values, odds, gamma)) for unseen, values, odds in arms)
        * (evaluation.share_sent - evaluation.share_unsupported)
        for gamma in _GAMMAS
    ]
    return Sensitivity(*(float(np.interp(x, losses, _GAMMAS)) for x in (profit.estimate, profit.low)))
