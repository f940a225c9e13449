"""Raw columns to the small whole numbers that every model learns from."""

from __future__ import annotations

import datetime as dt
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from numbers import Real
from typing import Any, Literal

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.feedback import InputError, quoted
from truelift.hashing import hash_text, hash_word
from truelift.spelling import ages, values
from truelift.spelling.values import Reading
from truelift.tables.shards import pack, unpack

Kind = Literal["number", "date", "age", "label", "id"]
Side = Literal["user", "item", "both"]

BINS, IDS = "__bins__", "__ids__"
MISSING, OTHER = 0, 1  # The bins of a blank, and of a rare or new label.
FEW_LABELS = 24  # More than this, and each label also gets an id, for a shrunken effect of its own.
RARE_LABEL = 5  # A label seen less often is not kept, so that names do not reach the model file.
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

    def after(self, first: Features) -> Features:
        """These columns, following some others of the same rows."""
        return Features(np.hstack([first.bins, self.bins]), np.hstack([first.ids, self.ids]))

    def packed(self) -> list[pl.Series]:
        return pack(**{BINS: self.bins, IDS: self.ids})


@dataclass(frozen=True)
class Column:
    """One feature.

    Attributes:
        kind: An `age` is a date, counted in days before `Encoder.as_of`.
        edges: Where a number, a date or an age is cut into bins.
        levels: The labels that have a bin.
        known: The sorted hashes of the values that have an id.
        shares: The share of the log in each bin.
        span: The least and the greatest number in the log.
        spellings: For each level, how the log wrote it.
        unlearned: Which of `MISSING` and `OTHER` the log had too few of to learn from.
        verbatim: Whether the id `7.0` differs from `7`, as it does in format 1.
    """

    name: str
    kind: Kind
    side: Side = "both"
    edges: Array | None = None
    levels: list[str] | None = None
    known: Array | None = None
    shares: Array | None = None
    span: Sequence[float] | None = None
    spellings: list[list[str]] | None = None
    unlearned: Sequence[int] = ()
    verbatim: bool = False

    @property
    def size(self) -> int:
        return 2 + len(self.edges if self.edges is not None else self.levels or ())

    @property
    def is_flag(self) -> bool:
        """Whether it holds yes or no."""
        return self.edges is not None and self.edges.tolist() == [0.5]

    @property
    def varies(self) -> bool:
        """Whether the log's rows fell in more than one bin."""
        return bool(np.count_nonzero(np.asarray(self.shares)) > 1)

    @property
    def id_count(self) -> int:
        return 0 if self.known is None else len(self.known) + 1

    def parse(self, column: pl.Series, reading: Reading, present: Any = None) -> pl.Series:
        """Floats for a number, days for a date or an age, and otherwise the text that is matched.

        An age needs the `present`, from `ages.present_day`.
        """
        if self.kind == "number":
            return values.numbers(column, reading, _FIX)
        if self.kind == "date":
            return ages.days(column, reading)
        if self.kind == "age":
            return -(ages.days(column, reading) - present)
        return values.labels(column) if self.kind == "label" else id_text(column, self.verbatim)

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

    def encode_one(self, value: Any, reading: Reading, present: float = 0.0) -> tuple[int, int]:
        """The bin and id of one value. Plain values skip the cost of building a column."""
        parsed: Any
        if self.kind == "number" and isinstance(value, Real):
            parsed = float(value)
        elif self.kind in ("date", "age"):
            parsed = day_of(self.name, value, reading)
            parsed = present - parsed if self.kind == "age" and parsed is not None else parsed
        elif self.kind == "id" and type(value) in (str, int) and "." not in str(value):
            parsed = str(value).strip()
        elif value is None or (isinstance(value, str) and value in self._places):
            parsed = value
        else:
            parsed = _parse_one(self.name, self.kind, self.verbatim, _hashable(value), reading)
        if parsed is None:
            return MISSING, 0
        if self.edges is not None:
            return self._bin_one(parsed), 0
        hashes = np.array([hash_word(parsed)], np.uint64) if self.id_count else None
        return self._places.get(parsed, OTHER), 0 if hashes is None else int(self.index(hashes)[0])

    @cached_property
    def _places(self) -> dict[str, int]:
        return {level: place for place, level in enumerate(self.levels or (), OTHER + 1)}


