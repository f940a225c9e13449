"""The report as a reader gets it, in headless Chromium."""

import itertools
import shutil
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from conftest import COUPON, SHOP, SIMULATED, true_money
from matplotlib.colors import to_rgb

import truelift as tl
from truelift.datasets.simulator import Scenario, simulate
from truelift.evaluation.moments import Estimate

HOSTILE = "</script><script>window.hacked=1</script>$x^$=1+1\x1b[31m" + "long" * 12

CLIPPED = """() => [...document.querySelectorAll("main *")].filter((element) => {
    const box = element.getBoundingClientRect(), frame = element.closest("svg")?.getBoundingClientRect();
    if (!box.width || element.closest("table")) return false;
    if (!frame) return box.right > innerWidth + 1 || box.left < -1;
    return element.tagName === "text" && (box.left < frame.left - 1 || box.right > frame.right + 1
        || box.top < frame.top - 1 || box.bottom > frame.bottom + 1);
}).map((element) => element.outerHTML.slice(0, 200))"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture(scope="module")
def reports(model, campaign):
    """An ordinary report, and one with every section and hostile text in each."""
    log = simulate(Scenario(12_000, shape="segments", offers=2, confounding=0.7, effect=2)).log
    log = log.with_columns(pl.col("arm", "x1").replace({"offer1": HOSTILE, "web": HOSTILE})).rename(
        {"x2": HOSTILE}
    )
    hostile = tl.run(
        tl.Campaign(log, **SIMULATED), tl.Cash(margin=2e6, cost=1e5), tl.Budget(spend=5e7), explore=0.02
    )
    return {"shop": tl.report(model, campaign, COUPON, tl.Budget(share=0.3)), "hostile": hostile.report}


@pytest.mark.xdist_group("report")
@pytest.mark.parametrize("width", [360, 1280])
@pytest.mark.parametrize("name", ["shop", "hostile"])
def test_the_page_is_quiet_whole_and_its_slider_works(browser, reports, name, width, tmp_path):
    reports[name].save(tmp_path / "report.html")
    page, noise = browser.new_page(viewport={"width": width, "height": 800}), []
    for event in ("console", "pageerror", "request"):
        page.on(event, lambda happened: noise.append(getattr(happened, "url", happened)))
    page.goto((tmp_path / "report.html").as_uri())

    assert noise == [page.url]
    assert page.evaluate("window.hacked") is None
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate(CLIPPED) == []

    summary = reports[name].summary
    assert page.inner_text("h1") == summary.headline
    assert page.inner_text("#profit b") in summary.headline
    page.focus("#budget")
    page.keyboard.press("End")
    last = max(summary.evaluation.curves["plan"], key=lambda point: point.share_sent)
    assert page.inner_text("#profit b") == (last.profit * summary.scale).cells()[0]
    assert page.pdf().startswith(b"%PDF")


@pytest.mark.xdist_group("report")
def test_users_text_stays_text_in_a_notebook_and_a_terminal(reports):
    summary = reports["hostile"].summary
    for result in (reports["hostile"], summary.model, summary.plan, summary.strata, summary.rules):
        assert "<script>window" not in result._repr_html_()
        assert "\x1b" not in str(result)
    assert "&lt;script&gt;" in summary.strata._repr_html_()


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
