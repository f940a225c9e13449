import errno
import json
import subprocess
import sys

import polars as pl
import pytest
from conftest import SHOP, flags

from truelift.cli.app import app
from truelift.job import OUTPUTS

TERMS = "--margin", 20, "--cost", 8, "--budget", "30%"


@pytest.mark.slow
def test_the_steps_one_by_one_agree_with_run(command, saved, tmp_path):
    log, audience, model = saved / "log.csv", saved / "audience.csv", tmp_path / "m.truelift"
    assert (
        command("run", log, *flags(SHOP), *TERMS, "--audience", audience, "--out", tmp_path / "r").status == 0
    )
    assert command("fit", log, *flags(SHOP), "--out", model).status == 0
    assert command("plan", model, audience, *TERMS, "--out", tmp_path / "plan.csv").status == 0
    assert command("score", model, audience, "--out", tmp_path / "scores.parquet").status == 0
    assert command("report", model, log, *TERMS, "--out", tmp_path / "page.html").status == 0
    evaluation = command("evaluate", model, log, *TERMS, "--json").json

    assert sorted(path.name for path in (tmp_path / "r").iterdir()) == sorted(OUTPUTS)
    assert model.read_bytes() == (tmp_path / "r/model.truelift").read_bytes()
    plan = pl.read_csv(tmp_path / "plan.csv")
    assert pl.read_csv(tmp_path / "r/send-list.csv").equals(plan.filter("send"))
    assert pl.read_parquet(tmp_path / "scores.parquet")["uplift"].equals(plan["uplift"])
    assert set(evaluation["baselines"]) == {"everyone", "random", "purchase_probability", "uplift"}
    totals = json.loads((tmp_path / "r/summary.json").read_text())["totals"]
    assert (totals["rows"], totals["sent"]) == (2000, 600)
    assert totals["profit"]["estimate"] == pytest.approx(2000 * evaluation["profit"]["estimate"], rel=0.15)


def test_without_an_audience_the_budget_is_the_logs(command, saved, tmp_path):
    done = command(
        "run",
        saved / "log.csv",
        *flags(SHOP),
        "--margin",
        20,
        "--cost",
        8,
        "--budget",
        500,
        "--out",
        tmp_path,
    )
    sent = pl.read_csv(tmp_path / "send-list.csv")
    assert "Send 'coupon' to 500 of 12,000" in done.out
    assert sent["row"].is_sorted()
    assert sent["customer"].equals(pl.read_csv(saved / "log.csv")["customer"][sent["row"] - 1])


def test_run_uses_only_columns_that_the_audience_has(command, shop, saved, tmp_path):
    shop.log.with_columns(paid=pl.col("bought") * 30).write_csv(tmp_path / "log.csv")
    done = command(
        "run",
        tmp_path / "log.csv",
        *flags(SHOP),
        *TERMS,
        "--audience",
        saved / "audience.csv",
        "--out",
        tmp_path,
    )
    assert "lacks 'paid'" in done.err
    assert "paid" not in json.loads((tmp_path / "summary.json").read_text())["features"]


def test_strata_prints_the_promised_json(command, saved):
    found = command("strata", saved / "log.csv", *flags(SHOP), "--by", "channel", "--json").json
    assert found["rows"] == 12_000
    assert list(found["rates"]) == ["ctr", "cvr", "tcvr", "uplift", "late", "free_rider_share"]
    assert list(found["strata"]["always_buyer"]) == ["estimate", "low", "high"]
    assert list(found["segments"]) == ["app", "email", "web"]


def test_the_demo_shows_the_truth_inside_its_interval(command, tmp_path):
    done = command("demo", "--out", tmp_path)
    line = next(line for line in done.out.splitlines() if line.startswith("  profit"))
    _, low, high, truth = (float(word.replace(",", "")) for word in line.split() if word[-1].isdigit())
    assert low < truth < high
    assert "simulated" in done.out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--margin", "profit"), "no column 'profit'"),
        (("--margin", "30%"), "--revenue"),
        (("--margin", 1, "--budget", "0.3"), "Write 30% for the share"),
        (("--margin", 1, "--budget", "lots"), "--budget"),
        (("--margin", -1), "zero or more"),
        (("--margin", 1, "--spend", 50), "the offer is free"),
        (("--margin", 1, "--cost", 1, "--spend", "3.000"), "plain number"),
        (("--margin", 1, "--cost", "gift=3"), "the offers are 'coupon'"),
        (("--margin", 1, "--incentive", "points"), "coupon or cash"),
    ],
)
def test_a_fault_exits_2_with_its_cause_and_writes_nothing(command, saved, tmp_path, words, message):
    done = command(
        "plan", saved / "model.truelift", saved / "audience.csv", *words, "--out", tmp_path / "p.csv"
    )
    assert done.status == 2
    assert message in done.err
    assert not list(tmp_path.iterdir())


def test_an_output_that_is_an_input_is_refused(command, saved, tmp_path):
    before = (saved / "audience.csv").read_bytes()
    (tmp_path / "link.csv").symlink_to(saved / "audience.csv")
    done = command("score", saved / "model.truelift", saved / "aud*.csv", "--out", tmp_path / "link.csv")
    assert (done.status, "also an input" in done.err) == (2, True)
    assert (saved / "audience.csv").read_bytes() == before


@pytest.mark.parametrize("mishap", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.slow
def test_a_mishap_at_the_last_file_leaves_the_earlier_results_whole(
    command, saved, tmp_path, monkeypatch, mishap
):
    def fail(*_, **__):
        raise mishap

    for name in OUTPUTS:
        (tmp_path / name).write_text("earlier")
    monkeypatch.setattr(pl.DataFrame, "write_csv", fail)
    assert command("run", saved / "log.csv", *flags(SHOP), *TERMS, "--out", tmp_path).status != 0
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(OUTPUTS, "earlier")


def test_a_kill_in_the_middle_of_a_write_leaves_the_earlier_file(tmp_path):
    (tmp_path / "out.csv").write_text("earlier")
    code = (
        "import os, sys\nfrom truelift.files import replacing\nwith replacing(sys.argv[1]) as f: "
        "f.write(b'x'); f.flush(); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "out.csv"]).returncode == 9
    assert (tmp_path / "out.csv").read_text() == "earlier"


def test_every_help_has_an_example_and_loads_no_heavy_library(command):
    assert "truelift demo" in command("--help").out
    for registered in app.registered_commands:
        name = registered.callback.__name__
        assert f"Example:\n    truelift {name}" in command(name, "--help").out
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "truelift", "run", "--help"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0
    assert not any(name in done.stderr for name in ("numpy", "polars"))


def test_a_later_log_may_name_its_treatment_otherwise(command, shop, saved, tmp_path):
    shop.log.with_columns(send=pl.col("group") == "coupon").drop("group").write_csv(tmp_path / "next.csv")
    renamed = command(
        "evaluate", saved / "model.truelift", tmp_path / "next.csv", "--treatment", "send", *TERMS, "--json"
    )
    assert (
        renamed.json
        == command("evaluate", saved / "model.truelift", saved / "log.csv", *TERMS, "--json").json
    )