@lru_cache(maxsize=50_000, typed=True)
def _parse_one(name: str, kind: Kind, verbatim: bool, value: Any, reading: Reading) -> Any:
    return Column(name, kind, verbatim=verbatim).parse(pl.Series(name, [value]), reading)[0]


def _hashable(value: Any) -> Any:
    return value if isinstance(value, Hashable) else tuple(value)


def day_of(name: str, value: Any, reading: Reading) -> float | None:
    """One date, in days since 1970."""
    if isinstance(value, dt.date):
        return ages.day(value) if value == value else None
    return _parse_one(name, "date", False, value, reading)


def id_text(column: pl.Series, verbatim: bool = False) -> pl.Series:
    """What an id is matched by. A tool that took whole numbers for floats writes `7` as `7.0`."""
    text = values.text(column)
    if verbatim or column.dtype.is_integer() or not text.str.ends_with(".0").any():
        return text
    return text.str.replace(r"^(-?\d+)\.0$", "$1")


@dataclass(frozen=True)
class Encoder:
    """The features, in an order set by their content, so that names and order change no result.

    `as_of` is the column or the date from which ages are counted.
    """

    columns: list[Column]
    as_of: str | None = None

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def inputs(self) -> list[str]:
        """Every column that encoding reads."""
        return list(dict.fromkeys([*self.names, *ages.as_of_columns(self.as_of if self.aged else None)]))

    @cached_property
    def aged(self) -> list[Column]:
        return [column for column in self.columns if column.kind == "age"]

    @cached_property
    def binned(self) -> list[Column]:
        return [column for column in self.columns if column.kind != "id"]

    @cached_property
    def indexed(self) -> list[Column]:
        return [column for column in self.columns if column.id_count]

    def parse(self, frame: pl.DataFrame, reading: Reading) -> Iterator[tuple[Column, pl.Series]]:
        """Each column with its values, as `Column.parse` gives them."""
        present = ages.present_day(self.as_of, frame, reading) if self.aged else None
        return ((column, column.parse(frame[column.name], reading, present)) for column in self.columns)

    def encode(self, frame: pl.DataFrame, reading: Reading) -> Features:
        bins = np.empty((len(self.binned), len(frame)), np.uint8)
        ids = np.empty((len(self.indexed), len(frame)), np.int32)
        bin_rows, id_rows = iter(bins), iter(ids)
        for column, parsed in self.parse(frame, reading):
            if column.kind != "id":
                next(bin_rows)[:] = column.bin(parsed)
            if column.id_count:
                next(id_rows)[:] = column.index(hash_text(parsed))
        return Features(np.ascontiguousarray(bins.T), np.ascontiguousarray(ids.T))

    def present_of(self, row: Mapping[str, Any], reading: Reading) -> float:
        """The day from which one row's ages are counted."""
        if not (self.as_of and self.aged):
            return 0.0
        if ages.is_date(self.as_of):
            return ages.day(dt.datetime.fromisoformat(self.as_of))
        if (present := day_of(self.as_of, row[self.as_of], reading)) is None:
            raise InputError(f"The row's {self.as_of!r} is blank. Give the date that ages are counted from.")
        return present

    def encode_one(self, row: Mapping[str, Any], reading: Reading) -> Features:
        present = self.present_of(row, reading)
        codes = [(c, *c.encode_one(row[c.name], reading, present)) for c in self.columns]
        bins = [bin_ for column, bin_, _ in codes if column.kind != "id"]
        ids = [id_ for column, _, id_ in codes if column.id_count]
        return Features(np.array([bins], np.uint8), np.array([ids], np.int32))

    def unfamiliar(self, x: Features) -> Array:
        """For each column, how many rows hold a value unlike any that it has learned."""
        counts: dict[str, Any] = dict.fromkeys(self.names, 0)
        for column, bins in zip(self.binned, x.bins.T, strict=True):
            for special in (MISSING, OTHER) if column.kind == "label" else (MISSING,):
                if special in column.unlearned or not np.asarray(column.shares)[special]:
                    counts[column.name] += np.count_nonzero(bins == special)
        for column, ids in zip(self.indexed, x.ids.T, strict=True):
            if column.kind == "id":
                counts[column.name] = np.count_nonzero(ids == 0)
        return np.array(list(counts.values()), int)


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


def require(row: Mapping[str, Any], names: list[str]) -> None:
    if lacking := [name for name in names if name not in row]:
        raise InputError(f"The row has no {quoted(lacking)}. Give None where a value is unknown.")
