"""Checks on columns that the model does not learn from: amounts of money, and those that no role names."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice
from statistics import NormalDist

import numpy as np
import polars as pl

from truelift.arrays import Array
from truelift.campaigns.observing import raw_hash
from truelift.checks import leaks, validity
from truelift.economics import Incentive
from truelift.encoding.assignment import decides
from truelift.encoding.encoded import EncodedLog
from truelift.encoding.features import MISSING, Column
from truelift.encoding.rows import Rows
from truelift.feedback import InputError, quoted

_FALSE_ALARM = 0.002  # Over all the tests on a log.
_GROUPS, _PARTNERS = 8, 20
_LEAST_CORRELATION = 0.02  # A learned propensity errs a little, which a large log would show.


def check_amounts(log: EncodedLog, incentive: Incentive) -> None:
    """Refuse a margin or a cost that records what happened, or that is a share and not money."""
    rows, flags = log.rows, incentive.columns
    columns, outcomes = log.binned(list(flags)), leaks.outcomes(rows, bool(log.layout.roles.engagement))
    if rows.revenue is not None:
        largest = {column.name: column.span[1] for column, _ in columns if column.span}
        incentive.refuse_fractions(float(rows.revenue[rows.bought].mean()), largest)
    for column, bins in columns:
        if decides(bins, rows.arm) or _tells_the_offer(bins, rows):
            follows = "who was sent the offer"
        elif leaks.settles(column, bins, rows, outcomes) or _zero_unless_bought(column, bins, rows):
            follows = "who bought or engaged"
        else:
            continue
        raise InputError(
            f"Column {column.name!r} follows {follows}, so it records what happened. {flags[column.name]} "
            "must say what the amount would be on any row, sent or not, bought or not. Give one number "
            "(with several offers, one for each), and "
            f"{validity.leave_out(log.campaign.roles, [column.name])}."
        )


def _tells_the_offer(bins: Array, rows: Rows) -> bool:
    sent = rows.arm > 0
    return any(decides(bins[sent], rows.arm[sent] == arm) for arm in range(2, rows.arm.max() + 1))


def _zero_unless_bought(column: Column, bins: Array, rows: Rows) -> bool:
    return column.span is not None and column.span[0] == 0 and leaks.rules_out_buying(column, bins, rows)


def check_spare(log: EncodedLog, propensity: Callable[[], Array], *, learned: bool) -> None:
    """Refuse a column that the model does without, if it predicts the arm beyond the propensity.

    It is then a confounder or a leak. Only where it plainly records the send or the purchase can the
    data say which.
    """
    roles, rows, suspects = log.campaign.roles, log.rows, []
    for column, bins in log.binned(log.spare):
        if leaks.settles(column, bins, rows, leaks.outcomes(rows, bool(roles.engagement))):
            validity.refuse_weights(roles, [(column, bins)], rows)
            if leaks.rules_out_buying(column, bins, rows) or _idle_unless_sent(bins, rows):
                continue
        deciding = decides(bins, rows.arm)
        if deciding:
            validity.refuse_groups([(column, bins)], rows)
        blank_in_control = (bins[rows.arm == 0] == MISSING).all()
        records_the_send = deciding and (roles.propensity is not None or blank_in_control)
        if np.ptp(bins) and not records_the_send:
            suspects.append((column, bins))
    if not suspects:
        return
    chances = propensity()
    names = sorted(c.name for c, bins in suspects if _predicts(log, c, bins, chances, len(suspects), learned))
    if names:
        adjusted = ",".join([*roles.adjust_for, *names])
        raise InputError(
            f"{quoted(names, 30)} predicts who was sent the offer, and the model does not use it. If it was "
            f"known before the send, it may have set the buying too: give --adjust-for {adjusted!r}. "
            f"If it was recorded after the send, {validity.leave_out(roles, names)}."
        )


def _idle_unless_sent(bins: Array, rows: Rows) -> bool:
    """Whether every control has one value, as with opening a message."""
    return not np.ptp(bins[rows.arm == 0])


def _predicts(
    log: EncodedLog, column: Column, bins: Array, chances: Array, columns: int, learned: bool
) -> bool:
    """Score tests of the arms' residuals against the column: alone, and then within the features."""
    rows, arms = log.rows, range(1 if chances.shape[1] == 2 else 0, chances.shape[1])
    if _clumps(log.frame[column.name], rows, (rows.arm > 0) - 1 + chances[:, 0], learned):
        return True
    group = leaks.coarse(column, bins, _GROUPS)
    alone = [group == value for value in np.unique(group)]
    if column.edges is not None:
        alone.append(bins.astype(float))
    for count, contrasts in ((len(alone), iter(alone)), (3 * _PARTNERS, _within_features(log, column, bins))):
        critical = -NormalDist().inv_cdf(_FALSE_ALARM / (4 * count * len(arms) * columns))
        for contrast in contrasts:
            centred = rows.weight * (contrast - np.average(contrast, weights=rows.weight))
            for arm in arms:
                scores = np.bincount(rows.cluster_number, centred * ((rows.arm == arm) - chances[:, arm]))
                if_random = centred**2 @ (chances[:, arm] * (1 - chances[:, arm]))
                # One row's part is added, since a small group's scores are far from normal.
                variance = max(scores @ scores, if_random) + 4 * (centred**2).max()
                least = max(critical, learned * _LEAST_CORRELATION * np.sqrt(len(scores)))
                if scores.sum() ** 2 > least**2 * variance:
                    return True
    return False


def _clumps(values: pl.Series, rows: Rows, residual: Array, learned: bool) -> bool:
    """Whether rows that share one of many values, such as a branch, tend to be in the same arm."""
    first = rows.one_a_cluster
    group = np.unique(raw_hash(values)[first], return_inverse=True)[1]
    residual = (rows.weight * residual)[first]
    if np.count_nonzero(np.bincount(group) > 1) <= _GROUPS:
        return False
    sums, squares, fourths = (np.bincount(group, residual**power) for power in (1, 2, 4))
    products, variance = (sums**2 - squares).sum(), 2 * (squares**2 - fourths).sum()
    if_all_alike = ((np.bincount(group) - 1) * squares).sum()
    return bool(products > max(6 * np.sqrt(variance), learned * _LEAST_CORRELATION / 4 * if_all_alike))


def _within_features(log: EncodedLog, column: Column, bins: Array) -> Iterator[Array]:
    """The column's upper half times parts of each feature, as when each wave favoured another channel."""
    upper = bins == np.bincount(bins).argmax() if column.edges is None else leaks.coarse(column, bins, 3) == 2
    for feature, values in islice(validity.binned(log.layout, log.rows), _PARTNERS):
        group = leaks.coarse(feature, values, 3)
        for part in (group == value for value in np.unique(group)[1:]):
            yield (upper - upper.mean()) * (part - part.mean())
