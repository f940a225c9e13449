"""The one scored log, and the curves and rules that are read from it."""

from collections import Counter

import numpy as np
import polars as pl
import pytest
from conftest import COUPON, SHOP, SIMULATED
from scipy.optimize import LinearConstraint, milp

import truelift as tl
from truelift.datasets.simulator import Scenario, simulate
from truelift.encoding.rows import Rows
from truelift.evaluation import curves
from truelift.evaluation.evaluator import FoldCutoffs, Valued
from truelift.models.model import Model
from truelift.policy.allocation import Cutoff
from truelift.segments import rules


@pytest.mark.parametrize("with_audience", [False, True])
def test_a_run_scores_each_row_once(shop, with_audience, monkeypatch, tmp_path):
    rows, doubly_robust, held_out = Counter(), Rows.doubly_robust, Model.held_out

    def scoring(some, predicted):
        rows["scored"] += len(some)
        return doubly_robust(some, predicted)

    def predicting(model, some):
        rows["predicted"] += len(some)
        return held_out(model, some)

    monkeypatch.setattr(Rows, "doubly_robust", scoring)
    monkeypatch.setattr(Model, "held_out", predicting)
    campaign, audience = tl.Campaign(shop.log[:4000], **SHOP), shop.audience if with_audience else None
    tl.run(campaign, COUPON, tl.Budget(share=0.3), audience=audience).save(tmp_path)
    assert rows["scored"] == 4000
    assert 4000 <= rows["predicted"] <= 2 * 4000  # The fit also predicts them, for its payout tables.


@pytest.mark.parametrize(
    ("roles", "budget"),
    [
        ({"id": "who", "weight": "people"}, tl.Budget(share=0.3)),
        ({"id": "who", "weight": "people"}, tl.Budget(spend=50)),
        ({"user": "who"}, tl.Budget(spend=50, per_user=2)),
    ],
)
def test_each_point_of_a_curve_is_what_its_cut_offs_earn(roles, budget):
    log = simulate(Scenario(4000, offers=2, buy_rate=0.2)).log
    log = log.with_columns(who=pl.int_range(4000) // 4, people=1 + pl.int_range(4000) % 3)
    campaign = tl.Campaign(log, **SIMULATED, **roles)
    cash = tl.Cash(margin=1, cost={"offer1": 0.05, "offer2": 0.1})
    evaluation = tl.evaluate(tl.fit(campaign, tl.Auto("fast")), campaign, cash, budget)
    evaluator = evaluation.evaluator
    ladder = curves._Ladder.of(evaluator.sample, "profit")
    shadow_prices, thresholds = np.broadcast_arrays(ladder.shadow_prices, ladder.thresholds)

    for point, found in enumerate(evaluation.curves["plan"]):
        cutoffs = FoldCutoffs([*map(Cutoff, shadow_prices[point], thresholds[point])], budget.per_user)

        def earned(batch, cutoffs=cutoffs):
            valued = Valued(batch, evaluator.valuation)
            sends = valued.candidates("profit")
            everyone = sends.best(shadow_prices[-1][batch.rows.fold], None)[0]
            return valued.earned("plan", cutoffs.decide(sends, batch)) | valued.earned("all", everyone)

        plainly = curves.Outcome.read(evaluator.log.moments(earned), "plan", evaluator.steps, "all")
        assert found.share_sent == pytest.approx(plainly.share_sent)
        for metric, estimate in found.metrics.items():
            assert vars(estimate) == pytest.approx(vars(plainly.metrics[metric]))


def test_an_outside_score_keeps_to_both_limits_from_the_top_down(shop, campaign, model):
    scores = {"recency": shop.log["days_since_order"], "tied": np.ones(len(shop.log))}
    by_count = tl.compare(campaign, COUPON, tl.Budget(share=0.25, spend=1e9), scores=scores, model=model)
    by_money = tl.compare(campaign, COUPON, tl.Budget(share=0.9, spend=4000), scores=scores, model=model)
    for name in scores:
        assert by_count.plans[name].share_sent == pytest.approx(0.25)
        assert by_money.plans[name].spend.estimate * len(shop.log) == pytest.approx(4000, rel=0.2)


@pytest.mark.parametrize(("leaves", "offers", "close"), [(6, 2, 1e-9), (8, 25, 0.02)])
def test_the_choice_of_leaves_agrees_with_an_integer_programme(leaves, offers, close):
    rng = np.random.default_rng(0)
    for money in (0.0, 0.5, 1.0, 2.0, np.inf):
        profit, room = rng.normal(size=(leaves, offers)), np.array([0.6, money])
        shares = rng.dirichlet(np.ones(leaves))[:, None].repeat(offers, axis=1)
        uses = np.array([shares, rng.random((leaves, offers)) - 0.1])
        rows = np.vstack([uses.reshape(2, -1), np.eye(leaves).repeat(offers, axis=1)])
        limits = LinearConstraint(rows, ub=np.r_[room, np.ones(leaves)])
        best = -milp(-profit.ravel(), constraints=limits, integrality=1, bounds=(0, profit.ravel() > 0)).fun
        taken = np.array(rules._best_leaves(profit, uses, room))[:, None] == np.arange(1, offers + 1)
        assert ((uses * taken).sum(axis=(1, 2)) <= room + 1e-9).all()
        assert profit[taken].sum() >= best * (1 - close) - 1e-9 or not money
