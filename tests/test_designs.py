"""Waves, stores, weights, copies and the outcome's direction: each gives the truth, or is refused."""

import datetime as dt

import numpy as np
import polars as pl
import pytest
from conftest import SIMULATED, covers, flags, leaves, table_a
from shops import (
    COUPON,
    FAST,
    FREE,
    NO_ID,
    ROLES,
    THIRD,
    customers,
    responses,
    run,
    shop_log,
    true_profit,
    width,
)

import truelift as tl
from truelift.campaigns import sampling
from truelift.models.study import Study


def everyone(result):
    return next(iter(result.report.summary.evaluation.blanket.values())).profit


@pytest.fixture(scope="module")
def waves():
    """The offer does nothing. The second wave was sent it more, and bought more."""
    first, second = shop_log(3000, 1, 0, 0.3, -2.4), shop_log(3000, 2, 0, 0.8, -1.2)
    return pl.concat([first.with_columns(wave=1), second.with_columns(wave=2)])


def test_a_confounder_that_the_audience_lacks_is_refused_and_its_advice_is_right(waves):
    with pytest.raises(tl.InputError, match=r"'wave' predicts.*adjust_for=\['wave'\].*ignore=\['wave'\]"):
        run(waves, audience=customers(500))
    result = run(waves, audience=customers(500), adjust_for=["wave"])
    assert result.verdict != "send"
    assert covers(everyone(result), 0)
    assert "wave" not in result.model.features
    assert abs(tl.score(result.model, customers(500))["uplift"].mean()) < 0.03  # Unadjusted, it is 0.09.


def test_a_later_log_is_checked_for_its_own_confounders(waves, command, tmp_path):
    tl.fit(tl.Campaign(shop_log(3000), **ROLES), FAST).save(tmp_path / "m")
    waves.write_csv(tmp_path / "log.csv")
    words = "evaluate", tmp_path / "m", tmp_path / "log.csv", "--margin", 20, "--json"
    assert "--adjust-for 'wave'" in command(*words).err
    profit = command(*words, "--adjust-for", "wave").json["profit"]
    assert profit["low"] < 0 < profit["high"]


def test_waves_that_favoured_different_channels_are_found():
    people, rng = customers(6000), np.random.default_rng(0)
    wave = rng.integers(0, 2, 6000)
    sent = rng.random(6000) < np.where((people["idle"].to_numpy() > 180) == wave, 0.7, 0.3)
    with pytest.raises(tl.InputError, match="'wave' predicts"):
        run(responses(people, sent).with_columns(wave=wave), audience=people)


@pytest.mark.parametrize("spelled", [int, "B{}".format])
@pytest.mark.slow
def test_many_branches_with_their_own_send_rates_are_adjusted_for(spelled):
    rng, people = np.random.default_rng(0), customers(8000)
    branch, keen = rng.integers(0, 300, 8000), rng.random(300)
    log = responses(
        people, rng.random(8000) < 0.15 + 0.7 * keen[branch], effect=0, base=-3 + 2.5 * keen[branch]
    )
    log = log.with_columns(branch=pl.Series(map(spelled, (1000 + branch).tolist())))
    with pytest.raises(tl.InputError, match="'branch' predicts"):
        run(log, audience=people)
    naive = everyone(run(log, ignore=["branch"])).estimate
    for result in (run(log), run(log, audience=people, adjust_for=["branch"])):
        assert abs(everyone(result).estimate) < naive / 4
        assert result.verdict != "send"


def test_offers_tested_in_different_waves_are_taken_one_at_a_time(waves):
    log = waves.with_columns(
        sent=pl.when(sent=1).then(pl.format("offer{}", "wave")).otherwise(pl.lit("none"))
    )
    with pytest.raises(tl.InputError, match=r"offers do not overlap: 'wave'.*offers=\['offer\d'\]"):
        run(log, adjust_for=["wave"])
    assert covers(everyone(run(log, adjust_for=["wave"], offers=["offer2"])), 0)


@pytest.mark.parametrize("roles", [ROLES, NO_ID])
def test_rows_repeated_for_buyers_alone_are_refused(roles):
    log = shop_log(4000, effect=0)
    log = log if roles["id"] else log.drop("customer")
    with pytest.raises(tl.InputError, match="as after a join"):
        run(pl.concat([log, log.filter(used=1, bought=1)]), roles=roles)


