"""What an advertiser's bill really bought, and the same deal on another billing basis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from truelift.accounts import Rate
from truelift.ads.pooling import pooled
from truelift.arrays import Array
from truelift.campaigns.campaign import Campaign, declared
from truelift.diagnosis.assumptions import AssumptionTest
from truelift.diagnosis.population import RATES, OfferStrata, read_strata, segment_moments, strata_scores
from truelift.display import Block, Blocks, Form, Shown, figure, in_currency, percent
from truelift.economics import Amount, Cash, Coupon, Incentive, checked_amount
from truelift.evaluation.moments import ROWS, ZERO, Columns, Estimate, Moments, Score, plain, shown
from truelift.evaluation.scored import Batch, ScoredLog
from truelift.feedback import InputError
from truelift.five_strata import free_riding
from truelift.means import ENGAGED, ENGAGED_OUTCOME, Means
from truelift.models.auto import Auto
from truelift.models.fitting import fit_aside
from truelift.models.model import Model
from truelift.policy.candidates import untied
from truelift.policy.valuation import amounts
from truelift.spelling import values

BASES = ("cpm", "cpc", "cpa")
ALL, _LISTED = "all", 10
_CONVERSIONS_FOR_AN_ERROR = 100  # From so many, a standard error is known to about a tenth.


def billing(basis: str, bid: Amount) -> Incentive:
    """A bill is an incentive: per click it is cash, per action a coupon, per impression a send cost."""
    if basis not in BASES:
        raise InputError(f"--basis must be cpm, cpc or cpa; got {basis!r}.")
    if basis == "cpm":
        return Cash(margin=0, send_cost=bid)
    return (Cash if basis == "cpc" else Coupon)(margin=0, cost=bid)


def billed(means: Means) -> dict[str, Array]:
    """What each basis charges for, per impression."""
    clicks, conversions = means.gain(ENGAGED, 0), means.gain(ENGAGED_OUTCOME, 0)
    return {"cpm": np.full(len(means), 1e-3), "cpc": clicks, "cpa": conversions}


@dataclass(frozen=True)
class AdPrice:
    """One ad or advertiser. A figure that the data cannot support is None.

    Attributes:
        metrics: The strata, and the rates of the ad paper's Table 2.
        conversions: The logged conversions that followed a click.
        bill: What the logged impressions cost.
        free_rider_bill: The share of the bill that paid for free riders.
        cost_per_true_conversion: The bill over the conversions that the ad caused.
        equivalent: For each basis, the price that gives the same bill on the same impressions.
        retargeted: The price that keeps the cost of a true conversion, when impressions go to the
            likeliest clickers under `cpc`, the likeliest converters under `cpa`, and anyone under `cpm`.
        bid_times_tcvr: What the ads are ranked by.
        free_rider_spend: The money paid for free riders. A small ad's share is drawn toward that of all the
            ads.

    Examples:
        >>> ad = tl.price(campaign, basis="cpa", bid=8, model=model).ads["all"]
        >>> ad.bill == 8 * ad.conversions
        True
    """

    metrics: OfferStrata
    impressions: int
    conversions: int
    bill: float
    free_rider_bill: Estimate | None
    cost_per_true_conversion: Estimate | None
    equivalent: dict[str, Estimate | None]
    retargeted: dict[str, Estimate | None]
    bid_times_tcvr: Estimate
    free_rider_spend: Estimate | None = None

    def figures(self) -> dict[str, Estimate | None]:
        names = "free_rider_bill", "cost_per_true_conversion", "bid_times_tcvr", "free_rider_spend"
        figures = {name: getattr(self, name) for name in names}
        for kind in ("equivalent", "retargeted"):
            figures |= {f"{kind}_{basis}": price for basis, price in getattr(self, kind).items()}
        return figures

    def volumes(self) -> dict[str, float]:
        return {"impressions": self.impressions, "conversions": self.conversions, "bill": self.bill}

    def to_dict(self) -> dict[str, Any]:
        return self.metrics.to_dict() | self.volumes() | plain(self.figures())


@dataclass(frozen=True, repr=False)
class Prices(Shown):
    """The `ads`, from the highest bid times TCVR to the lowest, and the `basis` and `reach` asked for.

    `free_rider_spend` is for all the ads together, and is None for the reason in `withheld`. Money is shown
    in the `currency`.

    Examples:
        >>> tl.price(campaign, basis="cpc", bid=2, model=model).table.columns[:5]
        ['rank', 'ad', 'impressions', 'conversions', 'bill']
    """

    ads: dict[str, AdPrice]
    basis: str
    reach: float
    free_rider_spend: Estimate | None
    withheld: str | None
    currency: str = ""

    @property
    def bill(self) -> float:
        return sum(ad.bill for ad in self.ads.values())

    @property
    def money(self) -> Form:
        return in_currency(self.currency)

    @property
    def by_waste(self) -> dict[str, AdPrice]:
        """The ads, from the one that pays most for free riders."""
        return dict(
            sorted(self.ads.items(), key=lambda ad: (-float(ad[1].free_rider_spend or 0), -ad[1].bill))
        )

    @property
    def headline(self) -> str:
        bill = f"Of the {self.money(self.bill)} billed"
        if not self.free_rider_spend:
            return f"{bill}, the log cannot say how much paid for free riders."
        return (
            f"{bill}, {self.free_rider_spend.text(self.money)} paid for people who would have converted "
            "anyway."
        )

    def to_dict(self) -> dict[str, Any]:
        fields = "basis", "reach", "bill", "free_rider_spend", "withheld", "ads"
        return {name: plain(getattr(self, name)) for name in fields}

    @property
    def table(self) -> pl.DataFrame:
        """One row for each ad, with a `_low` and a `_high` column for each estimate."""
        rows = []
        for rank, (name, ad) in enumerate(self.ads.items(), 1):
            row: dict[str, object] = {"rank": rank, "ad": name, **ad.volumes()}
            for column, value in (ad.metrics.rates | ad.figures()).items():
                bounds = (value.estimate, value.low, value.high) if value else (None,) * 3
                row |= dict(zip((column, f"{column}_low", f"{column}_high"), bounds, strict=True))
            rows.append(row)
        return pl.DataFrame(rows, infer_schema_length=None).cast({pl.Null: pl.Float64})

    def blocks(self) -> list[Block]:
        worst = list(self.by_waste.items())[:_LISTED]
        rows = [(name, self.money(ad.bill), *shown(ad.free_rider_spend, self.money)) for name, ad in worst]
        title = "The ads that waste most" if len(self.ads) > _LISTED else "Each ad"
        opening = Block(self.headline, notes=[self.withheld] if self.withheld else [])
        return [opening, Block(title, ("", "bill", "to free riders", "95% interval"), rows)][
            : 1 + (len(self.ads) > 1)
        ]

    @property
    def detail(self) -> Blocks:
        """To print: every ad's rates, and its prices on the other bases, too."""
        return Blocks([*self.blocks(), *self.tables()])

    def tables(self) -> list[Block]:
        figures = {name: ad.metrics.rates | ad.figures() for name, ad in self.ads.items()}

        def block(title: str, columns: dict[str, str], notes: Sequence[str] = ()) -> Block:
            """`columns` gives the figure under each heading."""
            header = ["", *(word for heading in columns for word in (heading, "95% interval"))]
            forms = {
                key: percent if key in (*RATES, "free_rider_bill") else figure for key in columns.values()
            }
            rows = [
                [name, *(cell for key, form in forms.items() for cell in shown(ad[key], form))]
                for name, ad in figures.items()
            ]
            return Block(title, header, rows, notes)

        others = [basis for basis in BASES if basis != self.basis]
        withheld = [f"{name}: {ad.metrics.withheld}" for name, ad in self.ads.items() if ad.metrics.withheld]
        bill = {"to free riders": "free_rider_bill", "cost per true conversion": "cost_per_true_conversion"}
        proven = all(ad.cost_per_true_conversion for ad in self.ads.values())
        unproven = [] if proven else ["n/a: the log cannot show that the ad caused any conversion."]
        volumes = [
            (name, f"{ad.impressions:,}", figure(ad.bill), *ad.bid_times_tcvr.cells())
            for name, ad in self.ads.items()
        ]
        return [
            Block(
                "The ads, by bid times true conversions",
                ("", "impressions", "bill", "bid x TCVR", "95% interval"),
                volumes,
            ),
            block(f"What the {self.basis} bill bought", bill, unproven),
            block("Rates per impression", {name.upper(): name for name in ("ctr", "cvr", "tcvr")}),
            block(
                "Of the clicks and conversions",
                {"LATE": "late", "free riders": "free_rider_share"},
                ["LATE is the share of clicks that caused a conversion.", *withheld[:10]],
            ),
            block("The same bill on another basis", {basis: f"equivalent_{basis}" for basis in others}),
            block(
                "The same cost of a true conversion, if targeting follows the basis",
                {basis: f"retargeted_{basis}" for basis in others},
                [f"Under cpc and cpa, impressions go to the {self.reach:.0%} likeliest to be billed."],
            ),
        ]


