"""Rules as a query that selects the rows that they do, whichever type a table keeps each column in."""

from __future__ import annotations

import datetime as dt
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING

import polars as pl
from sqlglot import exp

from truelift.feedback import InputError
from truelift.spelling import ages, values

if TYPE_CHECKING:
    from truelift.segments.tree import Condition, Segment

_OFFER, _ROWS = "truelift_offer", "t"
_LINE = 320  # Wide enough for a list of words, which would otherwise take a line for each.
_NO_NUMBER = (*values.MISSING, "infinity", "-infinity")
_ENDINGS = ("", ".", ".0", ".00", ",0", ",00")  # Those that `values.labels` may drop.
_SPACES = "\t\n\r\u00a0\u2002\u2003\u2007\u2009\u202f\u3000"
# The compatibility characters that people type: Latin-1's, a few signs, and the full- and half-width forms.
_COMPATIBLE = [*map(chr, [*range(0xAA, 0xBF), *range(0xFF01, 0xFFA0)]), *"…№™ﬁﬂ"]


@dataclass(frozen=True)
class Dialect:
    """What sets a database apart, beyond what sqlglot knows.

    Attributes:
        name: sqlglot's name for it.
        regexp_flags: What `REGEXP_REPLACE` needs to replace every match. None if there is no such function.
        has_escapes: Whether a literal can hold a control character as an escape, such as `\\n`.
        has_nfkc: Whether `NORMALIZE` takes compatibility characters to plain ones.
    """

    name: str
    regexp_flags: tuple[str, ...] | None = ()
    has_escapes: bool = True
    has_nfkc: bool = False


DIALECTS = {
    "standard": Dialect("", regexp_flags=None, has_escapes=False),
    "bigquery": Dialect("bigquery", has_nfkc=True),
    "duckdb": Dialect("duckdb", regexp_flags=("g",), has_escapes=False),
    "mysql": Dialect("mysql"),
    "postgres": Dialect("postgres", regexp_flags=("g",), has_escapes=False, has_nfkc=True),
    "snowflake": Dialect("snowflake"),
    "spark": Dialect("spark"),
}


def query(
    segments: Sequence[Segment], offers: Sequence[str], table: str, dialect: str, as_of: str | None
) -> str:
    """The rows of `table` that a segment holds, each with its offer."""
    if dialect not in DIALECTS:
        raise InputError(f"--dialect must be one of {', '.join(DIALECTS)}; got {dialect!r}.")
    writer, choice = _Writer(DIALECTS[dialect], as_of), exp.Case()
    for segment in segments:
        tests = [writer.test(condition) for condition in segment.conditions] or [exp.true()]
        choice = choice.when(exp.and_(*tests), writer.literal(offers[segment.offer - 1]), copy=False)
    offer = exp.alias_(choice if segments else exp.null(), _OFFER)
    rows = exp.select(exp.column(exp.Star(), _ROWS), offer).from_(writer.table(table))
    chosen = exp.select("*").from_(rows.subquery("chosen"))
    is_offered = exp.Is(this=exp.column(_OFFER), expression=exp.null()).not_()
    return chosen.where(is_offered).sql(writer.dialect.name, pretty=True, max_text_width=_LINE)


