"""One contract for every method, then what is particular to each."""

import subprocess
import sys

import needs
import numpy as np
import polars as pl
import pytest
from conftest import SIMULATED, covers, true_money
from lightgbm import LGBMRegressor
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LogisticRegression, Ridge

import truelift as tl
from truelift.datasets.simulator import Scenario, simulate
from truelift.five_strata import STRATA
from truelift.models.fitting import METHODS, method_named

COUPON, BUDGET = tl.Coupon(margin=1, cost=0.2), tl.Budget(share=0.3)
STRONG = {"rows": 6000, "features": 8, "buy_rate": 0.2, "take_rate": 0.4, "effect": 1.5}
WORLDS = {
    "features": (
        Scenario(**STRONG, shape="linear"),
        {"user_features": ["x0"], "item_features": ["x1", "x3"]},
    ),
    "ids": (Scenario(**STRONG, shape="ids"), {"user": "user", "item": "item"}),
    "offers": (Scenario(**STRONG, shape="linear", offers=2, treated=0.66), {}),
    "no engagement": (Scenario(**STRONG, shape="linear", engagement=False), {"engagement": None}),
}


@pytest.fixture(scope="module", params=WORLDS)
def world(request):
    scenario, roles = WORLDS[request.param]
    world = simulate(scenario, seed=4, audience=3000)
    return world, tl.Campaign(world.log, **SIMULATED | roles)


@pytest.mark.parametrize(
    "name", [n if n in ("auto", "cf-dr") else pytest.param(n, marks=pytest.mark.slow) for n in METHODS]
)
def test_the_contract(name, world, tmp_path):
    world, campaign = world
    if name in ("cf-mtl", "gci") or (name != "auto" and "user" in world.log.columns):
        needs.skip_for(needs.NO_TORCH)
    model = tl.fit(campaign, name, seed=1)
    scores = tl.score(model, world.audience)

    strata = scores.select(STRATA).to_numpy()
    assert strata.min() >= 0
    assert strata.sum(axis=1) == pytest.approx(1)
    assert scores["uplift"].mean() == pytest.approx(world.audience_truth.uplift.max(axis=1).mean(), abs=0.07)

    model.save(tmp_path / "m")
    assert tl.score(tl.load(tmp_path / "m"), world.audience).equals(scores)
    assert tl.score(tl.fit(campaign, name, seed=1), world.audience).equals(scores)

    plan = tl.plan(model, world.audience, COUPON, BUDGET).table
    offer = plan["offer"].str.tail(1).cast(pl.Int64).fill_null(1).to_numpy() - 1
    truth = true_money(COUPON, world.audience_truth.means()).profit
    earned = (truth[np.arange(len(plan)), offer] * plan["send"].to_numpy()).mean()
    assert plan["send"].sum() == 900
    assert name == "naive" or earned > 0.3 * truth.mean()
    found = tl.evaluate(model, campaign, COUPON, BUDGET).profit
    assert abs(found.estimate - earned) < found.high - found.low


@pytest.fixture(scope="module")
def plain():
    world = simulate(WORLDS["features"][0], seed=4, audience=1000)
    return world, tl.Campaign(world.log, **SIMULATED)


def test_baselines_are_blind_to_who_redeems(plain):
    world, campaign = plain
    dear, chosen = tl.Coupon(margin=1, cost=0.6), {}
    for name in ("naive", "or", "cf-or"):
        chosen[name] = tl.plan(tl.fit(campaign, name), world.audience, dear, tl.Budget(share=0.1)).table
    for name, rank in {
        "naive": 1 - pl.col("never_buyer") - pl.col("coupon_taker"),
        "or": "uplift",
        "cf-or": "profit",
    }.items():
        assert chosen[name].top_k(100, by=rank)["send"].sum() >= 99


@pytest.mark.parametrize(
    "method",
    [
        tl.CFOR(LogisticRegression()),
        tl.CFDR(Ridge()),
        tl.CFIPS(LGBMRegressor(n_estimators=5, verbose=-1)),
        pytest.param("ncf", marks=needs.torch),
    ],
)
def test_plain_learners_are_saved_without_pickle(method, plain, tmp_path):
    world, campaign = plain
    method = tl.CFOR(tl.NCF()) if method == "ncf" else method
    model = method.fit(campaign)
    model.save(tmp_path / "m")
    scores = tl.score(tl.load(tmp_path / "m"), world.audience)
    assert scores.equals(tl.score(model, world.audience))
    assert np.corrcoef(scores["uplift"], world.audience_truth.uplift[:, 0])[0, 1] > 0.3
    assert not hasattr(method.learner, "n_features_in_")


def test_any_other_learner_works_but_is_refused_on_saving(plain, tmp_path):
    world, campaign = plain
    model = tl.CFOR(ExtraTreesRegressor(5, min_samples_leaf=30)).fit(campaign)
    assert covers(tl.strata(campaign, model=model).rates["uplift"], world.log_truth.uplift.mean())
    with pytest.raises(tl.InputError, match="ExtraTreesRegressor without pickle"):
        model.save(tmp_path / "m")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["auto", *(pytest.param(n, marks=needs.torch) for n in ("cf-mtl", "gci"))])
