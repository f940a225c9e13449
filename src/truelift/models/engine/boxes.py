"""A list of hard rules, such as "three orders or more, on the web, and seen this month".

Many logs were targeted by a few such rules. Trees only approach their corners, and a chance of a send that
is wrong where buying changes too biases every estimate. Here each rule's cuts are refitted until they settle.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.special import logit

from truelift.arrays import Array
from truelift.encoding.features import MISSING
from truelift.models.engine import priors
from truelift.models.engine.proposals import by_bin
from truelift.models.engine.shapes import BINS


class Condition(NamedTuple):
    """Which bins of a column pass."""

    column: int
    passes: Array
    penalty: float


Box: TypeAlias = list[Condition]


def _inside(box: Box, bins: Array) -> Array:
    inside = np.ones(bins.shape[1], bool)
    for column, passes, _ in box:
        inside &= passes.take(bins[column])
    return inside


def _first_met(boxes: Sequence[Box], bins: Array) -> Array:
    """The place of the first box that holds each row, or else one past the last."""
    return np.argmax([_inside(box, bins) for box in (*boxes, [])], axis=0)


@dataclass(frozen=True)
class RuleList:
    """`links` has the log-odds in each of the `boxes`, and then those of all other rows."""

    boxes: list[Box]
    links: Array

    @classmethod
    def learn(cls, bins: Array, is_label: Array, event: Array, weight: Array) -> RuleList:
        """The boxes where the event is common, each among the rows that the others leave.

        `bins` is shaped (columns, rows).
        """

        def search(others: Sequence[Box]) -> _Search:
            left = _first_met(others, bins) == len(others)
            return _Search.of(bins, is_label, event, weight * left)

        boxes: list[Box] = []
        while len(boxes) < priors.MOST_BOXES and (box := search(boxes).best()):
            boxes.append(box)
        for place, box in enumerate(boxes):
            boxes[place] = search([*boxes[:place], *boxes[place + 1 :]]).refined(box)[1] or box
        met = _first_met(boxes, bins)
        events, people = (np.bincount(met, part, len(boxes) + 1) for part in (weight * event, weight))
        return cls(boxes, logit((events + 1) / (people + 2)))

    def __call__(self, bins: Array) -> Array:
        return self.links[_first_met(self.boxes, bins)]


@dataclass(frozen=True)
class _Search:
    """A box's score is the chi-squared statistic of its `residual`, less a penalty for each condition."""

    bins: Array
    is_label: Array
    residual: Array
    share: Array

    @classmethod
    def of(cls, bins: Array, is_label: Array, event: Array, weight: Array) -> _Search:
        share = weight / max(weight.sum(), 1e-300)
        residual = share * (event - share @ event)
        return cls(bins, is_label, residual / np.sqrt(residual @ residual + 1e-300), share)

    def best(self) -> Box:
        """Grown from each of the few best single conditions. It is empty if none pays its penalty."""
        starts = self._additions([], priors.BOX_STARTS)
        score, box = max((self.refined([first]) for _, first in starts), key=lambda found: found[0])
        return box if score > 0 else []

    def refined(self, box: Box) -> tuple[float, Box]:
        """Add, replace or drop one condition at a time, for as long as that raises the score."""
        score = self._score(box)
        while True:
            shorter = [[*box[:place], *box[place + 1 :]] for place in range(len(box))]
            moves = [(self._score(rest), rest) for rest in shorter]
            for rest in (*shorter, box):
                moves += [(found, [*rest, added]) for found, added in self._additions(rest, 1)]
            found, moved = max(moves, key=lambda move: move[0])
            if found <= score + 1e-6:
                return score, box
            score, box = found, moved

    def _score(self, box: Box) -> float:
        inside = _inside(box, self.bins)
        return float(_chi_squared(self.residual @ inside, self.share @ inside)) - _penalty(box)

    def _additions(self, box: Box, most: int) -> list[tuple[float, Condition]]:
        """The best further condition in each of a few columns: above or below a cut, or some labels."""
        rows = np.flatnonzero(_inside(box, self.bins) & (self.share > 0))
        residuals, shares = by_bin(self.bins, rows, self.residual[rows], self.share[rows])
        by_mean = 1 + np.argsort(-(residuals / (shares + 1e-300))[:, 1:], axis=1, kind="stable")
        upward = np.where(self.is_label[:, None], by_mean, np.arange(1, BINS))
        orders = np.array([upward, upward[:, ::-1]])

        def totals(by_bin: Array) -> Array:
            """Shaped (blanks pass, direction, column, bins taken)."""
            ordered = np.take_along_axis(by_bin[None], orders, axis=2)
            running = np.pad(ordered.cumsum(axis=2), ((0, 0), (0, 0), (1, 0)))
            return np.array([running, running + by_bin[:, [MISSING]]])

        # By luck, the best subset of some labels gains nearly one for each of them.
        penalties = priors.CONDITION_PENALTY + self.is_label * np.count_nonzero(shares, axis=1)
        scores = _chi_squared(totals(residuals), totals(shares)) - _penalty(box) - penalties[:, None]
        found = []
        for column in np.argsort(-scores.max(axis=(0, 1, 3)), kind="stable")[:most]:
            options = scores[:, :, column]
            blank, direction, taken = np.unravel_index(options.argmax(), options.shape)
            passes = np.zeros(BINS, bool)
            passes[orders[direction, column, :taken]], passes[MISSING] = True, blank
            found.append((float(options.max()), Condition(int(column), passes, penalties[column])))
        return found


def _chi_squared(residual: Array, share: Array) -> Array:
    return np.maximum(residual, 0) ** 2 / (share * (1 - share) + 1e-3)


def _penalty(box: Box) -> float:
    return sum(condition.penalty for condition in box)
