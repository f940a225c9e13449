"""How often the interval that `explain` gives for a row's uplift holds its true uplift, on simulations."""

import argparse
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from common import ROLES, show
from family import FAMILY
from outcome_family import TUNING, UNSEEN, Simulated

import truelift as tl
from truelift.arrays import Array
from truelift.datasets.simulator import simulate

_MOST_ROWS, _AUDIENCE_ROWS = 20_000, 4_000


def campaigns(seed: int) -> Iterator[tuple[str, tl.Campaign, pl.DataFrame, Array]]:
    """Each with one offer, an audience and its true uplift."""
    for name, case in FAMILY.items():
        if case.scenario.offers == 1 and case.scenario.shape != "ids":
            scenario = replace(case.scenario, rows=min(case.scenario.rows, _MOST_ROWS))
            world = simulate(scenario, seed=seed, audience=_AUDIENCE_ROWS)
            roles: dict[str, Any] = {role: column for role, column in ROLES.items() if column in world.log}
            yield name, tl.Campaign(world.log, **roles), world.audience, world.audience_truth.uplift[:, 0]
    for name, amounts in (TUNING | UNSEEN).items():
        if isinstance(amounts, Simulated) and amounts.levels == 1:
            # An offer that costs next to nothing earns its uplift.
            free = replace(amounts, rows=min(amounts.rows, _MOST_ROWS), deepest=0.0001).simulate(seed)
            engagement = "engaged" if amounts.engagement else None
            campaign = tl.Campaign(
                free.log,
                treatment="dose",
                outcome="y",
                engagement=engagement,
                outcome_kind="amount",
                features=free.audience.columns,
            )
            yield name, campaign, free.audience[:_AUDIENCE_ROWS], free.profit[:_AUDIENCE_ROWS, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seeds", nargs="+", type=int, default=[101], help="choose settings on seeds below 100"
    )
    runs = []
    for seed in parser.parse_args().seeds:
        for name, campaign, audience, truth in campaigns(seed):
            rows = tl.explain(tl.fit(campaign), tl.Coupon(margin=1), audience).table
            low, high = rows["uplift_low"].to_numpy(), rows["uplift_high"].to_numpy()
            needed = 2 * np.quantile(abs(rows["uplift"] - truth), 0.95)
            covered = ((low <= truth) & (truth <= high)).mean()
            runs.append(
                {"campaign": name, "covered": covered, "width_over_needed": (high - low).mean() / needed}
            )
    show(table := pl.DataFrame(runs).group_by("campaign", maintain_order=True).mean())
    show(table.drop("campaign").describe().filter(pl.col("statistic").is_in(["mean", "min", "50%", "max"])))


if __name__ == "__main__":
    logging.disable()
    main()
