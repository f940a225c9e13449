"""Terms: products of up to three shapes, on the rows being fitted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from truelift.arrays import Array, compiled
from truelift.models.engine.priors import Kind
from truelift.models.engine.regression import Regression
from truelift.models.engine.shapes import BINS, Axis

CHUNK = 4096  # Rows whose design stays in the processor's cache.
PLAIN = Kind.LINEAR, Kind.INDICATOR  # The main effects that a linear model has.


class Term(NamedTuple):
    head: int
    shapes: tuple[int, ...]


class Shape(NamedTuple):
    column: int
    kind: Kind
    table: Array

    @property
    def is_plain(self) -> bool:
        return self.kind in PLAIN


class Design(NamedTuple):
    """Some products of shapes, tabled as in a `Regression`, over the `bins` of the rows being fitted."""

    bins: Array
    columns: Array
    tables: Array
    terms: Array

    def __call__(self, rows: Array) -> Array:
        """Shaped (products, rows)."""
        return self.scaled(rows, np.zeros(len(self.terms), int), np.ones((1, len(rows)), np.float32))

    def scaled(self, rows: Array, heads: Array, scales: Array) -> Array:
        """Each product times the row of `scales` that its head names."""
        return _products(*self, rows, heads, scales)


class Dictionary:
    """The columns of the rows being fitted, and every shape found for them so far."""

    def __init__(self, rows: int) -> None:
        self.axes: list[Axis] = []
        self.bins: Array = np.zeros((0, rows), np.uint8)
        self.shapes: list[Shape] = []
        self.of_column: list[list[int]] = []

    def add_columns(self, axes: Sequence[Axis], bins: Array) -> None:
        """`bins` is shaped (columns, rows)."""
        self.bins = np.concatenate([self.bins, bins])
        for axis in axes:
            self.axes.append(axis)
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

    def is_pilot(self, shape: int) -> bool:
        return self.axes[self.shapes[shape].column].pilot

    def _tabled(self, products: Sequence[tuple[int, ...]]) -> tuple[Array, Array, Array]:
        """The `columns`, `tables` and `terms` of a `Regression`."""
        used = {shape: place for place, shape in enumerate(sorted(set().union(*products)), 1)}
        return (
            np.array([0, *(self.shapes[shape].column for shape in used)]),
            np.array([np.ones(BINS, np.float32), *(self.shapes[shape].table for shape in used)]),
            np.array([[*(used[shape] for shape in product), 0, 0, 0][:3] for product in products]),
        )

    def design(self, products: Sequence[tuple[int, ...]]) -> Design:
        return Design(self.bins, *self._tabled(products))

    def regression(self, weights: Mapping[Term, float], heads: int) -> Regression:
        kept = {term: weight for term, weight in weights.items() if term.head < heads}
        products = {product: row for row, product in enumerate(sorted({term.shapes for term in kept}))}
        matrix = np.zeros((len(products), heads))
        for term, weight in kept.items():
            matrix[products[term.shapes], term.head] = weight
        return Regression(*self._tabled(list(products)), matrix)


@compiled
def _products(
    bins: Array, columns: Array, tables: Array, terms: Array, rows: Array, heads: Array, scales: Array
) -> Array:
    shapes, needed = np.empty((len(columns), len(rows)), np.float32), np.zeros(len(columns), np.bool_)
    for shape in terms.ravel():
        needed[shape] = True
    for row in range(len(rows)):
        shapes[0, row] = 1
    for shape in range(1, len(columns)):
        column, table = bins[columns[shape]], tables[shape]
        for row in range(len(rows) if needed[shape] else 0):
            shapes[shape, row] = table[column[np.uintp(rows[row])]]
    values = np.empty((len(terms), len(rows)), np.float32)
    for term in range(len(terms)):
        a, b, c = shapes[terms[term, 0]], shapes[terms[term, 1]], shapes[terms[term, 2]]
        value, scale = values[term], scales[heads[term]]
        for row in range(len(rows)):
            value[row] = a[row] * b[row] * c[row] * scale[row]
    return values
