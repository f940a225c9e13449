"""Regret and CPU time beside CausalML and EconML, on simulated campaigns or those cut from real tables."""

import argparse
import logging
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from common import ROLES, show
from family import FAMILY, Terms

import truelift as tl
from truelift.arrays import Array
from truelift.datasets.simulator import Simulation
from truelift.reporting import charts


def ours(case: Terms, world: Simulation, best: Array, effort: str) -> dict[str, Any]:
    start, columns = time.process_time(), world.log.columns
    roles = {
        role: name for role, name in (ROLES | {"user": "user", "item": "item"}).items() if name in columns
    }
    features = [name for name in world.audience.columns if name not in roles]
    model = tl.fit(tl.Campaign(world.log, **roles, features=features), tl.Auto(effort))
    offers = sorted(model.offers)
    costs = dict(zip(offers, case.costs(len(offers)), strict=True))
    incentive = (tl.Cash if case.cash else tl.Coupon)(margin=1, cost=costs)
    plan = tl.plan(model, world.audience, incentive, tl.Budget(share=case.budget))
    chosen = plan["offer"].fill_null("").to_numpy()[:, None] == np.array(offers)
    regret = case.regret(chosen * 1.0, world.audience_truth, best)
    return {"method": "truelift", "regret": regret, "by_uplift": regret, "cpu": time.process_time() - start}


def theirs(case: Terms, world: Simulation, best: Array) -> Iterator[dict[str, Any]]:
    """Each offer is compared with the control on its own."""
    from peers import NEEDS_ENGAGEMENT, PEERS, Trees, matrices

    start, log, truth = time.process_time(), world.log, world.audience_truth
    arm, y, engagement = log["arm"].to_numpy(), log["bought"].to_numpy().astype(int), "engaged" in log
    c = log["engaged"].to_numpy().astype(int) if engagement else (arm != "none") * 1
    x, new = matrices(log, world.audience, [c, y] if engagement else [y])
    sent = [arm == f"offer{a + 1}" for a in range(truth.p11.shape[1])]
    paid = c if case.cash else c * y
    spend = case.costs(len(sent)) * np.column_stack([Trees().fit(x[s], paid[s]).predict(new) for s in sent])
    shared = time.process_time() - start

    def uplift(name: str, offered: Array) -> Array:
        rows = offered | (arm == "none")
        return PEERS[name](x[rows], offered[rows] * 1, y[rows], new, c=c[rows])

    for name in PEERS:
        if engagement or name != NEEDS_ENGAGEMENT:
            start = time.process_time()
            scores = np.column_stack([uplift(name, offered) for offered in sent])
            cpu = shared + time.process_time() - start
            regret, by_uplift = (case.regret(ranked, truth, best) for ranked in (scores - spend, scores))
            yield {"method": name, "regret": regret, "by_uplift": by_uplift, "cpu": cpu}


def family_named(name: str) -> Mapping[str, Any]:
    if name == "simulated":
        return FAMILY
    from real_family import TUNING, UNSEEN

    return {"tuning": TUNING, "unseen": UNSEEN}[name]


def summarise(runs: pl.DataFrame) -> pl.DataFrame:
    """The best peer, and its better ranking, are picked for each campaign in hindsight."""
    means = runs.group_by("campaign", "method", maintain_order=True).mean()
    means = means.with_columns(regret=pl.min_horizontal("regret", "by_uplift"))
    peers = means.filter(pl.col("method") != "truelift").sort("regret").unique("campaign", keep="first")
    table = means.filter(method="truelift").select("campaign", truelift="regret")
    table = table.join(
        peers.select("campaign", best_peer="method", its_regret="regret"), "campaign", maintain_order="left"
    )
    return table.with_columns(ratio=pl.col("truelift") / pl.col("its_regret"))


def draw(table: pl.DataFrame, path: Path) -> None:
    from matplotlib.figure import Figure

    picture = Figure((6.4, 4.8), layout="constrained")
    ax, places = charts.canvas(picture.subplots(), "x"), range(len(table))
    ax.hlines(places, table["truelift"], table["its_regret"], charts.GREY)
    ax.plot(table["truelift"], places, "o", color=charts.BLUE, label="truelift", clip_on=False)
    ax.plot(table["its_regret"], places, "s", color=charts.VERMILION, label="Best peer, in hindsight")
    charts.name_rows(ax, table["campaign"].to_list())
    charts.show_shares(ax.xaxis)
    charts.legend(ax)
    ax.set(xlabel="Attainable profit missed, on simulated campaigns", xlim=(0, None))
    picture.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("campaigns", nargs="*")
    parser.add_argument("--family", choices=["simulated", "tuning", "unseen"], default="simulated")
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102])
    parser.add_argument("--effort", default="normal")
    parser.add_argument("--peers", type=Path, help="keep the peers' runs in this file, and reuse them")
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    known = pl.read_ndjson(args.peers).to_dicts() if args.peers and args.peers.exists() else []
    runs, family = [], family_named(args.family)
    for seed in args.seeds:
        for name in args.campaigns or family:
            case, key = family[name], {"campaign": name, "seed": seed}
            world, best = case.simulate(seed)
            if not any(run.items() >= key.items() for run in known):
                known += [key | run for run in theirs(case, world, best)]
                if args.peers:
                    pl.DataFrame(known).write_ndjson(args.peers)
            runs += [
                key | ours(case, world, best, args.effort),
                *(run for run in known if run.items() >= key.items()),
            ]
    every = pl.DataFrame(runs)
    table = summarise(every)
    show(table)
    ratios = table.filter(pl.col("campaign") != "no-effect")["ratio"]
    print(f"Geometric mean of the ratio, where there is profit to miss: {np.exp(ratios.log().mean()):.3f}")
    shared = every.filter(pl.len().over("campaign", "seed") == pl.len().over("campaign", "seed").max())
    show(shared.group_by("method").agg(cpu_seconds=pl.col("cpu").sum() / len(args.seeds)).sort("cpu_seconds"))
    if args.chart:
        draw(table, args.chart)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    main()
