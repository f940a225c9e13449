"""Any source of rows, opened as a table whose columns are found by name."""

from __future__ import annotations

import difflib
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import polars as pl

from truelift.feedback import InputError, quoted
from truelift.spelling.values import Reading
from truelift.tables.conventions import settle
from truelift.tables.delimited import TextFile
from truelift.tables.folders import EXCEL, PARQUET, TEXT, extension, find_files, partition_columns
from truelift.tables.locations import Location
from truelift.tables.shards import ROW, LocalShards, Shards, Transform, batch_rows, slices
from truelift.tables.sheets import name_key, read_sheet

Source: TypeAlias = Any
"""A path, a glob, a folder or a database's URL; a pandas, polars or Arrow table; or a DuckDB relation."""

MAX_COLUMNS = 5_000


@dataclass(frozen=True)
class Table:
    """A source that has been opened but not read. `select` takes the columns' exact names.

    `head` gives the first rows of at least the columns of text.
    `kind` turns a result into the caller's kind of table. An `aligned` result has this table's `row`s.
    """

    name: str
    columns: list[str]
    select: Callable[[list[str]], Shards]
    head: Callable[[], pl.DataFrame]
    given: Reading
    paths: list[Path] = field(default_factory=list)
    kind: Callable[..., Any] = lambda frame, aligned=True: frame
    usual_decimal: str | None = "."

    def __post_init__(self) -> None:
        if len(self.columns) > MAX_COLUMNS:
            raise InputError(
                f"{self.name} has {len(self.columns):,} columns, and the limit is {MAX_COLUMNS:,}. "
                "Export fewer."
            )

        if patterns := [name for name in self.columns if re.fullmatch(r"\*|\^.*\$", name)]:
            raise InputError(f"{self.name} has a column named {quoted(patterns)}, like a pattern. Rename it.")

    def has(self, name: str) -> bool:
        return name_key(name) in self._by_key

    def find(self, names: Iterable[str], purpose: str = "") -> list[str]:
        """The columns' exact names, whatever their letter case and stray spaces."""
        names = list(names)
        if lacking := [name for name in names if not self.has(name)]:
            near = difflib.get_close_matches(str(lacking[0]), self.columns, 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"It has {quoted(self.columns, 15)}."
            raise InputError(f"{self.name} has no column {quoted(lacking)}{purpose}. {hint}")
        found = []
        for name in names:
            alike = self._by_key[name_key(name)]
            if len(alike) > 1 and alike.count(name) != 1:
                raise InputError(f"{self.name} has {len(alike)} columns named {name!r}. Rename one.")
            found.append(name if name in alike else alike[0])
        return found

    def read(self, names: Iterable[str], purpose: str = "") -> Shards:
        """The columns, under the names asked for, and each row's position from 1 as `ROW`."""
        names = list(dict.fromkeys(names))
        exact = self.find(names, purpose)
        renamed = list(zip([ROW, *exact], [ROW, *names], strict=True))
        shards = self._kept_with(exact) or self.select(list(dict.fromkeys(exact)))
        return shards.map(lambda frame: pl.DataFrame([frame[old].alias(new) for old, new in renamed]))

    def keep(self, names: Iterable[str]) -> Shards | None:
        """Parse these columns of any files now. `read` uses the result while the caller holds it."""
        exact = list(dict.fromkeys(self.find(names)))
        if (kept := self._kept_with(exact)) is None and self.paths:
            kept = self._kept[frozenset(exact)] = self.select(exact).keep("Reading", sparing=True)
        return kept

    def changed(self, needs: list[str], change: Transform) -> Table:
        """The same table after a `change` to each frame, which `needs` some columns by their exact names."""

        def select(wanted: list[str]) -> Shards:
            return self.read([*wanted, *needs]).map(change).map(lambda frame: frame.select(ROW, *wanted))

        return replace(self, select=select, given=self.reading, head=pl.DataFrame)

    def _kept_with(self, exact: list[str]) -> Shards | None:
        return next((shards for columns, shards in self._kept.items() if columns.issuperset(exact)), None)

    @cached_property
    def _kept(self) -> WeakValueDictionary[frozenset[str], Shards]:
        return WeakValueDictionary()

    @cached_property
    def reading(self) -> Reading:
        """What was given, completed by what any column of the first rows settles."""
        return (
            self.given if self.head is pl.DataFrame else settle(self.head(), self.given, self.usual_decimal)
        )

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        by_key: dict[str, list[str]] = {}
        for column in self.columns:
            by_key.setdefault(name_key(column), []).append(column)
        return by_key


def open_table(
    source: Source, needs: Collection[str] = (), reading: Reading | None = None, names: Sequence[str] = ()
) -> Table:
    """Open a source. `needs` helps to find a file's header; `names` stands in where it has none."""
    reading = reading or Reading()
    if isinstance(source, Table):
        return source
    if location := Location.of(source):
        from truelift.tables.databases import snapshot

        return _of_snapshot(str(location), snapshot(location), reading, [*filter(None, [location.file])])
    if isinstance(source, str | os.PathLike):
        return _open_files(Path(source).expanduser(), needs, reading, names)
    from narwhals import dependencies

    if dependencies.is_pyspark_dataframe(source) or dependencies.is_pyspark_connect_dataframe(source):
        from truelift.tables.spark import open_spark

        return Table("The DataFrame", source.columns, *open_spark(source), reading)
    if dependencies.is_duckdb_relation(source):
        from truelift.tables.databases import of_batches

        return _of_snapshot("The relation", of_batches(source.to_arrow_reader(), "The relation"), reading, [])
    frame, kind = _from_memory(source)
    part = _Part(
        frame.columns, lambda wanted: slices(frame.select(wanted or pl.nth(0))), lambda: next(slices(frame))
    )
    return _joined("The table", [part], reading, kind=kind)


def _of_snapshot(name: str, rows: LocalShards, reading: Reading, paths: list[Path]) -> Table:
    head = next(iter(rows))
    part = _Part(
        head.columns, lambda wanted: (frame.select(wanted or pl.nth(0)) for frame in rows), lambda: head
    )
    return _joined(name, [part], reading, paths=paths)


def _from_memory(source: Any) -> tuple[pl.DataFrame, Callable[..., Any]]:
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return source.lazy().collect(), Table.kind
    import narwhals as nw

    if nw.dependencies.is_pandas_dataframe(source):
        return _from_pandas(source), partial(_to_pandas, source.index)
    try:
        frame = nw.from_native(source, eager_only=True)
    except TypeError:
        raise InputError(
            f"A {type(source).__name__} is not a table. Give a path, or a pandas, polars or Arrow table."
        ) from None
    backend = frame.implementation
    return frame.to_polars(), lambda out, aligned=True: nw.from_arrow(out, backend=backend).to_native()


def _from_pandas(source: Any) -> pl.DataFrame:
    """A named index level counts as a column unless there is one so named, and mixed objects as text."""
    import pandas as pd
    import pyarrow as pa

    names = list(source.index.names)
    levels = [at for at, name in enumerate(names) if name is not None and name not in [*source, *names[:at]]]
    source = source.set_axis([str(name) for name in source.columns], axis=1)
    if levels:
        source = source.reset_index(level=levels, allow_duplicates=True).rename(columns=str)
    source = source.reset_index(drop=True)
    if source.columns.has_duplicates:
        twice = source.columns[source.columns.duplicated()]
        raise InputError(f"The table has two columns named {quoted(twice)}. Rename one.")
    for name, dtype in source.dtypes.items():
        if isinstance(dtype, pd.SparseDtype):
            source[name] = source[name].sparse.to_dense()
        elif isinstance(dtype, pd.PeriodDtype):
            source[name] = source[name].dt.to_timestamp()
    loose = [name for name, dtype in source.dtypes.items() if dtype in (object, "category", "interval")]
    try:
        return pl.from_pandas(source.astype(dict.fromkeys(loose, pd.StringDtype())))
    except (pa.ArrowException, pl.exceptions.PolarsError, UnicodeError) as error:
        raise InputError(
            f"The table has a column that cannot be read: {error}. Convert it to numbers, dates or text."
        ) from error


def _to_pandas(index: Any, frame: pl.DataFrame, aligned: bool = True) -> Any:
    """Rows keep the caller's index, so that a column can be assigned back."""
    out = frame.to_pandas()
    if aligned:
        out.index = index[frame["row"].to_numpy() - 1].set_names([None] * index.nlevels)
    return out


@dataclass(frozen=True)
class _Part:
    columns: list[str]
    frames: Callable[[list[str]], Iterable[pl.DataFrame]]
    head: Callable[[], pl.DataFrame]
    separator: str = ","


def _joined(name: str, parts: list[_Part], reading: Reading, **more: Any) -> Table:
    def frames(wanted: list[str]) -> Iterator[pl.DataFrame]:
        start = 1
        for part in parts:
            for frame in part.frames(wanted):
                rows = pl.int_range(start, start + len(frame), eager=True).alias(ROW)
                start += len(frame)
                yield pl.DataFrame([rows, *frame[wanted]] if wanted else [rows])

    # A pandas index is saved with no name, or with one such as `Unnamed: 0` or `__index_level_0__`.
    columns = [name for name in parts[0].columns if not re.fullmatch(r"|__\w+__|Unnamed: \d+", name)]
    if not columns:
        raise InputError(f"{name} has no columns. Check the export.")
    return Table(
        name,
        columns,
        select=lambda wanted: LocalShards(lambda: frames(wanted)),
        head=lambda: parts[0].head().select(pl.selectors.by_name(set(columns), require_all=False)),
        given=reading,
        usual_decimal="." if parts[0].separator == "," else None,
        **more,
    )


def _open_files(source: Path, needs: Collection[str], reading: Reading, names: Sequence[str]) -> Table:
    with _reading(source):
        paths = find_files(source)
    if all(extension(path) in PARQUET for path in paths):
        parts = [_parquet(source, paths)]
    else:
        parts = [_sheet(path, needs, reading, names) for path in paths]
    return _joined(str(source), parts, reading, paths=paths)


def _parquet(source: Path, paths: list[Path]) -> _Part:
    """Folders named `key=value` become columns, unless the files have those columns themselves."""
    with _reading(source):
        scan = pl.scan_parquet(paths, glob=False, hive_partitioning=False)
        stored = scan.collect_schema()
        partitions = {
            key: texts for key, texts in partition_columns(source, paths).items() if key not in stored
        }
        pieces = (
            [pl.scan_parquet(p, glob=False, hive_partitioning=False) for p in paths] if partitions else [scan]
        )
        ends = pl.Series([piece.select(pl.len()).collect().item() for piece in pieces]).cum_sum()

    def frames(wanted: list[str]) -> Iterator[pl.DataFrame]:
        # Each read opens whole row groups, so a wide file is read several batches at a time.
        size = min(4 * batch_rows(len(wanted)), batch_rows(1))
        read = [name for name in wanted if name not in partitions]
        for start in range(0, max(ends[-1], 1), size):
            with _reading(source):
                frame = scan.select(read or pl.nth(0)).slice(start, size).collect()
            if keys := [name for name in wanted if name in partitions]:
                file = ends.search_sorted(pl.int_range(start, start + len(frame), eager=True), "right")
                frame = frame.with_columns(pl.Series(k, partitions[k], pl.String).gather(file) for k in keys)
            yield from slices(frame, 3)

    texts = [name for name, dtype in stored.items() if dtype == pl.String]
    return _Part([*stored, *partitions], frames, lambda: pl.concat(islice(frames([*texts, *partitions]), 3)))


def _sheet(path: Path, needs: Collection[str], reading: Reading, names: Sequence[str]) -> _Part:
    rows: Callable[[], Iterable[pl.DataFrame]]
    with _reading(path):
        if extension(path) in EXCEL:
            header, sheet = read_sheet(path, needs, reading)
            rows, separator = (lambda: slices(sheet)), ","
        elif extension(path) in TEXT:
            file = TextFile.open(path, needs, reading, names)
            header, rows, separator = file.header, file.frames, file.separator
        else:
            raise InputError(
                f"The extension of {path} names no format that can be read here. "
                "Use .csv, .tsv or .txt (with or without .gz), .xlsx, or only .parquet."
            )

    begun: list[Iterable[pl.DataFrame]] = []  # A pass that `head` started, for the next reader to finish.

    def head() -> pl.DataFrame:
        with _reading(path):
            first = next(rest := iter(rows()))
        begun.append(chain(iter([first]), rest))
        return first.select(pl.nth(header.index(name)).alias(name) for name in dict.fromkeys(header) if name)

    def frames(wanted: list[str]) -> Iterator[pl.DataFrame]:
        places = {name_key(n): place for place, n in enumerate(header)}
        if lacking := [name for name in wanted if name_key(name) not in places]:
            raise InputError(f"{path} has no column {quoted(lacking)}. Give every file the same.")
        at = {n: header.index(n) if n in header else places[name_key(n)] for n in wanted}
        with _reading(path):
            for frame in begun.pop() if begun else rows():
                yield frame.select([pl.nth(place).alias(n) for n, place in at.items()] or pl.nth(0))

    return _Part(header, frames, head, separator)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """The readers' own errors, as a message about the file."""
    import fastexcel

    faults = OSError, EOFError, zlib.error, pl.exceptions.PolarsError, pl.exceptions.PanicException
    try:
        yield
    except (*faults, fastexcel.FastExcelError) as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        fix = (
            "Close it in any program that has it open, and check its permissions."
            if isinstance(error, PermissionError)
            else "Check that it is whole, and is what its extension says."
        )
        raise InputError(f"Cannot read {path}: {reason}. {fix}") from error
