"""The incentive paper's experiments, on its benchmark."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.campaign import Campaign
from truelift.display import Block, Shown
from truelift.economics import Cash, Coupon
from truelift.encoding.encoded import EncodedLog
from truelift.encoding.survey import Survey
from truelift.feedback import progress
from truelift.files import PathLike, together, write_text
from truelift.five_strata import STRATA, identify
from truelift.means import OUTCOME, Means
from truelift.models.fitting import method_named
from truelift.models.folds import in_chunks, seeded
from truelift.models.learners import regress
from truelift.policy.allocation import allocate
from truelift.policy.budget import Budget
from truelift.reporting.page import render
from truelift.reproduction import charts as paper_charts
from truelift.reproduction.ratings import Benchmark, build, read_ratings
from truelift.spelling.values import Reading
from truelift.tables.table import Source
from truelift.tables.writing import write_table

COST, BUDGET = 0.4, 0.4
INCENTIVES = {"coupon": Coupon, "cash": Cash}
# Each row of Table 4: the fit that it uses, and what it ranks by.
METHODS = {"Naive": ("cf-or", "purchase")}
for _name in ("OR", "IPS", "DR"):
    METHODS |= {_name: (f"cf-{_name.lower()}", "uplift"), f"CF-{_name}": (f"cf-{_name.lower()}", "profit")}
METHODS["CF-MTL"] = "cf-mtl", "profit"
ABLATIONS = {"CF-MTL w/o L001 L000": (0, 0), "CF-MTL w/o L000": (1, 0), "CF-MTL w/o L001": (0, 1)}


@dataclass(frozen=True, repr=False)
class Reproduction(Shown):
    """The paper's tables, and the data of its figures, by name."""

    tables: dict[str, pl.DataFrame]

    def blocks(self) -> list[Block]:
        def cell(value: Any) -> str:
            if isinstance(value, float):
                return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3f}"
            return f"{value:,}" if isinstance(value, int) else value or ""

        return [
            Block(name, table.columns, [[cell(value) for value in row] for row in table.rows()])
            for name, table in self.tables.items()
            if "sweep" not in name
        ]

    def to_dict(self) -> dict[str, Any]:
        return {name: table.to_dicts() for name, table in self.tables.items()}

    def save(self, folder: PathLike) -> None:
        """A CSV file for each table, and `index.html` with the figures too."""
        with together():
            for name, table in self.tables.items():
                write_table([table], Path(folder) / f"{name}.csv")
            write_text(
                Path(folder) / "index.html", render("reproduction.html", result=self, charts=paper_charts)
            )


def reproduce(
    ratings: Source,
    *,
    labels: str = "code",
    assignment: str = "code",
    preset: str = "paper",
    device: str = "auto",
    seed: int = 0,
    reading: Reading | None = None,
) -> Reproduction:
    """Build the benchmark from ratings, fit each method once on the training pairs, and judge it.

    With the `paper` preset the networks are the authors', and every method fills the budget as theirs
    do. With `default` they are ours, and nothing is sent at a predicted loss. `labels` and `assignment`
    are `code` or `text`, and `code` or `random`.
    """
    methods = {
        name: method_named(name, preset, device=device) for name in ("cf-dr", "cf-mtl", "cf-or", "cf-ips")
    }
    full: Any = methods["cf-mtl"]
    for name, kept in ABLATIONS.items():
        methods[name] = replace(
            full, term_weights=(np.array(full.term_weights) * [1, 1, 1, 1, *kept]).tolist()
        )
    benchmark = build(
        read_ratings(ratings, reading), labels=labels, assignment=assignment, device=device, seed=seed
    )
    train, test = benchmark.pairs.filter(~pl.col("test")), benchmark.pairs.filter("test")
    campaign = Campaign(
        train,
        treatment="treated",
        engagement="engaged",
        outcome="bought",
        user="user",
        item="item",
        features=[],
    )
    layout = Survey.of(campaign, seed).layout()
    rows = EncodedLog.of(campaign, layout, surveyed=True).rows
    x = layout.encoder.encode(test, campaign.table.reading)
    ncf: Any = methods["cf-or"]
    sent = in_chunks(
        regress(ncf.learner, layout.encoder, rows.x, (rows.arm > 0)[:, None], rows.weight, seeded(seed)),
        rows.x,
    )
    rows = replace(rows, propensity=np.hstack([1 - sent, sent]))

    with progress("Fitting", len(methods)) as step:

        def predict(name: str) -> Means:
            fitted = methods[name].learn(rows, layout, seeded(seed))
            step(1)
            return fitted.predict(x)

        cells = {name: predict(name) for name in methods}
    return Reproduction(
        _Judge(test["stratum"].to_numpy(), cells, preset == "paper", seed).tables(benchmark, test)
    )


