"""Controls who engage: a code that leaks, or a baseline that is an offer too."""

import polars as pl
import pytest
import rides
from conftest import SIMULATED, counted_log, covers, table_a

import truelift as tl

FAST = tl.Auto("fast")
# A fifth use the offer in any case, and half of those buy. Two fifths use it only if sent.
LEAKY = counted_log(
    {(1, 0, 0): 1200, (1, 0, 1): 400, (1, 1, 0): 1000, (1, 1, 1): 1400}
    | {(0, 0, 0): 2400, (0, 0, 1): 800, (0, 1, 0): 400, (0, 1, 1): 400}
)


@pytest.fixture(scope="module")
def leaky():
    campaign = tl.Campaign(LEAKY, **SIMULATED)
    return tl.fit(campaign), campaign


def test_the_strata_of_compliers_and_the_effect_on_them_are_identified(leaky):
    found = tl.strata(leaky[1], model=leaky[0])
    shares = {"never_buyer": 0.3, "never_taker": 0.1, "coupon_taker": 0.15, "coupon_buyer": 0.15}
    shares |= {"always_buyer": 0.1, "engages_anyway": 0.2}
    assert {name: share.estimate for name, share in found.strata.items()} == pytest.approx(shares, abs=0.002)
    assert found.rates["late"].estimate == pytest.approx(0.15 / 0.4, abs=0.003)
    assert found.rates["free_rider_share"].estimate == pytest.approx(0.1 / 0.25, abs=0.005)
    assert "cannot say what they would do with none" in str(found)
    assert tl.score(leaky[0], LEAKY.head(1)).select(list(shares)).row(0, named=True) == pytest.approx(
        shares, abs=0.01
    )


@pytest.mark.parametrize(("kind", "extra"), [(tl.Coupon, 0.25), (tl.Cash, 0.4)])
def test_only_the_extra_spend_is_charged(leaky, kind, extra):
    incentive = kind(margin=20, cost=4)
    everyone = tl.evaluate(*leaky, incentive).blanket["1"]
    assert everyone.spend.estimate == pytest.approx(4 * extra, abs=0.01)
    assert everyone.profit.estimate == pytest.approx(20 * 0.15 - 4 * extra, abs=0.03)
    assert everyone.waste.estimate == pytest.approx(4 * 0.1, abs=0.01)
    plan = tl.plan(leaky[0], LEAKY, incentive, tl.Budget(spend=2000))
    assert plan.sent == pytest.approx(2000 / (4 * extra), rel=0.02)


def test_a_baseline_offer_has_a_cost_of_its_own(leaky):
    incentive = tl.Coupon(margin=20, cost={0: 1, 1: 4}, send_cost={0: 0.1, 1: 0.3})
    everyone = tl.evaluate(*leaky, incentive).blanket["1"]
    assert everyone.spend.estimate == pytest.approx(4 * 0.35 - 1 * 0.1 + 0.2, abs=0.01)
    assert everyone.waste.estimate == pytest.approx(4 * 0.1 + 3 * 0.1, abs=0.01)


@pytest.mark.parametrize(("control", "sign"), [("small", 1), ("large", -1)])
def test_two_price_cuts_are_compared_either_way_round(control, sign):
    log = table_a(3000, 3000).select(
        "bought", arm=pl.Series(["large", "small"]).gather(1 - table_a(3000, 3000)["arm"])
    )
    campaign = tl.Campaign(log, treatment="arm", outcome="bought", control=control)
    result = tl.run(
        campaign, tl.Coupon(margin=20, cost={"small": 2, "large": 5 if sign > 0 else 9}), method=FAST
    )
    large = 5 if sign > 0 else 9
    totals = result.to_dict()["totals"]
    assert totals["sent"] == 6000
    assert totals["profit"]["estimate"] / 6000 == pytest.approx(
        sign * (0.35 * (20 - large) - 0.25 * 18), abs=0.02
    )
    spend = totals["spend"]
    assert spend["low"] < 6000 * sign * (0.35 * large - 0.25 * 2) < spend["high"]


def test_a_leak_does_not_hide_who_responds():
    log, audience = rides.log(8000, leak=0.3).drop("fares", "complained"), rides.people(2000, seed=1)
    result = tl.run(tl.Campaign(log, **rides.ROLES), tl.Coupon(margin=3, cost=2), audience=audience)
    assert (result.plan["send"] == (audience["channel"] == "app")).mean() > 0.9
    assert covers(result.report.summary.strata.rates["late"], 1.25)


def test_engaged_controls_that_look_like_a_mistake_are_refused():
    with pytest.raises(tl.InputError, match=r"wrong way round.*`control`"):
        tl.Campaign(table_a().with_columns(arm=1 - pl.col("arm")), **SIMULATED)
    with pytest.raises(tl.InputError, match=r"people do with no offer.*ignore=\['visited'\]"):
        tl.Campaign(LEAKY.rename({"engaged": "visited"}), **SIMULATED | {"engagement": "visited"})


def test_a_leak_among_several_offers_needs_its_own_cost():
    log = LEAKY.with_columns(arm=pl.col("arm") * (1 + pl.int_range(pl.len()) % 2))
    with pytest.raises(tl.InputError, match="what each of those uses costs"):
        tl.run(tl.Campaign(log, **SIMULATED), tl.Coupon(margin=20, cost={1: 2, 2: 4}))
