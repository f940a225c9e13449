"""Anyone's scores or send lists, judged on the same log as each other and as the model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any, TypeAlias

import narwhals as nw
import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.arms import Arms, arm_keys
from truelift.campaigns.campaign import Campaign, declared
from truelift.display import Block, Shown, percent
from truelift.economics import Incentive
from truelift.evaluation.areas import Areas, areas, areas_block, by_uplift
from truelift.evaluation.contest import Contender
from truelift.evaluation.curves import Outcome
from truelift.evaluation.evaluator import Evaluator, Valued
from truelift.evaluation.moments import PER_THOUSAND, Columns, Estimate, Score, plain, tabulated
from truelift.evaluation.scored import Batch, ScoredLog
from truelift.feedback import InputError, notice, quoted
from truelift.menu import Menu
from truelift.models.auto import Auto
from truelift.models.fitting import fit_aside
from truelift.models.model import Model
from truelift.policy.allocation import solve
from truelift.policy.budget import Budget, Limits
from truelift.policy.candidates import Candidates, of_offer, untied
from truelift.policy.terms import check_terms
from truelift.policy.valuation import Valuation
from truelift.spelling import values
from truelift.tables.shards import ROW, LocalShards, unpack
from truelift.tables.table import Table

Given: TypeAlias = Sequence[str] | Mapping[str, Any]
_ASSUMED = "This assumes that no score or decision given was fitted on these rows' outcomes."
_MODEL, _EVERYONE = "truelift", Contender("everyone")


@dataclass(frozen=True, repr=False)
class Comparison(Shown):
    """The `plans`' gains over sending nothing, and each pair's `differences` in profit: first minus second.

    `areas` says how well the model's uplift, and each score, ranks the rows.

    Examples:
        >>> list(tl.compare(campaign, coupon, sends={"all": np.ones(4000, int)}, model=model).differences)
        [('truelift', 'all')]
    """

    plans: dict[str, Outcome]
    differences: dict[tuple[str, str], Estimate]
    areas: dict[str, Areas]

    def to_dict(self) -> dict[str, Any]:
        gaps = [{"first": a, "second": b, "profit": gap} for (a, b), gap in self.differences.items()]
        return plain({"plans": self.plans, "differences": gaps, "areas": self.areas})

    def blocks(self) -> list[Block]:
        plans = [(n, percent(o.share_sent), *(o.profit * 1000).cells()) for n, o in self.plans.items()]
        pairs = {f"{first} minus {second}": gap for (first, second), gap in self.differences.items()}
        return [
            Block("Held-out profit", ("", "sent", PER_THOUSAND, "95% interval"), plans),
            tabulated("Paired differences", pairs, notes=[_ASSUMED]),
            areas_block(self.areas),
        ]


def compare(
    campaign: Campaign,
    incentive: Incentive,
    budget: Budget | None = None,
    *,
    scores: Given = (),
    sends: Given = (),
    model: Model | None = None,
    seed: int = 0,
) -> Comparison:
    """Judge other tools' scores and business rules beside the model's plan, with paired intervals.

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

    Returns:
        The held-out gain of each, and of the model's plan as `truelift`, with their differences.

    Examples:
        >>> recency = {"recency": shop.log["days_since_order"]}
        >>> list(tl.compare(campaign, coupon, tl.Budget(share=0.2), scores=recency, model=model).plans)
        ['truelift', 'recency']
    """
    scores, sends = ([given] if isinstance(given, str) else given for given in (scores, sends))
    names = [_MODEL, *scores, *sends]
    if len(names) < 2 or len(set(names)) < len(names):
        raise InputError(f"Give at least one --score or --send column, each once, and none named {_MODEL}.")
    table = declared(campaign).table
    mappings = [given for given in (scores, sends) if isinstance(given, Mapping)]
    arrays = {name: _in_row_order(name, given[name], table) for given in mappings for name in given}
    if odd := [name for name, array in arrays.items() if len(array) != table.read([]).total(len)]:
        raise InputError(f"{quoted(odd)} needs exactly one value for each row of the log.")
    columns = [name for name in names[1:] if name not in arrays]
    table.find(columns)
    check_terms(incentive, budget, campaign)
    if budget and budget.guardrail_limits:
        raise InputError(
            "Another tool's ranking cannot keep a --limit. Give a --guardrail-cost in its place."
        )
    if budget and budget.constraints:
        raise InputError(
            f"Another tool's ranking cannot keep {budget.constraints[0]}. Compare without it, or on just the "
            "rows that may get an offer."
        )
    model, study = fit_aside(campaign.without(columns), model, Auto(), seed, incentive, columns)
    valuation = Valuation.of(model, incentive, budget, seed)
    evaluator = Evaluator.of(ScoredLog.of(model, study, valuation), valuation)
    log, valuation, limits, cutoffs = evaluator.log, evaluator.valuation, evaluator.limits, evaluator.cutoffs
    rivals, ranking, pairs = (
        _Rivals(model.layout.arms, valuation.menu, arrays),
        model.ranking,
        [*combinations(names, 2)],
    )
    by_score = {name: rivals.ranked(evaluator.sample, name, limits) for name in scores}

    def earned(batch: Batch) -> Columns:
        valued = Valued(batch, valuation)
        candidates = valued.candidates(ranking)
        found = valued.earned(_MODEL, cutoffs.decide(candidates, batch))
        found |= valued.earned(_EVERYONE, candidates.best(0.0, None)[0])
        for name in names[1:]:
            offer = by_score[name](valued) if name in by_score else rivals.as_given(batch, name)
            found |= valued.earned(name, offer)
        for pair in pairs:
            first, second = (found[Score("profit", name)] for name in pair)
            found[Score("difference", pair)] = first - second
        return found

    moments, steps = log.moments(earned), evaluator.steps
    plans = {_MODEL: Outcome.read(moments, _MODEL, steps, _EVERYONE)}
    plans |= {name: Outcome.read(moments, name, steps) for name in names[1:]}
    if over := [n for n in sends if plans[n].share_sent * log.sample.rows.weight.sum() > 1.01 * limits.sends]:
        notice(f"{quoted(over)} sends to more rows than the budget allows, and is judged as it is.")

    def difference(pair: tuple[str, str]) -> Estimate:
        gap = Score("difference", pair)
        return moments.gain(gap, steps["profit"].either_way, gap if _MODEL in pair else None)

    scorers = {_MODEL: by_uplift} | {name: partial(rivals.scores, name) for name in scores}
    return Comparison(plans, {pair: difference(pair) for pair in pairs}, areas(evaluator, scorers))


def _in_row_order(name: str, given: Any, table: Table) -> pl.Series:
    """Values for the log's rows. A pandas Series with the log's index, in another order, is aligned."""
    if nw.dependencies.is_pandas_series(given) and given.index.is_unique:
        rows = table.kind(pl.DataFrame({"row": range(1, min(len(given), table.read([]).total(len)) + 1)}))
        index = rows.index if nw.dependencies.is_pandas_dataframe(rows) else given.index
        given = given.reindex(index) if len(index) == len(given) and index.isin(given.index).all() else given
    holds_objects = isinstance(given, np.ndarray) and given.dtype == object
    return pl.Series(name, given.tolist() if holds_objects else given)


@dataclass(frozen=True)
class _Rivals:
    """Outside scores and decisions, from `arrays` or else from the log's columns."""

    arms: Arms
    menu: Menu
    arrays: dict[str, pl.Series]

    def _column(self, batch: Batch, name: str) -> pl.Series:
        if name in self.arrays:
            return self.arrays[name].gather(unpack(batch.frame, ROW) - 1)
        return batch.frame[name]

    def scores(self, name: str, valued: Valued) -> Array:
        batch = valued.batch
        return values.numbers(self._column(batch, name), batch.reading).fill_null(-np.inf).to_numpy()

    def ranked(self, sample: Valued, name: str, limits: Limits) -> Callable[[Valued], Array]:
        """Decides by a score. A row gains its rank in the sample, and gets the model's choice of offer."""
        ladder, least = np.unique(self.scores(name, sample)), -np.inf if limits.shared else 0.0

        def candidates(valued: Valued) -> tuple[Candidates, Array]:
            score, rows, money = self.scores(name, valued), valued.prospects, valued.expected
            rank = np.where(score > least, 1 + ladder.searchsorted(score), 0)
            gain = untied(rank[:, None], rows.key, valued.valuation.seed)
            offer = money.profit.argmax(axis=1) + 1
            return Candidates(gain.T, of_offer(money.spend, offer)[None], rows.row, rows.person), offer

        # Money too is spent from the top down, as if a row took as many places on the list as it costs.
        sends, people = candidates(sample)[0], sample.prospects.people
        cutoffs = []
        for places, room in (people, limits.sends), (people * sends.spend[0], limits.spend):
            contest = LocalShards.of(replace(sends, weight=places).frame())
            cutoffs.append(solve(contest, Limits(room, per_user=limits.per_user)))
        strictest = max(cutoffs, key=lambda cutoff: (cutoff.threshold, cutoff.tie_break))

        def decide(valued: Valued) -> Array:
            sends, offer = candidates(valued)
            return offer * strictest.decide(sends, limits.per_user)

        return decide

    def as_given(self, batch: Batch, name: str) -> Array:
        column, offers = self._column(batch, name), list(self.menu.offers)
        named = column
        if doses := self.arms.doses:  # A blank is no send.
            given = doses.read(values.text(column).fill_null(self.arms.control), batch.reading)
            named = pl.Series(column.name, map(doses.label, given), pl.String)
        plain_words = {"": 0, "0": 0} | ({"1": 1} if len(offers) == 1 else {})
        offer = Arms(self.arms.control, offers).numbers(named)
        offer = offer.fill_null(arm_keys(named).replace_strict(plain_words, default=None))
        if offer.has_nulls():
            fix = f"Write no, or one of {quoted(offers, 40)}."
            fix += " Other doses must be named with --offer." * bool(doses)
            values.refuse_values(column, column.filter(offer.is_null()).unique(), "decisions", fix)
        return offer.to_numpy()
