"""One verdict and one spend, which every output follows; and plans that do what they say."""

import json

import numpy as np
import polars as pl
import pytest
from conftest import SIMULATED, covers, flags, table_a
from shops import COUPON, FAST, FREE, NO_ID, ROLES, THIRD, customers, responses, run, shop_log, true_profit

import truelift as tl
from truelift.display import figure
from truelift.evaluation.moments import Moments, Steps


@pytest.fixture(scope="module")
def fitted():
    return tl.fit(tl.Campaign(shop_log(8000), **ROLES))


def outputs(command, folder, log, *words):
    log.write_csv(folder / "log.csv")
    done = command("run", folder / "log.csv", *flags(ROLES), "--margin", 20, *words, "--out", folder / "o")
    assert done.status == 0, done.err
    summary, page = ((folder / "o" / name).read_text() for name in ("summary.json", "report.html"))
    return done.out, json.loads(summary), page, pl.read_csv(folder / "o/send-list.csv")


def test_under_do_not_send_nothing_is_sent_or_said_to_pay(command, tmp_path):
    """The chosen rows beat random ones, and the random sends lose more than they earn."""
    text, summary, page, sends = outputs(command, tmp_path, shop_log(8000), "--cost", 16, "--explore", "40%")
    assert summary["evaluation"]["baselines"]["random"]["low"] > 0
    assert summary["verdict"] == summary["evaluation"]["verdict"] == "do_not_send"
    assert summary["evaluation"]["profit"]["high"] < 0
    assert text.startswith("Do not send")
    assert "Targeting pays" not in text + page + summary["recommendation"]
    assert (len(sends), summary["totals"]["sent"], summary["plan"]["sent"], summary["rules"]) == (
        0,
        0,
        0,
        None,
    )


def test_a_model_that_is_wrong_about_a_later_log_gives_no_rules(fitted):
    later, terms = shop_log(8000, 3, effect=0), tl.Coupon(margin=20, cost=8, send_cost=1)
    assert tl.evaluate(fitted, later, terms).verdict == "do_not_send"
    assert tl.rules(fitted, later, terms).segments == []
    assert str(tl.report(fitted, later, terms)).startswith("Do not send")


def test_the_headline_counts_and_costs_every_send_with_one_spend(command, tmp_path):
    log = shop_log(8000)
    text, summary, page, sends = outputs(
        command, tmp_path, log, "--cost", 8, "--budget", "40%", "--explore", "15%"
    )
    totals = summary["totals"]
    assert (summary["verdict"], totals["sent"], len(sends)) == ("send", 3200, 3200)
    assert text.startswith("Send the offer to 3,200 of 8,000")
    assert "The offer is '1'" in summary["recommendation"]
    assert "The control is '0'" in text
    assert totals["spend"] == summary["plan"]["spend"]
    assert totals["spend"]["estimate"] == pytest.approx(sends["spend"].sum())
    assert f"This plan:</b> of {figure(totals['spend']['estimate'])} spent" in page
    assert totals["profit"]["low"] < true_profit(log, 8)[sends["row"] - 1].sum() < totals["profit"]["high"]


def test_profit_is_valued_at_the_audiences_amounts():
    log, people = shop_log(8000).with_columns(post=0.5), customers(5000, 3).with_columns(post=2.0)
    terms = tl.Coupon(margin=20, send_cost="post")
    result = run(log, terms, audience=people)
    assert covers(result.report.summary.total("profit"), (true_profit(people) - 2)[result.plan["send"]].sum())
    with pytest.raises(tl.InputError, match=r"'post' averages 50.*same units"):
        run(log, terms, audience=people.with_columns(post=50))


def test_sending_to_everyone_is_not_targeting():
    lapsed = customers(9000, 3).filter(pl.col("idle") > 230, pl.col("channel") != "store")
    summary = run(shop_log(8000), FREE, audience=lapsed).report.summary
    assert (summary.verdict, summary.sent, summary.evaluation.targeting_pays) == ("send", len(lapsed), False)


