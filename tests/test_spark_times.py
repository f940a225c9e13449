"""Timestamps through a short local Spark session."""

import os
import shutil
import subprocess
import sys

import pytest

pytest.importorskip("pyspark")
pytestmark = [
    pytest.mark.xdist_group("spark"),
    pytest.mark.skipif(not (shutil.which("java") or os.environ.get("JAVA_HOME")), reason="needs Java"),
]

SCRIPT = """
from pyspark.sql import SparkSession
from truelift.tables.table import open_table

options = {"spark.ui.enabled": "false", "spark.sql.session.timeZone": "Asia/Tokyo"}
spark = SparkSession.builder.master("local[1]").config(map=options).getOrCreate()
source = spark.sql("select timestamp'2026-03-01 09:00:00' at, timestamp_ntz'2026-03-01 09:00:00' clock")
shards = open_table(source).read(["at", "clock"])
print(*shards.collect().row(0)[1:])
print(shards.deliver(None).drop("__row__").collect() == source.collect())
spark.stop()
"""


def test_a_timestamp_keeps_its_instant_in_any_session_zone():
    """In a process of its own, since a process has only one Spark session."""
    local = os.environ | {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, env=local)
    assert done.stdout.splitlines() == ["2026-03-01 00:00:00+00:00 2026-03-01 09:00:00", "True"], done.stderr
