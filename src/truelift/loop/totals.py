"""A readout's figures and sentences, for the terminal, the JSON and the page."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from truelift.campaigns.roles import Roles
from truelift.display import Block, Form, Shown, figure, in_currency
from truelift.evaluation.moments import Estimate, plain
from truelift.feedback import notice
from truelift.files import PathLike, refuse_overwrite, write_text
from truelift.loop.next_log import next_log
from truelift.loop.sends import Sends
from truelift.reporting.markup import render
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
