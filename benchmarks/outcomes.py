"""Regret and CPU time on amounts, counts and doses, beside CausalML, EconML and levels as separate offers."""

import argparse
import logging
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from common import show
from outcome_family import TUNING, UNSEEN, Case, World

import truelift as tl
from truelift.arrays import Array

SEPARATE, _MOST_SEPARATE = "separate offers", 10
Scorers = Iterator[tuple[str, Callable[[], list[Array]]]]


def _planned(case: Case, world: World, log: pl.DataFrame, incentive: tl.Coupon, **roles: Any) -> list[Array]:
    """A plan's choices, as scores."""
    engagement = "engaged" if case.engagement else None
    campaign = tl.Campaign(
        log, treatment="dose", outcome="y", engagement=engagement, features=world.audience.columns, **roles
    )
    plan = tl.plan(
        tl.fit(campaign), world.audience, incentive, tl.Budget(share=case.budget), accept_shift=True
    )
    return [np.isclose(plan["offer"].cast(pl.Float64).fill_null(0).to_numpy()[:, None], world.levels) * 1.0]


def _numeric(world: World) -> dict[str, str]:
    return {} if np.isin(world.log["y"], (0, 1)).all() else {"outcome_kind": "amount"}


def ours(case: Case, world: World) -> list[Array]:
    if case.levels == 1:
        return _planned(
            case, world, world.log, tl.Coupon(margin=1, cost=f"{100 * case.deepest}%"), **_numeric(world)
        )
    incentive = tl.Coupon(margin=1, dose_cost="100%" if _numeric(world) else 1)
    return _planned(case, world, world.log, incentive, dose=True, offers=world.levels, **_numeric(world))


def separate(case: Case, world: World) -> list[Array]:
    """truelift with each level as an offer of its own. More than ten are merged into ten."""
    every = -(-len(world.levels) // _MOST_SEPARATE)
    levels, dose = world.levels[every // 2 :: every], world.log["dose"].to_numpy()
    log = world.log.with_columns(dose=levels[abs(dose[:, None] - levels).argmin(axis=1)] * (dose > 0))
    costs = {f"{level:g}": f"{100 * level}%" if _numeric(world) else level for level in levels}
    return _planned(case, world, log, tl.Coupon(margin=1, cost=costs), **_numeric(world))


def theirs(case: Case, world: World) -> Scorers:
    """Each gives its scores ranked by profit, and by uplift alone or with another curve."""
    from peers import NEEDS_ENGAGEMENT, PEERS, Trees, dose_forest, matrices

    dose, y = world.log["dose"].to_numpy(), world.log["y"].to_numpy().astype(float)
    c, sent = (world.log["engaged"].to_numpy() if case.engagement else dose > 0) * 1, dose > 0
    x, new = matrices(world.log, world.audience, [c, y] if case.engagement else [y])
    paid = Trees().fit(np.c_[x, dose][sent], (c * y)[sent])
    spend = np.column_stack(
        [level * paid.predict(np.c_[new, np.full(len(new), level)]) for level in world.levels]
    )

    def peer(name: str) -> list[Array]:
        uplift = PEERS[name](x, sent * 1, y, new, c=c)[:, None]
        return [uplift - spend, uplift]

    def forest(degree: int) -> list[Array]:
        return [dose_forest(x, dose / case.deepest, y, new, world.levels / case.deepest, degree) - spend]

    if case.levels == 1:
        yield from (
            (name, partial(peer, name)) for name in PEERS if case.engagement or name != NEEDS_ENGAGEMENT
        )
    else:
        yield from ((f"forest of degree {degree}", partial(forest, degree)) for degree in (1, 2))
        yield SEPARATE, partial(separate, case, world)


def timed(case: Case, world: World, method: str, scorer: Callable[[], list[Array]]) -> dict[str, Any]:
    start = time.process_time()
    regrets = [case.regret(scores, world) for scores in scorer()]
    return {
        "method": method,
        "regret": regrets[0],
        "by_uplift": regrets[-1],
        "cpu": time.process_time() - start,
    }


def summarise(runs: pl.DataFrame) -> pl.DataFrame:
    """The best peer, and its better ranking, are picked for each campaign in hindsight."""
    means = runs.group_by("campaign", "method", maintain_order=True).mean()
    means = means.select("campaign", "method", "cpu", regret=pl.min_horizontal("regret", "by_uplift"))
    peers = (
        means.filter(~pl.col("method").is_in(["truelift", SEPARATE]))
        .sort("regret")
        .unique("campaign", keep="first")
    )
    table = means.filter(method="truelift").select("campaign", "cpu", truelift="regret")
    table = table.join(
        peers.select("campaign", best_peer="method", its_regret="regret"), "campaign", maintain_order="left"
    )
    apart = means.filter(method=SEPARATE).select("campaign", separate="regret")
    table = table.join(apart, "campaign", "left", maintain_order="left")
    return table.with_columns(
        ratio=pl.col("truelift") / pl.col("its_regret"), to_separate=pl.col("truelift") / pl.col("separate")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("campaigns", nargs="*")
    parser.add_argument("--family", choices=["tuning", "unseen"], default="unseen")
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102])
    parser.add_argument("--peers", type=Path, help="keep the peers' runs in this file, and reuse them")
    args = parser.parse_args()

    known = pl.read_ndjson(args.peers).to_dicts() if args.peers and args.peers.exists() else []
    runs, family = [], TUNING if args.family == "tuning" else UNSEEN
    for seed in args.seeds:
        for name in args.campaigns or family:
            case, key = family[name], {"campaign": name, "seed": seed}
            world = case.simulate(seed)
            if not any(run.items() >= key.items() for run in known):
                known += [key | timed(case, world, *peer) for peer in theirs(case, world)]
                if args.peers:
                    pl.DataFrame(known).write_ndjson(args.peers)
            runs.append(key | timed(case, world, "truelift", partial(ours, case, world)))
            runs += [run for run in known if run.items() >= key.items()]
    show(table := summarise(pl.DataFrame(runs)))
    means = pl.col("ratio", "to_separate").log().mean().exp()
    show(
        table.group_by(depth=pl.col("separate").is_not_null()).agg(means, worst=pl.max("ratio")).sort("depth")
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    main()
