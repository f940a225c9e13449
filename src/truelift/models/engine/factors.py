"""Effects of ids: one for each user and item, and products of their factors.

Effects are shrunk by a prior variance that is estimated with them. Factors are kept only where the
residuals hold about as much structure as noise could, or more, and are shrunk by that noise. An id with
few rows stays near zero and a new id is zero, so both fall back on what the features say.
"""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from truelift.arrays import Array
from truelift.models.engine.priors import ID_FACTOR_ADMISSION, ID_FACTOR_PENALTY, ID_VARIANCE
from truelift.models.engine.problem import Problem

if TYPE_CHECKING:
    from scipy.sparse import coo_array

_INNER_FOLDS, _SWEEPS, _SWEEPS_BEFORE_FACTORS = 4, 9, 3
_CHUNK = 16_384


@dataclass(frozen=True)
class Factors:
    """One head's `effects` for each id column, and the factors of its `users` and `items`."""

    effects: list[Array]
    users: Array
    items: Array

    def __call__(self, ids: Array) -> list[Array]:
        """The total and, where there are several id columns, each one's own effect."""
        parts = [effect.take(ids[:, column]) for column, effect in enumerate(self.effects)]
        return [sum(parts, _products(self.users, self.items, ids)), *(parts if len(parts) > 1 else ())]


def _products(users: Array, items: Array, ids: Array) -> Array:
    products = np.zeros(len(ids), np.float32)
    for start in range(0, len(ids) if users.size else 0, _CHUNK):
        user, item = ids[start : start + _CHUNK, -2:].T
        products[start : start + _CHUNK] = np.einsum("ij,ij->i", users.take(user, 0), items.take(item, 0))
    return products


def id_columns(factors: list[Factors], ids: Array) -> Array:
    return np.array([column for head in factors for column in head(ids)]).T


