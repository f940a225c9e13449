"""Who gets which offer."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from truelift.cells import Array, identify
from truelift.data.rows import CLUSTER, KEY
from truelift.data.shards import ROW, Shards, unpack
from truelift.data.tables import Source, Table
from truelift.data.values import Reading
from truelift.display import Block, Shown, figure
from truelift.economics import Incentive
from truelift.feedback import InputError, counted, notice
from truelift.files import PathLike
from truelift.models.model import Model
from truelift.policy import audience as scored
from truelift.policy.allocation import Cutoff, solve
from truelift.policy.budget import Budget
from truelift.policy.candidates import Candidates, rounded
from truelift.policy.experiment import Experiment
from truelift.policy.live import Policy
from truelift.policy.sends import Valuation


@dataclass(frozen=True, repr=False)
class Plan(Shown):
    """A decision for every row of an audience.

    Attributes:
        rows: The size of the audience.
        sends: How many rows get each offer.
        explored: How many of those sends were drawn at random.
        spend: The expected spend.
        spend_range: Where the real spend should fall, 95 times in 100.
    """

    rows: int
    sends: dict[str, int]
    explored: int
    spend: float
    spend_range: tuple[float, float]
    policy: Policy
    decisions: Shards
    source: Table

    @property
    def sent(self) -> int:
        return sum(self.sends.values())

    @cached_property
    def table(self) -> Any:
        """One row for each audience row, as the caller's kind of table (polars for a path)."""
        return self.decisions.deliver(self.source.kind)

    @cached_property
    def send_list(self) -> Any:
        """The chosen rows alone."""
        return self.decisions.filter(pl.col("send")).deliver(self.source.kind)

    def __getitem__(self, column: str) -> Any:
        return self.table[column]

    def __len__(self) -> int:
        return self.rows

    def save(self, path: PathLike, *, sent_only: bool = False) -> None:
        """Stream the table, or the send list, to a file in the format of its extension."""
        scored.save(self.decisions.filter(pl.col("send")) if sent_only else self.decisions, path, self.source)

    def freeze(self) -> Policy:
        """The cut-offs and economics, to decide on rows one at a time as they arrive."""
        if self.policy.valuation.budget.per_user:
            raise InputError(
                "--per-user compares a user's rows with each other, so it cannot decide on one row "
                "alone. Freeze a plan made without it, and count each user's offers where they are sent."
            )
        return self.policy

    def to_dict(self) -> dict[str, Any]:
        spend = dict(zip(("estimate", "low", "high"), (self.spend, *self.spend_range), strict=True))
        return {"rows": self.rows, "sent": self.sent, "sends": self.sends, "spend": spend}

    def blocks(self) -> list[Block]:
        low, high = map(figure, self.spend_range)
        return [
            Block(
                f"Send to {self.sent:,} of {counted(self.rows)} ({self.sent / self.rows:.1%})",
                rows=[(offer, f"{n:,}") for offer, n in self.sends.items() if len(self.sends) > 1],
                notes=[
                    f"Expected spend {figure(self.spend)}; likely between {low} and {high}."
                    if self.sent
                    else "Within the budget, no row is expected to earn more than it costs, at these amounts."
                ],
            )
        ]


def plan(
    model: Model,
    audience: Source,
    incentive: Incentive,
    budget: Budget | None = None,
    *,
    holdout: float = 0.0,
    explore: float = 0.0,
    seed: int = 0,
    reading: Reading | None = None,
) -> Plan:
    """Choose the most profitable sends within a budget. What they earn is for `evaluate` to say.

    Args:
        model: A fitted model.
        audience: The rows to choose from, with the model's features.
        incentive: A `Coupon` or `Cash`.
        budget: The limits. Without any, every profitable row is chosen.
        holdout: The share of rows that get nothing, whatever the plan.
        explore: The share of rows that get a random offer, within the budget.
        seed: Breaks ties and draws the lots.
        reading: Settles what a file leaves ambiguous.
    """
    valuation = Valuation.of(model, incentive, budget, seed)
    table = scored.open_audience(model, audience, incentive.columns, reading)
    experiment = experiment_for(model, table, valuation, holdout, explore)
    return decide(model, table, scored.predicted(model, table, incentive.columns), valuation, experiment)


def experiment_for(
    model: Model, table: Table, valuation: Valuation, holdout: float, explore: float
) -> Experiment:
    """The lots to draw. It also checks that the table can be capped by user."""
    roles, per_user = model.layout.roles, valuation.budget.per_user
    if per_user and not (roles.person and table.has(roles.person)):
        raise InputError("--per-user needs to know the users. Fit with --user or --id, and keep that column.")
    # A refitted model draws new lots, so that the same people are not held out for ever.
    seed = hash((valuation.seed, *model.arm_rows))
    return Experiment(holdout, explore, len(model.offers), per_user, bool(per_user or not roles.user), seed)