@dataclass(frozen=True)
class _Writer:
    """Users' text enters a query only through `identifier` and `literal`, and is never parsed."""

    dialect: Dialect
    as_of: str | None

    def identifier(self, name: str) -> exp.Identifier:
        if self.dialect.name == "spark" and "${" in name:
            raise InputError(f"Spark would take the name {name!r} for a variable. Rename it without '${{'.")
        return exp.Identifier(this=name, quoted=True)

    def literal(self, text: str) -> exp.Expr:
        if self.dialect.name == "spark":  # It fills in `${name}`, even between quotes.
            parts: list[exp.Expr] = [exp.Literal.string(part) for part in re.split(r"(?<=\$)(?=\{)", text)]
        elif self.dialect.has_escapes or not text:
            parts = [exp.Literal.string(text)]
        else:  # A bare line break or tab would not survive every editor.
            parts = [
                _call("CHR", exp.Literal.number(ord(part))) if part in "\t\n\r" else exp.Literal.string(part)
                for part in re.findall(r"[\t\n\r]|[^\t\n\r]+", text)
            ]
        return reduce(lambda first, second: exp.DPipe(this=first, expression=second), parts)

    def table(self, name: str) -> exp.Table:
        parts = name.split(".")
        if len(parts) > 3 or not all(parts):
            raise InputError(
                f"--table must be like customers, crm.customers or shop.crm.customers; got {name!r}."
            )
        names = dict(zip(("this", "db", "catalog"), map(self.identifier, reversed(parts)), strict=False))
        return exp.Table(**names, alias=exp.TableAlias(this=exp.to_identifier(_ROWS)))

    def column(self, name: str) -> exp.Expr:
        return exp.column(self.identifier(name), _ROWS)

    def text(self, name: str) -> exp.Expr:
        """A column of any type as text, with null as the empty text."""
        return _call("COALESCE", _cast(self.column(name), exp.DType.VARCHAR), self.literal(""))

    def number(self, value: exp.Expr) -> exp.Expr:
        if self.dialect.name:
            return _cast(value, exp.DType.DOUBLE)
        return exp.Cast(this=value, to=exp.DataType(this=exp.DType.USERDEFINED, kind="DOUBLE PRECISION"))

    def timestamp(self, value: exp.Expr) -> exp.Expr:
        """With no zone, so that every day has 24 hours."""
        is_zoned = self.dialect.name in ("spark", "snowflake")
        return _cast(value, exp.DType.TIMESTAMPNTZ if is_zoned else exp.DType.TIMESTAMP)

    def among(self, text: exp.Expr, words: Iterable[str], verbatim: bool = False) -> exp.Expr:
        if self.dialect.name == "mysql":  # Its usual collation ignores accents.
            collation = exp.var("utf8mb4_0900_bin" if verbatim else "utf8mb4_0900_as_ci")
            text = exp.Collate(this=text, expression=collation)
        listed = [self.literal(word) for word in dict.fromkeys(words)]
        return exp.In(this=text.copy(), expressions=listed) if listed else exp.false()

    def test(self, condition: Condition) -> exp.Expr:
        """True or false for every row, as `Condition.holds` is."""
        name = condition.column.name
        if condition.column.kind == "label":
            return self.label_test(condition)
        if condition.is_flag:
            return self.flag_test(condition)
        is_blank = self.among(_call("LOWER", _call("TRIM", self.text(name))), _NO_NUMBER)
        passes: exp.Expr
        if condition.cut is None:
            passes = exp.Boolean(this=condition.negated)
        elif condition.column.kind == "number":
            passes = _compare(self.number(self.column(name)), condition)
        else:
            passes = self.time_test(condition)
        return exp.Case().when(is_blank, exp.Boolean(this=condition.blank)).else_(passes)

    def time_test(self, condition: Condition) -> exp.Expr:
        time = self.timestamp(self.column(condition.column.name))
        if condition.column.kind == "date":
            cut = self.timestamp(self.literal(str(condition.moment)))
            return time > cut if condition.negated else time <= cut
        earliest = self.present()
        for count, unit in zip(divmod(condition.seconds, 86_400), ("DAY", "SECOND"), strict=True):
            if count:
                interval = exp.Interval(this=exp.Literal.string(abs(count)), unit=exp.var(unit))
                earliest = (exp.Sub if count > 0 else exp.Add)(this=earliest, expression=interval)
        return (exp.LT if condition.negated else exp.GTE)(this=time, expression=earliest)

    def present(self) -> exp.Expr:
        """The time from which ages are counted."""
        as_of = str(self.as_of)
        if not ages.is_date(as_of):
            return self.timestamp(self.column(as_of))
        moment = dt.datetime.fromisoformat(as_of)
        in_utc = moment.replace(tzinfo=None) - (moment.utcoffset() or dt.timedelta())
        return self.timestamp(self.literal(str(in_utc)))

    def flag_test(self, condition: Condition) -> exp.Expr:
        """Through text, the one type that booleans, numbers and words can all be cast to."""
        yes, no = list(values.YES), list(values.NO)
        passing, failing = (yes, no) if condition.negated else (no, yes)
        (passing if condition.blank else failing).extend(_NO_NUMBER)
        key = self.key(condition.column.name, passing + failing)
        number = self.number(self.replace(key.copy(), ",", "."))
        return (
            exp.Case()
            .when(self.among(key, passing), exp.true())
            .when(self.among(key, failing), exp.false())
            .else_(_compare(number, condition))
        )

    def label_test(self, condition: Condition) -> exp.Expr:
        """The log's own spellings settle what a database might normalise in another way."""
        column, labels = condition.column, condition.labels
        forms = _forms([*labels, *(values.BLANK if condition.blank != condition.negated else ())])
        inside = self.among(self.key(column.name, forms), forms)

        spellings = dict(zip(column.levels or (), column.spellings or (), strict=False))
        unusual = [
            spelling
            for label in labels
            for spelling in spellings.get(label, ())
            if not (spelling.isascii() and spelling.lower().strip(" ") in forms)
        ]
        outlines = {_outline(label) for label in labels}
        lookalikes = [
            spelling
            for level, written in spellings.items()
            if level not in labels and _outline(level) in outlines
            for spelling in written
        ]
        if unusual:
            inside = exp.or_(inside, self.among(self.text(column.name), unusual, verbatim=True))
        if lookalikes:
            inside = exp.and_(inside, exp.not_(self.among(self.text(column.name), lookalikes, verbatim=True)))
        return exp.not_(exp.paren(inside)) if condition.negated else inside

    def key(self, name: str, words: Sequence[str]) -> exp.Expr:
        """A column in lower case, with plain letters and single spaces, as far as matching `words` needs."""
        text, plain = self.text(name), _plain_characters(words)
        if self.dialect.has_nfkc:
            text = _call("NORMALIZE", text, exp.var("NFKC"))
            plain = {old: new for old, new in plain.items() if unicodedata.is_normalized("NFKC", old)}
        if self.dialect.name == "mysql":  # It has no TRANSLATE, but the collation ignores width and case.
            plain, single = {old: new for old, new in plain.items() if new == " " or len(new) > 1}, {}
        else:
            single = {old: new for old, new in plain.items() if len(new) == 1}
        if single:
            text = _call(
                "TRANSLATE", text, self.literal("".join(single)), self.literal("".join(single.values()))
            )
        for old, new in plain.items():
            text = text if old in single else self.replace(text, old, new)
        if any(" " in word for word in words):
            text = self.single_spaced(text)
        return _call("LOWER", _call("TRIM", text))

    def single_spaced(self, text: exp.Expr) -> exp.Expr:
        if self.dialect.regexp_flags is not None:
            return _call("REGEXP_REPLACE", text, *map(self.literal, (" +", " ", *self.dialect.regexp_flags)))
        for run in (7, 4, 3, 2, 2):  # Together these shorten any run of up to 100 spaces.
            text = self.replace(text, " " * run, " ")
        return text

    def replace(self, text: exp.Expr, old: str, new: str) -> exp.Expr:
        return _call("REPLACE", text, self.literal(old), self.literal(new))


