"""The plan in words: a few segments that stand in for the model."""

from __future__ import annotations

import datetime as dt
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.campaign import Campaign
from truelift.campaigns.observing import WEIGHT
from truelift.display import Block, Form, Shown, figure, percent
from truelift.economics import Incentive
from truelift.encoding.features import Encoder, Features
from truelift.evaluation.curves import Outcome
from truelift.evaluation.evaluator import Valued
from truelift.evaluation.moments import PER_THOUSAND, ZERO, Columns, Estimate, Score, plain, tabulated
from truelift.evaluation.profit import Evaluation, evaluate
from truelift.evaluation.scored import Batch
from truelift.feedback import InputError
from truelift.hashing import hash_rows
from truelift.means import Means, guardrail
from truelift.models.model import Model
from truelift.policy.audience import output
from truelift.policy.budget import Budget
from truelift.policy.planning import Plan
from truelift.policy.valuation import amounts as amounts_in
from truelift.segments.profile import Trait, profile
from truelift.segments.tree import Segment, as_sql, grow, offers_by_rule
from truelift.spelling import ages
from truelift.spelling.values import Reading
from truelift.tables.shards import unpack
from truelift.tables.table import Source, open_table

_TEACHING_ROWS = 20_000
_SHOWN = 6
_MOST_CHOICES = 10_000


@dataclass(frozen=True, repr=False)
class Rules(Shown):
    """Segments to send to, with held-out profit a row of the log. `shortfall` is the model's minus theirs.

    `profile` lists features by how well they separate coupon buyers from always buyers. `guardrails` has what
    the segments add to each.

    Examples:
        >>> tl.rules(model, campaign, coupon).apply(shop.audience).columns
        ['row', 'send', 'offer']
    """

    segments: list[Segment]
    offers: list[str]
    profit: Estimate
    model_profit: Estimate
    shortfall: Estimate
    profile: list[Trait]
    guardrails: dict[str, Estimate]
    as_of: str | None = None

    def sql(self, table: str = "audience", dialect: str = "standard") -> str:
        """A query in `dialect` for the chosen rows of `table`, with each one's offer as `truelift_offer`."""
        return as_sql(self.segments, self.offers, table, dialect, self.as_of)

    def at(self, as_of: str | dt.date) -> Rules:
        """The same rules, counting ages from another column or date than the log's."""
        return replace(self, as_of=ages.as_of_text(as_of))

    def apply(self, audience: Source, reading: Reading | None = None) -> Any:
        """`row`, `send` and `offer` for each row of an `audience`. `reading` settles what is ambiguous."""
        columns, as_of = [c.column for segment in self.segments for c in segment.conditions], self.as_of
        names = Encoder(columns, as_of).inputs
        table = open_table(audience, names, reading)
        segments, labels, spelling = self.segments, pl.Series([None, *self.offers]), table.reading

        def decide(frame: pl.DataFrame) -> pl.DataFrame:
            offer = offers_by_rule(segments, frame, spelling, as_of)
            return output(frame, [], {"send": offer > 0, "offer": labels.gather(offer)})

        return table.read(names).map(decide).deliver(table.kind)

    def to_dict(self) -> dict[str, Any]:
        shown = [{"rule": str(s), "share": s.share, "offer": self.offers[s.offer - 1]} for s in self.segments]
        figures = {
            name: getattr(self, name)
            for name in ("profit", "model_profit", "shortfall", "profile", "guardrails")
        }
        return {"segments": shown} | plain(figures)

    def lines(self, rows: str = "rows") -> list[str]:
        offer = "Send {!r} to: " if len(self.offers) > 1 else "Send to: "
        lines = [
            f"{offer.format(self.offers[s.offer - 1])}{s} ({percent(s.share)} of {rows})"
            for s in self.segments
        ]
        return lines or ["No whole segment both pays and fits the budget."]

    def profit_block(self, scale: float = 1000, unit: str = PER_THOUSAND, form: Form = figure) -> Block:
        profits = {"Rules made this way": self.profit, "The full model": self.model_profit}
        notes = self.harms(scale)
        return tabulated(
            "Held-out profit", profits | {"Difference": self.shortfall}, scale, unit, notes, form
        )

    def harms(self, scale: float) -> list[str]:
        return [
            f"The rules add {(harm * scale).text()} to {name!r}." for name, harm in self.guardrails.items()
        ]

    def profile_block(self) -> Block:
        header = "", *(name.replace("_", " ") for name in self.profile[0].by_stratum), "separation"
        rows = [(t.name, *t.by_stratum.values(), f"{t.separation:+.2f}") for t in self.profile[:_SHOWN]]
        note = (
            "Medians and shares, by the model. Separation: coupon buyers minus always buyers, in "
            "standard deviations."
        )
        return Block("Who is in each stratum", header, rows, [note])

    def blocks(self) -> list[Block]:
        blocks = [Block("Rules", notes=self.lines()), self.profit_block()]
        return [*blocks, self.profile_block()] if self.profile else blocks


