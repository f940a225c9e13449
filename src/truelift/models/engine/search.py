"""A sparse Bayesian regression that grows its own terms.

Each round admits the promising candidates, takes a Newton step under the prior of `shrinkage`, and
drops the terms that the evidence has shrunk away.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from truelift.arrays import Array
from truelift.models.engine.problem import Problem
from truelift.models.engine.proposals import ELSEWHERE, HERE, Proposals
from truelift.models.engine.shapes import Kind
from truelift.models.engine.shrinkage import FLAT, Families, shrink
from truelift.models.engine.terms import CHUNK, Dictionary, Term

# Before the data speaks: the chance that a term matters, by its kind and by its columns' standing.
_BELIEF = {
    Kind.LEVEL: (0.85, 0.85, 0.85),
    Kind.LINE: (0.35, 0.7, 0.7),
    Kind.FLAG: (0.25, 0.5, 0.5),
    Kind.BEND: (0.05, 0.15, 0.5),
    Kind.WAVE: (0.025, 0.075, 0.25),
    Kind.STEP: (0.025, 0.075, 0.25),
    Kind.PAIR: (0.025, 0.075, 0.25),
    Kind.TRIPLE: (0.005, 0.015, 0.05),
}
_STEP_TRIES = 15  # About how many independent thresholds a column offers.
_ROOM, _FACTORS = 25, 24
_KEPT, _MATTERS = 0.03, 0.8  # Of a term's estimate that survives shrinkage.
_DOUBT = 0.1


class Search:
    """The state of a fit. Columns can be added to `dictionary` between rounds."""

    def __init__(self, problem: Problem, width: float) -> None:
        self.problem, self.width, self.dictionary = problem, width, Dictionary()
        self.weights = {Term(head, ()): 0.0 if head else problem.start for head in range(len(problem.heads))}
        self.variance: dict[Term, float] = {}
        self.trust: dict[Term, float] = dict.fromkeys(self.weights, 0.0)
        self.tried: list[Counter[tuple[Kind, int]]] = [Counter() for _ in problem.heads]
        self.members = [np.flatnonzero(loading) for loading in problem.loading]
        self.link: Array = np.full(len(problem), problem.start, np.float32)

    def _standings(self) -> tuple[Array, Array]:
        """Each column's standing in each head; and the same from the other heads alone, since a
        column must not vouch for its own line."""
        axes, shapes = self.dictionary.axes, self.dictionary.shapes
        matters = np.zeros((len(self.members), len(axes)), int)
        for term, trust in self.trust.items():
            for shape in term.shapes if trust > _MATTERS else ():
                matters[term.head, shapes[shape].column] = 1
        elsewhere = np.maximum(
            ELSEWHERE * (matters.sum(axis=0) > matters), [HERE * axis.derived for axis in axes]
        )
        return np.maximum(HERE * matters, elsewhere).astype(int), elsewhere.astype(int)

    def _doubted(self, head: int) -> bool:
        """Doubt ends once the data has shown that the head does anything."""
        shown = any(trust > _MATTERS for term, trust in self.trust.items() if term.head == head)
        return self.problem.heads[head].doubted and not shown

    def grow(self, *, curves: bool = True, factors: int = _FACTORS) -> None:
        """One round. Products are sought among that many `factors`."""
        pull, bend = self.problem.slopes(self.link)
        standings, elsewhere = self._standings()
        found: list[Term] = []
        for head, (loading, rows) in enumerate(zip(self.problem.loading, self.members, strict=True)):
            own_bend = bend * loading**2
            if head:  # The first head can explain part of whatever this one could.
                own_bend *= max(
                    0.1, 1 - float(bend @ loading) ** 2 / float(own_bend.sum() * bend.sum() + 1e-9)
                )
            proposals = Proposals(
                self.dictionary,
                head,
                rows,
                (pull * loading)[rows],
                own_bend[rows],
                standings[head],
                self.trust,
            )
            room = int(_ROOM * self.width / (1 + self._doubted(head)))
            own = proposals.singles(room, elsewhere[head], curves=curves)
            own += proposals.products(room, int(factors * self.width)) if factors else []
            if self.problem.heads[
                head
            ].doubted:  # It must not win a term only because the first head lacks it.
                axes, shapes = self.dictionary.axes, self.dictionary.shapes
                own += [Term(0, term.shapes) for term in own if not axes[shapes[term.shapes[0]].column].pilot]
            found += own
            self.tried[head] = proposals.tried
        self.weights = dict.fromkeys(found, 0.0) | self.weights
        self.refit()

    def _families(self, terms: list[Term]) -> Families:
        shapes, (standings, elsewhere) = (
            self.dictionary.shapes,
            (part.tolist() for part in self._standings()),
        )

        def family(term: Term) -> tuple[int, Kind, int]:
            order = len(term.shapes)
            kind = (
                shapes[term.shapes[0]].kind
                if order == 1
                else (Kind.LEVEL, Kind.PAIR, Kind.TRIPLE)[max(order - 1, 0)]
            )
            own = (elsewhere if kind in (Kind.LINE, Kind.FLAG) else standings)[term.head]
            return (term.head, kind, min((own[shapes[shape].column] for shape in term.shapes), default=HERE))

        keys = [family(term) for term in terms]
        counts, heads = Counter(keys), self.problem.heads
        places = {key: place for place, key in enumerate(counts)}
        doubt = [_DOUBT if self._doubted(head) else 1 for head in range(len(heads))]
        return Families(
            np.array(
                [
                    places[key] if term.shapes or heads[term.head].doubted else FLAT
                    for term, key in zip(terms, keys, strict=True)
                ]
            ),
            np.array([_STEP_TRIES if kind == Kind.STEP else 1 for _, kind, _ in keys]),
            np.array(
                [
                    _BELIEF[kind][standing] * (1 if kind == Kind.LEVEL else doubt[head])
                    for head, kind, standing in places
                ]
            ),
            np.array([max(0, self.tried[key[0]][key[1:]] - count) for key, count in counts.items()]),
        )

    def _design(self, terms: list[Term]) -> Iterator[tuple[slice, Array, Array]]:
        """Chunks of rows, the terms whose heads load on any of them, and those terms' values."""
        heads = np.array([term.head for term in terms])
        for start in range(0, len(self.problem), CHUNK):
            part = slice(start, start + CHUNK)
            loading = self.problem.loading[:, part]
            live = np.flatnonzero(np.count_nonzero(loading, axis=1)[heads])
            design = self.dictionary.values([terms[place].shapes for place in live], part, loading.shape[1])
            ends = np.searchsorted(heads[live], np.arange(len(loading) + 1))
            for head in np.flatnonzero((loading != 1).any(axis=1)):
                design[ends[head] : ends[head + 1]] *= loading[head]
            yield part, live, design

    def refit(self) -> None:
        """One Newton step on the present terms, then drop those that have shrunk away."""
        terms = sorted(self.weights)
        pull, bend = self.problem.slopes(self.link)
        root = np.sqrt(bend)
        working = root * self.link - pull / root
        gram, moment = np.zeros((len(terms), len(terms))), np.zeros(len(terms))
        for part, live, design in self._design(terms):
            design *= root[part]
            gram[np.ix_(live, live)] += design @ design.T
            moment[live] += design @ working[part]
        gram[np.diag_indices(len(terms))] *= 1 + 1e-5  # Above the rounding of single precision.
        # Sampled and weighted rows are noisier than their curvature says.
        credit = min(1.0, float(bend.sum() / (pull @ pull + 1e-9)))
        gram, moment = credit * gram, credit * moment
        start = np.array([max(self.variance.get(term, 0.003), 1e-5) for term in terms])
        variance, trust = shrink(gram, moment, self._families(terms), start)
        kept = np.flatnonzero((trust > _KEPT) | [not term.shapes for term in terms])
        weights = np.linalg.solve(gram[np.ix_(kept, kept)] + np.diag(1 / variance[kept]), moment[kept])
        terms = [terms[place] for place in kept]
        move = (
            np.concatenate(
                [weights[live].astype(np.float32) @ design for _, live, design in self._design(terms)]
            )
            - self.link
        )

        # Far from the answer a full step can overshoot. Some loss is allowed for the terms dropped.
        step, allowed = 1.0, self.problem.loss(self.link) + len(self.weights) + 20
        while step > 0.05 and self.problem.loss(self.link + step * move) > allowed:
            step /= 2
        self.link = self.link + step * move
        new = dict(zip(terms, weights.tolist(), strict=True))
        self.weights = (
            new if step == 1 else {t: w + step * (new.get(t, 0) - w) for t, w in self.weights.items()}
        )
        self.variance = dict(zip(terms, variance[kept].tolist(), strict=True))
        self.trust = {
            terms[place]: float(trust[kept[place]]) for place in np.argsort(-abs(weights), kind="stable")
        }
