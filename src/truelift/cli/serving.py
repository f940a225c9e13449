"""Commands for a policy that decides live."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument

import truelift as tl
from truelift.cli import flags as f
from truelift.cli.app import command, wrote


@dataclass
class ServerFlags:
    until: Annotated[
        str | None, f.flag("TIME", "Pace the limits to last until then. UTC, unless stated.")
    ] = None
    as_of: Annotated[str | None, f.flag("COL|DATE", "Count ages from this time. `today` moves on.")] = None
    lapse: Annotated[str | None, f.flag("7d", "A send not reported on for this long was unused.")] = None
    keep: Annotated[str | None, f.flag("90d", "Forget each decision's row after this long.")] = None
    host: Annotated[str, f.flag("ADDRESS", "Default: 127.0.0.1. Any other needs TRUELIFT_TOKEN.")] = (
        "127.0.0.1"
    )
    port: Annotated[int, f.flag("N", "Default: 8000.")] = 8000


@command("serve offer.policy --ledger offer.ledger --spend 10000 --until 2027-03-01")
def serve(
    policy: Annotated[Path, Argument(metavar="POLICY", help="A file written by plan --freeze.")],
    ledger: Annotated[str, f.flag("FILE|URL", "A SQLite file, made if need be; or a PostgreSQL URL.")],
    limits: f.BudgetFlags,
    server: ServerFlags,
    profile: Annotated[
        str | None, f.flag("1,1,4,6", "The traffic in each equal part of a day, in UTC.")
    ] = None,
    holdout: Annotated[str | None, f.flag("5%", "People who get nothing. Default: the policy's.")] = None,
    explore: Annotated[
        str | None, f.flag("5%", "People who get a random offer. Default: the policy's.")
    ] = None,
) -> None:
    """Decide over HTTP, and keep the budget in a ledger.

    Limits are totals for the campaign, so --budget is a count. Give --overspend-risk and --offer to `plan`.
    """
    traffic = [f.number(part, "--profile") for part in f.names(profile)]
    tl.serve(
        policy,
        ledger,
        limits.parsed(),
        profile=traffic,
        **f.numbers(holdout=holdout, explore=explore),
        **vars(server),
    )


@command("export offer.ledger --out live.csv --plan live-plan.csv")
def export(
    ledger: Annotated[str, Argument(metavar="LEDGER", help="The file or URL that serve wrote to.")],
    to: f.OutTable,
    plan: Annotated[str | None, f.flag("FILE", "Also write the decisions as a plan, for readout.")] = None,
) -> None:
    """A service's decisions, as a log for fit and readout."""
    out = to.checked(ledger)
    tl.export(ledger, out, plan and f.destination(plan, to.replace, ledger, out))
    wrote(out, plan)
