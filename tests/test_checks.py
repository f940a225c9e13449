import numpy as np
import polars as pl
import pytest
from conftest import COUPON, SHOP, SIMULATED, covers, table_a
from scipy.special import expit

import truelift as tl
from truelift.datasets.simulator import Scenario, simulate

SENT = pl.col("group") == "coupon"


def relabelled(control, offer):
    return table_a().with_columns(pl.col("arm").replace_strict({0: control, 1: offer}))


@pytest.mark.parametrize(
    "labels",
    [("holdout", "coupon"), ("none", "10% off"), ("No E-Mail", "E-Mail"), ("FALSE", "Yes"), (False, True)],
)
def test_a_plain_control_is_understood_with_the_right_sign(labels):
    uplift = tl.strata(tl.Campaign(relabelled(*labels), **SIMULATED)).rates["uplift"]
    assert uplift.estimate == pytest.approx(0.1, abs=0.005)


def test_unclear_arms_ask_for_the_control():
    with pytest.raises(tl.InputError, match=r"'A', 'B'.*`control`"):
        tl.Campaign(relabelled("B", "A"), **SIMULATED)
    assert tl.Campaign(relabelled("B", "A"), **SIMULATED, control="b").arms.offers == ["A"]


def test_a_blank_arm_is_refused_unless_it_is_the_control():
    with pytest.raises(tl.InputError, match=r"blank on 1,000 rows.*control=''"):
        tl.Campaign(relabelled(None, "off5"), **SIMULATED)
    assert tl.Campaign(relabelled(None, "off5"), **SIMULATED, control="").arms.offers == ["off5"]


def test_blank_outcomes_name_the_count_and_the_flag():
    log = table_a().with_columns(bought=pl.when(pl.col("bought") == 1).then(1))
    with pytest.raises(tl.InputError, match=r"'bought' is blank on 1,400 rows.*blank_as_zero=True"):
        tl.Campaign(log, **SIMULATED)
    read, clean = (tl.Campaign(log, **SIMULATED, blank_as_zero=True), tl.Campaign(table_a(), **SIMULATED))
    assert tl.strata(read).to_dict() == tl.strata(clean).to_dict()


def test_blank_engagement_on_a_control_is_zero():
    log = table_a().with_columns(engaged=pl.when(pl.col("arm") == 1).then("engaged"))
    assert len(tl.Campaign(log, **SIMULATED)) == 2000


def test_an_arm_decided_by_a_column_is_refused_by_its_name(shop):
    with pytest.raises(tl.InputError, match=r"do not overlap: 'vip'"):
        tl.fit(tl.Campaign(shop.log.with_columns(vip=SENT), **SHOP))


def test_an_arm_decided_by_two_columns_is_refused_too(shop):
    log = shop.log.drop("redeemed").with_columns(group=pl.col("member") | (pl.col("channel") == "app"))
    with pytest.raises(tl.InputError, match=r"do not overlap: .*'member'.*AUC"):
        tl.fit(tl.Campaign(log, treatment="group", outcome="bought", id="customer"))


@pytest.mark.slow
def test_rows_without_overlap_are_left_out_and_counted(shop, caplog):
    log = shop.log.filter(SENT | (pl.col("region") != "North"))
    campaign = tl.Campaign(log, **SHOP)
    found = tl.evaluate(tl.fit(campaign), campaign, COUPON)
    assert found.left_out == pytest.approx((log["region"] == "North").sum(), rel=0.02)
    assert "almost no chance" in caplog.text
    assert "'region'" in caplog.text


def test_a_one_percent_holdout_is_accepted():
    world = simulate(Scenario(30_000, treated=0.99, shape="linear"))
    found = tl.strata(tl.Campaign(world.log, **SIMULATED))
    assert found.only.rows == 30_000
    assert covers(found.rates["uplift"], world.log_truth.uplift.mean())


LEAKS = {
    "order_value": pl.col("bought") * pl.col("average_basket"),
    "order_id": pl.when(pl.col("bought") == 1).then("o" + pl.col("customer")),
    "opened": (pl.col("redeemed") == 1) | (SENT & (pl.int_range(pl.len()) % 3 == 0)),
    "visited": (pl.col("bought") + pl.col("redeemed") > 0) | (pl.int_range(pl.len()) % 9 == 0),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_column_measured_after_treatment_is_refused_unless_asked_for(shop, name):
    log = shop.log.with_columns(LEAKS[name].alias(name))
    with pytest.raises(tl.InputError, match=rf"'{name}'.*after treatment.*ignore="):
        tl.fit(tl.Campaign(log, **SHOP))
    assert tl.fit(tl.Campaign(log[:2000], **SHOP, features=[name]), tl.Auto("fast")).features == [name]


def test_a_strong_confounder_is_not_taken_for_a_leak():
    rng = np.random.default_rng(0)
    x = rng.normal(size=30_000)
    log = pl.DataFrame(
        {"x": x, "sent": x + rng.logistic(size=len(x)) > 0, "bought": 3 * x + rng.logistic(size=len(x)) > 2}
    )
    uplift = tl.strata(tl.Campaign(log, treatment="sent", outcome="bought")).rates["uplift"]
    sent, chance = log["sent"].to_numpy(), expit(x)
    with_true_nuisances = (
        (log["bought"].to_numpy() - expit(3 * x - 2)) * (sent - chance) / (chance * (1 - chance))
    )
    assert uplift.estimate == pytest.approx(with_true_nuisances.mean(), abs=0.002)


def test_a_stated_propensity_that_the_log_contradicts_is_refused(shop):
    with pytest.raises(tl.InputError, match=r"says 50\.0%, and the log has (69|70)"):
        tl.fit(tl.Campaign(shop.log, **SHOP, propensity=0.5))
    log = simulate(Scenario(10_000, confounding=1)).log
    with pytest.raises(tl.InputError, match="along"):
        tl.fit(tl.Campaign(log, **SIMULATED, propensity=(log["arm"] != "none").mean()))
