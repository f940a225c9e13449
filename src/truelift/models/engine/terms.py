"""Terms: products of up to three shapes, on the rows being fitted and on new ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from truelift.arrays import Array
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
    def _singles(self) -> _Lookup:
        """Terms of one shape, folded into one table for each column."""
        single = self.terms[:, 1] == 0
        shapes = self.terms[single, 0]
        columns, place = np.unique(self.columns[shapes], return_inverse=True)
        sums = np.zeros((len(columns), BINS, self.weights.shape[1]))
        np.add.at(sums, place, self.tables[shapes, :, None] * self.weights[single, None])
        return _Lookup(columns, sums)

    @cached_property
    def _products(self) -> tuple[_Lookup, Array, Array]:
        several = self.terms[:, 1] > 0
        used, factors = np.unique(self.terms[several].T, return_inverse=True)
        return (
            _Lookup(self.columns[used], self.tables[used].astype(float)),
            factors.reshape(3, -1),
            self.weights[several],
        )

    def __call__(self, bins: Array) -> Array:
        """Shaped (rows, heads)."""
        by_column = bins.T if bins.shape[1] else np.zeros((1, len(bins)), np.uint8)
        heads = self._singles(by_column).sum(axis=0)
        lookup, factors, weights = self._products
        if len(weights):
            shapes = lookup(by_column)
            products = shapes.take(factors[0], axis=0)
            for factor in factors[1:]:
                products *= shapes.take(factor, axis=0)
            heads += products.T @ weights
        return heads


class _Lookup:
    """Several tables, each read at the bins of its own column."""

    def __init__(self, columns: Array, tables: Array) -> None:
        self.columns, self.offsets = columns, BINS * np.arange(len(columns))[:, None]
        self.values = tables.reshape(-1, *tables.shape[2:])

    def __call__(self, by_column: Array) -> Array:
        return self.values.take(by_column[self.columns] + self.offsets, axis=0)
