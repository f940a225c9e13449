"""`backtest`: for each past period, what the ones before it promised, and what it then delivered."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.campaign import Campaign, declared
from truelift.display import Block, Shown, figure
from truelift.economics import Incentive
from truelift.encoding.periods import Periods
from truelift.evaluation.evaluator import Evaluator, Valued
from truelift.evaluation.moments import ZERO, Columns, Estimate, Moments, Score, plain
from truelift.evaluation.scored import Batch, ScoredLog
from truelift.feedback import InputError, listening, notice, progress, silenced
from truelift.job import Job
from truelift.models.auto import Auto
from truelift.models.fitting import chosen_method
from truelift.models.forward import Proof
from truelift.models.method import Method
from truelift.models.study import Study
from truelift.policy.budget import Budget, Limits
from truelift.policy.terms import check_terms
from truelift.policy.valuation import Valuation
from truelift.reporting.summary import Summary
from truelift.spelling import periods as spelled
from truelift.tables.shards import ROW, unpack

T = TypeVar("T")


@dataclass(frozen=True)
class Round:
    """One `period` of a backtest: its `rows`, how many the plan `sent` to and its `verdict`, the profit that
    was `promised`, and that `delivered`."""

    period: str
    rows: int
    sent: int
    verdict: str
    promised: Estimate
    delivered: Estimate

    @property
    def fell_short(self) -> bool:
        """Whether it delivered less than was promised, by more than both intervals allow."""
        promised, delivered = self.promised, self.delivered
        room = np.hypot(promised.estimate - promised.low, delivered.high - delivered.estimate)
        return bool(promised.estimate - delivered.estimate > room)


@dataclass(frozen=True, repr=False)
class Backtest(Shown):
    """The `periods` that were replayed, and the profit `delivered` in them all.

    Examples:
        >>> log = shop.log.with_columns(week=pl.int_range(pl.len()) % 2)
        >>> weeks = tl.Campaign(log, treatment="group", outcome="bought", ignore="redeemed", period="week")
        >>> tl.backtest(weeks, coupon, method=tl.Auto("fast")).periods[0].rows
        2000
    """

    periods: list[Round]
    delivered: Estimate

    @property
    def promised(self) -> Estimate:
        """The promises added up, end by end, as they rest on much the same rows."""
        return Estimate(*np.sum([[*vars(one.promised).values()] for one in self.periods], axis=0).tolist())

    def to_dict(self) -> dict[str, Any]:
        periods = [plain(one) | {"fell_short": one.fell_short} for one in self.periods]
        return {"periods": periods, "promised": plain(self.promised), "delivered": plain(self.delivered)}

    def blocks(self) -> list[Block]:
        rows = [
            (one.period, f"{one.sent:,}", *one.promised.cells(), *one.delivered.cells())
            for one in self.periods
        ]
        sent = sum(one.sent for one in self.periods)
        rows.append(("In all", f"{sent:,}", *self.promised.cells(), *self.delivered.cells()))
        short = [one.period for one in self.periods if one.fell_short]
        notes = [
            f"Fell short by more than chance allows: {', '.join(short) or 'none'}.",
            "Each plan was fitted on the periods before it, and is judged on its own period's test.",
        ]
        header = "period", "sent", "promised", "95% interval", "delivered", "95% interval"
        title = f"Promised {figure(self.promised.estimate)}, and delivered {self.delivered.text()}"
        return [Block(title, header, rows, notes)]


def backtest(
    campaign: Campaign,
    incentive: Incentive,
    budget: Budget | None = None,
    *,
    last: int = 8,
    method: str | Method = "auto",
    seed: int = 0,
) -> Backtest:
    """Replay a log's periods: `run` on those before each, and judge its plan on the period itself.

    Args:
        campaign: A log with a `period`.
        incentive: A `Coupon` or `Cash`.
        budget: The limits, in each period.
        last: How many of the latest periods to replay. Each takes a fit.
        method: A method, or its name.
        seed: Sets the folds, and breaks ties.

    Returns:
        The profit promised and delivered, in each period and in all.

    Examples:
        >>> log = shop.log.with_columns(week=pl.int_range(pl.len()) % 3)
        >>> weeks = tl.Campaign(log, treatment="group", outcome="bought", ignore="redeemed", period="week")
        >>> [one.period for one in tl.backtest(weeks, coupon, method=tl.Auto("fast")).periods]
        ['1', '2']
    """
    if not declared(campaign).roles.period or len(campaign.periods) < 2 or last < 1:
        raise InputError(
            "A backtest replays later periods from earlier ones. Give a --period with two or more."
        )
    check_terms(incentive, budget := budget or Budget(), campaign)
    with listening():
        study = Study.of(campaign, seed, None, incentive, budget.columns)
        nuisance, periods = Auto("fast").fit_study(study), study.log.periods
        valuation = Valuation.of(nuisance, incentive, Budget(offers=budget.offers), seed)
        replay = _Replay(campaign, incentive, budget, chosen_method(method), seed, periods)
        offer, summaries = np.zeros(campaign.table.read([]).total(len) + 1, np.int8), {}
        places = [place for place in range(1, len(periods)) if periods.usable[place]][-last:]
        with progress("Replaying", len(places)) as step:
            for place in places:
                try:
                    with silenced():
                        summary = summaries[place] = replay.summary(place)
                except InputError as error:
                    if place == places[-1] and not summaries:
                        raise
                    notice(f"Period {periods.labels[place]!r} is not replayed. {error}")
                else:
                    assert summary.plan is not None
                    sent = (
                        summary.plan.decisions.filter(pl.col("send"))
                        .map(lambda f: f["row", "offer"])
                        .collect()
                    )
                    numbers = {label: 1 + number for number, label in enumerate(valuation.offers)}
                    offer[sent["row"]] = sent["offer"].replace_strict(numbers, return_dtype=pl.Int8)
                step(1)
        return _judged(
            ScoredLog.of(nuisance, study, proof=Proof.each_alone(periods)), valuation, offer, summaries
        )


def _judged(log: ScoredLog, valuation: Valuation, offer: Array, summaries: dict[int, Summary]) -> Backtest:
    """`offer` has the plans' decisions, by each row's position."""
    periods, steps = log.assignment.periods, Evaluator(log, valuation, Limits()).steps["profit"]

    def earned(batch: Batch) -> Columns:
        return Valued(batch, valuation).earned("plan", offer[unpack(batch.frame, ROW)], "profit")

    def total(moments: Moments) -> Estimate:
        return moments.gain(Score("profit", "plan"), steps, None) * float(moments.sums[0])

    by_period = log.moments_by(earned, lambda batch: periods.of_rows(batch.rows))
    rounds = [
        Round(
            periods.labels[p],
            one.rows,
            one.sent,
            one.verdict,
            one.total("profit"),
            total(by_period[p]) if one.sent else ZERO,
        )
        for p, one in summaries.items()
    ]
    return Backtest(rounds, total(log.moments(earned)))


@dataclass(frozen=True)
class _Replay:
    campaign: Campaign
    incentive: Incentive
    budget: Budget
    method: Method
    seed: int
    periods: Periods

    def summary(self, place: int) -> Summary:
        """What `run` would have said on the eve of a period, with those of its offers that were known."""
        campaign, periods, incentive, budget = self.campaign, self.periods, self.incentive, self.budget
        roles, table = campaign.roles, campaign.rows_of(periods.labels[:place])
        if roles.later:  # The latest periods had not been followed up yet, as the log's own have not.
            lag = int(np.argmax(periods.followed[::-1] > 0))
            column, later = table.find([str(roles.period), roles.later])
            known, reading = periods.order[place - 1 - lag] if place > lag else -1.0, table.reading
            table = table.changed(
                [column, later],
                lambda f: f.with_columns(
                    f[later].set(spelled.order(spelled.labels(f[column], reading)) > known, None)
                ),
            )
        if not roles.dose and not periods.tested.all():
            offers = np.array(campaign.arms.offers)
            seen = offers[periods.tested[:place].any(axis=0)].tolist()
            usable = [name for name in offers[periods.tested[place]].tolist() if name in seen]
            if not (usable := [name for name in usable if not budget.offers or name in budget.offers]):
                raise InputError("None of its offers had been tested before.")
            named = [campaign.arms.control, *seen]
            roles = replace(roles, offers=seen, propensity=_only(roles.propensity, seen))
            incentive = replace(
                incentive, cost=_only(incentive.cost, named), send_cost=_only(incentive.send_cost, named)
            )
            budget = replace(
                budget, offers=usable, cap=_only(budget.cap, usable), eligible=_only(budget.eligible, usable)
            )
        audience = campaign.rows_of([periods.labels[place]])
        job = Job.fitted(
            Campaign.like(table, roles), incentive, audience, self.method, self.seed, budget.columns
        )
        return job.conclude(incentive, budget, accept_shift=True)


def _only(given: T, labels: Sequence[str]) -> T:
    """A setting by offer, for just some of them."""
    if not isinstance(given, Mapping):
        return given
    kept = {label.lower() for label in labels}
    return {name: value for name, value in given.items() if str(name).strip().lower() in kept}  # type: ignore[return-value]
