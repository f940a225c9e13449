"""Commands for a campaign that runs again and again."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import truelift as tl
from truelift.cli import flags as f
from truelift.cli.app import command, show, wrote
from truelift.files import refuse_overwrite, together


@command(
    "backtest log.csv --treatment sent --outcome bought --id customer --period week --margin 20 --cost 5"
)
def backtest(
    roles: f.CampaignFlags,
    terms: f.TermsFlags,
    method: f.MethodFlags,
    last: Annotated[int, f.flag("N", "How many of the latest periods to replay. Default: 8.")] = 8,
    seed: f.Seed = 0,
    as_json: f.Json = False,
) -> None:
    """The profit promised and delivered, period by period."""
    show(
        tl.backtest(roles.campaign(), *terms.parsed(), last=last, method=method.chosen(), seed=seed), as_json
    )


@dataclass
class NextLogFlags:
    log: Annotated[str | None, f.flag("FILE", "Write the log for the next fit.")] = None
    audience: Annotated[str | None, f.flag("FILE", "For --log: the table that the plan was made for.")] = None
    earlier: Annotated[str | None, f.flag("FILE", "For --log: the log so far, whose rows come first.")] = None
    period: Annotated[str | None, f.flag("VALUE", "For --log: this campaign's date or number.")] = None
    replace: f.Replacing = False


@command("readout model.truelift plan.csv outcomes.csv --margin 20 --cost 5 --out readout.html")
def readout(
    model: f.ModelFile,
    plan: Annotated[str, Argument(metavar="PLAN", help="What plan wrote, or run's experiment.csv.")],
    outcomes: Annotated[str, Argument(metavar="OUTCOMES", help="What each of the plan's rows did.")],
    money: f.MoneyFlags,
    onward: NextLogFlags,
    files: f.FileFlags,
    out: Annotated[Path | None, f.flag("FILE.html", "The page to write.")] = None,
    treatment: Annotated[
        str | None, f.flag("COL", "Who was really sent an offer. Default: as in fit.")
    ] = None,
    blank_as_zero: Annotated[
        bool, Option("--blank-as-zero", help="A row that OUTCOMES lacks did nothing.")
    ] = False,
    summary: Annotated[Path | None, f.flag("FILE", "Show the promise in run's summary.json.")] = None,
    currency: f.Currency = "",
    as_json: f.Json = False,
) -> None:
    """What the sends really earned and cost, beside the promise."""
    inputs = model, plan, outcomes, summary, onward.audience, onward.earlier
    refuse_overwrite([out], inputs)
    if not onward.log and (onward.audience or onward.earlier or onward.period):
        raise tl.InputError(
            "--audience, --earlier and --period are for the next log. Name its file with --log."
        )
    log = onward.log and f.destination(onward.log, onward.replace, *inputs)
    settings: f.Arguments = {
        "treatment": treatment,
        "blank_as_zero": blank_as_zero,
        "summary": summary,
        "currency": currency,
    }
    found = tl.readout(tl.load(model), plan, outcomes, money.parsed(), **settings, reading=files.reading())
    with together():
        if out:
            found.save(out)
        if log:
            found.next_log(onward.audience, earlier=onward.earlier, period=onward.period, out=log)
    show(found, as_json)
    if out or log:
        wrote(out, log)
