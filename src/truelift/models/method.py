"""What a method must provide, and the fitted model that every method gives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, TypeVar

import numpy as np

from truelift.encoding.features import Features
from truelift.encoding.layout import Layout
from truelift.encoding.rows import FOLDS, Rows
from truelift.feedback import progress
from truelift.five_strata import Chances
from truelift.means import YES_OR_NO, Means
from truelift.threads import cores, in_parallel

if TYPE_CHECKING:
    from truelift.campaigns.campaign import Campaign
    from truelift.models.model import Model

T = TypeVar("T")
Ranking = Literal["profit", "uplift", "purchase"]


class Predictor(Protocol):
    def predict(self, x: Features) -> Chances:
        """Valid chances for every row."""


@dataclass(frozen=True)
class Method(ABC):
    """A way to learn the means. Settings go in the constructor, and data in `fit`."""

    name: ClassVar[str]
    ranking: ClassVar[Ranking] = "profit"
    needs_propensity: ClassVar[bool] = False

    @abstractmethod
    def learn(self, rows: Rows, layout: Layout, rng: np.random.Generator) -> Predictor:
        """Fit once, on these rows alone."""

    def learn_folds(self, rows: Rows, layout: Layout) -> list[Predictor]:
        """For each fold, a fit on the other folds."""
        return cross_fit(lambda own, rng: self.learn(own, layout, rng), rows, layout.seed, "Fitting")

    def fit(self, campaign: Campaign, *, seed: int = 0) -> Model:
        """Check the campaign, then fit once for each fold."""
        from truelift.models.fitting import fit

        return fit(campaign, self, seed=seed)


def seeded(*seeds: int) -> np.random.Generator:
    return np.random.default_rng([seed % 2**64 for seed in seeds])


def cross_fit(learn: Callable[[Rows, np.random.Generator], T], rows: Rows, seed: int, label: str) -> list[T]:
    """For each fold, what `learn` makes of the other folds."""
    with progress(label, FOLDS) as step:

        def without(fold: int) -> T:
            learned = learn(rows[rows.fold != fold], seeded(seed, fold))
            step(1)
            return learned

        # On few rows, threads would only wait for each other's turn at the interpreter.
        return in_parallel(without, range(FOLDS), threads=cores() if len(rows) > 20_000 else 1)


def in_chunks(predict: Callable[[Features], Any], x: Features, size: int = 6144) -> Any:
    """Predictions in pieces that stay in the processor's cache."""
    if len(x) <= size:
        return predict(x)
    return np.concatenate(in_parallel(lambda at: predict(x[at : at + size]), range(0, len(x), size)))


def predict_means(predictor: Predictor, x: Features) -> Means:
    return Means(YES_OR_NO, in_chunks(lambda part: predictor.predict(part).means().values, x))


def by_fold(predictors: list[Callable[[Features], Any]], rows: Rows) -> Any:
    """Each row's prediction from the fit that did not see its fold."""
    members = [np.flatnonzero(rows.fold == fold) for fold in range(FOLDS)]
    parts = [in_chunks(predict, rows.x[own]) for predict, own in zip(predictors, members, strict=True)]
    predictions = np.empty_like(parts[0], shape=(len(rows), *parts[0].shape[1:]))
    predictions[np.concatenate(members)] = np.concatenate(parts)
    return predictions