def price(
    campaign: Campaign,
    *,
    basis: str,
    bid: Amount,
    by: str | None = None,
    reach: float = 0.5,
    model: Model | None = None,
    currency: str = "",
    seed: int = 0,
) -> Prices:
    """For each ad or advertiser, what its bill bought. A sent row is an impression, and engagement a click.

    Args:
        campaign: The log, with one offer: the ad was shown.
        basis: What the bid is paid for: `cpc` (a click), `cpa` (a conversion after a click) or `cpm`
            (a thousand impressions).
        bid: A number or a column.
        by: The column that names the ad or the advertiser.
        reach: The share of rows that get an impression when targeting follows the basis.
        model: Reuse a fitted model.
        currency: Shown with money, such as `"$"` or `"EUR"`.
        seed: Sets the folds.

    Returns:
        Each ad's rates, what its bill bought, and its price on the other bases.

    Examples:
        >>> list(tl.price(campaign, basis="cpc", bid=2, model=model).ads["all"].equivalent)
        ['cpm', 'cpc', 'cpa']
    """
    terms, campaign = billing(basis, checked_amount(bid, "--bid")), declared(campaign)
    if len(campaign.arms.offers) > 1 or not campaign.roles.engagement:
        raise InputError(
            "Pricing needs clicks as --engagement, and a --treatment of shown or not. Name the ad with --by."
        )
    if campaign.roles.numeric or campaign.controls_engage:
        raise InputError(
            "Pricing needs a yes-or-no conversion as --outcome, and no clicks where the ad was not shown. "
            "For what the ad earns otherwise, use `run`."
        )
    if not 0 < reach <= 1:
        raise InputError("--reach is a share of the rows, such as 50%.")
    log = ScoredLog.of(*fit_aside(campaign, model, Auto(), seed, terms, [by] if by else [])).with_overlap
    test = AssumptionTest.of(log.model)
    by_fold = _appeal(log.sample, by).group_by("ad", "fold")
    thresholds = by_fold.agg(pl.all().quantile(1 - reach, "lower").name.suffix("_threshold"))

    def scores(batch: Batch) -> Columns:
        appeal = _appeal(batch, by).join(thresholds, ["ad", "fold"], "left", maintain_order="left")
        bids = Rate.of(bid)(amounts(batch.frame, terms, batch.reading))
        return _bill_scores(batch, basis, bids, appeal) | strata_scores(test, batch)

    whole = log.moments(scores)
    groups = segment_moments(log, scores, by) if by else {ALL: whole}
    ads = {
        name: _read(moments, read_strata(moments, test, len(groups))[test.offers[0]], basis)
        for name, moments in groups.items()
    }
    withheld = read_strata(whole, test)[test.offers[0]].withheld
    total = None if withheld else _in_money(whole.mean("logged rider bill") * whole.total(ROWS), whole)
    wastes = _pooled_waste(groups, whole, ads) if len(ads) > 1 else dict.fromkeys(ads, total)
    ads = {name: replace(ad, free_rider_spend=wastes[name]) for name, ad in ads.items()}
    ranked = dict(sorted(ads.items(), key=lambda ad: -ad[1].bid_times_tcvr.estimate))
    return Prices(ranked, basis, reach, total, withheld, currency)


