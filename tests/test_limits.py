import importlib
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from conftest import COUPON, SHOP, SIMULATED, flags

import truelift as tl
from truelift.datasets.simulator import Scenario, simulate
from truelift.policy import dual, selection

TIERS = tl.Coupon(margin=20, cost={"offer1": 2, "offer2": 3})


@pytest.fixture
def drawn(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("limits").Problem.drawn


@pytest.mark.parametrize(
    ("seed", "shape"),
    list(
        enumerate(
            [{"groups": 41}, {"kinds": 12}, {"offers": 1}, {"per_user": 2}, {"per_user": 1}, {"per_user": 1}]
        )
    ),
)
def test_many_limits_hold_within_a_thousandth_of_the_linear_programme(drawn, seed, shape):
    problem = drawn(seed, 3000 if "per_user" in shape else 8000, **{"groups": 4} | shape)
    if (best := problem.optimum()) is None:
        with pytest.raises(tl.InputError, match="cannot all hold"):
            problem.allocate()
    else:
        assert problem.earned(problem.allocate()) >= 0.999 * best


@pytest.mark.slow
def test_sampling_and_setting_rows_aside_lose_nothing(drawn, monkeypatch):
    problem = drawn(7, 12_000, groups=6)
    whole = problem.earned(problem.allocate())
    for module, name, small in (
        (dual, "_SAMPLED_ABOVE", 2000),
        (dual, "_KEPT_ROWS", 500),
        (selection, "FEW", 1500),
    ):
        monkeypatch.setattr(module, name, small)
    assert problem.earned(problem.allocate()) == pytest.approx(whole, rel=1e-3)


def test_a_reach_equal_to_the_head_count_is_met_exactly_even_at_a_loss():
    profit = np.linspace(-3, 1, 400)
    assert tl.allocate(profit, tl.Budget(count=250, min_sends=250)).tolist() == [0] * 150 + [1] * 250


def test_limits_in_conflict_are_named_and_no_others():
    profit, spend = np.ones((100, 2)), np.ones((100, 2))
    with pytest.raises(tl.InputError, match=r"sends of '1'.*sends of '2'.*about 20 sends short") as refusal:
        tl.allocate(profit, tl.Budget(min_sends=50, cap={1: 10, 2: 20}, spend=90), spend=spend)
    assert "(spend)" not in str(refusal.value)


@pytest.fixture(scope="module")
def tiers():
    world, rng = simulate(Scenario(rows=6000, offers=2, treated=0.66, buy_rate=0.2)), np.random.default_rng(0)

    def marked(rows):
        draws = {
            "suppressed": [None, None, None, "Yes"],
            "adult": ["true", "false"],
            "area": ["North ", "south"],
        }
        return rows.with_columns(
            pl.Series(name, its).gather(rng.integers(0, len(its), len(rows))) for name, its in draws.items()
        ).with_row_index("who")

    campaign = tl.Campaign(marked(world.log), **SIMULATED, id="who", ignore=["suppressed", "adult", "area"])
    return tl.fit(campaign, tl.Auto("fast")), campaign, marked(world.audience[:4000])


LIMITS = tl.Budget(
    exclude="suppressed",
    eligible={"offer2": "adult"},
    cap={"offer1": 300},
    spend_by="area",
    spend={"north": 60, "South": 150},
)


def test_a_plan_its_exploration_and_its_frozen_policy_keep_every_limit(tiers, tmp_path):
    model, _, audience = tiers
    plan = tl.plan(model, audience, TIERS, LIMITS, holdout=0.1, explore=0.05)
    table = plan.table.hstack(audience["suppressed", "adult", "area"])
    barred = table.filter(suppressed="Yes").select("send", "propensity_offer1", "propensity_offer2")
    assert barred.sum().row(0) == (0, 0, 0)
    assert (
        table.filter(adult="false")["propensity_offer2"].max()
        == 0
        == len(table.filter(adult="false", offer="offer2"))
    )
    assert table.filter(adult="false")["propensity_offer1"].max() == pytest.approx(0.9)
    spent = dict(table.filter("send").group_by("area").agg(pl.sum("spend")).rows())
    assert 59 < spent["North "] <= 60 and 148 < spent["south"] <= 150 and plan.sends["offer1"] <= 300
    costs = {cost.name: cost for cost in plan.limit_costs}
    lifted = tl.Budget(**vars(LIMITS) | {"group_spend": {"north": 1e6, "South": 150}})
    gain = [
        p.send_list["profit"].sum()
        for p in (tl.plan(model, audience, TIERS, lifted, holdout=0.1, explore=0.05), plan)
    ]
    assert costs["spend in 'north'"].forgone == pytest.approx(gain[0] - gain[1], rel=0.1)

    plan.freeze().save(tmp_path / "a.policy")
    policy = tl.load_policy(tmp_path / "a.policy")
    assert policy.apply(audience)["offer"].equals(table["offer"])
    assert [policy.decide(row).offer for row in audience[:200].to_dicts()] == table["offer"][:200].to_list()
    assert not policy.apply(audience.with_columns(suppressed=True))["send"].any()


def test_evaluate_judges_the_plan_that_keeps_the_limits(tiers):
    model, campaign, _ = tiers
    evaluation = tl.evaluate(
        model, campaign, TIERS, tl.Budget(exclude="suppressed", cap={"offer1": 300, "offer2": 600})
    )
    assert evaluation.share_sent * len(campaign) == pytest.approx(900, abs=15)
    forced = tl.evaluate(model, campaign, tl.Coupon(margin=1, cost=9), tl.Budget(min_sends=1200))
    assert (round(forced.share_sent, 2), forced.verdict) == (0.2, "do_not_send")
    with pytest.raises(tl.InputError, match="cannot all hold"):
        tl.evaluate(model, campaign, TIERS, tl.Budget(exclude="suppressed", min_sends=5500))


def test_a_promise_counts_only_those_who_are_not_excluded(shop):
    """The audience alone has the list, and it holds the best customers."""
    best = tl.Campaign(shop.log, **SHOP), COUPON, tl.Budget(exclude="suppressed")
    audience = shop.audience.with_columns(suppressed=pl.col("days_since_order") > 60)
    limited = tl.run(*best, audience=audience, method=tl.Auto("fast")).report.summary
    free = tl.run(*best[:2], audience=audience, method=tl.Auto("fast")).report.summary
    assert limited.evaluation.profit.estimate < 0.6 * free.evaluation.profit.estimate
    assert limited.rules is None


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--cap", "voucher=5"], "the offers are 'coupon'"),
        (["--spend-by", "channel", "--spend", "app=5"], "which --spend gives no budget"),
        (["--spend", "app=5"], "both --spend-by"),
        (["--exclude", "channel"], "a column of yes and no"),
        (["--exclude", "opted_out"], "no column 'opted_out'"),
        (["--budget", 10, "--min-sends", 20], "--min-sends, and --budget"),
        (["--cap", "coupon=5", "--explore", "10%"], "--explore alone"),
    ],
)
def test_limits_that_make_no_sense_are_refused(saved, command, tmp_path, words, message):
    done = command(
        "plan",
        saved / "model.truelift",
        saved / "audience.csv",
        "--margin",
        20,
        "--cost",
        8,
        *words,
        "--out",
        tmp_path / "a.csv",
    )
    assert done.status == 2
    assert message in done.err


def test_what_cannot_keep_a_limit_refuses_it(saved, command):
    log, terms = saved / "log.csv", ("--margin", 20, "--exclude", "member")
    for words in ("rules", saved / "model.truelift", log), ("compare", log, *flags(SHOP), "--score", "age"):
        assert "cannot keep --exclude" in command(*words, *terms).err
