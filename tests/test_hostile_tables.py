"""No table, however odd, gives anything but valid results or a clear refusal."""

import datetime as dt
import json
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from conftest import SIMULATED, leaves

import truelift as tl

STRATA = ["never_buyer", "never_taker", "coupon_taker", "coupon_buyer", "always_buyer"]
ODD_COLUMNS = [
    [None],
    [1],
    [None, 3.5],
    [0.0, np.inf, -np.inf, np.nan, 1e308, -1e308, 5e-324],
    [2**63 - 1, -(2**63), 0],
    ["", " ", "NA", "null", "é", "\x00", "=1", "1,5"],
    ["1", "2", "3+", "x" * 500],
    ["01/02/2026", "03/04/2026"],
    ["2026-02-30", "2026-01-01"],
    [dt.date(1, 1, 1), dt.date(9999, 12, 31), None],
    [dt.datetime(2026, 1, day, tzinfo=dt.UTC) for day in range(1, 9)],
    [dt.time(1), dt.time(2)],
    [dt.timedelta(1), dt.timedelta(-5), None],
    [Decimal("1.5"), Decimal("2.25")],
    [True, False, None],
    [[1], [2, 3]],
    [b"\xff", b"a"],
    list(np.exp(np.arange(-300, 300.0))),
    [f"label {n}" for n in range(40)],
]


@pytest.mark.parametrize("seed", range(60))
def test_any_table_gives_valid_results_or_a_clear_refusal(seed, tmp_path):
    rng = np.random.default_rng(seed)
    n = int(rng.choice([0, 1, 25, 40, 60, 300, 300, 1500, 1500]))
    sent = rng.random(n) < rng.choice([0.1, 0.5, 0.5, 0.9])
    arms = np.where(sent, rng.choice(["a", "b"][: 1 + seed % 2], n), "none")
    engaged, bought = (
        sent & (rng.random(n) < rng.choice([0, 0.3, 1])),
        rng.random(n) < rng.choice([0.02, 0.3, 0.3, 1]),
    )
    odd = [
        pl.Series(ODD_COLUMNS[k]) for k in (seed % len(ODD_COLUMNS), *rng.integers(0, len(ODD_COLUMNS), 2))
    ]
    log = pl.DataFrame(
        {"arm": arms, "engaged": engaged, "bought": bought, "paid": bought * rng.choice([0, 9.5])}
    )
    log = log.with_columns(
        values.gather(rng.integers(0, len(values), n)).alias(name)
        for values, name in zip(odd, ("a.b `c`", "row", "send"), strict=True)
    )
    roles = [{}, {}, {"id": "row"}, {"user": "row", "item": "send"}, {"engagement": None}][seed % 5]
    budget = [tl.Budget(), tl.Budget(count=0), tl.Budget(spend=3), tl.Budget(share=1, min_roi=0.1)][seed % 4]
    try:
        campaign = tl.Campaign(log, **SIMULATED | roles, revenue="paid")
        result = tl.run(
            campaign,
            tl.Coupon(margin=[5, "30%", 0][seed % 3], cost=seed % 2),
            budget,
            method=["auto", "cf-dr"][seed % 10 in (1, 6)],
        )
        result.save(tmp_path)
        strata = tl.score(tl.load(tmp_path / "model.truelift"), log).select(STRATA).to_numpy()
    except tl.InputError as error:
        assert ". " in str(error)  # A cause, then a fix.
        assert not list(tmp_path.iterdir())
        return
    assert strata.min() >= 0
    assert strata.sum(axis=1) == pytest.approx(1)
    assert all(
        np.isfinite(x)
        for x in leaves(json.loads((tmp_path / "summary.json").read_text()))
        if isinstance(x, float)
    )
