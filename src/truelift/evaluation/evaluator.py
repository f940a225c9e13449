"""Plans on held-out rows: each fold gets its own share of the budget, and its own cut-off."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from truelift.accounts import Money, amount_in
from truelift.arrays import Array
from truelift.encoding.rows import FOLDS, PERSON
from truelift.evaluation.moments import Columns, Score, Steps
from truelift.evaluation.scored import Batch, ScoredLog
from truelift.means import LATER, OUTCOME, YES_OR_NO, Means, guardrail
from truelift.models.model import Ranking
from truelift.policy.allocation import Cutoff, decide, solve
from truelift.policy.budget import Limits
from truelift.policy.candidates import Candidates, of_offer
from truelift.policy.planning import Plan
from truelift.policy.rule import Rule
from truelift.policy.spending import calibrated
from truelift.policy.valuation import Prospects, Valuation
from truelift.tables.shards import LocalShards

RULED_OUT = -1e38
AFTERWARD = "profit after the window"
AT_NEIGHBOURS = "profit at the dose below", "profit at the dose above"


@dataclass(frozen=True, kw_only=True)
class CappedCandidates(Candidates):
    """Under a cap, a row competes with its user's other rows, whose own fits saw its outcome.

    So its rivals are scored by the fit that holds it out: `views` has each fit's candidates.
    """

    folds: Sequence[Array]
    views: Sequence[Candidates]

    def best(self, shadow_price: float | Array, per_user: int | None) -> tuple[Array, Array]:
        offer, worth = super().best(shadow_price, None)
        for members, view in zip(self.folds, self.views, strict=True):
            if per_user and len(members):
                in_fold = np.broadcast_to(shadow_price, worth.shape)[members[0]]
                worth[members] = view.best(in_fold, per_user)[1][members]
        return offer, worth


def only(sends: Candidates, allowed: Array) -> Candidates:
    """The same candidates with all others ruled out. `allowed` broadcasts to (offers, rows)."""
    if isinstance(sends, CappedCandidates):
        sends = replace(sends, views=[only(view, allowed) for view in sends.views])
    return replace(sends, gain=np.where(allowed, sends.gain, RULED_OUT))


def alone(sends: Candidates, offer: int) -> Candidates:
    """The same candidates with just one of the offers, counted from 0."""
    if isinstance(sends, CappedCandidates):
        sends = replace(sends, views=[alone(view, offer) for view in sends.views])
    return replace(sends, gain=sends.gain[[offer]], spend=sends.spend[[offer]])


def under(by_offer: Array, offer: Array) -> Array:
    """Each row's value under its decision, where 0 is no send and is worth nothing."""
    return of_offer(by_offer, offer) * (offer > 0)


