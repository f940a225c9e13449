"""The incentive paper's experiments, on its benchmark."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import cast

import numpy as np
import polars as pl

from truelift.accounts import Accounts
from truelift.arrays import Array
from truelift.campaigns.campaign import Campaign
from truelift.display import Block, Shown
from truelift.economics import Cash, Coupon
from truelift.encoding.encoded import EncodedLog
from truelift.encoding.survey import Survey
from truelift.feedback import progress
from truelift.files import PathLike, together, write_text
from truelift.five_strata import STRATA, identify
from truelift.means import OUTCOME, YES_OR_NO, Means
from truelift.menu import Menu
from truelift.models.estimators import CFOR
from truelift.models.fitting import method_named
from truelift.models.folds import in_chunks, seeded
from truelift.models.learners import regress
from truelift.models.model import Fold
from truelift.models.neural.methods import CFMTL
from truelift.policy.anyones import allocate
from truelift.policy.budget import Budget
from truelift.reporting.markup import render
from truelift.reproduction import charts as paper_charts
from truelift.reproduction.ratings import Benchmark, build, read_ratings
from truelift.spelling.values import Reading
from truelift.tables.table import Source
from truelift.tables.writing import write_table

COST, BUDGET = 0.4, 0.4
INCENTIVES = {"coupon": Coupon, "cash": Cash}
# Each row of Table 4: the fit that it uses, and what it ranks by.
METHODS = {
    "Naive": ("cf-or", "purchase"),
    "OR": ("cf-or", "uplift"),
    "CF-OR": ("cf-or", "profit"),
    "IPS": ("cf-ips", "uplift"),
    "CF-IPS": ("cf-ips", "profit"),
    "DR": ("cf-dr", "uplift"),
    "CF-DR": ("cf-dr", "profit"),
    "CF-MTL": ("cf-mtl", "profit"),
}
ABLATIONS = {"CF-MTL w/o L001 L000": (0, 0), "CF-MTL w/o L000": (1, 0), "CF-MTL w/o L001": (0, 1)}


@dataclass(frozen=True, repr=False)
class Reproduction(Shown):
    """The paper's tables, and the data of its figures, by name."""

    tables: dict[str, pl.DataFrame]

    def blocks(self) -> list[Block]:
        def cell(value: float | str | None) -> str:
            if isinstance(value, float):
                return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3f}"
            return f"{value:,}" if isinstance(value, int) else value or ""

        return [
            Block(name, table.columns, [[cell(value) for value in row] for row in table.rows()])
            for name, table in self.tables.items()
            if "sweep" not in name
        ]

    def to_dict(self) -> dict[str, object]:
        return {name: table.to_dicts() for name, table in self.tables.items()}

    def save(self, folder: PathLike) -> None:
        """A CSV file for each table, and `index.html` with the figures too."""
        with together():
            for name, table in self.tables.items():
                write_table([table], Path(folder) / f"{name}.csv")
            page = render("reproduction.html", result=self, charts=paper_charts)
            write_text(Path(folder) / "index.html", page)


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
    """Rerun the incentive paper's experiments on a benchmark built from ratings. It needs torch.

    Args:
        ratings: A MovieLens, Yelp or KuaiRec file, or a table of `user`, `item` and `rating`.
        labels: `code` makes the higher-scoring halves coupon buyers and never buyers, as the published
            code and tables do. `text` makes them always buyers and never takers, as the paper says.
        assignment: `code` draws treatment from the same ratings, which leaks the stratum. `random` is a coin.
        preset: `paper` uses the authors' networks, and every method fills the budget. `default` uses
            truelift's, and sends nothing at a predicted loss.
        device: `auto`, `cpu`, `cuda` or `mps`.
        seed: Sets every draw.
        reading: How to read an awkward file.

    Returns:
        The paper's tables and the data of its figures, in `tables`. `save(folder)` writes them.

    Examples:
        >>> tl.reproduce(tl.fetch("ml-100k")).save("paper")  # doctest: +SKIP
    """
    methods = {
        name: method_named(name, preset, device=device) for name in ("cf-dr", "cf-mtl", "cf-or", "cf-ips")
    }
    full = cast(CFMTL, methods["cf-mtl"])
    for name, kept in ABLATIONS.items():
        weights = np.array(full.term_weights) * [1, 1, 1, 1, *kept]
        methods[name] = replace(full, term_weights=weights.tolist())
    rated = read_ratings(ratings, reading)
    benchmark = build(rated, labels=labels, assignment=assignment, device=device, seed=seed)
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
    learner, treated = cast(CFOR, methods["cf-or"]).learner, (rows.arm > 0)[:, None]
    sent = in_chunks(regress(learner, layout.encoder, rows.x, treated, rows.weight, seeded(seed)), rows.x)
    rows = replace(rows, propensity=np.hstack([1 - sent, sent]))

    means = {}
    with progress("Fitting", len(methods)) as step:
        for name, method in methods.items():
            means[name] = Means(YES_OR_NO, in_chunks(Fold(method.learn(rows, layout, seeded(seed))), x))
            step(1)
    evaluator = _RewardEvaluator(test["stratum"].to_numpy(), means, preset == "paper", seed)
    return Reproduction(evaluator.tables(benchmark, test))


