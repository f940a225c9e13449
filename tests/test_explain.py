"""Readable rules, diagnostics, and other tools' scores."""

import numpy as np
import polars as pl
import pytest
from conftest import COUPON, SHOP, SIMULATED, covers, flags, true_money
from scipy.optimize import linprog

import truelift as tl
from truelift.datasets.simulator import Scenario, simulate
from truelift.diagnosis.sensitivity import worst_case_loss

BUDGET = tl.Budget(share=0.3)


def test_the_rule_names_the_channel_that_responds():
    rng, n = np.random.default_rng(0), 12_000
    channel, sent = rng.choice(["E-mail", "app", "web"], n), rng.random(n) < 0.5
    log = pl.DataFrame({"channel": channel, "age": rng.integers(18, 80, n), "sent": sent})
    log = log.with_columns(bought=rng.random(n) < 0.1 + 0.15 * sent * (channel == "E-mail"))
    campaign = tl.Campaign(log, treatment="sent", outcome="bought")
    found = tl.rules(tl.fit(campaign), campaign, tl.Coupon(margin=10, cost=2))
    assert [str(segment) for segment in found.segments] == ["channel is E-mail"]
    assert covers(found.profit, (1.5 - 0.5) / 3)
    assert found.apply(log)["send"].to_list() == (channel == "E-mail").tolist()
    assert (found.profile[0].name, found.profile[0].separation > 0) == ("channel is E-mail", True)


def test_rules_keep_the_budget_and_most_of_the_profit(model, campaign, shop):
    found = tl.rules(model, campaign, COUPON, BUDGET)
    sent, truth = (
        found.apply(shop.log)["send"].to_numpy(),
        true_money(COUPON, shop.log_truth.means()).profit[:, 0],
    )
    assert 0.22 < sent.mean() < 0.305
    assert truth[sent].sum() > 0.75 * np.sort(truth)[-3600:].sum()
    assert found.profile[0].name == "days_since_order"


def diagnosis(scenario, seed=0):
    world = simulate(scenario, seed=seed, audience=1)
    campaign = tl.Campaign(world.log, **SIMULATED)
    return world, tl.diagnose(tl.fit(campaign, tl.Auto("fast")), campaign, tl.Coupon(margin=1, cost=0.2))


def test_sleeping_dogs_hidden_in_a_segment_are_named_and_the_bounds_hold():
    world, found = diagnosis(Scenario(40_000, shape="linear", buy_rate=0.25, annoyance=0.6, take_rate=0.3))
    own = found.strata.only
    assert own.rates["uplift"].estimate > -0.01
    assert [(v.kind, v.share < 0.5) for v in own.violations] == [("sleeping_dogs", True)]
    cells = world.log_truth
    low, high = own.always_buyer_bounds
    assert low < np.minimum(cells.mu0 - cells.p01, cells.p11).mean() < high < cells.p11.mean()


@pytest.mark.slow
def test_campaigns_that_obey_the_assumptions_seldom_raise_an_alarm():
    alarms = 0
    for seed in range(30):
        log = simulate(Scenario(2500, features=8, effect=seed % 2, buy_rate=0.2), seed=seed, audience=1).log
        alarms += bool(tl.strata(tl.Campaign(log, **SIMULATED)).only.violations)
    assert alarms <= 3


@pytest.mark.slow
def test_weighting_restores_balance_and_the_confounder_is_sized():
    _, found = diagnosis(Scenario(20_000, shape="linear", confounding=1, effect=2))
    assert found.overlap.propensity == "learned"
    assert max(b.raw for b in found.balance) > 0.3 > 0.1 > found.balance[0].weighted
    assert 1 < found.sensitivity.low < found.sensitivity.estimate < 20
    assert sum(covers(b.observed, b.predicted) for b in found.calibration) >= 7
    assert found.qini[9].conversions.low > found.qini[-1].conversions.estimate / 2


def test_the_worst_case_matches_an_lp():
    rng = np.random.default_rng(0)
    values, chances = rng.normal(size=(20, 4)), rng.dirichlet([1] * 4, 20)
    worst = [
        linprog(v, A_eq=[[1] * 4], b_eq=[1], bounds=np.c_[p / 2.5, p * 2.5]).fun
        for v, p in zip(values, chances, strict=True)
    ]
    assert worst_case_loss(values, chances, 2.5) == pytest.approx((values * chances).sum(axis=1) - worst)


def test_deciles_without_controls_are_merged():
    _, found = diagnosis(Scenario(3000, shape="linear", treated=0.993, buy_rate=0.3))
    assert 1 <= len(found.calibration) <= 4
    assert sum(b.share for b in found.calibration) == pytest.approx(1)
    assert np.isfinite([(b.predicted, b.observed.low) for b in found.calibration]).all()


def test_other_scores_and_lists_are_judged_at_their_true_worth(shop, command, tmp_path):
    truth = true_money(COUPON, shop.log_truth.means()).profit[:, 0]
    log = shop.log.with_columns(
        oracle=truth, flat=1, members=pl.col("member").replace_strict({True: "Yes", False: "no"})
    )
    log.sort("bought").write_csv(tmp_path / "log.csv")
    money = "--margin", 20, "--cost", 8, "--budget", "30%"
    columns = "--score", "oracle", "--score", "flat", "--send", "members"
    found = command("compare", tmp_path / "log.csv", *flags(SHOP), *money, *columns, "--json").json
    worth = {
        "oracle": np.sort(truth)[-3600:].sum() / 12_000,
        "flat": 0.3 * truth.mean(),
        "members": (truth * log["member"].to_numpy()).mean(),
    }
    for name, value in worth.items():
        assert found["plans"][name]["profit"]["low"] < value < found["plans"][name]["profit"]["high"]
    assert found["plans"]["flat"]["share_sent"] == pytest.approx(0.3)
    close, alone = found["differences"][0]["profit"], found["plans"]["oracle"]["profit"]
    assert close["high"] - close["low"] < alone["high"] - alone["low"]


def test_scores_may_be_plain_arrays(model, campaign, shop):
    everyone = np.ones(len(campaign))
    found = tl.compare(campaign, COUPON, scores={"all": everyone}, sends={"none": 0 * everyone}, model=model)
    assert found.plans["all"].profit.estimate == pytest.approx(
        tl.evaluate(model, campaign, COUPON).blanket["coupon"].profit.estimate
    )
    assert found.plans["none"].share_sent == 0


def test_the_command_diagnoses_a_saved_model(command, saved):
    words = (saved / "model.truelift", saved / "log.csv", "--margin", 20, "--cost", 8, "--budget", "30%")
    assert "ok   Overlap" in command("diagnose", *words).out