def _call(function: str, *arguments: exp.Expr) -> exp.Expr:
    return exp.Anonymous(this=function, expressions=list(arguments))


def _cast(value: exp.Expr, kind: exp.DType) -> exp.Expr:
    return exp.Cast(this=value, to=exp.DataType(this=kind))


def _compare(number: exp.Expr, condition: Condition) -> exp.Expr:
    cut = exp.Literal.number(repr(condition.cut).removesuffix(".0"))
    return number > cut if condition.negated else number <= cut


def _forms(labels: Sequence[str]) -> list[str]:
    """What `_Writer.key` may make of a label's spellings: with an ending, or with its accents apart."""
    pairs = pl.DataFrame(
        [(label, label + ending) for label in labels for ending in _ENDINGS],
        schema={"label": pl.String, "form": pl.String},
        orient="row",
    )
    is_same = values.labels(pairs["form"]).eq_missing(values.labels(pairs["label"]))
    forms = [form.lower() for form in pairs["form"].filter(is_same)]
    # Some databases give a capital sigma the same small letter wherever it stands.
    forms += [form.replace("\u03c2", "\u03c3") for form in forms]
    return list(dict.fromkeys([*forms, *(unicodedata.normalize("NFD", form) for form in forms)]))


def _plain_characters(words: Sequence[str]) -> dict[str, str]:
    """Characters that stand for a space or for part of a word, and that `LOWER` may leave as they are."""
    joined = "\n".join(words)
    capitals = [letter.upper() for letter in sorted(set(joined)) if len(letter.upper()) == 1]
    plain = {old: unicodedata.normalize("NFKC", old).lower() for old in (*capitals, *_COMPATIBLE)}
    needed = {old: new for old, new in plain.items() if new != old and new in joined and not old.isascii()}
    # Some databases drop the dot of a dotted capital I, which would make it another letter.
    dotted = {"\u0130": "i\u0307"} if "i" in joined else {}
    return dict.fromkeys(_SPACES, " ") | needed | dotted


def _outline(label: str) -> str:
    """A label's bare letters and digits, which any two that a database could confuse have in common."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", label).upper()))
