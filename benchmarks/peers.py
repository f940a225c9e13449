"""CausalML and EconML, set up as an expert would: tuned trees, encoded labels, a spend model."""

from collections.abc import Callable
from typing import Any

import lightgbm
import numpy as np
import polars as pl
from causalml.inference.meta import BaseDRRegressor, BaseRLearner, BaseXRegressor
from econml.dml import CausalForestDML
from econml.iv.dr import IntentToTreatDRIV
from econml.metalearners import SLearner, TLearner
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.model_selection import cross_val_predict, train_test_split
from sklearn.multioutput import MultiOutputRegressor
from sklearn.preprocessing import PolynomialFeatures, TargetEncoder

from truelift.arrays import Array


class Trees(RegressorMixin, BaseEstimator):
    """Small randomised trees, stopped early on a fifth of the rows."""

    def fit(self, x: Array, y: Array, sample_weight: Array | None = None) -> "Trees":
        y = np.ravel(y).astype(float)
        weight = np.ones(len(y)) if sample_weight is None else sample_weight
        train, check = (
            lightgbm.Dataset(x[rows], y[rows], weight=weight[rows])
            for rows in train_test_split(np.arange(len(y)), test_size=0.2, random_state=0)
        )
        settings = {
            "objective": "binary" if set(np.unique(y)) <= {0, 1} else "regression",
            "eta": 0.08,
            "max_leaves": 12,
            "min_child_samples": min(100, len(y) // 20 + 1),
            "reg_lambda": 20,
            "max_bin": 63,
            "extra_trees": True,
            "early_stopping_round": 25,
            "n_jobs": 1,
            "verbosity": -1,
        }
        self.trees_ = lightgbm.train(settings, train, 600, valid_sets=[check])
        return self

    def predict(self, x: Array) -> Array:
        return self.trees_.predict(x, num_threads=1)


class Chances(ClassifierMixin, BaseEstimator):
    """`Trees` as a yes-or-no classifier."""

    def fit(self, x: Array, y: Array, sample_weight: Array | None = None) -> "Chances":
        self.classes_ = np.array([0, 1])
        self.trees_ = Trees().fit(x, y, sample_weight)
        return self

    def predict_proba(self, x: Array) -> Array:
        return np.abs(self.trees_.predict(x)[:, None] - [1, 0])

    def predict(self, x: Array) -> Array:
        return (self.trees_.predict(x) > 0.5).astype(int)


def matrices(log: pl.DataFrame, new: pl.DataFrame, targets: list[Array]) -> tuple[Array, Array]:
    """Both tables as numbers: gaps filled by the median, labels by cross-fitted target means."""
    labels = [c for c in new.columns if new[c].dtype == pl.String or c in ("user", "item")]
    numbers = [pl.col(c).fill_null(log[c].median()) for c in new.columns if c not in labels]
    old_parts, new_parts = ([t.select(numbers).to_numpy()] if numbers else [] for t in (log, new))
    for target in targets if labels else []:
        encoder = TargetEncoder(target_type="continuous", random_state=0)
        old_parts.append(encoder.fit_transform(log[labels].to_numpy().astype(str), target))
        new_parts.append(encoder.transform(new[labels].to_numpy().astype(str)))
    return np.hstack(old_parts), np.hstack(new_parts)


def _causalml(learner: Any, x: Array, t: Array, y: Array, new: Array) -> Array:
    chance = cross_val_predict(Chances(), x, t, cv=2, method="predict_proba")[:, 1]
    learner.fit(X=x, treatment=t, y=y, p=chance.clip(0.03, 0.97))
    return learner.predict(new, p=Trees().fit(x, t).predict(new))[:, 0]


def _econml(learner: Any, x: Array, t: Array, y: Array, new: Array) -> Array:
    learner.fit(y, t, X=x)
    return learner.effect(new)


def _forest(rows: int, curve: PolynomialFeatures | None = None) -> CausalForestDML:
    return CausalForestDML(
        model_y=Trees(),
        model_t=MultiOutputRegressor(Trees()) if curve else Chances(),
        discrete_treatment=not curve,
        treatment_featurizer=curve,
        max_samples=min(0.45, 30_000 / rows),
        max_features=0.4,
        min_samples_leaf=50,
        random_state=0,
        n_jobs=1,
    )


def dose_forest(x: Array, dose: Array, y: Array, new: Array, levels: Array, degree: int) -> Array:
    """The uplift at each level, from EconML's forest with a polynomial in a continuous treatment."""
    forest = _forest(len(y), PolynomialFeatures(degree, include_bias=False)).fit(y, dose[:, None], X=x)
    return forest.const_marginal_effect(new).reshape(len(new), -1) @ (
        levels ** np.arange(1, degree + 1)[:, None]
    )


def _driv(x: Array, t: Array, y: Array, new: Array, c: Array) -> Array:
    learner = IntentToTreatDRIV(
        model_y_xw=Trees(),
        model_t_xwz=Chances(),
        flexible_model_effect=Trees(),
        cov_clip=1e-3,
        opt_reweighted=True,
        random_state=0,
    )
    learner.fit(y, c, Z=t, X=x)
    return learner.effect(new) * Trees().fit(x[t == 1], c[t == 1]).predict(new)


NEEDS_ENGAGEMENT = "IntentToTreatDRIV"

# Each takes the features, treatment, outcome, new rows and engagement, and gives the new uplifts.
PEERS: dict[str, Callable[..., Array]] = {
    "S-learner": lambda *data, c: _econml(SLearner(overall_model=Trees()), *data),
    "T-learner": lambda *data, c: _econml(TLearner(models=Trees()), *data),
    "X-learner": lambda *data, c: _causalml(BaseXRegressor(Trees()), *data),
    "R-learner": lambda *data, c: _causalml(BaseRLearner(Trees(), n_fold=3, cv_n_jobs=1), *data),
    "DR-learner": lambda *data, c: _causalml(BaseDRRegressor(Trees()), *data),
    "causal forest": lambda *data, c: _econml(_forest(len(c)), *data),
    NEEDS_ENGAGEMENT: _driv,
}
