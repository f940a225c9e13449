import datetime as dt
import gzip

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from conftest import COUPON, SHOP

import truelift as tl
from truelift.spelling import dates, values
from truelift.tables.table import open_table

PLAIN = tl.Reading(decimal=".")


@pytest.fixture(scope="module")
def log(shop):
    return shop.log[:1500].with_columns(
        pl.col("region").replace("East", "Côte"), pl.col("average_basket") * 32
    )


def fingerprint(source, audience):
    return tl.score(tl.fit(tl.Campaign(source, **SHOP), tl.Auto("fast")), audience)


@pytest.fixture(scope="module")
def clean(log):
    return fingerprint(log, log)


def spelled(log, column, spell):
    return log.with_columns(pl.Series(column, [None if v is None else spell(v) for v in log[column]]))


def padded(text, extra):
    return "".join(line + extra + "\n" for line in text.splitlines())


FORMS = {
    "semicolons": lambda t: t.write_csv(separator=";", decimal_comma=True).encode(),
    "tabs": lambda t: t.write_csv(separator="\t").encode(),
    "pipes": lambda t: t.write_csv(separator="|").encode(),
    "utf-16": lambda t: t.write_csv(separator="\t", line_terminator="\r\n").encode("utf-16"),
    "utf-8 with a mark": lambda t: t.write_csv(quote_style="always").encode("utf-8-sig"),
    "windows-1252": lambda t: t.write_csv().encode("cp1252"),
    "old mac lines": lambda t: t.write_csv(line_terminator="\r").encode(),
    "title": lambda t: ("Spring campaign" + "," * 12 + "\n\nExported; by CRM\n" + t.write_csv()).encode(),
    "sep line": lambda t: ("sep=;\n" + t.write_csv(separator=";")).encode(),
    "empty rows": lambda t: t.write_csv().replace("\n", "\n\n" + "," * 12 + "\n  \n", 9).encode(),
    "empty columns": lambda t: padded(t.write_csv(), ",,").encode(),
    "pandas index": lambda t: t.to_pandas().to_csv().encode(),
    "shouted header": lambda t: t.rename(lambda name: f" {name.upper()} ").write_csv().encode(),
    "stray spaces": lambda t: (
        t.with_columns(pl.col("group", "channel").str.to_uppercase().str.pad_start(9) + " ")
        .write_csv()
        .encode()
    ),
    "yes and no": lambda t: (
        spelled(spelled(t, "bought", ["no", "Yes"].__getitem__), "member", "NY".__getitem__)
        .write_csv()
        .encode()
    ),
    "floats and TRUE": lambda t: (
        spelled(spelled(t, "bought", float), "redeemed", ["FALSE", "TRUE"].__getitem__).write_csv().encode()
    ),
    "missing words": lambda t: t.write_csv(null_value="NA").encode(),
    "dollars": lambda t: spelled(t, "average_basket", "${:,.2f}".format).write_csv().encode(),
    "euros": lambda t: (
        spelled(t, "average_basket", lambda v: f"{v:,.2f} €".translate({44: 46, 46: 44})).write_csv().encode()
    ),
    "percents": lambda t: spelled(t, "share_bought_on_sale", "{:.0%}".format).write_csv().encode(),
    "us dates": lambda t: t.write_csv(date_format="%-m/%-d/%y").encode(),
    "german dates": lambda t: t.write_csv(date_format="%d.%m.%Y").encode(),
    "worded dates": lambda t: t.write_csv(date_format="%B %-d, %Y", quote_style="non_numeric").encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_gives_the_clean_result(form, log, clean, model, tmp_path):
    path = tmp_path / "log.csv"
    path.write_bytes(FORMS[form](log))
    assert fingerprint(path, log).equals(clean)
    assert tl.score(model, path, accept_shift=True).equals(tl.score(model, log, accept_shift=True))


@pytest.mark.parametrize("name", ["log.parquet", "LOG.CSV.gz", "log.xlsx"])
def test_every_format_gives_the_clean_result(name, log, clean, tmp_path):
    path = tmp_path / name
    if name.endswith("xlsx"):
        with xlsxwriter.Workbook(path) as book:
            book.add_worksheet("Notes").write_row(0, 0, ["Read me", "first"])
            log.write_excel(book, "Data", position="B4")
            book.get_worksheet_by_name("Data").write("A1", "Spring campaign")
    elif name.endswith("gz"):
        path.write_bytes(gzip.compress(log.write_csv().encode()))
    else:
        log.write_parquet(path)
    assert fingerprint(path, path).equals(clean)


def read(tmp_path, text, names=("a", "b"), reading=None):
    (tmp_path / "t.csv").write_text(text)
    table = open_table(tmp_path / "t.csv", names, reading)
    return table.read(names).collect(), table.reading


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n\n3,4,5\n6,7\n", "line 4 has 3 fields"),
        ("a,b\n1,2\n3", "line 3 has 1 field.*ends in the middle"),
        ("a,b,\n1,2,\n3,4,5,\n6,7,\n8,9,\n", "line 3"),
        ('a,b\n1,2\n3,"open\n6,7\n8,9\n', "line 3 has a quote"),
        ("a,b\n1," + "x" * 100_001 + "\n", "100,000"),
        ("a,b,a\n1,2,3\n", "2 columns named 'a'"),
        ("a,bb\n1,2\n", "no column 'b'. Did you mean 'bb'"),
        (" \n", "empty"),
        ("a,b,*\n1,2,3\n", "like a pattern"),
        ("a,b," + ",".join(f"c{i}" for i in range(5000)) + "\n", "limit is 5,000"),
    ],
    ids=range(10),
)
def test_a_broken_file_is_refused_by_its_fault(tmp_path, text, message):
    with pytest.raises(tl.InputError, match=message):
        read(tmp_path, text)


