"""Samples of a large log, which do not depend on the order of its rows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.campaign import Campaign
from truelift.campaigns.observing import CELL, KEY, WEIGHT, cell_number, cell_of
from truelift.campaigns.roles import Arms
from truelift.hashing import uniform
from truelift.tables.shards import ROW, Shards, pack, unpack

FIT_ROWS = 1_500_000
SURVEY_ROWS, _SURVEY_CELLS = 300_000, 20_000_000


def survey(campaign: Campaign, columns: Sequence[str], seed: int) -> pl.DataFrame:
    """Enough observed rows to learn the columns' kinds and bins from."""
    rows = min(SURVEY_ROWS, _SURVEY_CELLS / (len(columns) + 1))
    chances = np.full(len(_cell_counts(campaign)), rows / len(campaign))
    return _drawn(campaign, campaign.observed(columns), chances, seed, "survey").collect()


def thinned(campaign: Campaign, columns: Sequence[str], seed: int, arms: Arms | None = None) -> Shards:
    """About `FIT_ROWS` observed rows at most, each with a `WEIGHT` for those left out."""
    shards = campaign.observed(columns, arms)
    if not is_large(campaign):
        return shards
    chances = _keep_chances(_cell_counts(campaign), FIT_ROWS)
    labels = [campaign.arms.control, *campaign.arms.offers]
    places = (arms or campaign.arms).numbers(pl.Series(labels)).to_numpy()
    by_cell = chances.reshape(-1, 4)[places.argsort()].ravel()

    def weigh(frame: pl.DataFrame) -> pl.DataFrame:
        people = unpack(frame, WEIGHT) if WEIGHT in frame.columns else 1
        return frame.with_columns(pack(**{WEIGHT: people / by_cell[cell_of(frame)]}))

    return _drawn(campaign, shards, chances, seed, "thin").map(weigh)


def is_large(campaign: Campaign) -> bool:
    """Whether it has too many rows to fit on."""
    return len(campaign) > FIT_ROWS


def _cell_counts(campaign: Campaign) -> Array:
    cells = campaign.cells
    numbers = cell_number(*(cells[name].to_numpy() for name in ("arm", "engaged", "bought")))
    return np.bincount(numbers, cells["rows"].to_numpy(), 4 * (1 + len(campaign.arms.offers)))


def _keep_chances(counts: Array, limit: float) -> Array:
    """The chance of keeping a row of each cell, so that rare cells stay whole within the limit."""
    sizes = np.sort(counts)
    level = ((limit - sizes.cumsum() + sizes) / np.arange(len(sizes), 0, -1)).max()
    return np.minimum(1, level / counts.clip(min=1))


def _drawn(campaign: Campaign, shards: Shards, chances: Array, seed: int, purpose: str) -> Shards:
    """The rows of `shards`, each kept with its cell's chance."""
    if chances.min() >= 1:
        return shards

    def draw(keys: pl.DataFrame) -> pl.DataFrame:
        return keys[[ROW]].filter(uniform(unpack(keys, KEY), seed, purpose) < chances[unpack(keys, CELL)])

    kept = np.r_[np.sort(unpack(campaign.keys.map(draw).collect(), ROW)), -1]

    def keep(frame: pl.DataFrame) -> pl.DataFrame:
        rows = unpack(frame, ROW)
        return frame.filter(kept[kept[:-1].searchsorted(rows)] == rows)

    return shards.map(keep)
