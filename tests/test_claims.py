"""A quick claims audit. `benchmarks/claims.py` runs the same designs on 200 seeds each."""

from pathlib import Path

import polars as pl
import pytest


@pytest.mark.parametrize("other_outcomes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_design_keeps_its_claims(other_outcomes, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import claims

    others = [*claims.OUTCOME_DESIGNS, *claims.WEEKLY_DESIGNS]
    runs = claims.audit(others if other_outcomes else list(claims.designs.DESIGNS), range(1, 2))
    pooled = claims.rates(runs.with_columns(design=pl.lit("all")), ["design"])
    assert runs["refused"].is_null().all()
    assert list(claims.misses(pooled)) == []
    assert pooled["true_profit_found"].item() > 0.3  # Claiming nothing would keep every other target.
