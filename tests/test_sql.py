"""The query selects the rows that the rules do. It is run in DuckDB, and parsed in every dialect."""

import datetime as dt
import subprocess
import sys
import unicodedata
from dataclasses import replace

import duckdb
import numpy as np
import polars as pl
import pytest
import sqlglot
from conftest import SHOP
from sqlglot import exp

import truelift as tl
from truelift.encoding.binning import learn_column
from truelift.encoding.survey import Survey
from truelift.segments.sql import DIALECTS
from truelift.segments.tree import Condition, Segment, as_sql, grow, offers_by_rule
from truelift.spelling import ages, values

READING = tl.Reading()
RUN_IN_DUCKDB = ("standard", "duckdb")
HOSTILE = "x'); DROP TABLE t; -- \"`\\' ${x} %s */\n\\"


def wide(text):
    return "".join("\u3000" if letter == " " else chr(ord(letter) + 0xFEE0) for letter in text)


# For each label, how the log writes it, and then how only a later table does.
SPELLINGS = [
    (
        ["Acme Inc.", "acme  inc"],
        ["ACME\u00a0INC", " Acme \t\u202fInc.\r\n", wide("Acme Inc."), f"acme{' ' * 90}inc"],
    ),
    ([wide("Web")], ["web", "WEB.", wide("wEB")]),
    (["1.0"], ["1", "1,00", " 1.00", wide("1")]),
    (["1.5"], []),
    (["O'Hara\\", 'say "hi"'], ["o'hara\\", 'SAY  "HI"']),
    (["Café"], ["CAFÉ", unicodedata.normalize("NFD", "CAFÉ.")]),
    (["cafe"], ["Cafe."]),
    (["\u0130zmir"], ["\u0130ZMIR"]),
    (["Izmir"], ["izmir"]),
    (["ΟΔΟΣ"], ["οδος"]),
    (["ｶﾞｽ"], ["ガス"]),
    (["Brand™", "50 m²"], ["BRAND™", "50 M2"]),
    (["NA", "None"], ["na", "none."]),
    ([HOSTILE], [HOSTILE.upper()]),
]
BLANKS = [None, " ", "\u00a0", "NULL.", wide("N/A"), *values.BLANK, *map(str.upper, values.BLANK)]
STRANGERS = ["acmeinc", "acme inc..", "1.", "1.000", "10", "1.50", "we b", "%", "cafè"]
IN_LOG = [spelling for written, _ in SPELLINGS for spelling in written]
LATER = [spelling for _, written in SPELLINGS for spelling in written]


def learned(column, present=None):
    return learn_column(pl.concat([column] * 5), READING, present=present)[0]


def either_way(*conditions):
    return [
        replace(condition, negated=negated, blank=blank)
        for condition in conditions
        for negated in (False, True)
        for blank in (False, True)
    ]


def selected(frame, query):
    with duckdb.connect() as database:
        database.execute("SET TimeZone = 'UTC'")
        database.register("audience", frame.with_row_index())
        return sorted(row for (row,) in database.sql(query).select("index").fetchall())


def check(frame, conditions, as_of=None):
    """Each condition, as a rule of its own."""
    for condition in conditions:
        rule = [Segment((condition,), 1.0, 1)]
        expected = np.flatnonzero(offers_by_rule(rule, frame, READING, as_of)).tolist()
        for dialect in RUN_IN_DUCKDB:
            query = as_sql(rule, ["coupon"], "audience", dialect, as_of)
            assert selected(frame, query) == expected, (dialect, str(condition))


@pytest.mark.parametrize("has_spellings", [True, False], ids=["format 2", "format 1"])
def test_a_label_matches_however_it_is_spelled(has_spellings):
    column = learned(pl.Series("shop", IN_LOG))
    column = column if has_spellings else replace(column, spellings=None)
    conditions = [Condition(column, labels=(level,)) for level in column.levels]
    conditions += either_way(Condition(column), Condition(column, labels=("1", "acme inc", "web")))
    check(pl.DataFrame({"shop": IN_LOG + LATER + BLANKS + STRANGERS}), conditions)


def test_a_spelling_of_the_log_matches_where_sql_cannot_normalise_it():
    shops = pl.Series("shop", ["㈱ A", "①", "a\u2028b", "other"])
    column = learned(shops)
    check(shops.to_frame(), [Condition(column, labels=(level,)) for level in column.levels])


@pytest.mark.parametrize("kind", [pl.Int64, pl.Float64, pl.Decimal(9, 2), pl.Categorical])
def test_labels_may_be_stored_as_numbers(kind):
    column = learned(pl.Series("tier", ["1", "2", "gold"]))
    tiers = pl.Series("tier", ["1", "2", "10", None]).cast(kind)
    check(tiers.to_frame(), either_way(Condition(column, labels=("1",))))


