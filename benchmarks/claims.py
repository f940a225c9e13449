"""The claims audit: how often the whole job says something false, on campaigns whose truth is known.

    python benchmarks/claims.py                  # every design, 200 seeds
    python benchmarks/claims.py waves --seeds 20

It exits with 1 if any rate is beyond its target by more than chance allows.
"""

import argparse
import logging
import multiprocessing
import os
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import designs
import polars as pl
from common import show
from designs import EFFECTS, Terms, World
from outcome_designs import OUTCOME_DESIGNS
from scipy.stats import binom
from weekly_designs import WEEKLY_DESIGNS

import truelift as tl
from truelift.job import Job
from truelift.reporting.summary import Summary
from truelift.tables.table import open_table

DESIGNS = designs.DESIGNS | OUTCOME_DESIGNS | WEEKLY_DESIGNS
_CHANCE = 0.001  # That one rate misses its target by luck. There are about a hundred.
# Under one control buyer is expected among the rows sent to. An interval that is safe when there is none, as
# there mostly is, cannot come out at exactly 95%.
_TOO_FEW_EVENTS = {"thin control"}


def trial(task: tuple[str, str, int, str]) -> list[dict[str, Any]]:
    """One log and one fit, then each of its design's plans, in the steps that `run` takes."""
    name, effect, seed, effort = task
    world, job, rows = DESIGNS[name].simulate(effect, seed), None, []
    for plan, terms in DESIGNS[name].plans.items():
        row = {"design": f"{name}, {plan}".strip(", "), "effect": effect, "seed": seed}
        try:
            incentive = world.incentive(terms)
            job = job or Job.fitted(
                world.campaign, incentive, open_table(world.audience), tl.Auto(effort), seed
            )
            summary = job.conclude(incentive, terms.budget, terms.holdout, terms.explore)
            rows.append(row | {"refused": None} | against_truth(summary, world, terms))
        except tl.InputError as error:
            rows.append(row | {"refused": str(error)})
    return rows


def against_truth(summary: Summary, world: World, terms: Terms) -> dict[str, Any]:
    """Coverage and spend are of the plan that was judged, even where the verdict withdrew it."""
    truth = world.truth(terms)
    plan, labels = summary.judged, truth.offers
    assert plan is not None
    offer = plan["offer"].replace_strict(labels, range(1, len(labels) + 1), default=0).to_numpy()
    profits, chosen = truth.profit, (offer > 0, offer[offer > 0] - 1)
    earned, bill = profits[chosen].sum(), truth.bill[chosen].sum()
    planned = plan.sent - plan.explored
    at_random = (planned * profits.mean(axis=0).max()) + plan.explored * profits.mean()
    if terms.budget.spend and plan.policy.rule.cutoff.shadow_price:  # The rival then has the same spend.
        at_random = bill * (profits.sum(axis=0) / truth.bill.sum(axis=0).clip(min=1e-9)).max()
    claimed, (least, most) = summary.evaluation.profit * summary.scale, plan.spend_range
    tolerance, budget = 1e-6 * len(offer), terms.budget.spend
    binding = budget and plan.policy.rule.cutoff.shadow_price > 0
    if (groups := terms.budget.group_spend) and plan.spend > 0.99 * sum(groups.values()):
        binding, budget = True, sum(groups.values())
    read = dict.fromkeys(("readout_covered", "readout_promise_covered", "readout_claims_profit"))
    if terms.holdout and world.played and plan.sent > 200:
        found = tl.readout(summary.model, plan, world.played(offer), world.incentive(terms))
        covered = [one.low <= earned <= one.high for one in (found.profit, found.promised)]
        read = dict(zip(read, [*covered, found.verdict == "paid"], strict=True))
    harm, harm_covered, harm_over_limit = None if truth.harm is None else truth.harm[chosen].sum(), None, None
    for name, held_out in summary.evaluation.guardrails.items() if plan.sent else ():
        harm_covered = held_out.low <= harm / summary.scale <= held_out.high
        if name in terms.budget.guardrail_limits and plan.policy.rule.valuation.prices.by_total[-1]:
            harm_over_limit = harm / terms.budget.guardrail_limits[name]
    return read | {
        "harm_covered": harm_covered,
        "harm_over_limit": harm_over_limit,
        "profit_is_nil": earned <= tolerance,
        "claims_profit": summary.verdict == "send",
        "targeting_is_nil": earned - at_random <= tolerance or earned <= tolerance,
        "claims_targeting": summary.evaluation.targeting_pays,
        "profit_too_high": claimed.low > earned + tolerance if plan.sent else None,
        "profit_too_low": claimed.high < earned - tolerance if plan.sent else None,
        "spend_covered": least <= bill <= most if most > least else None,
        "bill_over_budget": bill / budget if binding else None,
        "risk": terms.budget.overspend_risk,
    }


