"""The engine's stages in order: a regression, id effects, the regression again, then trees.

What one stage learns becomes a new column for those after it, and for later responses.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from truelift.arrays import Array, by_column, compiled
from truelift.encoding.features import Encoder, Features
from truelift.models.engine.factors import Factors, fit_factors, id_columns
from truelift.models.engine.forest import Forest, boost
from truelift.models.engine.priors import WIDE_PRODUCT_FACTORS, Effort
from truelift.models.engine.problem import Problem
from truelift.models.engine.regression import Regression
from truelift.models.engine.search import Search
from truelift.models.engine.shapes import BINS, Axis

_TREE_CELLS = 40_000_000  # LightGBM takes its input as floats, so a wide table is thinned.


@dataclass(frozen=True)
class Scale:
    """Puts learned numbers on an even grid of bins, from `low` in steps of `step`."""

    low: Array
    step: Array

    @classmethod
    def of(cls, values: Array) -> Scale:
        low, high = np.quantile(values[:: len(values) // 50_000 + 1], [0.001, 0.999], axis=0).astype(float)
        return cls(low, np.maximum((high - low) / (BINS - 2), 2e-3))

    def extend(self, x: Features, values: Array) -> Features:
        """The rows, with a further column of bins for each of this scale's columns of `values`."""
        extended = _extended(
            by_column(x.bins), by_column(values.astype(float, copy=False)), self.low, self.step
        )
        return Features(extended.T, x.ids)


@compiled
def _extended(bins: Array, values: Array, low: Array, step: Array) -> Array:
    extended = np.empty((len(bins) + len(low), bins.shape[1]), np.uint8)
    for column in range(len(bins)):
        for row in range(bins.shape[1]):
            extended[column, row] = bins[column, row]
    for new in range(len(low)):
        for row in range(bins.shape[1]):
            extended[len(bins) + new, row] = min(
                max((values[new, row] - low[new]) / step[new] + 1.5, 1), BINS - 1
            )
    return extended


@dataclass(frozen=True)
class Training:
    """The rows to fit on, and what the engine needs to know of their columns."""

    x: Features
    axes: list[Axis]
    id_counts: list[int]
    paired: bool

    @classmethod
    def of(cls, encoder: Encoder, x: Features) -> Training:
        axes, x = [Axis.of(column) for column in encoder.binned], Features(by_column(x.bins).T, x.ids)
        return cls(x, axes, [column.id_count for column in encoder.indexed], encoder.paired)

    def extend(self, values: Array, *, pilot: bool = False) -> tuple[Scale, Training]:
        scale = Scale.of(values)
        x, axes = scale.extend(self.x, values), list(self.axes)
        for bins in x.bins.T[len(axes) :]:
            shares, grid = np.bincount(bins, minlength=BINS) / len(bins), np.arange(BINS)
            centred = grid - shares @ grid
            axes.append(Axis(shares, centred / np.sqrt(shares @ centred**2 + 1), derived=True, pilot=pilot))
        return scale, replace(self, x=x, axes=axes)


@dataclass(frozen=True)
class Stages:
    """The fitted heads of one response. Each scale bins what a stage learned, for those after it."""

    factors: list[Factors]
    id_scale: Scale | None
    pilot: Regression | None
    pilot_scale: Scale | None
    regression: Regression
    forests: list[Forest | None]
    result_scale: Scale | None

    def __call__(self, x: Features) -> tuple[Array, Features]:
        """One column for each head, and the rows with the columns that later responses may use."""
        if self.id_scale:
            x = self.id_scale.extend(x, id_columns(self.factors, x.ids))
        bins = (
            self.pilot_scale.extend(x, self.pilot(x.bins)).bins if self.pilot and self.pilot_scale else x.bins
        )
        heads = self.regression(bins)
        for head, forest in enumerate(self.forests):
            if forest:
                heads[:, head] += forest(bins)
        return heads, self.result_scale.extend(x, heads) if self.result_scale else x


class Fit(NamedTuple):
    """The `stages`, and what they give on every row of the training: its `data` and its `heads`."""

    stages: Stages
    data: Training
    heads: Array


def fit_stages(
    data: Training, whole: Problem, effort: Effort, rng: np.random.Generator, *, last: bool = False
) -> Fit:
    """Rows with no loading teach nothing. The `last` response gets a pilot, and hands on no column."""
    rows = np.flatnonzero(whole.loading[0])
    rows = rows[np.lexsort(whole.loading[:, rows] != 0)]  # Then most chunks of rows skip some heads.
    problem = whole[rows]
    search = Search(problem, effort.width)

    def add_columns(data: Training, upto: int | None = None) -> None:
        new = slice(len(search.dictionary.axes), upto)
        search.dictionary.add_columns(data.axes[new], data.x.bins.T[new].take(rows, axis=1))

    # Id effects start from the features alone: other id effects know the outcomes of these rows.
    add_columns(data, sum(not axis.derived for axis in data.axes) if data.id_counts else None)
    search.grow(curves=False, factors=0)
    search.grow(factors=0)
    factors: list[Factors] = []
    pilot = id_scale = pilot_scale = result_scale = None
    if data.id_counts:
        factors, columns = fit_factors(
            problem, rows, data.x.ids, data.id_counts, data.paired, search.link, rng
        )
        id_scale, data = data.extend(columns)
        add_columns(data)
        search.grow(curves=False, factors=0)
    search.grow(factors=WIDE_PRODUCT_FACTORS / min(effort.width, 1))  # No effort narrows this round.
    with_pilot = data
    if last and data.axes:
        pilot = search.dictionary.regression(search.weights, 1)
        pilot_scale, with_pilot = data.extend(pilot(data.x.bins), pilot=True)
        add_columns(with_pilot)
    for _ in range(effort.rounds):
        search.grow()
    search.refit()
    regression = search.dictionary.regression(search.weights, len(problem.heads))
    heads = regression(with_pilot.x.bins)
    forests = _boost_heads(with_pilot, search, rows, heads, effort, rng)
    if not last:
        result_scale, data = data.extend(heads[:, :1])
    return Fit(Stages(factors, id_scale, pilot, pilot_scale, regression, forests, result_scale), data, heads)


def _boost_heads(
    data: Training, search: Search, rows: Array, heads: Array, effort: Effort, rng: np.random.Generator
) -> list[Forest | None]:
    """Trees on what each main head leaves unexplained, kept where held-out rows agree. They move `heads`."""
    problem, link, forests = search.problem, search.link, []
    labels = [column for column, axis in enumerate(data.axes) if axis.scores is None]
    for head, members in enumerate(search.members):
        some, forest = members[:: len(members) * len(data.axes) // _TREE_CELLS + 1], None
        gradient, hessian = (derivative[some] for derivative in problem.derivatives(link))
        if problem.heads[head].rank is not None and hessian.sum() >= effort.tree_information:
            loading, hessian = problem.loading[head, some], hessian + 1e-3
            newton_step = -gradient / hessian / loading
            forest = boost(labels, data.x.bins[rows[some]], newton_step, hessian * loading**2, rng)
        if forest:
            correction = forest(data.x.bins)
            heads[:, head] += correction
            link = link + correction[rows] * problem.loading[head]
        forests.append(forest)
    return forests
