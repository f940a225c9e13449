"""What an advertiser's bill really bought, and the same deal on another billing basis."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.campaign import Campaign, declared
from truelift.diagnosis.assumptions import AssumptionTest
from truelift.diagnosis.population import OfferStrata, read_strata, segment_moments, strata_scores
from truelift.display import Block, Shown, figure, percent
from truelift.economics import Amount, Cash, Coupon, Incentive, checked_amount, rate
from truelift.evaluation.moments import Estimate, Moments, plain, shown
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
from truelift.spelling.values import Reading

BASES = ("cpm", "cpc", "cpa")
ALL = "all"


def billing(basis: str, bid: Amount) -> Incentive:
    """A bill is an incentive: per click it is cash, per action a coupon, per impression a send cost."""
    if basis not in BASES:
        raise InputError(f"--basis must be cpm, cpc or cpa; got {basis!r}.")
    return (
        Cash(margin=0, send_cost=bid)
        if basis == "cpm"
        else (Cash if basis == "cpc" else Coupon)(margin=0, cost=bid)
    )


def billed(means: Means) -> dict[str, Array]:
    """What each basis charges for, per impression."""
    return {
        "cpm": np.full(len(means), 1e-3),
        "cpc": means.gain(ENGAGED, 0),
        "cpa": means.gain(ENGAGED_OUTCOME, 0),
    }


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

    def figures(self) -> dict[str, Estimate | None]:
        own = {
            name: getattr(self, name)
            for name in ("free_rider_bill", "cost_per_true_conversion", "bid_times_tcvr")
        }
        for kind in ("equivalent", "retargeted"):
            own |= {f"{kind}_{basis}": price for basis, price in getattr(self, kind).items()}
        return own

    def to_dict(self) -> dict[str, Any]:
        figures = {name: plain(value) for name, value in self.figures().items()}
        return (
            self.metrics.to_dict()
            | {"impressions": self.impressions, "conversions": self.conversions, "bill": self.bill}
            | figures
        )


@dataclass(frozen=True, repr=False)
class Prices(Shown):
    """The `ads`, from the highest bid times TCVR to the lowest."""

    ads: dict[str, AdPrice]
    basis: str
    reach: float

    def to_dict(self) -> dict[str, Any]:
        return {
            "basis": self.basis,
            "reach": self.reach,
            "ads": {n: ad.to_dict() for n, ad in self.ads.items()},
        }

    @property
    def table(self) -> pl.DataFrame:
        """One row for each ad, with a `_low` and a `_high` column for each estimate."""
        rows = []
        for rank, (name, ad) in enumerate(self.ads.items(), 1):
            row: dict[str, Any] = {
                "rank": rank,
                "ad": name,
                "impressions": ad.impressions,
                "conversions": ad.conversions,
                "bill": ad.bill,
            }
            for column, value in (ad.metrics.rates | ad.figures()).items():
                bounds = (value.estimate, value.low, value.high) if value else (None,) * 3
                row |= dict(zip((column, f"{column}_low", f"{column}_high"), bounds, strict=True))
            rows.append(row)
        return pl.DataFrame(rows, infer_schema_length=None).cast({pl.Null: pl.Float64})

    def blocks(self) -> list[Block]:
        def block(title: str, columns: dict[str, Any], notes: list[str]) -> Block:
            header = ["", *(word for name in columns for word in (name, "95% interval"))]
            rows = [[n, *(c for own in columns.values() for c in own(ad))] for n, ad in self.ads.items()]
            return Block(title, header, rows, notes)

        def rate(name: str) -> Any:
            return lambda ad: shown(ad.metrics.rates[name], percent)

        def priced(name: str, form: Any = figure) -> Any:
            return lambda ad: shown(ad.figures()[name], form)

        others = [basis for basis in BASES if basis != self.basis]
        withheld = [f"{name}: {ad.metrics.withheld}" for name, ad in self.ads.items() if ad.metrics.withheld]
        bill = {
            "to free riders": priced("free_rider_bill", percent),
            "cost per true conversion": priced("cost_per_true_conversion"),
        }
        unproven = ["n/a: the log cannot show that the ad caused any conversion."]
        volumes = [
            (n, f"{ad.impressions:,}", figure(ad.bill), *ad.bid_times_tcvr.cells())
            for n, ad in self.ads.items()
        ]
        return [
            Block("The ads, best first", ("", "impressions", "bill", "bid x TCVR", "95% interval"), volumes),
            block(
                f"What the {self.basis} bill bought",
                bill,
                unproven * any(not ad.cost_per_true_conversion for ad in self.ads.values()),
            ),
            block("Rates per impression", {name.upper(): rate(name) for name in ("ctr", "cvr", "tcvr")}, []),
            block(
                "Of the clicks and conversions",
                {"LATE": rate("late"), "free riders": rate("free_rider_share")},
                ["LATE is the share of clicks that caused a conversion.", *withheld[:10]],
            ),
            block("The same bill on another basis", {b: priced(f"equivalent_{b}") for b in others}, []),
            block(
                "The same cost of a true conversion, if targeting follows the basis",
                {b: priced(f"retargeted_{b}") for b in others},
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
        seed: Sets the folds.
    """
    terms, campaign = billing(basis, checked_amount(bid, "--bid")), declared(campaign)
    if len(campaign.arms.offers) > 1 or not campaign.roles.engagement:
        raise InputError(
            "Pricing needs clicks as --engagement, and a --treatment of shown or not. Name the ad with --by."
        )
    if not 0 < reach <= 1:
        raise InputError("--reach is a share of the rows, such as 50%.")
    log = ScoredLog.of(*fit_aside(campaign, model, Auto(), seed, terms, [by] if by else [])).with_overlap
    test = AssumptionTest.of(log.model)
    scores = _Scores(terms, basis, bid, by, log.reading, test, _bars(log.sample, by, reach))
    groups = segment_moments(log, scores, by) if by else {ALL: log.moments(scores)}
    ads = {
        name: _read(own, read_strata(own, test, len(groups))[test.offers[0]], basis)
        for name, own in groups.items()
    }
    return Prices(dict(sorted(ads.items(), key=lambda ad: -ad[1].bid_times_tcvr.estimate)), basis, reach)


