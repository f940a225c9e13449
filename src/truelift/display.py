"""Results as small tables of text, for the terminal, a notebook and the report alike."""

from __future__ import annotations

import html
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

Form: TypeAlias = Callable[[float], str]


@dataclass(frozen=True)
class Block:
    """A titled table. Its first column holds names, and the others figures."""

    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    notes: Sequence[str] = ()

    def text(self) -> str:
        table = [[printable(cell) for cell in row] for row in (self.header, *self.rows) if row]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  " + "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in table
        ]
        return "\n".join([printable(self.title), *lines, *map(printable, self.notes)])

    def html(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        table = line("th", self.header) + "".join(line("td", row) for row in self.rows)
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        return f"<p><b>{html.escape(self.title)}</b></p><table>{table}</table>{notes}"


class Shown:
    """A result that prints, and shows in a notebook, as its `blocks`."""

    def blocks(self) -> list[Block]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(block.text() for block in self.blocks())

    def _repr_html_(self) -> str:
        # The classes keep a notebook from reading users' dollar signs as mathematics.
        body = "".join(block.html() for block in self.blocks())
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


@dataclass(frozen=True, repr=False)
class Blocks(Shown):
    """Some tables to print."""

    parts: list[Block]

    def blocks(self) -> list[Block]:
        return self.parts


def printable(text: str) -> str:
    """With control characters spelled out, so that users' text cannot steer a terminal."""
    return "".join(c if c.isprintable() or c == "\u00a0" else repr(c)[1:-1] for c in text)


def figure(value: float) -> str:
    """A number to three significant digits, or whole where it is larger."""
    if abs(value) < 1e-9:
        return "0"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def percent(value: float) -> str:
    """To a tenth of a point, or to two significant digits where that is finer."""
    decimals = -1 - math.floor(math.log10(abs(value))) if 1e-9 < abs(value) < 0.00995 else 1
    return f"{value:.{decimals}%}"


def amount(value: float) -> str:
    """As `figure`, but with two decimals where people expect them of money."""
    return f"{value:.2f}" if 0.1 <= abs(value) < 99.995 else figure(value)


def in_currency(currency: str, form: Form = amount) -> Form:
    """A sign such as `$` goes before the number, and a word such as `EUR` after it."""
    unit = printable(currency.strip())

    def money(value: float) -> str:
        text = form(value)
        if unit[-1:].isalpha():
            return f"{text}\u00a0{unit}"
        return f"-{unit}{text[1:]}" if text.startswith("-") else f"{unit}{text}"

    return money
