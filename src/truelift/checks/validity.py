"""Checks on a log: columns that give the answer away, and arms that cannot be compared."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from truelift.arrays import Array
from truelift.campaigns import units
from truelift.campaigns.observing import AMOUNT, BOUGHT, PERIOD_LABEL, REVENUE
from truelift.campaigns.roles import Roles, words
from truelift.checks import leaks
from truelift.display import percent
from truelift.encoding.assignment import SETTLED_EVERYWHERE, decides, explained
from truelift.encoding.encoded import EncodedLog
from truelift.encoding.features import Binned, Column
from truelift.encoding.layout import Layout
from truelift.encoding.rows import PERSON, Rows, content_hash, has_repeats
from truelift.encoding.survey import Survey
from truelift.feedback import InputError, counted, notice, quoted
from truelift.hashing import mix
from truelift.tables.shards import unpack
from truelift.tables.sheets import name_key

_FEW_BUYERS, _DIFFERENCE_ROWS, _AMOUNT_ROWS = 30, 1_000, 20_000
_LEAST_ROWS, _LEAST_CLUSTERS, _LEAST_REPEATS = 10, 4, 15
_DECIDING = "The arms do not overlap: {} all but decides who was sent the offer."
_NO_HOLDOUT = (
    " If that is how the offer was assigned, nobody is left to compare with, and the next campaign needs a "
    "random holdout."
)
_CREDIT = re.compile(r"balance|wallet|credit(?! (score|limit|card|rating))|points|cash ?back|voucher|coupon")
_WEIGHT = re.compile(r"\b(weights?|wt|wgt|w|ipw|multiplier)\b")


def check_features(log: EncodedLog, survey: Survey | None = None) -> None:
    """Refuse features that were measured after treatment or that decide the arm."""
    roles, rows = log.layout.roles, log.adjusted_rows
    declared = {name_key(name) for name in (*roles.named_features, *roles.adjust_for, PERIOD_LABEL)}
    columns, engagement = list(binned(log.adjusted_layout, rows)), bool(roles.engagement)
    outcomes, first = leaks.outcomes(rows, engagement), rows.one_a_cluster if roles.cluster else slice(None)
    deciders = [(column, bins) for column, bins in columns if decides(bins[first], rows.arm[first])]
    suspects = [
        (column, bins)
        for column, bins in columns
        if name_key(column.name) not in declared and not any(column is other for other, _ in deciders)
    ]
    later = [(column, bins) for column, bins in suspects if leaks.settles(column, bins, rows, outcomes)]
    refuse_weights(roles, [*later, *deciders], rows)
    refuse_groups(deciders, rows)
    reasons = [_DECIDING.format(_names(deciders)) + _NO_HOLDOUT] if deciders else []
    if later:
        reasons.append(
            f"{_names(later)} all but settles who bought or engaged, and so looks measured after "
            "treatment. If it is the order's value, give it as --revenue. If it was known beforehand, "
            "name it in --features."
        )
    elif later := _changed_by_use(log, suspects, engagement):
        reasons.append(
            f"{_names(later)} differs between the arms according to who used the offer, like a count or a "
            "balance that includes this campaign, and so looks measured after treatment. Give its value "
            "from before the send. If that is what it is, name it in --features."
        )
    elif later := list(_holding_the_amount(log, suspects, survey)):
        reasons.append(
            f"{_names(later)} is never less than some multiple of what the row bought, like a total that "
            "includes this campaign, and so looks measured after treatment. Give its value from before the "
            "send. If that is what it is, name it in --features."
        )
    elif later := [
        pair for pair in suspects if _CREDIT.search(words(pair[0].name)) and leaks.higher_if_sent(*pair, rows)
    ]:
        reasons.append(
            f"{_names(later)} is higher for those who were sent the offer, and by its name the offer may "
            "have been credited to it. If it was known before the send, name it in --features."
        )
    by_values = (leaks.settling_pairs(columns, outcome) for outcome in outcomes[:2])
    pairs = chain(*by_values, _settling_differences(log, columns, survey))
    unasked = (pair for pair in pairs if any(name_key(column.name) not in declared for column, _ in pair))
    if not reasons and (later := next(unasked, [])):
        reasons.append(
            f"{_names(later)} together all but settle who bought or engaged, so one or both look "
            "measured after treatment. If both were known beforehand, name them in --features."
        )
    if reasons:
        fix = leave_out(roles, [column.name for column, _ in (*deciders, *later)])
        raise InputError(f"{' '.join(reasons)} If it was recorded after the send, {fix}.")


def _changed_by_use(log: EncodedLog, suspects: list[Binned], engagement: bool) -> list[Binned]:
    """Targeting by uplift, pooled over periods, can look like that. So it must show in the earlier periods
    too.

    Where each row's chance is stated, the check of that finds any column which the send has moved.
    """
    rows = log.adjusted_rows
    if log.campaign.roles.propensity_columns:
        return []
    found = leaks.changed_by_use(suspects, rows, engagement)
    if not found or len(log.periods) == 1:
        return found
    early = log.periods.of_rows(rows) <= (len(log.periods) - 1) // 3
    names = [
        column.name
        for column, _ in leaks.changed_by_use(
            [(c, bins[early]) for c, bins in found], rows[early], engagement
        )
    ]
    return [pair for pair in found if pair[0].name in names]


def leave_out(roles: Roles, names: Sequence[str]) -> str:
    """Advice that keeps what the user has already left out."""
    if any(name in roles.adjust_for for name in names):
        return "leave it out of --adjust-for and give it to --ignore"
    ignored = ",".join([*roles.ignore, *sorted(names)])
    return "leave it out of --features" if roles.features is not None else f"use --ignore {ignored!r}"


def _names(columns: Sequence[Binned]) -> str:
    return quoted(sorted(column.name for column, _ in columns), 30)


def refuse_groups(deciders: Sequence[Binned], rows: Rows) -> None:
    """Refuse an id or a randomised group among columns that decide the arm, with the role to give it."""
    for column, bins in sorted(deciders, key=lambda pair: not units.names_a_unit(pair[0].name)):
        reason = _DECIDING.format(repr(column.name))
        if units.names_a_person(column.name) and column.size > 100:
            raise InputError(f"{reason} If it names the person, give it as --id {column.name!r}.")
        if _looks_randomised_whole(column, bins, rows):
            raise InputError(
                f"{reason} If whole groups were put in an arm at random, as with stores, give "
                f"--cluster {column.name!r}. If they were picked, nobody is left to compare with."
            )


def _looks_randomised_whole(column: Column, bins: Array, rows: Rows) -> bool:
    """Whether its values fall into the arms in no order. A threshold on a number does not."""
    groups = units.Groups.of(bins, rows.arm)
    switches = int(np.count_nonzero(np.diff(groups.counts.argmax(axis=1))))
    return groups.assigned_whole and (column.edges is None or switches > 2 or units.names_a_unit(column.name))


def refuse_weights(roles: Roles, columns: Sequence[Binned], rows: Rows) -> None:
    """Refuse a sampling weight among columns that follow the outcome. Leaving it out would inflate profit."""
    for column, bins in columns if not roles.weight else ():
        if column.kind != "number" or not column.span or column.span[0] <= 0 or not bins.all():
            continue
        by_outcome = explained(bins, rows.bought) > SETTLED_EVERYWHERE
        if _WEIGHT.search(words(column.name)) or (by_outcome and column.size < 10):
            raise InputError(
                f"{column.name!r} follows {'the outcome' if by_outcome else 'the arm'}, and looks like a "
                "sampling weight. If it says how many people each row stands for, give "
                f"--weight {column.name!r}; if it is the share of such rows that was kept, give one over "
                "it. If the log was not sampled, it was recorded after the send and is no feature."
            )


def _settling_differences(
    log: EncodedLog, columns: list[Binned], survey: Survey | None
) -> Iterator[list[Binned]]:
    """Two numbers whose order settles the outcome. Bins blur that, so it takes the raw values."""
    features = log.layout.encoder
    numeric = [pair for pair in columns if pair[0].edges is not None and pair[0].name in features.names]
    if survey and len(numeric) > 1:
        frame = survey.frame.group_by(BOUGHT).head(_DIFFERENCE_ROWS)
        parsed = replace(features, columns=[column for column, _ in numeric]).parse(frame, log.reading)
        numbers = np.array([values.to_numpy() for _, values in parsed])
        pairs = leaks.settling_differences(numbers, frame[BOUGHT].to_numpy() == 1)
        yield from ([numeric[i], numeric[j]] for i, j in pairs)


def _holding_the_amount(log: EncodedLog, columns: list[Binned], survey: Survey | None) -> Iterator[Binned]:
    """By their raw values, and the revenue's or a numeric outcome's."""
    if survey:
        frame = survey.frame.group_by(BOUGHT).head(_AMOUNT_ROWS)
        amounts = [
            abs(unpack(frame, name)) * unpack(frame, BOUGHT)
            for name in (AMOUNT, REVENUE)
            if name in frame.columns
        ]
        for column, bins in columns if amounts else ():
            if column.kind == "number":
                numbers = column.parse(frame[column.name], log.reading).to_numpy()
                if any(leaks.includes_amount(numbers, amount) for amount in amounts):
                    yield column, bins


def binned(layout: Layout, rows: Rows) -> Iterator[Binned]:
    return zip(layout.encoder.binned, rows.x.bins.T, strict=True)


def check_repeats(log: EncodedLog) -> None:
    """Refuse a log in which what a person did decides how many rows they have, as after a join to orders."""
    rows, roles = log.rows, log.layout.roles
    send = mix(content_hash(rows.x), unpack(log.frame, PERSON))
    if not has_repeats(send):
        return
    _, first, copies = np.unique(send, return_index=True, return_counts=True)
    is_first, is_repeated = np.zeros((2, len(rows)), bool)
    is_first[first], is_repeated[first] = True, copies > 1
    for among, happened in leaks.outcomes(rows, bool(roles.engagement)):
        once = is_first[among]
        repeated, acted = is_repeated[among][once], happened[once]
        if (repeated & acted).sum() < _LEAST_REPEATS or acted.all():
            continue
        rate, usual = repeated[acted].mean(), repeated[~acted].mean()
        error = np.sqrt(repeated.var() * (1 / acted.sum() + 1 / (~acted).sum()))
        more_often = rate > 1.25 * usual and rate - usual > 5 * error
        if more_often and units.Groups.of(send[among], happened.astype(int)).all_alike:
            raise InputError(
                f"Rows repeat for {percent(rate)} of those who bought or engaged, and for {percent(usual)} "
                "of the rest, as after a join to orders or redemptions. That counts them several times. "
                "Keep one row for each send, with any revenue added up."
            )


def check_size(log: EncodedLog) -> None:
    """Refuse arms too small to learn from and to hold out."""
    rows, roles = log.rows, log.layout.roles
    for arm, label in enumerate([log.layout.arms.control, *log.layout.arms.offers]):
        members = rows.arm == arm
        folds = rows.fold[members & (rows.weight > 0)]
        if roles.cluster and (clusters := len(np.unique(rows.cluster[members]))) < _LEAST_CLUSTERS:
            raise InputError(
                f"Arm {label!r} has {counted(clusters, 'value')} of {roles.cluster!r}. Each arm needs at "
                f"least {_LEAST_CLUSTERS}, to tell the offer's effect from the differences between them."
            )
        if len(folds) < _LEAST_ROWS or folds.min() == folds.max():
            raise InputError(
                f"Arm {label!r} has {counted(len(folds))}, too few to learn from and to hold out. "
                f"Each arm needs at least {_LEAST_ROWS}, from several people. Correct the label if it is a "
                "typing error, or choose the other arms with --offer."
            )
    if (buyers := int(np.bincount(rows.arm, rows.bought).min())) < _FEW_BUYERS:
        notice(
            f"The log is too small to target with: one arm has only {counted(buyers, 'buyer')}, "
            "so the intervals are wide. `truelift power` says how large a test must be."
        )


def check_ages(log: EncodedLog) -> None:
    """Refuse a later log whose ages are counted from a day that its dates have passed."""
    for column, bins in binned(log.layout, log.rows):
        youngest = np.asarray(column.shares)[1]
        if column.kind == "age" and (bins == 1).mean() > 3 * youngest + 0.1:
            raise InputError(
                f"Many dates in {column.name!r} are later than any that the model learned, counting from "
                f"{log.layout.encoder.as_of}. Give this log's own date or column as --as-of."
            )


def check_revenue(log: EncodedLog) -> None:
    """Refuse orders that are worth less than nothing."""
    rows = log.rows
    if rows.revenue is not None and rows.weight @ rows.revenue < 0:
        raise InputError(
            f"Column {log.campaign.roles.revenue!r} is negative on the whole. If it shows sales as debits, "
            "change its sign. If it shows refunds or costs, it is not --revenue."
        )


def check_given_propensity(layout: Layout, rows: Rows) -> None:
    """Refuse a stated propensity that the log contradicts, overall or along any feature."""
    rows = rows[rows.one_a_cluster]
    given = np.asarray(rows.propensity)
    surplus = rows.weight[:, None] * ((rows.arm[:, None] == np.arange(given.shape[1])) - given)
    noise = np.maximum(surplus**2, rows.weight[:, None] ** 2 * given * (1 - given))
    groups = [("", np.zeros(len(rows), np.uint8))]
    groups += [(f" along {c.name!r}", bins // (c.size // 8 + 1)) for c, bins in binned(layout, rows)]
    for where, group in groups:
        for arm in range(1, given.shape[1]):
            gap, variance = (np.bincount(group, part[:, arm]) for part in (surplus, noise))
            expected = np.bincount(group, rows.weight * np.minimum(given, 1 - given)[:, arm])
            wrong = (gap**2 > (25 if where else 16) * variance) & (abs(gap) > 0.02 * expected)
            if wrong.any():
                weight = rows.weight * (group == np.argmax(abs(gap) * wrong))
                stated, seen = (np.average(part, weights=weight) for part in (given[:, arm], rows.arm == arm))
                raise InputError(
                    f"--propensity does not match who was sent {layout.arms.offers[arm - 1]!r}{where}: "
                    f"{'in one part ' if where else ''}it says {stated:.1%}, and the log has {seen:.1%}. "
                    "Correct it, or give --propensity learn."
                    + " But if it is right, that column was recorded after the send: use --ignore."
                    * bool(where)
                )


def likeliest_deciders(layout: Layout, rows: Rows, flag: Array) -> list[str]:
    """The features that best explain a flag, for a message."""
    shares = {
        column.name: explained(bins // 16 if column.size > 64 and column.kind != "label" else bins, flag)
        for column, bins in binned(layout, rows)
    }
    best = max(shares.values(), default=0)
    names = [name for name in sorted(shares, key=lambda n: -shares[n]) if shares[name] > best / 3]
    return names[:5] if best > 0.001 else layout.encoder.names
