"""The service without its server, and the pacer."""

import json
import shutil
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from conftest import COUPON, SHOP, SIMULATED, covers, true_money

import truelift as tl
from truelift.datasets.simulator import Scenario, observe, simulate
from truelift.serving.ledger import Ledger
from truelift.serving.service import Request, Service
from truelift.serving.settings import Settings


def ask(service, rows, first=0):
    requests = [
        Request(f"r{n}", [service.read(row)]) for n, row in enumerate(json.loads(rows.write_json()), first)
    ]
    return pl.DataFrame(
        [json.loads(slots[0]) for slots in service.decide(requests, service.weigh(requests))[0]],
        infer_schema_length=None,
    )


@pytest.fixture
def served(tmp_path):
    return lambda policy, **settings: Service(policy, Ledger(str(tmp_path / "ledger")), Settings(**settings))


@pytest.fixture(scope="module")
def tiers():
    world = simulate(Scenario(rows=6000, offers=2, treated=0.66, buy_rate=0.2))
    campaign = tl.Campaign(world.log.with_row_index("who"), **SIMULATED, id="who")
    audience = world.audience[:3000].with_row_index("who")
    return tl.fit(campaign, tl.Auto("fast")), audience.with_columns(
        area=pl.col("who") % 2, barred=pl.col("who") % 7 == 0
    )


TIERS = tl.Coupon(margin=20, cost={"offer1": 2, "offer2": 3})


def test_it_agrees_with_a_constrained_policy_and_keeps_its_limits_on_twice_the_traffic(served, tiers):
    model, audience = tiers
    budget = tl.Budget(exclude="barred", cap={"offer1": 200}, spend_by="area", spend={0: 60, 1: 100})
    plan = tl.plan(model, audience, TIERS, budget, holdout=0.1, explore=0.05)
    service = served(plan.freeze())
    assert ask(service, audience[:2000])["offer"].equals(plan["offer"][:2000])
    ask(service, pl.concat([audience] * 2).with_columns(who=pl.int_range(10**6, 10**6 + 6000)), first=2000)
    limits = service.budget()["limits"]
    assert all(one["used"] <= one["limit"] for one in limits.values())
    assert limits["spend in '1'"]["used"] > 99.5


def test_stock_that_runs_out_gives_way_to_the_next_offer_even_after_a_restart(served, tiers):
    policy, audience = tl.plan(*tiers, TIERS).freeze(), tiers[1]
    first = ask(served(policy, limits={"cap": {"offer1": 30}}), audience[:1500])
    second = ask(served(policy, limits={"cap": {"offer1": 30}}), audience[1500:], first=1500)
    assert (first["offer"] == "offer1").sum() == 30 and set(second["offer"]) <= {"offer2", None}
    assert second["send"].sum() > (policy.apply(audience[1500:])["offer"] == "offer2").sum()
    with pytest.raises(tl.InputError, match="has not counted sends to each person"):
        served(policy, limits={"per_user": 1})


