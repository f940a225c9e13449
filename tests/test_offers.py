"""Several offers, money budgets, revenue, live decisions and the next experiment."""

import numpy as np
import polars as pl
import pytest
from conftest import COUPON, SHOP, SIMULATED, covers, flags

import truelift as tl
from truelift.datasets.simulator import Scenario, observe, simulate


@pytest.fixture(scope="module")
def tiers():
    """Students respond to 5 off, and everyone else only to 10 off, with a larger order."""
    rng, n = np.random.default_rng(0), 30_000
    arm, student = rng.choice(["off10", "none", "off5"], n), rng.random(n) < 0.5
    won = np.where(student, arm != "none", arm == "off10")
    bought = rng.random(n) < 0.1 + 0.2 * won
    order = np.where(student, 40, 100) * np.where(arm == "off10", 1.2, 1) * rng.gamma(8, 1 / 8, n)
    log = pl.DataFrame(
        {"user": np.arange(n) // 3, "student": student, "arm": arm, "bought": bought, "paid": bought * order}
    )
    campaign = tl.Campaign(log, treatment="arm", outcome="bought", revenue="paid", id="user")
    return log, campaign, tl.fit(campaign)


TIERED = tl.Coupon(margin=25, cost={"off10": 10, "off5": 5})


def test_each_row_gets_its_best_offer_at_that_offers_cost(tiers):
    log, campaign, model = tiers
    plan = tl.plan(model, log, TIERED).table
    assert plan["offer"].to_list() == ["off5" if student else "off10" for student in log["student"]]
    assert plan["spend"].to_numpy() == pytest.approx(np.where(log["student"], 1.5, 3), rel=0.1)
    found = tl.evaluate(model, campaign, TIERED)
    assert covers(found.profit, (3.5 + 2) / 2)
    assert found.best_single_offer == "off10"
    assert covers(found.baselines["best_single_offer"], 0.75)
    assert set(tl.strata(campaign, model=model).to_dict()["offers"]) == {"off5", "off10"}


@pytest.mark.slow
def test_the_command_takes_a_cost_and_a_propensity_for_each_offer(tiers, command, tmp_path):
    tiers[0].write_csv(tmp_path / "log.csv")
    roles = flags({"treatment": "arm", "outcome": "bought", "revenue": "paid", "id": "user"})
    chances = "--propensity", "off5=0.333", "--propensity", "off10=33.3%"
    money = ("--margin", "30%", "--cost", "off10=10%", "--cost", "off5=5", "--spend", 9000, "--per-user", 1)
    done = command(
        "run", tmp_path / "log.csv", *roles, *chances, *money, "--out", tmp_path / "out", "--detail"
    )
    sent = pl.read_csv(tmp_path / "out/send-list.csv")
    assert "best single offer" in done.out
    assert sent["user"].is_unique().all()
    assert 8990 < sent["spend"].sum() <= 9000


def test_percentages_use_the_order_value_that_the_offer_changes(tiers):
    log, campaign, model = tiers
    shares = tl.Coupon(margin="30%", cost={"off10": "10%", "off5": 100})
    truth = 0.3 * (0.3 * 1.2 - 0.1) - 0.1 * 0.3 * 1.2
    plan = tl.plan(model, log, shares).table
    assert plan["profit"].to_numpy() == pytest.approx(truth * np.where(log["student"], 40, 100), rel=0.15)
    assert covers(tl.evaluate(model, campaign, shares).profit, truth * 70)


def test_revenue_that_disagrees_with_the_outcome_is_refused(tiers):
    with pytest.raises(tl.InputError, match="that did not buy"):
        log = tiers[0].with_columns(paid=1)
        tl.fit(tl.Campaign(log, treatment="arm", outcome="bought", revenue="paid"))


def test_a_money_budget_is_used_up_and_evaluated_alike(model, campaign, shop):
    plan = tl.plan(model, shop.audience, COUPON, tl.Budget(spend=300))
    assert 295 < plan.spend <= 300
    assert plan.send_list["spend"].sum() == pytest.approx(plan.spend)
    assert covers(tl.evaluate(model, campaign, COUPON, tl.Budget(spend=1800)).spend * 12_000, 1800)


def test_a_few_sends_may_cost_nothing_and_many_will_not(model, shop):
    few, many = (tl.plan(model, shop.audience, COUPON, tl.Budget(count=count)) for count in (3, 2_000))
    assert few.spend_range[0] == 0 < few.spend < few.spend_range[1]
    assert 0.7 * many.spend < many.spend_range[0] < many.spend


@pytest.mark.slow
def test_the_spend_range_and_the_risk_of_overspending_are_honest():
    coupon, errors, overspent = tl.Coupon(margin=1, cost=0.2), [], []
    for seed in range(15):
        world = simulate(Scenario(4000, features=8, shape="linear", buy_rate=0.2), seed=seed, audience=2000)
        model = tl.fit(tl.Campaign(world.log, **SIMULATED), tl.Auto("fast"))
        plan = tl.plan(model, world.audience, coupon, tl.Budget(spend=15, overspend_risk=0.1))
        rng, sent = np.random.default_rng(seed), plan["send"].to_numpy() * 1
        spends = np.array(
            [0.2 * np.multiply(*observe(rng, world.audience_truth, sent)).sum() for _ in range(50)]
        )
        errors += list(1.96 * (spends - plan.spend) / (plan.spend_range[1] - plan.spend))
        overspent += list(spends > 15)
    assert 0.7 < np.sqrt(np.mean(np.square(errors))) < 1.3
    assert 0.02 < np.mean(overspent) < 0.2


@pytest.mark.parametrize(
    "budget", [tl.Budget(share=0.2), tl.Budget(spend=300, min_roi=0.3), tl.Budget(count=300, spend=450)]
)
def test_a_frozen_policy_decides_a_row_alone_as_in_a_batch(model, shop, tmp_path, budget):
    plan = tl.plan(model, shop.audience, COUPON, budget)
    plan.freeze().save(tmp_path / "p")
    policy = tl.load_policy(tmp_path / "p")
    batch = policy.apply(shop.audience)
    assert batch.equals(plan.table[batch.columns])
    for row, decided in zip(shop.audience[:300].to_dicts(), batch[:300].to_dicts(), strict=True):
        as_text = {name: "" if value is None else str(value) for name, value in row.items()}
        assert vars(policy.decide(row)) == {
            name: decided[name] for name in ("send", "offer", "profit", "spend")
        }
        assert policy.decide(as_text) == policy.decide(row)
    with pytest.raises(tl.InputError, match="'channel'"):
        policy.decide({name: value for name, value in row.items() if name != "channel"})


def test_a_frozen_policy_splits_a_tie_as_the_plan_did(tiers, command, tmp_path):
    log, _, model = tiers
    audience = log[::3][:400]
    model.save(tmp_path / "m")
    audience.write_csv(tmp_path / "a.csv")
    money = "--margin", 25, "--cost", "off10=10", "--cost", "off5=5", "--budget", 77
    command(
        "plan",
        tmp_path / "m",
        tmp_path / "a.csv",
        *money,
        "--freeze",
        tmp_path / "p",
        "--out",
        tmp_path / "plan.csv",
    )
    command("decide", tmp_path / "p", tmp_path / "a.csv", "--out", tmp_path / "live.csv")
    policy, planned = (tl.load_policy(tmp_path / "p"), pl.read_csv(tmp_path / "plan.csv")["offer"].to_list())
    assert (
        [policy.decide(row).offer for row in audience.to_dicts()]
        == planned
        == pl.read_csv(tmp_path / "live.csv")["offer"].to_list()
    )
    assert planned.count("off5") == 77


@pytest.mark.parametrize("budget", [tl.Budget(share=0.3), tl.Budget(spend=3000, per_user=1)])
def test_an_experiment_keeps_the_budget_and_writes_true_probabilities(tiers, budget):
    log, _, model = tiers
    plans = [
        tl.plan(model, log[:6000], TIERED, budget, holdout=0.1, explore=0.2, seed=seed) for seed in range(12)
    ]
    assert all(
        p.sent == 1800 if budget.share else p.spend <= 3000 and p.send_list["user"].is_unique().all()
        for p in plans
    )
    rows = pl.concat(plan.table for plan in plans)
    for offer in model.offers:
        rates = rows.group_by(f"propensity_{offer}").agg(
            seen=pl.col("offer").eq_missing(offer).mean(), n=pl.len()
        )
        for stated, seen, n in rates.rows():
            assert seen == pytest.approx(stated, abs=len(plans) / n + 4 * (stated * (1 - stated) / n) ** 0.5)


@pytest.mark.slow
def test_a_loop_of_plan_observe_and_refit_is_unbiased(model):
    errors, naive = [], []
    for turn in range(10):
        world = tl.shop(1, audience=15_000, seed=10 + turn)
        plan = tl.plan(model, world.audience, COUPON, tl.Budget(share=0.3), holdout=0.05, explore=0.05).table
        redeemed, bought = observe(
            np.random.default_rng(turn), world.audience_truth, plan["send"].to_numpy() * 1
        )
        log = world.audience.with_columns(
            plan["propensity"], group=plan["send"], redeemed=redeemed, bought=bought
        )
        campaign, truth = (
            tl.Campaign(log, **SHOP, propensity="propensity"),
            world.audience_truth.uplift.mean(),
        )
        model = tl.fit(campaign, tl.Auto("fast"))
        found = tl.strata(campaign, model=model)
        uplift = found.rates["uplift"]
        assert found.only.rows == 15_000
        errors.append(1.96 * (uplift.estimate - truth) / (uplift.high - uplift.estimate))
        naive.append(
            log.filter("group")["bought"].mean() - log.filter(~pl.col("group"))["bought"].mean() - truth
        )
    assert abs(np.mean(errors)) < 2.6 / 10**0.5
    assert abs(np.mean(naive)) > 0.02


def test_power_matches_simulated_experiments(command):
    size = command("power", "--base-rate", "5%", "--uplift", "2%", "--precision", "1%", "--json").json
    rng, held = np.random.default_rng(0), round(size["rows"] * size["holdout"])
    sent = size["rows"] - held
    gaps = rng.binomial(sent, 0.07, 20_000) / sent - rng.binomial(held, 0.05, 20_000) / held
    assert np.mean(abs(gaps - 0.02) < 0.01) == pytest.approx(0.95, abs=0.006)
    assert all(
        tl.power(0.05, uplift=0.02, precision=0.01, holdout=h).rows > size["rows"] for h in (0.4, 0.55)
    )
    roomy = tl.power(0.05, uplift=0.02, precision=0.01, rows=100_000)
    assert roomy.holdout < 0.02
    assert roomy.precision == pytest.approx(0.01)
    with pytest.raises(tl.InputError, match="It takes"):
        tl.power(0.05, precision=0.01, rows=1000)


@pytest.mark.slow
def test_all_three_hillstrom_arms_run_with_revenue(data):
    campaign = tl.Campaign(
        data / "hillstrom.csv", treatment="segment", outcome="conversion", revenue="spend", ignore=["visit"]
    )
    result = tl.run(campaign, tl.Coupon(margin="30%", send_cost=0.05))
    assert result.plan.sends["Mens E-Mail"] > result.plan.sends["Womens E-Mail"]
    assert result.report.summary.evaluation.profit.low > 0
