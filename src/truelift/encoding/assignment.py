"""What a column's bins say of how the arms were assigned, which settles a log's units and covariates."""

from __future__ import annotations

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import Column
from truelift.encoding.rows import Rows

LEAST_EVENTS = 15  # Fewer can line up with a column by chance.
SETTLED_EVERYWHERE = 0.95  # The share of the uncertainty that a column removes.
_LEAST_CODES = 12


def tally(bins: Array, event: Array, size: int = 0) -> tuple[Array, Array]:
    """The rows in each bin, and the events among them."""
    size = size or int(bins.max(initial=0)) + 1
    without, hits = np.bincount(2 * bins.astype(np.uint16) + event, minlength=2 * size).reshape(-1, 2).T
    return without + hits, hits


def explained(bins: Array, event: Array) -> float:
    """The share of a yes-or-no event's variance that the bins remove, without chance's part."""
    n, hits = tally(bins, event)
    if min(hits.sum(), (n - hits).sum()) < LEAST_EVENTS:
        return 0.0
    variance = hits.sum() / n.sum() * (1 - hits.sum() / n.sum())
    within = np.where(n > 1, hits * (n - hits) / (n - 1).clip(min=1), n * variance)
    return float(1 - within.sum() / (n.sum() * variance))


def decides(bins: Array, arm: Array) -> bool:
    """Whether the bins all but tell who was sent an offer."""
    return explained(bins, arm > 0) > SETTLED_EVERYWHERE


def may_be_code(column: Column) -> bool:
    """Whether it holds many whole numbers, whose edges lie on halves."""
    return column.edges is not None and column.size >= _LEAST_CODES and not (2 * column.edges % 1).any()


def is_code(column: Column, bins: Array, rows: Rows) -> bool:
    """Whether the share sent jumps from each value of a number to the next, as no curve could follow."""
    if column.edges is None or column.size < _LEAST_CODES:
        return False
    first = rows.one_a_cluster
    value, weight, sent = bins[first].astype(np.intp), rows.weight[first], rows.arm[first] > 0
    people, squares, sends = (np.bincount(value, part)[1:] for part in (weight, weight**2, weight * sent))
    filled = people**2 >= 5 * squares.clip(min=1e-300)
    if filled.sum() < _LEAST_CODES:
        return False
    share, overall = sends[filled] / people[filled], np.average(sent, weights=weight)
    variance = max(overall * (1 - overall), 1e-9) * squares[filled] / people[filled] ** 2
    jumps = np.diff(share, 2) ** 2 / (variance[2:] + 4 * variance[1:-1] + variance[:-2])
    # Each is about chi-squared, and is capped so that a real step counts for little.
    return bool((jumps.clip(max=9).mean() - 1) * np.sqrt(len(jumps) / 4) > 4.5) and not decides(
        bins, rows.arm
    )
