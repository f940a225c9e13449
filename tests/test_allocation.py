import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import linprog

import truelift as tl
from truelift.policy import allocation, selection


def test_a_count_picks_the_best_and_never_a_loss():
    profit = [5, 3, 3, -1]
    assert tl.allocate(profit, tl.Budget(count=4)).tolist() == [1, 1, 1, 0]
    picks = {tuple(tl.allocate(profit, tl.Budget(count=2), seed=seed)) for seed in range(20)}
    assert picks == {(1, 1, 0, 0), (1, 0, 1, 0)}


def test_money_ranks_by_return():
    chosen = tl.allocate([1] * 100 + [0.5] * 100, tl.Budget(spend=100), spend=[9] * 100 + [1] * 100)
    assert chosen.tolist() == [0] * 100 + [1] * 100


def test_a_floor_on_return_rules_sends_out():
    chosen = tl.allocate([[3, 1], [1, 1]], tl.Budget(min_roi=0.9), spend=[[4, 1], [2, 2]])
    assert chosen.tolist() == [2, 0]


def test_ties_fall_evenly_over_the_file():
    chosen = tl.allocate(np.ones(10_000), tl.Budget(share=0.3))
    assert chosen.sum() == 3000
    assert abs(chosen[:5000].sum() - 1500) < 100


def optimum(profit, spend, user, budget):
    n, offers = profit.shape
    rows = [sparse.kron(sparse.eye(n), np.ones(offers))]
    limits = [np.ones(n)]
    shared = {budget.count: np.ones(n * offers), budget.spend: spend.ravel()}
    for limit, use in shared.items():
        if limit is not None:
            rows.append(sparse.csr_array(use[None]))
            limits.append([limit])
    if budget.per_user:
        rows.append(sparse.csr_array(np.unique(user)[:, None] == user.repeat(offers)))
        limits.append(np.full(rows[-1].shape[0], budget.per_user))
    allowed = profit >= (budget.min_roi or 0) * spend
    bounds = np.column_stack([np.zeros(n * offers), allowed.ravel()])
    return -linprog(-profit.ravel(), sparse.vstack(rows), np.concatenate(limits), bounds=bounds).fun


@pytest.mark.parametrize("seed", range(150))
def test_allocation_keeps_every_limit_and_nears_the_lp_optimum(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    n, offers = rng.integers(5, 400), rng.integers(1, 5)
    spend = rng.uniform(0, 3, (n, offers))
    profit = [rng.normal(0.3, 1, (n, offers)), 0.5 * spend, spend - rng.random((n, offers))][seed % 3]
    if seed % 2:  # Coarse values tie often.
        profit, spend = profit.round(), spend.round()
    if seed % 5 == 0:  # Take the path of tables too large to bring together.
        monkeypatch.setattr(selection, "FEW", 3)
        monkeypatch.setattr(allocation, "_SAMPLE_ROWS", 30)
    user = rng.integers(0, n // 3 + 1, n)
    options = {
        "count": int(rng.integers(0, n)),
        "spend": 3.01 + rng.random() * n / 2,
        "per_user": int(rng.integers(1, 4)),
        "min_roi": rng.random() / 2,
    }
    budget = tl.Budget(**{name: value for name, value in options.items() if rng.random() < 0.6})

    chosen = tl.allocate(profit, budget, spend=spend, user=user, seed=seed)

    at = np.flatnonzero(chosen), chosen[chosen > 0] - 1
    assert (profit[at] > 0).all()
    assert (profit[at] >= (budget.min_roi or 0) * spend[at]).all()
    assert len(at[0]) <= (n if budget.count is None else budget.count)
    assert spend[at].sum() <= (budget.spend or np.inf) + 1e-9
    assert np.bincount(user[at[0]]).max(initial=0) <= (budget.per_user or n)
    shared = (budget.count is not None) + (budget.spend is not None)
    slack = shared * max(profit.max(), 0) * (budget.spend is not None)
    assert profit[at].sum() >= optimum(profit, spend, user, budget) - slack - 1e-4


@pytest.mark.parametrize(
    "limits", [{"share": 30}, {"count": 0.3}, {"spend": -1}, {"per_user": 0}, {"overspend_risk": 0.05}]
)
def test_a_budget_that_cannot_be_meant_is_refused(limits):
    with pytest.raises(tl.InputError):
        tl.Budget(**limits)
