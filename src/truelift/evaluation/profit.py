"""What a plan really earns, beside the plans that it must beat."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

from truelift.campaigns.campaign import Campaign
from truelift.display import Block, Shown, figure, percent
from truelift.economics import Incentive
from truelift.evaluation.contest import RANKED, Contest, Mix
from truelift.evaluation.curves import CurvePoint, curve, learned_mean
from truelift.evaluation.evaluator import Evaluator
from truelift.evaluation.guarantee import profit_lower_bound
from truelift.evaluation.moments import ZERO, Estimate, Moments, Steps, Terms, plain
from truelift.feedback import counted
from truelift.models.model import Model
from truelift.policy.budget import Budget
from truelift.spelling.values import Reading
from truelift.tables.table import Source

Verdict: TypeAlias = Literal["send", "unproven", "do_not_send"]

BASELINES = {
    "everyone": "sending to everyone",
    "random": "sending at random",
    "purchase_probability": "sending to the likeliest buyers",
    "uplift": "sending by uplift alone",
    "best_single_offer": "the best single offer",
}
_VERDICTS = {
    "send": "Send: the plan pays.",
    "unproven": "The data cannot show that this pays.",
    "do_not_send": "Do not send.",
}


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

    @classmethod
    def read(
        cls, moments: Moments, name: Hashable, everyone: Hashable, steps: Mapping[str, Steps]
    ) -> Outcome:
        """The arguments are those of `learned_mean`."""
        figures = (learned_mean(moments, name, metric.name, everyone, steps) for metric in fields(cls)[1:])
        return cls(moments.mean((name, "sent")).estimate, *figures)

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
        rows: The rows that can compare the arms. With weights, this and `left_out` count people.
        left_out: The rows that had almost no chance of one of the arms. They count as gaining nothing.
        share_unsupported: The share of all rows that are both sent to and left out.
        unsupported_spend: What the model expects those sends to cost.
    """

    plan: Outcome
    baselines: dict[str, Estimate]
    best_single_offer: str | None
    unlimited: Outcome
    blanket: dict[str, Outcome]
    rows: int
    left_out: int
    share_unsupported: float
    unsupported_spend: float
    evaluator: Evaluator = field(compare=False)
    mix: Mix

    @property
    def verdict(self) -> Verdict:
        """`send` where the profit is proven, `do_not_send` where a loss is or nobody is chosen, and
        otherwise `unproven`. Sends that the log cannot judge are taken to earn nothing for their cost."""
        if not self.share_sent or self.profit.high < 0:
            return "do_not_send"
        return "send" if self.profit.low > self.unsupported_spend else "unproven"

    @property
    def targeting_pays(self) -> bool:
        """Whether the plan pays, and also beats as many sends at random."""
        return self.verdict == "send" and self.baselines["random"].low > 0

    @cached_property
    def curves(self) -> dict[str, list[CurvePoint]]:
        """Profit at every budget, for `plan` and for the ranked baselines."""
        rankings = {"plan": self.evaluator.log.model.ranking, **RANKED}
        return {name: curve(self.evaluator, ranking) for name, ranking in rankings.items()}

    @cached_property
    def profit_lower_bound(self) -> float | None:
        """Holds 95 times in 100 with no appeal to large samples."""
        bound = None if self.mix.explored else profit_lower_bound(self.evaluator)
        return None if bound is None else bound * self.mix.planned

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
            "verdict": self.verdict,
            "targeting_pays": self.targeting_pays,
            "baselines": {name: plain(gain) for name, gain in self.baselines.items()},
            "best_single_offer": self.best_single_offer,
            "profit_lower_bound": self.profit_lower_bound,
            "rows": self.rows,
            "rows_left_out": self.left_out,
            "share_unsupported": self.share_unsupported,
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
        if self.left_out:
            notes.append(
                f"Only {self.rows:,} of them had a chance of each arm, and the figures count sends to those "
                f"alone: {percent(self.share_sent - self.share_unsupported)} of all rows."
            )
        judged = counted(self.rows + self.left_out, "held-out row")
        aim, control = self.evaluator.log.campaign.roles.aim, self.evaluator.log.campaign.arms.control
        return [
            Block(f"{_VERDICTS[self.verdict]} The aim is to {aim}, and the control is {control!r}."),
            Block(
                f"Sending to {self.share_sent:.1%}, judged on {judged}",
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
    return evaluation_of(Evaluator.of(model, campaign, incentive, budget, seed, reading))


def evaluation_of(evaluator: Evaluator, mix: Mix | None = None) -> Evaluation:
    """With a `mix`, each of an audience's sends is valued as a send under the same cut-off in the log."""
    log, offers, steps = evaluator.log, evaluator.log.model.offers, evaluator.steps
    mix = mix or Mix(1.0, 0.0, all(cutoff.binds for cutoff in evaluator.cutoffs.cutoffs))
    contest = Contest.of(evaluator, mix)
    moments = log.moments(contest.columns)

    def estimate(name: Hashable, rare: Steps, gain: Terms) -> Estimate:
        return ZERO if moments.is_zero(name) else moments.skewed_mean(name, rare, gain)

    def gain_over(name: Hashable) -> Estimate:
        return estimate(("over", name), steps["profit"].either_way, ("over", name))

    def hardest(names: Iterable[Hashable]) -> Hashable:
        """Where there is a choice of offer, each baseline gets the one that did best, in hindsight."""
        return min(names, key=lambda name: moments.total(("over", name)))

    everyone, random = (hardest((kind, a) for a in range(len(offers))) for kind in ("everyone", "random"))
    plan = Outcome.read(moments, "plan", everyone, steps)
    # With no limit the model also chose how many, which is less of a choice as it nears everyone.
    chosen_freely = {("plan", "profit"): math.sqrt(min(1.0, 2 * evaluator.share_passed_over))}
    learned = ("over", random) if mix.limited else chosen_freely
    plan = replace(plan, profit=estimate(("plan", "profit"), steps["profit"], learned))
    baselines = {
        "everyone": estimate(("over", everyone), steps["profit"].reversed, ("over", random)),
        "random": gain_over(random),
        **{name: gain_over(name) for name in RANKED},
    }
    single: Any = hardest(range(len(offers))) if len(offers) > 1 else None
    if single is not None:
        baselines["best_single_offer"] = gain_over(single)
    blanket = {
        offer: Outcome.read(moments, ("everyone", a), ("everyone", a), steps)
        for a, offer in enumerate(offers)
    }
    people = round(log.campaign.people)
    left_out = round(people * moments.mean("left out").estimate)
    return Evaluation(
        plan,
        baselines,
        None if single is None else offers[single],
        Outcome.read(moments, "unlimited", everyone, steps),
        dict(sorted(blanket.items())),
        people - left_out,
        left_out,
        moments.mean(("left out", "sent")).estimate,
        moments.mean(("left out", "spend")).estimate,
        evaluator,
        mix,
    )