FLAGS = {
    "boolean": pl.Series([True, False, None]),
    "integer": pl.Series([1, 0, None, 2, -1]),
    "double": pl.Series([1.0, 0.0, -0.0, None, np.nan, np.inf]),
    "decimal": pl.Series([1, 0, None]).cast(pl.Decimal(9, 2)),
    "long decimal": pl.Series([1, 0, None]).cast(pl.Decimal(38, 18)),
    "text": pl.Series([*values.TRUTH, *values.MISSING, " Yes\u00a0", "SÍ", wide("No"), "1.0", "0.00", None]),
    "text with commas": pl.Series(["1,0", "0,0", "N/A"]),
}


@pytest.mark.parametrize("stored", FLAGS)
def test_a_flag_matches_in_any_type(stored):
    column = learned(pl.Series("member", [True, False, None]))
    check(FLAGS[stored].to_frame("member"), either_way(Condition(column, 0), Condition(column)))


@pytest.mark.parametrize(
    "amounts",
    [
        pl.Series([0.1, 0.2, -3.0, None, np.nan, np.inf, -np.inf]),
        pl.Series([0.1, 0.05, None], dtype=pl.Float32),
        pl.Series(["0.10", "0.11", None]).cast(pl.Decimal(9, 2)),
        pl.Series(["0.1", " 12", "-3", "N/A", "", "-", None]),
    ],
    ids=["double", "float", "decimal", "text"],
)
def test_a_number_matches_in_any_type(amounts):
    column = learned(pl.Series("basket", [0.0, 0.1, 7.0]))
    check(amounts.to_frame("basket"), either_way(Condition(column, 0.1), Condition(column, -3)))


def orders(start):
    """Orders a whole number of days before the time at which they are seen, and one with no date."""
    seen = [start + dt.timedelta(days=7 * place) for place in range(60)]
    ordered = [time - dt.timedelta(days=place - 5) for place, time in enumerate(seen)]
    return pl.DataFrame({"last_order": [None, *ordered[1:]], "seen": seen})


@pytest.mark.parametrize("as_of", [None, "seen", "2026-03-31", "2026-03-31T12:00:00+02:00"])
@pytest.mark.parametrize(
    "frame",
    [
        orders(dt.date(2026, 1, 1)),
        orders(dt.datetime(2026, 1, 1, 10, 23, 45)),
        orders(dt.datetime(2026, 1, 1, 10, tzinfo=dt.UTC)),
        orders(dt.date(2026, 1, 1)).cast(pl.String).fill_null("N/A"),
    ],
    ids=["date", "time", "zoned", "text"],
)
def test_dates_and_ages_match(frame, as_of):
    column = learned(frame["last_order"], None if as_of is None else 0.0)
    cuts = (30, 12.4, -2.5) if as_of else (20_459 + 60, 20_500.43)
    conditions = [Condition(column, cut) for cut in cuts]
    check(frame, conditions + [condition.opposite() for condition in conditions], as_of)


def test_an_age_is_put_in_days():
    frame = orders(dt.date(2026, 1, 1))
    column, bins = learn_column(
        frame["last_order"], READING, present=ages.present_day("seen", frame, READING)
    )
    is_recent = (frame["seen"] - frame["last_order"]).dt.total_days().fill_null(99).to_numpy() <= 30
    recent, lapsed = grow([column], bins[:, None], 1.0 * is_recent[:, None], 1)
    assert str(recent) == "days since last_order <= 30"
    assert str(lapsed) == "days since last_order > 30 (or blank)"
    assert (offers_by_rule([replace(recent, offer=1)], frame, READING, "seen") == is_recent).all()
    with pytest.raises(tl.InputError, match="days since 'last_order'"):
        as_sql([replace(recent, offer=1)], ["coupon"], "audience", "standard")


def test_two_fractions_are_not_taken_for_a_flag():
    rates = pl.Series("rate", [0.25, 0.75] * 50)
    column, bins = learn_column(rates, READING)
    low, _ = grow([column], bins[:, None], rates.to_numpy()[:, None], 1)
    assert str(low).startswith("rate <= 0.")
    assert offers_by_rule([replace(low, offer=1)], rates.to_frame(), READING).tolist() == [1, 0] * 50


def test_a_weight_counts_as_that_many_copies():
    rng = np.random.default_rng(0)
    features = pl.DataFrame({"age": rng.integers(18, 80, 500), "shop": rng.choice([*"abc"], 500)})
    columns, bins = zip(*(learn_column(column, READING) for column in features), strict=True)
    bins = np.column_stack(bins)
    worth, weight = np.sin(bins / [9, 1]) + rng.normal(0, 0.3, (500, 2)), np.where(bins[:, 0] < 20, 9, 1)
    weighted, copied, unweighted = (
        {(*np.flatnonzero(leaf.among(columns, bins)), round(leaf.share, 9)) for leaf in leaves}
        for leaves in (
            grow(columns, bins, worth, 3, weight),
            grow(columns, bins.repeat(weight, axis=0), worth.repeat(weight, axis=0), 3),
            grow(columns, bins, worth, 3),
        )
    )
    assert weighted == copied != unweighted


