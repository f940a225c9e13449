"""A plan's decision rule, frozen, to decide on rows as they arrive."""

from __future__ import annotations

import datetime as dt
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.display import Block, Shown, figure
from truelift.files import PathLike
from truelift.menu import Menu
from truelift.models.model import Model
from truelift.policy.arrivals import Arrival, scored
from truelift.policy.audience import Audience, hand_over, identifiers, open_audience, output
from truelift.policy.rule import Decisions, Rule
from truelift.policy.valuation import Prospects
from truelift.spelling.values import Reading
from truelift.storage import archive
from truelift.tables.table import Source

_PLAIN = Reading(decimal=".")


@dataclass(frozen=True)
class Decision:
    """The decision for one row.

    Attributes:
        send: Whether to send.
        offer: Which offer or dose, by its label, or None.
        profit: Expected if the offer is sent; without a send, for the best offer.
        spend: The same, for its cost.

    Examples:
        >>> policy = tl.plan(model, shop.audience, coupon, tl.Budget(count=0)).freeze()
        >>> decision = policy.decide(shop.audience.row(0, named=True))
        >>> decision.send, decision.offer
        (False, None)
    """

    send: bool
    offer: str | None
    profit: float
    spend: float


@dataclass(frozen=True)
class DrawnDecision(Decision):
    """A decision under a holdout or exploration, with the row's chance of each offer."""

    propensities: dict[str, float]


@dataclass(frozen=True, repr=False)
class Policy(Shown):
    """A model, and the rule by which its plan decided. Get one from `Plan.freeze` or `load_policy`.

    Examples:
        >>> policy = tl.plan(model, shop.audience, coupon, tl.Budget(count=50)).freeze()
        >>> policy.apply(shop.audience)["send"].sum()
        50
    """

    model: Model
    rule: Rule

    def decide(
        self, row: Mapping[str, object], reading: Reading = _PLAIN, *, as_of: str | dt.date | None = None
    ) -> Decision:
        """The decision for one row, from a plain dict. It is what `apply` gives for that row.

        A row with no id is told from others like it by its place among this policy's calls, as it is in
        a table by its position.

        Args:
            row: The features and any amounts, by column name. None is a blank.
            reading: Settles numbers and dates that are given as text.
            as_of: The column or date from which ages are counted. By default, the plan's.
        """
        model, valuation = self.model.at(as_of), self.rule.valuation
        arrival, place = Arrival.of(row, model, valuation, reading), np.array([next(self._calls)])
        decisions = self.rule.decide(scored([arrival], place, model, valuation)[1])
        label = valuation.offers[decisions.offer[0] - 1] if decisions.offer[0] else None
        decided = label is not None, label, decisions.profit.item(), decisions.spend.item()
        if decisions.propensities is None:
            return Decision(*decided)
        return DrawnDecision(
            *decided, dict(zip(valuation.offers, decisions.propensities[0].tolist(), strict=True))
        )

    def apply(
        self,
        audience: Source,
        *,
        out: PathLike | None = None,
        as_of: str | dt.date | None = None,
        accept_shift: bool = False,
        reading: Reading | None = None,
    ) -> Source:
        """The decision for each row of a table.

        Args:
            audience: The rows, with the model's features.
            out: Stream the decisions to this file, and return None.
            as_of: The column or date from which ages are counted. By default, the plan's.
            accept_shift: Go on with an audience that looks broken.
            reading: Settles what a file leaves ambiguous.
        """
        model, rule = self.model.at(as_of), self.rule
        table = open_audience(model, audience, rule.valuation.columns, reading)
        ids, spelling = identifiers(model, table), table.reading

        def decide(frame: pl.DataFrame) -> pl.DataFrame:
            prospects = Prospects.of(frame, rule.valuation, spelling)
            return output(frame, ids, described(rule.decide(prospects), rule.valuation.menu, prospects))

        rows = Audience.of(model, table, rule.valuation, accept_shift=accept_shift).scored
        return hand_over(rows.map(decide), table, out)

    def save(self, path: PathLike) -> None:
        """Write the policy file, which holds the model too."""
        archive.write(path, "policy", self)

    def blocks(self) -> list[Block]:
        cutoff, experiment = self.rule.cutoff, self.rule.experiment
        title = "Policy: send to nobody"
        if cutoff.threshold < np.inf:
            worth = f"profit - {figure(cutoff.shadow_price)} x spend"
            worth += " - the prices of its other limits" * self.rule.valuation.binds
            title = f"Policy: send where {worth} > {figure(cutoff.threshold)}"
        if experiment:
            title += f", holding out {experiment.holdout:.1%} and exploring {experiment.explore:.1%}"
        return [Block(title), *self.model.blocks()]

    @cached_property
    def _calls(self) -> Iterator[int]:
        return itertools.count(1)


def described(decisions: Decisions, menu: Menu, prospects: Prospects) -> dict[str, Array | pl.Series]:
    """The columns of each row's decision."""
    columns: dict[str, Array | pl.Series] = {
        "profit": decisions.profit,
        "spend": decisions.spend,
        "send": decisions.offer > 0,
        **menu.decided(decisions.offer),
    }
    if decisions.propensities is not None:
        names = [f"propensity_{label}" for label in menu.offers] if len(menu.offers) > 1 else ["propensity"]
        columns |= dict(sorted(zip(names, decisions.propensities.T, strict=True)))
    return columns if prospects.weight is None else columns | {"weight": prospects.weight}


def load_policy(path: PathLike) -> Policy:
    """Open a policy file. Nothing in it is ever run.

    Args:
        path: A file that `Policy.save` or the command wrote, in this release or an earlier one.

    Returns:
        The policy, with its model.

    Examples:
        >>> tl.plan(model, shop.audience, coupon).freeze().save("coupon.policy")
        >>> tl.load_policy("coupon.policy").model.offers
        ['coupon']
    """
    return archive.read(path, "policy", Policy)
