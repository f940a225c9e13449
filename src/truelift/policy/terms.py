"""A plan's terms, checked against a campaign before any long work."""

from __future__ import annotations

from dataclasses import replace
from numbers import Real
from typing import Protocol

import numpy as np
import polars as pl

from truelift.accounts import Accounts
from truelift.campaigns.arms import Arms
from truelift.campaigns.outcomes import names_money
from truelift.campaigns.roles import Roles
from truelift.economics import Cash, Coupon, Incentive, for_each_offer
from truelift.feedback import InputError, notice, quoted
from truelift.menu import Menu
from truelift.policy.budget import Budget
from truelift.policy.constraints import Constraints


class Setting(Protocol):
    """A campaign, or a model's layout."""

    @property
    def roles(self) -> Roles: ...
    @property
    def arms(self) -> Arms: ...
    @property
    def controls_engage(self) -> bool: ...


def menu_of(setting: Setting, allowed: list[str] | None = None) -> Menu:
    """The offers or doses that are `allowed`, or else those of the log."""
    roles, arms = setting.roles, setting.arms
    menu = Menu(
        arms.offers,
        arms.control,
        counts_orders=roles.counts_orders,
        engagement=bool(roles.engagement),
        guardrails=roles.guardrails,
    )
    if doses := arms.doses:
        levels = doses.named(allowed or roles.offers) if allowed or roles.offers else doses.levels
        places = np.arange(1, len(doses.knots))[:, None]
        mix = None if levels == doses.knots[1:] else (1 - abs(doses.positions(levels) - places)).clip(min=0)
        sizes = [dose / (100 if doses.unit == "percent" else 1) for dose in (doses.knots[0], *levels)]
        labels = list(map(doses.label, levels))
        return replace(
            menu,
            offers=labels,
            mix=mix,
            doses=sizes,
            dose_is_share=doses.unit != "money",
            untested=doses.exact and not set(levels) <= set(doses.knots),
        )
    if not allowed:
        return menu
    numbers = arms.numbers(pl.Series(allowed)).to_list()
    if unknown := [name for name, number in zip(allowed, numbers, strict=True) if number is None]:
        raise InputError(f"--offer names {quoted(unknown)}, but the offers are {quoted(arms.offers, 20)}.")
    if not (kept := sorted({number - 1 for number in numbers if number})):
        raise InputError("--offer names only the control. Name an arm that was sent an offer.")
    mix = np.eye(len(arms.offers))[:, kept] if len(kept) < len(arms.offers) else None
    return replace(menu, offers=[arms.offers[a] for a in kept], mix=mix)


def check_terms(incentive: Incentive, budget: Budget | None, setting: Setting) -> Menu:
    """Refuse money or limits that do not suit a campaign. Gives the menu that they are for."""
    if not (isinstance(incentive, Coupon | Cash) and isinstance(budget, Budget | None)):
        raise InputError(
            f"Got {type(incentive).__name__} and {type(budget).__name__}. Give the incentive as "
            "Coupon(margin=..., cost=...) or Cash(...), and then the budget as Budget(share=...)."
        )
    budget = budget or Budget()
    menu, roles = menu_of(setting, list(budget.offers)), setting.roles
    known = [setting.arms.control, *setting.arms.offers, *menu_of(setting).offers]
    for flag, amounts in {"--cost": incentive.cost or 0.0, "--send-cost": incentive.send_cost}.items():
        for_each_offer(amounts, menu.offers, flag, known)
    for flag, named in {
        "--guardrail-cost": incentive.guardrail_costs,
        "--limit": budget.guardrail_limits,
    }.items():
        if unknown := [name for name in named if name not in roles.guardrails]:
            raise InputError(
                f"{flag} names {quoted(unknown)}, but the guardrails are "
                f"{quoted(roles.guardrails) or 'none'}. Fit with --guardrail {unknown[0]!r}."
            )

    accounts = Accounts(incentive, menu)
    Constraints(budget, menu).check()
    _check_doses(accounts, setting.arms)
    _check_amounts(accounts, roles)
    _check_conditions(accounts, roles)
    if (
        setting.controls_engage
        and len(set(accounts.costs[1:])) > 1
        and not (menu.doses or accounts.names_control)
    ):
        raise InputError(
            f"Some controls engaged, and the offers' costs differ. Say what each of those uses costs, with "
            f"--cost {menu.control + '=AMOUNT'!r}."
        )
    if (budget.spend is not None or budget.spend_by) and not any(
        rate.number for rate in (*accounts.costs, *accounts.send_costs)
    ):
        raise InputError("--spend limits nothing, as the offer is free. Give its --cost or --send-cost.")
    if len(menu.offers) > 1 and isinstance(incentive.cost, Real) and incentive.cost:
        notice(
            f"Every offer is costed at {incentive.cost:g}. If they differ, give --cost ARM=AMOUNT for each."
        )
    return menu


