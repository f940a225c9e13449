"""The plan in words: a few segments that stand in for the model, and who is in each stratum."""

from __future__ import annotations

import datetime as dt
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.campaign import Campaign
from truelift.display import Block, Shown, figure, percent
from truelift.economics import Incentive
from truelift.encoding.features import MISSING, OTHER, Column, Encoder
from truelift.encoding.rows import FOLDS
from truelift.evaluation.curves import learned_mean
from truelift.evaluation.evaluator import Evaluator
from truelift.evaluation.moments import ZERO, Estimate, plain
from truelift.evaluation.profit import Evaluation, evaluation_of
from truelift.evaluation.scored import Batch
from truelift.feedback import InputError
from truelift.five_strata import identify
from truelift.means import Means
from truelift.models.engine.shapes import Axis
from truelift.models.model import Model
from truelift.policy.audience import output
from truelift.policy.budget import Budget
from truelift.segments.tree import Segment, as_sql, grow, offers_by_rule
from truelift.spelling import ages
from truelift.spelling.values import Reading
from truelift.tables.table import Source, open_table

_TEACHING_ROWS = 20_000
_SHOWN = 6


@dataclass(frozen=True)
class Trait:
    """A feature in each stratum: its median, or the share that has its most telling label.

    `separation` is how far coupon buyers sit above always buyers in it, in standard deviations.
    """

    name: str
    by_stratum: dict[str, str]
    separation: float


@dataclass(frozen=True, repr=False)
class Rules(Shown):
    """Segments to send to, with held-out profit a row of the log. `shortfall` is the model's minus theirs.

    `profile` lists features by how well they separate coupon buyers from always buyers.
    """

    segments: list[Segment]
    offers: list[str]
    profit: Estimate
    model_profit: Estimate
    shortfall: Estimate
    profile: list[Trait]
    as_of: str | None = None

    def sql(self, table: str = "audience", dialect: str = "standard") -> str:
        """A query for the chosen rows, with each one's offer as `truelift_offer`."""
        return as_sql(self.segments, self.offers, table, dialect, self.as_of)

    def at(self, as_of: str | dt.date) -> Rules:
        """The same rules, counting ages from another column or date than the log's."""
        return replace(self, as_of=ages.as_of_text(as_of))

    def apply(self, audience: Source, reading: Reading | None = None) -> Any:
        """`row`, `send` and `offer` for each row of a table."""
        columns, as_of = [c.column for segment in self.segments for c in segment.conditions], self.as_of
        names = Encoder(columns, as_of).inputs
        table = open_table(audience, names, reading)
        segments, labels, spelling = self.segments, pl.Series([None, *self.offers]), table.reading

        def decide(frame: pl.DataFrame) -> pl.DataFrame:
            offer = offers_by_rule(segments, frame, spelling, as_of)
            return output(frame, [], {"send": offer > 0, "offer": labels.gather(offer)})

        return table.read(names).map(decide).deliver(table.kind)

    def to_dict(self) -> dict[str, Any]:
        return {
            "segments": [
                {"rule": str(s), "share": s.share, "offer": self.offers[s.offer - 1]} for s in self.segments
            ],
            **{name: plain(getattr(self, name)) for name in ("profit", "model_profit", "shortfall")},
            "profile": [vars(trait) for trait in self.profile],
        }

    def lines(self) -> list[str]:
        offer = "Send {!r} to: " if len(self.offers) > 1 else "Send to: "
        lines = [
            f"{offer.format(self.offers[s.offer - 1])}{s} ({percent(s.share)} of rows)" for s in self.segments
        ]
        return lines or ["No whole segment both pays and fits the budget."]

    def profit_block(self, scale: float = 1000, unit: str = "per 1,000 rows") -> Block:
        figures = {
            "Rules made this way": self.profit,
            "The full model": self.model_profit,
            "Difference": self.shortfall,
        }
        rows = [(name, *(value * scale).cells()) for name, value in figures.items()]
        return Block("Held-out profit", ("", unit, "95% interval"), rows)

    def profile_block(self) -> Block:
        header = "", *(name.replace("_", " ") for name in self.profile[0].by_stratum), "separation"
        rows = [(t.name, *t.by_stratum.values(), f"{t.separation:+.2f}") for t in self.profile[:_SHOWN]]
        note = (
            "Medians and shares, by the model. Separation: coupon buyers minus always buyers, in "
            "standard deviations."
        )
        return Block("Who is in each stratum", header, rows, [note])

    def blocks(self) -> list[Block]:
        return [
            Block("Rules", notes=self.lines()),
            self.profit_block(),
            *([self.profile_block()] if self.profile else []),
        ]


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
    """A few segments that imitate the plan, each with at most `depth` conditions.

    The other arguments are those of `evaluate`.
    """
    if not 1 <= depth <= 6:
        raise InputError(f"--depth must be from 1 to 6; got {depth}.")
    if budget and budget.per_user:
        raise InputError("A rule looks at one row, so it cannot keep --per-user. Leave that out.")
    return rules_of(evaluation_of(Evaluator.of(model, campaign, incentive, budget, seed, reading)), depth)


