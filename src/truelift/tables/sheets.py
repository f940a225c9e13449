"""A sheet of cells, from Excel or from text: where its header is, and which rows are the table's."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

import polars as pl

from truelift.feedback import InputError, counted, notice, quoted
from truelift.spelling.values import Reading
from truelift.tables.totals import split_totals

TITLE_ROWS = 100
_FEW_ROWS = 1_000


def name_key(name: object) -> str:
    """What a column's name is matched by."""
    return " ".join(str(name).casefold().split())


def header_fit(row: Sequence[object], needs: Collection[str]) -> tuple[int, int]:
    """Higher for a likelier header: more of the needed names, then two cells or more."""
    cells = {name_key(cell) for cell in row if cell is not None} - {""}
    found = len(cells & {name_key(name) for name in needs})
    return found, min(len(cells), 2)


def named_width(header: Sequence[str]) -> int:
    """The number of columns up to the last that has a name."""
    return max((place + 1 for place, name in enumerate(header) if name), default=0)


def table_rows(
    blocks: Iterable[pl.DataFrame], header: Sequence[str], path: Path, tell: Callable[[str], None] = notice
) -> Iterator[pl.DataFrame]:
    """The blocks without empty rows, notes to the right of the header, or totals at the end."""
    named, noted, example = named_width(header) or len(header), 0, None
    latest = None  # It is not known to be the last until the next block fails to come.
    for block in blocks:
        if margin := block.columns[named:]:
            notes = block.select(pl.coalesce(map(_filled, margin))).to_series().drop_nulls()
            noted, example = noted + len(notes), example or notes.first()
            block = block.with_columns(pl.lit(None, pl.String).alias(name) for name in margin)
        block = _without_empty_rows(block)
        if latest is None or len(block) < _FEW_ROWS:
            latest = block if latest is None else pl.concat([latest, block])
        else:
            yield latest
            latest = block
    if noted:
        tell(
            f"{path} has cells to the right of its last named column on {counted(noted)}, such as "
            f"{quoted([example])}. They are not read. If they are data, give their column a name."
        )
    if latest is not None:
        latest, totals = split_totals(latest)
        if totals:
            tell(f"Left out {counted(len(totals))} of totals at the end of {path}: {quoted(totals)}.")
        yield latest


def _filled(name: str) -> pl.Expr:
    return pl.col(name).cast(pl.String).str.strip_chars().replace("", None)


def _without_empty_rows(frame: pl.DataFrame) -> pl.DataFrame:
    if not frame.width or not frame.select(_filled(frame.columns[0]).has_nulls()).item():
        return frame
    return frame.filter(pl.any_horizontal(_filled(name).is_not_null() for name in frame.columns))


def read_sheet(path: Path, needs: Collection[str], reading: Reading) -> tuple[list[str], pl.DataFrame]:
    """The header and the rows of the one worksheet that has the needed columns."""
    import fastexcel

    book = fastexcel.read_excel(path)
    if reading.sheet and reading.sheet not in book.sheet_names:
        raise InputError(f"{path} has no sheet {reading.sheet!r}, only {quoted(book.sheet_names)}.")
    found = {}
    for name in [reading.sheet] if reading.sheet else book.sheet_names:
        top = book.load_sheet(name, header_row=None, skip_rows=0, n_rows=TITLE_ROWS, dtypes="string")
        rows = top.to_polars().rows()
        if fits := [header_fit(row, needs) for row in rows]:
            found[name] = max(fits), fits.index(max(fits)), rows
    if not found:
        raise InputError(f"{path} is empty. Check the export.")
    best = max(fit for fit, _, _ in found.values())
    names = [name for name, (fit, _, _) in found.items() if fit == best]
    if len(names) > 1 and best[0]:
        raise InputError(f"Sheets {quoted(names)} of {path} all fit. Choose one with --sheet.")
    _, place, rows = found[names[0]]
    header = [(name or "").strip() for name in rows[place]]
    if place + 1 == len(rows) < TITLE_ROWS:
        return header, pl.DataFrame(schema={str(place): pl.String for place in range(len(header))})
    sheet = book.load_sheet(names[0], header_row=None, skip_rows=place + 1, schema_sample_rows=None)
    frame = sheet.to_polars()
    frame.columns = [str(place) for place in range(frame.width)]
    return header, pl.concat(table_rows([frame], header, path))