def _check_doses(accounts: Accounts, arms: Arms) -> None:
    incentive, menu, margin = accounts.incentive, accounts.menu, accounts.margin
    if incentive.dose_cost is not None and not arms.doses:
        raise InputError("--dose-cost is for a campaign with --dose. Give the offer's --cost.")
    if not arms.doses or incentive.cost is not None:
        return
    if menu.dose_is_share and incentive.uses_revenue and "%" in str(incentive.dose_cost):
        raise InputError("The doses are percentages already. Leave out --dose-cost, or give it the price.")
    if menu.dose_is_share and incentive.dose_cost is None and not incentive.needs_purchase:
        raise InputError(
            "Cash is paid without an order, so it cannot be a share of one. Give the price as --dose-cost."
        )
    deepest, plain_margin = arms.doses.knots[-1], not (margin.column or margin.is_share)
    beside_margin = plain_margin and margin.number <= 10 * deepest
    if incentive.dose_cost is None and not menu.dose_is_share and 1 <= deepest <= 100:
        notice(
            f"A dose of {deepest:g} is taken to cost {deepest:g} in money. If it is percent off, give "
            "--dose-cost 1%."
        )
    if incentive.dose_cost is None and not menu.dose_is_share and deepest < 1 and not beside_margin:
        raise InputError(
            f"A dose of {deepest:g} could be {100 * deepest:g}% of the order, or {deepest:g} in money. For "
            "the share give --dose-cost 100%, or the price's column; for money, --dose-cost 1."
        )


def _check_amounts(accounts: Accounts, roles: Roles) -> None:
    """A share needs an amount of money to be taken of, and such an amount needs a share as its margin."""
    margin = accounts.margin
    if accounts.uses_amounts and not (roles.revenue or roles.numeric):
        priced = " or, for doses, the price as --dose-cost" if accounts.menu.doses else ""
        shares = [f"{100 * rate.number:.10g}%" for rate in (margin, *accounts.costs[1:]) if rate.is_share]
        raise InputError(
            f"{f'{shares[0]} is a share of' if shares else 'This coupon depends on the size of'} the order, "
            f"but there is no order value. Fit with --revenue COLUMN, or give an amount{priced}."
        )
    if not roles.numeric:
        return
    in_money = margin.is_share or (roles.outcome_kind == "amount" and margin.number <= 1)
    by_amount = (
        accounts.by_order or accounts.coupon.logged == "after" or any(c.is_share for c in accounts.costs)
    )
    if by_amount and not (roles.revenue or in_money or names_money(roles.outcome)):
        raise InputError(
            f"A percentage off, a minimum order and --logged 'after' are about money, and {roles.outcome!r} "
            "looks like a count. Fit with its value as --revenue. If it is money, give --margin as a "
            "percentage."
        )
    if names_money(roles.outcome) and not margin.column and margin.number > 1 and not margin.is_share:
        raise InputError(
            f"The outcome {roles.outcome!r} looks like money, so --margin {margin.number:g} would earn "
            f"{margin.number:g} on each 1 of it. For a share, give --margin {margin.number:g}%. If each unit "
            f"really earns that much, give --margin {100 * margin.number:g}%."
        )
    if (
        roles.goal == "min"
        and accounts.incentive.needs_purchase
        and any(cost.number for cost in accounts.costs)
    ):
        raise InputError(
            f"A coupon is paid on a purchase, and with --goal min {roles.outcome!r} is none. If the offer is "
            "paid to all who take it, give --incentive 'cash'."
        )


def _check_conditions(accounts: Accounts, roles: Roles) -> None:
    coupon, costs = accounts.coupon, [cost for cost in accounts.costs if cost.number]
    shares, counted = (
        any(cost.is_share for cost in costs),
        "Give the number of orders as --outcome, and their value as --revenue.",
    )
    if coupon.max_discount is not None and not shares:
        raise InputError(
            "--max-discount caps a percentage. Give one as --cost, such as 20%, or leave it out."
        )
    if accounts.by_order and any(cost.column for cost in costs):
        raise InputError(
            "A coupon with a cap or a minimum order needs one --cost for all rows, and not a column."
        )
    if roles.numeric and coupon.uses == "once" and shares and not accounts.menu.counts_orders:
        raise InputError(f"--uses 'once' needs to know how many orders {roles.outcome!r} holds. {counted}")
    if roles.outcome_kind == "amount" and coupon.uses == "each" and not all(cost.is_share for cost in costs):
        raise InputError(f"--uses 'each' needs to know how many orders {roles.outcome!r} holds. {counted}")
    if coupon.logged == "after" and not (roles.revenue or roles.numeric):
        raise InputError("--logged 'after' is about amounts of money, and the log has none. Leave it out.")
    if coupon.logged == "after" and any(cost.is_share and cost.number >= 1 for cost in costs):
        raise InputError("Nothing is left to log after 100% off. Give the amounts from before the discount.")
