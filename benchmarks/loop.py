"""Twenty simulated weeks with drift and pull-forward: the weekly loop, beside fitting once and pooling
blindly.

python benchmarks/loop.py --seeds 101 102
"""

import argparse
import logging

import numpy as np
import polars as pl
from common import show
from weekly_designs import ROLES, log_of

import truelift as tl
from truelift.datasets.weekly import WeeklyShop

MARGIN, COST, WEEKS, FIRST_COUNTED = 20, 5, 20, 4
COUPON = tl.Coupon(margin=MARGIN, cost=COST)
EXPERIMENT = {"holdout": 0.03, "explore": 0.05}


def share_earned(way: str, size: int, seed: int) -> float:
    """Of what the best plan would earn in each week. The first four weeks are a random test for all.

    Each way but `fit once` then keeps testing, and its profit pays for that.
    """
    shop, earned, best, model = WeeklyShop(size, seed), 0.0, 0.0, None
    shop.test(FIRST_COUNTED)
    chances = [np.full(size * FIRST_COUNTED, 0.5)]
    for week in range(FIRST_COUNTED, WEEKS):
        sends = shop.assignments.with_columns(propensity=np.concatenate(chances))
        if way == "pool blindly":
            log = log_of(shop, sends, customers=shop.customers, follow_up="7d").drop("sent_at")
            model = tl.fit(tl.Campaign(log, **ROLES, propensity="propensity"))
        elif way == "the loop" or not model:
            log = log_of(shop, sends, customers=shop.customers)
            model = tl.fit(tl.Campaign(log, **ROLES, propensity="propensity", period="sent_at"))
        plan = tl.plan(model, shop.customers, COUPON, **{} if way == "fit once" else EXPERIMENT, seed=week)
        profit, send = shop.truth.profit(MARGIN, COST), plan["send"].to_numpy()
        earned, best = earned + profit @ send, best + profit.clip(min=0).sum()
        chances.append(send * 1.0 if way == "fit once" else plan["propensity"].to_numpy())
        shop.play(send)
    return earned / best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103])
    parser.add_argument("--customers", type=int, default=20_000)
    parser.add_argument("--ways", nargs="+", default=["the loop", "fit once", "pool blindly"])
    args = parser.parse_args()
    logging.disable()
    show(
        pl.DataFrame(
            {"seed": seed} | {way: share_earned(way, args.customers, seed) for way in args.ways}
            for seed in args.seeds
        )
    )


if __name__ == "__main__":
    main()
