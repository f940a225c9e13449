"""A plan's decision rule, frozen, to decide on rows as they arrive."""

from __future__ import annotations

import datetime as dt
import itertools
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.observing import KEY
from truelift.display import Block, Shown, figure
from truelift.encoding.features import Encoder, day_of, require
from truelift.encoding.rows import CLUSTER, PERSON, identity_of_one
from truelift.feedback import InputError
from truelift.files import PathLike
from truelift.models.model import Model
from truelift.policy.audience import Audience, hand_over, identifiers, open_audience, output, units_of
from truelift.policy.candidates import of_offer, rounded
from truelift.policy.rule import Decisions, Rule
from truelift.policy.valuation import Prospects, money_in
from truelift.spelling.values import Reading
from truelift.storage import archive
from truelift.tables.table import Source

_PLAIN = Reading(decimal=".")


@dataclass(frozen=True)
class Decision:
    """`profit` and `spend` are expected if the offer is sent; without a send, for the best offer."""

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
    """A model, and the rule by which its plan decided. Get one from `Plan.freeze`."""

    model: Model
    rule: Rule

    def decide(
        self, row: Mapping[str, Any], reading: Reading = _PLAIN, *, as_of: str | dt.date | None = None
    ) -> Decision:
        """The decision for one row, from a plain dict. It is what `apply` gives for that row.

        A row with no id is told from others like it by its place among this policy's calls, as it is in
        a table by its position. `as_of` is the column or date for ages; by default, the plan's.
        """
        layout, valuation = self.model.at(as_of).layout, self.rule.valuation
        require(row, [*layout.encoder.inputs, *valuation.incentive.columns])
        missing = getattr(sys.modules.get("pandas"), "NA", None)
        row = {name: None if value is missing else value for name, value in row.items()}
        _refuse_stale_date(layout.encoder, row, reading)
        x, place = layout.encoder.encode_one(row, reading), np.array([next(self._calls)])
        units = units_of(self.model, x, place, lambda names: identity_of_one(row, names, layout.verbatim))
        amounts = {name: _amount(name, row[name], reading) for name in valuation.incentive.columns}
        prospects = Prospects(
            self.model.predict(x), amounts, units[KEY], units[PERSON], units[CLUSTER], place
        )
        decisions = self.rule.decide(prospects)
        _, profit, spend = _stakes(self.rule, prospects, decisions)
        label = valuation.offers[decisions.offer[0] - 1] if decisions.offer[0] else None
        decided = label is not None, label, float(profit[0]), float(spend[0])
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
    ) -> Any:
        """The decision for each row of a table. With `out`, they stream to that file instead.

        The other arguments are those of `plan`.
        """
        model, rule = self.model.at(as_of), self.rule
        table = open_audience(model, audience, rule.valuation.incentive.columns, reading)
        ids, spelling = identifiers(model, table), table.reading

        def decide(frame: pl.DataFrame) -> pl.DataFrame:
            return output(frame, ids, described(rule, Prospects.of(frame, rule.valuation, spelling))[1])

        scored = Audience.of(model, table, rule.valuation.incentive, accept_shift=accept_shift).scored
        return hand_over(scored.map(decide), table, out)

    def save(self, path: PathLike) -> None:
        """Write the policy file, which holds the model too."""
        archive.write(path, "policy", self)

    def blocks(self) -> list[Block]:
        cutoff, experiment = self.rule.cutoff, self.rule.experiment
        title = "Policy: send to nobody"
        if cutoff.threshold < np.inf:
            title = f"Policy: send where profit - {figure(cutoff.shadow_price)} x spend > {figure(cutoff.threshold)}"
        if experiment:
            title += f", holding out {experiment.holdout:.1%} and exploring {experiment.explore:.1%}"
        return [Block(title), *self.model.blocks()]

    @cached_property
    def _calls(self) -> Iterator[int]:
        return itertools.count(1)


def _stakes(rule: Rule, prospects: Prospects, decisions: Decisions) -> tuple[Array, Array, Array]:
    """The offer to describe, which is the one sent or else the most profitable; and its profit and spend."""
    money = rule.valuation.money(prospects.means, prospects.amounts)
    shown = np.where(decisions.offer > 0, decisions.offer, money.profit.argmax(axis=1) + 1)
    return shown, rounded(of_offer(money.profit, shown)), of_offer(money.spend, shown)


def described(rule: Rule, prospects: Prospects) -> tuple[Array, dict[str, Any]]:
    """The offer that describes each row, and the columns of its decision."""
    decisions, offers = rule.decide(prospects), rule.valuation.offers
    shown, profit, spend = _stakes(rule, prospects, decisions)
    labels = pl.Series([None, *offers]).gather(decisions.offer)
    columns = {"profit": profit, "spend": spend, "send": decisions.offer > 0, "offer": labels}
    if decisions.propensities is not None:
        names = [f"propensity_{label}" for label in offers] if len(offers) > 1 else ["propensity"]
        columns |= dict(sorted(zip(names, decisions.propensities.T, strict=True)))
    return shown, columns | ({} if prospects.weight is None else {"weight": prospects.weight})


def _refuse_stale_date(encoder: Encoder, row: Mapping[str, Any], reading: Reading) -> None:
    """One row cannot show a shift, but a date that has not come yet shows that the day has moved on."""
    for column in encoder.aged if encoder.inputs == encoder.names else ():
        day = day_of(column.name, row[column.name], reading)
        if day and column.span and column.span[0] >= 0 and day > encoder.present_of(row, reading) + 1:
            raise InputError(
                f"The row's {column.name!r} is after {encoder.as_of}, from which ages are counted. Give "
                "the day of the decision, as with --as-of today."
            )


def _amount(name: str, value: Any, reading: Reading) -> Array:
    if isinstance(value, Real) and 0 <= float(value) < np.inf:
        return np.array([value], float)
    return money_in(pl.Series(name, [value]), reading)


def load_policy(path: PathLike) -> Policy:
    """Open a policy file. Nothing in it is ever run."""
    return archive.read(path, "policy", Policy)
