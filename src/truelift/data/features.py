"""Raw columns to the small whole numbers that every model learns from."""

from __future__ import annotations

import datetime as dt
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, Literal

import numpy as np
import polars as pl

from truelift.cells import Array
from truelift.data import dates, values
from truelift.data.shards import pack, unpack
from truelift.data.values import Reading
from truelift.feedback import InputError, quoted
from truelift.hashing import hash_text, hash_word, mix

Kind = Literal["number", "date", "label", "id"]
Side = Literal["user", "item", "both"]

BINS, IDS = "__bins__", "__ids__"
MISSING, OTHER = 0, 1  # The bins of a blank, and of a rare or new label.
FEW_LABELS = 24  # More than this, and each label also gets an id, for a shrunken effect of its own.
RARE_LABEL = 5  # A label seen less often is not kept, so that names do not reach the model file.
_MAX_BINS = 256
_MOSTLY = 0.9
_GRID = 8192
_FIX = "Correct those cells, or leave the column out with --ignore."


@dataclass(frozen=True)
class Features:
    """Encoded rows: a bin for each of `Encoder.binned`, and an id for each of `Encoder.indexed`."""

    bins: Array
    ids: Array

    @classmethod
    def of(cls, frame: pl.DataFrame) -> Features:
        return cls(unpack(frame, BINS), unpack(frame, IDS).astype(np.int32, copy=False))

    def __len__(self) -> int:
        return len(self.bins)

    def __getitem__(self, rows: Array | slice) -> Features:
        return Features(self.bins[rows], self.ids[rows])

    def packed(self) -> list[pl.Series]:
        return pack(**{BINS: self.bins, IDS: self.ids})


@dataclass(frozen=True)
class Column:
    """One feature.

    A number or date is binned at `edges`, and a label by its place in `levels`. `known` holds the
    sorted hashes of the values that have an id. `shares` is the share of the log in each bin.
    """

    name: str
    kind: Kind
    side: Side = "both"
    edges: Array | None = None
    levels: list[str] | None = None
    known: Array | None = None
    shares: Array | None = None

    @property
    def size(self) -> int:
        return 2 + len(self.edges if self.edges is not None else self.levels or ())

    @property
    def is_flag(self) -> bool:
        """Whether it holds yes or no."""
        return self.edges is not None and self.edges.tolist() == [0.5]

    @property
    def id_count(self) -> int:
        return 0 if self.known is None else len(self.known) + 1

    def parse(self, column: pl.Series, reading: Reading) -> pl.Series:
        """Floats for a number or a date (in days), and otherwise the text that is matched."""
        if self.kind == "number":
            return values.numbers(column, reading, _FIX)
        if self.kind == "date":
            return dates.moments(column, reading).dt.epoch("us") / 86_400e6
        return values.labels(column) if self.kind == "label" else values.text(column)

    def bin(self, parsed: pl.Series) -> Array:
        if self.edges is not None:
            return self._bin_numbers(parsed.to_numpy())
        bins = parsed.replace_strict(self._places, default=OTHER, return_dtype=pl.UInt8)
        return np.where(parsed.is_null().to_numpy(), MISSING, bins.to_numpy()).astype(np.uint8)

    def _bin_numbers(self, numbers: Any) -> Array:
        above = _edges_below(np.asarray(self.edges), numbers)
        return np.where(np.isfinite(numbers), above + 1, MISSING).astype(np.uint8)

    def _bin_one(self, number: float) -> int:
        return int(np.asarray(self.edges).searchsorted(number)) + 1 if math.isfinite(number) else MISSING

    def index(self, hashes: Array) -> Array:
        """Ids from 1; 0 for a value that the log did not hold."""
        known = np.asarray(self.known)
        if not len(known):
            return np.zeros(len(hashes), np.int32)
        place = np.searchsorted(known, hashes).clip(max=len(known) - 1)
        return np.where(known[place] == hashes, place + 1, 0).astype(np.int32)

    def encode_one(self, value: Any, reading: Reading) -> tuple[int, int]:
        """The bin and id of one value. Plain values skip the cost of building a column."""
        if self.kind == "number" and isinstance(value, Real):
            return self._bin_one(float(value)), 0
        if self.kind == "date" and isinstance(value, dt.date) and value == value:
            moment = value if isinstance(value, dt.datetime) else dt.datetime.combine(value, dt.time())
            return self._bin_one(moment.replace(tzinfo=moment.tzinfo or dt.UTC).timestamp() / 86_400), 0
        if self.kind == "id" and type(value) in (str, int):
            parsed: Any = str(value).strip()
        elif value is None or (isinstance(value, str) and value in self._places):
            parsed = value
        else:
            parsed = self._parse_one(value, reading)
        if parsed is None:
            return MISSING, 0
        if self.edges is not None:
            return self._bin_one(parsed), 0
        hashes = np.array([hash_word(parsed)], np.uint64) if self.id_count else None
        return self._places.get(parsed, OTHER), 0 if hashes is None else int(self.index(hashes)[0])

    def _parse_one(self, value: Any, reading: Reading) -> Any:
        key = type(value), str(value), reading
        if key not in self._recent:
            if len(self._recent) > 10_000:
                self._recent.clear()
            self._recent[key] = self.parse(pl.Series(self.name, [value]), reading)[0]
        return self._recent[key]

    @cached_property
    def _recent(self) -> dict[Any, Any]:
        return {}

    @cached_property
    def _places(self) -> dict[str, int]:
        return {level: place for place, level in enumerate(self.levels or (), OTHER + 1)}


