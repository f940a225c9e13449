"""What was recorded after the send must not reach a model or an amount, nor a fit's own rows its proof."""

import numpy as np
import polars as pl
import pytest
from conftest import flags
from scipy.special import expit
from shops import COUPON, FAST, FREE, NO_ID, ROLES, THIRD, customers, responses, run, shop_log

import truelift as tl


def fit(log, roles=ROLES, **more):
    return tl.fit(tl.Campaign(log, **roles | more), FAST)


@pytest.mark.parametrize("earlier", [0.4, 4])
def test_a_count_that_includes_this_campaign_is_refused(earlier):
    log, before = shop_log(20_000, effect=0), np.random.default_rng(0).poisson(earlier, 20_000)
    with pytest.raises(tl.InputError, match=r"'coupons'.*after treatment"):
        fit(
            log.with_columns(
                coupons=pl.Series(before) + pl.col("used") * pl.col("bought") * (1 + (earlier > 1))
            )
        )
    assert "coupons" in fit(log.with_columns(coupons=before)).features


def test_a_balance_or_a_label_that_using_the_offer_changed_is_refused():
    log, rng = shop_log(12_000, effect=0), np.random.default_rng(0)
    redeemed = (log["used"] * log["bought"]).to_numpy()
    wallet = rng.gamma(2, 8, 12_000).round(2) + 8 * (log["sent"].to_numpy() - redeemed)
    segment = np.where(
        redeemed * rng.random(12_000) > 0.3, "deals", rng.choice(["deals", "new", "loyal"], 12_000)
    )
    for later in (wallet, segment):
        with pytest.raises(tl.InputError, match=r"'later' differs between the arms according to who used"):
            fit(log.with_columns(later=later))


@pytest.mark.parametrize("strength", [-0.4, -0.1, 0.1, 0.2, 0.6])
def test_a_confounder_is_not_taken_for_a_count(strength):
    people = customers(15_000)
    sent = np.random.default_rng(0).random(15_000) < expit(strength * (people["idle"].to_numpy() - 180) / 104)
    assert "idle" in fit(responses(people, sent)).features


PAIRS = {
    "flags": lambda side, y: (side % 2, side % 2 ^ y),
    "labels": lambda side, y: (
        np.char.add("s", (side % 5).astype(str)),
        np.char.add("s", ((side + y) % 5).astype(str)),
    ),
    "balances": lambda side, y: (side * 1.5, side * 1.5 + 3 * y),
}


@pytest.mark.parametrize("kind", PAIRS)
def test_two_columns_that_settle_the_outcome_together_are_refused(kind):
    log = shop_log(4000)
    before, after = PAIRS[kind](np.random.default_rng(0).integers(0, 1000, 4000), log["bought"].to_numpy())
    with pytest.raises(tl.InputError, match=r"'after', 'before' together.*ignore=\['after', 'before'\]"):
        fit(log.with_columns(before=before, after=after))


AMOUNTS = {
    "cost": 8 * pl.col("sent"),
    "send_cost": 0.1 * pl.col("sent"),
    "margin": pl.col("bought") * pl.col("basket"),
}


@pytest.mark.parametrize("name", AMOUNTS)
def test_an_amount_that_records_what_happened_is_refused(name):
    log, terms = (
        shop_log(3000).with_columns(amount=AMOUNTS[name]),
        tl.Coupon(**{"margin": 20, name: "amount"}),
    )
    model = fit(log, ignore=["amount"])
    for job in (
        lambda: run(log, terms),
        lambda: run(log, terms, ignore=["amount"]),
        lambda: tl.evaluate(model, log, terms),
        lambda: tl.plan(model, log, terms),
    ):
        with pytest.raises(tl.InputError, match=rf"'amount' follows.*`{name}` must"):
            job()
    assert run(log.drop("amount"), tl.Coupon(**{"margin": 200, name: "basket"})).plan.rows == 3000


def test_an_amount_with_two_readings_names_both(command, tmp_path):
    log = shop_log(2000).with_columns(paid=pl.col("bought") * pl.col("basket"), rate=pl.lit("40%"), share=0.4)
    log.with_columns(debit=-pl.col("paid")).write_csv(tmp_path / "log.csv")

    def refusal(*words, revenue="paid"):
        roles = flags(ROLES | {"revenue": revenue, "features": "idle"})
        done = command("run", tmp_path / "log.csv", *roles, *words, "--out", tmp_path / "out")
        assert done.status == 2
        return done.err

    assert "30% of the order, or 0.3 in money" in refusal("--margin", 0.3)
    assert "--cost 10%" in refusal("--margin", "30%", "--cost", 0.1)
    assert "shares of the order or amounts" in refusal("--margin", "rate")
    assert "shares of the order or amounts" in refusal("--margin", "share")
    assert "shares of the order or amounts" in refusal("--margin", "30%", "--cost", "share")
    assert "Write 100%" in refusal("--margin", 20, "--budget", "1.0")
    assert "negative on the whole" in refusal("--margin", "30%", revenue="debit")
    assert not (tmp_path / "out").exists()


def test_a_log_rounded_after_the_fit_is_refused_whole_or_in_part():
    log = shop_log(6000).drop("customer")
    model, rounded = fit(log, NO_ID), log.with_columns((pl.col("basket") / 5).round() * 5)
    for changed in (rounded, rounded[:4000], pl.concat([rounded, shop_log(2000, 3).drop("customer")])):
        with pytest.raises(tl.InputError, match="cannot be held out"):
            tl.evaluate(model, changed, FREE)
    whole = tl.evaluate(model, log, FREE, THIRD).profit
    resaved = tl.evaluate(model, log.cast({"basket": pl.Float32}), FREE, THIRD).profit
    assert resaved.estimate == pytest.approx(whole.estimate, rel=0.01)
    for sound in (log[:4000], shop_log(6000, 3).drop("customer")):
        assert tl.evaluate(model, sound, FREE).verdict == "send"


def test_ids_written_as_floats_keep_their_folds_and_other_changes_are_refused():
    log = shop_log(3000)
    model = fit(log)
    as_floats = log.with_columns(pl.format("{}.0", "customer").alias("customer"))
    assert tl.evaluate(model, as_floats, COUPON).to_dict() == tl.evaluate(model, log, COUPON).to_dict()
    with pytest.raises(tl.InputError, match="cannot be held out"):
        tl.evaluate(model, log.with_columns(pl.format("C{}", "customer").alias("customer")), COUPON)


def test_one_message_names_the_flag_or_the_argument(command, tmp_path):
    log = shop_log(3000)
    log.write_csv(tmp_path / "log.csv")
    assert (
        "--propensity learn"
        in command("strata", tmp_path / "log.csv", *flags(ROLES), "--propensity", 0.2).err
    )
    with pytest.raises(tl.InputError, match=r"give propensity='learn'\.$") as refusal:
        fit(log, propensity=0.2)
    assert "--" not in str(refusal.value)
    assert fit(log, propensity="learn").layout.roles.propensity is None
    assert "' --ignore me'" in str(tl.InputError("The log's ' --ignore me' is odd."))
