"""Files, folders and outputs that are awkward in the ways that real ones are."""

import datetime as dt
import gzip
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from conftest import SHOP, flags

import truelift as tl
from truelift.files import together, write_text
from truelift.spelling import dates, values
from truelift.tables import delimited, shards
from truelift.tables.table import open_table
from truelift.tables.writing import write_table


def rows(source, names=(), reading=None):
    table = open_table(source, names, reading)
    return table.read(names or table.columns).collect().drop(shards.ROW)


@pytest.fixture
def file(tmp_path):
    def save(content, name="t.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, pl.DataFrame):
            content.write_parquet(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize("plain_rows", [0, 400_000])
@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("utf-8", ["€5 off"]),
        ("utf-8-sig", ["€5 off"]),
        ("utf-16", ["Côte"]),
        ("cp1252", ["€5 off"]),
        ("cp1252", [f"£{n}.50" for n in range(300)]),
        ("cp1252", ["España", "Málaga"]),
        ("cp1250", ["Łódź", "Kraków", "Gdańsk"]),
        ("cp1250", ["Plzeň", "České Budějovice"]),
        ("cp1251", ["Москва", "Казань"]),
        ("cp932", ["東京", "大阪", "クーポン"]),
        ("gb18030", ["北京", "上海"]),
        ("cp949", ["서울", "부산"]),
    ],
)
def test_text_is_read_in_its_encoding_however_late_it_shows(file, caplog, encoding, words, plain_rows):
    lines = "1,North,1,0,0\n" * plain_rows + "".join(f"2,{word},1,0,0\n" for word in words)
    path = file(f"customer,region,sent,redeemed,bought\n{lines}".encode(encoding))
    assert rows(path)["region"].tail(len(words)).to_list() == words
    assert ("is read as" in caplog.text) == (not encoding.startswith("utf-8"))


@pytest.mark.parametrize(
    ("parse", "usual", "odd", "reading"),
    [
        (dates.moments, "01/02/2026", "01/13/2026", tl.Reading(date_order="dmy")),
        (dates.moments, "01/02/2026", "13/01/2026", tl.Reading(date_order="mdy")),
        (values.numbers, "1.234", "2,50", tl.Reading(decimal=".")),
        (values.numbers, "1,234", "2.50", tl.Reading(decimal=",")),
    ],
)
def test_a_value_that_breaks_the_stated_convention_is_refused(parse, usual, odd, reading):
    with pytest.raises(tl.InputError, match=f"holds '{odd}'"):
        parse(pl.Series("x", [usual, odd]), reading)


def test_a_later_batch_cannot_overturn_what_the_first_rows_showed(file):
    reading = open_table(file("a;b;c\n0.5;0,5;13/01/2026\n")).reading
    assert values.numbers(pl.Series("B", ["1,234"]), reading)[0] == 1.234
    with pytest.raises(tl.InputError, match="'2,50'"):
        values.numbers(pl.Series("a", ["1.234", "2,50"]), reading)
    with pytest.raises(tl.InputError, match="'01/13/2026'"):
        dates.moments(pl.Series("c", ["01/02/2026", "01/13/2026"]), reading)


def test_dotted_dates_have_the_day_first_unless_told_otherwise():
    dotted = pl.Series(["01.02.2026"])
    assert dates.moments(dotted, tl.Reading())[0].month == 2
    assert dates.moments(dotted, tl.Reading(date_order="mdy"))[0].month == 1


@pytest.mark.parametrize("block", [7, 40, 2**22])
def test_short_lines_are_padded_and_counted_wherever_a_block_ends(file, caplog, monkeypatch, block):
    opened = open_table(file("a,b,c\r\n" + '1,2,3\r\n4,5\r\n6,7,"two\r\nlines"\r\n\r\n8\r\n' * 9))
    monkeypatch.setattr(delimited, "_BLOCK", block)
    expected = [("1", "2", "3"), ("4", "5", None), ("6", "7", "two\r\nlines"), ("8", None, None)]
    assert rows(opened).rows() == rows(opened).rows() == expected * 9
    assert caplog.text.count("18 lines with fewer fields than the header, from line 3") == 1


