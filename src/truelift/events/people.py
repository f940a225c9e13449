"""Rows in order of person and time, so that any event can be placed among its person's rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from truelift.arrays import Array, compiled
from truelift.encoding.features import id_text
from truelift.feedback import InputError, counted, quoted
from truelift.hashing import mix


def match_key(frame: pl.DataFrame, ids: Sequence[str]) -> Array:
    """A hash of some ids, the same whether `7` is text or a number. It is 0 where any is blank."""
    key, known = np.zeros(len(frame), np.uint64), np.ones(len(frame), bool)
    for column in (frame[name] for name in ids):
        if not (column.dtype.is_integer() and column.dtype.is_signed_integer()):
            column = id_text(column)
            number = column.cast(pl.Int64, strict=False)
            plain = (number.cast(pl.String) == column).fill_null(False)  # 007 is not 7.
            column = number.zip_with(plain, column.hash().reinterpret(signed=True)).set(
                column.is_null(), None
            )
        key = mix(column.cast(pl.Int64).fill_null(0).to_numpy(), key)
        known &= column.is_not_null().to_numpy()
    return key * known


def named_key(frame: pl.DataFrame, ids: Sequence[str], table: str) -> Array:
    """`match_key`, where every row must have one."""
    if blank := np.count_nonzero((key := match_key(frame, ids)) == 0):
        raise InputError(f"{counted(int(blank))} of {table} lack {quoted(ids)}. Fill them in.")
    return key


@dataclass(frozen=True)
class Timeline:
    """Rows sorted by person, and then by time.

    Attributes:
        order: Where each sorted row was among those given.
        slots: A hash table by open addressing. Each slot has a person's key, first row, and end of rows.
    """

    order: Array
    key: Array
    time: Array
    slots: Array

    @classmethod
    def of(cls, key: Array, time: Array) -> Timeline:
        rows = pl.DataFrame({"key": key, "time": time})
        order = rows.select(pl.arg_sort_by("key", "time", maintain_order=True)).to_series().to_numpy()
        key = key[order]
        starts = np.flatnonzero(np.r_[len(key) > 0, key[1:] != key[:-1]])
        slots = np.zeros((2 ** (3 * len(starts) // 2 + 1).bit_length(), 3), np.int64)
        _fill(slots, key[starts].view(np.int64), np.r_[starts, len(key)])
        return cls(order, key, time[order], slots)

    def __len__(self) -> int:
        return len(self.order)

    @property
    def is_first(self) -> Array:
        """Whether each row is its person's earliest."""
        return np.r_[True, self.key[1:] != self.key[:-1]][: len(self)]

    def rows_of(self, key: Array) -> Array:
        """For each key, its person's first row and the end of their rows. Both are 0 for a stranger."""
        return _found(self.slots, key.view(np.int64))

    def unsorted(self, values: Array) -> Array:
        """Values of the sorted rows, in the order in which the rows were given."""
        given = np.empty_like(values)
        given[self.order] = values
        return given


@compiled
def _fill(slots: Array, keys: Array, bounds: Array) -> None:
    for person, key in enumerate(keys):
        slot = key & (len(slots) - 1)
        while slots[slot, 2]:
            slot = (slot + 1) & (len(slots) - 1)
        slots[slot, 0], slots[slot, 1], slots[slot, 2] = key, bounds[person], bounds[person + 1]


@compiled
def _found(slots: Array, keys: Array) -> Array:
    rows = np.empty((len(keys), 2), np.int64)
    for place, key in enumerate(keys):
        slot = key & (len(slots) - 1)
        while slots[slot, 2] and slots[slot, 0] != key:
            slot = (slot + 1) & (len(slots) - 1)
        rows[place, 0], rows[place, 1] = slots[slot, 1], slots[slot, 2]
    return rows
