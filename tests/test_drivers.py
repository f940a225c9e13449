"""Why: the drivers of a model, each row's reasons, and the areas under its uplift curve."""

import json

import numpy as np
import polars as pl
import pytest
import rides
from conftest import covers

import truelift as tl

FAST, COUPON = tl.Auto("fast"), tl.Coupon(margin=3, cost=0.4, uses="each")
LOG, AUDIENCE = rides.log(8000).drop("fares", "complained"), rides.people(1500, seed=1)


@pytest.fixture(scope="module")
def fitted():
    campaign = tl.Campaign(LOG, **rides.ROLES)
    return tl.fit(campaign, FAST), campaign


def test_the_true_driver_leads_and_noise_is_not_confirmed(fitted):
    drivers = {driver.feature: driver for driver in tl.explain(fitted[0], COUPON).drivers}
    assert list(drivers)[:2] == ["channel", "usual"]
    assert drivers["channel"].confirmed
    assert not drivers["noise"].confirmed
    assert covers(drivers["channel"].gap["uplift"], 1.5)


def test_a_curve_is_what_the_log_shows_for_those_rows(fitted):
    segments = tl.strata(fitted[1], by="channel", model=fitted[0]).segments
    for point in tl.explain(fitted[0], COUPON).drivers[0].curve:
        ours, theirs = point.held_out["uplift"], segments[point.values].rates["uplift"]
        assert ours.estimate == pytest.approx(theirs.estimate, abs=1e-4)
        assert ours.high - ours.low == pytest.approx(theirs.high - theirs.low, rel=0.03)


def test_repeated_people_widen_the_curves(fitted):
    tripled = tl.fit(tl.Campaign(pl.concat([LOG] * 3), **rides.ROLES), FAST)
    once, thrice = (
        next(d for d in tl.explain(model, COUPON).drivers if d.feature == "channel").gap["uplift"]
        for model in (fitted[0], tripled)
    )
    assert thrice.high - thrice.low == pytest.approx(once.high - once.low, rel=0.05)


def test_with_no_effect_nothing_is_confirmed():
    rng = np.random.default_rng(0)
    logs = (LOG.drop("used").head(2000).with_columns(offer=rng.integers(0, 2, 2000)) for _ in range(8))
    models = (tl.fit(tl.Campaign(log, treatment="offer", outcome="rides", id="rider"), FAST) for log in logs)
    assert sum(any(d.confirmed for d in tl.explain(m, tl.Coupon(margin=3)).drivers) for m in models) <= 1


def test_each_row_has_its_reasons_and_an_interval(fitted):
    table = tl.explain(fitted[0], COUPON, AUDIENCE).table
    scores, truth = tl.score(fitted[0], AUDIENCE, COUPON), rides.TAKE_UP * rides.added(AUDIENCE)
    assert table["profit"].to_numpy() == pytest.approx(scores["profit"].to_numpy(), abs=1e-5)
    assert pl.Series(truth).is_between(table["uplift_low"], table["uplift_high"]).mean() > 0.9
    assert (table["uplift_high"] - table["uplift_low"]).mean() < 1.3
    on_app = table.filter(AUDIENCE["channel"] == "app")["reason_1"]
    assert on_app.str.contains(r"^Profit is up [\d.]+, as channel is app$").mean() > 0.9
    assert tl.explain(fitted[0], COUPON, AUDIENCE.head(1)).table["reason_1"].str.contains("channel").all()


def test_the_command_writes_reasons_or_a_page_from_a_saved_model(fitted, command, tmp_path):
    fitted[0].save(model := tmp_path / "model")
    AUDIENCE.write_csv(tmp_path / "people.csv")
    done = command(
        "explain", model, tmp_path / "people.csv", "--margin", 3, "--json", "--out", tmp_path / "why.csv"
    )
    assert json.loads(done.out)["drivers"][0]["feature"] == "channel"
    assert len(pl.read_csv(tmp_path / "why.csv")) == len(AUDIENCE)
    assert (
        "Held out, by channel" in command("explain", model, "--margin", 3, "--out", tmp_path / "why.html").out
    )
    assert "Held-out profit a send" in (tmp_path / "why.html").read_text()
    assert "need an audience" in command("explain", model, "--margin", 3, "--out", tmp_path / "none.csv").err
    assert not (tmp_path / "none.csv").exists()


def test_the_areas_cover_those_of_the_true_uplift_curve(fitted):
    truth, rng = rides.TAKE_UP * rides.added(LOG), np.random.default_rng(0)
    scores = {"oracle": truth, "blurred": truth + rng.normal(size=len(LOG)), "random": rng.random(len(LOG))}
    areas = tl.compare(fitted[1], COUPON, scores=scores | {"flat": np.ones(len(LOG))}, model=fitted[0]).areas
    for name, score in scores.items():
        curve = truth[np.argsort(-score)].cumsum() / len(LOG)
        assert covers(areas[name].auuc, curve.mean())
        assert covers(areas[name].qini, curve.mean() - truth.mean() / 2)
    assert areas["flat"].qini.estimate == 0
    assert areas["truelift"] == tl.diagnose(*fitted, COUPON).areas
    assert areas["truelift"].qini.low > 0
