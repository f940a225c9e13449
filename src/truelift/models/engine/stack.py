"""The engine's stages in order: a regression, id effects, the regression again, then trees.

What one stage learns becomes a new column for those after it, and for later stacks.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from truelift.cells import Array
from truelift.data.features import Encoder, Features
from truelift.models.engine.factors import Factors, fit_factors
from truelift.models.engine.forest import Forest, boost
from truelift.models.engine.problem import Problem
from truelift.models.engine.regression import Regression, Search
from truelift.models.engine.shapes import BINS, Axis
from truelift.tmpknobs import K

_CHUNK = 4096


@dataclass(frozen=True)
class Scale:
    """Puts learned numbers on an even grid of bins, from `low` in steps of `step`."""

    low: Array
    step: Array

    @classmethod
    def of(cls, values: Array) -> Scale:
        low, high = np.quantile(
            values[:: len(values) // 50_000 + 1], [0.001, 0.999], axis=0
        ).astype(float)
        return cls(low, (high - low).clip(1e-3) / (BINS - 2))

    def extend(self, x: Features, values: Array) -> Features:
        bins = ((values - self.low) / self.step + 1.5).clip(1, BINS - 1).astype(np.uint8)
        return Features(np.hstack([x.bins, bins]), x.ids)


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
        return cls(
            x, [Axis.of(c) for c in encoder.binned], [c.id_count for c in encoder.indexed], paired
        )

    def extend(self, values: Array) -> tuple[Scale, Training]:
        scale = Scale.of(values)
        x, axes = scale.extend(self.x, values), list(self.axes)
        for bins in x.bins.T[len(axes) :]:
            shares, grid = np.bincount(bins, minlength=BINS) / len(bins), np.arange(BINS)
            centred = grid - shares @ grid
            axes.append(Axis(shares, centred / max(np.sqrt(shares @ centred**2), 1), derived=True))
        return scale, replace(self, x=x, axes=axes)


@dataclass(frozen=True)
class Stack:
    """The fitted heads. `scales` bin, in turn, the id effects, the pilot's first head and the final one."""

    factors: Factors | None
    pilot: Regression | None
    regression: Regression
    forests: list[Forest | None]
    scales: list[Scale | None]

    def __call__(self, x: Features) -> tuple[Array, Features]:
        """One column for each head, and the rows with the columns that were learned."""
        of_ids, of_pilot, of_result = self.scales
        if self.factors and of_ids:
            x = of_ids.extend(x, self.factors(x.ids))
        if self.pilot and of_pilot:
            x = of_pilot.extend(x, self.pilot(x.bins))
        f = self.regression(x.bins)
        for head, forest in enumerate(self.forests):
            if forest:
                f[:, head] += forest(x.bins)
        return f, of_result.extend(x, f[:, :1]) if of_result else x


def fit_stack(
    data: Training, whole: Problem, effort: float, rng: np.random.Generator, *, last: bool = False
) -> tuple[Stack, Training, Array]:
    """The stack, then the data and the heads for every row. Rows with no loading teach nothing."""
    rows = np.flatnonzero(whole.loading[0])
    problem = whole[rows]
    search = Search(problem, effort**0.5)

    def offer_columns(first_head: int = 0) -> None:
        for column in range(len(search.axes), len(data.axes)):
            search.add_column(data.axes[column], data.x.bins[rows, column], first_head)

    def on_every_row(function: Regression | Forest) -> Array:
        return np.concatenate(
            [function(data.x.bins[at : at + _CHUNK]) for at in range(0, len(whole), _CHUNK)]
        )

    offer_columns()
    search.grow(curves=False, products=False)
    search.grow(products=False)
    factors = pilot = of_ids = of_pilot = of_result = None
    if data.id_counts:
        factors, terms = fit_factors(
            problem, data.x.ids[rows], data.id_counts, data.paired, search.link, rng
        )
        every = np.vstack(
            [
                factors(data.x.ids[at : at + 50_000]).astype(np.float32)
                for at in range(0, len(whole), 50_000)
            ]
        )
        every[rows] = terms
        of_ids, data = data.extend(every)
        offer_columns()
        search.grow(curves=False, products=False)
    search.grow()
    if last and len(problem.heads) > 1 and K("pilot", 1):
        pilot = search.regression()
        used = pilot.weights[:, 0] != 0
        pilot = replace(pilot, terms=pilot.terms[used], weights=pilot.weights[used, :1])
        of_pilot, data = data.extend(on_every_row(pilot))
        offer_columns(first_head=1)
    for _ in range(int(K("rounds", 2))):
        search.grow()
    search.refit()
    regression, forests = search.regression(), []
    f, link = on_every_row(regression), search.link
    labels = [column for column, axis in enumerate(data.axes) if axis.scores is None]
    for head, own in enumerate(search.members if K("trees", 1) else ()):
        pull, bend = (part[own] for part in problem.slopes(link))
        loading, bend = problem.loading[head, own], bend + 1e-3
        forest = None
        if problem.heads[head].rank is not None:
            forest = boost(
                labels, data.x.bins[rows[own]], -pull / bend / loading, bend * loading**2, rng
            )
        if forest:
            extra = on_every_row(forest)
            f[:, head] += extra
            link = link + extra[rows] * problem.loading[head]
        forests.append(forest)
    if not last:
        of_result, data = data.extend(f[:, :1])
    return Stack(factors, pilot, regression, forests, [of_ids, of_pilot, of_result]), data, f
