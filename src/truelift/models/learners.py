"""The regressions under the papers' estimators: LightGBM, NCF, or any scikit-learn learner."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from truelift.arrays import Array
from truelift.encoding.features import Encoder, Features
from truelift.models.dense import Dense
from truelift.models.engine.forest import Forest, boost
from truelift.models.engine.stages import Scale
from truelift.models.folds import Fitted
from truelift.models.foreign import Learner, fit_learner
from truelift.models.neural.settings import PAPER, FeatureNetwork, NetworkSettings

_PRIOR_ROWS = 20
_ID_FOLDS = 5


@dataclass(frozen=True, kw_only=True)
class NCF(NetworkSettings):
    """Neural collaborative filtering, the incentive paper's base model. It takes a network's settings.

    Examples:
        >>> tl.CFDR(learner=tl.NCF(embedding=16)).learner.hidden
        (32, 32)
    """

    @classmethod
    def paper(cls, **changes: Any) -> NCF:
        """One linear layer over two 64-dimensional embeddings, as in the authors' code."""
        return cls(**PAPER | changes)

    def regress(
        self, encoder: Encoder, x: Features, targets: Array, weight: Array, rng: np.random.Generator
    ) -> Fitted:
        from truelift.models.neural import losses

        binary = targets.dtype == bool
        loss, everyone = losses.binary if binary else losses.squared, [np.arange(len(x))]
        return NetworkFit(
            self.networks(encoder, x, targets, weight, everyone, [targets.shape[1]], loss, rng)[0], binary
        )


@dataclass(frozen=True)
class NetworkFit:
    network: FeatureNetwork
    binary: bool

    def __call__(self, x: Features) -> Array:
        return expit(self.network(x)) if self.binary else self.network(x)


@dataclass(frozen=True)
class IdMeans:
    """For each id column, each id's shrunken mean of a target, less the overall mean."""

    tables: list[Array]

    @classmethod
    def learn(
        cls, encoder: Encoder, ids: Array, centred: Array, rng: np.random.Generator
    ) -> tuple[IdMeans, Array]:
        """The means, and their values on these rows out of fold."""
        tables, values, fold = [], np.empty(ids.shape), rng.integers(0, _ID_FOLDS, len(ids))
        for place, column in enumerate(encoder.indexed):
            id_, size = ids[:, place], _ID_FOLDS * column.id_count
            sums, counts = (
                np.bincount(id_ * _ID_FOLDS + fold, part, size).reshape(-1, _ID_FOLDS)
                for part in (centred, None)
            )
            tables.append(sums.sum(axis=1) / (counts.sum(axis=1) + _PRIOR_ROWS))
            other_sum, other_count = (total.sum(axis=1)[id_] - total[id_, fold] for total in (sums, counts))
            values[:, place] = other_sum / (other_count + _PRIOR_ROWS)
        return cls(tables), values

    def __call__(self, ids: Array) -> Array:
        means = [table[column] for table, column in zip(self.tables, ids.T, strict=True)]
        return np.reshape(means, ids.shape[::-1]).T


@dataclass(frozen=True)
class TreeFit:
    mean: float
    ids: IdMeans
    scale: Scale
    forest: Forest | None

    def __call__(self, x: Features) -> Array:
        if not self.forest:
            return np.full(len(x), self.mean)
        return self.mean + self.forest(self.scale.extend(x, self.ids(x.ids)).bins)


@dataclass(frozen=True)
class LearnerFit:
    dense: Dense
    ids: IdMeans
    learned: Callable[[Array], Array]

    def __call__(self, x: Features) -> Array:
        return self.learned(np.hstack([self.dense(x.bins), self.ids(x.ids)])) if len(x) else np.zeros(0)


@dataclass(frozen=True)
class EachTarget:
    fits: list[Fitted]

    def __call__(self, x: Features) -> Array:
        return np.column_stack([fit(x) for fit in self.fits])


def regress(
    learner: Learner, encoder: Encoder, x: Features, targets: Array, weight: Array, rng: np.random.Generator
) -> Fitted:
    """Fit each column of `targets`. With no learner: NCF for user and item ids, else LightGBM."""
    if learner is None and any(column.kind == "id" for column in encoder.columns):
        learner = NCF()
    if isinstance(learner, NCF):
        return learner.regress(encoder, x, targets, weight, rng)
    return EachTarget([_regress_one(learner, encoder, x, target, weight, rng) for target in targets.T])


def _regress_one(
    learner: Learner, encoder: Encoder, x: Features, target: Array, weight: Array, rng: np.random.Generator
) -> Fitted:
    mean = float(np.average(target, weights=weight))
    ids, id_values = IdMeans.learn(encoder, x.ids, target - mean, rng)
    if learner in (None, "lightgbm") or target.min() == target.max():
        scale = Scale.of(id_values)
        labels = [place for place, column in enumerate(encoder.binned) if column.kind == "label"]
        forest = boost(labels, scale.extend(x, id_values).bins, target - mean, weight, rng, proof=0)
        return TreeFit(mean, ids, scale, forest)
    dense = Dense.of(encoder)
    return LearnerFit(
        dense, ids, fit_learner(learner, np.hstack([dense(x.bins), id_values]), target, weight, rng)
    )