@dataclass(frozen=True)
class Valued:
    """Held-out rows under a valuation: what each send is expected to earn, and scores of what it did."""

    batch: Batch
    valuation: Valuation

    @cached_property
    def prospects(self) -> Prospects:
        return Prospects.of(self.batch.frame, self.valuation, self.batch.reading)

    @property
    def expected(self) -> Money:
        return self.valuation.money(self.prospects.means, self.prospects.amounts)

    def money(self, means: Means) -> Money:
        """What other means of these rows are worth, with no correction to their payouts."""
        return self.valuation.accounts.money(means, self.prospects.amounts)

    def under(self, valuation: Valuation) -> Valued:
        """The same rows and amounts under another budget, with all that need not be worked out again."""
        if valuation.ranks_as(self.valuation):
            return self
        other = Valued(self.batch, valuation)
        vars(other).update({name: vars(self)[name] for name in ("prospects", "scores") if name in vars(self)})
        return other

    @cached_property
    def _candidates(self) -> dict[Ranking, Candidates]:
        return {}

    def candidates(self, ranking: Ranking) -> Candidates:
        """Those by profit are kept, as every budget needs them."""
        if ranking in self._candidates:
            return self._candidates[ranking]
        sends, *views = (
            self.valuation.candidates(replace(self.prospects, means=means), ranking)
            for means in (self.prospects.means, *self.batch.by_every_fit)
        )
        sends = CappedCandidates(**vars(sends), folds=self.batch.folds, views=views) if views else sends
        return self._candidates.setdefault(ranking, sends) if ranking == "profit" else sends

    @cached_property
    def judged(self) -> Array:
        """Which sends have overlap, shaped (rows, offers)."""
        return self.batch.judges(self.valuation.menu)

    @cached_property
    def scores(self) -> dict[str, Array]:
        """Each metric's doubly robust scores, shaped (rows, offers). Sends without overlap gain nothing."""
        means, accounts, amounts = self.batch.scores, self.valuation.accounts, self.prospects.amounts
        money = accounts.money(means, amounts, paid=self._payout_scores() if accounts.by_order else None)
        waste, uplift = (
            accounts.waste(means, self.prospects.means, amounts),
            accounts.menu.effect(means, OUTCOME),
        )
        if LATER in means.quantities:
            uplift = uplift + accounts.menu.effect(means, LATER)
        metrics = {"profit": money.profit, "spend": money.spend, "conversions": uplift, "waste": waste}
        for place, name in enumerate(accounts.menu.guardrails):
            metrics[guardrail(place)] = accounts.harm(means, name)
        for metric, menu in zip(AT_NEIGHBOURS, accounts.menu.neighbours(), strict=False):
            as_if, as_is = (
                replace(accounts, menu=m).money(means, amounts).profit for m in (menu, accounts.menu)
            )
            metrics[metric] = money.profit + as_if - as_is
        if later := self.batch.later_scores:
            metrics[AFTERWARD] = accounts.later(later, accounts.earned_on(means), amounts)
        supported = self.judged.astype(float)
        return {"sent": np.ones_like(waste)} | {name: table * supported for name, table in metrics.items()}

    def _payout_scores(self) -> Array:
        """For a payout that depends on each order's size, shaped (1 + offers, rows)."""
        accounts, rows, predicted = self.valuation.accounts, self.batch.rows, self.prospects.means
        as_sent = np.array([rows.as_sent(predicted.by_arm(quantity)) for quantity in predicted.quantities])
        in_own_arm = replace(predicted, values=np.broadcast_to(as_sent.T[:, None], predicted.values.shape))
        expected, own = (accounts.payouts(means, {}) for means in (predicted, in_own_arm))
        redeemed = rows.bought & (rows.engaged | (not accounts.menu.engagement))
        amount, orders = rows.observed()[amount_in(predicted)], rows.orders(accounts.menu.counts_orders)
        paid = redeemed * np.array([accounts.discount(cost, amount, orders) for cost in accounts.costs])
        return expected + accounts.menu.by_arm(rows.inverse_propensity(1 + predicted.offers)).T * (paid - own)

    def earned(self, plan: Hashable, offer: Array, *metrics: str) -> Columns:
        """The scores of a plan's decisions, for these metrics or else for all."""
        return {Score(metric, plan): under(self.scores[metric], offer) for metric in metrics or self.scores}


@dataclass(frozen=True)
class FoldCutoffs:
    """A cut-off for each fold."""

    cutoffs: list[Cutoff]
    per_user: int | None

    @classmethod
    def solve(cls, sends: Candidates, sample: Batch, limits: Sequence[Limits]) -> FoldCutoffs:
        """Each fold's `limits` are for the whole sample, and it gets its share of them."""
        people, frame, cutoffs = sample.rows.weight, sends.frame(), []
        for fold, (members, whole) in enumerate(zip(sample.folds, limits, strict=True)):
            if isinstance(sends, CappedCandidates):
                cutoffs.append(solve(LocalShards.of(sends.views[fold].frame()), whole))
            else:
                share = people[members].sum() / people.sum()
                cutoffs.append(solve(LocalShards.of(frame[members]), whole.scaled(share)))
        return cls(cutoffs, limits[0].per_user)

    def decide(self, sends: Candidates, batch: Batch) -> Array:
        by_fold = np.array([(c.shadow_price, c.threshold, c.tie_break) for c in self.cutoffs]).T
        shadow_price, threshold, tie_break = by_fold.take(batch.rows.fold, axis=1)
        return decide(sends, shadow_price, threshold, tie_break, self.per_user)


