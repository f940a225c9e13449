"""Files saved by a release must open in every later one, and give what they gave then.

`released/` holds small format 1 files, and `format2/` those of format 2. All are models of simulated data,
and none is ever regenerated.
"""

import json
import re
import zipfile
from pathlib import Path

import polars as pl
import pytest

import truelift as tl
from truelift.storage import schema

ROOT = Path(__file__).parent
EXPECTED = {
    listing.parent / name: expected
    for listing in sorted(ROOT.glob("*/expected.json"))
    for name, expected in json.loads(listing.read_text()).items()
}
TERMS = tl.Coupon(margin=20, cost=5)


def results(path):
    rows = path.with_name("rows.csv")
    if path.suffix == ".policy":
        decided = tl.load_policy(path).apply(rows)
        return [*decided["profit"][:20], *decided["send"].cast(pl.Int64)[:60]]
    model = tl.load(path)
    scores = tl.score(model, rows)[:20]
    # The evaluation also shows that each row still falls in the same fold.
    held_out = tl.evaluate(model, rows, TERMS).blanket["offer1"].profit
    return [*scores["uplift"], *scores["always_buyer"], held_out.estimate]


@pytest.mark.parametrize("path", EXPECTED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_released_file_gives_its_results(path):
    assert results(path) == pytest.approx(EXPECTED[path], rel=1e-6, abs=1e-9)


@pytest.mark.parametrize(
    "path", [path for path in EXPECTED if path.parent.name == "released"], ids=lambda p: p.name
)
def test_a_format_1_file_saved_again_is_format_2_with_the_same_results(path, tmp_path):
    (tl.load_policy if path.suffix == ".policy" else tl.load)(path).save(again := tmp_path / path.name)
    (tmp_path / "rows.csv").write_bytes(path.with_name("rows.csv").read_bytes())
    assert json.loads(zipfile.ZipFile(again).read("manifest.json"))["format"] == 2
    assert results(again) == results(path)


def test_format_2_has_a_fixture_for_every_record():
    states = (zipfile.ZipFile(path).read("state.json") for path in EXPECTED if path.parent.name == "format2")
    assert set(re.findall(r'{"(\w+)": {', b"".join(states).decode())) >= schema.RECORDS.keys()
