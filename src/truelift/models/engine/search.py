"""A sparse Bayesian regression that grows its own terms.

Each round admits the promising candidates, takes a Newton step under the prior of `shrinkage`, and
drops the terms that the evidence has shrunk away.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from truelift.arrays import Array
from truelift.models.engine import priors
from truelift.models.engine.priors import Kind, Relevance
from truelift.models.engine.problem import Problem
from truelift.models.engine.proposals import Family, Proposals
from truelift.models.engine.shrinkage import FLAT, Families, shrink
from truelift.models.engine.terms import CHUNK, Dictionary, Term


class Search:
    """The state of a fit. Columns can be added to `dictionary` between rounds."""

    def __init__(self, problem: Problem, width: float) -> None:
        self.problem, self.width, self.dictionary = problem, width, Dictionary(len(problem))
        self.weights = {Term(head, ()): 0.0 if head else problem.start for head in range(len(problem.heads))}
        self.variance: dict[Term, float] = {}
        self.shrinkage: dict[Term, float] = dict.fromkeys(self.weights, 0.0)
        self.tried: Counter[Family] = Counter()
        self.members = [np.flatnonzero(loading) for loading in problem.loading]
        self.link: Array = np.full(len(problem), problem.start, np.float32)

    def _relevance(self) -> tuple[Array, Array]:
        """Each column's relevance to each head; and the same from the other heads alone, since a
        column must not vouch for its own linear term."""
        axes, shapes = self.dictionary.axes, self.dictionary.shapes
        matters = np.zeros((len(self.members), len(axes)), bool)
        for term, shrinkage in self.shrinkage.items():
            if shrinkage > priors.RELEVANT:
                matters[term.head, [shapes[shape].column for shape in term.shapes]] = True
        elsewhere = np.where(matters.sum(axis=0) > matters, Relevance.ELSEWHERE, Relevance.NOWHERE)
        elsewhere[:, [axis.derived for axis in axes]] = Relevance.HERE
        return np.where(matters, Relevance.HERE, elsewhere), elsewhere

    def _is_sparse(self, head: int) -> bool:
        """A sparse prior ends once the data has shown that the head does anything."""
        shown = any(factor > priors.RELEVANT for term, factor in self.shrinkage.items() if term.head == head)
        return self.problem.heads[head].sparse and not shown

    def grow(self, *, curves: bool = True, factors: float = priors.PRODUCT_FACTORS) -> None:
        """One round. Products are sought among that many `factors`."""
        gradient, hessian = self.problem.derivatives(self.link)
        relevance, elsewhere = self._relevance()
        found: list[Term] = []
        self.tried.clear()
        for head, (loading, rows) in enumerate(zip(self.problem.loading, self.members, strict=True)):
            information = hessian * loading**2
            if head:  # The first head can explain part of whatever this one could.
                shared = float(hessian @ loading) ** 2 / float(information.sum() * hessian.sum() + 1e-9)
                information *= max(0.1, 1 - shared)
            derivatives = (gradient * loading)[rows], information[rows]
            proposals = Proposals(self.dictionary, head, rows, *derivatives, relevance[head], self.shrinkage)
            room = int(priors.NEW_TERMS * self.width / (2 if self._is_sparse(head) else 1))
            terms = proposals.singles(room, elsewhere[head], curves=curves)
            terms += proposals.products(room, int(factors * self.width))
            found += terms
            if self.problem.heads[
                head
            ].sparse:  # It must not win a term only because the first head lacks it.
                found += [
                    Term(0, term.shapes) for term in terms if not self.dictionary.is_pilot(term.shapes[0])
                ]
            self.tried.update(proposals.tried)
        self.weights = dict.fromkeys(found, 0.0) | self.weights
        self.refit()

    def _families(self, terms: list[Term]) -> Families:
        relevance, elsewhere = (matrix.tolist() for matrix in self._relevance())

        def family_of(term: Term) -> Family:
            shapes = [self.dictionary.shapes[shape] for shape in term.shapes]
            if not shapes:
                return Family(term.head, Kind.INTERCEPT, Relevance.HERE)
            kind = (shapes[0].kind, Kind.PAIR, Kind.TRIPLE)[len(shapes) - 1]
            by_column = (elsewhere if shapes[0].is_plain and len(shapes) == 1 else relevance)[term.head]
            return Family(term.head, kind, min(by_column[shape.column] for shape in shapes))

        def inclusion(family: Family) -> float:
            sparse = family.kind != Kind.INTERCEPT and is_sparse[family.head]
            return priors.INCLUSION[family.kind][family.relevance] * (
                priors.SPARSE_INCLUSION if sparse else 1
            )

        of_term, heads = [family_of(term) for term in terms], self.problem.heads
        sizes, is_sparse = Counter(of_term), [self._is_sparse(head) for head in range(len(heads))]
        number = {
            family: FLAT if family.kind == Kind.INTERCEPT and not heads[family.head].sparse else place
            for place, family in enumerate(sizes)
        }
        return Families(
            family=np.array([number[family] for family in of_term]),
            tries=np.array([priors.STEP_TRIES if family.kind == Kind.STEP else 1 for family in of_term]),
            inclusion=np.array([inclusion(family) for family in sizes]),
            passed_over=np.array([max(0, self.tried[family] - size) for family, size in sizes.items()]),
        )

    def _design(self, terms: list[Term], scale: Array | int) -> Iterator[tuple[Array, Array, Array]]:
        """Chunks of rows, the terms whose heads load on any of them, and their values times `scale`."""
        heads, scales = np.array([term.head for term in terms]), self.problem.loading * scale
        design = self.dictionary.design([term.shapes for term in terms])
        for start in range(0, len(self.problem), CHUNK):
            rows = np.arange(start, min(start + CHUNK, len(self.problem)))
            loading = np.ascontiguousarray(scales[:, start : start + CHUNK])
            live = np.flatnonzero(np.count_nonzero(loading, axis=1)[heads])
            yield rows, live, design._replace(terms=design.terms[live]).scaled(rows, heads[live], loading)

    def _normal_equations(self, terms: list[Term]) -> tuple[Array, Array]:
        """`X'WX` and `X'Wz` of iteratively reweighted least squares."""
        gradient, hessian = self.problem.derivatives(self.link)
        root = np.sqrt(hessian)
        working = root * self.link - gradient / root
        gram, moment = np.zeros((len(terms), len(terms))), np.zeros(len(terms))
        for part, live, design in self._design(terms, root):
            gram[np.ix_(live, live)] += design @ design.T
            moment[live] += design @ working[part]
        gram[np.diag_indices(len(terms))] *= 1 + 1e-5  # Above the rounding of single precision.
        # Sampled and weighted rows are noisier than their hessian says.
        precision = min(1.0, float(hessian.sum() / (gradient @ gradient + 1e-9)))
        return precision * gram, precision * moment

    def refit(self) -> None:
        """One Newton step on the present terms, then drop those that have shrunk away."""
        terms = sorted(self.weights)
        gram, moment = self._normal_equations(terms)
        start = np.array([max(self.variance.get(term, priors.NEW_TERM_VARIANCE), 1e-5) for term in terms])
        variance, shrinkage = shrink(gram, moment, self._families(terms), start)
        kept = np.flatnonzero((shrinkage > priors.DROPPED) | [not term.shapes for term in terms])
        terms, variance, shrinkage = [terms[place] for place in kept], variance[kept], shrinkage[kept]
        weights = np.linalg.solve(gram[np.ix_(kept, kept)] + np.diag(1 / variance), moment[kept])
        links = [weights[live].astype(np.float32) @ design for _, live, design in self._design(terms, 1)]
        move = np.concatenate(links) - self.link

        # Far from the answer a full step can overshoot. Some loss is allowed for the terms dropped.
        step, allowed = 1.0, self.problem.loss(self.link) + len(self.weights) + 20
        while step > 0.05 and self.problem.loss(self.link + step * move) > allowed:
            step /= 2
        self.link = self.link + step * move
        new = dict(zip(terms, weights.tolist(), strict=True))
        if step < 1:
            new = {term: old + step * (new.get(term, 0) - old) for term, old in self.weights.items()}
        self.weights, self.variance = new, dict(zip(terms, variance.tolist(), strict=True))
        strongest_first = np.argsort(-abs(weights), kind="stable")
        self.shrinkage = {terms[place]: float(shrinkage[place]) for place in strongest_first}
