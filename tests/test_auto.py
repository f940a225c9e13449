"""The default model finds each kind of effect, and its parts match their references."""

import lightgbm
import numpy as np
import polars as pl
import pytest
from conftest import SIMULATED

import truelift as tl
from truelift.datasets.simulator import Scenario, simulate
from truelift.models.engine.forest import LEAVES, Forest
from truelift.models.engine.problem import Head, Problem
from truelift.models.engine.regression import Regression
from truelift.models.engine.shrinkage import Families, shrink

N = 20_000


def learned_uplift(table, effect, effort="normal", **roles):
    rng = np.random.default_rng(1)
    sent = rng.random(len(table)) < 0.5
    log = table.with_columns(sent=sent, bought=rng.random(len(table)) < 0.15 + sent * effect)
    return tl.score(
        tl.fit(tl.Campaign(log, treatment="sent", outcome="bought", **roles), tl.Auto(effort)), table
    )["uplift"].to_numpy()


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    numbers = {name: rng.normal(size=N) for name in "ab"} | {
        f"noise{j}": rng.normal(size=N) for j in range(20)
    }
    kinds = {
        "tier": rng.integers(0, 3, N),
        "orders": rng.zipf(1.7, N),
        "store": rng.integers(0, 100, N).astype(str),
    }
    return pl.DataFrame(numbers | kinds).with_columns(
        store="s" + pl.col("store"), gap=pl.when(pl.Series(rng.random(N) < 0.7)).then("noise0")
    )


EFFECTS = {
    "the top of three values": pl.col("tier") == 2,
    "the middle of three values": pl.col("tier") == 1,
    "a threshold": pl.col("a") > 0.8,
    "a skewed count": pl.col("orders") >= 4,
    "a blank": pl.col("gap").is_null(),
    "a corner": (pl.col("a") > 0) & (pl.col("b") < 0.3),
    "a product": (pl.col("a") * pl.col("b")).tanh() / 2 + 0.5,
    "a bump": (-(pl.col("a") ** 2)).exp(),
    "a hundred stores": pl.col("store").str.slice(1).cast(int) % 3 == 0,
}


@pytest.mark.parametrize("name", EFFECTS)
def test_it_finds(name, table):
    effect = 0.3 * table.select(EFFECTS[name]).to_series().to_numpy()
    assert np.corrcoef(learned_uplift(table, effect), effect)[0, 1] > 0.85


def test_it_invents_little_where_there_is_nothing(table):
    assert learned_uplift(table, 0).std() < 0.012


@pytest.mark.slow
def test_it_finds_tastes_that_no_user_or_item_shows_alone():
    rng = np.random.default_rng(0)
    user, item = rng.integers(0, 200, 40_000), rng.integers(0, 60, 40_000)
    effect = 0.5 * (user % 2 == item % 2)
    uplift = learned_uplift(pl.DataFrame({"u": user, "i": item}), effect, user="u", item="i")
    assert np.corrcoef(uplift, effect)[0, 1] > 0.9


@pytest.mark.parametrize(
    "breach", [{"reminder": 0.06, "take_rate": 0.1}, {"annoyance": 0.7, "buy_rate": 0.25}]
)
@pytest.mark.parametrize(("effort", "least"), [("fast", 0.8), ("normal", 0.7)])
@pytest.mark.slow
def test_it_stays_right_where_the_five_strata_fail(breach, effort, least):
    """These truths have the regression's own form, so the blend pays a little for its doubt."""
    world = simulate(Scenario(40_000, shape="linear", **breach), seed=1)
    scores = tl.score(tl.fit(tl.Campaign(world.log, **SIMULATED), tl.Auto(effort)), world.audience)
    truth = world.audience_truth.uplift[:, 0]
    assert scores["uplift"].mean() == pytest.approx(truth.mean(), abs=0.008)
    assert np.corrcoef(scores["uplift"], truth)[0, 1] > least
    assert np.sign(scores["other_effect"].mean()) == (1 if "reminder" in breach else -1)


@pytest.mark.parametrize("rows", [0, 1, 700])
def test_the_compiled_regression_is_the_sum_of_its_terms(rows):
    rng = np.random.default_rng(0)
    columns, tables = rng.integers(0, 5, 12), np.vstack([np.ones(256), rng.normal(size=(11, 256))])
    terms = np.array([[*rng.integers(1, 12, order), 0, 0, 0][:3] for order in [0, *[1, 2, 3] * 10]])
    weights = rng.normal(size=(len(terms), 3)) * (rng.random((len(terms), 3)) < 0.6)
    bins = rng.integers(0, 256, (rows, 5)).astype(np.uint8)
    shapes = tables[np.arange(12), bins[:, columns]]
    assert Regression(columns, tables, terms, weights)(bins) == pytest.approx(
        shapes[:, terms].prod(axis=2) @ weights
    )


def test_a_forest_scores_as_lightgbm_does():
    rng = np.random.default_rng(0)
    bins = (rng.integers(0, [256, 9, 3], (5000, 3)) * (rng.random((5000, 3)) < 0.8)).astype(np.uint8)
    target = np.sin(bins[:, 0] / 30) + 2 * (bins[:, 0] == 0) + np.isin(bins[:, 1], (0, 4, 7)) * bins[:, 2]
    settings = {"num_leaves": LEAVES, "zero_as_missing": True, "verbose": -1, "num_threads": 1}
    booster = lightgbm.train(
        settings, lightgbm.Dataset(bins.astype(float), target, categorical_feature=[1]), 30
    )
    new = rng.integers(0, [256, 12, 4], (3000, 3)).astype(np.uint8)
    assert Forest.of(booster.dump_model()["tree_info"])(new) == pytest.approx(
        booster.predict(new.astype(float))
    )


@pytest.mark.parametrize(
    ("target", "floor"),
    [([True, False, True], None), ([0.2, 1.0, 3.0], None), ([True, False, True], np.array([0.1, 0.3, 0.6]))],
)
def test_the_gradient_is_that_of_the_loss(target, floor):
    problem = Problem.of([Head("f", np.ones(3))], np.array(target), np.array([1.0, 2.0, 0.5]), floor)
    link = np.array([-1, 0.3, 2.0])
    numeric = [(problem.loss(link + step) - problem.loss(link - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    assert problem.derivatives(link)[0] == pytest.approx(numeric, rel=1e-5, abs=1e-6)


def test_shrinkage_adapts_to_sparse_and_to_dense_effects():
    rng, families = (
        np.random.default_rng(0),
        Families(np.zeros(200, int), np.ones(200), np.array([0.3]), np.zeros(1)),
    )
    for effects, most in (((np.arange(200) < 5) * 1.0, 0.1), (rng.normal(0, 0.1, 200), 0.6)):
        seen = effects + rng.normal(0, 0.1, 200)
        _, kept = shrink(100 * np.eye(200), 100 * seen, families, np.full(200, 0.003))
        assert ((kept * seen - effects) ** 2).sum() < most * ((seen - effects) ** 2).sum()
