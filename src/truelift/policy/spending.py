"""What a plan will really spend, going by the model's held-out rows, and the limit that keeps a budget."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from scipy.special import gammaincinv

from truelift.arrays import Array
from truelift.campaigns.observing import KEY
from truelift.encoding.rows import PERSON
from truelift.feedback import notice
from truelift.hashing import uniform
from truelift.means import guardrail
from truelift.models.model import Model
from truelift.models.payouts import Payouts
from truelift.policy.budget import Limits
from truelift.policy.candidates import of_offer
from truelift.policy.rule import Rule
from truelift.policy.valuation import Prospects, Valuation
from truelift.spelling.values import Reading
from truelift.tables.shards import LocalShards, Shards, unpack

_SAMPLE_ROWS, _LEAST_SENDS = 100_000, 100
_PACES = (1, 1, 0.5, 0.5, 0.5, 0.5, 0.25, 0.25)  # Later steps are shorter, in case the two chase each other.
_CLOSE = 0.002
_CORRELATED = 1.2  # The rows that measure the payouts also chose the plan, which adds to the variance.
_HARM_DOUBT = 1.0  # How far off a plan's expected harm may be, as a share of it, before the data speaks.
_HARM_RATIOS = (0.7, 20.0)  # Luck in the held-out rows must not loosen a limit by much.
_PRIOR_PAYOUTS = 1  # The model's own prediction counts for this many, which steadies a very small plan.


@dataclass(frozen=True)
class Bill:
    """A plan's real spend: a `certain` part for sending, and `payouts` with their `variance`.

    What the same people would cost in the control is taken off the certain part. `ratio` scales the payouts
    that the model predicts, so that its spend is this one.
    """

    certain: float
    payouts: float
    variance: float
    ratio: float

    @property
    def mean(self) -> float:
        return self.certain + self.payouts

    def quantile(self, level: float) -> float:
        """Payouts are a count of events at a rate that is itself estimated, so they are near to gamma.

        Where few are expected there may be none, for which a gamma does not allow.
        """
        if min(self.payouts, self.variance) <= 0:
            return self.mean
        shape = self.payouts**2 / self.variance
        if level < min(math.exp(-shape), 0.5):
            return self.certain
        return self.certain + float(gammaincinv(shape, level)) * self.payouts / shape


def bill(model: Model, valuation: Valuation, prospects: Prospects, offer: Array, scale: float) -> Bill:
    """For these decisions on a sample, where the audience has `scale` times its people."""
    accounts, means, amounts = valuation.accounts, prospects.means, prospects.amounts
    people, paid = scale * prospects.people * (offer > 0), accounts.payouts(means, amounts)
    predicted, unsent = people * of_offer(paid[1:].T, offer), people * paid[0]
    certain = float(people @ of_offer(accounts.sending(amounts, len(offer)).T, offer) - unsent.sum())
    if not predicted.sum() > 0:
        return Bill(certain, 0.0, 0.0, valuation.payout_ratio)
    by_chance = people * of_offer(accounts.payout_variance(means, amounts, model.order_spread), offer)
    if not model.payouts:
        sizes = scale * prospects.people.sum() / np.array(model.arm_rows[1:])
        ratio, error = 1.0, by_chance @ (sizes @ valuation.menu.parts(offer, means.offers))
    else:
        ratio, error = _held_out_ratio(model.payouts, valuation, prospects, offer, predicted)
    if model.forward:  # The next period may be busier or quieter, and the effect may have moved on.
        outlook = model.forward.payouts
        ratio *= float(np.exp(outlook.shift))
        error += (outlook.error * ratio * predicted.sum()) ** 2
    payouts, variance = ratio * float(predicted.sum()), ratio * by_chance.sum() + error
    if model.payouts and unsent.sum() > 0:
        control_ratio, error = _held_out_ratio(
            model.payouts, valuation, prospects, offer, unsent, control=True
        )
        correction = (control_ratio - 1) * float(unsent.sum())
        return Bill(certain - correction, payouts, variance + error, ratio - correction / predicted.sum())
    return Bill(certain, payouts, variance, ratio)


def _held_out_ratio(
    payouts: Payouts,
    valuation: Valuation,
    prospects: Prospects,
    offer: Array,
    predicted: Array,
    *,
    control: bool = False,
) -> tuple[float, float]:
    """Observed over expected payouts among held-out rows like the chosen ones, and the spend's variance
    from that ratio's error. With `control`, among such rows that were not sent the offer."""
    accounts, means = valuation.accounts, prospects.means
    earned, expected, observed, variance, payout_sizes = accounts.earned_on(means), 0.0, 0.0, 0.0, 0.0
    costs = [accounts.costs[0]] * len(valuation.offers) if control else accounts.costs[1:]
    paid_on = np.array([accounts.paid_on(cost, means) for cost in costs])
    # The tables count redemptions. Where each is paid by its order's size, that size adds to the error.
    spread = max(accounts.spread(cost, means, 1.0) for cost in costs)
    planned = predicted * valuation.menu.parts(offer, means.offers)
    for paid in sorted(set(paid_on)):
        on_this = planned * (paid_on == paid)[offer - 1]
        for table, scale in payouts.like(
            means, prospects.key, prospects.fold, on_this, earned, paid, control=control
        ):
            expected, observed = expected + scale @ table.expected, observed + scale @ table.observed
            variance += _CORRELATED * scale**2 @ (table.variance + (spread - 1) * table.observed)
            payout_sizes += scale**2 @ table.expected * table.payout
    if not expected > 0:
        return 1.0, 0.0
    # Half a payout more, as in Jeffreys' prior, makes real spend over a budget set by the ratio unbiased.
    step = payout_sizes / expected
    exposure = expected + _PRIOR_PAYOUTS * step
    ratio = max(observed + (_PRIOR_PAYOUTS + 0.5) * step, 0.0) / exposure
    variance += (_PRIOR_PAYOUTS + 0.5) * step**2
    return float(ratio), float(variance * (predicted.sum() / exposure) ** 2)


