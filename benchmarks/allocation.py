"""Allocation beside HiGHS and at scale, and the time of one live decision."""

import resource
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from common import show
from scipy import sparse
from scipy.optimize import linprog

import truelift as tl
from truelift.arrays import Array

OFFERS = 4


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def problem(rows: int) -> tuple[Array, Array, tl.Budget]:
    """Both the head count and the money bind."""
    rng = np.random.default_rng(0)
    spend = rng.gamma(2, 0.25, (rows, OFFERS))
    profit = rng.normal(0, 0.5, (rows, OFFERS))
    profit += spend
    return profit, spend, tl.Budget(count=int(0.3 * rows), spend=0.2 * rows)


def main() -> None:
    profit, spend, budget = problem(10_000_000)
    cpu = time.process_time()
    _, seconds = timed(lambda: tl.allocate(profit, budget, spend=spend))
    cpu = time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    show([{"rows": len(profit), "seconds": seconds, "cpu_seconds": cpu, "gigabytes, with the input": peak}])

    profit, spend, budget = problem(100_000)
    _, ours = timed(lambda: tl.allocate(profit, budget, spend=spend))
    shared = sparse.csr_array([np.ones(profit.size), spend.ravel()])
    uses = sparse.vstack([sparse.kron(sparse.eye(len(profit)), np.ones(OFFERS)), shared])
    limits = np.r_[np.ones(len(profit)), budget.count, budget.spend]
    best, theirs = timed(lambda: linprog(-profit.ravel(), uses, limits, options={"time_limit": 30}))
    show([{"seconds": ours, "HiGHS": theirs, "HiGHS finished": best.success, "ratio": theirs / ours}])

    shop = tl.shop()
    model = tl.fit(
        tl.Campaign(shop.log, treatment="group", engagement="redeemed", outcome="bought", id="customer")
    )
    policy = tl.plan(model, shop.audience, tl.Coupon(margin=20, cost=8), tl.Budget(share=0.3)).freeze()
    times = [timed(lambda row=row: policy.decide(row))[1] for row in shop.audience[:5000].to_dicts()]
    show(
        [{"decision, median ms": 1000 * np.median(times), "99th percentile": 1000 * np.quantile(times, 0.99)}]
    )


if __name__ == "__main__":
    main()
