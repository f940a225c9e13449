"""Checks before fitting: columns that give the answer away, and arms that cannot be compared."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from truelift.cells import Array
from truelift.data.features import Column
from truelift.data.rows import Layout, Rows
from truelift.data.sheets import name_key
from truelift.feedback import InputError, counted, notice, quoted

_LEAST_EVENTS = 15  # Fewer can line up with a column by chance.
_SETTLED_EVERYWHERE = 0.95  # The share of the uncertainty that a column removes.
_SETTLED_SOMEWHERE = 0.01  # Events over those expected, among some of a column's values.
_FEW_BUYERS = 30


def check(layout: Layout, rows: Rows) -> None:
    """Refuse features that were measured after treatment or that decide the arm."""
    named = {name_key(name) for name in layout.roles.named_features}
    treated = rows.arm > 0
    leaks, deciders = [], []
    for column, bins in _binned(layout, rows):
        targets = [(bins, rows.bought)]
        if layout.roles.engagement:
            targets.append((bins[treated], rows.engaged[treated]))
        if explained(bins, treated) > _SETTLED_EVERYWHERE:
            deciders.append(column.name)
        elif name_key(column.name) not in named and any(
            explained(own, target) > _SETTLED_EVERYWHERE
            or _differs(_settling(column, own, target)[bins], rows.arm)
            for own, target in targets
        ):
            leaks.append(column.name)
    reasons = []
    if deciders:
        reasons.append(
            f"The arms do not overlap: {quoted(sorted(deciders), 30)} all but decides who was sent "
            "the offer. If that is how the offer was assigned, nobody is left to compare with, and "
            "the next campaign needs a random holdout."
        )
    if leaks:
        reasons.append(
            f"{quoted(sorted(leaks), 30)} all but settles who bought or engaged, and so looks "
            "measured after treatment. If it is the order's value, give it as --revenue. If it was known "
            "beforehand, name it in --features."
        )
    if reasons:
        ignored = ",".join([*layout.roles.ignore, *sorted(deciders + leaks)])
        fix = "leave it out of --features" if layout.roles.features else f"use --ignore {ignored!r}"
        raise InputError(f"{' '.join(reasons)} If it was recorded after the send, {fix}.")
    _check_size(layout, rows)


def _binned(layout: Layout, rows: Rows) -> Iterator[tuple[Column, Array]]:
    return zip(layout.encoder.binned, np.ascontiguousarray(rows.x.bins.T), strict=True)


def explained(bins: Array, target: Array) -> float:
    """The share of a yes-or-no target's variance that the bins remove, without chance's part."""
    events, rate = target.sum(), target.mean()
    if min(events, len(target) - events) < _LEAST_EVENTS:
        return 0.0
    n, hits = np.bincount(bins), np.bincount(bins[target], minlength=int(bins.max()) + 1)
    within = np.where(n > 1, hits * (n - hits) / (n - 1).clip(min=1), n * rate * (1 - rate))
    return float(1 - within.sum() / (len(target) * rate * (1 - rate)))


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


def _differs(flag: Array, arm: Array) -> bool:
    """Whether the flag is more common in some arm, by over four standard errors."""
    share, n = flag.mean(), np.bincount(arm)
    if share in (0, 1):
        return False
    variance = n * share * (1 - share) * (1 - n / len(arm))
    return bool(((np.bincount(arm, flag) - n * share) ** 2 > 16 * variance).any())


def _check_size(layout: Layout, rows: Rows) -> None:
    labels = [layout.arms.control, *layout.arms.offers]
    for arm, label in enumerate(labels):
        folds = rows.fold[rows.arm == arm]
        if len(folds) < 10 or folds.min() == folds.max():
            raise InputError(
                f"Arm {label!r} has {counted(len(folds))}, too few to learn from and to hold out. "
                "Each arm needs at least 10, from several people. Correct the label if it is a "
                "typing error, or choose the other arms with --offer."
            )
    if (buyers := int(np.bincount(rows.arm, rows.bought).min())) < _FEW_BUYERS:
        notice(
            f"The log is too small to target with: one arm has only {counted(buyers, 'buyer')}, "
            "so the intervals are wide. `truelift power` says how large a test must be."
        )


def check_given_propensity(layout: Layout, rows: Rows) -> None:
    """Refuse a stated propensity that the log contradicts, overall or along any feature."""
    if layout.roles.id or layout.roles.user:  # A person's rows may have been assigned together.
        rows = rows[np.unique(rows.cluster, return_index=True)[1]]
    given = np.asarray(rows.propensity)
    surplus = rows.weight[:, None] * ((rows.arm[:, None] == np.arange(given.shape[1])) - given)
    noise = np.maximum(surplus**2, rows.weight[:, None] * given * (1 - given))
    groups = [("", np.zeros(len(rows), np.uint8))]
    groups += [(f" along {c.name!r}", bins // (c.size // 8 + 1)) for c, bins in _binned(layout, rows)]
    for where, group in groups:
        for arm in range(1, given.shape[1]):
            gap, variance = (np.bincount(group, part[:, arm]) for part in (surplus, noise))
            expected = np.bincount(group, rows.weight * np.minimum(given, 1 - given)[:, arm])
            if ((gap**2 > (25 if where else 16) * variance) & (abs(gap) > 0.02 * expected)).any():
                raise InputError(
                    f"--propensity does not match who was sent {layout.arms.offers[arm - 1]!r}{where}: "
                    f"overall it says {np.average(given[:, arm], weights=rows.weight):.1%}, and the "
                    f"log has {np.average(rows.arm == arm, weights=rows.weight):.1%}. Correct it, or "
                    "give --propensity learn."
                )


def likeliest_deciders(layout: Layout, rows: Rows, flag: Array) -> list[str]:
    """The features that best explain a flag, for a message."""
    shares = {
        column.name: explained(bins // (1 + 15 * (column.size > 64 and column.kind != "label")), flag)
        for column, bins in _binned(layout, rows)
    }
    best = max(shares.values(), default=0)
    names = [name for name in sorted(shares, key=lambda n: -shares[n]) if shares[name] > best / 3]
    return names[:5] if best > 0.001 else layout.encoder.names
