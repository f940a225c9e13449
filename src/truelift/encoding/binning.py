"""Learning a column from a log: its kind, and its bins."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.encoding.features import (
    FEW_LABELS,
    MAX_BINS,
    MISSING,
    OTHER,
    RARE_LABEL,
    Binned,
    Column,
    Kind,
    Side,
)
from truelift.spelling import ages, dates, values
from truelift.spelling.values import Reading

_MOSTLY = 0.9
_MOST_SPELLINGS = 20
_UNLEARNED_ROWS, _UNLEARNED_SHARE = 20, 0.01  # Blanks or rare labels under both teach a model nothing.


def kind_of(column: pl.Series, reading: Reading) -> Kind:
    """Whether a column holds numbers, dates or labels, whatever type it came in."""
    if column.dtype in (pl.Date, pl.Datetime):
        return "date"
    if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Duration, pl.Null):
        return "number"
    if column.dtype == pl.String and column.cast(pl.Float64, strict=False).count() == column.count():
        return "number"
    words = values.present(column.unique().sort()).drop_nulls().unique(maintain_order=True)
    words = words.gather_every(len(words) // 5_000 + 1)
    readable: dict[Kind, int] = {
        "number": max(values.read_numbers(words, mark).count() for mark in ".,"),
        "date": int(dates.looks_like_dates(words).sum()),
    }
    # A few odd cells among many numbers are refused when they are read, not taken for labels.
    enough = _MOSTLY * len(words) if len(words) > FEW_LABELS else len(words)
    return next((kind for kind, count in readable.items() if count >= enough), "label")


def learn_column(
    column: pl.Series, reading: Reading, side: Side = "both", present: ages.Present | None = None
) -> Binned:
    """How a column is binned, and its rows' bins. Given the `present`, dates become ages."""
    if (kind := kind_of(column, reading)) == "label":
        return learn_labels(column, side)
    learned = Column(column.name, "age" if kind == "date" and present is not None else kind, side)
    parsed = learned.parse(column, reading, present)
    numbers = parsed.drop_nulls().to_numpy()
    span = (float(numbers.min()), float(numbers.max())) if len(numbers) else None
    return _with_shares(replace(learned, edges=_edges(numbers), span=span), parsed, [MISSING])


def learn_labels(column: pl.Series, side: Side = "both") -> Binned:
    """`learn_column`, taking the values as labels whatever they look like."""
    parsed = values.labels(column)
    counts = parsed.drop_nulls().rename("level").value_counts().filter(pl.col("count") >= RARE_LABEL)
    levels = counts.sort("count", "level", descending=[True, False])["level"].head(MAX_BINS - 2)
    spellings = _spellings(column, parsed, levels)
    learned = Column(column.name, "label", side, levels=levels.to_list(), spellings=spellings)
    return _with_shares(learned, parsed, [MISSING, OTHER])


def _with_shares(column: Column, parsed: pl.Series, specials: list[int]) -> Binned:
    bins = column.bin(parsed)
    sizes, few = np.bincount(bins, minlength=column.size), min(_UNLEARNED_ROWS, _UNLEARNED_SHARE * len(bins))
    unlearned = [special for special in specials if sizes[special] < few]
    return replace(column, shares=sizes / len(bins), unlearned=unlearned), bins


def _spellings(column: pl.Series, parsed: pl.Series, levels: pl.Series) -> list[list[str]]:
    """For each level, its commonest raw forms."""
    forms = pl.DataFrame({"level": parsed, "raw": column.cast(pl.String)})
    forms = forms.filter(pl.col("level").is_in(levels.implode())).group_by("level", "raw").len()
    forms = forms.sort("len", "raw", descending=[True, False])
    by_level = dict(forms.group_by("level").agg(pl.col("raw").head(_MOST_SPELLINGS)).rows())
    return [by_level[level] for level in levels]


def _edges(numbers: Array) -> Array:
    """Cuts between neighbouring values: all of them, or those nearest to even quantiles."""
    distinct, counts = np.unique(numbers, return_counts=True)
    below = np.arange(len(distinct) - 1)
    if len(distinct) >= MAX_BINS:
        shares = np.arange(1, MAX_BINS - 1) / (MAX_BINS - 1)
        below = np.searchsorted(counts.cumsum(), shares * len(numbers))
        below = np.unique(below.clip(max=len(distinct) - 2))
    return distinct[below] / 2 + distinct[below + 1] / 2
