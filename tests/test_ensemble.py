"""The default ensemble: what it finds that the regression misses, and that it stays out of sample."""

import numpy as np
import polars as pl
import pytest
from conftest import SIMULATED

import truelift as tl
from truelift.datasets.simulator import Scenario, observe, simulate
from truelift.five_strata import Chances
from truelift.models.engine.averaging import spike_and_slab, stacking_weights
from truelift.models.engine.oblivious import boost
from truelift.models.engine.priors import Slab
from truelift.models.engine.problem import Head, Problem
from truelift.models.ensemble import Ensemble
from truelift.models.functions import Functions
from truelift.models.study import Study


def test_it_wins_people_who_never_buy_unsent():
    """No gain in the odds can, and the regression pays for trying."""
    rng, n = np.random.default_rng(0), 12_000
    a, b, c = rng.normal(size=(3, n, 1))
    mu0, won = 0.5 * (a + b > 0.7), 0.4 * (abs(c - a) < 0.7)
    truth = Chances(mu0, 0.5 * mu0, 0.5 * (1 - mu0) * (1 - won), 0.5 * (mu0 + (1 - mu0) * won))
    engaged, bought = observe(rng, truth, arm := rng.integers(0, 2, n))
    table = pl.DataFrame({"a": a[:, 0], "b": b[:, 0], "c": c[:, 0]})
    campaign = tl.Campaign(table.with_columns(arm=arm, engaged=engaged, bought=bought), **SIMULATED)
    fast, normal = (
        np.mean((tl.score(tl.fit(campaign, method), table)["uplift"].to_numpy() - truth.uplift[:, 0]) ** 2)
        for method in (tl.Auto("fast"), tl.Auto())
    )
    assert normal < 0.7 * fast


@pytest.mark.parametrize(
    "design",
    [
        {"offers": 2, "treated": 0.7},
        {"engagement": False, "annoyance": 0.8, "effect": 0.1},
        {"reminder": 0.08},
    ],
    ids=str,
)
def test_it_is_calibrated_and_saves(design, tmp_path):
    world = simulate(Scenario(12_000, 5, buy_rate=0.25, **design), seed=2, audience=3000)
    roles = {role: column for role, column in SIMULATED.items() if column in world.log}
    model, truth = tl.fit(tl.Campaign(world.log, **roles)), world.audience_truth
    assert isinstance(model.folds[0].predictor, Ensemble)
    found = Chances.of(model.predict(model.layout.encoder.encode(world.audience, tl.Reading())))
    order = np.argsort(model.offers)
    assert found.uplift.mean(axis=0)[order] == pytest.approx(truth.uplift.mean(axis=0), abs=0.025)
    assert found.p11.mean(axis=0)[order] == pytest.approx(truth.p11.mean(axis=0), abs=0.02)
    model.save(tmp_path / "m")
    assert tl.score(tl.load(tmp_path / "m"), world.audience).equals(tl.score(model, world.audience))


def test_a_fold_has_no_part_in_its_own_predictions():
    world = simulate(Scenario(3000, 5, buy_rate=0.25))
    study = Study.of(tl.Campaign(world.log, **SIMULATED), 0)
    rows, layout = study.log.rows, study.log.layout
    flipped = type(rows)(**vars(rows[:]) | {"bought": rows.bought ^ (rows.fold == 0)})
    first, second = (tl.Auto().learn_folds(log, layout)[0].predict(rows.x).values for log in (rows, flipped))
    assert (first == second).all()


def test_a_log_too_small_to_weigh_by_gets_the_regression():
    study = Study.of(tl.Campaign(simulate(Scenario(200, 5)).log, **SIMULATED), 0)
    assert not isinstance(
        tl.Auto().learn(study.log.rows, study.log.layout, np.random.default_rng(0)), Ensemble
    )


def test_the_four_functions_are_the_same_as_the_means():
    truth, shares = simulate(Scenario(50, offers=2, reminder=0.05)).log_truth, np.array([0.2, 0.5, 0.3])
    functions = Functions.of(truth.means(), shares)
    assert functions.means(shares).values == pytest.approx(truth.means().values)
    unengaged = shares[0] + (1 - truth.engagement) @ shares[1:]
    assert functions.base[0] == pytest.approx(
        (shares[0] * truth.mu0[:, 0] + truth.p01 @ shares[1:]) / unengaged
    )


def test_trees_find_a_corner_and_hold_their_rows_out():
    rng = np.random.default_rng(0)
    groups, folds = rng.integers(0, 32, (4, 9000), np.uint8), [np.arange(9000) % 3 == k for k in range(3)]
    corner = (groups[0] > 20) & (groups[1] < 12)

    def boosted(target):
        return boost(groups, Problem.of([Head("f", np.ones(9000))], target, np.ones(9000)), folds, rng)

    trees, _ = boosted(rng.random(9000) < 0.1 + 0.5 * corner)
    assert np.corrcoef(trees(groups)[0], corner)[0, 1] > 0.9
    _, held_out = boosted(noise := rng.random(9000) < 0.3)
    assert abs(np.corrcoef(held_out, noise)[0, 1]) < 0.04


def test_stacking_recovers_a_mixture():
    rng = np.random.default_rng(0)
    chances = rng.random((3, 40_000))
    happened = rng.random(40_000) < [0.7, 0.3, 0] @ chances
    assert stacking_weights(chances, happened, np.ones(40_000), (1, 1, 1)) == pytest.approx(
        [0.7, 0.3, 0], abs=0.03
    )


def test_spike_and_slab_is_the_posterior_mean():
    regressor, target = np.ones((1, 4)), np.array([0.5, 1.5, 0.8, 1.2])
    grid = np.linspace(-6, 6, 20_001)
    likelihood = np.exp(-((target[:, None] - grid) ** 2).sum(axis=0) / 2)
    slab = 0.3 * np.exp(-((grid - 0.4) ** 2) / 2) / np.sqrt(2 * np.pi) * (grid[1] - grid[0]) * likelihood
    expected = grid @ slab / (slab.sum() + 0.7 * likelihood[10_000])
    assert spike_and_slab(regressor, target, np.ones(4), [Slab(0.3, 0.4, 1.0)]) == pytest.approx([expected])
