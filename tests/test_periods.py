import numpy as np
import polars as pl
import pytest
from conftest import covers

import truelift as tl
from truelift.datasets.weekly import WeeklyShop
from truelift.spelling import periods

FAST, COUPON = tl.Auto("fast"), tl.Coupon(margin=20, cost=4)
ROLES = {"treatment": "arm", "outcome": "bought", "engagement": "used", "id": "who", "period": "week"}


def people(rng, size):
    return pl.DataFrame(
        {"who": np.arange(size), "x": rng.random(size).round(2), "z": rng.random(size).round(2)}
    )


def weeks(effects, size=3000, seasons=None, arms=None, seed=0):
    """In each week an offer wins its share of the `effects` of those with a high `x`."""
    rng, parts = np.random.default_rng(seed), []
    for week, effect in enumerate(effects):
        rows, arm = (
            people(np.random.default_rng(0), size),
            rng.choice(arms[week] if arms else ["none", "a"], size),
        )
        alone = rng.random(size) < 0.1 * (seasons[week] if seasons else 1)
        won = (arm == "a") & (rng.random(size) < effect * (rows["x"].to_numpy() > 0.5))
        used = won | (alone & (arm != "none") & (rng.random(size) < 0.5))
        parts.append(
            rows.with_columns(week=pl.lit(f"Week {week + 5}"), arm=arm, used=used, bought=alone | won)
        )
    return pl.concat(parts)


def true_profit(plan, audience, effect, season=1):
    won = effect * (audience["x"].to_numpy() > 0.5)
    return (20 * won * (1 - 0.1 * season) - 4 * (won + 0.05 * season * (1 - won))) @ plan["send"].to_numpy()


@pytest.mark.parametrize(
    "ordered",
    [
        ["week 9", "Week 10"],
        ["W52-2025", "W01-2026"],
        ["9", "10"],
        ["2025-12", "2026-01"],
        ["31.12.2025", "1.1.2026 09:00"],
    ],
)
def test_periods_are_put_in_order(ordered):
    assert periods.order(periods.labels(pl.Series(ordered), tl.Reading())).diff()[1] > 0


@pytest.mark.parametrize("labels", [("spring", "autumn"), ("52", "1"), ("W52/25", "W01/26")])
def test_periods_whose_order_is_unclear_are_refused(labels):
    log = weeks([0.1, 0.1], 300).with_columns(
        pl.col("week").replace({"Week 5": labels[0], "Week 6": labels[1]})
    )
    with pytest.raises(tl.InputError, match="order is unclear"):
        tl.fit(tl.Campaign(log, **ROLES), FAST)


def test_an_effect_that_has_faded_is_not_promised(tmp_path):
    log, audience = (
        weeks([0.3, 0.26, 0.22, 0.17, 0.12, 0.08, 0.04, 0.01]),
        people(np.random.default_rng(1), 3000),
    )
    result = tl.run(tl.Campaign(log, **ROLES), COUPON, audience=audience, method=FAST)
    assert result.verdict != "send" and result.model.forward.decay < 0.6
    assert covers(
        result.report.summary.evaluation.profit * 3000, true_profit(result.report.summary.judged, audience, 0)
    )
    assert (
        tl.run(tl.Campaign(log.drop("week"), **ROLES | {"period": None}), COUPON, method=FAST).verdict
        == "send"
    )

    result.model.save(tmp_path / "m")
    again = tl.evaluate(tl.load(tmp_path / "m"), log.sample(fraction=1, shuffle=True, seed=0), COUPON)
    assert "period 'week 12', by a model fitted on earlier ones" in str(again)
    assert again.rows == 3000


def test_a_steady_effect_is_pooled_and_its_proof_has_not_seen_the_latest_period():
    log = weeks([0.2] * 4)
    model = tl.fit(tl.Campaign(log, **ROLES), FAST)
    flipped = log.with_columns(bought=pl.col("bought") | (pl.col("week") == "Week 8") & (pl.col("z") > 0.97))
    other = tl.fit(tl.Campaign(flipped, **ROLES), FAST)
    uplift = [tl.score(m, log[:500])["uplift"].to_numpy() for m in (model, model.earlier, other.earlier)]
    assert model.forward.decay == 1 and not np.allclose(*uplift[:2])
    assert np.corrcoef(uplift[1:])[0, 1] > 0.99
    result = tl.run(tl.Campaign(log, **ROLES), COUPON, tl.Budget(count=500), method=FAST)
    assert (result.plan.rows, result.plan.sent, result.plan["row"].min()) == (3000, 500, 9001)


