"""What the report says. `test_pages.py` reads it in a browser."""

import itertools
from dataclasses import replace

import numpy as np
import pages
import polars as pl
import pytest
from conftest import COUPON, SHOP, SIMULATED, true_money
from matplotlib.colors import to_rgb

import truelift as tl
from truelift.datasets.simulator import Scenario, simulate
from truelift.display import in_currency
from truelift.evaluation.moments import Estimate
from truelift.reporting import budgets


@pytest.mark.parametrize(
    ("currency", "value", "text"),
    [
        ("$", 12345.6, "$12,346"),
        ("£", -30.5, "-£30.50"),
        ("EUR", 0.42, "0.42\u00a0EUR"),
        ("", 0.0042, "0.00420"),
    ],
)
def test_money_is_written_as_people_write_it(currency, value, text):
    assert in_currency(currency)(value) == text


def test_a_stop_of_the_slider_is_the_list_that_its_flags_make(shop, command, tmp_path):
    shop.log.write_parquet(tmp_path / "log.parquet")
    lapsed = shop.audience.filter(shop.audience["days_since_order"] > 40)
    lapsed.write_parquet(tmp_path / "audience.parquet")
    result = tl.run(
        tl.Campaign(shop.log, **SHOP), COUPON, tl.Budget(spend=300), audience=lapsed, method=pages.FAST
    )
    stop = budgets.stops(result.report.summary)[1]
    assert stop.recommended

    roles = [word for role, name in SHOP.items() for word in (f"--{role}", name)]
    again = command(
        *("run", tmp_path / "log.parquet", *roles, "--audience", tmp_path / "audience.parquet"),
        *("--margin", COUPON.margin, "--cost", COUPON.cost, "--effort", "fast", "--out", tmp_path / "out"),
        *budgets.flags(stop.budget).split(),
    )
    assert again.out.startswith(f"{stop.title}.\n{stop.earnings}")


def test_the_colours_stay_apart_for_colour_blind_readers():
    # Machado, Oliveira and Fernandes (2009): protanopia, deuteranopia and tritanopia, on linear RGB.
    eyes = [
        np.eye(3),
        [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
        [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
        [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
    ]
    linear = (
        np.array([to_rgb(c) for c in (tl.charts.BLUE, tl.charts.VERMILION, tl.charts.GREY, tl.charts.INK)])
        ** 2.2
    )
    for eye in eyes:
        seen = (linear @ np.transpose(eye)).clip(0, 1) ** (1 / 2.2)
        assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(seen, 2)) > 0.35


def test_the_report_says_plainly_when_nothing_is_proven():
    campaign = tl.Campaign(simulate(Scenario(5000, effect=0), seed=3).log, **SIMULATED)
    model = tl.fit(campaign)
    assert tl.report(model, campaign, tl.Coupon(margin=1, cost=9)).summary.headline.startswith(
        "Send to nobody"
    )
    free = tl.report(model, campaign, tl.Coupon(margin=1), tl.Budget(share=0.5))
    assert free.summary.verdict != "send"
    assert "The data cannot show that targeting pays" in free.html()
    vague = free.summary.evaluation.plan.with_metrics(profit=Estimate(0.01, -0.01, 0.03))
    summary = replace(free.summary, evaluation=replace(free.summary.evaluation, plan=vague))
    assert summary.headline.startswith("The data cannot show that this pays")


def test_totals_follow_the_audience(shop):
    """An audience of lapsed customers is worth more a row than the log."""
    lapsed = (shop.audience["days_since_order"] > 70).to_numpy()
    result = tl.run(
        tl.Campaign(shop.log, **SHOP), COUPON, tl.Budget(count=200), audience=shop.audience.filter(lapsed)
    )
    earned = (
        true_money(COUPON, shop.audience_truth[lapsed].means()).profit[result.plan["send"].to_numpy()].sum()
    )
    total = result.report.summary.total("profit")
    everyone = result.report.summary.evaluation.blanket["coupon"].profit * result.report.summary.scale
    assert everyone.low < true_money(COUPON, shop.audience_truth[lapsed].means()).profit.sum() < everyone.high
    assert everyone.low > 0  # On the log as it is, sending to everyone loses money.
    assert total.low < earned < total.high


def two_segments(rows=8000):
    """The coupon wins only the keen third, who are all alike."""
    rng = np.random.default_rng(1)
    kind = rng.choice(["keen", "mild", "loyal"], rows, p=[0.35, 0.1, 0.55])
    sent, draw = rng.random(rows) < 0.5, rng.random(rows)
    bought = draw < 0.1 + sent * np.select([kind == "keen", kind == "mild"], [0.4, 0.15], 0)
    return pl.DataFrame({"kind": kind, "arm": sent, "engaged": sent & bought, "bought": bought})


def test_rules_are_not_said_to_come_close_where_the_best_segment_is_over_the_budget():
    campaign = tl.Campaign(two_segments(), **SIMULATED)
    model = tl.fit(campaign, pages.FAST)
    roomy, tight = (tl.report(model, campaign, COUPON, tl.Budget(share=share)) for share in (0.4, 0.25))
    assert "These simple rules come close" in roomy.html()
    assert "no simple rules that fit this budget" in tight.html()
    assert "Simpler rules" not in str(tight.detail)


@pytest.mark.parametrize("seed", range(3))
def test_a_list_of_the_logs_own_rows_costs_what_its_sent_rows_did(seed):
    log = two_segments()
    result = tl.run(tl.Campaign(log, **SIMULATED), COUPON, method=pages.FAST, seed=seed, holdout=0.1)
    chosen = log.filter(result.plan["send"])
    paid = COUPON.cost * chosen.filter("arm")["engaged"].mean() * len(chosen)
    assert result.plan.spend == pytest.approx(paid, rel=0.03)
    assert "A random 10.0% get nothing" in result.report.summary.arms