def rules(
    model: Model,
    campaign: Campaign | Source,
    incentive: Incentive,
    budget: Budget | None = None,
    *,
    depth: int = 3,
    seed: int = 0,
    reading: Reading | None = None,
) -> Rules:
    """A few segments that imitate the plan.

    Args:
        model: A fitted model.
        campaign: The log it was fitted on, or any other. A bare table takes the model's roles.
        incentive: A `Coupon` or `Cash`.
        budget: The limits, applied to the log's rows. A cap for each user is refused.
        depth: The most conditions in a segment, from 1 to 6.
        seed: Breaks ties.
        reading: Settles what a file leaves ambiguous.

    Returns:
        The segments, and their held-out profit beside the model's.

    Examples:
        >>> all(len(s.conditions) <= 2 for s in tl.rules(model, campaign, coupon, depth=2).segments)
        True
    """
    if not 1 <= depth <= 6:
        raise InputError(f"--depth must be from 1 to 6; got {depth}.")
    if budget and budget.constraints:
        raise InputError(
            f"A few segments cannot keep {budget.constraints[0]}. Use `plan`; or leave it out, and apply the "
            "rules to just the rows that may get an offer."
        )
    if budget and budget.per_user:
        raise InputError("A rule looks at one row, so it cannot keep --per-user. Leave that out.")
    return rules_of(evaluate(model, campaign, incentive, budget, seed=seed, reading=reading), depth)


def rules_of(evaluation: Evaluation, depth: int = 3, plan: Plan | None = None) -> Rules:
    """Each fold is judged by rules that imitate the fit that never saw it. A losing plan has none.

    Given a `plan` for an audience, they describe that audience, and keep to the plan's limits in it.
    """
    evaluator, model = evaluation.evaluator, evaluation.evaluator.log.model
    log, valuation, cutoffs, limits = evaluator.log, evaluator.valuation, evaluator.cutoffs, evaluator.limits
    columns, ranking, planned = model.layout.encoder.binned, model.ranking, evaluation.mix.planned
    some, everyone = log.sample[log.sample.thinned(_TEACHING_ROWS)], log.sample.rows.weight.sum()
    x, amounts, people = some.rows.x, Valued(some, valuation).prospects.amounts, some.rows.weight
    shadow_price, threshold = np.mean([(c.shadow_price, c.threshold) for c in cutoffs.cutoffs], axis=0)
    if for_audience := plan and not plan.held_out:
        sample, cutoff = plan.audience.sample.head(_TEACHING_ROWS), plan.policy.rule.cutoff
        x, amounts = Features.of(sample), amounts_in(sample, valuation.incentive, plan.source.reading)
        people = unpack(sample, WEIGHT) if WEIGHT in sample.columns else np.ones(len(sample))
        shadow_price, threshold = cutoff.shadow_price, cutoff.threshold
    if plan:
        limits, everyone = plan.limits, plan.rows
    room = np.array([limits.sends, limits.spend, *limits.guardrails.values()]) / everyone

    def imitate(means: Means) -> list[Segment]:
        if evaluation.verdict == "do_not_send":
            return []
        money = valuation.money(means, amounts)
        # Squashed around the cut-off, so that splits go where the decision changes.
        worth = money.profit - shadow_price * money.spend - valuation.guardrail_charge(means) - threshold
        leaves = grow(columns, x.bins, np.tanh(worth / (np.median(abs(worth)) + 1e-300)), depth, people)
        members = np.array([leaf.among(columns, x.bins) for leaf in leaves]) * people / people.sum()
        profit, spend = members @ money.profit, members @ money.spend
        profit[profit < (valuation.budget.min_roi or 0) * spend] = 0
        sends = np.broadcast_to([[leaf.share] for leaf in leaves], spend.shape)
        harms = (members @ valuation.accounts.harm(means, name) for name in limits.guardrails)
        offers = _best_leaves(profit, np.array([sends, spend, *harms]), room)
        offered = [replace(leaf, offer=offer) for leaf, offer in zip(leaves, offers, strict=True) if offer]
        return _merged(offered)

    predictions = model.by_fit(x)
    by_fold = [imitate(predicted) for predicted in predictions]

    def stands_for(segment: Segment) -> float:
        """How many of the sends to be made each of the log's in a segment counts for."""
        if not for_audience:
            return planned
        return segment.share / max(
            np.average(segment.among(columns, some.rows.x.bins), weights=some.people), 1e-3
        )

    harms = {name: guardrail(place) for place, name in enumerate(valuation.menu.guardrails)}
    steps = {metric: evaluator.steps[metric] for metric in ("profit", *harms.values())}
    factors = [list(map(stands_for, segments)) for segments in by_fold]

    def earned(batch: Batch) -> Columns:
        valued, by_rule, factor = (
            Valued(batch, valuation),
            np.zeros(len(batch), np.int8),
            np.zeros(len(batch)),
        )
        for members, segments, counts in zip(batch.folds, by_fold, factors, strict=True):
            bins = batch.rows.x.bins.take(members, axis=0)
            for segment, count in zip(segments, counts, strict=True):
                inside = members[segment.among(columns, bins)]
                by_rule[inside], factor[inside] = segment.offer, count
        candidates = valued.candidates(ranking)
        found = valued.earned("everyone", candidates.best(0.0, None)[0], *steps)
        for name, offer, scale in (
            ("rules", by_rule, factor),
            ("model", cutoffs.decide(candidates, batch), planned),
        ):
            found |= {
                score: scale * column for score, column in valued.earned(name, offer, "sent", *steps).items()
            }
        return found

    moments = log.moments(earned)
    by_rule, by_model = (Outcome.read(moments, name, steps, "everyone") for name in ("rules", "model"))
    profit, full = by_rule.profit, by_model.profit
    means = Means(model.quantities, np.mean([fit.values for fit in predictions], axis=0))
    segments = imitate(means) if profit.high >= 0 else []
    return Rules(
        segments,
        valuation.offers,
        profit if segments else ZERO,
        full if evaluation.mix.explored else evaluation.profit,
        moments.mean({Score("profit", "model"): 1.0, Score("profit", "rules"): -1.0}) if segments else full,
        [] if means.numeric else profile(columns, x.bins, means, people),
        {name: by_rule.metrics[metric] for name, metric in harms.items() if segments},
        model.layout.encoder.as_of,
    )


