"""Who is in each stratum: the features that tell coupon buyers from always buyers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from truelift.arrays import Array
from truelift.display import figure
from truelift.encoding.features import MISSING, OTHER, Column
from truelift.five_strata import identify
from truelift.means import Means
from truelift.models.engine.shapes import Axis


@dataclass(frozen=True)
class Trait:
    """A feature in each stratum: its median, or the share that has its most telling label.

    `separation` is how far coupon buyers sit above always buyers in it, in standard deviations.
    """

    name: str
    by_stratum: dict[str, str]
    separation: float


def profile(columns: list[Column], bins: Array, means: Means, people: Array) -> list[Trait]:
    weights = {name: people * shares.mean(axis=1) for name, shares in identify(means).items()}
    weights = {name: weight / weight.sum() for name, weight in weights.items() if weight.mean() > 1e-9}
    if not {"coupon_buyer", "always_buyer"} <= weights.keys():
        return []
    traits = []
    for column, binned in zip(columns, bins.T, strict=True):
        axis = Axis.of(column)
        spread = {name: np.bincount(binned, weight, 256) for name, weight in weights.items()}
        gap = spread["coupon_buyer"] - spread["always_buyer"]
        if axis.scores is not None and column.size > 3:
            name, table = column.name, axis.scores
            shown = {stratum: _median(column, shares) for stratum, shares in spread.items()}
        else:
            telling = 2 if column.size == 3 and column.edges is not None else int(abs(gap).argmax())
            name, table = (_flag_name(column, telling), (np.arange(256) == telling) - axis.shares[telling])
            shown = {stratum: f"{shares[telling]:.0%}" for stratum, shares in spread.items()}
        traits.append(Trait(name, shown, float(gap @ table / max(np.sqrt(axis.shares @ table**2), 1e-9))))
    return sorted(traits, key=lambda trait: -abs(trait.separation))


def _flag_name(column: Column, place: int) -> str:
    if place == MISSING:
        return f"{column.name} is blank"
    if column.edges is not None:
        return f"{column.name} is {'yes' if column.is_flag else 'high' if place > 1 else 'given'}"
    return (
        f"{column.name} is "
        f"{'rare' if place == OTHER else column.as_written((column.levels or [])[place - OTHER - 1])}"
    )


def _median(column: Column, shares: Array) -> str:
    """The middle of the median's bin. In an end bin, its edge: rounded outward if values are whole."""
    edges, known = np.asarray(column.edges), shares[1 : column.size].cumsum()
    whole = (edges % 0.5 == 0).all()
    middles = [edges[0] - whole / 2, *(edges[1:] / 2 + edges[:-1] / 2), edges[-1] + whole / 2]
    value = float(middles[known.searchsorted(known[-1] / 2)])
    if column.kind == "date":
        return str(np.datetime64(int(value), "D"))
    return f"{value:,.0f}" if whole and abs(value) < 1e15 else figure(value)
