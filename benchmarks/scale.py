"""Time and peak memory on simulated tables far larger than a batch."""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from common import ROLE_FLAGS, ROLES, command, show
from family import Case

import truelift as tl
from truelift.campaigns.sampling import FIT_ROWS
from truelift.datasets.simulator import Scenario, simulate
from truelift.five_strata import Chances
from truelift.means import Means
from truelift.models.model import Model

TERMS = "--margin", 1, "--cost", 0.3
CRITEO = Case(Scenario(14_000_000, 12, treated=0.85, buy_rate=0.0017, take_rate=0.035, effect=2))


def predict(model: Model, table: pl.DataFrame) -> Means:
    return model.predict(model.layout.encoder.encode(table, tl.Reading()))


def plan(folder: Path) -> None:
    """The audience is a folder that repeats one file of 2 million rows, so there are many ties."""
    world = simulate(Scenario(100_000, 20), audience=2_000_000)
    model = tl.fit(tl.Campaign(world.log, **ROLES))
    model.save(folder / "m")
    world.audience.write_parquet(folder / "part")
    x, start = model.layout.encoder.encode(world.audience, tl.Reading()), time.perf_counter()
    model.predict(x)
    bare = len(x) / (time.perf_counter() - start)
    del world, x
    for files in (1, 10, 50):
        (folder / str(files)).mkdir()
        for part in range(files):
            (folder / f"{files}/{part:02}.parquet").hardlink_to(folder / "part")
        cost = command(
            "plan",
            folder / "m",
            folder / str(files),
            *TERMS,
            "--budget",
            "30%",
            "--out",
            folder / "plan.parquet",
        )
        rows = 2_000_000 * files
        assert (
            pl.scan_parquet(folder / "plan.parquet").select(pl.col("send").sum()).collect().item()
            == 0.3 * rows
        )
        show([{"rows": rows, **vars(cost), "rate over bare predict": rows / cost.seconds / bare}])


def fit(folder: Path) -> None:
    """Also the other way to use a cluster: fit every shard of the log, and average the models."""
    world, rows = simulate(CRITEO.scenario, audience=200_000), []
    print(world.log.select(pl.col("engaged", "bought").mean()).to_dicts())

    def regret(means: Means) -> float:
        return CRITEO.regret(CRITEO.profit(Chances.of(means)), world.audience_truth)

    for size in (1_000_000, len(world.log)):
        world.log[:size].write_parquet(folder / "log.parquet")
        cost = command("fit", folder / "log.parquet", *ROLE_FLAGS, "--out", folder / "m")
        rows.append(
            {
                "fit": f"{size:,} rows",
                "regret": regret(predict(tl.load(folder / "m"), world.audience)),
                **vars(cost),
            }
        )
        show(rows[-1:])
    start = time.process_time()
    models = [tl.fit(tl.Campaign(part, **ROLES)) for part in world.log.iter_slices(FIT_ROWS - 100_000)]
    cpu, mean = (
        time.process_time() - start,
        np.mean([predict(m, world.audience).values for m in models], axis=0),
    )
    show(
        [
            {
                "fit": f"mean of {len(models)} shards",
                "regret": regret(Means(models[0].quantities, mean)),
                "cpu_seconds": cpu,
            }
        ]
    )


def pairs(folder: Path) -> None:
    world = simulate(Scenario(200_000, 8), audience=100_000)
    ids = {"user": pl.int_range(pl.len()) % 100_000, "item": pl.int_range(pl.len()) * 7 % 1000}
    tl.fit(tl.Campaign(world.log.with_columns(**ids), **ROLES, id="user", item="item"), tl.Auto("fast")).save(
        folder / "m"
    )
    table = world.audience.with_columns(**ids)
    table.select("user", "x1", "x2", "x3", "x4", "x5").write_parquet(folder / "users.parquet")
    table[:1000].select("item", "x0", "x6", "x7").write_parquet(folder / "items.parquet")
    sides = "--users", folder / "users.parquet", "--items", folder / "items.parquet"
    cost = command(
        "plan",
        folder / "m",
        *sides,
        *TERMS,
        "--budget",
        100_000,
        "--per-user",
        3,
        "--out",
        folder / "p.parquet",
    )
    show([{"pairs": 100_000_000, "chosen": len(pl.read_parquet(folder / "p.parquet")), **vars(cost)}])


def main() -> None:
    jobs = {"plan": plan, "fit": fit, "pairs": pairs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    logging.disable()
    for name in parser.parse_args().jobs:
        with tempfile.TemporaryDirectory() as folder:
            jobs[name](Path(folder))


if __name__ == "__main__":
    main()