def _best_leaves(profit: Array, uses: Array, room: Array) -> list[int]:
    """The offer for each leaf, or 0, that earns most within the `room` under each limit.

    `uses` is shaped (limits, leaves, offers). It is a knapsack, filled a leaf at a time. Where the ways to
    fill it grow too many, only the best is kept of those that use about as much.
    """
    limited = np.isfinite(room)
    uses = uses[limited] / room[limited].clip(1e-12)[:, None, None]
    freed_later = np.cumsum(uses.min(axis=2).clip(max=0)[:, ::-1], axis=1)[:, ::-1] - uses.min(axis=2).clip(
        max=0
    )
    choices, earned, used = np.zeros((1, 0), np.int8), np.zeros(1), np.zeros((len(uses), 1))
    for leaf, gains in enumerate(profit):
        offers = np.r_[0, 1 + np.flatnonzero(gains > 0)]
        before, offer = np.arange(len(earned)).repeat(len(offers)), np.tile(offers, len(earned))
        earned = earned[before] + np.r_[0, gains][offer]
        used = used[:, before] + np.pad(uses[:, leaf], ((0, 0), (1, 0)))[:, offer]
        kept = np.flatnonzero((used + freed_later[:, [leaf]] <= 1 + 1e-9).all(axis=0))
        if len(kept) > _MOST_CHOICES:
            kept, cells = (
                kept[np.argsort(-earned[kept], kind="stable")],
                (_MOST_CHOICES / 4) ** (1 / max(len(uses), 1)),
            )
            cell = hash_rows(np.ceil(used[:, kept].T * cells).astype(np.int64))
            kept = kept[np.unique(cell, return_index=True)[1]]
        choices, earned, used = (
            np.column_stack([choices[before[kept]], offer[kept]]),
            earned[kept],
            used[:, kept],
        )
    return choices[earned.argmax()].tolist()


def _merged(segments: list[Segment]) -> list[Segment]:
    """Neighbouring leaves that get the same offer, as their parent."""
    merged: list[Segment] = []
    for segment in segments:
        while merged and merged[-1].offer == segment.offer and _siblings(merged[-1], segment):
            segment = Segment(segment.conditions[:-1], segment.share + merged.pop().share, segment.offer)
        merged.append(segment)
    return [segment.simplified() for segment in merged]


def _siblings(first: Segment, second: Segment) -> bool:
    pairs = zip(first.conditions[:-1], second.conditions[:-1], strict=True)
    return len(first.conditions) == len(second.conditions) and all(a is b for a, b in pairs)
