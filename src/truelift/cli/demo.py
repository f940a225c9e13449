"""The main job on a simulated shop, where the truth is known."""

from __future__ import annotations

from pathlib import Path

import truelift as tl
from truelift.cli.app import wrote
from truelift.display import Block, figure, percent
from truelift.evaluation.moments import shown
from truelift.files import together
from truelift.five_strata import identify
from truelift.tables.writing import write_table


def run_demo(out: Path) -> None:
    shop = tl.shop()
    coupon, budget = tl.Coupon(margin=20, cost=8), tl.Budget(share=0.3)
    campaign = tl.Campaign(
        shop.log, treatment="group", engagement="redeemed", outcome="bought", id="customer"
    )
    result = tl.run(campaign, coupon, budget, audience=shop.audience, currency="$")
    with together():
        result.save(out)
        write_table([shop.log], out / "log.csv")
        write_table([shop.audience], out / "customers.csv")

    summary, sent = result.report.summary, result.plan["send"].to_numpy()
    money = result.plan.policy.rule.valuation.accounts.money(shop.audience_truth.means(), {})
    truths = {"profit": money.profit, "spend": money.spend, "conversions": shop.audience_truth.uplift}
    rows = [(name, *summary.total(name).cells(), figure(truth[sent].sum())) for name, truth in truths.items()]
    for name, shares in identify(shop.log_truth.means()).items():
        rows.append((name, *shown(summary.strata.strata[name], percent), percent(shares.mean())))
    beside = Block("Beside the simulation's truth", ("", "estimate", "95% interval", "truth"), rows)
    opening = f"A simulated shop tested a coupon of $8 on {len(shop.log):,} customers. A sale earns $20."
    print(opening, result, beside.text(), sep="\n\n")
    wrote(out / "report.html", out / "send-list.csv", "and the simulated log.csv and customers.csv")
