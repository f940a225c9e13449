"""SQLite, DuckDB and PostgreSQL, as Arrow batches. A read is one snapshot, and a write one transaction."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from importlib import import_module
from itertools import chain
from typing import Any
from urllib.parse import quote

import polars as pl
import pyarrow as pa

from truelift.feedback import InputError
from truelift.tables.locations import Location
from truelift.tables.shards import LocalShards, batched, slices

_DRIVERS = {"sqlite": "adbc_driver_sqlite.dbapi", "postgresql": "adbc_driver_postgresql.dbapi"}
_BATCH_ROWS = 100_000


def snapshot(location: Location) -> LocalShards:
    """All the rows, read now and kept, so that every later pass sees the same ones."""
    if location.file and not location.file.is_file():
        raise InputError(
            f"There is no database file {location.file}. After {location.engine}:/// comes the path, so an "
            "absolute one makes four slashes."
        )
    with _connected(location, writing=False) as cursor:
        if location.engine == "duckdb":
            return of_batches(cursor.sql(location.query).to_arrow_reader(_BATCH_ROWS), str(location))
        return (_from_sqlite if location.engine == "sqlite" else _from_postgres)(cursor, location)


def of_batches(reader: pa.RecordBatchReader, name: str, skip: int = 0) -> LocalShards:
    """A stream of Arrow batches, kept. Its first `skip` rows are left out."""
    if twice := [column for column in reader.schema.names if reader.schema.names.count(column) > 1]:
        raise InputError(f"{name} has two columns named {twice[0]!r}. Rename one.")

    def frames() -> Iterator[pl.DataFrame]:
        batches = chain([reader.schema.empty_table()], reader)
        for place, frame in enumerate(batched(map(pl.DataFrame, batches))):
            yield from slices(frame.slice(0 if place else skip).rechunk())

    return LocalShards(frames).keep("Reading", sparing=True)


def _from_sqlite(cursor: Any, location: Location) -> LocalShards:
    """A column may hold values of any type, and the driver goes by the first. So the widest is put first."""
    rows = f"({location.query}\n)"
    cursor.execute(f"SELECT * FROM {rows} LIMIT 0")
    names = [location.identifier(column[0]) for column in cursor.description]
    widths = (
        f"max(CASE typeof({n}) WHEN 'text' THEN 2 WHEN 'blob' THEN 2 WHEN 'real' THEN 1 ELSE 0 END)"
        for n in names
    )
    cursor.execute(f"SELECT {', '.join(widths)} FROM {rows}")
    examples = [("0", "0.5", "'text'")[width or 0] for width in cursor.fetchone()]
    first = ", ".join(f"{example} AS {name}" for example, name in zip(examples, names, strict=True))
    rest = ", ".join(
        f"CAST({n} AS TEXT)" if e == "'text'" else n for e, n in zip(examples, names, strict=True)
    )
    cursor.adbc_statement.set_options(**{"adbc.sqlite.query.batch_rows": str(_BATCH_ROWS)})
    cursor.execute(f"SELECT {first} UNION ALL SELECT {rest} FROM {rows}")
    return of_batches(cursor.fetch_record_batch(), str(location), skip=1)


def _from_postgres(cursor: Any, location: Location) -> LocalShards:
    """Types that Arrow lacks, such as `uuid` and `numeric`, come as their text."""
    rows = f"({location.query}\n) AS source"
    cursor.execute("SET TRANSACTION READ ONLY")
    columns = []
    for field in cursor.adbc_execute_schema(f"SELECT * FROM {rows}"):
        name, kind = location.identifier(field.name), field.type
        plain = pa.types.is_primitive(kind) and not pa.types.is_interval(kind)
        columns.append(name if plain else f"CAST({name} AS TEXT) AS {name}")
    cursor.execute(f"SELECT {', '.join(columns)} FROM {rows}")
    return of_batches(cursor.fetch_record_batch(), str(location))


def check_writable(location: Location) -> None:
    """Refuse a query, or a table that exists and was not to be replaced."""
    if location.is_query:
        raise InputError(f"{location} is a query. To write, name a table after the '#'.")
    if location.file and not location.file.exists():
        return
    with _connected(location, writing=False) as cursor:
        exists = False
        with suppress(_driver(location).Error):
            cursor.execute(f"SELECT 1 FROM {location.table} LIMIT 0")
            exists = True
    if exists and not location.replaces:
        raise InputError(f"{location} exists. Name another table or, to replace this one, give --replace.")


def write(frames: Iterable[pl.DataFrame], location: Location) -> None:
    """Every row, or nothing: any earlier table stays until the last row is in."""
    check_writable(location)
    rows = LocalShards(lambda: map(_storable, frames)).keep("Writing", sparing=True)  # Faults show up here.
    schema = next(iter(rows)).to_arrow().schema
    for name in schema.names:
        location.identifier(name)
    batches = (batch for frame in rows for batch in frame.to_arrow().cast(schema).to_batches())
    reader = pa.RecordBatchReader.from_batches(schema, batches)
    with _connected(location, writing=True) as cursor:
        if location.engine == "duckdb":
            cursor.register("truelift rows", reader)
            create = "CREATE OR REPLACE" if location.replaces else "CREATE"
            cursor.execute(f'{create} TABLE {location.table} AS SELECT * FROM "truelift rows"')
            return
        if location.replaces:
            cursor.execute(f"DROP TABLE IF EXISTS {location.table}")
        *schemas, table = location.parts
        cursor.adbc_ingest(table, reader, "create", db_schema_name=".".join(schemas) or None)
        cursor.connection.commit()


def _storable(frame: pl.DataFrame) -> pl.DataFrame:
    types = pl.selectors
    frame = frame.with_columns(types.duration().dt.to_string())
    return frame.cast(
        {
            types.integer(): pl.Int64,
            types.categorical() | types.enum() | types.decimal() | types.by_dtype(pl.Null): pl.String,
        }
    )


def _driver(location: Location) -> Any:
    try:
        return import_module(_DRIVERS.get(location.engine, "duckdb"))
    except ImportError:
        raise InputError("Databases need their drivers. Run: pip install 'truelift[sql]'") from None


@contextmanager
def _connected(location: Location, *, writing: bool) -> Iterator[Any]:
    """A cursor in a transaction of its own. The drivers' errors become a message that has no password."""
    driver, file = _driver(location), location.file
    try:
        if file and writing:
            file.parent.mkdir(parents=True, exist_ok=True)
        if location.engine == "duckdb":
            connection = driver.connect(str(file), read_only=not writing)
        elif file:
            connection = driver.connect(f"file:{quote(str(file))}?mode={'rwc' if writing else 'ro'}")
        else:
            connection = driver.connect(f"postgresql://{location.place}")
        with closing(connection), closing(connection.cursor()) as cursor:
            yield cursor
    except (driver.Error, pa.ArrowException, OSError) as error:
        reason = " ".join(location.redacted(str(error)).partition("Query was")[0].split()).rstrip(".")[:400]
        doing, fix = ("write", "Nothing was changed. Check") if writing else ("read", "Check")
        raise InputError(
            f"Cannot {doing} {location}: {reason}. {fix} the URL, the name and its letter case, and that the "
            "database is up and not locked."
        ) from None
