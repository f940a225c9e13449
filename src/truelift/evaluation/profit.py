"""What a plan really earns, beside the plans that it must beat."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from truelift.arrays import Array
from truelift.campaigns.campaign import Campaign
from truelift.campaigns.roles import Roles
from truelift.display import Block, Form, Shown, figure, percent
from truelift.economics import Incentive
from truelift.evaluation.contest import GAIN, LEFT_OUT, PLAN, RANKED, UNLIMITED, Contender, Contest, Mix
from truelift.evaluation.curves import Outcome, curves
from truelift.evaluation.evaluator import AFTERWARD, AT_NEIGHBOURS, Evaluator, Valued
from truelift.evaluation.guarantee import profit_lower_bound
from truelift.evaluation.moments import PER_THOUSAND, Estimate, Moments, Score, plain, tabulated
from truelift.evaluation.scored import Batch, ScoredLog
from truelift.feedback import counted
from truelift.means import guardrail
from truelift.models.drift import Range
from truelift.models.model import Model
from truelift.models.study import Study
from truelift.policy.budget import Budget
from truelift.policy.valuation import Valuation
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


@dataclass(frozen=True, repr=False)
class Evaluation(Shown):
    """Held-out, doubly robust figures. Each is the gain over sending nothing, a row of the log.

    Attributes:
        plan: The plan at the chosen budget.
        baselines: For each other plan, this plan's profit minus that one's.
        best_single_offer: Of several offers, the one that does best alone.
        unlimited: The plan with no shared budget, where profit should peak.
        blanket: Sending each offer, or each dose, to everyone.
        rows: The rows that can compare the arms. With weights, this and `left_out` count people.
        left_out: The rows that had almost no chance of one of the arms. They count as gaining nothing.
        share_unsupported: The share of all rows that are both sent to and left out.
        unsupported_spend: What the model expects those sends to cost.

    Examples:
        >>> evaluation = tl.evaluate(model, campaign, coupon)
        >>> list(evaluation.baselines), len(evaluation.curves["plan"])
        (['everyone', 'random', 'purchase_probability', 'uplift'], 20)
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
    def curves(self) -> dict[str, list[Outcome]]:
        """Profit at every budget, for `plan` and for the ranked baselines."""
        return curves(self.evaluator, {"plan": self.evaluator.log.model.ranking, **RANKED})

    @cached_property
    def uplift_curve(self) -> list[Outcome]:
        """One of the `curves`, without the work of the others."""
        return self.curves["uplift"] if "curves" in vars(self) else curves(self.evaluator, {"": "uplift"})[""]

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
        """The extra outcome, in its own units."""
        return self.plan.conversions

    @property
    def guardrails(self) -> dict[str, Estimate]:
        """What the plan adds to each guardrail."""
        return {name: self.plan.metrics[guardrail(place)] for place, name in enumerate(self.roles.guardrails)}

    @property
    def roles(self) -> Roles:
        return self.evaluator.log.campaign.roles

    @property
    def share_sent(self) -> float:
        return self.plan.share_sent

    def to_dict(self) -> dict[str, Any]:
        return self.plan.to_dict() | {
            "verdict": self.verdict,
            "targeting_pays": self.targeting_pays,
            "baselines": plain(self.baselines),
            "best_single_offer": self.best_single_offer,
            "profit_lower_bound": self.profit_lower_bound,
            "rows": self.rows,
            "rows_left_out": self.left_out,
            "share_unsupported": self.share_unsupported,
            "peak": self.unlimited.to_dict(),
            "curve": plain(self.curves["plan"]),
            "guardrails": plain(self.guardrails),
            "everyone": plain(self.blanket),
        }

    def blocks(self) -> list[Block]:
        figures = {"Profit": self.profit, "Spend": self.spend, self.roles.gained: self.conversions}
        figures |= {f"Extra {name}": harm for name, harm in self.guardrails.items()}
        notes = []
        if self.profit_lower_bound is not None and self.share_sent:
            bound = figure(1000 * self.profit_lower_bound)
            notes.append(f"Finite-sample lower bound on profit, per 1,000 rows: {bound}.")
        if self.left_out:
            notes.append(
                f"Only {self.rows:,} of them had a chance of each arm, and the figures count sends to those "
                f"alone: {percent(self.share_sent - self.share_unsupported)} of all rows."
            )
        if self.verdict == "unproven" and self.profit.low > 0:
            notes.append(
                f"That may not cover the {figure(1000 * self.unsupported_spend)} spent on sends that cannot "
                "be judged."
            )
        judged = self.evaluator.log.proof or counted(self.rows + self.left_out, "held-out row")
        aim, control = self.roles.aim, self.evaluator.log.campaign.arms.control
        title = f"Sending to {self.share_sent:.1%}, judged on {judged}"
        return [
            Block(f"{_VERDICTS[self.verdict]} The aim is to {aim}, and the control is {control!r}."),
            tabulated(title, figures, notes=notes),
            self.gains(),
        ]

    def gains(self, scale: float = 1000, unit: str = PER_THOUSAND, form: Form = figure) -> Block:
        named = {self.baseline_name(name): gain for name, gain in self.baselines.items()}
        return tabulated("How much more this plan earns than", named, scale, unit, form=form)

    def baseline_name(self, name: str) -> str:
        label = BASELINES[name].replace("offer", "dose" if self.roles.dose else "offer")
        if name == "purchase_probability" and self.roles.numeric:
            label = f"sending to the highest {self.roles.outcome}"
        elif name == "purchase_probability" and self.roles.goal == "min":
            label = f"sending to those least at risk of {self.roles.outcome!r}"
        if name in RANKED and self.evaluator.valuation.budget.spend is not None:
            label = f"{label.removesuffix(' alone')} per unit of spend"
        if self.baselines[name].low == self.baselines[name].high == 0 and self.share_sent:
            return f"{label} (the same rows)"
        return label + (f" ({self.best_single_offer})" if name == "best_single_offer" else "")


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

    Returns:
        The plan's profit, spend and conversions, and its gain over each baseline.

    Examples:
        >>> round(tl.evaluate(model, campaign, coupon, tl.Budget(share=0.05)).share_sent, 2)
        0.05
    """
    valuation = Valuation.of(model, incentive, budget, seed)
    log = ScoredLog.of(
        model, Study.for_model(model, campaign, reading, incentive, valuation.budget.columns), valuation
    )
    if by := valuation.budget.spend_by:
        valuation.constraints.check_groups(log.sample.frame[by].unique())
    return evaluation_of(Evaluator.of(log, valuation))


def evaluation_of(evaluator: Evaluator, mix: Mix | None = None) -> Evaluation:
    """With a `mix`, each of an audience's sends is valued as a send under the same cut-off in the log."""
    valuation, steps, contest = (
        evaluator.valuation,
        evaluator.steps,
        Contest.of(evaluator, mix or _own_mix(evaluator)),
    )
    moments = evaluator.log.moments(lambda batch: contest.columns(Valued(batch, valuation)))
    offers = valuation.offers
    single = contest.hardest(moments, "best_single_offer").offer if len(offers) > 1 else None
    blanket = [Outcome.read(moments, Contender("everyone", a), steps) for a in range(len(offers))]
    people = round(evaluator.log.people)
    left_out = round(people * moments.mean(LEFT_OUT).estimate)
    return Evaluation(
        **_of_the_plan(evaluator, contest, moments),
        best_single_offer=None if single is None else offers[single],
        unlimited=Outcome.read(moments, UNLIMITED, steps, contest.hardest(moments, "everyone")),
        blanket=valuation.menu.in_order(blanket),
        rows=people - left_out,
        left_out=left_out,
    )


