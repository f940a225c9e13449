"""The same plan under other budgets, for the report's slider. Each is judged as the recommended one is."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from truelift.campaigns.observing import KEY
from truelift.encoding.rows import PERSON
from truelift.evaluation.contest import Mix
from truelift.evaluation.evaluator import Evaluator
from truelift.evaluation.lists import evaluator_of, with_bill
from truelift.evaluation.profit import at_other_budgets
from truelift.feedback import InputError, listening
from truelift.policy.allocation import Cutoff
from truelift.policy.budget import Budget
from truelift.policy.planning import Plan, plan_scored
from truelift.reporting.summary import Summary

_SHARES = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8)
_TIMES_THE_SPEND = (0.25, 0.5, 1.5, 2, 4)
_MANY_OFFERS = 8  # Each budget is then several times the work, so every other one is tried.
AUDIENCE_ROWS = 100_000  # Of a larger audience, about this many stand for it at the other budgets.


def flags(budget: Budget) -> str:
    """Those that give a budget on the command line."""
    words = []
    for flag, amount in {
        "--budget": budget.count,
        "--spend": budget.spend,
        "--min-roi": budget.min_roi,
        "--per-user": budget.per_user,
        "--min-sends": budget.min_sends,
    }.items():
        words += [] if amount is None else [flag, f"{amount:.15g}"]
    for flag, share in {"--budget": budget.share, "--overspend-risk": budget.overspend_risk}.items():
        words += [] if share is None else [flag, f"{100 * share:.10g}%"]
    for flag, limits in {
        "--limit": budget.guardrail_limits,
        "--cap": budget.cap,
        "--spend": budget.group_spend,
    }.items():
        words += [word for name, most in limits.items() for word in (flag, f"{name}={most:.15g}")]
    repeated = {
        "--offer": budget.offers,
        "--exclude": budget.exclude,
        "--spend-by": [*filter(None, [budget.spend_by])],
    }
    repeated["--eligible"] = [f"{offer}={column}" for offer, column in budget.eligible.items()]
    return shlex.join(
        [*words, *(word for flag, texts in repeated.items() for text in texts for word in (flag, text))]
    )


def size(summary: Summary) -> float:
    """How much a summary's budget allows: in money where the recommended one does, and otherwise in sends."""
    limits = summary.budget.limits(summary.rows)
    return limits.sends if (summary.recommended or summary).budget.spend is None else limits.spend


def described(summary: Summary) -> str:
    """Its budget, in words."""
    budget = summary.budget
    if (summary.recommended or summary).budget.spend is not None:
        return "No limit on spend" if budget.spend is None else f"Spend at most {summary.money(budget.spend)}"
    if budget.count is not None:
        return f"Send to at most {size(summary):,.0f} {summary.people}"
    return (
        "No limit on sends"
        if budget.share is None
        else f"Send to at most {100 * budget.share:.4g}% of {summary.people}"
    )


def _budgets(summary: Summary) -> Iterator[Budget]:
    """Rising, and ending with no limit."""
    budget, every = summary.budget, 1 + (len(summary.evaluation.blanket) > _MANY_OFFERS)
    if budget.spend is None:
        yield from (replace(budget, share=share, count=None) for share in _SHARES[every - 1 :: every])
        yield replace(budget, share=None, count=None)
    else:
        yield from (
            replace(budget, spend=float(f"{budget.spend * times:.4g}"))
            for times in _TIMES_THE_SPEND[every - 1 :: every]
        )
        yield replace(budget, spend=None, overspend_risk=None)


def stops(summary: Summary) -> list[Summary]:
    """The summary among those of other budgets, in order. They end at the first that is not used up."""
    main, plan, plans = summary.evaluation.evaluator, summary.judged, list[Plan | None]()
    audience = plan and plan.audience.thinned(AUDIENCE_ROWS, PERSON if summary.budget.per_user else KEY)
    others: list[tuple[Evaluator, Mix | None]] = []
    with listening(summary.notices):
        for budget in _budgets(summary) if summary.evaluation.unlimited.share_sent else ():
            if budget.limits(summary.rows) == summary.budget.limits(summary.rows):
                used_up = _is_used_up(
                    summary.budget,
                    summary.considered,
                    summary.evaluation.spend.estimate * summary.scale,
                    summary.rows,
                )
                if not used_up:
                    break
                continue
            valuation = replace(main.valuation, budget=budget, payout_ratio=1.0, prices=None)
            with suppress(InputError):  # Exploring alone may be over a small budget.
                if plan and audience:
                    rule = replace(plan.policy.rule, valuation=valuation, cutoff=Cutoff())
                    other = replace(plan_scored(plan.policy.model, audience, rule), held_out=plan.held_out)
                    others.append(evaluator_of(main.log, other, main))
                    plans.append(other)
                    sent, spend = float(other.sent), other.spend
                else:
                    others.append((evaluator := Evaluator.of(main.log, valuation).beside(main), None))
                    plans.append(None)
                    used, scale = (
                        evaluator.candidates.usage(evaluator.offer),
                        summary.rows / main.log.sample.rows.weight.sum(),
                    )
                    sent, spend = used.sends * scale, used.spend * scale
                if not _is_used_up(budget, sent, spend, summary.rows):
                    break
    found = [
        replace(
            summary,
            evaluation=with_bill(evaluation, other) if other else evaluation,
            judged=other,
            recommended=summary,
        )
        for evaluation, other in zip(at_other_budgets(summary.evaluation, others), plans, strict=True)
    ]
    return sorted([summary, *found], key=size)


def _is_used_up(budget: Budget, sent: float, spend: float, rows: int) -> bool:
    """Whether a larger budget might send more."""
    if budget.spend is not None:
        return spend > (0.5 if budget.overspend_risk else 0.97) * budget.spend
    return sent > 0.97 * budget.limits(rows).sends