def test_other_columns_that_the_audience_lacks_are_dropped():
    log = shop_log(4000).with_columns(
        noise=pl.int_range(4000) % 7,
        paid=pl.col("bought") * pl.col("basket"),
        code=pl.when(sent=1).then(pl.lit("X")),
    )
    assert run(log, audience=customers(500)).model.features == ["basket", "channel", "idle", "visits"]


@pytest.mark.parametrize("keep", ["customer", "nothing", "ignored", "row number"])
def test_copies_give_the_interval_of_the_rows_copied(keep, caplog):
    log = shop_log(2000, effect=0)
    tripled, roles = pl.concat([log] * 3), NO_ID | ({"ignore": ["customer"]} if keep == "ignored" else {})
    if keep in ("nothing", "row number"):
        tripled = tripled.drop("customer")
    if keep == "row number":
        tripled, roles = tripled.with_row_index("line"), ROLES | {"id": "line"}
    result = run(tripled, budget=THIRD, roles=roles)
    assert width(everyone(result)) == pytest.approx(width(everyone(run(log))), rel=0.1)
    assert result.verdict != "send"
    assert "4,00" in caplog.text
    assert ("'customer' repeats like a person's id" in caplog.text) == (keep in ("customer", "ignored"))


def test_copies_in_a_later_log_share_an_error():
    model, later = (
        tl.fit(tl.Campaign(shop_log(2000).drop("customer"), **NO_ID), FAST),
        shop_log(2000, 5).drop("customer"),
    )
    once, thrice = (tl.evaluate(model, pl.concat([later] * times), FREE).profit for times in (1, 3))
    assert width(thrice) == pytest.approx(width(once), rel=0.1)