def decide(
    model: Model,
    table: Table,
    predicted: Shards,
    valuation: Valuation,
    experiment: Experiment,
    rows: int | None = None,
) -> Plan:
    """Allocate over scored rows. `rows` is the size of the audience, where they are a shortlist."""
    if not (rows := rows or predicted.total(len)):
        raise InputError(f"{table.name} has a header but no rows. Check the export.")
    limits, offers = valuation.budget.limits(rows), model.offers
    step = _Step(valuation, experiment, model.ranking, scored.identifiers(model, table), table.reading, rows)
    uncapped = limits.per_user is None and step.ids == [model.layout.roles.id]
    if uncapped and predicted.total(lambda frame: frame[CLUSTER].n_unique() < len(frame)):
        notice("Some ids repeat, and each of their rows may get an offer. For one each, add --per-user 1.")
    if limits.per_user:
        predicted = predicted.regroup(CLUSTER)
    contest = predicted.map(step.contest).keep()
    used = predicted.total(step.explored) if experiment.explore else np.zeros(3 + len(offers))
    if used[0] > limits.sends or used[1] + limits.caution * math.sqrt(used[2]) > limits.spend:
        raise InputError(
            f"--explore alone sends to {counted(int(used[0]))} and spends {figure(used[1])}, which is "
            "over the budget. Explore less, or raise the budget."
        )
    cutoff = solve(contest, limits, used[:3])

    def totals(frame: pl.DataFrame) -> Array:
        offer = cutoff.decide(frame, limits.per_user)
        return _usage(Candidates.of(frame), offer)

    _, spend, variance, *sends = used + contest.total(totals)
    decisions = predicted.map(lambda frame: step.describe(frame, cutoff))
    if limits.per_user:
        decisions = decisions.in_order()
    margin = 1.96 * math.sqrt(variance)
    return Plan(
        rows,
        {offer: int(count) for offer, count in sorted(zip(offers, sends, strict=True))},
        int(used[0]),
        float(spend),
        (max(0.0, float(spend - margin)), float(spend + margin)),
        Policy(model, valuation, cutoff.price, _frozen_bar(contest, cutoff)),
        decisions.map(lambda frame: frame.drop(ROW)),
        table,
    )


def _frozen_bar(contest: Shards, cutoff: Cutoff) -> float:
    """Halfway between the last row in and the first row out, so that neither sits on the bar."""

    def last_in(frame: pl.DataFrame) -> float:
        worth = Candidates.of(frame).best(cutoff.price, None)[1]
        return float(worth[worth > cutoff.bar].min(initial=math.inf))

    last = contest.gather(last_in, min) if cutoff.bar or cutoff.price else math.inf
    return cutoff.bar if last == math.inf else (cutoff.bar + last) / 2


def _usage(sends: Candidates, offer: Array) -> Array:
    return np.r_[sends.usage(offer), np.bincount(offer, minlength=len(sends.gain) + 1)[1:]]


@dataclass(frozen=True)
class _Step:
    """The work on one frame of scored rows."""

    valuation: Valuation
    experiment: Experiment
    ranking: Any
    ids: list[str]
    reading: Reading
    rows: int

    def _candidates(self, frame: pl.DataFrame, *, variance: bool = True) -> Candidates:
        cells = scored.unpack_cells(frame, len(self.valuation.offers))
        amounts = scored.amounts(frame, self.valuation.incentive, self.reading)
        user = unpack(frame, CLUSTER) if self.experiment.per_user else None
        sends = self.valuation.candidates(cells, amounts, self.ranking, unpack(frame, KEY), user)
        return (
            replace(sends, variance=self.valuation.variance(cells, amounts, self.rows)) if variance else sends
        )

    def _lots(self, frame: pl.DataFrame) -> Any:
        return self.experiment.draw(unpack(frame, KEY), unpack(frame, CLUSTER))

    def contest(self, frame: pl.DataFrame) -> pl.DataFrame:
        """The rows that compete for the budget: those that the lots leave to the plan."""
        contest = pl.DataFrame([frame[ROW], *self._candidates(frame).columns()])
        return contest.filter(self._lots(frame).follows) if self.experiment else contest

    def explored(self, frame: pl.DataFrame) -> Array:
        return _usage(self._candidates(frame), self._lots(frame).forced)

    def describe(self, frame: pl.DataFrame, cutoff: Cutoff) -> pl.DataFrame:
        offers, sends = self.valuation.offers, self._candidates(frame, variance=False)
        offer = planned = cutoff.decide(
            pl.DataFrame([frame[ROW], *sends.columns()]), self.experiment.per_user
        )
        chances = {}
        if self.experiment:
            lots = self._lots(frame)
            offer = np.where(lots.follows, planned, lots.forced)
            names = [f"propensity_{label}" for label in offers] if len(offers) > 1 else ["propensity"]
            chances = dict(sorted(zip(names, self.experiment.propensities(lots, planned).T, strict=True)))
        cells = scored.unpack_cells(frame, len(offers))
        money = self.valuation.money(cells, scored.amounts(frame, self.valuation.incentive, self.reading))
        figures = {
            **identify(cells),
            "uplift": cells.uplift,
            "profit": rounded(money.profit),
            "spend": money.spend,
        }
        shown = np.where(offer > 0, offer, money.profit.argmax(axis=1) + 1)
        columns: dict[str, Any] = {name: scored.of_offer(matrix, shown) for name, matrix in figures.items()}
        columns |= {"send": offer > 0, "offer": pl.Series([None, *offers]).gather(offer), **chances}
        return scored.output(frame, self.ids, columns).with_columns(frame[ROW])
