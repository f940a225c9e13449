"""Signs that a column was measured after the send. Each takes bins."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from truelift.arrays import Array
from truelift.encoding.assignment import LEAST_EVENTS, SETTLED_EVERYWHERE, explained, tally
from truelift.encoding.features import MISSING, Binned, Column
from truelift.encoding.rows import Rows

_SETTLED_SOMEWHERE = 0.01  # Events over those expected, among some of a column's values.
_MOST_SELECTION = 1.5  # How far those whom an offer wins may be from the rest, in standard deviations.
_LARGE_GAP = 0.3  # Between the arms, in standard deviations.
_LABELS, _ON_THE_FLOOR = 8, 12
_PAIR_ROWS, _PAIR_INDICATORS = 1_000, 1_500


class Outcome(NamedTuple):
    """Something that follows a send: the rows `among` which it can, and for those whether it `happened`."""

    among: Array | slice
    happened: Array


def outcomes(rows: Rows, engagement: bool) -> list[Outcome]:
    treated = np.flatnonzero(rows.arm > 0)
    after_offer = [rows.engaged, rows.engaged & rows.bought] if engagement else [rows.bought]
    return [Outcome(slice(None), rows.bought), *(Outcome(treated, event[treated]) for event in after_offer)]


def settles(column: Column, bins: Array, rows: Rows, outcomes: list[Outcome]) -> bool:
    """Whether it fixes what happened: everywhere, or over some values that differ between the arms."""
    for among, happened in outcomes:
        if explained(some := bins[among], happened) > SETTLED_EVERYWHERE:
            return True
        if (settling := _settling(column, some, happened)).any() and _differs_by_arm(settling[bins], rows):
            return True
    return False


def _settling(column: Column, bins: Array, target: Array) -> Array:
    """Which bins fix the target. The tail of a smooth number does not count: it only predicts."""
    n, hits = tally(bins, target, column.size)
    rate, spread_out = hits.sum() / len(bins), n < 0.02 * len(bins)
    settled = np.zeros(column.size, bool)
    for seen, chance in ((hits, rate), (n - hits, 1 - rate)):
        seen, size = (np.where(spread_out, part[spread_out].sum(), part) for part in (seen, n))
        settled |= (size * chance >= LEAST_EVENTS) & (seen <= _SETTLED_SOMEWHERE * size * chance)
    return settled


def rules_out_buying(column: Column, bins: Array, rows: Rows) -> bool:
    """Whether a third of the rows or more have values with which nobody buys, or everybody does."""
    return bool(_settling(column, bins, rows.bought)[bins].mean() > 1 / 3)


def _differs_by_arm(flag: Array, rows: Rows) -> bool:
    """Whether the flag is more common in some arm, by over four standard errors."""
    if flag.all() or not flag.any():
        return False
    gaps = (_gap(flag, rows, rows.arm == arm, rows.arm != arm) for arm in range(rows.arm.max() + 1))
    return any(abs(gap) > 4 * error for gap, error in gaps)


def higher_if_sent(column: Column, bins: Array, rows: Rows) -> bool:
    """Whether a number is clearly higher among those sent an offer, even among those who did not buy."""
    if column.kind != "number":
        return False
    gap, error = _gap(bins.astype(float), rows, (rows.arm > 0) & ~rows.bought, (rows.arm == 0) & ~rows.bought)
    return gap > 5 * error


def _gap(value: Array, rows: Rows, first: Array, second: Array) -> tuple[float, float]:
    """The difference in a value's mean between two sets of rows, and its standard error if there is none."""
    one, other = rows.weight * first, rows.weight * second
    if min(np.count_nonzero(one), np.count_nonzero(other)) < LEAST_EVENTS:
        return 0.0, np.inf
    contrast, centred = one / one.sum() - other / other.sum(), value - np.average(value, weights=one + other)
    if_independent = np.average(centred**2, weights=one + other) * (contrast @ contrast)
    by_cluster = np.bincount(rows.cluster_number, contrast * centred)
    return float(contrast @ centred), float(np.sqrt(max(if_independent, by_cluster @ by_cluster)))


