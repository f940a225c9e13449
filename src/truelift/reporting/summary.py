"""Everything that the report says, as plain figures and sentences."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from truelift.campaigns.campaign import Campaign
from truelift.diagnosis.diagnostics import Diagnostics, diagnostics_of
from truelift.diagnosis.population import Strata
from truelift.display import Block, Form, figure, in_currency, percent
from truelift.evaluation.contest import NEARLY_EVERYONE
from truelift.evaluation.curves import HEADLINE, Outcome
from truelift.evaluation.moments import ZERO, Estimate, plain
from truelift.evaluation.profit import Evaluation, Verdict
from truelift.feedback import quoted
from truelift.means import guardrail
from truelift.models.model import Model
from truelift.policy import binding
from truelift.policy.budget import Budget
from truelift.policy.experiment import Experiment
from truelift.policy.planning import Plan
from truelift.reporting.inputs import assumptions
from truelift.segments.rules import Rules, rules_of

SEND_LIST = "send-list.csv"
_UNNAMED = re.compile(r"1|true|yes|t|y|b|treat(ed|ment)?|test|sent|exposed")  # Such a label says nothing.
_DOSE_GROUPS = 6
_CLOSE = 0.6  # The share of a plan's profit that rules must earn, to be shown as describing it.
_WORTH_A_MENTION = 0.01  # Of the sends.


def _called(offer: str) -> str:
    """An offer in a sentence. A bare number or letter needs saying what it is."""
    return "offer " * (sum(map(str.isalpha, offer)) < 2) + quoted([offer])


@dataclass(frozen=True)
class Summary:
    """A campaign's findings. Figures a row of the log become totals when multiplied by `scale`.

    The terminal, the JSON and the page all take their figures and their sentences from here.

    Attributes:
        judged: The plan that the evaluation is of, where there is a list to send.
        recommended: Where this is of another budget, the summary of the one that was asked for.
    """

    evaluation: Evaluation
    notices: list[str]
    judged: Plan | None = None
    currency: str = ""
    recommended: Summary | None = None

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
        return self.recommended.diagnostics if self.recommended else diagnostics_of(self.evaluation)

    @cached_property
    def rules(self) -> Rules | None:
        if (
            not self.sent
            or self.budget.per_user
            or self.budget.constraints
            or not self.model.layout.encoder.binned
        ):
            return None
        model = self.judged.policy.model if self.judged else self.model
        return replace(rules_of(self.evaluation, plan=self.judged), as_of=model.layout.encoder.as_of)

    @property
    def close_rules(self) -> Rules | None:
        """The rules, if they can stand for the plan. A best segment over the budget prevents that."""
        rules = self.rules
        if not rules or not rules.segments:
            return None
        return rules if rules.profit.estimate >= _CLOSE * rules.model_profit.estimate else None

    @property
    def experiment(self) -> Experiment | None:
        return self.judged.policy.rule.experiment if self.judged else None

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
    def money(self) -> Form:
        return in_currency(self.currency)

    @property
    def people(self) -> str:
        """What a row is."""
        return "pairs" if self.campaign.roles.item else "people"

    @property
    def _considered_sends(self) -> dict[str, int]:
        """By offer, leaving out those that nobody gets."""
        if self.judged:
            return {offer: count for offer, count in self.judged.sends.items() if count}
        evaluator = self.evaluation.evaluator
        counts = np.diff((self.considered * evaluator.offer_shares.cumsum()).round(), prepend=0).astype(int)
        return {
            offer: count
            for offer, count in evaluator.valuation.menu.in_order(counts.tolist()).items()
            if count
        }

    @property
    def sends(self) -> dict[str, int]:
        return self._considered_sends if self.sent else {}

    def depth(self, dose: str) -> str:
        """A dose with its unit, where its label has none and the unit is known."""
        accounts = self.evaluation.evaluator.valuation.accounts
        if not re.fullmatch(r"[\d.]+", dose) or not accounts.dose_is_cost:
            return dose
        cost = accounts.costs[1 + accounts.menu.offers.index(dose)]
        return (
            f"{100 * cost.number:.6g}%"
            if cost.is_share
            else in_currency(self.currency, "{:g}".format)(cost.number)
        )

    def _named(self, offer: str) -> str:
        return f"a depth of {self.depth(offer)}" if self.campaign.roles.dose else quoted([offer])

    @property
    def send_groups(self) -> dict[str, int]:
        """`sends`, with many doses gathered into a few ranges."""
        if not self.campaign.roles.dose:
            return self.sends
        doses = list(self.sends)
        groups = [part.tolist() for part in np.array_split(doses, _DOSE_GROUPS) if len(part)]
        return {
            "Depth " + " to ".join(map(self.depth, dict.fromkeys([g[0], g[-1]]))): sum(
                self.sends[dose] for dose in g
            )
            for g in groups
        }

    @property
    def return_on_spend(self) -> Estimate | None:
        """The profit for each unit of money that is expected to be spent."""
        spend = self.total("spend").estimate
        return self.total("profit") * (1 / spend) if spend > 0 else None

    @property
    def _sending(self) -> str:
        """Such as `'coupon' to 300 of 1,000 people`."""
        sends, to = self._considered_sends, f"to {self.considered:,} of {self.rows:,} {self.people}"
        if self.campaign.roles.dose and sends:
            least, most = self.depth(next(iter(sends))), self.depth(next(reversed(sends)))
            return f"the offer {to}, at " + (
                f"a depth of {most}" if least == most else f"depths of {least} to {most}"
            )
        if len(sends) == 2:
            (first, many), (second, few) = sorted(sends.items(), key=lambda pair: -pair[1])
            rest = f", out of {self.rows:,}" * (self.considered < self.rows)
            return f"{_called(first)} to {many:,} {self.people} and {_called(second)} to {few:,}{rest}"
        if len(sends) > 2:
            return f"one of {len(sends)} offers {to}"
        unnamed = len(self.model.offers) == 1 and _UNNAMED.fullmatch(self.model.offers[0].lower())
        return f"{'the offer' if unnamed or not sends else _called(*sends)} {to}"

    @property
    def title(self) -> str:
        """What to do."""
        if not self.evaluation.share_sent:
            return "Send to nobody"
        titles = {"do_not_send": "Do not send", "unproven": "The data cannot show that this pays"}
        return titles.get(self.verdict, f"Send {self._sending}")

    @property
    def earnings(self) -> str:
        """What comes of it, and how sure that is."""
        evaluation = self.evaluation
        if not evaluation.share_sent:
            return "For no one is the offer expected to earn more than it costs, within the limits given."
        profit, blind = evaluation.profit * self.scale, evaluation.share_unsupported / evaluation.share_sent
        if self.verdict == "do_not_send":
            return f"On held-out rows, sending {self._sending} loses {(profit * -1).text(self.money)}."
        known = f"the {round(self.considered * (1 - blind)):,} of them that the log can judge"
        if self.verdict == "send":
            that = f"Sending to {known}" if blind > _WORTH_A_MENTION else "That"
            nothing = (
                f"giving everyone {self.campaign.arms.control!r}"
                if self._paid_baseline
                else "sending nothing"
            )
            return f"{that} should earn {profit.text(self.money)} more than {nothing}."
        counting = f", counting only {known}" if blind > _WORTH_A_MENTION else ""
        unjudged = self.money(evaluation.unsupported_spend * self.scale)
        rest = f" That may not cover the {unjudged} spent on the others."
        return (
            f"Sending {self._sending} would earn "
            f"{profit.text(self.money)}{counting}.{rest * (profit.low > 0)}"
        )

    @property
    def _paid_baseline(self) -> bool:
        return self.evaluation.evaluator.valuation.accounts.paid_baseline

    @property
    def headline(self) -> str:
        return f"{self.title}. {self.earnings}"

    @property
    def arms(self) -> str:
        """What the offers are for, and what they are measured against."""
        roles, plan, offers = self.campaign.roles, self.plan, list(self.evaluation.blanket)
        tested = f"The offer{' is' if len(offers) == 1 else 's are'} {quoted(offers, 20)}."
        if roles.dose:
            accounts = self.evaluation.evaluator.valuation.accounts
            in_money = accounts.dose_is_cost and not accounts.menu.dose_is_share
            tested = f"The doses run from {offers[0]} to {offers[-1]}{', in money' * in_money}."
        elif len(self.sends) > 2:
            tested = (
                "In that plan "
                + ", ".join(f"{count:,} get offer {offer!r}" for offer, count in self.sends.items())
                + "."
            )
        control = f"The control is {self.campaign.arms.control!r} in column {roles.treatment!r}."
        drawn = (
            f" Of the sends, {plan.explored:,} are drawn at random, for the next experiment."
            if plan and plan.explored
            else ""
        )
        if self.experiment and self.experiment.holdout:
            drawn += f" A random {percent(self.experiment.holdout)} get nothing, as a holdout."
        return f"The aim is to {roles.aim}. {tested} {control}{drawn}"

    @property
    def targeting(self) -> str:
        """Whether choosing people beats not choosing them."""
        evaluation = self.evaluation
        if self.verdict == "do_not_send":
            best = max(evaluation.blanket.values(), key=lambda outcome: outcome.profit.estimate)
            everyone = f"Sending to everyone would earn {(best.profit * self.scale).text(self.money)}."
            if self.judged and self.judged.explored:
                return f"{everyone} Explore less or, to pay for the experiment, make its list with `plan`."
            return everyone
        gain = evaluation.baselines["random"] * self.scale
        rival = "as many sends at random" if self.budget.spend is None else "the same spend at random"
        if evaluation.targeting_pays:
            return f"Targeting pays: it earns {gain.text(self.money)} more than {rival}."
        if gain.low > 0:
            return f"It beats {rival}, by {gain.text(self.money)}, but is not shown to beat sending nothing."
        if evaluation.share_sent > NEARLY_EVERYONE:
            return "The data cannot show that targeting pays: nearly everyone is chosen."
        return f"The data cannot show that targeting pays: its gain over {rival} is {gain.text(self.money)}."

    @property
    def mix(self) -> str:
        """Whether a mix of offers beats the best one alone. Empty if the plan uses one."""
        gain, best = self.evaluation.baselines.get("best_single_offer"), self.evaluation.best_single_offer
        if gain is None or len(self.sends) < 2:
            return ""
        alone = f"using only {self._named(str(best))}"
        text = (gain * self.scale).text(self.money)
        if gain.low > 0:
            return f"The mix pays: it earns {text} more than {alone}."
        return f"The mix is unproven: its gain over {alone} is {text}."

    @property
    def withheld(self) -> str | None:
        return next((offer.withheld for offer in self.strata.offers.values() if offer.withheld), None)

    @property
    def pays_users(self) -> bool:
        """Whether anything is paid to those who take the offer. Otherwise nobody can ride free."""
        costs = self.evaluation.evaluator.valuation.accounts.costs[1:]
        return any(cost.number for cost in costs) and not (self._paid_baseline and self.withheld)

    @property
    def has_strata(self) -> bool:
        """Whether the five strata are words that fit: a few coupons, which people choose to use on a
        purchase."""
        roles = self.campaign.roles
        other_kind = roles.numeric or roles.dose or roles.goal == "min" or self._paid_baseline
        return bool(roles.engagement) and self.pays_users and not (other_kind or self.withheld)

    def wasted(self, outcome: Outcome) -> Estimate | None:
        """A plan's total spend on free riders, where that can be told."""
        if self.withheld or not self.pays_users or outcome.spend.estimate <= 0:
            return None
        waste, spend = outcome.waste * self.scale, outcome.spend.estimate * self.scale
        # Luck may put the estimate beyond what is possible. The interval then keeps its width from the edge.
        moved = min(max(waste.estimate, 0), spend) - waste.estimate
        return Estimate(waste.estimate + moved, waste.low + moved, waste.high + moved).clip(0, spend)

    @property
    def waste(self) -> Estimate | None:
        return self.wasted(self.evaluation.plan) if self.sent else None

    @property
    def spending(self) -> dict[str, Outcome]:
        """This plan, and sending each offer, or the best dose, to everyone: those whose waste can be told."""
        blanket = self.evaluation.blanket
        offers = (
            [max(blanket, key=lambda dose: blanket[dose].profit.estimate)]
            if self.campaign.roles.dose
            else blanket
        )
        plans = {"This plan": self.evaluation.plan} if self.sent else {}
        plans |= {
            f"Everyone gets {self._named(offer) if self.campaign.roles.dose else repr(offer)}"
            if len(blanket) > 1
            else "Everyone": blanket[offer]
            for offer in offers
        }
        return {name: outcome for name, outcome in plans.items() if self.wasted(outcome)}

    def waste_line(self, outcome: Outcome) -> str:
        roles, waste = self.campaign.roles, self.wasted(outcome) or ZERO
        anyway = (
            "subsidises what would have been bought"
            if roles.numeric
            else "goes to people who would have bought"
        )
        anyway = f"goes to people who would have avoided {roles.outcome!r}" if roles.goal == "min" else anyway
        return (
            f"of {self.money(outcome.spend.estimate * self.scale)} spent, {waste.text(self.money)} {anyway} "
            "anyway."
        )

    def waste_block(self) -> Block:
        lines = [f"{name}: {self.waste_line(outcome)}" for name, outcome in self.spending.items()]
        return Block("Free riders", notes=[self.withheld] if self.withheld else lines)

    def figures(self) -> dict[str, tuple[str, Estimate, Form]]:
        """The plan's totals, by their keys in the JSON: each with its label, and how it is written."""
        found = {
            "profit": ("Extra profit", self.total("profit"), self.money),
            "spend": (
                "Extra spend" if self.campaign.controls_engage or self._paid_baseline else "Spend",
                self.total("spend"),
                self.money,
            ),
        }
        if roi := self.return_on_spend:
            found["return_on_spend"] = (
                f"Profit for each {in_currency(self.currency, str)(1)} spent",
                roi,
                self.money,
            )
        roles, accounts = self.campaign.roles, self.evaluation.evaluator.valuation.accounts
        is_money = roles.numeric and accounts.margin.is_share and not roles.revenue
        found["conversions"] = roles.gained, self.total("conversions"), self.money if is_money else figure
        return found | {
            f"guardrails.{name}": (f"Extra {name}", harm, figure) for name, harm in self.guardrails.items()
        }

    @property
    def cautions(self) -> list[str]:
        blind = self.evaluation.share_unsupported > _WORTH_A_MENTION * self.evaluation.share_sent
        note = "Profit, conversions and comparisons count only the sends that the log can judge."
        tested = self.campaign.arms.offers
        untested = [
            dose for dose in self.sends if dose not in tested
        ] * self.evaluation.evaluator.valuation.menu.untested
        between = (
            f"No row in the log got {quoted(untested)}, so profit's range spans the doses on either side."
        )
        fades = "Part of the effect is only brought forward, and these figures count what lasts."
        return [
            *[note] * blind,
            *[fades] * self.model.fades,
            *[between] * bool(untested),
            *self.broken_limits,
        ]

    def totals(self) -> Block:
        rows = [
            (label, form(total.estimate), total.cells(form)[1] if total.low < total.high else "certain")
            for label, total, form in self.figures().values()
        ]
        return Block(
            f"What the plan earns, judged on {self.evaluation.evaluator.log.proof or 'held-out rows'}",
            ("", "total", "95% interval"),
            rows,
            self.cautions,
        )

    @property
    def limit_costs(self) -> Block | None:
        return (
            binding.tabulated(self.plan.limit_costs, self.money)
            if self.plan and self.plan.limit_costs
            else None
        )

    def gains(self) -> Block:
        return self.evaluation.gains(self.scale, "difference", self.money)

    def to_dict(self) -> dict[str, Any]:
        totals = {metric: plain(self.total(metric)) for metric in HEADLINE}
        return {
            "verdict": self.verdict,
            "recommendation": f"{self.headline} {self.arms} {self.targeting} {self.mix}".strip(),
            "currency": self.currency,
            "method": self.model.method,
            "features": self.model.features,
            "totals": {
                "rows": self.rows,
                "sent": self.sent,
                **totals,
                "guardrails": plain(self.guardrails),
                "sends": self.sends,
                "return_on_spend": plain(self.return_on_spend),
                "free_rider_spend": plain(self.waste),
            },
            "plan": plain(self.plan),
            "evaluation": self.evaluation.to_dict(),
            "strata": self.strata.to_dict(),
            "diagnostics": self.diagnostics.to_dict(),
            "rules": plain(self.rules),
            "assumptions": assumptions(self.evaluation.evaluator),
            "notices": self.notices,
        }
