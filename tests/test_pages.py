"""The pages as a reader gets them, in headless Chromium and, where it is installed, Firefox."""

import functools
import json
import re
import shutil
import subprocess
from html import escape

import numpy as np
import pages
import pytest
from needs import lacks_chromium, skip_for

import truelift as tl
from truelift.datasets.simulator import observe
from truelift.display import amount
from truelift.reporting import budgets
from truelift.reporting.markup import render

# Anything shown that leaves the screen, or a number that leaves its cell or is broken over two lines.
CLIPPED = """() => [...document.querySelectorAll("main *")].filter((element) => {
    const box = element.getBoundingClientRect();
    if (!box.width || !element.checkVisibility() || element.closest("svg, thead")) return false;
    const frame = element.matches(".number, .card b") && element.closest("td, .card").getBoundingClientRect();
    return box.right > document.documentElement.clientWidth + 1 || box.left < -1
        || (frame && (box.right > frame.right + 1 || element.getClientRects().length > 1));
}).map((element) => element.outerHTML.slice(0, 200))"""
OVERPRINTED = """() => [...document.querySelectorAll(".plot .x + .x")].filter((tick) =>
    tick.getBoundingClientRect().left < tick.previousElementSibling.getBoundingClientRect().right - 1
).map((tick) => tick.textContent)"""
CARDS = """() => Object.fromEntries([...document.querySelectorAll("[data-figure]")]
    .filter((card) => card.checkVisibility())
    .map((card) => [card.dataset.figure, [...card.children].slice(1).map((part) => part.innerText)]))"""
A4 = 700  # The pixels across a sheet, within its margins.

KINDS = [
    pytest.param(kind, marks=[pytest.mark.xdist_group(kind), *[pytest.mark.slow] * (kind != "coupon")])
    for kind in pages.KINDS
]


@pytest.fixture(scope="module")
def chromium():
    skip_for(lacks_chromium())
    program = shutil.which("chromium") or shutil.which("google-chrome")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-quic"])


@functools.cache
def made(kind):
    report = pages.KINDS[kind]()
    return report, report.html()


def opened(browser, html, folder):
    """The page, having checked that it fetches nothing, logs nothing and runs none of the users' text."""
    (path := folder / "page.html").write_text(html, "utf-8")
    page, noise = browser.new_page(viewport={"width": 1280, "height": 800}), []
    for event in ("console", "pageerror", "request"):
        page.on(event, lambda happened: noise.append(getattr(happened, "url", happened)))
    page.goto(path.as_uri())
    assert [heard for heard in noise if heard != page.url] == []
    assert page.evaluate("window.hacked") is None
    return page


def plain(text):
    return re.sub("[\u2068\u2069]", "", text).strip()


def assert_whole(page, widths):
    page.evaluate("document.querySelectorAll('details').forEach((part) => { part.open = true; })")
    for width in widths:
        if width == A4:
            page.emulate_media(media="print")
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(CLIPPED) == page.evaluate(OVERPRINTED) == []


def assert_accessible(page):
    checker = pytest.importorskip("axe_playwright_python.sync_playwright").Axe()
    for scheme, options in (("light", {}), ("dark", {"runOnly": ["color-contrast"]})):
        page.emulate_media(color_scheme=scheme)
        faults = checker.run(page, options={"resultTypes": ["violations"], **options}).response["violations"]
        serious = [fault for fault in faults if fault["impact"] in {"serious", "critical"}]
        assert [(fault["id"], fault["nodes"][0]["html"]) for fault in serious] == []


def assert_shows(page, summary):
    """The headline and every card, against the figures in the JSON."""
    totals, cards = summary.to_dict()["totals"], page.evaluate(CARDS)
    assert plain(page.inner_text("h1:visible")) == summary.title
    assert plain(page.inner_text(".verdict:visible .lead")) == summary.earnings
    if not totals["sent"]:
        assert cards == {}
        return
    assert cards.pop("sent")[0] == f"{totals['sent']:,}"
    assert {"profit", "spend", "conversions"} <= set(cards)
    for key, texts in cards.items():
        figures = functools.reduce(dict.get, key.split("."), totals)
        written = [
            float(re.sub(r"[^-\d.]", "", n)) for n in " to ".join(texts).split(" to ") if n != "certain"
        ]
        expected = [figures["estimate"], figures["low"], figures["high"]][: len(written)]
        assert written == pytest.approx(expected, rel=0.005, abs=0.005)


@pytest.mark.parametrize("kind", KINDS)
def test_a_report_shows_the_summary_whole_to_any_reader(chromium, kind, tmp_path):
    report, html = made(kind)
    page = opened(chromium, html, tmp_path)
    assert_shows(page, report.summary)
    assert str(report).startswith(f"{report.summary.title}.\n{report.summary.earnings}")
    assert_accessible(page)
    if page.query_selector("#budget"):
        for end in ("Home", "End"):
            page.press("#budget", end)
            assert_whole(page, [360])
        page.reload()
    assert_whole(page, [360, 1280, A4])
    page.close()


@pytest.mark.parametrize("kind", KINDS)
def test_a_report_has_only_the_words_that_fit_its_campaign(kind):
    report, html = made(kind)
    strata, free_riders = "Always buyers" in html, "What goes to free riders" in html
    assert strata == (kind in {"coupon", "by_spend", "no_effect", "unproven", "names"})
    assert free_riders == (kind != "emails")
    assert ("Profit at each depth" in html) == (kind == "depth")
    assert ("would have avoided" in html) == (kind == "churn")
    assert report.summary.verdict == {"no_effect": "do_not_send", "unproven": "unproven"}.get(kind, "send")
    if kind == "emails":
        assert "'Mens E-Mail'" in report.summary.title
        assert "'Womens E-Mail'" in report.summary.title
        assert "coupon" not in html.lower()