def harm_ratios(model: Model, valuation: Valuation, prospects: Prospects, offer: Array) -> dict[str, float]:
    """For each guardrail: what these sends really add to it, over what the model expects.

    A plan picks the rows that look harmless, and so picks those whose harm was underestimated. The held-out
    correction is a difference between two arms, and is shrunk where it is mostly noise.
    """
    means, accounts, ratios = prospects.means, valuation.accounts, {}
    parts, earned = prospects.people * valuation.menu.parts(offer, means.offers), accounts.earned_on(means)
    for place, name in enumerate(valuation.menu.guardrails):
        quantity, correction, variance = guardrail(place), 0.0, 0.0
        for sign, level in (1, means.sent(quantity)), (-1, means.unsent(quantity)):
            assert model.payouts
            for table, scale in model.payouts.like(
                means, prospects.key, prospects.fold, parts * level.T, earned, quantity, control=sign < 0
            ):
                correction += sign * scale @ (table.observed - table.expected)
                variance += scale**2 @ table.variance
        predicted = float((parts * means.effect(quantity).T).sum())
        doubt = (_HARM_DOUBT * predicted) ** 2 + max(correction**2 - 4 * variance, 0)
        corrected = predicted + correction * doubt / (doubt + variance + 1e-300)
        ratios[name] = float(np.clip(corrected / predicted, *_HARM_RATIOS)) if predicted > 0 else 1.0
    return ratios


@dataclass(frozen=True)
class Calibrated:
    """A `rule` whose valuation has the right `payout_ratio`, the `limits` to plan to, the `bill`, and the
    `harm_ratios`."""

    rule: Rule
    limits: Limits
    bill: Bill
    harm_ratios: dict[str, float]


def calibrated(model: Model, rule: Rule, scored: Shards, people: float, reading: Reading) -> Calibrated:
    """The ratio depends on the plan, and the plan on the ratio, so a sample is planned until they agree.

    The budget is for `people`, of whom `scored` holds all that could be chosen.
    """
    budget, share = rule.valuation.budget, min(1.0, _SAMPLE_ROWS / max(scored.total(len), 1))
    unit = PERSON if budget.per_user else KEY
    frame = scored.map(lambda f: f.filter(uniform(unpack(f, unit), 0, "spend") < share)).collect().sort(KEY)
    prospects, limits = Prospects.of(frame, rule.valuation, reading), budget.limits(people)
    if budget.spend is not None and model.payouts is None:
        notice(
            "This model is from an earlier release, and cannot correct its spend by held-out rows, so a plan "
            "may overspend. Fit it again."
        )
    ratios = dict.fromkeys(rule.valuation.menu.guardrails, 1.0)
    for pace in _PACES:
        rule, offer, scale = _sample_plan(rule, limits, frame, share, reading)
        found, ratio = bill(model, rule.valuation, prospects, offer, scale), rule.valuation.payout_ratio
        settled = math.isclose(found.ratio, ratio, rel_tol=_CLOSE)
        valuation = replace(rule.valuation, payout_ratio=ratio + pace * (found.ratio - ratio))
        rule = replace(rule, valuation=valuation)
        if budget.spend and budget.overspend_risk and found.mean > 0:
            safe = budget.spend * min(1.0, found.mean / found.quantile(1 - budget.overspend_risk))
            settled &= math.isclose(safe, limits.spend, rel_tol=_CLOSE)
            limits = replace(limits, spend=limits.spend + pace * (safe - limits.spend))
        settled |= not budget.on_money
        for name, harm_ratio in harm_ratios(model, rule.valuation, prospects, offer).items():
            settled &= name not in limits.guardrails or math.isclose(harm_ratio, ratios[name], rel_tol=0.03)
            ratios[name] += pace * (harm_ratio - ratios[name])
        limits = replace(
            limits, guardrails={n: most / ratios[n] for n, most in budget.guardrail_limits.items()}
        )
        if settled:
            break
    return Calibrated(rule, limits, found, ratios)


def _sample_plan(
    rule: Rule, limits: Limits, frame: pl.DataFrame, share: float, reading: Reading
) -> tuple[Rule, Array, float]:
    """The sample's rule and offers, and how many times it the whole plan is.

    A tiny plan gets more than its share.
    """
    prospects = Prospects.of(frame, rule.valuation, reading)
    while True:
        fitted = rule.within(limits.scaled(share), LocalShards.of(frame), reading, strict=False)
        offer = fitted.decide(prospects).offer
        if share >= 1 or np.count_nonzero(offer) >= _LEAST_SENDS or not limits.shared:
            return fitted, offer, 1 / share
        share = min(1.0, 10 * share)
