"""Terms: products of up to three shapes, on the rows being fitted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from truelift.arrays import Array
from truelift.models.engine.priors import Kind
from truelift.models.engine.regression import Regression
from truelift.models.engine.shapes import BINS, Axis

CHUNK = 8192


class Term(NamedTuple):
    head: int
    shapes: tuple[int, ...]


class Shape(NamedTuple):
    column: int
    kind: Kind
    table: Array

    @property
    def is_plain(self) -> bool:
        """Whether it is a main effect as a linear model has them."""
        return self.kind in (Kind.LINEAR, Kind.INDICATOR)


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

    def is_pilot(self, shape: int) -> bool:
        return self.axes[self.shapes[shape].column].pilot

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
        used = {shape: place for place, shape in enumerate(sorted(set().union(*products)), 1)}
        matrix = np.zeros((len(products), heads))
        for term, weight in kept.items():
            matrix[products[term.shapes], term.head] = weight
        return Regression(
            np.array([0, *(self.shapes[shape].column for shape in used)]),
            np.array([np.ones(BINS, np.float32), *(self.shapes[shape].table for shape in used)]),
            np.array([[*(used[shape] for shape in product), 0, 0, 0][:3] for product in products]),
            matrix,
        )
