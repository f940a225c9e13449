"""The engine's stages in order: a regression, id effects, the regression again, then trees.

What one stage learns becomes a new column for those after it, and for later stacks.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import Encoder, Features
from truelift.models.engine.factors import Factors, fit_factors, id_columns
from truelift.models.engine.forest import Forest, boost
from truelift.models.engine.problem import Problem
from truelift.models.engine.search import Search
from truelift.models.engine.shapes import BINS, Axis
from truelift.models.engine.terms import Regression

_CHUNK = 2048
_TREE_CELLS = 40_000_000  # LightGBM takes its input as floats, so a wide table is thinned.


@dataclass(frozen=True)
class Effort:
    """The `rounds` of the search for terms and their `width`. Trees are tried on heads whose rows hold
    `tree_information` or more, counted as buyers are."""

    rounds: int
    width: float
    tree_information: float


EFFORTS = {"fast": Effort(1, 0.6, np.inf), "normal": Effort(2, 1.0, 50_000), "thorough": Effort(4, 1.6, 500)}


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
        bins = np.minimum(np.maximum((values - self.low) / self.step + 1.5, 1), BINS - 1)
        return Features(np.concatenate([x.bins, bins.astype(np.uint8)], axis=1), x.ids)


@dataclass(frozen=True)
class Training:
    """The rows to fit on, and what the engine needs to know of their columns."""

    x: Features
    axes: list[Axis]
    id_counts: list[int]
    paired: bool

    @classmethod
    def of(cls, encoder: Encoder, x: Features) -> Training:
        paired = [column.kind for column in encoder.indexed[-2:]] == ["id", "id"]
        return cls(x, [Axis.of(c) for c in encoder.binned], [c.id_count for c in encoder.indexed], paired)

    def extend(self, values: Array, *, pilot: bool = False) -> tuple[Scale, Training]:
        scale = Scale.of(values)
        x, axes = scale.extend(self.x, values), list(self.axes)
        for bins in x.bins.T[len(axes) :]:
            shares, grid = np.bincount(bins, minlength=BINS) / len(bins), np.arange(BINS)
            centred = grid - shares @ grid
            axes.append(Axis(shares, centred / np.sqrt(shares @ centred**2 + 1), True, pilot))
        return scale, replace(self, x=x, axes=axes)

    def through(self, function: Regression | Forest) -> Array:
        return np.concatenate(
            [function(self.x.bins[at : at + _CHUNK]) for at in range(0, len(self.x), _CHUNK)]
        )


@dataclass(frozen=True)
class Stack:
    """The fitted heads. `scales` bin, in turn, the id effects, the pilot, and the result for later stacks."""

    factors: list[Factors]
    pilot: Regression | None
    regression: Regression
    forests: list[Forest | None]
    scales: list[Scale | None]

    def __call__(self, x: Features) -> tuple[Array, Features]:
        """One column for each head, and the rows with the columns that later stacks may use."""
        of_ids, of_pilot, of_result = self.scales
        if of_ids:
            x = of_ids.extend(x, id_columns(self.factors, x.ids))
        own = of_pilot.extend(x, self.pilot(x.bins)) if self.pilot and of_pilot else x
        f = self.regression(own.bins)
        for head, forest in enumerate(self.forests):
            if forest:
                f[:, head] += forest(own.bins)
        return f, of_result.extend(x, f[:, :1]) if of_result else x


def fit_stack(
    data: Training, whole: Problem, effort: Effort, rng: np.random.Generator, *, last: bool = False
) -> tuple[Stack, Training, Array]:
    """The stack, then the data and the heads for every row. Rows with no loading teach nothing."""
    rows = np.flatnonzero(whole.loading[0])
    rows = rows[np.lexsort(whole.loading[:, rows] != 0)]  # Then most chunks of rows skip some heads.
    problem = whole[rows]
    search = Search(problem, effort.width)

    def offer(data: Training, upto: int | None = None) -> None:
        for column in range(len(data.axes))[len(search.dictionary.axes) : upto]:
            search.dictionary.add_column(data.axes[column], data.x.bins[rows, column])

    # Id effects start from the features alone: other id effects know the outcomes of these rows.
    offer(data, sum(not axis.derived for axis in data.axes) if data.id_counts else None)
    search.grow(curves=False, factors=0)
    search.grow(factors=0)
    factors: list[Factors] = []
    pilot = of_ids = of_pilot = of_result = None
    if data.id_counts:
        factors, columns = fit_factors(
            problem, rows, data.x.ids, data.id_counts, data.paired, search.link, rng
        )
        of_ids, data = data.extend(columns)
        offer(data)
        search.grow(curves=False, factors=0)
    search.grow(factors=64)  # Once widely, for pairs that matter only together.
    own = data
    if last and data.axes:
        pilot = search.dictionary.regression(search.weights, 1)
        of_pilot, own = data.extend(data.through(pilot), pilot=True)
        offer(own)
    for _ in range(effort.rounds):
        search.grow()
    search.refit()
    regression = search.dictionary.regression(search.weights, len(problem.heads))
    f = own.through(regression)
    forests = _boost_heads(own, search, rows, f, effort, rng)
    if not last:
        of_result, data = data.extend(f[:, :1])
    return Stack(factors, pilot, regression, forests, [of_ids, of_pilot, of_result]), data, f


def _boost_heads(
    data: Training, search: Search, rows: Array, f: Array, effort: Effort, rng: np.random.Generator
) -> list[Forest | None]:
    """Trees on what each main head leaves unexplained, kept where held-out rows agree. They move `f`."""
    problem, link, forests = search.problem, search.link, []
    labels = [column for column, axis in enumerate(data.axes) if axis.scores is None]
    for head, members in enumerate(search.members):
        own, forest = members[:: len(members) * len(data.axes) // _TREE_CELLS + 1], None
        loading, (pull, bend) = problem.loading[head, own], (part[own] for part in problem.slopes(link))
        if problem.heads[head].rank is not None and bend.sum() >= effort.tree_information:
            bend += 1e-3
            forest = boost(labels, data.x.bins[rows[own]], -pull / bend / loading, bend * loading**2, rng)
        if forest:
            extra = data.through(forest)
            f[:, head] += extra
            link = link + extra[rows] * problem.loading[head]
        forests.append(forest)
    return forests