@pytest.mark.slow
def test_an_offer_that_ran_only_in_the_busy_season_gets_no_credit_for_it():
    arms = [["none", "a"], ["none", "b", "b"], ["none", "a"], ["none", "a"]]
    campaign = tl.Campaign(weeks([0.2] * 4, 5000, seasons=[1, 3.5, 1, 1], arms=arms), **ROLES)
    result = tl.run(campaign, tl.Coupon(margin=20, cost={"a": 4, "b": 4}), method=FAST)
    blanket = result.report.summary.evaluation.blanket
    assert covers(blanket["b"].conversions, 0) and covers(blanket["a"].conversions, 0.09)
    assert result.verdict == "send" and result.plan.sends["b"] < 0.2 * result.plan.sends["a"]
    assert [
        one.period
        for one in tl.backtest(campaign, tl.Coupon(margin=20, cost={"a": 4, "b": 4}), method=FAST).periods
    ] == ["week 7", "week 8"]


@pytest.mark.slow
def test_a_backtest_shows_the_week_in_which_the_effect_went(command, tmp_path):
    weeks([0.3, 0.3, 0.3, 0.0]).write_csv(tmp_path / "log.csv")
    roles = [word for role, column in ROLES.items() for word in (f"--{role}", column)]
    found = command(
        "backtest",
        tmp_path / "log.csv",
        *roles,
        "--margin",
        20,
        "--cost",
        4,
        "--effort",
        "fast",
        "--last",
        2,
        "--json",
    ).json
    assert [(one["period"], one["fell_short"]) for one in found["periods"]] == [
        ("week 7", False),
        ("week 8", True),
    ]
    assert found["periods"][1]["delivered"]["low"] < 0 < found["periods"][1]["promised"]["low"]
    assert found["delivered"]["estimate"] == pytest.approx(
        sum(one["delivered"]["estimate"] for one in found["periods"])
    )


@pytest.mark.parametrize("pull_forward", [0.0, 1.0])
@pytest.mark.slow
def test_plans_and_promises_count_only_what_lasts(pull_forward):
    shop = WeeklyShop(30_000, seed=1, drift=0, pull_forward=pull_forward)
    shop.test(1)
    truth, sends = shop.truth.profit(20, 4), shop.assignments
    for _ in range(2):
        shop.play(np.zeros(shop.size, bool))
    roles = {"id": "customer", "treatment": "offer"}
    events = {"conversion": shop.orders, "redemption": shop.redemptions}
    log = tl.prepare(
        sends, events, **roles, assigned_at="sent_at", time="at", window="7d", customers=shop.customers
    ).log
    campaign = tl.Campaign(log, **roles, outcome="converted", engagement="engaged", ignore="sent_at")
    result = tl.run(campaign, COUPON, audience=shop.customers, method=FAST)
    earned = truth @ result.plan["send"].to_numpy()
    assert result.model.fades == bool(pull_forward)
    assert covers(result.report.summary.total("profit"), earned) and earned > 0.85 * truth.clip(min=0).sum()


def test_a_row_that_could_not_get_one_offer_still_judges_another():
    log = weeks([0.3], 9000, arms=[["none", "a", "b"]]).drop("week")
    log = log.with_columns(
        arm=pl.when((pl.col("z") > 0.5) & (pl.col("arm") == "b")).then(pl.lit("none")).otherwise("arm")
    )
    log = log.with_columns(used=pl.col("used") & (pl.col("arm") != "none"), b=(pl.col("z") <= 0.5) / 3)
    campaign = tl.Campaign(log, **ROLES | {"period": None}, propensity={"a": 1 / 3, "b": "b"})
    evaluation = tl.evaluate(tl.fit(campaign, FAST), campaign, COUPON, tl.Budget(offers="a"))
    assert evaluation.share_unsupported == 0 and covers(evaluation.blanket["a"].conversions, 0.135)
