import datetime as dt
import sqlite3
import zipfile

import duckdb
import polars as pl
import pytest
import servers
from adbc_driver_postgresql import dbapi
from conftest import COUPON, SHOP, flags
from polars.testing import assert_frame_equal

import truelift as tl
from truelift.tables.table import open_table
from truelift.tables.writing import write_table

pytestmark = pytest.mark.xdist_group("postgres")


@pytest.fixture(params=["sqlite", "duckdb", "postgresql"])
def url(request, tmp_path):
    if request.param == "postgresql":
        return request.getfixturevalue("postgres").url()
    return f"{request.param}:///{tmp_path}/a b?.db"


def read(source):
    table = open_table(source)
    return table.read(table.columns).collect().select(table.columns)


def test_a_plan_from_and_to_a_database_is_that_of_the_files(url, shop, model, saved, command):
    write_table([shop.audience], f"{url}#customers")
    words = "plan", saved / "model.truelift", f"{url}#customers", "--margin", 20, "--cost", 8
    assert command(*words, "--out", f"{url}#plan").status == 0
    expected, found = tl.plan(model, shop.audience, COUPON).table, read(f"{url}#plan")
    assert_frame_equal(found, expected, check_dtypes=False)

    refused = command(*words, "--budget", 5, "--out", f"{url}#plan")
    assert (refused.status, "--replace" in refused.err) == (2, True)
    assert_frame_equal(read(f"{url}#plan"), found)
    assert command(*words, "--budget", 5, "--out", f"{url}#plan", "--replace").status == 0
    assert len(read(f"{url}#SELECT customer FROM plan WHERE send -- chosen")) == 5
    assert "also an input" in command(*words, "--out", f"{url}#customers", "--replace").err


def test_names_stay_text_and_queries_cannot_write(url):
    name, frame = 'x"; DROP TABLE kept; --', pl.DataFrame({'a"); DROP TABLE kept; --': ["'; --"], "B c": [1]})
    write_table([frame], f"{url}#kept")
    write_table([frame], f"{url}#{name}")
    assert_frame_equal(read(f"{url}#{name}"), frame)
    with pytest.raises(tl.InputError, match="Cannot read"):
        read(f"{url}#WITH gone AS (DELETE FROM kept RETURNING *) SELECT * FROM gone")
    assert_frame_equal(read(f"{url}#kept"), frame)


def test_a_source_is_one_snapshot_and_a_failed_write_changes_nothing(url):
    frame = pl.DataFrame({"a": [1, 2]})
    write_table([frame], f"{url}#moving")
    table = open_table(f"{url}#moving")

    def failing():
        yield frame + 1
        raise tl.InputError("A bad row.")

    with pytest.raises(tl.InputError, match="A bad row"):
        write_table(failing(), tl.Replace(f"{url}#moving"))
    assert_frame_equal(read(f"{url}#moving"), frame)
    write_table([frame.clear()], tl.Replace(f"{url}#moving"))
    assert (table.read(["a"]).collect()["a"].to_list(), len(read(f"{url}#moving"))) == ([1, 2], 0)


def test_sqlite_columns_that_change_type_late_are_read_whole(tmp_path):
    rows = [(None, 1, 7)] * 120_000 + [("a", 1.5, "n/a")]
    with sqlite3.connect(tmp_path / "a.db") as connection:
        connection.execute("CREATE TABLE t (a, b, c)")
        connection.executemany("INSERT INTO t VALUES (?, ?, ?)", rows)
    assert read(f"sqlite:///{tmp_path}/a.db#t").unique(maintain_order=True).rows() == [
        (None, 1, "7"),
        rows[-1],
    ]


def test_postgres_types_that_arrow_lacks_come_as_text(postgres):
    key = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
    query = f"SELECT '{key}'::uuid AS id, 1.250::numeric AS paid, DATE '2026-03-01' AS day, true AS member"
    assert read(f"{postgres.url()}#{query}").rows() == [(key, "1.250", dt.date(2026, 3, 1), True)]


def test_a_connection_cut_in_the_middle_of_a_write_loses_nothing(postgres):
    before, large = pl.DataFrame({"a": [1]}), pl.DataFrame({"a": range(400_000)})
    write_table([before], f"{postgres.url()}#cut")
    with servers.cutting_relay(postgres.port, after_bytes=1_000_000) as port:
        for name in "cut", "never":
            with pytest.raises(tl.InputError, match="Nothing was changed"):
                write_table([large], tl.Replace(f"{postgres.url(port)}#{name}"))
    assert_frame_equal(read(f"{postgres.url()}#cut"), before)
    with dbapi.connect(postgres.url()) as connection, connection.cursor() as cursor:
        assert cursor.execute("SELECT to_regclass('never')::text").fetchone() == (None,)


def test_a_password_reaches_no_message_and_no_output(postgres, shop, command, tmp_path):
    url, roles = postgres.url(), (*flags(SHOP), "--margin", 20, "--effort", "fast", "--out", tmp_path)
    write_table([shop.log[:2000]], f"{url}#log")
    as_option = f"postgresql://crm@127.0.0.1:{postgres.port}/postgres?password={servers.PASSWORD}"
    odd = [postgres.url(password=f"Secret{mark}Secret") for mark in ("", "@", "#", "/", "%zz", " ", "?")]
    said = [command("run", source, *roles) for source in (f"{url}#log", url, f"{as_option}#nothing")]
    said += [command("run", f"{source}#log", *roles) for source in odd]
    said += [command("run", f"{url}#log", url, *roles), command("decide", url, url, "--out", "a.csv")]
    said += [command("score", tmp_path / "model.truelift", f"{url}#log", "--out", f"{url}#scores")]
    assert [done.status for done in said] == [0, *[2] * 11, 0]
    with zipfile.ZipFile(tmp_path / "model.truelift") as file:
        texts = [file.read("state.json").decode(), *(done.out + done.err for done in said)]
    texts += [(tmp_path / name).read_text() for name in ("report.html", "summary.json")]
    assert [text for text in texts if "Secret" in text] == []


def test_a_duckdb_relation_is_a_table(shop, model):
    relation = duckdb.connect().from_arrow(shop.audience.to_arrow())
    assert_frame_equal(tl.score(model, relation), tl.score(model, shop.audience))


def test_a_missing_file_is_not_created(tmp_path):
    with pytest.raises(tl.InputError, match="no database file"):
        read(f"sqlite:///{tmp_path}/typo.db#log")
    assert not list(tmp_path.iterdir())
