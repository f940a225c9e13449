"""What the sends that were made earned: those sent, against those like them who were held out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from truelift.accounts import Accounts, amount_in
from truelift.arrays import Array
from truelift.campaigns.observing import ARM, KEY
from truelift.display import percent
from truelift.encoding.rows import CLUSTER, FOLD, Rows
from truelift.evaluation.moments import Estimate, Moments, Steps
from truelift.feedback import InputError, counted
from truelift.means import LATER, LATER_REVENUE, OUTCOME, REVENUE, Means
from truelift.models.model import Model
from truelift.policy.candidates import of_offer

_ROWS_A_COLUMN = 40  # Held-out rows, for each column that adjusts the comparison.
_MOST_CROSSED = 0.25  # Of the holdout. With more, it no longer shows what happens unsent.
_LEAKED = 0.1  # The holdout's rate of engaging, over that of those sent.


class Realised(NamedTuple):
    """What each row brought in under what it got: its `gross` profit, its `profit`, and the `bill` for it."""

    gross: Array
    profit: Array
    bill: Array


def as_rows(observed: pl.DataFrame, sent: Array) -> Rows:
    nothing = np.zeros(len(sent), int)
    return Rows.of(
        observed.with_columns(pl.Series(ARM, sent), *(pl.Series(n, nothing) for n in (KEY, FOLD, CLUSTER)))
    )


def realised(
    model: Model,
    accounts: Accounts,
    rows: Rows,
    amounts: Mapping[str, Array],
    sent: Array,
    lost: Array | None,
) -> Realised:
    """By the formula of every plan, against a control that did nothing. `lost` is the share of each row's
    outcome that is taken back later, where that is not observed. A row may use an offer that it was not
    itself `sent`."""
    seen, arm = rows.observed(), rows.arm
    if lost is not None:
        seen |= {LATER: -lost * seen[OUTCOME], LATER_REVENUE: -lost * seen.get(REVENUE, 0.0)}
    elif model.fades:
        seen |= {
            LATER: np.asarray(rows.later),
            LATER_REVENUE: np.asarray(rows.later) * (model.mean_order or 0),
        }
    arms = 1 + len(model.offers)
    means = Means.stack({name: np.repeat(seen[name][:, None], arms, 1) for name in model.quantities})
    if accounts.by_order:
        redeemed = rows.bought & (rows.engaged | (not accounts.menu.engagement))
        amount, orders = seen[amount_in(means)], rows.orders(accounts.menu.counts_orders)
        paid = redeemed * np.array([accounts.discount(cost, amount, orders) for cost in accounts.costs])
    else:
        paid = accounts.payouts(means, amounts)
    own = paid[arm, np.arange(len(arm))]
    means.values[:, 0] = 0
    money = accounts.money(means, amounts, paid=own * (np.arange(len(paid)) > 0)[:, None])
    gross, profit, spend = (
        of_offer(part, arm.clip(min=1)) for part in (money.gross, money.profit, money.spend)
    )
    unsent = (spend - own) * ~sent  # No send was paid for.
    return Realised(gross, profit + unsent, spend - unsent)


@dataclass(frozen=True)
class Comparison:
    """The rows that the plan `chose` to send to, and the `odds` by which each of the rest stands for them.

    Attributes:
        cluster: Rows that share it shared a draw.
        owner: The row that each one's outcome counts for.
        columns: What was known of each row beforehand, shaped (rows, columns), the most telling first.
    """

    chose: Array
    odds: Array
    people: Array
    cluster: Array
    columns: Array
    owner: Array

    @classmethod
    def of(
        cls, planned: Array, chances: Array, people: Array, cluster: Array, columns: Array, owner: Array
    ) -> Comparison:
        chance, chose = chances.sum(axis=1), planned > 0
        if (chance[chose] > 1 - 1e-6).any():
            raise InputError(
                "The plan sends to some rows for certain, so nobody like them went unsent. Exploring alone "
                "does not do that. Make the next one with --holdout 10%."
            )
        first = np.unique(cluster, return_index=True)[1]
        first = first[chance[first] > 0]
        expected, held_out = (1 - chance[first]).sum(), np.count_nonzero(~chose[first])
        if (
            held_out < 2
            or abs(held_out - expected) > 6 * np.sqrt(chance[first] @ (1 - chance[first])) + 0.1 * expected
        ):
            raise InputError(
                f"By its propensities the plan held out about {expected:,.0f} of those that it might have "
                f"sent to, but it has {held_out:,}. Give all its rows, sent or not: from `run`, that is "
                "experiment.csv."
            )
        return cls(chose, chance / (1 - chance).clip(min=1e-12) * ~chose, people, cluster, columns, owner)

    def gain(self, values: Array) -> Estimate:
        """The total of some values over the rows sent to, less what it would have been unsent.

        That comes from a weighted regression on the holdout, which is unbiased in large samples whatever the
        truth's shape, as the holdout was drawn at random.
        """
        values = np.bincount(self.owner, values, len(values))
        held, weight = self.odds > 0, self.people * self.odds
        clusters = len(np.unique(self.cluster[held]))
        effective = min(weight.sum() ** 2 / (weight @ weight), clusters)
        design = np.column_stack([np.ones(len(values)), self.columns[:, : int(effective // _ROWS_A_COLUMN)]])
        root = np.sqrt(weight[held])
        residual = (
            values
            - design @ np.linalg.lstsq(design[held] * root[:, None], values[held] * root, rcond=1e-6)[0]
        )
        sent = self.people * self.chose
        total, unfitted = float(sent @ residual), np.sqrt(effective / max(effective - design.shape[1], 1))
        errors = (
            sent * (residual - total / sent.sum()) - weight * residual * unfitted * sent.sum() / weight.sum()
        )
        among = np.flatnonzero(held | self.chose)
        among = among[self.cluster[among].argsort(kind="stable")]
        moments = replace(
            Moments.of({"error": errors[among]}, self.cluster[among]), degrees=max(clusters - 1, 1)
        )
        large = residual[among][residual[among] > 0]
        size = float(large @ large / large.sum()) if large.sum() > 1e-9 else 0.0
        spread = size / large.mean() if size else 1.0
        found = moments.skewed_mean(
            "error", Steps(size * weight @ weight / weight.sum(), size, spread)
        ) * len(among)
        return Estimate(total, total + found.low - found.estimate, total + found.high - found.estimate)

    def rates(self, event: Array) -> tuple[float, float]:
        """How often it happened to those sent, and to the holdout."""
        sent, held = (np.average(event, weights=self.people * side) for side in (self.chose, self.odds))
        return float(sent), float(held)


class Adherence(NamedTuple):
    """Whether the holdout was `respected`, what was found, and the `scale` that takes the effect of the
    plan's choices to that of the sends really made."""

    respected: bool
    findings: list[str]
    scale: float = 1.0


