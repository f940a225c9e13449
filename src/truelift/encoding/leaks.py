"""Signs that a column was measured after the send, or that it decides the arm. Each takes bins."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from truelift.arrays import Array
from truelift.encoding.features import MISSING, Column
from truelift.encoding.rows import Rows

_LEAST_EVENTS = 15  # Fewer can line up with a column by chance.
SETTLED_EVERYWHERE = 0.95  # The share of the uncertainty that a column removes.
_SETTLED_SOMEWHERE = 0.01  # Events over those expected, among some of a column's values.
_MOST_SELECTION = 1.5  # How far those whom an offer wins may be from the rest, in standard deviations.
_LARGE_GAP = 0.3  # Between the arms, in standard deviations.
_LABELS, _LEAST_CODES = 8, 12
_PAIR_ROWS, _PAIR_INDICATORS = 1_000, 1_500


def explained(bins: Array, target: Array) -> float:
    """The share of a yes-or-no target's variance that the bins remove, without chance's part."""
    events = target.sum()
    if min(events, len(target) - events) < _LEAST_EVENTS:
        return 0.0
    rate, n, hits = target.mean(), np.bincount(bins), np.bincount(bins[target], minlength=int(bins.max()) + 1)
    within = np.where(n > 1, hits * (n - hits) / (n - 1).clip(min=1), n * rate * (1 - rate))
    return float(1 - within.sum() / (len(target) * rate * (1 - rate)))


def decides(bins: Array, arm: Array) -> bool:
    """Whether the bins all but tell who was sent an offer."""
    return explained(bins, arm > 0) > SETTLED_EVERYWHERE


def outcomes(rows: Rows, engagement: bool) -> list[tuple[Array | slice, Array]]:
    """What happens after a send: the rows on which it can, and whether it did."""
    treated = rows.arm > 0
    after_offer = [rows.engaged, rows.engaged & rows.bought] if engagement else [rows.bought]
    return [(slice(None), rows.bought), *((treated, event[treated]) for event in after_offer)]


def settles(column: Column, bins: Array, rows: Rows, engagement: bool) -> bool:
    """Whether it fixes what happened: everywhere, or over some values that differ between the arms."""
    return any(
        explained(bins[among], event) > SETTLED_EVERYWHERE
        or differs_by_arm(_settling(column, bins[among], event)[bins], rows)
        for among, event in outcomes(rows, engagement)
    )


def _settling(column: Column, bins: Array, target: Array) -> Array:
    """Which bins fix the target. The tail of a smooth number does not count: it only predicts."""
    n = np.bincount(bins, minlength=column.size)
    hits = np.bincount(bins[target], minlength=column.size)
    rate, spread_out = target.mean(), n < 0.02 * len(bins)
    settled = np.zeros(column.size, bool)
    for seen, chance in ((hits, rate), (n - hits, 1 - rate)):
        seen, size = (np.where(spread_out, part[spread_out].sum(), part) for part in (seen, n))
        settled |= (size * chance >= _LEAST_EVENTS) & (seen <= _SETTLED_SOMEWHERE * size * chance)
    return settled


def rules_out_buying(column: Column, bins: Array, rows: Rows) -> bool:
    """Whether a third of the rows or more have values with which nobody buys, or everybody does."""
    return bool(_settling(column, bins, rows.bought)[bins].mean() > 1 / 3)


def differs_by_arm(flag: Array, rows: Rows) -> bool:
    """Whether the flag is more common in some arm, by over four standard errors."""
    if flag.all() or not flag.any():
        return False
    arms = range(int(rows.arm.max()) + 1)
    return any(
        abs(gap) > 4 * error for gap, error in (_gap(flag, rows, rows.arm == a, rows.arm != a) for a in arms)
    )


def _gap(value: Array, rows: Rows, first: Array, second: Array) -> tuple[float, float]:
    """The difference in a value's mean between two sets of rows, and its standard error if there is none."""
    one, other = rows.weight * first, rows.weight * second
    if min(np.count_nonzero(one), np.count_nonzero(other)) < _LEAST_EVENTS:
        return 0.0, np.inf
    contrast, centred = one / one.sum() - other / other.sum(), value - np.average(value, weights=one + other)
    spread = np.average(centred**2, weights=one + other)
    by_cluster = np.bincount(rows.cluster_number, contrast * centred)
    return float(contrast @ centred), float(
        np.sqrt(max(spread * (contrast @ contrast), by_cluster @ by_cluster))
    )


