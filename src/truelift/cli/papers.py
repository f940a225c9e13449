"""Commands for advertisers and for researchers: the two papers' own jobs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import truelift as tl
from truelift.cli import flags as f
from truelift.cli.app import command, show, wrote
from truelift.files import refuse_overwrite

Bid = Annotated[str, f.flag("NUMBER|COL", "The price bid.")]


@command(
    "price log.csv --treatment shown --engagement clicked --outcome installed --by ad --basis cpc --bid 0.4"
)
def price(
    roles: f.CampaignFlags,
    basis: Annotated[str, f.flag("cpc|cpa|cpm", "What the bid is paid for.")],
    bid: Bid,
    by: Annotated[str | None, f.flag("COL", "Names the ad or the advertiser.")] = None,
    reach: Annotated[str, f.flag("50%", "The share shown the ad when targeting follows the basis.")] = "50%",
    model: f.Reuse = None,
    out: Annotated[str | None, f.flag("FILE", "A table, or an .html page.")] = None,
    replace: f.Replacing = False,
    currency: f.Currency = "",
    detail: f.Detail = False,
    seed: f.Seed = 0,
    as_json: f.Json = False,
) -> None:
    """What each ad's bill bought, and its price on another basis."""
    from truelift.reporting.other_pages import save_prices

    campaign, fitted = roles.campaign(), tl.load(model) if model else None
    refuse_overwrite([out], [*campaign.table.paths, model])
    amount, share = f.number_or_column(bid), f.number(reach, "--reach")
    prices = tl.price(
        campaign, basis=basis, bid=amount, by=by, reach=share, model=fitted, currency=currency, seed=seed
    )
    if out:
        save_prices(prices, tl.Replace(out) if replace else out)
        wrote(out)
    if detail and not as_json:
        print(prices.detail)
    else:
        show(prices, as_json)


@command("rank model.truelift candidates.csv --bid bid --out ranked.csv")
def rank(
    model: f.ModelFile,
    audience: f.Audience,
    bid: Bid,
    to: f.OutTable,
    reading: f.AudienceFlags,
    seed: f.Seed = 0,
) -> None:
    """Rank each user's candidate ads by bid times TCVR."""
    out = to.checked(model, audience)
    tl.rank_ads(tl.load(model), audience, f.number_or_column(bid), out=out, seed=seed, **reading.options())
    wrote(out)


@dataclass
class ProtocolFlags:
    labels: Annotated[
        str, f.flag("code|text", "Label the strata as the code does (default), or as the text says.")
    ] = "code"
    assignment: Annotated[
        str, f.flag("code|random", "Assign treatment as the code does (default), or at random.")
    ] = "code"
    preset: Annotated[str, f.flag("paper|default", "The authors' networks (default), or truelift's.")] = (
        "paper"
    )
    device: Annotated[str, f.flag("auto|cpu|cuda|mps", "Default: a GPU where there is one.")] = "auto"
    seed: f.Seed = 0


@command("reproduce ml-1m.zip --out paper")
def reproduce(
    ratings: Annotated[Path, f.Argument(metavar="RATINGS", help="A MovieLens, Yelp or KuaiRec file.")],
    out: Annotated[Path, f.flag("DIR", "Gets the tables, and a page with the figures.")],
    files: f.FileFlags,
    protocol: ProtocolFlags,
    as_json: f.Json = False,
) -> None:
    """Rerun the incentive paper's experiments."""
    result = tl.reproduce(ratings, **vars(protocol), reading=files.reading())
    result.save(out)
    show(result, as_json)
    wrote(out / "index.html")
