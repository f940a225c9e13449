"""Outcomes that are amounts or counts, and the coupons that go with them."""

import numpy as np
import polars as pl
import pytest
import rides
from conftest import covers

import truelift as tl

FAST = tl.Auto("fast")
LOG, AUDIENCE = rides.log(8000).drop("complained"), rides.people(3000, seed=1)
UPLIFT = rides.TAKE_UP * rides.added(AUDIENCE)
BY_FARES = rides.ROLES | {"outcome": "fares"}


@pytest.fixture(scope="module")
def counts():
    campaign = tl.Campaign(LOG, **rides.ROLES, revenue="fares")
    return tl.fit(campaign), campaign


@pytest.fixture(scope="module")
def fares():
    campaign = tl.Campaign(LOG.drop("rides"), **BY_FARES)
    return tl.fit(campaign, FAST), campaign


def test_uplift_is_in_the_outcomes_units_and_there_are_no_strata(counts):
    scores = tl.score(counts[0], AUDIENCE)
    assert "always_buyer" not in scores.columns
    assert np.sqrt(((scores["uplift"] - UPLIFT) ** 2).mean()) < 0.25
    assert np.corrcoef(scores["outcome_unsent"], AUDIENCE["usual"])[0, 1] > 0.95
    assert (scores["outcome_sent"] - scores["outcome_unsent"]).to_numpy() == pytest.approx(
        scores["uplift"].to_numpy()
    )


def test_the_share_that_subsidises_rides_taken_anyway_is_measured(counts):
    found = tl.strata(counts[1], model=counts[0])
    assert set(found.strata.values()) == {None}
    assert covers(found.rates["uplift"], 0.6 * 1.25)
    assert covers(found.rates["late"], 1.25)
    assert covers(found.rates["free_rider_share"], 3 / 4.25)


def paid(discount):
    """What was really paid for each row that was sent the offer."""
    sent = LOG.filter(pl.col("offer") > 0).with_columns(fare=pl.col("fares") / pl.col("rides").clip(1))
    return sent.select((discount * (pl.col("used") & (pl.col("rides") > 0))).mean()).item()


FARE, RIDES = pl.col("fare"), pl.col("rides")


@pytest.mark.parametrize(
    ("terms", "discount"),
    [
        ({"cost": 2}, pl.lit(2)),
        ({"cost": 2, "uses": "each"}, 2 * RIDES),
        ({"cost": "20%"}, 0.2 * FARE * RIDES),
        ({"cost": "20%", "uses": "once"}, 0.2 * FARE),
        ({"cost": "20%", "max_discount": 1.5}, (0.2 * FARE).clip(upper_bound=1.5) * RIDES),
        ({"cost": 2, "min_order": 12}, 2 * (FARE >= 12)),
        ({"cost": "20%", "logged": "after"}, 0.25 * FARE * RIDES),
        ({"cost": "20%", "logged": "after", "uses": "once"}, 0.2 * FARE * RIDES / (RIDES - 0.2)),
    ],
    ids=str,
)
def test_each_kind_of_coupon_is_paid_what_its_terms_say(counts, terms, discount):
    model, campaign = counts
    coupon, truth = tl.Coupon(margin="50%", **terms), paid(discount)
    assert tl.evaluate(model, campaign, coupon).blanket["6"].spend.estimate == pytest.approx(truth, rel=0.03)
    assert tl.score(model, AUDIENCE, coupon)["spend"].mean() == pytest.approx(truth, rel=0.06)


def test_a_log_kept_after_the_discount_gives_the_same_profit_once_that_is_said(fares):
    net = LOG.drop("rides").with_columns(pl.col("fares") * (1 - 0.2 * pl.col("used")))
    campaign = tl.Campaign(net, **BY_FARES)
    gross = tl.evaluate(*fares, tl.Coupon(margin="50%", cost="20%"))
    result = tl.run(campaign, tl.Coupon(margin="50%", cost="20%", logged="after"), method=FAST)
    after = result.report.summary.evaluation.blanket["6"].profit
    assert after.estimate == pytest.approx(
        gross.blanket["6"].profit.estimate, abs=0.1 * (after.high - after.low)
    )
    assert "'fares' is logged after the discount." in result.to_dict()["assumptions"]


