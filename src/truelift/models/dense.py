"""Bins as a plain matrix, for networks and scikit-learn."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import Encoder
from truelift.models.engine.priors import Kind
from truelift.models.engine.shapes import BINS, Axis


@dataclass(frozen=True)
class Dense:
    """Numbers by rank on a normal scale, and flags for labels and blanks. The item's columns come last.

    With nothing at all to describe a user, the first column is a constant.
    """

    columns: Array
    tables: Array
    is_item: list[bool]

    @classmethod
    def of(cls, encoder: Encoder) -> Dense:
        parts = [
            (column.side == "item", place, table)
            for place, column in enumerate(encoder.binned)
            for kind, table in Axis.of(column).shapes
            if kind in (Kind.LINEAR, Kind.INDICATOR)
        ]
        if all(item for item, _, _ in parts) and (parts or all(c.side == "item" for c in encoder.indexed)):
            parts.append((False, 0, np.ones(BINS)))
        parts.sort(key=lambda part: part[0])
        tables = np.array([table for _, _, table in parts], np.float32).reshape(-1, BINS)
        return cls(np.array([place for _, place, _ in parts], int), tables, [item for item, _, _ in parts])

    def __call__(self, bins: Array) -> Array:
        if not bins.shape[1]:
            return np.ones((len(bins), len(self.columns)), np.float32)
        values = np.empty((len(bins), len(self.columns)), np.float32)
        for start in range(0, len(bins), 16_384):
            places = bins[start : start + 16_384, self.columns] + BINS * np.arange(len(self.columns))
            values[start : start + 16_384] = self.tables.take(places)
        return values