def changed_by_use(column: Column, bins: Array, rows: Rows, engagement: bool) -> bool:
    """Whether a column's gap between the arms goes with using the offer. Confounding shifts every row."""
    shares = np.bincount(bins, rows.weight, column.size) / rows.weight.sum()
    if column.edges is None:
        tables = [np.arange(column.size) == label for label in np.argsort(-shares)[:_LABELS] if shares[label]]
    else:
        tables = [shares.cumsum() - shares / 2]
    used = (rows.arm > 0) & rows.bought & (rows.engaged | (not engagement))
    for table in tables:
        centred = table - shares @ table
        value = (centred / np.sqrt(max(shares @ centred**2, 1e-12)))[bins]
        if _only_users_shift(value, rows, used) or (engagement and _only_users_match(value, rows, used)):
            return True
    return False


def _only_users_shift(value: Array, rows: Rows, used: Array) -> bool:
    """As with a count that includes this campaign.

    An effect on some people only could hide a confounder among the non-buyers, so the gap must also be
    larger than the offer's effect on buying could account for.
    """
    sent = rows.arm > 0
    gap, buying = _difference(value, rows, sent), _difference(rows.bought, rows, sent)
    if abs(gap) * (1 - np.average(rows.bought, weights=rows.weight * sent)) <= _MOST_SELECTION * abs(buying):
        return False
    among_buyers, buyers_error = _gap(value, rows, used, ~sent & rows.bought)
    if abs(among_buyers) < 4.5 * buyers_error:
        return False
    among_others, others_error = _gap(value, rows, sent & ~rows.bought, ~sent & ~rows.bought)
    others_match = abs(among_others) < min(3 * others_error + 0.1 * abs(gap), 0.15 * abs(among_buyers))
    return others_match and abs(gap) > 2.5 * _gap(value, rows, sent, ~sent)[1]


def _only_users_match(value: Array, rows: Rows, used: Array) -> bool:
    """As with a balance that the send credits and its use debits.

    A confounder that lowered engagement could look alike, but it would in those who did not buy too. So
    could an effect on some people only, if it is large enough beside the share who used the offer.
    """
    sent = rows.arm > 0
    if abs(_difference(value, rows, sent)) < _LARGE_GAP / 2:
        return False
    idle = sent & ~rows.bought
    among_others, others_error = _gap(value, rows, idle, ~sent & ~rows.bought)
    among_ignorers, _ = _gap(value, rows, sent & rows.bought & ~used, ~sent & rows.bought)
    among_users, users_error = _gap(value, rows, used, ~sent & rows.bought)
    by_engaging, _ = _gap(value, rows, idle & rows.engaged, idle & ~rows.engaged)
    size, using = abs(among_others), np.average(used, weights=rows.weight * sent)
    if _MOST_SELECTION * abs(_difference(rows.bought, rows, sent)) > 0.8 * size * using:
        return False
    shifted = (
        size > max(_LARGE_GAP, 6 * others_error, 6 * users_error) and among_ignorers / among_others > 0.6
    )
    return bool(
        shifted and abs(among_users) < min(0.2 * size, 3 * users_error) and abs(by_engaging) < 0.3 * size
    )


def _difference(value: Array, rows: Rows, sent: Array) -> float:
    return float(
        np.average(value, weights=rows.weight * sent) - np.average(value, weights=rows.weight * ~sent)
    )