def test_a_stranger_is_scored_by_features_and_like_the_crowd(name):
    rng = np.random.default_rng(0)
    user, sent, luck = rng.integers(0, 300, 12_000), rng.random(12_000) < 0.5, rng.random(12_000)
    keen = user % 2 == 0
    log = pl.DataFrame({"user": user, "item": rng.integers(0, 20, 12_000), "keen": keen, "sent": sent})
    log = log.with_columns(bought=luck < 0.1 + 0.1 * (user % 3 == 0) + 0.3 * sent * keen)
    model = tl.fit(tl.Campaign(log, treatment="sent", outcome="bought", user="user", item="item"), name)
    strangers = pl.DataFrame({"user": ["new", "new"], "item": ["unseen", "3"], "keen": [True, False]})
    assert tl.score(model, strangers)["uplift"].to_list() == pytest.approx([0.3, 0], abs=0.1)


@needs.torch
def test_the_entire_space_loss_is_the_papers():
    import torch

    from truelift.models.neural import losses

    rng, weights = np.random.default_rng(0), [5, 1, 2, 3, 4, 6]
    outputs = rng.normal(size=(6, 7))
    cells = [(1, 0, 0), (1, 0, 1), (1, 1, 0), (1, 1, 1), (0, 0, 1), (0, 0, 0)]
    expected = []
    for row, cell in zip(outputs, cells, strict=True):
        g, f = 1 / (1 + np.exp(row[0] - row[1])), np.exp(row[2:]) / np.exp(row[2:]).sum()
        chances = [
            f[0] * g,
            f[1] * g,
            f[2] * g,
            (f[3] + f[4]) * g,
            (f[1] + f[4]) * (1 - g),
            (f[0] + f[2] + f[3]) * (1 - g),
        ]
        terms = [-np.log(p if own == cell else 1 - p) for p, own in zip(chances, cells, strict=True)]
        expected.append(0.5 * (g - cell[0]) ** 2 + np.dot(weights, terms))
    loss = losses.entire_space(1, weights, 0.5, True, 0)(torch.tensor(outputs[None]), torch.tensor([cells]))
    assert loss[0].tolist() == pytest.approx(expected, rel=1e-3)


@needs.torch
def test_without_the_control_terms_cf_mtl_cannot_find_the_free_riders():
    log = simulate(Scenario(**STRONG | {"effect": 0, "rows": 12_000}, shape="linear")).log
    campaign = tl.Campaign(log, **SIMULATED)
    full, ablated = (
        tl.score(method.fit(campaign), log)["free_rider_share"].mean()
        for method in (tl.CFMTL(), tl.CFMTL(term_weights=(1, 1, 1, 1, 0, 0)))
    )
    assert full > 0.8 > 0.65 > ablated  # Every engaged buyer here is a free rider.


@needs.torch
def test_flags_choose_settings():
    assert method_named("cf-mtl", "paper", device="cpu") == tl.CFMTL.paper(device="cpu")
    assert method_named("dr", "paper").learner == tl.NCF.paper()


def test_flags_that_do_not_apply_are_refused():
    for name, settings in (
        ("auto", {"device": "cpu"}),
        ("gci", {"preset": "paper"}),
        ("or", {"effort": "fast"}),
    ):
        with pytest.raises(tl.InputError, match=f"`{next(iter(settings))}` does not apply"):
            method_named(name, **settings)


@needs.torch
def test_only_training_a_network_needs_torch(plain, tmp_path):
    world, campaign = plain
    tl.fit(campaign, "gci").save(tmp_path / "m")
    world.log.write_parquet(tmp_path / "log.parquet")
    code = f"""
import sys, truelift as tl
tl.score(tl.load("m"), "log.parquet")
tl.fit(tl.Campaign("log.parquet", **{SIMULATED}))
sys.exit("torch" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0


@needs.torch
@pytest.mark.parametrize("method", [tl.CFMTL, tl.GCI])
def test_a_gpu_learns_what_a_cpu_does(method, plain):
    import torch

    needs.skip_for(None if torch.cuda.is_available() else "needs a GPU")
    world, campaign = plain
    cpu, gpu, again = (
        tl.score(method(device=d).fit(campaign), world.audience)["uplift"] for d in ("cpu", "cuda", "auto")
    )
    assert gpu.equals(again)
    assert np.corrcoef(cpu, gpu)[0, 1] > 0.9


def test_scikit_learn_can_clone_a_method_and_change_its_settings():
    from sklearn.base import clone
    from sklearn.linear_model import Ridge

    method = tl.CFDR(learner=Ridge(alpha=2), floor=0.2)
    copy = clone(method).set_params(floor=0.3, learner__alpha=5)
    assert (copy.floor, copy.get_params()["learner__alpha"]) == (0.3, 5)
    assert (method.floor, method.learner.alpha) == (0.2, 2)
    assert clone(tl.Auto("fast")) == tl.Auto("fast")
    with pytest.raises(tl.InputError, match="effort"):
        tl.Auto().set_params(effort="heroic")


@needs.torch
def test_scikit_learn_can_clone_a_network():
    from sklearn.base import clone

    for method in (tl.CFMTL.paper(), tl.GCI(hidden=(8,)), tl.DR(learner=tl.NCF(embedding=4))):
        assert clone(method) == method