@dataclass(frozen=True)
class _RewardEvaluator:
    """What each method's sends earn on the test pairs, whose strata are known."""

    stratum: Array
    means: dict[str, Means]
    fill_budget: bool
    seed: int

    def result(
        self, method: str, incentive: str, cost: float = COST, budget: float = BUDGET
    ) -> dict[str, float]:
        """A coupon buyer earns 1, and an incentive that is paid for nothing loses `cost`."""
        fit, ranking = METHODS.get(method, (method, "profit"))
        means = self.means[fit]
        profit = (
            Accounts(INCENTIVES[incentive](margin=1 + cost, cost=cost), Menu(["offer"]))
            .money(means, {})
            .profit
        )
        score = {"purchase": means.sent(OUTCOME), "uplift": means.uplift, "profit": profit}[ranking]
        if self.fill_budget:
            score = score + 3  # Now every pair looks worth a send.
        sent = self.stratum[allocate(score, Budget(share=budget), seed=self.seed) > 0]
        wasted = ["always_buyer", "coupon_taker"] if incentive == "cash" else ["always_buyer"]
        positive, negative = int((sent == "coupon_buyer").sum()), int(np.isin(sent, wasted).sum())
        counts = {"positive": positive, "negative": negative, "neutral": len(sent) - positive - negative}
        return {**counts, "reward": positive - cost * negative}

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
        rows = []
        for incentive, method, value in product(INCENTIVES, ("Naive", "DR", "CF-MTL"), values):
            reward = self.result(method, incentive, **{setting: value})["reward"]
            rows.append({"incentive": incentive, "method": method, setting: value, "reward": reward})
        return pl.DataFrame(rows)

    def tables(self, benchmark: Benchmark, test: pl.DataFrame) -> dict[str, pl.DataFrame]:
        shares = identify(self.means["cf-mtl"])
        predicted = test.with_columns(**{name: share[:, 0] for name, share in shares.items()})
        above_median = pl.col("bought") > pl.col("bought").median()
        for side, column, word in (("user", "buyers", "frequent"), ("item", "items", "popular")):
            sales = benchmark.pairs.group_by(side).agg(pl.col("bought").sum())
            group = pl.when(above_median).then(pl.lit(word)).otherwise(pl.lit(f"non-{word}"))
            predicted = predicted.join(sales.select(side, group.alias(column)), side)
        summary = {name: getattr(benchmark, name) for name in ("users", "items", "interactions")}
        ablations = [
            {"method": method, **{kind: self.result(method, kind)["reward"] for kind in INCENTIVES}}
            for method in (*ABLATIONS, "CF-MTL")
        ]
        confusion = predicted.group_by("stratum").agg(pl.col(STRATA).mean())
        groups = predicted.group_by("buyers", "items").agg(pl.col(STRATA).mean())
        return {
            "table3-data": pl.DataFrame([summary | {"pairs": len(benchmark.pairs), "test_pairs": len(test)}]),
            **{f"table4-{incentive}": self.performance(incentive) for incentive in INCENTIVES},
            "table5-6-ablations": pl.DataFrame(ablations),
            "table7-8-confusion": confusion.sort(pl.col("stratum").cast(pl.Enum(STRATA))),
            "figure3-cost-sweep": self.sweep("cost", [step / 10 for step in range(9)]),
            "figure4-budget-sweep": self.sweep("budget", [step / 10 for step in range(1, 7)]),
            "figure5-6-groups": groups.sort("buyers", "items", descending=[False, True]),
        }
