"""Each row's chance of each arm: as stated, or learned from the log itself."""

from __future__ import annotations

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from truelift.cells import Array
from truelift.data import checks
from truelift.data.campaign import Campaign
from truelift.data.features import Encoder, Features
from truelift.data.rows import FOLDS, Layout, Rows
from truelift.feedback import InputError, counted, notice, quoted
from truelift.models.engine.problem import Head, Problem, sigmoid
from truelift.models.engine.stack import Stack, Training, fit_stack
from truelift.models.method import by_fold, cross_fit, in_chunks

SUPPORT = (
    0.02  # A row is left out where its chance of an arm is under this part of the arm's share.
)
_DETERMINED = 0.99
_EFFORT = 0.5


@dataclass(frozen=True)
class Propensity:
    """For each arm in turn, the chance of a later arm among rows that reached this one.

    With no `stacks`, every row has the arms' `shares`.
    """

    shares: Array
    stacks: list[Stack]

    @classmethod
    def learn(
        cls, rows: Rows, encoder: Encoder, shares: Array, rng: np.random.Generator
    ) -> Propensity:
        data, weight = Training.of(encoder, rows.x), rows.weight.astype(np.float32)
        problems = [
            Problem(
                [Head(rank=6)], (rows.arm >= arm)[None].astype(np.float32), rows.arm > arm, weight
            )
            for arm in range(len(shares) - 1)
        ]
        return cls(
            shares, [fit_stack(data, problem, _EFFORT, rng, last=True)[0] for problem in problems]
        )

    def __call__(self, x: Features) -> Array:
        if not self.stacks:
            return np.tile(self.shares, (len(x), 1))
        onward = np.hstack([sigmoid(stack(x)[0]) for stack in self.stacks]).cumprod(axis=1)
        return -np.diff(onward, prepend=1, append=0)


@dataclass(frozen=True)
class Assignment:
    """How a log's arms were assigned. `folds` is None where the user stated it."""

    shares: Array
    folds: list[Propensity] | None

    @classmethod
    def of(cls, layout: Layout, rows: Rows) -> Assignment:
        """Learn or verify the propensity, and refuse a log whose arms cannot be compared."""
        shares = arm_shares(rows, layout)
        if rows.propensity is not None:
            checks.check_given_propensity(layout, rows)
            assignment = cls(shares, None)
        else:
            assignment = cls(shares, _learn(layout, rows, shares))
        assignment._check_overlap(layout, assignment.apply(rows))
        return assignment

    @property
    def kind(self) -> str:
        """`stated`, `random` (no feature bears on the arm) or `learned`."""
        return "stated" if self.folds is None else "learned" if self.folds[0].stacks else "random"

    @property
    def floors(self) -> Array:
        """The least chance of each arm that a supported row can have."""
        return SUPPORT * self.shares

    def apply(self, rows: Rows) -> Rows:
        """The rows with their held-out propensities."""
        return (
            rows if self.folds is None else replace(rows, propensity=by_fold([*self.folds], rows))
        )

    def supported(self, rows: Rows) -> Array:
        return (rows.propensity >= self.floors).all(axis=1)

    def _check_overlap(self, layout: Layout, rows: Rows) -> None:
        supported, treated = self.supported(rows), rows.arm > 0
        separation = auc(1 - np.asarray(rows.propensity)[:, 0], treated)
        # A plan with a little exploration separates the arms well, and still compares every row.
        hopeless = separation > _DETERMINED and supported.mean() < 0.9
        if hopeless or np.bincount(rows.arm[supported], minlength=len(self.shares)).min() < 10:
            names = checks.likeliest_deciders(layout, rows, treated)
            cause = quoted(names) if self.folds else "--propensity"
            raise InputError(
                f"The arms do not overlap: {cause} all but decides who was sent the offer (AUC "
                f"{separation:.3f}). Leave out with --ignore any column recorded after the send. If "
                "that is how the offer was assigned, the next campaign needs a random holdout."
            )
        if left_out := round(rows.weight[~supported].sum()):
            names = checks.likeliest_deciders(layout, rows, ~supported)
            notice(
                f"{counted(left_out)} ({left_out / rows.weight.sum():.1%}) had almost no chance of "
                f"one of the arms (see {quoted(names, 3)}). Estimates leave them out."
            )


def _learn(layout: Layout, rows: Rows, shares: Array) -> list[Propensity]:
    """A fit for each fold, unless a first one predicts held-out arms no better than the shares do."""

    def learn(own: Rows, rng: np.random.Generator) -> Propensity:
        return Propensity.learn(own, layout.encoder, shares, rng)

    trial = learn(rows[rows.fold != 0], np.random.default_rng(layout.seed % 2**64))
    held = rows[rows.fold == 0]
    chance = in_chunks(trial, held.x)[np.arange(len(held)), held.arm]
    gain = held.weight * np.log(chance.clip(min=1e-9) / shares[held.arm])
    if gain.sum() <= 1 + np.sqrt((gain**2).sum()):
        return [Propensity(shares, [])] * FOLDS
    return cross_fit(learn, rows, layout.seed, "Learning who was sent the offer")


def arm_shares(rows: Rows, layout: Layout) -> Array:
    totals = np.bincount(rows.arm, rows.weight, len(layout.arms.offers) + 1) + 1e-9
    return totals / totals.sum()


def auc(scores: Array, positive: Array) -> float:
    """The chance that a positive row outscores a negative one."""
    negatives = np.sort(scores[~positive])
    below = sum(
        np.searchsorted(negatives, scores[positive], side).mean() for side in ("left", "right")
    )  # type: ignore[call-overload]
    return float(below / 2 / len(negatives))


_known: WeakKeyDictionary[Campaign, tuple[Layout, Assignment]] = WeakKeyDictionary()


def assignment_of(campaign: Campaign, layout: Layout, rows: Rows | None = None) -> Assignment:
    """A log's own assignment, worked out once. Another log may have been assigned in another way."""
    if campaign not in _known or _known[campaign][0] is not layout:
        rows = layout.training_rows(campaign) if rows is None else rows
        _known[campaign] = layout, Assignment.of(layout, rows)
    return _known[campaign][1]