def test_the_units_and_the_order_of_the_rows_change_no_decision(fares):
    in_cents = LOG.drop("rides").with_columns(pl.col("fares") * 128).reverse()
    scores = tl.score(tl.fit(tl.Campaign(in_cents, **BY_FARES), FAST), AUDIENCE)["uplift"] / 128
    assert scores.to_numpy() == pytest.approx(tl.score(fares[0], AUDIENCE)["uplift"].to_numpy(), abs=0.02)


@pytest.mark.parametrize("kind", ["mostly zero", "refunds", "signed", "far from zero", "one giant"])
def test_awkward_amounts_give_the_true_uplift(kind):
    draw, fares = np.random.default_rng(0).random(len(LOG)), LOG["fares"].to_numpy()
    amount, factor = {
        "mostly zero": (fares * (draw < 0.25), 0.25),
        "refunds": (fares * np.where(draw < 0.05, -1, 1), 0.9),
        "signed": (fares - 40, 1),
        "far from zero": (fares + 1e5, 1),
        "one giant": (np.where(draw == draw.max(), 3000, fares), 1),
    }[kind]
    model = tl.fit(tl.Campaign(LOG.drop("rides").with_columns(fares=amount), **BY_FARES))
    uplift, truth = tl.score(model, AUDIENCE)["uplift"].to_numpy(), factor * UPLIFT * np.exp(2.38)
    assert np.sqrt(((uplift - truth) ** 2).mean()) < 0.6 * truth.mean()


def test_a_count_to_prevent_is_planned_for_those_in_whom_it_falls():
    log = (
        LOG.drop("fares")
        .with_columns(rides=20 - pl.col("rides").clip(upper_bound=20))
        .rename({"rides": "tickets"})
    )
    campaign = tl.Campaign(log, **rides.ROLES | {"outcome": "tickets"}, goal="min")
    result = tl.run(campaign, tl.Cash(margin=2, cost=1), audience=AUDIENCE, method=FAST)
    assert result.verdict == "send"
    assert (result.plan["send"] == (AUDIENCE["channel"] == "app")).mean() > 0.95
    assert tl.score(result.model, AUDIENCE)["outcome_unsent"].mean() == pytest.approx(17, abs=0.2)
    assert "Fall in tickets" in str(result)
    with pytest.raises(tl.InputError, match="paid on a purchase"):
        tl.plan(result.model, AUDIENCE, tl.Coupon(margin=2, cost=1))


def test_amounts_as_people_type_them_are_the_same_amounts(tmp_path, fares):
    text = pl.Series([f"{fare:,.2f} €".replace(".", ",") if fare else "" for fare in LOG["fares"]])
    LOG.drop("rides").with_columns(fares=text).write_csv(tmp_path / "log.csv")
    with pytest.raises(tl.InputError, match=r"'fares' is blank.*blank_as_zero"):
        tl.Campaign(tmp_path / "log.csv", **BY_FARES)
    campaign = tl.Campaign(tmp_path / "log.csv", **BY_FARES, blank_as_zero=True)
    assert tl.strata(campaign, model=fares[0]).rates == tl.strata(fares[1], model=fares[0]).rates


def with_cell(column, value, rows=1):
    return LOG.with_columns(
        pl.when(pl.int_range(pl.len()) < rows).then(pl.lit(value)).otherwise(column).alias("y")
    )


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (
            with_cell(pl.col("fares").cast(pl.String), "pending"),
            r"'y' should hold numbers, but holds 'pending'",
        ),
        (with_cell(RIDES, -2), r"'y' is negative on 1 row.*outcome_kind='amount'"),
        (with_cell(pl.col("fares"), -999, 40), "code for unknown"),
        (with_cell(RIDES, 9999, 25), "code for unknown"),
        (with_cell((RIDES > 3).cast(int), 2), r"yes or no, but holds '2' on 1 row"),
        (with_cell((RIDES > 3).cast(int), 99, 900), r"yes or no, but holds '99'"),
        (with_cell((RIDES > 3).cast(int) + 1, 1), r"yes or no.*`positive`"),
    ],
)
def test_an_outcome_that_may_be_a_mistake_is_refused(log, message):
    with pytest.raises(tl.InputError, match=message):
        tl.Campaign(log, **rides.ROLES | {"outcome": "y"})


