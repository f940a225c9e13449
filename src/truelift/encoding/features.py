"""Raw columns to the small whole numbers that every model learns from."""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from numbers import Real
from typing import Any, Literal, TypeAlias

import numpy as np
import polars as pl

from truelift.arrays import Array, compiled
from truelift.feedback import InputError, quoted
from truelift.hashing import hash_text
from truelift.spelling import ages, values
from truelift.spelling.values import Reading
from truelift.tables.shards import pack, unpack

Kind = Literal["number", "date", "age", "label", "id"]
Side = Literal["user", "item", "both"]

BINS, IDS = "__bins_", "__ids__"  # A frame has a column for each bin, named `BINS` and its place.
MAX_BINS = 256
MISSING, OTHER = 0, 1  # The bins of a blank, and of a rare or new label.
FEW_LABELS = 24  # More than this, and each label also gets an id, for a shrunken effect of its own.
RARE_LABEL = 5  # A label seen less often is not kept, so that names do not reach the model file.
_FIX = "Correct those cells, or leave the column out with --ignore."


@dataclass(frozen=True)
class Features:
    """Encoded rows: a bin for each of `Encoder.binned`, and an id for each of `Encoder.indexed`.

    Both are shaped (rows, columns), and each column of `bins` is contiguous.
    """

    bins: Array
    ids: Array

    @classmethod
    def of(cls, frame: pl.DataFrame) -> Features:
        columns = [unpack(frame, name) for name in frame.columns if name.startswith(BINS)]
        bins = np.array(columns, np.uint8).reshape(len(columns), len(frame)).T
        return cls(bins, unpack(frame, IDS).astype(np.int32, copy=False))

    def __len__(self) -> int:
        return len(self.bins)

    def __getitem__(self, rows: Array | slice) -> Features:
        if isinstance(rows, slice):
            return Features(self.bins[rows], self.ids[rows])
        places = np.flatnonzero(rows) if rows.dtype == bool else rows
        return Features(np.asfortranarray(self.bins).T.take(places, axis=1).T, self.ids[places])

    def after(self, first: Features) -> Features:
        """These columns, following some others of the same rows."""
        return Features(np.vstack([first.bins.T, self.bins.T]).T, np.hstack([first.ids, self.ids]))

    def packed(self) -> list[pl.Series]:
        return pack(**{f"{BINS}{place}__": bins for place, bins in enumerate(self.bins.T)}, **{IDS: self.ids})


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

    def as_written(self, level: str) -> str:
        """A label in the log's commonest spelling of it."""
        place = (self.levels or []).index(level)
        return self.spellings[place][0].strip() if self.spellings else level

    def parse(self, column: pl.Series, reading: Reading, present: ages.Present | None = None) -> pl.Series:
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

    def encode(self, column: pl.Series, reading: Reading, present: ages.Present | None) -> Array:
        """The bins of a raw column. Each distinct label is parsed and looked up once."""
        if self.edges is not None:
            return self.bin(self.parse(column, reading, present))
        return values.by_distinct(column, lambda cells: pl.Series(self.bin(values.labels(cells)))).to_numpy()

    def bin(self, parsed: pl.Series) -> Array:
        if self.edges is None:
            return values.by_distinct(parsed, lambda labels: pl.Series(self.bin_labels(labels))).to_numpy()
        return _bin_numbers(self.padded_edges[None], parsed.to_numpy()[None])[0]

    def bin_labels(self, labels: Iterable[str | None]) -> Array:
        return np.array([self._bin_of_label.get(label, OTHER) for label in labels], np.uint8)

    def hashes(self, frame: pl.DataFrame, reading: Reading) -> Array:
        return hash_text(self.parse(frame[self.name], reading))

    def index(self, hashes: Array) -> Array:
        """Ids from 1; 0 for a value that the log did not hold."""
        known = np.asarray(self.known)
        if not len(known):
            return np.zeros(len(hashes), np.int32)
        place = np.minimum(known.searchsorted(hashes), len(known) - 1)
        return np.where(known[place] == hashes, place + 1, 0).astype(np.int32)

    def parse_one(self, value: object, reading: Reading, present: float = 0.0) -> Any:
        """`parse` of one value. One that no rule would change skips the cost of building a column."""
        if self.kind == "number" and isinstance(value, float | int | Real):
            return value
        if self.kind == "label" and isinstance(value, str) and value in self._label_of:
            return self._label_of[value]
        if self.kind == "id":
            return id_text_of_one(self.name, value, self.verbatim)
        if self.kind in ("date", "age"):
            day = day_of(self.name, value, reading)
            return present - day if self.kind == "age" and day is not None else day
        return _parse_one(self.name, self.kind, _hashable(value), reading)

    @cached_property
    def padded_edges(self) -> Array:
        """As many for every column, the spare ones infinite."""
        edges = np.asarray(self.edges, float)
        return np.r_[edges, np.full(MAX_BINS - 1 - len(edges), np.inf)]

    @cached_property
    def _label_of(self) -> dict[str, str]:
        """The level of each spelling that the log had."""
        levels = self.levels or ()
        spelled = {
            raw: level for level, forms in zip(levels, self.spellings or (), strict=False) for raw in forms
        }
        return spelled | dict(zip(levels, levels, strict=True))

    @cached_property
    def _bin_of_label(self) -> dict[str | None, int]:
        return {None: MISSING} | {level: place for place, level in enumerate(self.levels or (), OTHER + 1)}