@dataclass(frozen=True)
class _Judge:
    stratum: Array
    cells: dict[str, Means]
    fill: bool
    seed: int

    def result(
        self, method: str, incentive: str, cost: float = COST, budget: float = BUDGET
    ) -> dict[str, Any]:
        """A coupon buyer earns 1, and an incentive that is paid for nothing loses `cost`."""
        fit, ranking = METHODS.get(method, (method, "profit"))
        cells = self.cells[fit]
        profit = INCENTIVES[incentive](margin=1 + cost, cost=cost).money(cells, ["offer"], {}).profit
        score = {"purchase": cells.sent(OUTCOME), "uplift": cells.uplift, "profit": profit}[ranking]
        sent = self.stratum[allocate(score + 3 * self.fill, Budget(share=budget), seed=self.seed) > 0]
        positive = int((sent == "coupon_buyer").sum())
        negative = int(np.isin(sent, ["always_buyer", "coupon_taker"][: 1 + (incentive == "cash")]).sum())
        return {
            "positive": positive,
            "negative": negative,
            "neutral": len(sent) - positive - negative,
            "reward": positive - cost * negative,
        }

    def performance(self, incentive: str) -> pl.DataFrame:
        """A counterfactual method's improvement is over its twin, and CF-MTL's over the best of the three."""
        rows = {method: self.result(method, incentive) for method in METHODS}
        rivals = {f"CF-{name}": rows[name]["reward"] for name in ("OR", "IPS", "DR")}
        rivals["CF-MTL"] = max(rivals.values())
        gains = {name: (rows[name]["reward"] - rival) / abs(rival) for name, rival in rivals.items() if rival}
        return pl.DataFrame(
            [{"method": name, **row, "relative_improvement": gains.get(name)} for name, row in rows.items()]
        )

    def sweep(self, setting: str, values: list[float]) -> pl.DataFrame:
        return pl.DataFrame(
            {
                "incentive": incentive,
                "method": method,
                setting: value,
                "reward": self.result(method, incentive, **{setting: value})["reward"],
            }
            for incentive in INCENTIVES
            for method in ("Naive", "DR", "CF-MTL")
            for value in values
        )

    def tables(self, benchmark: Benchmark, test: pl.DataFrame) -> dict[str, pl.DataFrame]:
        predicted = test.with_columns(
            **{name: share[:, 0] for name, share in identify(self.cells["cf-mtl"]).items()}
        )
        kinds = {"user": ("buyers", "frequent"), "item": ("items", "popular")}
        for side, (column, word) in kinds.items():
            sales = benchmark.pairs.group_by(side).agg(pl.col("bought").sum())
            name = (
                pl.when(pl.col("bought") > pl.col("bought").median())
                .then(pl.lit(word))
                .otherwise(pl.lit(f"non-{word}"))
            )
            predicted = predicted.join(sales.select(side, name.alias(column)), side)
        summary = {name: getattr(benchmark, name) for name in ("users", "items", "interactions")}
        return {
            "table3-data": pl.DataFrame([summary | {"pairs": len(benchmark.pairs), "test_pairs": len(test)}]),
            **{f"table4-{incentive}": self.performance(incentive) for incentive in INCENTIVES},
            "table5-6-ablations": pl.DataFrame(
                {
                    "method": method,
                    **{incentive: self.result(method, incentive)["reward"] for incentive in INCENTIVES},
                }
                for method in (*ABLATIONS, "CF-MTL")
            ),
            "table7-8-confusion": predicted.group_by("stratum")
            .agg(pl.col(STRATA).mean())
            .sort(pl.col("stratum").cast(pl.Enum(STRATA))),
            "figure3-cost-sweep": self.sweep("cost", [step / 10 for step in range(9)]),
            "figure4-budget-sweep": self.sweep("budget", [step / 10 for step in range(1, 7)]),
            "figure5-6-groups": predicted.group_by("buyers", "items")
            .agg(pl.col(STRATA).mean())
            .sort("buyers", "items", descending=[False, True]),
        }
