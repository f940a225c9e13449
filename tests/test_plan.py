import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from conftest import COUPON, SHOP, SIMULATED, table_a, true_money

import truelift as tl
from truelift.five_strata import STRATA

BUDGET = tl.Budget(share=0.25)


def test_tables_have_the_promised_columns(model, shop):
    rates = ["ctr", "cvr", "tcvr", "late", "free_rider_share"]
    scores, plan = (tl.score(model, shop.audience), tl.plan(model, shop.audience, COUPON, BUDGET).table)
    assert scores.columns == [
        "row",
        "customer",
        *STRATA,
        "uplift",
        "other_effect",
        *rates,
        "outcome_unsent",
        "outcome_sent",
    ]
    assert plan.columns == ["row", "customer", *STRATA, "uplift", "profit", "spend", "send", "offer"]
    assert plan["row"].to_list() == list(range(1, 2001))
    assert plan["customer"].equals(shop.audience["customer"])
    assert plan["offer"].to_list() == ["coupon" if send else None for send in plan["send"]]


def test_the_plan_is_the_top_of_the_profits_and_earns_most_of_what_can_be(model, shop):
    plan = tl.plan(model, shop.audience, COUPON, BUDGET).table
    assert plan["send"].sum() == 500
    assert plan.filter("send")["profit"].min() >= plan.filter(~pl.col("send"))["profit"].max()
    truth = true_money(COUPON, shop.audience_truth.means()).profit[:, 0]
    assert truth[plan["send"]].sum() > 0.8 * np.sort(truth)[-500:].sum()


@pytest.mark.parametrize(
    ("convert", "kind"), [("to_pandas", pd.DataFrame), ("to_arrow", pa.Table), ("lazy", pl.DataFrame)]
)
def test_each_kind_of_table_comes_back_as_it_went_in(model, shop, convert, kind):
    scores = tl.score(model, getattr(shop.audience, convert)())
    assert isinstance(scores, kind)
    assert np.array_equal(scores["uplift"], tl.score(model, shop.audience)["uplift"])


def test_pandas_rows_keep_their_index(model, shop):
    audience = shop.audience.to_pandas().iloc[::-3]
    plan = tl.plan(model, audience, COUPON, BUDGET)
    assert plan.table.index.equals(audience.index)
    assert audience.loc[plan.send_list.index, "customer"].equals(plan.send_list["customer"])


def test_amounts_may_be_columns(model, shop):
    audience = shop.audience.with_columns(m=pl.lit("$20.00"), c=pl.int_range(2000) % 2 * 1000 + 8)
    plan = tl.plan(model, audience, tl.Coupon(margin="m", cost="c")).table
    assert plan[::2].drop("spend").equals(tl.plan(model, audience, COUPON).table[::2].drop("spend"))
    assert not plan["send"][1::2].any()


def test_the_same_seed_gives_the_same_send_list(shop, model):
    again = tl.fit(tl.Campaign(shop.log, **SHOP))
    assert tl.plan(again, shop.audience, COUPON, BUDGET).table.equals(
        tl.plan(model, shop.audience, COUPON, BUDGET).table
    )


@pytest.fixture(scope="module")
def flat_model():
    log = table_a(5000, 5000).with_row_index("id")
    return tl.fit(tl.Campaign(log, **SIMULATED, id="id"))


def test_ties_break_by_the_seed_and_not_by_the_order_of_the_file(flat_model):
    audience, coupon = pl.DataFrame({"id": range(1000)}), tl.Coupon(margin=40, cost=10)

    def chosen(rows, seed):
        return set(tl.plan(flat_model, rows, coupon, BUDGET, seed=seed).send_list["id"])

    assert len(chosen(audience, 0)) == 250
    assert chosen(audience, 0) == chosen(audience.reverse(), 0) != chosen(audience, 1)


def test_identical_rows_still_fill_the_budget_exactly(flat_model):
    audience = pl.DataFrame({"id": [1, 2] * 50})
    assert tl.plan(flat_model, audience, tl.Coupon(margin=40, cost=10), tl.Budget(count=61)).sent == 61


def test_an_untidy_audience_is_matched_by_name_with_a_notice(model, shop, caplog):
    untidy = shop.audience.with_columns(
        extra=1,
        region=shop.audience["region"].clone().scatter([0, 1], "Atlantis"),
        orders_last_year=shop.audience["orders_last_year"].clone().scatter(2, None),
    )
    scores = tl.score(model, untidy[untidy.columns[::-1]].rename({"channel": " Channel"}))
    assert scores[3:].equals(tl.score(model, shop.audience)[3:])
    assert scores["uplift"].is_finite().all()
    assert "'orders_last_year' (1 row), 'region' (2 rows)" in caplog.text


def test_an_audience_without_a_feature_is_refused(model, shop):
    with pytest.raises(tl.InputError, match="no column 'channel'"):
        tl.score(model, shop.audience.drop("channel"))


def test_stale_dates_and_repeated_ids_bring_a_notice(model, shop, caplog):
    tl.plan(model, shop.audience, COUPON)
    assert not caplog.text
    later = shop.audience.with_columns(
        pl.col("signed_up").dt.offset_by("1y"), customer=pl.int_range(2000) // 2
    )
    tl.plan(model, later, COUPON)
    assert "'signed_up' is unlike the log's" in caplog.text
    assert "Budget(per_user=1)" in caplog.text


def test_arguments_in_the_wrong_place_are_refused_plainly(model, campaign, shop):
    slips = {
        "The model comes first": lambda: tl.plan(shop.audience, model, COUPON),
        "then the budget": lambda: tl.evaluate(model, campaign, COUPON, 0.3),
        "Declare the log's roles": lambda: tl.price(shop.log, basis="cpc", bid=1),
        "the class CFDR": lambda: tl.fit(campaign, tl.CFDR),
        "not its values": lambda: tl.Campaign(shop.log, treatment=shop.log["group"], outcome="bought"),
        "give 0.05": lambda: tl.plan(model, shop.audience, COUPON, holdout="5%"),
        "call score": lambda: model.predict(shop.audience),
    }
    for message, slip in slips.items():
        with pytest.raises(tl.InputError, match=message):
            slip()


def test_pandas_periods_and_intervals_are_features(shop):
    log = shop.log[:1000].to_pandas()
    log = log.assign(month=log["signed_up"].dt.to_period("M"), band=pd.cut(log["age"], 3).astype("interval"))
    assert {"month", "band"} < set(tl.fit(tl.Campaign(log, **SHOP), tl.Auto("fast")).features)