def test_a_rival_that_ranks_alike_makes_no_difference():
    for seed in range(4):
        log = shop_log(2000, seed, effect=0.5).drop("used")
        found = run(log, tl.Coupon(margin=1, send_cost=0.05), engagement=None).report.summary.evaluation
        assert vars(found.baselines["uplift"]) == {"estimate": 0, "low": 0, "high": 0}


def test_random_gets_no_more_sends_than_the_plan(fitted):
    found = tl.evaluate(fitted, shop_log(8000), tl.Coupon(margin=20, cost=14), tl.Budget(share=0.9))
    assert found.share_sent < 0.5
    at_random = found.share_sent * found.blanket["1"].profit.estimate
    assert found.baselines["random"].estimate == pytest.approx(found.profit.estimate - at_random, abs=0.02)


def test_the_interval_of_a_count_is_wilsons():
    for events in (0, 1, 5, 40):
        count = Moments.of({"y": np.arange(100_000) < events}, np.arange(100_000))
        found, reach = count.skewed_mean("y", Steps(up=1)) * 100_000, 1.96 * (events + 0.96) ** 0.5
        assert found.high == pytest.approx(events + 1.92 + reach, rel=2e-3)
        assert found.low == pytest.approx(events + 1.92 - reach, abs=0.01)


@pytest.mark.parametrize("goal", ["max", "min"])
def test_a_thin_arm_without_one_event_proves_nothing(goal):
    """Two events are expected in 100 rows, so none is ordinary luck."""
    many, few = pl.DataFrame({"event": np.arange(5000) % 50 == 0}), pl.DataFrame({"event": [False] * 100})
    log = pl.concat([many.with_columns(sent=goal == "max"), few.with_columns(sent=goal == "min")])
    campaign = tl.Campaign(log, treatment="sent", outcome="event", goal=goal)
    assert tl.run(campaign, FREE).verdict == "unproven"
    assert covers(tl.strata(campaign).rates["uplift"], 0)


@pytest.mark.slow
def test_a_money_budget_is_kept_on_average_from_a_small_log():
    people, ratios = customers(10_000, 99), []
    bill = true_profit(people, 0) - true_profit(people, 8)
    for seed in range(25):
        plan = tl.plan(
            tl.fit(tl.Campaign(shop_log(3000, seed), **ROLES), FAST), people, COUPON, tl.Budget(spend=2500)
        )
        ratios.append((bill[plan["send"]].sum() / 2500, plan.policy.rule.valuation.payout_ratio))
    real, correction = np.mean(ratios, axis=0)
    assert real == pytest.approx(1, abs=0.06)
    assert correction > 1.1


@pytest.mark.parametrize("roles", [ROLES, NO_ID])
def test_a_frozen_experiment_makes_the_plans_decisions(roles, tmp_path):
    model, people = tl.fit(tl.Campaign(shop_log(4000), **roles), FAST), customers(3000, 4)
    plan = tl.plan(model, people, COUPON, tl.Budget(count=600), holdout=0.3, explore=0.05)
    plan.freeze().save(tmp_path / "p")
    policy = tl.load_policy(tmp_path / "p")
    decided = policy.apply(people)
    assert decided.equals(plan.table[decided.columns])
    assert decided["send"].sum() == 600
    live = [policy.decide(row) for row in people[:200].to_dicts()]
    assert [(d.send, d.propensities["1"]) for d in live] == decided["send", "propensity"][:200].rows()


@pytest.mark.parametrize("count", [300, 1000])
def test_a_frozen_count_splits_tied_rows_without_ids(count):
    people = customers(3000)[["channel"]]
    model = tl.fit(tl.Campaign(shop_log(6000), **NO_ID, features=["channel"]))
    policy = tl.plan(model, people, FREE, tl.Budget(count=count)).freeze()
    assert policy.apply(people)["send"].sum() == count
    assert policy.apply(people.reverse())["send"].sum() == pytest.approx(count, rel=0.15)
    assert sum(policy.decide(row).send for row in people[:1500].to_dicts()) == pytest.approx(
        count / 2, rel=0.2
    )


