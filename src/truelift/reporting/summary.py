"""Everything that the report says, as plain figures and sentences."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from truelift.accounts import Accounts
from truelift.campaigns.campaign import Campaign
from truelift.diagnosis.diagnostics import Diagnostics, diagnostics_of
from truelift.diagnosis.population import Strata
from truelift.display import Block, figure, percent
from truelift.evaluation.contest import NEARLY_EVERYONE
from truelift.evaluation.curves import HEADLINE, Outcome
from truelift.evaluation.moments import ZERO, Estimate, plain, tabulated
from truelift.evaluation.profit import Evaluation, Verdict
from truelift.feedback import quoted
from truelift.means import guardrail
from truelift.models.model import Model
from truelift.policy.budget import Budget
from truelift.policy.planning import Plan
from truelift.segments.rules import Rules, rules_of

_WORTH_A_MENTION = 0.01  # Of the sends.


@dataclass(frozen=True)
class Summary:
    """A campaign's findings. Figures a row of the log become totals when multiplied by `scale`.

    `judged` is the plan that the evaluation is of, where there is a list to send.
    """

    evaluation: Evaluation
    notices: list[str]
    judged: Plan | None = None

    @property
    def verdict(self) -> Verdict:
        return self.evaluation.verdict

    @cached_property
    def plan(self) -> Plan | None:
        """The plan to act on. It sends nothing if that is the verdict."""
        return self.judged.withdrawn() if self.judged and self.verdict == "do_not_send" else self.judged

    @property
    def model(self) -> Model:
        return self.evaluation.evaluator.log.model

    @property
    def budget(self) -> Budget:
        return self.evaluation.evaluator.valuation.budget

    @property
    def campaign(self) -> Campaign:
        return self.evaluation.evaluator.log.campaign

    @cached_property
    def diagnostics(self) -> Diagnostics:
        return diagnostics_of(self.evaluation)

    @cached_property
    def rules(self) -> Rules | None:
        if not self.sent or self.budget.per_user or not self.model.layout.encoder.binned:
            return None
        model = self.judged.policy.model if self.judged else self.model
        return replace(rules_of(self.evaluation), as_of=model.layout.encoder.as_of)

    @property
    def strata(self) -> Strata:
        return self.diagnostics.strata

    @property
    def rows(self) -> int:
        return self.judged.rows if self.judged else self.evaluation.rows + self.evaluation.left_out

    @property
    def scale(self) -> float:
        return self.rows

    @property
    def considered(self) -> int:
        """The sends of the plan that was judged, with any drawn at random."""
        return self.judged.sent if self.judged else round(self.evaluation.share_sent * self.rows)

    @property
    def sent(self) -> int:
        """The sends that are recommended."""
        return 0 if self.verdict == "do_not_send" else self.considered

    def total(self, metric: str) -> Estimate:
        """What following the recommendation gains over sending nothing. A list's spend is its own bill."""
        if self.verdict == "do_not_send":
            return ZERO
        if metric == "spend" and self.plan:
            return Estimate(self.plan.spend, *self.plan.spend_range)
        return self.evaluation.plan.metrics[metric] * self.scale

    @property
    def guardrails(self) -> dict[str, Estimate]:
        """What following the recommendation adds to each."""
        return {
            name: self.total(guardrail(place)) for place, name in enumerate(self.campaign.roles.guardrails)
        }

    @property
    def broken_limits(self) -> list[str]:
        """Where held-out rows contradict the model, by which the plan keeps its limits."""
        return [
            f"Held-out rows put the extra {name!r} above its limit of {figure(most)}. Set a lower one."
            for name, most in self.budget.guardrail_limits.items()
            if self.guardrails[name].low > most
        ]

    @property
    def headline(self) -> str:
        aim, evaluation = self.campaign.roles.aim, self.evaluation
        if not evaluation.share_sent:
            return (
                f"Send to nobody: for no one is the offer expected to {aim} enough to pay, within the budget."
            )
        share = self.considered / max(self.rows, 1)
        who = f"{self.considered:,} of {self.rows:,} ({percent(share)}) to {aim}"
        profit, blind = evaluation.profit * self.scale, evaluation.share_unsupported / evaluation.share_sent
        if self.verdict == "do_not_send":
            return f"Do not send: on held-out rows, sending to {who} loses {(profit * -1).text()}."
        known = f"the {round(self.considered * (1 - blind)):,} of them that the log can judge"
        if self.verdict == "send":
            that = known if blind > _WORTH_A_MENTION else "that"
            return f"Send to {who}: {that} should earn {profit.text()} more than sending nothing."
        counting = f", counting only {known}" if blind > _WORTH_A_MENTION else ""
        return f"The data cannot show that this pays. Sending to {who} would earn {profit.text()}{counting}."

    @property
    def arms(self) -> str:
        """Which offers go out, and what they are measured against."""
        plan, campaign = self.plan, self.campaign
        control = f"The control is {campaign.arms.control!r} in column {campaign.roles.treatment!r}."
        if not (plan and plan.sent):
            offers = list(self.evaluation.blanket)
            if campaign.roles.dose:
                return f"The doses run from {offers[0]} to {offers[-1]}. {control}"
            return f"The offer{' is' if len(offers) == 1 else 's are'} {quoted(offers, 20)}. {control}"
        sends = ", ".join(f"{count:,} get offer {offer!r}" for offer, count in plan.sends.items() if count)
        if campaign.roles.dose and len(used := {dose: n for dose, n in plan.sends.items() if n}) > 4:
            least, *_, most = used
            sends = (
                f"doses run from {least} to {most}, and the commonest is {max(used, key=used.__getitem__)}"
            )
        if plan.explored:
            sends += f"; {plan.explored:,} of them are drawn at random, for the next experiment"
        return f"In that plan {sends}. {control}"

    @property
    def targeting(self) -> str:
        """Whether choosing people beats not choosing them."""
        evaluation = self.evaluation
        if self.verdict == "do_not_send":
            best = max(evaluation.blanket.values(), key=lambda outcome: outcome.profit.estimate)
            everyone = f"Sending to everyone would earn {(best.profit * self.scale).text()}."
            if self.judged and self.judged.explored:
                return f"{everyone} Explore less or, to pay for the experiment, make its list with `plan`."
            return everyone
        gain = evaluation.baselines["random"] * self.scale
        rival = "as many sends at random" if self.budget.spend is None else "the same spend at random"
        if evaluation.targeting_pays:
            return f"Targeting pays: it earns {gain.text()} more than {rival}."
        if gain.low > 0:
            return f"It beats {rival}, by {gain.text()}, but is not shown to beat sending nothing."
        if evaluation.share_sent > NEARLY_EVERYONE:
            return "The data cannot show that targeting pays: nearly everyone is chosen."
        return f"The data cannot show that targeting pays: its gain over {rival} is {gain.text()}."

    @property
    def peak(self) -> str:
        best = self.evaluation.unlimited
        if not best.share_sent or best.profit.high < 0:
            return "No budget is expected to earn a profit."
        if best.profit.low <= 0:
            return f"With no limit, the data cannot show a profit: {(best.profit * self.scale).text()}."
        return (
            f"With no limit, profit should peak at {percent(best.share_sent)} of rows, earning "
            f"{(best.profit * self.scale).text()}."
        )

    @property
    def withheld(self) -> str | None:
        return next((offer.withheld for offer in self.strata.offers.values() if offer.withheld), None)

    @property
    def spending(self) -> dict[str, Outcome]:
        """The plans whose spend on free riders can be told."""
        offers, blanket = self.strata.offers, self.evaluation.blanket
        if self.campaign.roles.dose:
            best = max(blanket, key=lambda dose: blanket[dose].profit.estimate)
            blanket = {} if self.withheld else {best: blanket[best]}
        plans = {
            f"Everyone gets {offer}" if len(offers) > 1 else "Everyone": outcome
            for offer, outcome in blanket.items()
            if not (offer in offers and offers[offer].withheld)
        }
        if self.sent and not self.withheld:
            plans["This plan"] = self.evaluation.plan
        return {name: outcome for name, outcome in plans.items() if outcome.spend.estimate > 0}

    def waste(self) -> list[str]:
        lines = [self.withheld] if self.withheld else []
        anyway = (
            "subsidises what would have been"
            if self.campaign.roles.numeric
            else "goes to people who would have"
        )
        for name, outcome in self.spending.items():
            spend = outcome.spend.estimate * self.scale
            if (waste := (outcome.waste * self.scale).clip(0, spend)).high:
                lines.append(f"{name}: of {figure(spend)} spent, {waste.text()} {anyway} bought anyway.")
        return lines or ["Nothing is paid to those who take the offer, so none of it is wasted."]

    def totals(self) -> Block:
        names = {"profit": "Extra profit", "spend": "Spend", "conversions": self.campaign.roles.gained}
        totals = {label: self.total(metric) for metric, label in names.items()}
        totals |= {f"Extra {name}": harm for name, harm in self.guardrails.items()}
        blind = self.evaluation.share_unsupported > _WORTH_A_MENTION * self.evaluation.share_sent
        note = "Profit, conversions and comparisons count only the sends that the log can judge."
        title = "What the plan earns, judged on held-out rows"
        return tabulated(title, totals, 1, "total", [*[note] * blind, *self.broken_limits])

    def gains(self) -> Block:
        return self.evaluation.gains(self.scale, "difference")

    def assumptions(self) -> list[str]:
        """What the figures rest on, that no data can check."""
        roles, stated = self.campaign.roles, self.evaluation.evaluator.log.assignment.kind == "stated"
        unit = self.model.layout.roles.unit or roles.unit
        unconfounded = "Nothing outside those columns affected both who was sent the offer and who bought."
        separate = f"Rows with different {unit!r} were" if unit else "Each row was"
        unsampled = "No row was dropped for its outcome."
        return [
            "Every feature, and every column adjusted for, was known before the send.",
            "The stated chances of being sent the offer are the true ones." if stated else unconfounded,
            f"{separate} assigned separately.",
            f"{roles.weight!r} accounts for all sampling." if roles.weight else unsampled,
            *payout_assumptions(self.evaluation.evaluator.valuation.accounts, self.campaign),
            "Purchases within the log's window were not merely brought forward from after it.",
            "One person's offer does not affect another, and people respond next time as in the log.",
        ]

    def to_dict(self) -> dict[str, Any]:
        totals = {metric: plain(self.total(metric)) for metric in HEADLINE}
        return {
            "verdict": self.verdict,
            "recommendation": f"{self.headline} {self.arms} {self.targeting}",
            "method": self.model.method,
            "features": self.model.features,
            "totals": {"rows": self.rows, "sent": self.sent, **totals, "guardrails": plain(self.guardrails)},
            "plan": plain(self.plan),
            "evaluation": self.evaluation.to_dict(),
            "strata": self.strata.to_dict(),
            "diagnostics": self.diagnostics.to_dict(),
            "rules": plain(self.rules),
            "assumptions": self.assumptions(),
            "notices": self.notices,
        }


