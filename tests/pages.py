"""A report of each kind of campaign, on simulated data."""

import numpy as np
import polars as pl
import rides

import truelift as tl
from truelift.datasets.simulator import Scenario, simulate

FAST, THIRD = tl.Auto("fast"), tl.Budget(share=0.3)
SHOP = {"treatment": "group", "engagement": "redeemed", "outcome": "bought", "id": "customer"}
SIMULATED = {"treatment": "arm", "engagement": "engaged", "outcome": "bought"}
HOSTILE = "</script><script>window.hacked=1</script>$x^$=1+1\x1b[31m" + "long" * 12
ARABIC, CHINESE = "خصم الربيع 10%", "春季新会员专享满减优惠券活动第二期限时特别版"


def coupon():
    campaign = tl.Campaign(tl.shop(12_000, seed=1).log, **SHOP)
    return tl.report(tl.fit(campaign, FAST), campaign, tl.Coupon(margin=20, cost=8), THIRD, currency="$")


def by_spend():
    campaign, budget = tl.Campaign(tl.shop(12_000, seed=1).log, **SHOP), tl.Budget(spend=6000)
    return tl.report(tl.fit(campaign, FAST), campaign, tl.Coupon(margin=20, cost=8), budget, currency="EUR")


def emails():
    log = simulate(Scenario(9000, 5, shape="segments", offers=2, engagement=False, treated=0.67)).log
    log = log.with_columns(pl.col("arm").replace({"offer1": "Mens E-Mail", "offer2": "Womens E-Mail"}))
    campaign, email = (
        tl.Campaign(log, treatment="arm", outcome="bought"),
        tl.Coupon(margin=30, send_cost=0.05),
    )
    return tl.run(campaign, email, method=FAST, currency="£").report


def amount():
    campaign = tl.Campaign(
        rides.log(6000).drop("rides"), **rides.ROLES | {"outcome": "fares"}, guardrails=["complained"]
    )
    app_mostly = rides.people(6000, seed=1).filter((pl.col("channel") == "app") | (pl.col("months") < 10))
    terms = tl.Coupon(margin="40%", cost="10%"), THIRD
    return tl.run(campaign, *terms, audience=app_mostly, holdout=0.1, method=FAST, currency="$").report


def depth():
    campaign = tl.Campaign(rides.log(8000, doses=12).drop("fares", "complained"), **rides.ROLES, dose=True)
    return tl.run(campaign, tl.Coupon(margin=3), tl.Budget(spend=3000), method=FAST, currency="$").report


def churn():
    log = tl.shop(12_000, seed=1).log.with_columns(churned=1 - pl.col("bought").cast(int)).drop("bought")
    campaign = tl.Campaign(log, **SHOP | {"outcome": "churned"}, goal="min")
    return tl.run(campaign, tl.Cash(margin=90, cost=5), THIRD, method=FAST, currency="€").report


def no_effect():
    campaign = tl.Campaign(simulate(Scenario(5000, 5, effect=0), seed=3).log, **SIMULATED)
    return tl.run(campaign, tl.Coupon(margin=10, cost=12), method=FAST, currency="$").report


def unproven():
    campaign = tl.Campaign(tl.shop(1500, seed=2).log, **SHOP)
    return tl.run(campaign, tl.Coupon(margin=20, cost=6), method=FAST, currency="$").report


def names():
    log = simulate(
        Scenario(12_000, 5, shape="segments", offers=3, confounding=0.7, effect=2, treated=0.7)
    ).log
    log = log.with_columns(
        pl.col("arm").replace({"offer1": HOSTILE, "offer2": ARABIC, "offer3": CHINESE}),
        pl.col("x1").replace({"web": "الموقع الإلكتروني", "app": "McDonald's App", "store": "实体门店"}),
    ).rename({"x2": HOSTILE, "x1": "قناة الشراء", "x3": "过去十二个月的订单数量"})
    cash = tl.Cash(margin=2e6, cost={HOSTILE: 1e5, ARABIC: 3e5, CHINESE: 5e5})
    terms = cash, tl.Budget(spend=4e8)
    return tl.run(tl.Campaign(log, **SIMULATED), *terms, explore=0.02, method=FAST, currency="¥").report


KINDS = {
    kind.__name__: kind
    for kind in (coupon, by_spend, emails, amount, depth, churn, no_effect, unproven, names)
}


def ad_log(ads, rows, seed=0):
    """A few large ads and many small ones, with each one's true share of clicks that free riders make."""
    rng = np.random.default_rng(seed)
    sizes, riding = 1 / np.arange(1, ads + 1), rng.beta(6, 9, ads)
    ad, shown, draw = rng.choice(ads, rows, p=sizes / sizes.sum()), rng.random(rows) < 0.6, rng.random(rows)
    clicker, rider = draw < 0.3, draw < 0.3 * riding[ad]
    labels = np.array([f"Ad {place}" for place in range(ads)], object)
    labels[:2] = ARABIC, HOSTILE
    won = shown & clicker & (draw > 0.26)
    log = pl.DataFrame(
        {"ad": labels[ad].tolist(), "arm": shown, "engaged": shown & clicker, "bought": rider | won}
    )
    return log, dict(zip(labels, riding, strict=True))


def prices(ads, rows):
    campaign = tl.Campaign(ad_log(ads, rows)[0], **SIMULATED, features=[])
    return tl.price(campaign, basis="cpc", bid=2, by="ad", currency="$")
