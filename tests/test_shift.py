"""A broken audience is refused, and an honest one is not."""

import datetime as dt

import numpy as np
import polars as pl
import pytest
from shops import COUPON, FAST, ROLES, customers, run, shop_log

import truelift as tl

IDLE, PEOPLE = pl.col("idle"), customers(3000, 7)
BROKEN = {
    "hours": IDLE * 24,
    "weeks": IDLE // 7,
    "zeros": IDLE * 0,
    "blank": pl.lit(None, pl.Int64).alias("idle"),
    "half blank": pl.when(pl.col("customer") % 2 == 0).then(IDLE),
    "cents": pl.col("basket") * 100,
    "renamed": pl.col("channel") + "_v2",
    "one renamed": pl.col("channel").replace("store", "shop"),
}


@pytest.fixture(scope="module")
def log():
    """With one blank and one rare label, which must not excuse thousands."""
    log = shop_log(12_000)
    return log.with_columns(log["idle"].scatter(0, None), log["channel"].scatter(1, "fax"))


@pytest.fixture(scope="module")
def fitted(log):
    return tl.fit(tl.Campaign(log, **ROLES))


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_column_is_refused_by_every_job(fitted, fault, tmp_path, caplog):
    audience, policy = PEOPLE.with_columns(BROKEN[fault]), tl.plan(fitted, PEOPLE, COUPON).freeze()
    for job in (
        lambda **more: tl.score(fitted, audience, **more),
        lambda **more: tl.plan(fitted, audience, COUPON, **more),
        lambda **more: policy.apply(audience, out=tmp_path / "out.csv", **more),
    ):
        with pytest.raises(
            tl.InputError, match=rf"'{BROKEN[fault].meta.output_name()}'.*log.*accept_shift=True"
        ):
            job()
        assert not list(tmp_path.iterdir())
        job(accept_shift=True)
    assert "Going on with an audience unlike the log" in caplog.text


def test_run_refuses_it_too_and_gives_both_distributions(log):
    with pytest.raises(tl.InputError, match=r"median 4,\d{3}; in the log, from \d+.* median 1[78]\d"):
        run(log, COUPON, audience=PEOPLE.with_columns(BROKEN["hours"]))


@pytest.mark.parametrize(
    "segment",
    [
        IDLE > 250,
        IDLE < 100,
        pl.col("channel") == "app",
        pl.col("basket") > 80,
        pl.int_range(3000) < 12,
        pl.lit(False),
    ],
)
def test_a_true_segment_or_a_small_batch_is_accepted(fitted, segment):
    audience = PEOPLE.filter(segment)
    assert tl.score(fitted, audience)["uplift"].equals(
        tl.score(fitted, PEOPLE)["uplift"].filter(PEOPLE.select(segment & (IDLE > 0)).to_series())
    )


def test_people_who_never_ordered_are_a_segment_and_an_emptied_column_is_not(log):
    def never(table):
        return table.with_columns(idle=pl.when(pl.col("visits") > 4).then(IDLE))

    model = tl.fit(tl.Campaign(never(log), **ROLES), FAST)
    assert len(tl.score(model, never(PEOPLE).filter(IDLE.is_null()))) > 1000
    with pytest.raises(tl.InputError, match="'idle' is blank"):
        tl.score(model, PEOPLE.with_columns(BROKEN["blank"]))


def test_one_user_on_many_rows_is_not_a_sliver(fitted):
    assert len(tl.score(fitted, pl.concat([PEOPLE.filter(IDLE > 300)[:2]] * 40))) == 80


def test_a_column_that_hardly_matters_passes(fitted, caplog):
    plan = tl.plan(fitted, PEOPLE.with_columns(pl.col("visits") * 100), COUPON)
    assert (plan["send"] == tl.plan(fitted, PEOPLE, COUPON)["send"]).mean() > 0.95
    assert "'visits' is unlike the log's" in caplog.text


def test_dates_that_have_moved_on_are_refused_with_the_way_on(log):
    def dated(table, today):
        return table.with_columns(last=pl.lit(today) - pl.duration(days=IDLE)).drop("idle")

    model = tl.fit(tl.Campaign(dated(log, dt.date(2026, 1, 1)), **ROLES), FAST)
    with pytest.raises(tl.InputError, match=r"'last' mostly runs from 2025-04.*fit with `as_of`"):
        tl.plan(model, dated(PEOPLE, dt.date(2026, 4, 1)), COUPON)


@pytest.mark.parametrize("method", ["auto", "cf-or"])
def test_a_new_label_is_scored_like_the_average_one(log, method):
    model, person = tl.fit(tl.Campaign(log, **ROLES), method), PEOPLE.filter(IDLE > 250)[:1].drop("channel")
    labels = pl.DataFrame({"channel": ["web", "app", "store", "kiosk"]})
    *known, new = tl.score(model, person.join(labels, how="cross"))["uplift"]
    assert new == pytest.approx(sum(known) / 3, abs=0.1 * (max(known) - min(known)))


def test_no_figure_is_promised_for_strangers_where_the_model_leans_on_ids():
    rng = np.random.default_rng(0)
    user, sent = rng.integers(0, 100, 8000), rng.random(8000) < 0.5
    log = pl.DataFrame({"user": user, "age": rng.integers(18, 80, 8000), "sent": sent})
    log = log.with_columns(bought=rng.random(8000) < 0.1 + 0.5 * sent * (user % 2))
    campaign, offer = tl.Campaign(log, treatment="sent", outcome="bought", user="user"), COUPON
    known = log["user", "age"]
    strangers, model = known.with_columns(pl.col("user") + 100), tl.fit(campaign, FAST)

    with pytest.raises(tl.InputError, match="100% of the sends go to a 'user' that the log never had"):
        tl.run(campaign, offer, audience=strangers, method=FAST)
    with pytest.raises(tl.InputError, match="log never had"):
        tl.plan(model, strangers, offer, tl.Budget(spend=500))
    assert tl.plan(model, strangers, offer, tl.Budget(count=50)).sent == 50
    assert tl.plan(model, pl.concat([known, strangers[:800]]), offer, tl.Budget(spend=500)).sent

    no_tastes = log.with_columns(bought=rng.random(8000) < 0.1 + 0.4 * sent)
    model = tl.fit(tl.Campaign(no_tastes, treatment="sent", outcome="bought", user="user"), FAST)
    assert tl.plan(model, strangers, offer, tl.Budget(spend=500)).sent
