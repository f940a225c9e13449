"""Which terms to try next: every candidate gets a score test on one head's residuals."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import repeat
from typing import NamedTuple

import numpy as np

from truelift.arrays import Array, compiled
from truelift.models.engine import priors
from truelift.models.engine.priors import Kind, Relevance
from truelift.models.engine.shapes import BINS, step_scores
from truelift.models.engine.terms import CHUNK, PLAIN, Dictionary, Term


class Family(NamedTuple):
    """Terms that share a prior."""

    head: int
    kind: Kind
    relevance: int


@dataclass
class Proposals:
    """`gradient` and `hessian` are those of the loss in this head, on its `rows`.

    `relevance` holds each column's, and `shrinkage` each present term's factor, strongest first. `tried`
    counts the candidates of each family, which tells how surprising the best of them is.
    """

    dictionary: Dictionary
    head: int
    rows: Array
    gradient: Array
    hessian: Array
    relevance: Array
    shrinkage: Mapping[Term, float]
    tried: Counter[Family] = field(default_factory=Counter)

    def _best(self, scores: Mapping[Term, float], most: int) -> list[Term]:
        fresh = [term for term in scores if scores[term] > priors.LEAST_SCORE and term not in self.shrinkage]
        return sorted(fresh, key=lambda term: (scores[term], term), reverse=True)[:most]

    def singles(self, most: int, elsewhere: Array, *, curves: bool) -> list[Term]:
        """Shapes of one column, from a histogram of the residuals over its bins."""
        if not (dictionary := self.dictionary).shapes:
            return []
        gradient, hessian = by_bin(dictionary.bins, self.rows, self.gradient, self.hessian)
        column, kind, tables = map(np.array, zip(*dictionary.shapes, strict=True))
        plain, pilot = np.isin(kind, PLAIN, kind="sort"), np.array([axis.pilot for axis in dictionary.axes])
        allowed = ~pilot | (self.head < priors.PILOT_HEADS)
        # The first head's own pilot, taken in proportion, would only undo its shrinkage.
        circular = plain & pilot[column] & (self.head == 0)
        tested = np.flatnonzero(allowed[column] & (curves | plain) & ~circular)

        relevance = np.where(plain, elsewhere[column], self.relevance[column])
        counted = tested[kind[tested] != Kind.STEP]
        self.tried.update(map(Family, repeat(self.head), kind[counted].tolist(), relevance[counted].tolist()))
        score = np.vecdot(tables, gradient[column]) ** 2 / (np.vecdot(tables**2, hessian[column]) + 1)
        score += priors.RELEVANCE_BONUS * (self.relevance[column] > 0)
        promising = tested[score[tested] > priors.LEAST_SCORE].tolist()
        scores = {Term(self.head, (shape,)): score[shape] for shape in promising}

        stepped = np.flatnonzero(allowed & [axis.takes_steps for axis in dictionary.axes])
        if curves and len(stepped):
            fitted = self._fitted(np.flatnonzero(circular).tolist())
            for term, evidence in self._steps(stepped, gradient, hessian, fitted):
                scores[term] = max(evidence, scores.get(term, 0))
        return self._best(scores, most)

    def _fitted(self, also: list[int]) -> dict[int, list[Array]]:
        """For each column, the tables of this head's likely shapes, and of some others."""
        likely = [term for term, factor in self.shrinkage.items() if factor > priors.LIKELY]
        singles = [term.shapes[0] for term in likely if term.head == self.head and len(term.shapes) == 1]
        fitted = defaultdict(list)
        for number in sorted({*singles, *also}):
            fitted[self.dictionary.shapes[number].column].append(self.dictionary.shapes[number].table)
        return fitted

    def _steps(
        self, columns: Array, gradient: Array, hessian: Array, fitted: dict[int, list[Array]]
    ) -> Iterator[tuple[Term, float]]:
        """Each column's best jump beside its `fitted` shapes, where that is promising, with its score."""
        axes = self.dictionary.axes
        self.tried.update(Family(self.head, Kind.STEP, level) for level in self.relevance[columns].tolist())
        scores = step_scores(gradient[columns], hessian[columns], [fitted[column] for column in columns])
        scores *= np.array([axes[column].known for column in columns]) > 0
        for place in np.flatnonzero(scores.max(axis=1) > priors.LEAST_STEP_SCORE):
            column, last_below = int(columns[place]), int(scores[place].argmax())
            shape = self.dictionary.add_shape(column, Kind.STEP, axes[column].step(last_below))
            yield Term(self.head, (shape,)), scores[place, last_below]

    def _factors(self, likely: list[Term], width: int) -> list[int]:
        """The shapes of likely terms, then the plain ones of relevant columns, then the other plain ones."""
        shapes = self.dictionary.shapes
        plain = [number for number, shape in enumerate(shapes) if shape.is_plain]
        plain.sort(key=lambda number: not self.relevance[shapes[number].column])
        ranked = dict.fromkeys([*(number for term in likely for number in term.shapes), *plain])
        return [n for n in ranked if shapes[n].kind != Kind.HIGHER_ORDER and not self.dictionary.is_pilot(n)][
            :width
        ]

    def products(self, most: int, width: int) -> list[Term]:
        """Among the likeliest `width` shapes, each pair; and each of them times a likely pair."""
        likely = [term for term, factor in self.shrinkage.items() if factor > priors.LIKELY]
        likely.sort(key=lambda term: term.head != self.head)
        if len(factors := self._factors(likely, width)) < 2:
            return []
        pairs = [term.shapes for term in likely if term.head == self.head and len(term.shapes) == 2]
        parents = [*((factor,) for factor in factors), *pairs[: width // 3]]
        gradient, hessian = np.zeros((2, len(parents), len(factors)))
        design = self.dictionary.design(parents)
        for start in range(0, len(self.rows), CHUNK):
            part = slice(start, start + CHUNK)
            values = design(self.rows[part])
            gradient += values @ (values[: len(factors)] * self.gradient[part]).T
            values *= values
            hessian += values @ (values[: len(factors)] * self.hessian[part]).T

        shapes = self.dictionary.shapes
        parent_columns = np.array(
            [(shapes[parent[0]].column, shapes[parent[-1]].column) for parent in parents]
        )
        columns = parent_columns[: len(factors), 0]
        distinct = (parent_columns[:, :, None] != columns).all(axis=1)
        fresh = distinct & np.tri(len(parents), len(factors), -1, bool)
        relevance = np.minimum(self.relevance[parent_columns].min(axis=1)[:, None], self.relevance[columns])
        for kind, part in {Kind.PAIR: slice(len(factors)), Kind.TRIPLE: slice(len(factors), None)}.items():
            for level, count in enumerate(np.bincount(relevance[part][fresh[part]]).tolist()):
                self.tried[Family(self.head, kind, level)] += count
        scores = fresh * (gradient**2 / (hessian + 1) + priors.RELEVANCE_BONUS * (relevance - Relevance.HERE))
        found = {
            Term(self.head, tuple(sorted((*parents[parent], factors[factor])))): scores[parent, factor]
            for parent, factor in np.argwhere(scores > priors.LEAST_SCORE)
        }
        return self._best(found, most)


@compiled
def by_bin(bins: Array, rows: Array, gradient: Array, hessian: Array) -> tuple[Array, Array]:
    """The sums in each bin of each column."""
    gradients, hessians = np.zeros((len(bins), BINS)), np.zeros((len(bins), BINS))
    for column in range(len(bins)):
        for place in range(len(rows)):
            bin_ = bins[column, np.uintp(rows[place])]
            gradients[column, bin_] += gradient[place]
            hessians[column, bin_] += hessian[place]
    return gradients, hessians