@pytest.mark.parametrize("kind", KINDS[:2])
def test_the_slider_equals_evaluate_at_every_stop(chromium, kind, tmp_path):
    report, html = made(kind)
    page, summary = opened(chromium, html, tmp_path), report.summary
    page.press("#budget", "Home")
    for stop in budgets.stops(summary):
        judged = tl.evaluate(summary.model, summary.campaign, tl.Coupon(margin=20, cost=8), stop.budget)
        cards = page.evaluate(CARDS)
        for key, metric in {"profit": judged.profit, "spend": judged.spend}.items():
            assert cards[key] == [plain(cell) for cell in (metric * summary.rows).cells(summary.money)]
        assert page.inner_text("#size") == budgets.described(stop)
        assert stop.waste_line(judged.plan) in page.inner_text("main")
        assert ("not the one recommended" in page.inner_text(".kicker:visible").lower()) == (
            stop is not summary
        )
        assert budgets.flags(stop.budget) in page.inner_text("main")
        page.press("#budget", "ArrowRight")
    page.click("#back")
    assert_shows(page, summary)
    assert page.pdf().startswith(b"%PDF")


@pytest.mark.parametrize("kind", [KINDS[0], KINDS[-1]])
@pytest.mark.slow
def test_firefox_shows_the_same(kind, tmp_path):
    """Playwright cannot drive a stock Firefox, so the page checks itself in frames, and prints the result."""
    program = shutil.which("firefox") or shutil.which("firefox-esr") or pytest.skip("needs Firefox")
    report, html = made(kind)
    check = f"""<script>onload = () => {{
        const before = ({CARDS})(), budget = document.getElementById("budget");
        budget.value = 0;
        budget.dispatchEvent(new Event("input"));
        dump("found " + JSON.stringify([innerWidth, ({CLIPPED})(), before.profit, ({CARDS})().profit]) +
        "\\n");
    }}</script>"""
    frames = [f'<iframe width="{width}" srcdoc="{escape(html + check)}"></iframe>' for width in (360, 1280)]
    (tmp_path / "page.html").write_text('<meta charset="utf-8">' + "".join(frames), "utf-8")
    (tmp_path / "user.js").write_text('user_pref("browser.dom.window.dump.enabled", true);')
    words = "--headless", "--offline", "--profile", tmp_path, "--screenshot", tmp_path / "page.png"
    done = subprocess.run(
        [program, *words, (tmp_path / "page.html").as_uri()], capture_output=True, timeout=90
    )
    found = sorted(json.loads(line) for line in re.findall("found (.*)", done.stdout.decode()))
    stops = report.summary, budgets.stops(report.summary)[0]
    profits = [stop.total("profit").cells(stop.money) for stop in stops]
    assert found == [[360, [], *profits], [1280, [], *profits]]


@pytest.mark.parametrize("kind", KINDS[-1:])
def test_users_text_stays_text_in_a_notebook_and_a_terminal(kind):
    report, html = made(kind)
    summary = report.summary
    for result in (report.detail, summary.model, summary.plan, summary.strata, summary.rules):
        assert "<script>window" not in result._repr_html_()
        assert "\x1b" not in str(result)
    assert "&lt;script&gt;" in summary.strata._repr_html_()
    assert f"\u2068{pages.ARABIC}\u2069" in html
    assert pages.CHINESE in html


@pytest.mark.parametrize(
    ("ads", "rows"), [(2, 4000), (40, 60_000), pytest.param(2000, 300_000, marks=pytest.mark.slow)]
)
def test_the_price_page_opens_with_the_waste_and_sorts(chromium, ads, rows, tmp_path):
    prices = pages.prices(ads, rows)
    page, totals = opened(chromium, render("prices.html", prices=prices), tmp_path), prices.to_dict()
    cards = page.evaluate(CARDS)
    assert cards["bill"][0] == f"${amount(totals['bill'])}"
    assert cards["free_rider_spend"][0] == f"${amount(totals['free_rider_spend']['estimate'])}"
    assert page.evaluate("document.documentElement.scrollHeight") < 3500

    def column(label):
        cells = page.query_selector_all(f".sortable tr:visible td[data-label='{label}']")
        return [float(cell.get_attribute("data-value")) for cell in cells]

    assert column("To free riders") == sorted(column("To free riders"), reverse=True)
    for _ in range(2):
        page.click("button:text-is('Impressions')")
    assert column("Impressions") == sorted(ad.impressions for ad in prices.ads.values())[:25]
    if ads < 100:  # The checker takes minutes over thousands of rows.
        assert_accessible(page)
        assert_whole(page, [360, 1280, A4])


@pytest.mark.slow
def test_a_readout_shows_its_figures(chromium, model, tmp_path):
    world, coupon = tl.shop(100, audience=5000, seed=2), tl.Coupon(margin=20, cost=8)
    plan = tl.plan(model, world.audience, coupon, holdout=0.2)
    engaged, bought = observe(np.random.default_rng(0), world.audience_truth, 1 * plan["send"].to_numpy())
    found = tl.readout(
        model, plan, world.audience.select("customer", redeemed=engaged, bought=bought), coupon, currency="$"
    )
    page = opened(chromium, render("readout.html", r=found), tmp_path)
    cards = page.evaluate(CARDS)
    assert_accessible(page)
    assert_whole(page, (360, 1280))
    assert (cards["spend"][0], cards["profit"][0]) == (
        f"${amount(found.spend)}",
        f"${amount(found.profit.estimate)}",
    )
