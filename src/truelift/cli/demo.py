"""The main job on a simulated shop, where the truth is known."""

from __future__ import annotations

from pathlib import Path

import truelift as tl
from truelift.cli.app import wrote
from truelift.datasets.weekly import WeeklyShop
from truelift.display import Block, figure, percent
from truelift.evaluation.moments import shown
from truelift.files import together
from truelift.five_strata import identify
from truelift.spelling import values
from truelift.tables.table import open_table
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


def write_warehouse(out: Path, plan: str | None) -> None:
    """Six weeks of a random test and, given a `plan`, a seventh in which it is sent."""
    shop, path = WeeklyShop(12_000), out / "shop.db"
    if path.exists() and not plan:
        raise tl.InputError(f"{path} exists. Remove it, or choose another folder with --out.")
    shop.test(6)
    if plan:
        if not path.exists():
            raise tl.InputError(f"There is no {path} to add a week to. Run `truelift demo --weekly` first.")
        rows = open_table(plan, ["customer", "send"]).read(["customer", "send"]).collect()
        sent = values.text(rows["customer"].filter(values.yes_or_no(rows["send"], "Give a plan.") == 1))
        send, truth = values.text(shop.customers["customer"]).is_in(sent.implode()).to_numpy(), shop.truth
        shop.play(send)
        print(
            f"In truth these sends win {figure(truth.uplift @ send)} purchases, of which "
            f"{figure(truth.lasting @ send)} last."
        )
    for name in ("customers", "orders", "redemptions", "assignments"):
        write_table([getattr(shop, name)], tl.Replace(f"sqlite:///{path}#{name}"))
    wrote(f"{path}, with simulated tables up to {shop.monday:%Y-%m-%d %H:%M}")
