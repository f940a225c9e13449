"""Each row's chance of each arm: as stated, or learned from the log itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import expit, log_expit

from truelift.arrays import Array, by_column
from truelift.checks import validity
from truelift.encoding.features import Features
from truelift.encoding.layout import Layout
from truelift.encoding.periods import Periods
from truelift.encoding.rows import Rows
from truelift.feedback import InputError, notice, quoted
from truelift.models.engine.boxes import RuleList
from truelift.models.engine.groups import Groups
from truelift.models.engine.oblivious import ObliviousTrees, boost
from truelift.models.engine.priors import BOX_ROWS, ID_RANK, PROPENSITY_SEARCH
from truelift.models.engine.problem import Head, Problem
from truelift.models.engine.stages import Scale, Stages, Training, fit_stages
from truelift.models.folds import by_fold, cross_fit, in_chunks, inner_folds, seeded

SUPPORT = 0.02  # A row is left out where its chance of an arm is under this part of the arm's share.
_DETERMINED = 0.99
_TRIAL_ROWS = 150_000
_WITHOUT_DOSE = " To do so leave out --dose, and give the offer its --cost. Group any nearby doses first."
_TREE_ROWS = 50  # In each inner fold.


class _Patterns(NamedTuple):
    """What a regression would miss, as further columns for it: boosted trees for the arm and for the
    outcome, and the hard rules by which logs are often targeted."""

    groups: Groups
    trees: list[ObliviousTrees]
    rules: list[RuleList]
    scale: Scale

    @classmethod
    def learn(
        cls, rows: Rows, layout: Layout, data: Training, problem: Problem, rng: np.random.Generator
    ) -> tuple[_Patterns | None, Training]:
        """None unless the trees beat the plain share on inner folds. Also gives the `data`, extended."""
        folds = inner_folds(rows, layout, rng)
        if not layout.encoder.binned or min(map(np.count_nonzero, folds)) < _TREE_ROWS:
            return None, data
        groups, inputs = Groups.learn(layout.encoder, rows.x.bins, [problem])
        trees, link = boost(inputs, problem, folds, rng)
        sign = np.where(problem.target, 1, -1)
        if not _is_clear(problem.weight * (log_expit(sign * link) - log_expit(sign * problem.start)), rows):
            return None, data
        # Only patterns that also move buying can bias a result, and buying shows where they lie.
        buying, buying_link = boost(inputs, replace(problem, target=rows.bought), folds, rng)

        bins, is_label = by_column(rows.x.bins), np.array([c.kind == "label" for c in layout.encoder.binned])

        def rules_from(among: Array) -> list[RuleList]:
            """Of whom to send to, and of whom not to."""
            some = rows.one_a_cluster[among[rows.one_a_cluster]][:BOX_ROWS]
            events, taught = (problem.target[some], ~problem.target[some]), bins.take(some, axis=1)
            return [RuleList.learn(taught, is_label, event, rows.weight[some]) for event in events]

        rules, rule_links = rules_from(np.ones(len(rows), bool)), np.empty((2, len(rows)))
        for fold in folds:
            rule_links[:, fold] = [rule(bins[:, fold]) for rule in rules_from(~fold)]
        scale, data = data.extend(np.column_stack([link, buying_link, *rule_links]))
        return cls(groups, [trees, buying], rules, scale), data

    def extend(self, x: Features) -> Features:
        inputs, bins = self.groups(x.bins), by_column(x.bins)
        links = [*(trees(inputs) for trees in self.trees), *(rule(bins) for rule in self.rules)]
        return self.scale.extend(x, np.vstack(links).T)


@dataclass(frozen=True)
class _Onward:
    """The chance of a later arm, by a regression that may follow the `patterns`."""

    regression: Stages
    patterns: _Patterns | None

    @classmethod
    def learn(cls, rows: Rows, layout: Layout, arm: int, rng: np.random.Generator) -> _Onward:
        """From the rows that reached this arm."""
        rows = rows[rows.arm >= arm] if arm else rows
        problem = Problem.of([Head("onward", np.ones(len(rows)), rank=ID_RANK)], rows.arm > arm, rows.weight)
        patterns, data = _Patterns.learn(rows, layout, Training.of(layout.encoder, rows.x), problem, rng)
        return cls(fit_stages(data, problem, PROPENSITY_SEARCH, rng, last=True).stages, patterns)

    def __call__(self, x: Features) -> Array:
        return expit(self.regression(self.patterns.extend(x) if self.patterns else x)[0])


def _is_clear(gain: Array, rows: Rows) -> bool:
    """Whether the rows' gains in log likelihood add up to more than their standard error."""
    by_cluster = np.bincount(rows.cluster_number, gain)
    return bool(by_cluster.sum() > 1 + np.sqrt(by_cluster @ by_cluster))


