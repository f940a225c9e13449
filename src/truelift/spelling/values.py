"""Means as people type them, turned into numbers, yes or no, labels and ids."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NoReturn

import polars as pl

from truelift.feedback import InputError, counted, quoted

YES = ("1", "true", "t", "yes", "y", "ja", "oui", "si", "sí", "wahr", "vrai", "verdadero")
NO = ("0", "false", "f", "no", "n", "nein", "non", "falsch", "faux", "falso")
TRUTH = dict.fromkeys(YES, 1.0) | dict.fromkeys(NO, 0.0)
# The first group is missing anywhere. The second may be a label, such as the country NA.
BLANK = ("", "null", "(null)", "n/a", "#n/a", "nan", "<na>", "\\n", "(blank)")
MISSING = (
    *BLANK,
    "na",
    "n.a.",
    "none",
    "nil",
    "nat",
    "missing",
    "unknown",
    "-",
    "--",
    "?",
    ".",
    "\u2013",
    "\u2014",
    "#value!",
    "#div/0!",
    "#ref!",
    "#num!",
    "inf",
    "-inf",
)

_CURRENCY = r"(?:(?:us|r|a|c)?\p{Sc}|usd|eur|gbp|chf|cad|aud|sek|nok|dkk|pln|inr|jpy|kr\.?|zł)"
_GAP = r"[\s'\u2019]"


@dataclass(frozen=True)
class Reading:
    """Settles what a file leaves ambiguous. Each is worked out from the file when left out.

    Attributes:
        encoding: The encoding of a text file, such as `"cp1250"`.
        separator: The character between fields.
        decimal: `"."` or `","`, for numbers such as `1,234`.
        date_order: `"dmy"` or `"mdy"`, for dates such as `01/02/2026`.
        sheet: The name of the worksheet.
    """

    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    date_order: Literal["dmy", "mdy"] | str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal must be '.' or ','; got {self.decimal!r}.")
        if self.date_order not in (None, "dmy", "mdy"):
            raise InputError(f"--date-order must be dmy or mdy; got {self.date_order!r}.")
        if self.separator and not (len(self.separator) == 1 and self.separator.isascii()):
            raise InputError(f"--separator must be one plain character; got {self.separator!r}.")

    def decimal_in(self, column: str) -> str | None:
        """The decimal mark that every number of a column must follow, if one is settled."""
        return self.decimal

    def date_order_in(self, column: str) -> str | None:
        """The order of day and month that every date of a column must follow, if one is settled."""
        return self.date_order


def text(column: pl.Series) -> pl.Series:
    """Trimmed text, the same whichever format held it: the number 7.0 is `7`. Blanks are null."""
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Binary, pl.Duration):
        raise InputError(
            f"Column {column.name!r} holds {column.dtype} values, which cannot be read as text. "
            "Convert it, or leave it out with --ignore."
        )
    if column.dtype.is_float():
        return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return column.cast(pl.String).str.strip_chars().replace("", None)


def labels(column: pl.Series) -> pl.Series:
    """What a label is matched by: `North ` is `north`, and `1.0` is `1`."""
    distinct = column.unique()
    keys = text(distinct).str.to_lowercase().str.replace_all(r"\s+", " ")
    keys = keys.str.normalize("NFKC").str.replace(r"^(-?\d+)[.,]0{1,2}$", "$1").str.replace(r"(\pL)\.$", "$1")
    return column.replace_strict(distinct, keys.replace(BLANK, None), return_dtype=pl.String)


def present(column: pl.Series) -> pl.Series:
    """Lower-case text, with every spelling of a missing value made null."""
    return text(column).str.normalize("NFKC").str.to_lowercase().replace(MISSING, None)


def read_numbers(words: pl.Series, decimal: str) -> pl.Series:
    """Numbers under one decimal mark; null where a word is none. Takes the output of `present`."""
    point, group = (r"\.", ",") if decimal == "." else (",", r"\.")
    bare = words.str.replace_all("\u2212", "-", literal=True).str.replace(r"^\((.*)\)$", "-$1")
    bare = bare.str.replace(rf"^([-+]?)\s*{_CURRENCY}\s*", "$1")
    bare = bare.str.replace(rf"\s*(?:{_CURRENCY}|%)$", "").str.replace(r"^([\d.,]+)-$", "-$1")
    whole = rf"(?:\d*|[1-9]\d{{0,2}}(?:(?:{group}\d\d)*{group}\d{{3}}|{_GAP}\d{{3}})+)"
    fits = bare.str.contains(rf"^[-+]?{whole}(?:{point}\d*)?(?:e[-+]?\d+)?$")
    digits = bare.str.replace_all(f"{group}|{_GAP}", "").str.replace(",", ".", literal=True)
    number = digits.cast(pl.Float64, strict=False)
    answer = words.replace_strict(TRUTH, default=None, return_dtype=pl.Float64)
    scaled = pl.when(words.str.ends_with("%")).then(number / 100).otherwise(number)
    return pl.select(pl.when(fits).then(scaled).fill_null(answer).alias(words.name)).to_series()


def decimal_marks(words: pl.Series) -> dict[str, pl.Series]:
    """The reading of the words under each decimal mark that explains them all."""
    readings = {mark: read_numbers(words, mark) for mark in ".,"}
    return {m: read for m, read in readings.items() if read.null_count() == words.null_count()}


def numbers(column: pl.Series, reading: Reading, fix: str = "") -> pl.Series:
    """A column of numbers or of yes and no, as floats. Missing and infinite values are null."""
    if column.dtype == pl.Boolean or column.dtype.is_numeric() or column.dtype == pl.Null:
        values = column.cast(pl.Float64)
    elif isinstance(column.dtype, pl.Duration):
        values = column.dt.total_microseconds() / 86_400e6
    else:
        values = _spelled_numbers(column if column.dtype == pl.String else text(column), reading, fix)
    finite = values.is_finite()
    return values if finite.all() else values.set(~finite.fill_null(True), None)


def _spelled_numbers(column: pl.Series, reading: Reading, fix: str) -> pl.Series:
    plain, decimal = column.cast(pl.Float64, strict=False), reading.decimal_in(column.name)
    if decimal == "." or not column.str.contains(".", literal=True).any():
        if plain.null_count() == column.null_count():
            return plain
        if present(column.filter(plain.is_null()).unique()).is_null().all():
            return plain
    distinct = column.unique(maintain_order=True)
    words = present(distinct)
    marks = decimal_marks(words)
    if not marks or (decimal and decimal not in marks):
        unread = {mark: read_numbers(words, mark).is_null() & words.is_not_null() for mark in ".,"}
        if (never := unread["."] & unread[","]).any():
            refuse_values(column, distinct.filter(never), "numbers", fix)
        mark = decimal or min(unread, key=lambda mark: unread[mark].sum())
        refuse_values(
            column,
            distinct.filter(unread[mark]),
            f"numbers with the decimal mark {mark!r}",
            "Correct those cells or, if the mark is the other one, name it with --decimal.",
        )
    if len(marks) == 2 and not decimal and not marks["."].equals(marks[","]):
        raise InputError(
            f"In column {column.name!r}, {distinct.filter(marks['.'] != marks[','])[0]!r} could "
            "hold a decimal mark or a thousands mark. Settle it with --decimal '.' or --decimal ','."
        )
    return column.replace_strict(distinct, marks[decimal or next(iter(marks))], return_dtype=pl.Float64)


def yes_or_no(column: pl.Series, fix: str) -> pl.Series:
    """Ones, zeros and nulls."""
    distinct = column.unique(maintain_order=True)
    words = present(distinct).str.replace(r"[.,]0+$", "")
    answers = words.replace_strict(TRUTH, default=None, return_dtype=pl.Float64)
    if answers.null_count() > words.null_count():
        refuse_values(column, distinct.filter(answers.is_null() & words.is_not_null()), "yes or no", fix)
    return column.replace_strict(distinct, answers.cast(pl.Int8), return_dtype=pl.Int8)


def amounts(column: pl.Series, reading: Reading) -> pl.Series:
    """A column of money, which every row must have."""
    values = numbers(column, reading)
    if unusable := values.null_count() + int((values < 0).sum()):
        raise InputError(
            f"Column {column.name!r} is blank or negative on {counted(unusable)}. "
            "Fill in the amounts, or give one number in place of the column."
        )
    return values


def refuse_values(column: pl.Series, odd: pl.Series, expected: str, fix: str) -> NoReturn:
    raise InputError(
        f"Column {column.name!r} should hold {expected}, but holds {quoted(odd.head(5))}. "
        + (fix or "Correct those cells, or leave them blank.")
    )
