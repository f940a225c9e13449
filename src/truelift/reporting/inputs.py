"""What went into a report: its terms, and the assumptions that no data can check."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from truelift.accounts import Accounts
from truelift.campaigns.campaign import Campaign
from truelift.display import in_currency
from truelift.economics import PerOffer
from truelift.evaluation.evaluator import Evaluator
from truelift.feedback import quoted


def terms(evaluator: Evaluator, currency: str, files: Sequence[Path]) -> list[tuple[str, str]]:
    incentive, roles, model = evaluator.valuation.incentive, evaluator.log.campaign.roles, evaluator.log.model
    money, coupon = in_currency(currency, "{:,.10g}".format), evaluator.valuation.accounts.coupon

    def said(value: PerOffer) -> str:
        if isinstance(value, Mapping):
            return ", ".join(f"{said(amount)} for {str(offer)!r}" for offer, amount in value.items())
        return value if isinstance(value, str) else money(value)

    cost = said(incentive.cost) if incentive.cost else ""
    if roles.dose and incentive.cost is None:
        cost = "Its dose" + ("" if incentive.dose_cost is None else f" times {said(incentive.dose_cost)}")
    if cost:
        cost += ", paid when it is taken" + " and used" * incentive.needs_purchase
        cost += "" if coupon.max_discount is None else f", up to {money(coupon.max_discount)} an order"
        cost += f", on orders from {money(coupon.min_order)}" if coupon.min_order else ""
    worth = "Worth of preventing one" if roles.goal == "min" else "Margin of a sale"
    found = {
        f"Margin on {roles.outcome}" if roles.numeric and roles.goal != "min" else worth: said(
            incentive.margin
        ),
        "Cost of the offer": cost,
        "Cost of a send": said(incentive.send_cost) if incentive.send_cost else "",
        **{f"Cost of one more {name}": said(price) for name, price in incentive.guardrail_costs.items()},
        "Files": quoted(dict.fromkeys(path.name for path in files)) or "Tables in memory",
        "Adjusted for": ", ".join([*roles.adjust_for, *filter(None, [roles.period])]),
        "Method": model.method,
        "Features used": ", ".join(model.features) or "None",
    }
    return [(name, text) for name, text in found.items() if text]


def assumptions(evaluator: Evaluator) -> list[str]:
    campaign, stated = evaluator.log.campaign, evaluator.log.assignment.kind == "stated"
    roles, unit = campaign.roles, evaluator.log.model.layout.roles.unit or campaign.roles.unit
    unconfounded = "Nothing outside those columns affected both who was sent the offer and the outcome."
    separate = f"Rows with different {unit!r} were" if unit else "Each row was"
    window = "Purchases within the log's window were not merely brought forward from after it."
    if roles.goal == "min":
        window = "What was prevented within the log's window was not merely put off until after it."
    if evaluator.log.model.folds[0].lasting:
        later = evaluator.log.model.layout.roles.later
        window = f"The offer changes nothing after the span that {later!r} covers."
    next_time = (
        "as in the recent periods, drifting no faster than they did" if roles.period else "as in the log"
    )
    return [
        window,
        f"One person's offer does not affect another, and people respond next time {next_time}.",
        *_payout_assumptions(evaluator.valuation.accounts, campaign),
        "Every feature, and every column adjusted for, was known before the send.",
        "The stated chances of being sent the offer are the true ones." if stated else unconfounded,
        f"{separate} assigned separately.",
        f"{roles.weight!r} accounts for all sampling."
        if roles.weight
        else "No row was dropped for its outcome.",
    ]


def _payout_assumptions(accounts: Accounts, campaign: Campaign) -> list[str]:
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
        if accounts.dose_is_cost:
            found.append(
                f"A dose is {'a share of the order' if cost.is_share else 'an amount of money'}, and is what "
                "the offer costs."
            )
        if not campaign.arms.doses.exact:
            found.append(f"The response has no sharp jump between the doses {quoted(campaign.arms.offers)}.")
    return found