def adherence(comparison: Comparison, sent: Array, treatment: str) -> Adherence:
    """From a record of who was really sent an offer. The plan's draw is an instrument for that."""
    held, possible = comparison.odds > 0, comparison.chose | (comparison.odds > 0)
    delivered, crossed = comparison.rates(sent > 0)
    if crossed >= _MOST_CROSSED * delivered:
        raise InputError(
            f"The holdout was not respected: by column {treatment!r}, {percent(crossed)} of it was sent an "
            f"offer, and {percent(delivered)} of the plan's list. Nothing is left to measure against. If "
            "that column is from another campaign, give --treatment ''."
        )
    counts = {
        "held out were sent an offer all the same, which the profit allows for": held & (sent > 0),
        "on the list were not sent it": comparison.chose & (sent == 0),
        "outside the plan were sent an offer, which the bill counts and the profit cannot": ~possible
        & (sent > 0),
    }
    findings = [f"{counted(int(rows.sum()))} {what}." for what, rows in counts.items() if rows.any()]
    made, chosen = (comparison.people @ rows for rows in (possible & (sent > 0), comparison.chose))
    return Adherence(not crossed, findings, float(made / chosen / (delivered - crossed)))


def adherence_by_use(comparison: Comparison, engaged: Array, column: str) -> Adherence:
    """With no such record, a holdout that uses the offer gives itself away."""
    sent, held = comparison.rates(engaged)
    found = (
        f"{percent(held)} of the holdout used the offer ({column!r}), and {percent(sent)} of those sent it"
    )
    if held > _LEAKED * sent:
        raise InputError(
            f"The holdout was not respected: {found}. Add a column of who was really sent one, and give it "
            "as --treatment. If that shows that the code only leaked, the readout goes on."
        )
    leaked = [f"{found}. The profit is what a send added to that."] if held else []
    return Adherence(not held, leaked)
