"""truelift as a scikit-learn estimator, and a held-out scorer for it or for any other."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import narwhals as nw
import numpy as np
import polars as pl
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import MetadataRequest
from sklearn.utils.validation import check_is_fitted

from truelift.arrays import Array
from truelift.campaigns.campaign import Campaign
from truelift.economics import Coupon
from truelift.evaluation.areas import areas
from truelift.evaluation.evaluator import Evaluator
from truelift.evaluation.scored import ScoredLog
from truelift.feedback import InputError
from truelift.models.auto import Auto
from truelift.models.fitting import fit
from truelift.models.study import Study
from truelift.policy.budget import Limits
from truelift.policy.scores import score
from truelift.policy.terms import menu_of
from truelift.policy.valuation import Valuation
from truelift.tables.shards import ROW, unpack
from truelift.tables.table import Source, open_table


def _features(x: Source) -> pl.DataFrame:
    """A table as it is; a matrix with its columns named `x0`, `x1` and so on."""
    if nw.dependencies.is_into_dataframe(x):
        table = open_table(x)
        return table.read(table.columns).collect().drop(ROW)
    if (matrix := np.asarray(x.toarray() if hasattr(x, "toarray") else x)).ndim != 2:
        raise InputError(
            f"X must be a table, or a matrix with a row for each person; got the shape {matrix.shape}."
        )
    return pl.DataFrame([_column(f"x{place}", column) for place, column in enumerate(matrix.T)])


def _column(name: str, values: ArrayLike) -> pl.Series:
    array = np.ravel(values)
    if array.dtype != object:
        return pl.Series(name, array)
    return pl.Series(name, [None if cell is None else str(cell) for cell in array], pl.String)


def _campaign(x: Source, columns: dict[str, ArrayLike | None], **settings: Any) -> Campaign:
    """`columns` holds each role's values, one for each row of `x`."""
    if columns["treatment"] is None:
        raise InputError(
            "Give treatment=, which says what each row was sent. A search or a pipeline passes it on to the "
            "scorer only after sklearn.set_config(enable_metadata_routing=True)."
        )
    frame = _features(x)
    given = {role: _column(f"({role})", values) for role, values in columns.items() if values is not None}
    if odd := [role for role, column in given.items() if len(column) != len(frame)]:
        raise InputError(f"The {odd[0]} needs one value for each of the {len(frame):,} rows of X.")
    roles: dict[str, Any] = {role: column.name for role, column in given.items()}
    return Campaign(frame.with_columns(*given.values()), features=frame.columns, **roles, **settings)


