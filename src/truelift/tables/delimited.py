"""Delimited text: its layout, and its rows as text."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import IO, NoReturn

import polars as pl

from truelift.feedback import InputError, counted, notice, quoted
from truelift.spelling.values import Reading
from truelift.tables.encodings import open_bytes, text_encoding
from truelift.tables.shards import batched
from truelift.tables.sheets import TITLE_ROWS, header_fit, named_width, table_rows
from truelift.tables.totals import names_a_total

MAX_CELL = 100_000
_BLOCK = 2**22
_SEPARATORS = ",;\t|"


@dataclass
class _Pass:
    """How far one pass over a file has come: the lines read, and those of them that were short."""

    lines: int
    short: int = 0
    first_short: int = 0


@dataclass(frozen=True)
class TextFile:
    """A delimited file: its layout, found from its first lines, and its rows as text."""

    path: Path
    encoding: str
    separator: str
    skipped: int
    header: list[str]
    _told: set[str] = field(default_factory=set)

    @classmethod
    def open(
        cls, path: Path, needs: Collection[str], reading: Reading, names: Sequence[str] = ()
    ) -> TextFile:
        """`names` are the columns of a file that has no header."""
        encoding = text_encoding(path, reading.encoding)
        with open_bytes(path) as file:
            head = file.read(_BLOCK).decode(encoding, "ignore").removeprefix("\ufeff")
        lines = list(islice(io.StringIO(head, newline=""), 1000))
        if not any(line.strip() for line in lines):
            raise InputError(f"{path} is empty. Check the export.")
        stated = re.fullmatch(r'"?sep=([ -~\t])"?\s*', lines[0], re.IGNORECASE)
        usual = f"{_SEPARATORS}:" if names else _SEPARATORS
        separators = reading.separator or (stated[1] if stated else usual)
        _, separator, start = max(
            (
                (header_fit(next(_records([line], separator), []), needs), separator, place)
                for place, line in enumerate(lines[:TITLE_ROWS])
                for separator in separators
                if place or not stated
            ),
            key=lambda candidate: candidate[0],
            default=((0, 0), ",", 0),
        )
        records = _records(lines[start:], separator)
        header = [name.strip() for name in next(records, [])]
        if names and not header_fit(header, needs)[0]:
            left = iter(names)  # MovieLens's `::` leaves an empty field between any two.
            return cls(path, encoding, separator, start, [next(left, "") if cell else "" for cell in header])
        skipped = start + records.line_num  # type: ignore[attr-defined]
        named = named_width(header)
        widths = Counter(len(row) for row in records if any(row[:named]) and not any(row[named:]))
        width = max(len(header), *(usual for usual, _ in widths.most_common(1)), 1)
        return cls(path, encoding, separator, skipped, (header + [""] * width)[:width])

    def frames(self) -> Iterator[pl.DataFrame]:
        """The table's rows, with columns named by their position."""
        blocks = table_rows(self._blocks(), self.header, self.path, self._tell)
        return batched(chain([pl.DataFrame(schema=self._schema)], blocks))

    @property
    def _schema(self) -> dict[str, type[pl.String]]:
        return {str(place): pl.String for place in range(len(self.header))}

    def _blocks(self) -> Iterator[pl.DataFrame]:
        done = _Pass(self.skipped)
        try:
            with io.TextIOWrapper(open_bytes(self.path), self.encoding, newline="") as file:
                for _ in range(self.skipped):
                    file.readline()
                while text := file.read(_BLOCK) + file.readline():
                    block = self._parse_regular(text)
                    if block is None:
                        block = self._parse_by_line(text, file, done)
                    else:
                        done.lines += len(block)
                    yield block
        except UnicodeError:
            self._refuse(f"it is not all {self.encoding} text. Name its encoding with --encoding")
        if done.short:
            self._tell(
                f"{self.path} has {counted(done.short, 'line')} with fewer fields than the header, from "
                f"line {done.first_short}. The fields left off the end are read as blank."
            )

    def _parse_regular(self, text: str) -> pl.DataFrame | None:
        """The fast way, for text in which every line is one whole row. None for any other."""
        import pyarrow as pa
        from pyarrow import csv as arrow_csv

        # Arrow gets its own copy and no callback: its threads abort the process if they call Python at exit.
        content, places = pa.BufferOutputStream(), list(self._schema)
        text = text if text.endswith("\n") else text + "\n"
        content.write(text.encode())
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(content.getvalue()),
                arrow_csv.ReadOptions(column_names=places, block_size=8 * _BLOCK, use_threads=False),
                arrow_csv.ParseOptions(delimiter=self.separator, newlines_in_values=True),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(places, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid:
            return None
        block = pl.DataFrame(table)
        if len(block) != text.count("\n") or "\n" in (block.item(-1, -1) or ""):
            return None
        longest = block.select(pl.max_horizontal(pl.all().str.len_bytes().max())).item()
        return block if (longest or 0) <= MAX_CELL else None

    def _parse_by_line(self, text: str, rest: IO[str], done: _Pass) -> pl.DataFrame:
        """Pad short lines, and name a line at fault. A quoted cell may run on into the `rest`."""
        lines = io.StringIO(text, newline="").readlines()

        def further() -> Iterator[str]:
            while line := rest.readline():
                lines.append(line)
                yield line

        records = csv.reader(chain(list(lines), further()), delimiter=self.separator)
        width, named, rows, start = len(self.header), named_width(self.header), [], 0
        try:
            while start < len(lines):
                row, end = next(records), records.line_num
                cells = "".join(row)
                if "\n" in cells or "\r" in cells:
                    next(csv.reader(lines[start:end], delimiter=self.separator, strict=True))
                if len(cells) > MAX_CELL and max(map(len, row)) > MAX_CELL:
                    raise csv.Error
                if cells.strip(" \t\x1a"):
                    if not named <= len(row) <= width:
                        self._check_ragged(row, done.lines + start + 1, lines[end - 1], done)
                    rows.append(row + [""] * (width - len(row)))
                start = end
        except csv.Error:
            self._refuse(
                f"line {done.lines + start + 1} has a quote that is never closed, or a cell of over "
                f"{MAX_CELL:,} characters. Correct that line"
            )
        done.lines += len(lines)
        columns = list(zip(*rows, strict=True)) or None
        return pl.DataFrame(columns, self._schema, orient="col").with_columns(pl.all().replace("", None))

    def _check_ragged(self, row: list[str], number: int, line: str, done: _Pass) -> None:
        """Count a line that only omits empty fields at its end, and refuse any other of the wrong width."""
        named = named_width(self.header)
        fault = f"line {number} has {counted(len(row), 'field')} and the header has {named}"
        if len(row) > named:
            self._refuse(f"{fault}. Correct it; a value that holds {self.separator!r} needs quotes")
        if names_a_total(row[0]):
            return
        if len(row) == 1 and named > 2 and re.search(r"[\s,;|]|^\W+$", row[0].strip()):
            self._refuse(f"{fault}: {quoted(row)} does not look like a row. Correct or remove it")
        if not done.short and not line.endswith(("\n", "\r")):
            self._refuse(f"{fault}, and the file ends in the middle of it. Export it again")
        done.short += 1
        done.first_short = done.first_short or number

    def _tell(self, message: str) -> None:
        """Once, however many passes there are."""
        if message not in self._told:
            self._told.add(message)
            notice(message)

    def _refuse(self, reason: str) -> NoReturn:
        raise InputError(f"Cannot read {self.path}: {reason}.")


def _records(lines: list[str], separator: str) -> Iterator[list[str]]:
    return csv.reader((line[:MAX_CELL] for line in lines), delimiter=separator, skipinitialspace=True)