@pytest.mark.parametrize("dialect", DIALECTS)
def test_users_text_stays_text(dialect):
    name = HOSTILE.replace("${x}", "")
    column = learned(pl.Series(name, [HOSTILE, "plain"]))
    rule = [Segment((Condition(column, labels=tuple(column.levels)),), 1.0, 1)]
    query = as_sql(rule, [HOSTILE], f"crm.{name}", dialect)
    (statement,) = sqlglot.parse(query, read=DIALECTS[dialect].name)
    assert [(table.db, table.name) for table in statement.find_all(exp.Table)] == [("crm", name)]
    assert {column.name for column in statement.find_all(exp.Column)} - {"NFKC"} == {
        name,
        "*",
        "truelift_offer",
    }
    offer = statement.find(exp.Case).args["ifs"][0].args["true"]
    assert duckdb.sql(f"SELECT {offer.sql('duckdb')}").fetchall() == [(HOSTILE,)]
    assert dialect != "spark" or "${" not in query


def test_no_rule_selects_nobody_and_an_empty_rule_everyone():
    frame = pl.DataFrame({"age": [30, 40]})
    assert selected(frame, as_sql([], ["coupon"], "audience", "standard")) == []
    assert selected(frame, as_sql([Segment((), 1.0, 1)], ["coupon"], "audience", "standard")) == [0, 1]


@pytest.mark.parametrize("seed", range(8))
def test_sql_selects_the_rows_that_the_rule_does(shop, seed):
    rng = np.random.default_rng(seed)
    log = shop.log[:3000].with_columns(pl.col("region").replace({"North": "O'Hara\\", "South": " SOUTH "}))
    log = log.with_columns(
        log[name].clone().scatter(np.flatnonzero(rng.random(3000) < 0.2), None)
        for name in ("region", "member", "signed_up")
    )
    log = log.with_columns(
        pl.when(pl.Series(rng.random(3000) < 0.2))
        .then(np.nan)
        .otherwise("average_basket")
        .alias("average_basket")
    )
    log = log.rename({"age": 'a"ge; --', "channel": "select"})
    encoder = Survey.of(tl.Campaign(log, **SHOP), 0).layout().encoder
    bins = encoder.encode(log, tl.Reading()).bins
    used = rng.permutation(bins.shape[1])[:4]
    worth = sum(
        rng.normal(size=256).cumsum()[bins[:, c]] / bins[:, c].std() ** 0.5 + rng.normal() * (bins[:, c] == 0)
        for c in used
    )
    leaves = grow(encoder.binned, bins, worth[:, None], 4)
    segments = [
        Segment(leaf.conditions, leaf.share, place % 3).simplified()
        for place, leaf in enumerate(leaves)
        if place % 3
    ]
    later = log.with_columns(log["select"].clone().scatter([0, 1, 2], ["new", None, "N/A"])).with_row_index()
    expected = offers_by_rule(segments, later, tl.Reading())
    database = duckdb.connect()
    database.register("my table", later)
    chosen = database.sql(as_sql(segments, ["it's", "b"], "my table", "standard")).pl().sort("index")
    assert 0 < len(chosen) < 3000
    assert chosen["index"].to_list() == np.flatnonzero(expected).tolist()
    assert chosen["truelift_offer"].to_list() == [["it's", "b"][offer - 1] for offer in expected if offer]


def test_the_command_writes_a_query_for_the_rows_of_its_rules(command, tmp_path):
    rng, n = np.random.default_rng(0), 6000
    shop, sent = rng.choice(["Acme Inc.", "web", "app"], n), rng.random(n) < 0.5
    bought = rng.random(n) < 0.1 + 0.3 * sent * (shop == "Acme Inc.")
    log = pl.DataFrame({"shop": shop, "age": rng.integers(18, 80, n), "sent": sent, "bought": bought})
    log.write_csv(tmp_path / "log.csv")
    tl.fit(tl.Campaign(tmp_path / "log.csv", treatment="sent", outcome="bought")).save(tmp_path / "m")
    words = (
        "rules",
        tmp_path / "m",
        tmp_path / "log.csv",
        "--margin",
        10,
        "--cost",
        3,
        "--sql",
        tmp_path / "r.sql",
    )

    assert command(*words).status == 0
    query = (tmp_path / "r.sql").read_text(encoding="utf-8")
    assert selected(log, query) == np.flatnonzero(shop == "Acme Inc.").tolist()
    assert "--dialect must be one of" in command(*words, "--dialect", "oracle").err
    assert "--table must be like" in command(*words, "--table", "crm.").err


def test_rules_load_without_sqlglot():
    code = "import sys, truelift.segments.tree; sys.exit('sqlglot' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
