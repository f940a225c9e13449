"""`readout`: what the sends that were really made earned and cost, beside the promise."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from truelift.arrays import Array
from truelift.economics import Incentive
from truelift.evaluation.moments import Estimate
from truelift.events.people import match_key
from truelift.feedback import InputError
from truelift.files import PathLike
from truelift.loop import delivery
from truelift.loop.promise import promised
from truelift.loop.sends import Sends
from truelift.loop.totals import Readout
from truelift.models.drift import Range
from truelift.models.model import Model, fitted
from truelift.policy.budget import Budget
from truelift.policy.planning import Plan
from truelift.policy.valuation import Valuation, money_in
from truelift.spelling.values import Reading
from truelift.tables.shards import unpack
from truelift.tables.table import Source, open_table


def readout(
    model: Model,
    plan: Plan | Source,
    outcomes: Source,
    incentive: Incentive,
    *,
    treatment: str | None = None,
    blank_as_zero: bool = False,
    summary: PathLike | None = None,
    currency: str = "",
    reading: Reading | None = None,
) -> Readout:
    """Judge the sends that were made, against the plan's holdout.

    Args:
        model: The model that made the plan.
        plan: The plan with all its rows, or the file that it was saved to. It must have had a holdout.
        outcomes: A row for each of the plan's, with the model's id, outcome and engagement columns.
        incentive: The `Coupon` or `Cash` of the plan. Any columns that it names are read from the outcomes.
        treatment: The outcomes' column of who was really sent an offer. By default the model's own, if they
            have it. Give `""` for none.
        blank_as_zero: A row that the outcomes lack, or leave blank, did nothing.
        summary: The `summary.json` of the `run` that made the plan, whose promise is then the one shown.
        currency: Shown with money, such as `"$"` or `"EUR"`.
        reading: Settles what a file leaves ambiguous.

    Returns:
        The profit and the bill, beside what was promised.

    Examples:
        >>> plan = tl.plan(model, shop.log, coupon, holdout=0.2)
        >>> outcomes = plan.table.select("customer", bought="send", redeemed="send")
        >>> tl.readout(model, plan, outcomes, coupon).spend == plan.sent * coupon.cost
        True
    """
    roles = fitted(model).layout.roles
    planned = open_table(plan.table if isinstance(plan, Plan) else plan, ["send", "offer"], reading)
    table = open_table(outcomes, [*roles.identifiers, *roles.observations[1:]], reading)
    later = roles.later if roles.later and table.has(roles.later) else None
    roles = replace(roles, later=later, blank_as_zero=blank_as_zero or roles.blank_as_zero)
    sends = Sends.of(model, planned, table, roles)
    if not sends.planned.any():
        raise InputError(f"{planned.name} sends to nobody, so there is nothing to read out.")
    accounts = Valuation.of(model, incentive, Budget(offers=sends.offers), 0).accounts
    sends = sends.in_order_of(list(accounts.menu.offers))
    if unpack(sends.plan, "spend") @ (sends.planned > 0) > 0 and not any(
        rate.number for rate in (*accounts.costs, *accounts.send_costs)
    ):
        raise InputError(
            "The plan expected to spend, and at these amounts the offer is free. Give its --cost or "
            "--send-cost."
        )
    table.find(incentive.columns, " to read an amount from")
    amounts = {name: money_in(sends.column(name), table.reading) for name in incentive.columns}
    treatment = roles.treatment if treatment is None and table.has(roles.treatment) else treatment
    sent = sends.really_sent(treatment) if treatment else sends.planned
    held = np.where(sent > 0, sent, sent[sends.owner])  # The offer in each row's hands.
    rows = delivery.as_rows(sends.observed(roles, held), held)

    comparison = delivery.Comparison.of(
        sends.planned,
        sends.chances,
        sends.people,
        _clusters(sends),
        _known_before(sends, amounts),
        sends.owner,
    )
    adherence = delivery.Adherence(True, [])
    if treatment:
        adherence = delivery.adherence(comparison, sent, treatment)
    elif roles.engagement and not model.layout.controls_engage:
        adherence = delivery.adherence_by_use(comparison, rows.engaged, roles.engagement)
    lost = _share_lost(sends) if model.fades and (rows.later is None or np.isnan(rows.later).any()) else None
    money = delivery.realised(model, accounts, rows, amounts, sent > 0, lost)
    profit, findings = comparison.gain(money.profit), adherence.findings
    if (lasting := model.folds[0].lasting) and (lost is not None or not model.fades):
        in_window = (
            money if lost is None else delivery.realised(model, accounts, rows, amounts, sent > 0, 0 * lost)
        )
        gross, share_sent = (
            comparison.gain(in_window.gross).estimate,
            float(np.average(comparison.chose, weights=sends.people)),
        )
        profit = Estimate(*lasting.allowed_for(Range(*vars(profit).values()), gross, share_sent))
    if lost is not None:
        findings = [
            *findings,
            "The profit leaves out the share of purchases that earlier campaigns only brought forward.",
        ]
    promise = _reported(summary, sends) if summary else promised(sends, accounts, amounts)
    harms = zip(roles.guardrails, () if rows.guardrails is None else rows.guardrails.T, strict=True)
    return Readout(
        sends.count(sent > 0),
        sends.count(comparison.odds > comparison.odds.max() / 2),
        float(sends.people @ (money.bill * (held > 0))),
        float(sends.people @ (unpack(sends.plan, "spend") * comparison.chose)),
        profit * adherence.scale,
        promise,
        comparison.gain(rows.outcome.astype(float)) * adherence.scale,
        {name: comparison.gain(harm) * adherence.scale for name, harm in harms},
        adherence.respected,
        findings,
        currency,
        roles,
        sends,
        [*planned.paths, *table.paths],
    )


def _clusters(sends: Sends) -> Array:
    """The rows that shared a draw."""
    roles = sends.model.layout.roles
    if roles.cluster:
        sends.table.find([roles.cluster], ", by which the holdout was drawn")
        if sends.column(roles.cluster).has_nulls():
            raise InputError(
                f"The holdout was drawn by {roles.cluster!r}, so every row of the outcomes needs it."
            )
        return match_key(sends.column(roles.cluster).to_frame(), [roles.cluster])
    return (
        match_key(sends.plan, [roles.person])
        if roles.person and roles.person in sends.plan.columns
        else sends.key
    )


def _known_before(sends: Sends, amounts: dict[str, Array]) -> Array:
    """What the plan expected of each row, whatever its draw. With several offers, the rest describes the one
    sent."""
    plan, columns = sends.plan, [*amounts.values()]
    if "always_buyer" in plan.columns:
        columns.insert(0, np.nan_to_num(unpack(plan, "never_taker") + unpack(plan, "always_buyer")))
    if len(sends.offers) == 1:
        columns += [unpack(plan, "spend"), unpack(plan, "uplift")]
    matrix = np.reshape([*columns, sends.chances.sum(axis=1)], (-1, len(plan))).T
    return (matrix - matrix.mean(axis=0)) / (matrix.std(axis=0) + 1e-9)


def _share_lost(sends: Sends) -> Array:
    if "lasting_uplift" not in sends.plan.columns:
        raise InputError(
            "The plan has no 'lasting_uplift', so this model did not make it. Give the one that did."
        )
    uplift = unpack(sends.plan, "uplift")
    return (1 - unpack(sends.plan, "lasting_uplift") / np.where(uplift == 0, np.inf, uplift)).clip(0, 1)


def _reported(path: PathLike, sends: Sends) -> Estimate:
    """The profit in a `summary.json`, if that is of the same plan."""
    try:
        totals = json.loads(Path(path).read_bytes())["totals"]
        promise, same = (
            Estimate(**totals["profit"]),
            totals["sent"] == sends.count(sends.planned > 0),
        )
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"{path} is not a summary.json that `run` wrote. Check the path.") from None
    if not same:
        raise InputError(
            f"{path} is of a plan with {totals['sent']:,} sends, and not of this one. Leave it out."
        )
    return promise
