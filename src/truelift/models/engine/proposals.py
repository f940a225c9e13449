"""Which terms to try next: every candidate gets a score test on one head's residuals."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from truelift.arrays import Array
from truelift.models.engine import priors
from truelift.models.engine.priors import Kind, Relevance
from truelift.models.engine.shapes import BINS
from truelift.models.engine.terms import CHUNK, Dictionary, Term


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
        dictionary, scores = self.dictionary, {}
        derivatives = self.gradient.astype(float), self.hessian.astype(float)
        for column, axis in enumerate(dictionary.axes):
            if axis.pilot and self.head >= priors.PILOT_HEADS:
                continue
            bins = dictionary.bins[column]
            bins = (bins if len(bins) == len(self.rows) else bins.take(self.rows)).astype(np.intp)
            gradient, hessian = (np.bincount(bins, derivative, BINS) for derivative in derivatives)
            fitted, relevance = [], int(self.relevance[column])
            for number in dictionary.of_column[column]:
                shape, term = dictionary.shapes[number], Term(self.head, (number,))
                # The first head's own pilot, taken in proportion, would only undo its shrinkage.
                circular = shape.is_plain and axis.pilot and not self.head
                if circular or self.shrinkage.get(term, 0) > priors.LIKELY:
                    fitted.append(shape.table)
                if (curves or shape.is_plain) and not circular:
                    family = Family(
                        self.head, shape.kind, int(elsewhere[column]) if shape.is_plain else relevance
                    )
                    self.tried[family] += shape.kind != Kind.STEP
                    score = float(shape.table @ gradient) ** 2 / float(shape.table**2 @ hessian + 1)
                    scores[term] = score + priors.RELEVANCE_BONUS * min(relevance, 1)
            if curves and axis.scores is not None and np.count_nonzero(axis.known) > priors.FEW_VALUES:
                self.tried[Family(self.head, Kind.STEP, relevance)] += 1
                score, table = axis.best_step(gradient, hessian, fitted)
                if score > priors.LEAST_STEP_SCORE:
                    term = Term(self.head, (dictionary.add_shape(column, Kind.STEP, table),))
                    scores[term] = max(score, scores.get(term, 0))
        return self._best(scores, most)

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
        every_row = len(self.rows) == len(self.dictionary.bins[0])
        for start in range(0, len(self.rows), CHUNK):
            part = slice(start, start + CHUNK)
            rows = self.rows[part]
            values = self.dictionary.values(parents, part if every_row else rows, len(rows))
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