def _in_money(waste: Estimate, moments: Moments) -> Estimate:
    return waste.clip(0, moments.total("logged bill"))


def _pooled_waste(
    groups: dict[str, Moments], whole: Moments, ads: dict[str, AdPrice]
) -> dict[str, Estimate | None]:
    """A small ad's own error rises and falls with its estimate, and weights from it would bias the pool. So
    each takes the usual error for its bill, and moves to its own as its conversions grow."""
    names = [name for name, ad in ads.items() if ad.bill > 0 and not ad.metrics.violations]
    measured = [name for name in names if not ads[name].metrics.withheld]
    if not measured:
        return dict.fromkeys(ads)
    usual = whole.error("logged rider bill", "logged bill") ** 2 * whole.total("logged bill")
    shares, variances = np.zeros(len(names)), np.full(len(names), np.inf)
    for place, name in enumerate(names):
        if not ads[name].metrics.withheld:
            moments, bill = groups[name], ads[name].bill
            shares[place] = moments.total("logged rider bill") / bill
            weight = ads[name].conversions / (ads[name].conversions + _CONVERSIONS_FOR_AN_ERROR)
            own = moments.error("logged rider bill", "logged bill") ** 2
            variances[place] = weight * own + (1 - weight) * usual / bill
    wastes = {
        n: _in_money(share * ads[n].bill, groups[n])
        for n, share in zip(names, pooled(shares, variances), strict=True)
    }
    return {name: wastes.get(name) if ad.bill else ZERO for name, ad in ads.items()}


