"""Anyone's scores or send lists, judged on the same log as each other and as the model."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, TypeAlias

import narwhals as nw
import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.campaign import Campaign, declared
from truelift.campaigns.roles import Arms, arm_keys
from truelift.display import Block, Shown, percent
from truelift.economics import Incentive
from truelift.encoding.rows import PERSON
from truelift.evaluation.evaluator import Evaluator, Valuer
from truelift.evaluation.moments import ZERO, Estimate, plain
from truelift.evaluation.profit import Outcome
from truelift.evaluation.scored import Batch
from truelift.feedback import InputError, notice, quoted
from truelift.hashing import uniform
from truelift.models.auto import Auto
from truelift.models.fitting import fit_aside
from truelift.models.model import Model
from truelift.policy.budget import Budget, Limits
from truelift.policy.candidates import of_offer, place_within
from truelift.policy.valuation import Valuation, check_terms
from truelift.spelling import values
from truelift.tables.shards import ROW, unpack
from truelift.tables.table import Table

Columns: TypeAlias = Sequence[str] | Mapping[str, Any]
_ASSUMED = "This assumes that no score or decision given was fitted on these rows' outcomes."
OWN, _EVERYONE = "truelift", ("everyone",)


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
            Block("Paired differences", ("", *header), pairs, [_ASSUMED]),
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
    """Evaluator other tools' scores and business rules beside the model's plan, with paired intervals.

    Scores must not have been fitted on this log's outcomes: nothing here can undo that.

    Args:
        campaign: The log and its roles.
        incentive: A `Coupon` or `Cash`.
        budget: The highest scores are sent until it is used up. With none, those above zero are.
        scores: Columns of the log, or a mapping from a name to one value for each of its rows. A pandas
            Series is aligned by its index where that holds the log's labels.
        sends: The same for decisions, taken as they are: yes or no, or an offer's label.
        model: Reuse a fitted model. Otherwise one is fitted, without those columns.
        seed: Sets the folds and breaks ties.
    """
    scores, sends = ([given] if isinstance(given, str) else given for given in (scores, sends))
    names = [OWN, *scores, *sends]
    if len(names) < 2 or len(set(names)) < len(names):
        raise InputError(f"Give at least one --score or --send column, each once, and none named {OWN}.")
    arrays = {
        n: _in_row_order(n, v, declared(campaign).table)
        for given in (scores, sends)
        if isinstance(given, Mapping)
        for n, v in given.items()
    }
    if odd := [n for n, own in arrays.items() if len(own) != campaign.table.read([]).total(len)]:
        raise InputError(f"{quoted(odd)} needs exactly one value for each row of the log.")
    columns = [name for name in names[1:] if name not in arrays]
    declared(campaign).table.find(columns)
    check_terms(incentive, budget, campaign.arms.offers, campaign.roles)
    model, study = fit_aside(campaign.without(columns), model, Auto(), seed, incentive, columns)
    evaluator = Evaluator.on(model, study, Valuation.of(model, incentive, budget, seed))
    log, valuer, limits, cutoffs = evaluator.log, evaluator.valuer, evaluator.limits, evaluator.cutoffs
    rivals, ranking = _Rivals(valuer, model.layout.arms, arrays), model.ranking
    bars = {name: rivals.bar(log.sample, name, limits) for name in scores}

    def earned(batch: Batch) -> dict[Hashable, Array]:
        candidates, table = valuer.candidates(batch, ranking), valuer.scores(batch)
        decisions: dict[Hashable, Array] = {OWN: cutoffs.decide(candidates, batch.rows.fold)}
        decisions |= {name: rivals.by_score(batch, name, bar) for name, bar in bars.items()}
        decisions |= {name: rivals.as_given(batch, name) for name in sends}
        decisions[_EVERYONE] = candidates.best(0.0, None)[0]
        found = {
            (n, metric): value
            for n, offer in decisions.items()
            for metric, value in table.under(offer).items()
        }
        return found | {
            ("gap", a, b): found[a, "profit"] - found[b, "profit"] for a, b in combinations(names, 2)
        }

    moments, steps = log.moments(earned), evaluator.steps
    plans = {name: Outcome.read(moments, name, _EVERYONE if name == OWN else name, steps) for name in names}
    if over := [n for n in sends if plans[n].share_sent * log.sample.rows.weight.sum() > 1.01 * limits.sends]:
        notice(f"{quoted(over)} sends to more rows than the budget allows, and is judged as it is.")

    def gap(first: str, second: str) -> Estimate:
        name, rare = ("gap", first, second), steps["profit"].either_way
        learned = name if first == OWN else None
        return ZERO if moments.is_zero(name) else moments.skewed_mean(name, rare, learned)

    return Comparison(plans, {pair: gap(*pair) for pair in combinations(names, 2)})


def _in_row_order(name: str, given: Any, table: Table) -> pl.Series:
    """Values for the log's rows. A pandas Series with the log's index, in another order, is aligned."""
    if nw.dependencies.is_pandas_series(given) and given.index.is_unique:
        rows = table.kind(pl.DataFrame({"row": range(1, min(len(given), table.read([]).total(len)) + 1)}))
        index = rows.index if nw.dependencies.is_pandas_dataframe(rows) else given.index
        given = given.reindex(index) if len(index) == len(given) and index.isin(given.index).all() else given
    return pl.Series(
        name, given.tolist() if isinstance(given, np.ndarray) and given.dtype == object else given
    )


@dataclass(frozen=True)
class _Rivals:
    valuer: Valuer
    arms: Arms
    arrays: dict[str, pl.Series]

    def _column(self, batch: Batch, name: str) -> pl.Series:
        return (
            self.arrays[name].gather(unpack(batch.frame, ROW) - 1)
            if name in self.arrays
            else batch.frame[name]
        )

    def _ranked(self, batch: Batch, name: str) -> tuple[Array, Array, Array]:
        """Each row's score, its luck in a tie, and the offer that the model would give it."""
        valuation = self.valuer.valuation
        score = values.numbers(self._column(batch, name), self.valuer.reading).fill_null(-np.inf).to_numpy()
        luck = uniform(batch.rows.key, valuation.seed, "ties")
        if cap := valuation.budget.per_user:
            order = np.lexsort((luck, score)).argsort()
            score = np.where(place_within(unpack(batch.frame, PERSON), order) < cap, score, -np.inf)
        return (
            score,
            luck,
            valuation.money(batch.predicted, self.valuer.prospects(batch).amounts).profit.argmax(axis=1) + 1,
        )

    def bar(self, sample: Batch, name: str, limits: Limits) -> tuple[float, float]:
        """The score and luck of the best row that does not fit."""
        if limits.sends == limits.spend == math.inf:
            return 0.0, 1.0
        score, luck, offer = self._ranked(sample, name)
        order = np.lexsort((luck, score))[::-1]
        spend = of_offer(
            self.valuer.valuation.money(sample.predicted, self.valuer.prospects(sample).amounts).spend, offer
        )
        people = sample.rows.weight[order]
        fits = np.count_nonzero(
            (people.cumsum() <= limits.sends) & ((people * spend[order]).cumsum() <= limits.spend)
        )
        return (score[order[fits]], luck[order[fits]]) if fits < len(order) else (-np.inf, 1.0)

    def by_score(self, batch: Batch, name: str, bar: tuple[float, float]) -> Array:
        score, luck, offer = self._ranked(batch, name)
        return offer * ((score > bar[0]) | ((score == bar[0]) & (luck > bar[1]) & (score > -np.inf)))

    def as_given(self, batch: Batch, name: str) -> Array:
        column = self._column(batch, name)
        plain_words = {"": 0, "0": 0} | ({"1": 1} if len(self.arms.offers) == 1 else {})
        offer = self.arms.numbers(column).fill_null(
            arm_keys(column).replace_strict(plain_words, default=None)
        )
        if offer.has_nulls():
            fix = f"Write no, or one of {quoted(self.arms.offers, 20)}."
            values.refuse_values(column, column.filter(offer.is_null()).unique(), "decisions", fix)
        return offer.to_numpy()
