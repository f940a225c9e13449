"""The regressions under the papers' estimators: LightGBM, NCF, or any scikit-learn learner."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import Encoder, Features
from truelift.feedback import InputError
from truelift.models.dense import Dense
from truelift.models.engine.forest import Forest, boost
from truelift.models.engine.problem import sigmoid
from truelift.models.engine.stack import Scale
from truelift.models.neural.settings import PAPER, Encoded, NetworkSettings

Fitted: TypeAlias = Callable[[Features], Array]
"""From rows, one column for each target."""

_PRIOR_ROWS = 20
_ID_FOLDS = 5
_THREAD_SETTINGS = ("n_jobs", "num_thread", "num_threads", "nthread", "nthreads")


def _openmp_limit() -> AbstractContextManager[object]:
    """One OpenMP thread on macOS.

    There torch, LightGBM and scikit-learn each load their own OpenMP, and with two of them loaded
    the worker threads that one starts can crash the process.
    """
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1, user_api="openmp") if sys.platform == "darwin" else nullcontext()


@dataclass(frozen=True, kw_only=True)
class NCF(NetworkSettings):
    """Neural collaborative filtering, the incentive paper's base model. It takes a network's settings."""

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
    network: Encoded
    binary: bool

    def __call__(self, x: Features) -> Array:
        return sigmoid(self.network(x)) if self.binary else self.network(x)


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
            own, size = ids[:, place], _ID_FOLDS * column.id_count
            sums, counts = (
                np.bincount(own * _ID_FOLDS + fold, part, size).reshape(-1, _ID_FOLDS)
                for part in (centred, None)
            )
            tables.append(sums.sum(axis=1) / (counts.sum(axis=1) + _PRIOR_ROWS))
            values[:, place] = (sums.sum(axis=1)[own] - sums[own, fold]) / (
                counts.sum(axis=1)[own] - counts[own, fold] + _PRIOR_ROWS
            )
        return cls(tables), values

    def __call__(self, ids: Array) -> Array:
        return (
            np.array([table[own] for table, own in zip(self.tables, ids.T, strict=True)])
            .reshape(ids.shape[::-1])
            .T
        )


@dataclass(frozen=True)
class TreeFit:
    mean: float
    ids: IdMeans
    scale: Scale
    forest: Forest | None

    def __call__(self, x: Features) -> Array:
        return self.mean + (
            self.forest(self.scale.extend(x, self.ids(x.ids)).bins) if self.forest else np.zeros(len(x))
        )


@dataclass(frozen=True)
class LearnerFit:
    dense: Dense
    ids: IdMeans
    learned: Any

    def __call__(self, x: Features) -> Array:
        matrix = np.hstack([self.dense(x.bins), self.ids(x.ids)])
        if not len(x) or isinstance(self.learned, Linear | BoosterText):
            return self.learned(matrix) if len(x) else np.zeros(0)
        with _openmp_limit():
            if hasattr(self.learned, "predict_proba"):
                return self.learned.predict_proba(matrix)[:, 1]
            return self.learned.predict(matrix)


@dataclass(frozen=True)
class Linear:
    weights: Array
    intercept: float
    logistic: bool

    def __call__(self, matrix: Array) -> Array:
        link = matrix @ self.weights + self.intercept
        return sigmoid(link) if self.logistic else link


@dataclass(frozen=True)
class BoosterText:
    text: str

    @cached_property
    def _booster(self) -> Any:
        import lightgbm

        with _openmp_limit():
            return lightgbm.Booster(model_str=self.text)

    def __call__(self, matrix: Array) -> Array:
        return np.asarray(self._booster.predict(matrix, num_threads=1))


@dataclass(frozen=True)
class EachTarget:
    fits: list[Callable[[Features], Array]]

    def __call__(self, x: Features) -> Array:
        return np.column_stack([fit(x) for fit in self.fits])


def regress(
    learner: Any, encoder: Encoder, x: Features, targets: Array, weight: Array, rng: np.random.Generator
) -> Fitted:
    """Fit each column of `targets`. With no learner: NCF for user and item ids, else LightGBM."""
    if learner is None and any(column.kind == "id" for column in encoder.columns):
        learner = NCF()
    if isinstance(learner, NCF):
        return learner.regress(encoder, x, targets, weight, rng)
    return EachTarget([_regress_one(learner, encoder, x, target, weight, rng) for target in targets.T])


def _regress_one(
    learner: Any, encoder: Encoder, x: Features, target: Array, weight: Array, rng: np.random.Generator
) -> Any:
    mean = float(np.average(target, weights=weight))
    ids, id_values = IdMeans.learn(encoder, x.ids, target - mean, rng)
    if learner in (None, "lightgbm") or target.min() == target.max():
        scale, labels = (
            Scale.of(id_values),
            [p for p, column in enumerate(encoder.binned) if column.kind == "label"],
        )
        return TreeFit(
            mean,
            ids,
            scale,
            boost(labels, scale.extend(x, id_values).bins, target - mean, weight, rng, proof=0),
        )
    dense = Dense.of(encoder)
    with _openmp_limit():
        learned = _portable(_fit(learner, np.hstack([dense(x.bins), id_values]), target, weight, rng))
    return LearnerFit(dense, ids, learned)


def _fit(learner: Any, matrix: Array, target: Array, weight: Array, rng: np.random.Generator) -> Any:
    """A copy is fitted, never the caller's own learner."""
    from sklearn.base import clone, is_classifier
    from sklearn.utils.validation import has_fit_parameter

    own = clone(learner)
    unseeded = [
        name for name, value in own.get_params().items() if name.endswith("random_state") and value is None
    ]
    own.set_params(**dict.fromkeys(unseeded, int(rng.integers(2**31))))
    if sys.platform == "darwin":  # LightGBM's own count of threads overrides `_openmp_limit`.
        own.set_params(**{name: 1 for name in own.get_params() if name.endswith(_THREAD_SETTINGS)})
    if is_classifier(own) and (target.dtype != bool or not hasattr(own, "predict_proba")):
        raise InputError(
            f"{type(own).__name__} cannot serve here: IPS and DR regress numbers, and OR needs chances. "
            "Give a regressor."
        )
    if weight.min() == weight.max():
        return own.fit(matrix, target.astype(int if is_classifier(own) else float))
    if not has_fit_parameter(own, "sample_weight"):
        raise InputError(
            f"This log is sampled and weighted, and {type(own).__name__} takes no weights. Choose another."
        )
    return own.fit(matrix, target.astype(int if is_classifier(own) else float), sample_weight=weight)


def _portable(learned: Any) -> Any:
    """A form that the model file can hold, where there is one."""
    kind = type(learned)
    if kind.__module__.startswith("lightgbm."):
        return BoosterText(learned.booster_.model_to_string())
    logistic = kind.__name__.startswith("LogisticRegression")
    plain = kind.__name__.removesuffix("CV") in (
        "LinearRegression",
        "Ridge",
        "Lasso",
        "ElasticNet",
        "BayesianRidge",
    )
    if kind.__module__.startswith("sklearn.linear_model") and (logistic or plain):
        return Linear(np.ravel(learned.coef_), float(np.ravel(learned.intercept_)[0]), logistic)
    return learned
