import numpy as np
import polars as pl
import pytest
from conftest import SIMULATED, counted_log, covers, table_a, true_money

import truelift as tl
from truelift.datasets.simulator import Scenario, simulate
from truelift.evaluation.moments import Moments
from truelift.five_strata import STRATA, Chances, identify, row_scores

TABLE_A = Chances(*np.array([0.25, 0.1, 0.05, 0.25])[:, None, None]).means()


def test_table_a_gives_its_strata_and_rates():
    scores = {name: value.item() for name, value in row_scores(TABLE_A).items()}
    assert [scores[name] for name in STRATA] == pytest.approx([0.6, 0.1, 0.05, 0.1, 0.15])
    assert scores["free_rider_share"] == pytest.approx(0.6)
    assert scores["late"] == pytest.approx(1 / 3)
    assert scores["other_effect"] == pytest.approx(0)


@pytest.mark.parametrize(
    ("incentive", "profit"),
    [
        (tl.Coupon(margin=30, cost=10), 0.5),
        (tl.Cash(margin=30, cost=10), 0),
        (tl.Coupon(margin=12, cost=10), -1.3),
        (tl.Coupon(margin=30, cost=10, send_cost=0.2), 0.3),
    ],
)
def test_table_a_gives_its_profit(incentive, profit):
    assert true_money(incentive, TABLE_A).profit.item() == pytest.approx(profit)


def test_profit_is_the_papers_reward():
    strata = dict(zip(STRATA, np.random.default_rng(0).dirichlet([1] * 5, 50).T, strict=True))
    _, ignorer, taker, buyer, always = strata.values()
    cells = Chances(*np.array([ignorer + always, ignorer, taker, buyer + always])[..., None]).means()
    coupon, cash = (true_money(kind(margin=1.4, cost=0.4), cells) for kind in (tl.Coupon, tl.Cash))
    assert coupon.profit[:, 0] == pytest.approx(buyer - 0.4 * always)
    assert cash.profit[:, 0] == pytest.approx(buyer - 0.4 * (always + taker))


def test_rows_get_a_distribution_however_the_cells_clash():
    rng = np.random.default_rng(0)
    cells = Chances(rng.random((500, 1)), *rng.dirichlet([1] * 4, 500).T[1:, :, None]).means()
    strata = np.hstack(list(identify(cells).values()))
    assert strata.min() >= 0
    assert strata.sum(axis=1) == pytest.approx(1)


@pytest.mark.parametrize("sizes", [(1000, 1000), (1000, 9000), (9000, 1000)])
def test_table_a_is_estimated_at_any_treated_share(sizes):
    found = tl.strata(tl.Campaign(table_a(*sizes), **SIMULATED))
    shares = [share.estimate for share in found.strata.values()]
    assert shares == pytest.approx([0.6, 0.1, 0.05, 0.1, 0.15], abs=0.002)
    assert found.rates["free_rider_share"].estimate == pytest.approx(0.6, abs=0.005)
    assert found.rates["late"].estimate == pytest.approx(1 / 3, abs=0.005)


def test_table_a_is_sent_only_at_a_profit():
    log = table_a(10_000, 10_000)
    campaign = tl.Campaign(log, **SIMULATED)
    model = tl.fit(campaign)
    assert tl.plan(model, log, tl.Coupon(margin=12, cost=10)).sent == 0
    assert tl.plan(model, log, tl.Coupon(margin=30, cost=10)).sent == len(log)
    earned = tl.evaluate(model, campaign, tl.Coupon(margin=30, cost=10))
    assert earned.profit.estimate == pytest.approx(0.5, abs=0.01)


