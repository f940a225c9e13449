"""Terms: products of up to three shapes, on the rows being fitted and on new ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from truelift.cells import Array
from truelift.models.engine.shapes import BINS, Axis, Kind

CHUNK = 8192


class Term(NamedTuple):
    head: int
    shapes: tuple[int, ...]


class Shape(NamedTuple):
    column: int
    kind: Kind
    table: Array


class Dictionary:
    """The columns of the rows being fitted, and every shape found for them so far."""

    def __init__(self) -> None:
        self.axes: list[Axis] = []
        self.bins: list[Array] = []
        self.shapes: list[Shape] = []
        self.of_column: list[list[int]] = []

    def add_column(self, axis: Axis, bins: Array) -> None:
        self.axes.append(axis)
        self.bins.append(np.ascontiguousarray(bins))
        self.of_column.append([])
        for kind, table in axis.shapes:
            self.add_shape(len(self.axes) - 1, kind, table)

    def add_shape(self, column: int, kind: Kind, table: Array) -> int:
        table = table.astype(np.float32)
        for known in self.of_column[column]:
            if self.shapes[known].table.tobytes() == table.tobytes():
                return known
        self.shapes.append(Shape(column, kind, table))
        self.of_column[column].append(len(self.shapes) - 1)
        return len(self.shapes) - 1

    def values(self, products: Sequence[tuple[int, ...]], rows: Array | slice, count: int) -> Array:
        """Each product on `count` rows."""
        shapes: dict[int, Array] = {}
        columns: dict[int, Array] = {}
        for shape in {shape for product in products for shape in product}:
            column, _, table = self.shapes[shape]
            if column not in columns:
                columns[column] = self.bins[column][rows].astype(np.intp)
            shapes[shape] = table.take(columns[column], mode="wrap")
        values = np.empty((len(products), count), np.float32)
        for value, product in zip(values, products, strict=True):
            if len(product) < 2:
                value[:] = shapes[product[0]] if product else 1
            else:
                np.multiply(shapes[product[0]], shapes[product[1]], out=value)
                for shape in product[2:]:
                    value *= shapes[shape]
        return values

    def regression(self, weights: Mapping[Term, float], heads: int) -> Regression:
        kept = {term: weight for term, weight in weights.items() if term.head < heads}
        products = {product: row for row, product in enumerate(sorted({term.shapes for term in kept}))}
        used = {
            shape: place
            for place, shape in enumerate(sorted({s for product in products for s in product}), 1)
        }
        matrix = np.zeros((len(products), heads))
        for term, weight in kept.items():
            matrix[products[term.shapes], term.head] = weight
        return Regression(
            np.array([0, *(self.shapes[shape].column for shape in used)]),
            np.array([np.ones(BINS, np.float32), *(self.shapes[shape].table for shape in used)]),
            np.array([[*(used[shape] for shape in product), 0, 0, 0][:3] for product in products]),
            matrix,
        )


@dataclass(frozen=True)
class Regression:
    """Shape `s` is `tables[s][bins[:, columns[s]]]`, and shape 0 is the constant one.

    A row of `terms` names three shapes to multiply, and a row of `weights` gives its part in each head.
    """

    columns: Array
    tables: Array
    terms: Array
    weights: Array

    @cached_property
    def _plan(self) -> tuple[Array, Array, Array, Array, Array, Array]:
        """Terms of one shape fold into a table for each column. Only products are multiplied out."""
        single = self.terms[:, 1] == 0
        columns, place = np.unique(self.columns[self.terms[single, 0]], return_inverse=True)
        sums = np.zeros((len(columns), BINS, self.weights.shape[1]))
        np.add.at(sums, place, self.tables[self.terms[single, 0], :, None] * self.weights[single, None])
        used, factors = np.unique(self.terms[~single].T, return_inverse=True)
        return (
            columns,
            sums,
            self.columns[used],
            self.tables[used].astype(float),
            factors.reshape(3, -1),
            self.weights[~single],
        )

    def __call__(self, bins: Array) -> Array:
        """Shaped (rows, heads)."""
        columns, sums, factor_columns, tables, (first, second, third), weights = self._plan
        by_column = bins.T if bins.shape[1] else np.zeros((1, len(bins)), np.uint8)

        def places(columns: Array) -> Array:
            return by_column[columns] + BINS * np.arange(len(columns))[:, None]

        shapes = tables.take(places(factor_columns))
        products = shapes[first]
        products *= shapes[second]
        products[third > 0] *= shapes[third[third > 0]]
        return (
            sums.reshape(-1, sums.shape[2]).take(places(columns), axis=0).sum(axis=0) + products.T @ weights
        )
