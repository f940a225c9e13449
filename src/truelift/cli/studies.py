"""Commands that explain a plan, test it, and prepare the next one."""

from pathlib import Path
from typing import Annotated

import truelift as tl
from truelift.cli import flags as f
from truelift.cli.app import command, show, wrote
from truelift.files import refuse_overwrite, write_text


@command("rules model.truelift log.csv --margin 20 --cost 5 --budget 30% --sql rules.sql")
def rules(
    judged: f.EvaluationFlags,
    depth: Annotated[int, f.flag("N", "The most conditions in a rule. Default: 3.")] = 3,
    sql: Annotated[Path | None, f.flag("FILE", "Write the rules as a query.", "--sql")] = None,
    table: Annotated[str, f.flag("NAME", "The query's table. Default: audience.")] = "audience",
    dialect: Annotated[
        str, f.flag("NAME", "standard (default), bigquery, duckdb, mysql, postgres, snowflake or spark.")
    ] = "standard",
    audience_as_of: f.AudienceAsOf = None,
    as_json: f.Json = False,
) -> None:
    """The plan as a few readable segments, and who is in each stratum."""
    refuse_overwrite([sql], [judged.model, judged.log])
    found = tl.rules(*judged.parsed(), depth=depth, seed=judged.seed)
    if sql:
        write_text(sql, (found.at(audience_as_of) if audience_as_of else found).sql(table, dialect) + "\n")
        wrote(sql)
    show(found, as_json)


@command("diagnose model.truelift log.csv --margin 20 --cost 5 --budget 30%")
def diagnose(judged: f.EvaluationFlags, as_json: f.Json = False) -> None:
    """Test the assumptions, balance, overlap and calibration."""
    show(tl.diagnose(*judged.parsed(), seed=judged.seed), as_json)


@command("explain model.truelift customers.csv --margin 20 --cost 5 --out reasons.csv")
def explain(
    model: f.ModelFile,
    money: f.MoneyFlags,
    reading: f.AudienceFlags,
    audience: Annotated[
        str | None, f.Argument(metavar="[AUDIENCE]", help="Rows to give reasons for.")
    ] = None,
    out: Annotated[
        str | None, f.flag("FILE", "A table of each row's reasons, or an .html page of curves.")
    ] = None,
    replace: f.Replacing = False,
    as_json: f.Json = False,
) -> None:
    """Which features drive profit and uplift, and why each row is scored as it is."""
    from truelift.reporting.other_pages import save_explanation

    refuse_overwrite([out], [model, audience])
    found = tl.explain(tl.load(model), money.parsed(), audience, **reading.options())
    if out:
        save_explanation(found, tl.Replace(out) if replace else out)
        wrote(out)
    show(found, as_json)


@command("compare log.csv --treatment sent --outcome bought --margin 20 --cost 5 --budget 30% --score rfm")
def compare(
    roles: f.CampaignFlags,
    terms: f.TermsFlags,
    score: Annotated[f.Texts, f.flag("COL", "A column to rank by, highest first. Repeatable.")] = None,
    send: Annotated[f.Texts, f.flag("COL", "A column of decisions. Repeatable.")] = None,
    model: f.Reuse = None,
    seed: f.Seed = 0,
    as_json: f.Json = False,
) -> None:
    """Judge another tool's scores, or a business rule, on the same log."""
    campaign, fitted = roles.campaign(), tl.load(model) if model else None
    found = tl.compare(
        campaign, *terms.parsed(), scores=score or (), sends=send or (), model=fitted, seed=seed
    )
    show(found, as_json)


@command("power --base-rate 5% --uplift 1% --precision 0.25%")
def power(
    base_rate: Annotated[str, f.flag("5%", "The share who buy without an offer.")],
    uplift: Annotated[str, f.flag("1%", "The expected rise in that share.")] = "0",
    precision: Annotated[str | None, f.flag("0.5%", "Half the width of the interval wanted.")] = None,
    rows: Annotated[int | None, f.flag("N", "The rows at hand.")] = None,
    holdout: Annotated[str | None, f.flag("10%", "Fix the holdout. Default: the best one.")] = None,
    offers: Annotated[int, f.flag("N", "How many offers are tested.")] = 1,
    margin: Annotated[float | None, f.flag("NUMBER", "Measure profit a send, in place of uplift.")] = None,
    cost: Annotated[float, f.flag("NUMBER", "The offer's face value.")] = 0.0,
    redemption: Annotated[str | None, f.flag("3%", "The share of those sent who are paid.")] = None,
    as_json: f.Json = False,
) -> None:
    """How many rows, and what holdout, a precision needs."""
    shares = f.numbers(uplift=uplift, precision=precision, holdout=holdout, redemption=redemption)
    incentive = None if margin is None else tl.Coupon(margin=margin, cost=cost)
    show(
        tl.power(f.number(base_rate, "--base-rate"), **shares, rows=rows, offers=offers, incentive=incentive),
        as_json,
    )


@command("fetch hillstrom")
def fetch(
    name: Annotated[str, f.Argument(metavar="NAME", help="hillstrom, criteo, ml-1m or ml-100k.")],
) -> None:
    """Download public data, check it, and print its path."""
    print(tl.fetch(name))
