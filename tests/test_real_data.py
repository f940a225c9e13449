import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from conftest import covers, flags

import truelift as tl

HILLSTROM = {"treatment": "segment", "outcome": "conversion"}
WELLNESS = {"treatment": "treat", "engagement": "hra_c_yr1"}
STAFF = "male,age50,age37_49,white,salaryQ1,salaryQ2,salaryQ3,salaryQ4,CS,faculty,AP"


def test_the_hillstrom_loader_checks_its_file(data, tmp_path, monkeypatch):
    assert tl.fetch("hillstrom").samefile(data / "hillstrom.csv")
    monkeypatch.setenv("TRUELIFT_DATA", str(tmp_path))
    monkeypatch.setattr("pooch.HTTPDownloader.__call__", lambda _, url, file, *__: Path(file).touch())
    with pytest.raises(tl.InputError, match="checksum is wrong"):
        tl.fetch("hillstrom")


def test_the_womens_email_moves_those_who_bought_womenswear(data, command, tmp_path):
    roles = "--treatment", "segment", "--offer", "Womens E-Mail", "--outcome", "visit"
    terms = "--ignore", "conversion,spend", "--margin", 1, "--send-cost", 0.03
    assert command("run", data / "hillstrom.csv", *roles, *terms, "--out", tmp_path).status == 0
    sent = pl.read_csv(data / "hillstrom.csv", columns=["womens"])[
        pl.read_csv(tmp_path / "send-list.csv")["row"] - 1
    ]
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert sent["womens"].mean() > 0.9
    assert summary["evaluation"]["baselines"]["everyone"]["low"] > 0
    assert "womens is yes" in summary["rules"]["segments"][0]["rule"]


def test_hillstroms_later_columns_are_refused(data):
    with pytest.raises(tl.InputError, match=r"'spend', 'visit'.*after treatment"):
        tl.fit(tl.Campaign(data / "hillstrom.csv", **HILLSTROM, offers=["Womens E-Mail"]))


def test_wellness_raises_screening(data, command, tmp_path):
    roles = flags(WELLNESS | {"outcome": "screening2017_c", "features": STAFF})
    done = command("run", data / "wellness/participation.csv", *roles, "--margin", 1, "--out", tmp_path)
    assert done.status == 0, done.err
    uplift = json.loads((tmp_path / "summary.json").read_text())["strata"]["rates"]["uplift"]
    assert uplift["estimate"] == pytest.approx(0.039, abs=0.005)
    assert (uplift["high"] - uplift["low"]) / 3.92 == pytest.approx(0.015, abs=0.001)


def test_wellness_makes_nobody_run_a_marathon(data):
    campaign = tl.Campaign(
        data / "wellness/marathon.csv", **WELLNESS, outcome="marathon_2017", ignore=["marathon_2018"]
    )
    uplift = tl.strata(campaign).rates["uplift"]
    assert covers(uplift, 0)
    assert uplift.high - uplift.low < 3.92 * 0.0078


def test_a_habit_that_nearly_everyone_repeats_is_not_a_leak(data):
    log = pl.read_csv(data / "wellness/online_surveys.csv", infer_schema_length=None)
    log = log.select("treat", "hra_c_yr1", "everscreen_0717", "^.*_0716$").drop_nulls("everscreen_0717")
    assert "everscreen_0716" in tl.fit(tl.Campaign(log, **WELLNESS, outcome="everscreen_0717")).features


def test_jtpa_runs_as_it_is_and_agrees_with_two_stage_least_squares(data):
    log = pl.read_csv(data / "jtpa.csv", infer_schema_length=None)
    campaign = tl.Campaign(data / "jtpa.csv", treatment="assignmt", engagement="training", outcome="earnings")
    late = tl.strata(campaign).rates["late"]

    known = np.c_[np.ones(len(log)), log["sex", "age", "prevearn", "married", "hsorged", "black", "hispanic"]]
    instruments, regressors, y = np.c_[log["assignmt"], known], np.c_[log["training"], known], log["earnings"]
    weights = np.linalg.solve(instruments.T @ regressors, instruments.T)
    fit = weights @ y.to_numpy()
    error = np.linalg.norm(weights[0] * (y.to_numpy() - regressors @ fit))
    assert abs(late.estimate - fit[0]) < 0.5 * error
    assert (late.high - late.low) / 2 == pytest.approx(1.96 * error, rel=0.1)


def test_hillstrom_spend_is_an_outcome_and_its_visits_are_no_engagement(data):
    roles = {"treatment": "segment", "outcome": "spend"}
    campaign = tl.Campaign(data / "hillstrom.csv", **roles, ignore=["visit", "conversion"])
    means = dict(
        pl.read_csv(data / "hillstrom.csv", infer_schema_length=None)
        .group_by("segment")
        .agg(pl.mean("spend"))
        .rows()
    )
    for offer, found in tl.strata(campaign).offers.items():
        assert found.rates["uplift"].estimate == pytest.approx(means[offer] - means["No E-Mail"], abs=0.03)
    with pytest.raises(tl.InputError, match="people do with no offer"):
        tl.Campaign(data / "hillstrom.csv", **roles, engagement="visit")
