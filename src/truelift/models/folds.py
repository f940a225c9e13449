"""Cross-fitting: a fit without each fold, and each row's prediction from the fit that never saw it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, TypeVar

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import Features
from truelift.encoding.layout import Layout
from truelift.encoding.rows import FOLDS, Rows
from truelift.feedback import progress
from truelift.hashing import uniform
from truelift.means import Means
from truelift.models.engine.priors import INNER_FOLDS, TWO_FOLD_ROWS
from truelift.threads import cores, in_parallel, in_worker

T = TypeVar("T")
Fitted: TypeAlias = Callable[[Features], Array]

_CHUNK = 16_384  # Rows whose predictions stay in the processor's cache.
_THREADED_ROWS = 20_000  # On fewer, threads would only wait for each other's turn at the interpreter.


class Predictor(Protocol):
    def predict(self, x: Features) -> Means:
        """Valid means for every row."""


def seeded(*seeds: int) -> np.random.Generator:
    return np.random.default_rng([seed % 2**64 for seed in seeds])


def cross_fit(
    learn: Callable[[Rows, Layout, np.random.Generator], T], rows: Rows, layout: Layout, label: str
) -> list[T]:
    """For each fold, what `learn` makes of the other folds."""
    return without_each_fold(lambda _, training, rng: learn(training, layout, rng), rows, layout, label)


def without_each_fold(
    learn: Callable[[int, Rows, np.random.Generator], T], rows: Rows, layout: Layout, label: str
) -> list[T]:
    """The same, for work that must know which fold is left out."""
    with progress(label, FOLDS) as step:

        def without(fold: int) -> T:
            learned = learn(fold, rows[rows.fold != fold], seeded(layout.seed, fold))
            step(1)
            return learned

        return in_parallel(without, range(FOLDS), threads=cores() if len(rows) > _THREADED_ROWS else 1)


def inner_folds(rows: Rows, layout: Layout, rng: np.random.Generator) -> list[Array]:
    """A further split of one fit's rows, as each part's members. Rows that share an error stay together."""
    count = INNER_FOLDS if len(rows) < TWO_FOLD_ROWS else 2
    unit = rows.key if layout.roles.user and not layout.roles.cluster else rows.cluster
    inner = (uniform(unit, int(rng.integers(2**31)), "inner") * count).astype(int)
    return [inner == fold for fold in range(count)]


def cross_predicted(fit_without: Callable[[Array], Array], folds: Sequence[Array]) -> Array:
    """`fit_without` gives its predictions for the rows of one inner fold, along its last axis."""
    places = np.concatenate([np.flatnonzero(fold) for fold in folds])
    return np.concatenate([fit_without(fold) for fold in folds], -1).take(places.argsort(), -1)


def in_chunks(predict: Fitted, x: Features) -> Array:
    if len(x) <= _CHUNK:
        return predict(x)
    chunks = (x[start : start + _CHUNK] for start in range(0, len(x), _CHUNK))
    return np.concatenate([*map(predict, chunks)] if in_worker() else in_parallel(predict, chunks))


def predicted(predictor: Predictor, x: Features) -> Means:
    """For any number of rows."""
    return Means(
        predictor.predict(x[:1]).quantities, in_chunks(lambda some: predictor.predict(some).values, x)
    )


def by_fold(fits: Sequence[Fitted], rows: Rows) -> Array:
    """Each row's prediction from the fit that did not see its fold."""
    members = [np.flatnonzero(rows.fold == fold) for fold in range(FOLDS)]
    parts = np.concatenate(
        [in_chunks(fit, rows.x[inside]) for fit, inside in zip(fits, members, strict=True)]
    )
    place = np.empty(len(rows), np.intp)
    place[np.concatenate(members)] = np.arange(len(rows))
    return parts.T.take(place, axis=-1).T
