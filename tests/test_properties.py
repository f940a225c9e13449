"""What must hold for any valid log, and what must not change a result."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import polars as pl
import pytest
from conftest import SIMULATED
from drawn_logs import draw, examples
from hypothesis import given, strategies as st

import truelift as tl
from truelift.datasets.simulator import Scenario, simulate

STRATA = ["never_buyer", "never_taker", "coupon_taker", "coupon_buyer", "always_buyer"]
CASES = draw(8)
pytestmark = pytest.mark.xdist_group("properties")


def for_cases(cases):
    return pytest.mark.parametrize("case", cases, ids=[f"case{CASES.index(case)}" for case in cases])


@cache
def fitted(case):
    return tl.fit(tl.Campaign(case.tables()[0], **case.roles))


@dataclass
class Results:
    """Each audience row's arm by its number, and the figures with money in the case's own unit."""

    arms: list[int]
    figures: list[float]

    def assert_same(self, other):
        assert self.arms == other.arms
        assert self.figures == pytest.approx(other.figures, rel=1e-4, abs=1e-6)


def results(case, log, audience, *, roles=None, arms=None, unit=1, model=None):
    campaign, offers = tl.Campaign(log, **roles or case.roles), (arms or case.arms)[1:]
    model, coupon = model or tl.fit(campaign), case.coupon(unit, offers)
    budget = tl.Budget(share=0.4, spend=0.3 * case.rows * unit)
    plan = pl.DataFrame(tl.plan(model, audience, coupon, budget).table)
    profit = tl.evaluate(model, campaign, coupon, budget).profit * (1 / unit)
    scores = plan.select(*STRATA, "uplift", pl.col("profit", "spend") / unit).to_numpy().ravel()
    chosen = [offers.index(offer) + 1 if offer else 0 for offer in plan["offer"]]
    return Results(chosen, [profit.estimate, profit.low, profit.high, *scores])


@cache
def baseline(case):
    return results(case, *case.tables(), model=fitted(case))


@pytest.mark.slow
def test_the_logs_are_varied_and_most_give_a_plan_with_sends():
    """Or the properties of plans would hold only of empty ones."""
    assert {kind for case in CASES[:4] for kind in case.kinds} == {"number", "whole", "label", "flag", "date"}
    for setting in ("blanks", "offers", "engagement", "ids", "revenue"):
        assert len({getattr(case, setting) for case in CASES[:4]}) > 1, setting
    assert sum(any(baseline(case).arms) for case in CASES) >= 0.7 * len(CASES)


@for_cases(CASES)
def test_a_valid_log_is_fitted_and_its_strata_are_a_distribution(case):
    for table in case.tables():
        strata = tl.score(fitted(case), table).select(STRATA).to_numpy()
        assert strata.min() >= 0
        assert strata.sum(axis=1) == pytest.approx(1)


@for_cases(CASES[:4])
def test_the_order_of_the_logs_rows_changes_nothing(case):
    log, audience = case.tables()
    baseline(case).assert_same(results(case, log.sample(fraction=1, shuffle=True, seed=case.seed), audience))


@for_cases(CASES[:4])
def test_the_order_and_names_of_columns_change_nothing(case):
    log, audience = case.tables()
    rng = np.random.default_rng(case.seed)
    names = {
        name: f"Feld {number}" for name, number in zip(log.columns, rng.permutation(log.width), strict=True)
    }
    others = (
        table[list(rng.permutation(table.columns))].rename(names, strict=False) for table in (log, audience)
    )
    roles = {role: names[column] for role, column in case.roles.items()}
    baseline(case).assert_same(results(case, *others, roles=roles))


@for_cases(CASES[:4])
def test_the_spelling_of_labels_and_arms_changes_nothing(case):
    yes, no = [("Yes", "No"), ("t", "f"), ("1.0", "0")][case.seed % 3]
    flags = pl.col(pl.Boolean).replace_strict({True: yes, False: no})
    log, audience = (
        table.with_columns(pl.col("^label.*$").str.to_uppercase() + " ", flags) for table in case.tables()
    )
    arms = ["Z", "C", "B", "A"][: len(case.arms)]
    log = log.with_columns(pl.col("arm").replace(case.arms, arms))
    baseline(case).assert_same(results(case, log, audience, roles=case.roles | {"control": "Z"}, arms=arms))


FORMS = {
    "csv": lambda table, path: table.write_csv(path) or path,
    "tsv": lambda table, path: table.write_csv(path, separator="\t") or path,
    "parquet": lambda table, path: table.write_parquet(path) or path,
    "xlsx": lambda table, path: table.write_excel(path) and path,
    "pandas": lambda table, _: table.to_pandas(),
    "arrow": lambda table, _: table.to_arrow(),
}


@pytest.mark.parametrize(("place", "form"), [*((0, form) for form in FORMS), (2, "csv"), (2, "pandas")])
def test_the_file_format_and_the_frame_library_change_nothing(place, form, tmp_path):
    case = CASES[place]
    tables = (FORMS[form](table, tmp_path / f"{number}.{form}") for number, table in enumerate(case.tables()))
    baseline(case).assert_same(results(case, *tables))


@for_cases(CASES[:4])
def test_the_unit_of_money_scales_profit_and_keeps_the_decisions(case):
    (log, audience), unit = case.tables(), [1000, 0.01, 7.3][case.seed % 3]
    scaled = log.with_columns(pl.col("paid") * unit) if case.revenue else log
    baseline(case).assert_same(results(case, scaled, audience, unit=unit))


LIMITS = {"spend": st.none() | st.floats(0, 500), "min_roi": st.none() | st.floats(0, 2)}
BUDGETS = st.builds(tl.Budget, share=st.floats(0, 1), **LIMITS) | st.builds(
    tl.Budget, count=st.integers(0, 1200), **LIMITS
)


@examples(40)
@given(st.sampled_from(CASES), BUDGETS)
def test_every_budget_holds(case, budget):
    sent = tl.plan(fitted(case), case.tables()[1], case.coupon(), budget).send_list
    assert len(sent) <= (budget.count if budget.share is None else budget.share * case.rows + 1e-6)
    assert budget.spend is None or sent["spend"].sum() <= budget.spend + 1e-9
    assert (sent["profit"] >= (budget.min_roi or 0) * sent["spend"] - 1e-6).all()


@examples(6)
@given(st.sampled_from([case for case in CASES if case.ids]), st.integers(1, 3))
def test_each_person_gets_their_limit_or_all_that_pay(case, most):
    audience = case.tables()[1].with_columns(person=pl.format("Q{}", pl.int_range(pl.len()) // 6))
    wanted, sent = (
        tl.plan(fitted(case), audience, case.coupon(), tl.Budget(per_user=n)).send_list for n in (None, most)
    )
    expected = wanted.group_by("person").agg(pl.len().clip(upper_bound=most))
    assert dict(sent.group_by("person").len().rows()) == dict(expected.rows())


@for_cases(CASES)
def test_a_saved_model_scores_the_same(case, tmp_path):
    fitted(case).save(tmp_path / "model")
    for table in case.tables():
        assert tl.score(tl.load(tmp_path / "model"), table).equals(tl.score(fitted(case), table))


@for_cases(CASES)
def test_a_policy_decides_as_its_plan_did_in_a_batch_and_row_by_row(case, tmp_path):
    audience, drawn = case.tables()[1], 0.1 * (CASES.index(case) % 2)
    budget = tl.Budget(share=0.3, spend=0.3 * case.rows)
    plan = tl.plan(fitted(case), audience, case.coupon(), budget, holdout=drawn, explore=drawn)
    plan.freeze().save(tmp_path / "policy")
    policy = tl.load_policy(tmp_path / "policy")
    batch = policy.apply(audience)
    assert batch.equals(plan.table.select(batch.columns))

    singly = [policy.decide(row) for row in audience.head(100).to_dicts()]
    assert [(one.send, one.offer) for one in singly] == batch.head(100).select("send", "offer").rows()
    amounts = np.array([(one.profit, one.spend) for one in singly])
    assert amounts == pytest.approx(batch.head(100).select("profit", "spend").to_numpy(), abs=1e-6)


def test_the_number_of_cores_changes_nothing(monkeypatch):
    log, scores = simulate(Scenario(25_000, features=8)).log, []
    for cores in ("1", "2"):
        monkeypatch.setenv("OMP_NUM_THREADS", cores)
        scores.append(tl.score(tl.fit(tl.Campaign(log, **SIMULATED), tl.Auto("fast")), log))
    assert scores[0].equals(scores[1])
