import numpy as np
import polars as pl
import pytest
from conftest import COUPON, SHOP, SIMULATED, covers, table_a, true_money
from scipy.stats import binom
from sklearn.linear_model import Ridge

import truelift as tl
from truelift.datasets.simulator import Scenario, simulate
from truelift.diagnosis.population import strata_of
from truelift.evaluation.evaluator import Evaluator
from truelift.evaluation.profit import evaluation_of
from truelift.evaluation.scored import ScoredLog
from truelift.five_strata import Chances, identify
from truelift.models.study import Study
from truelift.policy.valuation import Valuation

BUDGET = tl.Budget(share=0.3)


def test_the_estimate_matches_a_slow_reference(model, campaign):
    piece = ScoredLog.of(model, Study.for_model(model, campaign)).sample
    rows, cells, profits, sent = piece.rows, Chances.of(piece.predicted), [], []
    predicted = 20 * cells.uplift[:, 0] - 8 * cells.p11[:, 0]
    for i in range(len(rows)):
        y, c, e = rows.bought[i], rows.engaged[i], rows.propensity[i, 1]
        if rows.arm[i]:
            correction = (20 * (y - cells.mu1[i, 0]) - 8 * (c * y - cells.p11[i, 0])) / e
        else:
            correction = -20 * (y - cells.mu0[i, 0]) / (1 - e)
        sent.append(predicted[i] > 0)
        profits.append(sent[-1] * (predicted[i] + correction))
    found = tl.evaluate(model, campaign, COUPON)
    assert found.share_sent == pytest.approx(np.mean(sent))
    assert found.profit.estimate == pytest.approx(np.mean(profits))
    half = 1.96 * np.std(profits, ddof=1) / len(rows) ** 0.5
    # The folds' shared teachers add at most 45% to the variance, and skew a little more.
    assert half < found.profit.estimate - found.profit.low < 1.25 * half


def test_baselines_and_the_curve_agree_with_the_plan(model, campaign):
    found = tl.evaluate(model, campaign, COUPON, BUDGET)
    curve, everyone = found.curves["plan"], found.blanket["coupon"].profit.estimate
    assert found.share_sent == pytest.approx(0.3, abs=1e-3)
    assert curve[5].profit.estimate == pytest.approx(found.profit.estimate, abs=0.01)
    assert curve[-1].profit.estimate == pytest.approx(everyone)
    assert found.baselines["everyone"].estimate == pytest.approx(found.profit.estimate - everyone)
    assert found.baselines["random"].estimate == pytest.approx(
        found.profit.estimate - 0.3 * everyone, abs=1e-3
    )
    assert found.baselines["purchase_probability"].low > 0
    assert found.profit_lower_bound < found.profit.low


class Memoriser(tl.Auto):
    """As overfitted as a model can be: it repeats what each row of its training did."""

    def learn(self, rows, layout, rng):
        from truelift.encoding.rows import content_hash
        from truelift.five_strata import Chances

        lucky = np.unique(content_hash(rows.x)[rows.bought & (rows.arm > 0)])

        class Recall:
            def predict(self, x):
                seen = np.isin(content_hash(x), lucky)[:, None]
                return Chances(0.1 + 0 * seen, 0.11 + 0.5 * seen, 0 * seen, 0 * seen).means()

        return Recall()


@pytest.mark.parametrize("ids", [{}, {"id": "person"}])
def test_a_reworked_training_log_is_still_out_of_sample(ids):
    world = simulate(Scenario(8000, effect=0))
    log = world.log.with_row_index("person") if ids else world.log
    model = tl.fit(tl.Campaign(log[:6000], **SIMULATED, **ids), Memoriser())
    for later in (log[:6000].sample(fraction=1, shuffle=True, seed=0), log[:6000].filter(x1="web"), log):
        assert covers(tl.evaluate(model, later, tl.Coupon(margin=1), BUDGET).profit, 0)


