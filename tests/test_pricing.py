import numpy as np
import pages
import polars as pl
import pytest
from conftest import SIMULATED, counted_log, covers, flags, table_a

import truelift as tl
from truelift.datasets.simulator import Scenario, simulate


@pytest.fixture(scope="module")
def ads():
    """`famous` is Table A. `unknown` gets the same clicks and installs, and nobody comes unprompted."""
    unknown = counted_log({(1, 0, 0): 2800, (1, 1, 0): 200, (1, 1, 1): 1000, (0, 0, 0): 4000})
    return pl.concat(
        [
            table_a(4000, 4000).with_columns(ad=pl.lit("famous"), bid=2.0),
            unknown.with_columns(ad=pl.lit("unknown"), bid=1.0),
        ]
    )


@pytest.mark.parametrize(
    ("basis", "bill", "riders", "true_cost", "equivalent"),
    [
        ("cpc", 2400, 0.5, 6, [600, 2, 2.4]),
        ("cpa", 2000, 0.6, 5, [500, 5 / 3, 2]),
        ("cpm", 8, 0.15, 0.02, [2, 2 / 300, 0.008]),
    ],
)
@pytest.mark.slow
def test_table_a_is_priced_as_by_hand(ads, basis, bill, riders, true_cost, equivalent):
    prices = tl.price(tl.Campaign(ads, **SIMULATED), basis=basis, bid="bid", by="ad")
    famous = prices.ads["famous"]
    assert list(prices.ads) == ["unknown", "famous"]  # The lower bid causes more.
    assert famous.bill == pytest.approx(bill)
    assert famous.free_rider_bill.estimate == pytest.approx(riders, rel=0.01)
    assert famous.cost_per_true_conversion.estimate == pytest.approx(true_cost, rel=0.01)
    assert [price.estimate for price in famous.equivalent.values()] == pytest.approx(equivalent, rel=0.01)
    assert prices.ads["unknown"].free_rider_bill.estimate == pytest.approx(0, abs=0.01)


@pytest.mark.slow
def test_the_retargeted_price_keeps_the_true_cost_of_a_conversion():
    world = simulate(Scenario(60_000, shape="linear", buy_rate=0.2), seed=1)
    ad = tl.price(tl.Campaign(world.log, **SIMULATED), basis="cpc", bid=1, reach=0.2).ads["all"]
    cells = world.log_truth
    old, new = (rate >= np.quantile(rate, 0.8) for rate in (cells.engagement, cells.p11))
    truth = (
        cells.engagement[old].sum() / cells.uplift[old].sum() * cells.uplift[new].sum() / cells.p11[new].sum()
    )
    assert covers(ad.retargeted["cpa"], truth)
    assert not covers(ad.equivalent["cpa"], truth)
    assert ad.retargeted["cpc"].estimate == pytest.approx(1)


def test_an_ad_that_causes_nothing_has_no_cost_per_true_conversion():
    log = counted_log({(1, 0, 0): 800, (1, 1, 1): 200, (0, 0, 0): 800, (0, 0, 1): 200})
    ad = tl.price(tl.Campaign(log, **SIMULATED), basis="cpa", bid=3).ads["all"]
    assert ad.cost_per_true_conversion is None
    assert ad.free_rider_bill.estimate == pytest.approx(1, abs=0.01)


@pytest.mark.slow
def test_the_commands_price_chart_and_rank(ads, command, tmp_path):
    log = ads.with_columns(ad=pl.col("ad").replace("famous", "<b>$fam$ous")).with_row_index("user")
    log.write_csv(tmp_path / "log.csv")
    words = tmp_path / "log.csv", *flags(SIMULATED | {"id": "user", "ignore": "bid"})
    for out in ("p.html", "p.csv"):
        found = command(
            "price", *words, "--by", "ad", "--basis", "cpc", "--bid", "bid", "--out", tmp_path / out, "--json"
        ).json
    assert found["ads"]["unknown"]["rates"]["tcvr"]["estimate"] == pytest.approx(0.25, abs=0.005)
    assert pl.read_csv(tmp_path / "p.csv")["ad"].to_list() == list(found["ads"])
    assert "&lt;b&gt;$fam$ous</th>" in (tmp_path / "p.html").read_text()

    pl.DataFrame(
        {"user": [1, 2, 1, 2], "ad": ["<b>$fam$ous"] * 2 + ["unknown"] * 2, "bid": [2, 4, 1, 1]}
    ).write_csv(tmp_path / "c.csv")
    command("fit", *words, "--out", tmp_path / "m")
    command("rank", tmp_path / "m", tmp_path / "c.csv", "--bid", "bid", "--out", tmp_path / "r.csv")
    assert pl.read_csv(tmp_path / "r.csv")["rank"].to_list() == [2, 1, 1, 2]


def test_small_ads_are_drawn_toward_the_pool_and_their_intervals_cover():
    prices, truth = pages.prices(300, 120_000), pages.ad_log(300, 120_000)[1]
    billed = {name: ad for name, ad in prices.ads.items() if ad.bill and ad.free_rider_spend}
    shares = {name: ad.free_rider_spend * (1 / ad.bill) for name, ad in billed.items()}
    assert len(shares) > 280
    assert 0.9 < np.mean([share.low < truth[name] < share.high for name, share in shares.items()]) < 0.995
    errors = [share.estimate - truth[name] for name, share in shares.items()]
    assert np.std(errors) < np.std(list(truth.values()))
    total = sum(ad.bill * truth[name] for name, ad in prices.ads.items())
    assert prices.free_rider_spend.low < total < prices.free_rider_spend.high


def test_a_small_ad_that_causes_nothing_is_given_no_cost_for_a_conversion():
    """Many of these ads have no buyer among their few controls."""
    rng, rows = np.random.default_rng(0), 10_000
    shown, bought = rng.random(rows) < 0.85, rng.random(rows) < 0.06
    log = pl.DataFrame(
        {
            "ad": rng.integers(0, 50, rows),
            "arm": shown,
            "engaged": shown & (rng.random(rows) < np.where(bought, 0.8, 0.1)),
            "bought": bought,
        }
    )
    ads = tl.price(tl.Campaign(log, **SIMULATED, features=[]), basis="cpa", bid=5, by="ad").ads.values()
    assert sum(ad.cost_per_true_conversion is not None for ad in ads) <= 3
    assert sum(ad.bid_times_tcvr.low > 0 for ad in ads) <= 3
