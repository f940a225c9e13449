import numpy as np
import polars as pl
import pytest
from conftest import COUPON, SHOP, SIMULATED, covers, true_money

import truelift as tl
from truelift.datasets.simulator import Scenario, observe, simulate


@pytest.fixture(scope="module")
def world():
    return tl.shop(100, audience=20_000, seed=2)


@pytest.fixture(scope="module")
def plan(model, world):
    return tl.plan(model, world.audience, COUPON, tl.Budget(share=0.3), holdout=0.2)


def played(world, sent, seed=0):
    engaged, bought = observe(np.random.default_rng(seed), world.audience_truth, np.asarray(sent, int))
    return world.audience.select("customer", redeemed=engaged, bought=bought)


def truly_earned(world, sent):
    return true_money(COUPON, world.audience_truth.means()).profit[:, 0] @ np.asarray(sent)


@pytest.mark.slow
def test_with_a_holdout_alone_the_interval_covers_the_truth_from_both_sides(model, world, plan):
    truth, found = truly_earned(world, plan["send"]), []
    for seed in range(60):
        found.append(tl.readout(model, plan, played(world, plan["send"], seed), COUPON))
    errors, reach = (
        [one.profit.estimate - truth for one in found],
        np.mean([one.profit.high - one.profit.low for one in found]) / 2,
    )
    assert abs(np.mean(errors)) < 0.3 * reach and 0.75 < reach / (1.96 * np.std(errors)) < 1.3
    assert covers(found[0].promised, truth)


def test_the_command_gives_the_bill_a_page_and_a_log_that_fits(saved, world, plan, command, tmp_path):
    outcomes = played(world, plan["send"])
    plan.save(tmp_path / "plan.csv")
    world.audience.reverse().write_csv(tmp_path / "audience.csv")
    outcomes.filter(pl.col("bought") + pl.col("redeemed") > 0).reverse().write_csv(
        tmp_path / "buyers.csv", separator=";"
    )
    words = (
        "readout",
        saved / "model.truelift",
        tmp_path / "plan.csv",
        tmp_path / "buyers.csv",
        "--margin",
        20,
        "--cost",
        8,
    )
    assert "--blank-as-zero" in command(*words).err
    onward = (
        "--log",
        tmp_path / "log.csv",
        "--audience",
        tmp_path / "audience.csv",
        "--earlier",
        saved / "log.csv",
    )
    done = command(*words, "--blank-as-zero", "--json", "--out", tmp_path / "a.html", *onward)
    assert (done.json["sends"], done.json["spend"]) == (
        6000,
        8 * (outcomes["redeemed"] * outcomes["bought"]).sum(),
    )
    assert done.json["profit"] == pytest.approx(
        vars(tl.readout(tl.load(words[1]), plan, outcomes, COUPON).profit)
    )
    assert "The campaign paid" in (tmp_path / "a.html").read_text()
    assert "--propensity propensity --period period" in done.err
    log = tl.Campaign(
        tmp_path / "log.csv", **SHOP, propensity="propensity", period="period", blank_as_zero=True
    )
    assert (len(log), tl.fit(log, tl.Auto("fast")).features) == (32_000, tl.load(words[1]).features)


@pytest.mark.slow
def test_sends_that_strayed_from_the_plan_are_judged_as_they_were_made(model, world, plan):
    rng, held = np.random.default_rng(0), (~plan["send"] & (plan["propensity"] > 0)).to_numpy()
    sent = (plan["send"].to_numpy() & (rng.random(len(plan)) < 0.8)) | (held & (rng.random(len(plan)) < 0.15))
    found = [
        tl.readout(model, plan, played(world, sent, seed).with_columns(group=sent), COUPON)
        for seed in range(15)
    ]
    assert (found[0].sends, found[0].holdout_respected, len(found[0].findings)) == (sent.sum(), False, 2)
    assert np.mean([one.profit.estimate for one in found]) == pytest.approx(
        truly_earned(world, sent), rel=0.2
    )


def test_what_cannot_be_measured_is_refused(model, world, plan):
    outcomes, everyone = played(world, plan["send"]), played(world, plan["propensity"] > 0)
    cases = {
        "not respected.*used the offer": (plan, everyone),
        "not respected.*by column 'group'": (plan, everyone.with_columns(group=pl.lit("coupon"))),
        "held nobody out": (tl.plan(model, world.audience, COUPON), outcomes),
        "for certain": (tl.plan(model, world.audience, COUPON, explore=0.1), outcomes),
        "Give all its rows": (plan.send_list, outcomes),
        "repeats a 'customer'": (plan, pl.concat([outcomes, everyone])),
        "do not agree": (plan.table.with_columns(send=True), outcomes),
    }
    for message, (given, did) in cases.items():
        with pytest.raises(tl.InputError, match=message):
            tl.readout(model, given, did, COUPON)


def test_several_offers_with_exploration_and_a_cost_for_each_send():
    world = simulate(Scenario(rows=8000, offers=2, treated=0.66, buy_rate=0.2))
    model = tl.fit(tl.Campaign(world.log, **SIMULATED), tl.Auto("fast"))
    terms = tl.Cash(margin=20, cost={"offer1": 1, "offer2": 2}, send_cost=0.1)
    plan = tl.plan(model, world.audience, terms, holdout=0.2, explore=0.1)
    offer = plan["offer"].replace_strict({"offer1": 1, "offer2": 2}, default=0).to_numpy()
    engaged, bought = observe(np.random.default_rng(0), world.audience_truth, offer)
    found = tl.readout(model, plan, plan.table.select("row", engaged=engaged, bought=bought), terms)
    profits = 20 * world.audience_truth.uplift - [1, 2] * world.audience_truth.means().sent("engaged") - 0.1
    truth = profits[offer > 0, offer[offer > 0] - 1].sum()
    assert found.spend == pytest.approx(offer @ engaged + 0.1 * plan.sent)
    assert covers(found.profit, truth) and covers(found.promised, truth)
    log = found.next_log(world.audience)
    stated = {name: f"propensity_{name}" for name in model.offers}
    assert (
        tl.fit(tl.Campaign(log, **SIMULATED, propensity=stated), tl.Auto("fast")).features == model.features
    )