@pytest.mark.parametrize("line", ["Exported by CRM", "```", "4;5;6"])
def test_a_line_of_prose_is_not_taken_for_a_short_row(file, line):
    with pytest.raises(tl.InputError, match="line 3"):
        rows(file(f"a,b,c\n1,2,3\n{line}\n"))


def test_notes_beside_the_table_are_counted(file, caplog):
    assert rows(file("a,b,,\n1,2,,\n3,4,,call her\n,,,see above\n5,6\n"))["a"].to_list() == ["1", "3", "5"]
    assert "2 rows, such as 'call her'" in caplog.text


@pytest.mark.parametrize(
    "end",
    ["Total,,12\n", "GRAND TOTAL:,,12", "Summe\n", ",Total,12\n", "Total,,12\nAverage,,6\nFrom the CRM,,\n"],
)
def test_a_closing_total_is_left_out_aloud(file, caplog, end):
    assert rows(file("id,brand,spend\n1,BP,5\n2,Esso,7\n" + end))["id"].to_list() == ["1", "2"]
    assert "of totals" in caplog.text


@pytest.mark.parametrize("end", ["3,Total,4\n", "Total,BP,4\n", "Average,,4\n"])
def test_a_row_of_data_that_says_total_stays(file, end):
    assert len(rows(file("id,brand,spend\n1,BP,5\n2,Esso,7\n" + end))) == 3


def workbook(path, *lines):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for place, line in enumerate(lines):
            sheet.write_row(place, 0, line)
    return path


def test_a_sheet_loses_its_total_and_its_notes(tmp_path):
    path = workbook(tmp_path / "t.xlsx", ["id", "spend"], [1, 5], [2, 7, None, "check"], [], ["Total", 12])
    assert rows(path).rows() == [("1", 5), ("2", 7)]


@pytest.mark.parametrize("source", ["t", "t/day=1", "t/**/*.parquet"])
@pytest.mark.parametrize(
    "log", ["_delta_log/0.json", ".hoodie/hoodie.properties", "metadata/v1.metadata.json"]
)
def test_a_table_that_keeps_its_deleted_rows_is_refused(file, tmp_path, source, log):
    file(pl.DataFrame({"a": [1]}), "t/day=1/0.parquet")
    file("{}", f"t/{log}")
    with pytest.raises(tl.InputError, match="Export the current rows"):
        rows(tmp_path / source)


@pytest.mark.parametrize("source", ["", "*/*.parquet", "zip=*"])
def test_only_folders_below_the_source_are_columns_and_they_keep_their_spelling(file, tmp_path, source):
    for folder, numbers in {"01234": [1, 2], "__HIVE_DEFAULT_PARTITION__": [3], "a%20b": [4]}.items():
        file(pl.DataFrame({"a": numbers}), f"run=7/zip={folder}/0.parquet")
    assert rows(tmp_path / "run=7" / source).rows() == [(1, "01234"), (2, "01234"), (3, None), (4, "a b")]


def test_excel_output_is_exact_and_whole(tmp_path):
    ids = [Decimal(10**17 + n) for n in range(3)]
    days = [dt.date(2026, 3, day) for day in (1, 2, 3)]
    frame = pl.DataFrame({"row": [1, 2, 3], "Row": ids, "note": ["{=1}", None, "=1"], "day": days})
    write_table([frame], tmp_path / "t.xlsx")
    found = rows(tmp_path / "t.xlsx")
    assert found["Row"].to_list() == list(map(str, ids))
    assert found.select("row", "note", pl.col("day").dt.date()).rows() == frame.drop("Row").rows()
    with pytest.raises(tl.InputError, match="cut short"):
        write_table([pl.DataFrame({"a": ["x" * 40_000]})], tmp_path / "t.xlsx")