def changed_by_use(columns: Sequence[Binned], rows: Rows, engagement: bool) -> list[Binned]:
    """The columns whose gap between the arms goes with using the offer. Confounding shifts every row."""
    sent, changed = rows.arm > 0, []
    used = sent & rows.bought & (rows.engaged | (not engagement))
    in_sent, in_control = (weight / weight.sum() for weight in (rows.weight * sent, rows.weight * ~sent))
    contrast = in_sent - in_control
    # An effect on some people only could hide a confounder among the non-buyers, so a gap must be larger
    # than the offer's effect on buying could account for.
    selection = _MOST_SELECTION * abs(contrast @ rows.bought)
    not_buying, using = 1 - in_sent @ rows.bought, in_sent @ used
    for column, bins in columns:
        gap_by_bin = np.bincount(bins, contrast, column.size)
        for score in _standard_scores(
            column, np.bincount(bins, rows.weight, column.size) / rows.weight.sum()
        ):
            gap = abs(float(gap_by_bin @ score))
            if (gap * not_buying > selection and _only_users_shift(score[bins], rows, used, gap)) or (
                engagement
                and gap >= _LARGE_GAP / 2
                and _only_users_match(score[bins], rows, used, selection, using)
            ):
                changed.append((column, bins))
                break
    return changed


def _standard_scores(column: Column, shares: Array) -> Iterator[Array]:
    """A value for each bin, with mean 0 and variance 1: a number's rank, or each common label's indicator."""
    if column.edges is None:
        scores = [np.arange(column.size) == label for label in np.argsort(-shares)[:_LABELS] if shares[label]]
    else:
        scores = [shares.cumsum() - shares / 2]
    for centred in (score - shares @ score for score in scores):
        yield centred / np.sqrt(max(shares @ centred**2, 1e-12))


def _only_users_shift(value: Array, rows: Rows, used: Array, gap: float) -> bool:
    """As with a count that includes this campaign. `gap` is that between the arms."""
    sent = rows.arm > 0
    among_buyers, buyers_error = _gap(value, rows, used, ~sent & rows.bought)
    if abs(among_buyers) < 4.5 * buyers_error:
        return False
    among_others, others_error = _gap(value, rows, sent & ~rows.bought, ~sent & ~rows.bought)
    others_match = abs(among_others) < min(3 * others_error + 0.1 * gap, 0.15 * abs(among_buyers))
    return others_match and gap > 2.5 * _gap(value, rows, sent, ~sent)[1]


def _only_users_match(value: Array, rows: Rows, used: Array, selection: float, using: float) -> bool:
    """As with a balance that the send credits and its use debits.

    A confounder that lowered engagement could look alike, but it would in those who did not buy too. So
    could `selection`, if it is large enough beside the share `using` the offer.
    """
    sent = rows.arm > 0
    idle = sent & ~rows.bought
    among_others, others_error = _gap(value, rows, idle, ~sent & ~rows.bought)
    among_ignorers, _ = _gap(value, rows, sent & rows.bought & ~used, ~sent & rows.bought)
    among_users, users_error = _gap(value, rows, used, ~sent & rows.bought)
    by_engaging, _ = _gap(value, rows, idle & rows.engaged, idle & ~rows.engaged)
    size = abs(among_others)
    if selection > 0.8 * size * using or size <= max(_LARGE_GAP, 6 * others_error, 6 * users_error):
        return False
    users_match = abs(among_users) < min(0.2 * size, 3 * users_error)
    return users_match and among_ignorers / among_others > 0.6 and abs(by_engaging) < 0.3 * size


def coarse(column: Column, bins: Array, groups: int) -> Array:
    """The bins merged into a few groups: even quantiles of a number, or the commonest labels."""
    if column.size <= groups:
        return bins
    shares = np.bincount(bins, minlength=column.size) / len(bins)
    if column.edges is None:
        return np.argsort(np.argsort(-shares, kind="stable")).clip(max=groups - 1).astype(np.uint8)[bins]
    group = 1 + ((shares.cumsum() - shares / 2 - shares[0]) / max(1 - shares[0], 1e-9) * (groups - 1))
    return np.r_[MISSING, group[1:].clip(1, groups - 1)].astype(np.uint8)[bins]