def is_code(column: Column, bins: Array, rows: Rows) -> bool:
    """Whether the share sent jumps from each value of a number to the next, as no curve could follow."""
    if column.edges is None or column.size < _LEAST_CODES or decides(bins, rows.arm):
        return False
    first = rows.one_a_cluster
    bins, weight, sent = bins[first], rows.weight[first], rows.arm[first] > 0
    people, squares, sends = (
        np.bincount(bins, part, column.size)[1:] for part in (weight, weight**2, weight * sent)
    )
    filled = people**2 >= 5 * squares.clip(min=1e-300)
    if filled.sum() < _LEAST_CODES:
        return False
    share, overall = sends[filled] / people[filled], np.average(sent, weights=weight)
    variance = max(overall * (1 - overall), 1e-9) * squares[filled] / people[filled] ** 2
    jumps = np.diff(share, 2) ** 2 / (variance[2:] + 4 * variance[1:-1] + variance[:-2])
    # Each is about chi-squared, and is capped so that a real step counts for little.
    return bool((jumps.clip(max=9).mean() - 1) * np.sqrt(len(jumps) / 4) > 4.5)


def coarse(column: Column, bins: Array, groups: int) -> Array:
    """The bins merged into a few groups: even quantiles of a number, or the commonest labels."""
    if column.size <= groups:
        return bins
    shares = np.bincount(bins, minlength=column.size) / len(bins)
    if column.edges is None:
        return np.argsort(np.argsort(-shares, kind="stable")).clip(max=groups - 1).astype(np.uint8)[bins]
    group = 1 + ((shares.cumsum() - shares / 2 - shares[0]) / max(1 - shares[0], 1e-9) * (groups - 1))
    return np.r_[MISSING, group[1:].clip(1, groups - 1)].astype(np.uint8)[bins]


def settling_pairs(
    columns: Sequence[tuple[Column, Array]], among: Array | slice, event: Array
) -> Iterator[tuple[int, int]]:
    """The places of any two columns that settle an event together: by their values, or by which is larger."""
    half = min(_PAIR_ROWS // 2, int(event.sum()), int((~event).sum()))
    if half < 4 * _LEAST_EVENTS or len(columns) < 2:
        return
    some = np.r_[np.flatnonzero(event)[:half], np.flatnonzero(~event)[:half]]
    groups = int(np.clip(_PAIR_INDICATORS // len(columns), 4, 12))
    codes = np.array([coarse(column, bins[among][some], groups) for column, bins in columns])
    indicators = (codes[:, None, :] == np.arange(groups)[:, None]).reshape(-1, len(some)).astype(np.float32)
    with_event, without = (part @ part.T for part in np.split(indicators, 2, axis=1))
    # A pair that settles the event has next to no combination of values that occurs both with and without it.
    mixed = np.minimum(with_event, without).reshape(len(columns), groups, -1, groups).sum(axis=(1, 3))
    for i, j in np.argwhere(np.triu(mixed < 0.02 * half, 1)):
        first, second = (coarse(columns[k][0], columns[k][1][among], groups).astype(int) for k in (i, j))
        if explained(first * groups + second, event) > SETTLED_EVERYWHERE:
            yield int(i), int(j)


def settling_differences(numbers: Array, event: Array) -> Iterator[tuple[int, int]]:
    """The same for raw numbers, shaped (columns, rows), such as a balance before and after."""
    if min(event.sum(), (~event).sum()) < 4 * _LEAST_EVENTS:
        return
    with_event, without = numbers[:, event][:, :40], numbers[:, ~event][:, :40]
    above = [(part[:, None] > part[None]).mean(axis=2) for part in (with_event, without)]
    suspects = abs(above[0] - above[1]) > 0.8
    for i, j in combinations(np.flatnonzero(suspects.any(axis=0) | suspects.any(axis=1)), 2):
        order = (numbers[i] > numbers[j]) + 2 * (numbers[i] < numbers[j])
        if (suspects[i, j] or suspects[j, i]) and explained(order, event) > SETTLED_EVERYWHERE:
            yield int(i), int(j)