Binned: TypeAlias = tuple[Column, Array]  # A column, and the bins of some rows.


def _bin_numbers(edges: Array, numbers: Array) -> Array:
    """One more than the edges below each number. Every matrix has a row for each feature."""
    bins, numbers = np.empty(numbers.shape, np.uint8), np.ascontiguousarray(numbers, float).view()
    numbers.flags.writeable = False  # As polars lends them, so that one compilation serves all.
    _search(edges, numbers, bins)
    return bins


@compiled
def _search(edges: Array, numbers: Array, bins: Array) -> None:
    """A binary search with no branches, whose steps the processor overlaps from one number to the next."""
    for feature in range(len(edges)):
        cuts = edges[feature]
        for row in range(numbers.shape[1]):
            number, below = numbers[feature, row], np.uint64(0)
            for power in range(8):
                step = np.uint64(128 >> power)
                below += step * np.uint64(cuts[below + step - np.uint64(1)] < number)
            bins[feature, row] = below + np.uint64(1) if np.isfinite(number) else np.uint64(MISSING)


_ISO_DAY = re.compile(r"(19|20)\d\d-\d\d-\d\d([T ]\d\d:\d\d:\d\d(\.\d{3}|\.\d{6})?(Z|[-+]\d\d:\d\d)?)?")


@lru_cache(maxsize=50_000, typed=True)
def _parse_one(name: str, kind: Kind, value: object, reading: Reading, verbatim: bool = False) -> Any:
    return Column(name, kind, verbatim=verbatim).parse(pl.Series(name, [value]), reading)[0]


def _hashable(value: Any) -> Hashable:
    return value if isinstance(value, Hashable) else tuple(value)


def day_of(name: str, value: object, reading: Reading) -> float | None:
    """One date, in days since 1970."""
    if isinstance(value, dt.date):
        return ages.day(value) if value == value else None
    day = _iso_day(value) if isinstance(value, str) else None
    return _parse_one(name, "date", _hashable(value), reading) if day is None else day


@lru_cache(maxsize=20_000)
def _iso_day(text: str) -> float | None:
    with suppress(ValueError):
        return ages.day(dt.datetime.fromisoformat(text)) if _ISO_DAY.fullmatch(text) else None
    return None


