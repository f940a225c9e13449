"""The labels of campaigns that follow one another: dates, numbers, or text such as `week 9`."""

from __future__ import annotations

import polars as pl

from truelift.feedback import InputError, counted
from truelift.spelling import dates, values
from truelift.spelling.values import Reading

_NUMBERS = 3  # In one label, as in 2026-Q1-3.


def labels(column: pl.Series, reading: Reading) -> pl.Series:
    """Each row's period. Times on one day are one period, which is named by its date."""
    words = None if column.dtype.is_temporal() else values.by_distinct(column, values.present)
    if blank := (column if words is None else words).null_count():
        raise InputError(f"Column {column.name!r} is blank on {counted(blank)}. Give each row its --period.")
    if words is not None and not dates.looks_like_dates(words.head(100)).all():
        return values.labels(column)
    own_zone = column.dtype.is_temporal()
    return (column if own_zone else dates.moments(column, reading)).dt.date().cast(pl.String)


def order(names: pl.Series) -> pl.Series:
    """A number that rises with those in each label, any year first. So `week 9` is before `week 10`."""

    def numbered(distinct: pl.Series) -> pl.Series:
        found = []
        for digits in distinct.str.extract_all(r"[0-9]+").to_list():
            ordered = sorted(digits, key=lambda part: not (len(part) == 4 and part[:2] in ("19", "20")))[
                :_NUMBERS
            ]
            found.append(sum(float(part) / 1e4**place for place, part in enumerate(ordered)))
        return pl.Series(found, dtype=pl.Float64)

    return values.by_distinct(names, numbered)


def check_ordered(names: pl.Series, column: str) -> None:
    """Refuse labels whose order cannot be told: they differ in more than numbers, or may lack a year."""
    patterns = names.str.replace_all(r"[0-9]+", "0").str.replace_all(r"[\W_]", "")
    has_year = names.str.contains(r"(^|\D)(19|20)\d\d(\D|$)").all()
    several = (names.str.count_matches("[0-9]+") > 1).any() and len(order(names).floor().unique()) > 1
    unclear = patterns.n_unique() > 1 or names.str.starts_with("-").any() or (several and not has_year)
    if len(names) > 1 and (unclear or _wraps(order(names).unique().sort())):
        first, other = names[0], names.filter(patterns != patterns[0]).append(names.tail(1))[0]
        raise InputError(
            f"Column {column!r} has periods such as {first!r} and {other!r}, whose order is unclear. Give "
            "each campaign's date as --period, or a number that starts with the whole year, such as "
            f"2026-W03. If they have no order, use --adjust-for {column!r}."
        )


def _wraps(numbers: pl.Series) -> bool:
    """Whether they look like weeks or months on both sides of a new year, as 51, 52, 1 and 2 do."""
    widest = numbers.diff().to_numpy()[1:].max(initial=0)
    return any(
        numbers[-1] <= cycle + 1 and widest > 2 * max(cycle - numbers[-1] + numbers[0], 1)
        for cycle in (12, 52)
    )
