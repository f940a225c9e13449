"""A send list, judged on the log."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from truelift.evaluation.contest import Mix
from truelift.evaluation.evaluator import Evaluator, Valued
from truelift.evaluation.moments import Estimate
from truelift.evaluation.profit import Evaluation
from truelift.evaluation.scored import ScoredLog
from truelift.policy.budget import Limits
from truelift.policy.candidates import Usage
from truelift.policy.planning import Plan

_LEAST_SENDS = 40  # Of the log, to value a very small plan by.


def evaluator_of(log: ScoredLog, plan: Plan, beside: Evaluator | None = None) -> tuple[Evaluator, Mix | None]:
    """Each send to an audience is valued as one under the same cut-off in the log."""
    rule, own_rows = plan.policy.rule, plan.held_out and not plan.policy.rule.experiment
    evaluator = (
        Evaluator.of(log, rule.valuation, plan)
        if own_rows
        else Evaluator(log, rule.valuation, _same_cutoff(log, plan))
    )
    evaluator = evaluator.beside(beside) if beside else evaluator
    if own_rows:
        return evaluator, None
    in_log = np.average(evaluator.offer > 0, weights=log.sample.people)
    planned = (plan.sent - plan.explored) / plan.rows / in_log if in_log else 1.0
    return evaluator, Mix(
        planned, plan.explored / plan.rows, rule.cutoff.binds or rule.valuation.binds, plan.sent / plan.rows
    )


def with_bill(evaluation: Evaluation, plan: Plan) -> Evaluation:
    """A list's spend is its own bill."""
    bill = Estimate(plan.spend, *plan.spend_range) * (1 / plan.rows)
    return replace(evaluation, plan=evaluation.plan.with_metrics(spend=bill))


def _same_cutoff(log: ScoredLog, plan: Plan) -> Limits:
    """What a plan's cut-off would use on the held-out sample, going by features alone."""
    batch, rule, per_user = log.sample, plan.policy.rule, plan.limits.per_user
    if plan.sent == plan.explored:
        return Limits(0, per_user=per_user)
    prospects = replace(Valued(batch, rule.valuation).prospects, means=log.as_new)
    sends = rule.valuation.candidates(prospects, rule.ranking)
    used, least = sends.usage(rule.cutoff.decide(sends, per_user)), _LEAST_SENDS * batch.rows.weight.mean()
    if used.sends < least:
        used = Usage(least, least * plan.spend / plan.sent)
    return Limits(used.sends, used.spend if rule.cutoff.shadow_price else math.inf, per_user)
