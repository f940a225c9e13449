"""Tables larger than memory, made small: tiny batches, and everything sent to disk."""

from dataclasses import asdict

import numpy as np
import polars as pl
import pytest
from conftest import COUPON, SHOP, SIMULATED, covers, leaves

import truelift as tl
from truelift.campaigns import sampling
from truelift.datasets.simulator import Scenario, simulate
from truelift.encoding.encoded import EncodedLog
from truelift.evaluation import scored
from truelift.policy import allocation, selection
from truelift.tables import shards

BUDGETS = [tl.Budget(share=0.3), tl.Budget(spend=400, count=350), tl.Budget(spend=400, per_user=1)]


@pytest.fixture
def cramp(monkeypatch):
    def apply():
        for name, value in {"BATCH_ROWS": 313, "MEMORY_BYTES": 0, "GROUP_BYTES": 50_000}.items():
            monkeypatch.setattr(shards, name, value)
        monkeypatch.setattr(selection, "FEW", 20)
        monkeypatch.setattr(allocation, "_SAMPLE_ROWS", 200)
        monkeypatch.setattr(scored, "_BATCH_ROWS", 500)

    return apply


@pytest.mark.parametrize("budget", BUDGETS)
def test_a_plan_does_not_depend_on_the_batch_size(model, shop, cramp, budget, tmp_path):
    audience = pl.concat([shop.audience[:700]] * 3).with_columns(customer=pl.int_range(2100) % 900)
    whole = tl.plan(model, audience, COUPON, budget, holdout=0.05).table
    cramp()
    tl.plan(model, audience, COUPON, budget, holdout=0.05).save(tmp_path / "plan.parquet")
    assert pl.read_parquet(tmp_path / "plan.parquet").equals(whole)


@pytest.mark.parametrize("roles", [SHOP, SHOP | {"id": None, "features": ["channel", "member"]}])
def test_estimates_do_not_depend_on_the_batch_size(shop, cramp, roles):
    log = shop.log[:4000].with_columns(customer=pl.int_range(4000) % 1500)

    def figures():
        campaign = tl.Campaign(log, **roles)
        model = tl.fit(campaign, tl.Auto("fast"))
        return leaves(
            [
                tl.evaluate(model, campaign, COUPON, BUDGETS[0]).to_dict(),
                tl.strata(campaign, by="region", model=model).to_dict(),
            ]
        )

    whole = figures()
    cramp()
    assert figures() == pytest.approx(whole, abs=1e-9)


def test_globs_and_partitioned_folders_are_one_table(model, shop, command, saved, tmp_path):
    audience = shop.audience.sort("channel", maintain_order=True)
    audience.write_parquet(tmp_path / "lake", partition_by="channel")
    (tmp_path / "lake/_SUCCESS").touch()
    for place, part in enumerate(audience.iter_slices(700)):
        part[part.columns[:: (-1) ** place]].write_csv(tmp_path / f"part{place}.csv", separator=",;|"[place])
    expected = tl.plan(model, audience, COUPON, BUDGETS[0]).table
    for source in ("lake", "lake/*/*.parquet", "part*.csv"):
        words = "--margin", 20, "--cost", 8, "--budget", "30%", "--out", tmp_path / "plan.parquet"
        assert command("plan", saved / "model.truelift", tmp_path / source, *words).status == 0
        assert pl.read_parquet(tmp_path / "plan.parquet").equals(expected)


def test_a_fault_late_in_a_stream_leaves_no_output(model, shop, cramp, tmp_path):
    plan = tl.plan(model, shop.audience, COUPON)
    cramp()
    audience = shop.audience.with_columns(shop.audience["age"].cast(pl.String).scatter(1990, "old"))
    with pytest.raises(tl.InputError, match="'old'"):
        plan.freeze().apply(audience, out=tmp_path / "out.csv")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_sampled_fit_keeps_the_rare_cells_and_stays_unbiased(monkeypatch, caplog):
    monkeypatch.setattr(sampling, "FIT_ROWS", 15_000)
    world = simulate(Scenario(100_000, shape="linear", buy_rate=0.01, take_rate=0.04, treated=0.85, effect=2))
    campaign = tl.Campaign(world.log, **SIMULATED)
    model = tl.fit(campaign)
    kept = EncodedLog.of(campaign, model.layout).rows
    assert "sampled and weighted" in caplog.text
    assert (kept.bought.sum(), kept.engaged.sum()) == (world.log["bought"].sum(), world.log["engaged"].sum())
    assert (len(kept), kept.weight.sum()) == pytest.approx((15_000, 100_000), rel=0.03)
    assert tl.score(model, world.audience)["ctr"].mean() == pytest.approx(
        world.audience_truth.engagement.mean(), rel=0.05
    )
    found = tl.strata(campaign, model=model)
    assert found.only.rows == 100_000
    assert covers(found.rates["uplift"], world.log_truth.uplift.mean())


def test_cut_offs_from_a_sample_give_nearly_the_same_evaluation(model, campaign, monkeypatch):
    whole = tl.evaluate(model, campaign, COUPON, tl.Budget(count=3000))
    monkeypatch.setattr(scored, "SAMPLE_ROWS", 4000)
    sampled = tl.evaluate(model, campaign, COUPON, tl.Budget(count=3000))
    assert (sampled.rows, sampled.share_sent) == (12_000, pytest.approx(0.25, abs=0.02))
    assert asdict(sampled.profit) == pytest.approx(asdict(whole.profit), abs=0.04)


@pytest.mark.parametrize(
    "limits", [("--budget", "5%"), ("--budget", 90, "--per-user", 2), ("--spend", 8, "--per-user", 3)]
)
def test_pairs_give_the_plan_of_the_cross_product(limits, cramp, command, tmp_path):
    log = simulate(Scenario(6000, shape="ids", buy_rate=0.2, effect=2)).log.with_columns(
        age=pl.col("user") % 7, price=pl.col("item") / 2
    )
    tl.fit(tl.Campaign(log, **SIMULATED, user="user", item="item"), tl.Auto("fast")).save(tmp_path / "m")
    users = pl.DataFrame({"user": range(120), "age": np.arange(120) % 7})
    items = pl.DataFrame({"item": range(22), "price": np.arange(22) / 2, "margin": 1 + np.arange(22) % 3})
    users.write_parquet(tmp_path / "users.parquet")
    items.write_csv(tmp_path / "items.csv", separator=";", decimal_comma=True)
    users.join(items, how="cross", maintain_order="left_right").write_parquet(tmp_path / "pairs.parquet")
    words = "--margin", "margin", "--cost", 0.3, *limits
    command("plan", tmp_path / "m", tmp_path / "pairs.parquet", *words, "--out", tmp_path / "all.csv")
    cramp()
    done = command(
        "plan",
        tmp_path / "m",
        "--users",
        tmp_path / "users.parquet",
        "--items",
        tmp_path / "items.csv",
        *words,
        "--out",
        tmp_path / "some.csv",
    )
    assert "of 2,640 rows" in done.out, done.err
    assert pl.read_csv(tmp_path / "some.csv").equals(pl.read_csv(tmp_path / "all.csv").filter("send"))