@pytest.mark.parametrize("name", ["t.csv", "bare.csv", "t.xlsx"])
def test_a_header_alone_gives_a_message_or_an_empty_result(command, shop, saved, file, tmp_path, name):
    path = file(",".join(shop.log.columns) + "\n" * (name == "t.csv"), name)
    if name.endswith("xlsx"):
        workbook(path, shop.log.columns)
    done = command("strata", path, *flags(SHOP))
    assert (done.status, "no rows" in done.err) == (2, True)
    model, out = saved / "model.truelift", tmp_path / "out.xlsx"
    assert command("score", model, path, "--out", out).status in (0, 2)
    assert command("plan", model, path, "--margin", 20, "--cost", 8, "--out", out).status in (0, 2)


def test_sparse_columns_and_an_index_that_repeats_a_column_are_read():
    frame = pd.DataFrame({"a": [1, 2], "b": ["x", "y"], "c": pd.arrays.SparseArray([0, 2.5])})
    indexed = frame.set_index(["a", "b"], drop=False).drop(columns="b")
    assert rows(indexed, ["a", "b", "c"]).rows() == [(1, "x", 0), (2, "y", 2.5)]


def test_an_extension_in_capitals_is_read(file):
    assert rows(file(gzip.compress(b"a,b\n1,2\n"), "LOG.CSV.GZ")).rows() == [("1", "2")]


def test_power_with_the_margin_equal_to_the_cost_says_why_it_cannot_choose():
    with pytest.raises(tl.InputError, match="sure loss"):
        tl.power(0.1, precision=0.1, incentive=tl.Coupon(margin=5, cost=5))
    assert tl.power(0.1, precision=0.1, holdout=0.5, incentive=tl.Coupon(margin=5, cost=5)).rows == 1729


def python(*words, **more):
    return subprocess.run([sys.executable, *map(str, words)], stderr=subprocess.PIPE, text=True, **more)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_standard_output_is_a_message():
    with Path("/dev/full").open("w") as full:
        done = python("-m", "truelift", "power", "--base-rate", "10%", "--rows", "1000", stdout=full)
    assert done.returncode == 2
    assert done.stderr.startswith("Error: Cannot write to standard output") and done.stderr.count("\n") == 1


def test_labels_that_standard_output_cannot_encode_are_escaped(shop, file):
    log = shop.log[:900].with_columns(pl.col("group").replace("coupon", "割引"))
    words = "fit", (path := file(log.write_csv())), *flags(SHOP), "--out", path.with_suffix(".truelift")
    narrow = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = python("-m", "truelift", *words, stdout=subprocess.PIPE, env=narrow)
    assert (done.returncode, "\\u5272" in done.stdout) == (0, True)


@pytest.mark.parametrize("locked", ["a", "c", "d"])
def test_a_locked_file_leaves_the_folder_as_it_was(tmp_path, monkeypatch, locked):
    def replace(self, target):
        if target.name == locked:
            raise PermissionError(13, "Access is denied")
        os.replace(self, target)  # noqa: PTH105

    for name in "acd":
        (tmp_path / name).write_text("earlier")
    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(tl.InputError, match=r"Nothing was replaced.*Excel"), together():
        for name in "abcd":
            write_text(tmp_path / name, "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys("acd", "earlier")


def test_a_glob_is_not_expanded_on_windows(monkeypatch):
    given = {}
    monkeypatch.setattr("typer.Typer.__call__", lambda self, **options: given.update(options))
    from truelift import cli

    cli.main()
    assert given["windows_expand_args"] is False


def test_threads_can_read_the_same_rows_from_disk(monkeypatch):
    monkeypatch.setattr(shards, "MEMORY_BYTES", 0)
    frames = [pl.DataFrame({"a": range(n, n + 20_000)}) for n in range(40)]
    kept = shards.LocalShards(lambda: frames).keep()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: kept.collect().equals(pl.concat(frames)), range(24)))
