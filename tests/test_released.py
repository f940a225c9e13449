"""Files saved by a release must open in every later one, and give what they gave then.

`released/` holds small models of simulated data. They are never regenerated.
"""

import json
from pathlib import Path

import polars as pl
import pytest

import truelift as tl

FOLDER = Path(__file__).parent / "released"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
TERMS = tl.Coupon(margin=20, cost=5)


def results(path):
    if path.suffix == ".policy":
        decided = tl.load_policy(path).apply(FOLDER / "rows.csv")
        return [*decided["profit"][:20], *decided["send"].cast(pl.Int64)[:60]]
    model = tl.load(path)
    scores = tl.score(model, FOLDER / "rows.csv")[:20]
    # The evaluation also shows that each row still falls in the same fold.
    held_out = tl.evaluate(model, FOLDER / "rows.csv", TERMS).blanket["offer1"].profit
    return [*scores["uplift"], *scores["always_buyer"], held_out.estimate]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_file_gives_its_results(name):
    assert results(FOLDER / name) == pytest.approx(EXPECTED[name], rel=1e-6, abs=1e-9)