class _Fit:
    """One head's factors while they are being fitted, on the rows that load on it."""

    def __init__(self, problem: Problem, head: int, ids: Array, counts: list[int]) -> None:
        loaded = problem.loading[head] != 0
        self.rows = slice(None) if loaded.all() else np.flatnonzero(loaded)
        self.problem, self.rank = problem[self.rows], problem.heads[head].rank or 0
        self.loading, self.ids = (self.problem.loading[head], np.asfortranarray(ids[self.rows], np.intp))
        self.effects = [np.zeros(count, np.float32) for count in counts]
        self.variances = [ID_VARIANCE] * len(counts)
        self.sides: list[Array] = [np.zeros((0, 0), np.float32)] * 2
        self.penalties: list[Array] = []
        self.product: Array = np.zeros(len(self.loading), np.float32)

    def derivatives(self, link: Array) -> tuple[Array, Array]:
        gradient, hessian = self.problem.derivatives(link[self.rows])
        return gradient * self.loading, hessian * self.loading**2

    def sweep(self, link: Array, *, learn_variances: bool) -> None:
        """A Newton step for each id on its own rows. It moves `link` too."""
        gradient, hessian = self.derivatives(link)
        moved = np.zeros(len(gradient), np.float32)
        for column, (effect, ids) in enumerate(zip(self.effects, self.ids.T, strict=True)):
            information = np.bincount(ids, hessian, len(effect))
            evidence = information * effect - np.bincount(ids, gradient + hessian * moved, len(effect))
            information[0] = evidence[0] = 0
            for _ in range(3 * learn_variances):  # MacKay's update.
                variance = 1 / (information + 1 / self.variances[column])
                spread = ((evidence * variance) ** 2).sum() / (information @ variance + 1e-9)
                self.variances[column] = float(np.clip(spread, 1e-6, 25))
            posterior_mean = evidence / (information + 1 / self.variances[column])
            step = (posterior_mean - effect).clip(-1.5, 1.5).astype(np.float32)
            effect += step
            moved += step.take(ids)
        for side, penalty in enumerate(self.penalties):
            moving, fixed = self.sides[side], self.sides[1 - side]
            slope = self._matrix(gradient + hessian * moved, side) @ fixed + penalty * moving
            curvature = self._matrix(hessian, side) @ fixed**2 + penalty
            moving[1:] -= (slope / curvature)[1:].clip(-1, 1)
            before, self.product = self.product, _products(self.sides[0], self.sides[1], self.ids)
            moved += self.product - before
        link[self.rows] += moved * self.loading

    @cached_property
    def _patterns(self) -> tuple[coo_array, coo_array]:
        from scipy.sparse import coo_array

        shape = [len(effect) for effect in self.effects[-2:]]
        pattern = coo_array((self.product, tuple(self.ids.T[-2:].astype(np.int32))), shape=shape)
        return pattern, pattern.T

    def _matrix(self, values: Array, side: int) -> coo_array:
        """The rows' values, by user and item or by item and user."""
        matrix = copy(self._patterns[side])
        matrix.data = values
        return matrix

    def find_factors(self, link: Array, rng: np.random.Generator) -> None:
        """Start from the residuals' leading singular vectors, scaled so that those of noise reach 1."""
        gradient, hessian = self.derivatives(link)
        user, item = self.ids.T[-2:]
        totals = [
            np.bincount(ids, hessian, len(effect))
            for ids, effect in zip((user, item), self.effects[-2:], strict=True)
        ]
        edge = sum(np.count_nonzero(total) ** 0.5 for total in totals) / float(hessian.sum()) ** 0.5
        scales = [
            (edge * (0.85 * total + 0.15 * total[total > 0].mean())).astype(np.float32) for total in totals
        ]
        scaled = -gradient * ((user > 0) & (item > 0)) / np.sqrt(scales[0][user] * scales[1][item])
        right = rng.standard_normal((len(totals[1]), min(self.rank + 4, *map(len, totals))), np.float32)
        for _ in range(6):
            right = self._matrix(scaled, 1) @ np.linalg.qr(self._matrix(scaled, 0) @ right)[0]
        right, strengths, _ = np.linalg.svd(right, full_matrices=False)
        if rank := min(self.rank, int((strengths > ID_FACTOR_ADMISSION).sum())):
            self.penalties = [ID_FACTOR_PENALTY * scale[:, None] for scale in scales]
            items = right[:, :rank] / np.sqrt(scales[1])[:, None]
            items *= 0.4 / np.sqrt(totals[1] @ items**2 / totals[1].sum())
            self.sides = [
                np.zeros((len(totals[0]), rank), np.float32),
                np.ascontiguousarray(items, np.float32),
            ]


def learn_factors(
    problem: Problem, ids: Array, counts: list[int], paired: bool, link: Array, rng: np.random.Generator
) -> list[Factors]:
    """Each head's factors, for what the `link` leaves unexplained. They move it."""
    fits = [
        _Fit(problem, place, ids, counts) for place, head in enumerate(problem.heads) if head.rank is not None
    ]
    for sweep in range(_SWEEPS):
        for fit in fits:
            if sweep == _SWEEPS_BEFORE_FACTORS and paired and fit.rank and len(fit.loading):
                fit.find_factors(link, rng)
            fit.sweep(link, learn_variances=sweep > 0)
    return [Factors(fit.effects, *fit.sides) for fit in fits]


def fit_factors(
    problem: Problem,
    rows: Array,
    ids: Array,
    counts: list[int],
    paired: bool,
    link: Array,
    rng: np.random.Generator,
) -> tuple[list[Factors], Array]:
    """Each head's factors, and their columns for all the `ids`, of which `problem` covers the `rows`.

    Later stages learn from those columns, and must not find a row's own outcome in them. So each row's
    come from a fit without its inner fold, and the inner folds are the same in every response.
    """

    def learn(used: Array) -> list[Factors]:
        return learn_factors(problem[used], ids[rows[used]], counts, paired, link[used], rng)

    factors = learn(np.arange(len(rows)))
    columns = np.empty((len(ids), id_columns(factors, ids[:0]).shape[1]), np.float32)
    for fold in range(_INNER_FOLDS):
        others = learn(np.flatnonzero(rows % _INNER_FOLDS != fold))
        columns[fold::_INNER_FOLDS] = id_columns(others, ids[fold::_INNER_FOLDS])
    return factors, columns
