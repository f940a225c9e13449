"""The five strata and the rates of a whole log, or of each segment of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from truelift.campaigns.campaign import Campaign
from truelift.diagnosis.assumptions import AssumptionTest, Violation
from truelift.display import Block, Shown, figure, percent
from truelift.evaluation.moments import ROWS, Columns, Estimate, Moments, Score, Steps, plain, shown
from truelift.evaluation.scored import Batch, ScoredLog
from truelift.feedback import InputError, counted, notice
from truelift.five_strata import ENGAGES_ANYWAY, STRATA, Chances, identify, rates
from truelift.means import ENGAGED, ENGAGED_OUTCOME
from truelift.models.auto import Auto
from truelift.models.fitting import fit_aside
from truelift.models.model import Model
from truelift.spelling import values
from truelift.theory import hoeffding, worst_swing

MAX_SEGMENTS = 10_000
RATES = ("ctr", "cvr", "tcvr", "uplift", "late", "free_rider_share")
_DENOMINATORS = {"late": "compliers", "free_rider_share": "extra"}  # The other rates are shares of all rows.
IN_UNITS = ("uplift", "late")  # For a numeric outcome. Other figures are shares.
_NUMERIC = (
    "The five strata are for a yes-or-no outcome. The free-rider share is the part of the discounted outcome "
    "that would have come anyway."
)
_CROSSOVER = (
    "Some engage without being sent the offer, and the log cannot say what they would do with none. Coupon "
    "takers, coupon buyers and always buyers are those who engage only if sent, and `late` is the effect on "
    "them."
)
BLANK = "(blank)"


@dataclass(frozen=True)
class OfferStrata:
    """One offer in one set of `rows`.

    Attributes:
        strata: The share of people in each of the five strata.
        rates: `ctr`, `cvr`, `tcvr`, `uplift`, `late` and `free_rider_share`.
        violations: Where the data rejects the five strata.
        always_buyer_bounds: Holds the always buyers' share even if the offer puts some people off.
        withheld: Why a figure is None.
        tail_bound: The incentive paper's Theorem 3.4 for the always buyers' share, at its worst case.
        numeric: Whether the outcome is a number. It then has no strata, and `IN_UNITS` are in its units.

    Examples:
        >>> tl.strata(campaign, model=model).offers["coupon"].rows
        4000
    """

    rows: int
    strata: dict[str, Estimate | None]
    rates: dict[str, Estimate | None]
    violations: list[Violation] = field(default_factory=list)
    always_buyer_bounds: tuple[float, float] | None = None
    withheld: str | None = None
    tail_bound: float | None = None
    numeric: bool = False

    def form(self, name: str) -> Callable[[float], str]:
        return figure if self.numeric and name in IN_UNITS else percent

    def to_dict(self) -> dict[str, Any]:
        fields = plain(vars(self))
        fields["always_buyer_tail_bound"] = fields.pop("tail_bound")
        return fields

    def cells(self) -> list[str]:
        uplift, free_riders = self.rates["uplift"], self.rates["free_rider_share"]
        return [f"{self.rows:,}", *shown(uplift, self.form("uplift")), *shown(free_riders, percent)]

    def block(self, title: str) -> Block:
        figures = {
            name: value for name, value in (self.strata | self.rates).items() if value or not self.numeric
        }
        rows = [(name, *shown(value, self.form(name))) for name, value in figures.items()]
        notes = [_NUMERIC] if self.numeric else [_CROSSOVER] if ENGAGES_ANYWAY in self.strata else []
        notes += [self.withheld] if self.withheld else []
        return Block(f"{title}, {counted(self.rows)}", ("", "estimate", "95% interval"), rows, notes)


@dataclass(frozen=True, repr=False)
class Strata(Shown):
    """The strata under the `offers`, and in any `segments`. With one offer, see `strata` and `rates`.

    Examples:
        >>> 0 < tl.strata(campaign, model=model).rates["ctr"].estimate < 1
        True
    """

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
        result = {"offers": plain(self.offers)} if len(self.offers) > 1 else self.only.to_dict()
        return result | {"segments": plain(self.segments)} if self.segments else result

    def blocks(self) -> list[Block]:
        blocks = []
        for offer, result in self.offers.items():
            named = f" under {offer!r}" if len(self.offers) > 1 else ""
            blocks.append(result.block(f"The {'effect' if result.numeric else 'five strata'}{named}"))
            if self.segments:
                parts = {name: segment.offers[offer] for name, segment in self.segments.items()}
                rows = [(name, *part.cells()) for name, part in parts.items()]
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

    Returns:
        The strata and rates under each offer, overall and by segment.

    Examples:
        >>> list(tl.strata(campaign, model=model).strata)
        ['never_buyer', 'never_taker', 'coupon_taker', 'coupon_buyer', 'always_buyer']
    """
    model, study = fit_aside(campaign, model, Auto(effort="fast"), seed, carry=[by] if by else [])
    return strata_of(ScoredLog.of(model, study), by)


def strata_of(log: ScoredLog, by: str | None = None) -> Strata:
    log, test = log.with_overlap, AssumptionTest.of(log.model)
    scores = partial(strata_scores, test)
    groups = segment_moments(log, scores, by) if by else {}
    segments = {name: Strata(read_strata(moments, test, len(groups))) for name, moments in groups.items()}
    return Strata(read_strata(log.moments(scores), test), segments)


def segment_moments(log: ScoredLog, scores: Callable[[Batch], Columns], by: str) -> dict[str, Moments]:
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
    if len(groups) > 1 and np.median([moments.count for moments in groups.values()]) < 30:
        notice(f"Most values of {by!r} have under 30 rows, too few to say much. Group them first.")
    return dict(sorted((names.get(key, BLANK), moments) for key, moments in groups.items()))


