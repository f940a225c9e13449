"""A budget's limits in terms of a menu: who may get which offer, and the totals that all rows share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.arms import arm_keys
from truelift.feedback import InputError, notice, quoted
from truelift.menu import Menu
from truelift.policy.budget import Budget, Limits
from truelift.spelling import values

T = TypeVar("T")
SENDS, SPEND, REACH, CAPS = range(4)  # Places among the totals. After the offers' come groups and guardrails.


class Name(NamedTuple):
    """The `flag` that sets a limit, and the `total` that it is on."""

    flag: str
    total: str

    def __str__(self) -> str:
        return f"{self.flag} ({self.total})"


@dataclass(frozen=True)
class Constraints:
    """The totals are a vector: sends, spend, minus the sends, each offer's sends, each group's spend, and the
    extra of each guardrail that has a limit. Each has an upper bound, which may be infinite."""

    budget: Budget
    menu: Menu

    def check(self) -> None:
        """Refuse limits that name an offer which is not on the menu, or one group twice."""
        self._by_offer(self.budget.cap, "--cap")
        self._by_offer(self.budget.eligible, "--eligible")
        if self._group_keys.is_duplicated().any():
            raise InputError(f"--spend names one group twice, among {quoted(self.budget.group_spend, 20)}.")

    def _by_offer(self, given: Mapping[str, T], flag: str) -> dict[int, T]:
        if not given:
            return {}
        offers, named = (arm_keys(pl.Series([*labels])).to_list() for labels in (self.menu.offers, given))
        if not set(named) <= set(offers) or len(set(named)) < len(named):
            raise InputError(
                f"{flag} names {quoted(given)}, but the offers are {quoted(self.menu.offers, 20)}. Name each "
                "at most once."
            )
        return {offers.index(key): value for key, value in zip(named, given.values(), strict=True)}

    @cached_property
    def _group_keys(self) -> pl.Series:
        return arm_keys(pl.Series([*self.budget.group_spend], dtype=pl.String))

    @cached_property
    def _eligible(self) -> dict[int, str]:
        return self._by_offer(self.budget.eligible, "--eligible")

    @cached_property
    def names(self) -> list[Name]:
        caps = [Name("--cap", f"sends of {offer!r}") for offer in self.menu.offers]
        groups = [Name("--spend", f"spend in {group!r}") for group in self.budget.group_spend]
        harms = [Name("--limit", f"extra {name!r}") for name in self.budget.guardrail_limits]
        shared = Name("--budget", "sends"), Name("--spend", "spend"), Name("--min-sends", "least sends")
        return [*shared, *caps, *groups, *harms]

    def bounds(self, limits: Limits) -> Array:
        caps = self._by_offer(limits.cap, "--cap")
        stock = [caps.get(offer, math.inf) for offer in range(len(self.menu.offers))]
        groups = [limits.group_spend.get(group, math.inf) for group in self.budget.group_spend]
        harms = [limits.guardrails.get(name, math.inf) for name in self.budget.guardrail_limits]
        return np.array(
            [limits.sends, limits.spend, -limits.min_sends or math.inf, *stock, *groups, *harms], float
        )

    def group(self, column: Callable[[str], pl.Series]) -> Array | None:
        """Each row's place among the groups, or -1 where its value has no budget of its own."""
        if not self.budget.spend_by:
            return None
        keys = self._group_keys
        return values.by_distinct(
            column(self.budget.spend_by),
            lambda labels: arm_keys(labels).replace_strict(
                keys, range(len(keys)), default=-1, return_dtype=pl.Int32
            ),
        ).to_numpy()

    def allowed(self, column: Callable[[str], pl.Series], group: Array | None, rows: int) -> Array | None:
        """Which offers each row may get, shaped (rows, offers). None where any may get any. A blank is no."""
        budget = self.budget
        if not (budget.columns or 0 in budget.cap.values()):
            return None

        def says_yes(name: str, flag: str) -> Array:
            return (
                values.yes_or_no(column(name), f"{flag} takes a column of yes and no.")
                .fill_null(0)
                .to_numpy()
                == 1
            )

        allowed = np.ones((len(self.menu.offers), rows), bool)
        allowed[self._out_of_stock] = False
        for name in budget.exclude:
            allowed &= ~says_yes(name, "--exclude")
        for offer, name in self._eligible.items():
            allowed[offer] &= says_yes(name, "--eligible")
        if group is not None:
            allowed &= np.array([*budget.group_spend.values(), budget.spend or 0], bool)[group]
        return allowed.T

    @cached_property
    def _out_of_stock(self) -> list[int]:
        return [offer for offer, most in self._by_offer(self.budget.cap, "--cap").items() if not most]

    def check_row(self, row: Mapping[str, object]) -> None:
        """Refuse one row whose flags are not yes or no, so that it cannot spoil a batch."""
        for name in (*self.budget.exclude, *self.budget.eligible.values()):
            if row[name] not in (None, True, False):
                values.yes_or_no(pl.Series(name, [str(row[name])]), "Give true or false.")

    def check_groups(self, labels: pl.Series) -> None:
        """Refuse an audience whose groups, by their distinct `labels`, are not those of the budget."""
        group, budget = np.asarray(self.group(lambda _: labels)), self.budget
        unnamed = values.text(labels.filter(group < 0)).fill_null("").unique().sort()
        absent = [name for place, name in enumerate(budget.group_spend) if place not in group]
        if len(unnamed) and (absent or budget.spend is None):
            raise InputError(
                f"Column {budget.spend_by!r} has {quoted(unnamed)}, which --spend gives no budget"
                f"{f', and no row of {quoted(absent)}' if absent else ''}. Give each an amount, which may be "
                "0, or give a total too, which those without one share."
            )
        if absent:
            notice(f"No row has {quoted(absent)} in column {budget.spend_by!r}, so that budget is not used.")
