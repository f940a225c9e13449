"""truelift among scikit-learn's tools."""

import pickle

import numpy as np
import pytest
import rides
import sklearn
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

import truelift as tl

LOG = rides.log(3000).to_pandas()
X, Y, SENT = LOG[["usual", "channel", "months"]], LOG["rides"], LOG["offer"]
TRUTH = rides.TAKE_UP * rides.added(LOG)


@pytest.mark.parametrize("features", [X, X.to_numpy()], ids=["frame", "matrix"])
def test_it_predicts_uplift_and_survives_a_pickle(features):
    fitted = tl.UpliftEstimator(effort="fast").fit(features, Y, treatment=SENT, engagement=LOG["used"])
    uplift = fitted.predict(features)
    assert np.corrcoef(uplift, TRUTH)[0, 1] > 0.9
    assert (pickle.loads(pickle.dumps(fitted)).predict(features) == uplift).all()
    with pytest.raises(NotFittedError):
        clone(fitted).predict(features)


def test_several_offers_get_a_column_each():
    log = rides.log(3000, doses=2).to_pandas()
    arms = log["offer"].map({0: "control", 3: "b", 6: "a"})
    fitted = tl.UpliftEstimator(effort="fast").fit(X=X, treatment=arms, y=log["rides"])
    assert fitted.offers_ == ["a", "b"]
    assert fitted.predict(X).mean(axis=0) == pytest.approx([0.75, 0.53], abs=0.25)


class ByColumn(BaseEstimator):
    def __init__(self, column="channel"):
        self.column = column

    def fit(self, X, y):
        return self

    def predict(self, X):
        return -X[self.column].rank()


def test_a_search_picks_the_better_ranking_and_a_pipeline_passes_the_treatment_on():
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(ByColumn(), {"column": ["months", "channel"]}, scoring=tl.QiniScorer(), cv=2)
        assert search.fit(X, Y, treatment=SENT).best_params_ == {"column": "channel"}
        encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
        pipeline = make_pipeline(encoder, tl.UpliftEstimator(effort="fast"))
        scores = cross_val_score(
            pipeline, X[["channel"]], Y, params={"treatment": SENT}, cv=2, error_score="raise"
        )
    assert scores == pytest.approx([1.5 / 8] * 2, abs=0.07)


def test_a_missing_or_short_treatment_is_explained():
    with pytest.raises(tl.InputError, match="enable_metadata_routing"):
        tl.UpliftEstimator().fit(X, Y)
    with pytest.raises(tl.InputError, match="treatment needs one value for each of the 3,000 rows"):
        tl.UpliftEstimator().fit(X, Y, treatment=SENT[:10])
