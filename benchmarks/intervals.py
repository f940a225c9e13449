"""How often the strata's intervals cover the truth, and how often the assumption test cries wolf."""

import argparse
import logging

import polars as pl
from common import ROLES, show
from scipy.stats import binom

import truelift as tl
from truelift.datasets.simulator import Scenario, simulate
from truelift.five_strata import identify

SHAPES, MECHANISMS = ("linear", "waves", "trees", "bumps"), ("odds", "additive", "price")


def trial(seed: int, rows: int, confounding: float) -> dict[str, bool]:
    """The truth is that of the population. The claims audit does the same for profit and spend."""
    shape, mechanism = SHAPES[seed % 4], MECHANISMS[seed % 3]
    scenario = Scenario(rows, 8, shape, mechanism, confounding=confounding, buy_rate=0.15)
    world = simulate(scenario, seed=seed, audience=40_000)
    campaign = tl.Campaign(world.log, **ROLES)
    model, truth = tl.fit(campaign), world.audience_truth
    strata = tl.strata(campaign, model=model).only
    pairs = {name: (strata.strata[name], share.mean()) for name, share in identify(truth.means()).items()}
    covered = {name: bool(found.low <= true <= found.high) for name, (found, true) in pairs.items()}
    return covered | {"false_alarm": bool(strata.violations)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--campaigns", type=int, default=200)
    parser.add_argument("--rows", type=int, default=8000)
    args = parser.parse_args()
    logging.disable()
    low, high = binom.ppf([0.025, 0.975], args.campaigns, 0.95) / args.campaigns
    print(f"A true 95% gives {low:.3f} to {high:.3f}, 19 times in 20.")
    for design, confounding in {"randomised": 0, "confounded": 1}.items():
        first = 1000 * (1 + confounding)
        runs = pl.DataFrame(trial(first + n, args.rows, confounding) for n in range(args.campaigns))
        show(runs.mean().select(pl.lit(design).alias("design"), pl.all()))


if __name__ == "__main__":
    main()
