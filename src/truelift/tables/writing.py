"""Tables out, to a database or in the format that the path's extension names."""

from __future__ import annotations

import gzip
import io
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import IO, Any

import polars as pl

from truelift.feedback import InputError, counted, notice, quoted
from truelift.files import PathLike, replacing
from truelift.tables.folders import PARQUET, extension
from truelift.tables.locations import Location

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_EXCEL_ROWS = 1_048_575
_EXCEL_CELL = 32_767
_EXCEL_DIGITS = 15
# A sign alone starts many honest ids and phone numbers; it takes a call or an operator to compute.
_FORMULA = r"^(\s*(?:=|[-+@](?s:.*)[(|!=+*/&^]))"


def check_output(path: PathLike) -> None:
    """Refuse a place that a table cannot be written to, before any long work."""
    if location := Location.of(path):
        from truelift.tables.databases import check_writable

        check_writable(location)
    else:
        _format(path)


def _format(path: PathLike) -> str:
    suffix = extension(Path(path))
    if suffix not in _SEPARATORS and (suffix not in (*PARQUET, ".xlsx") or _zipped(path)):
        raise InputError(f"End {path} in .csv, .tsv, .csv.gz, .parquet or .xlsx to name its format.")
    return suffix


def write_table(frames: Iterable[pl.DataFrame], path: PathLike) -> None:
    """Write the frames as one file or database table, whole or not at all."""
    if location := Location.of(path):
        from truelift.tables.databases import write

        write(frames, location)
        return
    suffix = _format(path)
    with replacing(path) as file:
        if suffix in PARQUET:
            _write_parquet(iter(frames), file)
        elif suffix == ".xlsx":
            _write_excel(frames, file)
        else:
            packed: Any = gzip.GzipFile("", "wb", 3, file, 0) if _zipped(path) else nullcontext(file)
            with packed as out:
                _write_text(frames, out, _SEPARATORS[suffix], path)


def _zipped(path: PathLike) -> bool:
    return str(path).lower().endswith(".gz")


def _write_parquet(frames: Iterator[pl.DataFrame], file: IO[bytes]) -> None:
    from pyarrow import parquet

    first = next(frames)
    # Dictionaries and statistics are slow to make, and help no reader of unsorted, continuous values.
    options = {"use_dictionary": False, "write_statistics": False}
    with parquet.ParquetWriter(file, first.to_arrow().schema, **options) as writer:
        for frame in chain([first], frames):
            writer.write_table(frame.to_arrow())


def _write_excel(frames: Iterable[pl.DataFrame], file: IO[bytes]) -> None:
    import xlsxwriter

    parts, rows = [], 0
    for frame in frames:
        parts.append(frame)
        if (rows := rows + len(frame)) > _EXCEL_ROWS:
            raise InputError(f"Excel holds at most {_EXCEL_ROWS:,} rows. Write .csv or .parquet.")
    table, content = pl.concat(parts), io.BytesIO()
    _refuse_nested(table)
    # Plain cells, as an Excel table cannot have two headers that differ only in case.
    with xlsxwriter.Workbook(content, {"in_memory": True, "remove_timezone": True}) as book:
        sheet, bold = book.add_worksheet(), book.add_format({"bold": True})
        for place, column in enumerate(map(_for_excel, table)):
            sheet.write_string(0, place, column.name, bold)
            write, style = sheet.write_string if column.dtype == pl.String else sheet.write, None
            if column.dtype.is_temporal():
                clock = "" if column.dtype == pl.Date else " hh:mm:ss"
                style = book.add_format({"num_format": f"yyyy-mm-dd{clock}"})
                sheet.set_column(place, place, 11 + len(clock))
            for row, cell in enumerate(column, 1):
                if cell is not None:
                    write(row, place, cell, style)
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, len(table), table.width - 1)
    file.write(content.getvalue())


def _for_excel(column: pl.Series) -> pl.Series:
    """The column itself if Excel holds every value of it exactly, and otherwise its text."""
    if column.dtype.is_float():
        column = column.fill_nan(None)
        exact = column.is_finite().all()
    elif column.dtype.is_numeric():
        digits = column.cast(pl.String).str.replace(r"(\.\d*?)0*$", "$1").str.replace_all(r"^-?[0.]*|\.", "")
        exact = (digits.str.len_bytes() <= _EXCEL_DIGITS).all()
    elif column.dtype in (pl.Date, pl.Datetime):
        exact = (column.dt.year() > 1900).all()
    else:
        exact = column.dtype == pl.Boolean
    if exact:
        return column
    text = column.dt.to_string() if column.dtype.is_temporal() else column.cast(pl.String)
    if (text.str.len_chars() > _EXCEL_CELL).any():
        raise InputError(
            f"Column {column.name!r} has a cell of over {_EXCEL_CELL:,} characters, which Excel would cut "
            "short. Write .csv or .parquet."
        )
    return text


def _refuse_nested(frame: pl.DataFrame) -> None:
    if odd := [c.name for c in frame if c.dtype.is_nested() or c.dtype in (pl.Binary, pl.Object)]:
        raise InputError(f"Column {quoted(odd)} holds lists, records or bytes. Write .parquet to keep it.")


def _write_text(frames: Iterable[pl.DataFrame], file: IO[bytes], separator: str, path: PathLike) -> None:
    escaped = 0
    for place, frame in enumerate(frames):
        _refuse_nested(frame)
        frame = frame.cast({pl.Categorical: pl.String}).with_columns(pl.selectors.duration().dt.to_string())
        frame.columns = pl.Series(frame.columns).str.replace(_FORMULA, "'$1").to_list()
        escaped += sum(int(c.str.contains(_FORMULA).sum()) for c in frame.select(pl.col(pl.String)))
        if escaped:
            frame = frame.with_columns(pl.col(pl.String).str.replace(_FORMULA, "'$1"))
        content = io.BytesIO()
        frame.write_csv(content, separator=separator, include_header=place == 0)
        file.write(content.getbuffer())
    if escaped:
        notice(
            f"{counted(escaped, 'cell')} of {path} would run as a formula in a spreadsheet, so each "
            "starts with an apostrophe. Write .parquet or .xlsx to keep them exactly."
        )
