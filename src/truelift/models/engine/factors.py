"""Effects of ids: one for each user and item, and products of their factors, all shrunk by evidence.

This is variational Bayes by coordinates. An id with few rows stays near zero, and a new id is zero,
so both fall back on what the features say.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from truelift.cells import Array
from truelift.models.engine.problem import Problem
from truelift.tmpknobs import K


@dataclass(frozen=True)
class Factors:
    """`effects` has an (ids, heads) table for each id column; `pairs` the user and item factors of each head."""

    effects: list[Array]
    pairs: list[list[Array]]

    def __call__(self, ids: Array) -> Array:
        """Every term on its own: each id column's effects, then each head's product."""
        terms = [table.take(ids[:, place], axis=0) for place, table in enumerate(self.effects)]
        for users, items in self.pairs:
            terms.append(
                np.einsum(
                    "ij,ij->i", users.take(ids[:, -2], axis=0), items.take(ids[:, -1], axis=0)
                )
            )
        return np.column_stack(terms)


class _Side:
    """One value for each id, with its posterior variance."""

    def __init__(self, ids: Array, mean: Array, prior: float) -> None:
        self.ids, self.mean, self.variance, self.prior = ids, mean, np.zeros(len(mean)), prior

    def update(
        self, pull: Array, bend: Array, doubt: Array | None = None, learn: bool = True
    ) -> Array:
        """One Newton step on each id's own rows. Gives each row's change."""
        size = len(self.mean)
        information = np.bincount(self.ids, bend, size)
        evidence = information * self.mean - np.bincount(self.ids, pull, size)
        if doubt is not None:
            information += np.bincount(self.ids, doubt, size)
        information[0] = evidence[0] = 0
        for _ in range(3 if learn else 0):
            variance = 1 / (information + 1 / self.prior)
            self.prior = float(
                np.clip(
                    ((evidence * variance) ** 2).sum() / ((information * variance).sum() + 1e-9),
                    1e-6,
                    9,
                )
            )
        self.variance = 1 / (information + 1 / self.prior)
        self.variance[0] = 0
        change = (evidence * self.variance - self.mean).clip(-1.5, 1.5)
        self.mean = self.mean + change
        return change.astype(np.float32).take(self.ids)

    def at_rows(self, values: Array) -> Array:
        return values.astype(np.float32).take(self.ids)


def fit_factors(
    problem: Problem,
    ids: Array,
    counts: list[int],
    paired: bool,
    link: Array,
    rng: np.random.Generator,
) -> tuple[Factors, Array]:
    """The factors, and their terms on each row as they would be had that row been left out."""
    link = link.copy()
    places = [place for place, head in enumerate(problem.heads) if head.rank is not None]
    members = [np.flatnonzero(problem.loading[place]) for place in places]
    parts = [problem[rows] for rows in members]
    effects, factors = [], []
    for place, rows in zip(places, members, strict=True):
        head = problem.heads[place]
        own = [ids[rows, column].astype(np.intp) for column in range(len(counts))]
        effects.append(
            [
                _Side(i, np.zeros(n), 0.01 if head.doubted else 0.2)
                for i, n in zip(own, counts, strict=True)
            ]
        )
        factors.append(
            [
                (
                    _Side(own[-2], np.zeros(counts[-2]), 0.3),
                    _Side(
                        own[-1], rng.normal(0, 0.5, counts[-1]) * (np.arange(counts[-1]) > 0), 0.3
                    ),
                )
                for _ in range(head.rank if paired else 0)
            ]
        )
    for sweep in range(int(K("sweeps", 16))):
        for h, (rows, part) in enumerate(zip(members, parts, strict=True)):
            loading = part.loading[places[h]]
            pull, bend = part.slopes(link[rows])
            pull, bend = pull * loading, bend * loading**2
            moved = np.zeros(len(rows), np.float32)
            for side in effects[h]:
                moved += side.update(pull + bend * moved, bend, learn=sweep > 0)
            settled = sweep >= K("free", 7)
            for pair in factors[h] if sweep >= 2 else ():
                for side, other in (pair, pair[::-1]):
                    partner = other.at_rows(other.mean)
                    doubt = bend * other.at_rows(other.variance) if settled else None
                    moved += partner * side.update(
                        (pull + bend * moved) * partner,
                        bend * partner * partner,
                        doubt,
                        learn=settled,
                    )
            link[rows] += moved * loading
            if settled:
                factors[h] = [(u, i) for u, i in factors[h] if u.mean.var() * i.mean.var() > 1e-5]
    pairs = [
        [
            np.array([pair[side].mean for pair in own]).reshape(len(own), counts[side - 2]).T.copy()
            for side in (0, 1)
        ]
        for own in factors
        if paired
    ]
    fitted = Factors(
        [np.column_stack([own[column].mean for own in effects]) for column in range(len(counts))],
        pairs,
    )
    terms = np.vstack(
        [
            fitted(ids[start : start + 50_000]).astype(np.float32)
            for start in range(0, len(ids), 50_000)
        ]
    )
    pull, bend = problem.slopes(link)
    spreads = np.zeros_like(terms)
    for h, rows in enumerate(members):
        own = [side.at_rows(side.variance) for side in effects[h]]
        if paired:
            own.append(
                sum(
                    (
                        a.at_rows(a.variance) * b.at_rows(b.mean**2)
                        for pair in factors[h]
                        for a, b in (pair, pair[::-1])
                    ),
                    np.zeros(len(rows)),
                )
            )
        spreads[rows, h :: len(members)] = np.array(own).T * parts[h].loading[places[h]][:, None]
    return fitted, terms + spreads * (pull / (1 - bend * abs(spreads).sum(axis=1)).clip(min=0.3))[
        :, None
    ]