def rules_of(evaluation: Evaluation, depth: int = 3) -> Rules:
    """Each fold is judged by rules that imitate the fit that never saw it. A losing plan has none."""
    evaluator, model = evaluation.evaluator, evaluation.evaluator.log.model
    log, valuer, cutoffs, limits = evaluator.log, evaluator.valuer, evaluator.cutoffs, evaluator.limits
    columns, ranking, planned = model.layout.encoder.binned, model.ranking, evaluation.mix.planned
    some = Batch(log.sample.frame.gather_every(len(log.sample) // _TEACHING_ROWS + 1), log.sample.offers)
    x, amounts, people = some.rows.x, valuer.prospects(some).amounts, some.rows.weight
    room = np.array([limits.sends, limits.spend]) / log.sample.rows.weight.sum()
    price, bar = np.mean([(cutoff.shadow_price, cutoff.threshold) for cutoff in cutoffs.cutoffs], axis=0)

    def imitate(means: Means) -> list[Segment]:
        if evaluation.verdict == "do_not_send":
            return []
        money = valuer.valuation.money(means, amounts)
        # Squashed around the cut-off, so that splits go where the decision changes.
        worth = money.profit - price * money.spend - bar
        leaves = grow(columns, x.bins, np.tanh(worth / (np.median(abs(worth)) + 1e-300)), depth, people)
        members = np.array([leaf.among(columns, x.bins) for leaf in leaves]) * people / people.sum()
        profit, spend = members @ money.profit, members @ money.spend
        profit[profit < (valuer.valuation.budget.min_roi or 0) * spend] = 0
        offers = _best_leaves(profit, spend, np.array([leaf.share for leaf in leaves]), room)
        return _merged(
            [replace(leaf, offer=offer) for leaf, offer in zip(leaves, offers, strict=True) if offer]
        )

    predictions = model.by_fit(x)
    by_fold = [imitate(predicted) for predicted in predictions]

    def earned(batch: Batch) -> dict[Hashable, Array]:
        rows, scores, offer = batch.rows, valuer.scores(batch), np.zeros(len(batch), np.int8)
        for fold in range(FOLDS):
            for segment in by_fold[fold]:
                offer[(rows.fold == fold) & segment.among(columns, rows.x.bins)] = segment.offer
        candidates = valuer.candidates(batch, ranking)
        plans = {
            "rules": offer,
            "model": cutoffs.decide(candidates, rows.fold),
            "everyone": candidates.best(0.0, None)[0],
        }
        return {
            (name, metric): value * (1 if name == "everyone" else planned)
            for name, chosen in plans.items()
            for metric, value in scores.under(chosen).items()
        }

    moments, means = (
        log.moments(earned),
        Means(model.quantities, np.mean([fit.values for fit in predictions], axis=0)),
    )
    profit, full = (
        learned_mean(moments, name, "profit", "everyone", evaluator.steps) for name in ("rules", "model")
    )
    segments = imitate(means) if profit.high >= 0 else []
    return Rules(
        segments,
        model.offers,
        profit if segments else ZERO,
        full if evaluation.mix.explored else evaluation.profit,
        moments.mean({("model", "profit"): 1.0, ("rules", "profit"): -1.0}) if segments else full,
        _profile(columns, x.bins, means, people),
        model.layout.encoder.as_of,
    )


def _best_leaves(profit: Array, spend: Array, shares: Array, room: Array) -> list[int]:
    """The offer for each leaf, or 0, that earns most within the `room` for rows and for money."""
    from scipy.optimize import LinearConstraint, milp

    leaves, offers = profit.shape
    if profit.max() <= 0:
        return [0] * leaves
    uses = np.array([shares.repeat(offers), spend.ravel()]) / room.clip(1e-12)[:, None]
    limits = LinearConstraint(np.vstack([uses, np.eye(leaves).repeat(offers, axis=1)]), ub=1 + 1e-9)
    chosen = milp(
        -profit.ravel() / profit.max(), constraints=limits, integrality=1, bounds=(0, profit.ravel() > 0)
    )
    return (chosen.x.reshape(leaves, offers).round() @ np.arange(1, offers + 1)).astype(int).tolist()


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


def _profile(columns: list[Column], bins: Array, means: Means, people: Array) -> list[Trait]:
    weights = {name: people * shares.mean(axis=1) for name, shares in identify(means).items()}
    weights = {name: own / own.sum() for name, own in weights.items() if own.mean() > 1e-9}
    if not {"coupon_buyer", "always_buyer"} <= weights.keys():
        return []
    traits = []
    for column, own in zip(columns, bins.T, strict=True):
        axis = Axis.of(column)
        spread = {name: np.bincount(own, weight, 256) for name, weight in weights.items()}
        gap = spread["coupon_buyer"] - spread["always_buyer"]
        if axis.scores is not None and column.size > 3:
            name, table = column.name, axis.scores
            shown = {stratum: _median(column, shares) for stratum, shares in spread.items()}
        else:
            telling = 2 if column.size == 3 and column.edges is not None else int(abs(gap).argmax())
            name, table = (_flag_name(column, telling), (np.arange(256) == telling) - axis.shares[telling])
            shown = {stratum: f"{shares[telling]:.0%}" for stratum, shares in spread.items()}
        traits.append(Trait(name, shown, float(gap @ table / max(np.sqrt(axis.shares @ table**2), 1e-9))))
    return sorted(traits, key=lambda trait: -abs(trait.separation))


def _flag_name(column: Column, place: int) -> str:
    if place == MISSING:
        return f"{column.name} is blank"
    if column.edges is not None:
        return f"{column.name} is {'yes' if column.is_flag else 'high' if place > 1 else 'given'}"
    return f"{column.name} is {'rare' if place == OTHER else (column.levels or [])[place - OTHER - 1]}"


def _median(column: Column, shares: Array) -> str:
    """The middle of the median's bin. In an end bin, its edge: rounded outward if values are whole."""
    edges, known = np.asarray(column.edges), shares[1 : column.size].cumsum()
    whole = (edges % 0.5 == 0).all()
    middles = [edges[0] - whole / 2, *(edges[1:] / 2 + edges[:-1] / 2), edges[-1] + whole / 2]
    value = float(middles[known.searchsorted(known[-1] / 2)])
    if column.kind == "date":
        return str(np.datetime64(int(value), "D"))
    return f"{value:,.0f}" if whole and abs(value) < 1e15 else figure(value)