def test_constant_scores_on_a_sorted_file_gain_nothing_over_random():
    gains = []
    for seed in range(12):
        campaign = tl.Campaign(table_a(2000, 2000).sort("bought", descending=True), **SIMULATED)
        found = tl.evaluate(tl.fit(campaign, seed=seed), campaign, tl.Coupon(margin=40, cost=10), BUDGET)
        gains.append(found.baselines["random"])
    assert sum(covers(gain, 0) for gain in gains) >= 10
    assert abs(np.mean([gain.estimate for gain in gains])) < 0.45 * (gains[0].high - gains[0].estimate)


@pytest.mark.slow
def test_repeated_people_share_a_fold_and_widen_the_interval(shop):
    def width(log):
        campaign = tl.Campaign(log, **SHOP)
        model = tl.fit(campaign)
        held = ScoredLog.of(model, Study.for_model(model, campaign, carry=["customer"])).sample.frame
        assert held.group_by("customer").agg(pl.col("__fold__").n_unique())["__fold__"].max() == 1
        everyone = tl.evaluate(model, campaign, COUPON).blanket["coupon"].profit
        return everyone.high - everyone.low

    assert width(pl.concat([shop.log[:3000]] * 4)) == pytest.approx(width(shop.log[:3000]), rel=0.15)


def test_a_later_log_is_judged_by_its_own_assignment(model):
    later = tl.shop(30_000, audience=1, seed=2)
    keep = (later.log["group"] == "holdout") | later.log["member"]
    keep |= pl.Series(np.arange(30_000) % 4 == 0)
    truth = true_money(COUPON, later.log_truth.means()).profit[keep.to_numpy()].mean()
    assert covers(tl.evaluate(model, later.log.filter(keep), COUPON).blanket["coupon"].profit, truth)


@pytest.mark.parametrize("confounding", [0, 1])
@pytest.mark.slow
def test_intervals_cover_the_truth_and_are_no_wider_than_they_need_be(confounding):
    coupon, errors = tl.Coupon(margin=1, cost=0.3), []
    for seed in range(30):
        scenario = Scenario(3000, features=8, shape="linear", buy_rate=0.2, confounding=confounding)
        world = simulate(scenario, seed=seed, audience=10_000)
        campaign = tl.Campaign(world.log, **SIMULATED)
        study = Study.of(campaign, 0)  # Shared, as learning the propensity is most of the work.
        model = tl.Auto("fast").fit_study(study)
        log = ScoredLog.of(model, study)
        sent = tl.plan(model, world.audience, coupon, BUDGET)["send"].to_numpy()
        earned = (true_money(coupon, world.audience_truth.means()).profit[:, 0] * sent).mean()
        strata = strata_of(log).strata
        pairs = [
            (strata[name], share.mean()) for name, share in identify(world.audience_truth.means()).items()
        ]
        pairs.append(
            (evaluation_of(Evaluator.of(log, Valuation.of(model, coupon, BUDGET, 0))).profit, earned)
        )
        errors.append([1.96 * (e.estimate - truth) / (e.high - e.estimate) for e, truth in pairs])
    assert (abs(np.array(errors)) < 1.96).sum(axis=0).min() >= binom.ppf(0.002, 30, 0.95)
    assert 0.8 < np.sqrt(np.mean(np.square(errors))) < 1.2


@pytest.mark.slow
def test_a_cap_for_each_user_does_not_bias_the_estimate():
    """A user's rows lie in different folds, so each row's outcome has taught its rivals' scores."""
    coupon, budget, errors = tl.Coupon(margin=1, cost=0.2), tl.Budget(per_user=1), []
    for seed in range(6):
        world = simulate(
            Scenario(6000, features=8, shape="linear", buy_rate=0.3, engagement=False, effect=0.6), seed=seed
        )
        log = world.log.with_columns(user=pl.int_range(6000) // 8)
        campaign = tl.Campaign(log, treatment="arm", outcome="bought", user="user")
        model = tl.CFDR(Ridge()).fit(campaign)
        sent = tl.plan(model, log, coupon, budget)["send"].to_numpy()
        truth = (true_money(coupon, world.log_truth.means()).profit[:, 0] * sent).mean()
        found = tl.evaluate(model, campaign, coupon, budget).profit
        errors.append(1.96 * (found.estimate - truth) / (found.high - found.estimate))
    assert np.sqrt(np.mean(np.square(errors))) < 1.5
