"""Reward and fit time on one fixed draw of the incentive paper's benchmark, `ml-1m-strata.parquet`."""

import argparse
import time

import polars as pl
from common import data, show

import truelift as tl

METHODS = {
    "auto": tl.Auto,
    "cf-mtl": tl.CFMTL,
    "cf-mtl, 6 epochs": lambda: tl.CFMTL(epochs=6),
    "cf-mtl, paper": tl.CFMTL.paper,
    "gci": tl.GCI,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=list(METHODS))
    names = parser.parse_args().methods
    stratum, sent = pl.col("stratum").cast(pl.String), pl.col("treated") == 1
    pairs = pl.read_parquet(data("ml-1m-strata.parquet")).with_columns(
        engaged=sent & stratum.is_in(["coupon_taker", "coupon_buyer", "always_buyer"]),
        bought=stratum.is_in(["never_taker", "always_buyer"]) | (sent & (stratum == "coupon_buyer")),
    )
    log, test = (
        pairs.filter(~pl.col("test"))["user", "item", "treated", "engaged", "bought"],
        pairs.filter("test"),
    )
    for name in names:
        wall, cpu = time.perf_counter(), time.process_time()
        campaign = tl.Campaign(
            log, treatment="treated", engagement="engaged", outcome="bought", user="user", item="item"
        )
        model = tl.fit(campaign, METHODS[name]())
        row = {
            "method": name,
            "seconds": time.perf_counter() - wall,
            "cpu_seconds": time.process_time() - cpu,
        }
        for kind, wasted in ((tl.Coupon, ["always_buyer"]), (tl.Cash, ["always_buyer", "coupon_taker"])):
            chosen = test.filter(
                tl.plan(model, test, kind(margin=1.4, cost=0.4), tl.Budget(share=0.4))["send"]
            )
            reward = (stratum == "coupon_buyer").sum() - 0.4 * stratum.is_in(wasted).sum()
            row[kind.__name__] = round(chosen.select(reward).item())
        show([row])


if __name__ == "__main__":
    main()