def at_other_budgets(
    evaluation: Evaluation, others: Sequence[tuple[Evaluator, Mix | None]]
) -> list[Evaluation]:
    """What `evaluation_of` gives for each, in one pass. Their only baselines are `everyone` and `random`."""
    valuation, blanket = evaluation.evaluator.valuation, evaluation.blanket
    best = valuation.offers.index(max(blanket, key=lambda offer: blanket[offer].profit.estimate))
    contests = [Contest.against_chance(other, mix or _own_mix(other), best) for other, mix in others]

    def summarise(batch: Batch) -> dict[int, Moments]:
        valued, found = Valued(batch, valuation), {}
        for place, contest in enumerate(contests):
            valued = valued.under(contest.valuation)
            found[place] = batch.moments(contest.columns(valued))
        return found

    moments = evaluation.evaluator.log.gather(summarise) if others else {}
    return [
        replace(evaluation, **_of_the_plan(others[k][0], contests[k], moments[k])) for k in range(len(others))
    ]


def _own_mix(evaluator: Evaluator) -> Mix:
    return Mix(
        1.0, 0.0, evaluator.valuation.binds or all(cutoff.binds for cutoff in evaluator.cutoffs.cutoffs)
    )


def _of_the_plan(evaluator: Evaluator, contest: Contest, moments: Moments) -> dict[str, Any]:
    """The fields of an `Evaluation` that depend on the budget."""
    steps, (everyone, random) = (
        evaluator.steps,
        (contest.hardest(moments, name) for name in ("everyone", "random")),
    )
    # With no limit the model also chose how many, which is less of a choice as it nears everyone.
    chosen_freely = {Score("profit", PLAN): math.sqrt(min(1.0, 2 * evaluator.share_passed_over))}
    learned = Score(GAIN, random) if contest.mix.limited else chosen_freely
    # An untested dose may do as little as the one below it, or as much as the one above.
    metrics = "profit", *AT_NEIGHBOURS * evaluator.valuation.menu.untested
    profits = [moments.gain(Score(metric, PLAN), steps["profit"], learned) for metric in metrics]
    profit = Estimate(profits[0].estimate, min(p.low for p in profits), max(p.high for p in profits))
    profit = _looking_ahead(profit, evaluator, contest.mix, moments)
    return {
        "plan": Outcome.read(moments, PLAN, steps, everyone).with_metrics(profit=profit),
        "baselines": contest.baselines(moments, steps["profit"]),
        "share_unsupported": moments.mean(Score("sent", LEFT_OUT)).estimate,
        "unsupported_spend": moments.mean(Score("spend", LEFT_OUT)).estimate,
        "evaluator": evaluator,
        "mix": contest.mix,
    }


def _looking_ahead(profit: Estimate, evaluator: Evaluator, mix: Mix, moments: Moments) -> Estimate:
    """With what the held-out rows cannot show: the time after their window, and the next period."""
    log, sample = evaluator.log, evaluator.sample
    lasting = log.model.folds[0].lasting
    if not (lasting or log.outlook):
        return profit

    def expected(by_offer: Array) -> float:
        return float(np.average(mix.of(evaluator.offer, by_offer), weights=log.sample.people))

    found, gross = Range(*vars(profit).values()), expected(sample.expected.gross)
    if lasting and not log.assignment.periods.followed.any():
        accounts, means = evaluator.valuation.accounts, sample.prospects.means
        lost = (
            expected(accounts.later(means, accounts.earned_on(means), sample.prospects.amounts))
            if log.model.fades
            else 0
        )
        found = lasting.allowed_for(found, gross - lost, 1 - evaluator.share_passed_over)
    elif Score(AFTERWARD, PLAN) in moments.names:  # A loss that is not proven still lowers the low end.
        found = found._replace(low=found.low + min(0.0, moments.mean(Score(AFTERWARD, PLAN)).estimate))
    return Estimate(*(log.outlook.allowed_for(found, gross) if log.outlook else found))