def strata_scores(test: AssumptionTest, batch: Batch) -> Columns:
    """The columns that `read_strata` needs. Their subject is the offer, counted from 0."""
    means, arm, offers = batch.scores, batch.rows.arm, range(batch.scores.offers)
    columns = {name: rate.numerator for name, rate in rates(means, clip=False).items()}
    columns |= {"compliers": means.effect(ENGAGED), "extra": means.effect(ENGAGED_OUTCOME)}
    columns["sent"] = arm[:, None] == np.add(offers, 1)
    if not means.numeric:
        shares, expected = identify(means, clip=False), identify(batch.predicted, clip=False)
        predicted, chance = Chances.of(batch.predicted), np.asarray(batch.rows.propensity)
        # Without monotonicity, the always buyers lie between the Frechet bounds on the engaged.
        would_buy, crowded = shares["always_buyer"], expected["always_buyer"] > expected["coupon_taker"]
        columns["least"] = (would_buy - shares["coupon_taker"]) * crowded
        columns["most"] = np.where(expected["coupon_buyer"] > 0, would_buy, columns["extra"])
        columns["swing"] = worst_swing(predicted.mu0, predicted.p01, chance[:, :1], chance[:, 1:]) ** 2
        columns |= shares
    by_offer: Columns = {Score(name, a): table[:, a] for name, table in columns.items() for a in offers}
    return by_offer | {"unsent": arm == 0, ENGAGES_ANYWAY: means.unsent(ENGAGED)[:, 0]} | test.scores(batch)


def read_strata(moments: Moments, test: AssumptionTest, families: int = 1) -> dict[str, OfferStrata]:
    violations = test.violations(moments, families)
    found = {
        offer: _read_offer(moments, a, [v for v in violations if v.offer == offer], test)
        for a, offer in enumerate(test.offers)
    }
    return found if test.doses else dict(sorted(found.items()))


def _read_offer(moments: Moments, a: int, violations: list[Violation], test: AssumptionTest) -> OfferStrata:
    def mean(name: str) -> Estimate:
        return moments.mean(Score(name, a))

    sent, unsent = moments.count * mean("sent").estimate, moments.count * moments.mean("unsent").estimate
    if min(sent, unsent) < 1.999:
        reason = "There are too few rows in one of the arms to compare them."
        return OfferStrata(
            moments.rows, dict.fromkeys(STRATA), dict.fromkeys(RATES), withheld=reason, numeric=test.numeric
        )
    reasons, crossover = " ".join(map(str, violations)), moments.total(ENGAGES_ANYWAY) > 0
    if test.numeric:
        return _read_amounts(moments, a, violations, test)
    engagement = "reminder" in test.kinds

    people, buying_is_common = moments.total(ROWS), mean("never_taker").estimate + mean("cvr").estimate > 0.5

    def estimate(name: str) -> Estimate | None:
        """An event that was never seen is not impossible: allow for one more in each arm used."""
        fixed = not engagement and name in ("never_buyer", "never_taker", "ctr")
        treated_only = name in (*STRATA[:3], "ctr", "cvr")
        in_offer = 0 if fixed else 1 / sent
        in_control = 0 if fixed or treated_only else 1 / unsent
        if base := _DENOMINATORS.get(name):
            if (share := mean(base).estimate) <= 1e-9:
                return None
            return moments.mean(Score(name, a), Score(base, a), np.hypot(in_offer, in_control) / share)
        steps = Steps(in_control * people, in_offer * people)
        falls_with_buying = name in ("never_buyer", "always_buyer")
        rare_event_is_not_buying = buying_is_common and not treated_only
        falls = falls_with_buying != rare_event_is_not_buying
        return moments.skewed_mean(Score(name, a), steps.reversed if falls else steps)

    rates = {name: estimate(name) for name in RATES}
    share, withheld = rates["free_rider_share"], None
    if violations:
        withheld = f"The free-rider share is withheld: the data rejects the five strata. {reasons}"
    rates["free_rider_share"] = share.clip(0, 1) if share and not violations else None
    bounds = (max(mean("least").low, 0.0), min(max(mean("most").high, 0.0), 1.0))
    if any(violation.kind == "reminder" for violation in violations):
        bounds = 0.0, mean("cvr").high
    shares = {name: estimate(name) for name in STRATA}
    if crossover:
        shares[ENGAGES_ANYWAY] = moments.skewed_mean(ENGAGES_ANYWAY, Steps(0.0, people / unsent))
        return OfferStrata(moments.rows, shares, rates, violations, bounds, withheld)
    tail_bound = hoeffding(moments.count * mean("swing").estimate, moments.count, 0.05)
    return OfferStrata(moments.rows, shares, rates, violations, bounds, withheld, tail_bound)


def _read_amounts(moments: Moments, a: int, violations: list[Violation], test: AssumptionTest) -> OfferStrata:
    found: dict[str, Estimate | None] = dict.fromkeys(RATES)
    found |= {name: moments.skewed_mean(Score(name, a), Steps()) for name in ("ctr", "uplift")}
    late, share = (moments.ratio(Score(name, a), Score(base, a)) for name, base in _DENOMINATORS.items())
    withheld = f"The free-rider share is withheld. {' '.join(map(str, violations))}" if violations else None
    if not test.kinds:
        withheld = "An amount to prevent has no free-rider share."
    found |= {"late": late, "free_rider_share": share.clip(0, 1) if share and not withheld else None}
    return OfferStrata(
        moments.rows, dict.fromkeys(STRATA), found, violations, withheld=withheld, numeric=True
    )
