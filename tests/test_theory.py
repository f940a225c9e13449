"""The incentive paper's theorems, against Monte Carlo over the library's own CF-DR scores."""

from dataclasses import dataclass

import numpy as np
import pytest
from conftest import SIMULATED, true_money

import truelift as tl
from truelift import theory
from truelift.datasets.simulator import Scenario, draw, simulate
from truelift.encoding.rows import Rows
from truelift.evaluation.guarantee import empirical_bernstein
from truelift.five_strata import Chances, identify


@dataclass
class People:
    n: int

    def __post_init__(self):
        self.rng = rng = np.random.default_rng(0)
        self.chances = rng.dirichlet([0.4] * 5, self.n)
        self.stratum = draw(rng, self.chances[:, :4])
        self.y0, self.y01 = np.isin(self.stratum, (1, 4)) * 1.0, (self.stratum == 1) * 1.0
        self.e = 0.25 + 0.5 * self.chances[:, 4]
        self.right = self.chances[:, 1] + self.chances[:, 4], self.chances[:, 1]
        self.wrong, self.flat = (np.full(self.n, 0.1), np.full(self.n, 0.4)), np.full(self.n, 0.6)

    def scores(self, mu0, mu01, e_hat, draws):
        """The always-buyer score of each row, under many assignments."""
        sent = (self.rng.random((draws, self.n)) < self.e).ravel()
        stratum, mu0, mu01, e_hat = (np.tile(part, draws) for part in (self.stratum, mu0, mu01, e_hat))
        bought = np.isin(stratum, (1, 4)) | (sent & (stratum == 3))
        rows = Rows(
            None,
            sent * 1,
            sent & (stratum > 1),
            bought,
            None,
            None,
            None,
            None,
            None,
            np.c_[1 - e_hat, e_hat],
        )
        scores = rows.doubly_robust(Chances(*np.array([mu0, mu01, 0 * mu0, 0 * mu0])[..., None]).means())
        return identify(scores, clip=False)["always_buyer"].reshape(draws, self.n)


def test_bias_and_variance_match_monte_carlo():
    p = People(40)
    scores, given = p.scores(*p.wrong, p.flat, 20_000), (p.y0, p.y01, p.e, *p.wrong, p.flat)
    assert abs(scores.mean(axis=0) - (p.stratum == 4)) == pytest.approx(theory.bias(*given), abs=0.04)
    assert scores.var(axis=0) == pytest.approx(theory.variance(*given), rel=0.05)


def test_either_nuisance_being_right_is_enough():
    p = People(200_000)

    def error(outcomes, e_hat):
        return abs(p.scores(*outcomes, e_hat, 2).mean() - (p.stratum == 4).mean())

    assert error(p.right, p.flat) < 0.005
    assert error(p.wrong, p.e) < 0.005
    assert error(p.wrong, p.flat) > 0.05
    assert not theory.bias(p.y0, p.y01, p.e, p.y0, p.y01, p.flat).any()


def test_cf_dr_varies_less_than_cf_ips():
    p = People(2000)
    robust, weighted = (p.scores(*mu, p.e, 200).var(axis=0).mean() for mu in (p.right, (0 * p.e, 0 * p.e)))
    assert robust < 0.6 * weighted
    assert weighted == pytest.approx(theory.variance(p.y0, p.y01, p.e, 0, 0, p.e).mean(), rel=0.03)


def test_the_tail_bound_holds_and_shrinks_as_one_over_root_n():
    bounds = []
    for p in (People(200), People(3200)):
        means = p.scores(*p.wrong, p.e, 500).mean(axis=1)
        bounds.append(theory.tail_bound(p.y0, p.y01, *p.wrong, p.e))
        misses = abs(means - (p.stratum == 4).mean())
        assert (misses > bounds[-1]).mean() <= 0.05 < (misses > bounds[-1] / 2).mean()
        assert (
            theory.worst_swing(*p.wrong, 1 - p.e, p.e) >= abs(theory.swing(p.y0, p.y01, *p.wrong, p.e))
        ).all()
    assert bounds[0] / bounds[1] == pytest.approx(4, rel=0.15)


def test_the_reward_bound_holds_and_shrinks_as_one_over_root_n():
    gaps = []
    for p in (People(200), People(3200)):
        policies, truth = p.rng.random((50, p.n)) < 0.4, p.chances[:, 3] - 0.4 * p.chances[:, 4]
        slack = []
        for _ in range(200):
            stratum = draw(p.rng, p.chances[:, :4])
            rewards = (stratum == 3) - 0.4 * (stratum == 4)
            best, floor = theory.reward_lower_bound(rewards, policies, 0.4)
            slack.append(policies[best] @ truth / p.n - floor)
        assert np.mean(np.array(slack) < 0) <= 0.05
        gaps.append(policies[best] @ rewards / p.n - floor)
    assert gaps[0] / gaps[1] == pytest.approx(4, rel=0.15)


def test_empirical_bernstein_holds_where_the_normal_interval_fails():
    losses = -1.0 * (np.random.default_rng(0).random((2000, 100)) < 0.01)
    means, variances = losses.mean(axis=1), losses.var(axis=1, ddof=1)
    assert (means - 1.96 * np.sqrt(variances / 100) > -0.01).mean() > 0.3
    assert (
        np.mean(
            [empirical_bernstein(m, v, 1, 100, 0.05) > -0.01 for m, v in zip(means, variances, strict=True)]
        )
        <= 0.05
    )


def test_evaluates_bound_is_below_the_truth_and_proves_a_large_profit():
    world, coupon = (
        simulate(Scenario(40_000, shape="linear", effect=2, take_rate=0.5)),
        tl.Coupon(margin=1, cost=0.2),
    )
    campaign = tl.Campaign(world.log, **SIMULATED)
    model = tl.fit(campaign, tl.Auto("fast"))
    sent = tl.plan(model, world.audience, coupon)["send"].to_numpy()
    earned = (true_money(coupon, world.audience_truth.means()).profit[:, 0] * sent).mean()
    assert 0.5 * earned < tl.evaluate(model, campaign, coupon).profit_lower_bound < earned
