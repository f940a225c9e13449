"""Values as people type them, turned into numbers, yes or no, labels and ids."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import polars as pl

from truelift.feedback import InputError, counted, quoted

YES = ("1", "true", "t", "yes", "y", "ja", "oui", "si", "sí", "wahr", "vrai", "verdadero")
NO = ("0", "false", "f", "no", "n", "nein", "non", "falsch", "faux", "falso")
TRUTH = dict.fromkeys(YES, 1.0) | dict.fromkeys(NO, 0.0)
# A blank is missing anywhere. The rest of `MISSING` may be a label, such as the country NA.
BLANK = ("", "null", "(null)", "n/a", "#n/a", "nan", "<na>", "\\n", "(blank)")
_WORDS = ("na", "n.a.", "none", "nil", "nat", "missing", "unknown", "inf", "-inf")
_MARKS = ("-", "--", "?", ".", "\u2013", "\u2014")
_SPREADSHEET_ERRORS = ("#value!", "#div/0!", "#ref!", "#num!")
MISSING = (*BLANK, *_WORDS, *_MARKS, *_SPREADSHEET_ERRORS)

_CURRENCY = r"(?:(?:us|r|a|c)?\p{Sc}|usd|eur|gbp|chf|cad|aud|sek|nok|dkk|pln|inr|jpy|kr\.?|zł)"
_GAP = r"[\s'\u2019]"


@dataclass(frozen=True)
class Reading:
    """Settles what a file leaves ambiguous. Each is worked out from the file when left out.

    Args:
        encoding: The encoding of a text file, such as `"cp1250"`.
        separator: The character between fields.
        decimal: `"."` or `","`, for numbers such as `1,234`.
        date_order: `"dmy"` or `"mdy"`, for dates such as `01/02/2026`.
        sheet: The name of the worksheet.

    Examples:
        >>> log = pl.DataFrame({"sent": [1, 0], "bought": [1, 1], "n": ["1.200", "1.300"], "id": [1, 2]})
        >>> german = tl.Reading(decimal=",", date_order="dmy")
        >>> tl.Campaign(log, treatment="sent", outcome="bought", weight="n", id="id", reading=german).people
        2500.0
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


def by_distinct(column: pl.Series, convert: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """A slow conversion of a column, made once for each distinct value, in the order in which they appear."""
    distinct = column.unique(maintain_order=True)
    converted = convert(distinct)
    if len(distinct) == len(column):
        return converted.alias(column.name)
    return column.replace_strict(distinct, converted, return_dtype=converted.dtype)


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
    return by_distinct(column, _label_keys)


def _label_keys(cells: pl.Series) -> pl.Series:
    keys = text(cells).str.to_lowercase().str.replace_all(r"\s+", " ").str.normalize("NFKC")
    return keys.str.replace(r"^(-?\d+)[.,]0{1,2}$", "$1").str.replace(r"(\pL)\.$", "$1").replace(BLANK, None)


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
    return complete(words, {mark: read_numbers(words, mark) for mark in ".,"})


def complete(words: pl.Series, readings: Mapping[str, pl.Series]) -> dict[str, pl.Series]:
    """The readings that leave no word unread."""
    return {way: read for way, read in readings.items() if read.null_count() == words.null_count()}


def numbers(column: pl.Series, reading: Reading, fix: str = "") -> pl.Series:
    """A column of numbers or of yes and no, as floats. Missing and infinite values are null."""
    if column.dtype == pl.Boolean or column.dtype.is_numeric() or column.dtype == pl.Null:
        values = column.cast(pl.Float64)
    elif isinstance(column.dtype, pl.Duration):
        values = column.dt.total_microseconds() / 86_400e6
    else:
        values = _spelled_numbers(column if column.dtype == pl.String else text(column), reading, fix)
    if math.isfinite(values.sum()):
        return values
    return values.set(~values.is_finite().fill_null(True), None)


def _spelled_numbers(column: pl.Series, reading: Reading, fix: str) -> pl.Series:
    plain, decimal = column.cast(pl.Float64, strict=False), reading.decimal_in(column.name)
    if decimal == "." or not column.str.contains(".", literal=True).any():
        if plain.null_count() == column.null_count():
            return plain
        if present(column.filter(plain.is_null()).unique()).is_null().all():
            return plain

    def read(cells: pl.Series) -> pl.Series:
        words = present(cells)
        return _DECIMAL.choose(cells, words, {mark: read_numbers(words, mark) for mark in ".,"}, decimal, fix)

    return by_distinct(column, read)


def yes_or_no(column: pl.Series, fix: str) -> pl.Series:
    """Ones, zeros and nulls."""
    if column.dtype == pl.Boolean or (column.dtype.is_integer() and column.is_between(0, 1).all()):
        return column.cast(pl.Int8)

    def read(cells: pl.Series) -> pl.Series:
        words = present(cells).str.replace(r"[.,]0+$", "")
        answers = words.replace_strict(TRUTH, default=None, return_dtype=pl.Float64)
        refuse_values(cells, cells.filter(answers.is_null() & words.is_not_null()), "yes or no", fix)
        return answers.cast(pl.Int8)

    return by_distinct(column, read)


def amounts(
    column: pl.Series,
    reading: Reading,
    fix: str = "Fill in the amounts, or give one number in place of the column.",
) -> pl.Series:
    """A column of money or of people, which every row must have."""
    values = numbers(column, reading)
    if unusable := values.null_count() + int((values < 0).sum()):
        raise InputError(f"Column {column.name!r} is blank or negative on {counted(unusable)}. {fix}")
    return values


def refuse_values(column: pl.Series, odd: pl.Series, expected: str, fix: str) -> None:
    """Refuse a column, if it has any of these odd values."""
    if len(odd):
        raise InputError(
            f"Column {column.name!r} should hold {expected}, but holds {quoted(odd.head(5))}. "
            + (fix or "Correct those cells, or leave them blank.")
        )


@dataclass(frozen=True)
class Convention:
    """Something that people write in two `ways`, with the words for a message about it."""

    holds: str
    noun: str
    flag: str
    ways: Mapping[str, str]
    doubt: str

    def choose(
        self,
        cells: pl.Series,
        words: pl.Series,
        readings: Mapping[str, pl.Series],
        given: str | None,
        fix: str,
    ) -> pl.Series:
        """The reading that was given, or else the only one that explains every word."""
        unread = {way: read.is_null() & words.is_not_null() for way, read in readings.items()}
        refuse_values(cells, cells.filter(reduce(operator.and_, unread.values())), self.holds, fix)
        way = given or min(unread, key=lambda way: unread[way].sum())
        fix = f"Correct those cells or, if the {self.noun} is the other one, name it with {self.flag}."
        refuse_values(cells, cells.filter(unread[way]), f"{self.holds} with {self.ways[way]}", fix)
        for other in () if given else complete(words, readings).values():
            if len(unsure := cells.filter(other != readings[way])):
                raise InputError(f"In column {cells.name!r}, {unsure[0]!r} could {self.doubt}.")
        return readings[way]


_DECIMAL = Convention(
    holds="numbers",
    noun="mark",
    flag="--decimal",
    ways={mark: f"the decimal mark {mark!r}" for mark in ".,"},
    doubt="hold a decimal mark or a thousands mark. Settle it with --decimal '.' or --decimal ','",
)
