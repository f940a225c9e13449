"""Real Spark, with two executor processes on loopback."""

import os
import signal
import sys
from pathlib import Path

import needs
import polars as pl
import pytest
import rides
from conftest import COUPON, SHOP, leaves

import truelift as tl

if lack := needs.lacks_package("pyspark") or needs.lacks_java():
    pytest.skip(lack, allow_module_level=True)
pyspark = pytest.importorskip("pyspark")
pytestmark = pytest.mark.xdist_group("spark")
BUDGET = tl.Budget(share=0.3)


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spark")
    with pytest.MonkeyPatch.context() as patch:
        home = Path(pyspark.__file__).parent
        settings = {
            "PYSPARK_PYTHON": sys.executable,
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_HOME": home,
            "SPARK_SCALA_VERSION": "2.13",
        }
        for name, value in settings.items():
            patch.setenv(name, str(value))
        options = {
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.sql.shuffle.partitions": "2",
            "spark.sql.session.timeZone": "UTC",
            "spark.sql.execution.arrow.maxRecordsPerBatch": "700",
            "spark.sql.warehouse.dir": str(folder),
            "spark.scheduler.minRegisteredResourcesRatio": "1",
        }
        session = (
            pyspark.sql.SparkSession.builder.master("local-cluster[2,1,1024]")
            .config(map=options)
            .getOrCreate()
        )
        yield session
        session.stop()


@pytest.fixture(scope="module")
def on_spark(spark, tmp_path_factory):
    def load(frame):
        path = tmp_path_factory.mktemp("table") / "table.parquet"
        frame.write_parquet(path)
        return spark.read.parquet(str(path)).repartition(3)

    return load


def local(table):
    assert isinstance(table, pyspark.sql.DataFrame)
    return pl.DataFrame(table.toArrow())


def same_rows(first, second):
    return first.drop("row").sort(pl.all()).equals(second.drop("row").sort(pl.all()))


def test_the_work_runs_in_two_executor_processes(spark):
    def executors(batches):
        import time

        import pyarrow as pa

        time.sleep(2)
        yield pa.record_batch({"parent": [os.getppid()]})

    assert (
        len(set(local(spark.range(4, numPartitions=4).mapInArrow(executors, "parent long"))["parent"])) >= 2
    )


def test_fit_score_evaluate_and_strata_match_one_machine(on_spark, shop, model, campaign):
    there = tl.Campaign(on_spark(shop.log), **SHOP)
    scores = local(tl.score(tl.fit(there), on_spark(shop.audience)))
    assert same_rows(scores, tl.score(model, shop.audience))
    assert sorted(scores["row"]) == list(range(1, 2001))
    for step in (
        lambda log: tl.evaluate(model, log, COUPON, BUDGET),
        lambda log: tl.strata(log, by="region", model=model),
    ):
        assert leaves(step(there).to_dict()) == pytest.approx(leaves(step(campaign).to_dict()), abs=1e-6)


@pytest.mark.parametrize("budget", [BUDGET, tl.Budget(spend=300, per_user=1)])
def test_the_send_list_is_that_of_one_machine(on_spark, shop, model, budget):
    audience = pl.concat([shop.audience[:500]] * 4).with_columns(customer=pl.int_range(2000) % 901)
    there, here = (tl.plan(model, table, COUPON, budget) for table in (on_spark(audience), audience))
    assert same_rows(local(there.send_list), here.send_list)
    assert there.spend == pytest.approx(here.spend)


