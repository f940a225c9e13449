"""A caller's scikit-learn learner: fitted as a copy, and turned where possible into what a file can hold."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from scipy.special import expit

from truelift.arrays import Array
from truelift.feedback import InputError

Learner: TypeAlias = Any
_THREAD_SETTINGS = ("n_jobs", "num_thread", "num_threads", "nthread", "nthreads")


def _openmp_limit() -> AbstractContextManager[object]:
    """One OpenMP thread on macOS.

    There torch, LightGBM and scikit-learn each load their own OpenMP, and with two of them loaded
    the worker threads that one starts can crash the process.
    """
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1, user_api="openmp") if sys.platform == "darwin" else nullcontext()


@dataclass(frozen=True)
class Linear:
    weights: Array
    intercept: float
    logistic: bool

    def __call__(self, matrix: Array) -> Array:
        link = matrix @ self.weights + self.intercept
        return expit(link) if self.logistic else link


@dataclass(frozen=True)
class BoosterText:
    text: str

    @cached_property
    def _booster(self) -> Learner:
        import lightgbm

        with _openmp_limit():
            return lightgbm.Booster(model_str=self.text)

    def __call__(self, matrix: Array) -> Array:
        return np.asarray(self._booster.predict(matrix, num_threads=1))


@dataclass(frozen=True)
class OtherLearner:
    """A fitted learner that only pickle could save."""

    learner: Learner

    def __call__(self, matrix: Array) -> Array:
        with _openmp_limit():
            if hasattr(self.learner, "predict_proba"):
                return self.learner.predict_proba(matrix)[:, 1]
            return self.learner.predict(matrix)


def fit_learner(
    learner: Learner, matrix: Array, target: Array, weight: Array, rng: np.random.Generator
) -> Callable[[Array], Array]:
    from sklearn.base import clone, is_classifier
    from sklearn.utils.validation import has_fit_parameter

    learner, name = clone(learner), type(learner).__name__
    settings, seed = learner.get_params(), int(rng.integers(2**31))
    learner.set_params(
        **{s: seed for s, value in settings.items() if s.endswith("random_state") and value is None}
    )
    if sys.platform == "darwin":  # LightGBM's own count of threads overrides `_openmp_limit`.
        learner.set_params(**{setting: 1 for setting in settings if setting.endswith(_THREAD_SETTINGS)})
    if is_classifier(learner) and (target.dtype != bool or not hasattr(learner, "predict_proba")):
        raise InputError(
            f"{name} cannot serve here: IPS and DR regress numbers, and OR needs chances. Give a regressor."
        )
    weights = {"sample_weight": weight} if np.ptp(weight) else {}
    if weights and not has_fit_parameter(learner, "sample_weight"):
        raise InputError(f"This log is sampled and weighted, and {name} takes no weights. Choose another.")
    with _openmp_limit():
        return _portable(
            learner.fit(matrix, target.astype(int if is_classifier(learner) else float), **weights)
        )


def _portable(fitted: Learner) -> Callable[[Array], Array]:
    """The classes must match exactly, as a subclass may predict in its own way."""
    from lightgbm import LGBMClassifier, LGBMRegressor
    from sklearn import linear_model as lm

    if type(fitted) in (LGBMClassifier, LGBMRegressor):
        return BoosterText(fitted.booster_.model_to_string())
    logistic = type(fitted) in (lm.LogisticRegression, lm.LogisticRegressionCV)
    penalised = lm.Ridge, lm.RidgeCV, lm.Lasso, lm.LassoCV, lm.ElasticNet, lm.ElasticNetCV, lm.BayesianRidge
    if logistic or type(fitted) in (lm.LinearRegression, *penalised):
        return Linear(np.ravel(fitted.coef_), float(np.ravel(fitted.intercept_)[0]), logistic)
    return OtherLearner(fitted)
