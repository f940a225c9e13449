"""Everything that the report says, as plain figures and sentences."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from truelift.display import Block, figure, percent
from truelift.economics import Incentive
from truelift.evaluation.diagnostics import Diagnostics, diagnose_held_out
from truelift.evaluation.explanation import Rules, rules_held_out
from truelift.evaluation.heldout import HeldOut
from truelift.evaluation.moments import Estimate, plain
from truelift.evaluation.policies import Judge
from truelift.evaluation.population import Strata, strata_of
from truelift.evaluation.profit import Evaluation, Outcome, evaluate_held_out
from truelift.models.model import Model
from truelift.policy.budget import Budget, Limits
from truelift.policy.planning import Plan

Tone = str  # "good", "unclear" or "stop"


@dataclass(frozen=True)
class Summary:
    """A campaign's findings. Figures a row of the log become totals when multiplied by `scale`."""

    model: Model
    incentive: Incentive
    budget: Budget
    evaluation: Evaluation
    diagnostics: Diagnostics
    rules: Rules | None
    plan: Plan | None
    notices: list[str]

    @classmethod
    def of(
        cls,
        held: HeldOut,
        judge: Judge,
        notices: list[str],
        plan: Plan | None = None,
        limits: Limits | None = None,
    ) -> Summary:
        valuation, evaluation = judge.valuation, evaluate_held_out(held, judge, limits)
        log = replace(held, weights=None)
        diagnostics = diagnose_held_out(log, judge, strata_of(log), evaluation, limits)
        readable = held.model.layout.encoder.binned and not valuation.budget.per_user
        rules = rules_held_out(held, judge, limits=limits) if readable else None
        return cls(
            held.model, valuation.incentive, valuation.budget, evaluation, diagnostics, rules, plan, notices
        )

    @property
    def strata(self) -> Strata:
        return self.diagnostics.strata

    @property
    def rows(self) -> int:
        return self.plan.rows if self.plan else self.evaluation.rows

    @property
    def sent(self) -> int:
        """The sends that the plan chose, leaving out any drawn at random."""
        return (
            self.plan.sent - self.plan.explored
            if self.plan
            else round(self.evaluation.share_sent * self.rows)
        )

    @property
    def scale(self) -> float:
        """Each send to the audience is valued as a send under the same cut-off in the log."""
        return (
            self.sent / self.evaluation.share_sent if self.sent and self.evaluation.share_sent else self.rows
        )

    def total(self, metric: str) -> Estimate:
        return getattr(self.evaluation.plan, metric) * (self.scale if self.sent else 0)

    @property
    def tone(self) -> Tone:
        profit = self.total("profit")
        return "good" if profit.low > 0 else "stop" if profit.high < 0 or not self.sent else "unclear"

    @property
    def headline(self) -> str:
        who = f"{self.sent:,} of {self.rows:,} ({percent(self.sent / self.rows)})"
        profit = self.total("profit")
        if not self.sent:
            return "Send to nobody: within the budget, no one is expected to earn more than the offer costs."
        if self.tone == "good":
            return f"Send to {who}: that should earn {profit.text()} more than sending nothing."
        if self.tone == "stop":
            return f"Do not send: on held-out rows, sending to {who} loses {(profit * -1).text()}."
        return f"The data cannot show that this pays. Sending to {who} would earn {profit.text()}."

    @property
    def targeting(self) -> str:
        """Whether choosing people beats not choosing them."""
        baselines = self.evaluation.baselines
        if not self.sent:
            return f"Sending to everyone would earn {(baselines['everyone'] * -self.scale).text()}."
        gain = baselines["random"] * self.scale
        if gain.low > 0:
            return f"Targeting pays: it earns {gain.text()} more than using the same budget at random."
        if self.evaluation.share_sent > 0.995:
            return "The data cannot show that targeting pays: nearly everyone is worth sending to."
        return f"The data cannot show that targeting pays: its gain over choosing at random is {gain.text()}."

    @property
    def peak(self) -> str:
        best = self.evaluation.unlimited
        if not best.share_sent:
            return "No budget is expected to earn a profit."
        return (
            f"With no limit, profit should peak at {percent(best.share_sent)} of rows and a spend of "
            f"{figure(best.spend.estimate * self.scale)}, earning {(best.profit * self.scale).text()}."
        )

    @property
    def withheld(self) -> str | None:
        return next((own.withheld for own in self.strata.offers.values() if own.withheld), None)

    @property
    def spending(self) -> dict[str, Outcome]:
        """The plans whose spend on free riders can be told."""
        offers = self.strata.offers
        plans = {
            "Everyone" + f" gets {offer}" * (len(offers) > 1): outcome
            for offer, outcome in self.evaluation.blanket.items()
            if not offers[offer].withheld
        }
        if self.sent and not self.withheld:
            plans["This plan"] = self.evaluation.plan
        return {name: outcome for name, outcome in plans.items() if outcome.spend.estimate > 0}

    def waste(self) -> list[str]:
        lines = [self.withheld] if self.withheld else []
        for name, outcome in self.spending.items():
            spend = outcome.spend.estimate * self.scale
            if (waste := (outcome.waste * self.scale).clip(0, spend)).high:
                lines.append(
                    f"{name}: of {figure(spend)} spent, {waste.text()} goes to people who would have "
                    "bought anyway."
                )
        return lines or ["Nothing is paid to those who take the offer, so none of it is wasted."]

    def totals(self) -> Block:
        names = {"profit": "Extra profit", "spend": "Spend", "conversions": "Extra conversions"}
        rows = [(label, *self.total(metric).cells()) for metric, label in names.items()]
        return Block("What the plan earns, proven on held-out rows", ("", "total", "95% interval"), rows)

    def gains(self) -> Block:
        own = self.evaluation
        rows = [
            (own.baseline_name(name), *(gain * self.scale).cells()) for name, gain in own.baselines.items()
        ]
        return Block("How much more this plan earns than", ("", "difference", "95% interval"), rows)

    def to_dict(self) -> dict[str, Any]:
        totals = {metric: plain(self.total(metric)) for metric in ("profit", "spend", "conversions")}
        return {
            "recommendation": f"{self.headline} {self.targeting}",
            "method": self.model.method,
            "features": self.model.features,
            "totals": {"rows": self.rows, "sent": self.sent, **totals},
            "plan": self.plan.to_dict() if self.plan else None,
            "evaluation": self.evaluation.to_dict(),
            "strata": self.strata.to_dict(),
            "diagnostics": self.diagnostics.to_dict(),
            "rules": self.rules.to_dict() if self.rules else None,
            "notices": self.notices,
        }
