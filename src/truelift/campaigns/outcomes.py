"""Whether an outcome is yes or no, a count or an amount. A stray code must not make it a number."""

from __future__ import annotations

import re

import polars as pl

from truelift.campaigns.roles import Roles, words
from truelift.feedback import InputError, counted, quoted
from truelift.spelling import values
from truelift.spelling.values import Reading

_MONEY = re.compile(
    r"revenue|\brev\b|spen[dt]|sales|amount|value|\b(gmv|ltv|clv|arpu|mrr|usd|eur|gbp|net|paid)\b|profit"
    r"|margin|earning|income|turnover|price|basket|fare|cost|balance|dollar"
)
_COUNT = re.compile(
    r"\b(n|num|number|count|cnt|qty|quantity)\b|(ride|trip|order|visit|session|unit|item|month|week|day|night"
    r"|purchase|booking|transaction|login|click|ticket)s\b"
)
_FEW_VALUES = 60  # Whole numbers with more are amounts, unless their name says otherwise.
_LEAST_ODD_ROWS, _LEAST_ODD_SHARE = 5, 0.01
_YES_OR_NO_FIX = "Name the label that means yes with --positive. Remove any row of totals."


def names_money(name: str) -> bool:
    return bool(_MONEY.search(words(name)) and not _COUNT.search(words(name)))


def read_outcome(column: pl.Series, reading: Reading, kind: str | None = None) -> pl.Series:
    """As numbers, in which yes is 1. With no `kind`, labels are refused as labels and text among numbers."""
    if kind == "binary" or not (kind or _holds_numbers(column)):
        return values.yes_or_no(column, _YES_OR_NO_FIX)
    return values.numbers(column, reading, "Correct those cells. Write 0 where there was nothing.")


def _holds_numbers(column: pl.Series) -> bool:
    """Whether any cell is a number other than 0 or 1."""
    if column.dtype == pl.Boolean:
        return False
    if column.dtype.is_numeric():
        return bool(((column != 0) & (column != 1)).any())
    cells = values.present(column.unique(maintain_order=True).head(1_000)).str.replace(r"[.,]0+$", "")
    return any(_holds_numbers(values.read_numbers(cells, mark)) for mark in ".,")


def tallied(outcome: pl.Series) -> pl.DataFrame:
    """The `rows` with each `value`, to three digits, and whether it was `whole`."""
    counts = outcome.drop_nulls().rename("value").value_counts(name="rows").cast({"value": pl.Float64})
    value = pl.col("value")
    rounded = counts.with_columns(value.round_sig_figs(3), whole=value % 1 == 0)
    return rounded.group_by("value", "whole").agg(pl.sum("rows").cast(pl.Int64))


def kind_of(tally: pl.DataFrame, roles: Roles) -> str:
    """`binary`, `count` or `amount`, from the `tallied` values."""
    value, name = pl.col("value"), roles.outcome
    odd = tally.filter(((value != 0) & (value != 1)) | ~pl.col("whole")).sort(
        "rows", "value", descending=True
    )
    if not (kind := roles.outcome_kind):
        if odd.is_empty():
            return "binary"
        _refuse_codes(tally, odd, name)
        countable = _COUNT.search(words(name)) or (len(tally) <= _FEW_VALUES and not names_money(name))
        kind = "count" if tally["whole"].all() and countable else "amount"
    largest = tally.group_by("value").agg(pl.sum("rows")).sort("value").tail(2)
    (below, top), repeats = largest["value"].extend_constant(0, 2 - len(largest)), largest["rows"][-1]
    if not roles.outcome_kind and top in (99, 999, 1e4, 1e5, 1e6) and top > 4 * below > 0 and repeats > 1:
        raise InputError(
            f"Column {name!r} is about {top:,.0f} on {counted(repeats)}, and otherwise at most {below:g}, so "
            "that may be a code for unknown. Correct those cells or, if they are real, give --outcome-kind "
            "amount."
        )
    negative = tally.filter(value < 0)
    lone_code = (
        not roles.outcome_kind and len(negative) == 1 and negative["value"][0] in (-1, -9, -99, -999, -1e4)
    )
    if len(negative) and (kind == "count" or lone_code):
        raise InputError(
            f"Column {name!r} is negative on {counted(int(negative['rows'].sum()))} ({_shown(negative)}), "
            "which a count cannot be, and which may be a code for unknown. Correct those cells or, if they "
            "are real, as with refunds, give --outcome-kind amount."
        )
    return kind


def _refuse_codes(tally: pl.DataFrame, odd: pl.DataFrame, name: str) -> None:
    """Such as 1 and 2 for no and yes, or 0 and 1 with a few 99s."""
    found, strays = set(tally["value"]), int(odd["rows"].sum())
    ones = int(tally.filter(value=1, whole=True)["rows"].sum())
    few_strays = ones > 0 and strays < max(_LEAST_ODD_ROWS, _LEAST_ODD_SHARE * ones) <= ones
    codes = len(odd) == 1 and ones > 0 and found != {0, 1, 2}
    if few_strays or codes or (len(found) <= 2 and 0 not in found and max(found) < 100):
        raise InputError(
            f"Column {name!r} should hold yes or no, but holds {_shown(odd)} on {counted(strays)}. "
            f"{_YES_OR_NO_FIX} If it really is a number, give --outcome-kind count or --outcome-kind amount."
        )


def _shown(tally: pl.DataFrame) -> str:
    return quoted((f"{value:.10g}" for value in tally["value"]), 3)