def _appeal(batch: Batch, by: str | None) -> pl.DataFrame:
    """Each row's ad and fold, and how a platform would rank it under each basis."""
    units = billed(batch.predicted)
    ranks = {basis: untied(units[basis][:, None], batch.rows.key, 0)[:, 0] for basis in ("cpc", "cpa")}
    ad = values.labels(batch.frame[by]).fill_null("") if by else np.zeros(len(batch))
    return pl.DataFrame({"ad": ad, "fold": batch.rows.fold, **ranks})


def _bill_scores(batch: Batch, basis: str, bid: Array | float, appeal: pl.DataFrame) -> Columns:
    """The bill and its parts; and for each basis its units, on all rows and on those that it would target."""
    sent, observed, units = batch.rows.arm > 0, batch.rows.observed(), billed(batch.scores)
    logged = {"cpm": units["cpm"], "cpc": observed[ENGAGED], "cpa": observed[ENGAGED_OUTCOME]}
    unit_bid, uplift = bid * (1e-3 if basis == "cpm" else 1.0), batch.scores.uplift[:, 0]
    columns: Columns = {
        "bill": bid * units[basis],
        "rider bill": unit_bid * free_riding(batch.scores)[:, 0],
        "converter bill": unit_bid * units["cpa"],
        "logged bill": sent * bid * logged[basis],
        "logged conversions": sent * logged["cpa"],
        "value": bid * uplift,
        "bid": bid * np.ones(len(batch)),
    }
    for other, charged in units.items():
        reached = other == "cpm" or (appeal[other] >= appeal[f"{other}_threshold"]).fill_null(True).to_numpy()
        columns[Score("units", other)] = charged
        columns[Score("targeted units", other)] = reached * charged
        columns[Score("targeted uplift", other)] = reached * uplift
    columns["logged rider bill"] = np.asarray(batch.rows.propensity)[:, 1] * columns["rider bill"]
    return columns | {"targeted bill": bid * columns[Score("targeted units", basis)]}


def _read(moments: Moments, metrics: OfferStrata, basis: str) -> AdPrice:
    """The rates allow for events that a small arm never saw. Each figure in money is at least as unsure."""
    uplift, share = metrics.rates["uplift"], metrics.rates["free_rider_share"]
    riders, true_per_bill, value = None, None, moments.mean("value")
    if uplift:
        value = _spanning(value, uplift * moments.mean("bid").estimate)
        if true_per_bill := moments.ratio(Score("uplift", 0), "bill"):
            true_per_bill = _spanning(true_per_bill, uplift * (1 / moments.mean("bill").estimate))
        if not metrics.withheld and (riders := moments.ratio("rider bill", "bill")):
            converters = moments.total("converter bill") / moments.total("bill")
            riders = _spanning(riders, share * converters if share else riders).clip(0, converters)

    def retargeted(other: str) -> Estimate | None:
        """The cost of a true conversion now, times the true conversions for each unit of the other basis."""
        now, then = Score("targeted uplift", basis), Score("targeted uplift", other)
        return moments.product(["targeted bill", then], [now, Score("targeted units", other)])

    return AdPrice(
        metrics,
        round(moments.total(Score("sent", 0))),
        round(moments.total("logged conversions")),
        moments.total("logged bill"),
        riders,
        true_per_bill.inverse() if true_per_bill else None,
        {other: moments.product(["bill"], [Score("units", other)]) for other in BASES},
        {other: retargeted(other) if uplift and uplift.low > 0 else None for other in BASES},
        value,
    )


def _spanning(found: Estimate, other: Estimate) -> Estimate:
    return Estimate(found.estimate, min(found.low, other.low), max(found.high, other.high))
