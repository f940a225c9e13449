"""A fitted sparse regression, and the compiled loop that scores it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from truelift.arrays import Array, by_column, compiled

_BLOCK = 256  # Rows whose shapes all stay in the processor's nearest cache.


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
    def _program(self) -> tuple[Array, ...]:
        """The arguments of `_sum_terms`. A head's terms in one column are added up into one table."""
        order, heads = np.count_nonzero(self.terms, axis=1), self.weights.shape[1]
        additive: dict[tuple[int, int], Array] = {}
        for term, head in np.argwhere(self.weights * (order == 1)[:, None]):
            shape = self.terms[term, 0]
            key = int(self.columns[shape]), int(head)
            additive[key] = additive.get(key, 0) + self.weights[term, head] * self.tables[shape].astype(float)
        term, head = np.nonzero(self.weights * (order > 1)[:, None])
        used, factors = np.unique(np.r_[0, self.terms[term].ravel()], return_inverse=True)
        return (
            self.weights[order == 0].sum(axis=0).reshape(heads),
            np.array([*additive], np.intp).reshape(-1, 2),
            np.array([*additive.values()]).reshape(-1, self.tables.shape[1]),
            self.columns[used].astype(np.intp),
            self.tables[used].astype(float),
            np.column_stack([factors[1:].reshape(-1, 3), head]).astype(np.intp, order="C"),
            self.weights[term, head],
        )

    def __call__(self, bins: Array) -> Array:
        """Shaped (rows, heads)."""
        return _sum_terms(by_column(bins), *self._program).T


@compiled
def _sum_terms(
    bins: Array,
    intercepts: Array,
    curves: Array,
    curve_tables: Array,
    factor_columns: Array,
    factor_tables: Array,
    products: Array,
    product_weights: Array,
) -> Array:
    """A row of `curves` is a column and a head; one of `products` is three factors and a head."""
    links, factors = np.empty((len(intercepts), bins.shape[1])), np.empty((len(factor_columns), _BLOCK))
    factors[0] = 1
    for start in range(0, bins.shape[1], _BLOCK):
        size = min(_BLOCK, bins.shape[1] - start)
        for head in range(len(intercepts)):
            links[head, start : start + size] = intercepts[head]
        for curve in range(len(curves)):
            column, link = bins[curves[curve, 0], start:], links[curves[curve, 1], start:]
            for row in range(size):
                link[row] += curve_tables[curve, column[row]]
        for factor in range(1, len(factor_columns)):
            column = bins[factor_columns[factor], start:]
            for row in range(size):
                factors[factor, row] = factor_tables[factor, column[row]]
        for product in range(len(products)):
            a, b, c = (
                factors[products[product, 0]],
                factors[products[product, 1]],
                factors[products[product, 2]],
            )
            link, weight = links[products[product, 3], start:], product_weights[product]
            for row in range(size):
                link[row] += weight * a[row] * b[row] * c[row]
    return links
