"""`readout`: what the sends that were really made earned and cost, beside the promise."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from truelift.arrays import Array
from truelift.campaigns.roles import Roles
from truelift.display import Block, Form, Shown, figure, in_currency
from truelift.economics import Incentive
from truelift.evaluation.moments import Estimate, plain
from truelift.events.people import match_key
from truelift.feedback import InputError, notice
from truelift.files import PathLike, refuse_overwrite, write_text
from truelift.loop import delivery
from truelift.loop.next_log import next_log
from truelift.loop.promise import promised
from truelift.loop.sends import Sends
from truelift.models.drift import Range
from truelift.models.model import Model, fitted
from truelift.policy.budget import Budget
from truelift.policy.planning import Plan
from truelift.policy.valuation import Valuation, money_in
from truelift.reporting.markup import render
from truelift.spelling.values import Reading
from truelift.tables.shards import unpack
from truelift.tables.table import Source, open_table
from truelift.tables.writing import write_table


@dataclass(frozen=True, repr=False)
class Readout(Shown):
    """A campaign's totals, once its outcomes are in.

    Attributes:
        sends: How many were really made.
        held_out: How many rows that the plan chose were left unsent by the draw.
        spend: The real bill for the sends.
        expected_spend: What the plan expected that to be.
        profit: What the sends earned over sending nothing.
        promised: What they were promised to. None for a model in format 1.
        conversions: The extra outcome within the window.
        guardrails: What the sends added to each.
        holdout_respected: False where some of the holdout was sent the offer, or used it.
        findings: Where the sends differed from the plan, and what else the figures rest on.

    Examples:
        >>> plan = tl.plan(model, shop.log, coupon, holdout=0.2)
        >>> outcomes = plan.table.select("customer", bought=0, redeemed=0)
        >>> tl.readout(model, plan, outcomes, coupon).save("readout.html")
    """

    sends: int
    held_out: int
    spend: float
    expected_spend: float
    profit: Estimate
    promised: Estimate | None
    conversions: Estimate
    guardrails: dict[str, Estimate]
    holdout_respected: bool
    findings: list[str]
    currency: str
    roles: Roles
    joined: Sends = field(compare=False)
    inputs: list[Path]

    @property
    def money(self) -> Form:
        return in_currency(self.currency)

    @property
    def gained(self) -> str:
        """The heading of `conversions`."""
        return self.roles.gained + " in the window" * self.joined.model.fades

    @property
    def verdict(self) -> str:
        """`paid` or `lost` where the profit's interval shows that, and otherwise `unproven`."""
        return "paid" if self.profit.low > 0 else "lost" if self.profit.high < 0 else "unproven"

    @property
    def title(self) -> str:
        titles = {"paid": "The campaign paid", "lost": "The campaign lost money"}
        return titles.get(self.verdict, "The holdout cannot show that the campaign paid")

    @property
    def earnings(self) -> str:
        return f"Its {self.sends:,} sends earned {self.profit.text(self.money)} more than sending nothing."

    @property
    def against_promise(self) -> str:
        if not (promise := self.promised):
            return "The model is from an earlier release, and keeps no record of what it promised."
        gap, said = self.profit.estimate - promise.estimate, f"the {self.money(promise.estimate)} promised"
        lower, higher = (self.profit, promise) if gap < 0 else (promise, self.profit)
        if abs(gap) <= np.hypot(lower.high - lower.estimate, higher.estimate - higher.low):
            return f"That is within chance of {said}."
        return f"That {'falls short of' if gap < 0 else 'beats'} {said}, by more than chance allows."

    @property
    def holdout(self) -> str:
        kept = (
            "Nothing shows that it was sent the offer."
            if self.holdout_respected
            else "It was not fully respected."
        )
        return f"The sends are compared with a random holdout of {self.held_out:,}. {kept}"

    def totals(self) -> Block:
        promise = self.promised.cells(self.money) if self.promised else ("n/a", "")
        rows = [
            ("Extra profit", *self.profit.cells(self.money), *promise),
            ("Spend", self.money(self.spend), "", self.money(self.expected_spend), ""),
            (self.gained, *self.conversions.cells(), "", ""),
            *((f"Extra {name}", *harm.cells(figure), "", "") for name, harm in self.guardrails.items()),
        ]
        return Block(
            "Delivered, beside the promise",
            ("", "delivered", "95% interval", "promised", "95% interval"),
            rows,
        )

    def blocks(self) -> list[Block]:
        notes = [self.earnings, self.against_promise, self.holdout, *self.findings]
        return [Block(f"{self.title}.", notes=notes), self.totals()]

    def to_dict(self) -> dict[str, Any]:
        totals = {name: plain(getattr(self, name)) for name in ("sends", "spend", "profit", "promised")}
        others = (
            "verdict",
            "expected_spend",
            "conversions",
            "guardrails",
            "held_out",
            "holdout_respected",
            "findings",
        )
        return totals | {"totals": totals} | {name: plain(getattr(self, name)) for name in others}

    def save(self, path: PathLike) -> None:
        """Write it as one HTML page."""
        refuse_overwrite([path], self.inputs)
        write_text(path, render("readout.html", r=self))

    def next_log(
        self,
        audience: Source | None = None,
        *,
        earlier: Source | None = None,
        period: str | None = None,
        out: PathLike | None = None,
    ) -> Source:
        """The log for the next fit, with each row's features, arm, propensities and outcomes.

        Args:
            audience: The table that the plan was made for, unless the outcomes have its features too.
            earlier: The log so far, whose rows then come first.
            period: This campaign's date or number, unless the outcomes have it.
            out: Write the log to this file, and return None.
        """
        table = self.joined.table
        needs = self.joined.model.features
        tables = [
            None if source is None else open_table(source, needs, table.given)
            for source in (audience, earlier)
        ]
        refuse_overwrite([out], [*self.inputs, *(path for one in tables if one for path in one.paths)])
        log = next_log(self.joined, self.roles, tables[0], tables[1], period)
        if log.flags:
            notice(f"Fit the new log with the same roles, and {log.flags}.")
        return table.kind(log.rows, False) if out is None else write_table([log.rows], out)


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