@dataclass(frozen=True)
class Encoder:
    """The features, in an order set by their content, so that names and order change no result."""

    columns: list[Column]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def binned(self) -> list[Column]:
        return [column for column in self.columns if column.kind != "id"]

    @cached_property
    def indexed(self) -> list[Column]:
        return [column for column in self.columns if column.id_count]

    def encode(self, frame: pl.DataFrame, reading: Reading) -> Features:
        bins = np.empty((len(self.binned), len(frame)), np.uint8)
        ids = np.empty((len(self.indexed), len(frame)), np.int32)
        bin_rows, id_rows = iter(bins), iter(ids)
        for column in self.columns:
            parsed = column.parse(frame[column.name], reading)
            if column.kind != "id":
                next(bin_rows)[:] = column.bin(parsed)
            if column.id_count:
                next(id_rows)[:] = column.index(hash_text(parsed))
        return Features(np.ascontiguousarray(bins.T), np.ascontiguousarray(ids.T))

    def encode_one(self, row: Mapping[str, Any], reading: Reading) -> Features:
        codes = [(c, *c.encode_one(row[c.name], reading)) for c in self.columns]
        bins = [bin_ for column, bin_, _ in codes if column.kind != "id"]
        ids = [id_ for column, _, id_ in codes if column.id_count]
        return Features(np.array([bins], np.uint8), np.array([ids], np.int32))

    def unfamiliar(self, x: Features) -> Array:
        """For each column, how many rows hold a value unlike any that it has learned."""
        counts: dict[str, Any] = dict.fromkeys(self.names, 0)
        for column, bins in zip(self.binned, x.bins.T, strict=True):
            for special in (MISSING, OTHER) if column.kind == "label" else (MISSING,):
                if not np.asarray(column.shares)[special]:
                    counts[column.name] += np.count_nonzero(bins == special)
            if column.kind == "date":  # Dates after the log's all fall in its last bin.
                late, usual = np.count_nonzero(bins == column.size - 1), np.asarray(column.shares)[-1]
                counts[column.name] += late * (late > 5 + (3 * usual + 0.02) * len(bins))
        for column, ids in zip(self.indexed, x.ids.T, strict=True):
            if column.kind == "id":
                counts[column.name] = np.count_nonzero(ids == 0)
        return np.array(list(counts.values()), int)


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


def learn_column(column: pl.Series, reading: Reading, side: Side, cell: Array) -> tuple[int, Column]:
    """A column's bins, and a fingerprint of its content. `cell` is what happened on each row."""
    learned = Column(column.name, kind_of(column, reading), side)
    parsed = learned.parse(column, reading)
    if learned.kind == "label":
        counts = parsed.drop_nulls().rename("level").value_counts().filter(pl.col("count") >= RARE_LABEL)
        common = counts.sort("count", "level", descending=[True, False])["level"]
        learned = replace(learned, levels=common.head(_MAX_BINS - 2).to_list())
    else:
        learned = replace(learned, edges=_edges(parsed.drop_nulls().to_numpy()))
    bins = learned.bin(parsed)
    shares = np.bincount(bins, minlength=learned.size) / len(bins)
    return int(mix(bins, cell * _MAX_BINS).sum()), replace(learned, shares=shares)


def _edges_below(edges: Array, numbers: Any) -> Any:
    """`searchsorted`, several times faster on long columns: most fall in a cell of a grid with no edge."""
    if np.size(numbers) < _GRID or len(edges) < 8:
        return edges.searchsorted(numbers)

    def cell(values: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.fmin(np.fmax((values - edges[0]) * (_GRID / (edges[-1] - edges[0])), 0), _GRID).astype(
                np.intp
            )

    below, cells = cell(edges).searchsorted(np.arange(_GRID + 2)).astype(np.uint8), cell(numbers)
    counts, unsure = below.take(cells), np.flatnonzero((below[1:] != below[:-1]).take(cells))
    counts[unsure] = edges.searchsorted(numbers[unsure])
    return counts


def _edges(numbers: Array) -> Array:
    """Cuts between neighbouring values: all of them, or those nearest to even quantiles."""
    distinct, counts = np.unique(numbers, return_counts=True)
    below = np.arange(len(distinct) - 1)
    if len(distinct) >= _MAX_BINS:
        shares = np.arange(1, _MAX_BINS - 1) / (_MAX_BINS - 1)
        below = np.searchsorted(counts.cumsum(), shares * len(numbers))
        below = np.unique(below.clip(max=len(distinct) - 2))
    return distinct[below] / 2 + distinct[below + 1] / 2


def require(row: Mapping[str, Any], names: list[str]) -> None:
    if lacking := [name for name in names if name not in row]:
        raise InputError(f"The row has no {quoted(lacking)}. Give None where a value is unknown.")
