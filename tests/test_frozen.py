"""Format 1's hashes, label spellings and folds. The values are those of the release that wrote it."""

import numpy as np
import polars as pl
import pytest

import truelift as tl
from truelift.encoding.encoded import EncodedLog
from truelift.encoding.rows import FOLD
from truelift.encoding.survey import Survey
from truelift.hashing import hash_rows, hash_text, mix, uniform
from truelift.spelling.values import labels
from truelift.tables.shards import ROW


def test_numbers_hash_as_they_did():
    mixed = [14232521865600346940, 9648886400068060533, 4638043754431676516]
    assert mix(np.array([0, 1, -1]), 7).tolist() == mixed
    assert uniform(np.array([0, 1]), 3, "fold").tolist() == [0.36638189697768064, 0.34794815029559434]


@pytest.mark.parametrize("order", "CF")
def test_rows_hash_as_they_did_in_either_memory_order(order):
    bins = np.array(np.arange(22).reshape(2, 11), np.uint8, order=order)
    ids = np.array(np.arange(6).reshape(2, 3), np.int32, order=order)
    assert hash_rows(bins).tolist() == [8113876184107863750, 14537667295708380544]
    assert hash_rows(ids).tolist() == [8212285873125676027, 12115699648492441588]


def test_text_hashes_as_it_did_in_a_column_and_alone():
    words = [None, "a", "exactly8", "é" * 9, "x" * 100]
    hashes = [0, 5718913436695043505, 17669645594187153700, 365208133997197601, 17609198392929211369]
    assert hash_text(pl.Series(words)).tolist() == hashes
    assert [hash_text(word or "").item() for word in words] == hashes


def test_labels_are_matched_as_they_were():
    cells = pl.Series([" North  East ", "1.0", "-2,00", "Inc.", "\uff21", "N/A", "NA", "1.5"])
    assert labels(cells).to_list() == ["north east", "1", "-2", "inc", "a", None, "na", "1.5"]


@pytest.mark.parametrize(
    ("roles", "first_folds", "checksum"),
    [
        ({"id": "who", "features": ["x", "y"]}, "032002332222111121011001212032", 1040068),
        ({"features": ["x", "y"]}, "330001010322113113022131013301", 1041133),
        ({"features": ["z"]}, "032121202323220103231032233133", 1061761),
    ],
)
def test_rows_fall_in_the_folds_that_they_did(roles, first_folds, checksum):
    n = np.arange(1200)
    features = {"who": [f"C{i}" for i in n], "x": n * 37 % 101, "y": n * 53 % 97 / 4, "z": n % 3}
    log = pl.DataFrame(features | {"arm": n * n // 7 % 2, "bought": n * n // 11 % 3 == 0})
    campaign = tl.Campaign(log, treatment="arm", outcome="bought", propensity=0.5, **roles)
    folds = EncodedLog.of(campaign, Survey.of(campaign, 0).layout(), surveyed=True).frame.sort(ROW)[FOLD]
    assert "".join(map(str, folds[:30])) == first_folds
    assert folds.to_numpy() @ (n + 1) == checksum
