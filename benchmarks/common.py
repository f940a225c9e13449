"""What the benchmarks share: running the command with a meter on it, and printing a table."""

import os
import subprocess
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import polars as pl

ROLES = {"treatment": "arm", "engagement": "engaged", "outcome": "bought"}
ROLE_FLAGS = [word for role, column in ROLES.items() for word in (f"--{role}", column)]

# A child starts with its parent's peak memory, so a small process in between takes the reading.
_METER = """import resource, subprocess, sys
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss)
sys.exit(status)"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    gigabytes: float


def command(*words: object) -> Cost:
    start = time.perf_counter()
    call = [sys.executable, "-c", _METER, sys.executable, "-m", "truelift", *map(str, words)]
    done = subprocess.run(call, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    cpu, peak = map(float, done.stdout.split())
    return Cost(time.perf_counter() - start, cpu, peak / (1e9 if sys.platform == "darwin" else 1e6))


def data(name: str) -> str:
    """A file in the folder that TRUELIFT_DATA names."""
    return f"{os.environ['TRUELIFT_DATA']}/{name}"


def show(rows: Iterable[dict[str, Any]] | pl.DataFrame) -> None:
    options: Any = {
        "tbl_formatting": "ASCII_MARKDOWN",
        "tbl_hide_column_data_types": True,
        "float_precision": 3,
    }
    with pl.Config(tbl_rows=-1, tbl_cols=-1, tbl_width_chars=260, tbl_hide_dataframe_shape=True, **options):
        print(pl.DataFrame(rows), flush=True)