def settling_pairs(columns: Sequence[Binned], outcome: Outcome) -> Iterator[list[Binned]]:
    """Any two columns whose values together settle what neither does alone."""
    among, event = outcome
    columns = [(column, bins) for column, bins in columns if explained(bins[among], event) < 0.8]
    half = min(_PAIR_ROWS // 2, int(event.sum()), int((~event).sum()))
    if half < 4 * LEAST_EVENTS or len(columns) < 2:
        return
    some = np.r_[np.flatnonzero(event)[:half], np.flatnonzero(~event)[:half]]
    groups = int(np.clip(_PAIR_INDICATORS // len(columns), 4, 12))
    places = some if isinstance(among, slice) else among[some]
    codes = np.array([coarse(column, bins[places], groups) for column, bins in columns])
    indicators = (codes[:, None, :] == np.arange(groups)[:, None]).reshape(-1, len(some)).astype(np.float32)
    with_event, without = (part @ part.T for part in np.split(indicators, 2, axis=1))
    # A pair that settles the event has next to no combination of values that occurs both with and without it.
    mixed = np.minimum(with_event, without).reshape(len(columns), groups, -1, groups).sum(axis=(1, 3))
    for i, j in np.argwhere(np.triu(mixed < 0.02 * half, 1)):
        first, second = (coarse(columns[k][0], columns[k][1][among], groups).astype(int) for k in (i, j))
        if explained(first * groups + second, event) > SETTLED_EVERYWHERE:
            yield [columns[i], columns[j]]


def settling_differences(numbers: Array, event: Array) -> Iterator[tuple[int, int]]:
    """The places of two raw numbers, shaped (columns, rows), whose order settles it, like two balances."""
    if min(event.sum(), (~event).sum()) < 4 * LEAST_EVENTS:
        return
    with_event, without = numbers[:, event][:, :40], numbers[:, ~event][:, :40]
    above = [(part[:, None] > part[None]).mean(axis=2) for part in (with_event, without)]
    suspects = abs(above[0] - above[1]) > 0.8
    for i, j in combinations(np.flatnonzero(suspects.any(axis=0) | suspects.any(axis=1)), 2):
        order = (numbers[i] > numbers[j]) + 2 * (numbers[i] < numbers[j])
        if (suspects[i, j] or suspects[j, i]) and explained(order, event) > SETTLED_EVERYWHERE:
            yield int(i), int(j)


def includes_amount(numbers: Array, amount: Array) -> bool:
    """Whether a raw column has the amount added in, as lifetime spend or points taken after the campaign do.

    It is then never under some multiple of the amount, and many rows come close to that floor. A column that
    only predicts the amount thins out instead, and is no higher for having bought.
    """
    known = np.isfinite(numbers)
    numbers, amount = numbers[known], amount[known]
    bought = amount > 0
    if bought.sum() < 10 * _ON_THE_FLOOR or numbers.min() < 0:
        return False
    # Whole numbers may have been rounded down from the amount.
    padded = numbers + (not (numbers % 1).any() and bool((amount % 1).any() or amount.max() > numbers.max()))
    ratios = np.sort(padded[bought] / amount[bought])
    floor = ratios[0]
    under_by_chance = np.sort(padded).searchsorted(0.999 * floor * amount[bought]).sum() / len(numbers)
    if not floor or ratios[_ON_THE_FLOOR] > 1.15 * floor or under_by_chance < 2 * LEAST_EVENTS:
        return False
    if (~bought).sum() < 10 * _ON_THE_FLOOR:
        return bool(0.999 < floor < 1.03 and np.median(ratios) > 1.2)
    return bool(numbers[bought].mean() - numbers[~bought].mean() > 0.7 * floor * amount[bought].mean())
