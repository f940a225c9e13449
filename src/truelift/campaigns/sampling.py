"""Samples of a large log, which do not depend on the order of its rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.arms import Arms
from truelift.campaigns.campaign import Campaign
from truelift.campaigns.observing import CELL, KEY, WEIGHT, cell_number, cell_of
from truelift.hashing import uniform
from truelift.tables.shards import ROW, Shards, unpack

CHANCE = "__chance__"
FIT_ROWS = 1_500_000
SURVEY_ROWS, _SURVEY_CELLS = 300_000, 20_000_000


def survey(campaign: Campaign, columns: Sequence[str], seed: int) -> pl.DataFrame:
    """Enough observed rows to learn the columns' kinds and bins from."""
    shards, rows = campaign.observed(columns), min(SURVEY_ROWS, _SURVEY_CELLS / (len(columns) + 1))
    if rows < len(campaign):
        is_drawn = _draw(campaign, np.full(len(_cell_counts(campaign)), rows / len(campaign)), seed, "survey")
        shards = shards.map(lambda frame: frame.filter(is_drawn(frame)))
    return shards.collect()


def marked(campaign: Campaign, columns: Sequence[str], seed: int, arms: Arms | None = None) -> Shards:
    """The observed rows. Of a large log, about `FIT_ROWS` are drawn, and only those have a `CHANCE`."""
    shards = campaign.observed(columns, arms)
    if not is_large(campaign):
        return shards
    chances = _keep_chances(_cell_counts(campaign), FIT_ROWS)
    is_drawn = _draw(campaign, chances, seed, "thin")
    in_own_arms = campaign.arms if arms and arms != campaign.arms else None
    reading, treatment = campaign.table.reading, campaign.roles.treatment

    def mark(frame: pl.DataFrame) -> pl.DataFrame:
        cell = cell_of(frame)
        if in_own_arms:  # The chances go by the log's own arms, which a model may number otherwise.
            cell = cell % 4 + 4 * in_own_arms.numbers(frame[treatment], reading).to_numpy().astype(np.intp)
        chance = np.where(is_drawn(frame), chances[cell], np.nan)
        return frame.with_columns(pl.Series(CHANCE, chance, nan_to_null=True))

    return shards.map(mark)


def thinned(frame: pl.DataFrame) -> pl.DataFrame:
    """Of `marked` rows, those to fit on, each with a `WEIGHT` for those left out."""
    if CHANCE not in frame.columns:
        return frame
    people = pl.col(WEIGHT) if WEIGHT in frame.columns else 1
    return frame.drop_nulls(CHANCE).with_columns((people / pl.col(CHANCE)).alias(WEIGHT)).drop(CHANCE)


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


def _draw(campaign: Campaign, chances: Array, seed: int, purpose: str) -> Callable[[pl.DataFrame], Array]:
    """Draw each row with its cell's chance. The result tells which rows of a frame were drawn."""

    def draw(keys: pl.DataFrame) -> pl.DataFrame:
        return keys[[ROW]].filter(uniform(unpack(keys, KEY), seed, purpose) < chances[unpack(keys, CELL)])

    drawn = np.r_[np.sort(unpack(campaign.keys.map(draw).collect(), ROW)), -1]
    return lambda frame: drawn[drawn[:-1].searchsorted(unpack(frame, ROW))] == unpack(frame, ROW)