def id_text_of_one(name: str, value: object, verbatim: bool) -> str | None:
    """`id_text` of one value. One that no rule would change skips the cost of building a column."""
    if type(value) in (str, int) and (text := str(value)) == text.strip() and not text.endswith(".0"):
        return text
    return _parse_one(name, "id", _hashable(value), Reading(), verbatim)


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

    @property
    def paired(self) -> bool:
        """Whether there is both a user and an item. They are then the last two of `indexed`."""
        return [column.kind for column in self.indexed[-2:]] == ["id", "id"]

    def parse(self, frame: pl.DataFrame, reading: Reading) -> Iterator[tuple[Column, pl.Series]]:
        """Each column with its values, as `Column.parse` gives them."""
        present = ages.present_day(self.as_of, frame, reading) if self.aged else None
        return ((column, column.parse(frame[column.name], reading, present)) for column in self.columns)

    def encode(self, frame: pl.DataFrame, reading: Reading) -> Features:
        present = ages.present_day(self.as_of, frame, reading) if self.aged else None
        bins = np.empty((len(frame), len(self.binned)), np.uint8, order="F")
        for place, column in enumerate(self.binned):
            bins[:, place] = column.encode(frame[column.name], reading, present)
        return Features(bins, self.ids(frame, reading))

    def ids(self, frame: pl.DataFrame, reading: Reading) -> Array:
        ids = np.empty((len(frame), len(self.indexed)), np.int32)
        for place, column in enumerate(self.indexed):
            ids[:, place] = column.index(column.hashes(frame, reading))
        return ids

    def present_of(self, row: Mapping[str, object], reading: Reading) -> float:
        """The day from which one row's ages are counted."""
        if not (self.as_of and self.aged):
            return 0.0
        if ages.is_date(self.as_of):
            return ages.day(dt.datetime.fromisoformat(self.as_of))
        if (present := day_of(self.as_of, row[self.as_of], reading)) is None:
            raise InputError(f"The row's {self.as_of!r} is blank. Give the date that ages are counted from.")
        return present

    @cached_property
    def _padded_edges(self) -> Array:
        """A row for each of `binned`. That of a label is not used."""
        edges = [np.zeros(MAX_BINS - 1) if c.edges is None else c.padded_edges for c in self.binned]
        return np.reshape(edges, (-1, MAX_BINS - 1))

    def parse_row(self, row: Mapping[str, object], reading: Reading) -> dict[str, Any]:
        """One row's values, as `Column.parse_one` gives them."""
        present = self.present_of(row, reading)
        parsed = {}
        for column in self.columns:
            value = row[column.name]
            as_is = column.kind == "number" and type(value) in (
                float,
                int,
            )  # The commonest case, without a call.
            parsed[column.name] = value if as_is else column.parse_one(value, reading, present)
        return parsed

    def encode_parsed(self, rows: Sequence[Mapping[str, Any]]) -> Features:
        """`encode` of a few rows from `parse_row`, with all of their numbers binned in one call."""
        numbers = [[None if c.edges is None else row[c.name] for row in rows] for c in self.binned]
        bins = _bin_numbers(self._padded_edges, np.array(numbers, float).reshape(-1, len(rows)))
        for place, column in enumerate(self.binned):
            if column.edges is None:
                bins[place] = column.bin_labels([row[column.name] for row in rows])
        ids = [column.index(hash_text([row[column.name] or "" for row in rows])) for column in self.indexed]
        return Features(bins.T, np.array(ids, np.int32).reshape(-1, len(rows)).T)

    def unfamiliar(self, x: Features) -> Array:
        """For each column, how many rows hold a value unlike any that it has learned."""
        counts = dict.fromkeys(self.names, 0)
        for column, bins in zip(self.binned, x.bins.T, strict=True):
            for special in (MISSING, OTHER) if column.kind == "label" else (MISSING,):
                if special in column.unlearned or not np.asarray(column.shares)[special]:
                    counts[column.name] += int(np.count_nonzero(bins == special))
        for column, ids in zip(self.indexed, x.ids.T, strict=True):
            if column.kind == "id":
                counts[column.name] = int(np.count_nonzero(ids == 0))
        return np.array(list(counts.values()), int)


def require(row: Mapping[str, object], names: list[str]) -> None:
    if lacking := [name for name in dict.fromkeys(names) if name not in row]:
        raise InputError(f"The row has no {quoted(lacking)}. Give None where a value is unknown.")
