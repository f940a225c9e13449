"""The five strata and the rates of a whole log, or of each segment of it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.campaign import Campaign
from truelift.diagnosis.assumptions import AssumptionTest, Violation
from truelift.display import Block, Shown, percent
from truelift.evaluation.moments import Estimate, Moments, Steps, plain, shown
from truelift.evaluation.scored import Batch, ScoredLog
from truelift.feedback import InputError, counted, notice
from truelift.five_strata import STRATA, Chances, identify, rates
from truelift.models.auto import Auto
from truelift.models.fitting import fit_aside
from truelift.models.model import Model
from truelift.spelling import values
from truelift.theory import hoeffding, worst_swing

MAX_SEGMENTS = 10_000
RATES = ("ctr", "cvr", "tcvr", "uplift", "late", "free_rider_share")
BLANK = "(blank)"


@dataclass(frozen=True)
class OfferStrata:
    """One offer in one set of rows. `withheld` says why a figure is None.

    `always_buyer_bounds` holds the always buyers' share even if the offer puts some people off.
    `tail_bound` is the incentive paper's Theorem 3.4 for that share, at its worst case.
    """

    rows: int
    strata: dict[str, Estimate | None]
    rates: dict[str, Estimate | None]
    violations: list[Violation] = field(default_factory=list)
    always_buyer_bounds: tuple[float, float] | None = None
    withheld: str | None = None
    tail_bound: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "strata": {name: plain(share) for name, share in self.strata.items()},
            "rates": {name: plain(rate) for name, rate in self.rates.items()},
            "withheld": self.withheld,
            "violations": [violation.to_dict() for violation in self.violations],
            "always_buyer_bounds": self.always_buyer_bounds,
            "always_buyer_tail_bound": self.tail_bound,
        }

    def block(self, title: str) -> Block:
        rows = [(name, *shown(value, percent)) for name, value in (self.strata | self.rates).items()]
        notes = [self.withheld] if self.withheld else []
        return Block(f"{title}, {counted(self.rows)}", ("", "estimate", "95% interval"), rows, notes)


@dataclass(frozen=True, repr=False)
class Strata(Shown):
    """The strata under each offer, and the same for each segment where a column was given."""

    offers: dict[str, OfferStrata]
    segments: dict[str, Strata] = field(default_factory=dict)

    @property
    def only(self) -> OfferStrata:
        if len(self.offers) > 1:
            raise InputError("This campaign has several offers. Choose one from `.offers`.")
        return next(iter(self.offers.values()))

    @property
    def strata(self) -> dict[str, Estimate | None]:
        return self.only.strata

    @property
    def rates(self) -> dict[str, Estimate | None]:
        return self.only.rates

    def to_dict(self) -> dict[str, Any]:
        each = {offer: own.to_dict() for offer, own in self.offers.items()}
        result = {"offers": each} if len(each) > 1 else self.only.to_dict()
        segments = {name: segment.to_dict() for name, segment in self.segments.items()}
        return result | ({"segments": segments} if segments else {})

    def blocks(self) -> list[Block]:
        blocks = []
        for offer, own in self.offers.items():
            named = f" under {offer!r}" if len(self.offers) > 1 else ""
            blocks.append(own.block(f"The five strata{named}"))
            if self.segments:
                parts = {name: segment.offers[offer] for name, segment in self.segments.items()}
                rows = [
                    (
                        name,
                        f"{p.rows:,}",
                        *shown(p.rates["uplift"], percent),
                        *shown(p.rates["free_rider_share"], percent),
                    )
                    for name, p in parts.items()
                ]
                notes = [f"{name}: {part.withheld}" for name, part in parts.items() if part.withheld]
                header = "", "rows", "uplift", "95% interval", "free riders", "95% interval"
                blocks.append(Block(f"By segment{named}", header, rows, notes[:10]))
        return blocks


def strata(campaign: Campaign, *, by: str | None = None, model: Model | None = None, seed: int = 0) -> Strata:
    """The strata and rates of a log, with doubly robust intervals.

    Args:
        campaign: The log and its roles.
        by: Also give them for each value of this column.
        model: Reuse a fitted model. Otherwise a quick one is fitted, to adjust for the features.
        seed: Sets the folds.
    """
    fitted_model, study = fit_aside(campaign, model, Auto(effort="fast"), seed, carry=[by] if by else [])
    return strata_of(ScoredLog.of(fitted_model, study), by)


def strata_of(log: ScoredLog, by: str | None = None) -> Strata:
    log, test = log.with_overlap, AssumptionTest.of(log.model)

    def scores(batch: Batch) -> dict[Hashable, Array]:
        return strata_scores(batch) | test.scores(batch)

    overall = read_strata(log.moments(scores), test)
    if by is None:
        return Strata(overall)
    groups = segment_moments(log, scores, by)
    return Strata(
        overall, {name: Strata(read_strata(own, test, len(groups))) for name, own in groups.items()}
    )


def segment_moments(log: ScoredLog, scores: Any, by: str) -> dict[str, Moments]:
    """Labels that differ only in letter case are one segment, named by its commonest spelling."""
    if by in log.campaign.roles.observations:
        raise InputError(f"{by!r} is not known before the send, so it cannot define segments.")

    def spellings(frame: pl.DataFrame) -> pl.DataFrame:
        both = pl.DataFrame({"key": values.labels(frame[by]), "name": values.text(frame[by])})
        return both.group_by("key", "name").len()

    def merge(first: pl.DataFrame, second: pl.DataFrame) -> pl.DataFrame:
        return pl.concat([first, second]).group_by("key", "name").sum().head(2 * MAX_SEGMENTS)

    counts = log.shards.gather(spellings, merge).sort("len", "name").drop_nulls("key")
    names = dict(zip(counts["key"], counts["name"], strict=True))
    if len(names) > MAX_SEGMENTS:
        raise InputError(f"{by!r} has over {MAX_SEGMENTS:,} values, which is the limit. Group them first.")
    groups = log.moments_by(scores, lambda batch: values.labels(batch.frame[by]))
    if len(groups) > 1 and np.median([own.count for own in groups.values()]) < 30:
        notice(f"Most values of {by!r} have under 30 rows, too few to say much. Group them first.")
    return dict(sorted((names.get(key, BLANK), own) for key, own in groups.items()))


def strata_scores(batch: Batch) -> dict[Hashable, Array]:
    shares = identify(batch.scores, clip=False)
    predicted, scores, columns = Chances.of(batch.predicted), Chances.of(batch.scores), dict(shares)
    for name, (above, below) in rates(batch.scores, shares).items():
        columns[name], columns[f"{name}/"] = above, np.ones_like(above) if below is None else below
    # Without monotonicity, the always buyers lie between the Frechet bounds on the engaged.
    engaged_would_buy = shares["always_buyer"]
    least = engaged_would_buy - scores.p10
    expected = identify(batch.predicted, clip=False)
    columns["least"] = least * (expected["always_buyer"] > predicted.p10)
    columns["most"] = np.where(expected["coupon_buyer"] > 0, engaged_would_buy, scores.p11)
    arm, chance = batch.rows.arm, np.asarray(batch.rows.propensity)
    columns["swing"] = worst_swing(predicted.mu0, predicted.p01, chance[:, :1], chance[:, 1:]) ** 2
    columns["sent"], columns["unsent"] = (
        arm[:, None] == np.arange(1, batch.offers + 1),
        np.tile(arm[:, None] == 0, batch.offers),
    )
    return {(name, a): matrix[:, a] for name, matrix in columns.items() for a in range(batch.offers)}


def read_strata(moments: Moments, test: AssumptionTest, families: int = 1) -> dict[str, OfferStrata]:
    violations = test.violations(moments, families)
    found = {
        offer: _read_offer(moments, a, [v for v in violations if v.offer == offer], "reminder" in test.kinds)
        for a, offer in enumerate(test.offers)
    }
    return dict(sorted(found.items()))


def _read_offer(moments: Moments, a: int, violations: list[Violation], engagement: bool) -> OfferStrata:
    sent, unsent = (moments.count * moments.mean((arm, a)).estimate for arm in ("sent", "unsent"))
    if min(sent, unsent) < 1.999:
        reason = "There are too few rows in one of the arms to compare them."
        return OfferStrata(moments.rows, dict.fromkeys(STRATA), dict.fromkeys(RATES), withheld=reason)

    people = moments.total("rows")
    buying = moments.mean(("never_taker", a)).estimate + moments.mean(("cvr", a)).estimate

    def estimate(name: str) -> Estimate | None:
        """An event that was never seen is not impossible: allow for one more in each arm used."""
        above, below = (name, a), (f"{name}/", a) if name in RATES else "rows"
        if moments.total(below) <= 1e-9 * moments.total("rows"):
            return None
        fixed = not engagement and name in ("never_buyer", "never_taker", "ctr")
        treated_only = name in (*STRATA[:3], "ctr", "cvr")
        in_offer, in_control = (0, 0) if fixed else (1 / sent, 0 if treated_only else 1 / unsent)
        if name in ("late", "free_rider_share"):
            return moments.mean(above, below, np.hypot(in_offer, in_control) / moments.mean(below).estimate)
        steps = Steps(in_control, in_offer)
        if (name in ("never_buyer", "always_buyer")) != (not treated_only and buying > 0.5):
            steps = Steps(in_offer, in_control)
        return moments.skewed_mean(above, Steps(steps.down * people, steps.up * people))

    rates = {name: estimate(name) for name in RATES}
    share, withheld = rates["free_rider_share"], None
    if violations:
        withheld = " ".join(
            ["The free-rider share is withheld: the data rejects the five strata.", *map(str, violations)]
        )
    rates["free_rider_share"] = share.clip(0, 1) if share and not violations else None
    bounds = (max(moments.mean(("least", a)).low, 0.0), min(max(moments.mean(("most", a)).high, 0.0), 1.0))
    if any(violation.kind == "reminder" for violation in violations):
        bounds = 0.0, moments.mean(("cvr", a)).high
    return OfferStrata(
        moments.rows,
        {name: estimate(name) for name in STRATA},
        rates,
        violations,
        bounds,
        withheld,
        hoeffding(moments.count * moments.mean(("swing", a)).estimate, moments.count, 0.05),
    )