@dataclass(frozen=True)
class Propensity:
    """For each arm in turn, the chance of a later arm among rows that reached this one.

    With no `stages`, every row has the arms' `shares`.
    """

    shares: Array
    stages: list[_Onward]

    @classmethod
    def learn(cls, rows: Rows, layout: Layout, shares: Array, rng: np.random.Generator) -> Propensity:
        return cls(shares, [_Onward.learn(rows, layout, arm, rng) for arm in range(len(shares) - 1)])

    def __call__(self, x: Features) -> Array:
        if not self.stages:
            return np.tile(self.shares, (len(x), 1))
        onward = np.hstack([stage(x) for stage in self.stages]).cumprod(axis=1)
        return -np.diff(onward, prepend=1, append=0)


@dataclass(frozen=True)
class Assignment:
    """How a log's arms were assigned. `folds` is None where the user stated it."""

    shares: Array
    folds: list[Propensity] | None
    periods: Periods

    @property
    def kind(self) -> str:
        """`stated`, `random` (no feature bears on the arm) or `learned`."""
        return "stated" if self.folds is None else "learned" if self.folds[0].stages else "random"

    @classmethod
    def learn(cls, rows: Rows, layout: Layout, periods: Periods) -> Assignment:
        shares = arm_shares(rows, layout)

        def learn(training: Rows, layout: Layout, rng: np.random.Generator) -> Propensity:
            return Propensity.learn(training, layout, shares, rng)

        return cls(shares, cross_fit(learn, rows, layout, "Learning who was sent the offer"), periods)

    def apply(self, rows: Rows) -> Rows:
        """The rows with their held-out propensities."""
        if self.folds is None:
            return rows
        if self.kind == "random" and len(self.periods) > 1:
            return replace(rows, propensity=self.periods.shares[self.periods.of_rows(rows)])
        chances = by_fold(self.folds, rows)
        if not self.periods.present.all():
            own = rows.arm[:, None] == np.arange(len(self.shares))
            chances = chances * (self.periods.present[self.periods.of_rows(rows)] | own)
            chances /= chances.sum(axis=1, keepdims=True).clip(min=1e-300)
        return replace(rows, propensity=chances)

    def as_if_present(self, rows: Rows) -> Array:
        """The rows' propensities, with its share for an arm that their period lacked."""
        present = self.periods.present
        return (
            np.asarray(rows.propensity)
            if present.all()
            else np.where(present[self.periods.of_rows(rows)], np.asarray(rows.propensity), self.shares)
        )

    def supports(self, rows: Rows) -> Array:
        """Which rows had a real chance of every arm of their period."""
        return self.supports_offers(rows).sum(axis=1) == len(self.shares) - 1

    def supports_offers(self, rows: Rows) -> Array:
        """For each row and offer, whether it had a real chance of both that and the control."""
        real = self.as_if_present(rows) / self.shares >= SUPPORT
        return real[:, 1:] & real[:, :1]