def test_propensities_are_true_under_a_cap_for_each_person(served, tiers):
    policy, audience = tl.plan(*tiers, TIERS).freeze(), tiers[1]
    visits = audience.with_columns(pl.col("who") // 4)
    found = ask(served(policy, limits={"per_user": 1}, holdout=0.3, explore=0.2), visits).with_columns(
        visits["who"]
    )
    assert found.group_by("who").agg(pl.sum("send"))["send"].max() == 1
    for (chance,), rows in found.group_by(pl.col("propensity").round(6)):
        assert rows["send"].mean() == pytest.approx(
            chance, abs=4 * np.sqrt(chance * (1 - chance) / len(rows)) + 1e-9
        )


def test_real_spend_takes_the_place_of_expected_and_old_rows_are_forgotten(served, model, shop, tmp_path):
    service = served(
        tl.plan(model, shop.audience, tl.Coupon(margin=20, cost=8, send_cost=0.1)).freeze(),
        lapse=0.01,
        keep=0.01,
    )
    answers = ask(service, shop.audience[:50])
    sent, before = answers["send"].arg_true()[0], service.budget()
    for _ in range(2):
        service.report(f"r{sent}", 0, 8.0, None)
    assert service.budget()["spend"] == pytest.approx(before["spend"] - answers["spend"][sent] + 8.1)
    time.sleep(0.02)
    service.sweep()
    assert service.budget()["spend"] == pytest.approx(8 + 0.1 * before["sends"])
    assert ask(service, shop.audience[50:100]).equals(answers)
    service.ledger.close()
    assert shop.audience["customer"][0].encode() not in (tmp_path / "ledger").read_bytes()


@pytest.mark.slow
def test_its_log_is_read_out_and_fitted(served, model, tmp_path):
    world = tl.shop(100, audience=8000, seed=3)
    service = served(tl.plan(model, world.audience, COUPON).freeze(), holdout=0.2, explore=0.1)
    sent = ask(service, world.audience)["send"].to_numpy()
    engaged, bought = observe(np.random.default_rng(0), world.audience_truth, 1 * sent)
    service.ledger.execute("PRAGMA synchronous = OFF")
    for number in np.flatnonzero(engaged | bought):
        service.report(
            f"r{number}", 0, None, {"bought": int(bought[number]), "redeemed": int(engaged[number])}
        )
    log, plan = tmp_path / "log.csv", tmp_path / "plan.parquet"
    tl.export(tmp_path / "ledger", log, plan)
    found = tl.readout(model, plan, log, COUPON, blank_as_zero=True)
    assert found.sends == sent.sum() and covers(
        found.profit, true_money(COUPON, world.audience_truth.means()).profit[:, 0] @ sent
    )
    campaign = tl.Campaign(log, **SHOP, propensity="propensity", blank_as_zero=True)
    assert tl.fit(campaign, tl.Auto("fast")).features == model.features


@pytest.mark.slow
def test_items_are_ranked_and_one_whose_budget_has_gone_gives_way(served):
    world = simulate(Scenario(6000, shape="ids", effect=2, buy_rate=0.2))
    model = tl.fit(tl.Campaign(world.log, **SIMULATED, user="user", item="item"), tl.Auto("fast"))
    rows = world.log.unique("item", keep="first", maintain_order=True)[:20].with_columns(
        user=pl.lit(world.log["user"][0])
    )
    policy = tl.plan(model, world.log, tl.Coupon(margin=20, cost=1)).freeze()
    order = policy.apply(rows, accept_shift=True).sort("profit", descending=True)["item"].to_list()
    service = served(policy, limits={"spend_by": "item", "group_spend": {str(order[0]): 1e-6}, "spend": 100})
    request = Request("a", [service.read(row) for row in rows.to_dicts()], slots=2)
    answers = service.decide([request], service.weigh([request]))[0][0]
    assert [json.loads(answer)["item"] for answer in answers] == order[1:3]


def test_a_ledger_in_format_1_goes_on(tmp_path):
    folder = Path(__file__).with_name("format2")
    policy, rows = tl.load_policy(folder / "coupon.policy"), pl.read_csv(folder / "rows.csv")
    service = Service(
        policy, Ledger(str(shutil.copy(folder / "format1.ledger", tmp_path))), Settings({"count": 12})
    )
    assert service.budget()["decisions"] == 30
    assert ask(service, rows[60:])["send"][:30].sum() == 7
    assert service.budget()["sends"] == 12


@pytest.mark.parametrize("later_traffic", [1, 2, 0.5])
def test_pacing_lasts_and_comes_close_to_hindsight(later_traffic):
    rng, size = np.random.default_rng(0), 20_000
    spend, times = (
        rng.gamma(2, 0.5, size),
        np.sort(rng.random(size) + (rng.random(size) < later_traffic / (1 + later_traffic))),
    )
    profit, pacer = rng.normal(0.3, 1, size), tl.Pacer({"spend": 2000}, until=2, start=0)
    sent = np.zeros(size, bool)
    for place in range(size):
        sent[place] = pacer.decide([(profit[place], {"spend": spend[place]})], times[place]) == 0
        pacer = pacer if place % 5000 else tl.Pacer.from_dict(json.loads(json.dumps(pacer.to_dict())))
    best = tl.allocate(profit, tl.Budget(spend=2000), spend=spend) > 0
    assert 0.99 * 2000 < spend @ sent <= 2000 and times[sent].max() > 1.98
    assert profit @ sent > (0.99 if later_traffic == 1 else 0.95) * (profit @ best)
    assert pacer.decide([(9.0, {})], 2.1) is None


def test_a_least_return_holds_and_a_restart_drops_no_limit(served, tiers):
    policy, audience = tl.plan(*tiers, TIERS).freeze(), tiers[1]
    served(policy, limits={"min_roi": 3, "exclude": ["barred"], "count": 50})
    sent = ask(served(policy, limits={"count": 80}), audience).hstack(audience[["barred"]]).filter("send")
    assert len(sent) == 80 and not sent["barred"].any() and (sent["profit"] >= 3 * sent["spend"]).all()


def test_exploring_does_not_use_up_a_paced_budget_early(served, tiers, monkeypatch):
    service, audience = (
        served(tl.plan(*tiers, TIERS).freeze(), limits={"spend": 60}, explore=0.3, until=100.0),
        tiers[1],
    )
    for second in range(50):
        monkeypatch.setattr(time, "time", lambda second=second: float(second))
        ask(service, audience[60 * second : 60 * second + 60], first=60 * second)
    assert 20 < service.budget()["spend"] < 42


def test_a_payout_reported_on_a_later_visit_counts_for_the_send(served, model, shop, tmp_path):
    service = served(tl.plan(model, shop.audience, COUPON).freeze(), limits={"per_user": 1}, holdout=0.3)
    sent = ask(service, pl.concat([shop.audience[:600]] * 2))["send"].arg_true()
    for number in sent[:40]:
        service.report(f"r{number + 600}", 0, 8.0, None)
    tl.export(tmp_path / "ledger", log := tmp_path / "log.csv", plan := tmp_path / "plan.csv")
    found = tl.readout(model, plan, log, COUPON, blank_as_zero=True)
    assert (found.spend, found.profit.estimate) == pytest.approx((40 * 8, 40 * 12))
