"""CPU time and memory beside an earlier commit, with the same saved model. The tables are simulated."""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

import polars as pl
from common import ROLE_FLAGS, command, show

from truelift.datasets.simulator import Scenario, simulate

TERMS = "--margin", 1, "--cost", 0.3, "--budget", "30%"
ROOT = Path(__file__).parents[1]


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="e04098d")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    source = subprocess.run(["git", "archive", args.commit, "src"], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=source.stdout, check=True)
    versions = {args.commit: folder / "src", "now": ROOT / "src"}
    world, model = simulate(Scenario(1_000_000, 20), audience=2_000_000), folder / "m.truelift"
    world.log.write_parquet(log := folder / "log.parquet")
    world.audience.write_parquet(audience := folder / "audience.parquet")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPATH"] = str(versions[args.commit])
    command("fit", log, *ROLE_FLAGS, "--out", model)

    jobs, runs = {"plan": (audience, "out.parquet"), "report": (log, "out.html")}, []
    for _ in range(args.repeats):
        for version, path in versions.items():
            os.environ["PYTHONPATH"] = str(path)
            for job, (table, out) in jobs.items():
                cost = command(job, model, table, *TERMS, "--out", folder / out)
                runs.append({"job": job, "version": version, **vars(cost)})
    show(pl.DataFrame(runs).group_by("job", "version").median().sort("job", "version"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
