"""A sparse Bayesian regression that grows its own terms.

A term is a shape of one column, or a product of up to three. Each round scores every candidate on
the residuals, admits the promising ones, takes a Newton step under the prior of `shrinkage`, and
drops the terms that the evidence has shrunk away.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from truelift.cells import Array
from truelift.models.engine.problem import Problem
from truelift.models.engine.shapes import BINS, Axis, Kind, best_step
from truelift.models.engine.shrinkage import FLAT, Families, shrink
from truelift.tmpknobs import K

_CHUNK = 8192
_BELIEF = {
    Kind.LEVEL: 0.5,
    Kind.LINE: 0.4,
    Kind.BEND: 0.3,
    Kind.WAVE: 0.15,
    Kind.STEP: 0.15,
    Kind.FLAG: 0.3,
    Kind.PAIR: 0.15,
    Kind.TRIPLE: 0.03,
}


@dataclass(frozen=True)
class Regression:
    """Shape `s` is `tables[s][bins[:, columns[s]]]`. A row of `terms` names three shapes to multiply."""

    columns: Array
    tables: Array
    terms: Array
    weights: Array

    @cached_property
    def _lookup(self) -> tuple[Array, Array]:
        return self.tables.astype(float), BINS * np.arange(len(self.columns))[:, None]

    def __call__(self, bins: Array) -> Array:
        """Shaped (rows, heads)."""
        if not bins.shape[1]:
            return np.tile(self.weights.sum(axis=0), (len(bins), 1))
        tables, offsets = self._lookup
        first, second, third = tables.take(bins.T[self.columns] + offsets)[self.terms.T]
        return (first * second * third).T @ self.weights


class _Term(NamedTuple):
    head: int
    shapes: tuple[int, ...]


class Search:
    """The state of a fit. Columns can be added between rounds."""

    def __init__(self, problem: Problem, width: float) -> None:
        self.problem, self.width = problem, width
        self.axes: list[Axis] = []
        self.bins: list[Array] = []
        self.first_head: list[int] = []
        self.shapes: list[tuple[int, Kind, Array]] = []
        self.own_shapes: list[list[int]] = []
        self.weights = {_Term(head, ()): 0.0 for head in range(len(problem.heads))}
        self.weights[_Term(0, ())] = problem.start
        self.variance: dict[_Term, float] = {}
        self.trust: dict[_Term, float] = {}
        self.candidates: Counter[tuple[int, int, int]] = Counter()
        self.matters = np.zeros((len(problem.heads), 0), bool)
        self.members = [np.flatnonzero(loading) for loading in problem.loading]
        self.link = np.full(len(problem), problem.start, np.float32)

    def add_column(self, axis: Axis, bins: Array, first_head: int = 0) -> None:
        """Heads before `first_head` may not use it."""
        self.axes.append(axis)
        self.bins.append(np.ascontiguousarray(bins))
        self.first_head.append(first_head)
        self.own_shapes.append([])
        self.matters = np.column_stack([self.matters, np.full(len(self.matters), axis.derived)])
        for kind, table in axis.shapes()[: int(K("pshapes", 1)) if first_head else None]:
            self._add_shape(len(self.axes) - 1, kind, table)

    def _add_shape(self, column: int, kind: Kind, table: Array) -> int:
        table = table.astype(np.float32)
        for known in self.own_shapes[column]:
            if np.array_equal(self.shapes[known][2], table):
                return known
        self.shapes.append((column, kind, table))
        self.own_shapes[column].append(len(self.shapes) - 1)
        return len(self.shapes) - 1

    def grow(self, *, curves: bool = True, products: bool = True) -> None:
        """One round."""
        pull, bend = self.problem.slopes(self.link)
        self.candidates.clear()
        found: list[_Term] = []
        for head, loading in enumerate(self.problem.loading):
            rows = self.members[head] if len(self.members[head]) < len(pull) else slice(None)
            own = pull[rows] * loading[rows], bend[rows] * loading[rows] ** 2
            if head:  # The first head can explain part of whatever this one could.
                own = (
                    own[0],
                    own[1]
                    * max(
                        0.1,
                        1 - float(bend @ loading) ** 2 / float(own[1].sum() * bend.sum() + 1e-9),
                    ),
                )
            for scored in (
                self._singles(head, rows, *own, curves),
                self._products(head, rows, *own) if products else [],
            ):
                fresh = sorted(
                    (pair for pair in scored if pair[1] not in self.weights), reverse=True
                )
                room = int(
                    K("room", 25) * self.width * (0.5 if self.problem.heads[head].doubted else 1)
                )
                found += [term for score, term in fresh[:room] if score > K("admit", 2.0)]
        found += [
            _Term(0, term.shapes)
            for term in found
            if self.problem.heads[term.head].doubted
            and all(self.first_head[self.shapes[s][0]] == 0 for s in term.shapes)
        ]
        self.weights = dict.fromkeys(found, 0.0) | self.weights
        self.refit()

    def _singles(
        self, head: int, rows: Array | slice, pull: Array, bend: Array, curves: bool
    ) -> Iterator[tuple[float, _Term]]:
        pull, bend = pull.astype(float), bend.astype(float)
        for column, axis in enumerate(self.axes):
            if head < self.first_head[column] or (
                self.first_head[column] and K("pgain", 0) and head > 1
            ):
                continue
            bins = self.bins[column][rows].astype(np.intp)
            pulls, bends = np.bincount(bins, pull, BINS), np.bincount(bins, bend, BINS)
            used = []
            for shape in self.own_shapes[column]:
                _, kind, table = self.shapes[shape]
                term = _Term(head, (shape,))
                if self.trust.get(term, 0) > 0.5:
                    used.append(table)
                if curves or kind in (Kind.LINE, Kind.FLAG):
                    self.candidates[self._family(term)] += kind != Kind.STEP
                    yield (
                        float(table @ pulls) ** 2 / float(table**2 @ bends + 1)
                        + K("bonus", 2) * self.matters[:, column].any(),
                        term,
                    )
            if (
                curves
                and not self.first_head[column]
                and (step := best_step(axis, pulls, bends, used))
            ):
                term = (
                    _Term(head, (self._add_shape(column, Kind.STEP, step[1]),))
                    if step[0] > K("stepmin", 8)
                    else None
                )
                self.candidates[head, Kind.STEP, self._standing(head, [column])] += 1
                if term:
                    yield step[0], term

    def _products(
        self, head: int, rows: Array | slice, pull: Array, bend: Array
    ) -> Iterator[tuple[float, _Term]]:
        """Each trusted term, times each shape that some head trusts."""
        most = int(K("parents", 24) * self.width)
        ranked = sorted(self.trust, key=lambda t: (t.head != head, -abs(self.weights[t])))
        trusted = [t for t in ranked if t.shapes and self.trust[t] > 0.5]
        allowed = [
            s
            for s, (c, kind, _) in enumerate(self.shapes)
            if head * K("pprod", 0) >= self.first_head[c] and kind != Kind.WAVE
        ]
        plain = [s for s in allowed if self.shapes[s][1] in (Kind.LINE, Kind.FLAG)]
        plain.sort(key=lambda s: not self.matters[:, self.shapes[s][0]].any())
        factors = [
            s
            for s in dict.fromkeys([*(s for t in trusted for s in t.shapes), *plain])
            if s in allowed
        ][:most]
        pairs = [t.shapes for t in trusted if t.head == head and len(t.shapes) == 2][: most // 3]
        parents = [*((s,) for s in factors), *pairs]
        if len(factors) < 2:
            return
        sums = np.zeros((2, len(parents), len(factors)))
        rows = np.arange(len(self.problem))[rows]
        for start in range(0, len(rows), _CHUNK):
            part = slice(start, start + _CHUNK)
            values = self._values(parents, rows[part])
            sums[0] += (values * pull[part]) @ values[: len(factors)].T
            values *= values
            sums[1] += (values * bend[part]) @ values[: len(factors)].T
        scores, seen = sums[0] ** 2 / (sums[1] + 1), set()
        for parent, own in zip(parents, scores.tolist(), strict=True):
            for factor, score in zip(factors, own, strict=True):
                term = _Term(head, tuple(sorted((*parent, factor))))
                if term not in seen and len({self.shapes[s][0] for s in term.shapes}) == len(
                    term.shapes
                ):
                    seen.add(term)
                    family = self._family(term)
                    self.candidates[family] += 1
                    yield score + K("pbonus", 2) * (family[2] - 2), term

    def _values(self, products: list[tuple[int, ...]], rows: Array | slice) -> Array:
        shapes: dict[int, Array] = {}
        columns: dict[int, Array] = {}
        for shape in {shape for product in products for shape in product}:
            column, _, table = self.shapes[shape]
            if column not in columns:
                columns[column] = self.bins[column][rows].astype(np.intp)
            shapes[shape] = table.take(columns[column], mode="clip")
        values = np.ones((len(products), len(self.link[rows])), np.float32)
        for value, product in zip(values, products, strict=True):
            for shape in product:
                value *= shapes[shape]
        return values

    def _standing(self, head: int, columns: list[int]) -> int:
        """2 where the columns all matter to this head, 1 where they matter to some head, else 0."""
        return min(
            (2 if self.matters[head, c] else int(self.matters[:, c].any()) for c in columns),
            default=0,
        )

    def _family(self, term: _Term) -> tuple[int, int, int]:
        columns = [self.shapes[shape][0] for shape in term.shapes]
        if len(columns) != 1:
            return (
                term.head,
                {0: Kind.LEVEL, 2: Kind.PAIR, 3: Kind.TRIPLE}[len(columns)],
                self._standing(term.head, columns),
            )
        kind = self.shapes[term.shapes[0]][1]
        if kind in (Kind.LINE, Kind.FLAG):  # A column must not vouch for itself.
            others = np.delete(self.matters[:, columns[0]], term.head).any()
            return term.head, kind, 2 if self.axes[columns[0]].derived else int(others)
        return term.head, kind, self._standing(term.head, columns)

    def _families(self, terms: list[_Term]) -> Families:
        keys = [self._family(term) for term in terms]
        counts, heads = Counter(keys), self.problem.heads
        places = {key: place for place, key in enumerate(counts)}
        flat = [not term.shapes and not heads[term.head].doubted for term in terms]
        beliefs = [
            _BELIEF[Kind(kind)]
            * K("belief", 1.7)
            * (
                1
                if kind == Kind.LEVEL
                else (K("doubt", 0.1) if heads[head].doubted else heads[head].belief)
                * ((0.5, 1, 1) if kind in (Kind.LINE, Kind.FLAG) else (0.1, 0.3, 1))[standing]
            )
            for head, kind, standing in places
        ]
        return Families(
            np.where(flat, FLAT, [places[key] for key in keys]),
            np.array([K("tries", 15) if kind == Kind.STEP else 1 for _, kind, _ in keys]),
            np.array(beliefs),
            np.array([max(0, self.candidates[key] - counts[key]) for key in places]),
        )

    def _design(self, terms: list[_Term]) -> Iterator[tuple[slice, Array]]:
        heads = [term.head for term in terms]
        for start in range(0, len(self.problem), _CHUNK):
            part = slice(start, start + _CHUNK)
            design = self._values([term.shapes for term in terms], part)
            for head in set(heads) - {0}:
                design[heads.index(head) : heads.index(head) + heads.count(head)] *= (
                    self.problem.loading[head, part]
                )
            yield part, design

    def refit(self) -> None:
        """One Newton step on the present terms, then drop those that have shrunk away."""
        terms = sorted(self.weights)
        pull, bend = self.problem.slopes(self.link)
        root = np.sqrt(bend)
        working = root * self.link - pull / root
        gram, moment = np.zeros((len(terms), len(terms))), np.zeros(len(terms))
        for part, design in self._design(terms):
            design *= root[part]
            gram += design @ design.T
            moment += design @ working[part]
        start = np.array([max(self.variance.get(term, K("v0", 0.003)), 1e-5) for term in terms])
        weights, variance, trust = shrink(
            gram, moment, self._families(terms), start, int(K("inner", 6))
        )
        kept = np.flatnonzero(
            (trust > K("keep", 0.03)) | np.array([not term.shapes for term in terms])
        )
        weights = np.linalg.solve(
            gram[np.ix_(kept, kept)] + np.diag(1 / variance[kept]), moment[kept]
        )
        terms = [terms[place] for place in kept]
        self.variance, self.trust = (
            dict(zip(terms, part[kept].tolist(), strict=True)) for part in (variance, trust)
        )
        link = np.concatenate(
            [weights.astype(np.float32) @ design for _, design in self._design(terms)]
        )
        old, new, step = self.weights, dict(zip(terms, weights.tolist(), strict=True)), 1.0
        while (
            step > 0.05
            and self.problem.loss(self.link + step * (link - self.link))
            > min(
                self.problem.loss(self.link + step / 2 * (link - self.link)),
                self.problem.loss(self.link),
            )
            + len(old)
            + 20
        ):
            step /= 2
        self.link = self.link + step * (link - self.link)
        self.weights = (
            new if step == 1 else {t: w + step * (new.get(t, 0) - w) for t, w in old.items()}
        )
        self.matters[:] = [axis.derived for axis in self.axes]
        for term, own in self.trust.items():
            if own > K("matter", 0.8):
                self.matters[term.head, [self.shapes[shape][0] for shape in term.shapes]] = True

    def regression(self) -> Regression:
        products = sorted({term.shapes for term in self.weights})
        used = sorted({shape for product in products for shape in product})
        places = {shape: place for place, shape in enumerate(used, 1)}
        weights = np.zeros((len(products), len(self.problem.heads)))
        for term, weight in self.weights.items():
            weights[products.index(term.shapes), term.head] = weight
        return Regression(
            np.array([0, *(self.shapes[shape][0] for shape in used)]),
            np.array([np.ones(BINS, np.float32), *(self.shapes[shape][2] for shape in used)]),
            np.array(
                [[*(places[shape] for shape in product), 0, 0, 0][:3] for product in products]
            ),
            weights,
        )
