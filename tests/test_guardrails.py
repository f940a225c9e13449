"""Further outcomes: their effects, their costs and their limits."""

import numpy as np
import polars as pl
import pytest
import rides
from conftest import covers
from scipy.optimize import linprog

import truelift as tl

AUDIENCE, COUPON = rides.people(3000, seed=1), tl.Coupon(margin=3, cost=1)
LOG = rides.log(9000).drop("fares")
LOG = LOG.with_columns(calls=np.random.default_rng(0).poisson(0.2 + (LOG["offer"] > 0) * LOG["usual"] / 10))


@pytest.fixture(scope="module")
def fitted():
    campaign = tl.Campaign(LOG, **rides.ROLES, guardrails=["complained", "calls"])
    return tl.fit(campaign, tl.Auto("fast")), campaign


def test_each_has_its_held_out_effect_and_is_no_feature(fitted):
    evaluation, sent = tl.evaluate(*fitted, COUPON), tl.plan(fitted[0], LOG, COUPON)["send"].to_numpy()
    assert covers(evaluation.guardrails["complained"], (rides.complaints(LOG) * sent).mean())
    assert covers(evaluation.guardrails["calls"], (LOG["usual"] / 10 * sent).mean())
    assert not {"complained", "calls"} & set(fitted[0].features)


def test_a_cost_comes_off_the_profit_and_not_the_spend_and_steers_the_plan(fitted):
    priced = tl.Coupon(margin=3, cost=1, guardrail_costs={"complained": 60})
    free, costly = (tl.evaluate(*fitted, coupon).blanket["6"] for coupon in (COUPON, priced))
    assert costly.spend == free.spend
    assert free.profit.estimate - costly.profit.estimate == pytest.approx(
        60 * free.metrics["guardrail 0"].estimate
    )
    chosen = AUDIENCE.filter(tl.plan(fitted[0], AUDIENCE, priced)["send"])
    assert len(chosen) > 500
    assert (chosen["months"] < 12).mean() < 0.05


@pytest.mark.parametrize(
    "budget",
    [
        tl.Budget(guardrail_limits={"complained": 30}),
        tl.Budget(count=700, guardrail_limits={"complained": 15}),
        tl.Budget(spend=500, guardrail_limits={"complained": 20, "calls": 200}),
    ],
)
def test_limits_hold_and_the_plan_is_as_good_as_a_linear_programme(fitted, budget):
    plan = tl.plan(fitted[0], AUDIENCE, COUPON, budget)
    table, limits = plan.table, plan.limits
    uses = [np.ones(len(table)), table["spend"], *(table[f"extra_{name}"] for name in limits.guardrails)]
    room = np.minimum([limits.sends, limits.spend, *limits.guardrails.values()], 1e9)
    best = -linprog(-table["profit"].to_numpy(), np.array(uses), room, bounds=(0, 1)).fun
    assert (np.array(uses) @ table["send"].to_numpy() <= room + 1e-6).all()
    assert table.filter("send")["profit"].sum() > 0.985 * best
    assert all(plan.guardrails[name] <= most + 1e-6 for name, most in budget.guardrail_limits.items())
    assert rides.complaints(AUDIENCE) @ table["send"].to_numpy() < 1.8 * budget.guardrail_limits["complained"]


def test_a_frozen_policy_and_the_rules_keep_the_limit(fitted, tmp_path):
    budget = tl.Budget(guardrail_limits={"complained": 30})
    plan = tl.plan(fitted[0], AUDIENCE, COUPON, budget)
    plan.freeze().save(tmp_path / "policy")
    assert tl.load_policy(tmp_path / "policy").apply(AUDIENCE)["send"].equals(plan["send"])
    by_rule = tl.rules(*fitted, COUPON, tl.Budget(guardrail_limits={"complained": 90})).apply(LOG)["send"]
    assert 0 < rides.complaints(LOG) @ by_rule.to_numpy() < 130


def test_the_rules_of_a_run_keep_the_limit_in_its_audience(fitted):
    budget = tl.Budget(guardrail_limits={"complained": 30})
    result = tl.run(fitted[1], COUPON, budget, audience=AUDIENCE, method=tl.Auto("fast"))
    by_rule = result.report.summary.rules.apply(AUDIENCE)["send"].to_numpy()
    assert 0 < rides.complaints(AUDIENCE) @ by_rule < 45
    assert "The rules add" in str(result.detail)


def test_an_event_that_never_happens_unsent_is_learned():
    log = LOG.drop("calls").with_columns(pl.col("complained") & (pl.col("offer") > 0))
    model = tl.fit(tl.Campaign(log, **rides.ROLES, guardrails=["complained"]), tl.Auto("fast"))
    harm = tl.score(model, AUDIENCE)["extra_complained"].to_numpy()
    assert abs(harm - rides.complaints(AUDIENCE) - 0.01).mean() < 0.02


def test_what_cannot_be_done_is_refused(fitted):
    with pytest.raises(tl.InputError, match=r"names 'returns', but the guardrails are 'complained', 'calls'"):
        tl.plan(fitted[0], AUDIENCE, COUPON, tl.Budget(guardrail_limits={"returns": 5}))
    with pytest.raises(tl.InputError, match=r"over the budget.*extra 'calls'"):
        tl.plan(fitted[0], AUDIENCE, COUPON, tl.Budget(guardrail_limits={"calls": 5}), explore=0.2)
    with pytest.raises(tl.InputError, match="'calls' has negative values"):
        tl.fit(tl.Campaign(LOG.with_columns(pl.col("calls") - 1), **rides.ROLES, guardrails=["calls"]))


def test_the_command_takes_their_flags(fitted, command, tmp_path):
    fitted[0].save(tmp_path / "model")
    LOG.write_csv(tmp_path / "log.csv")
    terms = "--margin", 3, "--guardrail-cost", "calls=0.5", "--limit", "complained=80"
    found = command("evaluate", tmp_path / "model", tmp_path / "log.csv", *terms, "--json").json
    assert (
        found["guardrails"]["complained"]["low"] < 80 / len(LOG) < found["guardrails"]["complained"]["high"]
    )
    assert (
        "not a share"
        in command(
            "evaluate", tmp_path / "model", tmp_path / "log.csv", "--margin", 3, "--limit", "calls=1%"
        ).err
    )
