"""The main job, and each of its steps."""

from pathlib import Path
from typing import Annotated

from typer import Option

import truelift as tl
from truelift.cli import flags as f
from truelift.cli.app import command, show, wrote
from truelift.files import refuse_overwrite, together

_ROLES = "log.csv --treatment sent --engagement redeemed --outcome bought --id customer"
_TERMS = "--margin 20 --cost 5 --budget 30%"


@command("demo --out truelift-demo")
def demo(
    out: Annotated[Path, f.flag("DIR", "Default: truelift-demo.")] = Path("truelift-demo"),
    weekly: Annotated[
        bool, Option("--weekly", help="Write shop.db, the tables of a weekly campaign.")
    ] = False,
    play: Annotated[
        str | None, f.flag("PLAN", "With --weekly: add a week in which this plan is sent.")
    ] = None,
) -> None:
    """Run the main job on a simulated shop, beside the known truth."""
    from truelift.cli.demo import run_demo, write_warehouse

    if weekly or play:
        write_warehouse(out, play)
    else:
        run_demo(out)


@command(f"run {_ROLES} {_TERMS} --audience customers.csv --out results")
def run(
    roles: f.CampaignFlags,
    terms: f.TermsFlags,
    out: Annotated[Path, f.flag("DIR", "Gets the model, report, summary and send list.")],
    method: f.MethodFlags,
    experiment: f.ExperimentFlags,
    audience: Annotated[str | None, f.flag("FILE", "The rows to choose from. Default: the log's.")] = None,
    audience_as_of: f.AudienceAsOf = None,
    accept_shift: f.AcceptShift = False,
    currency: f.Currency = "",
    detail: f.Detail = False,
    seed: f.Seed = 0,
) -> None:
    """The main job: a send list, its proven profit and a report."""
    from truelift.job import OUTPUTS

    if "#" in str(out) and ":/" in str(out):
        raise tl.InputError(
            "`run` writes a folder. For a plan in a database, give `plan` its model and --out."
        )
    (incentive, budget), chosen, shares = terms.parsed(), method.chosen(), f.numbers(**vars(experiment))
    refuse_overwrite([out, *(out / name for name in OUTPUTS)], [roles.log, audience])
    result = tl.run(
        roles.campaign(),
        incentive,
        budget,
        audience=audience,
        method=chosen,
        audience_as_of=audience_as_of,
        accept_shift=accept_shift,
        currency=currency,
        seed=seed,
        **shares,
    )
    result.save(out)
    print(result.detail if detail else result)
    wrote(*(out / name for name in result.outputs))


@command(f"fit {_ROLES} --out model.truelift")
def fit(
    roles: f.CampaignFlags,
    out: Annotated[Path, f.flag("MODEL", "The model file to write.")],
    method: f.MethodFlags,
    seed: f.Seed = 0,
) -> None:
    """Learn how people respond, and save the model."""
    chosen, campaign = method.chosen(), roles.campaign()
    refuse_overwrite([out], campaign.table.paths)
    model = tl.fit(campaign, chosen, seed=seed)
    model.save(out)
    print(model)
    wrote(out)


@command("score model.truelift customers.csv --out scores.csv")
def score(
    model: f.ModelFile, audience: f.Audience, to: f.OutTable, money: f.MoneyFlags, reading: f.AudienceFlags
) -> None:
    """Each row's strata, uplift and rates; with --margin, its profit too."""
    out = to.checked(model, audience)
    tl.score(tl.load(model), audience, money.if_given(), out=out, **reading.options())
    wrote(out)


@command(f"plan model.truelift customers.csv {_TERMS} --out plan.csv")
def plan(
    model: f.ModelFile,
    terms: f.TermsFlags,
    to: f.OutTable,
    experiment: f.ExperimentFlags,
    reading: f.AudienceFlags,
    audience: Annotated[str | None, f.Argument(metavar="AUDIENCE", help="The rows to choose from.")] = None,
    users: Annotated[
        str | None, f.flag("FILE", "With --items, in place of AUDIENCE: all their pairs.")
    ] = None,
    items: Annotated[str | None, f.flag("FILE", "The items to pair with --users.")] = None,
    freeze: Annotated[Path | None, f.flag("FILE", "Also write the cut-offs as a policy file.")] = None,
    seed: f.Seed = 0,
    as_json: f.Json = False,
) -> None:
    """Choose who gets which offer, within a budget."""
    out = to.checked(model, audience, users, items)
    (incentive, budget), shares, options = terms.parsed(), f.numbers(**vars(experiment)), reading.options()
    if audience and not (users or items):
        chosen = tl.plan(tl.load(model), audience, incentive, budget, seed=seed, **shares, **options)
    elif users and items and not (audience or any(shares.values())):
        chosen = tl.plan_pairs(tl.load(model), users, items, incentive, budget, seed=seed, **options)
    else:
        raise tl.InputError("Give an AUDIENCE, or else --users and --items without --holdout or --explore.")
    with together():
        if freeze:
            refuse_overwrite([freeze], [model, *chosen.source.paths])
            chosen.freeze().save(freeze)
        chosen.save(out)
    show(chosen, as_json)
    wrote(out, freeze)


@command("decide offer.policy arrivals.csv --out decisions.csv")
def decide(
    policy: Annotated[Path, f.Argument(metavar="POLICY", help="A file written by plan --freeze.")],
    audience: f.Audience,
    to: f.OutTable,
    reading: f.AudienceFlags,
) -> None:
    """Decide on each row by itself, with a frozen policy."""
    out = to.checked(policy, audience)
    tl.load_policy(policy).apply(audience, out=out, **reading.options())
    wrote(out)


@command(f"evaluate model.truelift log.csv {_TERMS}")
def evaluate(judged: f.EvaluationFlags, as_json: f.Json = False) -> None:
    """Prove a plan's profit on held-out rows."""
    show(tl.evaluate(*judged.parsed(), seed=judged.seed), as_json)


@command(f"report model.truelift log.csv {_TERMS} --out report.html")
def report(
    judged: f.EvaluationFlags,
    out: Annotated[Path, f.flag("FILE.html", "The page to write.")],
    currency: f.Currency = "",
    detail: f.Detail = False,
) -> None:
    """One HTML page for whoever approves the money."""
    refuse_overwrite([out], [judged.model, judged.log])
    page = tl.report(*judged.parsed(), currency=currency, seed=judged.seed)
    page.save(out)
    print(page.detail if detail else page)
    wrote(out)


@command(f"strata {_ROLES} --by region")
def strata(
    roles: f.CampaignFlags,
    by: Annotated[str | None, f.flag("COL", "Also for each value of this column.")] = None,
    seed: f.Seed = 0,
    as_json: f.Json = False,
) -> None:
    """The five strata and the free-rider share, with intervals."""
    show(tl.strata(roles.campaign(), by=by, seed=seed), as_json)
