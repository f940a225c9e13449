"""Tables out, in the format that the path's extension names."""

from __future__ import annotations

import gzip
import io
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import IO, Any

import polars as pl

from truelift.data.tables import PARQUET, extension
from truelift.feedback import InputError, counted, notice
from truelift.files import PathLike, replacing

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_EXCEL_ROWS = 1_048_575
# A sign alone starts many honest ids and phone numbers; it takes a call or an operator to compute.
_FORMULA = r"^(\s*(?:=|[-+@](?s:.*)[(|!=+*/&^]))"


def check_format(path: PathLike) -> str:
    """The output's format, checked before any long work."""
    suffix = extension(Path(path))
    if suffix not in _SEPARATORS and (suffix not in (*PARQUET, ".xlsx") or _zipped(path)):
        raise InputError(f"End {path} in .csv, .tsv, .csv.gz, .parquet or .xlsx to name its format.")
    return suffix


def write_table(frames: Iterable[pl.DataFrame], path: PathLike) -> None:
    """Write the frames as one file, whole or not at all."""
    suffix = check_format(path)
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
    with parquet.ParquetWriter(file, first.to_arrow().schema, use_dictionary=False) as writer:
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
    rounded = [c.name for c in table if c.dtype.is_integer() and (c.abs() >= 10**15).any()]
    options = {"strings_to_formulas": False, "strings_to_urls": False, "in_memory": True}
    with xlsxwriter.Workbook(content, options) as book:
        table.with_columns(
            pl.col(rounded).cast(pl.String), pl.selectors.datetime(time_zone="*").dt.replace_time_zone(None)
        ).write_excel(book, column_formats={pl.selectors.numeric(): "General"}, freeze_panes="A2")
    file.write(content.getvalue())


def _write_text(frames: Iterable[pl.DataFrame], file: IO[bytes], separator: str, path: PathLike) -> None:
    escaped = 0
    for place, frame in enumerate(frames):
        frame = frame.cast({pl.Categorical: pl.String})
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