def rates(runs: pl.DataFrame, by: list[str]) -> pl.DataFrame:
    """Each rate, with the number of runs that it is a share of."""
    shares = {
        "refused": pl.col("refused").is_not_null(),
        "false_profit": pl.when("profit_is_nil").then("claims_profit"),
        "false_targeting": pl.when("targeting_is_nil").then("claims_targeting"),
        "true_profit_found": pl.when(~pl.col("profit_is_nil")).then("claims_profit"),
        "profit_too_high": pl.col("profit_too_high"),
        "profit_covered": ~(pl.col("profit_too_high") | pl.col("profit_too_low")),
        "spend_covered": pl.col("spend_covered"),
        "harm_covered": pl.col("harm_covered"),
        "readout_covered": pl.col("readout_covered"),
        "readout_promise_covered": pl.col("readout_promise_covered"),
        "readout_false_profit": pl.when("profit_is_nil").then("readout_claims_profit"),
        "overspent": pl.when(pl.col("risk").is_not_null()).then(pl.col("bill_over_budget") > 1),
    }
    real_spend = pl.when(pl.col("risk").is_null()).then("bill_over_budget")
    return runs.group_by(by, maintain_order=True).agg(
        *(share.mean().alias(name) for name, share in shares.items()),
        *(share.count().alias(f"{name}_of") for name, share in shares.items()),
        real_harm=pl.mean("harm_over_limit"),
        real_spend=real_spend.mean(),
        real_spend_error=real_spend.std() / real_spend.count().sqrt(),
    )


def misses(table: pl.DataFrame) -> Iterator[str]:
    """Each rate that is beyond its target. Coverage can also miss by being too high."""
    ceilings = {"refused": 0.01, "false_profit": 0.025, "false_targeting": 0.025, "profit_too_high": 0.025}
    exact = {"profit_covered": 0.95, "spend_covered": 0.95, "harm_covered": 0.95, "overspent": 0.05}
    ceilings["readout_false_profit"] = 0.025
    exact |= {"readout_covered": 0.95, "readout_promise_covered": 0.95}
    for row in table.to_dicts():
        for name, target in (ceilings | exact).items():
            if runs := row[f"{name}_of"]:
                least, most = binom.ppf([_CHANCE * (name in exact), 1 - _CHANCE], runs, target)
                most = runs if row["design"] in _TOO_FEW_EVENTS and name == "profit_covered" else most
                if not least <= round(row[name] * runs) <= most:
                    yield f"{row['design']}: {name} is {row[name]:.1%} of {runs}, against {target:.1%}"
        if row["real_spend_error"] and abs(row["real_spend"] - 1) > 0.03 + 2 * row["real_spend_error"]:
            yield f"{row['design']}: real spend is {row['real_spend']:.1%} of the budget"


def audit(names: list[str], seeds: range, workers: int = 1, effort: str = "normal") -> pl.DataFrame:
    """Each seed is run with no effect, and with one, which is constant and varied by turns."""
    null, *real = EFFECTS
    pairs = product(names, seeds)
    tasks = [(name, effect, seed, effort) for name, seed in pairs for effect in (null, real[seed % 2])]
    if workers == 1:
        trials = list(map(trial, tasks))
    else:
        os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "1")
        with multiprocessing.get_context("spawn").Pool(workers, logging.disable) as pool:
            trials = pool.map(trial, tasks, chunksize=6)
    types = dict.fromkeys(("bill_over_budget", "harm_over_limit", "risk"), pl.Float64)
    types |= dict.fromkeys(("spend_covered", "harm_covered"), pl.Boolean)
    types |= dict.fromkeys(
        ("readout_covered", "readout_promise_covered", "readout_claims_profit"), pl.Boolean
    )
    return pl.DataFrame([row for rows in trials for row in rows], infer_schema_length=None).cast(types)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("designs", nargs="*", default=list(DESIGNS))
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--first", type=int, default=1000, help="choose settings on seeds below 1000")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--effort", default="normal")
    parser.add_argument("--by-effect", action="store_true")
    parser.add_argument("--out", type=Path, help="a .parquet file for every run")
    args = parser.parse_args()
    logging.disable()
    runs = audit(args.designs, range(args.first, args.first + args.seeds), args.workers, args.effort)
    if args.out:
        runs.write_parquet(args.out)
    show(rates(runs, ["design", *["effect"] * args.by_effect]).select(pl.exclude("^.*_(of|error)$")))
    found = list(misses(rates(runs, ["design"])))
    print("\n".join([*runs["refused"].drop_nulls().unique().head(5), *found]) or "Every target holds.")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
