"""The pacer's profit on a model's own scores, beside the best plan in hindsight."""

import argparse
import logging

import numpy as np
import polars as pl
from common import show

import truelift as tl
from truelift.arrays import Array
from truelift.policy.allocation import solve
from truelift.policy.candidates import Candidates, untied
from truelift.tables.shards import LocalShards

DAY = 86_400
PROFILE = 1.1 + np.sin(np.arange(24) / 24 * 2 * np.pi)
TRAFFIC = (
    "steady",
    "steady, from cold",
    "doubles",
    "halves",
    "better mix",
    "worse mix",
    "the best vanish",
    "daily cycle",
    "daily cycle, not told",
)


def arrivals(kind: str, profit: Array, requests: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """The times over a week, and which scored rows come at them. Any change is half way."""
    hours = np.arange(7 * 24)
    late = hours >= len(hours) / 2
    rate = (
        PROFILE[hours % 24]
        if kind.startswith("daily")
        else np.where(late, {"doubles": 2, "halves": 0.5}.get(kind, 1), 1)
    )
    times = np.sort(3600 * (rng.choice(hours, requests, p=rate / rate.sum()) + rng.random(requests)))
    rank = profit.argsort().argsort() / len(profit)
    lean = {"better mix": 0.5 + rank, "worse mix": 1.5 - rank, "the best vanish": 1 - rank}.get(kind, rank**0)
    rows = np.where(
        times < 3.5 * DAY,
        rng.integers(0, len(profit), requests),
        rng.choice(len(profit), requests, p=lean / lean.sum()),
    )
    return times, rows


def paced(
    kind: str, profit: Array, spend: Array, budget: tl.Budget, requests: int, seed: int
) -> dict[str, float]:
    """The pacer starts from a plan's prices for as many rows like the first ones, unless it starts cold."""
    like = np.random.default_rng([seed, 1]).integers(0, len(profit), requests)
    planned = Candidates(
        untied(profit[like, None], np.arange(requests), 0).T, spend[None, like], np.arange(requests)
    )
    cutoff = solve(LocalShards.of(planned.frame()), budget.limits(requests))
    prices = {} if kind.endswith("cold") else {"spend": cutoff.shadow_price, "sends": cutoff.threshold}
    times, rows = arrivals(kind, profit, requests, np.random.default_rng(seed))
    profit, spend = profit[rows], spend[rows]
    limits = {"spend": budget.spend} | ({"sends": budget.count} if budget.count else {})
    pacer = tl.Pacer(
        limits,
        until=7 * DAY,
        start=0,
        prices=prices,
        profile=PROFILE.tolist() if kind == "daily cycle" else (),
    )
    requested = zip(profit.tolist(), spend.tolist(), times.tolist(), strict=True)
    sent = np.array(
        [pacer.decide([(gain, {"spend": cost, "sends": 1})], now) == 0 for gain, cost, now in requested]
    )
    best = tl.allocate(profit, budget, spend=spend) > 0
    assert spend @ sent <= budget.spend * (1 + 1e-12)
    return {"profit": profit @ sent / (profit @ best), "spend": spend @ sent / (spend @ best)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103])
    args = parser.parse_args()
    logging.disable()
    shop, size = tl.shop(seed=args.seeds[0]), args.requests
    model = tl.fit(
        tl.Campaign(shop.log, treatment="group", engagement="redeemed", outcome="bought", id="customer")
    )
    scores = tl.score(model, shop.audience, tl.Coupon(margin=20, cost=8))
    budgets = {
        "tight": tl.Budget(spend=0.03 * size),
        "loose": tl.Budget(spend=0.15 * size),
        "with a head count": tl.Budget(spend=0.1 * size, count=int(0.055 * size)),
    }
    runs = pl.DataFrame(
        {"traffic": kind, "budget": name}
        | paced(kind, scores["profit"].to_numpy(), scores["spend"].to_numpy(), budget, size, seed)
        for kind in TRAFFIC
        for name, budget in budgets.items()
        for seed in args.seeds
    )
    show(
        runs.group_by("traffic", "budget", maintain_order=True).agg(
            profit=100 * pl.mean("profit"), least_spend=100 * pl.min("spend")
        )
    )


if __name__ == "__main__":
    main()
