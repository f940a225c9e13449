"""What a plan really earns, beside the plans that it must beat."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from truelift.cells import Array
from truelift.data.campaign import Campaign
from truelift.data.tables import Source
from truelift.data.values import Reading
from truelift.display import Block, Shown, figure
from truelift.economics import Incentive
from truelift.evaluation.curves import CurvePoint, curve
from truelift.evaluation.guarantee import profit_lower_bound
from truelift.evaluation.heldout import HeldOut, Piece
from truelift.evaluation.moments import Estimate, Moments, plain
from truelift.evaluation.policies import FoldCutoffs, Judge, judged, only_offer, sample_limits
from truelift.feedback import counted
from truelift.models.method import Ranking
from truelift.models.model import Model
from truelift.policy.budget import Budget, Limits
from truelift.policy.candidates import Candidates

BASELINES = {
    "everyone": "sending to everyone",
    "random": "sending at random",
    "purchase_probability": "sending to the likeliest buyers",
    "uplift": "sending by uplift alone",
    "best_single_offer": "the best single offer",
}
RANKED: dict[str, Ranking] = {"purchase_probability": "purchase", "uplift": "uplift"}


@dataclass(frozen=True)
class Outcome:
    """A plan's gain over sending nothing, as means over all the log's rows.

    `waste` is the spend on always buyers, which rests on the five strata.
    """

    share_sent: float
    profit: Estimate
    spend: Estimate
    conversions: Estimate
    waste: Estimate

    METRICS = ("sent", "profit", "spend", "conversions", "waste")

    @classmethod
    def read(cls, moments: Moments, name: Hashable) -> Outcome:
        sent, *rest = (moments.mean((name, metric)) for metric in cls.METRICS)
        return cls(sent.estimate, *rest)

    def to_dict(self) -> dict[str, Any]:
        figures = {metric: plain(getattr(self, metric)) for metric in ("profit", "spend", "conversions")}
        return figures | {"share_sent": self.share_sent}


@dataclass(frozen=True, repr=False)
class Evaluation(Shown):
    """Held-out, doubly robust figures. Each is the gain over sending nothing, a row of the log.

    Attributes:
        plan: The plan at the chosen budget.
        baselines: For each other plan, this plan's profit minus that one's.
        unlimited: The plan with no shared budget, where profit should peak.
        blanket: Sending each offer to everyone.
        curves: Profit at every budget, for `plan` and for the ranked baselines.
        profit_lower_bound: Holds 95 times in 100 with no appeal to large samples.
        rows: The rows that the figures are means over.
        left_out: The rows that had almost no chance of one of the arms.
    """

    plan: Outcome
    baselines: dict[str, Estimate]
    best_single_offer: str | None
    unlimited: Outcome
    blanket: dict[str, Outcome]
    curves: dict[str, list[CurvePoint]]
    profit_lower_bound: float | None
    rows: int
    left_out: int

    @property
    def profit(self) -> Estimate:
        return self.plan.profit

    @property
    def spend(self) -> Estimate:
        return self.plan.spend

    @property
    def conversions(self) -> Estimate:
        return self.plan.conversions

    @property
    def share_sent(self) -> float:
        return self.plan.share_sent

    def to_dict(self) -> dict[str, Any]:
        return self.plan.to_dict() | {
            "baselines": {name: plain(gain) for name, gain in self.baselines.items()},
            "best_single_offer": self.best_single_offer,
            "profit_lower_bound": self.profit_lower_bound,
            "rows": self.rows,
            "rows_left_out": self.left_out,
            "peak": self.unlimited.to_dict(),
            "curve": [point.to_dict() for point in self.curves["plan"]],
        }

    def blocks(self) -> list[Block]:
        header = "", "per 1,000 rows", "95% interval"
        figures = {"Profit": self.profit, "Spend": self.spend, "Extra conversions": self.conversions}
        notes = []
        if self.profit_lower_bound is not None and self.share_sent:
            notes.append(
                "Finite-sample lower bound on profit, per 1,000 rows: "
                f"{figure(1000 * self.profit_lower_bound)}."
            )
        return [
            Block(
                f"Sending to {self.share_sent:.1%}, judged on {counted(self.rows, 'held-out row')}",
                header,
                [(name, *(value * 1000).cells()) for name, value in figures.items()],
                notes,
            ),
            Block(
                "How much more this plan earns than",
                header,
                [(self.baseline_name(name), *(gain * 1000).cells()) for name, gain in self.baselines.items()],
            ),
        ]

    def baseline_name(self, name: str) -> str:
        if self.baselines[name].low == self.baselines[name].high == 0 and self.share_sent:
            return f"{BASELINES[name]} (the same rows)"
        return BASELINES[name] + (f" ({self.best_single_offer})" if name == "best_single_offer" else "")


def evaluate(
    model: Model,
    campaign: Campaign | Source,
    incentive: Incentive,
    budget: Budget | None = None,
    *,
    seed: int = 0,
    reading: Reading | None = None,
) -> Evaluation:
    """Prove a plan's profit on a log. Rows that the model was fitted on are scored out of fold.

    Args:
        model: A fitted model.
        campaign: The log it was fitted on, or any other. A bare table takes the model's roles.
        incentive: A `Coupon` or `Cash`.
        budget: The limits, applied to the log's rows.
        seed: Breaks ties.
        reading: Settles what a file leaves ambiguous.
    """
    held, judge = judged(model, campaign, incentive, budget, seed, reading)
    return evaluate_held_out(held, judge)


def plan_cutoffs(held: HeldOut, judge: Judge, limits: Limits | None = None) -> FoldCutoffs:
    sends = judge.candidates(held.sample, held.model.ranking)
    return FoldCutoffs.solve(sends, held.sample.rows.fold, limits or sample_limits(held, judge))


def evaluate_held_out(held: HeldOut, judge: Judge, limits: Limits | None = None) -> Evaluation:
    """`limits`, for the held-out sample, stand in for the budget where that is an audience's."""
    own, offers, fold = held.model.ranking, held.model.offers, held.sample.rows.fold
    limits = limits or sample_limits(held, judge)
    singles = range(len(offers)) if len(offers) > 1 else ()

    def contenders(piece: Piece) -> dict[Hashable, Candidates]:
        sends = judge.candidates(piece, own)
        rivals: dict[Hashable, Candidates] = {
            name: judge.candidates(piece, by) for name, by in RANKED.items()
        }
        return {"plan": sends, "unlimited": sends, **rivals} | {a: only_offer(sends, a) for a in singles}

    sample = contenders(held.sample)
    chosen = FoldCutoffs.solve(sample["plan"], fold, limits)
    if limits.sends == limits.spend == math.inf:  # Rivals send to as many as the plan does.
        limits = replace(limits, sends=int(np.count_nonzero(chosen.decide(sample["plan"], fold))))
    cutoffs: dict[Hashable, FoldCutoffs] = {"plan": chosen}
    cutoffs["unlimited"] = FoldCutoffs.solve(sample["plan"], fold, Limits(per_user=limits.per_user))
    cutoffs |= {name: FoldCutoffs.solve(sample[name], fold, limits) for name in (*RANKED, *singles)}

    def scores(piece: Piece) -> dict[Hashable, Array]:
        ledger = judge.ledger(piece)
        decisions = {
            name: cutoffs[name].decide(sends, piece.rows.fold) for name, sends in contenders(piece).items()
        }
        decisions |= {("everyone", a): np.full(len(piece), a + 1) for a in range(len(offers))}
        return {
            (n, metric): ledger.of(offer, metric)
            for n, offer in decisions.items()
            for metric in Outcome.METRICS
        }

    def profit(piece: Piece) -> Array:
        return judge.ledger(piece).of(chosen.decide(judge.candidates(piece, own), piece.rows.fold), "profit")

    moments = held.moments(scores)

    def gain_over(name: Hashable, share: float = 1.0) -> Estimate:
        return moments.mean({("plan", "profit"): 1.0, (name, "profit"): -share})

    # Where there is a choice of offer, each baseline gets the one that did best, in hindsight.
    def hardest(gains: list[Estimate]) -> Estimate:
        return min(gains, key=lambda gain: gain.estimate)

    random_shares = _random_shares(sample["plan"], limits)
    baselines = {
        "everyone": hardest([gain_over(("everyone", a)) for a in range(len(offers))]),
        "random": hardest([gain_over(("everyone", a), share) for a, share in enumerate(random_shares)]),
        **{name: gain_over(name) for name in RANKED},
    }
    single = min(singles, key=lambda a: gain_over(a).estimate, default=None)
    if single is not None:
        baselines["best_single_offer"] = gain_over(single)
    return Evaluation(
        Outcome.read(moments, "plan"),
        baselines,
        None if single is None else offers[single],
        Outcome.read(moments, "unlimited"),
        dict(sorted((offer, Outcome.read(moments, ("everyone", a))) for a, offer in enumerate(offers))),
        {name: curve(held, judge, ranking) for name, ranking in {"plan": own, **RANKED}.items()},
        profit_lower_bound(held, judge, profit),
        moments.rows,
        len(held.campaign) - moments.rows,
    )


def _random_shares(sends: Candidates, limits: Limits) -> Array:
    """For each offer, the share of rows that a random plan can afford."""
    rows = np.count_nonzero(sends.best(0.0, limits.per_user)[1] > -np.inf)
    by_money = limits.spend / sends.spend.sum(axis=1).clip(min=1e-300)
    return np.minimum(min(rows, limits.sends) / sends.spend.shape[1], by_money)