def test_the_roles_of_a_design_give_the_job_of_one_machine(on_spark, shop):
    def designed(table):
        return table.with_columns(store=pl.int_range(pl.len()) % 60, w=1 + pl.int_range(pl.len()) % 3)

    log, audience = (
        designed(shop.log[:4000]).with_columns(left=1 - pl.col("bought")).drop("bought"),
        designed(shop.audience),
    )
    roles = SHOP | {"outcome": "left", "goal": "min", "adjust_for": ["region"], "as_of": "2026-06-30"}
    there, here = (
        tl.run(
            tl.Campaign(place(log), **roles, cluster="store", weight="w"),
            COUPON,
            tl.Budget(share=0.3),
            audience=place(audience),
            method=tl.Auto("fast"),
            holdout=0.1,
        )
        for place in (on_spark, lambda table: table)
    )
    assert same_rows(local(there.plan.send_list), here.plan.send_list)
    totals = [vars(result.report.summary.total("profit")) for result in (there, here)]
    assert totals[0] == pytest.approx(totals[1])
    with pytest.raises(tl.InputError, match="looks broken"):
        tl.score(here.model, on_spark(audience.with_columns(pl.col("days_since_order") * 24)))


def test_a_failed_task_and_a_killed_worker_change_nothing(on_spark, shop, model, tmp_path):
    def flaky(batches):
        """Each mishap strikes once, after some rows have already gone on."""
        for batch in batches:
            yield batch
            for mishap in ("failed", "killed"):
                if not (tmp_path / mishap).exists():
                    (tmp_path / mishap).touch()
                    if mishap == "failed":
                        raise RuntimeError("a planted failure")
                    os.kill(os.getpid(), signal.SIGKILL)

    from truelift.tables import spark as shards

    audience, run = on_spark(shop.audience), shards.SparkShards._run

    def run_flakily(self, *args):
        table = run(self, *args)
        return table.mapInArrow(flaky, table.schema)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards.SparkShards, "_run", run_flakily)
        sent = local(tl.plan(model, audience, COUPON, BUDGET).send_list)
    assert len(list(tmp_path.iterdir())) == 2
    assert same_rows(sent, tl.plan(model, shop.audience, COUPON, BUDGET).send_list)


def test_a_fault_on_a_worker_comes_back_as_a_plain_message(on_spark, shop, model):
    audience = shop.audience.with_columns(shop.audience["age"].cast(pl.String).scatter(7, "old"))
    with pytest.raises(tl.InputError, match=r"^Column 'age' should hold numbers"):
        tl.plan(model, on_spark(audience), COUPON)


def test_doses_amounts_and_a_guardrail_give_the_job_of_one_machine(on_spark):
    log, audience = rides.log(3000, doses=12), rides.people(1000, seed=1)
    roles = rides.ROLES | {"dose": True, "guardrails": ["complained"], "ignore": ["fares"]}
    terms = tl.Coupon(margin=3, dose_cost=0.2), tl.Budget(spend=150, guardrail_limits={"complained": 4})
    here, there = (
        tl.run(tl.Campaign(load(log), **roles), *terms, audience=load(audience), method=tl.Auto("fast"))
        for load in (lambda frame: frame, on_spark)
    )
    assert here.plan.sent > 50
    # Under many limits the search stops near the best plan, so a few rows may get another offer.
    assert leaves(there.to_dict()["totals"]) == pytest.approx(leaves(here.to_dict()["totals"]), abs=2.5)
    assert there.plan.spend <= 150 + 1e-6
    reasons = tl.explain(here.model, terms[0], on_spark(audience)).table
    assert reasons.count() == len(audience)


def test_periods_and_constraints_give_the_job_of_one_machine(on_spark):
    world = tl.shop(3000, audience=1000, seed=3)
    log = world.log.with_columns(week=pl.int_range(3000) % 3, bought_later=pl.int_range(3000) % 7 == 0)
    limits = {
        "exclude": "member",
        "min_sends": 20,
        "spend_by": "channel",
        "group_spend": {"app": 40},
        "spend": 150,
    }
    terms, roles = (tl.Coupon(margin=20, cost=4), tl.Budget(**limits)), SHOP | {"period": "week"}
    here, there = (
        tl.run(tl.Campaign(load(log), **roles), *terms, audience=load(world.audience), method=tl.Auto("fast"))
        for load in (lambda frame: frame, on_spark)
    )
    assert here.report.summary.considered >= 20
    assert leaves(there.to_dict()["totals"]) == pytest.approx(leaves(here.to_dict()["totals"]), rel=1e-5)