def check_overlap(
    layout: Layout, rows: Rows, periods: Periods, covariates: Sequence[str] = ()
) -> Propensity | None:
    """Refuse arms that cannot be compared. Where no propensity is stated, gives a trial fit of it."""
    shares, trial = arm_shares(rows, layout), None
    if rows.propensity is None:
        trial, rows = _trial(layout, rows, shares, periods)
    else:
        validity.check_given_propensity(layout, rows)
    comparable, treated = Assignment(shares, None, periods).supports(rows), rows.arm > 0
    if len(np.unique(rows.arm)) < len(shares):
        return trial
    separation = auc(1 - np.asarray(rows.propensity)[:, 0], treated)
    # A plan with a little exploration separates the arms well, and can still compare every row.
    determined = separation > _DETERMINED and comparable.mean() < 0.9
    incomparable = len(np.unique(rows.arm[comparable])) < len(shares)
    if incomparable and len(shares) > 2 and not trial:
        raise InputError(
            "No row had a chance of every offer, as after a plan with a holdout alone, so the offers cannot "
            "be compared. To measure one, keep the rows that had a chance of it, and give `strata` or `run` "
            "its own --propensity. To compare them, plan the next campaign with --explore too."
        )
    if incomparable and not determined and len(shares) > 2:
        names = validity.likeliest_deciders(layout, rows[treated], rows.arm[treated] == 1)
        raise InputError(
            f"The offers do not overlap: {quoted(names, 3)} all but decides which one a row could get, so "
            f"they cannot be compared. Take one at a time, as with --offer {layout.arms.offers[0]!r}, and "
            "keep adjusting for that column." + _WITHOUT_DOSE * layout.roles.dose
        )
    if determined or incomparable:
        cause = quoted(validity.likeliest_deciders(layout, rows, treated)) if trial else "--propensity"
        raise InputError(
            f"The arms do not overlap: {cause} all but decides who was sent the offer (AUC "
            f"{separation:.3f}). Leave out with --ignore any column recorded after the send. If "
            "that is how the offer was assigned, the next campaign needs a random holdout."
        )
    if trial and trial.stages and separation > 0.51:
        names = validity.likeliest_deciders(layout, rows, treated)
        if layout.encoder.binned and (names := [name for name in names if name not in covariates]):
            notice(
                f"Features predict who was sent an offer (most of all {quoted(names, 3)}), and estimates "
                "adjust for that. If the split was random, they were recorded after the send: use --ignore."
            )
    if (thin := np.average(~comparable, weights=rows.weight)) > 0.002:
        names = validity.likeliest_deciders(layout, rows, ~comparable)
        notice(
            f"About {thin:.1%} of the rows had almost no chance of one of the arms (see "
            f"{quoted(names, 3)}). Estimates leave such rows out, and say nothing of them."
        )
    return trial


def _trial(layout: Layout, rows: Rows, shares: Array, periods: Periods) -> tuple[Propensity, Rows]:
    """A fit, and held-out rows with its propensities. It is each period's shares if those do as well."""
    rng = seeded(layout.seed)
    some = rng.random(len(rows)) * len(rows) < _TRIAL_ROWS
    trial = Propensity.learn(rows[some & (rows.fold != 0)], layout, shares, rng)
    held_out = rows[some & (rows.fold == 0)]
    chances = in_chunks(trial, held_out.x)
    plain = (
        periods.shares[periods.of_rows(held_out)] if len(periods) > 1 else np.tile(shares, (len(held_out), 1))
    )
    own = np.arange(len(held_out)), held_out.arm
    gain = held_out.weight * np.log(chances[own].clip(min=1e-9) / plain[own].clip(min=1e-9))
    if not _is_clear(gain, held_out) and not (layout.encoder.indexed and not some.all()):
        trial, chances = Propensity(shares, []), plain
    return trial, replace(held_out, propensity=chances)


def arm_shares(rows: Rows, layout: Layout) -> Array:
    totals = np.bincount(rows.arm, rows.weight, len(layout.arms.offers) + 1) + 1e-9
    return totals / totals.sum()


def auc(scores: Array, positive: Array) -> float:
    """Mann and Whitney's statistic, from ranks. Importing scikit-learn's would take most of a second."""
    ranks, positives = pl.Series(scores).rank().to_numpy(), np.count_nonzero(positive)
    return float((ranks[positive].mean() - (positives + 1) / 2) / (len(scores) - positives))
