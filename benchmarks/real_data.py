"""Held-out policy value on real experiments, beside each peer, over repeated splits.

Each method ranks the held-out rows by uplift and sends to the top 30%. All are valued by the same
doubly robust scores. The paired error has Nadeau and Bengio's correction for overlapping splits.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from common import data, show
from peers import NEEDS_ENGAGEMENT, PEERS, Trees, matrices

import truelift as tl

SPLITS, HELD_OUT = 12, 0.3


def experiments() -> Iterator[tuple[str, pl.DataFrame]]:
    mail = pl.read_csv(data("hillstrom.csv"), infer_schema_length=None)
    for arm in ("Womens", "Mens"):
        two = mail.filter(pl.col("segment").is_in(["No E-Mail", f"{arm} E-Mail"]))
        yield (
            f"Hillstrom, {arm}",
            two.select(*mail.columns[:8], t=pl.col("segment") != "No E-Mail", y="visit"),
        )
    staff = pl.read_csv(data("wellness/online_surveys.csv"), infer_schema_length=None).drop_nulls(
        "everscreen_0717"
    )
    roles = {"t": "treat", "c": pl.col("hra_c_yr1").fill_null(0), "y": "everscreen_0717"}
    yield "Wellness survey", staff.select("male", "age50", "age37_49", "white", "^.*_0716$", **roles)


def values(log: pl.DataFrame, seed: int) -> dict[str, float]:
    rng, engagement = np.random.default_rng(seed), "c" in log.columns
    held = rng.random(len(log)) < HELD_OUT
    train, test = log.filter(~held), log.filter(held)
    t, c, y = (train[name].to_numpy().astype(int) for name in ("t", "c" if engagement else "t", "y"))
    x, new = matrices(train, test.drop("t", "c", "y", strict=False), [y])
    campaign = tl.Campaign(train, treatment="t", outcome="y", engagement="c" if engagement else None)
    uplifts = {"truelift": tl.score(tl.fit(campaign), test)["uplift"].to_numpy()}
    uplifts |= {
        name: peer(x, t, y, new, c=c)
        for name, peer in PEERS.items()
        if engagement or name != NEEDS_ENGAGEMENT
    }
    share, residual = log["t"].to_numpy().mean(), test["y"].to_numpy() - Trees().fit(x, y).predict(new)
    scores, luck = (
        residual * np.where(test["t"].to_numpy(), 1 / share, -1 / (1 - share)),
        rng.random(len(test)),
    )
    return {
        name: 1000 * scores[np.lexsort((luck, -own))[: int(0.3 * len(own))]].sum() / len(own)
        for name, own in uplifts.items()
    }


def main() -> None:
    rows: list[dict[str, Any]] = []
    for name, log in experiments():
        found = pl.DataFrame(values(log, seed) for seed in range(SPLITS))
        for peer in found.columns[1:]:
            gap = (found["truelift"] - found[peer]).to_numpy()
            error = gap.std(ddof=1) * (1 / SPLITS + HELD_OUT / (1 - HELD_OUT)) ** 0.5
            rows.append(
                {
                    "data": name,
                    "truelift": found["truelift"].mean(),
                    "peer": peer,
                    "lead": gap.mean(),
                    "error": error,
                }
            )
    print("Extra outcomes per 1,000 held-out rows")
    show(rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