def test_draws_do_not_depend_on_the_python_that_makes_them():
    model = tl.fit(tl.Campaign(table_a().with_row_index("id"), **SIMULATED, id="id"))
    plan = tl.plan(model, pl.DataFrame({"id": range(12)}), FREE, holdout=0.5)
    assert plan.send_list["id"].to_list() == [0, 1, 2, 3, 6, 10]


def test_a_log_of_a_plan_with_a_holdout_alone_gives_the_totals_of_its_sends(fitted):
    people = customers(30_000, 5)
    plan = tl.plan(fitted, people, COUPON, THIRD, holdout=0.3).table
    log = responses(people, plan["send"].to_numpy(), 5).with_columns(plan["propensity"])
    campaign = tl.Campaign(log, **ROLES, propensity="propensity")
    budget, chosen = tl.Budget(share=(plan["propensity"] > 0).mean()), plan["propensity"].to_numpy() > 0
    summary = tl.report(fitted, campaign, COUPON, budget).summary
    judged = 1 - summary.evaluation.share_unsupported / summary.evaluation.share_sent
    assert (summary.rows, summary.sent) == (30_000, pytest.approx(chosen.sum(), abs=5))
    assert 0.85 < judged < 1
    assert covers(summary.evaluation.profit * len(people), judged * true_profit(people, 8)[chosen].sum())
    assert "that the log can judge" in summary.headline


def test_rivals_are_compared_on_as_many_rows_that_can_be_judged(fitted):
    """With exploration alone, the rows that the plan chose had no chance of the control."""
    people = customers(20_000, 5)
    plan = tl.plan(fitted, people, FREE, tl.Budget(share=0.45), explore=0.3).table
    log = responses(people, plan["send"].to_numpy(), 5).with_columns(plan["propensity"])
    found = tl.evaluate(fitted, tl.Campaign(log, **ROLES, propensity="propensity"), FREE, THIRD)
    assert found.share_unsupported > 0.15
    assert found.baselines["purchase_probability"].low > 0


def test_a_series_is_compared_by_its_index(fitted):
    log = shop_log(8000).to_pandas()
    given = {"ordered": log["idle"], "sorted": log["idle"].sort_values()}
    found = tl.compare(tl.Campaign(log, **ROLES), FREE, THIRD, scores=given, model=fitted)
    assert found.plans["sorted"] == found.plans["ordered"]


def test_any_number_of_offers_can_be_allocated():
    assert tl.allocate(np.eye(300)[[5, 127, 128, 299]], tl.Budget(count=4)).tolist() == [6, 128, 129, 300]


@pytest.mark.parametrize("budget", [THIRD, tl.Budget(spend=300)], ids=["share", "spend"])
def test_a_plan_for_the_logs_own_rows_freezes_into_a_policy_that_keeps_its_budget(campaign, shop, budget):
    plan = tl.run(campaign, tl.Coupon(margin=20, cost=4), budget, method=FAST).plan
    sent = plan.freeze().apply(shop.log).filter("send")
    assert len(sent) == plan.sent if budget.share else sent["spend"].sum() == pytest.approx(300, rel=0.02)


def test_a_live_decision_matches_names_as_a_table_does(model, shop):
    policy = tl.plan(model, shop.audience, tl.Coupon(margin=20), holdout=0.5).freeze()
    rows = shop.audience.head(60)
    shouted = rows.rename(lambda name: f"{name.upper()} ").to_dicts()
    assert [policy.decide(row).send for row in shouted] == policy.apply(shop.audience)["send"][:60].to_list()


def test_under_a_money_budget_the_ranked_baselines_say_what_they_rank_by(model, campaign):
    found = tl.evaluate(model, campaign, tl.Coupon(margin=20, cost=8), tl.Budget(spend=300))
    assert "sending by uplift per unit of spend" in repr(found)