def payout_assumptions(accounts: Accounts, campaign: Campaign) -> list[str]:
    """How the log's amounts and the offer's cost were read."""
    roles, coupon, cost, found = campaign.roles, accounts.coupon, accounts.costs[-1], []
    money = roles.revenue or (
        roles.outcome if roles.outcome_kind == "amount" or accounts.uses_amounts else None
    )
    if money and accounts.incentive.needs_purchase:
        found.append(
            f"{money!r} is logged {coupon.logged} the discount."
            if roles.numeric
            else f"Revenue is logged {coupon.logged} the discount."
        )
    if roles.numeric and cost.number and accounts.incentive.needs_purchase:
        if accounts.by_order:
            found.append(
                "A row's orders are of equal size." if roles.counts_orders else "Each row is one order."
            )
        each = (coupon.uses or ("each" if cost.is_share else "once")) == "each"
        found.append(
            "The offer applies to all that its user buys."
            if each
            else "The offer is paid once to each user who buys."
        )
    if campaign.controls_engage and not (accounts.names_control or roles.dose):
        found.append("Controls who engage are paid as those sent the offer are.")
    if campaign.arms.doses:
        if accounts.incentive.cost is None and accounts.incentive.dose_cost is None:
            found.append(
                f"A dose is {'a share of the order' if cost.is_share else 'an amount of money'}, and is what "
                "the offer costs."
            )
        if accounts.menu.mix is not None:
            found.append(f"The response has no sharp jump between the doses {quoted(campaign.arms.offers)}.")
    return found
