"""On a log of users and items, the default model is a network where that does better."""

from dataclasses import replace

import needs
import numpy as np
import polars as pl
import pytest
from conftest import SIMULATED

import truelift as tl
from truelift.datasets.simulator import Scenario, simulate
from truelift.five_strata import Chances
from truelift.models import folds, paired
from truelift.models.neural import gradients
from truelift.models.neural.methods import ArmNetworks
from truelift.models.response import Response
from truelift.models.study import Study

N, IDS = 28_000, {"user": "user", "item": "item"}


def encoded(log, **roles):
    study = Study.of(tl.Campaign(log, **SIMULATED | IDS | roles), 0)
    return study.training_rows(with_propensity=False), study.log


def rings(rows, seed):
    """Buying rises and falls with the sum of a user's and an item's numbers, which few factors cannot say."""
    rng = np.random.default_rng(seed)
    user, item, sent = rng.integers(0, 300, rows), rng.integers(0, 100, rows), rng.random(rows) < 0.5
    score = user / 300 + item / 100
    take, base, if_engaged = score / 2, np.where(score > 0.8, 0.05, 0.95), 0.9 * (np.sin(15 * score) > 0)
    engaged = sent & (rng.random(rows) < take)
    bought = rng.random(rows) < np.where(engaged, if_engaged, base)
    log = pl.DataFrame({"user": user, "item": item, "arm": sent, "engaged": engaged, "bought": bought})
    return log, take * (if_engaged - base)


@pytest.fixture(scope="module")
def ringed():
    return tl.fit(tl.Campaign(rings(N, 0)[0], **SIMULATED | IDS))


@pytest.mark.slow
def test_it_finds_what_follows_the_sum_of_a_user_and_an_item(ringed):
    audience, truth = rings(5000, 1)
    uplift = tl.score(ringed, audience)["uplift"].to_numpy()
    assert all(isinstance(fold.predictor, ArmNetworks) for fold in ringed.folds)
    assert np.corrcoef(uplift, truth)[0, 1] > 0.8
    assert uplift.mean() == pytest.approx(truth.mean(), abs=0.015)


@pytest.mark.slow
def test_neither_row_order_nor_threads_nor_saving_change_it(ringed, monkeypatch, tmp_path):
    monkeypatch.setattr(folds, "cores", lambda: 3)
    log = rings(N, 0)[0]
    tl.fit(tl.Campaign(log.reverse(), **SIMULATED | IDS)).save(tmp_path / "m")
    assert tl.score(tl.load(tmp_path / "m"), log[:500]).equals(tl.score(ringed, log[:500]))


@pytest.mark.slow
@pytest.mark.slow
def test_the_regression_stays_where_features_matter_and_ids_do_not():
    rng = np.random.default_rng(0)
    log = simulate(Scenario(N, features=30, buy_rate=0.2)).log
    rows, log = encoded(log.with_columns(user=rng.integers(0, 9000, N), item=rng.integers(0, 300, N)))
    assert isinstance(paired.learn_paired(rows, log.layout, rng), Response)


def test_the_network_reads_features_offers_and_weights_and_scores_strangers():
    rng = np.random.default_rng(0)
    user, item, arm = rng.integers(0, 300, N), rng.integers(0, 20, N), rng.integers(0, 3, N)
    keen, cheap = user % 2 == 0, item % 2 == 0
    bought = rng.random(N) < 0.2 + 0.4 * (arm == 1) * keen + 0.3 * (arm == 2) * cheap
    log = pl.DataFrame(
        {"user": user, "item": item, "keen": keen, "cheap": cheap, "arm": arm, "bought": bought}
    )
    log = log.with_columns(weight=np.where(bought, 1, 2)).filter(bought | (rng.random(N) < 0.5))
    roles = {"control": 0, "engagement": None, "weight": "weight", "item_features": ["cheap"]}
    rows, log = encoded(log, **roles)
    network = paired._network(rows, log.layout, paired.EPOCHS, rng)
    strangers = pl.DataFrame({"user": "new", "item": "new", "keen": [True, False], "cheap": [False, True]})
    found = Chances.of(network.predict(log.layout.encoder.encode(strangers, log.reading)))
    assert found.uplift == pytest.approx(np.array([[0.4, 0], [0, 0.3]]), abs=0.1)
    assert found.mu0 == pytest.approx(0.2, abs=0.06)


@pytest.mark.parametrize("lacking", ["engagement", "known users"])
def test_the_network_learns_the_rate_of_a_log_without(lacking):
    rows, log = encoded(rings(6000, 0)[0])
    if lacking == "engagement":
        rows = replace(rows, engaged=np.zeros(len(rows), bool))
    else:
        rows = replace(rows, x=replace(rows.x, ids=rows.x.ids * np.int32([0, 1])))
    network = paired._network(rows, log.layout, 4, np.random.default_rng(0))
    mu0 = Chances.of(network.predict(rows.x)).mu0.mean()
    assert mu0 == pytest.approx(rows.bought[rows.arm == 0].mean(), abs=0.03)


@needs.torch
def test_cf_mtl_finds_tastes_that_no_user_or_item_shows_alone():
    rng = np.random.default_rng(0)
    user, item, sent = rng.integers(0, 200, N), rng.integers(0, 60, N), rng.random(N) < 0.5
    effect = 0.5 * (user % 2 == item % 2)
    log = pl.DataFrame(
        {"user": user, "item": item, "sent": sent, "bought": rng.random(N) < 0.15 + sent * effect}
    )
    model = tl.fit(tl.Campaign(log, treatment="sent", outcome="bought", **IDS), tl.CFMTL(epochs=6))
    assert np.corrcoef(tl.score(model, log)["uplift"], effect)[0, 1] > 0.9


@needs.torch
@pytest.mark.parametrize("offers", [1, 3])
def test_the_compiled_gradients_are_those_of_the_losses(offers):
    import torch

    from truelift.models.neural import losses

    cells = np.r_[0, 1, 4 : 4 * (1 + offers)]
    targets, weights = torch.tensor(np.c_[cells // 4, cells // 2 % 2, cells % 2])[None], (5, 1, 0, 2, 3, 4)

    def with_propensity(outputs, targets):
        propensity = torch.nn.functional.cross_entropy(
            outputs[0, :, : 1 + offers], targets[0, :, 0], reduction="none"
        )
        return propensity + losses.by_arm(offers)(outputs[..., 1 + offers :], targets)

    for outputs, gradient, loss in (
        (3 + 5 * offers, gradients.by_arm(offers), with_propensity),
        (
            1 + 6 * offers,
            gradients.entire_space(offers, weights, 0.5),
            losses.entire_space(offers, weights, 0.5, False, 0),
        ),
    ):
        logits = np.random.default_rng(0).standard_normal((len(cells), outputs), np.float32)
        leaf = torch.tensor(logits[None], requires_grad=True)
        loss(leaf, targets).sum().backward()
        assert gradient(logits, cells) == pytest.approx(leaf.grad[0].numpy(), abs=2e-3)