def test_quotes_and_line_breaks_inside_cells_lose_no_row(tmp_path):
    frame, _ = read(tmp_path, 'a,b\n1,5" tall\n2,"two\nlines"\n3,7" wide\n')
    assert frame["b"].to_list() == ['5" tall', "two\nlines", '7" wide']


def test_a_late_fraction_is_not_rounded(tmp_path):
    frame, reading = read(tmp_path, "a,b\n" + "1,2\n" * 50_000 + "1,2.5\n")
    assert values.numbers(frame["b"], reading)[-1] == 2.5


def test_ambiguous_numbers_and_dates_name_the_flag_that_settles_them(tmp_path):
    text = "a;b\n1.234;01/02/2026\n12;03/04/2026\n"
    frame, reading = read(tmp_path, text)
    with pytest.raises(tl.InputError, match=r"'1\.234'.*decimal='.'"):
        values.numbers(frame["a"], reading)
    with pytest.raises(tl.InputError, match=r"'01/02/2026'.*date_order='dmy'"):
        dates.moments(frame["b"], reading)
    frame, reading = read(tmp_path, text, reading=tl.Reading(decimal=",", date_order="mdy"))
    assert values.numbers(frame["a"], reading).to_list() == [1234, 12]
    assert dates.moments(frame["b"], reading)[0].date() == dt.date(2026, 1, 2)


def test_one_column_settles_the_decimal_mark_of_another(tmp_path):
    frame, reading = read(tmp_path, "a;b\n1.234;0,5\n")
    assert values.numbers(frame["a"], reading).to_list() == [1234]


def test_numbers_as_people_type_them():
    spellings = {"1,234.5": 1234.5, "(12.50)": -12.5, "\u22123": -3, "-$4": -4, "1 234": 1234, "1'000": 1000}
    spellings |= {"12 %": 0.12, "EUR 5": 5, "1e3": 1000, "12,34,567": 1234567, "#N/A": None, " 7 ": 7}
    assert values.numbers(pl.Series(list(spellings)), PLAIN).to_list() == list(spellings.values())


@pytest.mark.parametrize(
    "text",
    [
        "2026-03-04T13:30:00Z",
        "2026-03-04 14:30+01:00",
        "4 Mar 2026 1:30 PM",
        "Wed, March 4th, 2026 08:30 -0500",
        "2026/3/4 13:30",
        "46085.5625",
    ],
)
def test_times_as_people_type_them(text):
    assert dates.moments(pl.Series([text]), PLAIN)[0] == dt.datetime(2026, 3, 4, 13, 30, tzinfo=dt.UTC)


def test_a_stray_word_among_numbers_is_refused_and_not_taken_for_labels(log):
    typo = log.with_columns(log["average_basket"].cast(pl.String).scatter(5, "ask Sales"))
    with pytest.raises(tl.InputError, match=r"'average_basket' should hold numbers.*'ask Sales'"):
        tl.fit(tl.Campaign(typo, **SHOP))


def test_na_and_none_stay_labels(log, tmp_path):
    log.with_columns(
        pl.col("region").replace("North", "NA"), pl.col("group").replace("holdout", "none")
    ).write_csv(tmp_path / "l.csv")
    layout = tl.fit(tl.Campaign(tmp_path / "l.csv", **SHOP), tl.Auto("fast")).layout
    assert layout.arms.control == "none"
    assert "na" in next(column for column in layout.encoder.columns if column.name == "region").levels


@pytest.mark.parametrize("suffix", ["csv", "tsv", "csv.gz", "parquet", "xlsx"])
def test_ids_are_written_back_exactly(model, shop, tmp_path, suffix):
    ids = ["007", "#1", "1e5", "9007199254740993", "-abc", "+4915112345", 'a,"b"']
    shop.audience[:7].with_columns(customer=np.array(ids)).write_csv(tmp_path / "a.csv")
    tl.plan(model, tmp_path / "a.csv", COUPON).save(tmp_path / f"plan.{suffix}")
    assert (
        open_table(tmp_path / f"plan.{suffix}", ["customer"])
        .read(["customer"])
        .collect()["customer"]
        .to_list()
        == ids
    )


def test_formulas_stay_text_in_a_spreadsheet(model, shop, tmp_path):
    ids = ["=1+1", "@SUM(A1)", "-2+3", "+cmd|x"]
    plan = tl.plan(model, shop.audience[:4].with_columns(customer=np.array(ids)), COUPON)
    plan.save(tmp_path / "plan.csv")
    plan.save(tmp_path / "plan.xlsx")
    assert pl.read_csv(tmp_path / "plan.csv")["customer"].to_list() == ["'" + text for text in ids]
    assert pl.read_excel(tmp_path / "plan.xlsx")["customer"].to_list() == ids