def _appeal(batch: Batch, by: str | None) -> pl.DataFrame:
    """Each row's ad and fold, and how a platform would rank it under each basis."""
    key = batch.rows.key
    ranks = {
        basis: untied(rate[:, None], key, 0)[:, 0]
        for basis, rate in billed(batch.predicted).items()
        if basis != "cpm"
    }
    ad = values.labels(batch.frame[by]).fill_null("") if by else np.zeros(len(batch))
    return pl.DataFrame({"ad": ad, "fold": batch.rows.fold, **ranks})


def _bars(sample: Batch, by: str | None, reach: float) -> pl.DataFrame:
    return (
        _appeal(sample, by)
        .group_by("ad", "fold")
        .agg(pl.all().quantile(1 - reach, "lower").name.suffix("_bar"))
    )


@dataclass(frozen=True)
class _Scores:
    terms: Incentive
    basis: str
    bid: Amount
    by: str | None
    reading: Reading
    test: AssumptionTest
    bars: pl.DataFrame

    def __call__(self, batch: Batch) -> dict[Hashable, Array]:
        own, scores, sent = (amounts(batch.frame, self.terms, self.reading), batch.scores, batch.rows.arm > 0)
        unit = 1e-3 if self.basis == "cpm" else 1.0

        bid, units = rate(self.bid, own), billed(scores)
        observed = batch.rows.observed()
        logged = {"cpm": units["cpm"], "cpc": observed[ENGAGED], "cpa": observed[ENGAGED_OUTCOME]}
        columns: dict[Hashable, Array] = {
            "bill": bid * units[self.basis],
            "rider bill": bid * unit * free_riding(scores)[:, 0],
            "converter bill": bid * unit * units["cpa"],
            "logged bill": sent * bid * logged[self.basis],
            "logged conversions": sent * logged["cpa"],
            "value": bid * scores.uplift[:, 0],
        }
        appeal = _appeal(batch, self.by).join(self.bars, ["ad", "fold"], "left", maintain_order="left")
        for basis, charged in units.items():
            reached = basis == "cpm" or (appeal[basis] >= appeal[f"{basis}_bar"]).fill_null(True).to_numpy()
            columns |= {
                basis: charged,
                (basis, "units"): reached * charged,
                (basis, "true"): reached * scores.uplift[:, 0],
            }
            if basis == self.basis:
                columns["targeted bill"] = reached * columns["bill"]
        return columns | strata_scores(batch) | self.test.scores(batch)


def _read(moments: Moments, metrics: OfferStrata, basis: str) -> AdPrice:
    comparable = metrics.rates["uplift"] is not None
    riders = moments.ratio("rider bill", "bill") if comparable and not metrics.withheld else None
    true_per_bill = moments.ratio(("uplift", 0), "bill") if comparable else None
    return AdPrice(
        metrics,
        round(moments.total(("sent", 0))),
        round(moments.total("logged conversions")),
        moments.total("logged bill"),
        riders.clip(0, moments.total("converter bill") / moments.total("bill")) if riders else None,
        true_per_bill.inverse() if true_per_bill else None,
        {other: moments.product(["bill"], [other]) for other in BASES},
        {
            other: moments.product(["targeted bill", (other, "true")], [(basis, "true"), (other, "units")])
            if comparable
            else None
            for other in BASES
        },
        moments.mean("value"),
    )