@dataclass(frozen=True)
class Evaluator:
    """A scored log, and the plan to judge on it. `limits` are for the log's sample."""

    log: ScoredLog
    valuation: Valuation
    limits: Limits

    @classmethod
    def of(cls, log: ScoredLog, valuation: Valuation, plan: Plan | None = None) -> Evaluator:
        """For the plan that a valuation gives on the log's own rows. Pass that `plan` if it is made."""
        budget, limits = valuation.budget, valuation.budget.limits(log.people)
        if plan:
            valuation, limits = plan.policy.rule.valuation, plan.limits
        elif budget.on_money or limits.many:
            rule = Rule(valuation, log.model.ranking)
            calibration = calibrated(log.model, rule, log.shards, log.people, log.reading)
            valuation, limits = calibration.rule.valuation, calibration.limits
            if limits.min_sends:  # It alone can conflict with the others, which only an exact plan shows.
                shards = log.shards.regroup(PERSON) if limits.per_user else log.shards
                valuation = calibration.rule.within(limits, shards, log.reading).valuation
        return cls(log, valuation, limits.scaled(log.sample.rows.weight.sum() / log.people))

    def beside(self, other: Evaluator) -> Evaluator:
        """With what another, of the same log and amounts, has worked out already."""
        vars(self).update(sample=other.sample.under(self.valuation), steps=other.steps)
        return self

    @cached_property
    def sample(self) -> Valued:
        return Valued(self.log.sample, self.valuation)

    @cached_property
    def candidates(self) -> Candidates:
        """The sample's, by the model's own ranking."""
        return self.sample.candidates(self.log.model.ranking)

    @cached_property
    def cutoffs(self) -> FoldCutoffs:
        return FoldCutoffs.solve(self.candidates, self.log.sample, [self.limits] * FOLDS)

    @cached_property
    def offer(self) -> Array:
        """The plan's decisions on the sample."""
        return self.cutoffs.decide(self.candidates, self.log.sample)

    @property
    def offer_shares(self) -> Array:
        """Of the plan's sends, the share that each offer has."""
        sends = np.bincount(self.offer, self.log.sample.people, 1 + len(self.valuation.offers))[1:]
        return sends / max(sends.sum(), 1e-300)

    @cached_property
    def share_passed_over(self) -> float:
        """Of the people in the sample whom a cap leaves open, the share that get nothing."""
        allowed = self.candidates.best(0.0, self.limits.per_user)[1] > -np.inf
        return float(np.average(self.offer == 0, weights=self.log.sample.rows.weight * allowed + 1e-300))

    @cached_property
    def steps(self) -> dict[str, Steps]:
        """For each metric, how far one more of the rarer outcome, or a large amount, moves its total."""
        sample, accounts = self.log.sample, self.valuation.accounts
        rows, compared, predicted = sample.rows, sample.supported, sample.predicted
        size, spread = 1.0, self.log.model.order_spread if accounts.uses_amounts else 1.0
        buying_is_rare = predicted.numeric or np.average(rows.bought, weights=rows.weight * compared) < 0.5
        if predicted.numeric:
            size, spread = _surprise(sample, OUTCOME, np.sign(rows.outcome.sum()))
        purchase = self.sample.money(one_purchase(predicted, size, 1.0 if predicted.numeric else spread))
        rarer = compared & (rows.bought == buying_is_rare)
        people = np.average(rows.weight, weights=rarer if rarer.any() else compared)
        inverse = accounts.menu.by_arm(compared[:, None] / np.asarray(rows.propensity).clip(min=1e-9)).T

        def in_each_arm(worth: Array | float) -> tuple[float, float]:
            """What one event adds among the controls, and under the offer where it adds most."""
            totals = ((abs(np.transpose(worth)) * arms).sum(axis=1) for arms in (inverse[:1], inverse[1:]))
            control, offer = (people * total.max() / compared.sum() for total in totals)
            return float(control), float(offer)

        def moves(worth: Array | float) -> Steps:
            steps = Steps(*in_each_arm(worth))
            return steps if buying_is_rare and size > 0 else steps.reversed

        profit, paid, harms = moves(purchase.gross), in_each_arm(purchase.payout)[1], {}
        for place, name in enumerate(accounts.menu.guardrails):
            harm = harms[guardrail(place)] = Steps(*in_each_arm(_surprise(sample, guardrail(place), 1)[0]))
            cost = accounts.incentive.guardrail_costs.get(name, 0.0)
            profit = Steps(max(profit.down, cost * harm.up), max(profit.up, cost * harm.down))
        return {
            "profit": Steps(max(profit.down, paid), profit.up, spread),
            "spend": Steps(0.0, paid),
            "conversions": moves(size)._replace(spread=spread if predicted.numeric else 1.0),
            "waste": Steps(paid, moves(purchase.payout).down),
        } | harms


def _surprise(batch: Batch, quantity: str, side: float) -> tuple[float, float]:
    """The residual on one `side` that a unit of the quantity typically belongs to, and that over their mean.

    With none to go by, as for an event that never happened, it is 1.
    """
    residual = batch.rows.observed()[quantity] - batch.rows.as_sent(batch.predicted.by_arm(quantity))
    if not len(large := abs(residual[residual * side > 1e-9])):
        return 1.0, 1.0
    size = float(large @ large / large.sum())
    return side * size, size / float(large.mean())


def one_purchase(predicted: Means, size: float = 1.0, spread: float = 1.0) -> Means:
    """The means if each row engaged and bought when sent an offer, and did nothing otherwise.

    A numeric outcome is then `size`, and an order is `spread` times the one predicted.
    """
    sent = np.broadcast_to(np.arange(1 + predicted.offers) > 0, predicted.values.shape[:2])
    means = Means.stack(dict.fromkeys(YES_OR_NO, sent))
    means = (means.with_sizes(size, size) if predicted.numeric else means).with_orders_of(predicted, spread)
    return means.adding({name: 0 * sent for name in predicted.quantities if name not in means.quantities})