@pytest.mark.slow
def test_criteos_counts_give_its_tcvr_and_free_rider_share():
    counts = {(0, 0): (2_096_937, 4_063), (1, 0): (11_454_443, 13_680), (1, 1): (428_212, 23_031)}
    treated = counts[1, 0][0] + counts[1, 1][0]
    chances = [4_063 / 2_096_937, 13_680 / treated, (428_212 - 23_031) / treated, 23_031 / treated]
    scores = row_scores(Chances(*np.array(chances)[:, None, None]).means())
    assert scores["tcvr"].item() == pytest.approx(0.001152, abs=1e-6)
    assert scores["free_rider_share"].item() == pytest.approx(0.406, abs=1e-3)
    tenth = {(*cell, y): round((k if y else n - k) / 20) for cell, (n, k) in counts.items() for y in (0, 1)}
    rates = tl.strata(tl.Campaign(counted_log(tenth), **SIMULATED)).rates
    assert rates["tcvr"].estimate == pytest.approx(0.001152, abs=1e-5)
    assert rates["free_rider_share"].estimate == pytest.approx(0.406, abs=5e-3)


@pytest.mark.parametrize("propensity", [None, "chance"])
def test_confounding_by_a_segment_is_not_taken_for_uplift(propensity):
    rng = np.random.default_rng(0)
    keen = rng.random(20_000) < 0.5
    chance = np.where(keen, 0.8, 0.4)
    log = pl.DataFrame(
        {
            "segment": np.where(keen, "keen", "cool"),
            "sent": rng.random(len(keen)) < chance,
            "bought": rng.random(len(keen)) < np.where(keen, 0.3, 0.05),
        }
        | ({"chance": chance} if propensity else {})
    )
    campaign = tl.Campaign(log, treatment="sent", outcome="bought", propensity=propensity)
    uplift = tl.strata(campaign).rates["uplift"]
    assert covers(uplift, 0)
    assert uplift.high - uplift.low < 0.03


def test_a_tiny_log_gives_wide_intervals_and_says_so(caplog):
    log = simulate(Scenario(200, buy_rate=0.02, effect=0.2), seed=3).log
    campaign = tl.Campaign(log, **SIMULATED)
    model = tl.fit(campaign)
    strata = tl.score(model, log).select(STRATA).to_numpy()
    assert strata.min() >= 0
    assert strata.sum(axis=1) == pytest.approx(1)
    assert all(s.high - s.low > 0.03 for s in tl.strata(campaign, model=model).strata.values())
    assert "too small to target" in caplog.text


def test_the_free_rider_share_is_withheld_where_a_reminder_sells():
    log = simulate(Scenario(20_000, reminder=0.08, take_rate=0.1)).log
    found = tl.strata(tl.Campaign(log, **SIMULATED)).to_dict()
    assert found["rates"]["free_rider_share"] is None
    assert "Reminder" in found["withheld"]
    assert found["rates"]["uplift"]["low"] > 0


def test_segments_add_up_to_the_whole(campaign, model):
    found = tl.strata(campaign, by="region", model=model)
    assert list(found.segments) == ["East", "North", "South", "West"]
    parts = [segment.only for segment in found.segments.values()]
    total = sum(part.rows * part.rates["uplift"].estimate for part in parts)
    assert total / len(campaign) == pytest.approx(found.rates["uplift"].estimate)


def test_clustered_errors_match_a_slow_reference():
    rng = np.random.default_rng(0)
    cluster = np.sort(rng.integers(0, 300, 2000))
    above, below = rng.normal(1, 1, 300)[cluster] + rng.normal(size=2000), rng.uniform(1, 2, 2000)
    halves = cluster < 100, cluster >= 100
    first, second = (Moments.of({"a": above[h], "b": below[h]}, cluster[h]) for h in halves)
    ratio, people = above.sum() / below.sum(), np.unique(cluster)
    residuals = [(above - ratio * below)[cluster == c].sum() for c in people]
    error = np.std(residuals, ddof=1) * len(people) ** 0.5 / below.sum()
    assert (first + second).mean("a", "b").estimate == pytest.approx(ratio)
    assert (first + second).error("a", "b") == pytest.approx(error)