class UpliftEstimator(BaseEstimator):
    """The default model, for a pipeline, a grid search or a comparison with CausalML's learners.

    Args:
        effort: `fast`, `normal` or `thorough`.
        control: The treatment's value that means no offer, where that is not plain.
        dose: The treatment is an amount, with 0 for the control.
        outcome_kind: `binary`, `count` or `amount`, where the values of `y` leave that in doubt.
        random_state: The same seed gives the same model.

    Attributes:
        model_: The fitted `Model`, to `plan` and `evaluate` with.
        offers_: The labels of the offers or doses, in the order of the columns of `predict`.

    Examples:
        >>> X, y, sent = shop.log["channel", "member"], shop.log["bought"], shop.log["group"]
        >>> tl.UpliftEstimator(effort="fast").fit(X, y, treatment=sent).predict(X).shape
        (4000,)
    """

    __metadata_request__fit: ClassVar = dict.fromkeys(("treatment", "engagement", "propensity"), True)
    __metadata_request__score: ClassVar = dict.fromkeys(("treatment", "propensity"), True)

    def __init__(
        self,
        *,
        effort: str = "normal",
        control: object = None,
        dose: bool = False,
        outcome_kind: str | None = None,
        random_state: int = 0,
    ) -> None:
        self.effort, self.control, self.dose = effort, control, dose
        self.outcome_kind, self.random_state = outcome_kind, random_state

    def fit(
        self,
        X: Source,
        y: ArrayLike,
        treatment: ArrayLike | None = None,
        engagement: ArrayLike | None = None,
        propensity: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Learn from the features `X`, all known before the send, and the outcome `y`.

        The others have a value for each row, and mean what they do in `Campaign`. A weight counts people.
        """
        columns = {"outcome": y, "treatment": treatment, "engagement": engagement, "propensity": propensity}
        settings = {"control": self.control, "dose": self.dose, "outcome_kind": self.outcome_kind}
        campaign = _campaign(X, columns | {"weight": sample_weight}, **settings)
        self.model_ = fit(campaign, Auto(self.effort), seed=self.random_state)
        menu = menu_of(self.model_.layout)
        self.offers_, self.n_features_in_ = list(menu.in_order(menu.offers)), len(campaign.features)
        return self

    def predict(self, X: Source) -> Array:
        """Each row's uplift. With several offers it is shaped (rows, offers)."""
        check_is_fitted(self)
        frame = _features(X)
        if frame.width != self.n_features_in_:
            raise InputError(
                f"X has {frame.width} features, and the fit had {self.n_features_in_}. Give the same."
            )
        scores = score(self.model_, frame)
        return scores[
            "uplift" if len(self.offers_) == 1 else [f"uplift_{offer}" for offer in self.offers_]
        ].to_numpy()

    def score(
        self,
        X: Source,
        y: ArrayLike,
        treatment: ArrayLike | None = None,
        propensity: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> float:
        """The `QiniScorer`'s figure, on rows that it was not fitted on. Higher is better."""
        scorer = QiniScorer(control=self.control, dose=self.dose, outcome_kind=self.outcome_kind)
        return scorer(self, X, y, treatment=treatment, propensity=propensity, sample_weight=sample_weight)


class QiniScorer:
    """The doubly robust Qini coefficient of any estimator whose `predict` gives uplift, for `scoring=`.

    Its own nuisance models are cross-fitted on the rows that it is given, so every estimator gets the same
    yardstick. Those rows must not be the estimator's training rows.

    Args:
        control: The treatment's value that means no offer, where that is not plain.
        dose: The treatment is an amount, with 0 for the control.
        outcome_kind: `binary`, `count` or `amount`, where the values of `y` leave that in doubt.

    Examples:
        >>> X, y, sent = shop.log["channel", "member"], shop.log["bought"], shop.log["group"]
        >>> fitted = tl.UpliftEstimator(effort="fast").fit(X[:2000], y[:2000], treatment=sent[:2000])
        >>> abs(tl.QiniScorer()(fitted, X[2000:], y[2000:], treatment=sent[2000:])) < 0.25
        True
    """

    def __init__(
        self, *, control: object = None, dose: bool = False, outcome_kind: str | None = None
    ) -> None:
        self.settings = {"control": control, "dose": dose, "outcome_kind": outcome_kind}

    def get_metadata_routing(self) -> MetadataRequest:
        """Asks scikit-learn for the treatment, and any propensity or weights."""
        request = MetadataRequest(owner=type(self).__name__)
        for name in ("treatment", "propensity", "sample_weight"):
            request.score.add_request(param=name, alias=True)
        return request

    def __call__(
        self,
        estimator: Any,
        X: Source,
        y: ArrayLike,
        treatment: ArrayLike | None = None,
        propensity: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> float:
        columns = {"outcome": y, "treatment": treatment, "propensity": propensity, "weight": sample_weight}
        study = Study.of(_campaign(X, columns, **self.settings), 0)
        model, uplift = Auto("fast").fit_study(study), np.asarray(estimator.predict(X), float)
        best = uplift.reshape(len(uplift), -1).max(axis=1)
        evaluator = Evaluator(
            ScoredLog.of(model, study), Valuation.of(model, Coupon(margin=1, cost=0), None, 0), Limits()
        )
        return areas(evaluator, {"": lambda valued: best[unpack(valued.batch.frame, ROW) - 1]})[
            ""
        ].qini.estimate
