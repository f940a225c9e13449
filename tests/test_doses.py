"""Offers that have a depth."""

import duckdb
import numpy as np
import polars as pl
import pytest
import rides
from conftest import covers

import truelift as tl

FAST = tl.Auto("fast")
ROLES = rides.ROLES | {"dose": True, "ignore": ["fares", "complained"]}
AUDIENCE, COUPON = rides.people(2000, seed=1), tl.Coupon(margin=3)


def true_profit(table, dose):
    """A coupon is paid once to whoever uses it and rides."""
    more = rides.added(table, dose)
    return rides.TAKE_UP * (3 * more - dose * (1 - np.exp(-table["usual"].to_numpy() - more)))


@pytest.fixture(scope="module", params=[3, 30, 0], ids=["three", "thirty", "continuous"])
def fitted(request):
    campaign = tl.Campaign(rides.log(9000, doses=request.param), **ROLES)
    return tl.fit(campaign, "auto" if request.param == 30 else FAST), campaign


def test_the_response_rises_with_depth_and_each_person_gets_a_dose_that_suits(fitted):
    scores = tl.score(fitted[0], AUDIENCE)
    assert (np.diff(scores.select(r"^uplift_.*$").to_numpy()) >= -1e-7).all()
    plan = tl.plan(fitted[0], AUDIENCE, COUPON).table
    best = np.max([true_profit(AUDIENCE, dose) for dose in np.linspace(1, 6, 30)], axis=0).clip(min=0)
    assert true_profit(AUDIENCE, plan["dose"].to_numpy()).sum() > 0.85 * best.sum()
    assert ((plan["dose"] > 0) == plan["send"]).all()


def test_held_out_profit_at_every_depth_covers_the_truth(fitted):
    blanket = tl.evaluate(*fitted, COUPON).blanket
    assert list(blanket) == sorted(blanket, key=float)
    truths = {dose: true_profit(rides.people(9000), float(dose)).mean() for dose in blanket}
    assert np.mean([covers(blanket[dose].profit, truth) for dose, truth in truths.items()]) > 0.65


def test_a_plan_keeps_to_the_doses_allowed_and_to_its_budget(fitted):
    plan = tl.plan(fitted[0], AUDIENCE, COUPON, tl.Budget(spend=900, offers=[2.25, 5]))
    assert set(plan["dose"]) <= {0, 2.25, 5}
    assert 890 < plan.spend <= 900
    assert plan.freeze().apply(AUDIENCE)["dose"].equals(plan["dose"])
    with pytest.raises(tl.InputError, match="'9', outside the tested range"):
        tl.plan(fitted[0], AUDIENCE, COUPON, tl.Budget(offers=[9]))


def test_a_saved_policy_its_rules_and_a_comparison_all_name_doses(fitted, tmp_path):
    model, campaign = fitted
    budget = tl.Budget(offers=[2, 4])
    plan = tl.plan(model, AUDIENCE, COUPON, budget)
    plan.freeze().save(tmp_path / "policy")
    policy = tl.load_policy(tmp_path / "policy")
    assert [policy.decide(row).offer for row in AUDIENCE.head(30).to_dicts()] == plan["offer"].head(
        30
    ).to_list()

    rules, database = tl.rules(model, campaign, COUPON, budget), duckdb.connect()
    database.register("audience", AUDIENCE.to_arrow())
    chosen = [row[-1] for row in database.execute(rules.sql(dialect="duckdb")).fetchall()]
    assert chosen == rules.apply(AUDIENCE)["offer"].drop_nulls().to_list() != []

    compared = tl.compare(campaign, COUPON, budget, sends={"all": np.full(9000, 4.0)}, model=model)
    assert compared.plans["all"].profit == tl.evaluate(model, campaign, COUPON, budget).blanket["4"].profit


