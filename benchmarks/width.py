"""CPU seconds for each command, and for its Python call, by rows and features. Logs are simulated."""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import ROLE_FLAGS, ROLES, command, show

import truelift as tl
from truelift.datasets.simulator import Scenario, simulate

TERMS = "--margin", 1, "--cost", 0.3, "--budget", "30%"
COUPON, BUDGET = tl.Coupon(margin=1, cost=0.3), tl.Budget(share=0.3)


def measure(rows: int, features: int, folder: Path, only: list[str] | None) -> list[dict[str, Any]]:
    """The log is its own audience. A Python call starts from the file too, with the imports done."""
    log, saved, out = folder / "log.parquet", folder / "m.truelift", folder / "out.parquet"
    simulate(Scenario(rows, features), audience=0).log.write_parquet(log)
    steps: dict[str, tuple[tuple[Any, ...], Callable[[], Any]]] = {
        "fit": ((log, *ROLE_FLAGS, "--out", saved), lambda: tl.fit(tl.Campaign(log, **ROLES))),
        "score": ((saved, log, "--out", out), lambda: tl.score(tl.load(saved), log, out=out)),
        "plan": (
            (saved, log, *TERMS, "--out", out),
            lambda: tl.plan(tl.load(saved), log, COUPON, BUDGET).save(out),
        ),
        "evaluate": ((saved, log, *TERMS), lambda: tl.evaluate(tl.load(saved), log, COUPON, BUDGET)),
        "report": (
            (saved, log, *TERMS, "--out", folder / "r.html"),
            lambda: tl.report(tl.load(saved), log, COUPON, BUDGET).html(),
        ),
        "strata": ((log, *ROLE_FLAGS), lambda: tl.strata(tl.Campaign(log, **ROLES))),
        "run": (
            (log, *ROLE_FLAGS, *TERMS, "--out", folder / "run"),
            lambda: tl.run(tl.Campaign(log, **ROLES), COUPON, BUDGET).save(folder / "run"),
        ),
    }
    shell: dict[str, Any] = {"rows": rows, "features": features, "through": "command"}
    python, peak = shell | {"through": "Python"}, 0.0
    for name, (words, call) in steps.items():
        if only and name not in only:
            continue
        cost, start = command(name, *words), time.process_time()
        call()
        shell[name], python[name], peak = (
            cost.cpu_seconds,
            time.process_time() - start,
            max(peak, cost.gigabytes),
        )
    return [shell | {"peak GB": peak}, python]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[1000, 100_000, 2_000_000])
    parser.add_argument("--features", nargs="+", type=int, default=[20, 300])
    parser.add_argument("--steps", nargs="+", help="fit, and any others")
    args = parser.parse_args()
    logging.disable()
    print(f"--help: {command('--help').seconds:.2f} s")
    for rows in args.rows:
        for features in args.features:
            with tempfile.TemporaryDirectory() as folder:
                show(measure(rows, features, Path(folder), args.steps))


if __name__ == "__main__":
    main()
