"""Delimited text and Excel sheets. The columns that we need show where the header is."""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, NoReturn

import polars as pl

from truelift.data.shards import batch_rows
from truelift.data.values import Reading
from truelift.feedback import InputError, counted, quoted

MAX_CELL = 100_000
_TITLE_ROWS = 100
_HEAD_BYTES = 2**22
_SEPARATORS = ",;\t|"


def name_key(name: object) -> str:
    """What a column's name is matched by."""
    return " ".join(str(name).casefold().split())


def _header_fit(row: Sequence[object], needs: Collection[str]) -> tuple[int, int]:
    """Higher for a likelier header: more of the needed names, then two cells or more."""
    cells = {name_key(cell) for cell in row if cell is not None} - {""}
    found = len(cells & {name_key(name) for name in needs})
    return found, min(len(cells), 2)


@dataclass(frozen=True)
class TextFile:
    """A delimited file: its layout, found from its first lines, and its rows as text."""

    path: Path
    encoding: str
    separator: str
    skipped: int
    header: list[str]

    @classmethod
    def open(
        cls, path: Path, needs: Collection[str], reading: Reading, names: Sequence[str] = ()
    ) -> TextFile:
        """`names` are the columns of a file that has no header."""
        with _bytes(path) as file:
            head = file.read(_HEAD_BYTES)
        encoding = _encoding(path, head, reading)
        lines = list(islice(io.StringIO(head.decode(encoding, "ignore"), newline=""), 1000))
        if not any(line.strip() for line in lines):
            raise InputError(f"{path} is empty. Check the export.")
        lines[0] = lines[0].removeprefix("\ufeff")
        stated = re.fullmatch(r'"?sep=([ -~\t])"?\s*', lines[0], re.IGNORECASE)
        separators = reading.separator or (stated[1] if stated else _SEPARATORS + ":" * bool(names))
        _, separator, start = max(
            (
                (_header_fit(next(_records([line], separator), []), needs), separator, place)
                for place, line in enumerate(lines[:_TITLE_ROWS])
                for separator in separators
                if place or not stated
            ),
            key=lambda candidate: candidate[0],
            default=((0, 0), ",", 0),
        )
        records = _records(lines[start:], separator)
        header = [name.strip() for name in next(records, [])]
        if names and not _header_fit(header, needs)[0]:
            left = iter(names)  # MovieLens's `::` leaves an empty field between any two.
            return cls(path, encoding, separator, start, [next(left, "") if cell else "" for cell in header])
        skipped = start + records.line_num  # type: ignore[attr-defined]
        named = max((i + 1 for i, name in enumerate(header) if name), default=0)
        widths = Counter(len(row) for row in records if any(row[:named]) and not any(row[named:]))
        width = max(named, widths.most_common(1)[0][0]) if widths else len(header)
        return cls(path, encoding, separator, skipped, (header + [""] * width)[:width])

    def frames(self) -> Iterator[pl.DataFrame]:
        """The rows that are not empty, with columns named by their position."""
        import pyarrow as pa
        from pyarrow import csv as arrow_csv

        places = [str(place) for place in range(len(self.header))]
        parts = [pl.DataFrame(schema=dict.fromkeys(places, pl.String))]
        try:
            with arrow_csv.open_csv(
                self.path,
                arrow_csv.ReadOptions(
                    skip_rows=self.skipped,
                    column_names=places,
                    encoding=self.encoding,
                    block_size=2**22,
                    use_threads=False,
                ),
                arrow_csv.ParseOptions(
                    delimiter=self.separator, newlines_in_values=True, invalid_row_handler=self._skip_if_empty
                ),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(places, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            ) as blocks:
                for block in blocks:
                    if sum(map(len, parts)) >= batch_rows(len(places)):
                        yield self._checked(pl.concat(parts))
                        parts = []
                    parts.append(pl.DataFrame(block))
        except (pa.ArrowInvalid, UnicodeError) as error:
            if "Empty CSV" not in str(error):
                self._explain(str(error))
        yield self._checked(pl.concat(parts))

    def _skip_if_empty(self, row: object) -> str:
        return "error" if row.text.strip(f'{self.separator} \t"\x1a') else "skip"  # type: ignore[attr-defined]

    def _checked(self, frame: pl.DataFrame) -> pl.DataFrame:
        """An open quote swallows the rows after it, and so shows as whole rows inside a cell."""
        mark = re.escape(self.separator)
        row_inside = rf"[\r\n](?:[^\r\n{mark}]*{mark}){{{frame.width - 1}}}"
        longest, broken = frame.select(
            longest=pl.max_horizontal(pl.all().str.len_bytes().max()),
            broken=pl.any_horizontal(pl.all().str.contains("\n", literal=True).any()),
        ).row(0)
        swallowed = pl.any_horizontal(pl.all().str.contains(row_inside).any())
        if (longest or 0) > MAX_CELL or (broken and frame.select(swallowed).item()):
            self._explain(None)
        unnamed = [str(place) for place, name in enumerate(self.header) if place and not name]
        if any(0 < frame[place].count() < len(frame) / 2 for place in unnamed[-1:]):
            self._explain(None)
        return without_empty_rows(frame)

    def _explain(self, fault: str | None) -> None:
        """Read again, slowly, to name the line at fault."""
        line = self.skipped + 1
        named = max((i + 1 for i, name in enumerate(self.header) if name), default=0)
        try:
            with io.TextIOWrapper(_bytes(self.path), self.encoding, newline="") as file:
                rows = csv.reader(islice(file, self.skipped, None), delimiter=self.separator, strict=True)
                for row in rows:
                    if max(map(len, row), default=0) > MAX_CELL:
                        raise csv.Error
                    ragged = len(row) != len(self.header) or any(row[named:])
                    if ragged and "".join(row).strip():
                        self._refuse(
                            f"line {line} has {counted(len(row), 'field')} and the header has "
                            f"{named}. Correct it; a value that holds {self.separator!r} needs quotes"
                        )
                    line = self.skipped + rows.line_num + 1
        except csv.Error:
            self._refuse(
                f"line {line} has a quote that is never closed, or a cell of over {MAX_CELL:,} "
                "characters. Correct that line"
            )
        except UnicodeError:
            self._refuse(f"it is not all {self.encoding} text. Name its encoding with --encoding")
        if fault:
            self._refuse(f"{fault}. Export it again")

    def _refuse(self, reason: str) -> NoReturn:
        raise InputError(f"Cannot read {self.path}: {reason}.")


def _bytes(path: Path) -> IO[bytes]:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # type: ignore[return-value]


def _records(lines: list[str], separator: str) -> Iterator[list[str]]:
    return csv.reader((line[:MAX_CELL] for line in lines), delimiter=separator, skipinitialspace=True)


def _encoding(path: Path, head: bytes, reading: Reading) -> str:
    from charset_normalizer import from_bytes

    whole = head if b"\0" in head else head.rstrip(bytes(range(128, 256)))
    known = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
    guess = None if reading.encoding else from_bytes(whole, cp_isolation=known, threshold=1).best()
    if not (name := reading.encoding or (guess and guess.encoding)):
        raise InputError(f"{path} is not text in a usual encoding. Name it with --encoding.")
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise InputError(f"--encoding {name} is unknown. Try utf-8 or cp1250.") from None


def without_empty_rows(frame: pl.DataFrame) -> pl.DataFrame:
    def blank(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.String).str.strip_chars().fill_null("") == ""

    if not frame.width or not frame.select(blank(frame.columns[0]).any()).item():
        return frame
    return frame.filter(~pl.all_horizontal(map(blank, frame.columns)))


def read_sheet(path: Path, needs: Collection[str], reading: Reading) -> tuple[list[str], pl.DataFrame]:
    """The header and the rows of the one worksheet that has the needed columns."""
    import fastexcel

    book = fastexcel.read_excel(path)
    if reading.sheet and reading.sheet not in book.sheet_names:
        raise InputError(f"{path} has no sheet {reading.sheet!r}, only {quoted(book.sheet_names)}.")
    found = {}
    for name in [reading.sheet] if reading.sheet else book.sheet_names:
        top = book.load_sheet(name, header_row=None, skip_rows=0, n_rows=_TITLE_ROWS, dtypes="string")
        rows = top.to_polars().rows()
        if fits := [_header_fit(row, needs) for row in rows]:
            found[name] = max(fits), fits.index(max(fits)), rows[fits.index(max(fits))]
    if not found:
        raise InputError(f"{path} is empty. Check the export.")
    best = max(fit for fit, _, _ in found.values())
    names = [name for name, (fit, _, _) in found.items() if fit == best]
    if len(names) > 1 and best[0]:
        raise InputError(f"Sheets {quoted(names)} of {path} all fit. Choose one with --sheet.")
    _, place, header = found[names[0]]
    sheet = book.load_sheet(names[0], header_row=None, skip_rows=place + 1, schema_sample_rows=None)
    frame = sheet.to_polars()
    frame.columns = [str(place) for place in range(frame.width)]
    return [(name or "").strip() for name in header], without_empty_rows(frame)