def test_a_column_that_was_measured_with_the_amount_is_refused():
    log = LOG.drop("rides").with_columns(pl.col("fares") + 5, tax=pl.col("fares") * 0.2)
    with pytest.raises(tl.InputError, match=r"'tax' all but settles"):
        tl.fit(tl.Campaign(log, **BY_FARES))


def test_a_total_or_a_balance_that_includes_this_campaign_is_refused_and_its_earlier_value_is_not():
    rng = np.random.default_rng(0)
    fares = LOG["fares"].to_numpy() * (rng.random(len(LOG)) < 0.3)
    earlier = (LOG["usual"].to_numpy() * rng.lognormal(2.5, 0.9, len(LOG))).round(2)
    points, sent = rng.poisson(3, len(LOG)), LOG["offer"].to_numpy() > 0
    log = LOG.drop("rides").with_columns(fares=fares, ltv=earlier, points=points, wallet=earlier + 1)
    assert "ltv" in tl.fit(tl.Campaign(log, **BY_FARES), FAST).features
    later = {
        "ltv": earlier + fares,
        "points": points + fares // 15,
        "wallet": earlier + 10 * sent - 0.3 * fares,
    }
    for name, values in later.items():
        with pytest.raises(tl.InputError, match=rf"^'{name}'.*ignore=\['{name}'\]"):
            tl.fit(tl.Campaign(log.with_columns(pl.Series(name, values)), **BY_FARES), FAST)


@pytest.mark.parametrize(
    "terms", [{"cost": "20%"}, {"cost": 4, "min_order": 50}, {"cost": 4, "logged": "after"}]
)
def test_terms_about_money_are_not_applied_to_a_count(terms):
    with pytest.raises(tl.InputError, match=r"'rides' looks like a count"):
        tl.run(tl.Campaign(LOG.drop("fares"), **rides.ROLES), tl.Coupon(margin=3, **terms))


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"margin": 30}, r"looks like money.*margin='30%'"),
        ({"margin": "30%", "cost": "10%", "uses": "once"}, "how many orders"),
        ({"margin": "30%", "cost": 2, "max_discount": 1}, "caps a percentage"),
        ({"margin": "30%", "cost": "usual", "min_order": 5}, "not a column"),
    ],
)
def test_terms_that_cannot_be_meant_are_refused(fares, terms, message):
    with pytest.raises(tl.InputError, match=message):
        tl.plan(fares[0], AUDIENCE, tl.Coupon(**terms))


def test_what_is_only_for_yes_or_no_says_so(fares):
    for call in (
        lambda: tl.fit(fares[1], "cf-or"),
        lambda: tl.price(fares[1], basis="cpc", bid=1),
        lambda: tl.rank_ads(fares[0], AUDIENCE, bid=1),
    ):
        with pytest.raises(tl.InputError, match="yes-or-no"):
            call()


def test_the_command_runs_on_a_count(command, tmp_path):
    LOG.head(3000).drop("fares").write_csv(tmp_path / "log.csv")
    roles = [word for role, name in rides.ROLES.items() for word in (f"--{role}", name)]
    done = command(
        "run", tmp_path / "log.csv", *roles, "--margin", 3, "--cost", 2, "--effort", "fast", "--out", tmp_path
    )
    assert "Extra rides" in done.out
    page = (tmp_path / "report.html").read_text()
    assert "subsidises what would have been bought anyway" in page
    assert "Always buyers" not in page
