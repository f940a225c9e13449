"""How often a job parses a file and encodes a row, and that one row is encoded as a batch is."""

import datetime as dt
from collections import Counter
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from conftest import COUPON, SHOP, SIMULATED

import truelift as tl
from truelift.campaigns import sampling
from truelift.campaigns.observing import ARM
from truelift.datasets.simulator import Scenario, simulate
from truelift.encoding.encoded import EncodedLog
from truelift.encoding.features import MISSING, Column, Encoder, id_text_of_one
from truelift.encoding.rows import identity, identity_of_rows
from truelift.encoding.survey import Survey
from truelift.hashing import hash_text
from truelift.tables import shards, table
from truelift.tables.delimited import TextFile

FAST = tl.Auto("fast")


@pytest.fixture
def work(monkeypatch):
    """Counts the rows parsed from each file, and those of the log and the audience that are encoded."""
    counts = Counter()
    blocks, parquet, encode = TextFile._blocks, table._parquet, Encoder.encode

    def counted_blocks(file):
        for block in blocks(file):
            counts[file.path.stem] += len(block)
            yield block

    def counted_parquet(source, paths):
        part = parquet(source, paths)

        def frames(wanted):
            for frame in part.frames(wanted):
                counts[source.stem] += len(frame)
                yield frame

        return table._Part(part.columns, frames, part.head)

    def counted_encode(encoder, frame, reading):
        if len(encoder.columns) > 1:  # A lone column is a covariate, and not the row's features.
            counts["log encoded" if ARM in frame.columns else "audience encoded"] += len(frame)
        return encode(encoder, frame, reading)

    monkeypatch.setattr(TextFile, "_blocks", counted_blocks)
    monkeypatch.setattr(table, "_parquet", counted_parquet)
    monkeypatch.setattr(Encoder, "encode", counted_encode)
    return counts


def written(frame, path):
    (frame.write_csv if path.suffix == ".csv" else frame.write_parquet)(path)
    return path


def with_branches(log):
    """Keep the rows so that each branch has a send rate of its own."""
    rng = np.random.default_rng(0)
    branch = rng.integers(0, 30, len(log))
    kept = (rng.random(len(log)) < 0.3) | ((log["group"] == "coupon").to_numpy() == branch % 2)
    return log.with_columns(outlet_number=branch).filter(kept)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize("kind", ["plain", "ids", "large", "coded", "weighted"])
def test_a_run_parses_its_log_twice_and_encodes_it_once(
    kind, suffix, shop, work, monkeypatch, tmp_path, caplog
):
    log, roles = shop.log[:6000], SHOP
    if kind in ("ids", "large"):
        log = simulate(Scenario(6000, shape="ids", buy_rate=0.2)).log
        roles = SIMULATED | {"user": "user", "item": "item"}
    if kind == "large":
        monkeypatch.setattr(sampling, "FIT_ROWS", 4000)
        monkeypatch.setattr(sampling, "SURVEY_ROWS", 2000)
        monkeypatch.setattr(shards, "BATCH_ROWS", 1000)
        monkeypatch.setattr(shards, "MEMORY_BYTES", 0)
    if kind == "coded":
        log = with_branches(log)
    if kind == "weighted":
        log, roles = log.drop("customer").with_columns(people=2), SHOP | {"id": None, "weight": "people"}
    tl.run(tl.Campaign(written(log, tmp_path / f"log{suffix}"), **roles), COUPON, method=FAST)
    assert (work["log"], work["log encoded"]) == (2 * len(log), len(log))
    assert ("a send rate of its own" in caplog.text) == (kind == "coded")


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_run_parses_its_audience_once(suffix, shop, campaign, work, tmp_path):
    tl.run(campaign, COUPON, audience=written(shop.audience, tmp_path / f"audience{suffix}"), method=FAST)
    assert work["audience"] == len(shop.audience)


def test_a_run_encodes_its_audience_once(shop, campaign, work):
    tl.run(campaign, COUPON, audience=shop.audience, method=FAST)
    assert work["audience encoded"] == len(shop.audience)


def test_an_evaluation_encodes_a_large_log_once(model, campaign, work, monkeypatch):
    monkeypatch.setattr(sampling, "FIT_ROWS", 8000)
    tl.evaluate(model, campaign, COUPON)
    assert work["log encoded"] == len(campaign)


def test_the_rows_to_fit_on_keep_their_folds_whatever_the_order_of_a_large_log(shop, monkeypatch):
    monkeypatch.setattr(sampling, "FIT_ROWS", 5000)
    drawn = []
    for log in (shop.log, shop.log.reverse()):
        campaign = tl.Campaign(log, **SHOP | {"id": None}, features=["channel", "member"])
        encoded = EncodedLog.of(campaign, Survey.of(campaign, 0).layout(), surveyed=True)
        columns = ["__key__", "__fold__", "__arm__"]
        drawn.append(encoded.frame[columns])
        assert drawn[-1].join(encoded.shards.collect(), columns, "anti").is_empty()
    assert drawn[0].equals(drawn[1])


@pytest.mark.parametrize("edges", [0, 1, 7, 254])
def test_a_number_is_binned_by_the_edges_below_it(edges):
    numbers = np.r_[np.random.default_rng(0).lognormal(0, 2, 2000), np.nan, np.inf, -np.inf, -1e300, 1e300]
    column = Column("x", "number", edges=np.sort(numbers[:edges]))
    expected = np.where(np.isfinite(numbers), 1 + np.searchsorted(column.edges, numbers), MISSING)
    assert column.bin(pl.Series(numbers)).tolist() == expected.tolist()


IDS = [7, "7", "7.0", 7.0, " 7 ", "a.b", "", " ", None, "\x1f7", True]
KNOWN = np.sort(hash_text(pl.Series(["7", "a.b", "north", "true"])))


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        (
            Column("x", "number", edges=np.r_[0.5, 2, 9]),
            [2, True, np.float32(3), Decimal(1), "$9.50", "-", None],
        ),
        (
            Column("x", "label", levels=["north", "1"], known=KNOWN),
            ["north", " North", 1, 1.0, "s", "n/a", None],
        ),
        (Column("x", "date", edges=np.r_[20_000.0]), [dt.date(2026, 1, 1), "1 Mar 2001", None]),
        (Column("x", "id", known=KNOWN), IDS),
        (Column("x", "id", known=KNOWN, verbatim=True), IDS),
    ],
)
def test_one_row_is_encoded_as_a_table_of_it_is(column, cells):
    encoder, reading = Encoder([column]), tl.Reading(decimal=".")
    for cell in cells:
        row, frame = {"x": cell}, pl.DataFrame({"x": [cell]})
        one, whole = encoder.encode_parsed([encoder.parse_row(row, reading)]), encoder.encode(frame, reading)
        assert (one.bins.tolist(), one.ids.tolist()) == (whole.bins.tolist(), whole.ids.tolist()), cell
        named = {"x": id_text_of_one("x", cell, column.verbatim) or ""}
        assert identity_of_rows([named], ["x"]) == identity(frame, ["x"], column.verbatim), cell
