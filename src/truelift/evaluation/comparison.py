"""Anyone's scores or send lists, judged on the same log as each other and as the model."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from truelift.cells import Array
from truelift.data import values
from truelift.data.campaign import Campaign, declared
from truelift.data.roles import Arms, arm_keys
from truelift.data.shards import ROW, unpack
from truelift.display import Block, Shown, percent
from truelift.economics import Incentive
from truelift.evaluation.heldout import Piece
from truelift.evaluation.moments import Estimate, plain
from truelift.evaluation.policies import Judge, judged, sample_limits
from truelift.evaluation.profit import Outcome, plan_cutoffs
from truelift.feedback import InputError, notice, quoted
from truelift.hashing import uniform
from truelift.models.fitting import fit_aside
from truelift.models.model import Model
from truelift.policy.audience import of_offer
from truelift.policy.budget import Budget, Limits
from truelift.policy.candidates import place_within

Columns: TypeAlias = Sequence[str] | Mapping[str, Any]
OWN = "truelift"


@dataclass(frozen=True, repr=False)
class Comparison(Shown):
    """Each plan's gain over sending nothing, and each pair's difference in profit: first minus second."""

    plans: dict[str, Outcome]
    differences: dict[tuple[str, str], Estimate]

    def to_dict(self) -> dict[str, Any]:
        return {
            "plans": {name: outcome.to_dict() for name, outcome in self.plans.items()},
            "differences": [
                {"first": a, "second": b, "profit": plain(d)} for (a, b), d in self.differences.items()
            ],
        }

    def blocks(self) -> list[Block]:
        header = "per 1,000 rows", "95% interval"
        plans = [(n, percent(o.share_sent), *(o.profit * 1000).cells()) for n, o in self.plans.items()]
        pairs = [(f"{a} minus {b}", *(gap * 1000).cells()) for (a, b), gap in self.differences.items()]
        return [
            Block("Held-out profit", ("", "sent", *header), plans),
            Block("Paired differences", ("", *header), pairs),
        ]


def compare(
    campaign: Campaign,
    incentive: Incentive,
    budget: Budget | None = None,
    *,
    scores: Columns = (),
    sends: Columns = (),
    model: Model | None = None,
    seed: int = 0,
) -> Comparison:
    """Judge other tools' scores and business rules beside the model's plan, with paired intervals.

    Scores must not have been fitted on this log's outcomes: nothing here can undo that.

    Args:
        campaign: The log and its roles.
        incentive: A `Coupon` or `Cash`.
        budget: The highest scores are sent until it is used up. With none, those above zero are.
        scores: Columns of the log, or a mapping from a name to one value for each of its rows.
        sends: The same for decisions, taken as they are: yes or no, or an offer's label.
        model: Reuse a fitted model. Otherwise one is fitted, without those columns.
        seed: Sets the folds and breaks ties.
    """
    scores, sends = ([given] if isinstance(given, str) else given for given in (scores, sends))
    names = [OWN, *scores, *sends]
    if len(names) < 2 or len(set(names)) < len(names):
        raise InputError(f"Give at least one --score or --send column, each once, and none named {OWN}.")
    arrays = {
        n: pl.Series(n, v)
        for given in (scores, sends)
        if isinstance(given, Mapping)
        for n, v in given.items()
    }
    if odd := [n for n, own in arrays.items() if len(own) != campaign.table.read([]).total(len)]:
        raise InputError(f"{quoted(odd)} needs exactly one value for each row of the log.")
    columns = [name for name in names[1:] if name not in arrays]
    declared(campaign).table.find(columns)
    model = model or fit_aside(campaign.without(columns), seed=seed)
    held, judge = judged(model, campaign, incentive, budget, seed, carry=columns)
    rivals = _Rivals(judge, model.layout.arms, arrays)
    limits, cutoffs, ranking = sample_limits(held, judge), plan_cutoffs(held, judge), model.ranking
    bars = {name: rivals.bar(held.sample, name, limits) for name in scores}

    def earned(piece: Piece) -> dict[Hashable, Array]:
        decisions = {OWN: cutoffs.decide(judge.candidates(piece, ranking), piece.rows.fold)}
        decisions |= {name: rivals.by_score(piece, name, bar) for name, bar in bars.items()}
        decisions |= {name: rivals.as_given(piece, name) for name in sends}
        ledger = judge.ledger(piece)
        return {
            (n, metric): ledger.of(offer, metric)
            for n, offer in decisions.items()
            for metric in Outcome.METRICS
        }

    moments = held.moments(earned)
    plans = {name: Outcome.read(moments, name) for name in names}
    if over := [n for n in sends if plans[n].share_sent * len(held.sample) > 1.01 * limits.sends]:
        notice(f"{quoted(over)} sends to more rows than the budget allows, and is judged as it is.")
    gaps = {
        (a, b): moments.mean({(a, "profit"): 1.0, (b, "profit"): -1.0}) for a, b in combinations(names, 2)
    }
    return Comparison(plans, gaps)


@dataclass(frozen=True)
class _Rivals:
    judge: Judge
    arms: Arms
    arrays: dict[str, pl.Series]

    def _column(self, piece: Piece, name: str) -> pl.Series:
        return (
            self.arrays[name].gather(unpack(piece.frame, ROW) - 1)
            if name in self.arrays
            else piece.frame[name]
        )

    def _ranked(self, piece: Piece, name: str) -> tuple[Array, Array, Array]:
        """Each row's score, its luck in a tie, and the offer that the model would give it."""
        valuation = self.judge.valuation
        score = values.numbers(self._column(piece, name), self.judge.reading).fill_null(-np.inf).to_numpy()
        luck = uniform(piece.rows.key, valuation.seed, "ties")
        if cap := valuation.budget.per_user:
            order = np.lexsort((luck, score)).argsort()
            score = np.where(place_within(piece.rows.cluster, order) < cap, score, -np.inf)
        return (
            score,
            luck,
            valuation.money(piece.predicted, self.judge.amounts(piece)).profit.argmax(axis=1) + 1,
        )

    def bar(self, sample: Piece, name: str, limits: Limits) -> tuple[float, float]:
        """The score and luck of the best row that does not fit."""
        if limits.sends == limits.spend == math.inf:
            return 0.0, 1.0
        score, luck, offer = self._ranked(sample, name)
        order = np.lexsort((luck, score))[::-1]
        spend = of_offer(
            self.judge.valuation.money(sample.predicted, self.judge.amounts(sample)).spend, offer
        )
        fits = int(min(limits.sends, int((spend[order].cumsum() <= limits.spend).sum())))
        return (score[order[fits]], luck[order[fits]]) if fits < len(order) else (-np.inf, 1.0)

    def by_score(self, piece: Piece, name: str, bar: tuple[float, float]) -> Array:
        score, luck, offer = self._ranked(piece, name)
        return offer * ((score > bar[0]) | ((score == bar[0]) & (luck > bar[1]) & (score > -np.inf)))

    def as_given(self, piece: Piece, name: str) -> Array:
        column = self._column(piece, name)
        plain_words = {"": 0, "0": 0} | ({"1": 1} if len(self.arms.offers) == 1 else {})
        offer = self.arms.numbers(column).fill_null(
            arm_keys(column).replace_strict(plain_words, default=None)
        )
        if offer.has_nulls():
            fix = f"Write no, or one of {quoted(self.arms.offers, 20)}."
            values.refuse_values(column, column.filter(offer.is_null()).unique(), "decisions", fix)
        return offer.to_numpy()