def test_a_person_under_any_name_is_found_by_their_arm(caplog):
    people = (
        customers(4000)
        .with_columns(customer=pl.int_range(4000) // 5 * 7919 % 10_007)
        .rename({"customer": "k"})
    )
    sent = np.random.default_rng(0).random(800).repeat(5) < 0.5
    assert run(responses(people, sent), roles=NO_ID).model.layout.roles.cluster == "k"
    assert "cluster='k'" in caplog.text


def test_rows_that_coincide_because_the_features_are_few_stay_independent(caplog):
    log = shop_log(6000).select("visits", "channel", "sent", "used", "bought")
    arms = log.group_by("sent").agg(variance=pl.col("bought").var() / pl.len())
    assert width(everyone(run(log, roles=NO_ID))) == pytest.approx(
        20 * 3.92 * arms["variance"].sum() ** 0.5, rel=0.05
    )
    assert "repeat" not in caplog.text


def stores(seed):
    rng, store = np.random.default_rng(seed), np.arange(3000) % 30
    return customers(3000, seed).with_columns(
        store=np.char.add("S", store.astype(str)),
        sent=(rng.permutation(30) % 2)[store],
        used=0,
        bought=rng.binomial(1, rng.uniform(0.05, 0.55, 30)[store]),
    )


def test_randomised_stores_are_refused_and_clustering_matches_a_t_test():
    log = stores(0)
    for audience in (None, customers(100)):
        with pytest.raises(tl.InputError, match=r"cluster='store'") as refusal:
            run(log, audience=audience)
        assert "ignore" not in str(refusal.value)
    means = (
        log.group_by("store", "sent")
        .agg(pl.mean("bought"))
        .group_by("sent")
        .agg(pl.col("bought").var() / pl.len())
    )
    for roles in ({"cluster": "store"}, {"ignore": ["store"]}):
        result = run(log, **roles)
        assert width(everyone(result)) == pytest.approx(
            20 * 2 * 2.048 * means["bought"].sum() ** 0.5, rel=0.25
        )
        assert "customer" in result.plan.table.columns
    with pytest.raises(tl.InputError, match="at least 4"):
        run(log.with_columns(store=pl.col("sent") + 2 * (pl.int_range(3000) % 3)), cluster="store")


def test_a_cluster_cannot_be_declared_after_the_fit():
    log = stores(0).rename({"store": "g"})
    model = tl.fit(tl.Campaign(log, **ROLES, ignore=["g"]), FAST)
    with pytest.raises(tl.InputError, match="Fit it again"):
        tl.evaluate(model, tl.Campaign(log, **ROLES, cluster="g"), FREE)


def test_a_holdout_takes_whole_clusters():
    log = stores(1).with_columns(bought=pl.max_horizontal("bought", pl.col("sent") * (pl.col("visits") > 4)))
    model = tl.fit(tl.Campaign(log, **ROLES, cluster="store"), FAST)
    plan = (
        tl.plan(model, log, FREE, holdout=0.5)
        .table.with_columns(log["store"])
        .filter(pl.col("propensity") > 0)
    )
    assert set(plan.group_by("store").agg(pl.mean("send"))["send"]) == {0, 1}


@pytest.fixture(scope="module")
def sampled():
    whole = shop_log(40_000, effect=0.3, base=-3)
    kept = whole.filter((pl.col("bought") == 1) | (pl.col("customer") % 10 == 0))
    return whole, kept.with_columns(w=10 - 9 * pl.col("bought"))


def test_a_sampling_weight_is_refused_as_a_feature(sampled):
    for audience in (None, customers(100)):
        with pytest.raises(tl.InputError, match=r"weight='w'"):
            run(sampled[1], audience=audience)


@pytest.mark.parametrize("budget", [THIRD, tl.Budget(spend=2000), tl.Budget(count=5000)])
def test_weights_give_the_whole_logs_answers(sampled, budget):
    whole, kept = (run(log, COUPON, budget, weight=w) for log, w in zip(sampled, (None, "w"), strict=True))
    assert kept.plan.rows == pytest.approx(40_000, rel=0.04)
    assert kept.plan.sent == pytest.approx(whole.plan.sent, rel=0.25 if budget.spend else 0.04)
    assert kept.plan.sent <= budget.limits(kept.plan.rows).sends
    assert kept.plan.spend == pytest.approx(
        (kept.plan.send_list["spend"] * kept.plan.send_list["weight"]).sum()
    )
    earned = (true_profit(sampled[1], 8, 0.3, -3) * sampled[1]["w"].to_numpy())[kept.plan["send"]].sum()
    assert covers(kept.report.summary.total("profit"), earned)
    assert covers(everyone(kept), everyone(whole).estimate)


def test_the_scale_of_the_weights_changes_no_rate(sampled):
    logs = sampled[1], sampled[1].with_columns(pl.col("w") * 1000)
    first, second = (tl.strata(tl.Campaign(log, **ROLES, weight="w")).rates["uplift"] for log in logs)
    assert vars(first) == pytest.approx(vars(second), rel=1e-3)


def test_weights_that_do_not_count_people_are_refused(sampled):
    with pytest.raises(tl.InputError, match="adds up to the people"):
        run(sampled[1].with_columns(pl.col("w") / pl.sum("w")), weight="w")


def test_a_table_of_counts_is_its_rows():
    counts = table_a().group_by(pl.all()).len("people")
    with pytest.raises(tl.InputError, match="weight='people'"):
        tl.Campaign(counts, **SIMULATED)
    with pytest.raises(tl.InputError, match="how much orders vary"):
        tl.Campaign(
            counts.with_columns(paid=50 * pl.col("bought")), **SIMULATED, weight="people", revenue="paid"
        )
    read, plain = (
        tl.strata(tl.Campaign(log, **SIMULATED, weight=w))
        for log, w in ((counts, "people"), (table_a(), None))
    )
    assert leaves(read.to_dict()) == pytest.approx(leaves(plain.to_dict()))


def test_an_outcome_to_prevent_needs_a_goal_and_then_mirrors_buying(command, tmp_path):
    log = shop_log(3000)
    churn = log.with_columns(hasChurned=1 - pl.col("bought")).drop("bought")
    churn.write_csv(tmp_path / "log.csv")
    words = (
        "run",
        tmp_path / "log.csv",
        *flags(ROLES | {"outcome": "hasChurned"}),
        "--margin",
        20,
        "--out",
        tmp_path / "o",
    )
    assert "--goal min" in command(*words).err
    assert "to lower 'hasChurned'" in command(*words, "--goal", "min").out.split("\n\n")[0]
    lowered, raised = run(churn, COUPON, outcome="hasChurned", goal="min"), run(log, COUPON)
    assert lowered.plan.table.equals(raised.plan.table)
    assert "to raise 'bought'" in raised.report.summary.arms
    with pytest.raises(tl.InputError, match="same `goal`"):
        tl.evaluate(lowered.model, tl.Campaign(log, **ROLES), COUPON)


def test_an_outcome_with_labels_takes_its_positive_one():
    log = table_a().with_columns(pl.col("bought").replace_strict({0: "psyump", 1: "psyemp"}))
    with pytest.raises(tl.InputError, match="`positive`"):
        tl.Campaign(log, **SIMULATED)
    with pytest.raises(tl.InputError, match="never 'employed'"):
        tl.Campaign(log, **SIMULATED, positive="employed")
    labelled = tl.strata(tl.Campaign(log, **SIMULATED, positive=" PsyEmp"))
    assert labelled.to_dict() == tl.strata(tl.Campaign(table_a(), **SIMULATED)).to_dict()


@pytest.mark.parametrize("column", ["is_control", "Holdout", "not_contacted"])
def test_a_flag_named_for_the_control_asks_which_it_is(column):
    log = table_a().select("bought", (1 - pl.col("arm")).alias(column))
    with pytest.raises(tl.InputError, match="control='1'"):
        tl.Campaign(log, treatment=column, outcome="bought")


@pytest.mark.parametrize(
    ("labels", "control"),
    [
        (("no_minimum_coupon", "BAU"), "BAU"),
        (("no fee", "20 off"), None),
        (("no-coupon", "no fee"), "no-coupon"),
    ],
)
def test_only_a_label_that_means_no_offer_is_the_control(labels, control):
    log = table_a().select("bought", pl.col("arm").replace_strict(dict(enumerate(labels))))
    if control:
        assert tl.Campaign(log, treatment="arm", outcome="bought").arms.control == control
    else:
        with pytest.raises(tl.InputError, match="unclear"):
            tl.Campaign(log, treatment="arm", outcome="bought")


def dated(table, today):
    return table.with_columns(last=pl.lit(today) - pl.duration(days="idle"), on=today).drop("idle")


@pytest.mark.parametrize("as_of", ["on", "2026-03-01"])
def test_ages_keep_dates_valid_for_a_later_audience(as_of, tmp_path):
    log, people, then, now = shop_log(5000), customers(1500, 9), dt.date(2026, 3, 1), dt.date(2026, 6, 1)
    expected = tl.plan(tl.fit(tl.Campaign(log, **ROLES), FAST), people, COUPON).table
    model = tl.fit(tl.Campaign(dated(log, then), **ROLES, as_of=as_of, ignore=["on"]), FAST)
    model.save(tmp_path / "m")
    later, given = dated(people, now), None if as_of == "on" else now
    plan = tl.plan(tl.load(tmp_path / "m"), later, COUPON, as_of=given)
    assert plan.table.equals(expected)
    assert [plan.freeze().decide(row).send for row in later[:50].to_dicts()] == plan["send"][:50].to_list()
    rules = tl.rules(model, dated(log, then), COUPON).at(given or "on")
    assert "days since last" in str(rules)
    assert (rules.apply(later)["send"] == plan["send"]).mean() > 0.8
    if given:
        with pytest.raises(tl.InputError, match=r"'last'.*audience's own date"):
            tl.plan(model, later, COUPON)
        with pytest.raises(tl.InputError, match="this log's own date"):
            tl.evaluate(model, dated(shop_log(2000, 4), now), COUPON)
        with pytest.raises(tl.InputError, match="as_of='today'"):
            plan.freeze().decide(dated(people, dt.date(2028, 1, 1)).row(0, named=True))


def test_a_large_log_gives_one_model_in_any_order(monkeypatch):
    monkeypatch.setattr(sampling, "SURVEY_ROWS", 1500)
    monkeypatch.setattr(sampling, "FIT_ROWS", 3000)
    for log in (
        shop_log(6000).drop("customer"),
        shop_log(6000).select("visits", "channel", "sent", "used", "bought"),
    ):
        first, second = (
            tl.fit(tl.Campaign(rows, **NO_ID), FAST) for rows in (log, log.reverse()[log.columns[::-1]])
        )
        assert tl.score(first, log).equals(tl.score(second, log))


@pytest.mark.slow
def test_the_propensity_finds_the_hard_rules_by_which_a_log_was_targeted():
    """A regression alone leaves far more unexplained, and the offer is then credited with it."""
    rng = np.random.default_rng(0)
    a, b, c, d, e = columns = rng.random((5, 8000))
    rules = (a > 0.6) & (b < 0.5) & (c > 0.4), (c < 0.4) & (d > 0.5) & (e < 0.6), (a < 0.3) & (e > 0.7)
    chosen = np.any(rules, axis=0)
    chance = np.where(chosen, 0.75, 0.25)
    log = pl.DataFrame(columns.T).with_columns(
        sent=rng.random(8000) < chance, bought=rng.random(8000) < np.where(chosen, 0.45, 0.04)
    )
    study = Study.of(tl.Campaign(log, treatment="sent", outcome="bought"), 0)
    learned = study.assignment.folds[0](study.log.layout.encoder.encode(log, tl.Reading()))[:, 1]
    assert np.mean((learned - chance) ** 2) < 0.15 * chance.var()