def test_a_response_that_truly_falls_is_believed():
    log = rides.log(9000, doses=4)
    deep = (pl.col("offer") > 4) & pl.col("used")
    log = log.with_columns(rides=pl.when(deep).then(pl.col("rides") // 2).otherwise("rides"))
    scores = tl.score(tl.fit(tl.Campaign(log, **ROLES), FAST), AUDIENCE)
    assert scores["uplift_6"].mean() < scores["uplift_3"].mean() - 0.5


def test_a_dose_that_nobody_got_may_do_as_little_as_the_one_below_it():
    log = rides.log(9000, doses=3)
    idle = np.random.default_rng(0).poisson(log["usual"])
    log = log.with_columns(rides=pl.when(pl.col("offer") < 4).then(pl.Series(idle)).otherwise("rides"))
    result = tl.run(tl.Campaign(log, **ROLES, offers=[3.5]), COUPON, method=FAST)
    assert result.verdict == "unproven"
    assert covers(result.report.summary.total("profit"), -result.plan.spend)
    assert "No row in the log got '3.5'" in str(result)


def test_percentages_cost_the_same_however_they_are_written():
    log = rides.log(3000, doses=3).drop("rides", "complained")
    ways = {
        "offer": ((pl.col("offer") * 5).cast(int).cast(pl.String) + "% ").replace("0% ", "None"),
        "discount_pct": pl.col("offer") * 5,
        "depth": pl.col("offer") * 5,
        "share": pl.col("offer") / 20,
    }
    found = []
    for (name, doses), dose_cost in zip(ways.items(), (None, None, "1%", "100%"), strict=True):
        table = log.with_columns(offer=doses).rename({"offer": name})
        model = tl.fit(
            tl.Campaign(table, treatment=name, dose=True, outcome="fares", engagement="used", id="rider"),
            FAST,
        )
        found.append(tl.plan(model, AUDIENCE, tl.Coupon(margin="60%", dose_cost=dose_cost)).spend)
    assert found == pytest.approx([found[0]] * 4, rel=1e-3)
    with pytest.raises(tl.InputError, match=r"0\.3 could be 30% of the order"):
        tl.plan(model, AUDIENCE, tl.Coupon(margin="60%"))


def test_where_everyone_got_a_dose_the_least_is_a_baseline_that_costs_too():
    log = rides.log(8000, doses=3).filter(pl.col("offer") > 0)
    with pytest.raises(tl.InputError, match=r"baseline with control=2"):
        tl.Campaign(log, **ROLES)
    campaign = tl.Campaign(log, **ROLES, control=2)
    blanket = tl.evaluate(tl.fit(campaign, FAST), campaign, COUPON).blanket
    assert covers(blanket["6"].profit, (true_profit(log, 6) - true_profit(log, 2)).mean())


@pytest.mark.parametrize(
    ("doses", "message"),
    [
        (6 * (pl.col("offer") > 0), "two doses or more"),
        (pl.col("offer") - 2, "negative doses"),
        (pl.col("offer").cast(pl.String).replace("2.0", "small"), "should hold numbers, but holds 'small'"),
        (pl.col("offer").cast(pl.String).replace("2.0", "2%"), "mixes percentages with amounts"),
        (pl.col("offer").replace(2.0, None), "blank on"),
    ],
)
def test_a_column_that_is_no_dose_is_refused(doses, message):
    with pytest.raises(tl.InputError, match=message):
        tl.Campaign(rides.log(600, doses=3).with_columns(offer=doses), **ROLES)


def test_a_later_log_with_deeper_doses_is_refused(fitted):
    later = rides.log(2000, doses=3, seed=2).with_columns(pl.col("offer") * 2)
    with pytest.raises(tl.InputError, match="outside the tested range"):
        tl.evaluate(fitted[0], later, COUPON)


def test_the_command_plans_depths_and_charts_them(command, tmp_path):
    rides.log(3000, doses=0).drop("fares", "complained").write_csv(tmp_path / "log.csv")
    roles = [word for role, name in rides.ROLES.items() for word in (f"--{role}", name)]
    terms = "--dose", "--margin", 3, "--offer", 2, "--offer", 4, "--effort", "fast"
    assert command("run", tmp_path / "log.csv", *roles, *terms, "--out", tmp_path).status == 0
    assert set(pl.read_csv(tmp_path / "send-list.csv")["dose"]) <= {2, 4}
    assert "Profit at each depth" in (tmp_path / "report.html").read_text()
